//! A dry run: reads the queue, freezes the selection, and says what stands in the job's way.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{BrokerHandle, JobManager, Located, Outcome, RepairError, entry};
use crate::brokers::Node;
use crate::brokers::repair::Scope;
use crate::clock;
use crate::config::values::parse_instant;
use crate::model::Name;
use crate::model::ids::mix;
use crate::model::plural::{agreeing, counted};
use crate::model::repair::QueueState;
use crate::model::repair::{
    Action, Criteria, Deadlines, Item, ItemState, JobState, MAX_ITEMS, Plan, Select, Selector,
};
use crate::store::Job;

/// Each costs two management calls.
const MAX_TARGETS: usize = 200;
const LONGEST_FILTER: usize = 20_000;
/// In an audit row or a warning. A job's own rows have them all.
const IDS_NAMED: usize = 50;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schema(as = JobRequest)]
pub struct Request {
    pub action: Action,
    /// Needed only if the agent has several.
    pub broker: Option<String>,
    pub queue: String,
    /// The queue that a move goes to.
    #[serde(alias = "to")]
    pub target: Option<String>,
    pub select: Option<Select>,
    /// The queue's name again, to start at once.
    pub confirm: Option<String>,
    #[serde(default)]
    pub override_cap: bool,
    /// Messages a second.
    pub rate: Option<u32>,
}

fn invalid<T>(message: impl Into<String>) -> Outcome<T> {
    Err(RepairError::Invalid(message.into()))
}

fn listed(ids: impl ExactSizeIterator<Item = i64>) -> String {
    let rest = ids.len().saturating_sub(IDS_NAMED);
    let named: Vec<String> = ids.take(IDS_NAMED).map(|id| id.to_string()).collect();
    named.join(", ") + &if rest > 0 { format!(" and {rest} more") } else { String::new() }
}

impl Request {
    fn criteria(&self, select: &Select) -> Outcome<Criteria> {
        let is_everything =
            Select { include_stale: false, force: false, node: None, ..select.clone() }
                == Select::default();
        match (self.action, &self.target) {
            (Action::Move, None) => return invalid("a move needs a `target` queue"),
            (Action::Move, Some(target)) if *target == self.queue => {
                return invalid("the target is the queue itself; name another");
            }
            (Action::Move, _) => {}
            (_, Some(_)) => return invalid("only a move takes a `target`; leave it out"),
            (Action::Delete, _) if is_everything => {
                return invalid(
                    "a delete needs ids, a filter, a group, `since` or a limit; purge removes everything",
                );
            }
            _ => {}
        }
        if select
            .filter
            .as_ref()
            .is_some_and(|filter| filter.trim().is_empty() || filter.len() > LONGEST_FILTER)
        {
            return invalid(format!(
                "the filter is empty or over {LONGEST_FILTER} bytes; write a shorter one, or leave it out to select all"
            ));
        }
        if select.limit == Some(0) || self.rate == Some(0) {
            return invalid("a limit or a rate of 0 would do nothing; give 1 or more, or none");
        }
        let ids = select.ids.iter().flatten().map(|id| {
            let number = id.as_i64().or_else(|| id.as_str()?.trim().parse().ok());
            number.ok_or_else(|| {
                RepairError::Invalid(format!(
                    "{id} is not a message's id; give the number that a browse shows as `id`"
                ))
            })
        });
        let ids =
            select.ids.as_ref().map(|_| ids.collect::<Outcome<BTreeSet<i64>>>()).transpose()?;
        let since =
            select.since.as_deref().map(|text| parse_instant(text, clock::now())).transpose();
        Ok(Criteria {
            ids,
            group: select.group.clone(),
            since: since.map_err(RepairError::Invalid)?,
            limit: select.limit,
            ..Criteria::default()
        })
    }
}

/// Changes whenever a message leaves the queue on any node.
pub fn departures(found: &[(Node, QueueState)]) -> u64 {
    found.iter().fold(0, |all, (_, queue)| mix(all, queue.departures()))
}

/// Why nothing may be put on a queue, if that is so.
pub fn obstacle(name: &str, target: Option<&QueueState>) -> Option<String> {
    match target {
        None => Some(format!("the queue {name} does not exist")),
        Some(queue) => queue.hazard.map(|hazard| format!("the queue {name} {hazard}")),
    }
}

impl JobManager {
    /// Returns the new job's id. `left_out` warns of the nodes that only other members reach.
    pub async fn plan(
        &self,
        request: &Request,
        actor: &str,
        left_out: Vec<String>,
    ) -> Outcome<String> {
        let (site, select) =
            (self.site(request.broker.as_deref())?, request.select.clone().unwrap_or_default());
        let mut criteria = request.criteria(&select)?;
        let id = format!("{:012x}", uuid::Uuid::new_v4().as_u64_pair().1 & 0xffff_ffff_ffff);
        let record = |action, detail: String| {
            entry(actor, action, &site.config.name, &request.queue, format!("job {id}: {detail}"))
        };
        let mut asked = serde_json::json!(Select { ids: None, ..select.clone() });
        if let Some(given) = asked.as_object_mut() {
            given.retain(|_, value| !value.is_null() && *value != false);
        }
        let asked =
            if asked == serde_json::json!({}) { "any".to_owned() } else { asked.to_string() };
        let ids = criteria.ids.as_ref().map(|ids| format!(", ids {}", listed(ids.iter().copied())));
        let target = request.target.as_ref().map(|target| format!(" to {target}"));
        self.audit(record(
            "JOB_PREVIEW",
            format!(
                "{}{} of {asked}{}",
                request.action,
                target.unwrap_or_default(),
                ids.unwrap_or_default()
            ),
        ))
        .await?;

        if request.action == Action::Replay && !select.include_stale {
            let (broker, rules) = (site.config.name.clone(), site.config.routes.clone());
            let recorded = self.recorded_deadlines(&broker).await?;
            criteria.deadlines = Some(Deadlines { recorded, broker, rules });
        }
        if !request.action.may_destroy() && !select.force {
            let (broker, queue) = (site.config.name.clone(), request.queue.clone());
            self.learn_replays(&broker, &queue).await?;
            criteria.replayed = self.store(move |store| store.replayed(&broker, &queue)).await?;
        }
        let (mut plan, items, departures) = match self.freeze(site, request, select, criteria).await
        {
            Ok(frozen) => frozen,
            Err(refusal) => {
                self.audit(record("JOB_REFUSED", refusal.to_string())).await?;
                return Err(refusal);
            }
        };
        plan.exact &= left_out.is_empty();
        plan.warnings.extend(left_out.into_iter().chain(self.warning_of_absence()));
        plan.archive = plan.archive.map(|_| self.archive_path(&id).display().to_string());
        if plan.count > self.bulk_cap {
            plan.warnings.push(format!(
                "this is more than safety.bulk_cap ({}), so it needs overrideCap (--override-cap)",
                self.bulk_cap
            ));
        }
        let planned = record(
            "JOB_PLANNED",
            format!(
                "{} {}: {}",
                plan.action,
                counted(plan.count, "message"),
                listed(items.iter().map(|item| item.id))
            ),
        );
        let job = Job {
            seq: 0,
            id: id.clone(),
            created_at: clock::now(),
            state: JobState::Planned,
            message: None,
            plan,
            departures,
            archive_bytes: 0,
        };
        self.store(move |store| store.add(&job, &items, &planned)).await.map(|()| id)
    }

    async fn freeze(
        &self,
        site: &BrokerHandle,
        request: &Request,
        select: Select,
        criteria: Criteria,
    ) -> Outcome<(Plan, Vec<Item>, u64)> {
        let _turn = self.scans.acquire().await;
        let Located { found, faults } = site.locate(&request.queue, select.node.as_deref()).await?;
        let mut warnings: Vec<String> =
            faults.iter().map(|fault| format!("a node is left out: {fault}")).collect();
        let mut selector = Selector::new(
            request.action,
            criteria,
            request.target.as_deref().map(Name::from),
            clock::now(),
        );
        let (mut exact, mut can_archive) = (faults.is_empty(), true);
        for (node, queue) in &found {
            let (before, mut seen, mut reach) = (selector.items.len(), 0, 0);
            let mut visit = |letter| -> ControlFlow<()> {
                let selected = selector.items.len();
                let flow = selector.add(&node.name, letter);
                seen += 1;
                reach = if selector.items.len() > selected { seen } else { reach };
                flow
            };
            if let Some(filter) = &select.filter {
                node.dead_letters.scan(&queue.name, Scope::Filter(filter), &mut visit).await?;
            } else if !super::scan_all(node, queue, &mut visit).await? {
                exact = false;
                warnings.push(format!(
                    "only {seen} of the {} messages that the broker counts could be read",
                    queue.counters.waiting()
                ));
            }
            check_targets(node, request, &mut selector, &mut warnings).await?;

            let acted_on = selector.items[before..]
                .iter()
                .filter(|item| item.state == ItemState::Pending)
                .count() as u64;
            // What a filter passes over is not seen, and may be all the rest.
            let reach = if select.filter.is_some() { queue.counters.depth } else { reach };
            let passed_over = if acted_on == 0 { 0 } else { reach.saturating_sub(acted_on) };
            let limits = node.dead_letters.limits(queue, request.action, passed_over).await?;
            can_archive &= limits.can_archive;
            warnings.extend(limits.warnings);
            let (hidden, consumers) =
                (queue.counters.in_delivery + queue.counters.scheduled, queue.counters.consumers);
            let reach = queue
                .reach
                .filter(|reach| queue.counters.waiting() > *reach && !selector.is_full());
            warnings.extend(
                reach.map(|reach| {
                    format!("only the first {reach} messages of the queue can be read")
                }),
            );
            exact &= hidden == 0 && reach.is_none();
            warnings.extend((hidden > 0).then(|| {
                format!(
                    "{hidden} in delivery or scheduled, and out of a job's reach",
                    hidden = agreeing(hidden, "message is", "messages are")
                )
            }));
            warnings.extend((consumers > 0 && !queue.is_log).then(|| {
                format!(
                    "the queue has {consumers}, which may take messages first",
                    consumers = counted(consumers, "consumer")
                )
            }));
        }

        if let Some(id) = selector.ambiguous_id() {
            return invalid(format!("several nodes have a message {id}; name one as `node`"));
        }
        let missing = selector.missing_ids();
        warnings.extend((!missing.is_empty()).then(|| {
            format!(
                "not found among the waiting messages that match: {}",
                listed(missing.into_iter())
            )
        }));
        warnings.extend((selector.left_out > 0).then(|| {
            format!(
                "{} been replayed before",
                agreeing(
                    selector.left_out,
                    "message is left out, as it has",
                    "messages are left out, as they have"
                )
            )
        }));
        warnings.extend(selector.is_cut.then(|| {
            format!("a job takes at most {MAX_ITEMS} messages; run another for the rest")
        }));
        exact &= !selector.is_cut;
        let items = selector.finish();
        let goes_alone = |item: &Item| {
            let node = found.iter().find(|(node, _)| node.name == item.node);
            node.is_some_and(|(node, _)| {
                node.dead_letters.batch_length(&[item.clone(), item.clone()]) == 1
            })
        };
        let singly = items
            .iter()
            .filter(|item| {
                item.handle.is_none() && item.state == ItemState::Pending && goes_alone(item)
            })
            .count();
        warnings.extend((singly > 0).then(|| format!("{singly} cannot be told apart by a filter: each takes a management call, and is skipped if it is paged to disk", singly = counted(singly, "message"))));
        warnings.extend(items.is_empty().then(|| "no message matches".to_owned()));
        if request.action.may_destroy() && !can_archive {
            warnings.push("the messages CANNOT BE ARCHIVED, as they cannot be read whole just now, so this cannot be undone".to_owned());
        }
        let mut said = BTreeSet::new();
        warnings.retain(|warning| said.insert(warning.clone()));
        let plan = Plan {
            action: request.action,
            broker: site.config.name.to_string(),
            queue: request.queue.clone(),
            target: request.target.clone(),
            select: Select { ids: None, ..select },
            count: items.len() as u64,
            exact,
            warnings,
            archive: (request.action.may_destroy() && can_archive).then(String::new),
            rate: request.rate,
        };
        Ok((plan, items, departures(&found)))
    }
}

/// Skips what would not arrive. A move with such a target is refused as a whole.
async fn check_targets(
    node: &Node,
    request: &Request,
    selector: &mut Selector,
    warnings: &mut Vec<String>,
) -> Outcome {
    let mut targets: Vec<_> =
        selector.origins.drain().map(|((_, queue), address)| (queue, address)).collect();
    targets.extend(
        request.target.as_deref().filter(|_| targets.is_empty()).map(|name| (name.into(), None)),
    );
    targets.sort();
    let mut obstacles = foldhash::HashMap::default();
    for (index, (name, address)) in targets.into_iter().enumerate() {
        if index >= MAX_TARGETS {
            obstacles.insert(
                name,
                format!("a job replays to at most {MAX_TARGETS} queues; run another for the rest"),
            );
            continue;
        }
        let target = node.dead_letters.queue(&name).await?;
        let found = obstacle(&name, target.as_ref()).or_else(|| match (&target, address) {
            _ if *name == *request.queue => Some("it came from this very queue".to_owned()),
            (Some(target), Some(address)) if target.address != address => {
                Some(format!("the queue {name} is no longer on the address {address}"))
            }
            _ => None,
        });
        let caveat = target.as_ref().and_then(|target| target.caveat);
        warnings.extend(caveat.map(|caveat| format!("the queue {name} {caveat}")));
        match found {
            Some(obstacle) if request.action == Action::Move => {
                let message = format!("{obstacle} on {}; choose another target", node.name);
                return Err(if target.is_none() {
                    RepairError::NotFound(message)
                } else {
                    RepairError::Invalid(message)
                });
            }
            Some(obstacle) => drop(obstacles.insert(name, obstacle)),
            None if request.action == Action::Replay
                && target.is_some_and(|it| it.counters.consumers == 0) =>
            {
                warnings.push(format!(
                    "{name} has no consumer that the broker lists, so nothing may show whether its messages fail again"
                ));
            }
            None => {}
        }
    }
    for item in selector
        .items
        .iter_mut()
        .filter(|item| item.node == node.name && item.state == ItemState::Pending)
    {
        if let Some(obstacle) = item.target.as_ref().and_then(|target| obstacles.get(target)) {
            item.skip(obstacle);
        }
    }
    Ok(())
}
