//! Adds to a message what the agent knows of it: its origin, its cause, its flow and its body in
//! readable form.

use super::{Agent, Problem};
use crate::model::message::Message;
use crate::model::repair::MessageSummary;
use crate::model::{FlowId, Name, Timestamp};

pub fn with_failure(message: Message, summary: &MessageSummary, replayed: bool) -> Message {
    let text = |name: &Option<Name>| name.as_deref().map(str::to_owned);
    let origin = &summary.origin;
    Message {
        origin: text(&origin.address),
        group: (*origin != Default::default()).then(|| origin.group_id()),
        cause: text(&origin.cause),
        error: text(&summary.error_text),
        died_at: summary.died_at.map(Timestamp::to_iso),
        replayed,
        ..message
    }
}

/// Links each message to its flow, if a flow that did not complete is stored.
pub async fn with_flows(
    agent: &Agent,
    messages: Vec<(Message, Option<FlowId>)>,
) -> Result<Vec<Message>, Problem> {
    let ids: Vec<_> = messages.iter().filter_map(|(_, flow)| *flow).collect();
    let stored = match ids.is_empty() {
        true => Default::default(),
        false => agent.queries.not_completed_among(ids).await?,
    };
    let linked = messages.into_iter().map(|(message, flow)| Message {
        flow_id: flow.filter(|id| stored.contains(id)).map(|id| id.to_string()),
        ..message
    });
    Ok(linked.collect())
}
