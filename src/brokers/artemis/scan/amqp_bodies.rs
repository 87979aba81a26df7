//! Finds the bytes of the AMQP messages that a scan has listed.
//!
//! A listing has the broker's ids and no bodies, and an AMQP browser has bodies and no ids. With
//! the same filter both follow the queue's order, so they are paired by position, and the pairing
//! is checked with a hash of their headers. Small and large messages are paired separately.
//!
//! If the queue changes, a message with a unique id is searched for further on. A message without
//! one is paired only while the queue is known to be unchanged. Otherwise its body is reported as
//! unreadable, because it could be another message's.

use std::collections::VecDeque;
use std::fmt::Write;
use std::time::Duration;

use tokio::time::timeout;

use super::ScanTarget;
use crate::brokers::BrokerError;
use crate::brokers::amqp10::{Delivery, Receiver};
use crate::brokers::artemis::conversion::{Conversion, IS_LARGE_AMQP};
use crate::brokers::artemis::ids::Id;
use crate::brokers::artemis::rows::Row;
use crate::model::ids::{hash, mix};
use crate::protocols::amqp10::message::{ANNOTATIONS, Field, Message};
use crate::protocols::amqp10::value::Value;
use crate::protocols::core::CoreError;
use crate::protocols::core::message::MAX_BODY;

const ORIGINAL_ID: &str = "x-opt-ORIG-MESSAGE-ID";
/// How far past its expected position a message is searched for, in a queue that has changed.
const LOOKAHEAD: usize = 200;
const MAX_HELD_BYTES: usize = 8 << 20;
/// An AMQP browser is not told of the end of a queue. After each silence this long, the queue's
/// counters say whether the message that is awaited may have left.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_SILENCES: u32 = 30;
const CHANGED: &str = "the queue changed while it was read, so this AMQP message's body could not be told from the others'; try again";

/// Where a message is among the small AMQP messages that match, or among the large ones.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    is_large: bool,
    index: usize,
    /// A hash of the headers that both a listing and a delivery show.
    key: u64,
    /// A running hash of the keys of all messages up to and including this one.
    keys_so_far: u64,
    /// The key holds an id that other messages are not expected to have.
    has_id: bool,
}

impl Place {
    fn next(previous: Option<Self>, key: u64) -> Self {
        Self {
            index: previous.map_or(0, |place| place.index + 1),
            key,
            keys_so_far: mix(previous.map_or(0, |place| place.keys_so_far), key),
            ..Self::default()
        }
    }
}

/// The last small and the last large message that a scan has listed.
#[derive(Default)]
pub struct Places([Option<Place>; 2]);

impl Places {
    pub fn add(&mut self, row: &Row) -> Place {
        let sender_id = row.text("userID").trim_start_matches("ID:");
        let original_id = row.annotation(ORIGINAL_ID);
        let key = key(sender_id, original_id, row.number("timestamp"), row.number("priority"));
        let has_id = original_id.is_some()
            || [sender_id, row.text("userID")]
                .iter()
                .any(|id| Id::from_listing(id).identity().is_some());
        let last = &mut self.0[usize::from(row.is_large())];
        *last.insert(Place { is_large: row.is_large(), has_id, ..Place::next(*last, key) })
    }
}

fn key(sender_id: &str, original_id: Option<i64>, timestamp: i64, priority: i64) -> u64 {
    let numbers = [original_id.unwrap_or(0), timestamp, priority].map(i64::cast_unsigned);
    numbers.into_iter().fold(hash(0, sender_id.as_bytes()), mix)
}

fn key_of(message: &Message) -> u64 {
    let number = |field| message.field(field).and_then(Value::integer);
    let sender_id = message.field(Field::MESSAGE_ID).map(as_java_prints).unwrap_or_default();
    key(
        sender_id.trim_start_matches("ID:"),
        message.entry(ANNOTATIONS, ORIGINAL_ID).and_then(Value::integer),
        number(Field::CREATION_TIME).unwrap_or(0),
        number(Field::PRIORITY).map_or(4, |priority| priority.min(9)),
    )
}

fn as_java_prints(id: Value) -> String {
    let Some(bytes) = id.binary() else { return id.shown() };
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = match byte {
            b' '..=b'~' if *byte != b'\\' => text.write_char(char::from(*byte)),
            _ => write!(text, "\\x{byte:02x}"),
        };
        text
    })
}

#[derive(Default)]
pub struct AmqpBodies {
    /// For small and for large messages: a browser, or why there can be none.
    browsers: [Option<Result<Browser, String>>; 2],
}

impl AmqpBodies {
    /// The message at `place`, or why it cannot be read.
    pub async fn read(
        &mut self,
        subject: &ScanTarget<'_>,
        place: Place,
        listed: &Places,
    ) -> Result<Result<Delivery, String>, BrokerError> {
        let slot = &mut self.browsers[usize::from(place.is_large)];
        let browser = match slot {
            Some(browser) => browser,
            None => slot.insert(match Browser::open(subject, place.is_large).await {
                Err(error) if error.is_permanent() => Err(error.to_string()),
                opened => Ok(opened?),
            }),
        };
        let last_listed = listed.0[usize::from(place.is_large)].unwrap_or(place);
        Ok(match browser {
            Ok(browser) => {
                browser.find(subject, place, last_listed).await?.ok_or(CHANGED.to_owned())
            }
            Err(reason) => Err(reason.clone()),
        })
    }
}

struct Browser {
    receiver: Receiver,
    last: Option<Place>,
    held: VecDeque<(Place, Delivery)>,
    held_bytes: usize,
    /// How much later a message comes in this browser than in the listing.
    shift: isize,
    /// The browser has stopped delivering, in a queue that has changed.
    is_exhausted: bool,
    /// The queue was unchanged after this many messages had been both listed and received.
    unchanged_through: usize,
}

impl Browser {
    async fn open(subject: &ScanTarget<'_>, is_large: bool) -> Result<Self, BrokerError> {
        let condition =
            if is_large { IS_LARGE_AMQP.to_owned() } else { Conversion::AllSmall.converted() };
        let filter = subject.narrowed(condition);
        let address = &subject.queue.address;
        let name = &subject.queue.name;
        Ok(Self {
            receiver: subject.connection.browse_over_amqp(address, name, &filter, MAX_BODY).await?,
            last: None,
            held: VecDeque::new(),
            held_bytes: 0,
            shift: 0,
            is_exhausted: false,
            unchanged_through: 0,
        })
    }

    fn received(&self) -> usize {
        self.last.map_or(0, |place| place.index + 1)
    }

    async fn find(
        &mut self,
        subject: &ScanTarget<'_>,
        wanted: Place,
        last_listed: Place,
    ) -> Result<Option<Delivery>, BrokerError> {
        let index = wanted.index.saturating_add_signed(self.shift);

        if self.received() <= index {
            // A browser with credit to spare would go on through the whole queue.
            let ahead = if wanted.is_large { 0 } else { last_listed.index - wanted.index };
            self.receive(subject, index, index + ahead).await?;
        }

        let in_step = self.position(|place| {
            place.index == wanted.index && place.keys_so_far == wanted.keys_so_far
        });
        let found = if wanted.has_id {
            let has_key = |place: &Place| place.key == wanted.key;
            if in_step.is_none() && self.position(has_key).is_none() {
                self.receive(subject, index, index + LOOKAHEAD).await?;
            }
            in_step.or(self.position(has_key))
        } else {
            // Messages with no unique id may differ only in their bodies, so only position can pair
            // them.
            if in_step.is_some()
                && wanted.index >= self.unchanged_through
                && subject.is_unchanged().await?
            {
                self.unchanged_through = self.received().min(last_listed.index + 1);
            }
            in_step.filter(|_| wanted.index < self.unchanged_through)
        };

        let Some(found) = found else { return Ok(None) };
        let Some((place, delivery)) = (0..=found).filter_map(|_| self.pop()).last() else {
            return Ok(None);
        };
        self.shift = place.index.cast_signed() - wanted.index.cast_signed();
        Ok(Some(delivery))
    }

    fn position(&self, is_wanted: impl Fn(&Place) -> bool) -> Option<usize> {
        self.held.iter().position(|(place, _)| is_wanted(place))
    }

    fn pop(&mut self) -> Option<(Place, Delivery)> {
        self.held.pop_front().inspect(|(_, delivery)| self.held_bytes -= delivery.bytes.len())
    }

    /// Receives through the index `needed`, and on through `useful` while there is room.
    async fn receive(
        &mut self,
        subject: &ScanTarget<'_>,
        needed: usize,
        useful: usize,
    ) -> Result<(), BrokerError> {
        self.receiver.set_credit((useful + 1).saturating_sub(self.received()) as u32);
        let mut silences = 0;
        while self.received() <= useful {
            if self.received() <= needed {
                while self.held_bytes > MAX_HELD_BYTES || self.held.len() > LOOKAHEAD {
                    self.pop();
                }
            } else if self.held_bytes > MAX_HELD_BYTES {
                break;
            }
            let max_wait = if self.is_exhausted { Duration::ZERO } else { IDLE_TIMEOUT };
            if let Ok(frame) = timeout(max_wait, self.receiver.next_frame()).await {
                silences = 0;
                if let Some(delivery) = frame.map_err(|error| subject.error(&error.into()))? {
                    self.hold(delivery);
                }
                continue;
            }

            silences += 1;
            if self.is_exhausted || self.received() > needed {
                break;
            }
            if silences >= MAX_SILENCES {
                return Err(subject.error(&CoreError::Timeout));
            }
            self.is_exhausted = !subject.is_unchanged().await?;
        }
        Ok(())
    }

    fn hold(&mut self, delivery: Delivery) {
        let place = Place::next(self.last, key_of(&Message::read(&delivery.bytes)));
        self.last = Some(place);
        self.held_bytes += delivery.bytes.len();
        self.held.push_back((place, delivery));
    }
}
