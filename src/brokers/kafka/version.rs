//! Refuses a cluster that is older than the oldest supported release.
//!
//! The protocol does not name a broker's release, but each broker lists the versions of each
//! request that it takes. librdkafka shows that list only in its debug log.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rdkafka::client::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};

use super::client::{Handle, Settings, TIMEOUT};
use crate::brokers::BrokerError;

const OLDEST_RELEASE: &str = "3.9";
/// The version of the Fetch request that came with that release.
const OLDEST_FETCH: u16 = 17;
const POLL_PAUSE: Duration = Duration::from_millis(10);

#[derive(Default)]
struct NewestFetch(OnceLock<u16>);

impl ClientContext for NewestFetch {
    fn log(&self, _: RDKafkaLogLevel, _: &str, line: &str) {
        let range =
            line.split_once("ApiKey Fetch (1) Versions ").and_then(|it| it.1.split_once(".."));
        if let Some(version) = range.and_then(|(_, newest)| newest.parse().ok()) {
            self.0.get_or_init(|| version);
        }
    }
}

impl ConsumerContext for NewestFetch {}

/// Asks one bootstrap server, on a connection of its own.
pub async fn check(settings: &Settings, servers: &str) -> Result<(), BrokerError> {
    let client: Handle<BaseConsumer<NewestFetch>> =
        settings.verbose().create(&[], NewestFetch::default())?;
    let asked = tokio::task::spawn_blocking(move || {
        let deadline = Instant::now() + TIMEOUT;
        client.client().fetch_cluster_id(TIMEOUT);
        while client.context().0.get().is_none() && Instant::now() < deadline {
            client.poll(POLL_PAUSE);
        }
        client.context().0.get().copied()
    });
    match asked.await.ok().flatten() {
        // A slow answer is no reason to refuse a cluster that has just been reached.
        None | Some(OLDEST_FETCH..) => Ok(()),
        Some(version) => Err(BrokerError::config(format!("{servers} is older than Kafka {OLDEST_RELEASE}, the oldest supported release: its newest Fetch request is version {version}, and {OLDEST_RELEASE} has {OLDEST_FETCH}")).with_remedy("upgrade the cluster")),
    }
}

#[cfg(test)]
mod tests {
    use rdkafka::mocking::MockCluster;
    use rdkafka::types::RDKafkaApiKey;

    use super::*;

    #[tokio::test]
    async fn a_broker_with_the_requests_of_an_older_release_is_refused() {
        let cluster = MockCluster::new(1).unwrap();
        cluster.apiversion(RDKafkaApiKey::Fetch, Some(0), Some(16)).unwrap();
        let settings = Settings::plain(&cluster.bootstrap_servers());
        let error = check(&settings, "old:9092").await.unwrap_err();
        assert!(
            error.is_permanent()
                && error.to_string().starts_with("old:9092 is older than Kafka 3.9"),
            "{error}"
        );
    }
}
