//! Builds the broker's filters. Names from messages and files stay text in them.
//!
//! Each condition comes in parentheses, because the broker's `NOT` binds more tightly than `LIKE`
//! and `IN`, and a filter that gets this wrong silently matches nothing.

use crate::model::glob::Glob;

/// Temporary queues are named by a UUID, or by an OpenWire connection id.
const TEMPORARY_NAMES: [&str; 2] = ["________-____-____-____-____________", "ID:%"];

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_end_its_quotes_or_add_a_wildcard() {
        assert_eq!(is_one_of("a", ["x' OR '1'='1"]).unwrap(), "(a IN ('x'' OR ''1''=''1'))");
        assert_eq!(
            matches("a", &Glob::new("it's_100%!.*.?")),
            "(a LIKE 'it''s!_100!%!!.%._' ESCAPE '!')"
        );
    }
}
