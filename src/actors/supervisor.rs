//! Restarts each child that ends, with backoff and without limit. Its siblings keep running.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ractor::{Actor, ActorCell, ActorRef, SpawnErr, SupervisionEvent};
use tokio::sync::watch;
use tokio::time::Instant;

use super::Outcome;
use crate::backoff::Backoff;
use crate::export::metrics::Metrics;

/// A child that has run this long has its backoff reset the next time it fails.
const STEADY_AFTER: Duration = Duration::from_secs(30);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// An actor's address that stays valid across the actor's restarts.
pub struct Address<M>(watch::Sender<Option<ActorRef<M>>>);

impl<M> Clone for Address<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> Default for Address<M> {
    fn default() -> Self {
        Self(watch::Sender::new(None))
    }
}

impl<M: ractor::Message> Address<M> {
    /// Waits while the actor is being restarted.
    pub async fn send(&self, mut message: M) {
        let mut current = self.0.subscribe();
        loop {
            let actor = current.borrow_and_update().clone();
            message = match actor {
                Some(actor) => match actor.send_message(message) {
                    Err(ractor::MessagingErr::SendErr(returned)) => returned,
                    _ => return,
                },
                None => message,
            };
            let _ = current.changed().await;
        }
    }

    #[cfg(test)]
    pub fn crash(&self) {
        if let Some(actor) = &*self.0.borrow() {
            actor.kill();
        }
    }
}

/// What happens to a child at shutdown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The child first handles the messages in its mailbox.
    Drain,
    /// The child is stopped at once: it holds nothing to save, and may be waiting on a broker.
    Kill,
}

type Start = dyn Fn(ActorCell) -> BoxFuture<'static, Result<ActorCell, SpawnErr>> + Send + Sync;

pub struct Child {
    name: &'static str,
    ending: Ending,
    start: Box<Start>,
}

impl Child {
    pub fn new<A: Actor<Arguments = ()> + Clone>(
        name: &'static str,
        ending: Ending,
        actor: A,
        address: Address<A::Msg>,
    ) -> Self {
        #[cfg(feature = "internals")]
        let actor = crate::faults::Fragile(name, actor);
        let start = move |supervisor| {
            let actor = actor.clone();
            let address = address.clone();
            let started = async move {
                let (started, _) = Actor::spawn_linked(None, actor, (), supervisor).await?;
                address.0.send_replace(Some(started.clone()));
                Ok(started.get_cell())
            };
            started.boxed()
        };
        Self { name, ending, start: Box::new(start) }
    }
}

/// Starts its children in order, and ends them in reverse.
#[derive(Clone)]
pub struct Supervisor {
    pub children: Arc<[Child]>,
    pub metrics: Arc<Metrics>,
}

pub struct Running {
    cell: Option<ActorCell>,
    started_at: Instant,
    backoff: Backoff,
}

/// The position of the child to start.
pub struct Restart(usize);

impl Supervisor {
    async fn start(&self, myself: &ActorRef<Restart>, index: usize, running: &mut Running) {
        running.started_at = Instant::now();
        match (self.children[index].start)(myself.get_cell()).await {
            Ok(cell) => running.cell = Some(cell),
            Err(error) => self.plan_restart(myself, index, running, &error.to_string()),
        }
    }

    fn plan_restart(
        &self,
        myself: &ActorRef<Restart>,
        index: usize,
        running: &mut Running,
        cause: &str,
    ) {
        if running.started_at.elapsed() > STEADY_AFTER {
            running.backoff.reset();
        }
        let name = self.children[index].name;
        let pause = running.backoff.next_pause();
        tracing::error!("the {name} stopped ({cause}); restarting it in {} ms", pause.as_millis());
        self.metrics.count_restart(name);
        running.cell = None;
        myself.send_after(pause, move || Restart(index));
    }
}

impl Actor for Supervisor {
    type Msg = Restart;
    type State = Vec<Running>;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Restart>, (): ()) -> Outcome<Vec<Running>> {
        let mut all = Vec::new();
        for index in 0..self.children.len() {
            let backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
            let mut running = Running { cell: None, started_at: Instant::now(), backoff };
            self.start(&myself, index, &mut running).await;
            all.push(running);
        }
        Ok(all)
    }

    async fn handle(
        &self,
        myself: ActorRef<Restart>,
        Restart(index): Restart,
        all: &mut Vec<Running>,
    ) -> Outcome {
        self.start(&myself, index, &mut all[index]).await;
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Restart>,
        event: SupervisionEvent,
        all: &mut Vec<Running>,
    ) -> Outcome {
        let (cell, cause) = match event {
            SupervisionEvent::ActorFailed(cell, error) => (cell, error.to_string()),
            SupervisionEvent::ActorTerminated(cell, _, reason) => {
                (cell, reason.unwrap_or_default())
            }
            _ => return Ok(()),
        };
        if let Some(index) = all.iter().position(|running| running.cell.as_ref() == Some(&cell)) {
            self.plan_restart(&myself, index, &mut all[index], &cause);
        }
        Ok(())
    }

    async fn post_stop(&self, _: ActorRef<Restart>, all: &mut Vec<Running>) -> Outcome {
        for (child, running) in self.children.iter().zip(all).rev() {
            let Some(cell) = &running.cell else { continue };
            if child.ending == Ending::Kill
                || cell.drain_and_wait(Some(DRAIN_TIMEOUT)).await.is_err()
            {
                let _ = cell.kill_and_wait(Some(DRAIN_TIMEOUT)).await;
            }
        }
        Ok(())
    }
}
