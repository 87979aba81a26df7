//! What a job's records do when the agent or its disk fails, which is the same on every broker.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::agent::{Agent, outcome};
use crate::support::artemis::Artemis;
use crate::support::rabbitmq::Rabbit;
use crate::support::relay::{Passage, Relay};
use crate::support::site::Site;
use crate::support::workload::upto;
use crate::support::{assert_says, free_port, until};

fn agent_on(site: &Site, rest: &str) -> Agent {
    let config = site.config("main").replace("capture = 'tap'", "") + rest;
    Agent::with_config(&config).with_status("OBSERVING")
}

fn last_audit_row(agent: &Agent) -> Value {
    agent.sql("SELECT action, detail FROM audit ORDER BY id DESC LIMIT 1").remove(0)
}

fn sorted(mut numbers: Vec<u64>) -> Vec<u64> {
    numbers.sort_unstable();
    numbers
}

#[test]
fn a_job_that_panics_is_interrupted_with_an_audit_row_and_can_be_resumed() {
    let mut site = Site::artemis(Artemis::shared(), "jobs-panic");
    site.bury("work", 60);
    let mut agent = agent_on(&site, "");
    agent.process.end("KILL");
    agent.start_again_to_crash_at("panic:marked");
    let job = agent.preview(json!({"action": "replay", "queue": site.name("work-dlt")}));
    let stopped = agent.run_job(&job);
    assert_eq!(outcome(&stopped), "INTERRUPTED 20/0/40 of 60");
    assert_says(&stopped["message"], &["an error in the agent", "told to panic"]);
    assert_says(last_audit_row(&agent), &["JOB_INTERRUPTED", "20 done", "told to panic"]);
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 60/0/0 of 60");
    assert_eq!(site.take_replayed("work"), upto(60));
}

#[test]
fn the_archive_of_a_replay_can_be_restored_and_only_that_of_a_removal_outlasts_the_size_limit() {
    let mut site = Site::rabbitmq(Rabbit::shared(), "jobs-archives");
    site.bury("work", 10);
    let (agent, dlq) =
        (agent_on(&site, "[safety]\nmax_archive_size = '1kB'"), site.name("work-dlt"));
    let archive_of = |action: &str, limit: u64| {
        let job =
            agent.preview(json!({"action": action, "queue": dlq, "select": {"limit": limit}}));
        assert_eq!(outcome(&agent.run_job(&job)), format!("DONE {limit}/0/0 of {limit}"));
        (job["archive"].as_str().unwrap().to_owned(), job)
    };
    let (removal, _) = archive_of("delete", 4);
    let (first, first_job) = archive_of("replay", 6);
    assert_eq!(site.take_replayed("work"), [4, 5, 6, 7, 8, 9]);
    agent.command(&["messages", "send", &dlq, "--file", &first]);
    let (second, _) = archive_of("replay", 6);
    assert_eq!(site.take_replayed("work"), [4, 5, 6, 7, 8, 9]);

    until(|| agent.job(&first_job)["archive"].take(), Value::is_null);
    assert_eq!([removal, first, second].map(|path| Path::new(&path).exists()), [true, false, true]);
}

#[cfg(target_os = "linux")]
#[test]
fn after_a_full_disk_the_archive_restores_just_what_was_purged_and_the_end_is_recorded() {
    let mut site = Site::rabbitmq(Rabbit::shared(), "jobs-full-disk");
    site.bury("work", 0);
    let dlq = site.name("work-dlt");
    site.workload.run(&format!("fill queue={dlq} count=300 size=20000"));
    let mut agent = agent_on(&site, "");
    agent.process.end("TERM");
    agent.start_again_ignoring_signal("XFSZ");
    let job = agent.preview(json!({"action": "purge", "queue": dlq, "rate": 400}));
    agent.limit_file_size("5000000");
    let stopped = agent.run_job(&job);
    assert_says(&stopped["message"], &["cannot write", "free space"]);
    let archive = job["archive"].as_str().unwrap();
    let lines = std::fs::read_to_string(archive).unwrap().lines().count();
    assert!(lines > 0 && stopped["done"] == lines && stopped["inDoubt"] == 0, "{lines}: {stopped}");
    agent.command(&["messages", "send", &dlq, "--file", archive]);

    // Now the database cannot be written either.
    let job = agent.preview(json!({"action": "purge", "queue": dlq, "rate": 1}));
    agent.start_job(&job);
    until(|| agent.job(&job), |job| job["done"].as_u64() > Some(0));
    agent.limit_file_size("1");
    until(|| agent.job(&job), |job| job["state"] == "INTERRUPTED");
    // The agent deletes old archives just after it has looked for abandoned jobs.
    let old = Path::new(archive).with_file_name("replays").join("old.jsonl");
    std::fs::create_dir_all(old.parent().unwrap()).unwrap();
    std::fs::File::create(&old).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    until(|| old.exists(), |exists| !exists);
    assert_says(&agent.job(&job)["message"], &["free space"]);
    agent.limit_file_size("unlimited");
    until(|| last_audit_row(&agent), |row| row["action"] == "JOB_INTERRUPTED");
    agent.command(&["messages", "send", &dlq, "--file", job["archive"].as_str().unwrap()]);
    assert_eq!(sorted(site.take_replayed("work-dlt")), upto(300));
}

#[test]
fn a_restore_that_stops_names_the_message_to_carry_on_from() {
    const COUNT: u64 = 1_200;
    let rabbit = Rabbit::shared();
    let mut site = Site::rabbitmq(rabbit, "jobs-restore");
    site.bury("work", COUNT);
    let relay = Relay::start(free_port(), rabbit.amqp_port(1));
    site.redirect(relay.target, relay.port);
    let (agent, dlq) = (agent_on(&site, ""), site.name("work-dlt"));
    let job = agent.run_job(&agent.preview(json!({"action": "purge", "queue": dlq})));
    let restore = ["messages", "send", &dlq, "--file", job["archive"].as_str().unwrap()];

    let error = std::thread::scope(|scope| {
        let restoring = scope.spawn(|| agent.refused(&restore));
        until(|| site.workload.counter(&dlq, "ready"), |ready| *ready > 520);
        relay.set(Passage::Cut);
        restoring.join().unwrap()
    });
    relay.set(Passage::Open);
    agent.wait_for_status("OBSERVING");
    let skip = error.split("--skip ").nth(1).and_then(|rest| rest.split(':').next()).expect(&error);
    agent.command(&[&restore[..], &["--skip", skip]].concat());
    let mut restored = site.take_replayed("work-dlt");
    assert!(restored.len() as u64 <= COUNT + 1, "{error}");
    restored.dedup();
    assert_eq!(restored, upto(COUNT));
}
