//! Calls as a drawing in three columns: requesters, routes with their operations, and responders.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::diagram::{extra_height, label};
use super::map_links::{flows_of, operation_of};
use crate::api::map::MapCall;
use crate::console::figures;
use crate::console::request::Visitor;

pub const UNKNOWN: &str = "not known";
const BOX_WIDTH: usize = 250;
const COLUMN_GAP: usize = 150;
const ROW_GAP: usize = 12;
const LINE: usize = 17;
const PADDING: usize = 10;
const HEADINGS: [&str; 3] = ["Requesters", "Routes and operations", "Responders"];
const ROUTES: usize = 1;

/// The filters that find the flows of a box, which also identify it.
type Key<'a> = Vec<(&'static str, Option<&'a str>)>;

#[derive(Clone, Copy, Default)]
struct Totals {
    flows: u64,
    per_second: f64,
    failed: u64,
}

impl Totals {
    fn add(&mut self, call: &MapCall) {
        self.flows += call.flows;
        self.per_second += call.per_second;
        self.failed += call.failed;
    }

    fn words(self) -> String {
        let rate = format!("{}/s", figures::rate(Some(self.per_second)));
        match self.failed {
            0 => rate,
            failed => format!(
                "{rate}, ✕ {} failed ({})",
                figures::count(failed),
                figures::share(failed, self.flows)
            ),
        }
    }
}

#[derive(Default)]
struct Node<'a> {
    names: Vec<&'a str>,
    totals: Totals,
    top: usize,
}

impl Node<'_> {
    fn height(&self) -> usize {
        self.names.iter().map(|name| LINE + extra_height(name)).sum::<usize>() + LINE + PADDING + 2
    }

    fn middle(&self) -> usize {
        self.top + self.height() / 2
    }
}

type Column<'a> = BTreeMap<Key<'a>, Node<'a>>;

fn keys(call: &MapCall) -> [Key<'_>; 3] {
    [
        vec![("requester", call.requester.as_deref())],
        operation_of(call).into(),
        vec![("responder", call.responder.as_deref())],
    ]
}

fn left(column: usize) -> usize {
    1 + column * (BOX_WIDTH + COLUMN_GAP)
}

/// Routes are in the order of their names. A service stands beside the first route that it has a
/// part in, so that few lines cross.
fn lay_out(calls: &[MapCall]) -> [Column<'_>; 3] {
    let mut columns = <[Column; 3]>::default();
    for call in calls {
        for (index, key) in keys(call).into_iter().enumerate() {
            let names = key
                .iter()
                .filter(|(parameter, _)| *parameter != "broker")
                .filter_map(|(_, name)| *name);
            let names = Some(names.collect::<Vec<_>>())
                .filter(|names| !names.is_empty())
                .unwrap_or(vec![UNKNOWN]);
            columns[index].entry(key).or_insert(Node { names, ..Node::default() }).totals.add(call);
        }
    }
    let mut by_route: Vec<_> = calls.iter().map(keys).collect();
    by_route.sort_by(|left, right| left[ROUTES].cmp(&right[ROUTES]));
    let mut next_top = [2 * LINE; 3];
    for keys in by_route {
        for index in [ROUTES, 0, 2] {
            let beside = columns[ROUTES][&keys[ROUTES]].top;
            if let Some(node) = columns[index].get_mut(&keys[index]).filter(|node| node.top == 0) {
                node.top = next_top[index].max(beside);
                next_top[index] = node.top + node.height() + ROW_GAP;
            }
        }
    }
    columns
}

pub fn draw(visit: &Visitor, calls: &[MapCall]) -> Markup {
    let columns = lay_out(calls);
    let mut edges = BTreeMap::<(usize, Key, Key), Totals>::new();
    for call in calls {
        let [requester, route, responder] = keys(call);
        edges.entry((0, requester, route.clone())).or_default().add(call);
        edges.entry((ROUTES, route, responder)).or_default().add(call);
    }
    let busiest = edges.values().map(|it| it.flows).max().unwrap_or(1) as f64;
    let height =
        columns.iter().flat_map(Column::values).map(|it| it.top + it.height()).max().unwrap_or(0);
    html! {
        div.scroll tabindex="0" role="region" aria-label="Requesters, routes and responders" {
            svg.picture #map width=(left(2) + BOX_WIDTH + 1) height=(height + 2) {
                @for (index, heading) in HEADINGS.iter().enumerate() { text.muted x=(left(index)) y=(LINE) { (heading) } }
                @for ((index, from, to), totals) in &edges {
                    @let (x, y, to_y) = (left(*index) + BOX_WIDTH, columns[*index][from].middle(), columns[index + 1][to].middle());
                    @let (bend, end) = (x + COLUMN_GAP / 2, x + COLUMN_GAP);
                    // The boxes and the table have the same links for the keyboard.
                    a href=(flows_of(visit, from.iter().chain(to).copied())) tabindex="-1" {
                        title { (totals.words()) }
                        path.call.failing[totals.failed > 0] d=(format!("M{x} {y}C{bend} {y} {bend} {to_y} {end} {to_y}"))
                            stroke-width=(format!("{:.1}", 2.0 + 5.0 * (totals.flows as f64 / busiest).sqrt())) {}
                    }
                }
                @for (index, column) in columns.iter().enumerate() {
                    @for (key, node) in column { a href=(flows_of(visit, key.iter().copied())) { (draw_node(node, left(index))) } }
                }
            }
        }
    }
}

fn draw_node(node: &Node, x: usize) -> Markup {
    let has_failures = node.totals.failed > 0;
    let baselines = node.names.iter().scan(node.top + PADDING / 2, |y, name| {
        let baseline = *y + LINE - 3;
        *y += LINE + extra_height(name);
        Some(baseline)
    });
    html! {
        rect.node.failing[has_failures] x=(x) y=(node.top) width=(BOX_WIDTH) height=(node.height()) rx="8" {}
        @for (index, (name, y)) in node.names.iter().zip(baselines).enumerate() {
            text.name[index == 0] x=(x + PADDING) y=(y) { (label(name, x + PADDING)) }
        }
        text class=(if has_failures { "misplaced" } else { "muted" }) x=(x + PADDING) y=(node.top + node.height() - PADDING) {
            (node.totals.words())
        }
    }
}
