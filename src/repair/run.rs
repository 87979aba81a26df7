//! Carries a job out, a batch at a time.
//!
//! Each batch is archived, marked as acting, sent to the broker and marked with the outcome. A
//! message leaves its queue only once its target has it, and the batch names exactly its messages, so
//! a crash at any point loses nothing, and a second attempt finds only what is left.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::task::block_in_place;
use tokio::time::Instant;

use super::archive::Archive;
use super::deaths::Deaths;
use super::plan::{departures, obstacle};
use super::{BrokerHandle, Claim, Outcome, RepairError};
use crate::brokers::Node;
use crate::brokers::repair::{Acted, Fate, Scope};
use crate::clock;
use crate::model::Name;
use crate::model::message::Message;
use crate::model::plural::counted;
use crate::model::repair::{self, Action, Item, ItemState, JobState};
use crate::model::repair::{MessageSummary, QueueState};
use crate::store::Job;

/// Messages are taken in queue order, this many at a time, so that the broker passes over few.
const WINDOW: usize = 6_000;
/// A replay sends this many first, and waits to see what becomes of them.
const CANARIES: usize = 20;
const CANARY_PATIENCE: Duration = Duration::from_secs(5);
const CANARY_POLL: Duration = Duration::from_millis(25);
const QUEUE_STATE_AGE: Duration = Duration::from_secs(1);

struct Run {
    claim: Claim,
    site: BrokerHandle,
    job: Job,
    /// By node and name, with when each was read.
    queues: HashMap<(Name, Name), (Instant, Option<QueueState>)>,
    deaths: HashMap<Name, Deaths>,
}

/// The state that a job ends in, and why.
type Ending = (JobState, Option<String>);

pub async fn run(claim: Claim, site: BrokerHandle, job: Job, is_fresh: bool, actor: String) {
    let mut run = Run { claim, site, job, queues: HashMap::default(), deaths: HashMap::default() };
    let (state, message) = match run.carry_out(is_fresh).await {
        Ok(ending) => ending,
        Err(RepairError::Unavailable(message)) => (JobState::Interrupted, Some(message)),
        Err(refusal) => (JobState::Failed, Some(refusal.to_string())),
    };
    crash_point("finished");
    let stopper = run.claim.stop.borrow().clone().filter(|(wanted, _)| *wanted == state);
    let actor = stopper.map_or(actor, |(_, stopper)| stopper);
    if let Err(refusal) = run.claim.jobs.set_state(&mut run.job, state, message, &actor).await {
        tracing::error!("job {} ended as {state}, which was not recorded: {refusal}", run.job.id);
    }
}

/// Lets tests end the process, as `kill -9` would, at the second time that it comes to a step.
#[cfg(feature = "internals")]
fn crash_point(step: &str) {
    static HAS_PASSED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    if std::env::var("BROKERSCOPE_CRASH_AT").is_ok_and(|wanted| wanted == step)
        && (HAS_PASSED.swap(true, std::sync::atomic::Ordering::Relaxed) || step == "finished")
    {
        std::process::exit(137);
    }
}

#[cfg(not(feature = "internals"))]
fn crash_point(_: &str) {}

impl Run {
    async fn carry_out(&mut self, is_fresh: bool) -> Outcome<Ending> {
        let (plan, started) = (self.job.plan.clone(), Instant::now());
        let located = self.site.locate(&plan.queue, plan.select.node.as_deref()).await?;
        if !is_fresh || departures(&located.found) != self.job.departures {
            let is_copy = located.found.iter().any(|(_, queue)| plan.action.copies_from(queue));
            self.take_stock(is_copy).await?;
        }
        for (node, queue) in located.found {
            self.queues.insert((node.name, queue.name.clone()), (started, Some(queue)));
        }
        let (mut from, mut taken) = (0, 0);
        loop {
            let size = plan.rate.map_or(WINDOW, |rate| (rate as usize / 4).clamp(1, WINDOW));
            let is_trial = plan.action == Action::Replay && taken < CANARIES;
            let window = self
                .items(
                    &[ItemState::Pending],
                    from,
                    if is_trial { size.min(CANARIES) } else { size },
                )
                .await?;
            let Some(first) = window.first() else { return Ok((JobState::Done, None)) };
            from = first.position;
            if let Some(rate) = plan.rate {
                let due = started + Duration::from_secs_f64(taken as f64 / f64::from(rate));
                let _ = tokio::time::timeout_at(due, self.claim.stop.wait_for(Option::is_some))
                    .await
                    .map(drop);
            }
            if let Some(message) = self.futility(taken > 0 && taken <= CANARIES).await? {
                return Ok((JobState::Failed, Some(message)));
            }
            let has_more = window.len() == WINDOW;
            let mut groups = BTreeMap::<_, Vec<Item>>::new();
            for item in window {
                groups
                    .entry((item.node.clone(), item.target.clone(), item.handle.is_none()))
                    .or_default()
                    .push(item);
            }
            for mut rest in groups.into_values() {
                let node = self.node(&rest[0].node)?;
                while !rest.is_empty() {
                    if let Some((state, _)) = *self.claim.stop.borrow() {
                        return Ok((
                            state,
                            (state == JobState::Interrupted)
                                .then(|| "the agent stopped".to_owned()),
                        ));
                    }
                    let length = node.dead_letters.batch_length(&rest);
                    let batch = rest.drain(..length).collect();
                    self.batch(&node, batch).await?;
                    taken += length;
                    // Calls are rationed, so what would not fill one waits for the next window.
                    if has_more && rest.len() < length {
                        break;
                    }
                }
            }
        }
    }

    fn node(&self, name: &str) -> Outcome<Node> {
        let node = self.site.adapter.nodes().into_iter().find(|node| *node.name == *name);
        node.ok_or_else(|| {
            RepairError::NotFound(format!("the node {name} is no longer in `urls`; plan a new job"))
        })
    }

    async fn items(
        &self,
        states: &'static [ItemState],
        from: i64,
        limit: usize,
    ) -> Outcome<Vec<Item>> {
        let job = self.job.clone();
        self.claim.jobs.store(move |store| store.items(&job, states, from, limit)).await
    }

    async fn save(&self, items: Vec<Item>) -> Outcome<Vec<Item>> {
        let job = self.job.clone();
        self.claim.jobs.store(move |store| store.update(&job, &items).map(|()| items)).await
    }

    async fn queue(
        &mut self,
        node: &Node,
        name: &Name,
        max_age: Duration,
    ) -> Outcome<Option<QueueState>> {
        let key = (node.name.clone(), name.clone());
        if let Some((_, state)) =
            self.queues.get(&key).filter(|(read_at, _)| read_at.elapsed() < max_age)
        {
            return Ok(state.clone());
        }
        let state = node.dead_letters.queue(name).await?;
        self.queues.insert(key, (Instant::now(), state.clone()));
        Ok(state)
    }

    /// Which of these messages, all of one node, the queue still holds.
    async fn present(&self, node: &Node, items: &[Item]) -> Outcome<HashSet<i64>> {
        let (mut wanted, mut present) = (HashMap::<_, Vec<i64>>::default(), HashSet::default());
        for item in items {
            wanted.entry(node.dead_letters.duplicate_key(item.id)).or_default().push(item.id);
        }
        let mut visit = |letter: MessageSummary| {
            // Twins leave in order, so those that remain stand for the last ones.
            present.extend(
                wanted.get_mut(&node.dead_letters.duplicate_key(letter.id)).and_then(Vec::pop),
            );
            if present.len() < items.len() {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        };
        node.dead_letters.scan(&self.job.plan.queue, Scope::All, &mut visit).await?;
        Ok(present)
    }

    /// Settles what was under way when the job stopped, and skips what has left the queue since.
    async fn take_stock(&self, is_copy: bool) -> Outcome {
        let mut open =
            self.items(&[ItemState::Pending, ItemState::Acting], 0, repair::MAX_ITEMS).await?;
        let mut changed = Vec::new();
        for items in open.chunk_by_mut(|left, right| left.node == right.node) {
            let present = self.present(&self.node(&items[0].node)?, items).await?;
            for item in items {
                match item.state {
                    ItemState::Acting if is_copy => {
                        item.settle(ItemState::InDoubt, Some(repair::UNCONFIRMED))
                    }
                    ItemState::Acting => {
                        repair::settle_batch(std::slice::from_mut(item), None, |it| {
                            present.contains(&it.id)
                        })
                    }
                    _ if present.contains(&item.id) => continue,
                    _ => item.skip(repair::GONE),
                }
                changed.push(item.clone());
            }
        }
        self.save(changed).await.map(drop)
    }

    async fn batch(&mut self, node: &Node, mut items: Vec<Item>) -> Outcome {
        let (action, name) = (self.job.plan.action, Name::from(&*self.job.plan.queue));
        let source = self.queue(node, &name, Duration::MAX).await?;
        let source = source.ok_or_else(|| {
            RepairError::NotFound(format!("the queue {name} is no longer on {}", node.name))
        })?;
        let mut target = None;
        if let Some(name) = items[0].target.clone() {
            target = self.queue(node, &name, QUEUE_STATE_AGE).await?;
            if let Some(obstacle) = obstacle(&name, target.as_ref()) {
                items.iter_mut().for_each(|item| item.skip(&obstacle));
            }
        }
        let now = clock::now();
        items
            .iter_mut()
            .filter(|item| item.deadline.is_some_and(|at| at < now))
            .for_each(|item| item.skip(repair::STALE));
        let is_copy = action.copies_from(&source);
        if is_copy && !self.job.plan.select.force {
            // Another job may have run since the preview.
            let job = self.job.clone();
            items = self.claim.jobs.store(move |store| store.skip_replayed(&job, items)).await?;
        }
        if let Some(path) = self.job.plan.archive.clone() {
            self.archive(node, path.into(), &mut items).await?;
            crash_point("archived");
        }
        items
            .iter_mut()
            .filter(|item| item.state == ItemState::Pending)
            .for_each(|item| item.state = ItemState::Acting);
        let mut items = self.save(items).await?;
        items.retain(|item| item.state == ItemState::Acting);
        if items.is_empty() {
            return Ok(());
        }
        crash_point("marked");

        if let Some(target) = target.filter(|_| action == Action::Replay) {
            self.deaths.entry(node.name.clone()).or_default().add(&source, &target, &items);
        }
        let acted = node.dead_letters.act(&source, action, &items).await;
        crash_point("acted");
        let acted = match acted {
            Ok(Acted::Each(fates)) => return self.record_each(node, items, &fates, is_copy).await,
            // The adapter names what it may have sent, so it has sent none of these.
            Err(fault) if is_copy => {
                items.iter_mut().for_each(|item| item.settle(ItemState::Pending, None));
                return self.save(items).await.and(Err(fault.into()));
            }
            Ok(Acted::Count(count)) => Ok(count),
            Err(fault) => Err(fault),
        };
        let size = items.len() as u64;
        match acted {
            Ok(count) if count >= size => {
                items.iter_mut().for_each(|item| item.settle(ItemState::Done, None))
            }
            // If this fails too they stay marked, and a resume settles them.
            _ => match (self.present(node, &items).await, &acted) {
                (Ok(present), _) => repair::settle_batch(&mut items, acted.clone().ok(), |item| {
                    present.contains(&item.id)
                }),
                (Err(refusal), Ok(_)) => return Err(refusal),
                (Err(_), Err(_)) => {}
            },
        }
        let has_progressed = items.iter().any(|item| item.state != ItemState::Pending);
        self.save(items).await?;
        crash_point("recorded");
        match acted? {
            count if count > size || !has_progressed => Err(RepairError::Conflict(format!(
                "the broker acted on {count} for a batch of {size}, so some that arrived since the preview have the same ids as these; plan a new job",
                count = counted(count, "message")
            ))),
            _ => Ok(()),
        }
    }

    async fn record_each(
        &mut self,
        node: &Node,
        mut items: Vec<Item>,
        fates: &HashMap<i64, Fate>,
        is_copy: bool,
    ) -> Outcome {
        for item in &mut items {
            match fates.get(&item.id) {
                Some(Fate::Done) => item.settle(ItemState::Done, None),
                Some(Fate::Left(reason)) => item.skip(reason),
                Some(Fate::Unconfirmed) => {
                    item.settle(ItemState::InDoubt, Some(repair::UNCONFIRMED))
                }
                Some(Fate::Untried) => item.settle(ItemState::Pending, None),
                None => item.skip(repair::GONE),
            }
        }
        let count = |state| items.iter().filter(|item| item.state == state).count();
        let (not_done, in_doubt) =
            (items.len() - count(ItemState::Done), count(ItemState::InDoubt));
        if let Some(deaths) = self.deaths.get_mut(&node.name) {
            deaths.replayed -= not_done as u64;
        }
        if is_copy {
            let job = self.job.clone();
            self.claim.jobs.store(move |store| store.update_replayed(&job, &items)).await?;
        } else {
            self.save(items).await?;
        }
        crash_point("recorded");
        if in_doubt > 0 {
            return Err(RepairError::Unavailable(format!(
                "the broker did not confirm {in_doubt}; resume the job when it is well again",
                in_doubt = counted(in_doubt, "message")
            )));
        }
        Ok(())
    }

    /// Skips those that cannot be archived whole.
    async fn archive(&mut self, node: &Node, path: PathBuf, items: &mut [Item]) -> Outcome {
        let wanted: Vec<Item> = items.iter().filter(|item| !item.is_archived).cloned().collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let failed = |error| {
            RepairError::Unavailable(format!(
                "cannot write {}: {error}; check the disk's free space",
                path.display()
            ))
        };
        let mut archive =
            block_in_place(|| Archive::open(&path, self.job.archive_bytes)).map_err(failed)?;
        let (mut is_whole, mut written) = (HashMap::default(), Ok(()));
        let mut visit = |(id, message): (i64, Message)| {
            is_whole.insert(id, !message.body_truncated);
            if !message.body_truncated {
                written = archive.add(&message);
            }
            if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        node.dead_letters.read_whole(&self.job.plan.queue, &wanted, &mut visit).await?;
        self.job.archive_bytes =
            written.and_then(|()| block_in_place(|| archive.finish())).map_err(failed)?;
        for item in items.iter_mut().filter(|item| !item.is_archived) {
            match is_whole.get(&item.id) {
                Some(true) => item.is_archived = true,
                Some(false) => item.skip(repair::NOT_ARCHIVED),
                None => item.skip(repair::GONE),
            }
        }
        Ok(())
    }

    /// Why a replay should stop, if it should. After its first messages it waits to find out.
    async fn futility(&mut self, is_trial: bool) -> Outcome<Option<String>> {
        let (mut deaths, give_up_at) =
            (std::mem::take(&mut self.deaths), Instant::now() + CANARY_PATIENCE);
        for (node, deaths) in &mut deaths {
            let node = self.node(node)?;
            let targets = loop {
                let mut targets = Vec::new();
                for name in deaths.targets() {
                    let known = self.queue(&node, &name, QUEUE_STATE_AGE).await?;
                    let is_awaited =
                        is_trial && known.as_ref().is_some_and(|it| it.counters.consumers > 0);
                    targets.extend(if is_awaited {
                        self.queue(&node, &name, Duration::ZERO).await?
                    } else {
                        known
                    });
                }
                let is_worth_waiting =
                    is_trial && self.job.plan.rate.is_none() && self.claim.stop.borrow().is_none();
                if !is_worth_waiting || deaths.is_settled(&targets) || Instant::now() > give_up_at {
                    break targets;
                }
                tokio::time::sleep(CANARY_POLL).await;
            };
            deaths.count(&node, &self.job.plan.queue, &targets, is_trial).await?;
        }
        let (died, replayed) = deaths
            .values()
            .fold((0, 0), |(died, replayed), it| (died + it.died, replayed + it.replayed));
        self.deaths = deaths;
        Ok(repair::is_futile(died, replayed).then(|| {
            format!(
                "{died} of the {replayed} have died again; mend the consumer, then resume the job",
                replayed = counted(replayed, "replayed message")
            )
        }))
    }
}
