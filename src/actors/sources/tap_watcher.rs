//! Looks for taps that a killed agent has left on one node.

use std::time::Duration;

use tokio::sync::watch;

use crate::actors::Outcome;
use crate::actors::polling::Poller;
use crate::brokers::Tap;
use crate::clock;
use crate::model::capture::tap::AbandonedTaps;
use crate::model::stats::findings::Finding;

const PERIOD: Duration = Duration::from_secs(15);
/// The period while a tap has no reader, or the node cannot be queried.
const SHORT_PERIOD: Duration = Duration::from_secs(3);
/// Long, because each refusal adds a line to the broker's log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct TapWatcher {
    pub tap: Tap,
    pub findings: watch::Sender<Vec<Finding>>,
}

impl Poller for TapWatcher {
    type State = AbandonedTaps;

    async fn start(&self) -> Outcome<AbandonedTaps> {
        Ok(AbandonedTaps::default())
    }

    async fn poll(&self, taps: &mut AbandonedTaps) -> Outcome {
        let listed = self.tap.control.unread_taps().await;
        // Other sources report why a node cannot be queried. A failed query gives no findings.
        self.findings.send_replace(taps.update(listed.clone().unwrap_or_default(), clock::now()));
        let pause = match listed {
            Err(error) if error.is_permanent() => PAUSE_AFTER_REFUSAL,
            Ok(unread) if unread.is_empty() => PERIOD,
            _ => SHORT_PERIOD,
        };
        tokio::time::sleep(pause).await;
        Ok(())
    }
}
