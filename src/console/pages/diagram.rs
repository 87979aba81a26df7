//! Streams across nodes as a drawing: a column for each node, and a row for each stream.

use std::collections::BTreeSet;

use maud::{Markup, html};

use crate::api::views::{Finding, Stream, StreamClient, Topology};
use crate::console::figures;
use crate::model::stats::findings::FindingKind;
use crate::model::text::printable;
use crate::model::topology::{LayoutKind, Role};

/// A generous estimate of the width of one character of a label.
const CHAR_WIDTH: usize = 9;
const COLUMN: usize = 230;
const HEADER: usize = 66;
const PILL: (usize, usize) = (110, 24);
const LINE: usize = 17;
const LONGEST_LABEL: usize = 27;

pub struct Picture<'a> {
    topology: &'a Topology,
    streams: &'a [&'a Stream],
    findings: &'a [Finding],
    /// Includes the nodes that are known only as an offline member of a stream.
    nodes: Vec<&'a String>,
    /// The width of the streams' names.
    labels: usize,
}

/// The producers or the consumers of a stream on one node. Misplaced ones form a separate group.
struct ClientGroup {
    words: String,
    is_misplaced: bool,
    names: String,
}

impl<'a> Picture<'a> {
    pub fn new(topology: &'a Topology, streams: &'a [&'a Stream], findings: &'a [Finding]) -> Self {
        let running = topology.nodes.iter().map(|node| &node.name);
        let nodes: BTreeSet<_> = running.chain(streams.iter().flat_map(|it| &it.offline)).collect();
        let longest = streams.iter().map(|it| it.name.chars().count()).max().unwrap_or(0);
        let labels = longest.clamp("✕ no leader".len(), LONGEST_LABEL) * CHAR_WIDTH;
        Self { topology, streams, findings, nodes: nodes.into_iter().collect(), labels }
    }

    pub fn draw(&self) -> Markup {
        let mut rows = Vec::new();
        let mut top = HEADER + self.nodes.iter().map(|it| extra_height(it)).max().unwrap_or(0);
        for stream in self.streams {
            let crowds: Vec<_> = self.nodes.iter().map(|node| self.crowds(stream, node)).collect();
            rows.push(self.row(stream, &crowds, top));
            let clients = LINE * crowds.iter().map(Vec::len).max().unwrap_or(0);
            top += PILL.1 + clients.max(extra_height(&stream.name)) + 16;
        }
        html! {
            div.scroll tabindex="0" role="region" aria-label="Nodes, leaders and replicas" {
                svg.picture width=(self.labels + COLUMN * self.nodes.len()) height=(top + 2) {
                    @for (column, node) in self.nodes.iter().enumerate() { (self.node(column, node, top)) }
                    @for row in rows { (row) }
                }
            }
        }
    }

    fn node(&self, column: usize, name: &str, height: usize) -> Markup {
        let running = self.topology.nodes.iter().find(|node| node.name == name);
        html! {
            rect.node.away[running.is_none()] x=(self.middle(column) - COLUMN / 2 + 6) y="1" width=(COLUMN - 12) height=(height) rx="8" {}
            text.name x=(self.middle(column)) y="26" text-anchor="middle" { @if self.has_partitions() { "broker " } (label(name, self.middle(column))) }
            text.muted x=(self.middle(column)) y=(44 + extra_height(name)) text-anchor="middle" {
                @match running {
                    Some(node) => { "leads " (node.leaders) ", follows " (node.replicas) }
                    None => "not running",
                }
            }
        }
    }

    fn row(&self, stream: &Stream, crowds: &[Vec<ClientGroup>], top: usize) -> Markup {
        let y = top + PILL.1 / 2;
        let baseline = top + PILL.1 / 2 + 4;
        let places = self.nodes.iter().enumerate();
        let mut linked = places
            .filter(|(_, it)| stream.leader.as_ref() == Some(it) || stream.replicas.contains(it));
        let first = linked.next().map(|(column, _)| self.middle(column));
        let last = linked.next_back().map(|(column, _)| self.middle(column));
        html! {
            g {
                text.name x="0" y=(baseline) { (label(&stream.name, 0)) }
                @if stream.leader.is_none() { text.misplaced x="0" y=(baseline + 15 + extra_height(&stream.name)) { "✕ no leader" } }
                @if let (Some(first), Some(last)) = (first, last) { line.wire x1=(first) x2=(last) y1=(y) y2=(y) {} }
                @for (column, (node, crowds)) in self.nodes.iter().zip(crowds).enumerate() {
                    @if let Some((class, words)) = self.part(stream, node) {
                        g class=(class) {
                            title { (printable(&format!("{words} on {node}"))) }
                            rect x=(self.middle(column) - PILL.0 / 2) y=(top) width=(PILL.0) height=(PILL.1) rx=(PILL.1 / 2) {}
                            text x=(self.middle(column)) y=(baseline) text-anchor="middle" { (words) }
                        }
                    }
                    @for (line, crowd) in crowds.iter().enumerate() {
                        text class=(if crowd.is_misplaced { "misplaced" } else { "muted" }) x=(self.middle(column))
                            y=(top + PILL.1 + LINE * (line + 1)) text-anchor="middle" {
                            title { (printable(&crowd.names)) }
                            @if crowd.is_misplaced { "✕ " (crowd.words) " misplaced" } @else { (crowd.words) }
                        }
                    }
                }
            }
        }
    }

    fn part(&self, stream: &Stream, node: &String) -> Option<(&'static str, &'static str)> {
        if stream.leader.as_ref() == Some(node) {
            Some(("leader", "leader"))
        } else if stream.replicas.contains(node) {
            Some(("replica", "replica"))
        } else {
            stream.offline.contains(node).then_some((
                "offline",
                if self.has_partitions() { "✕ out of sync" } else { "✕ offline" },
            ))
        }
    }

    fn crowds(&self, stream: &Stream, node: &str) -> Vec<ClientGroup> {
        let kinds = [Role::Producer, Role::Consumer]
            .into_iter()
            .flat_map(|role| [(role, true), (role, false)]);
        let crowds = kinds.filter_map(|(role, is_misplaced)| {
            let here = stream.clients.iter().filter(|it| it.node == node && it.role == role);
            let clients: Vec<_> =
                here.filter(|it| self.is_misplaced(stream, it) == is_misplaced).collect();
            let count = clients.iter().map(|it| it.count).fold(0, u64::saturating_add);
            (count > 0).then(|| ClientGroup {
                words: figures::counted(count, &role.to_string().to_lowercase()),
                is_misplaced,
                names: clients
                    .iter()
                    .take(20)
                    .map(|it| it.name.as_str())
                    .collect::<Vec<_>>()
                    .join(", "),
            })
        });
        crowds.collect()
    }

    fn is_misplaced(&self, stream: &Stream, client: &StreamClient) -> bool {
        let kind = match client.role {
            Role::Producer => FindingKind::ProducerOffLeader,
            Role::Consumer => FindingKind::ConsumerOnLeader,
        };
        self.findings.iter().any(|it| {
            it.kind == kind
                && it.subject == stream.name
                && it.node == client.node
                && it.client.as_ref() == Some(&client.name)
        })
    }

    fn middle(&self, column: usize) -> usize {
        self.labels + COLUMN * column + COLUMN / 2
    }

    fn has_partitions(&self) -> bool {
        self.topology.kind == Some(LayoutKind::Partitions)
    }
}

/// How much taller a label is than one line.
pub fn extra_height(name: &str) -> usize {
    LINE * (printable(name).chars().count().saturating_sub(1) / LONGEST_LABEL)
}

/// Breaks a long name into lines that start at `x`, since SVG text does not wrap.
pub fn label(name: &str, x: usize) -> Markup {
    let characters: Vec<char> = printable(name).chars().collect();
    html! {
        @for (index, line) in characters.chunks(LONGEST_LABEL).enumerate() {
            tspan x=[(index > 0).then_some(x)] dy=[(index > 0).then_some(LINE)] { (String::from_iter(line)) }
        }
    }
}
