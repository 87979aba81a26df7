//! Tests messages against a selection's conditions, and tells "no message matches" from "this
//! condition cannot apply here", which would otherwise read as "all is well".

use std::collections::BTreeSet;
use std::ops::Range;

use memchr::memmem::Finder;

use super::filter;
use super::select::Select;
use super::summary::{MessageSummary, Origin, QueueSemantics};
use crate::model::Timestamp;
use crate::model::body::compression::MAX_DECOMPRESSED;
use crate::model::body::{Contents, json};
use crate::model::conventions::body::{Pointer, plain_json_values};
use crate::model::explain::plural::counted;
use crate::model::text::alternatives;
use crate::model::time_input::{parse_instant, parse_start};

const LONGEST_CONDITION: usize = 20_000;
const MAX_CONDITIONS: usize = 100;
/// The most groups that are remembered, for the error about a group that does not exist.
const MAX_GROUPS_SEEN: usize = 100;

#[derive(Debug)]
enum Test {
    Group(String),
    Sent(Range<Timestamp>),
    Died(Range<Timestamp>),
    /// In lower case.
    Cause(String),
    Header {
        name: String,
        value: String,
    },
    Field {
        path: String,
        pointer: Pointer,
        value: String,
    },
    /// The text, and the same with JSON's white space removed.
    Contains(Box<[Finder<'static>; 2]>),
}

#[derive(Debug)]
struct Condition {
    test: Test,
    /// How many messages had what the test looks at, and how many lacked that.
    applied: u64,
    lacking: u64,
}

/// Why a search that found nothing is an error.
#[derive(Debug, PartialEq, Eq)]
pub enum Mismatch {
    NoSuchGroup(String),
    CannotApply(String),
}

#[derive(Debug, Default)]
pub struct Search {
    /// The cheapest first. A message is tested only until one fails.
    conditions: Vec<Condition>,
    /// The filter that the broker applies itself.
    pub selector: Option<String>,
    groups_seen: BTreeSet<Origin>,
    /// The group that was asked for by its id, once a message of it has been seen.
    pub group: Option<Origin>,
}

impl Search {
    /// An error starts with the name of the condition at fault.
    pub fn new(select: &Select, semantics: QueueSemantics, now: Timestamp) -> Result<Self, String> {
        let is_bad =
            |(_, text): &(&str, &str)| text.trim().is_empty() || text.len() > LONGEST_CONDITION;
        if let Some((name, _)) = select.conditions().find(is_bad) {
            return Err(format!(
                "{name}: it is empty or over {LONGEST_CONDITION} bytes; write a shorter one, or leave it out to select all"
            ));
        }
        let sent = period(("since", &select.since), ("until", &select.until), now)?;
        let died =
            period(("diedSince", &select.died_since), ("diedUntil", &select.died_until), now)?;
        let mut tests = Vec::new();
        tests.extend(select.group.as_ref().map(|group| Test::Group(group.trim().to_owned())));
        tests.extend(sent.map(Test::Sent).into_iter().chain(died.map(Test::Died)));
        tests.extend(select.cause.as_ref().map(|text| Test::Cause(text.trim().to_lowercase())));

        let own_filter = select.filter.as_deref().filter(|_| !semantics.has_selectors);
        let mut headers = own_filter.map(filter::parse).transpose()?.unwrap_or_default();
        for text in &select.header {
            headers.push(name_and_value("header", "region=eu", text)?);
        }
        tests.extend(headers.into_iter().map(|(name, value)| Test::Header { name, value }));
        for text in &select.field {
            let (path, value) = name_and_value("field", "customer.id=4711", text)?;
            let pointer = pointer(&path).map_err(|fault| format!("field: {fault}"))?;
            tests.push(Test::Field { path, pointer, value });
        }
        tests.extend(select.contains.as_ref().map(|text| {
            // Only a piece of JSON has white space that may be missing from the body.
            let compact = if text.contains("\":") { json::compacted(text) } else { text.clone() };
            Test::Contains([text, &compact].map(|it| Finder::new(it).into_owned()).into())
        }));
        if tests.len() > MAX_CONDITIONS {
            return Err(format!("give at most {MAX_CONDITIONS} conditions"));
        }
        Ok(Self {
            conditions: tests
                .into_iter()
                .map(|test| Condition { test, applied: 0, lacking: 0 })
                .collect(),
            selector: select.filter.clone().filter(|_| semantics.has_selectors),
            ..Self::default()
        })
    }

    /// Whether there is any condition besides the broker's selector.
    pub fn has_conditions(&self) -> bool {
        !self.conditions.is_empty()
    }

    /// Whether a scan must read more of each message than its summary.
    pub fn needs_contents(&self) -> bool {
        let reads = |it: &Condition| {
            matches!(it.test, Test::Header { .. } | Test::Field { .. } | Test::Contains(_))
        };
        self.conditions.iter().any(reads)
    }

    /// Each header or property that a match has, with its value.
    pub fn headers(&self) -> Vec<(String, String)> {
        let pairs = self.conditions.iter().filter_map(|condition| match &condition.test {
            Test::Header { name, value } => Some((name.clone(), value.clone())),
            _ => None,
        });
        pairs.collect()
    }

    pub fn matches(&mut self, summary: &MessageSummary, contents: &dyn Contents) -> bool {
        let origin = &summary.origin;
        self.conditions.iter_mut().all(|condition| {
            let outcome = condition.test.passes(summary, contents);
            if let Test::Group(name) = &condition.test {
                if self.groups_seen.len() < MAX_GROUPS_SEEN && !self.groups_seen.contains(origin) {
                    self.groups_seen.insert(origin.clone());
                }
                if outcome.is_some() && condition.applied == 0 && origin.group_id() == *name {
                    self.group = Some(origin.clone());
                }
            }
            condition.applied += u64::from(outcome.is_some());
            condition.lacking += u64::from(outcome.is_none());
            outcome == Some(true)
        })
    }

    /// Call this after the scan. Returns a warning for each condition that left messages out without
    /// a verdict, or an error if a condition applied to no message at all.
    pub fn finish(&self) -> Result<Vec<String>, Mismatch> {
        let mut warnings = Vec::new();
        for Condition { test, applied, lacking } in
            self.conditions.iter().filter(|it| it.lacking > 0)
        {
            let (lacked, remedy) = match test {
                Test::Group(_) if *applied > 0 => continue,
                Test::Group(name) => return Err(Mismatch::NoSuchGroup(self.no_such_group(name))),
                Test::Sent(_) => (
                    "a time of sending".to_owned(),
                    "select by the time of death, or by the contents",
                ),
                Test::Died(_) => {
                    ("a known time of death".to_owned(), "select by the time of sending")
                }
                Test::Cause(_) => {
                    ("a recorded cause".to_owned(), "select by the origin, or by the contents")
                }
                Test::Header { name, .. } => (
                    format!("a header or property {name:?}"),
                    "check the name, or search the bodies for a text or a field",
                ),
                Test::Field { path, .. } => (
                    format!("a JSON body with a value at {path:?}"),
                    "check the path, or search the bodies for a text",
                ),
                Test::Contains(_) => {
                    ("a body that can be read whole".to_owned(), "show one to see why")
                }
            };
            let count = counted(*lacking, "message");
            if *applied == 0 {
                return Err(Mismatch::CannotApply(format!(
                    "the search cannot apply: of {count} tested, none has {lacked}; {remedy}"
                )));
            }
            if matches!(test, Test::Sent(_) | Test::Died(_) | Test::Contains(_)) {
                warnings.push(format!("the search has left out {count} for lack of {lacked}"));
            }
        }
        Ok(warnings)
    }

    fn no_such_group(&self, name: &str) -> String {
        let groups =
            self.groups_seen.iter().map(|it| format!("{} ({})", it.group_id(), it.describe()));
        let groups = alternatives(name, groups.collect::<Vec<_>>().iter().map(String::as_str));
        format!("no group has the id or the origin {name:?}; the groups are {groups}")
    }
}

impl Test {
    /// Returns `None` if the message lacks what the test looks at.
    fn passes(&self, summary: &MessageSummary, contents: &dyn Contents) -> Option<bool> {
        match self {
            Self::Group(name) => summary.origin.is_in_group(name).then_some(true),
            Self::Sent(period) => Some(period.contains(&summary.sent_at?)),
            Self::Died(period) => Some(period.contains(&summary.died_at?)),
            Self::Cause(wanted) => {
                let texts = [&summary.origin.cause, &summary.origin.error, &summary.error_text];
                texts.into_iter().flatten().map(|text| text.to_lowercase().contains(wanted)).max()
            }
            Self::Header { name, value } => Some(contents.value_of(name)? == *value),
            Self::Field { pointer, value, .. } => {
                let body = contents.body()?;
                let plain = body.decompressed(MAX_DECOMPRESSED);
                let text = body.text(&plain)?;
                let found = plain_json_values(text.as_bytes(), std::slice::from_ref(pointer));
                // An object or an array never equals a plain value, so the path must be at fault.
                let found = found.ok()?.pop()??;
                (!json::may_be(&found) || json::may_be(value)).then(|| found == *value)
            }
            Self::Contains(finders) => contains(finders, contents),
        }
    }
}

fn contains([exact, compact]: &[Finder; 2], contents: &dyn Contents) -> Option<bool> {
    let body = contents.body()?;
    let plain = body.decompressed(MAX_DECOMPRESSED);
    let is_in_text = || {
        let Some(text) = body.text(&plain) else { return false };
        let has_other_form = exact.needle() != compact.needle() || text.contains('\\');
        exact.find(text.as_bytes()).is_some()
            || (has_other_form
                && json::may_be(&text)
                && [json::unescaped, json::compacted]
                    .iter()
                    .any(|form| compact.find(form(&text).as_bytes()).is_some()))
    };
    let is_found = exact.find(&plain.bytes).is_some() || is_in_text();
    (is_found || plain.fault.is_none()).then_some(is_found)
}

type Bound<'a> = (&'static str, &'a Option<String>);

fn period(start: Bound, end: Bound, now: Timestamp) -> Result<Option<Range<Timestamp>>, String> {
    let read = |(name, text): Bound, parse: fn(&str, Timestamp) -> Result<Timestamp, String>| {
        text.as_ref()
            .map(|text| parse(text, now).map_err(|fault| format!("{name}: {fault}")))
            .transpose()
    };
    match (read(start, parse_start)?, read(end, parse_instant)?) {
        (None, None) => Ok(None),
        (Some(from), Some(until)) if until <= from => {
            Err(format!("{}: it is not later than {}; swap the two", end.0, start.0))
        }
        (from, until) => Ok(Some(from.unwrap_or(Timestamp::MIN)..until.unwrap_or(Timestamp::MAX))),
    }
}

/// Splits `name=value`. Spaces around both and quotes around either are dropped.
fn name_and_value(condition: &str, example: &str, text: &str) -> Result<(String, String), String> {
    let unquoted = |text: &str| {
        let text = text.trim();
        let inner = ['"', '\''].into_iter().find_map(|it| text.strip_prefix(it)?.strip_suffix(it));
        inner.unwrap_or(text).to_owned()
    };
    let pair = text.split_once('=').map(|(name, value)| (unquoted(name), unquoted(value)));
    pair.filter(|(name, _)| !name.is_empty() && !name.ends_with(['!', '<', '>'])).ok_or_else(|| {
        format!("{condition}: {text:?} is not a name, = and a value; write it as {example}")
    })
}

/// Reads `lines[0].sku`, also after `$.` or `.`, or a JSON pointer such as `/lines/0/sku`.
fn pointer(path: &str) -> Result<Pointer, String> {
    if path.starts_with('/') {
        return path.parse();
    }
    let keys = path.strip_prefix("$.").unwrap_or(path).split(['.', '[', ']']);
    let keys =
        keys.filter(|key| !key.is_empty()).map(|key| key.replace('~', "~0").replace('/', "~1"));
    keys.fold(String::new(), |pointer, key| pointer + "/" + &key).parse()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;
    use crate::model::body::compression::Compression;
    use crate::model::message::{BodyType, Message};
    use crate::model::testing::at;

    fn letter(id: i64, body: &[u8], error: &str) -> (MessageSummary, Message) {
        let mut origin = Origin { queue: Some("orders".into()), ..Origin::default() };
        origin.set_cause(Some(&"Refused".into()), Some(&error.into()));
        let died_at = (id > 0).then(|| at(id * 1_000));
        let summary = MessageSummary {
            id,
            origin,
            died_at,
            error_text: Some(error.into()),
            ..MessageSummary::default()
        };
        let headers = vec![format!("x-region={}", ["eu", "us"][id as usize % 2]).parse().unwrap()];
        let mut message =
            Message { headers, body_type: Some(BodyType::Bytes), ..Message::default() };
        message.set_bytes(body);
        (summary, message)
    }

    fn found(select: Json) -> Result<(Vec<i64>, Vec<String>), String> {
        let packed =
            Compression::Gzip.compress(br#"{"customer":{"id":4711,"name":"Ada"}}"#).unwrap();
        let letters = [
            letter(
                0,
                br#"{"customer":{"id":47110,"name":"Zo\u00eb"},"lines":[{"sku":"a"}]}"#,
                "HTTP 503",
            ),
            letter(1, &packed, "HTTP 502"),
            letter(2, b"\xac\xed\0\x05t\0\x044711", "unknown currency"),
        ];
        let select = serde_json::from_value(select).unwrap();
        let mut search = Search::new(&select, QueueSemantics::default(), at(60_000))?;
        let ids =
            letters.iter().filter(|it| search.matches(&it.0, &it.1)).map(|it| it.0.id).collect();
        Ok((ids, search.finish().map_err(|mismatch| format!("{mismatch:?}"))?))
    }

    #[test]
    fn each_condition_finds_what_a_person_would_see() {
        let http = letter(0, b"", "HTTP 500").0.origin.group_id();
        for (select, ids) in [
            (json!({"contains": "4711"}), &[0, 1, 2][..]),
            (json!({"contains": "Zoë"}), &[0]),
            (json!({"contains": "\"name\": \"Ada\""}), &[1]),
            (json!({"contains": "nobody"}), &[]),
            (json!({"field": ["customer.id = 4711"]}), &[1]),
            (json!({"field": ["$.lines[0].sku='a'", "/customer/name=Zoë"]}), &[0]),
            (json!({"header": ["x-region=eu"], "contains": "customer"}), &[0]),
            (json!({"filter": "x-region = 'us'"}), &[1]),
            (json!({"cause": "http 503"}), &[0]),
            (json!({"group": http}), &[0, 1]),
            (json!({"group": "orders "}), &[0, 1, 2]),
        ] {
            assert_eq!(found(select.clone()), Ok((ids.to_vec(), Vec::new())), "{select}");
        }
        let (ids, warnings) = found(json!({"diedSince": "58500ms", "diedUntil": "now"})).unwrap();
        assert_eq!(ids, [2]);
        assert_eq!(
            warnings,
            ["the search has left out 1 message for lack of a known time of death"]
        );
    }

    #[test]
    fn a_condition_that_cannot_apply_is_an_error() {
        for (select, cause) in [
            (json!({"filter": "customer.id = 4711"}), "search the bodies"),
            (json!({"filter": "body LIKE '%4711%'"}), "search the bodies"),
            (json!({"field": ["client.id=4711"]}), "check the path"),
            (json!({"field": ["customer.id != 4711"]}), "write it as"),
            (json!({"since": "2h"}), "a time of sending"),
            (json!({"diedSince": "1s", "diedUntil": "2s"}), "swap the two"),
            (json!({"group": "Refused"}), "(orders: Refused: HTTP #)"),
            (json!({"contains": " "}), "it is empty"),
        ] {
            let error = found(select).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
