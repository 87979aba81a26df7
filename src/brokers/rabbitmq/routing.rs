//! Where an exchange sends a message.

use serde::Deserialize;
use serde_json::Value as Json;

use super::catalog::{Definition, or_default};
use super::management::Management;
use super::policies::Policies;
use crate::brokers::BrokerError;
use crate::model::Name;

const BINDING_COLUMNS: &str = "destination,destination_type,routing_key,arguments";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Binding {
    pub destination: Name,
    destination_type: String,
    pub routing_key: String,
    #[serde(deserialize_with = "or_default")]
    pub arguments: Definition,
}

impl Binding {
    pub fn leads_to_queue(&self) -> bool {
        self.destination_type == "queue"
    }

    /// Whether this asks for a header that names the destination, as a caller's reply queue does to
    /// get back its own requests.
    pub fn is_addressed(&self) -> bool {
        self.arguments.values().any(|value| value.as_str() == Some(&self.destination))
    }

    /// `has_header` tells whether the message has a header of that name and value.
    pub fn matches_headers(&self, has_header: impl Fn(&str, &Json) -> bool) -> bool {
        let mode = self.arguments.get("x-match").and_then(Json::as_str).unwrap_or("all");
        let counts = |name: &str| match mode.ends_with("-with-x") {
            true => name != "x-match",
            false => !name.starts_with("x-"),
        };
        let conditions = self.arguments.iter().filter(|(name, _)| counts(name));
        let mut results = conditions.map(|(name, value)| has_header(name, value));
        if mode.starts_with("any") { results.any(|it| it) } else { results.all(|it| it) }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Exchange {
    r#type: String,
    #[serde(deserialize_with = "or_default")]
    arguments: Definition,
    #[serde(deserialize_with = "or_default")]
    policy: Option<String>,
    auto_delete: bool,
    bindings: Vec<Binding>,
    /// Where a message goes that matches no binding. Only `under` fills this in.
    #[serde(skip)]
    pub alternate: Option<Name>,
}

impl Exchange {
    /// Reads an exchange and its bindings. An exchange that does not exist reads as one with no
    /// bindings.
    pub async fn read(management: &Management, name: &str) -> Result<Self, BrokerError> {
        let path = ["exchanges", &management.vhost, name, "bindings", "source"];
        let Some(exchange) =
            management.find::<Self>(&path[..3], &[("disable_stats", "true")]).await?
        else {
            return Ok(Self::default());
        };
        let bindings = management.find(&path, &[("columns", BINDING_COLUMNS)]).await?;
        let mut bindings: Vec<Binding> = bindings.unwrap_or_default();
        // A tap's queue keeps nothing, so a message that reaches only that queue is lost.
        bindings.retain(|binding| !super::names::is_internal(&binding.destination));
        Ok(Self { bindings, ..exchange })
    }

    pub fn under(self, name: &str, policies: &Policies) -> Self {
        let own = self.arguments.get("alternate-exchange").and_then(Json::as_str).map(Name::from);
        let alternate = own.or_else(|| policies.alternate_exchange(name, self.policy.as_deref()));
        Self { alternate: alternate.filter(|_| self.exists()), ..self }
    }

    /// Whether a copy of a binding changes nothing for the other queues. With most plugins' types it
    /// would take messages from them. It could also keep an auto-delete exchange alive, or outlast
    /// its original and so keep messages from an alternate exchange.
    pub fn tolerates_copied_binding(&self) -> bool {
        let is_standard = matches!(&*self.r#type, "direct" | "topic" | "fanout" | "headers");
        is_standard && !self.auto_delete && self.alternate.is_none()
    }

    pub fn exists(&self) -> bool {
        !self.r#type.is_empty()
    }

    /// The delayed-message plugin's exchange routes as the type that it names.
    fn kind(&self) -> &str {
        self.arguments.get("x-delayed-type").and_then(Json::as_str).unwrap_or(&self.r#type)
    }

    pub fn routes_by_headers(&self) -> bool {
        self.kind() == "headers"
    }

    /// Whether the bindings alone say where a message goes, which is not so for most plugins' types.
    pub fn is_predictable(&self) -> bool {
        matches!(self.kind(), "direct" | "topic" | "fanout" | "headers")
    }

    /// The bindings that a message with this key may follow.
    pub fn follow<'a>(&'a self, key: Option<&'a str>) -> impl Iterator<Item = &'a Binding> {
        let kind = self.kind();
        self.bindings.iter().filter(move |binding| match (kind, key) {
            ("direct", Some(key)) => binding.routing_key == key,
            ("topic", Some(key)) => topic_matches(&binding.routing_key, key),
            _ => true,
        })
    }

    /// The queue that a message with this key reaches, if it can be only one.
    pub fn sole_queue(&self, key: &str) -> Option<Name> {
        let mut bindings = self.follow(Some(key));
        let first = bindings.next().filter(|first| first.leads_to_queue())?;
        bindings
            .all(|other| other.leads_to_queue() && other.destination == first.destination)
            .then(|| first.destination.clone())
    }
}

/// `*` stands for one word, and `#` for any number.
fn topic_matches(pattern: &str, key: &str) -> bool {
    let words: Vec<&str> = key.split('.').filter(|_| !key.is_empty()).collect();
    // Whether the pattern so far matches the first n words.
    let mut matched: Vec<bool> = (0..=words.len()).map(|count| count == 0).collect();
    for part in pattern.split('.').filter(|_| !pattern.is_empty()) {
        if part == "#" {
            for count in 1..matched.len() {
                matched[count] |= matched[count - 1];
            }
        } else {
            let after = words
                .iter()
                .zip(&matched)
                .map(|(word, before)| *before && (part == "*" || part == *word));
            matched = [false].into_iter().chain(after).collect();
        }
    }
    matched[words.len()]
}

#[cfg(test)]
mod tests {
    use super::topic_matches;

    #[test]
    fn topic_patterns_match_whole_words() {
        for (pattern, key) in
            [("#", ""), ("a.#", "a"), ("a.#.d", "a.b.c.d"), ("*.b", "a.b"), ("", "")]
        {
            assert!(topic_matches(pattern, key), "{pattern} {key}");
        }
        for (pattern, key) in
            [("*", ""), ("a.*", "a"), ("a.*", "a.b.c"), ("a", "ab"), ("#.c", "c.a")]
        {
            assert!(!topic_matches(pattern, key), "{pattern} {key}");
        }
    }
}
