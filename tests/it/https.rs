//! The agent's own TLS, with certificates that the JDK's `keytool` makes.

use std::process::Command;

use crate::support::agent::{Agent, brokerscope, config};
use crate::support::{assert_says, free_port, scratch_folder, until};

#[test]
fn commands_and_the_health_check_work_over_tls_under_a_base_path() {
    let (folder, testbed) = (scratch_folder(), concat!(env!("CARGO_MANIFEST_DIR"), "/testbed"));
    let script = r#"source "$testbed/lib/certificates.sh"; make_server_certificate; export_server_certificate"#;
    assert!(
        Command::new("bash")
            .args(["-ec", script])
            .env("testbed", testbed)
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    let [ca, cert, key] = ["ca.pem", "server.pem", "server.key"].map(|it| folder.path().join(it));
    let section = format!(
        "[agent]\nbase_path = '/scope'\ntls = {{ cert_file = {cert:?}, key_file = {key:?} }}"
    );
    let agent =
        Agent::with_config(&config(&[format!("tcp://127.0.0.1:{}", free_port())], &section));
    let url = format!("{}/scope", agent.url.replace("http", "https"));
    let run = |command: &str| {
        brokerscope().args([command, "--agent", &url, "--ca-file"]).arg(&ca).output().unwrap()
    };
    until(|| run("health"), |it| it.status.success());
    assert!(run("jobs").status.success());

    let distrusting = brokerscope().args(["jobs", "--agent", &url]).output().unwrap();
    assert_says(String::from_utf8_lossy(&distrusting.stderr), &["--ca-file"]);
    assert!(agent.request("/healthz").send().is_err());
}
