use serde_json::{Value, json};

use super::{archived, outcome, repairing, upto};
use crate::support::agent::route;
use crate::support::artemis::Artemis;
use crate::support::until;

crate::on_each_version!(
    five_thousand_paged_dead_letters_each_go_home_or_stay_with_a_reason,
    a_replay_stops_when_its_messages_die_again,
    dead_requests_are_linked_with_their_flows_and_stale_ones_stay,
);

fn five_thousand_paged_dead_letters_each_go_home_or_stay_with_a_reason(broker: &Artemis) {
    const DLQ: &str = "paged.graves";
    let (agent, mut workload) = repairing(broker, "");
    workload.set_dead_letter_queue("lot.#", DLQ);
    for name in ["lot.healthy", "lot.sick"] {
        workload.manage(
            "createQueue",
            json!([json!({"name": name, "address": "lot.topic", "routing-type": "MULTICAST"})
                .to_string()]),
        );
    }
    workload.run(
        "fill queue=lot.orders count=3000
         fill queue=lot.amqp count=500 protocol=amqp
         fill queue=lot.deleted count=400
         fill queue=lot.ring count=100
         fill queue=lot.topic count=1000 topic=true",
    );
    ["lot.deleted", "lot.orders", "lot.sick", "lot.ring", "lot.amqp"]
        .into_iter()
        .for_each(|queue| workload.bury(queue));
    workload.manage("destroyQueue", json!(["lot.deleted"]));
    workload
        .manage("updateQueue", json!([json!({"name": "lot.ring", "ring-size": 10}).to_string()]));
    assert_eq!(workload.run(&format!("queue name={DLQ}"))["paging"], true);

    let queues = agent.get("brokers/main/dlq");
    assert!(
        queues["queues"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["name"] == DLQ && it["count"] == 5_000 && it["exact"] == true),
        "{queues}"
    );
    let groups = agent.get(&format!("brokers/main/dlq/{DLQ}/groups"))["groups"].take();
    let sizes: Vec<_> = groups
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {}", it["originQueue"].as_str().unwrap(), it["count"]))
        .collect();
    assert_eq!(
        sizes,
        ["lot.orders 3000", "lot.sick 1000", "lot.amqp 500", "lot.deleted 400", "lot.ring 100"]
    );

    let one_group = agent
        .preview(json!({"action": "replay", "queue": DLQ, "select": {"group": groups[1]["id"]}}));
    let all = agent.preview(json!({"action": "replay", "queue": DLQ}));
    assert!(all["warnings"].to_string().contains("paged to disk"), "{all}");
    workload.run("fill queue=lot.orders from=9000 count=7");
    workload.bury("lot.orders");
    assert_eq!(outcome(&agent.run_job(&all)), "DONE 4500/500/0 of 5000");
    assert_eq!(outcome(&agent.run_job(&one_group)), "FAILED 0/1000/0 of 1000");
    for (queue, count) in [
        ("lot.orders", 3_000),
        ("lot.amqp", 500),
        ("lot.topic::lot.sick", 1_000),
        ("lot.topic::lot.healthy", 1_000),
    ] {
        assert!(workload.numbers(queue) == upto(count), "{queue}");
    }
    assert_eq!(workload.counter(DLQ, "messageCount"), 507);
    assert_eq!(archived(&all).len(), 4_500);
    let shown = agent.command(&["jobs", "show", all["id"].as_str().unwrap()]);
    assert!(
        shown.contains("400 SKIPPED: the queue lot.deleted does not exist")
            && shown.contains("100 SKIPPED: the queue lot.ring is a ring"),
        "{shown}"
    );

    // Still paged, so that a removal must stop at its last message.
    workload.run("fill queue=lot.orders from=3000 count=1000");
    workload.bury("lot.orders");
    let purge = agent.preview(json!({"action": "purge", "queue": DLQ, "select": {"limit": 2_507}}));
    let purge = agent.run_job(&purge);
    assert_eq!(outcome(&purge), "DONE 2507/0/0 of 2507");
    assert_eq!(archived(&purge).len(), 2_507);
    assert!(workload.numbers(DLQ) == (2_000..4_000).collect::<Vec<_>>());
    assert!(
        !workload
            .run("manage resource=broker attribute=addressNames")
            .to_string()
            .contains("\"brokerscope.discard")
    );
}

fn a_replay_stops_when_its_messages_die_again(broker: &Artemis) {
    let (agent, mut workload) = repairing(broker, "");
    workload.set_dead_letter_queue("poison.again", "again.graves");
    workload.run("fill queue=poison.again count=300");
    workload.bury("poison.again");
    workload.run("responder name=r queue=poison.again mode=rollback");
    let job = agent.run_job(&agent.preview(json!({"action": "replay", "queue": "again.graves"})));
    assert_eq!(outcome(&job), "FAILED 20/0/0 of 300");
    assert!(job["message"].to_string().contains("have died again"), "{job}");
    workload.wait_for_queue("again.graves", "messageCount", 300);

    workload.run("stop name=r\nresponder name=mended queue=poison.again mode=ignore");
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 300/0/0 of 300");
    assert_eq!(workload.numbers("again.graves"), upto(20));
}

fn dead_requests_are_linked_with_their_flows_and_stale_ones_stay(broker: &Artemis) {
    const DLQ: &str = "stale.graves";
    let routes = format!(
        "{}[[broker.route]]\nrequest = 'poison.stale.*'",
        route("poison.stale.declared", "1s")
    );
    let (agent, mut workload) = repairing(broker, &routes);
    workload.set_dead_letter_queue("poison.stale.*", DLQ);
    workload.run(
        "caller name=c reply=temp
         send caller=c queue=poison.stale.recorded count=2 ttl=8000
         responder name=a queue=poison.stale.declared mode=rollback
         responder name=b queue=poison.stale.patient mode=rollback
         send caller=c queue=poison.stale.declared count=3
         send caller=c queue=poison.stale.patient count=250",
    );
    agent.wait_for_flows("poison.stale.recorded", &[("AWAITING_REPLY", 2)]);
    workload.bury("poison.stale.recorded");
    let flows = agent.wait_for_flows("poison.stale.*", &[("DEAD_LETTERED", 255)]);
    let listed =
        agent.get(&format!("brokers/main/queues/{DLQ}/messages?offset=254"))["messages"][0].take();
    let flow = flows.iter().find(|flow| flow["id"] == listed["flowId"]).unwrap();
    assert!(
        agent
            .command(&["flow", flow["id"].as_str().unwrap()])
            .contains(&format!("message {} in {DLQ}", listed["id"].as_str().unwrap()))
    );

    workload.run("stop name=a\nstop name=b");
    let job = until(
        || agent.preview(json!({"action": "replay", "queue": DLQ})),
        |job| job["skipped"] == 5,
    );
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 250/5/0 of 255");
    let forced: Value = serde_json::from_str(&agent.command(&[
        "dlq",
        "replay",
        DLQ,
        "--include-stale",
        "--confirm",
        DLQ,
        "--json",
    ]))
    .unwrap();
    assert_eq!(outcome(&forced), "DONE 5/0/0 of 5");
}

#[test]
fn a_slow_job_holds_its_queue_and_can_be_cancelled_and_resumed() {
    let (agent, mut workload) = repairing(Artemis::shared(), "");
    workload.run("fill queue=slowly count=200\nqueue name=slowly.target create=true");
    let request =
        json!({"action": "move", "queue": "slowly", "target": "slowly.target", "rate": 4});
    let (job, rival) = (agent.preview(request.clone()), agent.preview(request));
    agent.start_job(&job);
    let (status, refusal) = agent.post(
        &format!("jobs/{}/start", rival["id"].as_str().unwrap()),
        json!({"confirm": "slowly"}),
    );
    assert!(status == 409 && refusal["detail"].to_string().contains("is running on this queue"));
    until(|| agent.job(&job), |job| job["done"].as_u64() > Some(2));
    let id = job["id"].as_str().unwrap();
    assert!(agent.command(&["jobs", "cancel", id]).starts_with("CANCELLED"));
    let done = agent.job(&job)["done"].as_u64().unwrap();
    assert!(done < 200 && workload.numbers("slowly.target") == upto(done));

    assert!(
        agent
            .command(&["jobs", "resume", id, "--confirm", "slowly", "--rate", "100000"])
            .contains("DONE: 200 done")
    );
    assert_eq!(outcome(&agent.run_job(&rival)), "FAILED 0/200/0 of 200");
    assert_eq!(workload.numbers("slowly.target"), upto(200));
}

#[test]
fn two_agents_that_replay_the_same_letters_at_once_move_each_once() {
    let broker = Artemis::shared();
    let ((first, mut workload), (second, _)) = (repairing(broker, ""), repairing(broker, ""));
    workload.set_dead_letter_queue("raced", "raced.graves");
    workload.run("fill queue=raced count=3000");
    workload.bury("raced");
    let jobs = [&first, &second]
        .map(|agent| (agent, agent.preview(json!({"action": "replay", "queue": "raced.graves"}))));
    jobs.iter().for_each(|(agent, job)| agent.start_job(job));
    let ended = jobs.map(|(agent, job)| until(|| agent.job(&job), |job| job["state"] != "RUNNING"));
    assert!(
        ended.iter().map(|job| job["done"].as_u64().unwrap()).sum::<u64>() <= 3_000,
        "{ended:?}"
    );
    assert!(workload.numbers("raced") == upto(3_000));
}
