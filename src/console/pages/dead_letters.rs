//! Dead-letter queues, and their messages by origin and cause.

use maud::{Markup, html};

use super::{planner, queues, search};
use crate::api::Problem;
use crate::api::repair_views::{DeadLetterQueue, DeadLetterQueues, Group, Groups};
use crate::console::figures::{self, name};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::pages::place::Place;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, Visitor, api};

const QUEUES_A_PAGE: usize = 100;
const GROUPS_A_PAGE: usize = 200;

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
        p.muted { "Earlier previews and repairs are under " a href=(Link::to("/jobs")) { "Jobs" } ", and who made them under " a href=(Link::to("/audit")) { "Audit" } "." }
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
        None => {
            let (listing, problem) = match grouped(&visit, &place).await {
                Ok(listing) => (listing, None),
                Err(problem) => {
                    (place.unreadable(&visit, "/dlq/groups", &problem).await, Some(problem))
                }
            };
            (html! { (search::form(&visit, &place, "/dlq/groups", html! {})) (listing) }, problem)
        }
    };
    let content = html! {
        div.heading {
            div {
                p.crumbs { a href=(Link::to("/dlq").with("broker", &place.broker.name)) { "Dead letters" } " / " (name(&place.broker.name)) }
                h1 { (name(&place.queue)) }
            }
            a.button href=(search::pass_on(&visit, place.link("/queue"))) {
                @if search::is_given(&visit) { "Browse the matches" } @else { "Browse its messages" }
            }
        }
        (listing)
    };
    Ok(Page::new("/dlq", &place.queue, content).failing(problem.as_ref()).into())
}

async fn grouped(visit: &Visitor, place: &Place) -> Result<Markup, Problem> {
    let target = api(&["brokers", &place.broker.name, "dlq", &place.queue, "groups"]);
    let Groups { groups, warnings, .. } = visit.read(search::pass_on(visit, target)).await?;
    let (shown, pages) = parts::paginate(visit, &groups, GROUPS_A_PAGE)?;
    Ok(html! {
        (parts::warnings(&warnings))
        @if groups.is_empty() {
            (parts::empty(html! { @if search::is_given(visit) { "No waiting message matches." } @else { "No message is waiting in this queue." } }))
        } @else {
            div.routes #groups { @for group in shown { (group_row(visit, place, group)) } }
            (pages)
            (planner::form(visit, place, None))
        }
    })
}

/// A row that wraps, so that a phone shows the count and the buttons too.
fn group_row(visit: &Visitor, place: &Place, group: &Group) -> Markup {
    let of_group =
        |page| search::pass_on(visit, place.link(page)).without("group").with("group", &group.id);
    let period = |label: &str, first: &Option<String>, last: &Option<String>| {
        html! {
            @if let (Some(first), Some(last)) = (first, last) {
                div { (label) " " (figures::time(first)) @if first != last { " to " (figures::time(last)) } }
            }
        }
    };
    html! {
        div.group {
            div {
                a.lead href=(of_group("/queue")) { (figures::counted(group.count, "message")) }
                @if group.requests > 0 { div.muted { (figures::counted(group.requests, "request")) } }
                @if group.replayed > 0 { div { (parts::badge(Tone::Good, &format!("{} replayed", figures::count(group.replayed)))) } }
            }
            div {
                "From "
                strong {
                    @match (&group.origin_address, &group.origin_queue) {
                        (Some(address), Some(queue)) if address != queue => { (name(address)) "::" (name(queue)) }
                        (Some(origin), _) | (_, Some(origin)) => (name(origin)),
                        _ => "an origin that is not recorded",
                    }
                }
                div { @match &group.cause { Some(cause) => (name(cause)), None => span.muted { "No cause is recorded" } } }
                @if let Some(error) = &group.error { div.id { (name(error)) } }
            }
            div.muted {
                (period("Died", &group.first_died, &group.last_died))
                (period("Sent", &group.oldest, &group.newest))
                div.id { "group " (group.id) }
            }
            div.row {
                a.button href=(place.link("/message").with("id", &group.example_id)) { "An example" }
                @if visit.may_change() && group.origin_queue.is_some() { (planner::replay_button(of_group("/jobs"), "Preview a replay")) }
            }
        }
    }
}
