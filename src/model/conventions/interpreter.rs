//! Reads the fields of a call from a message, for every broker and source.
//!
//! A message's ids are, in this order: the protocol's own correlation id, the headers that routes
//! name in `correlation_header`, and the headers of a known framework. A reply may echo any of
//! them, or the request's message id. Ids from a route's header join only with the same header.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use smallvec::SmallVec;

use super::trace_headers;
use super::view::{MessageView, ViewedId};
use crate::model::TimeDelta;
use crate::model::event::{CallFields, JoinKey};
use crate::model::flow::{MatchedBy, ReplyTo};
use crate::model::ids::hash;
use crate::model::route::RouteRules;

/// The headers in which a framework carries a call, over a protocol that has no fields for one.
struct CallHeaders {
    correlation_id: &'static str,
    reply_to: &'static str,
}

/// The known frameworks: so far only Spring Kafka.
const FRAMEWORKS: [CallHeaders; 1] =
    [CallHeaders { correlation_id: "kafka_correlationId", reply_to: "kafka_replyTopic" }];

/// Clones share their settings, so that a reload of the routes reaches every decoder.
#[derive(Clone, Debug, Default)]
pub struct Interpreter(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    headers: RwLock<RouteHeaders>,
    /// Saves taking the lock for each message, in the usual case that routes name no header.
    has_route_headers: AtomicBool,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct RouteHeaders {
    correlation_ids: Vec<String>,
    reply_addresses: Vec<String>,
}

impl Interpreter {
    pub fn new(rules: &RouteRules) -> Self {
        let interpreter = Self::default();
        interpreter.set_rules(rules);
        interpreter
    }

    pub fn set_rules(&self, rules: &RouteRules) {
        let mut headers = self.0.headers.write().unwrap_or_else(PoisonError::into_inner);
        *headers = RouteHeaders {
            correlation_ids: rules.correlation_headers(),
            reply_addresses: rules.0.iter().filter_map(|rule| rule.reply_header.clone()).collect(),
        };
        self.0.has_route_headers.store(*headers != RouteHeaders::default(), Ordering::Relaxed);
    }

    fn route_headers(&self) -> Option<RwLockReadGuard<'_, RouteHeaders>> {
        let has_any = self.0.has_route_headers.load(Ordering::Relaxed);
        has_any.then(|| self.0.headers.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// A quick test on a header's first byte, for a codec to which decoding a name is costly.
    pub fn may_read(&self, first_byte: u8) -> bool {
        trace_headers::may_start_with(first_byte)
            || self.0.has_route_headers.load(Ordering::Relaxed)
    }

    /// Whether a header is read, so that a codec that copies headers must keep this one.
    pub fn reads(&self, name: &str) -> bool {
        trace_headers::is_trace_header(name) || self.correlates_by(name)
    }

    pub fn correlates_by(&self, name: &str) -> bool {
        self.route_headers().is_some_and(|it| it.correlation_ids.iter().any(|known| known == name))
    }

    /// Whether some route correlates by a header that no known framework uses.
    pub fn has_custom_correlation(&self) -> bool {
        let is_custom = |name: &String| FRAMEWORKS.iter().all(|it| it.correlation_id != name);
        self.route_headers().is_some_and(|it| it.correlation_ids.iter().any(is_custom))
    }

    pub fn read<M: MessageView>(&self, message: &M) -> CallFields {
        let mut call = CallFields::default();
        let mut correlation_keys = SmallVec::<[JoinKey; 4]>::new();
        self.for_each_id(message, |id, kind| {
            correlation_keys.extend(id.hashes.into_iter().map(|hash| JoinKey { hash, kind }));
            call.correlation_id = call.correlation_id.take().or(id.shown);
        });
        call.echoes.extend(message.echoed_broker_id());
        call.echoes.extend(correlation_keys.iter().map(|key| key.hash));
        call.trace = trace_headers::read(message.headers());

        let has_correlation_id = !correlation_keys.is_empty();
        call.reply_to = self.reply_to(message, has_correlation_id);
        if call.reply_to.is_none() {
            return call;
        }
        let ViewedId { shown, hashes } = message.message_id(has_correlation_id);
        let id_keys = hashes.into_iter().map(|hash| JoinKey { hash, kind: MatchedBy::MessageId });
        for key in id_keys.chain(correlation_keys) {
            if call.answers_to.iter().all(|known| known.hash != key.hash) {
                call.answers_to.push(key);
            }
        }
        call.message_id = shown;
        call.has_hidden_id = message.has_hidden_id();
        call.time_to_live = message.time_to_live().filter(|length| *length > TimeDelta::ZERO);
        call
    }

    /// The value of a message's first id header, in a protocol that has no field for an id.
    pub fn first_id<'a, M: MessageView>(&self, message: &'a M) -> Option<&'a [u8]> {
        let mut first = None;
        self.for_each_id_header::<M>(|name, _| {
            let id = message.headers().get(name).and_then(|value| value.bytes());
            first = first.or(id.filter(|id| !id.is_empty()));
        });
        first
    }

    fn for_each_id<M: MessageView>(&self, message: &M, mut take: impl FnMut(ViewedId, MatchedBy)) {
        take(message.correlation_id(), MatchedBy::CorrelationId);
        self.for_each_id_header::<M>(|name, kind| {
            let scope = if kind == MatchedBy::Header { hash(0, name.as_bytes()) } else { 0 };
            if let Some(id) = message.id_in_header(name, scope) {
                take(id, kind);
            }
        });
    }

    fn for_each_id_header<M: MessageView>(&self, mut take: impl FnMut(&str, MatchedBy)) {
        let frameworks = frameworks::<M>();
        for name in self.route_headers().iter().flat_map(|headers| &headers.correlation_ids) {
            if frameworks.iter().all(|framework| framework.correlation_id != name) {
                take(name, MatchedBy::Header);
            }
        }
        for framework in frameworks {
            take(framework.correlation_id, MatchedBy::CorrelationId);
        }
    }

    fn reply_to<M: MessageView>(&self, message: &M, has_correlation_id: bool) -> Option<ReplyTo> {
        if M::HAS_CALL_FIELDS {
            return message.reply_to();
        }
        let route_headers = self.route_headers();
        let of_routes = route_headers.iter().flat_map(|it| &it.reply_addresses).map(String::as_str);
        let mut names = of_routes.chain(FRAMEWORKS.iter().map(|framework| framework.reply_to));
        let named = names.find_map(|name| message.reply_to_in_header(name));
        named.or_else(|| message.implied_reply_to().filter(|_| has_correlation_id))
    }
}

fn frameworks<M: MessageView>() -> &'static [CallHeaders] {
    if M::HAS_CALL_FIELDS { &[] } else { &FRAMEWORKS }
}

impl PartialEq for Interpreter {
    fn eq(&self, other: &Self) -> bool {
        let headers = |interpreter: &Self| interpreter.route_headers().as_deref().cloned();
        headers(self) == headers(other)
    }
}
