//! Numbers, times and text, in the forms that frameworks give them in a dead letter's headers.

use crate::model::Timestamp;
use crate::model::conventions::{HeaderValue, Headers};

/// A larger time is in milliseconds.
const LATEST_SECONDS: i64 = 100_000_000_000;

/// A number, its digits, or its four or eight big-endian bytes. Bytes that are all digits would be
/// far above any partition, offset or time, so the last two are not confused.
pub fn number(value: HeaderValue) -> Option<i64> {
    let big_endian = |bytes: &[u8]| match bytes.try_into() {
        Ok(int) => Some(i32::from_be_bytes(int).into()),
        Err(_) => bytes.try_into().ok().map(i64::from_be_bytes),
    };
    let is_binary = |bytes: &&[u8]| !bytes.iter().all(u8::is_ascii_graphic);
    let digits = || value.text()?.parse().ok();
    value.number().or_else(digits).or_else(|| big_endian(value.bytes().filter(is_binary)?))
}

pub fn partition(value: HeaderValue) -> Option<i32> {
    number(value)?.try_into().ok()
}

/// Seconds or milliseconds since the epoch, or RFC 3339 text.
pub fn time(value: HeaderValue) -> Option<Timestamp> {
    match number(value) {
        Some(..=0) => None,
        Some(seconds @ ..=LATEST_SECONDS) => Some(Timestamp::from_seconds(seconds)),
        Some(millis) => Some(Timestamp::from_millis(millis)),
        None => Some(Timestamp(value.text()?.parse::<jiff::Timestamp>().ok()?.as_microsecond())),
    }
}

/// The first line of an error's text, unless that is blank.
pub fn first_line(text: &str) -> Option<&str> {
    text.trim().lines().next()
}

/// The first value of a header that repeats.
pub fn first<'a>(headers: &'a dyn Headers, wanted: &str) -> Option<HeaderValue<'a>> {
    let mut first = None;
    headers.visit(&mut |name, value| {
        if first.is_none() && name == wanted && value.bytes().is_some() {
            first = Some(value);
        }
    });
    first
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_read_from_digits_or_bytes_and_from_no_other_text() {
        let read = |bytes: &[u8]| number(HeaderValue::Bytes(bytes));
        assert_eq!([read(b"1234"), read(&[0, 0, 4, 210])], [Some(1_234); 2]);
        assert_eq!(read(&7i64.to_be_bytes()), Some(7));
        assert_eq!([read(b"null"), read(b""), read(&[0, 1])], [None; 3]);
    }

    #[test]
    fn a_time_is_read_in_each_form() {
        for text in ["1700000000", "1700000000000", "2023-11-14T23:13:20+01:00"] {
            assert_eq!(time(HeaderValue::Text(text)), Some(Timestamp::from_seconds(1_700_000_000)));
        }
        assert_eq!(time(HeaderValue::Text("yesterday")), None);
    }
}
