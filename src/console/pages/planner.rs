//! The form that selects messages for a job, and the preview that it asks for.

use axum::http::{Method, StatusCode};
use maud::{Markup, html};
use serde::Deserialize;
use serde::de::IntoDeserializer;

use crate::api::Problem;
use crate::api::repair_views::Job;
use crate::console::figures::name;
use crate::console::frame::Outcome;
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

/// Creates a job's preview, which fixes the selection and changes nothing on the broker.
pub async fn plan(visit: Visit) -> Outcome {
    let text = |parameter| visit.get(parameter).map(str::to_owned);
    let action = Action::deserialize(visit.require("action")?.into_deserializer())
        .map_err(|error: serde::de::value::Error| Problem::bad_parameter("action", error))?;
    let select = match visit.get("like") {
        Some(id) => visit.read::<Job>(api(&["jobs", id])).await?.plan.select,
        None => selection(&visit)?,
    };
    let request = Request {
        action,
        broker: text("broker"),
        queue: visit.require("queue")?.to_owned(),
        target: text("target"),
        select: Some(Select { include_stale: visit.get("stale").is_some(), ..select }),
        confirm: None,
        override_cap: false,
        rate: None,
    };
    let job: Job = visit.change(Method::POST, api(&["jobs"]).with("dryRun", true), request).await?;
    Ok(Link::job(&job.id).into())
}

fn selection(visit: &Visitor) -> Result<Select, Problem> {
    let text = |parameter| visit.get(parameter).map(str::to_owned);
    let ids: Vec<_> = visit.all("id").map(Into::into).collect();
    if ids.is_empty() && visit.get("scope").is_some_and(|scope| scope != "all") {
        let detail = "no message is ticked; go back and tick some, or choose every message that passes the filters";
        return Err(Problem::new(StatusCode::BAD_REQUEST, detail));
    }
    Ok(Select {
        ids: Some(ids).filter(|ids| !ids.is_empty()),
        filter: text("filter"),
        group: text("group"),
        since: text("since"),
        limit: visit.number("limit")?,
        node: text("node").or(text("on")),
        force: visit.get("force").is_some(),
        ..Select::default()
    })
}

/// `selection` is a link to `/jobs` that names the messages.
pub fn replay_button(selection: Link, label: &str) -> Markup {
    html! { form method="post" action=(selection.with("action", Action::Replay)) { button { (label) } } }
}

/// Renders the job form. With `ticks`, it selects every message only if the visitor chooses that.
pub fn form(visit: &Visitor, place: &Place, ticks: Option<&Ticks>) -> Markup {
    let usual = if place.kind().is_dlq() { Action::Replay } else { Action::Move };
    let form = html! {
        form.stack #plan method="post" action=(place.link("/jobs")) {
            @match ticks {
                Some(ticks) => (scope(ticks)),
                None => {
                    (parts::hidden(visit, &["node"]))
                    p.muted { "This selects every message that passes the filters below." }
                }
            }
            div.filters {
                label {
                    "Action"
                    select name="action" { @for (action, words) in ACTIONS { option value=(action) selected[action == usual] { (words) } } }
                }
                (parts::field(visit, "Target queue, for a move", "target", ""))
            }
            div.filters {
                (parts::field(visit, "Group or origin", "group", "any"))
                (parts::field(visit, "Filter on headers", "filter", "any"))
                (parts::field(visit, "Sent since", "since", "2h, or a time"))
                (parts::field(visit, "At most", "limit", "all"))
            }
            label.check { input type="checkbox" name="stale"; "Also replay requests whose caller has given up" }
            @if place.broker.retains_consumed {
                label.check { input type="checkbox" name="force"; "Also send records that were replayed before" }
            }
            div.row { button.primary { "Preview" } span.muted { "Nothing changes until you confirm the preview." } }
        }
    };
    html! { section.card { h2 { "Replay, move or remove messages" } (parts::for_admins(visit, form)) } }
}

fn scope(Ticks { elsewhere, node }: &Ticks) -> Markup {
    html! {
        @if let Some(node) = node { input type="hidden" name="on" value=(node); }
        label.check { input type="radio" name="scope" value="ticked" checked; "The ticked messages" }
        @if !elsewhere.is_empty() {
            div.row #elsewhere {
                span.muted { "Ticked on other pages:" }
                @for id in elsewhere { label.check { input type="checkbox" name="id" value=(id) checked; (name(id)) } }
            }
        }
        label.check {
            input type="radio" name="scope" value="all";
            span {
                "If none is ticked, every message" @if let Some(node) = node { " on " (name(node)) } " that passes the filters below"
            }
        }
    }
}
