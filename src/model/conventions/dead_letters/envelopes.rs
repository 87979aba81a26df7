//! Dead letters that a framework has wrapped in a message of its own, with the original's
//! properties written as JSON. A replay sends the original.

use serde_json::Value as Json;

use super::{CONVENTIONS, FailureInfo, OriginKind, Place, queues};
use crate::model::conventions::Headers;
use crate::model::escaping::escape;
use crate::model::message::{Header, Message, Typed};

pub const UNREADABLE: &str = "the failed message in it cannot be read; move it instead";
/// Headers that are nested more deeply are not rebuilt.
pub(super) const DEEPEST: usize = 16;
const PERSISTENT: u64 = 2;

/// A message that may wrap another.
pub struct Envelope<'a> {
    pub headers: &'a dyn Headers,
    /// The message's `type` property.
    pub kind: Option<&'a str>,
    pub body: &'a [u8],
    pub place: Place<'a>,
}

pub struct Unwrapped {
    pub failure: FailureInfo,
    /// The message that failed, or why it cannot be rebuilt as it was.
    pub original: Result<Message, &'static str>,
    /// False if the framework kept only the body.
    pub keeps_headers: bool,
}

pub fn unwrap(envelope: &Envelope) -> Option<Unwrapped> {
    let mut unwrapped = CONVENTIONS.iter().find_map(|convention| match convention.origin {
        OriginKind::Envelope(unwrap) => unwrap(envelope),
        _ => None,
    })?;
    queues::restore_parked(&mut unwrapped.failure, envelope.headers, envelope.place);
    Some(unwrapped)
}

/// An object's field, or null. Frameworks spell `content_type` as `ContentType` or `contentType`.
pub(super) fn field<'a>(object: &'a Json, name: &str) -> &'a Json {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| *byte != b'_').map(|byte| byte.to_ascii_lowercase())
    }
    let mut fields = object.as_object().into_iter().flatten();
    fields.find(|(own, _)| letters(own).eq(letters(name))).map_or(&Json::Null, |(_, value)| value)
}

/// Rebuilds a message. `value` reads one header's value, at a depth of nesting. The time to live is
/// left out, as a replay restores that only where it is safe.
pub(super) fn message(
    properties: &Json,
    body: &[u8],
    value: fn(&Json, usize) -> Option<Typed>,
) -> Result<Message, &'static str> {
    let text = |name: &str| Some(escape(field(properties, name).as_str()?.as_bytes()).into_owned());
    let number = |name: &str| field(properties, name).as_u64().filter(|number| *number > 0);
    let names = ["content_encoding", "correlation_id", "reply_to", "type", "user_id", "app_id"];
    let texts = names.into_iter().filter_map(|name| Some((name.to_owned(), text(name)?)));
    let sent_at = number("timestamp").map(|at| ("timestamp".to_owned(), at.to_string()));
    let headers = table(field(properties, "headers"), 0, value).ok_or(UNREADABLE)?;
    let mut message = Message {
        message_id: text("message_id"),
        content_type: text("content_type"),
        durable: number("delivery_mode").map(|mode| mode == PERSISTENT),
        priority: number("priority").and_then(|priority| priority.try_into().ok()),
        headers: headers.into_iter().map(|(name, value)| Header::new(name, value)).collect(),
        properties: texts.chain(sent_at).collect(),
        ..Message::default()
    };
    message.set_bytes(body);
    Ok(message)
}

/// The entries of an object, without the name of the .NET type that Json.NET adds to them.
pub(super) fn table(
    object: &Json,
    depth: usize,
    value: fn(&Json, usize) -> Option<Typed>,
) -> Option<Vec<(String, Typed)>> {
    let entries = object.as_object().into_iter().flatten().filter(|(name, _)| *name != "$type");
    entries
        .map(|(name, json)| Some((escape(name.as_bytes()).into_owned(), value(json, depth + 1)?)))
        .collect()
}

/// A header's value that is written as plain JSON, which does not keep the width of a number.
pub(super) fn plain_value(json: &Json, depth: usize) -> Option<Typed> {
    Some(match json {
        _ if depth > DEEPEST => return None,
        Json::Null => Typed::Null,
        Json::Bool(flag) => Typed::Boolean(*flag),
        Json::Number(number) => {
            number.as_i64().map(Typed::Long).or(number.as_f64().map(Typed::Double))?
        }
        Json::String(text) => Typed::String(text.clone()),
        Json::Array(items) => {
            Typed::Array(items.iter().map(|it| plain_value(it, depth + 1)).collect::<Option<_>>()?)
        }
        Json::Object(_) => Typed::Table(table(json, depth, plain_value)?),
    })
}
