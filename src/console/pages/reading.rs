//! Keeps a mere link from making the agent read a queue, where that has a cost.

use axum::http::StatusCode;
use maud::{Markup, html};

use super::planner;
use crate::api::Problem;
use crate::api::views::Queues;
use crate::console::figures::sentence;
use crate::console::link::Link;
use crate::console::pages::place::Place;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visitor, api};
use crate::console::session::Source;
use crate::model::stats::queue_snapshot::QueueKind;

const CONFIRMATION: &str = "read";

impl Place {
    pub async fn of(visit: &Visitor) -> Result<Self, Problem> {
        let queue = visit.require("queue")?.to_owned();
        let (broker, _) = visit.broker().await?;
        let Queues { mut queues, .. } =
            visit.read(api(&["brokers", &broker.name, "queues"])).await?;
        queues.retain(|it| it.name == queue);
        Ok(Self {
            broker,
            queue,
            readings: queues,
            has_confirmation: visit.get(CONFIRMATION).is_some()
                && visit.source() == Source::Console,
            is_from_elsewhere: visit.source() == Source::OtherSite,
        })
    }

    pub fn kind(&self) -> QueueKind {
        self.readings.first().map(|reading| reading.kind).unwrap_or_default()
    }

    /// What to show in place of the messages, until the visitor asks for them.
    pub fn gate(&self, visit: &Visitor) -> Option<Markup> {
        let cost = self.broker.read_cost.as_ref().filter(|_| self.kind() != QueueKind::Stream);
        let is_shut = !self.has_confirmation && (cost.is_some() || self.is_from_elsewhere);
        let cost = cost.map_or(
            "this link came from another site, and reading a queue is work for the broker",
            String::as_str,
        );
        let content = html! {
            div.stack #gate {
                p { "Nothing has been read yet: " (sentence(cost)) "." }
                p { a.button.primary href=(visit.here().without(CONFIRMATION).with(CONFIRMATION, 1)) { "Read the messages" } }
            }
        };
        is_shut.then(|| parts::notice(Tone::Info, content))
    }

    /// What to show in place of messages that could not be read. A job may still take them, as it
    /// does from the head of a quorum queue.
    pub fn unreadable(&self, visit: &Visitor, problem: &Problem) -> Markup {
        let has_ticks = visit.get("id").is_some();
        html! {
            (parts::problem(Some(problem)))
            @if problem.status != StatusCode::NOT_FOUND && !has_ticks { (planner::form(visit, self, None)) }
        }
    }

    /// To another page about this queue, which need not ask again.
    pub fn link(&self, page: &str) -> Link {
        Link::queue(page, &self.broker.name, &self.queue)
            .maybe(CONFIRMATION, self.has_confirmation.then_some(1))
    }

    /// In the API.
    pub fn messages(&self, id: Option<&str>) -> Link {
        let path = ["brokers", &self.broker.name, "queues", &self.queue, "messages"];
        api(&path.into_iter().chain(id).collect::<Vec<_>>())
    }
}
