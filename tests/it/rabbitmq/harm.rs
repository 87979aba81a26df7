//! The tap must leave the applications and the broker as they would be without it.

use serde_json::{Value, json};

use super::{TAP, drain};
use crate::support::agent::{brokerscope, route, run_once};
use crate::support::rabbitmq::Rabbit;
use crate::support::truth::true_state;
use crate::support::{assert_says, until};

#[test]
fn returns_confirms_alternate_exchanges_and_settings_are_as_without_us() {
    let vhost = Rabbit::shared().vhost("harmless");
    let (rabbit, mut workload) = (vhost.rabbit, vhost.workload());
    rabbit.put(
        "vhosts/harmless",
        json!({"description": "the shop's", "tags": "eu,live", "default_queue_type": "quorum"}),
    );
    rabbit.call(1, reqwest::Method::POST, "vhosts/harmless/deletion/protection", json!({}));
    let classic = json!({"x-queue-type": "classic"});
    ["spare", "full"].iter().for_each(|queue| vhost.queue(queue, classic.clone()));
    vhost.bind("fallback", "fanout", "", "spare");
    vhost.put("exchanges", "strict", json!({"type": "direct"}));
    vhost.put(
        "exchanges",
        "lenient",
        json!({"type": "direct", "arguments": {"alternate-exchange": "fallback"}}),
    );
    // It would make a queue of ours refuse publishers, and shed into the application's exchange.
    let definition = json!({"max-length": 3, "overflow": "reject-publish-dlx", "dead-letter-exchange": "fallback"});
    vhost.put("policies", "ours", json!({"pattern": "^brokerscope", "definition": definition}));
    vhost.put(
        "policies",
        "full",
        json!({"pattern": "^full$", "definition": {"max-length": 2, "overflow": "reject-publish"}}),
    );
    let settings = || {
        rabbit.get("vhosts/harmless?columns=metadata,description,tags,default_queue_type,protected_from_deletion")
    };
    let mut behaviour = || {
        let outcomes = ["exchange=strict", "exchange=lenient", ""].map(|exchange| {
            let answer =
                workload.run(&format!("fill queue=full count=400 mandatory=true {exchange}"));
            json!([answer["confirmed"], answer["nacked"], answer["returned"]])
        });
        json!([
            outcomes,
            drain(&mut workload, "spare").len(),
            drain(&mut workload, "full"),
            settings()
        ])
    };
    let before = behaviour();
    assert_eq!(before[0], json!([[400, 0, 400], [400, 0, 0], [2, 398, 0]]));

    let agent = vhost.agent("");
    let output =
        brokerscope().args(["tap", "*", "--for", "10m", "--agent", &agent.url]).output().unwrap();
    assert_says(String::from_utf8_lossy(&output.stderr), &["firehose", "CPU"]);
    assert_eq!(vhost.tracing(), [true]);
    // Frozen, so that our queue overflows.
    agent.process.signal("STOP");
    let during = behaviour();
    agent.process.signal("CONT");
    assert_eq!(during, before);
    until(
        || agent.sql("SELECT reason FROM coverage_gaps"),
        |gaps| gaps.contains(&json!({"reason": "CAPTURE_INCOMPLETE"})),
    );
    agent.command(&["tap", "--stop"]);
    assert_eq!(vhost.tracing(), [false]);
    vhost.wait_until_clean();
    assert_eq!(behaviour(), before);
}

#[test]
fn tracing_is_put_back_as_it_was_found_whatever_ends_the_tap() {
    let vhost = Rabbit::shared().vhost("switch");
    let tapping = |length| {
        let agent = vhost.agent("");
        agent.command(&["tap", "*", "--for", length]);
        agent
    };
    let cleanup = || run_once("cleanup", &vhost.config("guest", ""));
    let _timed = tapping("2s");
    vhost.wait_until_clean();

    let mut killed = tapping("10m");
    killed.process.end("KILL");
    assert_eq!(vhost.tracing(), [true]);
    killed.start_again();
    // It takes its tap up again, and still knows that tracing was off before the first.
    until(|| killed.get("taps"), |taps| taps["taps"][0]["inPlace"] == true);
    killed.command(&["tap", "--stop"]);
    vhost.wait_until_clean();

    let [mut first, mut second] = ["10m"; 2].map(tapping);
    first.process.end("TERM");
    assert_says(cleanup().1, &["a running agent is reading it"]);
    assert_eq!(vhost.tracing(), [true]);
    second.process.end("KILL");
    until(cleanup, |(is_well, printed)| {
        *is_well && printed.contains("turned tracing off on rabbit1@localhost")
    });
    vhost.wait_until_clean();

    vhost.rabbit.put("vhosts/switch", json!({"tracing": true}));
    tapping("10m").process.end("TERM");
    assert_says(cleanup().1, &["nothing of ours"]);
    assert_eq!(vhost.tracing(), [true]);
}

#[test]
fn what_the_firehose_missed_is_unknown_and_never_a_failure() {
    let vhost = Rabbit::shared().vhost("blind");
    let (agent, mut workload) =
        (vhost.agent(&(TAP.to_owned() + &route("work", "8s"))), vhost.workload());
    workload.run("declare queue=work\ncaller name=shop reply=exclusive\nresponder name=slow queue=work mode=hang\nsend caller=shop queue=work count=5");
    agent.wait_for_flows("work", &[("AWAITING_REPLY", 5)]);
    agent.process.signal("STOP");
    vhost.rabbit.put("vhosts/blind", json!({"tracing": false}));
    workload.run("stop name=slow\nresponder name=quick queue=work\nawait caller=shop");
    agent.process.signal("CONT");
    assert!(workload.fates().iter().all(|fate: &Value| true_state(fate) == "COMPLETED"));
    agent.wait_for_flows("work", &[("UNKNOWN", 5)]);

    until(|| vhost.tracing(), |tracing| tracing[0]);
    workload.run("send caller=shop queue=work count=3");
    agent.wait_for_flows("work", &[("UNKNOWN", 5), ("COMPLETED", 3)]);
}
