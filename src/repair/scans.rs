//! The reads of whole queues that are under way: how far each has got, and how one is cancelled.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::Semaphore;

use super::{Outcome, RepairError};
use crate::lock;

/// The most scans at once. Reading a whole queue costs the broker time and the agent memory.
const MAX_SCANS: usize = 2;

#[derive(Debug, Default)]
pub struct ScanProgress {
    /// The queue's depth when the scan began.
    pub total: AtomicU64,
    pub read: AtomicU64,
    is_cancelled: AtomicBool,
}

impl ScanProgress {
    /// Counts one message, and breaks if the scan has been cancelled.
    pub fn advance(&self) -> ControlFlow<()> {
        self.read.fetch_add(1, Relaxed);
        if self.check().is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    /// Fails if the scan has been cancelled, so that a part of the queue is not taken for all of it.
    pub fn check(&self) -> Outcome {
        match self.is_cancelled.load(Relaxed) {
            true => Err(RepairError::Conflict("the read was cancelled".to_owned())),
            false => Ok(()),
        }
    }
}

struct CancelOnDrop(Arc<ScanProgress>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.is_cancelled.store(true, Relaxed);
    }
}

pub struct Scans {
    permits: Arc<Semaphore>,
    /// Each scan with its broker and queue, oldest first.
    started: Mutex<Vec<(String, String, Weak<ScanProgress>)>>,
}

impl Default for Scans {
    fn default() -> Self {
        Self { permits: Arc::new(Semaphore::new(MAX_SCANS)), started: Mutex::default() }
    }
}

impl Scans {
    /// Runs `work` when its turn comes. Dropping the returned future, as when the caller disconnects,
    /// cancels the scan. The work has a task of its own, so that it still ends in good order: on
    /// RabbitMQ it must give back what it has read.
    pub async fn run<T: Send + 'static, Work: Future<Output = Outcome<T>> + Send + 'static>(
        &self,
        broker: &str,
        queue: &str,
        work: impl FnOnce(Arc<ScanProgress>) -> Work,
    ) -> Outcome<T> {
        let permit = self.permits.clone().acquire_owned().await;
        let progress = CancelOnDrop(Arc::default());
        {
            let mut started = lock(&self.started);
            started.retain(|(.., scan)| scan.strong_count() > 0);
            started.push((broker.to_owned(), queue.to_owned(), Arc::downgrade(&progress.0)));
        }
        let work = work(progress.0.clone());
        let task = tokio::spawn(async move {
            let _permit = permit;
            work.await
        });
        task.await.map_err(|_| {
            RepairError::Unavailable("the read ended abruptly; see the agent's log".to_owned())
        })?
    }

    /// The scans of one queue, oldest first.
    pub fn of(&self, broker: &str, queue: &str) -> Vec<Arc<ScanProgress>> {
        let started = lock(&self.started);
        let own = started.iter().filter(|it| it.0 == broker && it.1 == queue);
        own.filter_map(|(.., scan)| scan.upgrade()).collect()
    }
}
