//! Checks a request for a job, has it previewed, and stores the result.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::preview::preview;
use super::{BrokerHandle, JobManager, Outcome, RepairError, entry};
use crate::clock;
use crate::model::explain::plural::counted;
use crate::model::repair::{
    Action, Criteria, Deadlines, Edit, Item, JobState, Plan, Planner, Progress, QueueSemantics,
    Replays, Search, Select, listed,
};
use crate::store::{AuditEntry, Job};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schema(as = JobRequest)]
pub struct Request {
    pub action: Action,
    /// Needed only if the agent has several.
    pub broker: Option<String>,
    pub queue: String,
    /// The queue that a move goes to.
    pub target: Option<String>,
    pub select: Option<Select>,
    /// Changes to the copy, in a replay of one message.
    pub edit: Option<Edit>,
    /// The queue's name again, to start at once.
    pub confirm: Option<String>,
    #[serde(default)]
    pub override_cap: bool,
    /// Messages a second. 0 is no limit.
    pub rate: Option<u32>,
}

fn invalid<T>(message: impl Into<String>) -> Outcome<T> {
    Err(RepairError::Invalid(message.into()))
}

impl Request {
    pub fn new(action: Action, broker: Option<String>, queue: String, select: Select) -> Self {
        let select = Some(select);
        Self {
            action,
            broker,
            queue,
            target: None,
            select,
            edit: None,
            confirm: None,
            override_cap: false,
            rate: None,
        }
    }

    fn criteria(&self, select: &Select, semantics: QueueSemantics) -> Outcome<Criteria> {
        let is_everything = !select.goes_by_content() && select.limit.is_none();
        match (self.action, &self.target) {
            (Action::Restore, _) => {
                return invalid("a restore undoes a delete or a purge; ask for that job's undo");
            }
            (action, _) if action != Action::Replay && self.edit.is_some() => {
                return invalid("only a replay takes an `edit`; leave it out");
            }
            (Action::Move, None) => return invalid("a move needs a `target` queue"),
            (Action::Move, Some(target)) if *target == self.queue => {
                return invalid("the target is the queue itself; name another");
            }
            (Action::Move, _) => {}
            (_, Some(_)) => return invalid("only a move takes a `target`; leave it out"),
            (Action::Delete, _) if is_everything => {
                return invalid(
                    "a delete needs ids, a condition or a limit; purge removes everything",
                );
            }
            _ => {}
        }
        if select.limit == Some(0) {
            return invalid("a limit of 0 would do nothing; give 1 or more, or none");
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
        let search = Search::new(select, semantics, clock::now()).map_err(RepairError::Invalid)?;
        Ok(Criteria { ids, search, limit: select.limit, ..Criteria::default() })
    }
}

/// What was asked, for the audit log.
fn describe(request: &Request, select: &Select, criteria: &Criteria) -> String {
    let mut asked = serde_json::json!(Select { ids: None, ..select.clone() });
    if let Some(given) = asked.as_object_mut() {
        given.retain(|_, value| {
            !value.is_null() && *value != false && *value != serde_json::json!([])
        });
    }
    let conditions = (asked != serde_json::json!({})).then(|| asked.to_string());
    let ids = criteria.ids.as_ref().map(|ids| format!("ids {}", listed(ids.iter().copied())));
    let asked = conditions.into_iter().chain(ids).reduce(|all, it| format!("{all}, {it}"));
    let target = request.target.as_ref().map(|target| format!(" to {target}"));
    format!(
        "{}{} of {}",
        request.action,
        target.unwrap_or_default(),
        asked.as_deref().unwrap_or("any")
    )
}

impl JobManager {
    /// Previews and stores a job, and returns its id. `left_out` has the warnings about nodes that
    /// only other members reach.
    pub async fn plan(
        &self,
        request: &Request,
        actor: &str,
        left_out: Vec<String>,
    ) -> Outcome<String> {
        let broker = self.broker_handle(request.broker.as_deref())?;
        let mut select = request.select.clone().unwrap_or_default();
        let criteria = request.criteria(&select, broker.adapter.queue_semantics())?;
        let id = format!("{:012x}", uuid::Uuid::new_v4().as_u64_pair().1 & 0xffff_ffff_ffff);
        let record = |action, detail: String| AuditEntry {
            job: Some(id.to_string()),
            ..entry(
                actor,
                action,
                &broker.config.name,
                &request.queue,
                format!("job {id}: {detail}"),
            )
        };
        self.audit(record("JOB_PREVIEW", describe(request, &select, &criteria))).await?;

        select.ids =
            criteria.ids.as_ref().map(|ids| ids.iter().map(|id| id.to_string().into()).collect());
        let mut asked = Plan {
            target: request.target.clone(),
            select,
            rate: request.rate.filter(|rate| *rate > 0),
            edited: request.edit.is_some(),
            ..Plan::new(request.action, &broker.config.name, &request.queue)
        };
        asked.archive = Some(self.archives.path(&id, asked.keeps_archive()).display().to_string());
        let frozen = async {
            let (plan, items) = self.freeze(broker, asked, criteria, left_out).await?;
            let edit = match request.edit.clone() {
                Some(edit) => Some(self.prepare_edit(&id, broker, (&plan, &items), edit).await?),
                None => None,
            };
            Outcome::Ok((plan, items, edit))
        };
        let (mut plan, items, edit) = match frozen.await {
            Ok(frozen) => frozen,
            Err(error) => {
                self.audit(record("JOB_REFUSED", error.to_string())).await?;
                return Err(error);
            }
        };

        plan.warnings.extend(self.warning_of_absence());
        let selection = match plan.holding_queue {
            Some(_) => "from the head of the queue".to_owned(),
            None => listed(items.iter().map(|item| item.id)),
        };
        let count = counted(plan.count, "message");
        let edit = edit.map(|changes| format!("; edited: {changes}")).unwrap_or_default();
        let planned = record("JOB_PLANNED", format!("{} {count}: {selection}{edit}", plan.action));
        self.add_job(&id, plan, items, planned).await.map(|()| id)
    }

    /// Stores a preview.
    pub(super) async fn add_job(
        &self,
        id: &str,
        mut plan: Plan,
        items: Vec<Item>,
        planned: AuditEntry,
    ) -> Outcome {
        let cap = self.config.bulk_cap;
        if plan.count > cap {
            plan.warnings.push(format!(
                "this is more than safety.bulk_cap ({cap}), so its start must override that limit"
            ));
        }
        let job = Job {
            seq: 0,
            id: id.to_owned(),
            created_at: clock::now(),
            state: JobState::Planned,
            message: None,
            plan,
            progress: Progress::default(),
            archive_bytes: 0,
        };
        let preview_bytes = self.config.agent.max_database_size / 10;
        self.store(move |store| store.add(&job, &items, &planned, preview_bytes)).await
    }

    async fn freeze(
        &self,
        broker: &BrokerHandle,
        asked: Plan,
        mut criteria: Criteria,
        left_out: Vec<String>,
    ) -> Outcome<(Plan, Vec<Item>)> {
        self.add_deadlines(&mut criteria, &asked, broker).await?;
        self.add_replayed(&mut criteria, &asked).await?;
        let located = broker.locate(&asked.queue, asked.select.node.as_deref()).await?;
        criteria.parked = self.parked_origins(&asked.broker, &located.found).await?;
        let queue = asked.queue.clone();
        let mut planner = Planner::new(asked, criteria, clock::now());
        let unreached = located.errors.iter().map(|error| format!("a node is left out: {error}"));
        for warning in unreached.chain(left_out) {
            planner.warn_of_omission(warning);
        }
        let (sources, nodes) = (located.job_sources(), broker.job_nodes());
        let work =
            |progress: Arc<_>| async move { preview(planner, &sources, &nodes, &progress).await };
        self.scans.run(&broker.config.name, &queue, work).await
    }

    pub(super) async fn add_deadlines(
        &self,
        criteria: &mut Criteria,
        plan: &Plan,
        broker: &BrokerHandle,
    ) -> Outcome {
        if plan.action == Action::Replay && !plan.select.include_stale {
            let rules = (*broker.config.routes.get()).clone();
            let broker = broker.config.name.clone();
            let recorded = self.recorded_deadlines(&broker).await?;
            criteria.deadlines = Some(Deadlines { recorded, broker, rules });
        }
        Ok(())
    }

    pub(super) async fn add_replayed(&self, criteria: &mut Criteria, plan: &Plan) -> Outcome {
        if !plan.action.may_destroy() {
            let broker = plan.broker.clone();
            let queue = plan.queue.clone();
            self.learn_replays(&broker, &queue).await?;
            let marks = self.store(move |store| store.replayed(&broker, &queue)).await?;
            criteria.replays =
                Replays { marks, is_forced: plan.select.force, is_edit: plan.edited };
        }
        Ok(())
    }
}
