//! Plans the job that undoes a delete or a purge, by sending the archived messages back.
//!
//! A job has one undo, whose id is derived from its own. Once the undo has started, the job records
//! that and cannot be resumed, or it would remove the same messages again.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use serde::Deserialize;

use super::{JobManager, Outcome, RepairError, entry};
use crate::model::explain::plural::{agreeing, counted};
use crate::model::repair::{Action, Item, ItemState, JobState, MAX_ITEMS, Plan, obstacle};
use crate::store::{AuditEntry, ItemCounts, Job};

/// A message in doubt may have been removed, so it is restored too.
const REMOVED: [ItemState; 3] = [ItemState::Done, ItemState::InDoubt, ItemState::Acting];
const NOT_IN_ARCHIVE: &str = "the archive does not have it";

fn removed(counts: &ItemCounts) -> u64 {
    REMOVED.into_iter().map(|state| counts.count(state)).sum()
}

/// Why a job cannot be undone, if it cannot.
pub fn undo_obstacle(job: &Job, counts: &ItemCounts) -> Option<&'static str> {
    match job.plan.action {
        Action::Delete | Action::Purge if job.state == JobState::Running => {
            Some("it is running; cancel it first")
        }
        Action::Delete | Action::Purge if job.plan.undone_by.is_some() => {
            Some("it has been undone already")
        }
        Action::Delete | Action::Purge if removed(counts) == 0 => Some("it has removed no message"),
        Action::Delete | Action::Purge => job.plan.archive.is_none().then_some("it has no archive"),
        _ => Some("only a delete or a purge can be"),
    }
}

/// The part of an archived message that tells which item it is.
#[derive(Deserialize)]
struct Archived {
    id: String,
    node: Option<String>,
}

/// Makes an item for each removed message, in the archive's order. Its handle is its line's offset.
fn items_in(archive: &Path, length: u64, removed: Vec<Item>, queue: &str) -> io::Result<Vec<Item>> {
    let mut unseen = HashMap::<i64, VecDeque<Item>>::default();
    for item in removed {
        unseen.entry(item.id).or_default().push_back(item);
    }
    let mut items = Vec::new();
    let target = Some(queue.into());
    let mut add = |original: Item, offset: Option<usize>| {
        let mut item = Item::new(items.len(), &original.node, original.id);
        (item.identity, item.target) = (original.identity, Option::clone(&target));
        match offset {
            Some(offset) => item.handle = Some(offset.to_string()),
            None => item.skip(NOT_IN_ARCHIVE),
        }
        items.push(item);
    };
    let mut offset = 0;
    for line in BufReader::new(std::fs::File::open(archive)?.take(length)).split(b'\n') {
        let line = line?;
        let Archived { id, node } = serde_json::from_slice(&line)?;
        let is_own = |item: &Item| node.as_deref().is_none_or(|node| *node == *item.node);
        let same_id = id.parse().ok().and_then(|id| unseen.get_mut(&id));
        if let Some(item) = same_id.and_then(|all| all.remove(all.iter().position(is_own)?)) {
            add(item, Some(offset));
        }
        offset += line.len() + 1;
    }
    unseen.into_values().flatten().for_each(|item| add(item, None));
    Ok(items)
}

impl JobManager {
    /// Previews the undo of a job, and returns the undo's id. An undo that has started is returned as
    /// it is.
    pub async fn plan_undo(&self, id: &str, actor: &str) -> Outcome<String> {
        let job = self.job(id).await?;
        let undo_id = format!("{id}-undo");
        if job.plan.undone_by.is_some() && self.job(&undo_id).await.is_ok() {
            return Ok(undo_id);
        }
        let counts = self.check_undoable(&job).await?;
        let Plan { broker, queue, archive, .. } = job.plan.clone();
        let located = self.broker_handle(Some(&broker))?.locate(&queue, None).await?;
        if let Some(why) = located.found.iter().find_map(|(_, it)| obstacle(None, &queue, Some(it)))
        {
            return Err(RepairError::Conflict(format!("job {id} cannot be undone, as {why}")));
        }

        let (path, length) = (PathBuf::from(archive.unwrap_or_default()), job.archive_bytes);
        let gone = self.store(move |store| store.items(&job, &REMOVED, 0, MAX_ITEMS)).await?;
        let items = tokio::task::block_in_place(|| items_in(&path, length, gone, &queue));
        let items = items.map_err(|error| RepairError::of_file("read", &path, &error))?;

        let mut plan = Plan {
            count: items.len() as u64,
            undoes: Some(id.to_owned()),
            ..Plan::new(Action::Restore, &broker, &queue)
        };
        plan.warnings
            .push("the messages go to the end of the queue, and may get new ids".to_owned());
        let in_doubt = removed(&counts) - counts.count(ItemState::Done);
        if in_doubt > 0 {
            let in_doubt = agreeing(in_doubt, "message was", "messages were");
            plan.warnings
                .push(format!("{in_doubt} in doubt, and may be in the queue twice afterwards"));
        }
        let detail = format!(
            "job {undo_id}: restore {} that job {id} removed",
            counted(plan.count, "message")
        );
        let planned = AuditEntry {
            job: Some(undo_id.clone()),
            ..entry(actor, "JOB_PLANNED", &broker, &queue, detail)
        };
        self.add_job(&undo_id, plan, items, planned).await.map(|()| undo_id)
    }

    async fn check_undoable(&self, job: &Job) -> Outcome<ItemCounts> {
        let counts = self.counts(job).await?;
        match undo_obstacle(job, &counts) {
            Some(why) => {
                Err(RepairError::Conflict(format!("job {} cannot be undone: {why}", job.id)))
            }
            None => Ok(counts),
        }
    }

    /// Records that `undo` is about to start. The caller has the queue's claim, so the undone job is
    /// not running.
    pub(super) async fn begin_undo(&self, undo: &Job) -> Outcome {
        let Some(id) = &undo.plan.undoes else { return Ok(()) };
        let mut job = self.job(id).await?;
        if job.plan.undone_by.is_some() {
            return Ok(());
        }
        if removed(&self.check_undoable(&job).await?) != undo.plan.count {
            return Err(RepairError::Conflict(format!(
                "job {id} has removed more messages since this preview; ask for its undo again"
            )));
        }
        job.plan.undone_by = Some(undo.id.clone());
        self.store(move |store| store.set_plan(&job)).await
    }
}
