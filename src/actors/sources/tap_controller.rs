//! Keeps one broker's taps as they are ordered, and audits their copies against its counters.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all, select_all};
use ractor::{Actor, ActorRef};
use tokio::sync::watch;
use tokio::time::Instant;

use super::tap_handle::{LocalTap, Reach, Step, TapSite};
use super::tap_store::TapStore;
use crate::actors::cluster::state::{Duty, Share};
use crate::actors::watched::{Round, TapReport};
use crate::actors::{Intake, Outcome, WatchedBroker};
use crate::brokers::Fault;
use crate::clock;
use crate::export::metrics::Metrics;
use crate::model::bounds::Bound;
use crate::model::capture::sampler::Interest;
use crate::model::capture::tap::{
    Auditor, CopyCounts, NodeReading, Placement, Planner, TapOrder, TapPlan,
};
use crate::model::explain::diagnostics::{Note, NoteKind, cause_and_remedy};
use crate::model::glob::Glob;
use crate::model::route::RouteRules;
use crate::model::stats::queue_snapshot::QueueKind;
use crate::model::{Micros, Observation};
use crate::store::{AuditEntry, Database};

/// A round takes five management calls on each node.
const SHORTEST_PERIOD: Duration = Duration::from_millis(500);
/// A total tap checks the broker's alarms in each round, so a long `sample_interval` must not delay it.
const LONGEST_TOTAL_PERIOD: Duration = Duration::from_secs(2);
const END_SHOWN_FOR: Micros = Micros::minutes(60);
/// Each refusal is a line in the broker's log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);
/// A copy made on another node may still be on its way to a total tap's queue for this long.
const CROSSING_TIME: Micros = Micros::millis(500);

#[derive(Clone)]
pub struct TapKeeper {
    pub broker: Arc<WatchedBroker>,
    pub taps: Vec<LocalTap>,
    pub intake: Intake,
    pub metrics: Arc<Metrics>,
    pub database: Database,
}

pub struct State {
    orders: watch::Receiver<Vec<TapOrder>>,
    interest: watch::Receiver<Arc<Interest>>,
    connections: Vec<watch::Receiver<()>>,
    share: Option<watch::Receiver<Arc<Share>>>,
    store: TapStore,
    /// While a tap is ordered.
    tapping: Option<Tapping>,
    /// Until the first round: when a predecessor last looked after a tap.
    interrupted_at: Option<Micros>,
}

struct Tapping {
    planner: Planner,
    auditor: Auditor,
    plan: TapPlan,
    survey_period: Duration,
    has_warned_of_cost: bool,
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
        let share = self.broker.sharing.as_ref().map(|sharing| sharing.share.subscribe());
        let last_round = self.broker.tap_report.borrow().began_at;
        let interrupted_at = Some(last_round).filter(|at| *at > Micros::ZERO && share.is_none());
        Ok(State {
            orders,
            interest,
            connections,
            share,
            store: TapStore::default(),
            tapping: None,
            interrupted_at,
        })
    }

    async fn handle(&self, myself: ActorRef<Round>, Round: Round, state: &mut State) -> Outcome {
        let (began, began_at) = (Instant::now(), clock::now());
        let mut orders = state.orders.borrow_and_update().clone();
        orders.retain(|order| order.is_in_force(began_at));
        state.store.keep_current(&self.broker, &self.database).await;
        let share = state.share.as_mut().map(|share| share.borrow_and_update().clone());
        // The adapter reports a removal that fails, and the next round tries again.
        join_all(self.taps.iter().filter(|it| !it.is_on_duty()).map(|it| it.tap.remove())).await;
        let sites = self.sites(share.as_deref());
        let outcome = if orders.is_empty() {
            state.tapping = None;
            join_all(sites.iter().map(|site| site.take(Step::Remove)))
                .await
                .into_iter()
                .try_for_each(|it| it.map(drop))
        } else if sites.is_empty() {
            state.tapping = None;
            Err(Fault::outage("no node is being read from here yet"))
        } else {
            self.tap(&sites, &orders, began_at, state).await
        };

        state.interrupted_at = None;
        let mut pause = SHORTEST_PERIOD.max(self.broker.config.sample_interval.as_duration());
        pause = pause.max(state.tapping.as_ref().map_or(Duration::ZERO, |it| it.survey_period));
        let is_working = outcome.is_ok();
        let mut self_ended = None;
        if orders.is_empty() {
            let last = self.broker.tap_report.borrow().self_ended.clone();
            self_ended = last.filter(|(at, _)| began_at - *at < END_SHOWN_FOR);
        } else if self.is_total() {
            pause = pause.min(LONGEST_TOTAL_PERIOD);
            if !is_working {
                self_ended =
                    self.cancel_if_ended(&sites, &orders).await.map(|note| (began_at, note));
            }
        }
        if outcome.as_ref().is_err_and(|fault| fault.needs_a_person) && !orders.is_empty() {
            pause = PAUSE_AFTER_REFUSAL;
        }
        let ends = orders.iter().filter_map(|order| order.until);
        pause = ends.map(|until| (until - began_at).as_duration()).fold(pause, Duration::min);
        let plan = state.tapping.as_ref().map(|it| &it.plan);
        let (left_out, named) =
            plan.map_or((0, 0), |it| (it.left_out, it.addresses.len() + it.probes.len()));
        let newly_left_out = left_out.saturating_sub(self.broker.tap_report.borrow().left_out);
        self.metrics.count_overflow(Bound::TappedAddresses, newly_left_out as u64);
        self.broker.tap_report.send_replace(TapReport {
            began_at,
            fault: outcome.err(),
            left_out,
            named,
            self_ended,
        });

        let State { orders: news, interest, connections, share, tapping, .. } = state;
        let share_changed = OptionFuture::from(share.as_mut().map(watch::Receiver::changed));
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
            Some(_) = share_changed => {}
            () = plan_changed => {}
        }
        Ok(myself.cast(Round)?)
    }
}

impl TapKeeper {
    fn is_total(&self) -> bool {
        self.taps.iter().all(|it| it.tap.is_total())
    }

    /// Cancels the orders of a tap that has ended itself, those of the configuration too, so that
    /// only a person starts it again. Returns what to tell that person.
    async fn cancel_if_ended(&self, sites: &[TapSite<'_>], orders: &[TapOrder]) -> Option<Note> {
        let reasons = join_all(sites.iter().map(TapSite::end_reason)).await;
        let reason = reasons.into_iter().flatten().flatten().next()?;
        let now = clock::now();
        let broker = &self.broker.config.name;
        self.broker.edit_taps(now, |all| all.retain(|order| !orders.contains(order)));
        for order in orders {
            let entry = AuditEntry {
                at: now,
                actor: "brokerscope".to_owned(),
                action: "TAP_ENDED".to_owned(),
                broker: broker.to_string(),
                subject: order.route.as_ref().map_or("*", Glob::pattern).to_owned(),
                detail: Some(reason.clone()),
            };
            let database = self.database.clone();
            let recorded = tokio::task::spawn_blocking(move || entry.record(&database)).await;
            if let Ok(Err(error)) = recorded {
                tracing::warn!("cannot write the end of the tap to the audit log: {error}");
            }
        }
        let (cause, remedy) = cause_and_remedy(&reason);
        let message =
            format!("the tap on broker {broker} ended itself at {}, as {cause}", now.to_iso());
        tracing::warn!("{message}; {remedy}");
        Some(Note::new(NoteKind::TapEnded, message, remedy))
    }

    /// The taps that this agent directs: in a cluster, those of every node or of none.
    fn sites(&self, share: Option<&Share>) -> Vec<TapSite<'_>> {
        let here = |node, tap| TapSite { node, reach: Reach::Here(tap) };
        let Some((sharing, share)) = self.broker.sharing.as_ref().zip(share) else {
            return self.taps.iter().map(|tap| here(tap.source.node.index, tap)).collect();
        };
        let (cluster, mut sites) = (&*sharing.cluster, Vec::new());
        for (node, reader) in share.readers_at_hand().filter(|_| share.lead() == Some(&cluster.own))
        {
            if reader.member == cluster.own {
                let posts = self.taps.iter().zip(&share.roles.posts);
                sites.extend(
                    posts
                        .filter(|(_, it)| it.duty == Duty::On && it.key == node)
                        .map(|(tap, _)| here(node, tap)),
                );
            } else {
                sites.extend(reader.indexes.iter().map(|&index| {
                    let (member, broker) = (reader.member.clone(), self.broker.config.name.clone());
                    TapSite { node, reach: Reach::Through { cluster, member, broker, index } }
                }));
            }
        }
        sites
    }

    async fn tap(
        &self,
        sites: &[TapSite<'_>],
        orders: &[TapOrder],
        began_at: Micros,
        state: &mut State,
    ) -> Result<(), Fault> {
        let rules = RouteRules::clone(&self.broker.config.routes.get());
        let survey_all = || join_all(sites.iter().map(TapSite::survey));
        let tapping = match &mut state.tapping {
            Some(tapping) => tapping,
            None => {
                let mut planner = Planner::new(rules.clone());
                planner.add_surveys(survey_all().await.iter().flatten().flatten(), clock::now());
                state.tapping.insert(Tapping {
                    planner,
                    auditor: Auditor::resuming(state.interrupted_at),
                    plan: TapPlan::default(),
                    survey_period: Duration::ZERO,
                    has_warned_of_cost: false,
                })
            }
        };
        let interest = state.interest.borrow_and_update().clone();
        tapping.planner.rules = rules;
        tapping.plan = tapping.planner.plan(orders, &interest, clock::now());
        let placements = join_all(sites.iter().map(|site| site.place(&tapping.plan))).await;
        if self.is_total() {
            if !tapping.has_warned_of_cost && placements.iter().any(Result::is_ok) {
                tapping.has_warned_of_cost = true;
                let cost = self.taps[0].tap.cost().message;
                tracing::warn!("broker {}: {cost}", self.broker.config.name);
            }
            return self.vouch(sites, placements, &mut tapping.auditor, began_at).await;
        }
        let (before, counted_before) = take_counts(sites).await;
        let surveys = survey_all().await;
        tapping.planner.add_surveys(surveys.iter().flatten().flatten(), clock::now());
        let steps = sites.iter().zip(placements).zip(surveys);
        let caught_up = join_all(steps.map(async |((site, placement), survey)| {
            let Some(survey) = survey? else { return Ok(None) };
            let placement = placement?;
            site.take(Step::CatchUp).await.map(|_| Some((site, placement, survey)))
        }));
        let caught_up = caught_up.await.into_iter().filter_map(Result::transpose);
        // The sooner this is taken, the closer the copies can be held to the counters.
        let (after, counted_after) = take_counts(sites).await;
        let readings = join_all(caught_up.map(async |node| {
            let (site, placement, survey) = node?;
            Ok((
                site,
                NodeReading { placement, survey, unbroken_since: site.unbroken_since().await? },
            ))
        }));
        let readings = readings.await.into_iter().collect::<Result<(Vec<_>, Vec<_>), Fault>>();
        let readings =
            readings.and_then(|readings| counted_before.and(counted_after).map(|()| readings));
        let (serving, observations) = match &readings {
            Ok((serving, nodes)) => {
                let periods = nodes.iter().map(|node| node.survey.period().as_duration());
                tapping.survey_period = periods.max().unwrap_or_default();
                let mut observations =
                    tapping.auditor.add_round(&tapping.plan, nodes, before, after);
                if serving.iter().any(|site| !matches!(site.reach, Reach::Here(_))) {
                    observations.retain(|it| !is_about_temporary_queue(it, nodes));
                }
                (&serving[..], observations)
            }
            Err(_) => (
                &[][..],
                vec![tapping.auditor.add_failure([before, after], began_at, clock::now())],
            ),
        };
        self.metrics.count_dropped("tap", "not_copied", tapping.auditor.take_missed());
        self.report(serving, observations).await;
        readings.map(drop)
    }

    /// The rest of a round, for taps that need no counters.
    async fn vouch(
        &self,
        sites: &[TapSite<'_>],
        placements: Vec<Result<Placement, Fault>>,
        auditor: &mut Auditor,
        began_at: Micros,
    ) -> Result<(), Fault> {
        let nodes = join_all(sites.iter().zip(placements).map(async |(site, placement)| {
            placement?;
            site.take(Step::CatchUp).await?;
            Ok((site.node, site.unbroken_since().await?))
        }));
        let nodes = nodes.await.into_iter().collect::<Result<Vec<_>, Fault>>();
        let observations = match &nodes {
            Ok(nodes) => auditor.add_total_round(nodes, began_at - CROSSING_TIME),
            Err(_) => vec![auditor.add_failure(Default::default(), began_at, clock::now())],
        };
        self.report(&Vec::from_iter(sites), observations).await;
        nodes.map(drop)
    }

    async fn report(&self, serving: &[&TapSite<'_>], mut observations: Vec<Observation>) {
        let claims = serving.iter().map(|site| {
            site.take(Step::Vouch(
                observations.extract_if(.., |it| it.claimant() == Some(site.node)).collect(),
            ))
        });
        let claims: Vec<_> = claims.collect();
        self.intake.send(observations).await;
        join_all(claims).await;
    }
}

/// The copies that have been read since the last call, and whether every node said.
async fn take_counts(sites: &[TapSite<'_>]) -> (CopyCounts, Result<(), Fault>) {
    let (mut all, mut outcome) = (CopyCounts::default(), Ok(()));
    for counts in join_all(sites.iter().map(TapSite::take_counts)).await {
        outcome = outcome.and(counts.map(|counts| all.merge(counts)));
    }
    (all, outcome)
}

/// One node's word is enough for such a queue, and could overtake the copies of another member's node.
fn is_about_temporary_queue(observation: &Observation, nodes: &[NodeReading]) -> bool {
    let Observation::Complete { address, .. } = observation else { return false };
    nodes
        .iter()
        .filter_map(|node| node.survey.addresses.get(address))
        .any(|it| it.kind() == QueueKind::Temporary)
}
