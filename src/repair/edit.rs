//! Previews an edit, and keeps it for the job. An edit holds a body, so it is kept in a private file
//! beside the archives, and not in the database.

use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::archive::ArchiveWriter;
use super::nodes::BrokerHandle;
use super::{JobManager, Outcome, RepairError};
use crate::model::body::decoding::{MAX_TEXT, decode};
use crate::model::message::Message;
use crate::model::repair::{Changes, Edit, Item, Plan};

/// After this long, the comparison settles for a difference that is larger than need be.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);
/// The file has the difference on its first line, and the changes on its second.
const DIFF_LINE: usize = 0;
const CHANGES_LINE: usize = 1;

fn refused(why: impl std::fmt::Display) -> RepairError {
    RepairError::Invalid(format!("the edit is refused, and the original stays: {why}"))
}

/// A message as lines that can be compared: its headers, and then its body.
fn lines_of(message: &Message) -> String {
    let headers = message.headers.iter().map(|it| {
        format!("header {}:{}={}\n", it.name, it.r#type.to_string().to_lowercase(), it.text())
    });
    let mut headers: Vec<_> = headers.collect();
    headers.sort();
    let body = decode(message).map(|it| format!("{}\n{}", it.text, it.hex.unwrap_or_default()));
    format!("{}\n{}", headers.concat(), body.unwrap_or_default())
}

/// A unified diff.
fn difference(original: &Message, copy: &Message) -> String {
    let (old, new) = (lines_of(original), lines_of(copy));
    let compared = similar::TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&old, &new);
    match compared.unified_diff().to_string() {
        diff if diff.is_empty() => {
            "The bodies differ only in their layout, or beyond the part that is shown.".to_owned()
        }
        diff if diff.len() > MAX_TEXT => {
            format!("{}…", &diff[..diff.floor_char_boundary(MAX_TEXT)])
        }
        diff => diff,
    }
}

impl JobManager {
    /// Checks `edit` against the job's one message, and keeps the result. Returns what is changed, in
    /// words.
    pub(super) async fn prepare_edit(
        &self,
        id: &str,
        broker: &BrokerHandle,
        (plan, items): (&Plan, &[Item]),
        edit: Edit,
    ) -> Outcome<String> {
        let [item] = items else {
            return Err(refused(format!(
                "it is for one message, and the selection has {}; select one by its id",
                items.len()
            )));
        };
        let located = broker.locate(&plan.queue, Some(&item.node)).await?;
        let (node, queue) = &located.found[0];
        let transport = node.transports.choose(queue, 0)?;
        let (original, _) = transport.detail(&plan.queue, item.id).await?.ok_or_else(|| {
            RepairError::NotFound(format!("message {} has left {}", item.id, plan.queue))
        })?;
        let path = self.archives.edit_path(id);
        let prepared = tokio::task::spawn_blocking(move || {
            let changes = edit.check(&original).map_err(refused)?;
            let copy = changes.apply(original.clone());
            transport.check(&copy).map_err(refused)?;
            let lines = format!(
                "{}\n{}\n",
                serde_json::json!(difference(&original, &copy)),
                serde_json::json!(changes)
            );
            let written = ArchiveWriter::open(&path, 0)
                .and_then(|mut file| file.add(lines.as_bytes()).and(file.sync()));
            written
                .map(|_| changes.describe())
                .map_err(|error| RepairError::of_file("write", &path, &error))
        });
        prepared.await.map_err(|error| RepairError::Unavailable(error.to_string()))?
    }

    /// Returns `None` once the edit has been deleted, with the archives of replays.
    pub async fn edit_difference(&self, id: &str) -> Option<String> {
        read_line(self.archives.edit_path(id), DIFF_LINE).await.ok()
    }

    pub(super) async fn edit_changes(&self, id: &str) -> Outcome<Changes> {
        read_line(self.archives.edit_path(id), CHANGES_LINE).await.map_err(|error| {
            RepairError::NotFound(format!("the job's edit cannot be read ({error}); plan it again"))
        })
    }
}

async fn read_line<T: DeserializeOwned + Send + 'static>(
    path: PathBuf,
    index: usize,
) -> io::Result<T> {
    let read = tokio::task::spawn_blocking(move || {
        let line = BufReader::new(std::fs::File::open(path)?).lines().nth(index);
        Ok(serde_json::from_str(&line.transpose()?.unwrap_or_default())?)
    });
    read.await?
}
