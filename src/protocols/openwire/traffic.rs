//! Follows another client's OpenWire connection.

use foldhash::HashSet;

use super::command::{
    self, ACKNOWLEDGE, CONNECTION_INFO, CONSUMER_INFO, Command, DISPATCH, EXCEPTION_RESPONSE,
    MESSAGES, MessageStart, REMOVE_INFO, RESPONSE, TRANSACTION_INFO, WIRE_FORMAT_INFO,
};
use super::reader::Encoding;
use crate::protocols::traffic::action::{
    Action, Delivery, Format, Message, Numbers, Outcome, Publish, Settlement, Side, Tag,
    Transaction,
};
use crate::protocols::traffic::framer::{
    BodyLimit, Codec, Fault, Fields, Frame, Layout, Parsed, Sink,
};

/// A frame's length and type.
const HEADER: usize = 5;
const MAX_BROWSERS: usize = 10_000;
/// No frame without a message is longer.
const LONGEST_COMMAND: usize = 64 << 10;
/// What a connection that is older than the capture may use, the likeliest first. Versions differ
/// only at 10 in the fields that are read.
const GUESSES: [Encoding; 4] = [
    Encoding { version: 12, is_tight: true },
    Encoding { version: 12, is_tight: false },
    Encoding { version: 9, is_tight: true },
    Encoding { version: 9, is_tight: false },
];

#[derive(Default)]
pub struct Traffic {
    /// What each side has proposed.
    proposed: [Option<Encoding>; 2],
    /// Agreed on, or shown by a message.
    encoding: Option<Encoding>,
    browsers: HashSet<u64>,
}

/// A frame's whole length, and its type.
fn header(mut bytes: &[u8]) -> Parsed<(usize, u8)> {
    let length = (bytes.next_u32()? as usize).saturating_add(4);
    if length < HEADER { Err(Fault::Invalid) } else { Ok((length, bytes.next_u8()?)) }
}

impl Traffic {
    /// Reads a command in the connection's encoding, or else in the first that fits.
    fn command<'a>(&self, kind: u8, bytes: &'a [u8]) -> Parsed<(Command<'a>, Encoding)> {
        let mut fault = Fault::Invalid;
        for &encoding in self.encoding.as_ref().map_or(&GUESSES[..], std::slice::from_ref) {
            match command::read(kind, bytes, encoding) {
                Ok(command) => return Ok((command, encoding)),
                Err(Fault::Short) => fault = Fault::Short,
                Err(Fault::Invalid) => {}
            }
        }
        Err(fault)
    }

    fn message<'a>(
        &self,
        side: Side,
        mut start: MessageStart<'a>,
        frame: Frame<'a>,
        sink: &mut Sink,
    ) -> Parsed<()> {
        let length = start.body_length;
        let (body, after_body) = match frame.tail {
            [] => start.reader.bytes.split_at_checked(length).ok_or(Fault::Invalid)?,
            tail => (frame.body, tail),
        };
        let Some(properties) = start.read_rest(after_body)? else { return Ok(()) };
        let body = sink.limit.cut(body, length);
        let message = Message {
            format: Format::OpenWire(start.fields.into()),
            headers: properties.into(),
            body: body.into(),
            omitted: length - body.len(),
        };
        let channel = start.client.session as u32;
        let consumer = start.client.hash();
        match side {
            Side::Client => (sink.act)(Action::Publish(Publish {
                message,
                target: None,
                channel,
                transaction: start.transaction.into(),
                tag: start.awaited.map(|command| Tag { scope: 0, number: command.into() }),
            })),
            Side::Broker if self.browsers.contains(&consumer) => {}
            Side::Broker => (sink.act)(Action::Deliver(Delivery {
                message,
                source: None,
                channel,
                tag: Some(Tag { scope: consumer, number: start.id }),
                redeliveries: after_body.last_chunk().map_or(0, |count| u32::from_be_bytes(*count)),
            })),
        }
        Ok(())
    }
}

impl Codec for Traffic {
    fn layout(&self, _: Side, bytes: &[u8], limit: BodyLimit) -> Parsed<Layout> {
        let (length, kind) = header(bytes)?;
        let has_message = kind == DISPATCH || MESSAGES.contains(&kind);
        if has_message && bytes.len() < length {
            let Command::Message(start) = self.command(kind, &bytes[HEADER..])?.0 else {
                return Ok(Layout::whole(length));
            };
            let offset = bytes.len() - start.reader.bytes.len();
            let wanted = limit.of(start.reader.bytes, start.body_length)?;
            return Ok(Layout {
                length,
                body: offset..offset.saturating_add(start.body_length),
                wanted,
            });
        }
        Ok(match kind {
            WIRE_FORMAT_INFO
            | CONNECTION_INFO
            | CONSUMER_INFO
            | TRANSACTION_INFO
            | REMOVE_INFO
            | DISPATCH..=EXCEPTION_RESPONSE => Layout::whole(length),
            _ => Layout::skipping(HEADER, length),
        })
    }

    fn read(&mut self, side: Side, frame: Frame, sink: &mut Sink) -> Parsed<()> {
        let (_, kind) = header(frame.head)?;
        let bytes = &frame.head[HEADER..];
        if bytes.is_empty() {
            return Ok(());
        } else if kind == WIRE_FORMAT_INFO {
            self.proposed[side as usize] = Some(command::proposed_encoding(bytes)?);
            if let [Some(client), Some(broker)] = self.proposed {
                let version = client.version.min(broker.version);
                self.encoding =
                    Some(Encoding { version, is_tight: client.is_tight && broker.is_tight });
            }
            return Ok(());
        }

        let (command, encoding) = self.command(kind, bytes)?;
        let settlement = |scope, numbers, outcome, transaction| {
            Action::Settle(Settlement { by: side, scope, numbers, outcome, transaction })
        };
        let action = match command {
            Command::Message(start) => {
                self.encoding = Some(encoding);
                return self.message(side, *start, frame, sink);
            }
            // A guessed encoding could take the password for the user.
            Command::Login(login) if self.encoding.is_some() => Action::Login(login),
            Command::Consumer { id, is_browser: true } if self.browsers.len() < MAX_BROWSERS => {
                self.browsers.insert(id);
                return Ok(());
            }
            Command::ConsumerClosed(id) => {
                self.browsers.remove(&id);
                Action::Settle(Settlement::none(Side::Client, id))
            }
            Command::Acknowledge { consumer, kind, last, transaction } => {
                let (numbers, outcome) = match kind {
                    1 => (Numbers::Through(last), Outcome::Rejected),
                    2 => (Numbers::Through(last), Outcome::Accepted),
                    4 => (Numbers::Only(last), Outcome::Accepted),
                    6 => (Numbers::Only(last), Outcome::Abandoned),
                    _ => return Ok(()),
                };
                settlement(consumer, numbers, outcome, transaction.into())
            }
            // Steps 2 and 3 commit in one phase and in two, and step 4 rolls back.
            Command::Transaction { id, step: step @ 2..=4 } => {
                Action::EndTransaction { id, is_committed: step != 4 }
            }
            Command::Response { command } if side == Side::Broker => {
                let outcome = if kind == RESPONSE { Outcome::Accepted } else { Outcome::Rejected };
                settlement(0, Numbers::Only(command.into()), outcome, Transaction::None)
            }
            _ => return Ok(()),
        };
        (sink.act)(action);
        Ok(())
    }

    fn plausible_length(&self, side: Side, bytes: &[u8]) -> Parsed<usize> {
        let (length, kind) = header(bytes)?;
        let is_plausible = match (side, kind) {
            (Side::Broker, DISPATCH) => true,
            (Side::Client, _) if MESSAGES.contains(&kind) => true,
            // The shortest command has an id, a flag and in the tight encoding the flags' length.
            (Side::Client, 3..=12 | 20 | ACKNOWLEDGE)
            | (Side::Broker, 2 | 10 | 11 | 16..=19 | 30..=34) => {
                (HEADER + 5..=LONGEST_COMMAND).contains(&length)
            }
            _ => false,
        };
        is_plausible.then_some(length).ok_or(Fault::Invalid)
    }

    fn joining(&self) -> Box<dyn Codec> {
        Box::<Self>::default()
    }
}
