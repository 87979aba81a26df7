//! The protocol's primitive values. Integers are big-endian; most text is little-endian UTF-16.

use bytes::BufMut;
use smallvec::SmallVec;

use super::{CoreError, Result};

const CUT_SHORT: CoreError = CoreError::Malformed("a packet that ends too soon");

/// A Java `String` changes its encoding at these lengths.
const SHORT_STRING: usize = 9;
const LONG_STRING: usize = 4095;

/// A `SimpleString`, not yet decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Text<'a>(&'a [[u8; 2]]);

impl Text<'_> {
    pub fn len(self) -> usize {
        self.0.len()
    }

    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub fn first_byte(self) -> u8 {
        self.0.first().map_or(0, |[low, _]| *low)
    }

    /// Whether the text has a UUID's length and dashes, which takes no decoding to tell.
    pub fn has_uuid_form(self) -> bool {
        self.0.len() == 36 && [8, 13, 18, 23].iter().all(|at| self.0[*at] == [b'-', 0])
    }

    pub fn is(self, ascii: &str) -> bool {
        self.0.len() == ascii.len() && self.starts_with(ascii)
    }

    pub fn starts_with(self, ascii: &str) -> bool {
        self.0.len() >= ascii.len()
            && self.0.iter().zip(ascii.bytes()).all(|(unit, byte)| *unit == [byte, 0])
    }

    /// Passes the decoded text to `use_text`, with no allocation if it is short and ASCII.
    pub fn with<T>(self, use_text: impl FnOnce(&str) -> T) -> T {
        if self.0.len() <= 128 && self.is_ascii() {
            let mut ascii = SmallVec::<[u8; 128]>::from_elem(0, self.0.len());
            for (byte, [low, _]) in ascii.iter_mut().zip(self.0) {
                *byte = *low;
            }
            return use_text(std::str::from_utf8(&ascii).unwrap_or_default());
        }
        use_text(&self.decode())
    }

    fn is_ascii(self) -> bool {
        self.0.iter().fold(0, |bits, unit| bits | u16::from_le_bytes(*unit)) < 0x80
    }

    pub fn decode(self) -> String {
        // The ASCII fast path matters: a listing of queues is megabytes of such text.
        if self.is_ascii() {
            let bytes = self.0.iter().map(|unit| u16::from_le_bytes(*unit) as u8);
            return String::from_utf8(bytes.collect()).unwrap_or_default();
        }
        from_units(self.0.iter().map(|unit| u16::from_le_bytes(*unit)))
    }
}

fn from_units(units: impl Iterator<Item = u16>) -> String {
    let mut text = String::with_capacity(units.size_hint().0);
    text.extend(char::decode_utf16(units).map(|unit| unit.unwrap_or(char::REPLACEMENT_CHARACTER)));
    text
}

/// Decodes Java's modified UTF-8, which encodes each UTF-16 unit, even a surrogate, as a character.
pub fn from_modified_utf8(bytes: &[u8]) -> String {
    if let Ok(text) = std::str::from_utf8(bytes) {
        return text.to_owned();
    }
    let mut bytes = bytes.iter().map(|byte| u16::from(*byte));
    from_units(std::iter::from_fn(|| {
        Some(match bytes.next()? {
            first @ ..0x80 => first,
            first @ ..0xe0 => (first & 0x1f) << 6 | bytes.next()? & 0x3f,
            first => first << 12 | (bytes.next()? & 0x3f) << 6 | bytes.next()? & 0x3f,
        })
    }))
}

#[derive(Clone, Debug)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or(CUT_SHORT)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or(CUT_SHORT)?;
        self.0 = rest;
        Ok(*first)
    }

    pub fn i8(&mut self) -> Result<i8> {
        self.array().map(i8::from_be_bytes)
    }

    pub fn i32(&mut self) -> Result<i32> {
        self.array().map(i32::from_be_bytes)
    }

    pub fn i64(&mut self) -> Result<i64> {
        self.array().map(i64::from_be_bytes)
    }

    pub fn bool(&mut self) -> Result<bool> {
        Ok(self.i8()? != 0)
    }

    pub fn length(&mut self) -> Result<usize> {
        usize::try_from(self.i32()?).map_err(|_| CoreError::Malformed("a negative length"))
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.length()?;
        self.take(length)
    }

    pub fn text(&mut self) -> Result<Text<'a>> {
        Ok(Text(self.bytes()?.as_chunks().0))
    }

    pub fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        if self.bool()? { read(self).map(Some) } else { Ok(None) }
    }

    /// Passes over a Java `String` without decoding it.
    pub fn skip_string(&mut self) -> Result<()> {
        let length = match self.length()? {
            units @ ..SHORT_STRING => units * 2,
            ..LONG_STRING => self.array().map(u16::from_be_bytes)?.into(),
            _ => self.length()?,
        };
        self.take(length).map(drop)
    }

    /// A Java `String`.
    pub fn string(&mut self) -> Result<String> {
        match self.length()? {
            units @ ..SHORT_STRING => {
                let pairs = self.take(units * 2)?.as_chunks().0;
                Ok(from_units(pairs.iter().map(|unit| u16::from_be_bytes(*unit))))
            }
            ..LONG_STRING => {
                let length = self.array().map(u16::from_be_bytes)?;
                self.take(length.into()).map(from_modified_utf8)
            }
            _ => Ok(self.text()?.decode()),
        }
    }
}

/// Writes the values that [`Reader`] reads. Each method returns the writer, so that a chain of
/// calls shows a packet's layout.
#[derive(Debug, Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.put_slice(bytes);
        self
    }

    pub fn i8(self, value: i8) -> Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn i32(self, value: i32) -> Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn i64(self, value: i64) -> Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn bool(self, value: bool) -> Self {
        self.i8(value.into())
    }

    pub fn length(self, length: usize) -> Self {
        self.i32(length as i32)
    }

    pub fn text(self, text: &str) -> Self {
        let bytes: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        self.length(bytes.len()).raw(&bytes)
    }

    pub fn optional<T>(self, value: Option<T>, write: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => write(self.bool(true), value),
            None => self.bool(false),
        }
    }

    /// Writes `count` optional fields as absent, which leaves their values to the broker.
    pub fn absent(self, count: usize) -> Self {
        self.raw(&vec![0; count])
    }

    pub fn string(self, text: &str) -> Self {
        let units: Vec<u16> = text.encode_utf16().collect();
        let writer = self.length(units.len());
        match units.len() {
            ..SHORT_STRING => {
                units.iter().fold(writer, |writer, unit| writer.raw(&unit.to_be_bytes()))
            }
            SHORT_STRING..LONG_STRING => {
                let mut bytes = Vec::new();
                for unit in units {
                    let continuation = |shift: u16| 0x80 | (unit >> shift & 0x3f) as u8;
                    match unit {
                        ..0x80 => bytes.push(unit as u8),
                        0x80..0x800 => bytes.extend([0xc0 | (unit >> 6) as u8, continuation(0)]),
                        _ => bytes.extend([
                            0xe0 | (unit >> 12) as u8,
                            continuation(6),
                            continuation(0),
                        ]),
                    }
                }
                writer.raw(&(bytes.len() as u16).to_be_bytes()).raw(&bytes)
            }
            _ => writer.text(text),
        }
    }
}
