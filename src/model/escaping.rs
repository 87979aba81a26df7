//! Carries the bytes of a short name or id, which need not be UTF-8, as text.
//!
//! Ordinary text stays as it is. Each byte that is not UTF-8, or is NUL, becomes U+001A and two hex
//! digits. If the result would be too long, each such byte becomes U+0018 instead, and is lost.

use std::borrow::Cow;
use std::fmt::Write;

/// The most bytes of a short string, escaped or not.
pub const LONGEST: usize = 255;

const ESCAPE: char = '\u{1a}';
pub const LOST: char = '\u{18}';

/// Text that stands for `bytes`, and is no longer than `LONGEST` if they are not.
pub fn escape(bytes: &[u8]) -> Cow<'_, str> {
    let escaped = replace(bytes, |text, byte| {
        let _ = write!(text, "{ESCAPE}{byte:02x}");
    });
    if escaped.len() <= LONGEST { escaped } else { blank_out(bytes) }
}

/// Text of the same length as `bytes`, which loses each byte that would need an escape.
pub fn blank_out(bytes: &[u8]) -> Cow<'_, str> {
    replace(bytes, |text, _| text.push(LOST))
}

/// Whether `text` stands for bytes that cannot be recovered from it.
pub fn has_lost_bytes(text: &str) -> bool {
    text.contains(LOST)
}

/// The bytes that escaped text stands for.
pub fn unescape(text: &[u8]) -> Cow<'_, [u8]> {
    let mut parts = text.split(|byte| char::from(*byte) == ESCAPE);
    let first = parts.next().unwrap_or_default();
    if first.len() == text.len() {
        return text.into();
    }
    let mut bytes = first.to_vec();
    for part in parts {
        match part.get(..2).and_then(|digits| const_hex::decode_to_array::<_, 1>(digits).ok()) {
            Some(byte) => bytes.extend(byte.iter().chain(&part[2..])),
            None => bytes.extend([ESCAPE as u8].iter().chain(part)),
        }
    }
    bytes.into()
}

fn replace(bytes: &[u8], write: impl Fn(&mut String, u8)) -> Cow<'_, str> {
    let is_reserved = |character: char| matches!(character, '\0' | ESCAPE | LOST);
    if !bytes.iter().any(|byte| is_reserved(char::from(*byte)))
        && let Ok(text) = std::str::from_utf8(bytes)
    {
        return text.into();
    }
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match is_reserved(character) {
                true => write(&mut text, character as u8),
                false => text.push(character),
            }
        }
        for byte in chunk.invalid() {
            write(&mut text, *byte);
        }
    }
    text.into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    #[test]
    fn only_the_odd_bytes_of_a_name_change() {
        assert_eq!(escape("café.*".as_bytes()), "café.*");
        assert_eq!(escape(b"caf\xe9.\0"), "caf\u{1a}e9.\u{1a}00");
        assert_eq!(unescape(b"a\x1a\x1azz\x1a0x"), &b"a\x1a\x1azz\x1a0x"[..]);
        assert!(!has_lost_bytes(&escape(&[0xff; 85])) && has_lost_bytes(&escape(&[0xff; 86])));
    }

    proptest! {
        #![proptest_config(seeded(2_000))]

        #[test]
        fn bytes_come_back_unless_the_text_says_that_they_are_lost(
            bytes in prop::collection::vec(
                prop_oneof![any::<u8>(), prop::sample::select(&b"\0\x18\x1a1ae9"[..])],
                0..=LONGEST,
            ),
        ) {
            let text = escape(&bytes);
            prop_assert!(text.len() <= LONGEST && !text.contains('\0'));
            match has_lost_bytes(&text) {
                true => prop_assert!(bytes.len() > LONGEST / 3),
                false => prop_assert_eq!(unescape(text.as_bytes()), &bytes[..]),
            }
        }
    }
}
