//! Carries out a batch of an undo: reads messages from an archive, and sends them to their queue.
//!
//! The archive keeps every message, so nothing can be lost here. A message whose send got no answer
//! is sent again by a resume, and is then listed as in doubt.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::path::PathBuf;

use super::Runner;
use crate::brokers::repair::count_arrivals;
use crate::brokers::{ErrorKind, Node};
use crate::model::message::Message;
use crate::model::repair::{Item, ItemOutcome};
use crate::repair::{Outcome, RepairError, crash_point};

/// The most messages that are begun at once, and so the most that a crash leaves in doubt.
const PART_MESSAGES: usize = 500;
const PART_BYTES: usize = 4 << 20;
const NOT_COUNTED: &str =
    "the broker took it, but the queue has counted fewer; check the queue's filter";

pub struct Undo {
    pub archive: PathBuf,
    pub nodes: Vec<Node>,
}

/// Reads the messages of as many of `items` as make one part.
fn read_part<'a>(undo: &Undo, items: impl Iterator<Item = &'a Item>) -> io::Result<Vec<Message>> {
    let mut archive = BufReader::new(File::open(&undo.archive)?);
    let (mut messages, mut bytes) = (Vec::new(), 0);
    for item in items.take(PART_MESSAGES) {
        let offset =
            item.handle.as_deref().unwrap_or_default().parse().map_err(io::Error::other)?;
        archive.seek(SeekFrom::Start(offset))?;
        let mut line = Vec::new();
        bytes += archive.read_until(b'\n', &mut line)?;
        messages.push(serde_json::from_slice(&line)?);
        if bytes > PART_BYTES {
            break;
        }
    }
    Ok(messages)
}

impl Runner<'_> {
    pub(super) async fn restore(&mut self, undo: &Undo, mut positions: &[usize]) -> Outcome {
        let name = self.recorder.run.items()[positions[0]].node.clone();
        let missing = || {
            RepairError::NotFound(format!("the queue {} is no longer on {name}", self.plan.queue))
        };
        let node = undo.nodes.iter().find(|node| node.name == name).ok_or_else(missing)?;
        // These take management calls, which are rate-limited, so the parts share them.
        let read_queue = || node.queue_reader.queue(&self.plan.queue);
        let mut queue = read_queue().await?.ok_or_else(missing)?;
        let transport = node.transports.choose(&queue, 0)?;
        while !positions.is_empty() && self.recorder.context.stop_request().is_none() {
            let run = &mut self.recorder.run;
            let read = read_part(undo, positions.iter().map(|position| &run.items()[*position]));
            let read = read.map_err(|error| RepairError::of_file("read", &undo.archive, &error))?;
            let part = positions.split_off(..read.len()).unwrap_or_default();

            let (mut begun, mut messages) = (Vec::new(), Vec::new());
            for (position, message) in part.iter().zip(read) {
                match message.check().and_then(|()| transport.check(&message)) {
                    Err(why) => run.record(*position, ItemOutcome::Skipped(why.into())),
                    Ok(()) => {
                        run.begin(*position);
                        begun.push(*position);
                        messages.push(message);
                    }
                }
            }
            if let Err(error) = self.recorder.save().await {
                begun.into_iter().for_each(|position| self.recorder.run.undo_begin(position));
                return Err(error);
            }
            crash_point("marked");

            let _write = node.queue_reader.begin_own_write();
            let outcomes = transport.send_all(&queue, &messages).await;
            let sent = outcomes.iter().filter(|outcome| outcome.is_ok()).count() as u64;
            let arrived = match queue.semantics.counts_throughput {
                true => count_arrivals(&queue, sent, read_queue).await?,
                false => sent,
            };
            queue.counters.added += arrived;
            let run = &mut self.recorder.run;
            for position in &begun[outcomes.len()..] {
                run.undo_begin(*position);
            }
            let (mut marks, mut failure) = (Vec::new(), None);
            for (position, outcome) in begun.into_iter().zip(outcomes) {
                let item = &run.items()[position];
                let outcome = match outcome {
                    Ok(_) if arrived < sent => ItemOutcome::InDoubt(NOT_COUNTED.into()),
                    Ok(None) => ItemOutcome::Done,
                    // A record of a log is known by its id, and must stay known as replayed or edited.
                    Ok(Some(id)) => {
                        let new = Item { id, ..item.clone() }.mark();
                        marks.extend(self.criteria.replays.carried_over(item.mark(), new));
                        ItemOutcome::Done
                    }
                    Err(error) if error.kind == ErrorKind::Input => {
                        ItemOutcome::Skipped(error.to_string().into())
                    }
                    Err(error) => {
                        failure = Some(error);
                        continue;
                    }
                };
                run.record(position, outcome);
            }
            if !marks.is_empty() {
                self.recorder.context.remember_replayed(marks).await?;
            }
            failure.map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}
