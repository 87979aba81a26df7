//! Numbers in sentences, with words that agree with them.

use std::fmt::Display;

/// The number and the noun, as in `2 messages`. The noun's plural must end in `s`.
pub fn counted(number: impl Display, noun: &str) -> String {
    agreeing(number, noun, &format!("{noun}s"))
}

pub fn agreeing(number: impl Display, one: &str, many: &str) -> String {
    let number = number.to_string();
    format!("{number} {}", if number == "1" { one } else { many })
}

/// `noun` before a list with commas between, as in `partitions 1, 2`.
pub fn naming(noun: &str, list: &str) -> String {
    format!("{noun}{} {list}", if list.contains(',') { "s" } else { "" })
}
