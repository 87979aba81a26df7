//! Tokens and client certificates in every protocol, several virtual hosts, and a lone balancer.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::issuer::{Issuer, signed};
use crate::support::agent::{Agent, outcome, run_once};
use crate::support::rabbitmq::{QUICK_STATISTICS, Rabbit, Vhost};
use crate::support::workload::Workload;
use crate::support::{assert_says, until};

const TAP: &str = "capture = 'tap'\n";

fn without_login(vhost: &Vhost, rest: &str) -> String {
    vhost.config("guest", rest).replace("guest:guest@", "")
}

/// Makes a responder, a stream, and a dead letter in `graves`.
fn populate(vhost: &Vhost) -> Workload {
    let mut workload = vhost.workload();
    workload.run(
        "declare queue=graves\ndeclare queue=work dead-letter=graves\ndeclare queue=log type=stream
        declare queue=calls\nresponder name=r queue=calls\ncaller name=shop reply=exclusive
        fill queue=work user-id=true\nreject queue=work count=1",
    );
    workload.wait_for_queue("graves", "ready", 1);
    workload
}

/// Needs AMQP 0-9-1, AMQP 1.0, the Stream protocol and the management API.
fn assert_everything_works(agent: &Agent, workload: &mut Workload) {
    workload.run("send caller=shop queue=calls");
    agent.wait_for_flows("calls", &[("COMPLETED", 1)]);
    let (_, sent) = agent.post("brokers/main/queues/log/messages", json!({"body": "x"}));
    assert_eq!(sent["transport"], "STREAM", "{sent}");
    let job = agent.preview(json!({"action": "replay", "queue": "graves"}));
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 1/0/0 of 1");
    assert!(!agent.log().contains("over AMQP 1.0"));
}

/// The agent's connections to the virtual host, each with its purpose.
fn connections(vhost: &Vhost) -> BTreeMap<String, String> {
    let all = vhost.rabbit.get("connections");
    let of_vhost = all.as_array().unwrap().iter().filter(|it| it["vhost"] == *vhost.name);
    let named = of_vhost.filter_map(|it: &Value| {
        let purpose = it["client_properties"]["connection_name"].as_str()?;
        Some((purpose.strip_prefix("brokerscope ")?.to_owned(), it["name"].as_str()?.to_owned()))
    });
    named.collect()
}

/// The keys for a token with the scopes that `doctor` prints, and those for the test's queues.
fn token_keys(vhost: &Vhost, issuer: &Issuer) -> String {
    let keys = format!("{TAP}{}oauth.audience = 'rabbitmq'\n", issuer.keys());
    let (_, printed) = run_once("doctor --offline", &without_login(vhost, &keys));
    let printed = printed.split_whitespace().filter(|word| word.starts_with("rabbitmq."));
    let queues = ["read:{}/graves", "write:{}/work", "read:{}/log", "write:{}/log"];
    let queues = queues.map(|scope| format!("rabbitmq.{}", scope.replace("{}", &vhost.path)));
    let scopes = Vec::from_iter(printed.map(str::to_owned).chain(queues));
    format!("{keys}oauth.scope = {scopes:?}\n")
}

fn connections_outlive_their_tokens(rabbit: &Rabbit) {
    let (vhost, issuer) = (rabbit.vhost("tokens"), Issuer::start("agent", signed));
    let mut workload = populate(&vhost);
    let agent = Agent::with_config(&without_login(&vhost, &token_keys(&vhost, &issuer)))
        .with_status("OBSERVING");
    let lasting = || ["observer", "tap", "streams"].map(|it| connections(&vhost).remove(it));
    let before = until(lasting, |all| all.iter().all(Option::is_some));
    issuer.outlast_tokens();
    assert_eq!(lasting(), before);
    assert_everything_works(&agent, &mut workload);
    issuer.assert_nothing_leaked(&agent);

    issuer.state.lock().unwrap().is_down = true;
    until(|| agent.log(), |log| log.contains("cannot renew the broker's token"));
    until(|| vhost.tracing(), |tracing| !tracing.contains(&true));
    until(|| agent.wait_for_status("DOWN").to_string(), |why| why.contains("answered 503"));
    issuer.state.lock().unwrap().is_down = false;
    agent.wait_for_status("OBSERVING");
    until(|| vhost.tracing(), |tracing| tracing.contains(&true));
    agent.command(&["tap", "--stop"]);
    vhost.wait_until_clean();
}

#[test]
fn the_scopes_that_doctor_prints_are_enough_and_connections_outlive_their_tokens() {
    connections_outlive_their_tokens(Rabbit::shared());
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn connections_outlive_their_tokens_on_3_13() {
    let options = format!("--version 3.13 --tls --logins {QUICK_STATISTICS}");
    connections_outlive_their_tokens(&Rabbit::start("logins-3.13", &options));
}

#[test]
fn a_token_for_another_audience_or_with_no_tag_is_named() {
    let (vhost, issuer) = (Rabbit::shared().vhost("scopes"), Issuer::start("agent", signed));
    let keys = token_keys(&vhost, &issuer);
    for (keys, cause) in [
        (keys.replace("= 'rabbitmq'", "= 'other'"), "the token's audience"),
        (keys.replace("tag:administrator", "tag:none"), "add the scope rabbitmq.tag:monitoring"),
    ] {
        let (is_well, printed) = run_once("doctor", &without_login(&vhost, &keys));
        assert!(!is_well && printed.contains(cause), "{printed}");
    }
}

fn with_certificate(vhost: &Vhost, rest: &str) -> String {
    let (rabbit, file) = (vhost.rabbit, |name| vhost.rabbit.nodes.folder.join(name));
    format!(
        "[[broker]]\nurls = 'amqps://localhost:{}/{}'\nmanagement_urls = 'https://localhost:{}'\n\
         tls = {{ ca_file = {:?}, cert_file = {:?}, key_file = {:?} }}\n{rest}",
        rabbit.amqp_port(5),
        vhost.path,
        rabbit.http_port(5),
        file("ca.pem"),
        file("client.pem"),
        file("client.key"),
    )
}

#[test]
fn a_client_certificate_logs_in_over_every_protocol() {
    let vhost = Rabbit::shared().vhost("certificate");
    let keys =
        "sasl_mechanism = 'EXTERNAL'\nmanagement_user = 'guest'\nmanagement_password = 'guest'";
    let config = with_certificate(&vhost, &format!("{TAP}{keys}"));
    assert_says(Agent::with_config(&config).refusal(), &["certificate", "ssl_cert_login_from"]);

    let everything = json!({"configure": ".*", "write": ".*", "read": ".*"});
    vhost.rabbit.put("users/client", json!({"password_hash": "", "tags": ""}));
    vhost.put("permissions", "client", everything.clone());
    vhost.rabbit.put("permissions/%2F/client", everything);
    let mut workload = populate(&vhost);
    assert_everything_works(&Agent::with_config(&config).with_status("OBSERVING"), &mut workload);
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn a_broker_that_takes_no_password_says_so_and_is_watched_with_a_certificate_and_a_token() {
    let rabbit = Rabbit::start("no-passwords", &format!("--tls --logins {QUICK_STATISTICS}"));
    let (vhost, issuer) = (rabbit.vhost("sso"), Issuer::start("agent", signed));
    vhost.user("client", "", [".*"; 3]);
    rabbit.put("permissions/%2F/client", json!({"configure": ".*", "write": ".*", "read": ".*"}));
    let mut workload = populate(&vhost);
    let set = |setting| {
        rabbit.nodes.control(&format!("ctl 1 rabbitmqctl eval application:set_env({setting})."))
    };

    set("rabbitmq_management,disable_basic_auth,true");
    let (is_well, printed) = run_once("doctor", &vhost.config("guest", ""));
    assert!(!is_well && printed.contains("takes no passwords"), "{printed}");
    let keys = token_keys(&vhost, &issuer);
    let (is_well, printed) = run_once("doctor", &vhost.config("guest", &keys));
    assert!(is_well && printed.contains("as user \"guest\""), "{printed}");

    set("rabbit,auth_mechanisms,['EXTERNAL']");
    let refusal = Agent::with_config(&with_certificate(&vhost, "")).refusal();
    assert_says(refusal, &["only by EXTERNAL", "set sasl_mechanism"]);
    let config = with_certificate(&vhost, &format!("sasl_mechanism = 'external'\n{keys}"));
    assert_everything_works(&Agent::with_config(&config).with_status("OBSERVING"), &mut workload);
}

#[test]
fn one_section_watches_several_virtual_hosts() {
    let vhosts = ["north", "south/east"].map(|name| Rabbit::shared().vhost(name));
    vhosts[0].queue("ice", json!({}));
    vhosts[1].queue("sand", json!({}));
    let config =
        vhosts[0].config("guest", "vhosts = ['north', 'south/east']").replace("/north", "");
    let agent = Agent::with_config(&config);
    for (broker, queue) in [("main.north", "ice"), ("main.south-east", "sand")] {
        let listed = || agent.get(&format!("brokers/{broker}/queues"))["queues"].to_string();
        let listed = until(listed, |listed| listed.contains(queue));
        assert!(listed.contains("\"ice\"") != listed.contains("\"sand\""), "{listed}");
    }
}

#[test]
fn a_cluster_is_tapped_through_its_balancer_alone() {
    let rabbit = Rabbit::cluster();
    let vhost = rabbit.vhost("balanced");
    let mut workload = vhost.workload();
    let (caller, responder) = (rabbit.amqp_port(2), rabbit.amqp_port(3));
    workload.run(&format!(
        "declare queue=calls\nresponder name=r queue=calls port={responder}
        caller name=shop reply=exclusive port={caller}"
    ));
    let mut agent = Agent::with_config(&format!(
        "[[broker]]\nurls = 'amqp://127.0.0.1:{}/balanced'\nmanagement_urls = 'http://127.0.0.1:{}'\n{TAP}",
        rabbit.amqp_port(0),
        rabbit.http_port(0)
    ))
    .with_status("OBSERVING");
    until(|| vhost.tracing(), |tracing| *tracing == [true; 3]);
    workload.run("send caller=shop queue=calls");
    agent.wait_for_flows("calls", &[("COMPLETED", 1)]);

    // A node starts with tracing off, and the agent's connection to it is gone.
    rabbit.nodes.control("down 3");
    rabbit.nodes.control("up 3");
    until(|| vhost.tracing(), |tracing| *tracing == [true; 3]);
    agent.process.end("TERM");
    vhost.wait_until_clean();
}
