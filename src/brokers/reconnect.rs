//! Keeps an adapter's link to its broker up, for ever, and tells its other parts of each change.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Fault;
use super::health::HealthSlot;
use crate::backoff::Backoff;

/// Every refused login is a line in the broker's log, and may count towards locking the account.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);

/// How one kind of broker is reached.
pub trait Dial: Send + Sync + 'static {
    type Link: Send + Sync;

    /// `number` rises with each attempt.
    fn connect(&self, number: u64) -> impl Future<Output = Result<Self::Link, Fault>> + Send;

    /// Returns once the link is lost.
    fn hold(&self, link: &Self::Link) -> impl Future<Output = Fault> + Send;

    /// Where the outcome of each attempt is to be shown, if another part does not see to that.
    fn health(&self) -> Option<&HealthSlot>;
}

pub struct Tether<Link> {
    /// Empty until the first attempt has ended.
    state: watch::Sender<Option<Result<Arc<Link>, Fault>>>,
    changed: watch::Sender<()>,
    closing: CancellationToken,
}

impl<Link: Send + Sync + 'static> Tether<Link> {
    pub fn new() -> Arc<Self> {
        let (state, changed, closing) = Default::default();
        Arc::new(Self { state, changed, closing })
    }

    pub fn start(self: &Arc<Self>, dial: Arc<impl Dial<Link = Link>>) {
        let tether = self.clone();
        tokio::spawn(async move { tether.closing.run_until_cancelled(tether.keep(&*dial)).await });
    }

    pub fn link_now(&self) -> Result<Arc<Link>, Fault> {
        self.state.borrow().clone().unwrap_or_else(|| Err(Fault::outage("connecting")))
    }

    /// Waits only for the first attempt.
    pub async fn link(&self) -> Result<Arc<Link>, Fault> {
        let _ = self.state.subscribe().wait_for(Option::is_some).await;
        self.link_now()
    }

    /// Marked when the link is made or lost, or fails in a new way.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Returns the link, if there is one, for the adapter to end in its own way.
    pub fn close(&self) -> Option<Arc<Link>> {
        self.closing.cancel();
        self.state.send_replace(Some(Err(Fault::outage("the agent is stopping"))))?.ok()
    }

    async fn keep(&self, dial: &impl Dial<Link = Link>) {
        let announce = |state: Result<Arc<Link>, Fault>| {
            self.state.send_replace(Some(state.clone()));
            if let Some(health) = dial.health() {
                let _ = health.record(state);
            }
            self.changed.send_replace(());
        };
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        for number in 1.. {
            let fault = match dial.connect(number).await.map(Arc::new) {
                Ok(link) => {
                    announce(Ok(link.clone()));
                    backoff.reset();
                    dial.hold(&link).await
                }
                Err(fault) => fault,
            };
            let is_repeated = self.link_now().is_err_and(|last| last == fault);
            // A node that has just restarted can refuse a login while its user store comes up.
            let is_hopeless = is_repeated && fault.needs_a_person;
            if !is_repeated {
                announce(Err(fault));
            }
            let pause = if is_hopeless { PAUSE_AFTER_REFUSAL } else { backoff.next_pause() };
            tokio::time::sleep(pause).await;
        }
    }
}
