//! Databases that earlier versions wrote. Each has its own views, which say what it held.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::fixture;
use crate::support::agent::{Agent, config, route, rows_of};
use crate::support::collector::Collector;
use crate::support::{free_port, scratch_folder, until};

/// Each was left by `kill -9`, with open flows, unsent spans, a gap and a job.
const DATABASES: [&str; 5] =
    ["format-1.db.gz", "format-2.db.gz", "format-3.db.gz", "format-4.db.gz", "format-5.db.gz"];

fn unpack(name: &str, folder: &Path) -> PathBuf {
    let path = folder.join("old.db");
    let mut packed = flate2::read::GzDecoder::new(File::open(fixture(name)).unwrap());
    std::io::copy(&mut packed, &mut File::create(&path).unwrap()).unwrap();
    path
}

/// Every table, index and view, without its comments and spacing.
fn schema_of(path: &Path) -> BTreeSet<String> {
    let objects = rows_of(path, "SELECT sql FROM sqlite_schema WHERE sql IS NOT NULL");
    let bare = |sql: &str| {
        let code = sql.lines().map(|line| line.split("--").next().unwrap());
        code.flat_map(str::split_whitespace).collect::<String>()
    };
    let version = rows_of(path, "PRAGMA user_version").remove(0).to_string();
    objects.iter().map(|object| bare(object["sql"].as_str().unwrap())).chain([version]).collect()
}

fn settings_for(path: &Path) -> String {
    let rest = format!("[agent]\ndatabase = {path:?}\nretention = '36500d'");
    config(&[format!("tcp://127.0.0.1:{}", free_port())], &rest)
}

#[test]
fn the_migrations_lead_to_the_schema_of_a_new_database() {
    for name in DATABASES {
        let folder = scratch_folder();
        let paths = [unpack(name, folder.path()), folder.path().join("new.db")];
        let [migrated, new] = paths.map(|path| {
            Agent::with_config(&settings_for(&path)).with_status("DOWN");
            schema_of(&path)
        });
        assert_eq!(Vec::from_iter(migrated.symmetric_difference(&new)), [""; 0], "{name}");
    }
}

#[cfg(feature = "internals")]
#[test]
fn what_format_1_kept_as_prose_or_under_old_names_is_migrated() {
    use brokerscope::internals::model::time_bounds::Clock;
    use brokerscope::internals::model::{TimeDelta, Timestamp};
    use brokerscope::internals::{BrokerNames, Database, Retention, Writer};

    let folder = scratch_folder();
    let path = unpack(DATABASES[0], folder.path());
    let reply = r#"{"reply":{"id":18446744073709551615,"address":"replies","correlation_id":"\"lingered\":","keys":[7],
        "sent":{"earliest":null,"latest":9,"sender_clock":5,"broker_clock":null,"is_from_log":true},"trace":null,"capture":"TAP",
        "lingered":false,"last_seen":5,"is_also_request":false,"passage":{"was_published":false,"handed_over_after":null}},"row":null}"#;
    let old = rusqlite::Connection::open(&path).unwrap();
    old.execute("INSERT INTO rr_kept_reply VALUES (1, 'main', ?)", [reply]).unwrap();
    let events = "INSERT INTO rr_event VALUES (1, 5, -1, 0, 'message 7 in a in b'), (2, 5, -1, 0, 'in message 1 in c')";
    old.execute(events, []).unwrap();
    let open_count = rows_of(&path, "SELECT * FROM rr_open").len();
    drop(old);

    let database = Database::open(&path).unwrap();
    let names = vec![BrokerNames { broker: "main".into(), nodes: Vec::new() }];
    let retention = Retention { age: TimeDelta::MAX, max_bytes: 1 << 30 };
    let saved =
        Writer::open(&database, names, retention).unwrap().saved().unwrap().trackers.remove(0);
    assert_eq!(saved.open.len(), open_count);
    let reply = &saved.kept_replies[0].reply;
    assert_eq!(
        (reply.id.0, reply.sent.clock, reply.sent.noticed()),
        (u64::MAX, Clock::Record, Timestamp(5))
    );
    assert_eq!(reply.correlation_id.as_deref(), Some("\"lingered\":"));
    assert_eq!(
        Value::from(rows_of(
            &path,
            "SELECT queue, message_id AS id FROM rr_event WHERE kind = 5 AND at = 0"
        )),
        serde_json::json!([{"queue": "a in b", "id": "7"}, {"queue": "message 1 in c", "id": null}])
    );
    assert_ne!(rows_of(&path, "SELECT * FROM rr_audit a JOIN rr_job j ON j.id = a.job").len(), 0);
}

#[cfg(feature = "internals")]
#[test]
fn a_kill_in_mid_migration_leaves_the_old_format_whole_and_the_next_start_migrates_it() {
    let folder = scratch_folder();
    let path = unpack(DATABASES[0], folder.path());
    let tables = ["rr_flow", "rr_open", "rr_outbox", "rr_job", "rr_job_item"];
    let contents =
        || (schema_of(&path), tables.map(|it| rows_of(&path, &format!("SELECT * FROM {it}"))));
    let (before, settings) = (contents(), settings_for(&path));
    let mut command = crate::support::agent::brokerscope();
    command.args(["run", "--listen", &free_port().to_string()]);
    command.env("BROKERSCOPE_CONFIG_TOML", &settings).env("BROKERSCOPE_CRASH_AT", "migration");
    assert_eq!(command.output().unwrap().status.code(), Some(137));
    assert!(contents() == before);

    Agent::with_config(&settings).with_status("DOWN");
    let (schema, [flows, _, spans, jobs, messages]) = contents();
    assert_ne!(schema, before.0);
    assert_eq!(
        [flows, spans, jobs, messages].map(|it| it.len()),
        [0, 2, 3, 4].map(|it| before.1[it].len())
    );
}

#[test]
fn a_database_of_each_format_opens_whole_and_its_work_is_carried_on() {
    for name in DATABASES {
        let (folder, collector) = (scratch_folder(), Collector::start(free_port(), true));
        let path = unpack(name, folder.path());
        let read = |query: &str| rows_of(&path, query);
        let views = read("SELECT name FROM sqlite_schema WHERE type = 'view'");
        let views = views.iter().map(|view| view["name"].as_str().unwrap());
        let held: Vec<_> =
            views.map(|view| (view, read(&format!("SELECT * FROM {view}")))).collect();
        let open = "SELECT id FROM flows WHERE state = 'AWAITING_REPLY'";
        let (was_open, flows) = (read(open), read("SELECT id FROM flows"));
        assert!(!was_open.is_empty() && flows.len() > was_open.len());

        // The broker is away, so whatever the agent then knows is from the file.
        let rest = format!(
            "{}[agent]\ndatabase = {path:?}\nretention = '36500d'\n[otlp]\nendpoint = {:?}",
            route("*", "1s"),
            collector.url
        );
        let broker = format!("tcp://127.0.0.1:{}", free_port());
        let agent = Agent::with_config(&config(&[broker], &rest)).with_status("DOWN");
        until(|| read(open), Vec::is_empty);
        let traces =
            || BTreeSet::from_iter(collector.spans().into_iter().map(|it| it.trace_id)).len();
        until(traces, |traces| *traces == flows.len());

        for (view, rows) in held {
            let now = read(&format!("SELECT * FROM {view}"));
            let is_open = |row: &&Value| {
                row["state"] == "AWAITING_REPLY" || row["awaiting_reply"].as_u64() > Some(0)
            };
            for row in rows.iter().filter(|row| !is_open(row)) {
                let fields = || row.as_object().unwrap().iter();
                let is_same = |it: &Value| fields().all(|(key, value)| it[key] == *value);
                assert!(now.iter().any(is_same), "{name}: {view} has lost {row}");
            }
        }
        for id in flows.iter().map(|flow| flow["id"].as_str().unwrap()) {
            assert_eq!(agent.get(&format!("rr/flows/{id}"))["id"], id);
        }
        let jobs = read("SELECT DISTINCT job_id FROM job_messages");
        assert!(!jobs.is_empty());
        for id in jobs.iter().map(|job| job["job_id"].as_str().unwrap()) {
            assert_eq!(agent.get(&format!("jobs/{id}"))["id"], id);
        }
    }
}
