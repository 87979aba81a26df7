//! A body in the form in which a person reads it.

use super::compression::{Decompressed, Fault, MAX_DECOMPRESSED};
use super::{Body, Contents, binary, json};
use crate::model::message::{BodyFormat, BodyType, Decoded, Message};

/// The most bytes of text that show one message.
pub const MAX_TEXT: usize = 1 << 20;
/// The most bytes of text that show a message in a list.
const MAX_PREVIEW: usize = 200;
/// How much of a body is decompressed for a list.
const MAX_PREVIEWED: usize = 16 << 10;
const MAX_DUMPED: usize = 1_024;

/// Returns `None` if the message lacks some of its body.
pub fn decode(message: &Message) -> Option<Decoded> {
    let body = message.body()?;
    let plain = body.decompressed(MAX_DECOMPRESSED);
    let mut hex = None;
    let (format, text, what) = match body.text(&plain) {
        None => {
            hex = Some(binary::hex_dump(&plain.bytes[..plain.bytes.len().min(MAX_DUMPED)]));
            (
                BodyFormat::Binary,
                binary::strings(&plain.bytes, MAX_TEXT),
                binary_kind(&body, &plain),
            )
        }
        Some(text) => {
            let checked =
                (json::may_be(&text) && plain.fault.is_none()).then(|| json::check(&text));
            let start = || text[..text.ceil_char_boundary(MAX_TEXT + 1)].to_owned();
            let what = match (&checked, message.kind()) {
                (Some(Ok(())), BodyType::Map) => "a map, shown as JSON".to_owned(),
                (Some(Ok(())), BodyType::Stream) => "a list, shown as JSON".to_owned(),
                (Some(Ok(())), _) => "JSON".to_owned(),
                (Some(Err(fault)), _) => format!("text that is not laid out as JSON: {fault}"),
                (None, _) if text.is_empty() => "empty".to_owned(),
                (None, _) => "text".to_owned(),
            };
            match checked {
                Some(Ok(())) => (BodyFormat::Json, json::indented(&text, MAX_TEXT), what),
                _ => (BodyFormat::Text, start(), what),
            }
        }
    };
    let description = what + &compression_note(&plain, MAX_DECOMPRESSED);
    Some(cut(Decoded { format, description, text, hex, is_cut: plain.fault.is_some() }, MAX_TEXT))
}

/// The start of the body on one line, for a list. Costs little however large the body is.
pub fn preview(message: &Message) -> Option<Decoded> {
    let body = message.body()?;
    let plain = body.decompressed(MAX_PREVIEWED);
    let (format, text, description) = match body.text(&plain) {
        Some(text) => (BodyFormat::Text, text, "text".to_owned()),
        None => {
            let strings = binary::strings(&plain.bytes, MAX_PREVIEW);
            (BodyFormat::Binary, strings.into(), binary_kind(&body, &plain))
        }
    };
    let start = text[..text.ceil_char_boundary(MAX_PREVIEWED)].split_whitespace();
    let text = start.take(MAX_PREVIEW).collect::<Vec<_>>().join(" ");
    let is_cut = plain.fault.is_some();
    Some(cut(Decoded { format, description, text, hex: None, is_cut }, MAX_PREVIEW))
}

fn cut(mut decoded: Decoded, limit: usize) -> Decoded {
    decoded.is_cut |= decoded.text.len() > limit;
    decoded.text.truncate(decoded.text.floor_char_boundary(limit));
    decoded
}

fn binary_kind(body: &Body, plain: &Decompressed) -> String {
    let stated = body.content_type.filter(|it| *it != "application/octet-stream");
    match (binary::guess_format(&plain.bytes), stated) {
        (Some(guess), _) => format!("binary, and seems to be {guess}"),
        (None, Some(stated)) => format!("binary, of the content type {stated}"),
        (None, None) => "binary".to_owned(),
    }
}

fn compression_note(plain: &Decompressed, limit: usize) -> String {
    let Some(compression) = plain.compression else { return String::new() };
    match plain.fault {
        None => format!(", compressed with {compression}"),
        Some(Fault::Damaged) => format!(", from {compression} data that is damaged or cut short"),
        Some(Fault::TooLarge) => format!(
            ", from {compression} data that inflates to more than {} MiB and is read no further",
            limit >> 20
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::body::compression::Compression;

    fn decoded(bytes: &[u8], content_type: &str) -> Decoded {
        let content_type = Some(content_type.to_owned());
        let mut message =
            Message { body_type: Some(BodyType::Bytes), content_type, ..Message::default() };
        message.set_bytes(bytes);
        assert!(preview(&message).unwrap().text.len() <= MAX_PREVIEW);
        decode(&message).unwrap()
    }

    #[test]
    fn compressed_json_is_laid_out() {
        let read = decoded(&Compression::Gzip.compress(br#"{"a":1}"#).unwrap(), "");
        assert_eq!(read.text, "{\n  \"a\": 1\n}");
        assert_eq!(
            (read.format, &*read.description),
            (BodyFormat::Json, "JSON, compressed with gzip")
        );
    }

    #[test]
    fn text_is_read_in_its_character_set() {
        assert_eq!(decoded(b"Zo\xeb", "text/plain; charset=ISO-8859-1").text, "Zoë");
        assert_eq!(decoded(b"\xff\xfeZ\0o\0", "text/plain").text, "Zo");
    }

    #[test]
    fn a_java_object_shows_its_class_and_its_strings() {
        let read = decoded(b"\xac\xed\0\x05sr\0\x0ashop.Order\0\x02xpt\0\x0bAda Example", "");
        assert!(read.description.ends_with("a serialised Java object of the class shop.Order"));
        assert_eq!(read.text, "shop.Order\nAda Example");
        assert!(read.hex.unwrap().starts_with("000000  ac ed 00 05 73 72"));
    }

    #[test]
    fn a_body_that_inflates_to_gigabytes_or_nests_a_million_deep_is_cut_and_says_so() {
        let bomb = Compression::Gzip.compress(&vec![b'a'; 1 << 20]).unwrap().repeat(4_096);
        let deep = "[".repeat(1_000_000) + &"]".repeat(1_000_000);
        for (bytes, cause) in [(&bomb[..], "more than 8 MiB"), (deep.as_bytes(), "200 levels deep")]
        {
            let read = decoded(bytes, "application/json");
            assert!(read.description.contains(cause), "{}", read.description);
            assert_eq!(
                (read.format, read.is_cut, read.text.len()),
                (BodyFormat::Text, true, MAX_TEXT)
            );
        }
    }
}
