use serde_json::json;

use super::{repairing, upto};
use crate::support::agent::{Agent, config, distinct};
use crate::support::artemis::Artemis;

#[test]
fn what_is_refused_says_why_and_changes_nothing() {
    const QUEUE: &str = "refused";
    let broker = Artemis::shared();
    let (agent, mut workload) = repairing(broker, "[safety]\nbulk_cap = 5");
    workload.run("fill queue=refused count=6\nqueue name=refused.lossy create=true purge-on-no-consumers=true");
    for (job, status, hint) in [
        (json!({"action": "purge", "queue": QUEUE}), 400, "dryRun=true"),
        (
            json!({"action": "purge", "queue": QUEUE, "confirm": "Refused"}),
            400,
            "is not the queue's name",
        ),
        (
            json!({"action": "purge", "queue": QUEUE, "confirm": QUEUE}),
            409,
            "more than safety.bulk_cap (5)",
        ),
        (
            json!({"action": "purge", "queue": QUEUE, "confirm": QUEUE, "select": {"filter": "n >"}}),
            400,
            "cannot parse the filter",
        ),
        (
            json!({"action": "purge", "queue": QUEUE, "confirm": QUEUE, "select": {"filter": " "}}),
            400,
            "filter: it is empty",
        ),
        (
            json!({"action": "purge", "queue": QUEUE, "confirm": QUEUE, "select": {"filtre": "n = 1"}}),
            422,
            "filtre",
        ),
        (
            json!({"action": "purge", "queue": "absent", "confirm": "absent"}),
            404,
            "has no queue \"absent\"",
        ),
        (
            json!({"action": "purge", "queue": QUEUE, "confirm": QUEUE, "broker": "other"}),
            404,
            "this agent has main",
        ),
        (
            json!({"action": "delete", "queue": QUEUE, "confirm": QUEUE}),
            400,
            "purge removes everything",
        ),
        (
            json!({"action": "delete", "queue": QUEUE, "confirm": QUEUE, "select": {"ids": ["ID:1"]}}),
            400,
            "is not a message's id",
        ),
        (
            json!({"action": "move", "queue": QUEUE, "confirm": QUEUE, "target": "absent"}),
            404,
            "absent does not exist",
        ),
        (
            json!({"action": "move", "queue": QUEUE, "confirm": QUEUE, "target": "refused.lossy"}),
            400,
            "set to discard messages",
        ),
    ] {
        let (answered, problem) = agent.post("jobs", job.clone());
        assert!(
            answered == status && problem["detail"].as_str().unwrap().contains(hint),
            "{job}: {problem}"
        );
    }
    assert!(agent.refused(&["messages", "purge", QUEUE, "--limit", "1"]).contains("add --confirm"));
    assert!(
        agent
            .refused(&["messages", "send", QUEUE, "--body", "x"])
            .contains("give one of its roles send on its address")
    );
    assert!(
        agent
            .refused(&["messages", "send", QUEUE, "--body", "x", "-H", "n:int=many"])
            .contains("does not fit the type INT")
    );

    let purge = json!({"action": "purge", "queue": QUEUE, "confirm": QUEUE, "overrideCap": true});
    let from_a_page = reqwest::blocking::Client::new()
        .post(format!("{}/api/v1/jobs", agent.url))
        .header("origin", "http://other.example");
    assert_eq!(from_a_page.json(&purge).send().unwrap().status(), 403);
    assert!(!distinct(&agent.sql("SELECT * FROM audit"), "action").contains("JOB_START"));
    for (user, rest, hint) in [
        ("nobrowse", "", "browse on its address"),
        ("admin", "[agent]\nadmin_token = 'change'", "needs the admin token"),
    ] {
        let settings = crate::support::agent::route("nothing", "1s") + rest;
        let other = Agent::with_config(&config(&[broker.url(user)], &settings));
        crate::support::until(
            || other.get("brokers")["brokers"][0]["parts"]["topology"]["status"].clone(),
            |status| status == "OBSERVING",
        );
        let (status, problem) = other.post("jobs", purge.clone());
        assert!(status == 403 && problem["detail"].to_string().contains(hint), "{problem}");
    }
    assert_eq!(workload.numbers(QUEUE), upto(6));
}
