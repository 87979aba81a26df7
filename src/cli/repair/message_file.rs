//! Reads a file of messages: an archive or an export, a JSON array, or what `messages browse --json`
//! prints.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde_json::Value as Json;

use crate::model::message::Message;

/// Reads one JSON value at a time, so that an archive of any size takes little memory.
pub fn read(path: &Path) -> Result<impl Iterator<Item = Result<Message>> + use<>> {
    let shown = path.display().to_string();
    let cannot_read = || format!("cannot read {shown}");
    let mut reader = BufReader::new(File::open(path).with_context(cannot_read)?);
    if reader.fill_buf().with_context(cannot_read)?.starts_with("\u{feff}".as_bytes()) {
        reader.consume(3);
    }
    let values =
        serde_json::Deserializer::from_reader(reader).into_iter().flat_map(|value| match value {
            Ok(Json::Array(list)) => list.into_iter().map(Ok).collect(),
            Ok(mut page) if page["messages"].is_array() => {
                let list = page["messages"].as_array_mut().map(std::mem::take);
                list.into_iter().flatten().map(Ok).collect()
            }
            single => vec![single],
        });
    Ok((1..).zip(values).map(move |(number, value)| {
        let value = value.map_err(|error| {
            anyhow!("{shown} is not an archive of UTF-8 JSON messages: {error}; to send a file as a body, use --body-file")
        })?;
        serde_path_to_error::deserialize(value).map_err(|error| {
            anyhow!("{shown} is not an archive of JSON messages: in message {number}, {error}; correct that, or to send a file as a body, use --body-file")
        })
    }))
}
