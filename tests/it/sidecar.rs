//! What a container needs: settings from the environment, a health check, and a stop in time.

use std::net::TcpListener;
use std::process::Stdio;

use crate::support::agent::{Agent, brokerscope, route};
use crate::support::artemis::Artemis;
use crate::support::workload::Workload;
use crate::support::{Process, assert_says, free_port, scratch_folder, until};

#[test]
fn it_runs_from_variables_alone_and_its_health_check_finds_it_by_them() {
    let (broker, folder, port) = (Artemis::shared(), scratch_folder(), free_port());
    let command = |name| {
        let mut command = brokerscope();
        command.arg(name).stdout(Stdio::null()).envs([
            ("BROKERSCOPE_BROKER_URLS", format!("tcp://127.0.0.1:{}", broker.port).as_str()),
            ("BROKERSCOPE_BROKER_USER", "odd"),
            ("BROKERSCOPE_BROKER_PASSWORD", "p@ss:w/rd%$x"),
            ("BROKERSCOPE_CONFIG_TOML", &format!("[[broker]]\n{}", route("nothing", "1s"))),
            ("BROKERSCOPE_AGENT_LISTEN", &port.to_string()),
            ("BROKERSCOPE_AGENT_DATABASE", folder.path().join("flows.db").to_str().unwrap()),
            ("BROKERSCOPE_TOKEN", "read"),
        ]);
        command
    };
    let is_healthy = || command("health").stderr(Stdio::null()).status().unwrap().success();
    assert!(!is_healthy());
    let mut agent = Process(command("run").stderr(Stdio::null()).spawn().unwrap());
    until(is_healthy, |is_healthy| *is_healthy);
    let queues = || {
        command("queues")
            .args(["--agent", &format!("127.0.0.1:{port}")])
            .stdout(Stdio::piped())
            .output()
    };
    until(|| String::from_utf8(queues().unwrap().stdout).unwrap(), |it| it.contains("DLQ"));
    assert!(folder.path().join("flows.db").exists());

    agent.signal("STOP");
    assert!(!is_healthy());
    agent.signal("CONT");
    assert!(agent.end("TERM").success());
}

#[test]
fn a_stop_is_held_up_by_neither_a_silent_trace_store_nor_a_frozen_broker() {
    let (broker, silent) = (Artemis::start("--patient"), TcpListener::bind("127.0.0.1:0").unwrap());
    let settings = format!(
        "{}[otlp]\nendpoint = 'http://{}'",
        route("orders", "1s"),
        silent.local_addr().unwrap()
    );
    let (mut agent, mut workload) = (Agent::tapping(&[&broker], &settings), Workload::on(&broker));
    workload.run("responder name=r queue=orders\ncaller name=c reply=temp\nsend caller=c queue=orders count=5");
    agent.wait_for_verdicts("orders", 5);
    let _unanswered = silent.accept().unwrap();
    assert!(!workload.tap_objects("divertNames").is_empty());
    assert!(agent.process.end("TERM").success());
    assert_eq!(workload.tap_objects("divertNames"), [""; 0]);

    agent.start_again();
    assert!(!agent.metrics().contains("spans_waiting 0"));
    broker.process.signal("STOP");
    assert!(agent.process.end("TERM").success());
    assert_says(agent.log(), &["did not answer in time", "`brokerscope cleanup`"]);
}
