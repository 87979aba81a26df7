//! `brokerscope messages send`

use anyhow::{Context, Result, anyhow, ensure};

use super::{arguments, connect, message_file};
use crate::api::Problem;
use crate::api::repair_views::{MessageBatch, Sent};
use crate::cli::progress;
use crate::model::explain::plural::counted;
use crate::model::message::{BodyType, Message};
use crate::model::text::printable;

const BATCH_MESSAGES: usize = 500;
const BATCH_BYTES: usize = 4 << 20;
/// The size charged for each header, which keeps a batch within the API's limit on JSON values.
const HEADER_BYTES: usize = 100;

type Source = Box<dyn Iterator<Item = Result<Message>>>;

pub async fn send(options: arguments::Send) -> Result<()> {
    let queue = options.queue.clone();
    ensure!(
        options.confirm.as_ref().is_none_or(|name| *name == queue),
        "--confirm is not the queue's name; give {queue:?} exactly"
    );
    // Check the whole file first, so that nothing is sent from a file that has an error anywhere.
    let count = source(&options)?.try_fold(0, |count, message| message.map(|_| count + 1))?;
    ensure!(count > 0, "there is no message to send");
    let mut messages = source(&options)?.peekable();
    let mut done = options.skip;
    let (client, broker) = connect(options.place).await?;
    if options.dry_run {
        return client.print(&serde_json::json!({"count": count}), |_| {
            printable(&format!(
                "{count} would be sent to {queue}.",
                count = counted(count, "message")
            ))
        });
    }

    let mut last = None;
    let bar = progress::bar(count as u64, "{pos}/{len} sent");
    while messages.peek().is_some() {
        let mut batch = MessageBatch { messages: Vec::new() };
        let mut bytes = 0;
        let size = |message: &Result<Message>| {
            let size = |it: &Message| {
                it.body.as_ref().map_or(0, String::len) + it.headers.len() * HEADER_BYTES
            };
            message.as_ref().map_or(0, size)
        };
        while let Some(message) = messages.next_if(|next| {
            bytes == 0
                || (bytes + size(next) < BATCH_BYTES && batch.messages.len() < BATCH_MESSAGES)
        }) {
            bytes += size(&message) + 1;
            batch.messages.push(message?);
        }
        let sent: Result<Sent> =
            client.post(&["brokers", &broker, "queues", &queue, "messages"], &[], &batch).await;
        last = Some(sent.map_err(|error| stopped(error, done, batch.messages.len()))?);
        done += batch.messages.len();
        bar.inc(batch.messages.len() as u64);
    }
    drop(bar);

    let sent = Sent { sent: count, ..last.context("the file changed while it was read")? };
    client.print(&sent, |sent| {
        printable(&format!(
            "Sent {count} to {queue} on {}, over {}.",
            sent.node,
            sent.transport,
            count = counted(count, "message")
        ))
    })
}

/// Adds to `error` the `--skip` value with which to resume. `done` messages were sent or skipped
/// before the batch that failed.
fn stopped(error: anyhow::Error, done: usize, batch: usize) -> anyhow::Error {
    let (done, in_doubt) = match error.downcast_ref::<Problem>() {
        Some(problem) => (done + problem.sent.unwrap_or(0), "the next message".to_owned()),
        None => (done, format!("up to {} more", counted(batch, "message"))),
    };
    if done == 0 {
        return error;
    }
    error.context(format!(
        "stopped after {}, and {in_doubt} may have arrived too; to carry on, add --skip {done}",
        counted(done, "message")
    ))
}

fn source(options: &arguments::Send) -> Result<Source> {
    let messages: Source = match &options.file {
        Some(path) => Box::new(message_file::read(path)?.skip(options.skip)),
        None => Box::new([compose(options)].into_iter()),
    };
    Ok(Box::new((options.skip + 1..).zip(messages).map(|(number, message)| {
        let message = message?;
        message
            .check()
            .map(|()| message)
            .map_err(|problem| anyhow!("message {number} cannot be sent: {problem}"))
    })))
}

fn compose(options: &arguments::Send) -> Result<Message> {
    let headers = options.header.iter().map(|text| text.parse()).collect::<Result<_, String>>();
    let headers = headers.map_err(|problem| anyhow!("--header {problem}"))?;
    let mut message = Message {
        headers,
        content_type: options.content_type.clone(),
        body: options.body.clone(),
        properties: options.key.iter().map(|key| ("key".to_owned(), key.clone())).collect(),
        ..Message::default()
    };
    if let Some(path) = &options.body_file {
        message.body_type = Some(BodyType::Bytes);
        message.set_bytes(
            &std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?,
        );
    }
    Ok(message)
}
