use std::sync::OnceLock;

use fe2o3_amqp::types::messaging::Body;
use serde_json::json;

use super::{
    as_admin, as_reply, as_request, bodies, data, failed_conversions, nested, page, path, value,
};
use crate::support::agent::{Agent, config, outcome, route, run_once};
use crate::support::amqp::Amqp;
use crate::support::artemis::Artemis;
use crate::support::workload::Workload;
use crate::support::{assert_says, free_port, until};

/// A broker with a heap of 256 MB and an acceptor that strips `jms.queue.`, and the port of a second
/// acceptor, which speaks only Core.
fn unusual_broker() -> &'static (Artemis, u16) {
    static SHARED: OnceLock<(Artemis, u16)> = OnceLock::new();
    SHARED.get_or_init(|| {
        let port = free_port();
        let properties = [
            "artemis.extraParams.anycastPrefix=jms.queue.",
            "core.factoryClassName=org.apache.activemq.artemis.core.remoting.impl.netty.NettyAcceptorFactory",
            "core.params.protocols=CORE",
            "core.params.host=127.0.0.1",
            &format!("core.params.port={port}"),
        ];
        let options = properties.map(|it| format!("--property acceptorConfigurations.{it}"));
        (Artemis::lasting_with("unusual", &format!("--heap 256M {}", options.join(" "))), port)
    })
}

#[test]
fn an_amqp_message_of_100_mb_waits_unharmed_in_a_heap_of_256_mb() {
    const SIZE: usize = 100 << 20;
    let (broker, _) = unusual_broker();
    let (work, dlq) = ("files.work", "files.dlq");
    let agent = Agent::with_flags(&["--broker", &broker.url("admin")]).with_status("OBSERVING");
    let tapping = Agent::tapping(&[broker], &route(work, "1m"));
    let (mut workload, mut amqp) = (Workload::on(broker), Amqp::connect(broker));
    workload.set_dead_letter_queue(work, dlq);
    amqp.send(work, [as_request(data([vec![7; SIZE]]), "file", "files.replies")]);
    amqp.send(work, [as_request(value("behind it"), "small", "files.replies")]);
    for agent in [&agent, &tapping] {
        until(|| agent.flows(work).len(), |count| *count == 2);
    }
    assert_eq!(tapping.flows(work)[0]["capture"], "TAP");

    workload.bury(work);
    until(|| agent.flows(work), |flows| flows.iter().all(|it| it["state"] == "DEAD_LETTERED"));
    let listed = page(&agent, dlq, "");
    assert_eq!(bodies(&listed), ["(none)", "behind it"]);
    let large = agent.get(&format!("{}/{}", path(dlq), listed[0]["id"].as_str().unwrap()));
    assert_says(&large["bodyNote"], &["over 32 MiB"]);
    let purge = agent.run_job(&agent.preview(json!({"action": "purge", "queue": dlq})));
    assert_eq!(outcome(&purge), "DONE 1/1/0 of 2");

    let Body::Data(sections) = amqp.receive(dlq, 1).remove(0).body else { panic!() };
    assert!(sections[0].0.len() == SIZE && sections[0].0.iter().all(|byte| *byte == 7));
    assert!(!broker.log().contains("OutOfMemory"));
    assert_eq!(failed_conversions(broker, "files."), 0);
}

#[test]
fn a_queue_whose_name_has_the_acceptors_prefix_is_not_taken_for_another() {
    let (broker, _) = unusual_broker();
    let (plain, prefixed) = ("health", "jms.queue.health");
    let (mut workload, mut amqp) = (Workload::on(broker), Amqp::connect(broker));
    for name in [plain, prefixed] {
        let settings = json!({"name": name, "address": name, "routing-type": "ANYCAST"});
        workload.manage("createQueue", json!([settings.to_string()]));
    }
    // A client, too, reaches such a queue by giving the prefix twice.
    for (name, text) in [(plain, "plain"), ("jms.queue.jms.queue.health", "prefixed")] {
        amqp.send(name, [as_request(value(text), text, "health-replies")]);
    }
    let agent = as_admin(broker, &route("*health", "1m"));
    for (name, text) in [(plain, "plain"), (prefixed, "prefixed")] {
        let flows = until(|| agent.flows(name), |flows| !flows.is_empty());
        assert_eq!((flows.len(), &flows[0]["correlation_id"]), (1, &json!(text)));
    }
    agent.command(&["messages", "send", prefixed, "--body", "over Core"]);
    assert_eq!(agent.post(&path(prefixed), page(&agent, prefixed, "").remove(0)).0, 200);
    assert_eq!(bodies(&page(&agent, prefixed, "")), ["prefixed", "over Core", "prefixed"]);
    assert_eq!(bodies(&page(&agent, plain, "")), ["plain"]);
}

#[test]
fn without_amqp_on_the_acceptor_messages_are_listed_and_none_is_removed_unarchived() {
    let (broker, core_port) = unusual_broker();
    let (queue, replies) = ("coreonly.calls", "coreonly.replies");
    let rest = format!("capture = 'tap'\n{}reply = '{replies}'", route(queue, "1m"));
    let section = config(&[format!("tcp://admin:admin@127.0.0.1:{core_port}")], &rest);
    let agent = Agent::with_config(&section).with_status("OBSERVING");
    let mut amqp = Amqp::connect(broker);
    amqp.send(queue, [as_request(value("flat"), "flat", replies)]);
    amqp.receive(queue, 1);
    amqp.send(replies, [as_reply(value("flat"), "flat")]);
    assert_eq!(agent.wait_for_flows(queue, &[("COMPLETED", 1)])[0]["capture"], "TAP");

    let tap_says_why = || agent.command(&["stats"]).contains("AMQP messages are not tapped");
    until(
        || {
            amqp.send(replies, [nested(0)]);
            tap_says_why()
        },
        |has_said| *has_said,
    );
    amqp.send("coreonly.parked", [nested(1)]);
    let listed = page(&agent, "coreonly.parked", "").remove(0);
    assert_eq!([&listed["body"], &listed["bodyTruncated"]], [&json!("{a={b=1}}"), &json!(true)]);
    assert_says(&listed["bodyNote"], &["does not speak AMQP", "`protocols`"]);
    let purge = json!({"action": "purge", "queue": "coreonly.parked"});
    let purge = agent.run_job(&agent.preview(purge));
    assert!(outcome(&purge).ends_with("0/1/0 of 1"), "{purge}");
    assert_eq!(Workload::on(broker).counter("coreonly.parked", "messageCount"), 1);
    assert_says(run_once("doctor", &section).1, &["does not speak AMQP"]);
}

#[test]
fn no_command_purges_a_queue_by_browsing_it() {
    // On a shared broker, another test's agent could have a browser open when the flag is set.
    let broker = &Artemis::start("");
    let mut workload = Workload::on(broker);
    let queue = "purging.full";
    let settings = json!({"name": queue, "purge-on-no-consumers": true});
    workload.run(&format!("fill queue={queue} count=2\nfill queue={queue} from=2 protocol=amqp"));
    workload.manage("updateQueue", json!([settings.to_string()]));
    let agent = as_admin(broker, "");

    let listed = page(&agent, queue, "");
    assert_eq!(bodies(&listed), ["letter 0", "letter 1", "letter 2"]);
    let one = agent.get(&format!("{}/{}", path(queue), listed[0]["id"].as_str().unwrap()));
    assert_says(&one["bodyNote"], &["purge-on-no-consumers"]);
    agent.get(&format!("brokers/main/dlq/{queue}/groups"));
    agent.post("jobs?dryRun=true", json!({"action": "purge", "queue": queue}));
    run_once("doctor", &config(&[broker.url("admin")], ""));
    assert_eq!(workload.counter(queue, "messageCount"), 3);
}

fn mirrored_broker(address_filter: Option<&str>) -> Artemis {
    // Nothing listens there, so the mirror keeps all that it takes.
    let mut properties = vec![
        format!("uri=tcp://127.0.0.1:{}", free_port()),
        "connectionElements.mirror.type=MIRROR".to_owned(),
    ];
    if let Some(filter) = address_filter {
        properties.push(format!("connectionElements.mirror.addressFilter={filter}"));
    }
    let options = properties.iter().map(|it| format!("--property AMQPConnections.standby.{it}"));
    let broker = Artemis::start(&options.collect::<Vec<_>>().join(" "));
    let mut workload = Workload::on(&broker);
    let queues = || workload.run("manage resource=broker attribute=queueNames").to_string();
    until(queues, |names| names.contains("MIRROR_standby"));
    drop(workload);
    broker
}

#[test]
fn a_tap_is_refused_where_a_mirror_would_carry_its_copies() {
    let broker = mirrored_broker(None);
    let section = config(&[broker.url("tapper")], "capture = 'tap'");
    let (is_well, printed) = run_once("doctor", &section);
    assert!(!is_well);
    assert_says(
        printed,
        &["mirror standby", "notifications that the agent reads", "!brokerscope."],
    );
    let agent = Agent::with_config(&section);
    assert_says(agent.trouble("tap"), &["mirror standby", "address-filter"]);
    assert_eq!(Workload::on(&broker).tap_objects("divertNames"), [""; 0]);
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn a_mirror_with_the_address_filter_that_doctor_prints_takes_no_copy() {
    let broker = mirrored_broker(Some("!brokerscope.,!activemq.notifications"));
    let mut workload = Workload::on(&broker);
    workload.run("responder name=r queue=calls\ncaller name=c reply=queue:replies");
    let agent = Agent::tapping(&[&broker], &format!("{}reply = 'replies'", route("calls", "1m")));
    workload.run("send caller=c queue=calls count=3");
    agent.wait_for_flows("calls", &[("COMPLETED", 3)]);
    let mirror = "queue.$ACTIVEMQ_ARTEMIS_MIRROR_standby";
    let taken = workload.manage_on(mirror, "listMessagesAsJSON", json!([""])).to_string();
    assert!(taken.contains("calls") && !taken.contains("brokerscope.tap."), "{taken}");
}
