//! The history of jobs.

use maud::html;

use super::job;
use crate::api::repair_views::Jobs;
use crate::console::figures::{self, name};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::parts;
use crate::console::request::{Visit, api};
use crate::model::repair::JobState;

const JOBS_A_PAGE: usize = 50;
const STATES: [(&str, &str); 5] = [
    ("", "Any"),
    ("RUNNING,INTERRUPTED,FAILED,CANCELLED", "Started and not finished"),
    ("RUNNING,INTERRUPTED,FAILED,CANCELLED,DONE", "Started"),
    ("DONE", "Done"),
    ("PLANNED", "Previews"),
];

pub async fn list(visit: Visit) -> Outcome {
    let listing = visit.pass_on(api(&["jobs"]), &["state", "queue", "cursor"]);
    let Jobs { jobs, next_cursor, partial_result } =
        visit.read(listing.with("limit", JOBS_A_PAGE)).await?;
    let newest = visit.here().without("cursor");
    let rows = html! {
        @for it in &jobs {
            tr {
                td { a href=(Link::job(&it.id)) { (figures::time(&it.created_at)) } }
                td { (job::state(it.state)) }
                td { (figures::words(it.plan.action)) @if it.plan.edited { ", edited" } @if it.plan.undone_by.is_some() { ", undone" } }
                td.text { (name(&it.plan.queue)) " " span.muted { "on " (name(&it.plan.broker)) } }
                @for count in [it.plan.count, it.done, it.skipped, it.in_doubt] { td.n { (figures::count(count)) } }
            }
        }
    };
    let content = html! {
        h1 { "Jobs" }
        (parts::partial_result(&partial_result))
        form.filters {
            (parts::choice(&visit, "State", "state", STATES.map(|(value, words)| (value.to_owned(), words.to_owned())).into()))
            (parts::field(&visit, "Queue", "queue", "any"))
            button { "Filter" }
        }
        @if jobs.is_empty() && visit.request.uri.query().is_some() {
            (parts::empty(html! { "No job passes these filters." }))
        } @else if jobs.is_empty() {
            (parts::empty(html! { "No job has been planned. One starts with a preview, under " a href=(Link::to("/dlq")) { "Dead letters" } " or on a queue's page." }))
        } @else {
            (parts::table("Jobs", &["Planned", "State", "Action", "Queue", ">Messages", ">Done", ">Skipped", ">In doubt"], rows))
        }
        nav.pages aria-label="Pages" {
            @if visit.get("cursor").is_some() { a.button href=(newest) { "Newest" } }
            @if let Some(cursor) = &next_cursor { a.button href=(newest.clone().with("cursor", cursor)) { "Older" } }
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
