//! What became of each of a job's messages.

use maud::{Markup, html};

use crate::api::repair_views::{Job, JobMessages};
use crate::console::figures::{self, name, name_or_none, sentence};
use crate::console::link::Link;
use crate::console::parts::{self, Tone};
use crate::console::request::Visitor;
use crate::model::repair::ItemState;

pub fn table(visit: &Visitor, job: &Job, found: &JobMessages) -> Markup {
    let rows = html! {
        @for it in &found.messages {
            tr {
                td { (it.id) }
                td { (item_state(it.state)) }
                td.text { (name_or_none(it.target.as_deref())) }
                td { (name(&it.node)) }
                td.text.long.muted { (sentence(it.reason.as_deref().unwrap_or_default())) }
            }
        }
    };
    let chosen = visit.get("state");
    html! {
        section {
            div.heading {
                h2 { "Its messages" }
                nav.switch aria-label="State" {
                    @for state in [None, Some("PENDING"), Some("DONE"), Some("SKIPPED"), Some("IN_DOUBT")] {
                        a href=(Link::job(&job.id).maybe("state", state)) aria-current=[(state == chosen).then_some("true")] {
                            (figures::words(state.unwrap_or("all")))
                        }
                    }
                }
            }
            @if found.messages.is_empty() {
                (parts::empty(html! { "None is in this state." }))
            } @else {
                (parts::table("The job's messages", &["Id", "State", "Goes to", "Node", "Reason"], rows))
            }
            @if let Some(cursor) = &found.next_cursor {
                nav.pages aria-label="Pages" { a.button href=(Link::job(&job.id).maybe("state", chosen).with("cursor", cursor)) { "Next" } }
            }
        }
    }
}

fn item_state(state: ItemState) -> Markup {
    let tone = match state {
        ItemState::Pending => Tone::Plain,
        ItemState::Acting => Tone::Busy,
        ItemState::Done => Tone::Good,
        ItemState::Skipped => Tone::Info,
        ItemState::InDoubt => Tone::Warn,
    };
    parts::badge(tone, &figures::words(state))
}
