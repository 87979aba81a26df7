//! Times and durations as people type them, which includes every form in which they are printed.

use jiff::civil;
use jiff::tz::TimeZone;

use super::{TimeDelta, Timestamp};

/// Reads a positive length of time, such as `500ms`, `10 s`, `1h30m` or `7d`.
pub fn parse_duration(text: &str) -> Result<TimeDelta, String> {
    let problem = || {
        format!(
            "{text:?} is not a duration: give a number and a unit, such as \"500ms\", \"30s\", \"15m\" or \"7d\""
        )
    };
    // jiff would take the clock time 06:17:40 for six hours and some minutes.
    let spelt = Some(text.trim().to_lowercase()).filter(|it| !it.contains(':'));
    let span: jiff::Span = spelt.and_then(|it| it.parse().ok()).ok_or_else(problem)?;
    let length =
        span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).map_err(|_| problem())?;
    match i64::try_from(length.as_micros()) {
        Ok(micros @ 1..) => Ok(TimeDelta(micros)),
        _ => Err(format!("{text:?} is too short: a duration must be above zero")),
    }
}

/// Reads `now`, a duration ago, or a time. A time with no zone is in UTC.
pub fn parse_instant(text: &str, now: Timestamp) -> Result<Timestamp, String> {
    let spelt = text.trim().to_lowercase();
    let ago = || parse_duration(spelt.trim_end_matches("ago")).ok().map(|ago| now - ago);
    let found = (spelt == "now").then_some(now).or_else(|| parse_time(text, now, &TimeZone::UTC));
    found.or_else(ago).ok_or_else(|| {
        format!("{text:?} is not a time: give one such as 06:17, 2026-01-31 06:17:40, now, or 10m for ten minutes ago")
    })
}

/// Like [`parse_instant`], for the start of a period, which cannot lie in the future.
pub fn parse_start(text: &str, now: Timestamp) -> Result<Timestamp, String> {
    // The clock of whoever typed the time may be a little ahead.
    match parse_instant(text, now)? {
        start if start > now + TimeDelta::minutes(5) => Err(format!(
            "{text:?} lies in the future, as it is now {}; add the date if you mean an earlier day",
            now.to_iso()
        )),
        start => Ok(start),
    }
}

/// Reads a date, a clock time or both, in `zone` unless the text names its own. A clock time alone
/// is today's.
pub fn parse_time(text: &str, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
    let text = text.trim().to_uppercase();
    let in_utc = text.strip_suffix("UTC").or(text.strip_suffix('Z')).map(str::trim_end);
    let (text, zone) = in_utc.map_or((&*text, zone.clone()), |rest| (rest, TimeZone::UTC));
    let with_date = match text.split_once(':') {
        Some((hour, _)) if hour.len() <= 2 => {
            let today =
                jiff::Timestamp::from_microsecond(now.0).ok()?.to_zoned_datetime(zone.clone());
            format!("{}T{}{text}", today.date(), "0".repeat(2 - hour.len()))
        }
        // Bare digits, which ISO 8601 would take for a date, are more likely a mistake.
        _ => text.contains('-').then(|| text.to_owned())?,
    };
    let local = || zone.to_timestamp(with_date.parse::<civil::DateTime>().ok()?).ok();
    let instant = with_date.parse::<jiff::Timestamp>().ok().or_else(local)?;
    Some(Timestamp(instant.as_microsecond()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn now() -> Timestamp {
        parse_instant("2026-12-30T07:00:00Z", Timestamp::EPOCH).unwrap()
    }

    #[test]
    fn each_printed_form_can_be_typed_back() {
        for (typed, expected) in [
            ("06:17", "06:17:00.000"),
            ("6:17", "06:17:00.000"),
            (" 06:17:40 ", "06:17:40.000"),
            ("06:17:40.125", "06:17:40.125"),
            ("06:17:40 UTC", "06:17:40.000"),
            ("2026-12-30 06:17:40", "06:17:40.000"),
            ("2026-12-30 06:17:40 UTC", "06:17:40.000"),
            ("2026-12-30T06:17:40.125Z", "06:17:40.125"),
            ("2026-12-30T08:17:40+02:00", "06:17:40.000"),
            ("2026-12-30", "00:00:00.000"),
            ("Now", "07:00:00.000"),
            ("10m", "06:50:00.000"),
            ("38.6 s ago", "06:59:21.400"),
            ("3 min", "06:57:00.000"),
        ] {
            let read = parse_instant(typed, now()).map(Timestamp::to_iso);
            assert_eq!(read, Ok(format!("2026-12-30T{expected}Z")), "{typed}");
        }
    }

    #[test]
    fn a_clock_time_is_no_duration_and_is_in_the_zone_of_whoever_typed_it() {
        assert!(parse_duration("06:17:40").is_err() && parse_instant("25:00:00", now()).is_err());
        assert!(parse_instant("20261230", now()).is_err());
        assert!(parse_start("23:50", now()).unwrap_err().contains("add the date"));
        let zone = TimeZone::fixed(jiff::tz::offset(-8));
        let read = |typed| parse_time(typed, now(), &zone).unwrap().to_iso();
        assert_eq!([read("22:17"), read("06:17 UTC")], ["2026-12-30T06:17:00.000Z"; 2]);
    }
}
