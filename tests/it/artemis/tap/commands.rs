use serde_json::Value;

use super::{is_clean, is_true, route_with_replies, tap_address, wait_for_truth};
use crate::support::agent::{Agent, config, distinct, route};
use crate::support::artemis::Artemis;
use crate::support::until;
use crate::support::workload::Workload;

#[test]
fn a_timed_tap_sees_everything_ends_by_itself_and_is_audited() {
    let broker = Artemis::start("");
    let settings =
        route_with_replies("orders.*", "3s", "replies") + "[agent]\nadmin_token = 'change'";
    let agent =
        Agent::with_config(&config(&[broker.url("tapper")], &settings)).with_status("OBSERVING");
    let mut workload = Workload::on(&broker);
    let as_admin =
        |arguments: &[&str]| agent.command(&[arguments, &["--admin-token", "change"]].concat());
    assert!(agent.command(&["tap"]).starts_with("No tap is running"));
    assert!(agent.refused(&["tap", "orders.eu"]).contains("needs the admin token"));
    assert!(
        agent
            .refused(&["tap", "stock", "--admin-token", "change"])
            .contains("matches no declared route")
    );
    assert!(
        agent
            .refused(&["tap", "orders.eu", "--for", "soon", "--admin-token", "change"])
            .contains("not a duration")
    );
    assert!(workload.tap_objects("addressNames").is_empty());

    assert!(
        as_admin(&["tap", "orders.eu", "--for", "10m"])
            .starts_with("Tapping orders.eu on main until")
    );
    let address = tap_address(&mut workload);
    workload.run("responder name=r queue=orders.eu drop-every=10\ncaller name=c reply=queue:replies\nsend caller=c queue=orders.eu count=50 timeout=3000");
    wait_for_truth(&agent, "orders.eu", &mut workload, is_true);
    assert_eq!(agent.get("taps")["taps"][0]["inPlace"], true);
    assert_eq!(as_admin(&["tap", "--stop"]), "Stopped tapping orders.eu on main.\n");
    assert!(is_clean(&mut workload, &address));

    as_admin(&["tap", "*", "--for", "3s"]);
    until(|| is_clean(&mut workload, &address), |clean| *clean);
    assert_eq!(agent.get("brokers")["brokers"][0]["capture"], "SAMPLE");
    let log = agent
        .sql("SELECT actor || ' ' || action || ' ' || subject AS entry FROM audit ORDER BY id");
    let log: Vec<_> = log.iter().map(|row| row["entry"].as_str().unwrap()).collect();
    assert_eq!(
        log,
        [
            "admin@127.0.0.1 TAP_START orders.eu",
            "admin@127.0.0.1 TAP_STOP orders.eu",
            "admin@127.0.0.1 TAP_START *"
        ]
    );
    assert!(agent.command(&["audit"]).contains("TAP_STOP"));
    assert!(
        !broker.log().contains("WARN") && !agent.log().contains("WARN"),
        "{}{}",
        broker.log(),
        agent.log()
    );

    let brief = Agent::tapping(&[&broker], "tap_for = '5s'");
    until(|| workload.tap_objects("addressNames"), Vec::is_empty);
    brief.wait_for_status("OBSERVING");

    let powerless = Agent::observing(&broker, "");
    assert!(
        powerless
            .refused(&["tap", "orders.eu"])
            .contains("createNonDurableQueue, consume, send on brokerscope.tap.#")
    );
    assert!(workload.tap_objects("addressNames").is_empty());
    assert_eq!(distinct(&powerless.sql("SELECT * FROM audit"), "action"), "TAP_REFUSED TAP_START");
    powerless.wait_for_status("OBSERVING");
}

#[test]
fn why_names_the_share_the_holder_the_responders_and_example_traces() {
    let broker = Artemis::shared();
    let (agent, mut workload) =
        (Agent::tapping(&[broker], &route("woken", "3s")), Workload::on(broker));
    workload.run(
        "responder name=well queue=woken
         caller name=c reply=temp
         send caller=c queue=woken count=6
         await caller=c
         responder name=hung queue=woken mode=hang
         stop name=well
         send caller=c queue=woken count=2 trace=sampled",
    );
    agent.wait_for_flows("woken", &[("COMPLETED", 6), ("TIMED_OUT", 2)]);
    let told = until(|| agent.command(&["why", "woken"]), |told| told.contains("holding 2"));
    for part in [
        "2 of 8 requests (25%) failed in the last 15 min: 2 TIMED_OUT.",
        "The first failed request was sent at",
        "0 requests wait in the queue and 2 are held by 1 consumer: admin@127.0.0.1:",
        " attached at ",
        " left at ",
        "thread dump",
        workload.fates()[7]["traceId"].as_str().unwrap(),
    ] {
        assert!(told.contains(part), "{part} is not in {told}");
    }
    let json: Value = serde_json::from_str(&agent.command(&["why", "wo*", "--json"])).unwrap();
    assert_eq!(json["routes"][0]["traceIds"].as_array().unwrap().len(), 2);
    assert!(agent.refused(&["why", "wokem"]).contains("the routes are woken"));
}
