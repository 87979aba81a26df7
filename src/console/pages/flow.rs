//! One flow: its verdict, the evidence for it, and where to look next.

use maud::{Markup, html};
use serde_json::json;
use url::Url;

use crate::api::views::{Flow, FlowDetail};
use crate::config::{Config, ConsoleConfig};
use crate::console::figures::{self, name, sentence, words};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::parts;
use crate::console::request::{Visit, api};
use crate::model::explain::diagnostics::advice;
use crate::model::flow::{Capture, DeadlineSource, EventKind, LatencySource, MatchedBy};
use crate::model::{State, TimeDelta, Timestamp};

/// Grafana looks for a trace only within a time range.
const TRACE_MARGIN: TimeDelta = TimeDelta::minutes(60);

pub async fn show(visit: Visit) -> Outcome {
    let detail: FlowDetail = visit.read(api(&["rr", "flows", &visit.id()])).await?;
    let flow = &detail.flow;
    let id = |id: &str| html! { span.id { (name(id)) } };
    let content = html! {
        div {
            p.crumbs {
                a href=(Link::to("/flows")) { "Flows" }
                @if let Some(address) = &flow.request_address { " / " a href=(Link::route(&flow.broker, address)) { (name(address)) } }
            }
            div.row { h1 { "Flow " (flow.id) } (parts::state(flow.state)) }
        }
        (verdict(&detail))
        div.columns {
            section.card { h2 { "Timeline" } (timeline(&detail)) }
            section.card #evidence { h2 { "Evidence" } (evidence(&detail)) }
        }
        section.card {
            h2 { "Addresses and ids" }
            (parts::facts([
                ("Broker", Some(name(&flow.broker))),
                ("Request address", flow.request_address.as_deref().map(name)),
                ("Operation", flow.operation.as_deref().map(name)),
                ("Convention", flow.convention.as_deref().map(name)),
                ("Requester", flow.requester.as_deref().map(name)),
                ("Responder", flow.responder.as_deref().map(name)),
                ("Reply address", Some(html! { (name(&flow.reply_address)) " " span.muted { "(" (words(flow.reply_kind).to_lowercase()) ")" } })),
                ("Correlation id", flow.correlation_id.as_deref().map(id)),
                ("Message id", flow.request_message_id.as_deref().map(id)),
                ("Trace", Some(trace(flow, visit.config()))),
                ("Caller's trace, not sampled", flow.linked_trace_id.as_deref().map(id)),
            ]))
        }
    };
    let page = Page::new("/flows", &format!("Flow {}", flow.id), content);
    Ok(if flow.state == State::AwaitingReply { page.refreshed_every(2) } else { page }.into())
}

fn verdict(detail: &FlowDetail) -> Markup {
    let flow = &detail.flow;
    let (meaning, remedy) = advice(flow.state, flow.reason).unzip();
    let headline = match flow.state {
        State::Completed => "It was answered in time",
        State::ErrorReply => "It was answered in time, with an error",
        State::LateReply => "It was answered, but too late for its caller",
        State::DeadLettered => "The request became a dead letter",
        State::AwaitingReply => "No reply has been seen yet",
        State::Unknown if flow.replied_at.is_some() => "Whether it succeeded could not be seen",
        State::Unknown => "Whether it was answered could not be seen",
        State::OrphanedReply => "This reply answers no request that was seen",
        State::Orphaned | State::ResponderDropped | State::TimedOut => "It got no reply in time",
    };
    let causes = meaning.flatten().filter(|_| flow.state.is_unanswered());
    let causes: Vec<&str> = causes.into_iter().chain(detail.explanation.as_deref()).collect();
    html! {
        section.card #verdict {
            p.lead { (headline) @if !causes.is_empty() { ": " (sentence(&causes.join("; "))) } "." }
            @if let Some(error_type) = &flow.error_type { p { strong { "Error type: " } code { (name(error_type)) } } }
            @if let Some(remedy) = remedy { p { strong { "Remedy: " } (sentence(remedy)) "." } }
            @if let Some(location) = &detail.dead_letter {
                p.row {
                    span { "Its dead letter was seen in " (name(&location.queue)) "." }
                    @if let Some(id) = &location.id {
                        a.button href=(Link::queue("/message", &flow.broker, &location.queue).with("id", id)) { "Open the dead letter" }
                    }
                    a.button href=(Link::queue("/dlq/groups", &flow.broker, &location.queue)) { "Open that queue" }
                }
            }
        }
    }
}

fn timeline(detail: &FlowDetail) -> Markup {
    let events = detail.timeline.iter().map(|it| (&it.at, Some(it.kind), it.detail.as_deref()));
    let deadline = detail
        .flow
        .deadline_at
        .as_ref()
        .filter(|_| !matches!(detail.flow.state, State::Completed | State::ErrorReply));
    let mut steps: Vec<_> = events.chain(deadline.map(|at| (at, None, None))).collect();
    steps.sort_by_key(|(at, ..)| *at);
    let start = steps.first().map_or(Timestamp::EPOCH, |(at, ..)| figures::instant(at));
    html! {
        ol.timeline {
            @for (index, (at, kind, detail)) in steps.into_iter().enumerate() {
                li.deadline[kind.is_none()] {
                    strong { (kind.map_or("Deadline", step_name)) }
                    @if let Some(detail) = detail { ": " (name(detail)) }
                    div.muted {
                        (figures::exact_time(at))
                        @if index > 0 { " · after " ((figures::instant(at) - start).to_words()) }
                    }
                }
            }
        }
    }
}

fn step_name(kind: EventKind) -> &'static str {
    match kind {
        EventKind::Requested => "Request sent",
        EventKind::SeenWaiting => "Seen waiting in its queue",
        EventKind::SeenDelivered => "Seen with a consumer",
        EventKind::Delivered => "Delivered",
        EventKind::Redelivered => "Last delivered again",
        EventKind::Acknowledged => "Acknowledged",
        EventKind::Rejected => "Rejected",
        EventKind::Retried => "Last retried",
        EventKind::Progress => "Last progress reply",
        EventKind::CallerLeft => "The caller left",
        EventKind::Expired => "Expired",
        EventKind::DeadLettered => "Dead-lettered",
        EventKind::Replied => "Reply sent",
        EventKind::Verdict => "Verdict",
    }
}

fn evidence(detail: &FlowDetail) -> Markup {
    let flow = &detail.flow;
    let capture = match flow.capture {
        Capture::Tap => "full capture",
        Capture::Wire => "the packets on the broker's ports",
        Capture::Sample => "sampling, as it lingered in a queue",
    };
    let deadline = flow.deadline_at.as_deref().zip(flow.deadline_source).map(|(at, source)| {
        let source = match source {
            DeadlineSource::Route => "the route's own",
            DeadlineSource::Expiration => "the request's time to live",
            DeadlineSource::Default => "the default, as none is declared",
        };
        html! { (figures::exact_time(at)) ", " (source) }
    });
    let matched = flow.matched_by.map(|matched| match matched {
        MatchedBy::MessageId => "the request's message id",
        MatchedBy::CorrelationId => "the correlation id",
        MatchedBy::Header => "the route's correlation header",
        MatchedBy::Destination => "the reply address alone",
    });
    let latency = flow.latency_source.map(|source| {
        let clock = match source {
            LatencySource::Broker => "by the broker's clock",
            LatencySource::Observed => "by when brokerscope saw each",
            LatencySource::Wire => "by the packets' times",
            LatencySource::Message => "by the senders' clocks",
        };
        html! { (figures::duration(flow.latency_ms)) " ± " (figures::duration(flow.latency_error_ms)) ", " (clock) }
    });
    let length = |millis: Option<f64>| millis.map(|_| html! { (figures::duration(millis)) });
    parts::facts([
        (
            "Verdict",
            Some(
                html! { code { (flow.state) } @if let Some(reason) = flow.reason { " " code { (reason) } } },
            ),
        ),
        ("Seen by", Some(html! { (capture) })),
        ("Deadline", deadline),
        ("Replies seen", Some(html! { (flow.reply_count) })),
        ("Joined by", matched.map(|matched| html! { (matched) })),
        ("Latency", latency),
        ("In the queue", length(detail.queued_ms)),
        ("In the responder", length(detail.responder_ms)),
    ])
}

fn trace(flow: &Flow, config: &Config) -> Markup {
    let sent = flow.requested_at.as_ref().or(flow.replied_at.as_ref());
    let link = sent.and_then(|at| explore(&config.console, &flow.trace_id, figures::instant(at)));
    html! {
        span.id { (flow.trace_id) } " "
        @if let Some(link) = &link { a #trace href=(link.as_str()) rel="noreferrer" { "Open in Grafana" } }
        @if config.otlp.is_none() {
            p.muted { "This agent exports no spans; " code { "otlp.endpoint" } " turns that on." }
        } @else if link.is_none() {
            p.muted { "Set " code { "console.grafana_url" } " for a link to it." }
        }
    }
}

fn explore(config: &ConsoleConfig, trace_id: &str, at: Timestamp) -> Option<Url> {
    let mut url = config.grafana_url.clone()?;
    url.path_segments_mut().ok()?.pop_if_empty().push("explore");
    let uid = &config.tempo_datasource;
    let millis = |at: Timestamp| (at.0 / 1_000).to_string();
    let panes = json!({"a": {
        "datasource": uid,
        "queries": [{"refId": "A", "datasource": {"type": "tempo", "uid": uid}, "queryType": "traceql", "query": trace_id}],
        "range": {"from": millis(at - TRACE_MARGIN), "to": millis(at + TRACE_MARGIN)},
    }});
    url.query_pairs_mut()
        .append_pair("schemaVersion", "1")
        .append_pair("panes", &panes.to_string());
    Some(url)
}
