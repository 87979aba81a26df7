//! A broker's nodes and streams, and the agents that watch it.

use maud::{Markup, html};

use super::diagram::Picture;
use crate::api::views::{Broker, Cluster, Findings, Stream, Topology};
use crate::console::figures::{self, name, name_or_none};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, api};
use crate::model::explain::diagnostics::NoteKind;
use crate::model::topology::{LayoutKind, LayoutSource};

const STREAMS_A_PAGE: usize = 25;
const MOST_ROWS: usize = 50;

pub async fn show(visit: Visit) -> Outcome {
    let (broker, brokers) = visit.broker().await?;
    let (topology, Findings { mut findings, .. }, cluster): (Topology, _, Cluster) = tokio::try_join!(
        visit.read(api(&["brokers", &broker.name, "topology"])),
        visit.read(api(&["findings"])),
        visit.read(api(&["cluster"])),
    )?;
    findings.retain(|it| it.broker == broker.name && it.is_of_topology());
    parts::sort_findings(&mut findings);
    let mut streams: Vec<&Stream> =
        topology.streams.iter().filter(|it| parts::is_named(&visit, &it.name)).collect();
    streams.sort_by_cached_key(|stream| findings.iter().all(|it| it.subject != stream.name));
    let (shown, pages) = parts::paginate(&visit, &streams, STREAMS_A_PAGE)?;
    let noun = if topology.kind == Some(LayoutKind::Partitions) { "partition" } else { "stream" };
    let content = html! {
        div.heading { h1 { "Topology" } (parts::broker_switch(&visit, &broker, &brokers)) }
        div.stack {
            (parts::notes(topology.notes.iter().filter(|note| note.kind != NoteKind::NoSuchAddress)))
            @for it in findings.iter().take(MOST_ROWS) {
                (parts::finding(it, Link::to("/topology").with("broker", &broker.name)))
            }
        }
        div.stack {
            @if topology.source.is_some() {
                h2 { "Leaders and replicas of each " (noun) }
                @if topology.streams.len() > STREAMS_A_PAGE || visit.get("name").is_some() { (parts::name_filter(&visit, &["broker"])) }
                (Picture::new(&topology, shown, &findings).draw())
                @if shown.is_empty() { (parts::empty(html! { "There is no " (noun) @if !topology.streams.is_empty() { " of such a name" } "." })) }
                @if topology.source == Some(LayoutSource::Management) {
                    p.muted { "This is the management API's word, as the Stream protocol did not answer." }
                }
                (pages)
            }
        }
        section { h2 { "Nodes that are read" } div.columns { (nodes(&broker)) } }
        div.stack { (groups(&topology)) }
        div.stack { (changes(&topology)) }
        section #members { h2 { "brokerscope agents" } (members(&cluster)) }
    };
    Ok(Page::new("/topology", "Topology", content).refreshed_every(5).into())
}

fn nodes(broker: &Broker) -> Markup {
    html! {
        @for node in &broker.nodes {
            div.card.stack {
                div.heading { strong { (name(&node.name)) } (parts::status(node.status)) }
                p.muted {
                    (broker.kind) " " (name(node.version.as_deref().unwrap_or_default()))
                    @if let Some(reader) = &node.reader { " · read by " (name(reader)) }
                }
                dl.facts {
                    @for (part, health) in &node.parts {
                        dt { (figures::words(part)) }
                        dd { (parts::status(health.status)) " " (figures::sentence(health.detail.as_deref().unwrap_or_default())) }
                    }
                }
            }
        }
    }
}

fn groups(topology: &Topology) -> Markup {
    let mut groups: Vec<_> = topology.groups.iter().collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.lag));
    let rows = html! {
        @for group in groups.iter().take(MOST_ROWS) {
            tr {
                td.text { (name(&group.name)) }
                td.text { (name(&group.topic)) }
                td.n { (group.members) }
                td.n { (figures::count_or_none(group.lag)) }
            }
        }
    };
    html! {
        @if !groups.is_empty() {
            h2 { "Consumer groups" @if groups.len() > MOST_ROWS { ": the " (MOST_ROWS) " furthest behind" } }
            (parts::table("Consumer groups", &["Group", "Topic", ">Members", ">Lag, at most"], rows))
        }
    }
}

fn changes(topology: &Topology) -> Markup {
    let rows = html! {
        @for it in &topology.changes {
            tr { td { (figures::time(&it.at)) } td.text { (name(&it.stream)) } td.text.long { (name(&it.change)) } }
        }
    };
    html! {
        @if !topology.changes.is_empty() {
            details { summary { "Latest changes" } (parts::table("Latest changes", &["When", "Where", "What"], rows)) }
        }
    }
}

fn members(cluster: &Cluster) -> Markup {
    let shards = cluster.members.iter().map(|member| member.shards as u64).sum();
    let rows = html! {
        @for member in &cluster.members {
            tr {
                td.text { (name(&member.name)) }
                td {
                    @if member.is_self { (parts::badge(Tone::Plain, "this one")) }
                    @else if member.is_linked { (parts::badge(Tone::Good, "Linked")) }
                    @else { (parts::badge(Tone::Bad, "No link")) }
                }
                td { (name_or_none(member.address.as_deref())) }
                td.n { (member.shards) }
                td { (parts::bar(Tone::Info, member.shards as u64, shards)) }
                td.text.long { @for it in &member.reads { div { (name(&it.broker)) " / " (name(&it.node)) } } }
            }
        }
    };
    html! {
        (parts::notes(&cluster.notes))
        (parts::table("Agents", &["Agent", "Link", "Address", ">Shards", "", "Reads"], rows))
        @if cluster.members.iter().all(|member| member.address.is_none()) {
            p.muted { "This agent is in no cluster. A " code { "[cluster]" } " section joins it to others." }
        }
    }
}
