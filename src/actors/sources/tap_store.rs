//! Stores the taps that users have started, and resumes them when the agent starts.

use std::time::Duration;

use tokio::task::{JoinHandle, spawn_blocking};

use crate::actors::WatchedBroker;
use crate::clock;
use crate::model::Timestamp;
use crate::model::capture::tap::{TapChange, TapSchedule};
use crate::model::glob::Glob;
use crate::store::{self, AuditEntry, Database, Reader, StoredTaps};

/// A database that is locked must not keep a tap from being checked or removed.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct TapStore {
    written: StoredTaps,
    writing: Option<JoinHandle<store::Result<StoredTaps>>>,
    has_warned: bool,
}

impl TapStore {
    /// A write that fails is tried again at the next call.
    pub async fn keep_current(&mut self, broker: &WatchedBroker, database: &Database) {
        let TapSchedule { mut specs, changed_at, is_suspended, .. } =
            broker.tap_schedule.borrow().clone();
        specs.retain(|spec| !spec.is_configured);
        let taps = StoredTaps { specs, changed_at };
        let name = &broker.config.name;
        let is_changed = taps != self.written && changed_at != Timestamp::MIN && !is_suspended;
        if is_changed && self.writing.is_none() {
            let name = name.clone();
            let database = database.clone();
            self.writing =
                Some(spawn_blocking(move || taps.record(&database, &name).map(|()| taps)));
        }

        let Some(writing) = &mut self.writing else { return };
        let Ok(outcome) = tokio::time::timeout(LONGEST_WAIT, writing).await else { return };
        self.writing = None;
        match outcome {
            Ok(Ok(taps)) => {
                self.written = taps;
                self.has_warned = false;
            }
            Ok(Err(error)) if !std::mem::replace(&mut self.has_warned, true) => tracing::warn!(
                "cannot store the taps of broker {name}: {error}; after a restart, check them with `brokerscope tap`"
            ),
            _ => {}
        }
    }
}

/// Resumes the stored taps that have not expired.
pub fn resume_taps(broker: &WatchedBroker, database: &Database) -> store::Result<()> {
    let name = &broker.config.name;
    let now = clock::now();
    let Some(StoredTaps { mut specs, changed_at }) = Reader::open(database)?.taps(name)? else {
        return Ok(());
    };
    let configured = broker.taps_in_force();
    // A tap replaces an earlier one for the same routes, and the configured tap counts as later.
    specs
        .retain(|spec| spec.is_in_force(now) && configured.iter().all(|it| it.route != spec.route));
    for spec in &specs {
        let subject = spec.route.as_ref().map_or("*", Glob::pattern).to_owned();
        let until = format!("until {}", spec.until.unwrap_or(now).to_iso());
        tracing::info!(
            "broker {name}: the tap on {subject} goes on {until}; `brokerscope tap --stop` ends it"
        );
        let actor = "brokerscope".to_owned();
        let action = "TAP_RESUMED".to_owned();
        AuditEntry {
            at: now,
            actor,
            action,
            broker: name.to_string(),
            subject,
            detail: Some(until),
            job: None,
        }
        .record(database)?;
    }
    broker.change_taps_while_stopped(TapChange::Restore { specs, changed_at: changed_at.min(now) });
    Ok(())
}
