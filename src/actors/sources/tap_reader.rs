//! Passes one node's copies into the pipeline, and counts them for the keeper.

use ractor::{Actor, ActorRef};

use super::tap_handle::LocalTap;
use crate::actors::Outcome;
use crate::actors::watched::Round;
use crate::lock;
use crate::model::Observation;

#[derive(Clone)]
pub struct TapReader(pub LocalTap);

impl Actor for TapReader {
    type Msg = Round;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Round>, (): ()) -> Outcome {
        Ok(myself.cast(Round)?)
    }

    async fn handle(&self, myself: ActorRef<Round>, Round: Round, (): &mut ()) -> Outcome {
        let LocalTap { source, tap, counts } = &self.0;
        let mut copies = tap.copies().await;
        while let Some(observations) = copies.next().await {
            if !tap.is_total() {
                let mut counts = lock(counts);
                for observation in &observations {
                    if let Observation::Message(event) = observation {
                        counts.add(&event.address, 1);
                    }
                }
            }
            // While this waits, copies pile up on the broker, which sheds them at its limit.
            source.sender.send(observations).await;
        }
        Ok(myself.cast(Round)?)
    }
}
