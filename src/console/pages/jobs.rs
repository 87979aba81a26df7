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

const JOBS_SHOWN: usize = 50;

pub async fn list(visit: Visit) -> Outcome {
    let Jobs { jobs, partial_result } =
        visit.read(api(&["jobs"]).with("limit", JOBS_SHOWN)).await?;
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
        (parts::partial_result(&partial_result))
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
