//! Dead-letter queues, and their messages by origin and cause.

use maud::{Markup, html};

use super::{planner, queues};
use crate::api::Problem;
use crate::api::repair_views::{DeadLetterQueue, DeadLetterQueues, Group, Groups};
use crate::console::figures::{self, name};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::pages::place::Place;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, Visitor, api};

const QUEUES_A_PAGE: usize = 100;

pub async fn list(visit: Visit) -> Outcome {
    let (broker, brokers) = visit.broker().await?;
    let mut found = visit.read::<DeadLetterQueues>(api(&["brokers", &broker.name, "dlq"])).await;
    if let Ok(found) = &mut found {
        found.queues.sort_by_key(|it| std::cmp::Reverse(it.count));
    }
    let listing = match &found {
        Ok(DeadLetterQueues { queues, exact }) => {
            let (shown, pages) = parts::paginate(&visit, queues, QUEUES_A_PAGE)?;
            html! {
                @if queues.is_empty() {
                    (parts::empty(html! { "No dead-letter or expiry queue was found. " code { "[[broker.dlq]]" } " can name one." }))
                } @else {
                    (queue_table(&broker.name, shown))
                }
                @if !exact { p.muted { "There may be more: not every node or setting has been read." } }
                (pages)
            }
        }
        Err(problem) => parts::problem(Some(problem)),
    };
    let content = html! {
        div.heading { h1 { "Dead letters" } (parts::broker_switch(&visit, &broker, &brokers)) }
        section { (listing) }
        p.muted { "Earlier previews and repairs are under " a href="/jobs" { "Jobs" } ", and who made them under " a href="/audit" { "Audit" } "." }
    };
    Ok(Page::new("/dlq", "Dead letters", content).failing(found.as_ref().err()).into())
}

fn queue_table(broker: &str, queues: &[DeadLetterQueue]) -> Markup {
    let rows = html! {
        @for queue in queues {
            tr {
                td.text { a href=(Link::queue("/dlq/groups", broker, &queue.name)) { (name(&queue.name)) } }
                td { (queues::kind(queue.kind)) }
                td.n {
                    @if queue.upper_bound { "at most " }
                    (figures::count(queue.count))
                    @if !queue.exact && !queue.upper_bound { " (not exact)" }
                }
            }
        }
    };
    parts::table("Dead-letter queues", &["Queue", "Takes", ">Messages"], rows)
}

pub async fn groups(visit: Visit) -> Outcome {
    let place = Place::of(&visit).await?;
    let (listing, problem) = match place.gate(&visit) {
        Some(gate) => (gate, None),
        None => match grouped(&visit, &place).await {
            Ok(listing) => (listing, None),
            Err(problem) => (place.unreadable(&visit, &problem), Some(problem)),
        },
    };
    let content = html! {
        div.heading {
            div {
                p.crumbs { a href=(Link::to("/dlq").with("broker", &place.broker.name)) { "Dead letters" } " / " (name(&place.broker.name)) }
                h1 { (name(&place.queue)) }
            }
            a.button href=(place.link("/queue")) { "Browse its messages" }
        }
        (listing)
    };
    Ok(Page::new("/dlq", &place.queue, content).failing(problem.as_ref()).into())
}

async fn grouped(visit: &Visitor, place: &Place) -> Result<Markup, Problem> {
    let target = api(&["brokers", &place.broker.name, "dlq", &place.queue, "groups"]);
    let Groups { groups, exact } = visit.read(target).await?;
    Ok(html! {
        @if !exact {
            (parts::notice(Tone::Warn, html! { "Some messages are left out: they are in delivery, scheduled, too deep in the queue or on a node that was not read." }))
        }
        @if groups.is_empty() {
            (parts::empty(html! { "No message is waiting in this queue." }))
        } @else {
            (group_table(visit, place, &groups))
            (planner::form(visit, place, None))
        }
    })
}

fn group_table(visit: &Visitor, place: &Place, groups: &[Group]) -> Markup {
    let rows = html! {
        @for group in groups {
            tr {
                td.text {
                    @match (&group.origin_address, &group.origin_queue) {
                        (Some(address), Some(queue)) if address != queue => { (name(address)) "::" (name(queue)) }
                        (Some(origin), _) | (_, Some(origin)) => (name(origin)),
                        _ => span.muted { "not recorded" },
                    }
                    div.muted.id { "group " (group.id) }
                }
                td.text { @match &group.cause { Some(cause) => (name(cause)), None => span.muted { "not recorded" } } }
                td.n { (figures::count(group.count)) }
                td.n { (figures::count(group.requests)) }
                td { (figures::time_or_none(group.oldest.as_deref())) }
                td { (figures::time_or_none(group.newest.as_deref())) }
                td { a href=(place.link("/message").with("id", &group.example_id)) { (group.example_id) } }
                td {
                    @if visit.may_change() && group.origin_queue.is_some() {
                        (planner::replay_button(place.link("/jobs").with("group", &group.id), "Preview a replay"))
                    }
                }
            }
        }
    };
    let headings =
        ["Origin", "Cause", ">Messages", ">Requests", "Oldest sent", "Newest sent", "Example", ""];
    parts::table("Groups", &headings, rows)
}
