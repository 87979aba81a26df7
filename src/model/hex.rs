//! Bytes as hexadecimal digits, without the allocations that would show in the cost of a flow.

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digits_of_either_case_read_back_and_nothing_else_does() {
        let all = Vec::from_iter(0..=u8::MAX);
        assert_eq!(decode_hex(&to_hex(&all).to_uppercase()), Some(all));
        assert_eq!(from_hex("0aFf"), Some([0x0a, 0xff]));
        for text in ["0af", "0aff0", "0aff00", "0afg", "+aff", "éé"] {
            assert_eq!(from_hex::<2>(text), None, "{text}");
        }
    }
}
