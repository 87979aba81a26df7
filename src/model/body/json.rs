//! Lays JSON out without parsing it into values, so that every key, number and duplicate stays as
//! it was sent.

use serde::de::IgnoredAny;

/// JSON that nests deeper is neither laid out nor accepted as an edit.
pub const MAX_DEPTH: usize = 200;
/// Deeper nesting is indented no further, so that the result stays near the size of the input.
const DEEPEST_INDENT: usize = 12;

#[derive(Debug, thiserror::Error)]
pub enum Invalid {
    #[error("it nests more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("{0}")]
    Syntax(#[from] serde_json::Error),
}

/// Whether the text starts as an object or an array does.
pub fn may_be(text: &str) -> bool {
    text.trim_start().starts_with(['{', '['])
}

pub fn check(text: &str) -> Result<(), Invalid> {
    let mut depth = 0_usize;
    for token in tokens(text) {
        match token {
            "{" | "[" if depth == MAX_DEPTH => return Err(Invalid::TooDeep),
            "{" | "[" => depth += 1,
            "}" | "]" => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(serde_json::from_str::<IgnoredAny>(text).map(drop)?)
}

/// Each whole string, and each other character but white space.
fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        rest = rest.trim_ascii_start();
        let mut end = rest.chars().next()?.len_utf8();
        if rest.starts_with('"') {
            let mut is_escaped = false;
            let closing = rest.bytes().skip(1).position(|byte| {
                let closes = byte == b'"' && !is_escaped;
                is_escaped = byte == b'\\' && !is_escaped;
                closes
            });
            end = closing.map_or(rest.len(), |index| index + 2);
        }
        let token;
        (token, rest) = rest.split_at(end);
        Some(token)
    })
}

/// Indents valid JSON, and stops once the result is longer than `limit`.
pub fn indented(text: &str, limit: usize) -> String {
    let mut indented = String::new();
    let mut depth = 0_usize;
    let mut has_just_opened = false;
    let break_line = |text: &mut String, depth: usize| {
        text.push('\n');
        text.extend(std::iter::repeat_n("  ", depth.min(DEEPEST_INDENT)));
    };
    for token in tokens(text) {
        let closes = matches!(token, "}" | "]");
        depth = depth.saturating_sub(closes.into());
        if closes != std::mem::take(&mut has_just_opened) {
            break_line(&mut indented, depth);
        }
        indented.push_str(token);
        match token {
            _ if indented.len() > limit => break,
            "{" | "[" => {
                depth += 1;
                has_just_opened = true;
            }
            "," => break_line(&mut indented, depth),
            ":" => indented.push(' '),
            _ => {}
        }
    }
    indented
}

/// Removes the white space outside strings.
pub fn compacted(text: &str) -> String {
    tokens(text).collect()
}

/// Compacts the text, and replaces each escape in a string with the character that it stands for.
pub fn unescaped(text: &str) -> String {
    tokens(text).fold(String::new(), |mut plain, token| {
        match token.contains('\\').then(|| serde_json::from_str::<String>(token)) {
            Some(Ok(string)) => plain.extend(["\"", &string, "\""]),
            _ => plain.push_str(token),
        }
        plain
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::option;
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    const TEXT: &str = r#"[a "\\{}\[\],:\né]{0,6}"#;

    #[test]
    fn json_is_indented_and_otherwise_as_it_was_sent() {
        assert_eq!(
            indented(r#"{"z":1.10, "z":[ ],"a":[12345678901234567890123,"\\\",{ "]}"#, 1_000),
            "{\n  \"z\": 1.10,\n  \"z\": [],\n  \"a\": [\n    12345678901234567890123,\n    \"\\\\\\\",{ \"\n  ]\n}"
        );
        assert_eq!(unescaped(r#"{"a": "Zo\u00eb \/"}"#), r#"{"a":"Zoë /"}"#);
    }

    #[test]
    fn deep_nesting_is_refused() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(check(&nested(MAX_DEPTH)).is_ok());
        assert!(matches!(check(&nested(1_000_000)), Err(Invalid::TooDeep)));
        assert!(matches!(check("{broken"), Err(Invalid::Syntax(_))));
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn both_layouts_agree_with_serde(map in btree_map(TEXT, vec(option::of(TEXT), 0..4), 0..4)) {
            let compact = serde_json::to_string(&map).unwrap();
            let pretty = serde_json::to_string_pretty(&map).unwrap();
            prop_assert_eq!(compacted(&pretty), compact.clone());
            prop_assert_eq!(indented(&compact, usize::MAX), pretty);
        }
    }
}
