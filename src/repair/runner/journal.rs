//! Keeps a run's archive and items on disk ahead of what the broker is asked to do.

use async_trait::async_trait;
use foldhash::HashMap;

use super::JobContext;
use crate::brokers::BrokerError;
use crate::brokers::repair::Journal;
use crate::model::message::Message;
use crate::model::repair::{Item, ItemOutcome, Run};
use crate::repair::{Outcome, RepairError, crash_point};

/// A message waits in memory until it is begun, so that the archive holds none that stayed in the
/// queue. Past this many bytes, messages are written at once.
const MAX_STAGED_BYTES: usize = 16 << 20;

pub struct Recorder<'a> {
    pub run: Run,
    pub context: &'a mut dyn JobContext,
    /// The job copies records that stay in their source, as in a log.
    pub is_copy: bool,
    has_archive: bool,
    /// The items whose lines were written since the last save.
    unsynced: Vec<usize>,
    /// After a failed write the archive's end is not known, so nothing more is written.
    failure: Option<RepairError>,
}

fn line_of(message: &Message) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("a message has only text as keys");
    line.push(b'\n');
    line
}

impl<'a> Recorder<'a> {
    pub fn new(
        run: Run,
        context: &'a mut dyn JobContext,
        has_archive: bool,
        is_copy: bool,
    ) -> Self {
        Self { run, context, is_copy, has_archive, unsynced: Vec::new(), failure: None }
    }

    fn needs_archiving(&self, position: usize) -> bool {
        self.has_archive && !self.run.items()[position].is_archived
    }

    pub fn archive(&mut self, position: usize, message: &Message) -> Outcome {
        if self.needs_archiving(position) {
            self.write(position, &line_of(message))
        } else {
            Ok(())
        }
    }

    fn write(&mut self, position: usize, line: &[u8]) -> Outcome {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.unsynced.push(position);
        self.run.set_archived(position, true);
        self.context.archive(line).map_err(|error| self.fail(error))
    }

    pub async fn save(&mut self) -> Outcome {
        self.failure.clone().map_or(Ok(()), Err)?;
        let items = self.run.unsaved();
        if !items.is_empty() {
            let saved = self.context.save(items, self.run.progress(), self.is_copy).await;
            saved.map_err(|error| self.fail(error))?;
        }
        self.run.note_saved();
        self.unsynced.clear();
        Ok(())
    }

    /// Records a failed write. The job ends, and its archive is truncated to the last save.
    fn fail(&mut self, error: RepairError) -> RepairError {
        for position in self.unsynced.drain(..) {
            self.run.set_archived(position, false);
        }
        self.failure.insert(error).clone()
    }
}

pub struct BatchJournal<'a, 'b> {
    recorder: &'a mut Recorder<'b>,
    positions: HashMap<i64, usize>,
    staged: HashMap<usize, Vec<u8>>,
    staged_bytes: usize,
}

impl<'a, 'b> BatchJournal<'a, 'b> {
    pub fn new(recorder: &'a mut Recorder<'b>, items: &[Item]) -> Self {
        let positions = items.iter().map(|item| (item.id, item.position as usize)).collect();
        Self { recorder, positions, staged: HashMap::default(), staged_bytes: 0 }
    }

    fn unstage(&mut self, position: usize) -> Option<Vec<u8>> {
        self.staged.remove(&position).inspect(|line| self.staged_bytes -= line.len())
    }

    async fn mark(&mut self, positions: &[usize]) -> Outcome {
        if self.recorder.is_copy {
            self.recorder.context.check_peers().await?;
        }
        for position in positions {
            if let Some(line) = self.unstage(*position) {
                self.recorder.write(*position, &line)?;
            }
            self.recorder.run.begin(*position);
        }
        self.recorder.save().await
    }
}

fn as_error(error: RepairError) -> BrokerError {
    BrokerError::transient(error.to_string())
}

#[async_trait]
impl Journal for BatchJournal<'_, '_> {
    fn archive(&mut self, id: i64, message: &Message) -> Result<(), BrokerError> {
        let position = self.positions[&id];
        if !self.recorder.needs_archiving(position) || self.staged.contains_key(&position) {
            return Ok(());
        }
        let line = line_of(message);
        if self.staged_bytes + line.len() > MAX_STAGED_BYTES {
            return self.recorder.write(position, &line).map_err(as_error);
        }
        self.staged_bytes += line.len();
        self.staged.insert(position, line);
        Ok(())
    }

    async fn begin(&mut self, ids: &[i64]) -> Result<(), BrokerError> {
        let positions: Vec<usize> = ids.iter().map(|id| self.positions[id]).collect();
        if let Err(error) = self.mark(&positions).await {
            for position in positions {
                self.recorder.run.undo_begin(position);
            }
            return Err(as_error(error));
        }
        crash_point("marked");
        Ok(())
    }

    fn record(&mut self, id: i64, outcome: ItemOutcome) {
        let position = self.positions[&id];
        self.unstage(position);
        self.recorder.run.record(position, outcome);
    }

    fn should_stop(&self) -> bool {
        self.recorder.context.stop_request().is_some()
    }
}
