//! Replays whose dead letters are on one node of a cluster, and whose consumer is on the other.

use serde_json::{Value, json};

use super::{configure, dead_letters, declare, outcome, preview_replay, upto};
use crate::support::agent::{Agent, config};
use crate::support::artemis::Artemis;
use crate::support::workload::Workload;
use crate::support::{assert_says, until};

struct Cluster {
    here: Workload,
    there: Workload,
    /// It lists both nodes.
    agent: Agent,
    nodes: [Artemis; 2],
}

#[test]
fn a_replay_reaches_a_consumer_on_another_node_or_says_why_not() {
    let nodes = Artemis::cluster();
    let urls = nodes.each_ref().map(|node| node.url("observer"));
    let agent = Agent::with_config(&config(&urls, "")).with_status("OBSERVING");
    let [here, there] = nodes.each_ref().map(Workload::on);
    let mut cluster = Cluster { here, there, agent, nodes };
    cluster.messages_arrive_with_a_group_id_and_without_redistribution();
    cluster.deaths_on_the_other_node_stop_the_replay();
    cluster.the_other_nodes_hazards_count();
    cluster.a_consumer_on_an_unlisted_node_is_found_but_not_watched();
    cluster.messages_that_expired_on_their_way_go_to_their_real_queue();
}

impl Cluster {
    /// With redistribution off, as it is by default.
    fn declare(&mut self, name: &str, mut settings: Value) {
        settings["redistributionDelay"] = json!(-1);
        declare(&mut self.here, name, settings.clone());
        declare(&mut self.there, name, settings);
    }

    /// Returns once the first node knows of the consumer: a message that is sent there reaches it.
    fn consume_there(&mut self, name: &str, mode: &str) {
        self.there.run(&format!("responder name={name} queue={name} mode={mode}"));
        let probe = || {
            self.here.run(&format!("fill queue={name} from=9999"));
            self.here.manage_on(&format!("queue.{name}"), "removeAllMessages", json!([]))
        };
        until(probe, |stayed| *stayed == 0);
        self.there.wait_for_queue(name, "messagesAdded", 1);
    }

    fn messages_arrive_with_a_group_id_and_without_redistribution(&mut self) {
        self.declare("grouped", json!({}));
        for options in ["group=a", "group=b protocol=amqp", "", "size=150000"] {
            dead_letters(&mut self.here, "grouped", &format!("count=15 {options}"));
        }
        assert_says(&preview_replay(&self.agent, "grouped")["warnings"], &["has no consumer"]);
        self.consume_there("grouped", "ignore");
        let job = preview_replay(&self.agent, "grouped");
        assert_says(&job["warnings"], &[&format!("is on 127.0.0.1:{}", self.nodes[1].port)]);
        assert!(!job["warnings"].to_string().contains("no consumer"), "{job}");

        assert_eq!(outcome(&self.agent.run_job(&job)), "DONE 60/0/0 of 60");
        self.there.wait_for_queue("grouped", "messagesAcknowledged", 61);
        assert_eq!(self.here.counter("grouped", "messageCount"), 0);
    }

    fn deaths_on_the_other_node_stop_the_replay(&mut self) {
        self.declare("failing", json!({"maxDeliveryAttempts": 2}));
        dead_letters(&mut self.here, "failing", "count=10 protocol=amqp");
        dead_letters(&mut self.here, "failing", "count=90 ids=false");
        let job = preview_replay(&self.agent, "failing");
        self.consume_there("failing", "rollback");
        let job = self.agent.run_job(&job);
        assert_eq!(outcome(&job), "FAILED 20/0/0 of 100");
        assert_says(&job["message"], &["20 of the 20", "died again"]);
        assert_eq!(self.there.counter("failing.dead", "messageCount"), 21);
    }

    fn the_other_nodes_hazards_count(&mut self) {
        self.declare("uneven", json!({}));
        dead_letters(&mut self.here, "uneven", "count=3");
        self.consume_there("uneven", "ignore");
        for (settings, reason) in [
            (json!({"addressFullMessagePolicy": "DROP"}), "full policy is DROP"),
            (json!({"deadLetterAddress": ""}), "would discard it if it failed again"),
        ] {
            configure(&mut self.there, "uneven", settings);
            let job = preview_replay(&self.agent, "uneven");
            assert_eq!(job["skipped"], 3);
            assert_says(&job["reasons"], &[reason, &self.nodes[1].port.to_string()]);
        }
    }

    fn a_consumer_on_an_unlisted_node_is_found_but_not_watched(&mut self) {
        let agent = Agent::with_config(&config(&[self.nodes[0].url("observer")], ""));
        until(
            || agent.get("brokers")["brokers"][0]["parts"]["topology"].clone(),
            |it| it["status"] == "OBSERVING",
        );
        self.declare("afar", json!({}));
        dead_letters(&mut self.here, "afar", "count=50 group=a");
        assert_says(&preview_replay(&agent, "afar")["warnings"], &["has no consumer"]);
        self.consume_there("afar", "ignore");
        let job = preview_replay(&agent, "afar");
        assert_says(&job["warnings"], &["which this agent does not list"]);

        let job = agent.run_job(&job);
        assert_eq!(outcome(&job), "FAILED 20/0/0 of 50");
        assert_says(&job["message"], &["cannot see whether", "does not list"]);
        assert_eq!(outcome(&agent.run_job(&job)), "DONE 50/0/0 of 50");
        self.there.wait_for_queue("afar", "messagesAcknowledged", 51);
    }

    fn messages_that_expired_on_their_way_go_to_their_real_queue(&mut self) {
        let queue = json!({"name": "late.v1", "address": "late", "routing-type": "ANYCAST"});
        for node in [&mut self.here, &mut self.there] {
            node.manage("createQueue", json!([queue.to_string()]));
            node.run("queue name=late.dead create=true");
            configure(
                node,
                "late",
                json!({"expiryAddress": "late.dead", "autoCreateQueues": false}),
            );
        }
        let node_id = self.there.run("manage resource=broker attribute=nodeID")["result"].take();
        let bridge = format!("queue.$.artemis.internal.sf.testbed.{}", node_id.as_str().unwrap());
        self.there.run("responder name=late queue=late::late.v1 mode=ignore");
        self.here.manage_on(&bridge, "pause", json!([]));
        let send = || {
            self.here.manage_on("queue.late.v1", "removeAllMessages", json!([]));
            self.here.run("fill queue=late count=1 protocol=amqp");
            self.here.manage_on(&bridge, "expireMessages", json!([""]))
        };
        until(send, |expired| *expired == 1);
        self.here.run("fill queue=late from=1 count=29 protocol=amqp");
        assert_eq!(self.here.manage_on(&bridge, "expireMessages", json!([""])), 29);
        self.here.manage_on(&bridge, "resume", json!([]));
        assert_eq!(self.here.numbers("late.dead"), upto(30));

        let group = self.agent.get("brokers/main/dlq/late.dead/groups")["groups"][0].take();
        assert_eq!(
            (&group["originQueue"], &group["cause"]),
            (&json!("late.v1"), &json!("EXPIRED"))
        );
        let job = self.agent.run_job(&preview_replay(&self.agent, "late"));
        assert_eq!(outcome(&job), "DONE 30/0/0 of 30");
        self.there.wait_for_queue("late.v1", "messagesAcknowledged", 30);
    }
}
