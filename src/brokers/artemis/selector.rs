//! Builds the broker's filters. Names from messages and files are escaped, so they stay literals.
//!
//! Each condition comes in parentheses, because the broker's `NOT` binds more tightly than `LIKE`
//! and `IN`, and a filter that gets this wrong silently matches nothing.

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
    let mut rest = filter;
    while let Some(after) = PARSER_PREFIXES.iter().find_map(|prefix| rest.strip_prefix(prefix)) {
        rest = after;
    }
    let prefixes = &filter[..filter.len() - rest.len()];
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
