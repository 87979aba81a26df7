//! One job, from its preview to its end.

use axum::http::{Method, StatusCode};
use maud::{Markup, html};

use super::{job_messages, search};
use crate::api::Problem;
use crate::api::repair_views::{Job, JobMessages, Start};
use crate::console::figures::{self, name, sentence};
use crate::console::frame::{Outcome, Page, Reply};
use crate::console::link::Link;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, Visitor, api};
use crate::console::submissions;
use crate::model::repair::{Action, ItemState, JobState, REPLAYED, STALE};
use crate::model::text::printable_lines;

const MESSAGES_A_PAGE: usize = 20;

pub async fn show(visit: Visit) -> Outcome {
    Ok(page(&visit, None).await?.into())
}

/// Starts, resumes or cancels the job, or previews its undo.
pub async fn act(visit: Visit) -> Outcome {
    let id = visit.id();
    let call = async |verb, start| {
        visit.change::<Job>(Method::POST, api(&["jobs", &id, verb]), start).await
    };
    let shown = match (visit.get("cancel"), visit.get("undo")) {
        (Some(_), _) => call("cancel", None).await.map(|job| job.id),
        (_, Some(_)) => call("undo", Some(Start::default())).await.map(|undo| undo.id),
        _ => start(&visit).await.map(|()| visit.id()),
    };
    match shown {
        Ok(id) => Ok(Link::job(&id).into()),
        Err(problem) => Ok(page(&visit, Some(&problem)).await?.failing(Some(&problem)).into()),
    }
}

async fn start(visit: &Visit) -> Result<(), Problem> {
    let start = Start {
        confirm: visit.get("confirm").unwrap_or_default().to_owned(),
        override_cap: visit.get("override").is_some(),
        // The field shows the job's rate, so an empty field lifts it.
        rate: Some(visit.number("rate")?.unwrap_or(0)),
    };
    let (id, starter) = (visit.id(), visit.clone());
    let contents = serde_json::json!([id, start]).to_string();
    let action = async move {
        match starter.change::<Job>(Method::POST, api(&["jobs", &id, "start"]), start).await {
            // Another tab has started the job, whose progress is then what the visitor is after.
            Err(problem) if problem.status == StatusCode::CONFLICT => {
                let job: Job = starter.read(api(&["jobs", &id])).await?;
                matches!(job.state, JobState::Running | JobState::Done).then_some(()).ok_or(problem)
            }
            started => started.map(drop),
        }
    };
    visit.console.starts.run(&submissions::token(visit), contents.as_bytes(), action).await.answer
}

pub async fn archive(visit: Visit) -> Outcome {
    Ok(Reply::Other(visit.open(api(&["jobs", visit.require("job")?, "archive"])).await?))
}

pub fn state(state: JobState) -> Markup {
    match state {
        JobState::Planned => parts::badge(Tone::Info, "Preview"),
        JobState::Running => parts::badge(Tone::Busy, "Running"),
        JobState::Done => parts::badge(Tone::Good, "Done"),
        JobState::Failed => parts::badge(Tone::Bad, "Failed"),
        JobState::Interrupted | JobState::Cancelled => {
            parts::badge(Tone::Warn, &figures::words(state))
        }
    }
}

async fn page(visit: &Visitor, problem: Option<&Problem>) -> Result<Page, Problem> {
    let job: Job = visit.read(api(&["jobs", &visit.id()])).await?;
    let plan = &job.plan;
    let settled = job.done + job.skipped + job.in_doubt;
    let left = plan.count.saturating_sub(settled);
    let listing = visit.pass_on(api(&["jobs", &job.id, "messages"]), &["state", "cursor"]);
    let messages: JobMessages = visit.read(listing.with("limit", MESSAGES_A_PAGE)).await?;
    let noun = if plan.edited { "edited message" } else { "message" };
    let title = format!("{} {}", figures::words(plan.action), figures::counted(plan.count, noun));
    let is_replaying = plan.action == Action::Replay && job.state != JobState::Planned;
    let died_again = is_replaying.then(|| ("Died again", figures::count(job.died_again)));
    let content = html! {
        div {
            p.crumbs { a href=(Link::to("/jobs")) { "Jobs" } " / " (job.id) }
            div.row {
                h1 {
                    (title) " of " a href=(Link::queue("/queue", &plan.broker, &plan.queue)) { (name(&plan.queue)) }
                    @if let Some(target) = &plan.target { " to " (name(target)) }
                }
                span #state role="status" { (state(job.state)) }
            }
        }
        div.stack {
            (parts::problem(problem))
            @if let Some(message) = &job.message { (parts::advice(Tone::Warn, sentence(message), "")) }
            @if job.state != JobState::Planned { progress max=(plan.count.max(1)) value=(settled) aria-label="Progress" {} }
            (parts::tiles([
                ("To do", figures::count(left)),
                ("Done", figures::count(job.done)),
                ("Skipped", figures::count(job.skipped)),
                ("In doubt", figures::count(job.in_doubt)),
            ].into_iter().chain(died_again)))
        }
        div.stack { (caveats(visit, &job)) }
        div.stack { @if let Some(diff) = &job.diff { (difference(diff)) } }
        div.stack { (controls(visit, &job, left)) }
        div.stack { (next_steps(visit, &job)) }
        div.columns {
            section.card { h2 { "Selection" } (selection(&job)) }
        }
        @if plan.count > 0 { (job_messages::table(visit, &job, &messages)) }
    };
    let page = Page::new("/jobs", &title, content);
    Ok(if job.state == JobState::Running { page.refreshed_every(1) } else { page })
}

fn caveats(visit: &Visitor, job: &Job) -> Markup {
    // A new preview would not have the edit.
    let may_widen = job.state == JobState::Planned && !job.plan.edited && visit.may_change();
    html! {
        @for it in &job.reasons {
            @let (tone, outcome) = if it.state == ItemState::Skipped { (Tone::Info, "skipped") } else { (Tone::Warn, "in doubt") };
            (parts::notice(tone, html! {
                div.heading {
                    span { strong { (figures::count(it.count)) " " (outcome) } ": " (sentence(&it.reason)) }
                    @if let Some((_, parameter)) = [(STALE, "stale"), (REPLAYED, "force")].iter().find(|(reason, _)| *reason == it.reason && may_widen) {
                        form method="post" action=(same_selection(job).with(parameter, 1)) { button { "Preview with those too" } }
                    }
                }
            }))
        }
        @if job.state != JobState::Done { (parts::warnings(&job.plan.warnings)) }
        @if !job.plan.exact { (parts::notice(Tone::Warn, html! { "More messages may match than could be selected." })) }
    }
}

/// The link for a new preview that takes its selection from this job's stored plan.
fn same_selection(job: &Job) -> Link {
    let Job { id, plan, .. } = job;
    Link::queue("/jobs", &plan.broker, &plan.queue)
        .with("like", id)
        .with("action", plan.action)
        .maybe("target", plan.target.as_ref())
}

fn difference(diff: &str) -> Markup {
    html! {
        section.card #diff {
            h2 { "What the edit changes" }
            pre tabindex="0" {
                @for line in printable_lines(diff).lines() {
                    @if line.starts_with('+') { ins { (line) } } @else if line.starts_with('-') { del { (line) } } @else { (line) }
                    "\n"
                }
            }
        }
    }
}

fn next_steps(visit: &Visitor, job: &Job) -> Markup {
    let plan = &job.plan;
    let is_over = !matches!(job.state, JobState::Planned | JobState::Running);
    let destination =
        plan.target.as_ref().or((plan.action == Action::Restore).then_some(&plan.queue));
    let for_admins = html! {
        @if job.undoable { form method="post" action=(Link::job(&job.id).with("undo", 1)) { button #undo { "Preview an undo" } } }
        @if job.has_archive { a.button #archive href=(Link::to("/archive").with("job", &job.id)) { "Download the archive" } }
    };
    html! {
        @if let Some(undo) = &plan.undone_by {
            (parts::notice(Tone::Info, html! { "Job " a href=(Link::job(undo)) { (undo) } " undoes this one." }))
        }
        @if is_over {
            div.row {
                @if let Some(queue) = destination { a.button href=(Link::queue("/queue", &plan.broker, queue)) { "Open " (name(queue)) } }
                @if job.undoable || job.has_archive { (parts::for_admins(visit, for_admins)) }
            }
        }
    }
}

fn controls(visit: &Visitor, job: &Job, left: u64) -> Markup {
    let plan = &job.plan;
    let cap = visit.config().bulk_cap;
    let here = Link::job(&job.id);
    let is_unsettled = job.reasons.iter().any(|it| it.state == ItemState::Acting);
    let verb = if job.state == JobState::Planned {
        figures::words(plan.action)
    } else {
        format!("Resume: {}", plan.action)
    };
    let effect = match plan.action {
        Action::Replay if plan.edited => {
            "The original is written to the archive, and the edited copy goes to the queue that it came from."
        }
        Action::Replay => "Each message goes back to the queue that it came from.",
        Action::Restore => "Each message is sent back from the archive.",
        Action::Move => "Each message goes to the target queue.",
        _ if plan.archive.is_some() => "Each message is written to the archive, and then removed.",
        _ => "The messages are removed, and no archive is kept.",
    };
    let extent = match plan.holding_queue {
        Some(_) => {
            "The messages are taken from the head of the queue, and any that are skipped go to the holding queue."
        }
        None if plan.action == Action::Restore => "A job can be undone only once.",
        None => "Messages that came after the preview are not touched.",
    };
    let rate = if visit.is_form() {
        visit.get("rate").map(str::to_owned)
    } else {
        plan.rate.map(|it| it.to_string())
    };
    let confirmation = html! {
        form.stack #consent method="post" action=(here) {
            (submissions::field())
            @if plan.count > cap {
                label.check { input type="checkbox" name="override" required; "Act on more than the usual limit of " (figures::counted(cap, "message")) }
            }
            div.filters {
                label.grow {
                    span { "Type the queue's name, " strong { (name(&plan.queue)) } ", to go ahead" }
                    input name="confirm" required autocomplete="off" autocapitalize="off" spellcheck="false";
                }
                label { "Messages a second" input name="rate" value=[rate] placeholder="no limit" inputmode="numeric"; }
                button class=(if plan.action.may_destroy() { "danger" } else { "primary" }) { (verb) " " (figures::counted(left, "message")) }
            }
        }
    };
    html! {
        @match job.state {
            JobState::Done => {}
            _ if plan.undone_by.is_some() => {}
            JobState::Running => (parts::for_admins(visit, html! {
                form.row method="post" action=(here.clone().with("cancel", 1)) {
                    button #cancel { "Cancel" } span.muted { "It stops after the batch that is under way, and can be resumed." }
                }
            })),
            _ if left == 0 && !is_unsettled => (parts::empty(html! {
                @if plan.count == 0 { "No waiting message matches, so there is nothing to do." } @else { "No message is left to act on." }
            })),
            _ => section.card {
                h2 { @if job.state == JobState::Planned { "Nothing has been changed yet" } @else { "It has stopped part of the way" } }
                p { (effect) " " (extent) }
                (parts::for_admins(visit, confirmation))
            },
        }
    }
}

fn selection(job: &Job) -> Markup {
    let plan = &job.plan;
    let select = &job.plan.select;
    let text = |value: &Option<String>| value.as_deref().map(name);
    let queue_link =
        |queue| html! { a href=(Link::queue("/queue", &plan.broker, queue)) { (name(queue)) } };
    let conditions = search::labelled(select).map(|(label, value)| (label, Some(name(value))));
    let origin = [
        ("Planned", Some(figures::time(&job.created_at))),
        ("Broker", Some(name(&plan.broker))),
        ("Node", text(&select.node)),
        (
            "Chosen by id",
            select
                .ids
                .as_ref()
                .map(|ids| html! { (figures::counted(ids.len() as u64, "message")) }),
        ),
        ("Undoes", plan.undoes.as_ref().map(|id| html! { a href=(Link::job(id)) { "job " (id) } })),
        ("The group is", text(&plan.group_description)),
    ];
    let options = [
        ("At most", select.limit.map(|limit| html! { (figures::count(limit as u64)) })),
        ("Stale requests", select.include_stale.then(|| html! { "included" })),
        ("Replayed before", select.force.then(|| html! { "included" })),
        ("Messages a second", plan.rate.map(|rate| html! { (rate) })),
        ("Holding queue", plan.holding_queue.as_deref().map(queue_link)),
        ("Archive on the agent", text(&plan.archive)),
    ];
    parts::facts(origin.into_iter().chain(conditions).chain(options))
}
