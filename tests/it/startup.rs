//! Starting the agent, and being refused, with no broker.

use std::io::Write;
use std::net::TcpListener;
use std::process::Stdio;

use serde_json::Value;

use crate::support::agent::{Agent, brokerscope, config};
use crate::support::{free_port, until};

fn absent_broker() -> String {
    format!("tcp://user:hunter2@127.0.0.1:{}", free_port())
}

#[test]
fn a_broker_that_is_not_up_is_waited_for_and_every_empty_screen_says_so() {
    let mut agent = Agent::with_flags(&["--broker", &absent_broker()]);
    until(|| agent.log(), |log| log.contains("waiting for the broker to come up"));
    agent.wait_for_status("DOWN");
    for probe in ["/healthz", "/readyz"] {
        assert_eq!(agent.request(probe).send().unwrap().status(), 200);
    }
    for (command, code) in [("stats", 0), ("flows", 0), ("queues", 1)] {
        let output = brokerscope().args([command, "--agent", &agent.url]).output().unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        assert_eq!(output.status.code(), Some(code), "{command}");
        assert!(
            printed.contains("cannot reach 127.0.0.1") && !printed.contains("hunter2"),
            "{printed}"
        );
    }
    assert!(agent.metrics().contains("brokerscope_broker_up{broker=\"main\"} 0"));
    assert!(agent.process.end("INT").success());
    assert!(!agent.log().contains("hunter2"));
}

#[test]
fn a_bad_file_is_one_line_and_leaves_no_database() {
    let mut agent = Agent::with_config(&config(&[absent_broker()], "pasword = 'x'"));
    agent.process.wait();
    assert!(!agent.file("brokerscope.db").exists());
    assert_eq!(
        agent.refusal(),
        "error: config.toml: broker[0].pasword: unknown key; did you mean `password`?\n"
    );
}

#[test]
fn a_port_or_a_database_that_is_in_use_is_refused() {
    let first = Agent::with_flags(&["--broker", &absent_broker()]).with_status("DOWN");
    let database = first.file("brokerscope.db");
    let second =
        Agent::with_flags(&["--broker", &absent_broker(), "--db", database.to_str().unwrap()]);
    assert!(second.refusal().contains("is held by another brokerscope agent; stop that one"));

    let listen = first.url.trim_start_matches("http://");
    let third = brokerscope()
        .args(["run", "--broker", &absent_broker(), "--listen", listen])
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&third.stderr)
            .contains("the port is in use, perhaps by another agent; stop that")
    );
}

#[test]
fn a_port_that_speaks_something_else_is_refused() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let agent =
        Agent::with_flags(&["--broker", &format!("tcp://{}", listener.local_addr().unwrap())]);
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(b"SSH-2.0-OpenSSH\r\n").unwrap();
    assert!(
        agent
            .refusal()
            .contains("does not speak Artemis's Core protocol; give the port of an acceptor")
    );
}

#[test]
fn a_command_with_no_agent_says_how_to_start_one() {
    let output = brokerscope()
        .args(["stats", "--agent", &format!("127.0.0.1:{}", free_port())])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("start one with `brokerscope run`"));
}

#[test]
fn a_token_guards_everything_but_the_probes() {
    let agent = Agent::with_config(&config(
        &[absent_broker()],
        "[agent]\ntoken = 'read'\nadmin_token = 'change'",
    ));
    until(
        || agent.request("/readyz").send().is_ok_and(|answer| answer.status() == 200),
        |is_ready| *is_ready,
    );
    let status =
        |path, token| agent.request(path).bearer_auth(token).send().unwrap().status().as_u16();
    for path in ["brokers", "rr/flows", "/metrics"] {
        assert_eq!(
            [status(path, "wrong"), status(path, "read"), status(path, "change")],
            [401, 200, 200],
            "{path}"
        );
    }
    assert_eq!(status("live", "wrong"), 401);
    assert!(agent.command(&["flows", "--token", "read"]).contains("No flows"));
}

#[test]
fn with_no_token_a_web_page_is_not_answered() {
    let agent = Agent::with_flags(&["--broker", &absent_broker()]).with_status("DOWN");
    let status = |name, value: &str| {
        agent.request("brokers").header(name, value).send().unwrap().status().as_u16()
    };
    assert_eq!(
        [
            status("host", "rebound.example"),
            status("origin", "http://other.example"),
            status("origin", &agent.url)
        ],
        [403, 403, 200]
    );
}

#[test]
fn bad_requests_are_problems_and_every_route_is_documented() {
    let agent = Agent::with_flags(&["--broker", &absent_broker()]).with_status("DOWN");
    for (path, status, hint) in [
        ("rr/stats?window=soon", 400, "window: \"soon\" is not a duration"),
        ("rr/flows?state=LOST", 400, "is not one of COMPLETED"),
        ("rr/flows?colour=red", 400, "colour"),
        ("rr/flows?limit=0", 400, "from 1 to"),
        ("rr/flows/xyz", 400, "16 hexadecimal digits"),
        ("rr/flows/0123456789abcdef", 404, "there is no flow"),
        ("brokers/other/queues", 404, "this agent has main"),
        ("nothing", 404, "/openapi.json"),
    ] {
        let answer = agent.request(path).send().unwrap();
        assert_eq!(
            (answer.status().as_u16(), answer.headers()["content-type"].to_str().unwrap()),
            (status, "application/problem+json")
        );
        let problem: Value = answer.json().unwrap();
        assert!(problem["detail"].as_str().unwrap().contains(hint), "{problem}");
    }
    let document = agent.get("/openapi.json");
    for path in [
        "brokers",
        "brokers/{broker}/queues",
        "findings",
        "rr/stats",
        "rr/flows",
        "rr/flows/{id}",
        "rr/diagnostics",
        "rr/why",
        "taps",
        "audit",
        "jobs",
        "jobs/{id}",
        "brokers/{broker}/dlq",
        "brokers/{broker}/queues/{queue}/messages",
        "live",
    ] {
        assert!(document["paths"][format!("/api/v1/{path}")]["get"].is_object(), "{path}");
    }
    for reference in document.to_string().split("#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(document["components"]["schemas"][name].is_object(), "{name}");
    }
}

#[test]
fn bash_completes_commands_with_the_script_that_is_printed() {
    let script = brokerscope().args(["completions", "bash"]).output().unwrap().stdout;
    let ask = "COMP_WORDS=(brokerscope dlq re) COMP_CWORD=2; _brokerscope brokerscope re dlq; echo ${COMPREPLY[*]}";
    let mut bash = std::process::Command::new("bash");
    let answer = bash.args(["-c", &format!("eval \"$(cat)\"; {ask}")]);
    let mut bash = answer.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    bash.stdin.take().unwrap().write_all(&script).unwrap();
    assert_eq!(bash.wait_with_output().unwrap().stdout, b"replay\n");
}
