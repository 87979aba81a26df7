//! `brokerscope messages edit`

use std::io::{IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::{arguments, connect, jobs};
use crate::model::message::{BodyEncoding, Message};
use crate::model::repair::{Action, Edit, Select};
use crate::model::text::as_plain_text;
use crate::private_file;
use crate::repair::Request;

pub async fn edit(options: arguments::Edit) -> Result<()> {
    let arguments::Edit { queue, id, body, body_file, header, remove_header, node, run } = options;
    let headers = header.iter().map(|text| text.parse()).collect::<Result<_, String>>();
    let headers = headers.map_err(|problem| anyhow!("--header {problem}"))?;
    let mut edit = Edit { body, body_encoding: None, headers, remove_headers: remove_header };
    if let Some(path) = &body_file {
        (edit.body, edit.body_encoding) =
            read_body(path).map(|(body, encoding)| (Some(body), Some(encoding)))?;
    }
    let (client, broker) = connect(run.place).await?;
    if edit.body.is_none() && edit.headers.is_empty() && edit.remove_headers.is_empty() {
        ensure!(
            std::io::stdin().is_terminal(),
            "no change is given; add --body, --body-file, --header or --remove-header, or run this on a terminal to open an editor"
        );
        let path = ["brokers", &broker, "queues", &queue, "messages", &id];
        edit.body = Some(in_editor(&client.get(&path, &[("node", &node)]).await?)?);
    }
    let select = Select {
        ids: Some(vec![id.into()]),
        node,
        include_stale: run.include_stale,
        force: run.force,
        ..Select::default()
    };
    let request =
        Request { edit: Some(edit), ..Request::new(Action::Replay, Some(broker), queue, select) };
    jobs::preview_and_run(&client, request, run.dry_run, run.confirmation).await
}

/// Reads a file as text, in whatever encoding its byte order mark names, or else in base64.
fn read_body(path: &Path) -> Result<(String, BodyEncoding)> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    Ok(match as_plain_text(text.as_bytes()).filter(|_| !has_errors) {
        Some(text) => (text.to_owned(), BodyEncoding::Text),
        None => (BASE64_STANDARD.encode(&bytes), BodyEncoding::Base64),
    })
}

fn in_editor(message: &Message) -> Result<String> {
    let text = Edit::editable_text(message)
        .map_err(|why| anyhow!("{why}; give the new body with --body-file"))?;
    let path = std::env::temp_dir().join(format!("brokerscope-{}.txt", uuid::Uuid::new_v4()));
    let mut file = private_file::options().create_new(true).open(&path)?;
    let editor = ["VISUAL", "EDITOR"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok().filter(|it| !it.trim().is_empty()));
    let editor = editor.unwrap_or_else(|| "vi".to_owned());
    let edited = writeln!(file, "{text}").map_err(anyhow::Error::from).and_then(|()| {
        let mut words = editor.split_whitespace();
        let status = std::process::Command::new(words.next().unwrap_or_default())
            .args(words)
            .arg(&path)
            .status();
        let status =
            status.with_context(|| format!("cannot run the editor {editor:?}; set EDITOR"))?;
        ensure!(status.success(), "the editor ended with {status}, so nothing was changed");
        Ok(std::fs::read_to_string(&path)?)
    });
    std::fs::remove_file(&path)?;
    let edited = edited?;
    Ok(Edit::in_layout_of(message, edited.strip_suffix('\n').unwrap_or(&edited)))
}
