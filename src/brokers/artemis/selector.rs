//! Builds the broker's filters. Names from messages and files are escaped, so they stay literals.
//!
//! Each condition comes in parentheses, because the broker's `NOT` binds more tightly than `LIKE`
//! and `IN`, and a filter that gets this wrong silently matches nothing.

use crate::brokers::BrokerError;
use crate::model::glob::Glob;

/// Temporary queues are named by a UUID, or by an OpenWire connection id.
const TEMPORARY_NAMES: [&str; 2] = ["________-____-____-____-____________", "ID:%"];
/// Prefixes that switch the broker's parser mode. They count only at the start of a filter.
const PARSER_PREFIXES: [&str; 4] = [
    "convert_string_expressions:",
    "no_convert_string_expressions:",
    "hyphenated_props:",
    "no_hyphenated_props:",
];

const KEYWORDS: [&str; 13] = [
    "and", "or", "not", "like", "escape", "in", "is", "null", "between", "true", "false", "xpath",
    "xquery",
];
/// Looking for a property costs a scan of the queue.
const MAX_PROBED: usize = 5;

/// The properties that a user's filter names.
pub struct Properties<'a> {
    prefixes: &'a str,
    names: Vec<&'a str>,
    has_alternatives: bool,
    /// A name whose hyphen the broker takes for a minus.
    hyphenated: Option<&'a str>,
}

pub fn properties(filter: &str) -> Properties<'_> {
    let (prefixes, rest) = split_prefixes(filter);
    let keeps_hyphens = prefixes.split(':').any(|it| it == "hyphenated_props");
    let mut found =
        Properties { prefixes, names: Vec::new(), has_alternatives: false, hyphenated: None };
    let is_separator = |it: char| !it.is_alphanumeric() && !"_$.-\"".contains(it);
    for word in rest.split('\'').step_by(2).flat_map(|code| code.split(is_separator)) {
        found.has_alternatives |= word.eq_ignore_ascii_case("or");
        let is_whole = keeps_hyphens || word.starts_with('"');
        let is_name = |name: &&str| {
            name.starts_with(|it: char| it.is_alphabetic() || "_$\"".contains(it))
                && name.matches('"').count().is_multiple_of(2)
                && !KEYWORDS.iter().any(|keyword| keyword.eq_ignore_ascii_case(name))
        };
        found.names.extend(word.split(|it| it == '-' && !is_whole).filter(is_name));
        if !is_whole && word.contains('-') && is_name(&word) {
            found.hyphenated = Some(word);
        }
    }
    found.names.sort_unstable();
    found.names.dedup();
    found
}

impl Properties<'_> {
    /// Each name, with a filter for the messages that have that property.
    pub fn probes(&self) -> Vec<(&str, String)> {
        let probe = |name| (name, format!("{}{name} IS NOT NULL", self.prefixes));
        self.names.iter().copied().take(MAX_PROBED).map(probe).collect()
    }

    /// Fails if the filter cannot match while no message has the properties `missing`.
    pub fn check(&self, missing: &[&str]) -> Result<(), BrokerError> {
        if missing.is_empty() || (self.has_alternatives && missing.len() < self.names.len()) {
            return Ok(());
        }
        let cause =
            format!("the filter cannot apply: no message has a property {}", missing.join(" or "));
        Err(BrokerError::input(cause).with_remedy(match self.hyphenated {
            Some(name) => format!(
                "the broker reads {name} as a subtraction, so select by the header {name}=VALUE, or start the filter with hyphenated_props:"
            ),
            None => "a filter sees only headers: check the name, or search the bodies for a text or a field".to_owned(),
        }))
    }
}

fn split_prefixes(filter: &str) -> (&str, &str) {
    let mut rest = filter;
    while let Some(after) = PARSER_PREFIXES.iter().find_map(|prefix| rest.strip_prefix(prefix)) {
        rest = after;
    }
    filter.split_at(filter.len() - rest.len())
}

/// Whether every closing parenthesis outside quotes matches an earlier opening one.
pub fn is_balanced(filter: &str) -> bool {
    let mut depth = 0usize;
    let mut quote = None;
    for character in filter.chars() {
        match (quote, character) {
            (Some(open), _) if open == character => quote = None,
            (None, '\'' | '"') => quote = Some(character),
            (None, '(') => depth += 1,
            (None, ')') if depth == 0 => return false,
            (None, ')') => depth -= 1,
            _ => {}
        }
    }
    true
}

pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub fn is_one_of<'a>(property: &str, names: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let literals: Vec<String> = names.into_iter().map(literal).collect();
    (!literals.is_empty()).then(|| format!("({property} IN ({}))", literals.join(",")))
}

pub fn matches(property: &str, glob: &Glob) -> String {
    let escaped = glob.pattern().replace('!', "!!").replace('%', "!%").replace('_', "!_");
    format!(
        "({property} LIKE {} ESCAPE '!')",
        literal(&escaped.replace('*', "%").replace('?', "_"))
    )
}

pub fn is_temporary(property: &str) -> String {
    any(TEMPORARY_NAMES.map(|pattern| format!("{property} LIKE '{pattern}'")))
}

pub fn any(conditions: impl IntoIterator<Item = String>) -> String {
    format!("({})", conditions.into_iter().collect::<Vec<_>>().join(" OR "))
}

/// Matches what both a user's `filter` and our own `condition` match. `condition` must have no `OR`
/// outside parentheses.
pub fn narrowed(filter: Option<&str>, condition: Option<String>) -> Option<String> {
    let (Some(filter), Some(condition)) = (filter, &condition) else {
        return condition.or(filter.map(str::to_owned));
    };
    let (prefixes, rest) = split_prefixes(filter);
    // The line break ends a `--` comment.
    Some(format!("{prefixes}{condition} AND ({rest}\n)"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_that_closes_our_parenthesis_is_unbalanced() {
        assert!(is_balanced("(a = ')' OR \"b)\" = 'it''s)')"));
        assert!(!is_balanced("a = 1) OR (b = 2"));
    }

    #[test]
    fn a_filter_names_its_properties_and_none_of_its_literals() {
        let names = |filter| properties(filter).names.join(" ");
        assert_eq!(names("body LIKE '%it''s a%' AND NOT (n - 1e3 IN (2))"), "body n");
        assert_eq!(
            [names("x-region = 'eu'"), names("hyphenated_props:x-a = 1")],
            ["region x", "x-a"]
        );
        assert!(properties("a = 1 OR b = 2").check(&["a"]).is_ok());
        assert!(properties("a = 1 AND b = 2").check(&["a"]).is_err());
    }

    #[test]
    fn a_name_cannot_end_its_quotes_or_add_a_wildcard() {
        assert_eq!(is_one_of("a", ["x' OR '1'='1"]).unwrap(), "(a IN ('x'' OR ''1''=''1'))");
        assert_eq!(
            matches("a", &Glob::new("it's_100%!.*.?")),
            "(a LIKE 'it''s!_100!%!!.%._' ESCAPE '!')"
        );
    }

    #[test]
    fn a_narrowed_filter_keeps_its_parser_prefix_at_the_start() {
        assert_eq!(
            narrowed(Some("hyphenated_props:x-a = 1 OR b = 2"), Some("c = 3".into())).unwrap(),
            "hyphenated_props:c = 3 AND (x-a = 1 OR b = 2\n)"
        );
    }
}
