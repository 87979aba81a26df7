//! Keeps an adapter supplied with a bearer token, from a file, an OAuth endpoint or AWS's signer.
//!
//! A background task fetches a new token when half of the last one's life has passed, so callers
//! wait only for the first. While renewal fails, the last token is used until it expires. No error
//! and no log line quotes a token, a secret, or free text from the endpoint.

mod endpoint;
#[cfg(feature = "kafka")]
mod msk;
#[cfg(test)]
mod tests;
mod token;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::sleep;

pub use self::token::Token;
use super::BrokerError;
use crate::backoff::Backoff;
use crate::clock;
use crate::config::{Live, TokenSource, read_secret};
use crate::model::TimeDelta;

/// How often a file is read, and the shortest pause between two tokens from elsewhere.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const PAUSE_IF_NO_EXPIRY: Duration = Duration::from_secs(300);
/// A broker that goes on refusing tokens makes us ask for no more than one in this time.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(60);
const FETCH_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
struct State {
    token: Option<Arc<Token>>,
    /// Why the last fetch failed, if it did.
    error: Option<BrokerError>,
    /// The last fetch failed, or gave the same token again.
    is_unrenewed: bool,
}

/// The renewal ends when the last clone is dropped.
#[derive(Clone)]
pub struct Tokens {
    state: watch::Receiver<State>,
    refused: Arc<Notify>,
}

impl Tokens {
    pub fn start(source: Live<TokenSource>) -> Self {
        Self::fetching(source, fetch)
    }

    fn fetching<F: Future<Output = Result<Token, BrokerError>> + Send>(
        source: Live<TokenSource>,
        fetch: impl Fn(Arc<TokenSource>) -> F + Send + 'static,
    ) -> Self {
        let (sender, state) = watch::channel(State::default());
        let tokens = Self { state, refused: Arc::default() };
        let refused = tokens.refused.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                () = renew(&source, fetch, &sender, &refused) => {}
            }
        });
        tokens
    }

    /// Returns a token that has not expired, or why there is none. Waits only for the first fetch.
    pub async fn current(&self) -> Result<Arc<Token>, BrokerError> {
        let _ = self.state.clone().wait_for(|it| it.token.is_some() || it.error.is_some()).await;
        self.latest()
    }

    /// As `current`, but never waits.
    pub fn latest(&self) -> Result<Arc<Token>, BrokerError> {
        let State { token, error, .. } = &*self.state.borrow();
        let valid = token.clone().filter(|token| token.is_valid_at(clock::now()));
        valid.ok_or_else(|| {
            error.clone().unwrap_or_else(|| BrokerError::transient("waiting for a new token"))
        })
    }

    /// Whether the token expires within `margin`, and the last try to renew it gave no other.
    pub fn may_run_out_within(&self, margin: TimeDelta) -> bool {
        let State { token, is_unrenewed, .. } = &*self.state.borrow();
        *is_unrenewed && token.as_ref().is_some_and(|it| !it.is_valid_at(clock::now() + margin))
    }

    /// Waits for a token other than `old`.
    pub async fn after(&self, old: &Token) -> Arc<Token> {
        let mut state = self.state.clone();
        loop {
            let token = state.borrow_and_update().token.clone();
            if let Some(new) = token.filter(|token| token.value != old.value) {
                return new;
            }
            if state.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Asks for a new token early, as the broker has refused one. The issuer may have changed its
    /// keys, or a person may have granted a missing scope.
    pub fn report_refusal(&self) {
        self.refused.notify_one();
    }
}

async fn renew<F: Future<Output = Result<Token, BrokerError>>>(
    source: &Live<TokenSource>,
    fetch: impl Fn(Arc<TokenSource>) -> F,
    state: &watch::Sender<State>,
    refused: &Notify,
) {
    let mut settings = source.subscribe();
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
    loop {
        let source = settings.borrow_and_update().clone();
        let pause = match fetch(source.clone()).await {
            Ok(token) => {
                backoff.reset();
                let life = token.expires_at.map(|end| (end - clock::now()).as_duration());
                state.send_modify(|state| {
                    let is_unrenewed =
                        state.token.as_ref().is_some_and(|it| it.value == token.value);
                    *state = State { token: Some(token.into()), error: None, is_unrenewed };
                });
                life.map_or(PAUSE_IF_NO_EXPIRY, |life| (life / 2).max(SHORTEST_PAUSE))
            }
            Err(error) => {
                state.send_modify(|state| {
                    // With no token at all, the error shows as that of the connection.
                    if state.token.is_some() && state.error.as_ref() != Some(&error) {
                        tracing::warn!("cannot renew the broker's token: {error}");
                    }
                    state.error = Some(error);
                    state.is_unrenewed = true;
                });
                backoff.next_pause()
            }
        };
        let pause = if matches!(*source, TokenSource::File(_)) { SHORTEST_PAUSE } else { pause };
        tokio::select! {
            () = sleep(pause) => {}
            _ = settings.changed() => {}
            () = async { sleep(PAUSE_AFTER_REFUSAL).await; refused.notified().await } => {}
        }
    }
}

async fn fetch(source: Arc<TokenSource>) -> Result<Token, BrokerError> {
    match &*source {
        TokenSource::File(path) => read_file(path),
        TokenSource::Endpoint(client) => endpoint::fetch(client, FETCH_TIMEOUT).await,
        #[cfg(feature = "kafka")]
        TokenSource::MskIam { region } => msk::fetch(region, FETCH_TIMEOUT).await,
        #[cfg(not(feature = "kafka"))]
        TokenSource::MskIam { .. } => Err(BrokerError::config(super::WITHOUT_KAFKA)),
    }
}

fn read_file(path: &Path) -> Result<Token, BrokerError> {
    let text = read_secret(path).map_err(|error| {
        BrokerError::config(format!("oauth.token_file: {error}")).with_remedy("check the path")
    })?;
    Token::parse(text.expose(), None, clock::now()).map_err(|problem| {
        BrokerError::config(format!("the token in {} {problem}", path.display()))
            .with_remedy("check the program that writes the file")
    })
}
