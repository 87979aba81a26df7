//! Identities. Each is a hash of explicit bytes, so every agent and release computes the same one.

use std::fmt::{self, Write};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Hashes `bytes` within `scope`: equal bytes in different scopes give different results.
pub fn hash(scope: u64, bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, scope)
}

pub fn mix(scope: u64, value: u64) -> u64 {
    let both = (u128::from(scope) << 64) | u128::from(value);
    hash(0, &both.to_le_bytes())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FlowId(pub u64);

impl FlowId {
    /// `identity` stands for the message's id and attempt: see [`super::Sighting::identity`].
    pub fn new(broker: &str, address: &str, identity: u64) -> Self {
        Self(mix(hash(hash(0, broker.as_bytes()), address.as_bytes()), identity))
    }

    /// The flow's own trace, used when the caller's cannot be joined.
    pub fn trace_id(self) -> [u8; 16] {
        ((u128::from(mix(1, self.0) | 1) << 64) | u128::from(mix(2, self.0))).to_be_bytes()
    }

    /// The id of this flow's span number `ordinal`; never all zero.
    pub fn span_id(self, ordinal: u64) -> [u8; 8] {
        mix(ordinal.wrapping_add(3), self.0).max(1).to_be_bytes()
    }
}

impl fmt::Display for FlowId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl FromStr for FlowId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = from_hex(text.trim())
            .ok_or_else(|| format!("{text:?} is not a flow id: it has 16 hexadecimal digits"))?;
        Ok(Self(u64::from_be_bytes(bytes)))
    }
}

/// One stored copy of a message, as the broker itself names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Locator(pub u64);

const HEX_DIGITS: &[u8; 16] = b"0123456789abcdef";

pub fn push_hex(text: &mut String, bytes: &[u8]) {
    for byte in bytes {
        text.push(char::from(HEX_DIGITS[usize::from(byte >> 4)]));
        text.push(char::from(HEX_DIGITS[usize::from(byte & 15)]));
    }
}

pub fn to_hex(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len() * 2);
    push_hex(&mut text, bytes);
    text
}

/// Reads hexadecimal digits, in either case.
pub fn decode_hex(text: &str) -> Option<Vec<u8>> {
    let mut bytes = vec![0; text.len() / 2];
    fill_from_hex(&mut bytes, text).then_some(bytes)
}

/// Reads exactly `N` bytes.
pub fn from_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    fill_from_hex(&mut bytes, text).then_some(bytes)
}

/// Returns whether `text` is hexadecimal, and of just that many bytes.
fn fill_from_hex(bytes: &mut [u8], text: &str) -> bool {
    // A table, because no branch on a random digit can be predicted.
    const VALUES: [u8; 256] = {
        let (mut values, mut value) = ([u8::MAX; 256], 0);
        while value < HEX_DIGITS.len() {
            values[HEX_DIGITS[value] as usize] = value as u8;
            values[HEX_DIGITS[value].to_ascii_uppercase() as usize] = value as u8;
            value += 1;
        }
        values
    };
    let mut all_bits = 0;
    for (byte, pair) in bytes.iter_mut().zip(text.as_bytes().as_chunks::<2>().0) {
        let [high, low] = pair.map(|digit| VALUES[usize::from(digit)]);
        all_bits |= high | low;
        *byte = high << 4 | low;
    }
    all_bits < 16 && text.len() == bytes.len() * 2
}

pub fn push_uuid(text: &mut String, bytes: &[u8; 16]) {
    let mut buffer = uuid::Uuid::encode_buffer();
    text.push_str(uuid::Uuid::from_bytes(*bytes).hyphenated().encode_lower(&mut buffer));
}

pub fn is_uuid(text: &str) -> bool {
    text.len() == 36 && uuid::Uuid::try_parse(text).is_ok()
}

/// Whether a name is one word of a form that Artemis's clients give to temporary queues.
pub fn is_generated_name(name: &str) -> bool {
    let has_uuid_form = name.len() == 36
        && name.is_ascii()
        && [8, 13, 18, 23].iter().all(|at| name.as_bytes()[*at] == b'-');
    (has_uuid_form || name.starts_with("ID:")) && !name.contains('.')
}

/// A binary id for people: as text if it is printable UTF-8, else as a UUID or in hex.
pub fn show_binary(bytes: &[u8]) -> String {
    let mut text = String::new();
    match (std::str::from_utf8(bytes), <&[u8; 16]>::try_from(bytes)) {
        (Ok(printable), _) if !printable.contains(char::is_control) => text.push_str(printable),
        (_, Ok(uuid)) => push_uuid(&mut text, uuid),
        _ => push_hex(&mut text, bytes),
    }
    text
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_id_reads_back_and_names_its_fault() {
        let id = FlowId::new("main", "orders", 7);
        assert_eq!(id.to_string().to_uppercase().parse(), Ok(id));
        assert!("12é4567890abcde".parse::<FlowId>().unwrap_err().contains("16 hexadecimal"));
    }

    #[test]
    fn the_parts_of_a_flow_id_do_not_run_together() {
        assert_ne!(FlowId::new("ab", "c", 1), FlowId::new("a", "bc", 1));
        assert_ne!(FlowId::new("a", "b", 1), FlowId::new("a", "b", 2));
    }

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
    }
}
