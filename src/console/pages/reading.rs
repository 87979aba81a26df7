//! Asks the visitor before browsing a queue, if browsing has a cost or the link came from another
//! site. Following a link is then not enough to make the agent read the queue.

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
        self.readings.first().map(|queue| queue.kind).unwrap_or_default()
    }

    /// Returns the prompt to show in place of the messages, or `None` if the queue may be browsed.
    pub fn gate(&self, visit: &Visitor) -> Option<Markup> {
        let cost = self.broker.read_cost.as_ref().filter(|_| self.kind() != QueueKind::Stream);
        let must_ask = !self.has_confirmation && (cost.is_some() || self.is_from_elsewhere);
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
        must_ask.then(|| parts::notice(Tone::Info, content))
    }

    /// Renders the error in place of messages that could not be browsed. The job form is still
    /// offered, since a job may be able to take them, as from the head of a quorum queue.
    pub fn unreadable(&self, visit: &Visitor, problem: &Problem) -> Markup {
        let has_ticks = visit.get("id").is_some();
        html! {
            (parts::problem(Some(problem)))
            @if problem.status != StatusCode::NOT_FOUND && !has_ticks { (planner::form(visit, self, None)) }
        }
    }

    /// A link to another page about this queue. It carries the visitor's confirmation, if any.
    pub fn link(&self, page: &str) -> Link {
        Link::queue(page, &self.broker.name, &self.queue)
            .maybe(CONFIRMATION, self.has_confirmation.then_some(1))
    }

    /// The API path of this queue's messages, or of the message `id`.
    pub fn messages(&self, id: Option<&str>) -> Link {
        let path = ["brokers", &self.broker.name, "queues", &self.queue, "messages"];
        api(&path.into_iter().chain(id).collect::<Vec<_>>())
    }
}
