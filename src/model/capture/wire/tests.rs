use std::net::SocketAddr;

use super::audit::{Audit, Listing};
use super::counters::CounterCheck;
use super::servers::Servers;
use crate::model::observation::Captured;
use crate::model::stats::queue_snapshot::{AddressStats, Counters, QueueStats};
use crate::model::{GapCause, Interval, Observation, QueueSnapshot, TimeDelta, Timestamp};

const SERVER: u64 = 7;

fn at(second: i64) -> Timestamp {
    Timestamp::from_seconds(1_800_000_000 + second)
}

fn period(from: i64, through: i64) -> Interval {
    Interval::new(at(from), at(through))
}

fn listing(second: i64) -> Listing {
    Listing { asked_at: at(second), servers: vec![SERVER], ..Listing::default() }
}

/// The gaps and the claim of a capture that began at second 0.
fn close(audit: &mut Audit, listing: Listing) -> (Vec<(GapCause, Interval)>, Interval) {
    let mut observations = audit.close_period(0, &listing, &[SERVER], at(0));
    let Some(Observation::Captured(claim)) = observations.pop() else { panic!("no claim") };
    let gaps = observations.into_iter().map(|observation| match observation {
        Observation::Gap(gap) => (gap.cause, gap.period),
        other => panic!("{other:?}"),
    });
    (gaps.collect(), claim.unbroken)
}

#[test]
fn a_claim_grows_until_unread_bytes_break_it_and_then_starts_after_them() {
    let mut audit = Audit::default();
    assert_eq!(close(&mut audit, listing(1)), (vec![], period(0, 1)));
    // These bytes passed after the listing, and so belong to the next period.
    audit.unread.add(GapCause::TlsTraffic, None, period(3, 4));
    assert_eq!(close(&mut audit, listing(2)), (vec![], period(0, 2)));
    let after = Interval::new(at(4) + TimeDelta(1), at(5));
    assert_eq!(close(&mut audit, listing(5)), (vec![(GapCause::TlsTraffic, period(2, 4))], after));
    assert_eq!(close(&mut audit, listing(6)).0, []);
}

#[test]
fn unread_bytes_of_a_connection_that_is_listed_as_irrelevant_are_no_gap() {
    let [own, other]: [SocketAddr; 2] = [1, 2].map(|port| ([127, 0, 0, 1], port).into());
    let mut audit = Audit::default();
    audit.unread.add(GapCause::TlsTraffic, Some(own), period(1, 1));
    audit.unread.add(GapCause::UndecodedProtocol, Some(other), period(1, 1));
    let gaps =
        close(&mut audit, Listing { irrelevant: [own].into_iter().collect(), ..listing(2) }).0;
    assert_eq!(gaps, [(GapCause::UndecodedProtocol, period(0, 1))]);
}

#[test]
fn nothing_is_claimed_past_a_bypassing_connection_a_new_server_or_a_long_pause() {
    let cases = [
        (Listing { bypassed: vec![SERVER], ..listing(2) }, GapCause::UnreadConnection),
        (Listing { servers: vec![SERVER, 8], ..listing(2) }, GapCause::UncapturedNode),
        (listing(20), GapCause::CaptureIncomplete),
    ];
    for (next, cause) in cases {
        let (mut audit, end) = (Audit::default(), next.asked_at);
        close(&mut audit, listing(1));
        assert_eq!(
            close(&mut audit, next),
            (vec![(cause, Interval::new(at(1), end))], Interval::instant(end))
        );
    }
}

#[test]
fn a_node_is_complete_only_while_each_of_its_servers_is() {
    let claim = |server, unbroken| Captured { node: 0, server, servers: vec![1, 2], unbroken };
    let mut servers = Servers::default();
    assert_eq!(servers.uncaptured(at(0)), None);
    assert_eq!(servers.add(claim(1, period(0, 10))), None);
    assert_eq!(servers.uncaptured(at(10)), Some(period(0, 10)));
    assert_eq!(servers.add(claim(2, period(4, 12))), Some(period(4, 10)));
    assert_eq!(servers.uncaptured(at(12)), None);
    assert_eq!(servers.add(claim(1, period(13, 14))), None);
}

#[test]
fn counters_veto_an_address_only_when_they_are_ahead_of_what_was_seen() {
    let mut check = CounterCheck::default();
    let mut step = |second, seen, added| {
        check.add_seen([("replies".into(), seen)].into_iter().collect());
        let counters = Counters { added, ..Counters::default() };
        let queues = vec![QueueStats { counters, ..QueueStats::default() }];
        let addresses = [("replies".into(), AddressStats { queues })].into();
        let snapshot = QueueSnapshot {
            asked_at: at(second),
            answered_at: at(second),
            addresses,
            ..QueueSnapshot::default()
        };
        Vec::from_iter(check.add_snapshot(&snapshot).iter().map(|gap| gap.period))
    };
    assert_eq!([step(0, 0, 100), step(3, 0, 105), step(4, 10, 109), step(5, 0, 115)], [[]; 4]);
    assert_eq!(step(6, 2, 118), [period(5, 6)]);
    assert_eq!(step(7, 1, 119), []);
}
