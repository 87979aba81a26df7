//! The audit log.

use maud::{Markup, html};

use crate::api::views::{Audit, AuditEntry};
use crate::console::figures::{self, name};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::parts;
use crate::console::request::{Visit, api};

const ENTRIES_READ: usize = 1_000;
const ENTRIES_A_PAGE: usize = 100;

pub async fn list(visit: Visit) -> Outcome {
    let Audit { entries, partial_result } =
        visit.read(api(&["audit"]).with("limit", ENTRIES_READ)).await?;
    let (shown, pages) = parts::paginate(&visit, &entries, ENTRIES_A_PAGE)?;
    let rows = html! {
        @for entry in shown {
            tr {
                td { (figures::time(&entry.at)) }
                td { (name(&entry.actor)) }
                td { (figures::words(&entry.action)) }
                td.text { (name(&entry.subject)) " " span.muted { "on " (name(&entry.broker)) } }
                td.text.long.muted { (detail(entry)) }
            }
        }
    };
    let content = html! {
        h1 { "Audit log" }
        (parts::partial_result(&partial_result))
        @if entries.is_empty() {
            (parts::empty(html! { "Nothing has been done to a broker on anyone's behalf. Taps, sent messages and jobs are recorded here." }))
        } @else {
            (parts::table("Audit log", &["When", "Who", "What", "Where", "Detail"], rows))
        }
        (pages)
        @if entries.len() == ENTRIES_READ { p.muted { "Older entries are in the database's " code { "audit" } " view." } }
    };
    Ok(Page::new("/audit", "Audit log", content).into())
}

/// The detail of an entry about a job links to that job.
fn detail(entry: &AuditEntry) -> Markup {
    let text = name(entry.detail.as_deref().unwrap_or_default());
    html! {
        @match &entry.job {
            Some(id) => a href=(Link::job(id)) { (text) },
            None => (text),
        }
    }
}
