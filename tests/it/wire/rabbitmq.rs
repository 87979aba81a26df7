use lapin::options::{BasicPublishOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Channel, Connection};
use serde_json::json;

use super::{WIRE, gaps, own_rabbit};
use crate::rabbitmq::calls;
use crate::support::agent::{Capture, distinct, route};
use crate::support::rabbitmq::{Rabbit, Vhost};

#[test]
fn a_thousand_calls_in_each_pattern_get_true_verdicts() {
    calls::every_verdict_is_true(&own_rabbit().vhost("calls/é"), Capture::Wire, [1, 1]);
}

#[test]
fn each_way_to_fail_has_its_own_verdict() {
    calls::fail_in_each_way(&own_rabbit().vhost("failures"), Capture::Wire);
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn older_versions_are_read() {
    calls::every_verdict_is_true(&Rabbit::shared_4_1().vhost("wire"), Capture::Wire, [1, 1]);
    calls::fail_in_each_way(&Rabbit::shared_3_13().vhost("wire"), Capture::Wire);
}

async fn transacted_channel(vhost: &Vhost<'_>) -> (Connection, Channel) {
    let url = format!("amqp://guest:guest@127.0.0.1:{}/{}", vhost.rabbit.amqp_port(1), vhost.path);
    let connection = Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.tx_select().await.unwrap();
    (connection, channel)
}

#[test]
fn a_publish_counts_at_its_commit_and_never_if_it_is_rolled_back() {
    let vhost = own_rabbit().vhost("transactions");
    let (runtime, mut workload) = (tokio::runtime::Runtime::new().unwrap(), vhost.workload());
    workload.run("declare queue=tx\nresponder name=r queue=tx");
    // The capture has not seen that the first channel is transacted.
    let older = runtime.block_on(transacted_channel(&vhost));
    let agent = vhost.agent(&(WIRE.to_owned() + &route("tx", "3s")));
    runtime.block_on(async {
        for (name, (_, channel)) in
            [("older", &older), ("newer", &transacted_channel(&vhost).await)]
        {
            let queue = QueueDeclareOptions { exclusive: true, ..Default::default() };
            let queue = channel.queue_declare("".into(), queue, Default::default()).await.unwrap();
            channel
                .basic_consume(
                    queue.name().clone(),
                    "".into(),
                    Default::default(),
                    Default::default(),
                )
                .await
                .unwrap()
                .set_delegate(|_| async {});
            for end in ["rolled back", "committed"] {
                let properties = BasicProperties::default()
                    .with_correlation_id(format!("{name} {end}").into())
                    .with_reply_to(queue.name().clone());
                let options = BasicPublishOptions::default();
                channel
                    .basic_publish("".into(), "tx".into(), options, b"", properties)
                    .await
                    .unwrap();
                match end {
                    "committed" => channel.tx_commit().await.unwrap(),
                    _ => channel.tx_rollback().await.unwrap(),
                }
            }
            let answered = format!(
                "SELECT 1 FROM flows WHERE correlation_id = '{name} committed' AND reply_count = 1"
            );
            crate::support::until(|| agent.sql(&answered).len(), |count| *count == 1);
        }
    });
    let flows = agent.wait_for_flows("tx", &[("COMPLETED", 2)]);
    assert_eq!(distinct(&flows, "correlation_id"), "newer committed older committed");
}

#[test]
fn a_rejection_that_an_older_channel_rolls_back_is_no_dead_letter() {
    let vhost = own_rabbit().vhost("rolled-back");
    let (runtime, mut workload) = (tokio::runtime::Runtime::new().unwrap(), vhost.workload());
    workload.run("declare queue=work.dlq\ndeclare queue=work dead-letter=work.dlq");
    let (_connection, channel) = runtime.block_on(transacted_channel(&vhost));
    let agent = vhost.agent(&(WIRE.to_owned() + &route("work", "1h")));
    workload.run("caller name=c reply=exclusive\nsend caller=c queue=work");
    agent.wait_for_flows("work", &[("AWAITING_REPLY", 1)]);
    runtime.block_on(async {
        let request = channel.basic_get("work".into(), Default::default()).await.unwrap().unwrap();
        channel.basic_reject(request.delivery_tag, Default::default()).await.unwrap();
        channel.tx_rollback().await.unwrap();
    });
    // The agent reads packets in order, so a later call shows that it has read the rollback.
    workload.run("responder name=r queue=work\nsend caller=c queue=work");
    agent.wait_for_flows("work", &[("AWAITING_REPLY", 1), ("COMPLETED", 1)]);
    assert_eq!(agent.sql("SELECT 1 FROM flow_events WHERE kind = 'REJECTED'").len(), 0);
}

#[test]
fn a_publish_is_followed_through_exchanges_to_each_of_its_queues_or_to_none() {
    let vhost = own_rabbit().vhost("exchanges");
    for queue in ["fan.heard", "fan.unheard"] {
        vhost.queue(queue, json!({}));
        vhost.bind("fan", "topic", "all.*", queue);
    }
    let agent = vhost.agent(&[WIRE, &route("fan.*", "4s"), &route("nowhere", "4s")].concat());
    let mut workload = vhost.workload();
    workload.run(
        "responder name=r queue=fan.heard
        caller name=c reply=direct
        send caller=c exchange=fan queue=all.one count=3
        send caller=c exchange=fan queue=nowhere",
    );
    agent.wait_for_flows("fan.heard", &[("COMPLETED", 3)]);
    let reasons =
        |route, count| distinct(&agent.wait_for_flows(route, &[("ORPHANED", count)]), "reason");
    assert_eq!(
        [reasons("fan.unheard", 3), reasons("nowhere", 1)],
        ["NEVER_DELIVERED", "NOT_ROUTED"]
    );
    assert_eq!(gaps(&agent), "");
}
