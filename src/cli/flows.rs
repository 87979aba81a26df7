//! `brokerscope flows`, `flow` and `watch`

use anyhow::{Result, bail};
use futures_util::StreamExt;
use tokio_tungstenite::tungstenite::Message;

use super::client::Client;
use super::{arguments, text};
use crate::api::views::{Flow, FlowDetail, Flows, LiveEvent, Stats};
use crate::model::text::printable;

pub async fn list(options: arguments::Flows) -> Result<()> {
    let client = Client::new(options.agent)?;
    let selection = options.selection;
    let narrowing = [
        ("state", &selection.state),
        ("operation", &options.operation),
        ("requester", &options.requester),
        ("responder", &options.responder),
        ("broker", &options.broker),
        ("since", &options.since),
        ("until", &options.until),
        ("correlationId", &options.correlation_id),
        ("messageId", &options.message_id),
        ("traceId", &options.trace_id),
        ("cursor", &options.cursor),
    ];
    let route = ("route", &selection.route);
    let limit = Some(options.limit.to_string());
    let page: Flows = client
        .get(&["rr", "flows"], &[&narrowing[..], &[route, ("limit", &limit)]].concat())
        .await?;
    if !page.flows.is_empty() || client.wants_json() {
        return client.print(&page, render_page);
    }
    let stats: Stats = client.get(&["rr", "stats"], &[route]).await?;
    let is_narrowed = narrowing.iter().any(|(_, value)| value.is_some());
    text::print(&render_nothing(&stats, is_narrowed))
}

fn render_page(page: &Flows) -> String {
    let rows = page.flows.iter().map(|flow| {
        let route = route_and_operation(flow);
        let state = flow.state.to_string();
        vec![
            sent_at(flow),
            flow.id.clone(),
            route,
            state,
            text::or_none(cause(flow)),
            latency(flow),
            text::or_none(message_name(flow)),
        ]
    });
    let table = text::table(
        &["TIME", "FLOW", "ROUTE", "STATE", "REASON", ">LATENCY", "CORRELATION OR MESSAGE ID"],
        rows,
    );
    text::paragraphs(
        [table].into_iter().chain(
            page.next_cursor
                .as_ref()
                .map(|cursor| format!("For more, add --cursor {}", printable(cursor))),
        ),
    )
}

fn render_nothing(stats: &Stats, is_narrowed: bool) -> String {
    let mut parts = vec![
        if is_narrowed { "No flows match. Leave a filter out to see more." } else { "No flows." }
            .to_owned(),
    ];
    parts.extend(stats.history.describe(text::time));
    for route in
        stats.routes.iter().filter(|route| route.counts.is_empty() && !route.notes.is_empty())
    {
        parts.push(format!(
            "{}\n{}",
            printable(&text::or_none(route.request_address.as_ref())),
            text::notes("  ", &route.notes)
        ));
    }
    parts.push(text::notes("", &stats.notes));
    text::paragraphs(parts)
}

fn sent_at(flow: &Flow) -> String {
    text::or_none(flow.requested_at.as_ref().or(flow.replied_at.as_ref()).map(|at| text::time(at)))
}

fn route_and_operation(flow: &Flow) -> String {
    let route = text::or_none(flow.request_address.as_ref());
    match &flow.operation {
        Some(operation) if *operation != route => format!("{route} {operation}"),
        _ => route,
    }
}

fn cause(flow: &Flow) -> Option<String> {
    flow.reason.map(|reason| reason.to_string()).or_else(|| flow.error_type.clone())
}

fn latency(flow: &Flow) -> String {
    text::duration(flow.latency_ms)
}

fn message_name(flow: &Flow) -> Option<&String> {
    flow.correlation_id.as_ref().or(flow.request_message_id.as_ref())
}

pub async fn show(options: arguments::Flow) -> Result<()> {
    let client = Client::new(options.agent)?;
    client.print(&client.get(&["rr", "flows", options.id.trim()], &[]).await?, render_detail)
}

fn render_detail(detail: &FlowDetail) -> String {
    let FlowDetail { flow, explanation, queued_ms, responder_ms, timeline, dead_letter } = detail;
    let sourced = |value: Option<String>, source: Option<String>| {
        value.zip(source).map(|(value, source)| format!("{value} ({source})"))
    };
    let measured = flow
        .latency_ms
        .map(|_| format!("{} ± {}", latency(flow), text::duration(flow.latency_error_ms)));
    let facts = [
        ("Flow", Some(flow.id.clone())),
        ("State", Some(flow.state.to_string())),
        ("Because", explanation.clone()),
        ("Error type", flow.error_type.clone()),
        (
            "Dead letter",
            dead_letter.as_ref().map(|location| match &location.id {
                Some(id) => format!("{id} in {}", location.queue),
                None => format!("in {}", location.queue),
            }),
        ),
        (
            "Route",
            Some(format!("{} on {}", text::or_none(flow.request_address.as_ref()), flow.broker)),
        ),
        ("Operation", flow.operation.clone()),
        ("Convention", flow.convention.clone()),
        ("Requester", flow.requester.clone()),
        ("Responder", flow.responder.clone()),
        ("Producer", flow.producer.clone()),
        ("Consumer", flow.consumer.clone()),
        ("Reply address", Some(format!("{} ({})", flow.reply_address, flow.reply_kind))),
        ("Message id", flow.request_message_id.clone()),
        ("Correlation id", flow.correlation_id.clone()),
        (
            "Deadline",
            sourced(
                flow.deadline_at.as_deref().map(text::time),
                flow.deadline_source.map(|it| it.to_string()),
            ),
        ),
        ("Latency", sourced(measured, flow.latency_source.map(|source| format!("{source} clock")))),
        ("In the queue", queued_ms.map(|_| text::duration(*queued_ms))),
        ("In the responder", responder_ms.map(|_| text::duration(*responder_ms))),
        ("Matched by", flow.matched_by.map(|it| it.to_string())),
        ("Replies", (flow.reply_count > 1).then(|| flow.reply_count.to_string())),
        ("Redeliveries", (flow.redeliveries > 0).then(|| flow.redeliveries.to_string())),
        ("Captured by", Some(flow.capture.to_string())),
        ("Trace", Some(flow.trace_id.clone())),
        ("Caller's trace", flow.linked_trace_id.clone()),
    ];
    let facts = facts.into_iter().filter_map(|(name, value)| Some(vec![name.to_owned(), value?]));
    let events = timeline.iter().map(|event| {
        vec![
            text::time(&event.at),
            event.kind.to_string(),
            event.detail.clone().unwrap_or_default(),
        ]
    });
    text::paragraphs([text::table(&[], facts), text::table(&[], events)])
}

/// Formats a flow on one line, for streamed output whose column widths cannot be measured first.
pub fn line(flow: &Flow) -> String {
    let outcome =
        [flow.latency_ms.map(|_| latency(flow)), cause(flow), message_name(flow).cloned()];
    let outcome: Vec<String> = outcome.into_iter().flatten().collect();
    let route = route_and_operation(flow);
    printable(&format!(
        "{}  {}  {:<17}  {route}  {}",
        sent_at(flow),
        flow.id,
        flow.state,
        outcome.join("  ")
    ))
}

pub async fn watch(options: arguments::Watch) -> Result<()> {
    let client = Client::new(options.agent)?;
    let selection = options.selection;
    let mut socket = client
        .socket(&["live"], &[("route", &selection.route), ("state", &selection.state)])
        .await?;
    eprintln!("Watching; Ctrl-C ends it. If nothing comes, `brokerscope stats` says why.");
    while let Some(Ok(message)) = socket.next().await {
        let Message::Text(json) = message else { continue };
        match serde_json::from_str(&json) {
            _ if client.wants_json() => text::print(&json)?,
            Ok(LiveEvent::Flow { flow }) => text::print(&line(&flow))?,
            Ok(LiveEvent::Lagged { .. }) => text::print(
                "… too many flows to show; some were skipped here, and are in the database",
            )?,
            // A newer agent may send kinds that this version does not know.
            Err(_) => {}
        }
    }
    bail!("the agent closed the live feed; check that it is still running")
}
