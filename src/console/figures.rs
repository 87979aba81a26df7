//! Names, numbers and times as pages show them.

use maud::{Markup, html};

use crate::api::views::Coverage;
use crate::clock;
use crate::model::explain::diagnostics::LOW_COVERAGE;
use crate::model::explain::plural;
use crate::model::text::printable;
use crate::model::{TimeDelta, Timestamp};

/// Stands for what is not known.
pub const NONE: &str = "–";

/// Renders text from a broker so that it cannot reorder or hide the text around it.
pub fn name(text: &str) -> Markup {
    html! { bdi { (printable(text)) } }
}

pub fn name_or_none(text: Option<&str>) -> Markup {
    name(text.unwrap_or(NONE))
}

/// A sentence that was written for a terminal, with commands between backticks.
pub fn sentence(text: &str) -> Markup {
    let text = printable(text);
    let is_paired = text.matches('`').count().is_multiple_of(2);
    html! {
        @for (index, piece) in text.split(|it| it == '`' && is_paired).enumerate() {
            @if index % 2 == 1 { code { (piece) } } @else { (piece) }
        }
    }
}

/// `LATE_REPLY` as `Late reply`.
pub fn words(constant: impl ToString) -> String {
    let mut text = constant.to_string().replace('_', " ").to_lowercase();
    if let Some(first) = text.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    text
}

pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

pub fn counted(number: u64, noun: &str) -> String {
    plural::counted(count(number), noun)
}

pub fn count_or_none(number: Option<u64>) -> String {
    number.map_or(NONE.to_owned(), count)
}

pub fn duration(millis: Option<f64>) -> String {
    millis.map_or(NONE.to_owned(), |millis| TimeDelta((millis * 1e3) as i64).to_words())
}

pub fn rate(per_second: Option<f64>) -> String {
    per_second.map_or(NONE.to_owned(), |rate| match rate {
        0.0 => "0".to_owned(),
        ..0.1 => format!("{:.2}", rate.max(0.01)),
        ..100.0 => format!("{rate:.1}"),
        _ => count(rate.round() as u64),
    })
}

/// Formats a share so that only none shows as 0%, and only all as 100%.
pub fn percent(share: f64) -> String {
    match share {
        ..=0.0 => "0%".to_owned(),
        ..0.001 => "under 0.1%".to_owned(),
        _ => format!("{}%", (share * 1e3 + 1e-9).floor() / 10.0),
    }
}

pub fn share(part: u64, whole: u64) -> String {
    if whole == 0 { NONE.to_owned() } else { percent(part as f64 / whole as f64) }
}

/// The coverage label, which goes beside each figure that is based on the requests that were seen.
pub fn coverage(coverage: &Coverage) -> Markup {
    let Coverage { ratio, seen, total, exact } = *coverage;
    let doubt = if exact { "" } else { ", which could not be read for part of the time" };
    let title = format!("{} seen, of {} by the broker's counter{doubt}", count(seen), count(total));
    let is_low = ratio.is_some_and(|ratio| ratio < LOW_COVERAGE);
    html! {
        span.coverage.low[is_low] title=(title) {
            @match ratio {
                Some(ratio) => {
                    @if is_low { "only " }
                    (percent(ratio)) " seen"
                    @if !exact { ", with gaps" }
                }
                None => "coverage unknown",
            }
        }
    }
}

pub fn instant(iso: &str) -> Timestamp {
    Timestamp(iso.parse::<jiff::Timestamp>().unwrap_or_default().as_microsecond())
}

/// The time of day, with the date unless the date is today.
pub fn time(iso: &str) -> Markup {
    time_up_to(iso, 19)
}

pub fn exact_time(iso: &str) -> Markup {
    time_up_to(iso, 23)
}

pub fn time_or_none(iso: Option<&str>) -> Markup {
    iso.map_or_else(|| html! { (NONE) }, time)
}

fn time_up_to(iso: &str, length: usize) -> Markup {
    let is_today = iso.get(..10) == clock::now().to_iso().get(..10);
    let shown = iso.get(if is_today { 11 } else { 0 }..length).unwrap_or(iso);
    html! { time datetime=(iso) title=(iso) { (shown.replace('T', " ")) } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_never_rounded_to_all_or_nothing() {
        let shares = [(0, 5), (1, 1_000_000), (29, 100), (999_999, 1_000_000), (5, 5), (0, 0)];
        assert_eq!(
            shares.map(|(part, whole)| share(part, whole)),
            ["0%", "under 0.1%", "29%", "99.9%", "100%", NONE]
        );
        assert_eq!([0, 999, 1_000, 1_234_567].map(count), ["0", "999", "1,000", "1,234,567"]);
    }

    #[test]
    fn text_stays_text() {
        assert_eq!(sentence("run `<b>`\u{202e}").0, "run <code>&lt;b&gt;</code>\\u{202e}");
        assert_eq!(sentence("a ` b").0, "a ` b");
    }
}
