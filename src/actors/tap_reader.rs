//! Passes one node's copies into the pipeline, and counts them for the keeper.

use std::sync::{Arc, Mutex};

use ractor::{Actor, ActorRef};

use super::watched::Round;
use super::{Intake, Outcome};
use crate::brokers::Tap;
use crate::lock;
use crate::model::Observation;
use crate::model::tapping::CopyCounts;

#[derive(Clone)]
pub struct TapReader {
    pub tap: Arc<dyn Tap>,
    pub intake: Intake,
    pub counts: Arc<Mutex<CopyCounts>>,
}

impl Actor for TapReader {
    type Msg = Round;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Round>, (): ()) -> Outcome {
        Ok(myself.cast(Round)?)
    }

    async fn handle(&self, myself: ActorRef<Round>, Round: Round, (): &mut ()) -> Outcome {
        let mut copies = self.tap.copies().await;
        while let Some(observations) = copies.next().await {
            if !self.tap.is_total() {
                let mut counts = lock(&self.counts);
                for observation in &observations {
                    if let Observation::Message(sighting) = observation {
                        counts.add(&sighting.address, 1);
                    }
                }
            }
            // While this waits, copies pile up on the broker, which sheds them at its limit.
            self.intake.send(observations).await;
        }
        Ok(myself.cast(Round)?)
    }
}
