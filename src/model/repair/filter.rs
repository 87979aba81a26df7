//! A small filter for brokers that have none: `name = 'value' AND …`.

/// Returns each name with the value that it must have.
pub fn parse(text: &str) -> Result<Vec<(String, String)>, String> {
    terms(text).ok_or_else(|| {
        "on this broker a filter can only compare headers and properties with values; write it as \
         region = 'eu' AND retries = 2, or search the bodies for a text or a field"
            .to_owned()
    })
}

fn terms(mut rest: &str) -> Option<Vec<(String, String)>> {
    let mut terms = Vec::new();
    loop {
        let name = word(&mut rest, '"')?;
        rest = rest.trim_start().strip_prefix('=')?;
        terms.push((name, word(&mut rest, '\'')?));
        if rest.trim().is_empty() {
            return Some(terms);
        }
        word(&mut rest, '\0').filter(|word| word.eq_ignore_ascii_case("and"))?;
    }
}

/// Takes a bare or quoted word off `rest`. Within quotes, a quote is escaped by doubling it.
fn word(rest: &mut &str, quote: char) -> Option<String> {
    *rest = rest.trim_start();
    if !rest.starts_with(quote) {
        let end = rest
            .find(|it: char| it.is_whitespace() || "='\"<>!()".contains(it))
            .unwrap_or(rest.len());
        let word;
        (word, *rest) = rest.split_at(end);
        return (!word.is_empty()).then(|| word.to_owned());
    }
    let mut pieces = Vec::new();
    while let Some(quoted) = rest.strip_prefix(quote) {
        let piece;
        (piece, *rest) = quoted.split_once(quote)?;
        pieces.push(piece);
    }
    Some(pieces.join(&quote.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_equality_is_understood_and_the_rest_is_refused() {
        let read = terms(r#" x-region='it''s eu' and "a b" = 2"#).unwrap();
        assert_eq!(read, [("x-region".into(), "it's eu".into()), ("a b".into(), "2".into())]);
        for other in [
            "a > 2",
            "a != 2",
            "a = 1 OR b = 2",
            "a = 'open",
            "a = 1 AND",
            "(a = 1)",
            "a <= 1",
            "a = \"b\"",
        ] {
            assert_eq!(terms(other), None, "{other}");
        }
    }
}
