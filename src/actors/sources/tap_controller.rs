//! Makes one broker's taps match its schedule, and proves for which periods their copies are
//! complete.
//!
//! A missing reply proves a timeout only if the tap copied every message. So each round installs
//! the planned taps on every node, waits until the copies made so far have been read, and has the
//! [`TapReconciler`] turn the result into completeness claims or gaps. A tap that proves by
//! counters has its copies compared with the broker's counters. A tap that proves by marker needs
//! no counters.
//!
//! - A claim goes through the reader of its node, so that it cannot overtake that node's copies.
//! - A round's gaps are sent before its claims.
//! - A round that fails on any node claims nothing.
//! - In a cluster only the tap leader controls taps, and it controls those of all nodes. Every
//!   member removes its own tap from the nodes that it does not read.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all, select_all};
use tokio::sync::watch;
use tokio::time::Instant;

use super::tap_handle::{LocalTap, TapCommand, TapHandle, TapLocation};
use super::tap_store::TapStore;
use crate::actors::cluster::state::{Assignment, RoleState};
use crate::actors::polling::Poller;
use crate::actors::watched::TapReport;
use crate::actors::{ObservationSender, Outcome, WatchedBroker};
use crate::brokers::BrokerError;
use crate::clock;
use crate::export::metrics::Metrics;
use crate::model::bounds::Bound;
use crate::model::capture::profile::Proof;
use crate::model::capture::tap::{
    CopyCounts, InstalledTap, NodeRound, TapChange, TapPlan, TapPlanner, TapReconciler,
    TapSchedule, TapSpec,
};
use crate::model::capture::watch_list::WatchList;
use crate::model::explain::diagnostics::{Note, NoteKind};
use crate::model::glob::Glob;
use crate::model::observation::{Completeness, Scope};
use crate::model::route::RouteRules;
use crate::model::stats::queue_snapshot::QueueKind;
use crate::model::{Observation, TimeDelta, Timestamp};
use crate::store::{AuditEntry, Database};

/// A round takes five management calls on each node.
const SHORTEST_PERIOD: Duration = Duration::from_millis(500);
/// A tap that proves by marker checks the broker's alarms in each round, so a long
/// `sample_interval` must not delay its rounds.
const LONGEST_MARKER_PERIOD: Duration = Duration::from_secs(2);
const END_SHOWN_FOR: TimeDelta = TimeDelta::minutes(60);
/// Long, because each refusal adds a line to the broker's log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);
/// How long a copy from another node may take to reach the queue of a tap that proves by marker.
const CROSSING_TIME: TimeDelta = TimeDelta::millis(500);

#[derive(Clone)]
pub struct TapController {
    pub broker: Arc<WatchedBroker>,
    pub taps: Vec<LocalTap>,
    pub sender: ObservationSender,
    pub metrics: Arc<Metrics>,
    pub database: Database,
}

pub struct State {
    schedule: watch::Receiver<TapSchedule>,
    watch_list: watch::Receiver<Arc<WatchList>>,
    connections: Vec<watch::Receiver<()>>,
    assignment: Option<watch::Receiver<Arc<Assignment>>>,
    store: TapStore,
    /// Present while a tap is scheduled.
    tapping: Option<Tapping>,
    /// When a tap was last checked before this actor started. Cleared after the first round.
    interrupted_at: Option<Timestamp>,
}

struct Tapping {
    planner: TapPlanner,
    reconciler: TapReconciler,
    plan: TapPlan,
    snapshot_period: Duration,
    has_warned_of_cost: bool,
}

impl Poller for TapController {
    type State = State;

    async fn start(&self) -> Outcome<State> {
        let schedule = self.broker.tap_schedule.subscribe();
        let watch_list = self.broker.watch_list.subscribe();
        let connections =
            self.broker.adapter.nodes().into_iter().map(|node| node.connection_changed).collect();
        let assignment = self
            .broker
            .cluster_state
            .as_ref()
            .map(|cluster_state| cluster_state.assignment.subscribe());
        let last_round = self.broker.tap_report.borrow().began_at;
        let interrupted_at =
            Some(last_round).filter(|at| *at > Timestamp::EPOCH && assignment.is_none());
        Ok(State {
            schedule,
            watch_list,
            connections,
            assignment,
            store: TapStore::default(),
            tapping: None,
            interrupted_at,
        })
    }

    async fn poll(&self, state: &mut State) -> Outcome {
        let began = Instant::now();
        let began_at = clock::now();
        let schedule = state.schedule.borrow_and_update().clone();
        let specs = schedule.in_force(began_at);
        state.store.keep_current(&self.broker, &self.database).await;
        let assignment =
            state.assignment.as_mut().map(|assignment| assignment.borrow_and_update().clone());
        // The adapter reports a removal that fails, and the next round tries again.
        join_all(self.taps.iter().filter(|it| !it.is_assigned()).map(|it| it.tap.control.remove()))
            .await;

        let handles = self.handles(assignment.as_deref());
        let outcome = if specs.is_empty() {
            state.tapping = None;
            join_all(handles.iter().map(|handle| handle.take(TapCommand::Remove)))
                .await
                .into_iter()
                .try_for_each(|it| it.map(drop))
        } else if handles.is_empty() {
            state.tapping = None;
            Err(BrokerError::transient("no node is being read from here yet"))
        } else {
            self.tap(&handles, &specs, began_at, state).await
        };

        state.interrupted_at = None;
        let mut pause = SHORTEST_PERIOD.max(self.broker.config.sample_interval.as_duration());
        pause = pause.max(state.tapping.as_ref().map_or(Duration::ZERO, |it| it.snapshot_period));
        let is_working = outcome.is_ok();
        let mut self_ended = None;
        if specs.is_empty() {
            let last = self.broker.tap_report.borrow().self_ended.clone();
            self_ended = last.filter(|(at, _)| began_at - *at < END_SHOWN_FOR);
        } else if self.proves_by_marker() {
            pause = pause.min(LONGEST_MARKER_PERIOD);
            if !is_working {
                self_ended =
                    self.cancel_if_ended(&handles, &specs).await.map(|note| (began_at, note));
            }
        }
        if outcome.as_ref().is_err_and(|error| error.is_permanent()) && !specs.is_empty() {
            pause = PAUSE_AFTER_REFUSAL;
        }
        let ends = specs.iter().filter_map(|spec| spec.until);
        pause = ends.map(|until| (until - began_at).as_duration()).fold(pause, Duration::min);

        let plan = state.tapping.as_ref().map(|it| &it.plan);
        let (left_out, named) =
            plan.map_or((0, 0), |it| (it.left_out, it.addresses.len() + it.probes.len()));
        let newly_left_out = left_out.saturating_sub(self.broker.tap_report.borrow().left_out);
        self.metrics.count_overflow(Bound::TappedAddresses, newly_left_out as u64);
        self.broker.tap_report.send_replace(TapReport {
            began_at,
            schedule_version: schedule.version,
            error: outcome.err(),
            left_out,
            named,
            self_ended,
        });

        let State { schedule, watch_list, connections, assignment, tapping, .. } = state;
        let assignment_changed =
            OptionFuture::from(assignment.as_mut().map(watch::Receiver::changed));
        let reconnected = select_all(connections.iter_mut().map(|it| Box::pin(it.changed())));
        let plan_changed = async {
            let Some(tapping) = tapping.as_mut().filter(|_| is_working) else {
                return std::future::pending().await;
            };
            // A new reply address misses replies until it is tapped, so a change of plan starts the
            // next round at once.
            while tapping.planner.plan(
                &specs,
                &watch_list.borrow_and_update().clone(),
                clock::now(),
            ) == tapping.plan
            {
                let _ = watch_list.changed().await;
            }
        };
        tokio::select! {
            () = tokio::time::sleep_until(began + pause) => {}
            _ = schedule.changed() => {}
            _ = reconnected => {}
            Some(_) = assignment_changed => {}
            () = plan_changed => {}
        }
        Ok(())
    }
}

impl TapController {
    fn proves_by_marker(&self) -> bool {
        self.taps.iter().all(|it| it.tap.capture.profile().proof == Some(Proof::Marker))
    }

    /// If the tap has ended itself, stops all of `specs`, even those from the configuration, so
    /// that only a user can start it again. Returns a note for that user.
    async fn cancel_if_ended(&self, handles: &[TapHandle<'_>], specs: &[TapSpec]) -> Option<Note> {
        let reasons = join_all(handles.iter().map(TapHandle::end_reason)).await;
        let reason = reasons.into_iter().flatten().flatten().next()?;
        let now = clock::now();
        let broker = &self.broker.config.name;
        self.broker.tap_scheduler.apply(TapChange::Stop(specs.to_vec())).await;

        for spec in specs {
            let entry = AuditEntry {
                at: now,
                actor: "brokerscope".to_owned(),
                action: "TAP_ENDED".to_owned(),
                broker: broker.to_string(),
                subject: spec.route.as_ref().map_or("*", Glob::pattern).to_owned(),
                detail: Some(reason.to_string()),
                job: None,
            };
            let database = self.database.clone();
            let recorded = tokio::task::spawn_blocking(move || entry.record(&database)).await;
            if let Ok(Err(error)) = recorded {
                tracing::warn!("cannot write the end of the tap to the audit log: {error}");
            }
        }

        let BrokerError { cause, remedy, .. } = reason;
        let remedy = remedy.unwrap_or_default();
        let message =
            format!("the tap on broker {broker} ended itself at {}, as {cause}", now.to_iso());
        tracing::warn!("{message}; {remedy}");
        Some(Note::new(NoteKind::TapEnded, message, remedy))
    }

    /// The taps that this agent controls: in a cluster, those of every node or of none.
    fn handles(&self, assignment: Option<&Assignment>) -> Vec<TapHandle<'_>> {
        let local = |node, tap| TapHandle { node, location: TapLocation::Local(tap) };
        let Some((cluster_state, assignment)) = self.broker.cluster_state.as_ref().zip(assignment)
        else {
            return self.taps.iter().map(|tap| local(tap.source.node.index, tap)).collect();
        };
        let cluster = &*cluster_state.cluster;
        let mut handles = Vec::new();
        for (node, reader) in
            assignment.connected_readers().filter(|_| assignment.tap_leader() == Some(&cluster.own))
        {
            if reader.member == cluster.own {
                let node_roles = self.taps.iter().zip(&assignment.roles.node_roles);
                handles.extend(
                    node_roles
                        .filter(|(_, it)| it.state == RoleState::On && it.key == node)
                        .map(|(tap, _)| local(node, tap)),
                );
            } else {
                handles.extend(reader.indexes.iter().map(|&index| {
                    let member = reader.member.clone();
                    let broker = self.broker.config.name.clone();
                    TapHandle {
                        node,
                        location: TapLocation::Remote { cluster, member, broker, index },
                    }
                }));
            }
        }
        handles
    }

    /// Runs one round: installs the plan on every node, and reports claims or gaps.
    async fn tap(
        &self,
        handles: &[TapHandle<'_>],
        specs: &[TapSpec],
        began_at: Timestamp,
        state: &mut State,
    ) -> Result<(), BrokerError> {
        let rules = RouteRules::clone(&self.broker.config.routes.get());
        let snapshot_all = || join_all(handles.iter().map(TapHandle::snapshot));
        let tapping = match &mut state.tapping {
            Some(tapping) => tapping,
            None => {
                let mut planner = TapPlanner::new(rules.clone());
                planner
                    .add_snapshots(snapshot_all().await.iter().flatten().flatten(), clock::now());
                state.tapping.insert(Tapping {
                    planner,
                    reconciler: TapReconciler::resuming(state.interrupted_at),
                    plan: TapPlan::default(),
                    snapshot_period: Duration::ZERO,
                    has_warned_of_cost: false,
                })
            }
        };

        let watch_list = state.watch_list.borrow_and_update().clone();
        tapping.planner.rules = rules;
        tapping.plan = tapping.planner.plan(specs, &watch_list, clock::now());
        let placements = join_all(handles.iter().map(|handle| handle.place(&tapping.plan))).await;

        if self.proves_by_marker() {
            if !tapping.has_warned_of_cost && placements.iter().any(Result::is_ok) {
                tapping.has_warned_of_cost = true;
                let cost = self.taps[0].tap.control.cost().message;
                tracing::warn!("broker {}: {cost}", self.broker.config.name);
            }
            return self
                .claim_complete(handles, placements, &mut tapping.reconciler, began_at)
                .await;
        }

        let (before, counted_before) = take_counts(handles).await;
        let snapshots = snapshot_all().await;
        tapping.planner.add_snapshots(snapshots.iter().flatten().flatten(), clock::now());
        let steps = handles.iter().zip(placements).zip(snapshots);
        let caught_up = join_all(steps.map(async |((handle, placement), snapshot)| {
            let Some(snapshot) = snapshot? else { return Ok(None) };
            let placement = placement?;
            handle.take(TapCommand::CatchUp).await.map(|_| Some((handle, placement, snapshot)))
        }));
        let caught_up = caught_up.await.into_iter().filter_map(Result::transpose);
        // The sooner these counts are taken, the more tightly the copies can be compared with the
        // counters.
        let (after, counted_after) = take_counts(handles).await;
        let rounds = join_all(caught_up.map(async |node| {
            let (handle, placement, snapshot) = node?;
            Ok((
                handle,
                NodeRound { placement, snapshot, unbroken_since: handle.unbroken_since().await? },
            ))
        }));
        let rounds = rounds.await.into_iter().collect::<Result<(Vec<_>, Vec<_>), BrokerError>>();
        let rounds = rounds.and_then(|rounds| counted_before.and(counted_after).map(|()| rounds));

        let (serving, observations) = match &rounds {
            Ok((serving, nodes)) => {
                let periods = nodes.iter().map(|node| node.snapshot.period().as_duration());
                tapping.snapshot_period = periods.max().unwrap_or_default();
                let mut observations =
                    tapping.reconciler.add_round(&tapping.plan, nodes, before, after);
                if serving.iter().any(|handle| !matches!(handle.location, TapLocation::Local(_))) {
                    observations.retain(|it| !is_about_temporary_queue(it, nodes));
                }
                (&serving[..], observations)
            }
            Err(_) => (
                &[][..],
                vec![tapping.reconciler.add_failure([before, after], began_at, clock::now())],
            ),
        };
        self.metrics.count_dropped("tap", "not_copied", tapping.reconciler.take_missed());
        self.report(serving, observations).await;
        rounds.map(drop)
    }

    /// The rest of a round for taps that prove by marker, and so need no counters.
    async fn claim_complete(
        &self,
        handles: &[TapHandle<'_>],
        placements: Vec<Result<InstalledTap, BrokerError>>,
        reconciler: &mut TapReconciler,
        began_at: Timestamp,
    ) -> Result<(), BrokerError> {
        let nodes = join_all(handles.iter().zip(placements).map(async |(handle, placement)| {
            placement?;
            handle.take(TapCommand::CatchUp).await?;
            Ok((handle.node, handle.unbroken_since().await?))
        }));
        let nodes = nodes.await.into_iter().collect::<Result<Vec<_>, BrokerError>>();
        let observations = match &nodes {
            Ok(nodes) => reconciler.add_marker_round(nodes, began_at - CROSSING_TIME),
            Err(_) => vec![reconciler.add_failure(Default::default(), began_at, clock::now())],
        };
        self.report(&Vec::from_iter(handles), observations).await;
        nodes.map(drop)
    }

    /// Sends all observations except the claims, and then each claim through its node's reader.
    async fn report(&self, serving: &[&TapHandle<'_>], mut observations: Vec<Observation>) {
        let claims = serving.iter().map(|handle| {
            handle.take(TapCommand::ClaimComplete(
                observations.extract_if(.., |it| matches!(it, Observation::Complete(claim) if claim.node == handle.node)).collect(),
            ))
        });
        let claims: Vec<_> = claims.collect();
        self.sender.send(observations).await;
        join_all(claims).await;
    }
}

/// Returns the counts of the copies read since the last call, and an error if any node gave none.
async fn take_counts(handles: &[TapHandle<'_>]) -> (CopyCounts, Result<(), BrokerError>) {
    let mut all = CopyCounts::default();
    let mut outcome = Ok(());
    for counts in join_all(handles.iter().map(TapHandle::take_counts)).await {
        outcome = outcome.and(counts.map(|counts| all.merge(counts)));
    }
    (all, outcome)
}

/// Whether this is a completeness claim for a temporary queue.
///
/// The tracker accepts one node's claim for such a queue. That claim could arrive before copies
/// that another member is still forwarding, and cause a false timeout. So these claims are dropped
/// when any tap is remote.
fn is_about_temporary_queue(observation: &Observation, nodes: &[NodeRound]) -> bool {
    let Observation::Complete(Completeness {
        scope: Scope::Address(address) | Scope::AbsentAddress(address),
        ..
    }) = observation
    else {
        return false;
    };
    nodes
        .iter()
        .filter_map(|node| node.snapshot.addresses.get(address))
        .any(|it| it.kind_at(address) == QueueKind::Temporary)
}
