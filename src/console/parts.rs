//! Markup that several pages share. Each tone has its own symbol, so that none relies on colour.

use maud::{Markup, html};

use super::figures::{self, name, sentence};
use super::link::Link;
use super::request::Visitor;
use crate::api::{Problem, views};
use crate::brokers::health::Status;
use crate::model::State;
use crate::model::explain::diagnostics::{Note, NoteKind};
use crate::model::explain::why::is_failed;
use crate::model::message::Transport;
use crate::model::stats::findings::{FindingKind, Severity};

#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Tone {
    Good,
    Bad,
    Warn,
    Doubt,
    Busy,
    Info,
    Plain,
}

impl Tone {
    pub fn class(self) -> &'static str {
        self.into()
    }

    pub fn of(state: State) -> Self {
        match state {
            State::Completed => Self::Good,
            State::AwaitingReply => Self::Busy,
            _ if is_failed(state) => Self::Bad,
            _ => Self::Doubt,
        }
    }
}

pub fn badge(tone: Tone, text: &str) -> Markup {
    html! { span class={ "badge " (tone.class()) } { (text) } }
}

pub fn state(state: State) -> Markup {
    badge(Tone::of(state), &figures::words(state))
}

pub fn status(status: Status) -> Markup {
    let tone = match status {
        Status::Observing => Tone::Good,
        Status::Standby => Tone::Plain,
        Status::Degraded => Tone::Warn,
        Status::Down => Tone::Bad,
    };
    badge(tone, &figures::words(status))
}

pub fn transport(transport: Transport) -> Markup {
    let name = match transport {
        Transport::Amqp => transport.to_string(),
        _ => figures::words(transport),
    };
    badge(Tone::Plain, &format!("via {name}"))
}

pub fn notice(tone: Tone, content: Markup) -> Markup {
    html! { div class={ "notice " (tone.class()) } { div { (content) } } }
}

pub fn advice(tone: Tone, message: Markup, remedy: &str) -> Markup {
    notice(
        tone,
        html! {
            p.message { (message) }
            @if !remedy.is_empty() { p.remedy { "Remedy: " (sentence(remedy)) } }
        },
    )
}

pub fn problem(problem: Option<&Problem>) -> Markup {
    html! {
        @if let Some(problem) = problem {
            div role="alert" { (advice(Tone::Bad, sentence(&problem.detail), "")) }
        }
    }
}

pub fn is_alarming(note: &Note) -> bool {
    matches!(
        note.kind,
        NoteKind::BrokerNotObserved
            | NoteKind::Cluster
            | NoteKind::ReadingBehind
            | NoteKind::TapEnded
    )
}

pub fn notes<'a>(notes: impl IntoIterator<Item = &'a Note>) -> Markup {
    let tone = |note: &Note| match note.kind {
        NoteKind::Failures | NoteKind::BrokerNotObserved => Tone::Bad,
        NoteKind::Unknowns | NoteKind::Gap | NoteKind::LowCoverage => Tone::Doubt,
        _ if is_alarming(note) => Tone::Warn,
        _ => Tone::Info,
    };
    html! { @for note in notes { (advice(tone(note), sentence(&note.message), &note.remedy)) } }
}

pub fn warnings(warnings: &[String]) -> Markup {
    html! { @for warning in warnings { (advice(Tone::Warn, sentence(warning), "")) } }
}

pub fn finding(finding: &views::Finding, link: Link) -> Markup {
    let tone = match finding.severity {
        _ if finding.kind == FindingKind::PartitionOffline => Tone::Bad,
        Severity::Warning => Tone::Warn,
        Severity::Note => Tone::Info,
    };
    let message = html! {
        a href=(link) { strong { (figures::words(finding.kind)) } } ": " (sentence(&finding.message))
    };
    advice(tone, message, &finding.remedy)
}

/// Puts the findings that stop traffic first, and notes last.
pub fn sort_findings(findings: &mut [views::Finding]) {
    findings.sort_by_key(|it| {
        (it.kind != FindingKind::PartitionOffline, it.severity != Severity::Warning)
    });
}

pub fn partial_result(partial_result: &views::PartialResult) -> Markup {
    html! {
        @if partial_result.partial {
            (notice(Tone::Warn, html! {
                "This is not the whole picture. Members that are missing: "
                (name(&partial_result.missing_members.join(", "))) "."
            }))
        }
    }
}

pub fn history(history: &views::History) -> Markup {
    let in_utc = |iso: &str| format!("{} UTC", iso.get(..19).unwrap_or(iso).replace('T', " "));
    html! { @if let Some(reach) = history.describe(in_utc) { p.muted { (reach) } } }
}

/// Says why there is nothing to show.
pub fn empty(content: Markup) -> Markup {
    html! { p.empty { (content) } }
}

/// A heading that starts with `>` marks a column of numbers, whose cells have the class `n`.
pub fn table(label: &str, headings: &[&str], rows: Markup) -> Markup {
    html! {
        div.scroll tabindex="0" role="region" aria-label=(label) {
            table {
                thead { tr {
                    @for heading in headings {
                        th.n[heading.starts_with('>')] scope="col" { (heading.trim_start_matches('>')) }
                    }
                } }
                tbody { (rows) }
            }
        }
    }
}

/// A list of terms and values. Terms without a value are left out.
pub fn facts(facts: impl IntoIterator<Item = (&'static str, Option<Markup>)>) -> Markup {
    html! {
        dl.facts {
            @for (term, value) in facts {
                @if let Some(value) = value { dt { (term) } dd { (value) } }
            }
        }
    }
}

pub fn tiles(tiles: impl IntoIterator<Item = (&'static str, String)>) -> Markup {
    html! { dl.tiles { @for (term, value) in tiles { div { dt { (term) } dd { (value) } } } } }
}

/// Links to this page with each value of one parameter.
pub fn switch<'a>(
    visit: &Visitor,
    parameter: &str,
    current: &str,
    choices: impl IntoIterator<Item = &'a str>,
) -> Markup {
    let base = visit.here().without(parameter).without("page");
    html! {
        nav.switch aria-label=(figures::words(parameter)) {
            @for choice in choices {
                a href=(base.clone().with(parameter, choice))
                    aria-current=[(choice == current).then_some("true")] { (name(choice)) }
            }
        }
    }
}

pub fn broker_switch(visit: &Visitor, current: &views::Broker, all: &[views::Broker]) -> Markup {
    let names = all.iter().map(|broker| broker.name.as_str());
    html! { @if all.len() > 1 { (switch(visit, "broker", &current.name, names)) } }
}

/// A text field that shows the parameter of its name.
pub fn field(visit: &Visitor, label: &str, parameter: &str, example: &str) -> Markup {
    html! {
        label { (label) input name=(parameter) value=[visit.get(parameter)] placeholder=(example) spellcheck="false"; }
    }
}

/// A drop-down list of values and their labels. It also offers the parameter's value if that is not one.
pub fn choice(
    visit: &Visitor,
    label: &str,
    parameter: &str,
    mut choices: Vec<(String, String)>,
) -> Markup {
    let chosen = visit.get(parameter).unwrap_or_default();
    if choices.iter().all(|(value, _)| !value.eq_ignore_ascii_case(chosen)) {
        choices.push((chosen.to_owned(), chosen.to_owned()));
    }
    html! {
        label {
            (label)
            select name=(parameter) {
                @for (value, words) in choices { option value=(value) selected[value.eq_ignore_ascii_case(chosen)] { (words) } }
            }
        }
    }
}

pub fn text_area(label: &str, parameter: &str, rows: usize, text: &str) -> Markup {
    // A browser drops the first line end of a text area.
    html! { label { (label) textarea name=(parameter) rows=(rows) spellcheck="false" { "\n" (text) } } }
}

pub fn check_box(visit: &Visitor, label: &str, parameter: &str) -> Markup {
    html! { label.check { input type="checkbox" name=(parameter) checked[visit.get(parameter).is_some()]; (label) } }
}

pub fn hidden(visit: &Visitor, parameters: &[&str]) -> Markup {
    html! {
        @for parameter in parameters {
            @for value in visit.all(parameter) { input type="hidden" name=(parameter) value=(value); }
        }
    }
}

/// Returns `form` for an admin. Other visitors are told how to get access.
pub fn for_admins(visit: &Visitor, form: Markup) -> Markup {
    html! {
        @if visit.may_change() {
            (form)
        } @else if visit.config().agent.tokens.get().admin.is_some() {
            p.muted { a href=(Link::to("/login").with("next", visit.here())) { "Sign in with the admin token" } " to do this." }
        } @else {
            p.muted { "This agent allows no changes, as it has no " code { "agent.admin_token" } "." }
        }
    }
}

/// The items of the page that was asked for, and links to the others.
pub fn paginate<'a, T>(
    visit: &Visitor,
    items: &'a [T],
    size: usize,
) -> Result<(&'a [T], Markup), Problem> {
    let pages = items.len().div_ceil(size).max(1);
    let page = visit.number("page")?.unwrap_or(1).clamp(1, pages);
    let link = |page: usize| visit.here().without("page").with("page", page);
    let links = html! {
        @if pages > 1 {
            nav.pages aria-label="Pages" {
                @if page > 1 { a.button href=(link(page - 1)) { "Previous" } }
                span { "Page " (page) " of " (pages) }
                @if page < pages { a.button href=(link(page + 1)) { "Next" } }
            }
        }
    };
    Ok((items.chunks(size).nth(page - 1).unwrap_or_default(), links))
}

/// Whether `text` contains the `name` parameter, ignoring case. True if there is no such parameter.
pub fn is_named(visit: &Visitor, text: &str) -> bool {
    visit.get("name").is_none_or(|part| text.to_lowercase().contains(&part.trim().to_lowercase()))
}

pub fn name_filter(visit: &Visitor, keep: &[&str]) -> Markup {
    html! {
        form.filters {
            (hidden(visit, keep))
            (field(visit, "Name contains", "name", ""))
            button { "Filter" }
        }
    }
}

pub fn bar(tone: Tone, part: u64, whole: u64) -> Markup {
    let percent =
        if part == 0 { 0.0 } else { (part as f64 * 100.0 / whole as f64).clamp(1.0, 100.0) };
    html! {
        svg class={ "bar " (tone.class()) } aria-hidden="true" {
            rect width=(format!("{percent:.1}%")) height="100%" rx="2" {}
        }
    }
}
