//! Dead letters that were sent over AMQP 1.0, whose parts AMQP 0-9-1 does not all show.

use fe2o3_amqp::connection::ConnectionHandle;
use fe2o3_amqp::sasl_profile::SaslProfile;
use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::types::messaging::{ApplicationProperties, Body, Data, Message, Properties};
use fe2o3_amqp::types::primitives::{Timestamp, Uuid, Value};
use fe2o3_amqp::{Connection, Receiver, Sender, Session};
use serde_json::json;
use tokio::runtime::Runtime;

use super::{bury, mortal, replay, work_and_graves};
use crate::support::agent::outcome;
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::workload::Workload;
use crate::support::{assert_says, until};

type Letter = Message<Body<Value>>;

struct Application {
    session: SessionHandle<()>,
    connection: ConnectionHandle<()>,
    runtime: Runtime,
}

impl Application {
    fn connect(vhost: &Vhost) -> Self {
        let runtime = Runtime::new().unwrap();
        let hostname = format!("vhost:{}", vhost.name);
        let (connection, session) = runtime.block_on(async {
            let address = ("127.0.0.1", vhost.rabbit.amqp_port(1));
            let stream = tokio::net::TcpStream::connect(address).await.unwrap();
            let login = SaslProfile::Plain { username: "guest".into(), password: "guest".into() };
            let builder = Connection::builder().container_id("shop").hostname(&*hostname);
            let mut connection =
                builder.sasl_profile(login).open_with_stream(stream).await.unwrap();
            let session = Session::begin(&mut connection).await.unwrap();
            (connection, session)
        });
        Self { session, connection, runtime }
    }

    /// Sends the messages to `work`, where they are rejected.
    fn bury(&mut self, workload: &mut Workload, messages: Vec<Letter>) {
        let (count, before) = (messages.len() as u64, workload.counter("graves", "ready"));
        self.runtime.block_on(async {
            let mut sender = Sender::attach(&mut self.session, "s", "/queues/work").await.unwrap();
            for message in messages {
                assert!(sender.send(message).await.unwrap().is_accepted());
            }
            sender.close().await.unwrap();
        });
        workload.run(&format!("reject queue=work count={count}"));
        workload.wait_for_queue("graves", "ready", before + count);
    }

    fn receive(&mut self, queue: &str, count: usize) -> Vec<Letter> {
        self.runtime.block_on(async {
            let address = format!("/queues/{queue}");
            let mut receiver = Receiver::attach(&mut self.session, "r", &address).await.unwrap();
            let mut messages = Vec::new();
            for _ in 0..count {
                let delivery = receiver.recv::<Body<Value>>().await.unwrap();
                receiver.accept(&delivery).await.unwrap();
                messages.push(delivery.into_message());
            }
            receiver.close().await.unwrap();
            messages
        })
    }

    fn leave(mut self) {
        self.runtime.block_on(self.connection.close()).unwrap();
    }
}

fn bytes(text: &str, properties: Properties) -> Letter {
    let body = Body::Data(vec![Data(text.as_bytes().to_vec().into())].into());
    Message::builder().properties(properties).body(body).build()
}

fn text_with_subject() -> Letter {
    let properties = Properties::builder().subject("order.made").build();
    Message::builder().properties(properties).body(Body::from(Value::from("text"))).build()
}

fn bare(messages: &[Letter]) -> Vec<String> {
    let bare = |it: &Letter| {
        let application = it.application_properties.as_ref().filter(|all| !all.is_empty());
        format!("{:?} {application:?} {:?}", it.properties, it.body)
    };
    messages.iter().map(bare).collect()
}

#[test]
fn a_message_that_a_copy_would_change_is_left_alone_and_any_other_is_replayed() {
    for kind in ["classic", "quorum"] {
        let vhost = Rabbit::shared().vhost(&format!("amqp10-{kind}"));
        let (agent, mut workload) = (vhost.agent(""), work_and_graves(&vhost, kind));
        let with = Properties::builder;
        let counted = ApplicationProperties::builder().insert("count", 7_u64).build();
        let changed = vec![
            bytes("a", with().subject("order.made").build()),
            bytes("b", with().to("/queues/work").message_id(Uuid::from([7; 16])).build()),
            bytes("c", with().reply_to("/exchanges/replies/shop").build()),
            bytes("d", with().creation_time(Timestamp::from(1_700_000_000_123)).build()),
            bytes("e", with().correlation_id(5_u64).build()),
            Message { application_properties: Some(counted), ..bytes("f", with().build()) },
            text_with_subject(),
        ];
        let id = Uuid::from([9; 16]);
        let kept = vec![bytes("g", with().message_id(id).reply_to("/queues/a%20b").build())];
        let mut application = Application::connect(&vhost);
        application.bury(&mut workload, kept.clone());
        application.bury(&mut workload, changed);
        application.leave();
        bury(&mut workload, "work", 3, "");

        let job = agent.preview(json!({"action": "replay", "queue": "graves"}));
        assert_eq!(outcome(&job), "PLANNED 0/7/0 of 11");
        assert_says(&job, &["AMQP 1.0 shovel"]);
        assert_eq!(outcome(&agent.run_job(&job)), "DONE 4/7/0 of 11");
        let job = agent.run_job(&agent.preview(json!({"action": "purge", "queue": "graves"})));
        assert_eq!(outcome(&job), "FAILED 0/7/0 of 7");
        assert_eq!(workload.counter("graves", "ready"), 7);
        assert_eq!(bare(&Application::connect(&vhost).receive("work", 1)), bare(&kept));
    }
}

#[test]
fn a_queue_with_a_delivery_limit_is_refused_while_its_messages_may_be_for_amqp_1_0_clients() {
    let vhost = Rabbit::shared().vhost("amqp10-clients");
    vhost.queue("graves", json!({"x-queue-type": "quorum"}));
    mortal(&vhost, "work", json!({}));
    let (agent, mut workload) = (vhost.agent(""), vhost.workload());
    let mut application = Application::connect(&vhost);
    let sent = vec![bytes("a", Properties::builder().subject("order.made").build())];
    application.bury(&mut workload, sent);

    let preview = || agent.post("jobs?dryRun=true", json!({"action": "purge", "queue": "graves"}));
    let refusal = until(preview, |(status, _)| *status != 200).1;
    assert_says(refusal, &["AMQP 1.0", "delivery-limit"]);
    // This consumer could never see the subject.
    workload.run("responder name=old queue=work");
    until(preview, |(status, _)| *status == 200);
    assert_eq!(workload.counter("graves", "ready"), 1);
}

#[test]
fn a_job_from_the_head_leaves_a_message_that_it_sees_to_come_from_amqp_1_0() {
    let vhost = Rabbit::shared().vhost("amqp10-head");
    vhost.queue("graves", json!({"x-queue-type": "quorum"}));
    mortal(&vhost, "work", json!({}));
    let (agent, mut workload) = (vhost.agent(""), vhost.workload());
    let mut application = Application::connect(&vhost);
    for from in [0, 3] {
        bury(&mut workload, "work", 3, &format!("from={from}"));
        application.bury(&mut workload, vec![text_with_subject()]);
    }
    application.leave();

    let preview = || agent.post("jobs?dryRun=true", json!({"action": "replay", "queue": "graves"}));
    until(preview, |(status, _)| *status == 200);
    let job = replay(&agent, json!({}));
    assert_eq!(outcome(&job), "DONE 6/2/0 of 8");
    workload.wait_for_queue("graves", "ready", 2);
    assert!(vhost.rabbit.get("queues/amqp10-head/brokerscope.holding.graves").is_null());
    assert_eq!(super::drain(&mut workload, "work"), [0, 1, 2, 3, 4, 5]);
}
