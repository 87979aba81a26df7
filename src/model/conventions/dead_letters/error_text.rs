//! The text of an error, and the pattern that errors of one cause share.

use crate::model::Name;

const LONGEST_TEXT: usize = 500;
const LONGEST_PATTERN: usize = 200;
const PLACEHOLDER: &str = "#";

/// The first line of an error's text, unless that is blank.
pub fn summarised(text: &str) -> Option<Name> {
    let line = text.trim_start().lines().next()?.trim_end();
    Some(line[..line.floor_char_boundary(LONGEST_TEXT)].into())
}

/// The text with each number, id and e-mail address replaced by `#`. An id is any word with a digit.
pub fn pattern(text: &str) -> Name {
    let is_in_word = |it: char| it.is_alphanumeric() || "-_.@+".contains(it);
    let mut pattern = String::new();
    for piece in text.split_inclusive(|it| !is_in_word(it)) {
        let word = piece.trim_end_matches(|it| !is_in_word(it)).trim_end_matches('.');
        let varies = word.contains(|it: char| it.is_numeric() || it == '@');
        pattern.extend([if varies { PLACEHOLDER } else { word }, &piece[word.len()..]]);
    }
    pattern[..pattern.floor_char_boundary(LONGEST_PATTERN)].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_that_differ_only_in_numbers_and_ids_have_one_pattern() {
        for text in [
            "order m-5 of ada@shop.example: HTTP 503 (id=0b9d6c1e-77aa-4c0e-a1b2-9f31c5e2d7aa) at /v1/pay.",
            "order 12.5 of b@c.example: HTTP 502 (id=f3) at /v2/pay.",
        ] {
            assert_eq!(&*pattern(text), "order # of #: HTTP # (id=#) at /#/pay.");
        }
        assert_eq!(&*pattern("unknown currency 'XAU'"), "unknown currency 'XAU'");
    }
}
