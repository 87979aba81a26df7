//! The commands and routes that read a running agent.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::Value;

use crate::support::agent::{Agent, brokerscope, route};
use crate::support::artemis::Artemis;
use crate::support::workload::Workload;
use crate::support::{Process, until};

#[test]
fn flows_can_be_watched_searched_and_read_and_their_text_stays_text() {
    const QUEUE: &str = "api \"it's\" очередь/1";
    const ENCODED: &str = "api%20%22it's%22%20очередь/1";
    let broker = Artemis::shared();
    let (agent, mut workload) =
        (Agent::observing(broker, &route(QUEUE, "1s")), Workload::on(broker));
    let mut watch = brokerscope();
    watch
        .args(["watch", "--state", "orphaned", "--agent", &agent.url])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut watch = Process(watch.spawn().unwrap());
    assert!(
        BufReader::new(watch.0.stderr.as_mut().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap()
            .starts_with("Watching")
    );
    workload.run(&format!(
        "caller name=c reply=temp
        send caller=c queue={ENCODED} correlation=fixed:%1B[2Jwiped trace=unsampled
        send caller=c queue={ENCODED} count=4 correlation=unique"
    ));
    let flows = agent.wait_for_flows(QUEUE, &[("ORPHANED", 5)]);
    let watched: Vec<String> = BufReader::new(watch.0.stdout.take().unwrap())
        .lines()
        .take(5)
        .map(Result::unwrap)
        .collect();
    assert!(
        watched.iter().all(|line| line.contains("ORPHANED") && line.contains(QUEUE)),
        "{watched:?}"
    );

    let id = flows.iter().find(|flow| flow["correlation_id"] == "\u{1b}[2Jwiped").unwrap()["id"]
        .as_str()
        .unwrap();
    let detail = agent.command(&["flow", id]);
    assert!(
        detail.contains("no consumer had been given") && detail.contains("SEEN_WAITING"),
        "{detail}"
    );
    for printed in [detail, agent.command(&["flows"]), agent.printed(), watched.concat()] {
        assert!(printed.contains("\\u{1b}[2Jwiped") && !printed.contains('\u{1b}'), "{printed}");
    }

    let json = |arguments: &[&str]| {
        serde_json::from_str::<Value>(&agent.command(&[arguments, &["--json"]].concat())).unwrap()
    };
    let callers_trace = workload.fates()[0]["traceId"].as_str().unwrap().to_owned();
    for search in [["--correlation-id", "\u{1b}[2Jwiped"], ["--trace-id", &callers_trace]] {
        let found = json(&["flows", search[0], search[1]]);
        assert_eq!(
            (found["flows"].as_array().unwrap().len(), &found["flows"][0]["id"]),
            (1, &id.into())
        );
    }
    let first = json(&["flows", "--route", QUEUE, "--since", "5m", "-n", "3"]);
    let second = json(&["flows", "--cursor", first["nextCursor"].as_str().unwrap()]);
    assert_eq!(
        (second["flows"].as_array().unwrap().len(), &second["nextCursor"]),
        (2, &Value::Null)
    );
    assert!(agent.command(&["flows", "--state", "completed"]).starts_with("No flows match"));
    assert_eq!(json(&["stats"])["routes"][0]["counts"]["ORPHANED"], 5);
    assert!(agent.metrics().contains(r#"brokerscope_flows_total{broker="main",route="api \"it's\" очередь/1",state="ORPHANED"} 5"#));

    workload.run(&format!("responder name=r queue={ENCODED} mode=hang"));
    let row = |printed: &String| {
        printed.lines().find(|line| line.starts_with(QUEUE)).map(str::to_owned).unwrap_or_default()
    };
    until(|| row(&agent.command(&["queues"])), |row| row.contains("admin@127.0.0.1:"));
}
