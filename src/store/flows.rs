//! Converts between a flow and its rows in `rr_flow` and `rr_event`.

use rusqlite::types::Null;
use rusqlite::{Connection, OptionalExtension, Row, params};

use super::Result;
use crate::model::flow::{Deadline, DlqLocation, Event, EventKind, Labels, Latency, ReplyTo};
use crate::model::trace_context::TraceContext;
use crate::model::{Flow, Name, TimeDelta, Timestamp};

/// Selects the columns that [`read`] expects, from `rr_flow f` and `rr_expectation r`.
const SELECT: &str = "SELECT f.*, r.broker, r.request_address FROM rr_flow f CROSS JOIN rr_expectation r ON r.id = f.route";

/// The events that nearly every flow has on the wire, and that a row of their own would slow down.
const EVENT_COLUMNS: [(EventKind, &str); 2] =
    [(EventKind::Delivered, "delivered_after"), (EventKind::Acknowledged, "acknowledged_after")];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlowRow {
    pub seq: i64,
    pub route: i64,
    pub first_seen: Timestamp,
    pub is_exported: bool,
}

pub fn write(connection: &Connection, row: &FlowRow, flow: &Flow) -> Result<()> {
    // Try `INSERT OR IGNORE` first: for `INSERT OR REPLACE`, SQLite copies each page before
    // changing it.
    let insert = "INSERT OR IGNORE INTO rr_flow VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)";
    let after_start = |at: Timestamp| at - flow.started_at;
    let parent = flow.trace.as_ref();
    let values = params![
        row.seq,
        flow.id,
        row.route,
        flow.state,
        flow.reason,
        flow.started_at,
        after_start(row.first_seen),
        flow.deadline.map(|deadline| after_start(deadline.at)),
        flow.replied_at.map(after_start),
        flow.deadline.map(|deadline| deadline.source),
        flow.latency.map(|latency| latency.error),
        flow.latency.map(|latency| latency.source),
        flow.matched_by,
        flow.reply_count,
        flow.capture,
        row.is_exported,
        flow.reply_to.kind,
        flow.reply_to.address,
        flow.correlation_id,
        flow.request_message_id,
        flow.trace_id(),
        parent.map(|parent| parent.span_id),
        parent.filter(|parent| !parent.sampled).map(|parent| parent.trace_id),
        flow.labels.convention,
        flow.labels.operation,
        flow.labels.error_type,
        flow.labels.requester,
        flow.labels.responder,
        flow.event(EventKind::Delivered).map(|event| after_start(event.at)),
        flow.event(EventKind::Acknowledged).map(|event| after_start(event.at)),
        flow.redeliveries,
        flow.producer,
        flow.consumer(),
    ];
    if connection.prepare_cached(insert)?.execute(values)? == 0 {
        connection.prepare_cached(&insert.replace("IGNORE", "REPLACE"))?.execute(values)?;
    }
    Ok(())
}

/// Returns the row's bookkeeping, its broker's name, and its flow without the events of `rr_event`.
fn read(row: &Row) -> Result<(FlowRow, Name, Flow)> {
    let started_at: Timestamp = row.get("started_at")?;
    let after_start = |column| row.get::<_, Option<TimeDelta>>(column);
    let timeout = after_start("timeout")?;
    let replied_after = after_start("replied_after")?;
    let latency = match (replied_after, row.get("latency_error")?, row.get("latency_source")?) {
        (Some(value), Some(error), Some(source)) => Some(Latency { value, error, source }),
        _ => None,
    };

    let own_trace: [u8; 16] = row.get("trace_id")?;
    let linked_trace: Option<[u8; 16]> = row.get("linked_trace_id")?;
    let trace = row.get::<_, Option<[u8; 8]>>("parent_span_id")?.map(|span_id| TraceContext {
        trace_id: linked_trace.unwrap_or(own_trace),
        span_id,
        sampled: linked_trace.is_none(),
        state: None,
    });

    let details = [row.get("consumer")?, None];
    let mut events = Vec::new();
    for ((kind, column), detail) in EVENT_COLUMNS.into_iter().zip(details) {
        events
            .extend(after_start(column)?.map(|after| Event::new(kind, started_at + after, detail)));
    }

    let flow = Flow {
        id: row.get("id")?,
        request_address: Some(row.get::<_, Name>("request_address")?)
            .filter(|address| !address.is_empty()),
        reply_to: ReplyTo { kind: row.get("reply_kind")?, address: row.get("reply_address")? },
        state: row.get("state")?,
        reason: row.get("reason")?,
        correlation_id: row.get("correlation_id")?,
        request_message_id: row.get("request_message_id")?,
        started_at,
        deadline: timeout
            .zip(row.get("deadline_source")?)
            .map(|(timeout, source)| Deadline { at: started_at + timeout, source }),
        replied_at: replied_after.map(|after| started_at + after),
        latency,
        matched_by: row.get("matched_by")?,
        reply_count: row.get("reply_count")?,
        capture: row.get("capture")?,
        trace,
        events,
        producer: row.get("producer")?,
        redeliveries: row.get("redeliveries")?,
        labels: Labels {
            convention: row.get("convention")?,
            operation: row.get("operation")?,
            error_type: row.get("error_type")?,
            requester: row.get("requester")?,
            responder: row.get("responder")?,
        },
    };

    let first_seen = started_at + row.get("seen_after")?;
    let stored = FlowRow {
        seq: row.get("seq")?,
        route: row.get("route")?,
        first_seen,
        is_exported: row.get("exported")?,
    };
    Ok((stored, row.get("broker")?, flow))
}

pub fn find(connection: &Connection, seq: i64) -> Result<Option<(FlowRow, Name, Flow)>> {
    connection
        .prepare_cached(&format!("{SELECT} WHERE f.seq = ?"))?
        .query_row([seq], read)
        .optional()
}

pub fn write_events(
    connection: &Connection,
    seq: i64,
    flow: &Flow,
    verdict_at: Option<Timestamp>,
) -> Result<()> {
    let has_row = |event: &&Event| EVENT_COLUMNS.iter().all(|(kind, _)| *kind != event.kind);
    let mut events = flow.events.iter().filter(has_row).peekable();
    if events.peek().is_none() && verdict_at.is_none() {
        return Ok(());
    }
    let mut insert = connection
        .prepare_cached("INSERT OR REPLACE INTO rr_event VALUES (?, ?, ?, ?, ?, ?, ?)")?;
    for event in events {
        let queue = event.dead_letter.as_ref().map(|location| &location.queue);
        let id = event.dead_letter.as_ref().map(|location| &location.id);
        insert.execute((seq, event.kind, -1, event.at, &event.detail, queue, id))?;
    }
    if let Some(at) = verdict_at {
        let detail = flow
            .reason
            .map_or_else(|| flow.state.to_string(), |reason| format!("{} ({reason})", flow.state));
        insert.execute((seq, EventKind::Verdict, flow.state, at, detail, Null, Null))?;
    }
    Ok(())
}

pub fn read_events(connection: &Connection, seq: i64) -> Result<Vec<Event>> {
    let mut select = connection.prepare_cached(
        "SELECT kind, at, detail, queue, message_id FROM rr_event WHERE flow = ?",
    )?;
    select
        .query_map([seq], |row| {
            let id = row.get(4)?;
            let dead_letter =
                row.get::<_, Option<String>>(3)?.map(|queue| DlqLocation { queue, id });
            Ok(Event { kind: row.get(0)?, at: row.get(1)?, detail: row.get(2)?, dead_letter })
        })?
        .collect()
}

/// Deletes the flows whose seq numbers are in the JSON array `seqs`, and the rows that refer to
/// them.
pub fn delete(connection: &Connection, seqs: &str) -> Result<usize> {
    let run = |from: &str| {
        connection
            .prepare_cached(&format!("DELETE FROM {from} IN (SELECT value FROM json_each(?))"))?
            .execute([seqs])
    };
    for dependent in ["rr_event WHERE flow", "rr_open WHERE flow", "rr_sighting WHERE flow"] {
        run(dependent)?;
    }
    run("rr_flow WHERE seq")
}
