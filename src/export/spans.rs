//! Encodes flows as OTLP spans, in batches for the outbox.
//!
//! A flow's first verdict becomes a client span for the request, with a server span as its child if
//! the request reached the responder. An exported span cannot be changed, so an amendment becomes a
//! further child of the request span. An orphan reply is a single producer span.
//!
//! Span ids derive from the flow id and a fixed span number, so an amendment can name its parent
//! without any stored span. Amendments, and failures other than error replies, are never sampled
//! out.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_semantic_conventions::attribute;

use super::names::BoundedNames;
use super::pace::{Pace, Rate};
use super::protobuf::{Any, Message};
use super::sampling::SuccessSampler;
use crate::config::{BrokerConfig, Config, OtlpConfig};
use crate::model::flow::{EventKind, ReplyKind};
use crate::model::{Flow, Name, State, Timestamp};
use crate::store::{SpanBatch, SpanClass, SpanSink};

/// The size at which a batch is sealed: well below the 4 MiB that a gRPC receiver takes by default.
const SPAN_BATCH_BYTES: usize = 512 << 10;
const MAX_CACHED_ROUTES: usize = 10_000;

/// The field numbers of `Span`, from OTLP's `trace.proto`.
mod field {
    pub const TRACE_ID: u32 = 1;
    pub const SPAN_ID: u32 = 2;
    pub const TRACE_STATE: u32 = 3;
    pub const PARENT_SPAN_ID: u32 = 4;
    pub const NAME: u32 = 5;
    pub const KIND: u32 = 6;
    pub const START: u32 = 7;
    pub const END: u32 = 8;
    pub const ATTRIBUTES: u32 = 9;
    pub const LINKS: u32 = 13;
    pub const STATUS: u32 = 15;
    pub const FLAGS: u32 = 16;
}

/// Values of `Span.flags`: the span is sampled, and its parent is known to be local, or remote.
const LOCAL_PARENT: u32 = 0x101;
const REMOTE_PARENT: u32 = 0x301;

const REQUEST_SPAN: u64 = 0;
const PROCESS_SPAN: u64 = 1;
/// An amendment's span number is this plus the new state's number, so each state has its own span
/// id.
const FIRST_AMENDMENT_SPAN: u64 = 2;

/// What all the spans of one route share.
struct RouteInfo {
    requester: Name,
    responder: Name,
    /// Encoded attributes.
    common: Vec<u8>,
    /// The operations and services that the route's spans have been named after.
    operations: BoundedNames,
    services: BoundedNames,
}

/// Encoded spans, by service name.
#[derive(Default)]
struct Pending {
    by_service: BTreeMap<Name, Vec<u8>>,
    spans: u32,
    flows: u32,
    bytes: usize,
}

pub struct SpanEncoder {
    brokers: Vec<BrokerConfig>,
    default_requester: Name,
    resource_attributes: BTreeMap<String, String>,
    pace: Arc<Pace>,
    /// The rate as of the last time that batches were taken.
    rate: Option<Rate>,
    sampler: SuccessSampler,
    routes: HashMap<(usize, Name), RouteInfo>,
    /// Index 0 holds the flows that did not fail, and index 1 the failures. They are batched apart
    /// By [`SpanClass`].
    pending: [Pending; 3],
    span_batches: Vec<SpanBatch>,
}

impl SpanEncoder {
    pub fn new(config: &Config, otlp: &OtlpConfig, pace: Arc<Pace>) -> Self {
        let mut resource_attributes = otlp.resource_attributes.clone();
        resource_attributes.insert(attribute::TELEMETRY_SDK_NAME.into(), "brokerscope".into());
        resource_attributes
            .insert(attribute::TELEMETRY_SDK_VERSION.into(), env!("CARGO_PKG_VERSION").into());
        resource_attributes.insert("brokerscope.agent.name".into(), config.agent.name.clone());
        Self {
            brokers: config.brokers.clone(),
            default_requester: otlp.service_name.as_deref().unwrap_or("brokerscope").into(),
            resource_attributes,
            rate: pace.rate(),
            pace,
            sampler: SuccessSampler::default(),
            routes: HashMap::default(),
            pending: Default::default(),
            span_batches: Vec::new(),
        }
    }

    /// Clears the cached route attributes. Call this when the route rules change.
    pub fn forget_routes(&mut self) {
        self.routes.clear();
    }

    fn seal(&mut self, class: SpanClass) {
        let pending = std::mem::take(&mut self.pending[class as usize]);
        let mut request = Vec::with_capacity(pending.bytes + 1_024);
        for (service, spans) in &pending.by_service {
            let mut resource = Vec::new();
            let mut scope = Vec::new();
            Message(&mut resource).nested(1, |resource| {
                resource.attribute(1, attribute::SERVICE_NAME, Any::Text(service));
                for (key, value) in &self.resource_attributes {
                    resource.attribute(1, key, Any::Text(value));
                }
            });
            Message(&mut scope).nested(1, |scope| {
                scope.bytes(1, &[b"brokerscope"]);
                scope.bytes(2, &[env!("CARGO_PKG_VERSION").as_bytes()]);
            });
            // A `ResourceSpans` that holds one `ScopeSpans`.
            Message(&mut resource).header(2, scope.len() + spans.len());
            Message(&mut request).bytes(1, &[&resource, &scope, spans]);
        }
        if pending.spans > 0 {
            self.span_batches.push(SpanBatch {
                spans: pending.spans,
                traces: pending.flows,
                class,
                request,
            });
        }
    }
}

impl RouteInfo {
    fn new(broker: &BrokerConfig, address: &Name, default_requester: &Name) -> Self {
        let rules = broker.routes.get();
        let rule = rules.rule_for(address);
        let named = |name: Option<&String>, default: &Name| {
            name.map_or_else(|| default.clone(), |name| name.as_str().into())
        };
        let mut common = Vec::new();
        let mut add = |key, value| Message(&mut common).attribute(field::ATTRIBUTES, key, value);
        add(attribute::MESSAGING_SYSTEM, Any::Text(broker.kind.messaging_system()));
        add("brokerscope.broker.name", Any::Text(&broker.name));
        // Which of several nodes a request entered is not always known.
        if let [endpoint] = broker.endpoints()[..] {
            add(attribute::SERVER_ADDRESS, Any::Text(&endpoint.host));
            add(attribute::SERVER_PORT, Any::Integer(endpoint.port.into()));
        }
        Self {
            requester: named(rule.and_then(|rule| rule.requester.as_ref()), default_requester),
            responder: named(rule.and_then(|rule| rule.responder.as_ref()), address),
            common,
            operations: BoundedNames::default(),
            services: BoundedNames::default(),
        }
    }
}

impl SpanSink for SpanEncoder {
    fn add(
        &mut self,
        broker: usize,
        flow: &Flow,
        is_amendment: bool,
        coverage: Option<f64>,
        now: Timestamp,
    ) -> bool {
        let trace_id = flow.trace_id();
        let class = SpanClass::of(flow);
        let kept_share = match self.rate {
            Some(rate) if class != SpanClass::Failure && !is_amendment => {
                let is_error = class == SpanClass::Error;
                self.sampler.keeps(&trace_id, is_error, rate, self.pace.has_backlog(), now)
            }
            _ => {
                self.sampler.note_unsampled(now);
                Some(1.0)
            }
        };
        let Some(kept_share) = kept_share else { return false };

        if self.routes.len() >= MAX_CACHED_ROUTES {
            self.routes.clear();
        }
        let address = flow.request_address.clone().unwrap_or_else(|| "(unknown)".into());
        let new_route = || RouteInfo::new(&self.brokers[broker], &address, &self.default_requester);
        let route = self.routes.entry((broker, address.clone())).or_insert_with(new_route);

        let labels = &flow.labels;
        let operation =
            labels.operation.as_ref().filter(|it| **it != address && route.operations.admit(it));
        let [requester, responder] = [&labels.requester, &labels.responder]
            .map(|service| service.as_ref().filter(|it| route.services.admit(it)));
        let requester = requester.unwrap_or(&route.requester);
        let responder = responder.unwrap_or(&route.responder);
        let spans = FlowSpans {
            flow,
            trace_id,
            address: &address,
            named_operation: operation.map(|it| &**it),
            responder,
            common: &route.common,
            coverage,
            kept_share,
        };
        let pending = &mut self.pending[class as usize];
        if flow.state == State::OrphanedReply {
            pending.add(responder, |span| spans.write_orphan(span));
        } else if is_amendment {
            pending.add(requester, |span| spans.write_amendment(span));
        } else {
            pending.add(requester, |span| spans.write_request(span));
            if spans.reached_responder() {
                pending.add(responder, |span| spans.write_process(span));
            }
        }

        pending.flows += 1;

        if pending.bytes >= SPAN_BATCH_BYTES || pending.flows >= Rate::traces_per_batch(self.rate) {
            self.seal(class);
        }
        true
    }

    fn take(&mut self) -> Vec<SpanBatch> {
        for class in SpanClass::HIGHEST_FIRST {
            self.seal(class);
        }
        self.rate = self.pace.rate();
        std::mem::take(&mut self.span_batches)
    }
}

impl Pending {
    fn add(&mut self, service: &Name, write: impl FnOnce(&mut Message)) {
        let spans = self.by_service.entry(service.clone()).or_default();
        let before = spans.len();
        Message(spans).nested(2, write);
        self.bytes += spans.len() - before;
        self.spans += 1;
    }
}

struct FlowSpans<'a> {
    flow: &'a Flow,
    trace_id: [u8; 16],
    address: &'a str,
    /// The operation, unless it is the address again or the route has too many.
    named_operation: Option<&'a str>,
    responder: &'a str,
    common: &'a [u8],
    coverage: Option<f64>,
    kept_share: f64,
}

fn text(span: &mut Message, key: &str, value: &str) {
    span.attribute(field::ATTRIBUTES, key, Any::Text(value));
}

impl FlowSpans<'_> {
    fn reached_responder(&self) -> bool {
        let deliveries = [EventKind::SeenDelivered, EventKind::Delivered, EventKind::Progress];
        self.flow.reply_count > 0 || deliveries.iter().any(|kind| self.flow.event(*kind).is_some())
    }

    /// When the flow ended. An `UNKNOWN` flow ends at its last observed event, not at its deadline.
    fn end(&self) -> Timestamp {
        let flow = self.flow;
        let at = |kind| flow.event(kind).map(|event| event.at);
        let end = match flow.state {
            State::Unknown => flow.events.iter().map(|event| event.at).max(),
            State::DeadLettered => at(EventKind::DeadLettered),
            _ => flow.replied_at.or(crate::model::time::least(
                flow.deadline.map(|deadline| deadline.at),
                at(EventKind::CallerLeft),
            )),
        };
        end.unwrap_or(flow.started_at).max(flow.started_at)
    }

    fn write_request(&self, span: &mut Message) {
        let flow = self.flow;
        self.write_common(span, REQUEST_SPAN, "request", SpanKind::Client, flow.started_at);
        self.write_caller_context(span);
        text(span, attribute::MESSAGING_OPERATION_TYPE, "send");
        if let Some(id) = &flow.request_message_id {
            text(span, attribute::MESSAGING_MESSAGE_ID, id);
        }
        if !self.reached_responder() {
            // Tempo draws the missing responder from the older of these names.
            text(span, "peer.service", self.responder);
            text(span, attribute::SERVICE_PEER_NAME, self.responder);
        }
        self.write_details(span);
    }

    fn write_process(&self, span: &mut Message) {
        // Sampling gives a delivery time only if the request was seen both waiting and delivered.
        let sampled =
            self.flow.event(EventKind::SeenWaiting).and(self.flow.event(EventKind::SeenDelivered));
        let delivered = self.flow.event(EventKind::Delivered).or(sampled);
        let start = delivered.map_or(self.flow.started_at, |event| event.at.min(self.end()));
        self.write_common(span, PROCESS_SPAN, "process", SpanKind::Server, start);
        self.write_own_parent(span);
        text(span, attribute::MESSAGING_OPERATION_TYPE, "process");
    }

    fn write_amendment(&self, span: &mut Message) {
        let name = self.flow.state.to_string().to_lowercase();
        self.write_common(
            span,
            FIRST_AMENDMENT_SPAN + self.flow.state as u64,
            &name,
            SpanKind::Internal,
            self.flow.started_at,
        );
        self.write_own_parent(span);
        self.write_details(span);
    }

    fn write_orphan(&self, span: &mut Message) {
        self.write_common(span, REQUEST_SPAN, "reply", SpanKind::Producer, self.flow.started_at);
        self.write_caller_context(span);
        text(span, attribute::MESSAGING_OPERATION_TYPE, "send");
        self.write_details(span);
    }

    fn write_own_parent(&self, span: &mut Message) {
        span.bytes(field::PARENT_SPAN_ID, &[&self.flow.id.span_id(REQUEST_SPAN)]);
        span.fixed_32(field::FLAGS, LOCAL_PARENT);
    }

    fn write_caller_context(&self, span: &mut Message) {
        let caller = self.flow.trace.as_ref();
        span.fixed_32(
            field::FLAGS,
            if caller.is_some_and(|caller| caller.sampled) { REMOTE_PARENT } else { LOCAL_PARENT },
        );
        match caller {
            Some(caller) if caller.sampled => {
                span.bytes(field::PARENT_SPAN_ID, &[&caller.span_id]);
                if let Some(state) = &caller.state {
                    span.bytes(field::TRACE_STATE, &[state.as_bytes()]);
                }
            }
            Some(caller) => span.nested(field::LINKS, |link| {
                link.bytes(field::TRACE_ID, &[&caller.trace_id]);
                link.bytes(field::SPAN_ID, &[&caller.span_id]);
            }),
            None => {}
        }
    }

    fn write_common(
        &self,
        span: &mut Message,
        ordinal: u64,
        operation: &str,
        kind: SpanKind,
        start: Timestamp,
    ) {
        let flow = self.flow;
        let nanoseconds = |at: Timestamp| (at.0.max(0) as u64).saturating_mul(1_000);
        span.bytes(field::TRACE_ID, &[&self.trace_id]);
        span.bytes(field::SPAN_ID, &[&flow.id.span_id(ordinal)]);
        let (space, called) = self.named_operation.map_or(("", ""), |called| (" ", called));
        span.bytes(field::NAME, &[operation, " ", self.address, space, called].map(str::as_bytes));
        span.varint(field::KIND, kind as u64);
        span.fixed_64(field::START, nanoseconds(start));
        span.fixed_64(field::END, nanoseconds(self.end()));

        span.0.extend_from_slice(self.common);
        text(span, attribute::MESSAGING_OPERATION_NAME, operation);
        let is_orphan = flow.state == State::OrphanedReply;
        text(
            span,
            attribute::MESSAGING_DESTINATION_NAME,
            if is_orphan { &flow.reply_to.address } else { self.address },
        );
        let mut id = String::with_capacity(16);
        id.push_str(const_hex::Buffer::<8>::new().format(&flow.id.0.to_be_bytes()));
        text(span, "brokerscope.flow.id", &id);
        text(span, "brokerscope.flow.state", flow.state.into());
        if let Some(operation) = &flow.labels.operation {
            text(span, "brokerscope.operation", operation);
        }
        if self.kept_share < 1.0 {
            span.attribute(
                field::ATTRIBUTES,
                "brokerscope.sampling.ratio",
                Any::Float(self.kept_share),
            );
        }

        if flow.is_failure() {
            match flow.labels.error_type.as_ref().filter(|_| flow.state == State::ErrorReply) {
                Some(error_type) => text(span, attribute::ERROR_TYPE, error_type),
                None => text(span, attribute::ERROR_TYPE, &flow.state.to_string().to_lowercase()),
            }
            span.nested(field::STATUS, |status| {
                if let Some(reason) = flow.reason {
                    status.bytes(2, &[reason.explain().as_bytes()]);
                }
                status.varint(3, StatusCode::Error as u64);
            });
        }
    }

    fn write_details(&self, span: &mut Message) {
        let flow = self.flow;
        if let Some(id) = &flow.correlation_id {
            text(span, attribute::MESSAGING_MESSAGE_CONVERSATION_ID, id);
        }
        if flow.reply_to.kind == ReplyKind::Temporary {
            span.attribute(field::ATTRIBUTES, "brokerscope.reply.temporary", Any::Flag(true));
        } else {
            text(span, "brokerscope.reply.address", &flow.reply_to.address);
        }
        if let Some(convention) = &flow.labels.convention {
            text(span, "brokerscope.convention", convention);
        }
        if let Some(reason) = flow.reason {
            text(span, "brokerscope.flow.reason", reason.into());
        }
        if let Some(latency) = flow.latency {
            text(span, "brokerscope.latency.source", latency.source.into());
            span.attribute(
                field::ATTRIBUTES,
                "brokerscope.latency.error_ms",
                Any::Float(latency.error.as_millis_f64()),
            );
        }
        let times = [
            ("brokerscope.queued_ms", flow.queued_for()),
            ("brokerscope.responder_ms", flow.in_responder_for()),
        ];
        for (key, time) in times.into_iter().filter_map(|(key, time)| Some((key, time?))) {
            span.attribute(field::ATTRIBUTES, key, Any::Float(time.as_millis_f64()));
        }
        if flow.redeliveries > 0 {
            let count = Any::Integer(flow.redeliveries.into());
            span.attribute(field::ATTRIBUTES, "brokerscope.redeliveries", count);
        }
        if let Some(producer) = &flow.producer {
            text(span, "brokerscope.producer", producer);
        }
        if let Some(consumer) = flow.consumer() {
            text(span, "brokerscope.consumer", consumer);
        }
        if let Some(ratio) = self.coverage {
            span.attribute(field::ATTRIBUTES, "brokerscope.coverage.ratio", Any::Float(ratio));
        }
    }
}
