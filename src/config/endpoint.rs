//! The protocols that a broker URL can name, and where a node listens.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Core,
    Amqp,
    Stream,
    Kafka,
}

impl Protocol {
    /// Returns the protocol that a scheme names, and whether the scheme asks for TLS.
    pub fn of_scheme(scheme: &str) -> Option<(Self, bool)> {
        Some(match scheme.to_ascii_lowercase().as_str() {
            "tcp" => (Self::Core, false),
            "ssl" | "tls" | "tcp+ssl" | "tcp+tls" => (Self::Core, true),
            "amqp" => (Self::Amqp, false),
            "amqps" => (Self::Amqp, true),
            "rabbitmq-stream" => (Self::Stream, false),
            "rabbitmq-stream+tls" => (Self::Stream, true),
            "kafka" | "plaintext" | "sasl_plaintext" => (Self::Kafka, false),
            "kafka+ssl" | "kafka+tls" | "kafkas" | "sasl_ssl" => (Self::Kafka, true),
            _ => return None,
        })
    }

    pub fn default_port(self, uses_tls: bool) -> u16 {
        match self {
            Self::Core => 61616,
            Self::Amqp => 5672 - u16::from(uses_tls),
            Self::Kafka => 9092,
            Self::Stream => 5552 - u16::from(uses_tls),
        }
    }

    pub fn example(self) -> &'static str {
        match self {
            Self::Core => "tcp://user:password@host:61616",
            Self::Amqp => "amqp://user:password@host:5672/vhost",
            Self::Kafka => "kafka://host:9092",
            Self::Stream => "rabbitmq-stream://host:5552",
        }
    }
}

/// Where a node listens. It holds no secret, so it may be shown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
    pub uses_tls: bool,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        if host.contains(':') {
            write!(formatter, "[{host}]:{port}")
        } else {
            write!(formatter, "{host}:{port}")
        }
    }
}
