//! The one actor behind every task that does the same work again and again.

use ractor::{Actor, ActorRef};

use super::Outcome;
use super::supervisor::{Address, Child, Ending};

/// An error or a panic ends the actor, and its supervisor starts it again with a fresh state.
pub trait Poller: Clone + Send + Sync + 'static {
    type State: Send + 'static;

    fn start(&self) -> impl Future<Output = Outcome<Self::State>> + Send;

    /// Does one round of work, and waits until the next is due.
    fn poll(&self, state: &mut Self::State) -> impl Future<Output = Outcome> + Send;

    /// A poller may be waiting on a broker, so at shutdown it is killed and not drained.
    fn into_child(self, name: &'static str) -> Child {
        Child::new(name, Ending::Kill, Polling(self), Address::default())
    }
}

#[derive(Clone)]
struct Polling<P>(P);

/// The actor sends this to itself when a round is done, so rounds never pile up.
struct Poll;

impl<P: Poller> Actor for Polling<P> {
    type Msg = Poll;
    type State = P::State;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Poll>, (): ()) -> Outcome<P::State> {
        myself.cast(Poll)?;
        self.0.start().await
    }

    async fn handle(&self, myself: ActorRef<Poll>, Poll: Poll, state: &mut P::State) -> Outcome {
        self.0.poll(state).await?;
        Ok(myself.cast(Poll)?)
    }
}
