//! Tables and figures for a terminal. Whatever came from a broker passes through `printable` here.

use std::io::Write;

use comfy_table::{CellAlignment, Table, presets};

use crate::api::views::Finding;
use crate::clock;
use crate::model::TimeDelta;
use crate::model::explain::diagnostics::Note;
use crate::model::text::printable;
use crate::model::time_input::{parse_instant, parse_time};

/// Stands for a figure that is not known.
pub const NONE: &str = "-";

pub fn print(text: &str) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout().lock(), "{}", text.trim_end())?)
}

/// A heading that starts with `>` marks a column of numbers, which is aligned to the right.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    if !headings.is_empty() {
        table.set_header(headings.iter().map(|heading| heading.trim_start_matches('>')));
    }
    for row in rows {
        table.add_row(row.iter().map(|cell| printable(cell)));
    }
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if headings.get(index).is_some_and(|heading| heading.starts_with('>')) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

pub fn or_none(value: Option<impl ToString>) -> String {
    value.map_or_else(|| NONE.to_owned(), |value| value.to_string())
}

pub fn duration(millis: Option<f64>) -> String {
    or_none(millis.map(|millis| TimeDelta((millis * 1e3) as i64).to_words()))
}

pub fn rate(per_second: Option<f64>) -> String {
    or_none(
        per_second
            .map(|rate| if rate < 100.0 { format!("{rate:.1}") } else { format!("{rate:.0}") }),
    )
}

/// An API time in the local zone: the time of day, with the date if that is not today.
pub fn time(iso: &str) -> String {
    let Ok(instant) = iso.parse::<jiff::Timestamp>() else { return printable(iso) };
    let local = instant.to_zoned_datetime(jiff::tz::TimeZone::system());
    let is_today = local.date() == jiff::ZonedDateTime::now().date();
    local.strftime(if is_today { "%H:%M:%S%.3f" } else { "%Y-%m-%d %H:%M:%S%.3f" }).to_string()
}

/// Reads a typed time in the local zone, as [`time`] prints one, since the agent reads UTC. A duration
/// is left for the agent to count back by its own clock.
pub fn local_time(typed: &str) -> Result<String, String> {
    let now = clock::now();
    let Some(local) = parse_time(typed, now, &jiff::tz::TimeZone::system()) else {
        return parse_instant(typed, now).map(|_| typed.to_owned());
    };
    Ok(local.to_iso())
}

fn advice(indent: &str, message: &str, remedy: &str) -> String {
    let remedy = if remedy.is_empty() {
        String::new()
    } else {
        format!("\n{indent}  Remedy: {}", printable(remedy))
    };
    format!("{indent}{}{remedy}", printable(message))
}

pub fn notes(indent: &str, notes: &[Note]) -> String {
    notes
        .iter()
        .map(|note| advice(indent, &note.message, &note.remedy))
        .collect::<Vec<_>>()
        .join("\n")
}

pub fn findings(findings: &[Finding]) -> String {
    let lines = findings.iter().map(|finding| {
        advice("", &format!("{}: {}", finding.kind, finding.message), &finding.remedy)
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// Joins the parts that are not empty, with a blank line between them.
pub fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}
