//! Injects the faults that the soak test cannot cause from outside the process. Only test builds
//! include this module.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};

use axum::Router;
use axum::extract::Path;
use axum::routing::{get, post};
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::sync::watch;

use crate::model::TimeDelta;

static CLOCK_ERROR: AtomicI64 = AtomicI64::new(0);
/// The names of the actors that were last told to panic, with commas between.
static DOOMED: LazyLock<watch::Sender<String>> = LazyLock::new(Default::default);

pub fn clock_error() -> TimeDelta {
    TimeDelta::millis(CLOCK_ERROR.load(Ordering::Relaxed))
}

/// The routes that inject faults. They need no token, so they are served only if
/// `BROKERSCOPE_FAULTS` is set.
pub fn routes() -> Router {
    if std::env::var_os("BROKERSCOPE_FAULTS").is_none() {
        return Router::new();
    }
    let set_clock = async |Path(millis)| CLOCK_ERROR.store(millis, Ordering::Relaxed);
    let doom = async |Path(actor): Path<String>| drop(DOOMED.send_replace(actor));
    let tasks = async || tokio::runtime::Handle::current().metrics().num_alive_tasks().to_string();
    Router::new()
        .route("/faults/clock/{millis}", post(set_clock))
        .route("/faults/panic/{actor}", post(doom))
        .route("/faults/tasks", get(tasks))
}

/// Wraps an actor so that it panics when `/faults/panic` names it: at the next wait in its current
/// work, or at its next message.
#[derive(Clone)]
pub struct Fragile<A>(pub &'static str, pub A);

type Outcome<T = ()> = Result<T, ActorProcessingErr>;

impl<A> Fragile<A> {
    fn is_named(&self, doomed: &mut watch::Receiver<String>) -> bool {
        doomed.borrow_and_update().split(',').any(|name| name == self.0)
    }
}

impl<A: Actor> Actor for Fragile<A> {
    type Msg = A::Msg;
    type State = (A::State, watch::Receiver<String>);
    type Arguments = A::Arguments;

    async fn pre_start(&self, me: ActorRef<A::Msg>, given: A::Arguments) -> Outcome<Self::State> {
        Ok((self.1.pre_start(me, given).await?, DOOMED.subscribe()))
    }

    async fn post_start(&self, me: ActorRef<A::Msg>, (state, _): &mut Self::State) -> Outcome {
        self.1.post_start(me, state).await
    }

    async fn handle(
        &self,
        me: ActorRef<A::Msg>,
        message: A::Msg,
        (state, doomed): &mut Self::State,
    ) -> Outcome {
        let called = async { while doomed.changed().await.is_ok() && !self.is_named(doomed) {} };
        tokio::select! {
            outcome = self.1.handle(me, message, state) => outcome,
            () = called => panic!("told to panic"),
        }
    }

    async fn handle_supervisor_evt(
        &self,
        me: ActorRef<A::Msg>,
        event: SupervisionEvent,
        (state, doomed): &mut Self::State,
    ) -> Outcome {
        // A supervisor gets no message until a child ends.
        let is_called = doomed.has_changed()? && self.is_named(doomed);
        assert!(!is_called, "told to panic");
        self.1.handle_supervisor_evt(me, event, state).await
    }

    async fn post_stop(&self, me: ActorRef<A::Msg>, (state, _): &mut Self::State) -> Outcome {
        self.1.post_stop(me, state).await
    }
}
