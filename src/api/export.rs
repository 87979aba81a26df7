//! Copies a queue's messages to a file, and leaves them in the queue.
//!
//! The messages go to a temporary file first, so that a slow download does not keep the broker's
//! messages from their consumers.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::ops::ControlFlow;

use axum::http::StatusCode;
use axum::response::Response;

use super::annotation::with_failure;
use super::problem::Path;
use super::selection::Selection;
use super::{Problem, Shared, download};
use crate::model::body::{Contents, decoding};
use crate::model::explain::plural::agreeing;
use crate::model::message::Decoded;
use crate::model::repair::MessageSummary;
use crate::repair::Collector;

/// The most exports that are being read or downloaded. Each has its file on the agent's disk.
pub const MAX_EXPORTS: usize = 2;

struct Export {
    file: BufWriter<File>,
    /// How many more messages and bytes the export may have.
    messages_left: usize,
    bytes_left: u64,
    truncated: u64,
    failure: Option<io::Error>,
}

impl Collector for Export {
    const NEEDS_CONTENTS: bool = true;

    fn add(
        &mut self,
        summary: MessageSummary,
        contents: &dyn Contents,
        was_replayed: bool,
    ) -> ControlFlow<()> {
        if self.messages_left == 0 || self.failure.is_some() {
            return ControlFlow::Break(());
        }
        let mut message = with_failure(contents.to_message(), &summary, was_replayed);
        // A body that is text is readable as it stands.
        if message.is_base64() {
            message.decoded = decoding::decode(&message).map(|it| Decoded { hex: None, ..it });
        }
        self.messages_left -= 1;
        self.truncated += u64::from(message.body_truncated);
        let mut line = serde_json::to_vec(&message).unwrap_or_default();
        line.push(b'\n');
        self.failure = match self.bytes_left.checked_sub(line.len() as u64) {
            Some(left) => {
                self.bytes_left = left;
                self.file.write_all(&line).err()
            }
            None => Some(io::Error::other("it is over safety.max_archive_size")),
        };
        ControlFlow::Continue(())
    }
}

/// The selected messages, one JSON object on each line. They stay in the queue.
#[utoipa::path(
    get, path = "/api/v1/brokers/{broker}/queues/{queue}/export",
    params(
        ("broker" = String, Path), ("queue" = String, Path), Selection,
        ("limit" = Option<usize>, Query, description = "Only the first so many."),
    ),
    responses(
        (status = 200, content_type = "application/x-ndjson", body = String, headers(("brokerscope-warnings" = String, description = "Why messages may be missing: percent-encoded text, with one reason on each line. Empty if none are."))),
        (status = 400, body = Problem), (status = 404, body = Problem)
    )
)]
pub async fn export(
    agent: Shared,
    Path((broker, queue)): Path<(String, String)>,
    selection: Selection,
) -> Result<Response, Problem> {
    let select = selection.without_offset()?;
    let unavailable = |detail: String| Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail);
    let permit = agent.exports.clone().try_acquire_owned();
    let permit = permit.map_err(|_| {
        unavailable(format!("{MAX_EXPORTS} exports are under way; wait for one to end"))
    })?;
    let source = agent.source(&broker, &queue, &select).await?;
    let export = Export {
        file: BufWriter::with_capacity(256 << 10, agent.jobs.temporary_file()?),
        messages_left: select.limit.unwrap_or(usize::MAX),
        bytes_left: agent.config.max_archive_size,
        truncated: 0,
        failure: None,
    };
    let (export, mut source) = agent.jobs.search(&broker, &queue, source, 0, export).await?;
    if export.truncated > 0 {
        let count =
            agreeing(export.truncated, "message lacks its body", "messages lack their bodies");
        source.omissions.push(format!("{count}; each has a bodyNote that says why"));
    }
    let written = export.failure.map_or(Ok(export.file), Err).and_then(|writer| {
        let mut file = writer.into_inner()?;
        let length = file.stream_position()?;
        file.rewind().map(|()| (file, length))
    });
    let (file, length) = written.map_err(|error| {
        unavailable(format!("cannot write the export: {error}; select fewer messages, or make room on the agent's disk"))
    })?;
    Ok(download::response(file, length, &queue, &source.omissions, permit))
}
