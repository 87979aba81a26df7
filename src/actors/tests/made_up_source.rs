//! A broker that does not exist, with its own protocol and its own kind of source. It is all in this
//! file, which shows that a new source needs no change anywhere else.
//!
//! Unlike any real source, it reports acknowledgements, and gives a message its id only at delivery.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use serde_json::{Value as Json, json};
use tokio::sync::{mpsc, watch};

use super::eventually;
use crate::actors::{Pipeline, WatchedBroker};
use crate::brokers::checks::{CleanupReport, DoctorReport};
use crate::brokers::repair::{
    Batch, DlqDiscovery, Journal, Limits, MessageTransport, QueueMutator, QueueReader,
    ReplayMonitor, Scan, ScanVisitor, Transfer, Transports,
};
use crate::brokers::{
    Broker, BrokerError, CaptureSource, Copies, Node, NodeHealth, NodeStatus, StatsSource, Tap,
    TapControl,
};
use crate::config::Config;
use crate::model::capture::profile::{Proof, SourceProfile, Visibility};
use crate::model::capture::tap::{InstalledTap, TapPlan, UnreadTap};
use crate::model::conventions::{self, Headers, Interpreter, MessageView, ViewedId};
use crate::model::event::Stage;
use crate::model::explain::diagnostics::{Note, NoteKind};
use crate::model::flow::{ReplyKind, ReplyTo};
use crate::model::ids::hash;
use crate::model::repair::{Action, QueueSemantics, QueueState, ScanEnd, TargetCheck};
use crate::model::time_bounds::TimeBounds;
use crate::model::{
    BrokerMessageKey, MessageEvent, Name, Observation, QueueSnapshot, Reason, State, TimeDelta,
    Timestamp,
};
use crate::store::{Database, FlowFilter, Reader};
use crate::{clock, lock};

const PROFILE: SourceProfile = SourceProfile {
    proof: Some(Proof::Marker),
    sees_deliveries: true,
    ..SourceProfile::new(Visibility::AllAddresses)
};

/// The protocol: a message is a JSON object.
struct Envelope(Json);

impl MessageView for Envelope {
    const BROKER: conventions::Broker = conventions::Broker::RabbitMq;

    fn headers(&self) -> &dyn Headers {
        &self.0
    }

    fn correlation_id(&self) -> ViewedId {
        self.id_in_header("call", 0).unwrap_or_default()
    }

    fn reply_to(&self) -> Option<ReplyTo> {
        Some(ReplyTo { kind: ReplyKind::Queue, address: self.0.text("back")?.into() })
    }
}

fn event(message: &Json, stage: Stage, at: Timestamp) -> Observation {
    let identity = hash(0, message.to_string().as_bytes());
    let address = message.text("to").unwrap().into();
    let is_publish = stage == Stage::Published;
    let sent = TimeBounds { earliest: is_publish.then_some(at), ..TimeBounds::seen_at(at) };
    let mut event = MessageEvent::new(PROFILE, address, identity, stage, sent);
    event.broker_id = (!is_publish).then_some(BrokerMessageKey(!identity));
    event.not_before = (!is_publish).then_some(at);
    event.call = Interpreter::default().read(&Envelope(message.clone()), &event.address);
    event.call.reply_to_matches_wildcard = true;
    event.into()
}

struct MadeUp {
    started_at: Timestamp,
    traffic: Mutex<Option<mpsc::UnboundedReceiver<Vec<Observation>>>>,
    connection: watch::Sender<()>,
}

#[async_trait]
impl Copies for mpsc::UnboundedReceiver<Vec<Observation>> {
    async fn next(&mut self) -> Option<Vec<Observation>> {
        self.recv().await
    }
}

#[async_trait]
impl CaptureSource for MadeUp {
    fn profile(&self) -> SourceProfile {
        PROFILE
    }

    async fn copies(&self) -> Box<dyn Copies> {
        Box::new(lock(&self.traffic).take().unwrap())
    }

    async fn catch_up(&self) -> Result<(), BrokerError> {
        Ok(())
    }

    async fn unbroken_since(&self) -> Result<Timestamp, BrokerError> {
        Ok(self.started_at)
    }
}

#[async_trait]
impl TapControl for MadeUp {
    async fn place(&self, _: &TapPlan) -> Result<InstalledTap, BrokerError> {
        Ok(InstalledTap::default())
    }

    async fn remove(&self) -> Result<(), BrokerError> {
        Ok(())
    }

    async fn unread_taps(&self) -> Result<Vec<UnreadTap>, BrokerError> {
        Ok(Vec::new())
    }

    fn cost(&self) -> Note {
        Note::new(NoteKind::TapCost, "this tap is free", "none is needed")
    }
}

#[async_trait]
impl StatsSource for MadeUp {
    async fn snapshot(&self) -> Result<NodeStatus, BrokerError> {
        let now = clock::now();
        let snapshot =
            QueueSnapshot { asked_at: now, answered_at: now, ..QueueSnapshot::default() };
        Ok(NodeStatus::Active { snapshot, consumers: Arc::default(), unlisted_peers: Vec::new() })
    }

    async fn identify(&self) -> Option<Name> {
        None
    }
}

#[async_trait]
impl Broker for Arc<MadeUp> {
    fn profile(&self) -> SourceProfile {
        SourceProfile::new(Visibility::CountersOnly)
    }

    fn queue_semantics(&self) -> QueueSemantics {
        QueueSemantics::default()
    }

    fn nodes(&self) -> Vec<Node> {
        vec![Node {
            index: 0,
            name: "made-up".into(),
            connection_changed: self.connection.subscribe(),
            stats: self.clone(),
            tap: Some(Tap::new(self.clone())),
            browser: None,
            notifications: None,
            wire: None,
            log: None,
            topology: None,
            transports: Arc::new(NoQueues),
            dlq_discovery: Arc::new(NoQueues),
            queue_reader: Arc::new(NoQueues),
            queue_mutator: Arc::new(NoQueues),
        }]
    }

    fn health(&self) -> Vec<NodeHealth> {
        Vec::new()
    }

    async fn run_checks(&self) -> Vec<DoctorReport> {
        Vec::new()
    }

    async fn clean_up(&self) -> Vec<CleanupReport> {
        Vec::new()
    }

    async fn close(&self) {}
}

struct NoQueues;

fn no_queue<T>() -> Result<T, BrokerError> {
    Err(BrokerError::input("this broker has no queue that can be read"))
}

impl Transports for NoQueues {
    fn choose(&self, _: &QueueState, _: usize) -> Result<Arc<dyn MessageTransport>, BrokerError> {
        no_queue()
    }
}

#[async_trait]
impl DlqDiscovery for NoQueues {
    async fn learn(&self, _: &QueueSnapshot, _: usize) -> Result<bool, BrokerError> {
        Ok(true)
    }
}

#[async_trait]
impl QueueReader for NoQueues {
    async fn queue(&self, _: &str) -> Result<Option<QueueState>, BrokerError> {
        Ok(None)
    }

    async fn scan(&self, _: Scan<'_>, _: ScanVisitor<'_>) -> Result<ScanEnd, BrokerError> {
        no_queue()
    }
}

#[async_trait]
impl QueueMutator for NoQueues {
    async fn limits(&self, _: &QueueState, _: Action, _: u64) -> Result<Limits, BrokerError> {
        no_queue()
    }

    async fn check_target(&self, _: &Transfer<'_>) -> Result<TargetCheck, BrokerError> {
        no_queue()
    }

    async fn apply(&self, _: &Batch<'_>, _: &mut dyn Journal) -> Result<(), BrokerError> {
        no_queue()
    }

    fn monitor(&self, _: &QueueState) -> Box<dyn ReplayMonitor> {
        unreachable!("no job can be planned")
    }
}

#[tokio::test]
async fn a_made_up_source_gives_each_verdict_through_the_whole_pipeline() {
    let started_at = clock::now();
    let call = |name: &str| json!({"to": "orders", "back": "replies", "call": name});
    let reply = json!({"to": "replies", "call": "answered"});
    let script = [
        (call("answered"), Stage::Published),
        (call("answered"), Stage::Delivered),
        (reply.clone(), Stage::Published),
        (reply, Stage::Delivered),
        (call("dropped"), Stage::Published),
        (call("dropped"), Stage::Acknowledged),
        (call("unread"), Stage::Published),
        (call("rejected"), Stage::Published),
        (call("rejected"), Stage::Delivered),
        (call("rejected"), Stage::dead_lettered("dead".into(), None)),
    ];
    let timed = (1..).zip(script).map(|(step, (message, stage))| {
        event(&message, stage, started_at + TimeDelta::millis(step))
    });
    let (sender, traffic) = mpsc::unbounded_channel();
    sender.send(timed.collect()).unwrap();
    let adapter = Arc::new(MadeUp {
        started_at,
        traffic: Some(traffic).into(),
        connection: watch::Sender::default(),
    });

    let folder = tempfile::TempDir::new().unwrap();
    let database = Database::open(&folder.path().join("test.db")).unwrap();
    let config = Arc::new(Config::from_text(
        "[[broker]]\nurls = 'tcp://unused'\ncapture = 'tap'\nroute = [{ request = 'orders', deadline = '200ms' }]",
    ));
    let broker = WatchedBroker::new(config.brokers[0].clone(), Arc::new(adapter), None);
    let brokers = Arc::from([Arc::new(broker)]);
    let pipeline =
        Pipeline::start(&config, &brokers, &database, None, &Arc::default()).await.unwrap();

    let reader = Reader::open(&database).unwrap();
    let verdicts = || {
        let flows =
            reader.flows(&FlowFilter { oldest_first: true, ..FlowFilter::default() }, 9).unwrap();
        Vec::from_iter(flows.iter().map(|stored| (stored.flow.state, stored.flow.reason)))
    };
    eventually(async || {
        verdicts().iter().filter(|(state, _)| *state != State::AwaitingReply).count() == 4
    })
    .await;
    pipeline.stop().await;
    assert_eq!(
        verdicts(),
        [
            (State::Completed, None),
            (State::TimedOut, Some(Reason::NoReplySent)),
            (State::TimedOut, Some(Reason::NeverDelivered)),
            (State::DeadLettered, None),
        ]
    );
}
