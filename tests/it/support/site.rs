//! The same few steps, each in its broker's own terms.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::agent::{Agent, route};
use super::artemis::Artemis;
use super::kafka::Kafka;
use super::rabbitmq::{Rabbit, Vhost};
use super::until;
use super::workload::{Workload, encoded};

/// The body of an order that has failed. `{n}` is its number.
const ORDER: &str = r#"{"order":{n},"customer":{"id":"c-{n}"},"total":"ten"}"#;

enum Broker<'a> {
    Artemis,
    RabbitMq(Vhost<'a>),
    Kafka,
}

/// A test's own corner of a broker.
pub struct Site<'a> {
    pub workload: Workload,
    broker: Broker<'a>,
    prefix: &'static str,
    /// The start of its broker section.
    section: String,
    capture: &'static str,
    /// The records of each work topic that have been taken, as a log keeps them.
    taken: HashMap<String, usize>,
}

impl<'a> Site<'a> {
    pub fn artemis(broker: &Artemis, prefix: &'static str) -> Self {
        let section = super::agent::config(&[broker.url("admin")], "");
        Self {
            workload: Workload::on(broker),
            broker: Broker::Artemis,
            prefix,
            section,
            capture: if broker.is_oldest() { "sample" } else { "tap" },
            taken: HashMap::new(),
        }
    }

    pub fn rabbitmq(rabbit: &'a Rabbit, prefix: &'static str) -> Self {
        let vhost = rabbit.vhost(prefix);
        let (workload, section) = (vhost.workload(), vhost.section("guest"));
        Self {
            workload,
            broker: Broker::RabbitMq(vhost),
            prefix,
            section,
            capture: "tap",
            taken: HashMap::new(),
        }
    }

    pub fn kafka(kafka: &Kafka, prefix: &'static str) -> Self {
        let (workload, section) = (kafka.workload(), kafka.config(""));
        Self {
            workload,
            broker: Broker::Kafka,
            prefix,
            section,
            capture: "tap",
            taken: HashMap::new(),
        }
    }

    pub fn kind(&self) -> &'static str {
        match self.broker {
            Broker::Artemis => "artemis",
            Broker::RabbitMq(_) => "rabbitmq",
            Broker::Kafka => "kafka",
        }
    }

    pub fn parts(&self) -> &'static [&'static str] {
        match self.broker {
            Broker::Artemis => &["connection", "messages", "notifications", "tap", "topology"],
            Broker::RabbitMq(_) => &["connection", "notifications", "tap", "topology"],
            Broker::Kafka => &["connection", "consumer", "topology"],
        }
    }

    pub fn name(&self, of: &str) -> String {
        format!("{}.{of}", self.prefix)
    }

    /// A broker section that sees every call, where the broker's version allows a tap.
    pub fn config(&self, name: &str) -> String {
        self.config_with(name, "", "10s")
    }

    pub fn config_with(&self, name: &str, keys: &str, deadline: &str) -> String {
        let (calls, replies) = (route(&self.name("calls"), deadline), self.name("replies"));
        let Self { section, capture, .. } = self;
        format!(
            "{section}name = '{name}'\ncapture = '{capture}'\n{keys}\n{calls}reply = '{replies}'\n"
        )
    }

    /// Has agents dial the second port in place of the first.
    pub fn redirect(&mut self, port: u16, to: u16) {
        self.section = self.section.replace(&format!(":{port}"), &format!(":{to}"));
    }

    #[track_caller]
    pub fn agent(&self, rest: &str) -> Agent {
        Agent::with_config(&(self.config("main") + rest)).with_status("OBSERVING")
    }

    pub fn declare(&mut self, name: &str) {
        self.workload.run(&match self.broker {
            Broker::Artemis => format!("queue name={name} create=true"),
            Broker::RabbitMq(_) => format!("declare queue={name}"),
            Broker::Kafka => format!("topic name={name}"),
        });
    }

    /// Starts a caller, and a responder with these options.
    pub fn attach(&mut self, options: &str) {
        ["calls", "replies"].into_iter().for_each(|name| self.declare(&self.name(name)));
        self.start_clients(options);
    }

    pub fn start_clients(&mut self, options: &str) {
        let commands = self.client_commands(options);
        self.workload.run(&commands);
    }

    pub fn client_commands(&self, options: &str) -> String {
        let (calls, replies) = (self.name("calls"), self.name("replies"));
        let kind = if matches!(self.broker, Broker::Kafka) { "" } else { "queue:" };
        format!(
            "responder name=responder queue={calls} {options}\ncaller name=caller reply={kind}{replies}"
        )
    }

    pub fn stop_clients(&mut self) {
        self.workload.run("stop name=caller\nstop name=responder");
    }

    /// Returns once each call is answered, or has timed out.
    pub fn call(&mut self, count: usize) {
        let calls = self.name("calls");
        self.workload.run(&format!(
            "send caller=caller queue={calls} count={count} timeout=10000\nawait caller=caller"
        ));
    }

    /// Has numbered messages fail on a new queue, and so reach its namesake with `-dlt`.
    pub fn bury(&mut self, work: &str, count: u64) {
        let (work, graves) = (self.name(work), self.name(&format!("{work}-dlt")));
        self.declare(&graves);
        let workload = &mut self.workload;
        match &self.broker {
            Broker::Artemis => {
                workload.set_dead_letter_queue(&work, &graves);
                workload.run(&format!(
                    "queue name={work} create=true\nfill queue={work} count={count}"
                ));
                workload.bury(&work);
            }
            Broker::RabbitMq(vhost) => {
                vhost.queue(
                    &work,
                    json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": graves}),
                );
                workload.run(&format!(
                    "fill queue={work} count={count}\nreject queue={work} count={count}"
                ));
                workload.wait_for_queue(&graves, "ready", count);
            }
            Broker::Kafka => {
                workload.run(&format!(
                    "topic name={work}\nresponder name=broken queue={work} mode=fail\nproduce topic={work} count={count} value={{n}}"
                ));
                until(
                    || workload.run(&format!("offsets topic={graves}")),
                    |it| it["partitions"][0]["high"] == count,
                );
                workload.run("stop name=broken");
                self.taken.insert(work, count as usize);
            }
        }
    }

    /// The body of this order, as `bury_orders` writes it.
    pub fn order(number: u64) -> String {
        ORDER.replace("{n}", &number.to_string())
    }

    /// As `bury`, with JSON bodies and the header `region`.
    pub fn bury_orders(&mut self, work: &str, count: u64) {
        let (work, graves) = (self.name(work), self.name(&format!("{work}-dlt")));
        self.declare(&graves);
        let (workload, body) = (&mut self.workload, encoded(ORDER));
        let fill = format!("fill queue={work} count={count} text={body} headers=region:eu");
        match &self.broker {
            Broker::Artemis => {
                workload.set_dead_letter_queue(&work, &graves);
                workload.run(&format!("queue name={work} create=true\n{fill}"));
                workload.bury(&work);
            }
            Broker::RabbitMq(vhost) => {
                vhost.queue(
                    &work,
                    json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": graves}),
                );
                workload.run(&format!("{fill}\nreject queue={work} count={count}"));
                workload.wait_for_queue(&graves, "ready", count);
            }
            Broker::Kafka => {
                let failure = format!(
                    "kafka_dlt-original-topic:{work},kafka_dlt-exception-fqcn:BadTotal,kafka_dlt-exception-message:order%20{{n}}%20has%20no%20total"
                );
                workload.run(&format!("topic name={work}\nproduce topic={graves} count={count} value={body} headers=region:eu,{failure}"));
            }
        }
    }

    /// Sends one message with these headers, which are written as `name:value,...`.
    pub fn publish(&mut self, queue: &str, headers: &str) {
        let verb =
            if matches!(self.broker, Broker::Kafka) { "produce topic" } else { "fill queue" };
        self.workload.run(&format!("{verb}={} headers={headers}", self.name(queue)));
    }

    /// The bodies that have come to a queue since the last call, each with its header `region`.
    pub fn take_bodies(&mut self, queue: &str) -> Vec<(String, String)> {
        let (queue, workload) = (self.name(queue), &mut self.workload);
        let text = |value: &Value| {
            value.as_str().unwrap_or_default().trim_start_matches("String ").to_owned()
        };
        match self.broker {
            Broker::Artemis => {
                let all = workload.inspect(&queue);
                workload.run(&format!("drain queue={queue}"));
                all.iter()
                    .map(|it| (text(&it["body"]), text(&it["properties"]["region"])))
                    .collect()
            }
            Broker::RabbitMq(_) => {
                let all = workload.run(&format!("drain queue={queue}"))["messages"].take();
                all.as_array()
                    .unwrap()
                    .iter()
                    .map(|it| (text(&it["body"]), text(&it["headers"]["region"])))
                    .collect()
            }
            Broker::Kafka => {
                let all = workload.run(&format!("read topic={queue}"))["records"].take();
                let all = all.as_array().unwrap();
                let region = |it: &Value| {
                    let found = it["headers"]
                        .as_array()
                        .unwrap()
                        .iter()
                        .filter(|it| it["name"] == "region");
                    found.map(|it| text(&it["value"])).collect()
                };
                all[self.taken.insert(queue, all.len()).unwrap_or(0)..]
                    .iter()
                    .map(|it| (text(&it["value"]), region(it)))
                    .collect()
            }
        }
    }

    /// Makes the queues of the calls, with no responder, and with a dead-letter queue.
    pub fn prepare_storm(&mut self) {
        let [calls, replies, graves] = ["calls", "replies", "calls-dlt"].map(|it| self.name(it));
        [&replies, &graves].into_iter().for_each(|name| self.declare(name));
        match &self.broker {
            Broker::Artemis => self.workload.set_dead_letter_queue(&calls, &graves),
            Broker::RabbitMq(vhost) => {
                return vhost.queue(
                    &calls,
                    json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": graves}),
                );
            }
            Broker::Kafka => {}
        }
        self.declare(&calls);
    }

    /// Makes calls, numbered from `first`, and has the broker dead-letter each at once.
    pub fn bury_calls(&mut self, first: usize, count: usize) {
        let [calls, replies, graves] = ["calls", "replies", "calls-dlt"].map(|it| self.name(it));
        let send = format!(
            "caller name=c{first} reply=queue:{replies}\nsend caller=c{first} queue={calls} count={count} timeout=10000"
        );
        match self.broker {
            Broker::Artemis => {
                self.workload.run(&send);
                self.workload.wait_for_queue(&calls, "messageCount", count as u64);
                self.workload.bury(&calls);
            }
            Broker::RabbitMq(_) => {
                // The firehose shows a dead letter only when somebody takes it from its queue.
                self.workload.run(&format!("{send}\nreject queue={calls} count={count}\nreject queue={graves} count={count}"));
            }
            Broker::Kafka => {
                let request = format!(
                    "from={first} count={count} headers=kafka_correlationId:c{{n}},kafka_replyTopic:{replies}"
                );
                let place = format!(
                    "__connect.errors.topic:{calls},__connect.errors.partition:0,__connect.errors.offset:{{n}}"
                );
                self.workload.run(&format!(
                    "produce topic={calls} {request}\nproduce topic={graves} {request},{place}"
                ));
            }
        }
    }

    /// The numbers of the messages that have come back to such a queue since the last call.
    pub fn take_replayed(&mut self, work: &str) -> Vec<u64> {
        let (work, workload) = (self.name(work), &mut self.workload);
        match self.broker {
            Broker::Artemis => {
                let numbers = workload.numbers(&work);
                workload.run(&format!("drain queue={work}"));
                numbers
            }
            Broker::RabbitMq(_) => {
                let numbers =
                    workload.run(&format!("drain queue={work} bodies=false"))["numbers"].take();
                serde_json::from_value(numbers).unwrap()
            }
            Broker::Kafka => {
                let records = workload.run(&format!("read topic={work}"))["records"].take();
                let records = records.as_array().unwrap();
                let number = |record: &Value| record["value"].as_str().unwrap().parse().unwrap();
                records[self.taken.insert(work, records.len()).unwrap_or(0)..]
                    .iter()
                    .map(number)
                    .collect()
            }
        }
    }

    /// Nothing that an agent made for this site is left on the broker.
    #[track_caller]
    pub fn assert_clean(&mut self) {
        let listed = match &self.broker {
            Broker::Artemis => {
                let bindings =
                    ["calls", "replies"].map(|name| format!("address.{}", self.name(name)));
                json!(bindings.map(|it| {
                    self.workload.run(&format!("manage resource={it} attribute=bindingNames"))
                }))
            }
            Broker::RabbitMq(vhost) => return vhost.wait_until_clean(),
            Broker::Kafka => json!(["topics", "groups"].map(|kind| self.workload.run(kind))),
        };
        let listed = listed.to_string();
        assert!(
            listed.contains(&self.name("calls")) && !listed.contains("brokerscope"),
            "{listed}"
        );
    }
}
