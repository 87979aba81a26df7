//! `brokerscope messages`

use std::io::Write;

use anyhow::{Context, Result, anyhow, ensure};

use super::arguments::{self, Browse, Show};
use super::{borrowed, connect, download, edit, jobs, parameters, send};
use crate::api::repair_views::Messages;
use crate::cli::text;
use crate::model::message::{BodyFormat, Decoded, Message};
use crate::model::repair::Action;
use crate::model::text::{printable, printable_lines};
use crate::private_file;

const PREVIEW_CHARACTERS: usize = 50;

pub async fn execute(command: arguments::Messages) -> Result<()> {
    use arguments::Messages::*;
    match command {
        Browse(options) => browse(options).await,
        Show(options) => show(options).await,
        Export(options) => download::export(options).await,
        Edit(options) => edit::edit(options).await,
        Send(options) => send::send(options).await,
        Move { to, job } => jobs::plan_and_run(Action::Move, Some(to), job).await,
        Retry(job) => jobs::plan_and_run(Action::Replay, None, job).await,
        Delete(job) => jobs::plan_and_run(Action::Delete, None, job).await,
        Expire(job) => jobs::plan_and_run(Action::Expire, None, job).await,
        Purge(job) => jobs::plan_and_run(Action::Purge, None, job).await,
    }
}

async fn browse(Browse { queue, selection, offset, limit, place }: Browse) -> Result<()> {
    let (client, broker) = connect(place).await?;
    let parameters = parameters(&selection.into(), [("offset", offset), ("limit", limit)]);
    let (path, parameters) =
        (["brokers", &broker, "queues", &queue, "messages"], borrowed(&parameters));
    let page: Messages = client.scanning(&broker, &queue, client.get(&path, &parameters)).await?;
    client.print(&page, |page| {
        let nodes = page.messages.iter().map(|message| &message.node);
        let has_several_nodes = nodes.clone().min() != nodes.max();
        let rows = page.messages.iter().map(|message| {
            let mut row = vec![
                text::or_none(message.id.as_ref()),
                text::or_none(message.timestamp.as_deref().map(text::time)),
            ];
            row.extend([
                text::or_none(message.origin.as_ref())
                    + if message.replayed { " (replayed)" } else { "" },
                text::or_none(message.body_type),
                preview(message),
            ]);
            if has_several_nodes && let Some(node) = &message.node {
                row.push(node.clone());
            }
            row
        });
        let headings =
            &["ID", "SENT", "ORIGIN", "TYPE", "BODY", "NODE"][..5 + usize::from(has_several_nodes)];
        let table = if page.messages.is_empty() {
            "No waiting message matches.".to_owned()
        } else {
            text::table(headings, rows)
        };
        let mut lines = vec![format!("Served over {}.", page.transport)];
        lines.extend(page.next_offset.map(|offset| format!("For more, add --offset {offset}")));
        lines.extend(page.warnings.iter().map(|warning| printable(warning)));
        text::paragraphs([table, lines.join("\n")])
    })
}

fn preview(message: &Message) -> String {
    let (label, text) = match (&message.decoded, &message.body) {
        (None, None) if message.body_truncated => return "(not shown)".to_owned(),
        (_, None) if !message.body_truncated => return "(none)".to_owned(),
        (Some(Decoded { format: BodyFormat::Binary, text, .. }), _) => ("(binary) ", text),
        (Some(Decoded { text, .. }), _) => ("", text),
        (None, Some(body)) if !message.is_base64() => ("", body),
        _ => return "(binary)".to_owned(),
    };
    let is_cut = message.body_truncated || text.chars().nth(PREVIEW_CHARACTERS).is_some();
    label
        .chars()
        .chain(text.chars().take(PREVIEW_CHARACTERS))
        .chain(is_cut.then_some('…'))
        .collect()
}

async fn show(Show { queue, id, output, node, place }: Show) -> Result<()> {
    let (client, broker) = connect(place).await?;
    let mut message: Message = client
        .get(&["brokers", &broker, "queues", &queue, "messages", &id], &[("node", &node)])
        .await?;
    if let Some(path) = output {
        ensure!(
            !message.body_truncated,
            "the body is not whole: {}",
            message.body_note.unwrap_or_default()
        );
        let bytes = message.body_bytes().map_err(|problem| anyhow!(problem))?;
        let written = private_file::options()
            .create_new(true)
            .open(&path)
            .and_then(|mut file| file.write_all(&bytes));
        written.with_context(|| {
            format!("cannot write {}, which must not exist yet", path.display())
        })?;
        if !client.wants_json() {
            (message.body, message.decoded) = (None, None);
        }
    }
    client.print(&message, |message| {
        let facts = [
            ("Id", message.id.clone()),
            ("Node", message.node.clone()),
            ("Served over", message.transport.map(|it| it.to_string())),
            ("Message id", message.message_id.clone()),
            ("Came from", message.origin.clone()),
            ("Group", message.group.clone()),
            ("Cause", message.cause.clone()),
            ("Error", message.error.clone()),
            ("Died", message.died_at.as_deref().map(text::time)),
            ("Replayed before", message.replayed.then(|| "yes".to_owned())),
            ("Flow", message.flow_id.clone()),
            ("Sent", message.timestamp.as_deref().map(text::time)),
            ("Expires", message.expires_at.as_deref().map(text::time)),
            ("Durable", message.durable.map(|it| it.to_string())),
            ("Priority", message.priority.map(|it| it.to_string())),
            ("Content type", message.content_type.clone()),
            ("Body type", Some(message.kind().to_string())),
            ("Body", message.decoded.as_ref().map(|it| it.description.clone())),
            ("Truncated", message.body_note.clone()),
        ];
        let facts =
            facts.into_iter().filter_map(|(name, value)| Some(vec![name.to_owned(), value?]));
        let facts = facts.chain(
            message.properties.iter().map(|(name, value)| vec![name.clone(), value.clone()]),
        );
        let headers = message
            .headers
            .iter()
            .map(|header| vec![header.name.clone(), header.r#type.to_string(), header.shown()]);
        let body = match &message.decoded {
            Some(Decoded { text, hex, is_cut, .. }) => {
                let more = is_cut.then_some(
                    "… This is only the start. --output writes all of the bytes to a file.",
                );
                [Some(&**text), hex.as_deref(), more].into_iter().flatten().collect()
            }
            None => Vec::from_iter(message.body.as_deref()),
        };
        let tables = [text::table(&[], facts), text::table(&[], headers)];
        text::paragraphs(tables.into_iter().chain(body.into_iter().map(printable_lines)))
    })
}
