//! Keeps one broker's taps as they are ordered, and audits their copies against its counters.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{join_all, select_all};
use ractor::{Actor, ActorRef};
use tokio::sync::watch;
use tokio::time::Instant;

use super::metadata_refresher::PAUSE_PER_ADDRESS;
use super::watched::{Round, TapReport};
use super::{Intake, Outcome, WatchedBroker};
use crate::brokers::{Fault, Standing, Tap, Topology};
use crate::export::metrics::Metrics;
use crate::model::sampling::Interest;
use crate::model::tapping::{
    Auditor, CopyCounts, NodeReading, Placement, Planner, TapOrder, TapPlan,
};
use crate::model::{Micros, Survey};
use crate::{clock, lock};

/// A round takes five management calls on each node.
const SHORTEST_PERIOD: Duration = Duration::from_millis(500);
/// Each refusal is a line in the broker's log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);
/// A copy made on another node may still be on its way to a total tap's queue for this long.
const CROSSING_TIME: Micros = Micros::millis(500);

#[derive(Clone)]
pub struct TapKeeper {
    pub broker: Arc<WatchedBroker>,
    pub nodes: Vec<(Arc<dyn Tap>, Arc<dyn Topology>)>,
    pub intake: Intake,
    pub counts: Arc<Mutex<CopyCounts>>,
    pub metrics: Arc<Metrics>,
}

pub struct State {
    orders: watch::Receiver<Vec<TapOrder>>,
    interest: watch::Receiver<Arc<Interest>>,
    connections: Vec<watch::Receiver<()>>,
    /// While a tap is ordered.
    tapping: Option<Tapping>,
}

struct Tapping {
    planner: Planner,
    auditor: Auditor,
    plan: TapPlan,
    addresses: usize,
}

impl Actor for TapKeeper {
    type Msg = Round;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Round>, (): ()) -> Outcome<State> {
        myself.cast(Round)?;
        let (orders, interest) =
            (self.broker.tap_orders.subscribe(), self.broker.interest.subscribe());
        let connections =
            self.broker.adapter.nodes().into_iter().map(|node| node.connection_changed).collect();
        Ok(State { orders, interest, connections, tapping: None })
    }

    async fn handle(&self, myself: ActorRef<Round>, Round: Round, state: &mut State) -> Outcome {
        let (began, began_at) = (Instant::now(), clock::now());
        let mut orders = state.orders.borrow_and_update().clone();
        orders.retain(|order| order.is_in_force(began_at));
        let outcome = if orders.is_empty() {
            state.tapping = None;
            self.remove().await
        } else {
            self.tap(&orders, began_at, state).await
        };

        let mut pause = SHORTEST_PERIOD.max(self.broker.config.sample_interval.as_duration());
        pause = pause
            .max(PAUSE_PER_ADDRESS * state.tapping.as_ref().map_or(0, |it| it.addresses as u32));
        let is_working = outcome.is_ok();
        if outcome.as_ref().is_err_and(|fault| fault.needs_a_person) && !orders.is_empty() {
            pause = PAUSE_AFTER_REFUSAL;
        }
        let ends = orders.iter().filter_map(|order| order.until);
        pause = ends.map(|until| (until - began_at).as_duration()).fold(pause, Duration::min);
        let left_out = state.tapping.as_ref().map_or(0, |it| it.plan.left_out);
        self.broker.tap_report.send_replace(TapReport { began_at, fault: outcome.err(), left_out });

        let State { orders: news, interest, connections, tapping } = state;
        let reconnected = select_all(connections.iter_mut().map(|it| Box::pin(it.changed())));
        let plan_changed = async {
            let Some(tapping) = tapping.as_mut().filter(|_| is_working) else {
                return std::future::pending().await;
            };
            // Until a new reply address is tapped its replies are missed, so that cannot wait.
            while tapping.planner.plan(&orders, &interest.borrow_and_update().clone(), clock::now())
                == tapping.plan
            {
                let _ = interest.changed().await;
            }
        };
        tokio::select! {
            () = tokio::time::sleep_until(began + pause) => {}
            _ = news.changed() => {}
            _ = reconnected => {}
            () = plan_changed => {}
        }
        Ok(myself.cast(Round)?)
    }
}

impl TapKeeper {
    async fn remove(&self) -> Result<(), Fault> {
        let removed =
            join_all(self.nodes.iter().map(async |(tap, topology)| match tap.remove().await {
                Err(_) if matches!(topology.survey().await, Ok(Standing::Passive)) => Ok(()),
                removed => removed,
            }));
        removed.await.into_iter().collect()
    }

    async fn tap(
        &self,
        orders: &[TapOrder],
        began_at: Micros,
        state: &mut State,
    ) -> Result<(), Fault> {
        let tapping = match &mut state.tapping {
            Some(tapping) => tapping,
            None => {
                if let Some(cost) = self.nodes.iter().find_map(|(tap, _)| tap.cost()) {
                    tracing::warn!("broker {}: {}", self.broker.config.name, cost.message);
                }
                let mut planner = Planner::new(self.broker.config.routes.clone());
                let surveys = self.survey().await;
                planner.add_surveys(surveys.iter().flatten().flatten(), clock::now());
                state.tapping.insert(Tapping {
                    planner,
                    auditor: Auditor::default(),
                    plan: TapPlan::default(),
                    addresses: 0,
                })
            }
        };
        let interest = state.interest.borrow_and_update().clone();
        tapping.plan = tapping.planner.plan(orders, &interest, clock::now());

        let placements = join_all(self.nodes.iter().map(|(tap, _)| tap.place(&tapping.plan))).await;
        let before = std::mem::take(&mut *lock(&self.counts));
        if self.nodes.iter().all(|(tap, _)| tap.is_total()) {
            return self.vouch(placements, &mut tapping.auditor, began_at).await;
        }
        let surveys = self.survey().await;
        tapping.planner.add_surveys(surveys.iter().flatten().flatten(), clock::now());
        let steps = self.nodes.iter().zip(placements).zip(surveys);
        let caught_up = join_all(steps.map(async |(((tap, _), placement), survey)| {
            let Some(survey) = survey? else { return Ok(None) };
            let placement = placement?;
            tap.catch_up().await.map(|()| Some((tap, placement, survey)))
        }));
        let caught_up = caught_up.await.into_iter().filter_map(Result::transpose);
        // The sooner this is taken, the closer the copies can be held to the counters.
        let after = std::mem::take(&mut *lock(&self.counts));

        let readings = join_all(caught_up.map(async |node| {
            let (tap, placement, survey) = node?;
            Ok(NodeReading { placement, survey, unbroken_since: tap.unbroken_since().await? })
        }));
        let readings = readings.await.into_iter().collect::<Result<Vec<_>, Fault>>();
        let observations = match &readings {
            Ok(nodes) => {
                tapping.addresses =
                    nodes.iter().map(|node| node.survey.addresses.len()).max().unwrap_or(0);
                tapping.auditor.add_round(&tapping.plan, nodes, before, after)
            }
            Err(_) => vec![tapping.auditor.add_failure([before, after], began_at, clock::now())],
        };
        self.metrics.count_dropped("tap", "not_copied", tapping.auditor.take_missed());
        self.intake.send(observations).await;
        readings.map(drop)
    }

    /// The rest of a round, for taps that need no counters.
    async fn vouch(
        &self,
        placements: Vec<Result<Placement, Fault>>,
        auditor: &mut Auditor,
        began_at: Micros,
    ) -> Result<(), Fault> {
        let steps = (0..).zip(&self.nodes).zip(placements);
        let nodes = join_all(steps.map(async |((index, (tap, _)), placement)| {
            placement?;
            tap.catch_up().await?;
            Ok((index, tap.unbroken_since().await?))
        }));
        let nodes = nodes.await.into_iter().collect::<Result<Vec<_>, Fault>>();
        let observations = match &nodes {
            Ok(nodes) => auditor.add_total_round(nodes, began_at - CROSSING_TIME),
            Err(_) => vec![auditor.add_failure(Default::default(), began_at, clock::now())],
        };
        self.intake.send(observations).await;
        nodes.map(drop)
    }

    /// Nothing for a node that is passive.
    async fn survey(&self) -> Vec<Result<Option<Survey>, Fault>> {
        let surveys =
            self.nodes.iter().map(async |(_, topology)| match topology.survey().await? {
                Standing::Active { survey, .. } => Ok(Some(survey)),
                Standing::Passive => Ok(None),
            });
        join_all(surveys).await
    }
}
