//! Turns the messages on the wire into observations.
//!
//! A publish names an exchange, and no queue. It is reported at once if the known bindings lead to
//! one queue, or if it is no part of a call. Otherwise it is held: each delivery shows one of its
//! queues, and bindings that are read after the publish show the rest. So a request is never called
//! unrouted, or undelivered on a branch, by bindings that are out of date.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashSet;
use smallvec::SmallVec;

use super::bindings::{self, Bindings, Queues, Route};
use super::content::{self, Content, MANAGEMENT, with_content};
use super::survey;
use crate::brokers::rabbitmq::capture::decoder::{Decoder, QueueContext, Record};
use crate::brokers::rabbitmq::capture::services;
use crate::brokers::rabbitmq::names;
use crate::brokers::rabbitmq::stats::{Listing, StatsReader};
use crate::brokers::rabbitmq::view::{self, DIRECT_REPLY_PREFIX, IDENTIFYING_BYTES};
use crate::brokers::recent::Recent;
use crate::config::{BrokerConfig, Live};
use crate::lock;
use crate::model::capture::profile::SourceProfile;
use crate::model::conventions::body::{MAX_BODY, may_be_readable};
use crate::model::conventions::dead_letters::Declared;
use crate::model::conventions::direct_reply;
use crate::model::event::{MessageRef, Stage};
use crate::model::ids::hash;
use crate::model::route::RouteRules;
use crate::model::{BrokerMessageKey, MessageEvent, Name, Observation, TimeDelta, Timestamp};
use crate::protocols::traffic::action::{Format, Login, Message};
use crate::protocols::traffic::framer::BodyLimit;
use crate::wire::translator::{Output, Passage, Translator};

/// Most held publishes are delivered within this time, and need no call to the broker.
const DELIVERY_TIME: TimeDelta = TimeDelta::millis(200);
const LONGEST_HOLD: TimeDelta = TimeDelta::seconds(3);
const MAX_HELD: usize = 12 << 20;

/// A publish whose queues are not all known yet.
struct Held {
    message: Message<'static>,
    passage: Passage,
    identity: u64,
    /// The queues that it has been reported on.
    reported: Queues,
}

/// The adapter's knowledge of queues, as of the last poll.
struct Context {
    stats: Arc<StatsReader>,
    listing: Arc<Listing>,
    dead_letter_queues: Arc<HashSet<Name>>,
}

pub struct RabbitTranslator {
    decoder: Decoder,
    context: Context,
    bindings: Arc<Bindings>,
    rules: Live<RouteRules>,
    /// A user's convention may read a body of any format.
    reads_any_body: bool,
    /// The messages whose delivery will show nothing that their publish did not, by identity and queue.
    undelivered: Recent<MessageRef>,
    /// In the order of their arrival.
    held: BTreeMap<u64, Held>,
    /// The identity and the key in `held` of each held publish.
    held_identities: BTreeSet<(u64, u64)>,
    held_size: usize,
    next_held: u64,
}

impl RabbitTranslator {
    pub fn new(
        config: &BrokerConfig,
        stats: Arc<StatsReader>,
        bindings: Arc<Bindings>,
        is_alone: bool,
    ) -> Self {
        // Another node's agent must give a delivery the identity that its publish got here.
        let salt = if is_alone { uuid::Uuid::new_v4().as_u64_pair().0 } else { 0 };
        let mut translator = Self {
            decoder: Decoder::new(SourceProfile::WIRE, config.interpreter.clone(), true, salt),
            context: Context { stats, listing: Arc::default(), dead_letter_queues: Arc::default() },
            bindings,
            rules: config.routes.clone(),
            reads_any_body: false,
            undelivered: Recent::default(),
            held: BTreeMap::new(),
            held_identities: BTreeSet::new(),
            held_size: 0,
            next_held: 0,
        };
        translator.refresh();
        translator
    }

    fn refresh(&mut self) {
        let Context { stats, listing, dead_letter_queues } = &mut self.context;
        *listing = stats.listing().unwrap_or_else(|| listing.clone());
        *dead_letter_queues = stats.discovery.queues();
        self.reads_any_body = self.rules.get().conventions.iter().any(|it| it.reads_body());
    }

    /// Reports a message on `queues`. For a request, returns it as it is on the first of them.
    fn report(
        &mut self,
        content: &Content,
        passage: &Passage,
        queues: &[Name],
        has_all_queues: bool,
        output: &mut Output,
    ) -> Option<MessageRef> {
        let properties = content.properties;
        let sender = view::sender(&properties).filter(|_| passage.is_publish());
        // A dead letter has the reply address that the broker completed, and so another identity.
        let is_direct = properties.reply_to.is_some_and(|it| direct_reply::as_published(it) != it);
        let stored_identity =
            is_direct.then(|| self.decoder.salted(content.stored_identity(), &properties));
        let stamp = |event: &mut MessageEvent| {
            passage.stamp(event);
            event.broker_id =
                stored_identity.map(|it| BrokerMessageKey(hash(it, event.address.as_bytes())));
            if let Some(peer) = event.peer.as_mut().filter(|_| sender.is_some()) {
                peer.service.clone_from(&sender);
            }
        };
        let (exchange, key) = content.route.unwrap_or_default();
        let record = Record {
            properties,
            identity: self.decoder.salted(content.identity(), &properties),
            exchange,
            key,
            queues: &SmallVec::<[&str; 2]>::from_iter(queues.iter().map(|queue| &**queue)),
            has_all_queues,
            is_redelivery: passage.redeliveries.map(|count| count > 0),
            at: passage.at,
            stamp: &stamp,
        };
        if passage.is_publish() {
            queues
                .iter()
                .filter(|it| !it.starts_with(DIRECT_REPLY_PREFIX))
                .for_each(|it| output.count(it));
        }
        let known = output.observations.len();
        self.decoder.read(&record, &mut self.context, &mut output.observations);
        let [Observation::Message(event), others @ ..] = &output.observations[known..] else {
            return None;
        };
        let is_plain = event.stage == Stage::Published
            && content.is_amqp091
            && others.is_empty()
            && event.identity == record.identity
            && !properties.reply_to.is_some_and(direct_reply::is_incomplete);
        if is_plain && queues == std::slice::from_ref(&event.address) {
            let key = hash(event.identity, event.address.as_bytes());
            self.undelivered.insert(key, event.reference());
        }
        event.asks_for_reply().map(|_| event.reference())
    }

    fn read_publish(
        &mut self,
        message: &Message,
        content: &Content,
        passage: &Passage,
        output: &mut Output,
    ) -> Option<MessageRef> {
        let Some((exchange, key)) = content.route else {
            output.miss(passage.at);
            return None;
        };
        let properties = &content.properties;
        if exchange.is_empty() {
            if key == MANAGEMENT {
                self.bindings.note_change(None, passage.at);
                return None;
            }
            let queues: Queues =
                bindings::keys(key, properties.headers).into_iter().map(Name::from).collect();
            return self.report(content, passage, &queues, true, output);
        }
        if let Route::Known { queues, .. } =
            self.bindings.route(exchange, key, properties.headers, passage.at)
            && (queues.len() == 1
                || (properties.reply_to.is_none() && properties.correlation_id.is_none()))
        {
            return self.report(content, passage, &queues, false, output);
        }

        let identity = content.identity();
        self.held_size += message.size();
        self.next_held += 1;
        self.held_identities.insert((identity, self.next_held));
        let held = Held {
            message: message.to_static(),
            passage: passage.clone(),
            identity,
            reported: Queues::new(),
        };
        self.held.insert(self.next_held, held);
        while self.held_size > MAX_HELD
            && let Some(&oldest) = self.held.keys().next()
        {
            self.resolve(oldest, true, output);
        }
        None
    }

    fn read_delivery(
        &mut self,
        message: &Message,
        content: &Content,
        passage: &Passage,
        output: &mut Output,
    ) -> Option<MessageRef> {
        let Some(queue) = self.queue_of(message, content, passage) else {
            output.miss(passage.at);
            return None;
        };
        // A stream delivers the same message to each reader, and again at each replay.
        if &*queue == MANAGEMENT || names::is_internal(&queue) || self.context.is_stream(&queue) {
            return None;
        }
        if !self.held.is_empty() && passage.redeliveries == Some(0) {
            self.report_held_on(content.identity(), &queue, output);
        }
        let identity = self.decoder.salted(content.identity(), &content.properties);
        match self.undelivered.remove(hash(identity, queue.as_bytes())) {
            Some(published) if content.is_amqp091 && passage.redeliveries == Some(0) => {
                self.decoder.note_first_delivery(identity, &queue);
                output.deliver(published, passage)
            }
            _ => self.report(content, passage, &[queue], false, output),
        }
    }

    fn queue_of(&self, message: &Message, content: &Content, passage: &Passage) -> Option<Name> {
        match (content.route, &passage.link) {
            (Some(("", key)), _) if key.starts_with(DIRECT_REPLY_PREFIX) => Some(key.into()),
            (_, Some(queue)) if message.format != Format::Amqp10 => Some(queue.clone()),
            (_, Some(source)) => Some(content::route_of(source, None).1.into()),
            // The consumer is older than the capture, and has not been listed yet.
            (Some(("", key)), None) => Some(key.into()),
            (Some((exchange, key)), None) => self.sole_queue(exchange, key, content, passage.at),
            (None, None) => None,
        }
    }

    fn sole_queue(
        &self,
        exchange: &str,
        key: &str,
        content: &Content,
        at: Timestamp,
    ) -> Option<Name> {
        match self.bindings.route(exchange, key, content.properties.headers, at) {
            Route::Known { mut queues, .. } if queues.len() == 1 => queues.pop(),
            _ => None,
        }
    }

    /// Reports the held publish that a delivery from `queue` belongs to, if there is one.
    fn report_held_on(&mut self, identity: u64, queue: &Name, output: &mut Output) {
        let mut numbers =
            self.held_identities.range((identity, 0)..=(identity, u64::MAX)).map(|it| it.1);
        let Some(number) = numbers.find(|it| !self.held[it].reported.contains(queue)) else {
            return;
        };
        let Some(mut held) = self.held.remove(&number) else { return };
        held.reported.push(queue.clone());
        let is_done = with_content(&held.message, held.passage.link.as_deref(), |content| {
            self.report(&content, &held.passage, std::slice::from_ref(queue), false, output);
            let (exchange, key) = content.route.unwrap_or_default();
            match self.bindings.route(exchange, key, content.properties.headers, held.passage.at) {
                Route::Known { queues, .. } => queues.iter().all(|it| held.reported.contains(it)),
                route => route == Route::Unpredictable,
            }
        });
        self.put_back(number, held, is_done != Some(false));
    }

    /// Reports a held publish on its other queues, if those are known by now or there is no more time.
    fn resolve(&mut self, number: u64, is_overdue: bool, output: &mut Output) {
        let Some(held) = self.held.remove(&number) else { return };
        let Held { message, passage, reported, .. } = &held;
        let is_done = with_content(message, passage.link.as_deref(), |content| {
            let (exchange, key) = content.route.unwrap_or_default();
            let properties = &content.properties;
            match self.bindings.fresh_route(exchange, key, properties.headers, passage.at) {
                Route::Known { mut queues, as_of } if as_of >= passage.at => {
                    queues.retain(|queue| !reported.contains(queue));
                    if reported.is_empty() || !queues.is_empty() {
                        self.report(&content, passage, &queues, reported.is_empty(), output);
                    }
                }
                _ if !is_overdue => return false,
                // A request makes its flow when it is delivered, but a reply may go unseen.
                _ if reported.is_empty()
                    && properties.reply_to.is_none()
                    && properties.correlation_id.is_some() =>
                {
                    output.miss(passage.at);
                }
                _ => {}
            }
            true
        });
        self.put_back(number, held, is_done != Some(false));
    }

    fn put_back(&mut self, number: u64, held: Held, is_done: bool) {
        if is_done {
            self.held_size -= held.message.size();
            self.held_identities.remove(&(held.identity, number));
        } else {
            self.held.insert(number, held);
        }
    }
}

impl Translator for RabbitTranslator {
    fn body_limit(&self) -> BodyLimit {
        match self.reads_any_body {
            true => BodyLimit(|_| MAX_BODY),
            false => {
                BodyLimit(|start| if may_be_readable(start) { MAX_BODY } else { IDENTIFYING_BYTES })
            }
        }
    }

    fn is_irrelevant(&self, login: &Login) -> bool {
        survey::is_irrelevant(login, &self.context.stats.management.vhost)
    }

    /// An AMQP 1.0 client that has no name has a made-up container id.
    fn service(&self, login: &Login) -> Option<Name> {
        let name = login
            .name
            .as_deref()
            .filter(|name| !name.starts_with("ID:") && !crate::model::ids::is_uuid(name));
        services::service(name?)
    }

    fn fingerprint(&self, message: &Message) -> Option<u64> {
        with_content(message, None, |content| content.identity())
    }

    fn read(
        &mut self,
        message: &Message,
        passage: &Passage,
        output: &mut Output,
    ) -> Option<MessageRef> {
        let target = passage.link.as_deref().filter(|_| passage.is_publish());
        let read = with_content(message, target, |content| match passage.is_publish() {
            true => self.read_publish(message, &content, passage, output),
            false => self.read_delivery(message, &content, passage, output),
        });
        if read.is_none() {
            output.miss(passage.at);
        }
        read?
    }

    fn dead_letter_queue(&self, queue: &str, routing_key: Option<&str>) -> Option<Name> {
        let route = self.context.listing.dead_letter_routes.get(queue)?;
        let key = route.routing_key.as_deref().or(routing_key).unwrap_or(queue);
        if route.exchange.is_empty() {
            return self.context.dead_letter_queues.get(key).cloned();
        }
        match self.bindings.route(&route.exchange, key, None, crate::clock::now()) {
            Route::Known { queues, .. } => {
                queues.into_iter().find(|it| self.context.is_dead_letter_queue(it))
            }
            _ => None,
        }
    }

    fn note_rebind(&mut self, exchange: &str, at: Timestamp) {
        self.bindings.note_change(Some(exchange), at);
    }

    fn poll(&mut self, now: Timestamp, output: &mut Output) -> Option<Timestamp> {
        self.refresh();
        let waiting = self.held.iter().map(|(number, held)| (*number, now - held.passage.at));
        for (number, age) in Vec::from_iter(waiting.take_while(|(_, age)| *age > DELIVERY_TIME)) {
            self.resolve(number, age > LONGEST_HOLD, output);
        }
        self.held.values().next().map(|held| held.passage.at)
    }
}

impl QueueContext for Context {
    fn count_publish(&mut self, queue: &Name, at: Timestamp) {
        lock(&self.stats.monotonic_totals).add_traced(queue, at);
    }

    fn is_dead_letter_queue(&self, queue: &str) -> bool {
        self.dead_letter_queues.contains(queue)
    }

    fn dead_letter_conventions(&self) -> &[Declared] {
        &self.stats.discovery.declared
    }

    fn is_stream(&self, queue: &str) -> bool {
        self.listing.streams.contains_key(queue)
    }
}
