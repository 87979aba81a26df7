//! What is missing must be named with its remedy, and must not stop the rest.

use serde_json::json;

use super::{TAP, bury, mortal};
use crate::support::agent::{Agent, outcome, run_once};
use crate::support::rabbitmq::Rabbit;
use crate::support::{assert_says, until};

#[track_caller]
fn assert_counts_queues(agent: &Agent) {
    until(|| agent.get("brokers/main/queues"), |it| it["queues"][0].is_object());
}

#[test]
fn a_wrong_login_or_virtual_host_is_refused_in_one_line() {
    let vhost = Rabbit::shared().vhost("door");
    vhost.rabbit.put("users/outsider", json!({"password": "outsider", "tags": "monitoring"}));
    let refusal = |config: String| Agent::with_config(&config).refusal();
    assert_says(
        refusal(vhost.config("guest", "").replace("/door", "/dor")),
        &["no virtual host \"dor\"", "list_vhosts"],
    );
    assert_says(
        refusal(vhost.config("outsider", "")),
        &["into virtual host \"door\"", "doctor --offline"],
    );
    let line = refusal(vhost.config("guest", "").replace(":guest@", ":s3cret@"));
    assert!(line.contains("refused the login") && !line.contains("s3cret"), "{line}");
}

#[test]
fn a_missing_tag_or_permission_is_named_and_the_rights_that_doctor_prints_are_enough() {
    let vhost = Rabbit::shared().vhost("rights");
    let mut workload = vhost.workload();
    workload.run("declare queue=work\ndeclare queue=log type=stream\nresponder name=r queue=work\ncaller name=shop reply=direct");
    vhost.user("untagged", "", [".*"; 3]);
    assert_says(
        Agent::with_config(&vhost.config("untagged", "")).trouble("topology"),
        &["add the tag monitoring"],
    );

    vhost.user("manager", "management", [""; 3]);
    let agent = Agent::with_config(&vhost.config("manager", TAP));
    assert_says(agent.trouble("tap"), &["add the tag administrator"]);
    assert_says(agent.trouble("notifications"), &["responders are not seen", "doctor --offline"]);
    assert_says(agent.trouble("streams"), &["add the tag monitoring"]);
    assert_counts_queues(&agent);
    assert_eq!(agent.get("brokers/main/topology")["streams"][0]["leader"], "rabbit1@localhost");

    vhost.user("least", "administrator", [""; 3]);
    let config = vhost.config("least", TAP);
    let (is_well, printed) = run_once("doctor", &config);
    assert!(
        !is_well && printed.contains("FAILED   tap") && vhost.tracing() == [false],
        "{printed}"
    );
    assert!(
        !printed.lines().any(|line| line.contains("set_") && line.contains("least")),
        "{printed}"
    );
    super::make_user_as_printed(vhost.rabbit, &printed, "tapper");
    let config = vhost.config("tapper", TAP);
    let (is_well, printed) = run_once("doctor", &config);
    assert!(is_well && printed.contains("version 4.") && !printed.contains("Remedy"), "{printed}");
    let agent = Agent::with_config(&config).with_status("OBSERVING");
    workload.run("send caller=shop queue=work");
    agent.wait_for_flows("work", &[("COMPLETED", 1)]);
}

#[test]
fn a_missing_plugin_is_named_and_the_rest_keeps_working() {
    let rabbit = Rabbit::start("bare", "--plugins management --stats-interval 1000");
    let vhost = rabbit.vhost("bare");
    let mut workload = vhost.workload();
    workload.run("declare queue=log type=stream\ndeclare queue=graves\ndeclare queue=calls\nresponder name=r queue=calls\ncaller name=shop reply=exclusive");
    mortal(&vhost, "work", json!({}));
    let agent = Agent::with_config(&vhost.config("guest", ""));
    assert_says(
        agent.trouble("notifications"),
        &["rabbitmq-plugins enable rabbitmq_event_exchange"],
    );
    assert_says(agent.trouble("streams"), &["rabbitmq-plugins enable rabbitmq_stream"]);
    let topology = until(
        || agent.get("brokers/main/topology"),
        |it| it["streams"][0]["leader"] == "rabbit1@localhost",
    );
    assert_eq!(topology["source"], "MANAGEMENT");
    agent.command(&["tap", "*", "--for", "5m"]);
    workload.run("send caller=shop queue=calls");
    agent.wait_for_flows("calls", &[("COMPLETED", 1)]);
    agent.command(&["tap", "--stop"]);
    bury(&mut workload, "work", 2, "");
    assert_eq!(
        outcome(&agent.run_job(&agent.preview(json!({"action": "replay", "queue": "graves"})))),
        "DONE 2/0/0 of 2"
    );

    rabbit.nodes.control("ctl 1 rabbitmq-plugins enable rabbitmq_stream");
    until(
        || agent.trouble("streams").to_string(),
        |why| why.contains("enable rabbitmq_stream_management"),
    );
    rabbit.nodes.control("ctl 1 rabbitmq-plugins disable rabbitmq_management");
    assert_says(agent.trouble("topology"), &["rabbitmq-plugins enable rabbitmq_management"]);
    agent.wait_for_status("DEGRADED");
}

#[test]
fn every_protocol_works_over_tls_and_an_unknown_authority_is_named() {
    let vhost = Rabbit::shared().vhost("secure");
    let rabbit = vhost.rabbit;
    vhost.queue("log", json!({"x-queue-type": "stream"}));
    // With no `stream_urls`, the port is the one that the broker names.
    let config = format!(
        "[[broker]]\nurls = ['amqps://localhost:{}/secure']\nmanagement_urls = ['https://localhost:{}']\n",
        rabbit.amqp_port(5),
        rabbit.http_port(5)
    );
    assert_says(Agent::with_config(&config).refusal(), &["TLS with localhost", "tls.ca_file"]);
    let agent =
        Agent::with_config(&format!("{config}tls = {{ ca_file = {:?} }}", rabbit.nodes.ca()))
            .with_status("OBSERVING");
    assert_eq!(
        agent.post("brokers/main/queues/log/messages", json!({"body": "sealed"})).1["transport"],
        "STREAM"
    );
    until(
        || agent.get("brokers/main/queues/log/messages"),
        |page| page["messages"][0]["body"] == "sealed",
    );
}

#[test]
fn a_rotated_password_shows_as_down_until_its_file_has_it_and_then_needs_no_restart() {
    let (rabbit, folder) = (Rabbit::shared(), crate::support::scratch_folder());
    let (vhost, file) = (rabbit.vhost("rotated"), folder.path().join("password"));
    vhost.user("rotated", "monitoring", [".*"; 3]);
    rabbit.put(
        "permissions/%2F/rotated",
        serde_json::json!({"configure": ".*", "write": ".*", "read": ".*"}),
    );
    vhost.workload().run("declare queue=orders.dlq\nfill queue=orders.dlq count=3");
    std::fs::write(&file, "rotated\n").unwrap();
    let section = vhost.section("rotated").replace("rotated:rotated@", "");
    let agent = Agent::with_config(&format!("{section}user = 'rotated'\npassword_file = {file:?}"))
        .with_status("OBSERVING");
    let has = |metrics: &str, name: &str, end: &str| {
        metrics.lines().any(|it| it.starts_with(name) && it.ends_with(end))
    };
    let is_seeing = |metrics: &String| {
        let series = [
            ("dead_letters", "} 3.0"),
            ("broker_up", "} 1.0"),
            ("findings", "} 0.0"),
            ("part_up", "\"topology\"} 1.0"),
        ];
        series.iter().all(|(name, end)| has(metrics, &format!("brokerscope_{name}"), end))
    };
    until(|| agent.metrics(), is_seeing);

    rabbit.put("users/rotated", serde_json::json!({"password": "second", "tags": "monitoring"}));
    let is_blind = |metrics: &String| has(metrics, "brokerscope_broker_up", "} 0.0");
    let metrics = until(|| agent.metrics(), is_blind);
    assert!(
        has(&metrics, "brokerscope_part_up", "\"topology\"} 0.0")
            && !metrics.contains("brokerscope_findings{"),
        "{metrics}"
    );
    assert_says(agent.refused(&["queues"]), &["the queues of broker main are unknown"]);
    assert_says(agent.trouble("topology"), &["what `password_file` holds"]);
    assert!(
        ["/healthz", "/readyz"].iter().all(|it| agent.request(it).send().unwrap().status() == 200)
    );

    std::fs::write(&file, "second\n").unwrap();
    until(|| agent.metrics(), is_seeing);
}
