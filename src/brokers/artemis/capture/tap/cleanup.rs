//! Removes the taps of agents that are gone.

use super::broker_objects::{BrokerObjects, all_taps};
use super::names::{Owner, TapName};
use crate::brokers::artemis::connection::Link;
use crate::clock;
use crate::model::capture::tap::UnreadTap;
use crate::model::explain::plural::counted;
use crate::model::{TimeDelta, Timestamp};
use crate::protocols::core;

/// How long a tap must stay unread before it is removed. An agent that is installing its tap, or
/// reconnecting, briefly does not read it.
const UNREAD_GRACE: TimeDelta = TimeDelta::seconds(3);

/// The taps on a node, each with whether an agent is reading it.
pub async fn list_taps(link: &Link) -> core::Result<Vec<(TapName, bool)>> {
    let mut taps = Vec::new();
    for tap in all_taps(link).await? {
        let is_in_use = BrokerObjects { link, tap: &tap }.is_in_use().await?;
        taps.push((tap, is_in_use));
    }
    Ok(taps)
}

/// The taps of other agents that nobody reads.
pub async fn unread(link: &Link, owner: &Owner) -> core::Result<Vec<UnreadTap>> {
    let mut taps = list_taps(link).await?;
    taps.retain(|(tap, is_in_use)| !is_in_use && *tap != owner.tap_on(link));
    let describe = |(tap, _): (TapName, bool)| UnreadTap {
        address: tap.address().into(),
        message: format!(
            "agent {} is gone and has left its tap, so the broker still copies each tapped message",
            tap.owner()
        ),
        remedy: "run `brokerscope cleanup`".to_owned(),
    };
    Ok(taps.into_iter().map(describe).collect())
}

/// Removes every tap that nobody reads, and returns a report line for each tap found.
pub async fn sweep(link: &Link) -> core::Result<Vec<String>> {
    let taps = list_taps(link).await?;
    if taps.iter().any(|(_, is_in_use)| !is_in_use) {
        tokio::time::sleep(UNREAD_GRACE.as_duration()).await;
    }

    let mut lines = Vec::new();
    for (tap, was_in_use) in &taps {
        let broker_objects = BrokerObjects { link, tap };
        let owner = tap.owner();
        lines.push(if *was_in_use || broker_objects.is_in_use().await? {
            format!("left the tap of agent {owner}, which is running; stop it, or run `brokerscope tap --stop`")
        } else {
            let diverts = broker_objects.remove().await?;
            format!("removed the tap of agent {owner}: {diverts}, its settings and its address", diverts = counted(diverts, "divert"))
        });
    }
    Ok(lines)
}

/// A one-off cleanup of taps left by an agent with our name but another host or database.
#[derive(Debug, Default)]
pub enum SameNameTaps {
    #[default]
    NotListed,
    Unread {
        taps: Vec<TapName>,
        since: Timestamp,
    },
    Done,
}

impl SameNameTaps {
    /// Takes the next step if it is due. A step that fails is retried by the next call.
    pub async fn sweep(&mut self, link: &Link, owner: &Owner) {
        if let Ok(Some(next)) = self.step(link, owner).await {
            *self = next;
        }
    }

    async fn step(&self, link: &Link, owner: &Owner) -> core::Result<Option<Self>> {
        Ok(match self {
            Self::NotListed => {
                let own = owner.tap_on(link);
                let mut taps = Vec::new();
                for tap in all_taps(link).await? {
                    if tap != own
                        && owner.has_same_name_as(&tap)
                        && !(BrokerObjects { link, tap: &tap }).is_in_use().await?
                    {
                        taps.push(tap);
                    }
                }
                Some(Self::Unread { taps, since: clock::now() })
            }
            Self::Unread { taps, since } if clock::now() - *since > UNREAD_GRACE => {
                for broker_objects in taps.iter().map(|tap| BrokerObjects { link, tap }) {
                    if !broker_objects.is_in_use().await? {
                        broker_objects.remove().await?;
                        tracing::info!(
                            "removed the tap that agent {} left behind",
                            broker_objects.tap.owner()
                        );
                    }
                }
                Some(Self::Done)
            }
            _ => None,
        })
    }
}
