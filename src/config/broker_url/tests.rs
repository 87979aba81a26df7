use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn nodes(text: &str) -> Result<Vec<Parsed>> {
    parse(text, protocol_of(text).unwrap_or(Protocol::Core))
}

/// Each node as `user password host:port tls path`, with only the parts that it has.
fn read(text: &str) -> String {
    let describe = |Parsed { endpoint, login, path }| {
        let password = login.password.map(|it| it.expose().to_owned());
        let tls = endpoint.uses_tls.then(|| "tls".to_owned());
        let parts = [login.user, password, Some(endpoint.to_string()), tls, path];
        Vec::from_iter(parts.into_iter().flatten()).join(" ")
    };
    match nodes(text) {
        Ok(nodes) => Vec::from_iter(nodes.into_iter().map(describe)).join(" | "),
        Err(error) => error.to_string(),
    }
}

#[test]
fn each_form_names_the_hosts_that_were_typed() {
    for (text, expected) in [
        ("a", "a:61616"),
        ("tcp://u:p@a:1/", "u p a:1"),
        ("tcp://me@corp.example:p@ss@a", "me@corp.example p@ss a:61616"),
        ("tcp://u:12/3 4,x;y#(z)@[::1]:1", "u 12/3 4,x;y#(z) [::1]:1"),
        ("tcp://u:pass?word=1@a", "u pass?word=1 a:61616"),
        ("tcp+tls://my_broker.local:2", "my_broker.local:2 tls"),
        ("tcp://a:1?sslEnabled=TRUE;clientID=svc%40prod", "a:1 tls"),
        ("tcp://a:1?user=me@corp&password=p@q", "me@corp p@q a:1"),
        ("tcp://u:p@a tcp://v:q@b", "u p a:61616 | v q b:61616"),
        ("failover:(tcp://a:1,tcp://b:1)", "a:1 | b:1"),
        ("(tcp://a:1,tcp://b:1)?sslEnabled=true&trustStorePassword=ENC(abc)", "a:1 tls | b:1 tls"),
        ("(tcp://a?x=ENC(1),tcp://b?x=ENC(2))?password=p)q@r)", "p)q@r) a:61616 | p)q@r) b:61616"),
        ("(tcp://u:p)?q@a,tcp://b)", "u p)?q a:61616 | b:61616"),
        ("amqps://u:1a/b+c=@a/team%40prod?heartbeat=5", "u 1a/b+c= a:5671 tls team@prod"),
        ("amqp://a?ssl=1", "a:5671 tls"),
        ("amqp://u:p@a:1/shop;amqp://v:q@b:1/shop", "u p a:1 shop | v q b:1 shop"),
        ("amqp://u:p@a:1,b:1/shop", "u p a:1 shop | u p b:1 shop"),
        ("failover:(amqp://a:1,amqp://b:1)?failover.maxReconnectAttempts=2", "a:1 | b:1"),
        ("rabbitmq-stream+tls://a", "a:5551 tls"),
        ("kafka+ssl://u:p@a:1, b:1", "u p a:1 tls | u p b:1 tls"),
        ("kafka://u:p@a:1,b:1?security.protocol=SASL_SSL", "u p a:1 tls | u p b:1 tls"),
    ] {
        assert_eq!(read(text), expected, "{text}");
    }
}

#[test]
fn a_url_that_can_be_read_as_two_hosts_is_refused() {
    for text in [
        "tcp://u:p@a:1?sslEnabled=true&trustStorePassword=hun@ter2",
        "tcp://a:1?sslEnabled=true;trustStorePassword=hun@ter2",
        "tcp://a:616l6?trustStorePassword=hun@ter2",
        "tcp://u:p@a?clientID=svc@prod",
        "tcp://a:1?jms.userName=me@corp&jms.password=hunter2",
        "tcp://u:p@a:1/orders@prod",
        "tcp://u:hunter2@a:1,u:hunter2@b:1",
        "amqp://u:p@a:5672/team@prod",
        "amqp://u:hun@ter/2@a",
        "amqp://u:hun@ter/2@",
        "amqp://u:123/hunter2@a",
        "kafka://u:hunter2@a,u:hunter2@b",
        "(tcp://a?x=1)?y=2,tcp://b)",
    ] {
        let error = read(text);
        assert!(error.contains("can be read as") && !error.contains("ter2"), "{text}: {error}");
    }
}

#[test]
fn another_refusal_names_its_cause_and_no_part_of_the_url() {
    for (text, cause) in [
        ("", "the host name is missing"),
        ("tcp://u:hunter2", "the port is not a number"),
        ("tcp://u:hunter2@", "the host name is missing"),
        ("tcp://a&hunter2", "the host name is missing or malformed"),
        ("tcp://u:p,hunter://x@a", "the port is not a number"),
        ("tcp://u:1,hunter://x@a", "unknown scheme"),
        ("tcp://a/hunter2", "has no path"),
        ("a:9092,b:9092", "kafka://a:9092,b:9092 for Kafka"),
        ("(tcp://u:hunter2@a,tcp://b", "no closing bracket"),
        ("ssl://a?sslEnabled=false", "an option turns it off"),
        ("tcp://a?sslEnabled=hunter2", "true or false"),
        ("kafka://a?security.protocol=hunter2", "SASL_SSL"),
    ] {
        let error = read(text);
        assert!(error.contains(cause) && !error.contains("hunter"), "{text}: {error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2_000, ..Default::default() })]

    #[test]
    fn no_password_or_option_changes_the_host(
        scheme in "tcp|amqp|kafka",
        password in "[a1@:/?=&,;)# ]{1,10}",
        option in "[a1@:/?=&,;)#]{0,6}",
    ) {
        let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let expected = format!("u {password} host:7");
        let encoded = format!("{scheme}://u:{}@host:7?x={}", encode(&password), encode(&option));
        prop_assert_eq!(read(&encoded), &*expected);
        let raw = format!("{scheme}://u:{password}@host:7?x={option}");
        prop_assert!(nodes(&raw).is_err() || read(&raw) == expected, "{raw}: {}", read(&raw));
    }
}
