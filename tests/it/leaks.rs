//! No error repeats a password, and no file of ours is open to every user. These need no broker.

use crate::support::agent::{Agent, brokerscope, run_once};
use crate::support::{assert_says, free_port, scratch_folder};

/// No message of ours has either half.
const PASSWORD: [&str; 2] = ["Zq9w", "Xv7k"];

fn absent_broker() -> String {
    format!("tcp://admin:{}@127.0.0.1:{}", PASSWORD.join("-"), free_port())
}

#[track_caller]
fn assert_hides_password(printed: &str) {
    let lower = printed.to_lowercase();
    assert!(PASSWORD.iter().all(|half| !lower.contains(&half.to_lowercase())), "{printed}");
}

/// All that the command prints. It must fail, or be a call for help.
#[track_caller]
fn refusal(arguments: &[&str], variables: &[(&str, &str)]) -> String {
    let folder = scratch_folder();
    let mut command = brokerscope();
    let output = command.args(arguments).envs(variables.iter().copied()).current_dir(&folder);
    let output = output.output().unwrap();
    assert_eq!(output.status.success(), arguments.contains(&"--help"), "{arguments:?}");
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_hides_password(&printed);
    printed
}

#[test]
fn a_url_in_the_place_of_any_argument_is_not_repeated() {
    let url = &*absent_broker();
    let agent = Agent::with_flags(&["--broker", url]).with_status("DOWN");
    let (first_half, second_half) = url.split_once('-').unwrap();
    let stray = refusal(&["doctor", "--offline", url], &[]);
    assert_says(stray, &["unexpected argument <hidden>", "Usage: brokerscope doctor"]);
    assert_says(refusal(&["run", "--broker", url, "--qiet"], &[]), &["'--qiet'"]);
    assert_says(refusal(&["stats", "orders"], &[]), &["'orders'"]);
    for arguments in [
        &[url][..],
        &["dlq", url],
        &["completions", url],
        &["flows", "--limit", url],
        &["run", &format!("--quiet={url}")],
        &["run", "--broker", first_half, second_half],
        &["stats", "--token", PASSWORD[0], PASSWORD[1]],
        &["run", "--config", url],
        &["run", "--broker", url, "--db", url],
        &["run", "--broker", url, "--listen", url],
        &["run", "--broker", url, "--capture", url],
        &["run", "--broker", url, "--otlp", url],
        &["stats", "--agent", url],
        &["stats", "--agent", &agent.url, "--window", url],
        &["queues", "--agent", &agent.url, "--broker", url],
        &["dlq", "list", "--agent", &agent.url, &format!("--broker={url}")],
        &["messages", "send", "orders", "--agent", &agent.url, "--file", url],
    ] {
        refusal(arguments, &[]);
    }
    assert_hides_password(&agent.log());
}

#[test]
fn a_secret_in_the_wrong_variable_or_key_is_not_repeated() {
    let url = &*absent_broker();
    let file = &*format!("[[broker]]\nurls = [{url:?}]\n");
    let variables = [("BROKERSCOPE_CONFIG", file)];
    assert_says(refusal(&["doctor", "--offline"], &variables), &["BROKERSCOPE_CONFIG_TOML"]);
    refusal(&["doctor", "--help"], &variables);
    for name in ["DB", "LISTEN", "CAPTURE", "AGENT_RETENTION", "BROKER_KIND", "CONFIG_TOML"] {
        refusal(&["run", "--broker", url], &[(&format!("BROKERSCOPE_{name}"), url)]);
    }

    let password = PASSWORD.join("-");
    for keys in [
        format!("kind = {url:?}"),
        format!("sample_interval = {{ password = {password:?} }}"),
        format!("{url:?} = true"),
        format!("password_file = {password:?}"),
        format!("password = 'a${{{}}}b'", PASSWORD[0]),
        format!("management_urls = 'http://admin:1/{password}@127.0.0.1'"),
        format!("[agent]\ndatabase = {url:?}"),
        format!("[cluster]\nsecret = 'x'\njoin = {url:?}"),
        format!(
            "[[broker]]\nurls = 'ssl://127.0.0.1'\ntls.key_file = '-----BEGIN KEY----- {password}'"
        ),
    ] {
        let (is_accepted, printed) = run_once("doctor --offline", &format!("{file}{keys}"));
        assert!(!is_accepted, "{keys}");
        assert_hides_password(&printed);
    }
}

#[cfg(all(unix, feature = "broker-tests"))]
#[test]
fn a_body_that_is_saved_to_a_file_is_private() {
    use std::os::unix::fs::PermissionsExt;

    let vhost = crate::support::rabbitmq::Rabbit::shared().vhost("saved");
    vhost.queue("orders", serde_json::json!({}));
    let agent = vhost.agent("");
    agent.command(&["messages", "send", "orders", "--body", "a card number"]);
    let page = agent.get("brokers/main/queues/orders/messages");
    let id = page["messages"][0]["id"].as_str().unwrap();
    let file = agent.file("body");
    agent.command(&["messages", "show", "orders", id, "--output", file.to_str().unwrap()]);
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "a card number");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[cfg(unix)]
#[test]
fn the_database_files_are_private_and_those_of_an_earlier_version_become_so() {
    use std::os::unix::fs::PermissionsExt;

    let mut agent = Agent::with_flags(&["--broker", &absent_broker()]).with_status("DOWN");
    let files = ["", "-wal", "-shm", ".lock"].map(|it| agent.file(&format!("brokerscope.db{it}")));
    let modes = || files.each_ref().map(|it| it.metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(modes(), [0o600; 4]);

    agent.process.end("KILL");
    for (found, expected) in [(0o644, 0o600), (0o640, 0o640)] {
        for file in &files {
            std::fs::set_permissions(file, PermissionsExt::from_mode(found)).unwrap();
        }
        let database = files[0].to_str().unwrap();
        let mut next = Agent::with_flags(&["--broker", &absent_broker(), "--db", database])
            .with_status("DOWN");
        assert_eq!(modes(), [expected; 4]);
        next.process.end("KILL");
    }
}
