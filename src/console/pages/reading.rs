//! Asks the visitor before browsing a queue, if browsing has a cost or the link came from another
//! site. Following a link is then not enough to make the agent read the queue.

use maud::{Markup, html};

use super::{planner, search};
use crate::api::Problem;
use crate::api::repair_views::QueueNow;
use crate::api::views::Queues;
use crate::console::figures::{counted, name, sentence};
use crate::console::link::Link;
use crate::console::pages::place::Place;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visitor, api};
use crate::console::session::Source;
use crate::model::repair::Action;
use crate::model::stats::queue_snapshot::QueueKind;

const CONFIRMATION: &str = "read";

impl Place {
    pub async fn of(visit: &Visitor) -> Result<Self, Problem> {
        let queue = visit.require("queue")?.to_owned();
        let (broker, _) = visit.broker().await?;
        let Queues { mut queues, .. } =
            visit.read(api(&["brokers", &broker.name, "queues"]).with("name", &queue)).await?;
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

    /// Asks the broker, since a very new queue has no reading. Fails if there is no such queue.
    pub async fn now(&self, visit: &Visitor) -> Result<QueueNow, Problem> {
        visit.read(api(&["brokers", &self.broker.name, "queues", &self.queue])).await
    }

    /// Renders the error in place of messages that could not be browsed. The job form is still
    /// offered, since a job may be able to take them, as from the head of a quorum queue.
    pub async fn unreadable(&self, visit: &Visitor, page: &str, problem: &Problem) -> Markup {
        let now = self.now(visit).await.ok();
        let has_ticks = visit.get("id").is_some();
        html! {
            @match now.as_ref().and_then(|now| Some((now.depth, now.holding_queue.as_deref()?))) {
                Some((depth, holding_queue)) => (self.by_holding_queue(visit, page, depth, holding_queue).await),
                None => (parts::problem(Some(problem))),
            }
            @if now.is_some() && !has_ticks { (planner::form(visit, self, None)) }
        }
    }

    async fn by_holding_queue(
        &self,
        visit: &Visitor,
        page: &str,
        depth: u64,
        holding_queue: &str,
    ) -> Markup {
        let held = visit
            .read::<QueueNow>(api(&["brokers", &self.broker.name, "queues", holding_queue]))
            .await;
        let there = search::pass_on(visit, Link::queue(page, &self.broker.name, holding_queue));
        let job = self.link("/jobs").with("action", Action::Move).with("target", holding_queue);
        let content = html! {
            div.stack #holding {
                p {
                    (name(&self.queue)) " holds " (counted(depth, "message")) ", but is not read: it has a delivery limit or a delayed retry, so the broker could discard or hide a message that is read and given back. "
                    "A replay, move or purge of all of it works as it is. To search it, first move its messages to the holding queue "
                    strong { (name(holding_queue)) } ", where each keeps its origin."
                }
                div.row {
                    @if depth > 0 {
                        (parts::for_admins(visit, html! { form method="post" action=(job) { button.primary { "Preview that move" } } }))
                    }
                    @if let Ok(held) = held { a.button href=(there) { "Search the " (counted(held.depth, "message")) " there" } }
                }
            }
        };
        parts::notice(Tone::Info, content)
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
