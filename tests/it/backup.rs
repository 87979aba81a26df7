//! `brokerscope backup`.

use std::process::Output;

use crate::support::agent::{Agent, brokerscope, config, rows_of};
use crate::support::{assert_says, free_port, until};

fn back_up(agent: &Agent, arguments: &[&str]) -> Output {
    brokerscope().arg("backup").args(arguments).current_dir(agent.file("")).output().unwrap()
}

#[test]
fn a_copy_of_a_running_database_is_whole_and_private_and_an_agent_starts_on_it() {
    let settings = config(&[format!("tcp://127.0.0.1:{}", free_port())], "");
    let agent = Agent::with_config(&settings).with_status("DOWN");
    let gaps = "SELECT broker, reason, started_at FROM coverage_gaps";
    let written = until(|| agent.sql(gaps), |gaps| !gaps.is_empty());

    let output = back_up(&agent, &["it's a copy.db", "--config", "config.toml"]);
    assert_says(
        String::from_utf8(output.stdout).unwrap(),
        &["Copied brokerscope.db to it's a copy.db"],
    );
    let copy = agent.file("it's a copy.db");
    assert_eq!(rows_of(&copy, gaps), written);
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&copy.metadata().unwrap()) & 0o077, 0);
    Agent::with_config(&format!("{settings}[agent]\ndatabase = {copy:?}")).with_status("DOWN");

    let refusals = [
        (&["config.toml"][..], "config.toml exists already"),
        (&["new.db", "--db", "absent.db"], "there is no database absent.db"),
        (&["new.db", "--db", "config.toml"], "is not a brokerscope database"),
        (&["no/such/folder.db"], "check its directory"),
    ];
    for (arguments, cause) in refusals {
        let output = back_up(&agent, arguments);
        assert_eq!(output.status.code(), Some(1));
        assert_says(String::from_utf8(output.stderr).unwrap(), &[cause]);
    }
    assert!(!agent.file("new.db").exists() && !agent.file("absent.db").exists());
}
