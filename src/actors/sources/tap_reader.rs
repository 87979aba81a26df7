//! Passes one node's copies into the pipeline, and counts them for the `TapController`.

use super::tap_handle::LocalTap;
use crate::actors::Outcome;
use crate::actors::polling::Poller;
use crate::lock;
use crate::model::Observation;
use crate::model::capture::profile::Proof;
use crate::model::event::Stage;

#[derive(Clone)]
pub struct TapReader(pub LocalTap);

impl Poller for TapReader {
    type State = ();

    async fn start(&self) -> Outcome {
        Ok(())
    }

    async fn poll(&self, (): &mut ()) -> Outcome {
        let LocalTap { source, tap, counts } = &self.0;
        let mut copies = tap.capture.copies().await;
        while let Some(observations) = copies.next().await {
            if tap.capture.profile().proof == Some(Proof::Counters) {
                let mut counts = lock(counts);
                for observation in &observations {
                    if let Observation::Message(event) = observation
                        && event.stage == Stage::Published
                    {
                        counts.add(&event.address, 1);
                    }
                }
            }
            // While this waits, copies pile up on the broker, which sheds them at its limit.
            source.sender.send(observations).await;
        }
        Ok(())
    }
}
