//! A broker's queues, by their counters alone.

use std::cmp::Reverse;

use maud::{Markup, html};

use crate::api::views::{Finding, Findings, Queue, Queues};
use crate::console::figures::{self, name};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, api};
use crate::model::stats::queue_snapshot::QueueKind;

const QUEUES_A_PAGE: usize = 100;

pub async fn list(visit: Visit) -> Outcome {
    let (broker, brokers) = visit.broker().await?;
    let (Queues { mut queues, exact, partial_result }, Findings { findings, .. }) = tokio::try_join!(
        visit.read(api(&["brokers", &broker.name, "queues"])),
        visit.read(api(&["findings"])),
    )?;
    let has_any = !queues.is_empty();
    queues.retain(|it| parts::is_named(&visit, &it.name) || parts::is_named(&visit, &it.address));
    let order = visit.get("order").unwrap_or("name");
    match order {
        "messages" => queues.sort_by_key(|queue| Reverse(queue.load.depth)),
        _ => queues.sort_by_key(|queue| queue.kind == QueueKind::Temporary),
    }
    let (shown, pages) = parts::paginate(&visit, &queues, QUEUES_A_PAGE)?;
    let content = html! {
        div.heading { h1 { "Queues" } (parts::broker_switch(&visit, &broker, &brokers)) }
        div.heading {
            (parts::name_filter(&visit, &["broker", "order"]))
            div.row { span.muted { "Order by" } (parts::switch(&visit, "order", order, ["name", "messages"])) }
        }
        section {
            (parts::partial_result(&partial_result))
            @if !shown.is_empty() {
                (table(shown, &findings, broker.nodes.len() > 1))
                @if !exact { p.muted { "Some queues may be missing, or their counts are upper bounds." } }
            } @else if has_any {
                (parts::empty(html! { "No queue has such a name." }))
            } @else if exact && broker.nodes.iter().any(|node| node.version.is_some()) {
                (parts::empty(html! { "This broker has no queue." }))
            } @else {
                (parts::empty(html! { "No queue has been read. The broker is " (parts::status(broker.status)) "; " a href=(Link::to("/")) { "the overview" } " says more." }))
            }
            (pages)
        }
    };
    Ok(Page::new("/queues", "Queues", content).refreshed_every(5).into())
}

pub fn kind(kind: QueueKind) -> Markup {
    let words = match kind {
        QueueKind::Regular => return html! {},
        QueueKind::Temporary => "temporary",
        QueueKind::DeadLetter => "dead letters",
        QueueKind::Expiry => "expired messages",
        QueueKind::Stream => "stream",
        QueueKind::Topic => "topic",
    };
    parts::badge(Tone::Plain, words)
}

pub fn is_about(finding: &Finding, queue: &Queue) -> bool {
    finding.broker == queue.broker && finding.subject == queue.name && finding.node == queue.node
}

pub fn table(queues: &[Queue], findings: &[Finding], names_nodes: bool) -> Markup {
    let rows = html! {
        @for queue in queues {
            tr {
                td.text.long {
                    a href=(Link::queue("/queue", &queue.broker, &queue.name)) { (name(&queue.name)) }
                    " " (kind(queue.kind))
                    @for finding in findings.iter().filter(|it| is_about(it, queue)) {
                        " " (parts::badge(Tone::Warn, &figures::words(finding.kind)))
                    }
                    @if queue.address != queue.name { span.muted { " on address " a href=(Link::route(&queue.broker, &queue.address)) { (name(&queue.address)) } } }
                    @if names_nodes { div.muted { (name(&queue.node)) } }
                }
                td.n { (figures::count(queue.load.depth)) }
                td.n { (figures::count(queue.load.in_delivery)) }
                td.n { (figures::count(queue.load.consumers)) }
                td.n { (figures::rate(queue.load.in_per_second)) }
                td.n { (figures::rate(queue.load.out_per_second)) }
                td.n { (figures::count_or_none(queue.dead_lettered)) }
            }
        }
    };
    let headings = [
        "Queue",
        ">Messages",
        ">In delivery",
        ">Consumers",
        ">Added a second",
        ">Taken a second",
        ">Dead-lettered",
    ];
    parts::table("Queues", &headings, rows)
}
