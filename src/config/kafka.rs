//! The keys of a broker section that describe a Kafka cluster.

use anyhow::{Context, Result};
use strum::VariantNames;

use super::endpoint::{Endpoint, Protocol};
use super::error::{invalid, key, require};
use super::{Live, Login, LoginMethod, NodeConfig, TokenSource, file, nodes, oauth};
use crate::model::TimeDelta;

const DEFAULT_LOOKBACK: TimeDelta = TimeDelta::minutes(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, VariantNames)]
pub enum Mechanism {
    #[strum(to_string = "SCRAM-SHA-512")]
    ScramSha512,
    #[strum(to_string = "SCRAM-SHA-256")]
    ScramSha256,
    #[strum(to_string = "PLAIN")]
    Plain,
    #[strum(to_string = "OAUTHBEARER")]
    OAuthBearer,
    /// Named as for Java clients. On the wire it is OAUTHBEARER, which MSK takes on the same port.
    #[strum(to_string = "AWS_MSK_IAM")]
    MskIam,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KafkaConfig {
    /// The bootstrap servers. Any one of them is enough to reach the cluster.
    pub nodes: Vec<NodeConfig>,
    pub sasl: Option<Sasl>,
    /// How far back a topic is read when it is first followed.
    pub lookback: TimeDelta,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sasl {
    pub mechanism: Mechanism,
    pub login: Live<Login>,
    /// Present for the mechanisms that take a token.
    pub tokens: Option<Live<TokenSource>>,
    /// The SASL extensions that are sent with each token.
    pub extensions: Vec<(String, String)>,
}

impl Sasl {
    /// Who logs in and how, as in "the login …".
    pub fn describe(&self) -> String {
        match self.login.user() {
            Some(user) => format!("as {user:?} by {}", self.mechanism),
            None => format!("by {}", self.mechanism),
        }
    }
}

impl KafkaConfig {
    pub fn uses_tls(&self) -> bool {
        self.nodes[0].endpoint.uses_tls
    }

    pub fn bootstrap_servers(&self) -> String {
        let endpoints = self.nodes.iter().map(|node| &node.endpoint);
        endpoints.map(Endpoint::to_string).collect::<Vec<_>>().join(",")
    }
}

pub fn resolve(section: &file::Broker) -> Result<KafkaConfig> {
    let listed = nodes::listed(&section.urls.0, Protocol::Kafka, &Login::of_section(section)?)
        .context(key("urls"))?;
    require!(
        listed.iter().all(|(_, path)| path.is_none()),
        "urls",
        "a Kafka URL has no path: name topics in [[broker.route]]"
    );
    let nodes: Vec<NodeConfig> = listed.into_iter().map(|(node, _)| node).collect();
    let NodeConfig { endpoint, login, .. } = &nodes[0];
    require!(
        nodes.iter().all(|node| {
            node.endpoint.uses_tls == endpoint.uses_tls
                && (node.login == *login || node.login.user().is_none())
        }),
        "urls",
        "these differ in their scheme or login, and one cluster has one of each: write them alike"
    );
    let sasl = sasl(section, &nodes[0])?;
    if sasl.as_ref().is_some_and(|sasl| sasl.tokens.is_some()) {
        for node in &nodes {
            node.login.set(Login::by(LoginMethod::Token).into());
        }
    }
    Ok(KafkaConfig {
        nodes,
        sasl,
        lookback: section.lookback.map_or(DEFAULT_LOOKBACK, |lookback| lookback.0),
    })
}

fn sasl(section: &file::Broker, node: &NodeConfig) -> Result<Option<Sasl>> {
    let given = node.login.get();
    let named = section.sasl_mechanism.as_deref().map(mechanism).transpose()?;
    let mechanism = named.unwrap_or(match section.oauth {
        Some(_) => Mechanism::OAuthBearer,
        // Confluent Cloud takes its API keys by no other mechanism.
        None if node.endpoint.is_confluent_cloud() => Mechanism::Plain,
        None => Mechanism::ScramSha512,
    });
    require!(
        section.aws_region.is_none() || mechanism == Mechanism::MskIam,
        "aws_region",
        "only IAM takes this: remove it, or set sasl_mechanism = \"AWS_MSK_IAM\""
    );
    let (tokens, extensions) = match (mechanism, &section.oauth) {
        (Mechanism::OAuthBearer, Some(keys)) => {
            (Some(oauth::resolve(keys)?), oauth::extensions(keys)?)
        }
        (Mechanism::OAuthBearer, None) => {
            return Err(invalid!(
                "sasl_mechanism",
                "there is no token for it: set `oauth.token_url` or `oauth.token_file`"
            ));
        }
        (_, Some(_)) => {
            return Err(invalid!("oauth", "{mechanism} does not use this: remove one of them"));
        }
        (Mechanism::MskIam, None) => (Some(msk_iam(section, &node.endpoint)?), Vec::new()),
        (_, None) => (None, Vec::new()),
    };
    match (&tokens, &given.user, &given.password) {
        (Some(_), None, None) | (None, Some(_), Some(_)) => Ok(Some(Sasl {
            mechanism,
            login: node.login.clone(),
            tokens: tokens.map(Live::from),
            extensions,
        })),
        (Some(_), ..) => {
            Err(invalid!("user", "{mechanism} takes no user or password: remove them"))
        }
        (None, Some(_), None) => {
            Err(invalid!("password", "a `user` needs one: set `password` or `password_file`"))
        }
        (None, None, Some(_)) => Err(invalid!("user", "a password needs one: set `user`")),
        (None, None, None) if named.is_some() => {
            Err(invalid!("sasl_mechanism", "there is no login for it: set `user` and `password`"))
        }
        (None, None, None) => Ok(None),
    }
}

fn msk_iam(section: &file::Broker, endpoint: &Endpoint) -> Result<TokenSource> {
    require!(
        endpoint.uses_tls,
        "urls",
        "MSK takes IAM only over TLS: write them as kafka+ssl://host:9098"
    );
    let named = section.aws_region.as_ref().map(|region| region.trim().to_lowercase());
    let is_region = |text: &String| {
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let region = named.or_else(|| endpoint.msk_region()).filter(is_region).ok_or_else(|| {
        invalid!("aws_region", "the cluster's region is not known: give one such as \"eu-west-1\"")
    })?;
    Ok(TokenSource::MskIam { region })
}

fn mechanism(text: &str) -> Result<Mechanism> {
    let wanted = text.trim().to_uppercase();
    let found = wanted.replace('_', "-").parse().or_else(|_| wanted.replace('-', "_").parse());
    found.map_err(|_| {
        let what = if wanted == "GSSAPI" { "Kerberos".to_owned() } else { format!("{text:?}") };
        invalid!(
            "sasl_mechanism",
            "{what} is not supported: use one of {}, or a client certificate, on a listener that takes it",
            Mechanism::VARIANTS.join(", ")
        )
    })
}
