//! Reads the fields of a call from a message, for every broker and source.
//!
//! With no convention, a message's ids are the protocol's own correlation id and the headers that
//! routes name in `correlation_header`. A reply may echo any of them, or the request's message id.
//! A convention that names its own ids replaces those of the protocol.
//!
//! A reply is judged by the convention of its request, but is read before it is paired, and its
//! body is not kept. So each convention that has something to say about a reply adds a
//! [`Reading`](crate::model::call::Reading), and the tracker takes the one that it needs. To keep
//! that cheap, a reply's JSON is parsed only for a convention that is in use on the broker.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use smallvec::SmallVec;

use super::calls::{Context, Convention, Reader, built_in};
use super::trace_headers;
use super::view::{Broker, MessageView, ViewedId};
use crate::model::TimeDelta;
use crate::model::call::Role;
use crate::model::event::{CallFields, JoinKey};
use crate::model::flow::{MatchedBy, ReplyTo};
use crate::model::ids::hash;
use crate::model::route::RouteRules;

/// Clones share their settings, so that a reload of the routes reaches every decoder.
#[derive(Clone, Debug)]
pub struct Interpreter(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    settings: RwLock<Settings>,
    /// By first byte, whether some header in [`Settings::copied_headers`] starts with it. This
    /// saves taking the lock for each header.
    first_bytes: [AtomicBool; 256],
    copies_bodies: AtomicBool,
}

#[derive(Debug, Default)]
struct Settings {
    rules: RouteRules,
    /// The headers that routes name.
    id_headers: Vec<String>,
    reply_headers: Vec<String>,
    /// The headers that are read on Artemis, whose view holds copies of only those.
    copied_headers: Vec<String>,
    /// The conventions for each [`Broker`], the user's first.
    conventions: [Vec<Entry>; 3],
    has_route_conventions: bool,
}

#[derive(Debug)]
struct Entry {
    convention: Arc<Convention>,
    /// The convention is configured, or a request of it has been seen.
    is_in_use: AtomicBool,
}

impl Settings {
    fn new(rules: &RouteRules) -> Self {
        let named = || rules.declared.iter().filter_map(|rule| rule.convention.as_ref());
        let entries = |broker| {
            let own = rules.conventions.iter().map(|convention| (convention, true));
            // A user's convention replaces the built-in one of its name.
            let others = built_in()
                .iter()
                .filter(|it| rules.conventions.iter().all(|own| own.name != it.name))
                .map(|it| (it, named().any(|name| *name == it.name)));
            let applying = own.chain(others).filter(|(it, _)| it.applies_to(broker));
            let entry = |(convention, is_in_use): (&Arc<Convention>, bool)| Entry {
                convention: convention.clone(),
                is_in_use: is_in_use.into(),
            };
            applying.map(entry).collect::<Vec<Entry>>()
        };
        let conventions = [Broker::Artemis, Broker::RabbitMq, Broker::Kafka].map(entries);
        let id_headers = rules.correlation_headers();
        let of_artemis = conventions[Broker::Artemis as usize].iter();
        let of_artemis = of_artemis.flat_map(|it| it.convention.headers()).map(str::to_owned);
        Self {
            rules: rules.clone(),
            copied_headers: of_artemis.chain(id_headers.clone()).collect(),
            id_headers,
            reply_headers: rules.declared.iter().filter_map(|it| it.reply_header.clone()).collect(),
            conventions,
            has_route_conventions: named().next().is_some(),
        }
    }

    fn conventions(&self, broker: Broker) -> impl Iterator<Item = &Convention> {
        self.conventions[broker as usize].iter().map(|entry| &*entry.convention)
    }

    /// The convention of a request, and the reader that has recognised it.
    fn recognise<'a, M: MessageView>(
        &'a self,
        context: &'a Context<'a, M>,
    ) -> Option<(&'a Entry, Reader<'a, M>)> {
        let rule = self.has_route_conventions.then(|| self.rules.rule_for(context.address));
        let named = rule.flatten().and_then(|rule| rule.convention.as_ref());
        self.conventions[M::BROKER as usize].iter().find_map(|entry| {
            let convention = &*entry.convention;
            let reader = Reader::new(context, Some(&convention.request_pointers));
            let applies = match named {
                Some(name) => *name == convention.name,
                None => reader.holds(&convention.request.when),
            };
            applies.then_some((entry, reader))
        })
    }

    /// Adds each convention's reading of the message as a reply. Returns the ids that conventions
    /// find in it, and whether `own`, the message's convention as a request, recognises a reply.
    fn read_as_reply<M: MessageView>(
        &self,
        context: &Context<M>,
        own: Option<&Convention>,
        call: &mut CallFields,
    ) -> (SmallVec<[ViewedId; 1]>, bool) {
        let mut ids = SmallVec::<[ViewedId; 1]>::new();
        let mut is_own_reply = false;
        let mut last_ids = None;
        for Entry { convention, is_in_use } in &self.conventions[M::BROKER as usize] {
            let keys = &convention.reply;
            let has_reading = keys.has_reading();
            if !has_reading && keys.id.is_empty() {
                continue;
            }
            let pointers = is_in_use.load(Ordering::Relaxed).then_some(&*convention.reply_pointers);
            let reader = Reader::new(context, pointers);
            if !keys.when.is_empty() && !reader.holds(&keys.when) {
                continue;
            }
            // Spring and NestJS share a header, which is worth reading only once.
            let is_read = last_ids.replace(&keys.id) == Some(&keys.id) && !keys.when.is_empty();
            let id = if is_read { None } else { reader.id(&keys.id) };
            is_own_reply |= own.is_some_and(|own| std::ptr::eq(own, &**convention))
                && (id.is_some() || !keys.when.is_empty());
            if keys.when.is_empty() && id.is_some() && ids.is_empty() {
                // Nothing shows that this reply is the convention's, so its own id counts too.
                ids.push(context.correlation_id.clone());
            }
            ids.extend(id);
            if has_reading {
                call.readings.extend(convention.reading(&reader));
            }
        }
        (ids, is_own_reply)
    }

    /// The reply address in a header that a route names, where the protocol has no field for one.
    fn reply_to_in_header<M: MessageView>(&self, message: &M) -> Option<ReplyTo> {
        let mut names = self.reply_headers.iter().filter(|_| !M::BROKER.has_call_fields());
        names.find_map(|name| message.reply_address(message.headers().get(name)?.bytes()?))
    }

    /// The ids in the headers that routes name. Each joins only with the same header.
    fn route_ids<M: MessageView>(&self, message: &M) -> SmallVec<[ViewedId; 1]> {
        let id = |name: &String| message.id_in_header(name, hash(0, name.as_bytes()));
        self.id_headers.iter().filter_map(id).collect()
    }
}

impl Default for Interpreter {
    fn default() -> Self {
        Self::new(&RouteRules::default())
    }
}

impl Interpreter {
    pub fn new(rules: &RouteRules) -> Self {
        let interpreter = Self(Arc::new(Shared {
            settings: RwLock::default(),
            first_bytes: std::array::from_fn(|_| false.into()),
            copies_bodies: false.into(),
        }));
        interpreter.set_rules(rules);
        interpreter
    }

    pub fn set_rules(&self, rules: &RouteRules) {
        let fresh = Settings::new(rules);
        for (byte, is_first) in (0..=u8::MAX).zip(&self.0.first_bytes) {
            let is_read = trace_headers::may_start_with(byte)
                || fresh.copied_headers.iter().any(|name| name.as_bytes().first() == Some(&byte));
            is_first.store(is_read, Ordering::Relaxed);
        }
        let mut own = rules.conventions.iter();
        let copies_bodies = own.any(|it| it.applies_to(Broker::Artemis) && it.reads_body());
        self.0.copies_bodies.store(copies_bodies, Ordering::Relaxed);

        let mut settings = self.0.settings.write().unwrap_or_else(PoisonError::into_inner);
        // The replies to requests that are still open must go on being read.
        let used = settings.conventions.iter().flatten();
        for old in used.filter(|old| old.is_in_use.load(Ordering::Relaxed)) {
            let all = fresh.conventions.iter().flatten();
            for new in all.filter(|new| Arc::ptr_eq(&new.convention, &old.convention)) {
                new.is_in_use.store(true, Ordering::Relaxed);
            }
        }
        *settings = fresh;
    }

    fn settings(&self) -> RwLockReadGuard<'_, Settings> {
        self.0.settings.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// A quick test on a header's first byte, for a codec to which decoding a name is costly.
    pub fn may_read(&self, first_byte: u8) -> bool {
        self.0.first_bytes[usize::from(first_byte)].load(Ordering::Relaxed)
    }

    /// Whether a header is read on Artemis, so that its view must keep a copy.
    pub fn reads(&self, name: &str) -> bool {
        trace_headers::is_trace_header(name)
            || self.settings().copied_headers.iter().any(|known| known == name)
    }

    /// Whether a user's convention reads bodies on Artemis. The built-in ones read only the bodies
    /// of object messages there.
    pub fn reads_bodies(&self) -> bool {
        self.0.copies_bodies.load(Ordering::Relaxed)
    }

    /// Whether a header holds an id on Artemis.
    pub fn correlates_by(&self, name: &str) -> bool {
        let settings = self.settings();
        settings.id_headers.iter().any(|known| known == name)
            || settings.conventions(Broker::Artemis).any(|it| it.id_headers().any(|id| id == name))
    }

    /// Whether some route correlates by a header that no convention for Kafka uses.
    pub fn has_custom_correlation(&self) -> bool {
        let settings = self.settings();
        let is_known = |name: &str| {
            settings.conventions(Broker::Kafka).any(|it| it.id_headers().any(|id| id == name))
        };
        settings.id_headers.iter().any(|name| !is_known(name))
    }

    /// Whether [`Self::read`] can give different results for different addresses, beyond naming the
    /// address as the operation.
    pub fn has_route_conventions(&self) -> bool {
        self.settings().has_route_conventions
    }

    /// The hash of the first id header that a message has, or 0. Flow ids are derived from it, so
    /// the order of the headers must stay as it is: the routes' own, then the conventions'.
    pub fn first_id_hash<M: MessageView>(&self, message: &M) -> u64 {
        let settings = self.settings();
        let known = || settings.conventions(M::BROKER).flat_map(Convention::id_headers);
        let own = settings.id_headers.iter().map(String::as_str);
        let mut names = own.filter(|name| *name != "kafka_correlationId").chain(known());
        let id = |name| message.headers().get(name)?.bytes().filter(|id| !id.is_empty());
        names.find_map(id).map_or(0, |id| hash(0, id))
    }

    /// Reads a message that was sent to `address`.
    pub fn read<M: MessageView>(&self, message: &M, address: &str) -> CallFields {
        let settings = self.settings();
        let protocol_id = message.correlation_id();
        let protocol_reply_to = message.reply_to();
        let context = Context {
            message,
            address,
            correlation_id: &protocol_id,
            reply_to: protocol_reply_to.as_ref(),
        };
        let route_ids = settings.route_ids(message);
        let mut call =
            CallFields { trace: trace_headers::read(message.headers()), ..CallFields::default() };

        let request = settings.recognise(&context);
        let convention = request.as_ref().map(|(entry, _)| &*entry.convention);
        let reader = request.as_ref().map(|(_, reader)| reader).zip(convention);
        if reader.is_some_and(|(reader, it)| reader.holds(&it.request.one_way)) {
            return CallFields { role: Role::OneWay, ..CallFields::default() };
        }
        call.reply_to = match reader.filter(|(_, it)| !it.request.reply_to.is_empty()) {
            Some((reader, it)) => reader.reply_address(&it.request.reply_to),
            None => protocol_reply_to.clone(),
        };
        call.reply_to = call.reply_to.take().or_else(|| settings.reply_to_in_header(message));
        let is_to_itself = call.reply_to.as_ref().map(|reply_to| *reply_to.address == *address);

        // In a conversation a request is a reply too, but only its id matters then.
        let request_id = reader.and_then(|(reader, it)| reader.id(&it.request.id));
        let has_own_ids = convention.is_some_and(|it| !it.reply.id.is_empty());
        let (mut ids, is_own_reply) = match is_to_itself {
            Some(false) if !has_own_ids && M::BROKER.has_call_fields() => Default::default(),
            _ => settings.read_as_reply(&context, convention, &mut call),
        };
        let is_declared = || {
            let rule = settings.rules.rule_for(address);
            !M::BROKER.has_call_fields() && rule.is_some_and(|it| it.request.literal().is_some())
        };
        if is_own_reply && convention.is_some_and(|it| it.reply.is_never_request) {
            call.reply_to = None;
        } else if call.reply_to.is_some()
            && ((has_own_ids && request_id.is_some() && !is_own_reply)
                || (is_to_itself == Some(true) && is_declared()))
        {
            call.role = Role::Request;
        }
        if ids.is_empty() {
            call.echoes.extend(message.echoed_broker_id());
            ids.push(protocol_id.clone());
        }
        let all_ids = || ids.iter().chain(&route_ids);
        call.correlation_id = all_ids().find_map(|id| id.shown.clone());
        for hash in all_ids().flat_map(|id| &id.hashes) {
            if !call.echoes.contains(hash) {
                call.echoes.push(*hash);
            }
        }

        let has_id = !call.echoes.is_empty();
        call.reply_to =
            call.reply_to.take().or_else(|| message.implied_reply_to().filter(|_| has_id));
        if call.reply_to.is_none() {
            return call;
        }

        let own_id = message.message_id(has_id);
        call.has_hidden_id = message.has_hidden_id();
        call.time_to_live = message.time_to_live();
        match request_id.zip(convention) {
            Some((id, convention)) if convention.quotes_message_id() => {
                add_keys(&mut call, &id, MatchedBy::MessageId);
            }
            Some((id, _)) => {
                add_keys(&mut call, &id, MatchedBy::CorrelationId);
                call.correlation_id = id.shown;
            }
            None => {
                add_keys(&mut call, &own_id, MatchedBy::MessageId);
                for id in &ids {
                    add_keys(&mut call, id, MatchedBy::CorrelationId);
                }
            }
        }
        for id in &route_ids {
            add_keys(&mut call, id, MatchedBy::Header);
        }
        call.message_id = own_id.shown;

        if let Some((Entry { convention, is_in_use }, reader)) = &request {
            is_in_use.store(true, Ordering::Relaxed);
            let keys = &convention.request;
            if let Some(id) = reader.id(&keys.shown_id) {
                call.correlation_id = id.shown;
            }
            if let Some(sources) = &keys.timeout {
                call.time_to_live = reader.timeout(sources);
            }
            call.request = Some(Box::new(convention.request_details(reader)));
        }
        call.time_to_live = call.time_to_live.filter(|length| *length > TimeDelta::ZERO);
        call
    }
}

fn add_keys(call: &mut CallFields, id: &ViewedId, kind: MatchedBy) {
    for &hash in &id.hashes {
        if call.answers_to.iter().all(|known| known.hash != hash) {
            call.answers_to.push(JoinKey { hash, kind });
        }
    }
}

impl PartialEq for Interpreter {
    fn eq(&self, other: &Self) -> bool {
        let rules = |interpreter: &Self| interpreter.settings().rules.clone();
        rules(self) == rules(other)
    }
}
