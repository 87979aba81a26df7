//! Members that restart, die, freeze and lose each other while calls go on.

use serde_json::Value;

use super::load::{CALLERS, Load, gaps, sent_at};
use super::{exported, exporting, tapping};
use crate::support::agent::route;
use crate::support::artemis::Artemis;
use crate::support::collector::Collector;
use crate::support::kafka::Kafka;
use crate::support::members::Members;
use crate::support::rabbitmq::Rabbit;
use crate::support::truth::true_state;
use crate::support::workload::Workload;
use crate::support::{assert_says, free_port, now, until};

fn attach(workload: &mut Workload, queue: &str, reply: &str) {
    workload.run(&format!("responder name=r queue={queue} drop-every=7 delay=5"));
    for caller in 0..CALLERS {
        workload.run(&format!("caller name=c{caller} reply={reply}.{caller}"));
    }
}

fn on_artemis() -> (Artemis, Members, Load, Collector) {
    let (broker, collector) = (Artemis::start(""), Collector::start(free_port(), true));
    let mut workload = Workload::on(&broker);
    attach(&mut workload, "orders", "queue:replies");
    let members = Members::start(&vec![tapping(&broker, "3s", &collector); 3], "");
    (broker, members, Load::start(workload, "orders"), collector)
}

fn restart_each(members: &mut Members, load: &mut Load) {
    for number in 0..members.agents.len() {
        load.wait_for_calls(50);
        assert!(members.agents[number].process.end("TERM").success());
        members.agents[number].start_again();
        members.wait_until_whole();
    }
    load.recover(members);
}

/// Returns when it was killed.
fn kill_reader(members: &mut Members, load: &mut Load) -> i64 {
    let (reader, killed_at) = (members.reader(), now());
    let mut dead = members.agents.remove(reader);
    dead.process.end("KILL");
    until(|| members.agents[0].log(), |log| log.contains(&format!("member m{reader} is dead")));
    load.recover(members);
    dead.start_again();
    members.agents.insert(reader, dead);
    members.wait_until_whole();
    killed_at
}

/// Up to a time, each call outside the gaps has one flow, and each answered one is known to be so.
#[track_caller]
fn assert_none_lost(calls: &[(Value, Vec<Value>)], before: i64, gaps: &[std::ops::Range<i64>]) {
    for (call, flows) in calls.iter().filter(|(call, _)| sent_at(call) < before - 2_000) {
        let ends = [Some(sent_at(call)), call["repliedAt"].as_i64()];
        let is_excused = ends.iter().flatten().any(|at| gaps.iter().any(|gap| gap.contains(at)));
        let is_kept = matches!(&flows[..], [it] if it["state"] == "COMPLETED" || true_state(call) != "COMPLETED");
        assert!(
            is_kept || (is_excused && flows.len() < 2),
            "{call} has {flows:?}, and the gaps are {gaps:?}"
        );
    }
}

#[test]
fn a_rolling_restart_loses_only_a_counted_gap_and_a_death_gives_no_false_verdict() {
    let (broker, mut members, mut load, collector) = on_artemis();
    restart_each(&mut members, &mut load);
    assert!(gaps(&members, "MEMBER_LOST AGENT_STOPPED").is_empty() && exported(&collector) > 0);
    let changes = gaps(&members, "READER_CHANGED");
    println!("gaps: {:?} ms", changes.iter().map(|gap| gap.end - gap.start).collect::<Vec<_>>());
    let killed_at = kill_reader(&mut members, &mut load);
    let calls = load.finish(&members, &collector);
    assert_none_lost(&calls, killed_at, &changes);
    let all = gaps(&members, "READER_CHANGED MEMBER_LOST");
    assert!(calls.iter().all(
        |(call, flows)| !flows.is_empty() || all.iter().any(|gap| gap.contains(&sent_at(call)))
    ));
    // The broker counted what nobody saw. Only the dead reader's last count died with it.
    let counted = members.agents[0].stats("orders")["coverage"]["total"].as_u64().unwrap() as usize;
    let seen = calls.iter().filter(|(_, flows)| !flows.is_empty()).count();
    assert!(seen + 100 < counted && counted <= calls.len(), "{seen}, {counted}, {}", calls.len());
    assert_eq!(Workload::on(&broker).tap_objects("addressNames").len(), 1);
}

#[test]
fn a_reader_that_is_frozen_until_another_has_taken_over_gives_no_false_verdict() {
    let (_broker, members, mut load, collector) = on_artemis();
    let reader = members.reader();
    let frozen = &members.agents[reader];
    load.wait_for_calls(50);
    frozen.process.signal("STOP");
    let other = &members.agents[(reader + 1) % 3];
    until(|| other.log(), |log| log.contains(&format!("member m{reader} is dead")));
    // Another member reads meanwhile, and the deadlines of the frozen one's flows pass.
    load.wait_for_calls(400);
    frozen.process.signal("CONT");
    load.recover(&members);
    assert_says(frozen.log(), &["was stalled"]);
    assert!(load.finish(&members, &collector).iter().all(|(_, flows)| flows.len() < 2));
}

#[test]
fn a_split_network_gives_no_false_verdict() {
    let (broker, members, mut load, collector) = on_artemis();
    load.wait_for_calls(50);
    members.split(true);
    let mut taps = Workload::on(&broker);
    until(|| taps.tap_objects("addressNames").len(), |count| *count == 2);
    assert_eq!(
        members.agents[2].get("rr/stats")["missingMembers"],
        serde_json::json!(["m0", "m1"])
    );
    load.wait_for_calls(200);
    members.split(false);
    load.recover(&members);
    load.finish(&members, &collector);
    assert_eq!(taps.tap_objects("addressNames").len(), 1);
}

#[test]
fn kafkas_partitions_are_shared_and_a_rolling_restart_loses_no_record() {
    let (kafka, collector) = (Kafka::shared(), Collector::start(free_port(), true));
    let mut workload = kafka.workload();
    workload.run("topic name=members.request partitions=12");
    (0..CALLERS)
        .for_each(|it| drop(workload.run(&format!("topic name=members.reply.{it} partitions=2"))));
    attach(&mut workload, "members.request", "members.reply");
    let config = exporting(&collector) + &kafka.config(&route("members.request", "3s"));
    let mut members = Members::start(&vec![config; 3], "");
    let mut load = Load::start(workload, "members.request");
    for agent in &members.agents {
        until(|| agent.metrics(), |metrics| metrics.contains("result=\"ok\""));
    }
    restart_each(&mut members, &mut load);
    assert!(members.sql("SELECT * FROM coverage_gaps").is_empty() && exported(&collector) > 0);
    let killed_at = kill_reader(&mut members, &mut load);
    assert_none_lost(&load.finish(&members, &collector), killed_at, &[]);
}

#[test]
fn rabbitmqs_firehose_has_one_reader_and_is_turned_off_after_its_death() {
    let (vhost, collector) =
        (Rabbit::shared().vhost("members"), Collector::start(free_port(), true));
    let mut workload = vhost.workload();
    workload.run("declare queue=orders");
    (0..CALLERS).for_each(|it| drop(workload.run(&format!("declare queue=replies.{it}"))));
    attach(&mut workload, "orders", "queue:replies");
    let config = format!(
        "{}{}capture = 'tap'\n{}",
        exporting(&collector),
        vhost.section("guest"),
        route("orders", "3s")
    );
    let mut members = Members::start(&vec![config; 3], "");
    let mut load = Load::start(workload, "orders");
    load.wait_for_calls(150);
    let killed_at = kill_reader(&mut members, &mut load);
    let calls = load.finish(&members, &collector);
    assert_none_lost(&calls, killed_at, &[]);
    assert!(
        members.agents[0].stats("orders")["coverage"]["total"].as_u64() <= Some(calls.len() as u64)
    );
    members.agents.iter_mut().for_each(|agent| assert!(agent.process.end("TERM").success()));
    vhost.wait_until_clean();
}
