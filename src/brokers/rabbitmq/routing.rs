//! Where an exchange sends a message.

use serde::Deserialize;

use super::management::Management;
use crate::brokers::Fault;
use crate::model::Name;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Binding {
    pub destination: Name,
    destination_type: String,
    routing_key: String,
}

impl Binding {
    pub fn leads_to_queue(&self) -> bool {
        self.destination_type == "queue"
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Exchange {
    r#type: String,
    #[serde(skip)]
    bindings: Vec<Binding>,
}

impl Exchange {
    /// One that does not exist has no bindings.
    pub async fn read(management: &Management, name: &str) -> Result<Self, Fault> {
        let path = ["exchanges", &management.vhost, name, "bindings", "source"];
        let Some(exchange) =
            management.find::<Self>(&path[..3], &[("disable_stats", "true")]).await?
        else {
            return Ok(Self::default());
        };
        let bindings = management
            .find(&path, &[("columns", "destination,destination_type,routing_key")])
            .await?;
        Ok(Self { bindings: bindings.unwrap_or_default(), ..exchange })
    }

    /// The bindings that a message with this key may follow.
    pub fn follow<'a>(&'a self, key: Option<&'a str>) -> impl Iterator<Item = &'a Binding> {
        self.bindings.iter().filter(move |binding| match (&*self.r#type, key) {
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
            (1..matched.len()).for_each(|count| matched[count] |= matched[count - 1]);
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
