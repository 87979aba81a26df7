//! Address patterns.

use serde::{Deserialize, Serialize};

use wildmatch::WildMatch;

/// An address, or a pattern in which `*` stands for any characters and `?` for one.
///
/// A word that is just `#` means `*`, since that is how brokers spell "everything below".
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Glob {
    pattern: String,
    matcher: WildMatch,
}

impl From<String> for Glob {
    fn from(text: String) -> Self {
        Self::new(&text)
    }
}

impl From<Glob> for String {
    fn from(glob: Glob) -> Self {
        glob.pattern
    }
}

impl Glob {
    pub fn new(text: &str) -> Self {
        let words: Vec<&str> =
            text.split('.').map(|word| if word == "#" { "*" } else { word }).collect();
        let pattern = words.join(".");
        Self { matcher: WildMatch::new(&pattern), pattern }
    }

    pub fn matches(&self, address: &str) -> bool {
        self.matcher.matches(address)
    }

    pub fn pattern(&self) -> &str {
        &self.pattern
    }

    /// The one address that this matches, if it has no wildcard.
    pub fn literal(&self) -> Option<&str> {
        (!self.pattern.contains(['*', '?'])).then_some(&self.pattern)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_span_dots_and_other_characters_are_literal() {
        assert!(Glob::new("pricing.*").matches("pricing.eu.quote"));
        assert!(Glob::new("pricing.#").matches("pricing.quote"));
        assert!(!Glob::new("pricing.*").matches("pricingXquote"));
        assert_eq!(Glob::new("a#[1]").literal(), Some("a#[1]"));
        assert_eq!(Glob::new("a.?").literal(), None);
    }
}
