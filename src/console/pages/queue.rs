//! One queue: its counters, its consumers and a page of its messages.

use maud::{Markup, html};

use super::planner::{self, Ticks};
use super::{queues, search};
use crate::api::repair_views::Messages;
use crate::api::views::{Findings, Load};
use crate::console::figures::{self, name, name_or_none};
use crate::console::frame::{Outcome, Page, Reply};
use crate::console::link::Link;
use crate::console::pages::place::Place;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, Visitor, api};
use crate::model::message::{BodyFormat, Message};

const MESSAGES_A_PAGE: usize = 25;
const CONSUMERS_SHOWN: usize = 50;

pub async fn show(visit: Visit) -> Outcome {
    let place = Place::of(&visit).await?;
    let Findings { mut findings, .. } = visit.read(api(&["findings"])).await?;
    findings.retain(|it| place.readings.iter().any(|queue| queues::is_about(it, queue)));
    let (messages, problem) = match place.gate(&visit) {
        Some(gate) => (gate, None),
        None => {
            let listing = visit.pass_on(search::pass_on(&visit, place.messages(None)), &["offset"]);
            match visit.read(listing.with("limit", MESSAGES_A_PAGE)).await {
                Ok(found) => (listed(&visit, &place, &found), None),
                Err(problem) => {
                    let below = place.unreadable(&visit, "/queue", &problem).await;
                    (html! { (search_form(&visit, &place)) (below) }, Some(problem))
                }
            }
        }
    };
    let content = html! {
        div.heading {
            div {
                p.crumbs { a href=(Link::to("/queues").with("broker", &place.broker.name)) { "Queues" } " / " (name(&place.broker.name)) }
                div.row { h1 { (name(&place.queue)) } (queues::kind(place.kind())) }
            }
            div.row {
                @if place.kind().is_dlq() { a.button href=(search::pass_on(&visit, place.link("/dlq/groups"))) { "By origin and cause" } }
                @if let Some(queue) = place.readings.first() { a.button href=(Link::route(&queue.broker, &queue.address)) { "Its requests" } }
                a.button href=(place.link("/send")) { "Send a message" }
            }
        }
        @for finding in &findings { (parts::advice(Tone::Warn, figures::sentence(&finding.message), &finding.remedy)) }
        @if !place.readings.is_empty() { (counters(&place)) }
        (consumers(&place))
        section #messages { (messages) }
    };
    Ok(Page::new("/queues", &place.queue, content).failing(problem.as_ref()).into())
}

/// The matching messages as a file.
pub async fn export(visit: Visit) -> Outcome {
    let place = Place::of(&visit).await?;
    if let Some(gate) = place.gate(&visit) {
        let content = html! { h1 { "Export " (name(&place.queue)) } (gate) };
        return Ok(Page::new("/queues", "Export", content).into());
    }
    let target = api(&["brokers", &place.broker.name, "queues", &place.queue, "export"]);
    Ok(Reply::Other(visit.open(search::pass_on(&visit, target)).await?))
}

/// How far the reads of a queue have got, for the script that shows it while a page loads.
pub async fn scans(visit: Visit) -> Outcome {
    let (broker, _) = visit.broker().await?;
    let target = api(&["brokers", &broker.name, "queues", visit.require("queue")?, "scans"]);
    Ok(Reply::Other(visit.open(target).await?))
}

/// Redirects to another page of the list, keeping the ticked ids in the URL.
pub async fn turn_page(visit: Visit) -> Outcome {
    let mut page = visit.all("id").fold(visit.here(), |link, id| link.with("id", id));
    if visit.get("id").is_some() {
        page = visit.pass_on(page, &["on"]);
    }
    Ok(page.into())
}

fn counters(place: &Place) -> Markup {
    let loads = || place.readings.iter().map(|queue| &queue.load);
    let count = |of: fn(&Load) -> u64| figures::count(loads().map(of).fold(0, u64::saturating_add));
    let rate = |of: fn(&Load) -> Option<f64>| figures::rate(loads().map(of).sum());
    parts::tiles([
        ("Messages", count(|load| load.depth)),
        ("In delivery", count(|load| load.in_delivery)),
        ("Consumers", count(|load| load.consumers)),
        ("Added a second", rate(|load| load.in_per_second)),
        ("Taken a second", rate(|load| load.out_per_second)),
    ])
}

fn consumers(place: &Place) -> Markup {
    let all: Vec<_> = place.readings.iter().flat_map(|queue| &queue.consumed_by).collect();
    let rows = html! {
        @for it in all.iter().take(CONSUMERS_SHOWN) {
            tr {
                td { (name_or_none(it.user.as_deref())) }
                td { (name(&it.remote_address)) }
                td { (name(&it.protocol)) }
                td.text { (name_or_none(it.client_id.as_deref())) }
            }
        }
    };
    html! {
        @if !all.is_empty() {
            details {
                summary { "Who consumes it" @if all.len() > CONSUMERS_SHOWN { " (the first " (CONSUMERS_SHOWN) ")" } }
                (parts::table("Consumers", &["User", "From", "Protocol", "Client id"], rows))
            }
        }
    }
}

fn search_form(visit: &Visitor, place: &Place) -> Markup {
    let more = html! { (parts::hidden(visit, &["on", "id"])) (parts::field(visit, "From offset", "offset", "0")) };
    search::form(visit, place, "/queue", more)
}

fn listed(visit: &Visitor, place: &Place, found: &Messages) -> Markup {
    let first = visit.here().without("offset").without("id").without("on");
    let ticked: Vec<&str> = visit.all("id").collect();
    // An id names a message only on its own node, so all ticks must be on one.
    let nodes = || found.messages.iter().filter_map(|message| message.node.as_deref());
    let node = visit.get("on").or(nodes().next());
    let may_tick = visit.may_change() && nodes().all(|own| Some(own) == node);
    let is_shown =
        |id: &str| may_tick && found.messages.iter().any(|it| it.id.as_deref() == Some(id));

    let ticks = (may_tick || !ticked.is_empty()).then(|| Ticks {
        elsewhere: ticked.iter().copied().filter(|id| !is_shown(id)).collect(),
        node: node.filter(|_| place.readings.len() > 1),
    });
    let has_form = !found.messages.is_empty() || !ticked.is_empty();
    let keeps_ticks = has_form && ticks.is_some() && visit.may_change();
    let turn = |label: &str, page: Link| match keeps_ticks {
        true => html! { button form="plan" formaction=(page) { (label) } },
        false => html! { a.button href=(page) { (label) } },
    };

    let rows = html! {
        @for message in &found.messages {
            @let is_ticked = ticked.contains(&message.id.as_deref().unwrap_or_default());
            (row(place, message, may_tick.then_some(is_ticked)))
        }
    };
    let below = html! {
        (parts::warnings(&found.warnings))
        @if found.messages.is_empty() {
            (parts::empty(html! {
                @if search::is_given(visit) { "No waiting message matches." }
                @else if visit.get("offset").is_some() { "No message is waiting beyond this offset." }
                @else { "No message is waiting in this queue." }
            }))
        } @else {
            (parts::table("Messages", &["Id", "Body", "Sent", "Dead letter of"], rows))
        }
        // Enter in a field presses the form's first button, which must not turn the page.
        @if keeps_ticks { button form="plan" hidden { "Preview the selection" } }
        nav.pages aria-label="Pages" {
            @if visit.get("offset").is_some() { (turn("First", first.clone())) }
            @if let Some(offset) = found.next_offset { (turn("Next", first.clone().with("offset", offset))) }
        }
        @if has_form { (planner::form(visit, place, ticks.as_ref())) }
    };
    html! {
        div.row { h2 { "Waiting messages" } (parts::transport(found.transport)) }
        (search_form(visit, place))
        (below)
    }
}

/// `tick` is whether the message is ticked, or `None` if the row has no checkbox.
fn row(place: &Place, message: &Message, tick: Option<bool>) -> Markup {
    let id = message.id.as_deref().unwrap_or_default();
    let node = message.node.as_deref().filter(|_| place.readings.len() > 1);
    html! {
        tr {
            td {
                @if let Some(is_ticked) = tick { input type="checkbox" form="plan" name="id" value=(id) checked[is_ticked] aria-label={ "Select message " (id) }; " " }
                a href=(place.link("/message").with("id", id).maybe("node", node)) { (id) }
                @if let Some(node) = node { div.muted { (name(node)) } }
            }
            td.text.long {
                @if message.body_truncated { (parts::badge(Tone::Warn, "truncated")) " " }
                @if let Some(decoded) = &message.decoded {
                    @if decoded.format == BodyFormat::Binary { (parts::badge(Tone::Plain, "binary")) " " }
                    @else if decoded.text.is_empty() { span.muted { "empty" } }
                    span.id { (name(&decoded.text)) @if decoded.is_cut { "…" } }
                }
            }
            td { (figures::time_or_none(message.timestamp.as_deref())) }
            td.text {
                (name_or_none(message.origin.as_deref()))
                @if let Some(flow) = &message.flow_id { " · " a href=(Link::flow(flow)) { "its flow" } }
                @if message.replayed { " " (parts::badge(Tone::Plain, "replayed")) }
                @if let Some(why) = message.error.as_ref().or(message.cause.as_ref()) { div.muted { (name(why)) } }
            }
        }
    }
}
