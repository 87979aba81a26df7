//! Every `sql` block, through the stock `sqlite3`, on the database of a running agent.

use std::process::Command;

use serde_json::json;

use super::{assert_faultless, check, pages};
use crate::support::agent::{Agent, route};
use crate::support::artemis::Artemis;
use crate::support::stomp::Stomp;
use crate::support::until;
use crate::support::workload::Workload;

/// An agent that has seen answers, errors, timeouts, dead letters, a replay and a gap.
fn after_an_incident() -> Agent {
    let (broker, mut workload) = (Artemis::shared(), Workload::on(Artemis::shared()));
    workload.set_dead_letter_queue("pricing.refund", "pricing.graves");
    workload.run(
        "responder name=quotes queue=pricing.quote correlate=correlation-id drop-every=4
         queue name=pricing.refund create=true
         caller name=shop reply=queue:pricing.replies",
    );
    let routes = [("pricing.quote", "2s"), ("pricing.refund", "1s")]
        .map(|(request, deadline)| route(request, deadline) + "reply = 'pricing.replies'\n");
    let convention =
        "[[convention]]\nname = 'shop'\nrequest.when = 'header:verb'\nreply.error = 'header:fault'";
    let mut agent = Agent::tapping(&[broker], &(routes.concat() + convention));
    let mut stomp = Stomp::connect(broker);
    stomp.send("pricing.quote", "reply-to:pricing.replies\ncorrelation-id:odd\nverb:quote");
    stomp.send("pricing.replies", "correlation-id:odd\nfault:no-stock");
    workload.run(
        "send caller=shop queue=pricing.quote correlation=fixed:order-1041 trace=sampled
         send caller=shop queue=pricing.quote count=2000 rate=10 correlation=unique background=true
         send caller=shop queue=pricing.refund count=2",
    );
    for wanted in ["state = 'TIMED_OUT'", "state = 'ERROR_REPLY'", "latency_ms NOT NULL"] {
        until(|| agent.sql(&format!("SELECT id FROM flows WHERE {wanted}")), |it| !it.is_empty());
    }
    agent.wait_for_verdicts("pricing.refund", 2);
    workload.bury("pricing.refund");
    agent.wait_for_flows("pricing.refund", &[("DEAD_LETTERED", 2)]);
    // Their deadline has passed, so the job skips them.
    agent.run_job(&agent.preview(json!({"action": "replay", "queue": "pricing.graves"})));

    assert!(agent.process.end("TERM").success());
    agent.start_again();
    until(|| agent.sql("SELECT * FROM coverage_gaps"), |gaps| !gaps.is_empty());
    agent
}

#[test]
fn every_query_returns_rows() {
    let (agent, mut outcomes) = (after_an_incident(), Vec::new());
    let flow = agent.flows("pricing.refund")[0]["id"].take();
    for page in pages::all() {
        for query in page.blocks("sql").flat_map(|block| block.split_terminator(";\n")) {
            let output = Command::new("sqlite3")
                .args(["-readonly", "-cmd", ".timeout 60000"])
                .arg(agent.file("brokerscope.db"))
                // The line break keeps a leading comment from being taken for an option.
                .arg(format!("\n{}", query.replace("0123456789abcdef", flow.as_str().unwrap())))
                .output()
                .expect("sqlite3 is not installed");
            let said = String::from_utf8_lossy(&output.stderr);
            let fault = || format!("{}: no rows from {query}\n{said}", page.name);
            outcomes.push(check(output.status.success() && !output.stdout.is_empty(), fault));
        }
    }
    assert_faultless(outcomes);
}
