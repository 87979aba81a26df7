//! Checks an edit of one message against the original, and works out the copy's body and headers.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value as Json;
use utoipa::ToSchema;

use crate::model::body::compression::MAX_DECOMPRESSED;
use crate::model::body::{Body, Contents, json};
use crate::model::message::{
    BodyEncoding, BodyFormat, BodyType, Decoded, Header, HeaderType, Message,
};

/// What a replay changes in its copy of one message.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Edit {
    /// The new body. Text is compressed as the original was. Base64 is sent as it is.
    pub body: Option<String>,
    pub body_encoding: Option<BodyEncoding>,
    /// Each replaces the header of its name, or is added. Also as an object of names and values.
    #[serde(deserialize_with = "list_or_object")]
    pub headers: Vec<Header>,
    pub remove_headers: Vec<String>,
}

fn list_or_object<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Header>, D::Error> {
    let header = |(name, value): (String, Json)| {
        let r#type = match &value {
            Json::Null => HeaderType::Null,
            Json::Bool(_) => HeaderType::Boolean,
            Json::Number(number) if number.is_f64() => HeaderType::Double,
            Json::Number(_) => HeaderType::Long,
            _ => HeaderType::String,
        };
        Header { name, r#type, value }
    };
    match Json::deserialize(deserializer)? {
        Json::Null => Ok(Vec::new()),
        Json::Object(fields) => Ok(fields.into_iter().map(header).collect()),
        list => Vec::deserialize(list).map_err(serde::de::Error::custom),
    }
}

/// An edit that has been checked against its message.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    /// The copy's bytes, if they differ from the original's.
    pub body: Option<Vec<u8>>,
    pub headers: Vec<Header>,
    removed: Vec<String>,
}

impl Changes {
    /// Whether the copy goes without the original's header of this name.
    pub fn drops(&self, name: &[u8]) -> bool {
        let replaced = self.headers.iter().map(|header| &header.name);
        replaced.chain(&self.removed).any(|dropped| dropped.as_bytes() == name)
    }

    pub fn has_header_changes(&self) -> bool {
        !self.headers.is_empty() || !self.removed.is_empty()
    }

    pub fn apply(&self, mut message: Message) -> Message {
        // On Kafka and Artemis the content type is that of a header.
        let is_type = |it: &Header| it.value.as_str() == message.content_type.as_deref();
        let stated_in =
            message.headers.iter().find(|it| is_type(it) && self.drops(it.name.as_bytes()));
        if let Some(old) = stated_in {
            message.content_type =
                self.headers.iter().find(|it| it.name == old.name).map(Header::text);
        }
        message.headers.retain(|header| !self.drops(header.name.as_bytes()));
        message.headers.extend_from_slice(&self.headers);
        match (&self.body, message.kind()) {
            (Some(bytes), BodyType::Text) => {
                message.set_text(Some(String::from_utf8_lossy(bytes).into()))
            }
            (Some(bytes), _) => message.set_bytes(bytes),
            (None, _) => {}
        }
        message
    }

    /// What is changed, with no value: for the audit log.
    pub fn describe(&self) -> String {
        let set = self.headers.iter().map(|header| format!("header {} set", header.name));
        let removed = self.removed.iter().map(|name| format!("header {name} removed"));
        let body = self.body.as_ref().map(|_| "body replaced".to_owned());
        body.into_iter().chain(set).chain(removed).collect::<Vec<_>>().join(", ")
    }
}

impl Edit {
    /// The text that a person is given to edit, from a message that the API has decoded.
    pub fn editable_text(message: &Message) -> Result<&str, &'static str> {
        match &message.decoded {
            _ if matches!(message.kind(), BodyType::Map | BodyType::Stream) => {
                Err("the body is a map or a list, whose types JSON does not keep")
            }
            Some(Decoded { format: BodyFormat::Binary, .. }) => Err("the body is binary"),
            Some(Decoded { is_cut: false, text, .. }) => Ok(text),
            _ => Err("the body is too large to show whole"),
        }
    }

    /// Undoes what showing the text has done to it: JSON that was on one line goes back on one, and
    /// line ends that an editor or a browser has changed are the original's again.
    pub fn in_layout_of(message: &Message, edited: &str) -> String {
        let Some(body) = message.body() else { return edited.to_owned() };
        let plain = body.decompressed(MAX_DECOMPRESSED);
        let old = body.text(&plain).unwrap_or_default();
        let edited = edited.replace("\r\n", "\n");
        let is_json =
            json::may_be(&old) && json::check(&old).is_ok() && json::check(&edited).is_ok();
        if is_json && json::compacted(&edited) == json::compacted(&old) {
            old.into_owned()
        } else if is_json && !old.trim().contains('\n') {
            json::compacted(&edited)
        } else if old.contains("\r\n") {
            edited.replace('\n', "\r\n")
        } else {
            edited
        }
    }

    /// Fails with the reason if the edit changes nothing, or would not be valid in `original`.
    pub fn check(&self, original: &Message) -> Result<Changes, String> {
        if original.body_truncated {
            let why = original.body_note.as_deref().unwrap_or_default();
            return Err(format!("the message cannot be read whole: {why}"));
        }
        let has = |name: &String| original.headers.iter().any(|header| header.name == *name);
        if let Some(name) = self.remove_headers.iter().find(|name| !has(name)) {
            return Err(format!("the message has no header {name:?} to remove; check the name"));
        }
        let mut headers = BTreeMap::new();
        for header in &self.headers {
            let header = Header::new(&header.name, header.typed()?);
            if !original.headers.contains(&header) {
                headers.insert(header.name.clone(), header);
            }
        }
        let headers = headers.into_values().collect();
        let mut changes = Changes { body: None, headers, removed: self.remove_headers.clone() };
        if self.body.is_some() {
            let bytes = self.new_body(&changes.apply(original.clone()))?;
            changes.body = bytes.filter(|bytes| original.body_bytes().as_ref() != Ok(bytes));
        }
        match changes == Changes::default() {
            true => Err("the edit changes nothing; change the body or a header, or replay the message as it is".to_owned()),
            false => Ok(changes),
        }
    }

    /// Returns `None` if the new text is the same as the old.
    fn new_body(&self, message: &Message) -> Result<Option<Vec<u8>>, String> {
        let kind = message.kind();
        if matches!(kind, BodyType::Map | BodyType::Stream) {
            return Err(format!(
                "the body of a {} message cannot be edited, as JSON does not keep its types; edit only its headers, or send a new message",
                kind.to_string().to_lowercase()
            ));
        }
        let old = message.body().ok_or("the message's body cannot be read")?;
        let old_plain = old.decompressed(MAX_DECOMPRESSED);
        let old_text = old.text(&old_plain).filter(|_| old_plain.fault.is_none());
        let given = Message {
            body: self.body.clone(),
            body_encoding: self.body_encoding,
            ..Message::default()
        };
        let bytes = given.body_bytes()?;
        if bytes.len() > MAX_DECOMPRESSED {
            return Err(format!(
                "the new body is over {} MiB; send it as a new message",
                MAX_DECOMPRESSED >> 20
            ));
        }
        if given.is_base64() {
            let new = Body { bytes: Cow::from(&bytes), is_text: false, ..old };
            let plain = new.decompressed(MAX_DECOMPRESSED);
            match new.text(&plain) {
                _ if plain.fault.is_some() => {
                    return Err("the new body's compressed data is damaged or too large".to_owned());
                }
                Some(text) => check_syntax(&text, old.content_type, old_text.as_deref())?,
                None if old_text.is_some() => {
                    return Err(
                        "the new body is not text, as the original is; give it as text".to_owned()
                    );
                }
                None => {}
            }
            return Ok(Some(bytes));
        }

        let text = self.body.as_deref().unwrap_or_default();
        let Some(old_text) = old_text else {
            return Err("the body is binary or damaged, so text cannot replace it; give the new bytes in base64".to_owned());
        };
        check_syntax(text, old.content_type, Some(&old_text))?;
        if text == old_text {
            return Ok(None);
        }
        let charset =
            encoding_rs::Encoding::for_bom(&old_plain.bytes).map_or(old.charset(), |it| it.0);
        let (encoded, used, has_errors) = charset.encode(text);
        if has_errors || used != charset {
            return Err(format!(
                "the new text cannot be written in {}; give the new bytes in base64",
                charset.name()
            ));
        }
        match old_plain.compression {
            Some(compression) => {
                compression.compress(&encoded).map(Some).map_err(|it| it.to_string())
            }
            None => Ok(Some(encoded.into_owned())),
        }
    }
}

/// A body must be JSON or XML if its content type says so. So must one that replaces such a body,
/// as many senders give no content type or a general one.
fn check_syntax(
    text: &str,
    content_type: Option<&str>,
    old_text: Option<&str>,
) -> Result<(), String> {
    let stated = content_type.unwrap_or_default().to_lowercase();
    let old = old_text.unwrap_or_default();
    if stated.contains("ndjson") {
        let mut lines = text.lines().filter(|line| !line.trim().is_empty());
        lines.try_for_each(json::check).map_err(|fault| {
            format!("a line of the new body is not valid JSON ({fault}); correct it")
        })
    } else if stated.contains("json") || (json::may_be(old) && json::check(old).is_ok()) {
        json::check(text)
            .map_err(|fault| format!("the new body is not valid JSON ({fault}); correct it"))
    } else if stated.contains("xml") || (old.starts_with('<') && check_xml(old).is_ok()) {
        check_xml(text)
            .map_err(|fault| format!("the new body is not well-formed XML ({fault}); correct it"))
    } else {
        Ok(())
    }
}

/// No entity is expanded, and nothing is fetched.
fn check_xml(text: &str) -> Result<(), String> {
    use quick_xml::events::Event;
    let mut reader = quick_xml::Reader::from_str(text);
    let (mut depth, mut roots) = (0_usize, 0);
    loop {
        let event = reader.read_event().map_err(|fault| fault.to_string())?;
        if let Event::Start(tag) | Event::Empty(tag) = &event {
            tag.attributes().try_for_each(|it| it.map(drop)).map_err(|fault| fault.to_string())?;
            roots += usize::from(depth == 0);
        }
        match event {
            Event::Start(_) if depth == json::MAX_DEPTH => {
                return Err(json::Invalid::TooDeep.to_string());
            }
            Event::Start(_) => depth += 1,
            Event::End(_) => depth = depth.saturating_sub(1),
            Event::Eof if depth > 0 => return Err("an element is not closed".to_owned()),
            Event::Eof if roots != 1 => return Err("it must have one root element".to_owned()),
            Event::Eof => return Ok(()),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::body::compression::{Compression, decompress};

    fn edited(bytes: &[u8], content_type: &str, edit: Json) -> Result<Message, String> {
        let mut original = Message {
            body_type: Some(BodyType::Bytes),
            content_type: Some(content_type.to_owned()),
            headers: vec!["tries:int=3".parse().unwrap(), "region=eu".parse().unwrap()],
            ..Message::default()
        };
        original.set_bytes(bytes);
        Ok(serde_json::from_value::<Edit>(edit).unwrap().check(&original)?.apply(original))
    }

    #[test]
    fn a_new_body_is_compressed_and_encoded_as_the_original_was() {
        let packed = Compression::Zlib.compress(b"Zo\xeb").unwrap();
        let copy = edited(&packed, "text/plain; charset=latin1", json!({"body": "Noël"})).unwrap();
        let bytes = copy.body_bytes().unwrap();
        let plain = decompress(&bytes, None, 100);
        assert_eq!((plain.compression, &*plain.bytes), (Some(Compression::Zlib), &b"No\xebl"[..]));
    }

    #[test]
    fn only_the_named_headers_change() {
        let copy = edited(b"a", "", json!({"headers": {"region": "us", "ok": true}})).unwrap();
        let shown =
            copy.headers.iter().map(|it| format!("{} {} {}", it.name, it.r#type, it.text()));
        assert_eq!(Vec::from_iter(shown), ["tries INT 3", "ok BOOLEAN true", "region STRING us"]);
        assert_eq!(edited(b"a", "", json!({"removeHeaders": ["tries"]})).unwrap().headers.len(), 1);
    }

    #[test]
    fn an_edit_that_does_not_fit_its_message_is_refused() {
        let deep = "[".repeat(1_000_000) + &"]".repeat(1_000_000);
        for (bytes, content_type, edit, cause) in [
            (&b"{oops"[..], "application/json", json!({"body": "{\"a\":"}), "not valid JSON"),
            (b"{}", "text/plain", json!({"body": "{'a': 1}"}), "not valid JSON"),
            (b"{}", "", json!({"body": deep}), "levels deep"),
            (b"{}", "", json!({"body": "e29vcHM=", "bodyEncoding": "BASE64"}), "not valid JSON"),
            (b"<a/>", "", json!({"body": "<a><b></a>"}), "not well-formed XML"),
            (b"x", "text/xml", json!({"body": "<a>"}), "not closed"),
            (b"\0\x01", "", json!({"body": "text"}), "in base64"),
            (b"a", "text/plain; charset=latin1", json!({"body": "б"}), "cannot be written in"),
            (b"a", "", json!({"body": "a", "headers": {"region": "eu"}}), "changes nothing"),
            (b"a", "", json!({"removeHeaders": ["nope"]}), "no header"),
            (
                b"a",
                "",
                json!({"headers": [{"name": "n", "type": "INT", "value": "x"}]}),
                "does not fit",
            ),
        ] {
            let error = edited(bytes, content_type, edit).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
