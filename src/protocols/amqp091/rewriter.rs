//! Rewrites the short strings in a stream of frames, so that any message can pass through `lapin`.
//!
//! A short string may hold any bytes. `lapin` ends the connection at one that is not UTF-8, and
//! refuses to send one with a NUL. So these bytes are [escaped](crate::model::escaping) as they
//! arrive, and restored as they leave. Whatever is not understood here passes unchanged.

use std::borrow::Cow;

use bytes::{Buf, BufMut, BytesMut};

use self::Field::{Fixed, Short, Table};
use crate::model::escaping::{LOST, blank_out, escape, unescape};

const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;
const HEARTBEAT: u8 = 8;
/// A frame's type, channel and size, which come before its payload. One byte follows the payload.
const PREAMBLE: usize = 7;
const PROTOCOL_HEADER: usize = 8;
/// The limit that `lapin` sets if the broker sets none.
const LARGEST_FRAME: usize = 16 << 20;
/// `lapin` also ends the connection at a table or array that is nested more deeply than this.
const DEEPEST: usize = 63;
/// Stands for a value that is nested too deeply: a table whose one name shows that bytes are lost.
const TOO_DEEP: [u8; 8] = [b'F', 0, 0, 0, 3, 1, LOST as u8, b'V'];

#[derive(Clone, Copy)]
enum Field {
    Fixed(usize),
    Short,
    Table,
}

/// The basic properties, in the order of their flags.
const PROPERTIES: [Field; 14] = [
    Short,
    Short,
    Table,
    Fixed(1),
    Fixed(1),
    Short,
    Short,
    Short,
    Short,
    Fixed(8),
    Short,
    Short,
    Short,
    Short,
];

/// The fields of a method that can carry an application's bytes, up to its last short string.
fn method_fields(class: u16, method: u16) -> Option<&'static [Field]> {
    Some(match (class, method) {
        // `connection.close` and `channel.close`, whose text may quote a name or be cut anywhere.
        (10, 50) | (20, 40) => &[Fixed(2), Short],
        // `basic.publish`, `basic.return`, `basic.deliver` and `basic.get-ok`.
        (60, 40) => &[Fixed(2), Short, Short],
        (60, 50) => &[Fixed(2), Short, Short, Short],
        (60, 60) => &[Short, Fixed(9), Short, Short],
        (60, 71) => &[Fixed(9), Short, Short],
        _ => return None,
    })
}

type Conversion = fn(&[u8]) -> Cow<'_, [u8]>;

fn as_bytes(text: Cow<'_, str>) -> Cow<'_, [u8]> {
    match text {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    }
}

/// One direction of one connection.
pub struct Rewriter {
    convert: Conversion,
    /// The start of a frame whose end has not come yet.
    partial: BytesMut,
    largest_frame: usize,
    /// The peer does not speak this protocol, which is for `lapin` to report.
    is_foreign: bool,
}

impl Rewriter {
    pub fn escaping() -> Self {
        Self::new(|bytes| as_bytes(escape(bytes)))
    }

    pub fn unescaping() -> Self {
        Self::new(unescape)
    }

    fn new(convert: Conversion) -> Self {
        Self { convert, partial: BytesMut::new(), largest_frame: LARGEST_FRAME, is_foreign: false }
    }

    /// Takes the next bytes of the stream, and adds to `out` each frame that they complete.
    pub fn feed(&mut self, bytes: &[u8], out: &mut BytesMut) {
        self.partial.extend_from_slice(bytes);
        while let Some(length) = self.next_length().filter(|it| *it <= self.partial.len()) {
            let frame = &self.partial[..length];
            let start = out.len();
            // A frame that escapes would make too large loses its odd bytes instead.
            let conversions: [Conversion; 2] = [self.convert, |bytes| as_bytes(blank_out(bytes))];
            let is_rewritten = !self.is_foreign
                && conversions.into_iter().any(|convert| {
                    out.truncate(start);
                    Copier { convert, out: &mut *out }.frame(frame).is_some()
                        && out.len() - start <= self.largest_frame.max(length)
                });
            if !is_rewritten {
                out.truncate(start);
                out.extend_from_slice(frame);
            }
            if let Some(limit) = frame_limit(frame) {
                self.largest_frame = limit;
            }
            self.partial.advance(length);
        }
    }

    /// The length of the frame at the start of `partial`, once that is known.
    fn next_length(&mut self) -> Option<usize> {
        let length = match *self.partial.first()? {
            _ if self.is_foreign => None,
            b'A' => Some(PROTOCOL_HEADER),
            METHOD | HEADER | BODY | HEARTBEAT => {
                let size = self.partial.get(3..PREAMBLE)?.get_u32() as usize;
                (size <= LARGEST_FRAME).then(|| PREAMBLE + size + 1)
            }
            _ => None,
        };
        self.is_foreign = length.is_none();
        length.or(Some(self.partial.len()))
    }
}

/// A field table, with the odd bytes of its names blanked out.
pub(super) fn parsable_table(mut table: &[u8]) -> Option<BytesMut> {
    let mut out = BytesMut::new();
    Copier { convert: |bytes| as_bytes(blank_out(bytes)), out: &mut out }
        .field(&mut table, Table)?;
    Some(out)
}

/// The largest frame that the broker allows, if `frame` is its `connection.tune`.
fn frame_limit(frame: &[u8]) -> Option<usize> {
    let is_tune = frame[0] == METHOD && frame.get(PREAMBLE..)?.starts_with(&[0, 10, 0, 30]);
    let limit = frame.get(PREAMBLE + 6..).filter(|_| is_tune)?.try_get_u32().ok()? as usize;
    (1..LARGEST_FRAME).contains(&limit).then_some(limit)
}

/// Copies a frame, and converts its short strings. Each method returns `None` if its input is
/// malformed, or has nothing to convert.
struct Copier<'a> {
    convert: Conversion,
    out: &'a mut BytesMut,
}

impl Copier<'_> {
    fn frame(&mut self, frame: &[u8]) -> Option<()> {
        let (end, mut input) =
            frame.split_last().filter(|_| matches!(frame[0], METHOD | HEADER))?;
        self.fixed(&mut input, 3)?;
        self.sized(&mut input, |copier, mut payload| {
            let payload = &mut payload;
            if frame[0] == METHOD {
                let mut ids = copier.fixed(payload, 4)?;
                let fields = method_fields(ids.get_u16(), ids.get_u16())?;
                fields.iter().try_for_each(|field| copier.field(payload, *field))?;
            } else {
                // The class, the weight and the body's size come before the flags.
                let flags = (&copier.fixed(payload, 14)?[12..]).get_u16();
                let present = (0..).zip(PROPERTIES).filter(|(bit, _)| flags & (0x8000 >> bit) != 0);
                present.map(|(_, field)| field).try_for_each(|it| copier.field(payload, it))?;
            }
            copier.out.extend_from_slice(payload);
            Some(())
        })?;
        self.out.put_u8(*end);
        Some(())
    }

    fn field(&mut self, input: &mut &[u8], field: Field) -> Option<()> {
        match field {
            Fixed(length) => self.fixed(input, length).map(drop),
            Short => self.short(input),
            Table => self.container(input, true, 0),
        }
    }

    fn fixed<'i>(&mut self, input: &mut &'i [u8], length: usize) -> Option<&'i [u8]> {
        let bytes = input.split_off(..length)?;
        self.out.extend_from_slice(bytes);
        Some(bytes)
    }

    fn short(&mut self, input: &mut &[u8]) -> Option<()> {
        let length = usize::from(input.try_get_u8().ok()?);
        let converted = (self.convert)(input.split_off(..length)?);
        self.out.put_u8(converted.len().try_into().ok()?);
        self.out.extend_from_slice(&converted);
        Some(())
    }

    /// Copies a size and that many bytes by `copy`, and then corrects the size.
    fn sized(
        &mut self,
        input: &mut &[u8],
        copy: impl FnOnce(&mut Self, &[u8]) -> Option<()>,
    ) -> Option<()> {
        let size = self.fixed(input, 4)?.get_u32() as usize;
        let start = self.out.len();
        copy(self, input.split_off(..size)?)?;
        let size = u32::try_from(self.out.len() - start).ok()?;
        self.out[start - 4..start].copy_from_slice(&size.to_be_bytes());
        Some(())
    }

    /// A table if `has_names`, and otherwise an array.
    fn container(&mut self, input: &mut &[u8], has_names: bool, depth: usize) -> Option<()> {
        self.sized(input, |copier, mut entries| {
            while !entries.is_empty() {
                if has_names {
                    copier.short(&mut entries)?;
                }
                copier.value(&mut entries, depth + 1)?;
            }
            Some(())
        })
    }

    fn value(&mut self, input: &mut &[u8], depth: usize) -> Option<()> {
        let kind = input.try_get_u8().ok()?;
        if matches!(kind, b'F' | b'A') && depth >= DEEPEST {
            let size = input.try_get_u32().ok()? as usize;
            self.out.extend_from_slice(&TOO_DEEP);
            return input.split_off(..size).map(drop);
        }
        self.out.put_u8(kind);
        let length = match kind {
            b'F' | b'A' => return self.container(input, kind == b'F', depth),
            b'S' | b'x' => self.fixed(input, 4)?.get_u32() as usize,
            b'V' => 0,
            b't' | b'b' | b'B' => 1,
            b's' | b'U' | b'u' => 2,
            b'I' | b'i' | b'f' => 4,
            b'D' => 5,
            b'l' | b'L' | b'd' | b'T' => 8,
            _ => return None,
        };
        self.fixed(input, length).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use lapin::BasicProperties;
    use lapin::protocol::basic::parse_properties;
    use proptest::prelude::*;

    use super::*;
    use crate::model::escaping::has_lost_bytes;
    use crate::model::testing::seeded;

    fn sized(bytes: &[u8]) -> Vec<u8> {
        [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
    }

    fn short(bytes: &[u8]) -> Vec<u8> {
        [&[bytes.len() as u8], bytes].concat()
    }

    fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
        [&[kind, 0, 1], &sized(payload)[..], &[0xce]].concat()
    }

    /// A content header with these entries as its headers, and this correlation id.
    fn header(entries: &[u8], id: &[u8]) -> Vec<u8> {
        frame(HEADER, &[&[0; 12], &[0x24, 0][..], &sized(entries), &short(id)].concat())
    }

    fn through(mut rewriter: Rewriter, bytes: &[u8], step: usize) -> Vec<u8> {
        let mut out = BytesMut::new();
        bytes.chunks(step).for_each(|part| rewriter.feed(part, &mut out));
        out.to_vec()
    }

    fn parsed(header: &[u8]) -> Option<BasicProperties> {
        Some(parse_properties(&header[PREAMBLE + 12..]).ok()?.1)
    }

    #[test]
    fn a_value_that_is_nested_too_deeply_is_replaced_by_one_that_lapin_reads() {
        let nested = (0..100).fold(b"V".to_vec(), |inner, _| [b"A", &sized(&inner)[..]].concat());
        let sent = header(&[short(b"deep"), nested].concat(), b"id");
        assert_eq!(parsed(&sent), None);
        let read = parsed(&through(Rewriter::escaping(), &sent, 50)).unwrap();
        assert!(format!("{read:?}").contains(&LOST.escape_debug().to_string()));
    }

    #[test]
    fn a_frame_does_not_grow_beyond_the_brokers_limit() {
        let sent = header(&[short(b"a"), b"S".to_vec(), sized(&[0; 4_000])].concat(), &[0xff; 50]);
        let tune = frame(METHOD, &[0, 10, 0, 30, 0, 0, 0, 0, 0x10, 0, 0, 0]);
        let read = through(Rewriter::escaping(), &[&tune[..], &sent].concat(), 1_000);
        assert_eq!(read.len(), tune.len() + sent.len());
        let id = parsed(&read[tune.len()..]).unwrap().correlation_id().clone().unwrap();
        assert!(has_lost_bytes(id.as_str()));
    }

    #[test]
    fn another_protocol_passes_at_once() {
        for answer in [&b"HTTP/"[..], b"AMQP\0\x01\0\0", &[0x15, 3], &[1, 0, 0, 0xff, 0, 0, 0]] {
            assert_eq!(through(Rewriter::escaping(), answer, 1), answer);
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn lapin_reads_any_short_string_and_the_same_bytes_go_back(
            [name, inner, id, key] in prop::array::uniform4(prop::collection::vec(any::<u8>(), 0..85)),
            step in 1..400usize,
        ) {
            let table = sized(&[short(&inner), b"S".to_vec(), sized(&id)].concat());
            let header = header(&[short(&name), b"F".to_vec(), table].concat(), &id);
            prop_assert!(parsed(&through(Rewriter::escaping(), &header, step)).is_some());

            let publish = [&[0, 60, 0, 40, 0, 0, 0], &short(&key)[..], &[1]].concat();
            let sent = [frame(METHOD, &publish), header, frame(BODY, &id)].concat();
            let escaped = through(Rewriter::escaping(), &sent, step);
            prop_assert_eq!(through(Rewriter::unescaping(), &escaped, step), sent);
        }
    }
}
