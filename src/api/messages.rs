//! Reads and sends whole messages.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use super::access::Admin;
use super::annotation::{with_failure, with_flows};
use super::body::Body;
use super::problem::{Path, Query};
use super::repair_views::{MessageBatch, Messages, QueueNow, Scan, Scans, Sent};
use super::selection::Selection;
use super::{Answer, Problem, Shared};
use crate::brokers::repair::{Browsed, Page};
use crate::model::body::{Contents, decoding};
use crate::model::message::{Message, Transport};
use crate::model::repair::{MessageSummary, Select};
use crate::model::stats::queue_snapshot::QueueKind;
use crate::model::{FlowId, Name};
use crate::repair::{Collector, Outcome, Source, check_selector};

const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 500;
/// The longest body, as it is encoded, in a list of a search's matches.
const LONGEST_LISTED_BODY: usize = 64 << 10;

/// One page of messages, from each node.
#[derive(Default)]
struct Listing {
    broker: String,
    offset: usize,
    limit: usize,
    /// The offset is the id to start from, and not a number of messages to pass over.
    is_by_id: bool,
    node: Name,
    /// How many messages of this node have matched.
    matched: usize,
    messages: Vec<(Message, Option<FlowId>)>,
    next_offset: Option<usize>,
}

impl Listing {
    fn push(&mut self, mut message: Message, summary: &MessageSummary, was_replayed: bool) {
        message.decoded = decoding::preview(&message);
        self.messages
            .push((with_failure(message, summary, was_replayed), summary.flow_id(&self.broker)));
    }
}

impl Collector for Listing {
    const NEEDS_CONTENTS: bool = true;

    fn start_node(&mut self, node: &Name) {
        (self.node, self.matched) = (node.clone(), 0);
    }

    fn add(
        &mut self,
        summary: MessageSummary,
        contents: &dyn Contents,
        was_replayed: bool,
    ) -> ControlFlow<()> {
        let skipped = if self.is_by_id { 0 } else { self.offset };
        self.matched += 1;
        if self.matched > skipped {
            let message = Message { node: Some(self.node.to_string()), ..contents.to_message() };
            self.push(message, &summary, was_replayed);
            let is_long = |it: &&mut (Message, _)| {
                it.0.body.as_ref().is_some_and(|it| it.len() > LONGEST_LISTED_BODY)
            };
            if let Some((message, _)) = self.messages.last_mut().filter(is_long) {
                (message.body, message.amqp, message.values) = (None, None, None);
                message.note_truncation(
                    "a large body is left out of a list; ask for this message by its id",
                );
            }
        }
        if self.matched < skipped.saturating_add(self.limit) {
            return ControlFlow::Continue(());
        }
        let after_last = usize::try_from(summary.id).unwrap_or(usize::MAX).saturating_add(1);
        self.next_offset = Some(if self.is_by_id { after_last } else { self.matched });
        ControlFlow::Break(())
    }
}

/// Reads a page with no search of our own. The adapter can then skip to the page, and read less.
async fn read_page(source: Source, mut listing: Listing) -> Outcome<(Listing, Source)> {
    let page = Page {
        filter: source.search.selector.clone(),
        offset: listing.offset,
        limit: listing.limit,
    };
    for (node, state) in &source.located.found {
        let transport = node.transports.choose(state, page.offset)?;
        let mut browsed = transport.browse(&state.name, &page).await?;
        node.queue_reader.complete(&state.name, &mut browsed).await?;
        let last = browsed.last().filter(|_| browsed.len() == page.limit);
        listing.next_offset =
            listing.next_offset.or(last.map(|(_, last)| transport.next_offset(&page, last)));
        for (message, mut summary) in browsed {
            source.parked.restore(&mut summary);
            listing.push(message, &summary, source.replays.has(&summary));
        }
    }
    if listing.messages.is_empty() && page.offset == 0 {
        check_selector(&source.search, &source.located.job_sources()).await?;
    }
    Ok((listing, source))
}

/// A page of a queue's waiting messages, which stay in it. Closing the connection cancels a search.
#[utoipa::path(
    get, path = "/api/v1/brokers/{broker}/queues/{queue}/messages",
    params(
        ("broker" = String, Path), ("queue" = String, Path), Selection,
        ("offset" = Option<usize>, Query, description = "How many matching messages to pass over, on each node. In a stream or a topic, the id to start from."),
        ("limit" = Option<usize>, Query, description = "From 1 to 500, on each node. The default is 50."),
    ),
    responses((status = 200, body = Messages), (status = 400, body = Problem), (status = 404, body = Problem))
)]
pub async fn browse(
    agent: Shared,
    Path((broker, queue)): Path<(String, String)>,
    Selection { select, offset }: Selection,
) -> Answer<Messages> {
    let (offset, limit) = (offset.unwrap_or(0), select.limit.unwrap_or(DEFAULT_LIMIT));
    if !(1..=MAX_LIMIT).contains(&limit) {
        return Err(Problem::bad_parameter(
            "limit",
            format!("give a number from 1 to {MAX_LIMIT}"),
        ));
    }
    let source = agent.source(&broker, &queue, &select).await?;
    let (node, state) = source.located.found[0].clone();
    let usual_transport = node.transports.choose(&state, offset)?.kind();
    let is_by_id = state.semantics.retains_consumed;
    let listing = Listing { broker: broker.clone(), offset, limit, is_by_id, ..Listing::default() };
    let is_search = source.search.has_conditions();
    let (listing, source) = if is_search {
        let from = if is_by_id { i64::try_from(offset).unwrap_or(i64::MAX) } else { 0 };
        agent.jobs.search(&broker, &queue, source, from, listing).await?
    } else {
        agent.jobs.scans.run(&broker, &queue, |_| read_page(source, listing)).await?
    };

    let has_disturbed =
        (is_search || !listing.messages.is_empty()) && state.kind != QueueKind::Stream;
    let cost = node.transports.read_cost().filter(|_| has_disturbed).map(str::to_owned);
    let transports = listing.messages.iter().filter_map(|(message, _)| message.transport);
    let transport: Transport = transports.max().unwrap_or(usual_transport);
    Ok(Json(Messages {
        transport,
        messages: with_flows(&agent, listing.messages).await?,
        next_offset: listing.next_offset,
        warnings: cost.into_iter().chain(source.omissions).collect(),
    }))
}

/// One queue as the broker has it now. No message is read.
#[utoipa::path(
    get, path = "/api/v1/brokers/{broker}/queues/{queue}", operation_id = "queue", params(("broker" = String, Path), ("queue" = String, Path)),
    responses((status = 200, body = QueueNow), (status = 404, body = Problem))
)]
pub async fn queue(
    agent: Shared,
    Path((broker, name)): Path<(String, String)>,
) -> Answer<QueueNow> {
    let found = agent.jobs.broker_handle(Some(&broker))?.locate(&name, None).await?.found;
    Ok(Json(QueueNow {
        depth: found.iter().map(|(_, queue)| queue.counters.depth).sum(),
        holding_queue: found[0].1.holding_queue.as_deref().map(str::to_owned),
        name,
    }))
}

/// How far the searches, groupings, exports and previews of a queue have got.
#[utoipa::path(
    get, path = "/api/v1/brokers/{broker}/queues/{queue}/scans", params(("broker" = String, Path), ("queue" = String, Path)),
    responses((status = 200, body = Scans), (status = 404, body = Problem))
)]
pub async fn scans(agent: Shared, Path((broker, queue)): Path<(String, String)>) -> Answer<Scans> {
    agent.broker(&broker)?;
    let running = agent.jobs.scans.of(&broker, &queue).into_iter();
    let scans =
        running.map(|it| Scan { read: it.read.load(Relaxed), total: it.total.load(Relaxed) });
    Ok(Json(Scans { scans: scans.collect() }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct NodeParam {
    /// Needed only if several nodes have a message with this id.
    node: Option<String>,
}

/// One message, with its whole body.
#[utoipa::path(
    get, path = "/api/v1/brokers/{broker}/queues/{queue}/messages/{id}", operation_id = "message",
    params(("broker" = String, Path), ("queue" = String, Path), ("id" = String, Path), NodeParam),
    responses((status = 200, body = Message), (status = 404, body = Problem))
)]
pub async fn detail(
    agent: Shared,
    Path((broker, queue, id)): Path<(String, String, String)>,
    Query(place): Query<NodeParam>,
) -> Answer<Message> {
    let id = id
        .trim()
        .parse()
        .map_err(|_| Problem::bad_parameter("id", "give the number that a browse shows as `id`"))?;
    let select = Select { node: place.node, ..Select::default() };
    let source = agent.jobs.source(&broker, &queue, &select).await?;
    let read = async move {
        let mut all: Vec<Browsed> = Vec::new();
        for (node, state) in &source.located.found {
            let found = node.transports.choose(state, 0)?.detail(&state.name, id).await?;
            let mut found = Vec::from_iter(found);
            node.queue_reader.complete(&state.name, &mut found).await?;
            all.append(&mut found);
        }
        Ok((all, source))
    };
    let (mut all, source) = agent.jobs.scans.run(&broker, &queue, |_| read).await?;
    if all.len() > 1 {
        return Err(Problem::bad_parameter(
            "node",
            format!("several nodes have a message {id}; name one"),
        ));
    }
    let (mut message, mut summary) = all.pop().ok_or_else(|| {
        let detail =
            format!("{queue} has no waiting message {id}; it may have been consumed or moved");
        Problem::new(StatusCode::NOT_FOUND, detail)
    })?;
    source.parked.restore(&mut summary);
    message.decoded = tokio::task::block_in_place(|| decoding::decode(&message));
    let message = with_failure(message, &summary, source.replays.has(&summary));
    Ok(Json(with_flows(&agent, vec![(message, summary.flow_id(&broker))]).await?.swap_remove(0)))
}

/// Sends one message, or `{"messages":[…]}`, to this queue alone.
#[utoipa::path(
    post, path = "/api/v1/brokers/{broker}/queues/{queue}/messages", params(("broker" = String, Path), ("queue" = String, Path)),
    request_body = Message, responses((status = 200, body = Sent), (status = 400, body = Problem), (status = 403, body = Problem))
)]
pub async fn send(
    agent: Shared,
    admin: Admin,
    Path((broker, queue)): Path<(String, String)>,
    Body(body): Body<serde_json::Value>,
) -> Answer<Sent> {
    let messages = if body.get("messages").is_some() {
        serde_path_to_error::deserialize(body).map(|batch: MessageBatch| batch.messages)
    } else {
        serde_path_to_error::deserialize(body).map(|message| vec![message])
    };
    let messages = messages.map_err(|error| Problem::bad_parameter("the message", error))?;
    // Send in a separate task, so that a caller who disconnects cannot leave a send half done and
    // unrecorded.
    let sent = tokio::spawn(async move {
        let broker = agent.jobs.broker_handle(Some(&broker))?;
        let mut sent = 0;
        let outcome = agent.jobs.send(broker, &queue, &messages, &admin.0, &mut sent).await;
        let (node, transport) =
            outcome.map_err(|error| Problem { sent: Some(sent), ..error.into() })?;
        Ok(Json(Sent { transport, node: node.to_string(), sent }))
    });
    sent.await
        .map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?
}
