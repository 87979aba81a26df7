//! Tokens and client certificates. The testbed's Kafka closes a connection that is used after its token has expired.

use serde_json::json;

use super::issuer::{Issuer, SECRET, signed, unsigned};
use crate::support::agent::{Agent, outcome, route, run_once};
use crate::support::kafka::Kafka;
use crate::support::{assert_says, now, until};

fn config(kafka: &Kafka, rest: &str) -> String {
    let (port, ca) = (kafka.sasl_ssl_port(1), kafka.nodes.ca());
    format!("[[broker]]\nurls = 'kafka+ssl://localhost:{port}'\ntls.ca_file = {ca:?}\n{rest}")
}

/// The inodes of the agent's sockets that are connected to `port`.
#[cfg(target_os = "linux")]
fn connections(agent: &Agent, port: u16) -> std::collections::BTreeSet<String> {
    let folder = format!("/proc/{}", agent.process.0.id());
    let files = std::fs::read_dir(format!("{folder}/fd")).unwrap().flatten();
    let own = Vec::from_iter(files.filter_map(|file| std::fs::read_link(file.path()).ok()));
    let table = std::fs::read_to_string(format!("{folder}/net/tcp")).unwrap();
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    rows.filter(|row| row[2].ends_with(&format!(":{port:04X}")) && row[3] == "01")
        .map(|row| format!("socket:[{}]", row[9]))
        .filter(|socket| own.contains(&socket.into()))
        .collect()
}

#[cfg(target_os = "linux")]
fn connections_outlive_their_tokens(kafka: &Kafka) {
    let (issuer, mut workload) = (Issuer::start("admin", unsigned), kafka.workload());
    let call = |id: &str| {
        format!(
            "produce topic=oauth.request headers=kafka_replyTopic:oauth.reply,kafka_correlationId:{id}
            produce topic=oauth.reply headers=kafka_correlationId:{id}
            produce topic=oauth.request-dlt headers=kafka_dlt-original-topic:oauth.request"
        )
    };
    workload.run("topic name=oauth.request\ntopic name=oauth.reply\ntopic name=oauth.request-dlt");
    workload.run(&call("first"));
    let keys = format!("{}oauth.extensions = 'logicalCluster=lkc-1'\n", issuer.keys());
    let agent = Agent::with_config(&config(kafka, &(keys + &route("oauth.request", "30s"))))
        .with_status("OBSERVING");
    let repair = |action: &str| {
        let job = agent.preview(json!({"action": action, "queue": "oauth.request-dlt"}));
        outcome(&agent.run_job(&job))
    };
    agent.wait_for_flows("*", &[("COMPLETED", 1)]);
    assert_eq!([repair("replay"), repair("purge")], ["DONE 1/0/0 of 1"; 2]);

    let before = connections(&agent, kafka.sasl_ssl_port(1));
    issuer.outlast_tokens();
    workload.run(&call("second"));
    agent.wait_for_flows("*", &[("COMPLETED", 2)]);
    // Those for metadata and for fetching are in constant use. Idle ones may have been dropped.
    let after = connections(&agent, kafka.sasl_ssl_port(1));
    assert!(before.intersection(&after).count() >= 2, "{before:?} {after:?}");
    assert_eq!([repair("replay"), repair("purge")], ["DONE 1/0/0 of 1"; 2]);
    assert!(!agent.log().contains("DOWN"));
    issuer.assert_nothing_leaked(&agent);
}

#[test]
#[cfg(target_os = "linux")]
fn reading_and_repairs_go_on_over_connections_that_outlive_their_tokens() {
    connections_outlive_their_tokens(Kafka::shared());
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "slow to set up: make test-all"]
fn connections_outlive_their_tokens_on_3_9() {
    connections_outlive_their_tokens(Kafka::shared_3_9());
}

#[test]
fn a_token_file_that_has_expired_is_named_and_a_new_one_needs_no_restart() {
    let (kafka, folder) = (Kafka::shared(), crate::support::scratch_folder());
    let path = folder.path().join("token");
    let write = |life: i64| {
        let token = unsigned(&json!({"sub": "admin", "exp": now() / 1_000 + life}));
        std::fs::write(&path, format!("\u{feff}{token}\r\n")).unwrap();
    };
    write(10);
    let agent = Agent::with_config(&config(kafka, &format!("oauth.token_file = {path:?}")))
        .with_status("OBSERVING");
    until(|| agent.log(), |log| log.contains("has expired"));
    assert_says(agent.wait_for_status("DOWN"), &["has expired", "the program that writes"]);
    write(600);
    agent.wait_for_status("OBSERVING");
}

#[test]
fn a_client_certificate_logs_in_and_a_missing_one_is_named() {
    let kafka = Kafka::shared();
    let [ca, certificate, key] =
        ["ca.pem", "client.pem", "client.key"].map(|it| kafka.nodes.folder.join(it));
    let config = format!(
        "[[broker]]\nurls = 'kafka+ssl://localhost:{}'\ntls.ca_file = {ca:?}\n",
        kafka.ssl_port()
    );
    let (is_well, printed) = run_once("doctor", &config);
    assert!(!is_well && printed.contains("tls.cert_file"), "{printed}");
    kafka.workload().run("topic name=certified");
    let route = route("certified", "30s");
    let keys = format!("tls.cert_file = {certificate:?}\ntls.key_file = {key:?}\n{route}");
    assert_says(run_once("doctor", &(config + &keys)).1, &["topic certified can be read"]);
}

#[test]
fn a_refused_client_or_token_is_named() {
    let kafka = Kafka::shared();
    let (good, foreign) = (Issuer::start("admin", unsigned), Issuer::start("admin", signed));
    for (keys, cause) in [
        (good.keys().replace(SECRET, "wrong"), "invalid_client"),
        (good.keys().replace("/token'", "/'"), "the provider's token endpoint"),
        (foreign.keys(), "does not accept the token"),
    ] {
        let (is_well, printed) = run_once("doctor", &config(kafka, &keys));
        assert!(!is_well && printed.contains(cause) && !printed.contains(SECRET), "{printed}");
    }
}
