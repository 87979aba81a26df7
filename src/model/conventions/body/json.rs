//! Finds several values of a JSON text in one pass, and skips the rest without building it.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use smallvec::SmallVec;

use super::Unreadable;

/// A longer value is cut. That is ample for an id, a name or a status.
const LONGEST_VALUE: usize = 1_024;
const MAX_STEPS: usize = 16;

/// A JSON pointer (RFC 6901), which also leads into a string that holds JSON.
#[derive(Clone, Debug, PartialEq)]
pub struct Pointer(Vec<String>);

impl FromStr for Pointer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut steps = text.split('/');
        if steps.next() != Some("") {
            return Err(format!(
                "a place in the body starts with a slash, and has one before each further key: write \"body:/{}\"",
                text.trim_start_matches(['$', '.']).replace('.', "/")
            ));
        }
        let steps: Vec<_> = steps.map(|it| it.replace("~1", "/").replace("~0", "~")).collect();
        if steps.len() > MAX_STEPS {
            return Err(format!("a place in the body can have at most {MAX_STEPS} keys"));
        }
        Ok(Self(steps))
    }
}

/// For each value that is still sought, its place in the result and the steps that lead to it.
type Sought<'a> = SmallVec<[(usize, &'a [String]); 8]>;

/// The text must be one whole object or array.
pub fn values(json: &[u8], pointers: &[Pointer]) -> Result<Vec<Option<String>>, Unreadable> {
    let text = std::str::from_utf8(json).map_err(|_| Unreadable)?.trim_start_matches('\u{feff}');
    let mut found = vec![None; pointers.len()];
    let sought: Sought = pointers.iter().map(|it| &it.0[..]).enumerate().collect();
    search(text, &sought, &mut found).map_err(|_| Unreadable)?;
    keep(text, &sought, &mut found);
    Ok(found)
}

fn search(text: &str, sought: &Sought, found: &mut [Option<String>]) -> serde_json::Result<()> {
    let mut parser = serde_json::Deserializer::from_str(text);
    parser.deserialize_any(Search { sought, found })?;
    parser.end()
}

/// Stores `text` for each pointer that has no step left.
fn keep(text: &str, sought: &Sought, found: &mut [Option<String>]) {
    for (index, _) in sought.iter().filter(|(_, steps)| steps.is_empty()) {
        found[*index] = Some(text[..text.floor_char_boundary(LONGEST_VALUE)].to_owned());
    }
}

/// Borrows a string that has no escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct Search<'a, 'steps> {
    sought: &'a Sought<'steps>,
    found: &'a mut [Option<String>],
}

impl<'steps> Search<'_, 'steps> {
    fn below(&self, is_next: impl Fn(&str) -> bool) -> Sought<'steps> {
        let follow = |&(index, steps): &(usize, &'steps [String])| {
            let (next, rest) = steps.split_first()?;
            is_next(next).then_some((index, rest))
        };
        self.sought.iter().filter_map(follow).collect()
    }

    fn take(&mut self, value: &RawValue, sought: &Sought) {
        let text = match value.get() {
            "null" => return,
            raw if raw.starts_with('"') => {
                serde_json::from_str(raw).map_or(raw.into(), |Text(it)| it)
            }
            raw => Cow::from(raw),
        };
        keep(&text, sought, self.found);
        if sought.iter().any(|(_, steps)| !steps.is_empty()) {
            // A value that is no object or array has nothing below it.
            let _ = search(&text, sought, self.found);
        }
    }
}

impl<'de> Visitor<'de> for Search<'_, '_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<(), A::Error> {
        while let Some(Text(key)) = entries.next_key()? {
            let below = self.below(|step| step == key);
            if below.is_empty() {
                entries.next_value::<IgnoredAny>()?;
            } else {
                self.take(entries.next_value()?, &below);
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        let mut position = 0_usize;
        while let Some(item) = items.next_element()? {
            let below = self.below(|step| step.parse() == Ok(position));
            if !below.is_empty() {
                self.take(item, &below);
            }
            position += 1;
        }
        Ok(())
    }
}
