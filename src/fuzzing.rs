//! Fuzz targets for this crate's own parsers. Each takes any bytes, and panics only on a bug.
//!
//! A parser's output is fed to a tracker, since that is where an odd but valid number does harm.

use std::sync::LazyLock;

use crate::brokers::{artemis, rabbitmq};
use crate::model::capture::profile::SourceProfile;
use crate::model::conventions::Interpreter;
use crate::model::conventions::trace_headers::{self, traceparent};
use crate::model::correlate::tracker::{Saved, Settings};
use crate::model::event::Stage;
use crate::model::route::RouteRules;
use crate::model::time_bounds::TimeBounds;
use crate::model::{MessageEvent, Observation, TimeDelta, Timestamp, Tracker};
use crate::protocols::amqp091::Properties;
use crate::protocols::connection::Protocol;
use crate::protocols::traffic::action::Message;
use crate::protocols::traffic::framer::BodyLimit;
use crate::wire::playback::{Fingerprints, Playback, pieces};

pub const NOW: Timestamp = Timestamp::from_seconds(1_800_000_000);

pub type Parser = fn(&[u8]);

pub const PARSERS: [(&str, Parser); 11] = [
    ("core", artemis::fuzzing::frames),
    ("stream", rabbitmq::fuzzing::stream),
    ("amqp091", rabbitmq::fuzzing::frames),
    ("peer-link", crate::cluster::fuzzing::message),
    ("trace-context", trace_context),
    ("calls", calls),
    ("dead-letters", dead_letters),
    ("wire-amqp091", |bytes| wire(Protocol::Amqp091, bytes)),
    ("wire-amqp10", |bytes| wire(Protocol::Amqp10, bytes)),
    ("wire-core", |bytes| wire(Protocol::Core, bytes)),
    ("wire-openwire", |bytes| wire(Protocol::OpenWire, bytes)),
];

/// Cuts bytes into headers: a byte that picks the name, one for a type, a length and the value.
/// Names from a list are found at once, where a fuzzer would take hours to spell them.
pub fn headers<'a>(mut bytes: &'a [u8], names: &'a [&'a str]) -> Vec<(&'a str, u8, &'a [u8])> {
    let mut headers = Vec::new();
    while let [name, kind, length, rest @ ..] = bytes {
        let value;
        (value, bytes) = rest.split_at(rest.len().min(usize::from(*length)));
        headers.push((names[usize::from(*name) % names.len()], *kind, value));
    }
    headers
}

/// Feeds a new tracker, and then lets every deadline pass.
pub fn track(profile: SourceProfile, is_member: bool, feed: impl FnOnce(&mut Tracker)) {
    let settings = Settings {
        limits: crate::model::bounds::Limits::DEFAULT,
        broker: "main".into(),
        node_count: 1,
        rules: RouteRules::default(),
        sample_interval: TimeDelta::seconds(1),
        profile,
        is_member,
    };
    let mut tracker = Tracker::new(settings, Saved::default());
    let mut next_row = 1;
    feed(&mut tracker);
    for minutes in [0, 1, 30] {
        tracker.poll(NOW + TimeDelta::minutes(minutes), &mut next_row);
        tracker.take_watch_list();
    }
}

pub fn track_alone(observations: impl IntoIterator<Item = Observation>) {
    track(artemis::view::SAMPLING, false, |tracker| {
        for observation in observations {
            tracker.handle(observation);
        }
    });
}

fn trace_context(bytes: &[u8]) {
    const NAMES: [&str; 9] = [
        "traceparent",
        "tracestate",
        "b3",
        "X-B3-TraceId",
        "x_b3_spanid",
        "x-b3-sampled",
        "uber__dash__trace__dash__id",
        "Diagnostic-Id",
        "",
    ];
    let mut table = lapin::types::FieldTable::default();
    for (name, _, value) in headers(bytes, &NAMES) {
        trace_headers::is_trace_header(&String::from_utf8_lossy(value));
        table.insert(name.into(), lapin::types::AMQPValue::LongString(value.into()));
    }
    if let Some(mut context) = trace_headers::read(&table) {
        let trace = const_hex::encode(context.trace_id);
        let span = const_hex::encode(context.span_id);
        context.state = None;
        let written = format!("00-{trace}-{span}-0{}", u8::from(context.sampled));
        assert_eq!(traceparent(&written), Some(context));
    }
}

/// Cuts bytes into a content type, headers and a body, and reads those as a request and its reply.
fn calls(bytes: &[u8]) {
    static INTERPRETER: LazyLock<Interpreter> = LazyLock::new(Interpreter::default);
    const CONTENT_TYPES: [&str; 3] = [
        "application/json",
        "application/vnd.masstransit+json",
        "application/x-java-serialized-object",
    ];
    const NAMES: [&str; 10] = [
        "task",
        "id",
        "eta",
        "retries",
        "origin",
        "compression",
        "From",
        "nameko.call_id_stack",
        "rbs2-msg-id",
        "rbs2-return-address",
    ];
    let [content_type, length, rest @ ..] = bytes else { return };
    let (head, body) = rest.split_at(rest.len().min(usize::from(*length)));
    let mut table = lapin::types::FieldTable::default();
    for (name, _, value) in headers(head, &NAMES) {
        table.insert(name.into(), lapin::types::AMQPValue::LongString(value.into()));
    }
    let shared = Properties {
        correlation_id: Some(b"7"),
        content_type: Some(CONTENT_TYPES[usize::from(*content_type) % CONTENT_TYPES.len()]),
        body: Some(body),
        ..Properties::default()
    };
    let request =
        Properties { reply_to: Some("back"), kind: Some("call"), headers: Some(&table), ..shared };
    let reply = Properties { kind: Some("error"), ..shared };
    track_alone([("work", request), ("back", reply)].map(|(address, properties)| {
        let sent = TimeBounds::seen_at(NOW);
        let event =
            MessageEvent::new(artemis::view::TAP, address.into(), 1, Stage::Published, sent);
        MessageEvent { call: INTERPRETER.read(&properties, address), ..event }.into()
    }));
}

fn dead_letters(bytes: &[u8]) {
    match bytes {
        [0, rest @ ..] => artemis::fuzzing::dead_letter(rest),
        [1, rest @ ..] => rabbitmq::fuzzing::dead_letter(rest),
        #[cfg(feature = "kafka")]
        [2, rest @ ..] => crate::brokers::kafka::fuzzing::dead_letter(rest),
        [3, rest @ ..] => rabbitmq::fuzzing::envelope(rest),
        _ => {}
    }
}

/// Reads a recorded connection from its start, and as one that is older than the capture.
fn wire(protocol: Protocol, recording: &[u8]) {
    let limit = BodyLimit(|start| start.first().map_or(0, |byte| usize::from(*byte % 4) * 100));
    let inspect = |message: &Message| {
        artemis::fuzzing::captured(message);
        rabbitmq::fuzzing::captured(message);
    };
    for listed_as in [None, Some(protocol)] {
        let mut playback = Playback::new(listed_as, 0, Fingerprints { limit, inspect });
        playback.play(pieces(recording));
        playback.finish();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `fuzz/inputs` has the seeds, and each input that has ever shown a bug.
    #[test]
    fn no_kept_input_panics_its_parser() {
        for (name, parse) in PARSERS {
            let folder = format!("{}/fuzz/inputs/{name}", env!("CARGO_MANIFEST_DIR"));
            let files: Vec<_> = std::fs::read_dir(folder).unwrap().map(Result::unwrap).collect();
            assert!(!files.is_empty(), "{name} has no input");
            for file in files {
                let bytes = std::fs::read(file.path()).unwrap();
                assert!(std::panic::catch_unwind(|| parse(&bytes)).is_ok(), "{file:?}");
            }
        }
    }
}
