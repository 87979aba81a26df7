//! A message's body as text for a page.

use std::fmt::Write;

use crate::model::text::printable;

/// Deeper nesting is indented no further, so that the result stays near the size of the input.
const DEEPEST: usize = 12;

/// Indents JSON without parsing it into values, so that every key, number and duplicate stays as it
/// was sent. Returns `None` unless `text` is a valid JSON object or array.
pub fn indent_json(text: &str) -> Option<String> {
    let text = Some(text.trim()).filter(|text| text.starts_with(['{', '[']))?;
    serde_json::from_str::<serde::de::IgnoredAny>(text).ok()?;
    let mut indented = String::new();
    let mut depth = 0;
    let mut in_string = false;
    let mut is_escaped = false;
    let mut has_just_opened = false;
    let break_line = |text: &mut String, depth: usize| {
        text.push('\n');
        text.extend(std::iter::repeat_n("  ", depth.min(DEEPEST)));
    };
    for character in text.chars() {
        if in_string {
            indented.push(character);
            in_string = is_escaped || character != '"';
            is_escaped = !is_escaped && character == '\\';
            continue;
        }
        if character.is_whitespace() {
            continue;
        }
        let closes = matches!(character, '}' | ']');
        depth -= usize::from(closes);
        if closes != std::mem::take(&mut has_just_opened) {
            break_line(&mut indented, depth);
        }
        indented.push(character);
        match character {
            '"' => in_string = true,
            '{' | '[' => {
                depth += 1;
                has_just_opened = true;
            }
            ',' => break_line(&mut indented, depth),
            ':' => indented.push(' '),
            _ => {}
        }
    }
    Some(indented)
}

/// Keeps lines and tabs, and spells out other control characters.
pub fn lines(text: &str) -> String {
    let line = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
    text.lines().map(line).collect::<Vec<_>>().join("\n")
}

pub fn hex_dump(bytes: &[u8]) -> String {
    let mut dump = String::new();
    for (row, bytes) in bytes.chunks(16).enumerate() {
        let hex: Vec<String> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let letter = |byte: &u8| if (b' '..=b'~').contains(byte) { char::from(*byte) } else { '.' };
        let letters: String = bytes.iter().map(letter).collect();
        let _ = writeln!(dump, "{:06x}  {:<47}  {letters}", row * 16, hex.join(" "));
    }
    dump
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
            indent_json(r#"{"z":1.10, "z":[ ],"a":[12345678901234567890123,"\\\",{ "]}"#).unwrap(),
            "{\n  \"z\": 1.10,\n  \"z\": [],\n  \"a\": [\n    12345678901234567890123,\n    \"\\\\\\\",{ \"\n  ]\n}"
        );
        assert_eq!([indent_json("{broken"), indent_json("12")], [None, None]);
        let deep = "[".repeat(50_000) + &"]".repeat(50_000);
        assert!(indent_json(&deep).is_none_or(|text| text.len() < 30 * deep.len()));
    }

    #[test]
    fn control_characters_are_spelt_out() {
        assert_eq!(lines("a\tb\r\n\u{1b}c"), "a\tb\n\\u{1b}c");
        assert_eq!(hex_dump(b"A\0"), format!("000000  {:<47}  A.\n", "41 00"));
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn indenting_agrees_with_serde(map in btree_map(TEXT, vec(option::of(TEXT), 0..4), 0..4)) {
            let compact = serde_json::to_string(&map).unwrap();
            prop_assert_eq!(indent_json(&compact), serde_json::to_string_pretty(&map).ok());
        }
    }
}
