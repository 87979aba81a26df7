//! The form that selects messages for a job, and the preview that it asks for.

use axum::http::{Method, StatusCode};
use maud::{Markup, html};
use serde::Deserialize;
use serde::de::IntoDeserializer;

use super::search;
use crate::api::Problem;
use crate::api::repair_views::Job;
use crate::console::figures::name;
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::pages::place::Place;
use crate::console::parts;
use crate::console::request::{Visit, Visitor, api};
use crate::model::repair::{Action, Select};
use crate::repair::Request;

const ACTIONS: [(Action, &str); 5] = [
    (Action::Replay, "Replay to where they came from"),
    (Action::Move, "Move to the target queue"),
    (Action::Delete, "Delete those selected"),
    (Action::Expire, "Expire"),
    (Action::Purge, "Purge"),
];

/// The ticked checkboxes of a list of messages. They belong to the job form beside the list.
pub struct Ticks<'a> {
    /// The ids of the messages that were ticked on other pages.
    pub elsewhere: Vec<&'a str>,
    /// The node that has the ticked messages, if the queue is on several.
    pub node: Option<&'a str>,
}

/// Creates a job's preview, which fixes the selection and changes nothing on the broker. A mistake is
/// shown above the form as it was filled in.
pub async fn plan(visit: Visit) -> Outcome {
    let problem = match request(&visit).await {
        Ok(request) => match preview(&visit, request).await {
            Ok(job) => return Ok(job.into()),
            Err(problem) => problem,
        },
        Err(problem) => problem,
    };
    let place = Place::of(&visit).await?;
    let elsewhere: Vec<_> = visit.all("id").collect();
    let has_scope = !elsewhere.is_empty() || visit.get("scope").is_some();
    let ticks = Ticks { elsewhere, node: visit.get("on").or(visit.get("node")) };
    let content = html! {
        div {
            p.crumbs { a href=(Link::to("/jobs")) { "Jobs" } }
            h1 { "A job on " a href=(search::pass_on(&visit, place.link("/queue"))) { (name(&place.queue)) } }
        }
        (render(&visit, &place, has_scope.then_some(&ticks), Some(&problem)))
    };
    Ok(Page::new("/jobs", "A new job", content).failing(Some(&problem)).into())
}

/// Returns the link to the new preview.
pub async fn preview(visit: &Visitor, request: Request) -> Result<Link, Problem> {
    let job: Job = visit.change(Method::POST, api(&["jobs"]).with("dryRun", true), request).await?;
    Ok(Link::job(&job.id))
}

pub async fn request(visit: &Visitor) -> Result<Request, Problem> {
    let text = |parameter| visit.get(parameter).map(str::to_owned);
    let action = Action::deserialize(visit.require("action")?.into_deserializer())
        .map_err(|error: serde::de::value::Error| Problem::bad_parameter("action", error))?;
    let mut select = match visit.get("like") {
        Some(id) => visit.read::<Job>(api(&["jobs", id])).await?.plan.select,
        None => selection(visit)?,
    };
    select.include_stale |= visit.get("stale").is_some();
    select.force |= visit.get("force").is_some();
    let request = Request::new(action, text("broker"), visit.require("queue")?.to_owned(), select);
    Ok(Request { target: visit.get("target").map(|it| it.trim().to_owned()), ..request })
}

/// Ticks take the place of the search, as they may have been made under other searches.
fn selection(visit: &Visitor) -> Result<Select, Problem> {
    let ids: Vec<_> = visit.all("id").map(Into::into).collect();
    let select = match visit.get("scope") {
        _ if !ids.is_empty() => Select { ids: Some(ids), ..Select::default() },
        None | Some("all") => search::select(visit)?,
        Some(_) => {
            let detail =
                "no message is ticked; go back and tick some, or choose every message that matches";
            return Err(Problem::new(StatusCode::BAD_REQUEST, detail));
        }
    };
    let node = visit.get("node").or(visit.get("on")).map(str::to_owned);
    Ok(Select { limit: visit.number("limit")?, node, ..select })
}

/// `selection` is a link to `/jobs` that names the messages.
pub fn replay_button(selection: Link, label: &str) -> Markup {
    html! { form method="post" action=(selection.with("action", Action::Replay)) { button { (label) } } }
}

/// Renders the job form for this page's search. With `ticks`, it selects every match only if the
/// visitor chooses that.
pub fn form(visit: &Visitor, place: &Place, ticks: Option<&Ticks>) -> Markup {
    render(visit, place, ticks, None)
}

/// With a `problem`, the search's conditions can be corrected in the form.
fn render(
    visit: &Visitor,
    place: &Place,
    ticks: Option<&Ticks>,
    problem: Option<&Problem>,
) -> Markup {
    let usual = if place.kind().is_dlq() { Action::Replay } else { Action::Move }.to_string();
    let chosen = visit.get("action").unwrap_or(&usual);
    let offered = ACTIONS.into_iter().filter(|(action, _)| place.broker.actions.contains(action));
    let every = html! {
        "every message" @if let Some(node) = ticks.and_then(|it| it.node) { " on " (name(node)) }
        @if problem.is_some() { " that matches the conditions below" }
        @else if search::is_given(visit) { " that matches (" (search::in_words(visit)) ")" }
        @else { " in the queue" }
    };
    let form = html! {
        form.stack #plan method="post" action=(place.link("/jobs")) {
            (parts::problem(problem))
            @match ticks {
                Some(ticks) => (scope(visit, ticks, every)),
                None => { (parts::hidden(visit, &["node"])) p { "This selects " (every) "." } }
            }
            @if problem.is_some() { (search::fields(visit)) } @else { (search::hidden(visit)) }
            div.filters {
                label {
                    "Action"
                    select name="action" {
                        @for (action, words) in offered { option value=(action) selected[action.to_string() == chosen] { (words) } }
                    }
                }
                (parts::field(visit, "Target queue, for a move", "target", ""))
                (parts::field(visit, "At most", "limit", "all"))
            }
            (exceptions(visit, place))
            div.row { button.primary { "Preview" } span.muted { "Nothing changes until you confirm the preview." } }
        }
    };
    html! { section.card { h2 { "Replay, move or remove messages" } (parts::for_admins(visit, form)) } }
}

/// The check boxes that include messages which a replay would skip.
pub fn exceptions(visit: &Visitor, place: &Place) -> Markup {
    html! {
        (parts::check_box(visit, "Also replay requests whose caller has given up", "stale"))
        @if place.broker.retains_consumed { (parts::check_box(visit, "Also send records that were replayed before", "force")) }
    }
}

fn scope(visit: &Visitor, Ticks { elsewhere, node }: &Ticks, every: Markup) -> Markup {
    let is_all = visit.get("scope") == Some("all");
    html! {
        @if let Some(node) = node { input type="hidden" name="on" value=(node); }
        label.check { input type="radio" name="scope" value="ticked" checked[!is_all]; "The ticked messages" }
        @if !elsewhere.is_empty() {
            div.row #elsewhere {
                span.muted { "Ticked on other pages:" }
                @for id in elsewhere { label.check { input type="checkbox" name="id" value=(id) checked; (name(id)) } }
            }
        }
        label.check { input type="radio" name="scope" value="all" checked[is_all]; span { "If none is ticked, " (every) } }
    }
}
