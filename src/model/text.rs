//! Bytes and names from outside, as people see them.

use std::fmt::Write;

use super::Name;

pub const LONGEST_SHOWN_ID: usize = 256;

/// The bytes as text, if they are UTF-8 with no control character other than whitespace.
pub fn as_plain_text(bytes: &[u8]) -> Option<&str> {
    let is_plain =
        |text: &&str| !text.contains(|it: char| it.is_control() && !it.is_ascii_whitespace());
    std::str::from_utf8(bytes).ok().filter(is_plain)
}

/// A binary id for people: as text if it is printable UTF-8, else as a UUID or in hex.
pub fn show_binary(bytes: &[u8]) -> String {
    match (std::str::from_utf8(bytes), uuid::Uuid::from_slice(bytes)) {
        (Ok(text), _) if !text.contains(char::is_control) => text.to_owned(),
        (_, Ok(uuid)) => uuid.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()).into(),
        _ => const_hex::encode(bytes),
    }
}

/// An id as it is shown and stored. A long id is truncated here, but joins still use all of it.
pub fn shortened_id(id: &str) -> Name {
    if id.len() <= LONGEST_SHOWN_ID {
        id.into()
    } else {
        format!("{}…", &id[..id.floor_char_boundary(LONGEST_SHOWN_ID)]).into()
    }
}

/// Text from a message, made safe for a terminal: control and reordering characters are escaped.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            let _ = write!(safe, "{}", character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Like [`printable`], but keeps lines and tabs.
pub fn printable_lines(text: &str) -> String {
    let line = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
    text.lines().map(line).collect::<Vec<_>>().join("\n")
}

/// Lists the names that exist, for an error about a name that does not. Those that resemble `typed`
/// come first.
pub fn alternatives<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MOST: usize = 20;
    let typed = typed.to_lowercase();
    let mut names = Vec::from_iter(std::collections::BTreeSet::from_iter(known));
    names.sort_by_cached_key(|name| {
        let name = name.to_lowercase();
        (!name.contains(&typed), closest(&typed, std::iter::once(&*name)).is_none())
    });
    match names.split_off(names.len().min(MOST)).len() {
        0 => names.join(", "),
        rest => format!("{} and {rest} more", names.join(", ")),
    }
}

/// The name in `known` that `typed` may be a misspelling of.
pub fn closest<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let rated = known.map(|name| (strsim::jaro_winkler(typed, name), name));
    let (likeness, name) = rated.max_by(|left, right| left.0.total_cmp(&right.0))?;
    (likeness > 0.85).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn binary_ids_show_as_text_then_uuid_then_hex() {
        assert_eq!(show_binary("order-é".as_bytes()), "order-é");
        assert_eq!(show_binary(b"sixteen letters!"), "sixteen letters!");
        assert_eq!(show_binary(&[0xab; 16]), "abababab-abab-abab-abab-abababababab");
        assert_eq!(show_binary(&[0, 1, 0xff]), "0001ff");
    }

    #[test]
    fn escape_sequences_cannot_reach_a_terminal() {
        assert_eq!(printable("a\u{1b}[2J\nб\u{202e}"), "a\\u{1b}[2J\\nб\\u{202e}");
        assert_eq!(printable_lines("a\tb\r\n\u{1b}c"), "a\tb\n\\u{1b}c");
    }

    #[test]
    fn only_a_near_miss_is_taken_for_a_misspelling() {
        let known = ["orders", "ordering", "payments"];
        assert_eq!(closest("ordres", known.into_iter()), Some("orders"));
        assert_eq!(closest("refunds", known.into_iter()), None);
    }
}
