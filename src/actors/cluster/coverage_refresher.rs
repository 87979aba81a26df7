//! Gives the store writer each route's coverage over the whole cluster, for the route's spans.
//!
//! A node's reader counts the requests, and the owners of the shards see them. So no single
//! member's database shows a route's coverage.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::actors::Outcome;
use crate::actors::messages::WriterMessage;
use crate::actors::polling::Poller;
use crate::actors::supervisor::Address;
use crate::clock;
use crate::cluster::{Cluster, Rpc};
use crate::model::Name;
use crate::model::stats::coverage::ratio;
use crate::store::{Database, Reader, Window};

const PERIOD: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct CountRequests(Window);

#[derive(Serialize, Deserialize)]
struct RequestCount {
    broker: Name,
    route: Name,
    seen: u64,
    counted: u64,
}

impl Rpc for CountRequests {
    const NAME: &str = "count requests";
    /// `None` if the member could not read its database.
    type Answer = Option<Vec<RequestCount>>;
}

/// Every member answers, also one that exports no spans itself.
pub fn serve(cluster: &Cluster, database: &Database) {
    cluster.serve(database, |database, _, CountRequests(window)| count(database, window));
}

async fn count(database: Database, window: Window) -> Option<Vec<RequestCount>> {
    let read =
        tokio::task::spawn_blocking(move || Reader::open(&database)?.route_totals(window, None));
    let counts = read.await.ok()?.ok()?.into_iter().filter_map(|totals| {
        Some(RequestCount {
            seen: totals.seen,
            counted: totals.counted(),
            broker: totals.broker,
            route: totals.address?,
        })
    });
    Some(counts.collect())
}

#[derive(Clone)]
pub struct CoverageRefresher {
    pub cluster: Arc<Cluster>,
    pub broker_names: Vec<Name>,
    pub database: Database,
    pub writer: Address<WriterMessage>,
}

impl Poller for CoverageRefresher {
    type State = ();

    async fn start(&self) -> Outcome {
        Ok(())
    }

    async fn poll(&self, (): &mut ()) -> Outcome {
        let counts = self.count_everywhere().await.unwrap_or_default();
        let coverage = self.broker_names.iter().map(|broker| coverage_of(broker, &counts));
        self.writer.send(WriterMessage::ClusterCoverage(coverage.collect())).await;
        tokio::time::sleep(PERIOD).await;
        Ok(())
    }
}

impl CoverageRefresher {
    /// Returns `None` if any member's counts are missing, since the coverage is then unknown.
    async fn count_everywhere(&self) -> Option<Vec<RequestCount>> {
        let window = Window::recent(clock::now());
        let mut counts = count(self.database.clone(), window).await?;
        let answers = self.cluster.ask_all(&CountRequests(window), PERIOD).await;
        if !answers.missing.is_empty() || !self.cluster.absent_since(window.from).is_empty() {
            return None;
        }
        for (_, answer) in answers.given {
            counts.extend(answer?);
        }
        Some(counts)
    }
}

fn coverage_of(broker: &Name, counts: &[RequestCount]) -> HashMap<Name, f64> {
    let mut sums = HashMap::<&Name, (u64, u64)>::default();
    for count in counts.iter().filter(|count| count.broker == *broker) {
        let (seen, counted) = sums.entry(&count.route).or_default();
        *seen += count.seen;
        *counted += count.counted;
    }
    sums.into_iter()
        .filter_map(|(route, (seen, counted))| Some((route.clone(), ratio(seen, counted)?)))
        .collect()
}
