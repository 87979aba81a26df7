mod made_up_source;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ractor::{Actor, ActorRef};
use tokio::sync::oneshot;

use super::supervisor::{Address, Child, Ending, Supervisor};
use super::{Outcome, Pipeline, WatchedBroker};
use crate::actors::messages::CorrelatorMessage;
use crate::brokers::artemis::view;
use crate::brokers::idle::IdleBroker;
use crate::clock;
use crate::config::Config;
use crate::export::metrics::{Gauges, Metrics};
use crate::model::testing::{reply, request};
use crate::model::time_bounds::TimeBounds;
use crate::model::{GapCause, MessageEvent, Observation, State, TimeDelta};
use crate::store::{Database, FlowFilter, Reader, Window};

async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    let met = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), met).await.unwrap();
}

/// Replies with the number of messages that it has handled, and panics on `None`.
#[derive(Clone, Default)]
struct Counter {
    starts: Arc<AtomicUsize>,
}

impl Actor for Counter {
    type Msg = Option<oneshot::Sender<u32>>;
    type State = u32;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Self::Msg>, (): ()) -> Outcome<u32> {
        if self.starts.fetch_add(1, Ordering::SeqCst) == 1 {
            Err("the second start fails".into())
        } else {
            Ok(0)
        }
    }

    async fn handle(&self, _: ActorRef<Self::Msg>, reply: Self::Msg, handled: &mut u32) -> Outcome {
        *handled += 1;
        reply.expect("told to panic").send(*handled).unwrap();
        Ok(())
    }
}

#[tokio::test]
async fn a_child_that_panics_is_restarted_until_it_runs_and_its_sibling_carries_on() {
    let [crasher, sibling] = <[Counter; 2]>::default();
    let [crasher_at, sibling_at] = <[Address<_>; 2]>::default();
    let children = [
        Child::new("crasher", Ending::Drain, crasher.clone(), crasher_at.clone()),
        Child::new("sibling", Ending::Drain, sibling, sibling_at.clone()),
    ];
    let metrics = Arc::new(Metrics::default());
    Actor::spawn(None, Supervisor { children: children.into(), metrics: metrics.clone() }, ())
        .await
        .unwrap();
    let ask = async |address: &Address<_>| {
        let (reply, answer) = oneshot::channel();
        address.send(Some(reply)).await;
        answer.await.unwrap()
    };
    assert_eq!((ask(&crasher_at).await, ask(&sibling_at).await), (1, 1));
    crasher_at.send(None).await;
    eventually(async || crasher.starts.load(Ordering::SeqCst) == 3).await;
    assert_eq!((ask(&crasher_at).await, ask(&sibling_at).await), (1, 2));
    assert!(
        metrics
            .render(&Gauges::default())
            .unwrap()
            .contains("brokerscope_actor_restarts_total{actor=\"crasher\"} 2")
    );
}

async fn pipeline_in(folder: &tempfile::TempDir) -> (Pipeline, Database) {
    let database = Database::open(&folder.path().join("test.db")).unwrap();
    let config = Arc::new(Config::from_text("[[broker]]\nurls = 'tcp://unused'"));
    let brokers = Arc::from([Arc::new(WatchedBroker::new(
        config.brokers[0].clone(),
        Arc::new(IdleBroker(view::SAMPLING)),
        None,
    ))]);
    let pipeline =
        Pipeline::start(&config, &brokers, &database, None, &Arc::default()).await.unwrap();
    (pipeline, database)
}

#[tokio::test]
async fn other_tasks_get_a_turn_between_the_batches_of_a_backlog() {
    const BATCHES: usize = 50;
    let folder = tempfile::TempDir::new().unwrap();
    let (pipeline, _) = pipeline_in(&folder).await;
    let handle_all = async || {
        let (begun, answer) = oneshot::channel();
        pipeline.stages.owner.flush().await;
        pipeline.stages.correlator.send(CorrelatorMessage::HandOff(begun)).await;
        answer.await.unwrap();
    };
    handle_all().await;

    for number in 0..BATCHES {
        let event = request(&number.to_string(), 0).held(0);
        pipeline.senders[0].send(vec![Observation::Message(Box::new(event))]).await;
    }
    let mut turns = 0;
    let take_turns = async {
        loop {
            tokio::task::yield_now().await;
            turns += 1;
        }
    };
    tokio::select! { () = handle_all() => {}, _ = take_turns => {} }
    assert!(turns > BATCHES / 2, "{turns}");
}

/// A real broker cannot make an actor crash, so the pipeline is fed by hand.
#[tokio::test]
async fn an_open_flow_survives_a_crash_of_each_stage_and_the_crash_is_a_gap() {
    let folder = tempfile::TempDir::new().unwrap();
    let (pipeline, database) = pipeline_in(&folder).await;
    let reader = Reader::open(&database).unwrap();
    let states = || {
        reader
            .flows(&FlowFilter::default(), 9)
            .unwrap()
            .iter()
            .map(|stored| stored.flow.state)
            .collect::<Vec<_>>()
    };
    let see = async |event: MessageEvent| {
        let now = MessageEvent { sent: TimeBounds::seen_at(clock::now()), ..event };
        pipeline.senders[0].send(vec![Observation::Message(Box::new(now))]).await;
    };
    see(request("m", 0).held(0)).await;
    eventually(async || states() == [State::AwaitingReply]).await;

    pipeline.stages.owner.crash();
    pipeline.stages.correlator.crash();
    pipeline.stages.writer.crash();
    // Repeat the reply, as a sampler does, until the restarted pipeline has processed it.
    eventually(async || {
        see(reply("m", 0).waiting(0)).await;
        states() == [State::Completed]
    })
    .await;
    let gaps = reader.gaps(Window::last(TimeDelta::minutes(1), clock::now())).unwrap();
    assert!(gaps.iter().any(|gap| gap.cause == GapCause::ObservationsShed));

    see(request("last words", 0).held(0)).await;
    pipeline.stop().await;
    assert_eq!(states(), [State::AwaitingReply, State::Completed]);
}
