//! librdkafka clients, set up so that they create no topic and join no group.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use rdkafka::ClientConfig;
use rdkafka::client::ClientContext;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::native::{self, NativeClient};
use crate::brokers::BrokerError;
use crate::brokers::tokens::{Token, Tokens};
use crate::config::{KafkaConfig, Live, Login, Mechanism, Secret};
use crate::lock;
use crate::tls::TlsFiles;

/// The timeout for each request to the cluster.
pub const TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug)]
pub enum Isolation {
    Committed,
    Uncommitted,
}

/// What all the clients of one cluster share.
#[derive(Clone)]
pub struct Settings {
    config: ClientConfig,
    /// Present for the mechanisms that take a password.
    login: Option<Live<Login>>,
    pub tokens: Option<Tokens>,
    extensions: Arc<[(String, String)]>,
}

impl Settings {
    pub fn new(cluster: &KafkaConfig, tls: &TlsFiles) -> anyhow::Result<Self> {
        // Started by librdkafka, OpenSSL would free its state at exit, and so crash the clients'
        // threads that are still running. This starts it without that exit handler.
        openssl_sys::init();
        let mut config = ClientConfig::new();
        let protocol = match (cluster.sasl.is_some(), cluster.uses_tls()) {
            (false, false) => "plaintext",
            (false, true) => "ssl",
            (true, false) => "sasl_plaintext",
            (true, true) => "sasl_ssl",
        };
        config
            .set("bootstrap.servers", cluster.bootstrap_servers())
            .set("security.protocol", protocol)
            .set("client.id", "brokerscope")
            .set("allow.auto.create.topics", "false")
            .set("enable.metrics.push", "false")
            .set("socket.keepalive.enable", "true")
            .set("reconnect.backoff.max.ms", "2000")
            // A log line ends a poll as an empty queue does, and would hide the errors behind it.
            .set("log_level", "0")
            .set_log_level(RDKafkaLogLevel::Emerg);
        if let Some(sasl) = &cluster.sasl {
            let mechanism =
                if sasl.tokens.is_some() { Mechanism::OAuthBearer } else { sasl.mechanism };
            config.set("sasl.mechanism", mechanism.to_string());
        }
        if *tls != TlsFiles::default() {
            // Load the files here first, since these errors are clearer than librdkafka's.
            tls.client_config().context("tls")?;
        }
        let files = [("ca", &tls.ca_file), ("certificate", &tls.cert_file), ("key", &tls.key_file)];
        for (key, path) in files {
            if let Some(path) = path {
                config.set(format!("ssl.{key}.location"), path.to_string_lossy());
            }
        }
        // A statically linked OpenSSL does not know where the system keeps its CA certificates. It
        // does heed these variables, which the setting `probe` would override.
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        if tls.ca_file.is_none() && !is_set("SSL_CERT_FILE") && !is_set("SSL_CERT_DIR") {
            config.set("ssl.ca.location", "probe");
        }
        let sasl = cluster.sasl.as_ref();
        Ok(Self {
            config,
            login: sasl.filter(|sasl| sasl.tokens.is_none()).map(|sasl| sasl.login.clone()),
            tokens: sasl.and_then(|sasl| sasl.tokens.clone()).map(Tokens::start),
            extensions: sasl.map(|sasl| sasl.extensions.clone()).unwrap_or_default().into(),
        })
    }

    /// The login for a new client. An existing client keeps the login that it was made with.
    pub fn login(&self) -> Option<Arc<Login>> {
        self.login.as_ref().map(Live::current)
    }

    /// These settings, for a client that logs which requests each broker supports.
    pub fn verbose(&self) -> Self {
        let mut config = self.config.clone();
        config.set("debug", "feature").set("log_level", "7").set_log_level(RDKafkaLogLevel::Debug);
        Self { config, ..self.clone() }
    }

    pub fn create<C: ClientContext, T: FromClientConfigAndContext<C> + NativeClient>(
        &self,
        more: &[(&str, &str)],
        context: C,
    ) -> Result<Handle<T>, BrokerError> {
        let mut config = self.config.clone();
        if let Some(login) = self.login() {
            config
                .set("sasl.username", login.user.as_deref().unwrap_or_default())
                .set("sasl.password", login.password.as_ref().map_or("", Secret::expose));
        }
        for (key, value) in more {
            config.set(*key, *value);
        }
        let client: T = config.create_with_context(context).map_err(|error| {
            let cause = match error {
                KafkaError::ClientCreation(cause) => cause,
                // The error's other fields quote the value, which may be the password.
                KafkaError::ClientConfig(_, _, key, _) => format!("{key} is not valid"),
                _ => "a setting holds a character that it cannot".to_owned(),
            };
            BrokerError::config(format!("cannot set up a Kafka client: {cause}"))
                .with_remedy("check the broker's section")
        })?;
        let client = Arc::new(Background(Some(client)));
        let renewal =
            self.tokens.as_ref().map(|tokens| self.supply(tokens, &client)).transpose()?;
        Ok(Handle { client, _renewal: renewal })
    }

    /// Gives a client the current token, and each later one until the returned guard is dropped.
    /// librdkafka's own callback would not do: it runs only while the client is polled.
    fn supply<T: NativeClient>(
        &self,
        tokens: &Tokens,
        client: &Arc<Background<T>>,
    ) -> Result<DropGuard, BrokerError> {
        let (client, extensions) = (client.clone(), self.extensions.clone());
        let give = move |token: &Token| native::set_token(&**client, token, &extensions);
        let mut token = tokens.latest()?;
        give(&token).map_err(|code| {
            BrokerError::transient(format!("the Kafka client does not take the token: {code}"))
                .with_remedy("check this machine's clock")
        })?;

        let (tokens, dropped) = (tokens.clone(), CancellationToken::new());
        tokio::spawn(dropped.clone().run_until_cancelled_owned(async move {
            loop {
                token = tokens.after(&token).await;
                if let Err(code) = give(&token) {
                    tracing::warn!("a Kafka client does not take the new token: {code}");
                }
            }
        }));
        Ok(dropped.drop_guard())
    }

    /// A client that fetches up to `bytes` of each partition at a time, or one batch if that is
    /// larger.
    pub fn client(
        &self,
        bytes: usize,
        fetch_wait: Duration,
        isolation: Isolation,
    ) -> Result<Arc<Client>, BrokerError> {
        let isolation = match isolation {
            Isolation::Committed => "read_committed",
            Isolation::Uncommitted => "read_uncommitted",
        };
        let settings = [
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "error"),
            ("isolation.level", isolation),
            ("max.partition.fetch.bytes", &bytes.to_string()),
            ("queued.max.messages.kbytes", &(bytes / 1_024).to_string()),
            ("queued.min.messages", &(bytes / 256).to_string()),
            ("fetch.max.bytes", "1048576"),
            ("fetch.queue.backoff.ms", "5"),
            ("fetch.wait.max.ms", &fetch_wait.as_millis().to_string()),
        ];
        Ok(Arc::new(Client(self.create(&settings, ClientErrors::default())?)))
    }

    /// A client with a group id. The client never subscribes or commits, so it joins no group.
    /// `group` must exist, since looking a group up makes a new cluster create
    /// `__consumer_offsets`.
    pub fn group_client(&self, group: &str) -> Result<GroupClient, BrokerError> {
        let settings = [("group.id", group), ("enable.auto.commit", "false")];
        Ok(GroupClient(Client(self.create(&settings, ClientErrors::default())?)))
    }

    #[cfg(test)]
    pub fn plain(servers: &str) -> Self {
        Self {
            config: ClientConfig::from_iter([("bootstrap.servers".to_owned(), servers.to_owned())]),
            login: None,
            tokens: None,
            extensions: Arc::default(),
        }
    }
}

/// Keeps the most telling client error. librdkafka reports why it cannot connect only through this
/// callback.
#[derive(Default)]
pub struct ClientErrors(Mutex<Option<(Code, String)>>);

impl ClientContext for ClientErrors {
    fn error(&self, error: KafkaError, reason: &str) {
        let weight = |code| match code {
            Code::Authentication | Code::SSL => 2,
            Code::AllBrokersDown => 0,
            _ => 1,
        };
        let code = error.rdkafka_error_code().unwrap_or(Code::Fail);
        let mut kept = lock(&self.0);
        if kept.as_ref().is_none_or(|(old, _)| weight(*old) <= weight(code)) {
            *kept = Some((code, reason.to_owned()));
        }
    }
}

impl ConsumerContext for ClientErrors {}

/// A librdkafka client, which is given new tokens for as long as it lives.
pub struct Handle<T: Send + 'static> {
    client: Arc<Background<T>>,
    _renewal: Option<DropGuard>,
}

impl<T: Send> std::ops::Deref for Handle<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.client
    }
}

/// Drops a client on another thread, because the drop waits for the client's threads, which may be
/// in a name lookup.
struct Background<T: Send + 'static>(Option<T>);

impl<T: Send> std::ops::Deref for Background<T> {
    type Target = T;
    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

impl<T: Send> Drop for Background<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        drop(std::thread::Builder::new().spawn(move || drop(client)));
    }
}

pub struct Client(Handle<BaseConsumer<ClientErrors>>);

/// A client with a group id.
pub struct GroupClient(Client);

impl std::ops::Deref for GroupClient {
    type Target = Client;
    fn deref(&self) -> &Client {
        &self.0
    }
}

impl Client {
    pub fn native(&self) -> *mut rdkafka::types::RDKafka {
        self.0.client().native_ptr()
    }

    /// The cluster's id. It came with the metadata, so this makes no request.
    pub fn cluster_id(&self) -> String {
        self.0.client().fetch_cluster_id(Duration::ZERO).unwrap_or_default()
    }

    pub fn metadata(&self) -> Result<rdkafka::metadata::Metadata, Code> {
        let fetched = self.0.fetch_metadata(None, TIMEOUT);
        fetched.map_err(|error| error.rdkafka_error_code().unwrap_or(Code::Fail))
    }

    /// Returns the most telling client error since the last call. Errors queue up in the client
    /// until this is called.
    pub fn take_client_error(&self) -> Option<(Code, String)> {
        // A new client's request for a token ends a poll as an empty queue does, so poll past it.
        for _ in 0..2 {
            while self.0.poll(Duration::ZERO).is_some() {}
        }
        lock(&self.0.context().0).take()
    }

    /// Runs blocking calls off the runtime's threads.
    pub async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        request: impl FnOnce(&Self) -> Result<T, Code> + Send + 'static,
    ) -> Result<T, Code> {
        let client = self.clone();
        tokio::task::spawn_blocking(move || request(&client)).await.unwrap_or(Err(Code::Fail))
    }
}
