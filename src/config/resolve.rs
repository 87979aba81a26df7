//! Applies defaults and flags to the file's keys, and checks that the result makes sense.

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::conventions::{self, Conventions};
use super::endpoint::Protocol;
use super::error::{Key, invalid, require};
use super::values::check_path;
use super::{
    AgentConfig, BrokerConfig, BrokerKind, Config, DEFAULT_LISTEN, Environment, NodeConfig,
    Overrides, Secret, Tokens, broker_url, cluster, console, file, kafka, nodes, otlp, rabbitmq,
    routes, serving,
};
use crate::model::TimeDelta;
use crate::model::conventions::Interpreter;
use crate::model::flow::Capture;
use crate::model::glob::Glob;

const SMALLEST_DATABASE: u64 = 1 << 20;
const SHORTEST_SAMPLE_INTERVAL: TimeDelta = TimeDelta::millis(50);
const LONGEST_SAMPLE_INTERVAL: TimeDelta = TimeDelta::minutes(1);

pub fn resolve(
    mut file: file::File,
    overrides: &Overrides,
    environment: Environment,
) -> Result<Config> {
    if !overrides.broker_urls.is_empty() {
        ensure!(
            file.broker.len() <= 1,
            "--broker cannot tell which of the file's brokers it means: put the URL in the file"
        );
        file.broker.resize_with(1, Default::default);
        file.broker[0].urls.0.clone_from(&overrides.broker_urls);
    }
    ensure!(
        !file.broker.is_empty(),
        "no broker is given: pass --broker tcp://user:password@host:61616 for Artemis, amqp://user:password@host for RabbitMQ or kafka://host:9092 for Kafka, or --config with a [[broker]] section"
    );
    let management_rate = NonZeroU32::new(file.safety.management_rate.map_or(20, |rate| rate.0))
        .ok_or_else(|| {
            invalid!("safety.management_rate", "0 would allow no call at all: give 1 or more")
        })?;

    let conventions = conventions::resolve(file.convention)?;
    let mut brokers: Vec<BrokerConfig> = Vec::new();
    let sections = file.broker.into_iter().enumerate().flat_map(|(index, section)| {
        let name = name_of(&section).to_owned();
        rabbitmq::split_by_vhost(section, &name).into_iter().map(move |section| (index, section))
    });
    for (index, mut section) in sections {
        let has_vhosts = !section.vhosts.0.is_empty();
        section.capture = overrides.capture.clone().or(section.capture);
        let broker = broker(section, management_rate, &conventions).map_err(|mut error| {
            if let Some(Key(path)) = error.downcast_mut() {
                *path = match path.as_str() {
                    "urls" if !overrides.broker_urls.is_empty() => "--broker".to_owned(),
                    "capture" if overrides.capture.is_some() => "--capture".to_owned(),
                    _ => format!("broker[{index}].{path}"),
                };
            }
            error
        })?;
        require!(
            brokers.iter().all(|other| other.name != broker.name),
            format!("broker[{index}].name"),
            "two brokers are called {:?}: give each its own `name`{}",
            broker.name,
            if has_vhosts { ", and list each of `vhosts` once" } else { "" }
        );
        brokers.push(broker);
    }

    let otlp = otlp::resolve(file.otlp, overrides.otlp.as_deref(), environment)?;
    Ok(Config {
        agent: agent(file.agent, overrides, environment)?,
        otlp,
        console: console::resolve(file.console)?,
        brokers,
        cluster: file.cluster.map(cluster::resolve).transpose()?,
        bulk_cap: file.safety.bulk_cap.map_or(1_000, |cap| cap.0.into()),
        max_archive_size: file.safety.max_archive_size.map_or(1 << 30, |size| size.0),
    })
}

fn agent(
    section: file::Agent,
    overrides: &Overrides,
    environment: Environment,
) -> Result<AgentConfig> {
    let serving = serving::resolve(&section, overrides)?;
    let listen = serving.listen;
    let database = database_path(&section, overrides)?;
    let token = |given: Option<Secret>, key: &str, variable: &str| {
        let token = given
            .or_else(|| environment(variable).filter(|text| !text.is_empty()).map(Secret::new));
        let token = token.map(|token| Secret::new(token.expose().trim()));
        let is_usable = |token: &Secret| {
            !token.expose().is_empty() && token.expose().bytes().all(|byte| byte.is_ascii_graphic())
        };
        require!(
            token.as_ref().is_none_or(is_usable),
            format!("agent.{key}"),
            "a token must be ASCII text with no spaces, and not empty"
        );
        Ok(token)
    };
    let admin_token = token(section.admin_token, "admin_token", "BROKERSCOPE_ADMIN_TOKEN")?;
    let token = token(section.token, "token", "BROKERSCOPE_TOKEN")?;
    require!(
        listen.ip().is_loopback() || token.is_some() || admin_token.is_some(),
        "agent.listen",
        "{listen} can be reached from other machines, so it needs a token: set \
         BROKERSCOPE_TOKEN or agent.token, or listen on {DEFAULT_LISTEN}"
    );

    let max_database_size = section.max_database_size.map_or(1 << 30, |size| size.0);
    require!(
        max_database_size >= SMALLEST_DATABASE,
        "agent.max_database_size",
        "{max_database_size} bytes is too small: give \"1MiB\" or more"
    );
    let name = section.name.map(|name| name.trim().to_owned()).filter(|name| !name.is_empty());
    Ok(AgentConfig {
        name: name.unwrap_or_else(|| gethostname::gethostname().to_string_lossy().into_owned()),
        serving,
        database,
        retention: section
            .retention
            .map_or(TimeDelta::minutes(7 * 24 * 60), |retention| retention.0),
        max_database_size,
        tokens: Tokens { reader: token, admin: admin_token }.into(),
    })
}

pub fn database_path(section: &file::Agent, overrides: &Overrides) -> Result<PathBuf> {
    let database = overrides
        .database
        .clone()
        .or(section.database.clone())
        .unwrap_or_else(|| "brokerscope.db".into());
    check_path("agent.database", Some(&database))?;
    require!(
        database.file_name().is_some(),
        "agent.database",
        "this must be the path of a file, such as brokerscope.db"
    );
    Ok(database)
}

fn name_of(section: &file::Broker) -> &str {
    section.name.as_deref().unwrap_or("main").trim()
}

/// Resolves one `[[broker]]` section. Each error carries its [`Key`], relative to the section.
fn broker(
    section: file::Broker,
    management_rate: NonZeroU32,
    conventions: &Conventions,
) -> Result<BrokerConfig> {
    let word = |text: &Option<String>| text.as_ref().map(|text| text.trim().to_lowercase());
    let protocol = match word(&section.kind).as_deref() {
        None => {
            let named = section.urls.0.first().and_then(|url| broker_url::protocol_of(url));
            named.unwrap_or(Protocol::Core)
        }
        Some("artemis") => Protocol::Core,
        Some("rabbitmq") => Protocol::Amqp,
        Some("kafka") => Protocol::Kafka,
        Some(other) => {
            return Err(invalid!(
                "kind",
                "{other:?} is not supported by this version: use \"artemis\", \"rabbitmq\" or \"kafka\""
            ));
        }
    };
    let capture = match word(&section.capture).as_deref() {
        None | Some("sample") => Capture::Sample,
        Some("tap") => Capture::Tap,
        Some("wire") if protocol == Protocol::Kafka => {
            return Err(invalid!(
                "capture",
                "Kafka's records are all read from its topics, so it needs no \"wire\": leave this out"
            ));
        }
        Some("wire") => Capture::Wire,
        Some(other) => {
            return Err(invalid!(
                "capture",
                "{other:?} is not a mode: use \"sample\", \"wire\" or \"tap\""
            ));
        }
    };
    let name = name_of(&section).to_owned();
    require!(
        !name.is_empty() && !name.contains('/'),
        "name",
        "this must not be empty or hold a slash, as it is part of URLs"
    );
    let sample_interval =
        section.sample_interval.map_or(TimeDelta::seconds(1), |interval| interval.0);
    require!(
        (SHORTEST_SAMPLE_INTERVAL..=LONGEST_SAMPLE_INTERVAL).contains(&sample_interval),
        "sample_interval",
        "give a duration from 50ms to 1m"
    );

    nodes::refuse_foreign_keys(&section, protocol)?;
    let mut tap_for = section.tap_for.map(|length| length.0);
    let (kind, nodes, uses_tls) = if protocol == Protocol::Core {
        let nodes = nodes::artemis(&section)?;
        let uses_tls = nodes.iter().any(NodeConfig::uses_tls);
        (BrokerKind::Artemis, nodes, uses_tls)
    } else if protocol == Protocol::Kafka {
        let cluster = kafka::resolve(&section)?;
        let nodes = cluster.nodes[..1].to_vec();
        let uses_tls = cluster.uses_tls();
        (BrokerKind::Kafka(cluster.into()), nodes, uses_tls)
    } else {
        let cluster = rabbitmq::resolve(&section)?;
        tap_for.get_or_insert(rabbitmq::DEFAULT_TAP);
        let nodes = cluster.nodes[..1].to_vec();
        let uses_tls = cluster.uses_tls();
        (BrokerKind::RabbitMq(cluster.into()), nodes, uses_tls)
    };
    require!(
        uses_tls || section.tls.is_none(),
        "tls",
        "no URL uses TLS, so this would be ignored: write them as ssl://host:port, amqps://host for RabbitMQ or kafka+ssl://host:port for Kafka"
    );
    let tls = section.tls.unwrap_or_default();
    check_path("tls.ca_file", tls.ca_file.as_deref())?;
    check_path("tls.cert_file", tls.cert_file.as_deref())?;
    check_path("tls.key_file", tls.key_file.as_deref())?;

    let discover = section.discover.map(|flag| flag.0);
    let mut routes = routes::resolve(section.route, discover, conventions, kind.for_conventions())?;
    routes.ignored = section.ignore.0.iter().map(|pattern| Glob::new(pattern.trim())).collect();
    let dead_letter_conventions = conventions.for_dead_letters(kind.for_conventions());
    Ok(BrokerConfig {
        name: name.into(),
        kind,
        nodes,
        tls,
        capture,
        tap_for,
        tap_temporary_queues: section.tap_temporary_queues.map(|flag| flag.0),
        sample_interval,
        management_rate,
        interpreter: Interpreter::new(&routes),
        routes: routes.into(),
        dead_letter_queues: section.dlq.into_iter().map(|dlq| dlq.queue).collect(),
        dead_letter_conventions,
    })
}
