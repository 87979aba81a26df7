//! How each part of an adapter is doing.

use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use utoipa::ToSchema;

use super::BrokerError;
use crate::lock;
use crate::model::Name;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PartHealth {
    #[default]
    Starting,
    Working,
    Standby(String),
    Failing(BrokerError),
}

/// Holds one part's health, and signals each change to it.
#[derive(Debug)]
pub struct HealthSlot {
    health: Mutex<PartHealth>,
    changed: watch::Sender<()>,
}

impl HealthSlot {
    pub fn new(changed: watch::Sender<()>) -> Self {
        Self { health: Mutex::default(), changed }
    }

    pub fn get(&self) -> PartHealth {
        lock(&self.health).clone()
    }

    pub fn set(&self, health: PartHealth) {
        if std::mem::replace(&mut *lock(&self.health), health.clone()) != health {
            self.changed.send_replace(());
        }
    }

    /// Sets the health from the outcome of the part's work, and passes the outcome on.
    pub fn record<T>(&self, outcome: Result<T, BrokerError>) -> Result<T, BrokerError> {
        self.set(
            outcome
                .as_ref()
                .map_or_else(|error| PartHealth::Failing(error.clone()), |_| PartHealth::Working),
        );
        outcome
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Status {
    Standby,
    Observing,
    Degraded,
    Down,
}

impl Status {
    /// Combines the statuses of several parts. Parts on standby are ignored unless all are, and any
    /// other mix is `Degraded`.
    pub fn of_all(statuses: impl IntoIterator<Item = Self>) -> Self {
        let serving: Vec<Self> =
            statuses.into_iter().filter(|status| *status != Self::Standby).collect();
        match serving.first() {
            None => Self::Standby,
            Some(first) if serving.iter().all(|status| status == first) => *first,
            Some(_) => Self::Degraded,
        }
    }
}

impl PartHealth {
    pub fn status(&self) -> Status {
        match self {
            Self::Working => Status::Observing,
            Self::Standby(_) => Status::Standby,
            Self::Starting | Self::Failing(_) => Status::Down,
        }
    }

    /// Why the part is not working, if it is not.
    pub fn problem(&self) -> Option<BrokerError> {
        match self {
            Self::Working => None,
            Self::Starting => Some(BrokerError::transient("starting")),
            Self::Standby(why) => Some(BrokerError::transient(why)),
            Self::Failing(error) => Some(error.clone()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeHealth {
    /// The node's host and port.
    pub name: String,
    pub version: Option<String>,
    pub connection: PartHealth,
    /// The parts that work over the connection; none while that is down.
    pub parts: Vec<(Name, PartHealth)>,
}

impl NodeHealth {
    pub fn all_parts(&self) -> impl Iterator<Item = (&str, &PartHealth)> {
        let others = self.parts.iter().map(|(name, health)| (&**name, health));
        std::iter::once(("connection", &self.connection)).chain(others)
    }

    pub fn status(&self) -> Status {
        Status::of_all(self.all_parts().map(|(_, health)| health.status()))
    }
}

#[cfg(test)]
mod tests {
    use super::Status::{self, Degraded, Down, Observing, Standby};

    #[test]
    fn a_standby_does_not_degrade_the_whole() {
        assert_eq!(Status::of_all([Observing, Standby]), Observing);
        assert_eq!(Status::of_all([Standby, Standby]), Standby);
        assert_eq!(Status::of_all([Down, Standby]), Down);
        assert_eq!(Status::of_all([Down, Observing]), Degraded);
    }
}
