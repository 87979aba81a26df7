//! Writes protocol buffers straight into a buffer.
//!
//! Building the generated structs first would cost more than all other work on a flow. The tests
//! read the result back with those structs.

use prost::encoding::{encode_varint, encoded_len_varint};

const VARINT: u8 = 0;
const FIXED_64: u8 = 1;
const LENGTH_DELIMITED: u8 = 2;
const FIXED_32: u8 = 5;

/// An attribute's value.
#[derive(Clone, Copy, Debug)]
pub enum Any<'a> {
    Text(&'a str),
    Flag(bool),
    Integer(i64),
    Float(f64),
}

pub struct Message<'a>(pub &'a mut Vec<u8>);

impl Message<'_> {
    /// Writes a bare varint, with a fast path because nearly all values fit in one byte.
    #[inline]
    fn number(&mut self, value: u64) {
        if value < 0x80 { self.0.push(value as u8) } else { encode_varint(value, self.0) }
    }

    fn key(&mut self, field: u32, wire_type: u8) {
        self.number(u64::from(field << 3 | u32::from(wire_type)));
    }

    pub fn varint(&mut self, field: u32, value: u64) {
        self.key(field, VARINT);
        self.number(value);
    }

    pub fn fixed_64(&mut self, field: u32, value: u64) {
        self.key(field, FIXED_64);
        self.0.extend_from_slice(&value.to_le_bytes());
    }

    pub fn fixed_32(&mut self, field: u32, value: u32) {
        self.key(field, FIXED_32);
        self.0.extend_from_slice(&value.to_le_bytes());
    }

    /// Writes one string or bytes field, whose value is the concatenation of `pieces`.
    pub fn bytes(&mut self, field: u32, pieces: &[&[u8]]) {
        self.header(field, pieces.iter().map(|piece| piece.len()).sum());
        for piece in pieces {
            self.0.extend_from_slice(piece);
        }
    }

    /// Starts a field whose `length` bytes the caller writes next.
    pub fn header(&mut self, field: u32, length: usize) {
        self.key(field, LENGTH_DELIMITED);
        self.number(length as u64);
    }

    pub fn nested(&mut self, field: u32, write: impl FnOnce(&mut Message)) {
        let start = self.0.len();
        write(self);
        // The length is known only now, so the header is written last and moved to the front.
        let end = self.0.len();
        self.header(field, end - start);
        let header = self.0.len() - end;
        self.0[start..].rotate_right(header);
    }

    /// Writes an OTLP `KeyValue`.
    pub fn attribute(&mut self, field: u32, key: &str, value: Any) {
        let delimited = |length: usize| 1 + encoded_len_varint(length as u64) + length;
        let value_length = match value {
            Any::Text(text) => delimited(text.len()),
            Any::Flag(_) => 2,
            Any::Integer(number) => 1 + encoded_len_varint(number.cast_unsigned()),
            Any::Float(_) => 9,
        };
        self.header(field, delimited(key.len()) + delimited(value_length));
        self.bytes(1, &[key.as_bytes()]);
        self.header(2, value_length);
        match value {
            Any::Text(text) => self.bytes(1, &[text.as_bytes()]),
            Any::Flag(flag) => self.varint(2, flag.into()),
            Any::Integer(number) => self.varint(3, number.cast_unsigned()),
            Any::Float(number) => self.fixed_64(4, number.to_bits()),
        }
    }
}
