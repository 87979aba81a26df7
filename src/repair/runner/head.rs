//! Takes a batch from the head of a queue that could discard a message that is requeued.
//!
//! Whatever goes wrong once the messages have been taken, they are forwarded. Those that cannot go
//! to their target go to the holding queue.

use std::collections::BTreeMap;

use super::Runner;
use super::targets::Verdict;
use crate::brokers::repair::{Browsed, Destination, Forwarded};
use crate::model::repair::{Action, ItemOutcome, NOT_ARCHIVED, QueueState, obstacle};
use crate::model::{Name, TimeDelta};
use crate::repair::nodes::JobNode;
use crate::repair::{Outcome, RepairError, crash_point};

/// How long taken messages are held unacknowledged for a target that has just gone missing.
const TARGET_TIMEOUT: TimeDelta = TimeDelta::seconds(5);
const TARGET_POLL: TimeDelta = TimeDelta::millis(250);

/// The items that go to the holding queue, each with the reason.
type Held = BTreeMap<usize, Name>;

fn target_is_away(reason: &str) -> RepairError {
    RepairError::Unavailable(format!("{reason}; resume the job when that has changed"))
}

impl Runner<'_> {
    pub(super) async fn take(&mut self, count: usize) -> Outcome {
        let (node, source) = self.sources[&self.recorder.run.items()[0].node].clone();
        self.check_move_target(&node, &source).await?;
        let target = self.plan.target.as_deref();
        let mut head = match self.head.take() {
            Some(head) => head,
            None => node.mutator.open_head(&source, self.plan.action, target).await?,
        };
        let taken = head.take(count).await?;

        let now = self.recorder.context.now();
        let run = &mut self.recorder.run;
        run.note_origins(head.origins());
        if taken.is_empty() {
            run.note_queue_empty();
            return Ok(());
        }

        let summaries: Vec<_> = taken.iter().map(|(_, summary)| summary).collect();
        let assigned =
            run.assign(&summaries, &self.criteria, |id| node.reader.duplicate_key(id), now);
        let positions: Vec<usize> = assigned.iter().map(|(position, _)| *position).collect();
        let skipped =
            assigned.into_iter().filter_map(|(position, reason)| Some((position, reason?)));
        let mut held: Held = skipped.collect();

        let mut stop_error = match self.prepare(&node, &source, &positions, &taken, &mut held).await
        {
            Ok(stop_error) => stop_error,
            Err(error) => {
                let reason =
                    Name::from(format!("the job stopped with this message in hand ({error})"));
                held = positions.iter().map(|position| (*position, reason.clone())).collect();
                Some(error)
            }
        };

        let run = &mut self.recorder.run;
        let destination = |position: &usize| match &run.items()[*position].target {
            _ if held.contains_key(position) => Destination::Holding,
            Some(target) if Some(target) == source.holding_queue.as_ref() => Destination::Holding,
            Some(target) => Destination::Target(target.clone()),
            None => Destination::Nowhere,
        };
        let destinations: Vec<_> = positions.iter().map(destination).collect();
        let forwarded = head.forward(&destinations).await?;
        crash_point("acted");
        for (position, forwarded) in positions.iter().zip(forwarded) {
            match (forwarded, held.get(position)) {
                (Forwarded::Left(reason), _) => run.record(*position, ItemOutcome::Skipped(reason)),
                (Forwarded::Held(refusal), reason) => {
                    run.record_held(*position, reason.unwrap_or(&refusal));
                    // Stop, or a full or missing target would send the whole queue to the holding
                    // queue.
                    stop_error.get_or_insert_with(|| target_is_away(&refusal));
                }
                (Forwarded::Sent, Some(reason)) => run.record_held(*position, reason),
                (Forwarded::Sent, None) => run.record(*position, ItemOutcome::Done),
            }
        }
        self.head = Some(head);
        self.end_batch(&positions).await?;
        stop_error.map_or(Ok(()), Err)
    }

    /// Checks a move's target. Unlike a replay's targets, it is known before any message is taken.
    async fn check_move_target(&mut self, node: &JobNode, source: &QueueState) -> Outcome {
        let target = self.plan.target.as_deref();
        let Some(target) = target.filter(|it| Some(*it) != source.holding_queue.as_deref()) else {
            return Ok(());
        };
        let state = node.reader.queue(target).await?;
        obstacle(Some(&source.name), target, state.as_ref())
            .map_or(Ok(()), |reason| Err(target_is_away(&reason)))
    }

    /// Archives the messages, and adds to `held` those that must not be sent. Returns why the job
    /// must stop after this batch, if it must.
    async fn prepare(
        &mut self,
        node: &JobNode,
        source: &QueueState,
        positions: &[usize],
        taken: &[Browsed],
        held: &mut Held,
    ) -> Outcome<Option<RepairError>> {
        for (position, (message, _)) in positions.iter().zip(taken) {
            if message.body_truncated {
                held.insert(*position, NOT_ARCHIVED.into());
            } else {
                self.recorder.archive(*position, message)?;
            }
        }
        self.recorder.save().await?;
        crash_point("marked");

        let sendable: Vec<usize> =
            positions.iter().copied().filter(|it| !held.contains_key(it)).collect();
        let (verdicts, missing) = self.check_targets_with_retry(node, source, &sendable).await?;
        let mut sent = Vec::new();
        for (position, verdict) in verdicts {
            match verdict {
                Verdict::Send => sent.push(self.recorder.run.items()[position].clone()),
                Verdict::Skip(reason) | Verdict::Missing(reason) => {
                    drop(held.insert(position, reason))
                }
            }
        }
        if self.plan.action == Action::Replay && !sent.is_empty() {
            self.targets.expect(&sent).await?;
        }
        Ok(missing.as_deref().map(target_is_away))
    }

    /// Checks the targets, and waits up to `TARGET_TIMEOUT` for one that this run has seen before
    /// and that is now missing. Also returns the reason if such a target stays missing.
    async fn check_targets_with_retry(
        &mut self,
        node: &JobNode,
        source: &QueueState,
        positions: &[usize],
    ) -> Outcome<(BTreeMap<usize, Verdict>, Option<Name>)> {
        let give_up_at = self.recorder.context.now() + TARGET_TIMEOUT;
        loop {
            let now = self.recorder.context.now();
            let run = &mut self.recorder.run;
            let verdicts = self.targets.check(run, node, source, positions, now).await?;
            let missing = verdicts.iter().find_map(|(position, verdict)| {
                let Verdict::Missing(reason) = verdict else { return None };
                let target = run.items()[*position].target.as_ref()?;
                self.targets.has_seen(&node.name, target).then(|| reason.clone())
            });
            let context = &mut self.recorder.context;
            if missing.is_none() || now >= give_up_at || context.stop_request().is_some() {
                return Ok((verdicts, missing));
            }
            context.wait_until(now + TARGET_POLL).await;
        }
    }
}
