use std::sync::OnceLock;

use super::agent::Agent;
use super::free_port;
use super::nodes::Nodes;
use super::workload::Workload;

/// One node, or three. Their numbers are their broker ids.
pub struct Kafka {
    pub nodes: Nodes,
    port: u16,
    tuned: bool,
}

impl Kafka {
    /// Tests keep apart on it by the names of their topics.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Kafka> = OnceLock::new();
        SHARED.get_or_init(|| Self::start("shared", "--secure"))
    }

    /// The oldest supported release.
    pub fn shared_3_9() -> &'static Self {
        static SHARED: OnceLock<Kafka> = OnceLock::new();
        SHARED.get_or_init(|| Self::start("shared-3.9", "--version 3.9 --secure"))
    }

    pub fn start(name: &str, options: &str) -> Self {
        let port = free_ports();
        let nodes = Nodes::start("kafka", name, port, options);
        Self { nodes, port, tuned: options.contains("--tuned") }
    }

    pub fn port(&self, node: u16) -> u16 {
        self.port + node - 1
    }

    pub fn sasl_ssl_port(&self, node: u16) -> u16 {
        self.port(node) + 3
    }

    /// A lone node's listener that requires a client certificate.
    pub fn ssl_port(&self) -> u16 {
        self.sasl_ssl_port(2)
    }

    pub fn sasl_plaintext_port(&self, node: u16) -> u16 {
        self.port(node) + 6
    }

    pub fn url(&self, node: u16) -> String {
        format!("kafka://127.0.0.1:{}", self.port(node))
    }

    pub fn urls(&self) -> Vec<String> {
        (1..=self.nodes.count).map(|node| self.url(node)).collect()
    }

    /// A broker section for the plain listeners.
    pub fn config(&self, rest: &str) -> String {
        format!(
            "[[broker]]\nkind = 'kafka'\nurls = {:?}\nsample_interval = '500ms'\n{rest}",
            self.urls()
        )
    }

    #[track_caller]
    pub fn agent(&self, rest: &str) -> Agent {
        Agent::with_config(&self.config(rest)).with_status("OBSERVING")
    }

    pub fn workload(&self) -> Workload {
        let place = [("port", self.port.to_string()), ("nodes", self.nodes.count.to_string())];
        Workload::start("kafka-workload", self.tuned.then_some("--tuned").as_slice(), &place)
    }
}

/// The first of twelve in a row.
fn free_ports() -> u16 {
    loop {
        let first = free_port();
        if (1..12).all(|offset| free_port() == first + offset) {
            return first;
        }
    }
}
