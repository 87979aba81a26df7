//! A request and its reply as a real broker delivered them, and any number of flows made from those.

use brokerscope::internals::core::browser::Browser;
use brokerscope::internals::core::client::Client;
use brokerscope::internals::core::session::Session;
use brokerscope::internals::core_codec::framing::Decoder;
use brokerscope::internals::core_codec::message::{BODY_OFFSET, Kind, Value};
use brokerscope::internals::core_codec::packet::{Incoming, Part, RECEIVE};
use brokerscope::internals::core_codec::wire::Writer;
use brokerscope::internals::{Login, Secret};
use bytes::BytesMut;

use crate::support::artemis::Artemis;
use crate::support::workload::Workload;

pub const REQUESTS: &str = "pricing.quote";
pub const REPLIES: &str = "pricing.reply";
const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/pipeline/flow.frames");

/// Records one call between Core JMS clients: 256-byte bodies, a correlation id and a trace context.
pub fn record() {
    let broker = Artemis::start("");
    let mut workload = Workload::on(&broker);
    let mut frames = Vec::new();
    for (queue, commands) in [
        (
            REQUESTS,
            format!(
                "caller name=c reply=queue:{REPLIES} consume=false\nsend caller=c queue={REQUESTS} correlation=unique trace=sampled"
            ),
        ),
        (REPLIES, format!("responder name=r queue={REQUESTS} correlate=correlation-id")),
    ] {
        workload.run(&commands);
        workload.wait_for_queue(queue, "messageCount", 1);
        let message =
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(
                async {
                    let client = Client::start(
                        tokio::net::TcpStream::connect(("127.0.0.1", broker.port)).await.unwrap(),
                        std::time::Duration::ZERO,
                    );
                    let login = Login::new(Some("admin".into()), Some(Secret::new("admin")));
                    let session = Session::open(&client, &login, true).await.unwrap();
                    let mut browser = Browser::open(&session, queue, "TRUE").await.unwrap();
                    browser.next().await.unwrap().unwrap().message
                },
            );
        frames.extend(frame(&message.envelope, &message.body.unwrap()));
    }
    std::fs::write(FILE, frames).unwrap();
}

fn frame(envelope: &[u8], body: &[u8]) -> Vec<u8> {
    let payload =
        Writer::default().length(body.len() + BODY_OFFSET).raw(body).raw(envelope).i64(1).i32(1).0;
    Writer::default().length(payload.len() + 9).i8(RECEIVE).i64(11).raw(&payload).0
}

/// Reads the operation from each request's body, and the outcome from each reply's.
pub const CONVENTION: &str = r#"
    [[convention]]
    name = "bench"
    request = { when = "reply_to", operation = "body:/method" }
    reply = { error = "body:/error", success = { field = "body:/status", is = "ok" } }"#;

/// About 1 kB of JSON, with the fields that the convention reads at its end.
fn json_body() -> String {
    let item =
        |n| format!(r#"{{"sku":"A-{n:05}","name":"Blue widget","quantity":{n},"price":19.95}}"#);
    let items = Vec::from_iter((0..15).map(item)).join(",");
    format!(r#"{{"items":[{items}],"error":null,"method":"quote","status":"ok"}}"#)
}

/// The frames, and the places in them that differ from one flow to the next.
#[derive(Default)]
pub struct Recording {
    frames: Vec<u8>,
    broker_ids: Vec<usize>,
    user_ids: Vec<usize>,
    timestamps: Vec<usize>,
    /// The starts of runs of eight hexadecimal digits in UTF-16.
    text_ids: Vec<usize>,
}

impl Recording {
    pub fn load() -> Self {
        Self::of(std::fs::read(FILE).unwrap())
    }

    /// The same call, with the bodies that [`CONVENTION`] reads.
    pub fn with_json_bodies() -> Self {
        let (mut buffer, mut frames) = (BytesMut::from(&Self::load().frames[..]), Vec::new());
        while let Some(recorded) = Decoder::default().decode(&mut buffer).unwrap() {
            let Incoming::Delivery { part: Part::Whole(message), .. } = recorded.packet else {
                unreachable!()
            };
            let body = match Kind::of(message.headers().unwrap().kind.into()) {
                Some(Kind::Text) => Writer::default().optional(Some(&*json_body()), Writer::text).0,
                _ => json_body().into_bytes(),
            };
            frames.extend(frame(&message.envelope, &body));
        }
        Self::of(frames)
    }

    fn of(frames: Vec<u8>) -> Self {
        let mut recording = Self { frames, ..Self::default() };
        let (mut buffer, mut start) = (BytesMut::from(&recording.frames[..]), 0);
        while let Some(frame) = Decoder::default().decode(&mut buffer).unwrap() {
            let Incoming::Delivery { part: Part::Whole(message), .. } = frame.packet else {
                unreachable!()
            };
            let find = |bytes: &[u8]| {
                start
                    + recording.frames[start..]
                        .windows(bytes.len())
                        .position(|window| window == bytes)
                        .unwrap()
            };
            let headers = message.headers().unwrap();
            recording.broker_ids.push(find(&message.envelope));
            recording.user_ids.push(find(&headers.user_id.unwrap()));
            recording.timestamps.push(find(&headers.timestamp.to_be_bytes()));
            for (name, skipped) in [("JMSCorrelationID", 0), ("traceparent", 3)] {
                let text = message.property(name).and_then(Value::text);
                recording.text_ids.extend(
                    text.map(|text| find(&Writer::default().text(&text[skipped..]).0[4..])),
                );
            }
            start += frame.size;
        }
        recording
    }

    /// Ids are scattered as real ones are, since that is what makes an index costly.
    pub fn append_flow(&mut self, number: u64, now_millis: i64, buffer: &mut BytesMut) {
        let scattered = (number as u32).wrapping_mul(0x9e37_79b1);
        let digits: [u8; 16] = std::array::from_fn(|at| {
            if at % 2 == 0 { b"0123456789abcdef"[(scattered >> (at * 2) & 15) as usize] } else { 0 }
        });
        let mut put =
            |at: usize, bytes: &[u8]| self.frames[at..at + bytes.len()].copy_from_slice(bytes);
        (0..)
            .zip(&self.broker_ids)
            .for_each(|(side, at)| put(*at, &(number * 2 + side).to_be_bytes()));
        self.user_ids.iter().for_each(|at| put(*at, &scattered.to_be_bytes()));
        self.timestamps.iter().for_each(|at| put(*at, &now_millis.to_be_bytes()));
        self.text_ids.iter().for_each(|at| put(*at, &digits));
        buffer.extend_from_slice(&self.frames);
    }
}
