//! The brokers that the manual's commands meet, and the placeholders that stand for them.

use std::cell::OnceCell;

use crate::support::agent::{config, route};
use crate::support::artemis::Artemis;
use crate::support::collector::Collector;
use crate::support::free_port;
use crate::support::kafka::Kafka;
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::workload::Workload;

/// How the flags and variables end whose value is somewhere to connect or listen.
const PLACES: [&str; 10] =
    ["agent", "broker", "listen", "otlp", "endpoint", "url", "urls", "bind", "join", "advertise"];

pub struct Stage {
    workload: Workload,
    /// Its own, since the manual replays from `DLQ`.
    artemis: Artemis,
    vhost: OnceCell<Vhost<'static>>,
    kafka: OnceCell<&'static Kafka>,
    collector: Collector,
}

impl Stage {
    pub fn start() -> Self {
        let artemis = Artemis::start("");
        let mut workload = Workload::on(&artemis);
        workload.run(
            "responder name=pricing queue=pricing.quote mode=hang
             caller name=shop reply=queue:shop.replies
             send caller=shop queue=pricing.quote count=3 correlation=fixed:order-1041
             send caller=shop queue=orders count=3",
        );
        let collector = Collector::start(free_port(), false);
        Self { workload, artemis, vhost: OnceCell::new(), kafka: OnceCell::new(), collector }
    }

    /// Leaves requests waiting in `orders`, and its dead letters in `DLQ`.
    pub fn restock(&mut self) {
        self.workload.run("drain queue=orders\nfill queue=orders count=3");
        self.workload.bury("orders");
        self.workload.run("send caller=shop queue=orders count=3");
    }

    pub fn artemis_config(&self) -> String {
        let routes = route("orders", "1s") + &route("pricing.quote", "1s");
        config(&[self.artemis.url("admin")], &routes)
    }

    fn vhost(&self) -> &Vhost<'static> {
        self.vhost.get_or_init(|| {
            let vhost = Rabbit::shared().vhost("manual");
            vhost.queue("orders", serde_json::json!({}));
            vhost
        })
    }

    fn kafka(&self) -> &Kafka {
        self.kafka.get_or_init(|| {
            Kafka::shared().workload().run("topic name=manual.orders");
            Kafka::shared()
        })
    }

    /// What a URL alone cannot say here: that the other ports are not the usual ones, that the CA is
    /// private, and which topics of the shared cluster are this test's.
    pub fn settings_beside(&self, line: &str) -> Option<String> {
        if line.contains("amqp://") {
            return Some(self.vhost().section("guest"));
        }
        let tls = match line.contains("kafka+ssl://") {
            true => format!("tls = {{ ca_file = {:?} }}\n", self.kafka().nodes.ca()),
            false if line.contains("kafka://") => String::new(),
            false => return None,
        };
        Some(self.kafka().config(&(tls + &route("manual.orders", "30s"))))
    }

    /// Points a line at what the test has started, with `agent` as the agent's host and port. A
    /// line that could reach anything else is refused.
    pub fn aim(&self, line: &str, agent: &str) -> Result<String, String> {
        const BREAKS: [char; 4] = [' ', '=', '"', '\''];
        // Nothing is dialled, so the line is tried just as it is written.
        if line.contains("doctor --offline") && line.matches("brokerscope ").count() == 1 {
            return Ok(line.to_owned());
        }
        let dials = [" run", " doctor", " cleanup"].iter().any(|it| line.contains(it));
        let (mut aimed, mut before) = (String::new(), String::new());
        for piece in line.split_inclusive(BREAKS) {
            let word = piece.trim_end_matches(BREAKS);
            // Grafana is linked to and never called, and the other commands take a broker's name.
            let is_inert = word.is_empty()
                || before.ends_with("grafana_url")
                || (before == "--broker" && !dials);
            match self.stand_in(word, agent) {
                Some(ours) => aimed += &piece.replacen(word, &ours, 1),
                None if is_inert || !leads_elsewhere(&before, word) => aimed += piece,
                None => return Err(format!("the test has nothing to stand in for {word}")),
            }
            if !word.is_empty() {
                before = word.to_lowercase();
            }
        }
        Ok(aimed)
    }

    fn stand_in(&self, word: &str, agent: &str) -> Option<String> {
        let Some((scheme, rest)) = word.split_once("://") else {
            return word.ends_with(":7420").then(|| agent.to_owned());
        };
        let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        Some(match scheme {
            "tcp" => self.artemis.url("admin"),
            "amqp" => {
                format!("amqp://guest:guest@127.0.0.1:{}/manual", self.vhost().rabbit.amqp_port(1))
            }
            "kafka" => self.kafka().url(1),
            "kafka+ssl" => {
                format!("kafka+ssl://admin:admin@localhost:{}", self.kafka().sasl_ssl_port(1))
            }
            "http" if host.ends_with(":7420") => format!("http://{agent}{path}"),
            "http" if host.ends_with(":4318") => format!("{}{path}", self.collector.url),
            _ => return None,
        })
    }
}

fn leads_elsewhere(before: &str, word: &str) -> bool {
    let is_a_setting = before.starts_with("--") || before.contains('_');
    let is_a_place = is_a_setting && PLACES.iter().any(|end| before.ends_with(end));
    let is_another_file = (is_a_setting && before.ends_with("config")) || before == "-c";
    let is_outside = word.trim_start_matches('>').starts_with('/') && !word.ends_with("/dev/null");
    // Any key of the cluster's would open its default port.
    let joins = word.starts_with("BROKERSCOPE_CLUSTER");
    word.contains("://")
        || joins
        || word == "BROKERSCOPE_CONFIG_TOML"
        || is_a_place
        || (is_another_file && word != "brokerscope.toml")
        || is_outside
}
