//! An address on which no request has been seen. It can be tapped alone.

use maud::{Markup, html};

use super::queues;
use crate::api::Problem;
use crate::api::views::{Broker, Queues};
use crate::console::figures::{name, sentence};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visitor, api};

const QUEUES_SHOWN: usize = 100;

/// `untraced` says why the address is not a route.
pub async fn show(
    visit: &Visitor,
    broker: &Broker,
    address: &str,
    untraced: Problem,
    tap_card: Markup,
) -> Outcome {
    let Queues { mut queues, .. } =
        visit.read(api(&["brokers", &broker.name, "queues"]).with("name", address)).await?;
    queues.retain(|queue| queue.address == address);
    queues.truncate(QUEUES_SHOWN);
    let content = html! {
        div {
            p.crumbs { a href=(Link::to("/")) { "Overview" } " / address on " (name(&broker.name)) }
            h1 { (name(address)) }
        }
        (parts::advice(Tone::Info, sentence(&untraced.detail), ""))
        (tap_card)
        @if !queues.is_empty() { section { h2 { "Its queues" } (queues::table(&queues, &[], broker.nodes.len() > 1)) } }
    };
    Ok(Page::new("/", address, content).refreshed_every(5).into())
}
