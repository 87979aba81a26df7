//! Which messages a person asks for, as they wrote it. Browsing, grouping, exports and jobs all take
//! this one selection.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Which messages. All that is given must hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Select {
    /// The broker's own ids, as text or as numbers.
    #[schema(value_type = Option<Vec<String>>)]
    pub ids: Option<Vec<serde_json::Value>>,
    /// In the broker's filter syntax.
    pub filter: Option<String>,
    /// A group's id, or the name of an origin queue or address.
    pub group: Option<String>,
    /// The readable body has this text.
    pub contains: Option<String>,
    /// A JSON body has each of these, such as `customer.id=4711`.
    pub field: Vec<String>,
    /// The message has each of these headers or properties, such as `region=eu`.
    pub header: Vec<String>,
    /// The cause or the error's text has this text, in upper or lower case.
    pub cause: Option<String>,
    /// Sent from this time on, or this long ago.
    pub since: Option<String>,
    /// Sent before this time.
    pub until: Option<String>,
    /// Dead-lettered from this time on.
    pub died_since: Option<String>,
    /// Dead-lettered before this time.
    pub died_until: Option<String>,
    pub limit: Option<usize>,
    pub node: Option<String>,
    pub include_stale: bool,
    /// Also send records of a log that have been replayed or moved before.
    pub force: bool,
}

impl Select {
    /// The name of each condition, as a URL's parameter, and what it means.
    pub const CONDITIONS: [(&str, &str); 10] = [
        ("contains", "Body contains"),
        ("field", "JSON field"),
        ("header", "Header"),
        ("cause", "Cause contains"),
        ("group", "Group or origin"),
        ("filter", "Filter on headers"),
        ("diedSince", "Died since"),
        ("diedUntil", "Died before"),
        ("since", "Sent since"),
        ("until", "Sent before"),
    ];

    /// Adds the condition `name`. Returns `false` if there is no such condition, or if it takes one
    /// value and has one already.
    pub fn add_condition(&mut self, name: &str, value: &str) -> bool {
        let single = match name {
            "field" | "header" => {
                let list = if name == "field" { &mut self.field } else { &mut self.header };
                list.push(value.to_owned());
                return true;
            }
            "contains" => &mut self.contains,
            "cause" => &mut self.cause,
            "group" => &mut self.group,
            "filter" => &mut self.filter,
            "diedSince" => &mut self.died_since,
            "diedUntil" => &mut self.died_until,
            "since" => &mut self.since,
            "until" => &mut self.until,
            _ => return false,
        };
        single.replace(value.to_owned()).is_none()
    }

    /// The name and the value of each condition that is given, in the order of `CONDITIONS`.
    pub fn conditions(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let values: [&[String]; 10] = [
            self.contains.as_slice(),
            &self.field,
            &self.header,
            self.cause.as_slice(),
            self.group.as_slice(),
            self.filter.as_slice(),
            self.died_since.as_slice(),
            self.died_until.as_slice(),
            self.since.as_slice(),
            self.until.as_slice(),
        ];
        let named = Self::CONDITIONS.into_iter().zip(values);
        named.flat_map(|((name, _), values)| values.iter().map(move |value| (name, &**value)))
    }

    /// Whether selecting these messages requires reading each one.
    pub fn goes_by_content(&self) -> bool {
        self.ids.is_some() || self.conditions().next().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_condition_has_one_name_in_a_url_and_in_json() {
        for (name, _) in Select::CONDITIONS {
            let mut select = Select::default();
            assert!(select.add_condition(name, "x"));
            assert_eq!(Vec::from_iter(select.conditions()), [(name, "x")]);
            assert!(serde_json::json!(select)[name].to_string().contains("\"x\""), "{name}");
        }
    }
}
