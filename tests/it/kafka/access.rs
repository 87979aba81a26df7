//! What is missing must be named as such, and never as a timeout.

use serde_json::json;

use super::{answering, asking};
use crate::support::agent::{Agent, brokerscope, outcome, route, run_once};
use crate::support::kafka::Kafka;
use crate::support::{assert_says, free_port, until};

fn over_tls(kafka: &Kafka, login: &str, rest: &str) -> String {
    let (port, ca) = (kafka.sasl_ssl_port(1), kafka.nodes.ca());
    format!(
        "[[broker]]\nurls = 'kafka+ssl://{login}@localhost:{port}'\ntls = {{ ca_file = {ca:?} }}\n{rest}"
    )
}

#[test]
fn each_mechanism_logs_in_and_a_wrong_password_or_unknown_authority_is_named() {
    let kafka = Kafka::shared();
    for mechanism in ["plain", "scram-sha-256", "SCRAM-SHA-512"] {
        let rest = format!("sasl_mechanism = '{mechanism}'");
        Agent::with_config(&over_tls(kafka, "odd:p@ss:w/rd%$x", &rest)).with_status("OBSERVING");
        let line = Agent::with_config(&over_tls(kafka, "admin:s3cret", &rest)).refusal();
        assert!(line.contains("wrong user name or password") && !line.contains("s3cret"), "{line}");
    }
    let unsealed = format!("kafka://admin:admin@127.0.0.1:{}", kafka.sasl_plaintext_port(1));
    Agent::with_flags(&["--broker", &unsealed]).with_status("OBSERVING");

    let untrusted = format!("kafka+ssl://admin:admin@localhost:{}", kafka.sasl_ssl_port(1));
    assert_says(
        Agent::with_flags(&["--broker", &untrusted]).refusal(),
        &["unknown CA", "tls.ca_file"],
    );
}

#[test]
fn with_no_ca_file_the_authorities_that_the_environment_names_are_trusted() {
    let kafka = Kafka::shared();
    let url = format!("kafka+ssl://admin:admin@localhost:{}", kafka.sasl_ssl_port(1));
    let mut doctor = brokerscope();
    let output = doctor.args(["doctor", "--broker", &url]).env("SSL_CERT_FILE", kafka.nodes.ca());
    assert_says(
        String::from_utf8(output.output().unwrap().stdout).unwrap(),
        &["reached a cluster"],
    );
}

#[test]
fn a_listener_of_the_wrong_kind_is_named() {
    let kafka = Kafka::shared();
    let cases = [
        (format!("kafka://127.0.0.1:{}", free_port()), "Connection refused"),
        (format!("kafka://127.0.0.1:{}", kafka.sasl_ssl_port(1)), "kafka+ssl://"),
        (format!("kafka://127.0.0.1:{}", kafka.sasl_plaintext_port(1)), "login"),
        (format!("kafka+ssl://127.0.0.1:{}", kafka.port(1)), "takes TLS"),
        (format!("kafka://admin:admin@127.0.0.1:{}", kafka.port(1)), "leave `user` out"),
        (kafka.url(2), "advertised.listeners"),
    ];
    std::thread::scope(|scope| {
        for (url, cause) in &cases {
            scope.spawn(move || {
                let (is_well, printed) = run_once("doctor", &format!("[[broker]]\nurls = '{url}'"));
                assert!(!is_well && printed.contains(cause), "{url}: {printed}");
            });
        }
    });
}

#[test]
fn a_missing_topic_is_named_and_is_read_once_it_exists() {
    let kafka = Kafka::shared();
    let routes = route("absent.request", "30s");
    let (is_well, printed) = run_once("doctor", &kafka.config(&routes));
    assert!(!is_well && printed.contains("topic absent.request does not exist"), "{printed}");
    let agent = kafka.agent(&routes);
    until(|| agent.log(), |log| log.contains("topic absent.request does not exist"));
    until(|| agent.command(&["stats"]), |text| text.contains("no such topic"));
    assert_eq!(
        agent.post("brokers/main/queues/absent.request/messages", json!({"body": "x"})).0,
        404
    );
    kafka.workload().run(&format!(
        "topic name=absent.request\ntopic name=absent.reply
        produce topic=absent.request {}\nproduce topic=absent.reply {}",
        asking("absent.reply", "a"),
        answering("a")
    ));
    agent.wait_for_flows("*", &[("COMPLETED", 1)]);
}

#[test]
fn each_missing_acl_is_named_and_granting_it_is_enough() {
    let kafka = Kafka::shared();
    let mut workload = kafka.workload();
    let grant =
        |operation, topic| format!("acl user=observer operations={operation} topic=acl.{topic}");
    workload.run(&format!(
        "topic name=acl.request\ntopic name=acl.reply\ntopic name=acl.request-dlt
        produce topic=acl.request {}\nproduce topic=acl.reply {}
        produce topic=acl.request-dlt headers=kafka_dlt-original-topic:acl.request",
        asking("acl.reply", "a"),
        answering("a")
    ));
    let config = over_tls(kafka, "observer:observer", &route("acl.request", "30s"));
    let agent = Agent::with_config(&config);
    for granted in ["", &grant("DESCRIBE", "request")] {
        workload.run(granted);
        assert_says(agent.trouble("consumer"), &["ACL is missing", "Read topic acl.request"]);
        let (is_well, printed) = run_once("doctor", &config);
        assert!(!is_well && printed.contains("ACL is missing"), "{printed}");
    }
    workload.run(&grant("READ", "request"));
    until(|| agent.trouble("consumer").to_string(), |why| why.contains("Read topic acl.reply"));
    workload.run(&[grant("READ", "reply"), grant("READ", "request-dlt")].join("\n"));
    agent.wait_for_status("OBSERVING");
    agent.wait_for_flows("*", &[("COMPLETED", 1)]);

    for (action, operation, topic) in
        [("replay", "Write", "request"), ("purge", "Delete", "request-dlt")]
    {
        let job = agent.preview(json!({"action": action, "queue": "acl.request-dlt"}));
        let failed = agent.run_job(&job);
        assert_eq!(outcome(&failed), "FAILED 0/0/0 of 1", "{failed}");
        assert_says(
            &failed["message"],
            &["ACL is missing", &format!("{operation} topic acl.{topic}")],
        );
        workload.run(&format!(
            "acl user=observer operations={} topic=acl.{topic}",
            operation.to_uppercase()
        ));
        assert_eq!(outcome(&agent.run_job(&job)), "DONE 1/0/0 of 1");
    }

    workload
        .run("produce topic=acl.request-dlt key=k headers=kafka_dlt-original-topic:acl.request");
    let keyed = json!({"action": "replay", "queue": "acl.request-dlt"});
    assert_says(
        &agent.preview(keyed.clone())["reasons"],
        &["compacted", "--operation DescribeConfigs --topic acl.request"],
    );
    workload.run(&grant("DESCRIBE_CONFIGS", "request"));
    assert_eq!(outcome(&agent.run_job(&agent.preview(keyed))), "DONE 1/0/0 of 1");
}

#[test]
fn a_reloaded_login_replaces_the_old_one() {
    let kafka = Kafka::shared();
    kafka.workload().run("topic name=relogin.request");
    let settings = |login| over_tls(kafka, login, &route("relogin.request", "30s"));
    let agent = Agent::with_config(&settings("odd:p@ss:w/rd%$x"));
    assert_says(agent.trouble("consumer"), &["an ACL is missing"]);

    std::fs::write(agent.file("config.toml"), settings("admin:admin")).unwrap();
    agent.process.signal("HUP");
    agent.wait_for_status("OBSERVING");
    assert_says(agent.log(), &["reloaded the settings: the login of broker main"]);
    assert!(!agent.log().contains("w/rd"));
}

/// A client's threads may still be using OpenSSL as the process exits. That depends on timing, so
/// the agent is stopped many times.
#[test]
fn an_agent_that_uses_tls_exits_cleanly() {
    let config = over_tls(Kafka::shared(), "admin:admin", &route("absent", "30s"));
    for _ in 0..25 {
        let mut agent = Agent::with_config(&config);
        until(|| agent.log(), |log| log.contains("observing"));
        let status = agent.process.end("TERM");
        assert!(status.success(), "{status}");
    }
}
