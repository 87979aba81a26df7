//! An agent's real correlator, store and exporter, on a paused clock and with no broker before them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use brokerscope::internals::model::event::{JoinKey, Stage};
use brokerscope::internals::model::flow::{MatchedBy, ReplyKind, ReplyTo};
use brokerscope::internals::model::ids::hash;
use brokerscope::internals::model::time_bounds::TimeBounds;
use brokerscope::internals::model::{
    BrokerMessageKey, MessageEvent, Name, State, TimeDelta, Timestamp,
};
use brokerscope::internals::{
    self, Config, Database, Gauges, IdleBroker, Metrics, Observation, Outcome, Overrides,
};
use brokerscope::internals::{Pipeline, TraceStore, WatchedBroker, view};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;

use crate::support::scratch_folder;
use crate::support::tempo::LiveTraces;

pub const REPLIES: &str = "replies";
pub const TIMEOUT: TimeDelta = TimeDelta::seconds(5);

/// Runs a test on a clock that moves only when every task waits, or when it is told to.
pub fn on_paused_clock<T>(test: impl Future<Output = T>) -> T {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build();
    runtime.unwrap().block_on(async {
        // While it is close to the system's clock, the agent reads that one.
        tokio::time::advance(Duration::from_secs(24 * 3_600)).await;
        test.await
    })
}

#[derive(Default)]
pub struct Received {
    pub is_down: bool,
    pub live: LiveTraces,
    pub spans: u64,
    /// Requests and amendments that failed, and when the last of them came.
    pub failures: u64,
    pub last_failure_at: Timestamp,
    pub first_success_at: Option<Timestamp>,
}

#[derive(Default)]
pub struct Tempo(pub Mutex<Received>);

#[async_trait::async_trait]
impl TraceStore for Tempo {
    fn destination(&self) -> String {
        "tempo".into()
    }

    async fn send(&self, request: bytes::Bytes) -> Outcome {
        let (received, now) = (&mut *self.0.lock().unwrap(), internals::now());
        if received.is_down {
            return Outcome::TryAgain { cause: "it is down".into(), after: None };
        }
        let resources = ExportTraceServiceRequest::decode(request).unwrap().resource_spans;
        for span in resources.into_iter().flat_map(|it| it.scope_spans).flat_map(|it| it.spans) {
            if !received.live.admit(&span.trace_id, now.0 / 1_000) {
                continue;
            }
            received.spans += 1;
            if span.status.is_none() {
                received.first_success_at.get_or_insert(now);
            } else if !span.name.starts_with("process") {
                (received.failures, received.last_failure_at) = (received.failures + 1, now);
            }
        }
        Outcome::Accepted { rejected: 0, message: String::new() }
    }
}

pub struct SimulatedAgent {
    pub pipeline: Pipeline,
    pub tempo: Arc<Tempo>,
    pub database: Database,
    metrics: Arc<Metrics>,
    config: Arc<Config>,
    _folder: tempfile::TempDir,
}

impl SimulatedAgent {
    pub async fn start(sections: &str) -> Self {
        let folder = scratch_folder();
        let config_file = folder.path().join("config.toml");
        let text =
            format!("otlp.endpoint = 'unused:1'\n{sections}\n[[broker]]\nurls = 'tcp://unused'");
        std::fs::write(&config_file, text).unwrap();
        let config =
            Config::load(&Overrides { config_file: Some(config_file), ..Overrides::default() });
        let (config, database) =
            (Arc::new(config.unwrap()), Database::open(&folder.path().join("db")).unwrap());
        let (tempo, metrics) = Default::default();
        let pipeline = start_pipeline(&config, &database, &tempo, &metrics).await;
        Self { pipeline, tempo, database, metrics, config, _folder: folder }
    }

    /// The metrics go on counting, so that they cover the whole run.
    pub async fn restart(mut self) -> Self {
        self.pipeline.stop().await;
        self.pipeline =
            start_pipeline(&self.config, &self.database, &self.tempo, &self.metrics).await;
        self
    }

    pub fn metrics(&self) -> String {
        self.metrics.render(&Gauges::default()).unwrap()
    }
}

async fn start_pipeline(
    config: &Arc<Config>,
    database: &Database,
    tempo: &Arc<Tempo>,
    metrics: &Arc<Metrics>,
) -> Pipeline {
    let brokers = Arc::from([Arc::new(WatchedBroker::new(
        config.brokers[0].clone(),
        Arc::new(IdleBroker(view::SAMPLING)),
        None,
    ))]);
    Pipeline::start(config, &brokers, database, Some(tempo.clone()), metrics).await.unwrap()
}

/// One call. Its message id starts with what becomes of it, so a flow can be checked by itself.
pub struct Call {
    id: Name,
    route: Name,
}

impl Call {
    pub fn new(fate: State, number: u64, route: &Name) -> Self {
        Self { id: format!("{fate}/{number}").into(), route: route.clone() }
    }

    pub fn fate_of(message_id: &str) -> State {
        message_id.split_once('/').unwrap().0.parse().unwrap()
    }

    fn key(&self) -> u64 {
        hash(0, self.id.as_bytes())
    }

    pub fn request(&self, at: Timestamp) -> Observation {
        let mut request = MessageEvent::with_broker_id(
            view::TAP,
            self.route.clone(),
            BrokerMessageKey(self.key()),
            Stage::Published,
            TimeBounds::seen_at(at),
        );
        request.call.message_id = Some(self.id.clone());
        request.call.reply_to = Some(ReplyTo { kind: ReplyKind::Queue, address: REPLIES.into() });
        request.call.answers_to.push(JoinKey { hash: self.key(), kind: MatchedBy::MessageId });
        request.call.time_to_live = Some(TIMEOUT);
        Observation::Message(timed(request, at))
    }

    pub fn reply(&self, at: Timestamp) -> Observation {
        let mut reply = MessageEvent::with_broker_id(
            view::TAP,
            REPLIES.into(),
            BrokerMessageKey(!self.key()),
            Stage::Published,
            TimeBounds::seen_at(at),
        );
        reply.call.echoes.push(self.key());
        Observation::Message(timed(reply, at))
    }

    pub fn death(&self, at: Timestamp) -> Observation {
        let stage = Stage::dead_lettered("DLQ".into(), None);
        let key = BrokerMessageKey(self.key());
        MessageEvent::with_broker_id(
            view::SAMPLING,
            self.route.clone(),
            key,
            stage,
            TimeBounds::seen_at(at),
        )
        .into()
    }
}

fn timed(mut event: MessageEvent, at: Timestamp) -> Box<MessageEvent> {
    (event.sent.earliest, event.sent.sender_clock) = (Some(at - TimeDelta::millis(10)), Some(at));
    event.into()
}
