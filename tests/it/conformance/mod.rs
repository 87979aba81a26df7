//! What every adapter must do alike, through the same commands and routes.

mod dead_letters;
mod outages;
mod upkeep;

use serde_json::{Value, json};

use self::dead_letters::*;
use self::upkeep::*;
use crate::support::agent::{count_by, distinct, outcome, run_once};
use crate::support::collector::Collector;
use crate::support::site::Site;
use crate::support::truth::{is_true, wait_for_full_coverage, wait_for_truth};
use crate::support::{assert_says, free_port, until};

/// Each test has a site of its own name on each shared broker.
macro_rules! on_each_broker {
    ($($name:ident: $test:ident),* $(,)?) => {
        on_each_broker!(@on artemis, Artemis, $($name: $test),*);
        on_each_broker!(@on rabbitmq, Rabbit, $($name: $test),*);
        on_each_broker!(@on kafka, Kafka, $($name: $test),*);
        on_each_broker!(@older rabbitmq_3_13, rabbitmq, Rabbit::shared_3_13, $($name: $test),*);
        on_each_broker!(@older rabbitmq_4_1, rabbitmq, Rabbit::shared_4_1, $($name: $test),*);
        on_each_broker!(@older kafka_3_9, kafka, Kafka::shared_3_9, $($name: $test),*);
    };
    (@older $module:ident, $kind:ident, $broker:ident::$shared:ident, $($name:ident: $test:ident),*) => {
        mod $module {
            $(#[test]
            #[ignore = "slow to set up: make test-all"]
            fn $test() {
                let broker = crate::support::$kind::$broker::$shared();
                super::$test(super::Site::$kind(broker, concat!("alike-", stringify!($name))));
            })*
        }
    };
    (@on $kind:ident, $broker:ident, $($name:ident: $test:ident),*) => {
        mod $kind {
            $(#[test]
            fn $test() {
                let broker = crate::support::$kind::$broker::shared();
                super::$test(super::Site::$kind(broker, concat!("alike-", stringify!($name))));
            })*
        }
    };
}

on_each_broker!(
    flows: calls_get_true_verdicts_and_each_part_reports_its_health,
    stop: a_stop_stores_and_exports_what_was_seen_and_leaves_nothing_behind,
    jobs: a_job_is_previewed_confirmed_audited_and_takes_only_what_was_chosen,
    find: one_selection_serves_browsing_groups_an_export_and_jobs,
    edit: an_edited_copy_is_replayed_and_the_original_is_archived_and_never_replayed,
    undo: a_purge_is_undone_once_and_its_archive_can_be_downloaded,
    bodies: a_compressed_body_is_read_within_bounds_and_stays_text,
    storm: a_storm_of_dead_letters_gives_no_timeout,
    reload: a_reload_takes_new_routes_keeps_open_flows_and_refuses_a_bad_file,
    signals: a_signal_that_ends_the_agent_removes_its_tap_and_a_timed_one_is_taken_up_again,
);

// The others need a tap, which this version cannot have.
on_each_broker!(
    @older artemis_2_18, artemis, Artemis::shared_oldest,
    jobs: a_job_is_previewed_confirmed_audited_and_takes_only_what_was_chosen
);

fn calls_get_true_verdicts_and_each_part_reports_its_health(mut site: Site) {
    site.attach("drop-every=10");
    let agent = site.agent("");
    let broker = agent.get("brokers")["brokers"][0].take();
    let parts = broker["parts"].as_object().unwrap();
    assert_eq!(Vec::from_iter(parts.keys()), site.parts());
    assert!(parts.values().all(|part| *part == json!({"status": "OBSERVING", "detail": null})));
    assert_eq!(json!([broker["kind"], broker["nodes"][0]["parts"]]), json!([site.kind(), parts]));

    site.call(50);
    wait_for_truth(&agent, "*", &mut site.workload, is_true);
    let flows = agent.wait_for_flows("*", &[("COMPLETED", 45), ("TIMED_OUT", 5)]);
    assert_eq!(distinct(&flows, "reason"), "NO_REPLY_SENT NULL");
    wait_for_full_coverage(&agent, 50);
    assert_says(agent.command(&["why", &site.name("calls")]), &["10%"]);
}

fn a_stop_stores_and_exports_what_was_seen_and_leaves_nothing_behind(mut site: Site) {
    site.attach("");
    let collector = Collector::start(free_port(), true);
    let mut agent = site.agent(&format!("[otlp]\nendpoint = {:?}", collector.url));
    site.call(1);
    agent.wait_for_flows("*", &[("COMPLETED", 1)]);
    site.call(200);
    assert!(agent.process.end("TERM").success());
    assert_eq!(collector.spans().len(), 2 * count_by(&agent.flows("*"), "state")["COMPLETED"]);
    site.assert_clean();
    assert!(run_once("cleanup", &site.config("main")).0);

    // A tap's last copies were drained. A log's last records may have been left for the next run.
    agent.start_again();
    agent.wait_for_flows("*", &[("COMPLETED", 201)]);
    assert!(agent.process.end("TERM").success());
    assert_eq!(collector.spans().len(), 402);
}

fn a_job_is_previewed_confirmed_audited_and_takes_only_what_was_chosen(mut site: Site) {
    let (work, graves) = (site.name("work"), site.name("work-dlt"));
    site.bury("work", 10);
    let agent = site.agent("");
    let groups = agent.get(&format!("brokers/main/dlq/{graves}/groups"))["groups"].take();
    assert_eq!(
        json!([groups[0]["originQueue"], groups[0]["count"], groups[1]]),
        json!([work, 10, null])
    );
    let is_listed = |it: &Value| it["name"] == *graves && it["count"] == 10;
    until(
        || agent.get("brokers/main/dlq"),
        |all| all["queues"].as_array().unwrap().iter().any(is_listed),
    );

    let second =
        agent.get(&format!("brokers/main/queues/{graves}/messages"))["messages"][1]["id"].take();
    let job =
        agent.preview(json!({"action": "replay", "queue": graves, "select": {"ids": [second]}}));
    let start = format!("jobs/{}/start", job["id"].as_str().unwrap());
    assert_eq!(agent.post(&start, json!({"confirm": "another"})).0, 400);
    assert_eq!(site.take_replayed("work"), [0; 0]);
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 1/0/0 of 1");
    assert_eq!(site.take_replayed("work"), [1]);

    let select = json!({"group": groups[0]["id"], "limit": 3});
    let job = agent.preview(json!({"action": "replay", "queue": graves, "select": select}));
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 3/0/0 of 3");
    assert_eq!(site.take_replayed("work"), [0, 2, 3]);

    let job = agent.preview(json!({"action": "purge", "queue": graves}));
    agent.command(&["messages", "send", &graves, "--body", "after the preview"]);
    let job = agent.run_job(&job);
    let archive = std::fs::read_to_string(agent.file(job["archive"].as_str().unwrap())).unwrap();
    assert_eq!(
        json!([job["state"], job["done"], archive.lines().count()]),
        json!(["DONE", job["count"], job["count"]])
    );
    let left = agent.get(&format!("brokers/main/queues/{graves}/messages"))["messages"].take();
    assert_eq!(distinct(left.as_array().unwrap(), "body"), "after the preview");
    assert_says(
        distinct(&agent.sql("SELECT * FROM audit"), "action"),
        &["JOB_PLANNED", "JOB_START", "SEND"],
    );
}
