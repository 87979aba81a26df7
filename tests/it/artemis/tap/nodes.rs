use super::{
    is_clean, is_true, route_with_replies, tap_address, wait_for_full_coverage, wait_for_truth,
};
use crate::support::agent::{Agent, count_by, distinct};
use crate::support::artemis::Artemis;
use crate::support::until;
use crate::support::workload::Workload;

#[test]
fn a_request_that_enters_one_node_and_its_reply_the_other_are_one_flow() {
    let [first, second] = Artemis::cluster();
    let mut agent =
        Agent::tapping(&[&first, &second], &route_with_replies("orders", "5s", "replies"));
    let (mut workload, mut other) = (Workload::on(&first), Workload::on(&second));
    workload.run(&format!("responder name=r port={} queue=orders drop-every=5", second.port));
    for (name, reply) in [("shared", "queue:replies"), ("temporary", "temp")] {
        workload.run(&format!("caller name={name} reply={reply}"));
    }
    // Each node must know of the other's consumers, or it would queue the message itself.
    for (node, address) in [(&mut workload, "orders"), (&mut other, "replies")] {
        let question = format!("manage resource=address.{address} attribute=remoteQueueNames");
        node.run(&format!("queue name={address} create=true"));
        until(|| node.run(&question)["result"].to_string(), |names| names.contains(address));
    }
    workload.run("send caller=shared queue=orders count=20 timeout=5000\nsend caller=temporary queue=orders count=20 timeout=5000");
    let pairs = wait_for_truth(&agent, "orders", &mut workload, is_true);
    let flows: Vec<_> = pairs.into_iter().map(|(_, flow)| flow).collect();
    assert_eq!(
        count_by(&flows, "state"),
        [("COMPLETED".into(), 32), ("TIMED_OUT".into(), 8)].into()
    );
    wait_for_full_coverage(&agent, 40);

    let addresses = [tap_address(&mut workload), tap_address(&mut other)];
    assert_ne!(addresses[0], addresses[1]);
    agent.process.end("TERM");
    until(
        || is_clean(&mut workload, &addresses[0]) && is_clean(&mut other, &addresses[1]),
        |clean| *clean,
    );
}

#[test]
fn a_failover_is_a_gap_with_no_false_verdict_and_capture_resumes() {
    let [mut primary, backup] = Artemis::pair("");
    let agent =
        Agent::tapping(&[&primary, &backup], &route_with_replies("orders.*", "8s", "replies"));
    let mut workload = Workload::on(&primary);
    workload.run(
        "responder name=r queue=orders.before
         caller name=c reply=queue:replies
         send caller=c queue=orders.before count=5
         await caller=c
         send caller=c queue=orders.across count=5 persistent=true",
    );
    agent.wait_for_flows("orders.*", &[("COMPLETED", 5), ("AWAITING_REPLY", 5)]);
    // Frozen, so that the backup is sure to answer before the tap is back.
    agent.process.signal("STOP");
    primary.process.end("KILL");
    let backup = backup.ready(crate::support::artemis::TOOK_OVER);
    let mut workload = Workload::on(&backup);
    workload.run("caller name=c reply=queue:replies\nresponder name=across queue=orders.across\nawait caller=c replies=5");
    agent.process.signal("CONT");
    agent.wait_for_flows("orders.across", &[("UNKNOWN", 5)]);

    agent.wait_for_status("OBSERVING");
    workload.run("responder name=r queue=orders.after drop-every=5\nsend caller=c queue=orders.after count=10 timeout=8000");
    wait_for_truth(&agent, "orders.after", &mut workload, is_true);
    assert_eq!(
        distinct(&agent.sql("SELECT * FROM coverage_gaps"), "reason"),
        "BROKER_UNREACHABLE CAPTURE_INCOMPLETE"
    );
}

#[test]
fn the_tap_comes_back_after_a_broker_restart() {
    let mut broker = Artemis::start("");
    let agent = Agent::tapping(&[&broker], &route_with_replies("orders", "3s", "replies"));
    broker.process.end("TERM");
    agent.wait_for_status("DOWN");
    broker.start_again();
    agent.wait_for_status("OBSERVING");
    let mut workload = Workload::on(&broker);
    workload.run("responder name=r queue=orders drop-every=5\ncaller name=c reply=queue:replies\nsend caller=c queue=orders count=10 timeout=3000");
    wait_for_truth(&agent, "orders", &mut workload, is_true);
}
