//! Keeps an adapter connected to its broker, and tells the adapter's other parts of each change.
//!
//! A background task reconnects with backoff until [`Reconnector::close`] is called. Callers get
//! the current link or the last error, and wait only for the first attempt. An error that repeats
//! is announced once. A permanent error that repeats, such as a refused login, slows the attempts.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::BrokerError;
use super::health::HealthSlot;
use crate::backoff::Backoff;

/// Every refused login is a line in the broker's log, and may count towards locking the account.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);

/// How one kind of broker is reached.
pub trait Connect: Send + Sync + 'static {
    type Link: Send + Sync;

    /// Makes one connection attempt. `number` rises with each attempt.
    fn connect(&self, number: u64) -> impl Future<Output = Result<Self::Link, BrokerError>> + Send;

    /// Returns once the link is lost.
    fn hold(&self, link: &Self::Link) -> impl Future<Output = BrokerError> + Send;

    /// Where to record the outcome of each attempt. `None` if another part reports the health.
    fn health(&self) -> Option<&HealthSlot>;
}

pub struct Reconnector<Link> {
    /// The current link or the last error. `None` until the first attempt has ended.
    state: watch::Sender<Option<Result<Arc<Link>, BrokerError>>>,
    changed: watch::Sender<()>,
    closing: CancellationToken,
}

impl<Link: Send + Sync + 'static> Reconnector<Link> {
    pub fn new() -> Arc<Self> {
        let (state, changed, closing) = Default::default();
        Arc::new(Self { state, changed, closing })
    }

    pub fn start(self: &Arc<Self>, connector: Arc<impl Connect<Link = Link>>) {
        let reconnector = self.clone();
        tokio::spawn(async move {
            reconnector.closing.run_until_cancelled(reconnector.keep(&*connector)).await
        });
    }

    pub fn link_now(&self) -> Result<Arc<Link>, BrokerError> {
        self.state.borrow().clone().unwrap_or_else(|| Err(BrokerError::transient("connecting")))
    }

    /// Returns the current link or the last error, waiting only if the first attempt has not ended.
    pub async fn link(&self) -> Result<Arc<Link>, BrokerError> {
        let _ = self.state.subscribe().wait_for(Option::is_some).await;
        self.link_now()
    }

    /// Signalled when the link is made or lost, or fails in a new way.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Stops reconnecting. Returns the link, if there is one, for the adapter to close in its own
    /// way.
    pub fn close(&self) -> Option<Arc<Link>> {
        self.closing.cancel();
        self.state.send_replace(Some(Err(BrokerError::transient("the agent is stopping"))))?.ok()
    }

    async fn keep(&self, connector: &impl Connect<Link = Link>) {
        let announce = |state: Result<Arc<Link>, BrokerError>| {
            self.state.send_replace(Some(state.clone()));
            if let Some(health) = connector.health() {
                let _ = health.record(state);
            }
            self.changed.send_replace(());
        };

        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        for number in 1.. {
            let error = match connector.connect(number).await.map(Arc::new) {
                Ok(link) => {
                    announce(Ok(link.clone()));
                    backoff.reset();
                    connector.hold(&link).await
                }
                Err(error) => error,
            };

            let is_repeated = self.link_now().is_err_and(|last| last == error);
            // A node that has just restarted can refuse a login while its user store comes up, so
            // an error counts as permanent only once it repeats.
            let is_permanent = is_repeated && error.is_permanent();
            if !is_repeated {
                announce(Err(error));
            }
            let pause = if is_permanent { PAUSE_AFTER_REFUSAL } else { backoff.next_pause() };
            tokio::time::sleep(pause).await;
        }
    }
}
