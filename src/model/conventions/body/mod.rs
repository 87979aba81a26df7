//! Reads single values from a message's body, for the conventions that need them.
//!
//! Nothing here builds an object from a body, or keeps a body. Each reader makes one pass, so its
//! cost grows with the body's size and no faster.

mod json;
mod serialised;

use std::borrow::Cow;

pub use self::json::{Pointer, values as plain_json_values};
pub use self::serialised::{java_class, pickle_class};
use crate::model::body::compression::{MAX_DECOMPRESSED, decompress};

/// The largest body that is read, in bytes, before and after decompression.
pub const MAX_BODY: usize = MAX_DECOMPRESSED;

/// The body is too large, cut short, out of reach, or not in the expected format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unreadable;

/// The value at each pointer. A string is unquoted, and any other value is its JSON text.
pub fn json_values(body: &[u8], pointers: &[Pointer]) -> Result<Vec<Option<String>>, Unreadable> {
    json::values(&decompressed(body)?, pointers)
}

/// The class of the exception that a serialised Java object is or wraps. The name is empty if the
/// object shows only that there is one.
pub fn java_exception(body: &[u8]) -> Result<Option<String>, Unreadable> {
    Ok(serialised::java_exception(&decompressed(body)?)?.map(str::to_owned))
}

/// Whether a body that starts like this is in a format that can be read here: JSON, a serialised
/// Java object, a pickle, or something compressed.
pub fn may_be_readable(start: &[u8]) -> bool {
    match start {
        [b'{' | b'[' | b'"' | b' ' | b'\t' | b'\r' | b'\n' | 0x80 | 0xef, ..] => true,
        [0xac, 0xed, ..] | [0x1f, 0x8b, ..] | [0x28, 0xb5, ..] => true,
        [0x78, flags, ..] => u16::from_be_bytes([0x78, *flags]).is_multiple_of(31),
        _ => false,
    }
}

fn decompressed(body: &[u8]) -> Result<Cow<'_, [u8]>, Unreadable> {
    let plain = (body.len() <= MAX_BODY).then(|| decompress(body, None, MAX_BODY));
    plain.filter(|it| it.fault.is_none()).map(|it| it.bytes).ok_or(Unreadable)
}
