//! An AMQP 1.0 application that is not written to JMS, and so can send what Core has no form for.

use fe2o3_amqp::connection::ConnectionHandle;
use fe2o3_amqp::sasl_profile::SaslProfile;
use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::types::messaging::{Body, Message, Source, Target};
use fe2o3_amqp::types::primitives::{Symbol, Value};
use fe2o3_amqp::{Connection, Receiver, Sender, Session};
use tokio::runtime::Runtime;

use super::PATIENCE;
use super::artemis::Artemis;

pub type AmqpMessage = Message<Body<Value>>;

pub struct Amqp {
    runtime: Runtime,
    connection: ConnectionHandle<()>,
    session: SessionHandle<()>,
}

impl Amqp {
    pub fn connect(broker: &Artemis) -> Self {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        let (connection, session) = runtime.block_on(async {
            let login = SaslProfile::Plain { username: "admin".into(), password: "admin".into() };
            let builder = Connection::builder().container_id(uuid::Uuid::new_v4().to_string());
            let url = format!("amqp://127.0.0.1:{}", broker.port);
            let mut connection = builder.sasl_profile(login).open(url.as_str()).await.unwrap();
            let session = Session::begin(&mut connection).await.unwrap();
            (connection, session)
        });
        Self { runtime, connection, session }
    }

    /// Makes the queue if it is missing.
    pub fn send(&mut self, queue: &str, messages: impl IntoIterator<Item = AmqpMessage>) {
        self.runtime.block_on(async {
            let target = Target::builder().address(queue).capabilities(vec![Symbol::from("queue")]);
            let builder = Sender::builder().name("sender").target(target.build());
            let mut sender = builder.attach(&mut self.session).await.unwrap();
            let mut outcomes = Vec::new();
            for message in messages {
                outcomes.push(sender.send_batchable(message).await.unwrap());
            }
            for outcome in outcomes {
                assert!(outcome.await.unwrap().is_accepted());
            }
            sender.close().await.unwrap();
        });
    }

    /// Consumes this many messages.
    pub fn receive(&mut self, queue: &str, count: usize) -> Vec<AmqpMessage> {
        self.runtime.block_on(async {
            let source = Source::builder().address(queue).capabilities(vec![Symbol::from("queue")]);
            let builder = Receiver::builder().name("receiver").source(source.build());
            let mut receiver = builder.attach(&mut self.session).await.unwrap();
            let mut messages = Vec::new();
            for _ in 0..count {
                let delivery = tokio::time::timeout(PATIENCE, receiver.recv::<Body<Value>>()).await;
                let delivery = delivery.unwrap().unwrap();
                receiver.accept(&delivery).await.unwrap();
                messages.push(delivery.into_message());
            }
            receiver.close().await.unwrap();
            messages
        })
    }
}

impl Drop for Amqp {
    fn drop(&mut self) {
        self.runtime.block_on(async {
            let _ = self.session.end().await;
            let _ = self.connection.close().await;
        });
    }
}
