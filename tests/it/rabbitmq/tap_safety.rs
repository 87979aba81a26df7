//! A tap is refused, or ends itself, where it could hurt the broker.

use reqwest::Method;
use serde_json::{Value, json};

use super::TAP;
use crate::support::agent::{Agent, run_once};
use crate::support::rabbitmq::{QUICK_STATISTICS, Rabbit, Vhost};
use crate::support::rabbitmq_api::DisguisedApi;
use crate::support::{assert_says, until};

/// Waits until the agent has ended its tap by itself for the `count`th time.
#[track_caller]
fn assert_ends_itself(agent: &Agent, vhost: &Vhost, count: usize, cause: &str) {
    let query = "SELECT * FROM audit WHERE action = 'TAP_ENDED' ORDER BY id";
    let rows = until(|| agent.sql(query), |rows| rows.len() >= count);
    assert_eq!(rows.len(), count);
    assert_says(&rows[count - 1]["detail"], &[cause]);
    assert_eq!(vhost.tracing(), [false]);
    let told = until(|| agent.command(&["tap"]), |told| told.contains("ended itself"));
    assert_says(told, &["No tap is running", cause]);
    assert_says(agent.log(), &["ended itself", cause]);
}

/// Evaluates an Erlang expression, which must have no spaces.
fn evaluate(rabbit: &Rabbit, expression: &str) -> String {
    rabbit.nodes.control(&format!("ctl 1 rabbitmqctl eval {expression}"))
}

#[test]
fn a_tap_is_refused_on_the_versions_where_it_crashes_responders() {
    let rabbit = Rabbit::shared();
    let vhost = rabbit.vhost("crashing");
    for version in ["3.13.0", "3.13.4"] {
        let api = DisguisedApi::start(rabbit, version);
        let config = api.redirect(rabbit, &vhost.config("guest", TAP));
        let words = [version, "direct reply-to", "3.13.5 or later"];
        let agent = Agent::with_config(&config);
        assert_says(agent.trouble("tap"), &words);
        assert_says(agent.refused(&["tap", "*"]), &words);
        assert_says(run_once("doctor", &config).1, &words);
        assert_eq!(*api.changes.lock().unwrap(), [""; 0]);
    }
    let mended = DisguisedApi::start(rabbit, "3.13.5");
    let (_, printed) = run_once("doctor", &mended.redirect(rabbit, &vhost.config("guest", TAP)));
    assert_says(printed, &["the firehose can be turned on"]);
}

#[test]
fn an_alarm_ends_a_tap_for_good_and_refuses_a_new_one() {
    let rabbit = Rabbit::start("tap-alarm", QUICK_STATISTICS);
    let vhost = rabbit.vhost("alarm");
    let set = |setting: &str| rabbit.nodes.control(&format!("ctl 1 rabbitmqctl {setting}"));
    let agents = [vhost.agent(TAP), vhost.agent(TAP)];
    assert_eq!(vhost.tracing(), [true]);

    set("set_vm_memory_high_watermark absolute 1MB");
    for agent in &agents {
        assert_ends_itself(agent, &vhost, 1, "memory or disk alarm");
    }
    let agent = &agents[0];
    assert_says(agent.refused(&["tap", "*"]), &["memory or disk alarm"]);
    let queues = || rabbit.get("queues/alarm?columns=name&disable_stats=true");
    until(queues, |queues| *queues == json!([]));

    set("set_vm_memory_high_watermark 0.6");
    for agent in &agents {
        assert_eq!(agent.wait_for_status("OBSERVING")["capture"], "SAMPLE");
    }
    vhost.wait_until_clean();

    assert!(!agent.command(&["tap", "*"]).contains("ended itself"));
    assert_eq!(vhost.tracing(), [true]);
    set("set_disk_free_limit 1000000GB");
    assert_ends_itself(agent, &vhost, 2, "memory or disk alarm");
}

#[test]
fn a_tap_ends_itself_when_the_broker_cannot_keep_its_queue_up() {
    let vhost = Rabbit::shared().vhost("late");
    let agent = vhost.agent(TAP);
    let queues = vhost.rabbit.get("queues/late?columns=name&sort=name&disable_stats=true");
    // Its records now pile up in the process's mailbox, as when they come faster than it takes them.
    let process = format!(
        "amqqueue:get_pid(element(2,rabbit_amqqueue:lookup(rabbit_misc:r(<<\"late\">>,queue,<<{}>>))))",
        queues[0]["name"]
    );
    assert_eq!(evaluate(vhost.rabbit, &format!("sys:suspend({process}).")), "ok");
    assert_ends_itself(&agent, &vhost, 1, "behind the firehose");
    evaluate(vhost.rabbit, &format!("catch(sys:resume({process}))."));
    vhost.wait_until_clean();
}

#[test]
fn tracing_that_a_killed_agent_left_is_a_finding_for_an_agent_with_the_least_rights() {
    let vhost = Rabbit::shared().vhost("abandoned");
    vhost.user("watcher", "management", [""; 3]);
    // What jobs leave on purpose.
    vhost.queue("brokerscope.holding.orders", json!({}));
    vhost.bind("brokerscope.replay.orders", "fanout", "", "brokerscope.holding.orders");
    let mut killed = vhost.agent(TAP);
    killed.process.end("KILL");
    let watcher = Agent::with_config(&vhost.config("watcher", "")).with_status("DEGRADED");
    let finding = watcher.finding("ABANDONED_TAP");
    assert_says(finding, &["tracing is on in virtual host abandoned", "brokerscope cleanup"]);
    assert_eq!(vhost.tracing(), [true]);

    assert_says(run_once("cleanup", &vhost.config("guest", "")).1, &["turned tracing off"]);
    until(|| watcher.get("findings"), |all| all["findings"] == json!([]));
    for kept in ["queues/abandoned/brokerscope.holding", "exchanges/abandoned/brokerscope.replay"] {
        assert!(vhost.rabbit.get(&format!("{kept}.orders")).is_object(), "{kept}");
    }
}

/// `stored` is the default queue type as an Erlang term. Returns the refusal, if there is one.
fn tap_with_queue_type(rabbit: &Rabbit, stored: &str) -> Option<Value> {
    let vhost = rabbit.vhost("types");
    let settings =
        format!("#{{description=><<\"shop\">>,tags=>[eu],default_queue_type=>{stored}}}");
    let change = format!("fun(Old)->vhost:set_metadata(Old,{settings})end");
    evaluate(rabbit, &format!("rabbit_db_vhost:update(<<\"types\">>,{change})."));
    let read = || {
        let printed = evaluate(rabbit, "vhost:get_metadata(rabbit_vhost:lookup(<<\"types\">>)).");
        let printed = printed.replace(char::is_whitespace, "");
        printed.replace("<<\"undefined\">>", "undefined")
    };
    let before = read();
    assert_says(&before, &[stored]);
    let agent = vhost.agent("");
    let (status, answer) = agent.post("taps", json!({"route": "*", "for": "5m"}));
    assert_eq!(vhost.tracing(), [status == 200]);
    agent.command(&["tap", "--stop"]);
    vhost.wait_until_clean();
    assert_eq!(read(), before);
    vhost.queue("untyped", json!({}));
    rabbit.call(1, Method::DELETE, "vhosts/types", Value::Null);
    (status != 200).then_some(answer)
}

#[test]
fn a_tap_leaves_an_inherited_default_queue_type_inherited() {
    assert_eq!(tap_with_queue_type(Rabbit::shared(), "undefined"), None);
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn a_tap_changes_no_default_queue_type_on_older_versions() {
    for rabbit in [Rabbit::shared_3_13(), Rabbit::shared_4_1()] {
        assert_eq!(tap_with_queue_type(rabbit, "<<\"quorum\">>"), None);
    }
    assert_eq!(tap_with_queue_type(Rabbit::shared_3_13(), "undefined"), None);
    let refusal = tap_with_queue_type(Rabbit::shared_4_1(), "undefined").unwrap();
    assert_says(refusal, &["update_vhost_metadata types --default-queue-type classic"]);
}
