//! What each protocol logs in with: a password, a client certificate or a token.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use crate::brokers::BrokerError;
use crate::brokers::tokens::{Token, Tokens};
use crate::clock;
use crate::config::{Live, Login, LoginMethod, RabbitConfig, Secret};
use crate::model::TimeDelta;
use crate::model::text::printable;

/// Turns a configured login into credentials. All the connections of an adapter share one token.
#[derive(Clone)]
pub struct Logins {
    tokens: Option<Tokens>,
}

pub struct Credentials {
    /// A token is the password of the empty user, as RabbitMQ takes it.
    pub login: Arc<Login>,
    token: Option<(Tokens, Arc<Token>)>,
}

impl Logins {
    pub fn start(cluster: &RabbitConfig) -> Self {
        Self { tokens: cluster.tokens.clone().map(Tokens::start) }
    }

    /// Whether `login` uses a token that may expire within `margin`, with no other to follow.
    pub fn may_end_within(&self, login: &Live<Login>, margin: TimeDelta) -> bool {
        login.current().method == LoginMethod::Token
            && self.tokens.as_ref().is_some_and(|tokens| tokens.may_run_out_within(margin))
    }

    pub async fn credentials(&self, login: &Live<Login>) -> Result<Credentials, BrokerError> {
        let login = login.current();
        Ok(match self.tokens.as_ref().filter(|_| login.method == LoginMethod::Token) {
            Some(tokens) => Credentials::of_token(tokens, tokens.current().await?),
            None => Credentials { login, token: None },
        })
    }
}

impl Credentials {
    fn of_token(tokens: &Tokens, token: Arc<Token>) -> Self {
        let login = Login::new(Some(String::new()), Some(token.value.clone()));
        let login = Login { method: LoginMethod::Token, ..login }.into();
        Self { login, token: Some((tokens.clone(), token)) }
    }

    pub fn user(&self) -> &str {
        self.login.user.as_deref().unwrap_or_default()
    }

    pub fn password(&self) -> &str {
        self.login.password.as_ref().map_or("", Secret::expose)
    }

    pub fn is_certificate(&self) -> bool {
        self.login.method == LoginMethod::Certificate
    }

    pub fn mechanism(&self) -> &'static str {
        if self.is_certificate() { "EXTERNAL" } else { "PLAIN" }
    }

    /// The login, as errors name it.
    pub fn who(&self) -> String {
        match (self.login.method, self.token.as_ref().and_then(|it| it.1.subject.as_ref())) {
            (LoginMethod::Password, _) => format!("user {:?}", self.user()),
            (LoginMethod::Certificate, _) => "the client certificate's user".to_owned(),
            (LoginMethod::Token, Some(subject)) => format!("the token's user {subject:?}"),
            (LoginMethod::Token, None) => "the token's user".to_owned(),
        }
    }

    /// Changes to a newer token if there is one, and returns whether there was.
    pub fn take_new_token(&mut self) -> bool {
        let Some((tokens, token)) = &self.token else { return false };
        let Some(new) = tokens.latest().ok().filter(|new| new.value != token.value) else {
            return false;
        };
        *self = Self::of_token(tokens, new);
        true
    }

    /// Waits for a newer token, and changes to it. Returns false if the present one expires first.
    /// With no token, this never returns.
    pub async fn await_new_token(&mut self) -> bool {
        let Some((tokens, token)) = &self.token else { return std::future::pending().await };
        let life = token.expires_at.map_or(Duration::MAX, |end| (end - clock::now()).as_duration());
        let Ok(new) = tokio::time::timeout(life, tokens.after(token)).await else { return false };
        *self = Self::of_token(tokens, new);
        true
    }

    /// Asks for another token, which may have the scopes that this one lacks.
    pub fn report_refusal(&self) {
        if let Some((tokens, _)) = &self.token {
            tokens.report_refusal();
        }
    }

    /// Reports that `place` has refused this login, and returns the error for that.
    pub fn refusal(&self, place: &dyn Display) -> BrokerError {
        self.report_refusal();
        BrokerError::config(format!("{place} refused the login of {}", self.who())).with_remedy(match self.login.method {
            LoginMethod::Password => "check the user and password, and note that \"guest\" may connect only from the broker's own host",
            LoginMethod::Certificate => "check that the listener verifies client certificates, and that a user has the name that `ssl_cert_login_from` takes from `tls.cert_file`",
            LoginMethod::Token => "check that the broker has the OAuth 2 backend and the issuer's keys, and that the token's audience is its `resource_server_id`",
        })
    }

    /// Checks this login against the SASL mechanisms that a listener offers.
    pub fn check_mechanism(&self, place: &dyn Display, offered: &str) -> Result<(), BrokerError> {
        let is_offered = |name| offered.split(' ').any(|it| it == name);
        let mechanism = self.mechanism();
        if is_offered(mechanism) {
            return Ok(());
        }
        let remedy = match self.is_certificate() {
            true => {
                "leave `sasl_mechanism` out, or give the broker the plugin rabbitmq_auth_mechanism_ssl and EXTERNAL in its `auth_mechanisms`"
            }
            false if is_offered("EXTERNAL") => {
                "set sasl_mechanism = \"EXTERNAL\", with `tls.cert_file` and `tls.key_file`"
            }
            false => "add PLAIN to the broker's `auth_mechanisms`",
        };
        Err(BrokerError::config(format!(
            "{place} does not take a login by {mechanism}, only by {}",
            printable(offered)
        ))
        .with_remedy(remedy))
    }
}
