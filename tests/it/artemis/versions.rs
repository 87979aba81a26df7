//! The oldest supported brokers work as the manual says, and older ones are refused untouched.

use crate::support::agent::{Agent, config, route, run_once};
use crate::support::artemis::Artemis;
use crate::support::rabbitmq::Rabbit;
use crate::support::rabbitmq_api::DisguisedApi;
use crate::support::workload::Workload;
use crate::support::{assert_says, until};

#[track_caller]
fn assert_refused(config: &str, words: &[&str]) {
    assert_says(Agent::with_config(config).refusal(), words);
    for command in ["doctor", "cleanup"] {
        let (is_well, printed) = run_once(command, config);
        assert!(!is_well, "{printed}");
        assert_says(printed, words);
    }
}

#[test]
fn a_rabbitmq_that_reports_an_old_version_is_refused() {
    let rabbit = Rabbit::shared();
    let api = DisguisedApi::start(rabbit, "3.12.14");
    let config = api.redirect(rabbit, &rabbit.vhost("old").config("guest", "capture = 'tap'"));
    assert_refused(&config, &["is RabbitMQ 3.12.14", "needs 3.13 or later"]);
    assert_eq!(*api.changes.lock().unwrap(), [""; 0]);
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn rabbitmq_3_12_is_refused_and_nothing_is_made_on_it() {
    let rabbit = Rabbit::start("3.12", "--version 3.12");
    let vhost = rabbit.vhost("old");
    assert_refused(&vhost.config("guest", "capture = 'tap'"), &["is RabbitMQ 3.12.", "too old"]);
    assert_eq!(vhost.tracing(), [false]);
    // The broker writes out its log as it stops. Queues are made only over further connections.
    rabbit.nodes.control("down 1");
    let log = rabbit.nodes.folder.join("node1/log/rabbit1@localhost.log");
    let log = std::fs::read_to_string(log).unwrap();
    let names = Vec::from_iter(log.lines().filter(|line| line.contains("client-provided name")));
    assert!(!names.is_empty() && names.iter().all(|it| it.ends_with("observer")), "{names:?}");
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn artemis_2_17_is_refused() {
    let broker = Artemis::start("--version 2.17");
    assert_refused(&config(&[broker.url("admin")], ""), &["too old", "Artemis 2.18 or later"]);
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn artemis_2_18_is_sampled_and_its_tap_is_refused() {
    let broker = Artemis::shared_oldest();
    let mut workload = Workload::on(broker);
    workload.run("queue name=oldest create=true\ncaller name=shop reply=queue:oldest.replies");
    let agent = Agent::observing(broker, &route("oldest", "2s"));
    workload.run("send caller=shop queue=oldest count=5 timeout=2000");
    agent.wait_for_flows("oldest", &[("ORPHANED", 5)]);
    // Other tests leave queues with no consumer on this broker.
    until(|| agent.get("findings").to_string(), |all| all.contains("oldest holds 5 messages"));
    assert_says(agent.refused(&["tap", "oldest"]), &["a tap needs 2.32 or later"]);
    assert_eq!(workload.tap_objects("addressNames"), [""; 0]);
    assert_eq!(workload.counter("oldest", "messageCount"), 5);

    let (is_well, printed) = run_once("doctor", &config(&[broker.url("observer")], ""));
    assert!(is_well && printed.contains("version 2.18.0"), "{printed}");
}
