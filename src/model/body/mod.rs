//! Reads a message's body for people and for searches. The bytes themselves never change, and no
//! object is built from them.

mod binary;
pub mod compression;
pub mod decoding;
pub mod json;

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

use self::compression::Decompressed;
use super::message::{BodyType, Message};

/// The headers in which senders name a compression, where the protocol has no property for it.
const ENCODING_HEADERS: [&str; 4] =
    ["content-encoding", "content_encoding", "contentEncoding", "JMS_AMQP_ContentEncoding"];

pub fn is_encoding_header(name: &[u8]) -> bool {
    ENCODING_HEADERS.iter().any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
}

/// A message that a scan is passing. Each part is converted only if it is asked for.
pub trait Contents {
    /// Returns `None` if the body could not be read whole.
    fn body(&self) -> Option<Body<'_>>;

    /// A header, or else a property, as text.
    fn value_of(&self, name: &str) -> Option<String>;

    fn to_message(&self) -> Message;
}

/// A body's bytes, and what its sender says of them.
#[derive(Debug, Default)]
pub struct Body<'a> {
    pub bytes: Cow<'a, [u8]>,
    pub content_type: Option<&'a str>,
    pub content_encoding: Option<&'a str>,
    /// The protocol carries the body as text, so the bytes are UTF-8 whatever the content type says.
    pub is_text: bool,
}

impl Body<'_> {
    pub fn decompressed(&self, limit: usize) -> Decompressed<'_> {
        match self.is_text {
            true => Decompressed::unchanged(&self.bytes),
            false => compression::decompress(&self.bytes, self.content_encoding, limit),
        }
    }

    /// Spring AMQP names the character set in the content encoding, as in `gzip, UTF-8`.
    pub fn charset(&self) -> &'static Encoding {
        let parameter = self.content_type.and_then(|it| it.split_once("charset=")).map(|it| it.1);
        let labels = parameter.into_iter().chain(self.content_encoding).filter(|_| !self.is_text);
        let mut labels = labels.flat_map(|it| it.split([';', ',', ':', '"']));
        labels.find_map(|it| Encoding::for_label_no_replacement(it.as_bytes())).unwrap_or(UTF_8)
    }

    /// The decompressed body as text, or `None` if it is binary.
    pub fn text<'a>(&self, plain: &'a Decompressed) -> Option<Cow<'a, str>> {
        let (text, _, has_errors) = self.charset().decode(&plain.bytes);
        // A body that is cut may end inside a character.
        let is_cut_inside =
            || plain.fault.is_some() && text.find('\u{fffd}') >= text.len().checked_sub(3);
        // Coloured log lines are text too. Whatever shows the text spells their escapes out.
        let is_binary = |byte: u8| byte < b' ' && !b"\t\n\x0c\r\x07\x1b".contains(&byte);
        let is_text = self.is_text || !text.bytes().any(is_binary);
        (is_text && (!has_errors || is_cut_inside())).then_some(text)
    }
}

impl Contents for Message {
    fn body(&self) -> Option<Body<'_>> {
        let text = self.values.as_deref().or(self.body.as_deref().filter(|_| !self.is_base64()));
        let bytes = match text {
            _ if self.body_truncated => return None,
            Some(text) => text.as_bytes().into(),
            None => self.body_bytes().ok()?.into(),
        };
        let header = || self.headers.iter().find(|it| is_encoding_header(it.name.as_bytes()));
        let property = self.properties.get("content_encoding").map(String::as_str);
        Some(Body {
            bytes,
            content_type: self.content_type.as_deref(),
            content_encoding: property.or_else(|| header()?.value.as_str()),
            is_text: text.is_some() && !matches!(self.kind(), BodyType::Bytes | BodyType::Object),
        })
    }

    fn value_of(&self, name: &str) -> Option<String> {
        let header = self.headers.iter().rfind(|header| header.name == name);
        header.map(|header| header.text()).or_else(|| match name {
            "message_id" => self.message_id.clone(),
            "content_type" => self.content_type.clone(),
            _ => self.properties.get(name).cloned(),
        })
    }

    fn to_message(&self) -> Message {
        self.clone()
    }
}
