//! The parts of a message that a convention can name.

use std::str::FromStr;

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use serde::{Deserialize, Deserializer};

use super::one_or_many::field_or_table;
use crate::model::conventions::body::Pointer;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum Field {
    CorrelationId,
    MessageId,
    ReplyTo,
    /// The queue or topic.
    Address,
    RoutingKey,
    /// A property of the protocol's own, such as `content_type`.
    Property(String),
    Header(String),
    /// A value in a JSON body.
    Body(Pointer),
    /// The first bytes of the body, which can rule a message out before its body is parsed.
    BodyStart,
    /// The class of the exception in a serialised Java object.
    JavaException,
    /// The class of a pickled Python object.
    PickleClass,
}

impl Field {
    pub fn reads_body(&self) -> bool {
        matches!(self, Self::Body(_) | Self::BodyStart | Self::JavaException | Self::PickleClass)
    }
}

impl TryFrom<String> for Field {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const PROPERTIES: [&str; 5] =
            ["type", "content_type", "content_encoding", "app_id", "priority"];
        let text = text.trim();
        Ok(match text.split_once(':').map(|(kind, name)| (kind.trim_end(), name.trim_start())) {
            Some(("header", name)) if !name.is_empty() => Self::Header(name.to_owned()),
            Some(("property", name)) if PROPERTIES.contains(&name) => {
                Self::Property(name.to_owned())
            }
            Some(("property", name)) => {
                return Err(format!(
                    "{name:?} is not a property: use one of {}, or \"header:{name}\"",
                    PROPERTIES.join(", ")
                ));
            }
            Some(("body", pointer)) => Self::Body(Pointer::from_str(pointer)?),
            _ => match text {
                "correlation_id" => Self::CorrelationId,
                "message_id" => Self::MessageId,
                "reply_to" => Self::ReplyTo,
                "address" => Self::Address,
                "routing_key" => Self::RoutingKey,
                "body_start" => Self::BodyStart,
                "java_exception" => Self::JavaException,
                "pickle_class" => Self::PickleClass,
                _ => {
                    return Err(format!(
                        "{text:?} is not a field: write \"header:NAME\", \"body:/json/pointer\", \"property:NAME\", \
                         or one of correlation_id, message_id, reply_to, address, routing_key, body_start, java_exception, pickle_class"
                    ));
                }
            },
        })
    }
}

/// A regular expression over bytes. Matching takes time in proportion to the input.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    text: String,
    regex: Regex,
}

impl Pattern {
    pub fn matches(&self, bytes: &[u8]) -> bool {
        self.regex.is_match(bytes)
    }

    /// What the first group matches, or the whole match if there is no group.
    pub fn extract<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let mut captures = self.regex.create_captures();
        self.regex.captures(bytes, &mut captures);
        Some(&bytes[captures.get_group(1).or(captures.get_group(0))?])
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let built = Regex::builder()
            .configure(Regex::config().utf8_empty(false))
            .syntax(syntax::Config::new().utf8(false).unicode(false))
            .build(&text);
        match built {
            Ok(regex) => Ok(Self { text, regex }),
            Err(error) => {
                // The library's report draws the pattern over several lines, and ends in the cause.
                let report = error.syntax_error().map_or(error.to_string(), ToString::to_string);
                let cause = report.lines().last().unwrap_or_default().trim_start_matches("error: ");
                Err(format!("this is not a regular expression: {cause}"))
            }
        }
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

/// A field, or the part of it that a pattern extracts.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub field: Field,
    pub extract: Option<Pattern>,
}

impl<'de> Deserialize<'de> for Source {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Keys {
            field: Field,
            extract: Option<Pattern>,
        }
        let Keys { field, extract } = field_or_table(deserializer)?;
        Ok(Self { field, extract })
    }
}
