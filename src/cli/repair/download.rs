//! `brokerscope messages export` and `jobs archive`

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};

use super::{arguments, borrowed, connect, parameters};
use crate::api::download::WARNINGS;
use crate::cli::client::Client;
use crate::cli::progress;
use crate::http::root_cause;
use crate::model::explain::plural::counted;
use crate::model::text::printable;
use crate::private_file;

pub async fn export(options: arguments::Export) -> Result<()> {
    let arguments::Export { queue, selection, limit, output, place } = options;
    check_is_new(output.as_deref())?;
    let (client, broker) = connect(place).await?;
    let parameters = parameters(&selection.into(), [("limit", limit)]);
    let (path, parameters) =
        (["brokers", &broker, "queues", &queue, "export"], borrowed(&parameters));
    let response = client.scanning(&broker, &queue, client.download(&path, &parameters)).await?;
    save(&client, response, output.as_deref()).await
}

pub async fn archive(client: &Client, id: &str, output: Option<&Path>) -> Result<()> {
    check_is_new(output)?;
    save(client, client.download(&["jobs", id, "archive"], &[]).await?, output).await
}

fn check_is_new(output: Option<&Path>) -> Result<()> {
    match output.filter(|path| path.exists()) {
        Some(path) => bail!("{} exists already; name a new file", path.display()),
        None => Ok(()),
    }
}

async fn save(
    client: &Client,
    mut response: reqwest::Response,
    output: Option<&Path>,
) -> Result<()> {
    let warnings = response.headers().get(WARNINGS).map_or(&[][..], |it| it.as_bytes());
    let warnings = percent_encoding::percent_decode(warnings).decode_utf8_lossy().into_owned();
    for warning in warnings.lines() {
        eprintln!("warning: {}", printable(warning));
    }
    let Some(path) = output else {
        return copy(&mut response, &mut std::io::stdout(), |_| {}).await.map(drop);
    };
    let cannot_write = || format!("cannot write {}", path.display());
    let mut file =
        private_file::options().create_new(true).open(path).with_context(cannot_write)?;
    let bar = progress::bar(response.content_length().unwrap_or(0), "{bytes}/{total_bytes}");
    let copied = copy(&mut response, &mut file, |bytes| bar.inc(bytes)).await;
    drop(bar);
    // A part of the file could be taken for all of it.
    let count =
        copied.inspect_err(|_| drop(std::fs::remove_file(path))).with_context(cannot_write)?;
    let file = path.display().to_string();
    let answer = serde_json::json!({"file": file, "count": count, "warnings": Vec::from_iter(warnings.lines())});
    client.print(&answer, |_| printable(&format!("Wrote {} to {file}.", counted(count, "message"))))
}

/// Returns the number of lines.
async fn copy(
    response: &mut reqwest::Response,
    to: &mut impl Write,
    advance: impl Fn(u64),
) -> Result<usize> {
    let cut_short =
        |error| anyhow!("the download was cut short: {}; try again", root_cause(&error));
    let mut lines = 0;
    while let Some(chunk) = response.chunk().await.map_err(cut_short)? {
        to.write_all(&chunk)?;
        lines += memchr::memchr_iter(b'\n', &chunk).count();
        advance(chunk.len() as u64);
    }
    Ok(lines)
}
