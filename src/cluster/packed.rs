//! The encoding of routed observations, most of which are message events.
//!
//! Decoding an event in postbag costs about as much as correlating and storing it. So each event is
//! one length-prefixed record in postcard, and only the other observations are in postbag.
//!
//! A field can be added at the end of [`write_event`] and [`read_event`] without a new protocol
//! version. An older member ignores the further bytes. A newer member reads zeros where an older one
//! wrote nothing, and in postcard a zero is `None`, `false`, 0, an empty list or the first variant.
//! The structs inside an event, such as `TimeBounds`, cannot gain a field in this way.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::model::cluster::Routed;
use crate::model::event::CallFields;
use crate::model::{MessageEvent, Observation};

/// The zeros that follow each record when it is read: one for each field that may be missing.
const PADDING: [u8; 64] = [0; 64];

#[derive(Serialize, Deserialize)]
struct Packed<Other> {
    #[serde(with = "serde_bytes")]
    events: Vec<u8>,
    /// Each with its position in the whole list, as a claim must not overtake an event.
    others: Vec<(usize, Other)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Role {
    Any,
    Request,
    Reply,
}

pub fn serialize<S: Serializer>(all: &[Routed], serializer: S) -> Result<S::Ok, S::Error> {
    let mut packed = Packed { events: Vec::new(), others: Vec::new() };
    let mut record = Vec::new();
    for (position, routed) in all.iter().enumerate() {
        let (role, event) = match routed {
            Routed::Observation(Observation::Message(event)) => (Role::Any, event),
            Routed::AsRequest(event) => (Role::Request, event),
            Routed::AsReply(event) => (Role::Reply, event),
            other => {
                packed.others.push((position, other));
                continue;
            }
        };
        record.clear();
        record = write_event(role, event, record).map_err(ser::Error::custom)?;
        let bytes = serde_bytes::Bytes::new(&record);
        packed.events = postcard::to_extend(bytes, packed.events).map_err(ser::Error::custom)?;
    }
    packed.serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Routed>, D::Error> {
    let Packed { events, others } = Packed::<Routed>::deserialize(deserializer)?;
    let mut others = others.into_iter().peekable();
    let mut unread = &events[..];
    let mut padded = Vec::new();
    let mut all = Vec::new();
    while !unread.is_empty() {
        if let Some((_, other)) = others.next_if(|(position, _)| *position <= all.len()) {
            all.push(other);
            continue;
        }
        let (record, rest) =
            postcard::take_from_bytes::<&[u8]>(unread).map_err(de::Error::custom)?;
        unread = rest;
        all.push(read_padded(record, &mut padded, read_event).map_err(de::Error::custom)?);
    }
    all.extend(others.map(|(_, other)| other));
    Ok(all)
}

fn read_padded<T>(record: &[u8], padded: &mut Vec<u8>, read: impl Fn(&[u8]) -> T) -> T {
    padded.clear();
    padded.extend_from_slice(record);
    padded.extend_from_slice(&PADDING);
    read(padded)
}

/// Both structs are taken apart with no `..`, so a new field of either does not compile until it is
/// listed here.
fn write_event(role: Role, event: &MessageEvent, record: Vec<u8>) -> postcard::Result<Vec<u8>> {
    let MessageEvent {
        address,
        address_is_temporary,
        identity,
        broker_id,
        stage,
        sent,
        not_before,
        client,
        source,
        call,
        peer,
        partition,
        redeliveries,
        hides_rejection,
        is_update,
    } = event;
    let CallFields {
        message_id,
        correlation_id,
        reply_to,
        answers_to,
        echoes,
        has_hidden_id,
        reply_to_matches_wildcard,
        time_to_live,
        trace,
        role: call_role,
        request,
        readings,
    } = call;
    let fields = (
        role,
        (address, address_is_temporary, identity, broker_id),
        (stage, sent, not_before, client, source),
        (message_id, correlation_id, reply_to, answers_to, echoes),
        (has_hidden_id, reply_to_matches_wildcard, time_to_live, trace),
        (call_role, request, readings, peer, partition, redeliveries, hides_rejection),
        is_update,
    );
    postcard::to_extend(&fields, record)
}

fn read_event(record: &[u8]) -> postcard::Result<Routed> {
    let (
        role,
        (address, address_is_temporary, identity, broker_id),
        (stage, sent, not_before, client, source),
        (message_id, correlation_id, reply_to, answers_to, echoes),
        (has_hidden_id, reply_to_matches_wildcard, time_to_live, trace),
        (call_role, request, readings, peer, partition, redeliveries, hides_rejection),
        is_update,
    ) = postcard::from_bytes(record)?;
    let call = CallFields {
        message_id,
        correlation_id,
        reply_to,
        answers_to,
        echoes,
        has_hidden_id,
        reply_to_matches_wildcard,
        time_to_live,
        trace,
        role: call_role,
        request,
        readings,
    };
    let event = Box::new(MessageEvent {
        address,
        address_is_temporary,
        identity,
        broker_id,
        stage,
        sent,
        not_before,
        client,
        source,
        call,
        peer,
        partition,
        redeliveries,
        hides_rejection,
        is_update,
    });
    Ok(match role {
        Role::Any => Routed::Observation(Observation::Message(event)),
        Role::Request => Routed::AsRequest(event),
        Role::Reply => Routed::AsReply(event),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::protocol::{PeerMessage, decode, encode};
    use crate::model::Name;
    use crate::model::observation::Scope;
    use crate::model::testing::{claim, during, reply, request};

    #[test]
    fn events_and_claims_come_back_whole_and_in_their_order() {
        let claim = |through| Routed::Observation(claim(0, Scope::Wildcard, during(0, through)));
        let sent = PeerMessage::Routed(vec![
            claim(1),
            claim(2),
            Routed::AsRequest(request("a", 3).correlated("c").held(4).into()),
            claim(5),
            Routed::AsReply(reply("a", 6).waiting(7).into()),
            Routed::Observation(reply("a", 8).into()),
            claim(9),
        ]);
        let received: PeerMessage = decode(&encode(&sent)).unwrap();
        assert_eq!(format!("{received:?}"), format!("{sent:?}"));
    }

    #[test]
    fn a_field_that_is_added_to_an_event_breaks_neither_an_older_nor_a_newer_member() {
        type Added = (Option<Name>, u32, bool);
        let event = request("a", 0);
        let older = write_event(Role::Request, &event, Vec::new()).unwrap();

        let added: Added = (Some("operation".into()), 2, true);
        let newer = postcard::to_extend(&added, older.clone()).unwrap();
        let by_older = read_padded(&newer, &mut Vec::new(), read_event).unwrap();
        assert!(matches!(by_older, Routed::AsRequest(read) if *read == event));

        let read_added = |record: &[u8]| postcard::from_bytes::<Added>(&record[older.len()..]);
        assert_eq!(read_padded(&older, &mut Vec::new(), read_added), Ok((None, 0, false)));
    }
}
