//! One job, from its preview to its end.

use axum::http::Method;
use maud::{Markup, html};

use crate::api::Problem;
use crate::api::repair_views::{Job, JobMessages, Start};
use crate::console::figures::{self, name, name_or_none, sentence};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, Visitor, api};
use crate::model::repair::{Action, ItemState, JobState, STALE};

const MESSAGES_A_PAGE: usize = 20;

pub async fn show(visit: Visit) -> Outcome {
    Ok(page(&visit, None).await?.into())
}

/// Starts, resumes or cancels the job.
pub async fn act(visit: Visit) -> Outcome {
    match start_or_cancel(&visit).await {
        Ok(job) => Ok(Link::job(&job.id).into()),
        Err(problem) => Ok(page(&visit, Some(&problem)).await?.failing(Some(&problem)).into()),
    }
}

async fn start_or_cancel(visit: &Visitor) -> Result<Job, Problem> {
    let id = visit.id();
    if visit.get("cancel").is_some() {
        return visit.change(Method::POST, api(&["jobs", &id, "cancel"]), ()).await;
    }
    let start = Start {
        confirm: visit.get("confirm").unwrap_or_default().to_owned(),
        override_cap: visit.get("override").is_some(),
        rate: visit.number("rate")?,
    };
    visit.change(Method::POST, api(&["jobs", &id, "start"]), start).await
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
    let title =
        format!("{} {}", figures::words(plan.action), figures::counted(plan.count, "message"));
    let is_replaying = plan.action == Action::Replay && job.state != JobState::Planned;
    let died_again = is_replaying.then(|| ("Died again", figures::count(job.died_again)));
    let content = html! {
        div {
            p.crumbs { a href="/jobs" { "Jobs" } " / " (job.id) }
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
        div.stack { (controls(visit, &job, left)) }
        div.columns {
            section.card { h2 { "Selection" } (selection(&job)) }
        }
        @if plan.count > 0 { (items(visit, &job, &messages)) }
    };
    let page = Page::new("/jobs", &title, content);
    Ok(if job.state == JobState::Running { page.refreshed_every(1) } else { page })
}

fn caveats(visit: &Visitor, job: &Job) -> Markup {
    html! {
        @for it in &job.reasons {
            @let (tone, outcome) = if it.state == ItemState::Skipped { (Tone::Info, "skipped") } else { (Tone::Warn, "in doubt") };
            (parts::notice(tone, html! {
                div.heading {
                    span { strong { (figures::count(it.count)) " " (outcome) } ": " (sentence(&it.reason)) }
                    @if it.reason == STALE && job.state == JobState::Planned && visit.may_change() {
                        (super::planner::replay_button(same_selection(job).with("stale", 1), "Preview with those too"))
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
    Link::queue("/jobs", &job.plan.broker, &job.plan.queue).with("like", &job.id)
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
        Action::Replay => "Each message goes back to the queue that it came from.",
        Action::Move => "Each message goes to the target queue.",
        _ if plan.archive.is_some() => "Each message is written to the archive, and then removed.",
        _ => "The messages are removed, and no archive is kept.",
    };
    let extent = match plan.holding_queue {
        Some(_) => {
            "The messages are taken from the head of the queue, and any that are skipped go to the holding queue."
        }
        None => "Messages that came after the preview are not touched.",
    };
    let confirmation = html! {
        form.stack #consent method="post" action=(here) {
            @if plan.count > cap {
                label.check { input type="checkbox" name="override" required; "Act on more than the usual limit of " (figures::counted(cap, "message")) }
            }
            div.filters {
                label.grow {
                    span { "Type the queue's name, " strong { (name(&plan.queue)) } ", to go ahead" }
                    input name="confirm" required autocomplete="off" autocapitalize="off" spellcheck="false";
                }
                (parts::field(visit, "Messages a second", "rate", &plan.rate.map_or("no limit".to_owned(), |it| it.to_string())))
                button class=(if plan.action.may_destroy() { "danger" } else { "primary" }) { (verb) " " (figures::counted(left, "message")) }
            }
        }
    };
    html! {
        @match job.state {
            JobState::Done => {}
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
    parts::facts([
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
        ("Group", text(&select.group)),
        ("Filter", text(&select.filter)),
        ("Sent since", text(&select.since)),
        ("At most", select.limit.map(|limit| html! { (figures::count(limit as u64)) })),
        ("Stale requests", select.include_stale.then(|| html! { "included" })),
        ("Replayed before", select.force.then(|| html! { "included" })),
        ("Messages a second", plan.rate.map(|rate| html! { (rate) })),
        ("Holding queue", plan.holding_queue.as_deref().map(queue_link)),
        ("Archive on the agent", text(&plan.archive)),
    ])
}

fn items(visit: &Visitor, job: &Job, found: &JobMessages) -> Markup {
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
