//! Sends each observation to the agent that owns its shard. An agent that is alone owns them all.

use ractor::{Actor, ActorRef};

use super::Outcome;
use super::correlator::Work;
use super::intake::Batch;
use super::supervisor::Address;

#[derive(Clone)]
pub struct ShardOwner {
    pub correlator: Address<Work>,
}

impl Actor for ShardOwner {
    type Msg = Batch;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Batch>, (): ()) -> Outcome {
        Ok(())
    }

    async fn handle(&self, _: ActorRef<Batch>, batch: Batch, (): &mut ()) -> Outcome {
        self.correlator.send(Work::Observe(batch)).await;
        Ok(())
    }
}
