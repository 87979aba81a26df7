//! Checks a job's targets before each batch, and watches what a replay's messages do there.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::brokers::repair::{ReplayMonitor, Transfer};
use crate::model::repair::{Action, Consumption, Item, QueueState, Run, obstacle};
use crate::model::{Name, TimeDelta, Timestamp};
use crate::repair::Outcome;
use crate::repair::nodes::{JobNode, consumers_elsewhere};

/// A target's state is read again after this long.
const STATE_MAX_AGE: TimeDelta = TimeDelta::seconds(2);

#[derive(Clone, Debug)]
pub enum Verdict {
    Send,
    Skip(Name),
    /// The target does not exist just now.
    Missing(Name),
}

struct Known {
    read_at: Timestamp,
    state: QueueState,
    consumers_elsewhere: u64,
}

pub struct Targets {
    action: Action,
    nodes: Vec<JobNode>,
    source: QueueState,
    /// The last state read of each target, by node and queue name.
    known: HashMap<(Name, Name), Known>,
    /// A monitor for each node that could be reached when the first message was sent.
    monitors: Option<Vec<Box<dyn ReplayMonitor>>>,
    /// The error of the first node for which no monitor could be started.
    unwatched: Option<String>,
}

impl Targets {
    pub fn new(action: Action, nodes: Vec<JobNode>, source: QueueState) -> Self {
        Self { action, nodes, source, known: HashMap::default(), monitors: None, unwatched: None }
    }

    /// Whether this run has found a target on a node before.
    pub fn has_seen(&self, node: &Name, target: &Name) -> bool {
        self.known.contains_key(&(node.clone(), target.clone()))
    }

    async fn read(
        &mut self,
        node: &JobNode,
        name: &Name,
        now: Timestamp,
    ) -> Outcome<Option<&Known>> {
        let key = (node.name.clone(), name.clone());
        if self.known.get(&key).is_none_or(|known| now - known.read_at >= STATE_MAX_AGE) {
            let Some(state) = node.reader.queue(name).await? else { return Ok(None) };
            let consumers_elsewhere = consumers_elsewhere(&self.nodes, &node.name, name).await;
            self.known.insert(key.clone(), Known { read_at: now, state, consumers_elsewhere });
        }
        Ok(self.known.get(&key))
    }

    /// A verdict for each of these items that is open, in their order.
    pub async fn check(
        &mut self,
        run: &mut Run,
        node: &JobNode,
        source: &QueueState,
        positions: &[usize],
        now: Timestamp,
    ) -> Outcome<BTreeMap<usize, Verdict>> {
        let mut verdicts = BTreeMap::new();
        let mut by_target = BTreeMap::<Name, Vec<usize>>::new();
        for position in positions.iter().filter(|position| run.items()[**position].is_open()) {
            verdicts.insert(*position, Verdict::Send);
            // The adapter creates the holding queue and is responsible for it, so that queue is not
            // checked.
            let target = run.items()[*position].target.clone();
            if let Some(target) = target.filter(|it| Some(it) != source.holding_queue.as_ref()) {
                by_target.entry(target).or_default().push(*position);
            }
        }
        let action = self.action;
        for (name, positions) in by_target {
            let known = self.read(node, &name, now).await?;
            let state = known.map(|known| &known.state);
            let refusal = obstacle(Some(&source.name), &name, state).map(Name::from);
            let (None, Some(known)) = (&refusal, known) else {
                let verdict = if known.is_some() { Verdict::Skip } else { Verdict::Missing };
                let verdict = verdict(refusal.unwrap_or_default());
                verdicts.extend(positions.into_iter().map(|position| (position, verdict.clone())));
                continue;
            };

            let items: Vec<&Item> =
                positions.iter().map(|position| &run.items()[*position]).collect();
            let transfer = Transfer {
                action,
                source,
                target: &known.state,
                consumers_elsewhere: known.consumers_elsewhere,
                items: &items,
            };
            let check = node.mutator.check_target(&transfer).await?;
            let skipped: HashMap<i64, Name> = check.skipped.into_iter().collect();
            for item in items {
                if let Some(reason) = skipped.get(&item.id) {
                    verdicts.insert(item.position as usize, Verdict::Skip(reason.clone()));
                }
            }
            if check.has_consumers {
                run.note_consumers(&name);
            }
        }
        Ok(verdicts)
    }

    /// Tells every node's monitor of the items that are about to be replayed.
    pub async fn expect(&mut self, items: &[Item]) -> Outcome {
        if let Some(monitors) = &mut self.monitors {
            for monitor in monitors {
                monitor.expect(items).await?;
            }
            return Ok(());
        }
        let mut monitors = Vec::new();
        for node in &self.nodes {
            let mut monitor = node.mutator.monitor(&self.source);
            match monitor.expect(items).await {
                Ok(()) => monitors.push(monitor),
                Err(error) if items.iter().any(|item| item.node == node.name) => {
                    return Err(error.into());
                }
                Err(error) => drop(self.unwatched.get_or_insert(error.to_string())),
            }
        }
        self.monitors = Some(monitors);
        Ok(())
    }

    pub async fn consumption(
        &mut self,
        awaited: &[(Name, u64)],
    ) -> Outcome<Vec<(Name, Consumption)>> {
        let mut states = Vec::new();
        for (target, sent) in awaited {
            for monitor in self.monitors.iter_mut().flatten() {
                states.push((target.clone(), monitor.consumption(target, *sent).await?));
            }
            let has_known_consumers = self.known.iter().any(|((_, name), known)| {
                name == target && known.state.counters.consumers + known.consumers_elsewhere > 0
            });
            if let (Some(reason), false) = (&self.unwatched, has_known_consumers) {
                states.push((target.clone(), Consumption::Unknown(reason.clone())));
            }
        }
        Ok(states)
    }

    pub async fn count_dead_lettered(&mut self) -> Outcome<Vec<(Name, u64)>> {
        let mut deaths = Vec::new();
        for monitor in self.monitors.iter_mut().flatten() {
            deaths.extend(monitor.count_dead_lettered().await?);
        }
        Ok(deaths)
    }
}
