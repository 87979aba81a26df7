//! Turns the messages on the wire into observations.
//!
//! A delivery is reported under the address and the identity of its publish, so a wildcard, a divert
//! or a change of protocol makes no second flow. A message that a bridge brings from another node has
//! been reported there, and is only remembered here for its delivery.

use std::sync::Arc;

use super::content::{Content, core_identity};
use super::undelivered::{Published, Undelivered};
use crate::brokers::amqp10::CLIENT_ID_PREFIX;
use crate::brokers::artemis::address_settings::AddressSettings;
use crate::brokers::artemis::connection::Connection;
use crate::brokers::artemis::naming::Naming;
use crate::brokers::artemis::service_name::service_name;
use crate::brokers::artemis::stats::INTERNAL_PREFIXES;
use crate::brokers::artemis::view::{EventContext, bare_address, message_key};
use crate::model::capture::profile::SourceProfile;
use crate::model::capture::wildcards::is_wildcard;
use crate::model::conventions::Interpreter;
use crate::model::conventions::body::MAX_BODY;
use crate::model::event::{JoinKey, MessageRef};
use crate::model::flow::MatchedBy;
use crate::model::ids::{is_generated_name, mix};
use crate::model::{MessageEvent, Name, Timestamp};
use crate::protocols::core::message::OBJECT_START;
use crate::protocols::traffic::action::{Format, Login, Message};
use crate::protocols::traffic::framer::BodyLimit;
use crate::wire::translator::{Output, Passage, Translator};

/// What a responder leaves before a name when it sends to a reply address as that was written.
const SCHEMES: [&str; 4] = ["queue://", "topic://", "temp-queue://", "temp-topic://"];

pub struct ArtemisTranslator {
    interpreter: Interpreter,
    connection: Arc<Connection>,
    settings: Arc<AddressSettings>,
    naming: Arc<Naming>,
    node_hash: u64,
    notification_address: String,
    undelivered: Undelivered,
    /// The identity of the last message that had no unique id. It starts at random.
    last_made_up: u64,
}

impl ArtemisTranslator {
    pub fn new(
        interpreter: Interpreter,
        connection: Arc<Connection>,
        settings: Arc<AddressSettings>,
    ) -> Self {
        let mut translator = Self {
            interpreter,
            naming: connection.naming.get(),
            connection,
            settings,
            node_hash: 0,
            notification_address: String::new(),
            undelivered: Undelivered::default(),
            last_made_up: uuid::Uuid::new_v4().as_u64_pair().0,
        };
        translator.refresh();
        translator
    }

    fn refresh(&mut self) {
        self.naming = self.connection.naming.get();
        if let Ok(control) = self.connection.control() {
            self.node_hash = control.node_hash;
            self.notification_address.clone_from(&control.notification_address);
        }
    }

    /// The node's own name for what a client has written.
    fn resolved(&self, written: Name) -> Name {
        let address = bare_address(written);
        let without_scheme = SCHEMES.iter().find_map(|scheme| address.strip_prefix(scheme));
        without_scheme
            .or_else(|| self.naming.stripped(&address, None))
            .map(Name::from)
            .unwrap_or(address)
    }

    /// Whether the messages of an address are no part of any call.
    fn is_ignored(&self, address: &str) -> bool {
        address == self.notification_address
            || INTERNAL_PREFIXES.iter().any(|prefix| address.starts_with(prefix))
            || self.settings.dlq_kind(address).is_some()
    }

    fn event(
        &self,
        content: Content,
        address: Name,
        identity: u64,
        passage: &Passage,
    ) -> MessageEvent {
        let Content { mut fields, shown_id, .. } = content;
        fields.resolve_reply_to(&self.naming);
        if passage.is_publish() {
            // A message that is sent on still has the id under which it was received.
            fields.broker_id = 0;
        }
        let has_broker_id = fields.broker_id != 0;
        let context = EventContext {
            source: SourceProfile::WIRE,
            ..EventContext::published(address, self.node_hash, passage.at)
        };
        let mut event = fields.into_event(context, &self.interpreter);
        event.identity = identity;
        event.broker_id = event.broker_id.filter(|_| has_broker_id);
        event.address_is_temporary = is_generated_name(&event.address);
        let named_sender =
            event.peer.take().and_then(|peer| peer.service).filter(|_| passage.is_publish());
        passage.stamp(&mut event);
        if let Some(peer) = event.peer.as_mut().filter(|_| named_sender.is_some()) {
            peer.service = named_sender;
        }

        let call = &mut event.call;
        call.has_hidden_id = false;
        call.reply_to_matches_wildcard = call.reply_to.is_some();
        for hash in
            shown_id.iter().filter(|_| call.reply_to_matches_wildcard).flat_map(|id| id.hashes())
        {
            if call.answers_to.iter().all(|known| known.hash != hash) {
                call.answers_to.push(JoinKey { hash, kind: MatchedBy::MessageId });
            }
        }
        event
    }

    fn read_publish(
        &mut self,
        message: &Message,
        content: Content,
        passage: &Passage,
        output: &mut Output,
    ) -> Option<MessageRef> {
        let Some(written) = passage.link.clone().or(content.address.clone()) else {
            output.miss(passage.at);
            return None;
        };
        let address = self.resolved(written);
        if self.is_ignored(&address) {
            return None;
        }
        output.count(&address);
        let is_bridged = content.fields.is_bridged;
        let own_id = content.identity();
        if content.is_wrapped || (is_bridged && own_id.is_none()) {
            return None;
        }

        self.last_made_up = self.last_made_up.wrapping_add(1);
        let id = own_id.unwrap_or(self.last_made_up);
        let (identity, likeness, correlation) =
            (mix(0, id), content.likeness(), content.correlation());
        let event = self.event(content, address, identity, passage);
        let reference = event.reference();
        let is_known_in_full = !is_bridged && message.format == Format::Core;
        self.undelivered.add(Published {
            message: reference.clone(),
            identity,
            id,
            likeness,
            correlation,
            is_known_in_full,
        });
        if is_bridged {
            return None;
        }
        output.observations.push(event.into());
        reference.reply_to.is_some().then_some(reference)
    }

    fn read_delivery(
        &mut self,
        content: Content,
        passage: &Passage,
        output: &mut Output,
    ) -> Option<MessageRef> {
        let source = passage.link.clone().filter(|source| !is_wildcard(source));
        let address = source.or(content.address.clone()).map(|written| self.resolved(written));
        if address.as_ref().is_some_and(|address| self.is_ignored(address)) {
            return None;
        }
        let origin = &content.fields.origin;
        let is_replay =
            origin.address.as_ref().is_some_and(|it| self.settings.dlq_kind(it).is_some());
        let published = match content.identity() {
            _ if is_replay => None,
            Some(id) => self.undelivered.take(id),
            None => self.take_alike(&content, address.as_ref(), passage),
        };

        let was_read = published.is_some();
        let (address, identity) = match (published, content.identity().zip(address)) {
            (Some(published), _) => (published.message.address, published.identity),
            // A replay is a new attempt. Only a Core consumer is shown the broker's id for it.
            (None, Some((id, address))) if is_replay => {
                let copy =
                    Some(content.fields.broker_id).filter(|id| *id != 0).or(origin.broker_id);
                (address, mix(message_key(self.node_hash, copy.unwrap_or(0)).0, id))
            }
            (None, Some((id, address))) => (address, mix(0, id)),
            (None, None) => {
                // Its publish may be waiting for this delivery, and nothing here can name it.
                if content.fields.is_request() || content.fields.correlation_id().is_some() {
                    output.miss(passage.at);
                }
                return None;
            }
        };
        let mut event = self.event(content, address, identity, passage);
        if was_read {
            // The body was read at the publish, and may have been skipped here.
            event.call.readings.clear();
        }
        if is_replay {
            event.sent.sender_clock = None;
        }
        let request = event.asks_for_reply().map(|_| event.reference());
        output.observations.push(event.into());
        request
    }

    fn take_alike(
        &mut self,
        content: &Content,
        address: Option<&Name>,
        passage: &Passage,
    ) -> Option<Published> {
        let correlation = content.correlation();
        let broker_id = content.shown_id.as_ref().and_then(|id| id.broker_id_hash());
        let broker_id = broker_id.or(Some(content.fields.broker_id as u64).filter(|id| *id != 0));
        let key = mix(content.fingerprint(), broker_id.unwrap_or(0));
        let is_known_first = broker_id.is_some() || passage.redeliveries > Some(0);
        self.undelivered.take_alike(content.likeness(), key, is_known_first, |published| {
            let is_same = published.correlation == correlation;
            let may_be_same =
                is_same || (published.correlation.is_none() && correlation != Some(0));
            let is_here = address.is_none_or(|address| *address == published.message.address);
            // With no id and no reply address, only the address tells one message from another.
            let is_call = content.fields.is_request() || correlation != Some(0);
            (may_be_same && (is_here || is_call))
                .then(|| u8::from(!is_here) * 2 + u8::from(!is_same))
        })
    }

    /// Reports a delivery from Core to Core, which has nothing that its publish did not have.
    fn read_plain_delivery(
        &mut self,
        message: &Message,
        passage: &Passage,
        output: &mut Output,
    ) -> Option<Option<MessageRef>> {
        let id = core_identity(message)?;
        self.undelivered
            .get(id)
            .filter(|it| it.is_known_in_full && passage.redeliveries == Some(0))?;
        Some(output.deliver(self.undelivered.take(id)?.message, passage))
    }
}

impl Translator for ArtemisTranslator {
    /// The built-in conventions read only the start of a serialised object. Core puts a length first.
    fn body_limit(&self) -> BodyLimit {
        match self.interpreter.reads_bodies() {
            true => BodyLimit(|_| 2 * MAX_BODY),
            false => BodyLimit(|start| match start {
                [0xac, 0xed, ..]
                | [_, _, _, _, 0xac, 0xed, ..]
                | [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => OBJECT_START,
                _ => 0,
            }),
        }
    }

    fn is_irrelevant(&self, login: &Login) -> bool {
        login.session.iter().chain(&login.name).any(|name| name.starts_with(CLIENT_ID_PREFIX))
    }

    fn service(&self, login: &Login) -> Option<Name> {
        service_name(login.name.as_deref(), login.user.as_deref())
    }

    fn fingerprint(&self, message: &Message) -> Option<u64> {
        Some(Content::read(message, &self.interpreter, Timestamp::EPOCH)?.fingerprint())
    }

    fn read(
        &mut self,
        message: &Message,
        passage: &Passage,
        output: &mut Output,
    ) -> Option<MessageRef> {
        if !passage.is_publish()
            && let Some(request) = self.read_plain_delivery(message, passage, output)
        {
            return request;
        }
        match Content::read(message, &self.interpreter, passage.at) {
            Some(content) if passage.is_publish() => {
                self.read_publish(message, content, passage, output)
            }
            Some(content) => self.read_delivery(content, passage, output),
            None => {
                output.miss(passage.at);
                None
            }
        }
    }

    fn poll(&mut self, _: Timestamp, _: &mut Output) -> Option<Timestamp> {
        self.refresh();
        None
    }
}
