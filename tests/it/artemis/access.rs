//! Logins, permissions and TLS.

use crate::support::agent::{Agent, config, route};
use crate::support::artemis::Artemis;
use crate::support::workload::Workload;
use crate::support::{free_port, until};

crate::on_each_version!(
    a_refused_login_is_one_line,
    a_missing_permission_is_named_and_the_rest_still_works
);

fn a_refused_login_is_one_line(broker: &Artemis) {
    let refusal = |login: &str| {
        Agent::with_flags(&["--broker", &format!("tcp://{login}127.0.0.1:{}", broker.port)])
            .refusal()
    };
    let wrong = refusal("admin:hunter2@");
    assert!(
        wrong.contains("refused the login of user \"admin\"; check the user and password")
            && !wrong.contains("hunter2"),
        "{wrong}"
    );
    assert!(refusal("").contains("needs a login; give one"));
    assert!(
        refusal("nomanage:nomanage@")
            .contains("give one of its roles manage on activemq.management")
    );
    Agent::with_flags(&["--broker", &format!("tcp://odd:p@ss:w/rd%$x@127.0.0.1:{}", broker.port)])
        .with_status("OBSERVING");
}

fn a_missing_permission_is_named_and_the_rest_still_works(broker: &Artemis) {
    let start = |user| Agent::with_config(&config(&[broker.url(user)], &route("guarded", "1s")));
    let (blind, deaf) = (start("nobrowse").with_status("OBSERVING"), start("nonotify"));
    until(|| deaf.log(), |log| log.contains("consume on activemq.notifications"));
    Workload::on(broker)
        .run("caller name=c reply=queue:guarded.replies\nsend caller=c queue=guarded");

    let detail = blind.wait_for_status("DEGRADED")["parts"]["messages"]["detail"].to_string();
    assert!(detail.contains("give one of its roles browse on that address"), "{detail}");
    assert_eq!(blind.stats("guarded")["queue"]["depth"], 1);
    // With no history of the consumers, it cannot be called orphaned.
    deaf.wait_for_flows("guarded", &[("TIMED_OUT", 1)]);
    deaf.wait_for_status("DEGRADED");
    assert_eq!((blind.log().matches("WARN").count(), deaf.log().matches("WARN").count()), (1, 1));
}

#[test]
fn tls_works_with_and_without_a_client_certificate_and_its_faults_are_explained() {
    let (plain, mutual) = (free_port(), free_port());
    let broker = Artemis::start(&format!("--tls-port {plain} --mutual-tls-port {mutual}"));
    let authority = format!("ca_file = {:?}", broker.file("ca.pem"));
    let identity = format!(
        "{authority}, cert_file = {:?}, key_file = {:?}",
        broker.file("client.pem"),
        broker.file("client.key")
    );
    let start = |port, files: &str| {
        Agent::with_config(&config(
            &[format!("ssl://admin:admin@localhost:{port}")],
            &format!("tls = {{ {files} }}"),
        ))
    };
    start(plain, &authority).with_status("OBSERVING");
    start(mutual, &identity).with_status("OBSERVING");
    assert!(start(plain, "").refusal().contains("that `tls.ca_file` holds the broker's authority"));
    assert!(start(plain, "ca_file = 'missing.pem'").refusal().contains("cannot read missing.pem"));
    for (agent, remedy) in [
        (start(mutual, &authority), "client certificate"),
        (start(broker.port, &authority), "use tcp://"),
        (
            Agent::with_flags(&["--broker", &format!("tcp://localhost:{plain}")]),
            "with ssl:// if it uses TLS",
        ),
    ] {
        until(|| agent.log(), |log| log.contains(remedy));
    }
}

#[test]
fn each_connection_reads_the_password_and_the_authority_from_their_files() {
    use crate::support::relay::{Passage, Relay};

    let (port, folder) = (free_port(), crate::support::scratch_folder());
    let broker = Artemis::start(&format!("--tls-port {port}"));
    for (replaced, fault) in [("password", "password"), ("ca.pem", "tls.ca_file")] {
        let [password, authority] = ["password", "ca.pem"].map(|name| folder.path().join(name));
        std::fs::write(&password, "admin").unwrap();
        std::fs::copy(broker.file("ca.pem"), &authority).unwrap();
        let relayed = free_port();
        let relay = Relay::start(relayed, port);
        let keys =
            format!("user = 'admin'\npassword_file = {password:?}\ntls.ca_file = {authority:?}");
        let agent = Agent::with_config(&config(&[format!("ssl://localhost:{relayed}")], &keys))
            .with_status("OBSERVING");

        // Another broker's authority is neither this one's nor its password.
        std::fs::copy(
            crate::support::kafka::Kafka::shared().nodes.ca(),
            folder.path().join(replaced),
        )
        .unwrap();
        relay.set(Passage::Cut);
        agent.wait_for_status("DOWN");
        relay.set(Passage::Open);
        until(|| agent.trouble("connection").to_string(), |trouble| trouble.contains(fault));
    }
}
