//! Reads the database and the brokers' current state, merged over the members of a cluster.

pub mod snapshot;
pub mod stored;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use utoipa::ToSchema;

use crate::actors::WatchedBroker;
use crate::cluster::Cluster;
use crate::config::Config;
use crate::model::Name;
use crate::store::{self, Database, Reader};

/// How long another member may take to answer.
pub const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// The most queries that run at once, so that readers cannot starve the writer.
const MAX_QUERIES: usize = 2;

pub struct Queries {
    config: Arc<Config>,
    brokers: Arc<[Arc<WatchedBroker>]>,
    database: Database,
    cluster: Option<Arc<Cluster>>,
    permits: Arc<Semaphore>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read the database: {0}")]
pub struct QueryError(String);

impl Queries {
    /// In a cluster, this also starts to answer the other members' queries.
    pub fn start(
        config: Arc<Config>,
        brokers: Arc<[Arc<WatchedBroker>]>,
        database: Database,
        cluster: Option<Arc<Cluster>>,
    ) -> Arc<Self> {
        let permits = Arc::new(Semaphore::new(MAX_QUERIES));
        let queries = Arc::new(Self { config, brokers, database, cluster, permits });
        if let Some(cluster) = &queries.cluster {
            stored::serve(cluster, &queries);
            cluster.serve(&queries, snapshot::describe);
        }
        queries
    }

    /// Runs a query on this member's database alone.
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Reader) -> store::Result<T> + Send + 'static,
    ) -> Result<T, QueryError> {
        let permit = self.permits.clone().acquire_owned().await;
        let database = self.database.clone();
        let read = tokio::task::spawn_blocking(move || {
            let _held_even_if_the_client_leaves = permit;
            query(&Reader::open(&database)?)
        });
        let found = read.await.map_err(|error| QueryError(error.to_string()))?;
        found.map_err(|error| QueryError(error.to_string()))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PartialResult {
    /// A member of the cluster did not answer, or has gone with flows of the time asked for.
    pub partial: bool,
    pub missing_members: Vec<String>,
}

impl PartialResult {
    pub fn without(members: Vec<Name>) -> Self {
        Self::default().and(Self {
            partial: true,
            missing_members: members.iter().map(ToString::to_string).collect(),
        })
    }

    pub fn and(self, other: Self) -> Self {
        let mut missing_members = [self.missing_members, other.missing_members].concat();
        missing_members.sort();
        missing_members.dedup();
        Self { partial: !missing_members.is_empty(), missing_members }
    }
}
