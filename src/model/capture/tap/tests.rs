use proptest::prelude::*;

use super::plan::{MAX_ADDRESSES, MAX_PROBES};
use super::*;
use crate::model::capture::watch_list::WatchList;
use crate::model::intervals::IntervalSet;
use crate::model::observation::{Completeness, Scope};
use crate::model::route::{RouteRule, RouteRules};
use crate::model::stats::queue_snapshot::{Counters, QueueKind};
use crate::model::testing::{at, during, seeded, snapshot};
use crate::model::{Interval, Observation, QueueSnapshot, Timestamp};

fn added(added: u64) -> Counters {
    Counters { added, ..Counters::default() }
}

fn spec(route: Option<&str>) -> TapSpec {
    TapSpec { route: route.map(Glob::new), since: at(0), until: None, is_configured: false }
}

fn names(names: &BTreeSet<Name>) -> Vec<&str> {
    names.iter().map(|name| &**name).collect()
}

fn planner(rules: Vec<RouteRule>, queues: &[(&str, Counters)]) -> TapPlanner {
    let mut planner = TapPlanner::new(RouteRules::new(rules));
    planner.add_snapshots([&snapshot(0, queues)].into_iter(), at(0));
    planner
}

#[test]
fn declared_routes_are_planned_before_they_exist_and_a_timed_tap_takes_only_its_own() {
    let rule =
        |request, reply| RouteRule { replies: vec![Glob::new(reply)], ..RouteRule::new(request) };
    let silent = RouteRule { expect_replies: 0, ..RouteRule::new("events") };
    let rules = vec![rule("orders.*", "orders-reply"), rule("stock", "stock.reply.*"), silent];
    let mut planner = planner(rules, &[("orders.eu", added(0)), ("other", added(0))]);
    let reply_links = [("orders.eu".into(), "learnt".into())].into();
    let watch_list = WatchList { reply_links, ..WatchList::default() };

    let all = planner.plan(&[spec(None)], &watch_list, at(0));
    assert_eq!(all.patterns, [Glob::new("orders.*"), Glob::new("stock.reply.*")]);
    assert_eq!(names(&all.addresses), ["learnt", "orders-reply", "orders.eu", "stock"]);
    assert!(all.probes.is_empty());

    let one = planner.plan(&[spec(Some("orders.eu"))], &watch_list, at(0));
    assert_eq!(
        (names(&one.addresses), one.patterns.len()),
        (vec!["learnt", "orders-reply", "orders.eu"], 0)
    );
    // The learnt address never turned up.
    let later = planner.plan(&[spec(Some("orders.eu"))], &watch_list, at(61_000));
    assert_eq!(names(&later.addresses), ["orders-reply", "orders.eu"]);
}

#[test]
fn a_probe_that_finds_no_request_rests_and_is_tried_again() {
    let mut planner = planner(Vec::new(), &[("events", added(7)), ("orders", added(0))]);
    let mut watch_list = WatchList::default();
    assert_eq!(
        names(&planner.plan(&[spec(None)], &watch_list, at(0)).probes),
        ["events", "orders"]
    );

    let busy = snapshot(1_000, &[("events", added(107)), ("orders", added(500))]);
    planner.add_snapshots([&busy].into_iter(), at(1_000));
    watch_list.routes.insert("orders".into());
    let plan = planner.plan(&[spec(None)], &watch_list, at(2_000));
    assert_eq!((names(&plan.addresses), plan.probes.len()), (vec!["orders"], 0));
    assert_eq!(names(&planner.plan(&[spec(None)], &watch_list, at(700_000)).probes), ["events"]);
}

#[test]
fn a_topic_with_a_temporary_subscription_is_probed_also_while_snapshots_leave_it_out() {
    let mut listed = snapshot(0, &[("examples", added(0)), ("private", added(0))]);
    for (address, stats) in &mut listed.addresses {
        let queue = &mut stats.queues[0];
        (queue.name, queue.kind) = ("generated".into(), QueueKind::Temporary);
        queue.is_subscription = &**address == "examples";
    }
    let unlisted = QueueSnapshot { has_all_temporary: false, ..snapshot(0, &[]) };
    let mut planner = TapPlanner::default();
    for (snapshot, probes) in [(listed, 1), (unlisted, 1), (snapshot(0, &[]), 0)] {
        planner.add_snapshots([&snapshot].into_iter(), at(0));
        let plan = planner.plan(&[spec(None)], &WatchList::default(), at(0));
        assert_eq!(names(&plan.probes), ["examples"][..probes]);
    }
}

#[test]
fn an_address_under_a_wildcard_subscription_stays_unless_each_call_has_its_own() {
    let subscriptions = ["service.*", "steady.#", "fresh.#"].map(|address| (address, added(0)));
    let mut planner = planner(Vec::new(), &subscriptions);
    let replies = (0..20).map(|n| format!("fresh.{n}")).chain(["steady.a".into(), "gone".into()]);
    let watch_list = WatchList {
        routes: ["service.add".into()].into(),
        reply_links: replies.map(|reply| ("service.add".into(), reply.into())).collect(),
        ..WatchList::default()
    };
    assert_eq!(planner.plan(&[spec(None)], &watch_list, at(0)).addresses.len(), 23);
    let later = planner.plan(&[spec(None)], &watch_list, at(61_000));
    assert_eq!(names(&later.addresses), ["service.add", "steady.a"]);
}

#[test]
fn a_wildcard_subscription_and_what_only_its_probe_copies_get_no_gap() {
    let mut bench = Bench::default();
    bench.plan.patterns.push(Glob::new("orders.*"));
    bench.plan.probes.insert("events.*".into());
    bench.placement.patterns = ["orders.*", "events.*"].map(Glob::new).into();
    for (time, count) in [(0, 0), (1_000, 5), (2_000, 9)] {
        let queues = ["orders.*", "events.a"].map(|address| (address, added(count)));
        bench.round_of(vec![snapshot(time, &queues)], 0, 0);
    }
    assert_eq!(bench.gaps, []);
}

#[test]
fn plans_are_bounded_and_probe_what_has_traffic_first() {
    let idle: Vec<String> = (0..MAX_ADDRESSES + 5).map(|n| format!("idle.{n}")).collect();
    let mut queues: Vec<_> = idle.iter().map(|name| (name.as_str(), added(0))).collect();
    queues.push(("zealous", added(1)));
    let mut planner = planner(Vec::new(), &queues);
    let probes = planner.plan(&[spec(None)], &WatchList::default(), at(0)).probes;
    assert!(probes.len() == MAX_PROBES && probes.contains("zealous"));
    let plan = planner.plan(&[spec(Some("idle.*"))], &WatchList::default(), at(0));
    assert_eq!((plan.addresses.len(), plan.left_out), (MAX_ADDRESSES, 5));
}

/// A reconciler for the address `replies`, and what it has reported.
#[derive(Default)]
struct Bench {
    reconciler: TapReconciler,
    plan: TapPlan,
    placement: InstalledTap,
    unbroken_since: Timestamp,
    complete: IntervalSet,
    temporary: IntervalSet,
    gaps: Vec<(Option<Name>, Interval)>,
}

impl Bench {
    fn tapped() -> Self {
        let mut bench = Self::default();
        bench.cover();
        bench
    }

    fn cover(&mut self) {
        self.plan.addresses.insert("replies".into());
        self.placement.addresses.insert("replies".into());
    }

    fn round(&mut self, time: i64, counted: u64, before: i64, after: i64) {
        self.round_of(vec![snapshot(time, &[("replies", added(counted))])], before, after);
    }

    fn round_of(&mut self, snapshots: Vec<QueueSnapshot>, before: i64, after: i64) {
        let nodes = (0..).zip(snapshots).map(|(node, snapshot)| NodeRound {
            placement: self.placement.clone(),
            snapshot: QueueSnapshot { node, ..snapshot },
            unbroken_since: self.unbroken_since,
        });
        let [before, after] = [before, after].map(|copies| {
            let mut counts = CopyCounts::default();
            for address in ["replies", "ID:replies"] {
                counts.add(&address.into(), copies);
            }
            counts
        });
        for observation in
            self.reconciler.add_round(&self.plan, &nodes.collect::<Vec<_>>(), before, after)
        {
            match observation {
                Observation::Complete(Completeness {
                    scope: Scope::Address(_) | Scope::AbsentAddress(_),
                    period,
                    ..
                }) => self.complete.insert(period),
                Observation::Complete(Completeness { scope: Scope::Wildcard, period, .. }) => {
                    self.temporary.insert(period)
                }
                Observation::Gap(gap) => self.gaps.push((gap.address, gap.period)),
                other => panic!("{other:?}"),
            }
        }
    }
}

#[test]
fn copies_that_match_the_counter_are_complete_and_one_too_few_is_a_gap() {
    let mut bench = Bench::tapped();
    bench.round(0, 40, 0, 0);
    bench.round(1_000, 50, 10, 0);
    assert!(bench.complete.covers(during(5, 1_000)) && bench.gaps.is_empty());
    bench.round(2_000, 60, 9, 0);
    bench.round(3_000, 62, 0, 0);
    bench.round(4_000, 63, 1, 0);
    assert_eq!(bench.gaps.last(), Some(&(Some("replies".into()), during(1_000, 3_005))));
    assert_eq!(bench.complete.last_touching(during(1_001, 4_000)), Some(during(3_005, 4_000)));
    assert_eq!(bench.reconciler.take_missed(), 3);
}

#[test]
fn a_busy_address_is_complete_by_agreement_unless_it_has_leaked() {
    let mut bench = Bench::tapped();
    for n in 0..4 {
        bench.round(n * 1_000, n as u64 * 100, 96, 4);
    }
    assert_eq!(bench.complete.end(), Some(at(1_000)));
    for n in 4..12 {
        bench.round(n * 1_000, n as u64 * 100 + 50, 96, 4);
    }
    assert_eq!((bench.complete.end(), bench.gaps.len()), (Some(at(1_000)), 1));
}

#[test]
fn a_message_may_be_copied_on_one_node_and_counted_on_another_or_a_moment_later() {
    let mut bench = Bench::tapped();
    let mut round = |time, second, copies| {
        let nodes = [0, second].map(|count| snapshot(time, &[("replies", added(count))]));
        bench.round_of(nodes.into(), copies, 0);
    };
    for (time, counted, copies) in
        [(0, 0, 0), (1_000, 4, 5), (2_000, 5, 0), (3_000, 5, 0), (4_000, 5, 0), (5_000, 5, 0)]
    {
        round(time, counted, copies);
    }
    assert!(bench.complete.covers(during(5, 4_000)) && bench.gaps.is_empty());
}

#[test]
fn a_temporary_queue_that_one_node_leaves_out_for_a_while_is_counted_once() {
    for (counted, gaps) in [(7, 0), (8, 1)] {
        let mut bench = Bench::tapped();
        let rounds = [(Some(2), 0), (None, 5), (None, 0), (None, 0), (Some(counted), 0)];
        for (step, (count, copies)) in (0..).zip(rounds) {
            let mut owner =
                snapshot(step * 1_000, &Vec::from_iter(count.map(|it| ("replies", added(it)))));
            owner.has_all_temporary = count.is_some();
            for stats in owner.addresses.values_mut() {
                stats.queues[0].kind = QueueKind::Temporary;
            }
            // A responder on the other node has had a queue of that name made there.
            bench.round_of(
                vec![owner, snapshot(step * 1_000, &[("replies", added(0))])],
                copies,
                0,
            );
        }
        assert_eq!(bench.gaps.len(), gaps);
    }
}

#[test]
fn the_time_before_an_address_was_tapped_is_a_gap_only_if_it_had_traffic() {
    // In the last case two copies hide the message that was missed.
    for (counted, late_copies, gaps) in [(3, 0, 0), (4, 0, 1), (4, 2, 1)] {
        let mut bench = Bench::default();
        bench.round(0, 0, 0, 0);
        bench.round(1_000, 3, 0, 0);
        bench.cover();
        bench.round(2_000, counted, 0, late_copies);
        assert_eq!(
            (bench.gaps.len(), bench.complete.covers(during(1_005, 2_000))),
            (gaps, gaps == 0)
        );
    }
}

#[test]
fn a_break_or_a_bypass_is_a_gap_even_if_the_counters_agree() {
    let mut bench = Bench::tapped();
    bench.placement.temporary = true;
    bench.round(0, 0, 0, 0);
    bench.unbroken_since = at(500);
    bench.round(1_000, 0, 0, 0);
    bench.round(2_000, 0, 0, 0);
    assert_eq!(bench.gaps, [(None, during(0, 1_005))]);
    for periods in [&bench.complete, &bench.temporary] {
        assert!(!periods.may_touch(during(6, 1_000)) && periods.covers(during(1_005, 2_000)));
    }
    bench.placement.bypassed.push(Glob::new("#"));
    bench.round(3_000, 0, 0, 0);
    assert_eq!(bench.gaps[1], (Some("replies".into()), during(2_000, 3_005)));
    assert_eq!(bench.complete.end(), Some(at(2_000)));
}

#[test]
fn a_temporary_queue_is_held_to_its_counter_from_its_birth() {
    for (copies, gaps) in [(2, 0), (1, 1)] {
        let mut bench = Bench::default();
        bench.placement.temporary = true;
        bench.round_of(vec![snapshot(0, &[])], 0, copies);
        let mut born = snapshot(1_000, &[("ID:replies", added(2))]);
        for stats in born.addresses.values_mut() {
            stats.queues[0].kind = QueueKind::Temporary;
        }
        bench.round_of(vec![born], 0, 0);
        assert_eq!(bench.gaps.len(), gaps);
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    /// Each round has copies that are read before the snapshot, copies that are read after it, and
    /// perhaps missed messages.
    #[test]
    fn a_gap_needs_a_miss_and_once_traffic_stops_every_miss_is_in_one(
        rounds in prop::collection::vec((0..20i64, 0..3i64, prop::bool::weighted(0.15)), 1..30),
    ) {
        let mut bench = Bench::tapped();
        let mut counted = 0;
        let mut misses = Vec::new();
        bench.round(0, 0, 0, 0);
        for (n, (early, late, is_missed)) in (1..).zip(rounds.into_iter().chain([(0, 0, false)])) {
            counted += (early + late) as u64 + u64::from(is_missed) * 3;
            if is_missed {
                misses.push(Interval::instant(at(n * 1_000 - 500)));
            }
            bench.round(n * 1_000, counted, early, late);
        }
        let mut gaps = IntervalSet::default();
        for (_, period) in &bench.gaps {
            gaps.insert(*period);
        }
        prop_assert_eq!(bench.gaps.is_empty(), misses.is_empty());
        prop_assert!(misses.iter().all(|miss| gaps.covers(*miss) || !bench.complete.covers(*miss)));
    }
}

#[test]
fn a_partial_listing_is_a_gap_only_while_there_is_no_earlier_one_to_compare_with() {
    let partial = |time| vec![QueueSnapshot { is_exhaustive: false, ..snapshot(time, &[]) }];
    let mut bench = Bench::tapped();
    bench.round_of(partial(0), 0, 0);
    bench.round(1_000, 5, 0, 0);
    let (address, gap) = bench.gaps.pop().unwrap();
    assert!(address.is_none() && gap.contains(at(0)) && gap.contains(at(1_000)), "{gap:?}");

    bench.gaps.clear();
    bench.round_of(partial(2_000), 2, 0);
    bench.round(3_000, 7, 0, 0);
    assert_eq!(bench.gaps, []);
}

#[test]
fn a_total_tap_is_complete_only_from_its_last_break_and_the_time_before_is_a_gap() {
    let mut reconciler = TapReconciler::default();
    let mut round = |unbroken_since, through| {
        let observations = reconciler.add_marker_round(&[(0, at(unbroken_since))], at(through));
        let periods = observations.into_iter().map(|observation| match observation {
            Observation::Complete(Completeness { scope: Scope::Everything, period, .. }) => {
                ("complete", period)
            }
            Observation::Gap(gap) => ("gap", gap.period),
            other => panic!("{other:?}"),
        });
        periods.collect::<Vec<_>>()
    };
    assert_eq!(round(100, 0), []);
    assert_eq!(round(100, 1_000), [("complete", during(100, 1_000))]);
    assert_eq!(round(2_600, 2_000), [("gap", during(1_000, 2_600))]);
    assert_eq!(round(2_600, 3_000), [("complete", during(2_600, 3_000))]);
}
