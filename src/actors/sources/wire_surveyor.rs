//! Lists one node's ports and connections for its capture, and keeps the capture's health.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::source::Source;
use crate::actors::Outcome;
use crate::actors::polling::Poller;
use crate::brokers::BrokerError;
use crate::brokers::health::PartHealth;
use crate::brokers::wire::Wire;
use crate::wire::PacketCapture;

const ROUND: Duration = Duration::from_millis(250);
/// A listing is not repeated until this many times its duration has passed. Verdicts wait for the
/// next one, so the pause has a limit too.
const PAUSE_FACTOR: u32 = 40;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// Even an idle client sends a heartbeat within this time.
const FIRST_PACKET_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct WireSurveyor {
    pub source: Source,
    pub wire: Arc<dyn Wire>,
    pub capture: Arc<PacketCapture>,
}

pub struct State {
    next_survey: Instant,
    /// Since when the surveys have worked, or why the last one did not.
    surveyed_since: Result<Instant, PartHealth>,
}

impl Poller for WireSurveyor {
    type State = State;

    async fn start(&self) -> Outcome<State> {
        Ok(State { next_survey: Instant::now(), surveyed_since: Err(PartHealth::Starting) })
    }

    async fn poll(&self, state: &mut State) -> Outcome {
        self.wire.refresh().await;
        let began = Instant::now();
        if began >= state.next_survey {
            state.surveyed_since = match self.wire.survey(&self.capture.lacking_links()).await {
                Ok(Some(survey)) => {
                    let listing = Arc::new(survey.listing());
                    self.capture.add_survey(survey.into());
                    self.source.outputs().listing.send_replace(Some(listing));
                    Ok(state.surveyed_since.clone().unwrap_or(began))
                }
                Ok(None) => Err(PartHealth::Standby("the node is on another host".to_owned())),
                Err(error) => Err(PartHealth::Failing(error)),
            };
            // The first listing is older than the capture, and so the second is due at once.
            let is_first = state.surveyed_since == Ok(began);
            let pause = (began.elapsed() * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            state.next_survey = began + if is_first { Duration::ZERO } else { pause };
        }
        self.wire.health().set(self.health(state));
        tokio::time::sleep(ROUND).await;
        Ok(())
    }
}

impl WireSurveyor {
    fn health(&self, state: &State) -> PartHealth {
        if let Some(failure) = self.capture.failure() {
            let error = BrokerError::config(format!("the packet ring cannot be used: {failure}"));
            return PartHealth::Failing(
                error.with_remedy("give the agent more memory, and restart it"),
            );
        }
        match &state.surveyed_since {
            Err(health) => health.clone(),
            Ok(_) if self.source.outputs().wire_unbroken.borrow().is_some() => PartHealth::Working,
            Ok(since) if since.elapsed() < FIRST_PACKET_TIMEOUT => PartHealth::Starting,
            Ok(_) => PartHealth::Failing(
                BrokerError::config("no packet has been seen of any connection that the broker lists")
                    .with_remedy("run the agent in the broker's own network namespace, and not behind a port that is forwarded to it"),
            ),
        }
    }
}
