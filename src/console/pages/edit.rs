//! Editing one dead letter. The form leads to the preview of a replay, which shows the difference.

use maud::{Markup, html};

use super::{message, planner, send};
use crate::api::Problem;
use crate::console::figures::name;
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::pages::place::Place;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, Visitor};
use crate::model::message::Message;
use crate::model::repair::{Action, Edit};
use crate::repair::Request;

const BODY_ROWS: std::ops::RangeInclusive<usize> = 6..=30;

pub async fn show(visit: Visit) -> Outcome {
    let place = Place::of(&visit).await?;
    let content = match place.gate(&visit) {
        Some(gate) => gate,
        None => form(&visit, &place, &message::read(&visit, &place).await?, None),
    };
    Ok(page(&visit, &place, content)?.into())
}

/// A refused edit is shown in the form as it was typed.
pub async fn plan(visit: Visit) -> Outcome {
    let place = Place::of(&visit).await?;
    let original = message::read(&visit, &place).await?;
    match preview(&visit, &original).await {
        Ok(job) => Ok(job.into()),
        Err(problem) => {
            let content = form(&visit, &place, &original, Some(&problem));
            Ok(page(&visit, &place, content)?.failing(Some(&problem)).into())
        }
    }
}

async fn preview(visit: &Visitor, original: &Message) -> Result<Link, Problem> {
    let typed = visit.get("body").unwrap_or_default();
    let edit = Edit {
        body: Edit::editable_text(original).ok().map(|_| Edit::in_layout_of(original, typed)),
        body_encoding: None,
        headers: send::typed_headers(visit)?,
        remove_headers: visit.all("remove").map(str::to_owned).collect(),
    };
    planner::preview(visit, Request { edit: Some(edit), ..planner::request(visit).await? }).await
}

fn page(visit: &Visitor, place: &Place, content: Markup) -> Result<Page, Problem> {
    let back = html! { a.button href=(visit.pass_on(place.link("/message"), &["id", "node"])) { "Back to the message" } };
    Ok(message::page(place, visit.require("id")?, back, content))
}

fn form(visit: &Visitor, place: &Place, original: &Message, problem: Option<&Problem>) -> Markup {
    let action = visit.pass_on(place.link("/edit"), &["id", "node"]).with("action", Action::Replay);
    let form = html! {
        form.card.stack #edit method="post" action=(action) {
            h2 { "Edit a copy, and replay it" @if let Some(origin) = &original.origin { " to " (name(origin)) } }
            (parts::problem(problem))
            @match Edit::editable_text(original) {
                Ok(text) => {
                    @let text = if visit.is_form() { visit.get("body").unwrap_or_default() } else { text };
                    (parts::text_area("Body", "body", text.lines().count().clamp(*BODY_ROWS.start(), *BODY_ROWS.end()), text))
                }
                Err(why) => (parts::notice(Tone::Info, html! { "Only the headers can be edited here, as " (why) "." })),
            }
            (parts::text_area("Headers to set, one a line, as name=text or name:int=3", "headers", 3, visit.get("headers").unwrap_or_default()))
            @if !original.headers.is_empty() {
                details open[visit.get("remove").is_some()] {
                    summary { "Headers to remove" }
                    @for header in &original.headers {
                        label.check {
                            input type="checkbox" name="remove" value=(header.name) checked[visit.all("remove").any(|it| it == header.name)];
                            span.id { (name(&header.name)) }
                        }
                    }
                }
            }
            (planner::exceptions(visit, place))
            div.row {
                button.primary { "Preview the difference" }
                span.muted { "Nothing changes until you confirm. The original is archived, and is not replayed later." }
            }
        }
    };
    parts::for_admins(visit, form)
}
