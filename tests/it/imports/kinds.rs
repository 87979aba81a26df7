//! Only adapters and the configuration know the kinds of broker. All other code goes by a
//! `SourceProfile` or by `QueueSemantics`.

use fancy_regex::Regex;

use super::sources;

/// Codecs and conventions are named for the protocols and frameworks that they read.
const MAY_NAME_PRODUCTS: [&str; 2] = ["protocols/", "model/conventions/"];
/// Values of the API's JSON, which only adapters set.
const DECLARATIONS: [&str; 2] = [
    "Transport { Core, Jolokia, Amqp, Stream, Kafka }",
    "LayoutSource { StreamProtocol, Management, Kafka }",
];

/// Each way in which `code` asks which broker it is. Text for people may name a broker.
fn questions(code: &str, may_name_products: bool) -> Vec<String> {
    let find = |pattern: &str, text: &str| {
        let regex = Regex::new(pattern).unwrap();
        Vec::from_iter(regex.find_iter(text).map(|found| found.unwrap().as_str().to_owned()))
    };
    let code = DECLARATIONS.iter().fold(code.to_owned(), |code, line| code.replace(line, ""));
    let strings = Regex::new(r#"'\\?"'|"(\\[\s\S]|[^"\\])*""#).unwrap();
    let bare = strings.replace_all(&code, "\"\"");

    let mut found = find(r"\bBrokerKind\b|discriminant\(", &bare);
    // A capability that only one kind has, or a flag that only one kind sets, is the kind again.
    found.extend(find(r"node\s*\.(browser|log|notifications)\s*\.is_(some|none)\(", &bare));
    found.extend(find(r"\b(tap_cost|read_cost)(\(\))?\s*\.is_(some|none)\(", &bare));
    found.extend(find(r"\b((is|reads)(_from)?_log(ged)?|is_total|lacks_totals)\b", &bare));
    // The kind's name may be shown, but not compared.
    found.extend(find(
        r"(config|broker)\.kind(\.to_string\(\))?\s*([=!]=|\.(?!to_string|messaging_system))|match \S*(config|broker)\.kind",
        &bare,
    ));
    if !may_name_products {
        found.extend(find(r#"(?i)"(artemis|activemq|rabbitmq|kafka)""#, &code));
        found.extend(find(
            r"\w*([Aa]rtemis|[Rr]abbit|[Kk]afka|[Jj]olokia|ARTEMIS|RABBIT|KAFKA)\w*",
            &bare,
        ));
    }
    found
}

#[test]
fn only_adapters_and_the_configuration_know_the_kinds_of_broker() {
    let mut faults = Vec::new();
    for (module, path, code) in sources() {
        if module != "brokers" && module != "config" {
            let may_name_products = MAY_NAME_PRODUCTS.iter().any(|it| path.starts_with(it));
            faults.extend(
                questions(&code, may_name_products).iter().map(|it| format!("{path} has {it}")),
            );
        }
    }
    assert_eq!(faults, [""; 0]);
}

#[test]
fn no_adapter_uses_another() {
    let kinds = ["artemis", "rabbitmq", "kafka"];
    for (_, path, code) in
        sources().into_iter().filter(|it| it.0 == "brokers" && it.1 != "brokers/mod")
    {
        for kind in kinds.iter().filter(|kind| !path.starts_with(&format!("brokers/{kind}/"))) {
            assert!(!code.contains(&format!("{kind}::")), "{path} uses {kind}");
        }
    }
}

#[test]
fn a_question_is_found_under_each_of_its_names() {
    for code in [
        "matches!(kind, BrokerKind::Artemis)",
        "topology.source == Some(LayoutSource::Kafka)",
        "if self.is_kafka() {}",
        r#"name == "RabbitMQ""#,
        "broker.config.kind == other",
        "broker.kind.starts_with('k')",
        "node.browser.is_some()",
        "self.tap_cost.is_none()",
        "config.reads_log()",
    ] {
        assert_ne!(questions(code, false), [""; 0], "{code}");
    }
    assert_eq!(questions(r#"note("on Kafka, a topic"); profile.is_resumable()"#, false), [""; 0]);
}
