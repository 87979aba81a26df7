//! Drives a [`Run`] against a broker, a step at a time.
//!
//! A message is archived and marked as acting before the broker is asked, and leaves its queue only
//! once its target has it. So a crash at any point loses nothing, and every action whose outcome
//! the agent did not see is on record.
//!
//! Time, storage and stop requests come through [`JobContext`], so that the simulation can run the
//! same code in memory.

mod head;
mod journal;
mod restore;
mod targets;

use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashMap;

use self::journal::{BatchJournal, Recorder};
pub use self::restore::Undo;
use self::targets::{Targets, Verdict};
use super::nodes::JobNode;
use super::{Outcome, RepairError, crash_point};
use crate::brokers::repair::{Batch, HeadReader};
use crate::model::repair::{
    Action, Changes, Criteria, Ending, Item, ItemOutcome, MessageSummary, Plan, Progress,
    QueueState, Run, Step,
};
use crate::model::{Name, Timestamp};

/// What a running job needs besides its broker: a clock, storage, and requests to stop.
#[async_trait]
pub trait JobContext: Send + Sync {
    fn now(&self) -> Timestamp;

    /// Returns early if the job is to stop.
    async fn wait_until(&mut self, time: Timestamp);

    fn stop_request(&self) -> Option<Ending>;

    /// Adds a line to the archive. The line is durable only after the next `save`.
    fn archive(&mut self, line: &[u8]) -> Outcome;

    /// Syncs the archive to disk, and then stores these items. With `is_copy`, the items that are
    /// done are remembered as replayed.
    async fn save(&mut self, items: Vec<Item>, progress: Progress, is_copy: bool) -> Outcome;

    /// Stores these marks of records, as if the records had been replayed.
    async fn remember_replayed(&mut self, marks: Vec<u64>) -> Outcome;

    /// Fails if another agent may be copying the same records.
    async fn check_peers(&mut self) -> Outcome;
}

/// A stored job, ready to run.
pub struct Assignment {
    pub plan: Plan,
    pub items: Vec<Item>,
    pub progress: Progress,
    /// What is known now of deadlines and of records that were replayed.
    pub criteria: Criteria,
    pub changes: Option<Changes>,
    pub undo: Option<Undo>,
}

/// How a run ended, with the items that it has not saved.
#[derive(Clone, Debug)]
pub struct Report {
    pub ending: Ending,
    pub unsaved: Vec<Item>,
    pub progress: Progress,
    pub is_copy: bool,
}

impl Report {
    pub fn of(ending: Ending, progress: Progress) -> Self {
        Self { ending, unsaved: Vec::new(), progress, is_copy: false }
    }
}

pub async fn run(job: Assignment, nodes: Vec<JobNode>, context: &mut dyn JobContext) -> Report {
    let progress = job.progress;
    let mut runner = match Runner::new(job, nodes, context).await {
        Ok(runner) => runner,
        Err(error) => return Report::of(error.into(), progress),
    };
    let ending = runner.carry_out().await.unwrap_or_else(Ending::from);
    for (node, source) in runner.sources.values() {
        node.mutator.finish(source).await;
    }
    let Recorder { run, is_copy, .. } = runner.recorder;
    Report { ending, unsaved: run.unsaved(), progress: run.progress(), is_copy }
}

struct Runner<'a> {
    plan: Plan,
    criteria: Criteria,
    changes: Option<Changes>,
    undo: Option<Arc<Undo>>,
    recorder: Recorder<'a>,
    /// The job's queue on each node that has items.
    sources: HashMap<Name, (JobNode, QueueState)>,
    targets: Targets,
    head: Option<Box<dyn HeadReader>>,
}

impl<'a> Runner<'a> {
    async fn new(
        Assignment { plan, items, progress, criteria, changes, undo }: Assignment,
        nodes: Vec<JobNode>,
        context: &'a mut dyn JobContext,
    ) -> Outcome<Self> {
        let mut sources = HashMap::default();
        for name in items.chunk_by(|left, right| left.node == right.node).map(|it| &it[0].node) {
            sources.insert(name.clone(), find_source(&plan, &nodes, name).await?);
        }
        let source = sources.values().next().map(|(_, queue)| queue.clone()).unwrap_or_default();
        let mut run = Run::new(&plan, &source, items, progress, context.now());
        if undo.is_none() {
            run.skip_replayed(&criteria.replays);
        }
        let is_copy = plan.action.copies_from(&source);
        Ok(Self {
            recorder: Recorder::new(run, context, plan.archive.is_some(), is_copy),
            targets: Targets::new(plan.action, nodes, source),
            plan,
            criteria,
            changes,
            undo: undo.map(Arc::new),
            sources,
            head: None,
        })
    }

    async fn carry_out(&mut self) -> Outcome<Ending> {
        self.find_returned().await?;
        loop {
            let Recorder { run, context, .. } = &mut self.recorder;
            let now = context.now();
            match (run.next_step(now), context.stop_request()) {
                (Step::End(ending), _) | (_, Some(ending)) => return Ok(ending),
                (Step::WaitUntil(time), _) => context.wait_until(time).await,
                (Step::Apply(positions), _) => self.apply(&positions).await?,
                (Step::Take(count), _) => self.take(count).await?,
                (Step::CheckConsumers(awaited), _) => {
                    let states = self.targets.consumption(&awaited).await?;
                    run.note_consumption(context.now(), states);
                }
                (Step::CountDeadLettered, _) => {
                    let deaths = self.targets.count_dead_lettered().await?;
                    run.note_dead_lettered(now, context.now(), &deaths);
                }
            }
        }
    }

    /// Looks for messages that an earlier run saw leave, and that are back in the queue.
    async fn find_returned(&mut self) -> Outcome {
        let run = &mut self.recorder.run;
        for (node, source) in self.sources.values() {
            let mut finished = run.finished_on(&node.name, |id| node.reader.duplicate_key(id));
            if finished.is_empty() {
                continue;
            }
            let mut visit = |summary: MessageSummary| {
                run.note_present(&mut finished, node.reader.duplicate_key(summary.id), &summary);
                ControlFlow::Continue(())
            };
            node.reader.summaries(&source.name, &mut visit).await?;
        }
        Ok(())
    }

    async fn apply(&mut self, positions: &[usize]) -> Outcome {
        let applied = match self.undo.clone() {
            Some(undo) => self.restore(&undo, positions).await,
            None => self.apply_admitted(positions).await,
        };
        crash_point("acted");
        self.end_batch(positions).await?;
        applied
    }

    async fn end_batch(&mut self, positions: &[usize]) -> Outcome {
        let Recorder { run, context, .. } = &mut self.recorder;
        run.note_unanswered(positions);
        run.end_batch(positions, context.now());
        self.recorder.save().await?;
        crash_point("recorded");
        Ok(())
    }

    async fn apply_admitted(&mut self, positions: &[usize]) -> Outcome {
        let now = self.recorder.context.now();
        let run = &mut self.recorder.run;
        let (node, source) = &self.sources[&run.items()[positions[0]].node];
        run.skip_stale(positions, now);
        let mut admitted = Vec::new();
        for (position, verdict) in self.targets.check(run, node, source, positions, now).await? {
            match verdict {
                Verdict::Send => admitted.push(run.items()[position].clone()),
                Verdict::Skip(reason) => run.record(position, ItemOutcome::Skipped(reason)),
                Verdict::Missing(reason) => run.record(position, ItemOutcome::Deferred(reason)),
            }
        }
        if admitted.is_empty() {
            return Ok(());
        }
        if self.plan.action == Action::Replay {
            self.targets.expect(&admitted).await?;
        }
        let batch = Batch {
            action: self.plan.action,
            source,
            filter: self.plan.select.filter.as_deref().filter(|_| source.semantics.has_selectors),
            headers: &self.criteria.search.headers(),
            changes: self.changes.as_ref(),
            is_archived: self.plan.archive.is_some(),
            items: &admitted,
        };
        let mut journal = BatchJournal::new(&mut self.recorder, &admitted);
        Ok(node.mutator.apply(&batch, &mut journal).await?)
    }
}

async fn find_source(plan: &Plan, nodes: &[JobNode], name: &str) -> Outcome<(JobNode, QueueState)> {
    let node = nodes.iter().find(|node| *node.name == *name).ok_or_else(|| {
        RepairError::NotFound(format!(
            "the node {name} is on standby, or no longer in `urls`; plan a new job"
        ))
    })?;
    let mut queue = node.reader.queue(&plan.queue).await?.ok_or_else(|| {
        RepairError::NotFound(format!("the queue {} is no longer on {name}", plan.queue))
    })?;
    // The queue's delivery limit may have been lifted since the preview, which only counted.
    if let Some(holding_queue) = &plan.holding_queue {
        queue.holding_queue = Some(holding_queue.as_str().into());
    }
    // An edited or restored message is sent by the agent, even where the broker could move one.
    queue.semantics.moves_atomically &= !plan.edited && plan.action != Action::Restore;
    Ok((node.clone(), queue))
}
