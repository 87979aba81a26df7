//! Reads every member's database, and merges what they hold.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{PartialResult, QUERY_TIMEOUT, Queries, QueryError};
use crate::clock;
use crate::cluster::{Cluster, Rpc};
use crate::model::cluster::Member;
use crate::model::{FlowId, Timestamp};
use crate::store::{
    self, AuditEntry, Calls, FlowFilter, History, Reader, RouteOperations, RouteSeries,
    RouteTotals, StoredFlow, StoredGap, Window,
};

/// A query that each member runs on its own database.
trait Lookup: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    const NAME: &str;
    type Found: Serialize + DeserializeOwned + Send + 'static;

    fn run(&self, reader: &Reader) -> store::Result<Self::Found>;
}

#[derive(Serialize, Deserialize)]
struct Asked<L>(L);

impl<L: Lookup> Rpc for Asked<L> {
    const NAME: &str = L::NAME;
    type Answer = Option<L::Found>;
}

/// A window, and a route's name or pattern if only some routes are wanted.
#[derive(Clone, Serialize, Deserialize)]
struct Scope {
    from: Timestamp,
    to: Timestamp,
    #[serde(default)]
    route: Option<String>,
}

impl Scope {
    fn new(Window { from, to }: Window, route: Option<&str>) -> Self {
        Self { from, to, route: route.map(str::to_owned) }
    }

    fn window(&self) -> Window {
        Window { from: self.from, to: self.to }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Totals(Scope);

impl Lookup for Totals {
    const NAME: &str = "totals";
    type Found = (Vec<RouteTotals>, Vec<StoredGap>);

    fn run(&self, reader: &Reader) -> store::Result<Self::Found> {
        let window = self.0.window();
        Ok((reader.route_totals(window, self.0.route.as_deref())?, reader.gaps(window)?))
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Operations(Scope);

impl Lookup for Operations {
    const NAME: &str = "operations";
    type Found = RouteOperations;

    fn run(&self, reader: &Reader) -> store::Result<Self::Found> {
        reader.operations(self.0.window(), self.0.route.as_deref())
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct CallTotals(Window);

impl Lookup for CallTotals {
    const NAME: &str = "calls";
    type Found = Calls;

    fn run(&self, reader: &Reader) -> store::Result<Self::Found> {
        reader.calls(self.0)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct RouteNames;

impl Lookup for RouteNames {
    const NAME: &str = "route names";
    type Found = Vec<store::RouteName>;

    fn run(&self, reader: &Reader) -> store::Result<Self::Found> {
        reader.route_names()
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Series(Window, Vec<String>);

impl Lookup for Series {
    const NAME: &str = "series";
    type Found = (Vec<RouteSeries>, Vec<StoredGap>);

    fn run(&self, reader: &Reader) -> store::Result<Self::Found> {
        Ok((reader.route_series(self.0, &self.1)?, reader.gaps(self.0)?))
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Flows(FlowFilter, u32);

impl Lookup for Flows {
    const NAME: &str = "flows";
    type Found = Vec<StoredFlow>;

    fn run(&self, reader: &Reader) -> store::Result<Self::Found> {
        let mut found = reader.flows(&self.0, self.1)?;
        for stored in found.iter_mut().filter(|_| self.0.id.is_some()) {
            stored.flow.events = reader.timeline(stored)?;
        }
        Ok(found)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct NotCompleted(Vec<FlowId>);

impl Lookup for NotCompleted {
    const NAME: &str = "not completed";
    type Found = HashSet<FlowId>;

    fn run(&self, reader: &Reader) -> store::Result<Self::Found> {
        reader.not_completed_among(&self.0)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct StoredHistory(Timestamp);

impl Lookup for StoredHistory {
    const NAME: &str = "history";
    type Found = History;

    fn run(&self, reader: &Reader) -> store::Result<Self::Found> {
        reader.history(self.0)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Audit(u32);

impl Lookup for Audit {
    const NAME: &str = "audit";
    type Found = Vec<AuditEntry>;

    fn run(&self, reader: &Reader) -> store::Result<Self::Found> {
        reader.audit(self.0)
    }
}

pub fn serve(cluster: &Cluster, queries: &Arc<Queries>) {
    async fn look_up<L: Lookup>(
        queries: Arc<Queries>,
        _: Member,
        Asked(lookup): Asked<L>,
    ) -> Option<L::Found> {
        queries.read(move |reader| lookup.run(reader)).await.ok()
    }
    cluster.serve(queries, look_up::<Totals>);
    cluster.serve(queries, look_up::<Operations>);
    cluster.serve(queries, look_up::<CallTotals>);
    cluster.serve(queries, look_up::<RouteNames>);
    cluster.serve(queries, look_up::<Series>);
    cluster.serve(queries, look_up::<Flows>);
    cluster.serve(queries, look_up::<NotCompleted>);
    cluster.serve(queries, look_up::<StoredHistory>);
    cluster.serve(queries, look_up::<Audit>);
}

impl Queries {
    /// Runs a lookup on every member. A member that has gone since `since` may hold some of the
    /// results, and so is reported as missing.
    async fn look_up<L: Lookup>(
        &self,
        lookup: L,
        since: Timestamp,
    ) -> Result<(Vec<L::Found>, PartialResult), QueryError> {
        let own = lookup.clone();
        let asked = Asked(lookup);
        let own = self.read(move |reader| own.run(reader));
        let Some(cluster) = &self.cluster else {
            return Ok((vec![own.await?], PartialResult::default()));
        };
        let (own, mut answers) = tokio::join!(own, cluster.ask_all(&asked, QUERY_TIMEOUT));
        let mut found = vec![own?];
        for (member, answer) in answers.given {
            match answer {
                Some(answer) => found.push(answer),
                None => answers.missing.push(member.name),
            }
        }
        Ok((found, PartialResult::without(answers.missing).and(self.absent_since(since))))
    }

    pub fn absent_since(&self, since: Timestamp) -> PartialResult {
        let since = since.max(clock::now() - self.config.agent.retention);
        PartialResult::without(
            self.cluster.iter().flat_map(|cluster| cluster.absent_since(since)).collect(),
        )
    }

    /// The totals of each route over all members, sorted by broker and address. With `route`, the totals
    /// of routes that it does not select may be left empty.
    pub async fn totals(
        &self,
        window: Window,
        route: Option<&str>,
    ) -> Result<(Vec<RouteTotals>, Vec<StoredGap>, PartialResult), QueryError> {
        let (found, partial_result) =
            self.look_up(Totals(Scope::new(window, route)), window.from).await?;
        let (routes, gaps): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        let mut merged = BTreeMap::<_, RouteTotals>::new();
        for route in routes.into_iter().flatten() {
            let key = (route.broker.clone(), route.address.clone());
            merged.entry(key).and_modify(|sum| sum.merge(&route)).or_insert(route);
        }
        Ok((merged.into_values().collect(), gaps.concat(), partial_result))
    }

    /// The totals of each route's operations over all members.
    pub async fn operations(
        &self,
        window: Window,
        route: Option<&str>,
    ) -> Result<RouteOperations, QueryError> {
        let (found, _) = self.look_up(Operations(Scope::new(window, route)), window.from).await?;
        let mut merged = RouteOperations::new();
        for (route, operations) in found.into_iter().flatten() {
            merged.entry(route).or_default().merge(&operations);
        }
        Ok(merged)
    }

    /// Who has called whom, over all members.
    pub async fn calls(&self, window: Window) -> Result<(Calls, PartialResult), QueryError> {
        let (found, partial_result) = self.look_up(CallTotals(window), window.from).await?;
        let mut merged = Calls::new();
        for (call, totals) in found.into_iter().flatten() {
            merged.entry(call).or_default().merge(totals);
        }
        Ok((merged, partial_result))
    }

    /// The broker and address of each route that any member has traced.
    pub async fn route_names(&self) -> Result<(Vec<store::RouteName>, PartialResult), QueryError> {
        let (found, partial_result) = self.look_up(RouteNames, Timestamp::MIN).await?;
        Ok((found.concat(), partial_result))
    }

    /// The series of each route over all members, sorted by broker and address.
    pub async fn series(
        &self,
        window: Window,
        addresses: Vec<String>,
    ) -> Result<(Vec<RouteSeries>, Vec<StoredGap>, PartialResult), QueryError> {
        let (found, partial_result) = self.look_up(Series(window, addresses), window.from).await?;
        let (routes, gaps): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        let mut merged = BTreeMap::<_, RouteSeries>::new();
        for route in routes.into_iter().flatten() {
            let add = |sum: &mut RouteSeries| {
                sum.traced_since = sum.traced_since.min(route.traced_since);
                for (start, totals) in &route.steps {
                    sum.steps.entry(*start).or_default().merge(totals);
                }
            };
            let key = (route.broker.clone(), route.address.clone());
            merged.entry(key).and_modify(add).or_insert(route);
        }
        Ok((merged.into_values().collect(), gaps.concat(), partial_result))
    }

    /// The first `limit` flows that pass the filter. A flow requested by id includes its timeline.
    pub async fn flows(
        &self,
        filter: FlowFilter,
        limit: u32,
    ) -> Result<(Vec<StoredFlow>, PartialResult), QueryError> {
        let since = filter.since.max(filter.seen_since).unwrap_or(Timestamp::MIN);
        let oldest_first = filter.oldest_first;
        let is_by_id = filter.id.is_some();
        let (found, partial_result) = self.look_up(Flows(filter, limit), since).await?;
        let mut flows = found.concat();
        // Two members can hold the same flow, as after a network partition. Keep the copy with the
        // higher-ranked state.
        flows.sort_by_key(|stored| (stored.flow.id, Reverse(stored.flow.state.rank())));
        flows.dedup_by(|later, kept| later.cursor() == kept.cursor() || is_by_id);
        flows.sort_by_key(StoredFlow::cursor);
        if !oldest_first {
            flows.reverse();
        }
        flows.truncate(limit as usize);
        Ok((flows, partial_result))
    }

    pub async fn not_completed_among(
        &self,
        ids: Vec<FlowId>,
    ) -> Result<HashSet<FlowId>, QueryError> {
        Ok(self.look_up(NotCompleted(ids), Timestamp::MAX).await?.0.into_iter().flatten().collect())
    }

    pub async fn history(&self, retained_since: Timestamp) -> Result<History, QueryError> {
        let found = self.look_up(StoredHistory(retained_since), Timestamp::MAX).await?.0;
        Ok(found.into_iter().fold(History::default(), History::merge))
    }

    /// The audit log of all members, newest first.
    pub async fn audit(&self, limit: u32) -> Result<(Vec<AuditEntry>, PartialResult), QueryError> {
        let (found, partial_result) = self.look_up(Audit(limit), Timestamp::MIN).await?;
        let mut entries = found.concat();
        entries.sort_by_key(|entry| Reverse(entry.at));
        entries.truncate(limit as usize);
        Ok((entries, partial_result))
    }
}
