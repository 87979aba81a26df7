//! Planning a job, and the history of jobs.

use axum::http::Method;
use maud::{Markup, html};
use serde::Deserialize;
use serde::de::IntoDeserializer;

use super::job;
use super::reading::Place;
use crate::api::Problem;
use crate::api::console::figures::{self, name};
use crate::api::console::frame::{Outcome, Page};
use crate::api::console::link::Link;
use crate::api::console::parts;
use crate::api::console::visit::{Visit, Visitor, api};
use crate::api::repair_views::{Job, Jobs};
use crate::model::repair::{Action, JobState, Select};
use crate::repair::Request;

const JOBS_SHOWN: usize = 50;
const ACTIONS: [(Action, &str); 5] = [
    (Action::Replay, "Replay to where they came from"),
    (Action::Move, "Move to the target queue"),
    (Action::Delete, "Delete those selected"),
    (Action::Expire, "Expire"),
    (Action::Purge, "Purge"),
];

pub async fn list(visit: Visit) -> Outcome {
    let Jobs { jobs, wholeness } = visit.read(api(&["jobs"]).with("limit", JOBS_SHOWN)).await?;
    let rows = html! {
        @for it in &jobs {
            tr {
                td { a href=(Link::job(&it.id)) { (figures::time(&it.created_at)) } }
                td { (job::state(it.state)) }
                td { (figures::words(it.plan.action)) }
                td.text { (name(&it.plan.queue)) " " span.muted { "on " (name(&it.plan.broker)) } }
                @for count in [it.plan.count, it.done, it.skipped, it.in_doubt] { td.n { (figures::count(count)) } }
            }
        }
    };
    let content = html! {
        h1 { "Jobs" }
        (parts::wholeness(&wholeness))
        @if jobs.is_empty() {
            (parts::empty(html! { "No job has been planned. One starts with a preview, under " a href="/dlq" { "Dead letters" } " or on a queue's page." }))
        } @else {
            (parts::table("Jobs", &["Planned", "State", "Action", "Queue", ">Messages", ">Done", ">Skipped", ">In doubt"], rows))
            @if jobs.len() == JOBS_SHOWN { p.muted { "These are the latest " (JOBS_SHOWN) ". The API lists more." } }
        }
    };
    let page = Page::new("/jobs", "Jobs", content);
    Ok(if jobs.iter().any(|it| it.state == JobState::Running) {
        page.refreshed_every(5)
    } else {
        page
    }
    .into())
}

/// Freezes a selection, and changes nothing.
pub async fn plan(visit: Visit) -> Outcome {
    let text = |parameter| visit.get(parameter).map(str::to_owned);
    let action = Action::deserialize(visit.require("action")?.into_deserializer())
        .map_err(|error: serde::de::value::Error| Problem::bad_parameter("action", error))?;
    let ids: Vec<_> = visit.all("id").map(Into::into).collect();
    let select = Select {
        ids: Some(ids).filter(|ids| !ids.is_empty()),
        filter: text("filter"),
        group: text("group"),
        since: text("since"),
        limit: visit.number("limit")?,
        node: text("node"),
        include_stale: visit.get("stale").is_some(),
        force: visit.get("force").is_some(),
    };
    let request = Request {
        action,
        broker: text("broker"),
        queue: visit.require("queue")?.to_owned(),
        target: text("target"),
        select: Some(select),
        confirm: None,
        override_cap: false,
        rate: None,
    };
    let job: Job = visit.change(Method::POST, api(&["jobs"]).with("dryRun", true), request).await?;
    Ok(Link::job(&job.id).into())
}

/// `selection` is a link to `/jobs` that names the messages.
pub fn replay_button(selection: Link, label: &str) -> Markup {
    html! { form method="post" action=(selection.with("action", Action::Replay)) { button { (label) } } }
}

/// Ticked messages on the same page belong to this form.
pub fn planner(visit: &Visitor, place: &Place, node: Option<&str>) -> Markup {
    let usual = if place.kind().holds_remains() { Action::Replay } else { Action::Move };
    let form = html! {
        form.stack #plan method="post" action=(place.link("/jobs").maybe("node", node)) {
            p.muted {
                "This selects every message" @if let Some(node) = node { " on " (name(node)) }
                " that passes the filters below, or if you tick some in a list, only those. "
                "Nothing changes until you confirm the preview."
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
            @if place.broker.is_log() {
                label.check { input type="checkbox" name="force"; "Also send records that were replayed before" }
            }
            p { button.primary { "Preview" } }
        }
    };
    html! { section.card { h2 { "Replay, move or remove messages" } (parts::for_admins(visit, form)) } }
}
