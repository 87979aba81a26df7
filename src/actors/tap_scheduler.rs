//! Owns one broker's tap schedule, which the API, other members and the `TapController` all change.
//!
//! This is apart from the controller, which can wait on a broker for minutes.

use std::sync::Arc;

use ractor::{Actor, ActorRef};

use super::Outcome;
use super::messages::TapRequest;
use super::watched::WatchedBroker;
use crate::clock;
use crate::model::capture::tap::TapChange;
use crate::model::flow::Capture;

/// The actor's only state is the schedule that it has published, so a restart loses no tap.
#[derive(Clone)]
pub struct TapScheduler(pub Arc<WatchedBroker>);

impl Actor for TapScheduler {
    type Msg = TapRequest;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<TapRequest>, (): ()) -> Outcome {
        Ok(())
    }

    async fn handle(&self, _: ActorRef<TapRequest>, request: TapRequest, (): &mut ()) -> Outcome {
        let TapRequest { mut change, applied } = request;
        let WatchedBroker { config, tap_schedule, .. } = &*self.0;
        if let TapChange::Adopt { specs, .. } = &mut change {
            // A tap from another member's configuration must not outlast a change of this one's.
            specs.retain(|spec| !spec.is_configured || config.capture == Capture::Tap);
        }
        tap_schedule.send_if_modified(|schedule| schedule.apply(change, clock::now()));
        let _ = applied.send(tap_schedule.borrow().version);
        Ok(())
    }
}
