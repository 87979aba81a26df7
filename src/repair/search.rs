//! Reads a queue for a selection and leaves it as it is: for browsing, grouping and exports.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::nodes::{JobNode, Located};
use super::scans::ScanProgress;
use super::{JobManager, Outcome, RepairError};
use crate::brokers::repair::Scan;
use crate::clock;
use crate::model::Name;
use crate::model::body::Contents;
use crate::model::explain::plural::agreeing;
use crate::model::repair::{
    MessageSummary, Mismatch, ParkedOrigins, QueueState, Replays, ScanEnd, Search, Select,
};
use crate::model::stats::queue_snapshot::QueueKind;

/// Takes the matches of a search.
pub trait Collector: Send + 'static {
    /// Whether `add` uses the contents.
    const NEEDS_CONTENTS: bool;

    fn start_node(&mut self, _node: &Name) {}

    /// A break ends the scan of this node.
    fn add(
        &mut self,
        summary: MessageSummary,
        contents: &dyn Contents,
        was_replayed: bool,
    ) -> ControlFlow<()>;
}

/// A queue on each of its nodes, with what the agent's own records say of its messages.
pub struct Source {
    pub located: Located,
    pub search: Search,
    pub parked: ParkedOrigins,
    pub replays: Replays,
    /// Why messages that match may be missing.
    pub omissions: Vec<String>,
}

impl From<Mismatch> for RepairError {
    fn from(mismatch: Mismatch) -> Self {
        match mismatch {
            Mismatch::NoSuchGroup(message) => Self::NotFound(message),
            Mismatch::CannotApply(message) => Self::Invalid(message),
        }
    }
}

/// Fails if a selector that matched nothing cannot apply on any node that has messages.
pub async fn check_selector(search: &Search, sources: &[(JobNode, QueueState)]) -> Outcome {
    let Some(selector) = &search.selector else { return Ok(()) };
    let mut outcome = Ok(());
    for (node, queue) in sources.iter().filter(|(_, queue)| queue.counters.waiting() > 0) {
        outcome = node.reader.check_selector(&queue.name, selector).await;
        if outcome.is_ok() {
            break;
        }
    }
    Ok(outcome?)
}

impl JobManager {
    /// Checks a selection, and finds its queue.
    pub async fn source(&self, broker: &str, queue: &str, select: &Select) -> Outcome<Source> {
        let handle = self.broker_handle(Some(broker))?;
        let semantics = handle.adapter.queue_semantics();
        let search = Search::new(select, semantics, clock::now()).map_err(RepairError::Invalid)?;
        let located = handle.locate(queue, select.node.as_deref()).await?;
        let mut replays = Replays::default();
        if semantics.retains_consumed {
            // What a member that is away has replayed only goes unmarked here.
            let _ = self.learn_replays(broker, queue).await;
            let (broker, queue) = (broker.to_owned(), queue.to_owned());
            replays.marks = self.store(move |store| store.replayed(&broker, &queue)).await?;
        }
        let mut omissions: Vec<String> =
            located.errors.iter().map(|error| format!("a node is left out: {error}")).collect();
        for (node, state) in &located.found {
            let hidden = state.counters.in_delivery + state.counters.scheduled;
            if hidden > 0 {
                let hidden = agreeing(hidden, "message is", "messages are");
                omissions.push(format!(
                    "{hidden} in delivery or scheduled on {}, and may not show",
                    node.name
                ));
            }
        }
        let parked = self.parked_origins(broker, &located.found).await?;
        Ok(Source { located, search, parked, replays, omissions })
    }

    /// Gives each match to `collector`. In a log, `from` is the id to start from.
    pub async fn search<C: Collector>(
        &self,
        broker: &str,
        queue: &str,
        mut source: Source,
        from: i64,
        mut collector: C,
    ) -> Outcome<(C, Source)> {
        let work = async move |progress: Arc<ScanProgress>| {
            source.scan(from, &mut collector, &progress).await.map(|()| (collector, source))
        };
        self.scans.run(broker, queue, work).await
    }
}

impl Source {
    async fn scan<C: Collector>(
        &mut self,
        from: i64,
        collector: &mut C,
        progress: &ScanProgress,
    ) -> Outcome {
        let sources = self.located.job_sources();
        progress.total.store(sources.iter().map(|(_, queue)| queue.counters.depth).sum(), Relaxed);
        let selector = self.search.selector.clone();
        let needs_contents = C::NEEDS_CONTENTS || self.search.needs_contents();
        for (node, queue) in &sources {
            if queue.kind == QueueKind::Stream {
                let message = "a stream cannot be searched, grouped or exported; browse it by offset, with no condition";
                return Err(RepairError::Invalid(message.to_owned()));
            }
            collector.start_node(&node.name);
            let mut visit = |mut summary: MessageSummary, contents: &dyn Contents| {
                progress.advance()?;
                self.parked.restore(&mut summary);
                if !self.search.matches(&summary, contents) {
                    return ControlFlow::Continue(());
                }
                let was_replayed = self.replays.has(&summary);
                collector.add(summary, contents, was_replayed)
            };
            let scan =
                Scan { queue: &queue.name, selector: selector.as_deref(), from, needs_contents };
            let end = node.reader.scan(scan, &mut visit).await?;
            progress.check()?;
            // What is in delivery has been noted already.
            if let (ScanEnd::Partial(why), true) =
                (end, queue.counters.waiting() == queue.counters.depth)
            {
                self.omissions.push(why);
            }
        }
        if progress.read.load(Relaxed) == 0 {
            check_selector(&self.search, &sources).await?;
        }
        match self.search.finish() {
            Ok(warnings) => self.omissions.extend(warnings),
            // An earlier page had what the rest of the log lacks.
            Err(_) if from > 0 => {}
            Err(mismatch) => return Err(mismatch.into()),
        }
        Ok(())
    }
}
