//! Reads single values from a message's body, for the conventions that need them.
//!
//! Nothing here builds an object from a body, or keeps a body. Each reader makes one pass, so its
//! cost grows with the body's size and no faster.

mod json;
mod serialised;

use std::borrow::Cow;
use std::io::Read;

pub use self::json::Pointer;
pub use self::serialised::pickle_class;

/// The largest body that is read, in bytes, before and after decompression.
pub const MAX_BODY: usize = 8 << 20;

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

/// The format is taken from the first bytes, because frameworks declare it in different headers,
/// and kombu calls zlib data "gzip".
fn decompressed(body: &[u8]) -> Result<Cow<'_, [u8]>, Unreadable> {
    let decoder: Box<dyn Read> = match body {
        _ if body.len() > MAX_BODY => return Err(Unreadable),
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(body)),
        [0x78, ..] => Box::new(flate2::bufread::ZlibDecoder::new(body)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(body).map_err(|_| Unreadable)?;
            decoder.window_log_max(MAX_BODY.ilog2()).map_err(|_| Unreadable)?;
            Box::new(decoder)
        }
        _ => return Ok(body.into()),
    };
    let mut plain = Vec::new();
    match decoder.take(MAX_BODY as u64 + 1).read_to_end(&mut plain) {
        Ok(..=MAX_BODY) => Ok(plain.into()),
        _ => Err(Unreadable),
    }
}
