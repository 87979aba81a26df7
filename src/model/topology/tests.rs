use proptest::prelude::*;

use super::*;
use crate::model::stats::findings::{FindingKind, Severity};
use crate::model::testing::{at, seeded};

const DEFAULT: Policy =
    Policy { force_leader_for_producers: true, force_replica_for_consumers: false };
const FORCED: Policy = Policy { force_replica_for_consumers: true, ..DEFAULT };

fn members(leader: &str, replicas: &[&str]) -> Members {
    let replicas = replicas.iter().map(|node| Name::from(*node)).collect();
    Members {
        leader: (!leader.is_empty()).then(|| leader.into()),
        replicas,
        offline: BTreeSet::new(),
    }
}

fn layout(streams: &[Members], clients: &[(Role, &str)]) -> Layout {
    let clients = clients.iter().map(|&(role, node)| Client {
        stream: "s0".into(),
        role,
        name: "app".into(),
        node: node.into(),
        count: 1,
    });
    Layout {
        groups: Vec::new(),
        policy: None,
        nodes: ["a", "b", "c"].map(|node| (node.into(), None)).into(),
        streams: streams
            .iter()
            .enumerate()
            .map(|(n, it)| (format!("s{n}").into(), it.clone()))
            .collect(),
        clients: clients.collect(),
        kind: LayoutKind::Streams,
        source: LayoutSource::StreamProtocol,
    }
}

fn inspect(
    checker: &mut PlacementChecker,
    layout: &Layout,
    policy: Policy,
    second: i64,
) -> Vec<(FindingKind, Severity)> {
    checker.changes(layout, at(second * 1_000));
    checker
        .findings(&Layout { policy: Some(policy), ..layout.clone() }, at(second * 1_000))
        .iter()
        .map(|it| (it.kind, it.severity))
        .collect()
}

#[test]
fn a_consumer_falls_back_to_the_leader_only_with_no_replica_and_no_force() {
    let place = |policy: Policy, role, members: Members| {
        policy.place(role, &members).map(|nodes| {
            nodes.map(|nodes| nodes.iter().map(|it| it.to_string()).collect::<String>())
        })
    };
    assert_eq!(place(DEFAULT, Role::Consumer, members("a", &["b", "c"])), Ok(Some("bc".into())));
    assert_eq!(place(DEFAULT, Role::Consumer, members("a", &[])), Ok(Some("a".into())));
    assert_eq!(place(FORCED, Role::Consumer, members("a", &[])), Err(Unplaceable::NoReplica));
    assert_eq!(place(DEFAULT, Role::Producer, members("a", &["b"])), Ok(Some("a".into())));
    assert_eq!(place(DEFAULT, Role::Producer, members("", &["b"])), Err(Unplaceable::NoLeader));
    let lax = Policy { force_leader_for_producers: false, ..DEFAULT };
    assert_eq!(place(lax, Role::Producer, members("a", &["b"])), Ok(None));
}

#[test]
fn misplaced_clients_are_graded_by_the_policy() {
    use {FindingKind::*, Role::*, Severity::*};
    let clients = [(Producer, "a"), (Producer, "b"), (Consumer, "a"), (Consumer, "c")];
    let found = |members, policy| {
        inspect(&mut PlacementChecker::default(), &layout(&[members], &clients), policy, 0)
    };
    assert_eq!(
        found(members("a", &["b", "c"]), DEFAULT),
        [(ProducerOffLeader, Warning), (ConsumerOnLeader, Note)]
    );
    assert_eq!(found(members("a", &["b", "c"]), FORCED)[1], (ConsumerOnLeader, Warning));
    assert_eq!(
        found(members("a", &[]), DEFAULT),
        [(NoReplica, Warning), (ProducerOffLeader, Warning)]
    );
}

#[test]
fn an_election_is_one_change_and_clients_get_time_to_follow() {
    let mut checker = PlacementChecker::default();
    let clients = [(Role::Producer, "a")];
    assert_eq!(checker.changes(&layout(&[members("a", &["b", "c"])], &clients), at(0)), []);
    assert_eq!(checker.changes(&layout(&[members("", &["b"])], &clients), at(500)), []);
    let after = layout(&[members("b", &["a", "c"])], &clients);
    let changes: Vec<String> =
        checker.changes(&after, at(1_000)).into_iter().map(|it| it.what).collect();
    assert_eq!(changes, ["its leader moved from a to b"]);
    assert_eq!(inspect(&mut checker, &after, DEFAULT, 5), []);
    assert_eq!(
        inspect(&mut checker, &after, DEFAULT, 16),
        [(FindingKind::ProducerOffLeader, Severity::Warning)]
    );
}

#[test]
fn skew_takes_three_streams_on_one_of_three_nodes() {
    let skew = |count| {
        inspect(
            &mut PlacementChecker::default(),
            &layout(&vec![members("a", &["b", "c"]); count], &[]),
            DEFAULT,
            0,
        )
    };
    assert_eq!(skew(2), []);
    assert_eq!(skew(3), [(FindingKind::LeaderSkew, Severity::Note)]);
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn an_address_gets_its_own_nodes_name_or_none(
        hosts in 0..3usize, shares_port: bool, leaders in prop::collection::vec(0..3usize, 1..5),
    ) {
        let node = |n: usize| Name::from(format!("rabbit@host{n}.cluster"));
        let port = |n: usize| 5552 + if shares_port { 0 } else { n as u32 };
        let host = |n: usize| [format!("host{n}.public"), format!("10.0.0.{n}"), format!("alias{}", 2 - n)][hosts].clone();
        let address = |n| Advertised { host: host(n).into(), port: port(n) };
        fn led_by<T: Ord>(leader: usize, of: impl Fn(usize) -> T) -> Members<T> {
            Members { leader: Some(of(leader)), replicas: (0..3).filter(|n| *n != leader).map(of).collect(), offline: BTreeSet::new() }
        }
        let streams: Vec<_> = leaders.iter().map(|leader| (led_by(*leader, address), led_by(*leader, node))).collect();
        let mut names = NodeNames::default();
        names.learn(&[0, 1, 2].map(|n| (node(n), port(n))), &streams.iter().map(|(a, b)| (a, b)).collect::<Vec<_>>());

        prop_assert!((0..3).all(|n| names.0.get(&address(n)).is_none_or(|name| *name == node(n))));
        let has_enough_clues = hosts == 0 || !shares_port || leaders.iter().any(|leader| *leader != leaders[0]);
        prop_assert_eq!(names.0.len(), if has_enough_clues { 3 } else { 1 });
        prop_assert!(streams.iter().all(|(seen, named)| names.name(seen, named) == *named));
    }
}
