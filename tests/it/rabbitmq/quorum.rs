//! Quorum queues, which discard a message that is given back more often than their delivery limit.

use serde_json::{Value, json};

use super::{bury, drain, mortal, on_each_rabbitmq, paste, replay, work_and_graves};
use crate::support::agent::{Agent, outcome, run_once};
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::rabbitmq_api::DisguisedApi;
use crate::support::workload::{Workload, upto};
use crate::support::{assert_says, until};

const HOLDING: &str = "brokerscope.holding.graves";

on_each_rabbitmq!(
    a_queue_with_a_delivery_limit_is_replayed_moved_and_purged_and_no_message_is_given_back,
    a_read_is_refused_with_a_command_after_which_the_holding_queue_can_be_repaired,
    a_queue_with_no_delivery_limit_is_read_in_order_however_often,
);

/// Before 4.0 there is no limit by default.
fn with_limit(vhost: &Vhost) -> Workload {
    let mut arguments = json!({"x-queue-type": "quorum"});
    if vhost.rabbit.get("overview")["rabbitmq_version"].as_str() < Some("4") {
        arguments["x-delivery-limit"] = json!(20);
    }
    vhost.queue("graves", arguments);
    mortal(vhost, "work", json!({}));
    vhost.workload()
}

#[track_caller]
fn assert_never_delivered(workload: &mut Workload, count: usize) {
    let left = workload.run("drain queue=graves")["messages"].take();
    let redelivered =
        left.as_array().unwrap().iter().map(|it| it["redelivered"].as_bool().unwrap());
    assert_eq!(Vec::from_iter(redelivered), vec![false; count]);
}

fn a_queue_with_a_delivery_limit_is_replayed_moved_and_purged_and_no_message_is_given_back(
    rabbit: &Rabbit,
) {
    let vhost = rabbit.vhost("head");
    let (agent, mut workload) = (vhost.agent(""), with_limit(&vhost));
    vhost.queue("small", json!({"x-max-length": 20}));
    bury(&mut workload, "work", 150, "");
    workload.run("fill queue=graves from=9000");
    bury(&mut workload, "work", 250, "from=150");
    let run = |job: Value| agent.run_job(&agent.preview(job));

    let job = replay(&agent, json!({"limit": 301}));
    assert_eq!(outcome(&job), "DONE 300/1/0 of 301");
    assert_says(&job["warnings"], &[HOLDING]);
    assert_eq!(
        std::fs::read_to_string(job["archive"].as_str().unwrap()).unwrap().lines().count(),
        301
    );
    assert_eq!(
        (drain(&mut workload, "work"), drain(&mut workload, HOLDING)),
        (upto(300), vec![9000])
    );

    vhost.queue("brief", json!({"x-message-ttl": 100}));
    let unsafe_move = json!({"action": "move", "queue": "graves", "target": "brief"});
    assert_says(agent.post("jobs?dryRun=true", unsafe_move).1, &["message-ttl and no consumer"]);
    let job = run(json!({"action": "move", "queue": "graves", "target": "small"}));
    assert_eq!(outcome(&job), "INTERRUPTED 10/0/0 of 100");
    assert_eq!(drain(&mut workload, "small"), Vec::from_iter(300..310));
    let job = run(json!({"action": "purge", "queue": "graves", "select": {"limit": 40}}));
    assert_eq!(outcome(&job), "DONE 40/0/0 of 40");

    workload.run("responder name=broken queue=work mode=reject");
    let job = replay(&agent, json!({}));
    assert_eq!((outcome(&job), &job["diedAgain"]), ("FAILED 20/0/0 of 50".to_owned(), &json!(20)));
    assert_never_delivered(&mut workload, 50);
}

fn a_read_is_refused_with_a_command_after_which_the_holding_queue_can_be_repaired(rabbit: &Rabbit) {
    let vhost = rabbit.vhost("holding");
    let (agent, mut workload) = (vhost.agent(""), with_limit(&vhost));
    bury(&mut workload, "work", 30, "");
    let selecting = json!({"action": "replay", "queue": "graves", "select": {"group": "work"}});
    let reads = ["queues/graves/messages", "queues/graves/messages/1", "dlq/graves/groups"];
    let refusals = reads.map(|path| agent.get(&format!("brokers/main/{path}")));
    for refusal in refusals.into_iter().chain([agent.post("jobs?dryRun=true", selecting).1]) {
        assert_says(refusal, &["30 messages", "delivery limit", "messages move graves"]);
    }
    assert_says(run_once("doctor", &vhost.config("guest", "")).1, &["graves holds 30", HOLDING]);
    assert_eq!(vhost.rabbit.get(&format!("queues/holding/{HOLDING}")), Value::Null);

    let refusal = agent.refused(&["dlq", "groups", "graves"]);
    let command: Vec<_> =
        refusal.split_once("run: brokerscope ").unwrap().1.split_whitespace().collect();
    let capped = json!({"pattern": "^b", "apply-to": "queues", "definition": {"max-length": 5}});
    vhost.put("operator-policies", "capped", capped);
    let refusal = agent.refused(&command);
    paste(rabbit, refusal.split_once("exempt it with: ").expect(&refusal).1);
    agent.command(&command);

    let listed = || agent.get("brokers/main/dlq")["queues"][0].take();
    until(listed, |queue| queue["name"] == HOLDING && queue["count"] == 30);
    run_once("cleanup", &vhost.config("guest", ""));
    let job = json!({"action": "replay", "queue": HOLDING, "select": {"filter": "n = 7"}});
    assert_eq!(outcome(&agent.run_job(&agent.preview(job))), "DONE 1/0/0 of 1");
    assert_eq!((drain(&mut workload, "work"), workload.counter(HOLDING, "ready")), (vec![7], 29));
}

fn a_queue_with_no_delivery_limit_is_read_in_order_however_often(rabbit: &Rabbit) {
    let vhost = rabbit.vhost("unlimited");
    let (agent, mut workload) = (vhost.agent(""), work_and_graves(&vhost, "quorum"));
    bury(&mut workload, "work", 300, "");
    assert_eq!(agent.get("brokers/main/dlq/graves/groups")["groups"][0]["count"], 300);
    // More reads than the default limit would have allowed.
    for _ in 0..22 {
        let page = agent.get("brokers/main/queues/graves/messages?limit=30");
        assert_eq!(page["messages"][0]["body"], "message 0", "{page}");
    }
    assert_eq!(drain(&mut workload, "graves"), upto(300));
}

#[test]
fn from_rabbitmq_4_3_a_job_has_one_message_in_hand_at_a_time() {
    let rabbit = Rabbit::shared();
    let vhost = rabbit.vhost("one-by-one");
    let config = DisguisedApi::start(rabbit, "4.3.0").redirect(rabbit, &vhost.config("guest", ""));
    let (agent, mut workload) = (Agent::with_config(&config), with_limit(&vhost));
    bury(&mut workload, "work", 12, "");
    let purge = || agent.post("jobs?dryRun=true", json!({"action": "purge", "queue": "graves"}));
    let job = until(purge, |(status, _)| *status == 200).1;
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 12/0/0 of 12");
    // Larger chunks go to a consumer, and are counted as deliveries.
    let counted = || rabbit.get("queues/one-by-one/graves")["message_stats"].take();
    assert_eq!(until(counted, |counted| counted["deliver_get"] == 12)["get"], 12);
}

#[test]
fn a_limit_that_a_policy_has_lifted_is_checked_again_when_the_job_runs() {
    let vhost = Rabbit::shared().vhost("lifted");
    vhost.put(
        "policies",
        "lift",
        json!({"pattern": "^graves$", "definition": {"delivery-limit": -1}}),
    );
    let (agent, mut workload) = (vhost.agent(""), with_limit(&vhost));
    bury(&mut workload, "work", 5, "");
    until(|| agent.get("brokers/main/queues/graves/messages"), |page| page["messages"].is_array());
    let job = agent.preview(json!({"action": "replay", "queue": "graves"}));
    vhost.delete("policies", "lift");
    assert_says(&agent.run_job(&job)["message"], &["delivery limit"]);
    assert_eq!(drain(&mut workload, "graves"), upto(5));
}

#[test]
fn a_page_of_letters_that_were_redelivered_where_they_died_reads_only_that_page() {
    let vhost = Rabbit::shared().vhost("poison");
    let (agent, mut workload) = (vhost.agent(""), work_and_graves(&vhost, "quorum"));
    mortal(&vhost, "strict", json!({"x-queue-type": "quorum", "x-delivery-limit": 0}));
    workload.run("fill queue=strict count=200\nresponder name=crashing queue=strict mode=hang");
    workload.wait_for_queue("strict", "ready", 0);
    workload.run("stop name=crashing abruptly=true");
    workload.wait_for_queue("graves", "ready", 200);
    assert_eq!(
        agent.get("brokers/main/queues/graves/messages?limit=5")["messages"][4]["body"],
        "message 4"
    );
    let returned = || vhost.rabbit.get("queues/poison/graves")["messages_ready_returned"].as_u64();
    assert!(until(returned, |returned| *returned > Some(0)) < Some(20));
}

#[test]
fn an_origin_that_first_shows_deep_in_the_queue_gets_a_trial_of_its_own() {
    let vhost = Rabbit::shared().vhost("second-origin");
    let mut workload = with_limit(&vhost);
    mortal(&vhost, "other", json!({}));
    bury(&mut workload, "work", 130, "");
    bury(&mut workload, "other", 100, "from=130");
    workload.run("responder name=broken queue=other mode=reject");
    let agent = vhost.agent("");
    let job = replay(&agent, json!({}));
    assert_eq!(
        (outcome(&job), &job["diedAgain"]),
        ("FAILED 150/0/0 of 230".to_owned(), &json!(20))
    );
}
