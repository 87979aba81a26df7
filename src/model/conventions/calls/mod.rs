//! Conventions for calls: where a framework puts a call's ids, addresses, operation and outcome.
//!
//! A convention is data. Each built-in one is a file in `built_in/`, with the same keys as a
//! `[[convention]]` section of the configuration. `definition` has those keys, `field` and
//! `condition` the terms that they are written in, and `reader` evaluates them on a message.

mod condition;
mod convention;
mod definition;
mod field;
mod one_or_many;
mod reader;
#[cfg(test)]
mod tests;

use std::sync::{Arc, LazyLock};

pub use self::convention::Convention;
pub use self::definition::{Definition, ReplyKeys, RequestKeys};
pub use self::one_or_many::OneOrMany;
pub(super) use self::reader::{Context, Reader};

/// The first convention that recognises a request applies, so the most specific come first.
const BUILT_IN: [&str; 17] = [
    include_str!("built_in/celery.toml"),
    include_str!("built_in/oslo_messaging.toml"),
    include_str!("built_in/nameko.toml"),
    include_str!("built_in/aio_pika.toml"),
    include_str!("built_in/faststream_rabbitmq.toml"),
    include_str!("built_in/nestjs_rabbitmq.toml"),
    include_str!("built_in/n_service_bus.toml"),
    include_str!("built_in/mass_transit.toml"),
    include_str!("built_in/rebus.toml"),
    include_str!("built_in/easy_net_q.toml"),
    include_str!("built_in/spring_amqp.toml"),
    include_str!("built_in/nestjs_kafka.toml"),
    include_str!("built_in/spring_kafka.toml"),
    include_str!("built_in/quarkus.toml"),
    include_str!("built_in/faststream_kafka.toml"),
    include_str!("built_in/camel.toml"),
    include_str!("built_in/mqtt.toml"),
];

pub fn built_in() -> &'static [Arc<Convention>] {
    static PARSED: LazyLock<Vec<Arc<Convention>>> = LazyLock::new(|| {
        let parse = |text| {
            let definition = toml::from_str(text).expect("a built-in convention has valid keys");
            Arc::new(Convention::new(definition).expect("a built-in convention is consistent"))
        };
        BUILT_IN.into_iter().map(parse).collect()
    });
    &PARSED
}
