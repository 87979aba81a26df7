//! Members with no tap, which see the same stuck requests again and again.

use serde_json::json;

use super::{exported, exporting};
use crate::support::agent::{config, count_by, route};
use crate::support::artemis::Artemis;
use crate::support::collector::Collector;
use crate::support::members::Members;
use crate::support::workload::Workload;
use crate::support::{assert_says, free_port, until};

const CALLERS: usize = 12;

#[test]
fn stuck_requests_keep_their_one_flow_through_a_rolling_restart_and_a_late_reply_amends_it() {
    let (broker, collector) = (Artemis::shared(), Collector::start(free_port(), true));
    let section =
        exporting(&collector) + &config(&[broker.url("observer")], &route("members.stuck", "2s"));
    let (mut members, mut workload) = (Members::start(&vec![section; 3], ""), Workload::on(broker));
    workload.run("queue name=members.stuck create=true");
    for caller in 0..CALLERS {
        workload.run(&format!(
            "caller name=c{caller} reply=queue:members.stuck.reply.{caller} consume=false\nsend caller=c{caller} queue=members.stuck count=2"
        ));
    }
    let wait_for = |members: &Members, state: &str| {
        let read = || count_by(&members.sql("SELECT state FROM flows"), "state");
        until(read, |states| *states == [(state.to_owned(), CALLERS * 2)].into());
    };
    wait_for(&members, "ORPHANED");
    assert!(members.agents.iter().all(|agent| !agent.flows("*").is_empty()));
    for number in 0..3 {
        assert!(members.agents[number].process.end("TERM").success());
        assert_eq!(members.agents[number].flows("*").len(), 0);
        members.agents[number].start_again();
        members.wait_until_whole();
        wait_for(&members, "ORPHANED");
    }
    assert_eq!(members.agents[1].finding("NO_CONSUMER")["broker"], "main");
    workload.run("responder name=r queue=members.stuck");
    wait_for(&members, "LATE_REPLY");
    assert_eq!(exported(&collector), CALLERS * 2);
    assert_eq!(
        members.agents[2].stats("members.stuck")["counts"],
        json!({"LATE_REPLY": CALLERS * 2})
    );
    assert_says(members.agents[0].command(&["why", "members.stuck"]), &["24"]);
}
