//! Answers with a file of messages, one on each line, without holding it in memory.

use std::fs::File;
use std::io::{self, Read};

use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use futures_util::stream::try_unfold;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

pub const CONTENT_TYPE: &str = "application/x-ndjson";
/// Why the file may lack messages: percent-encoded text, with one reason on each line.
pub const WARNINGS: &str = "brokerscope-warnings";
const CHUNK_BYTES: u64 = 512 << 10;
/// Proxies refuse long headers.
const LONGEST_WARNINGS: usize = 1_000;

/// Sends `length` bytes from the position of `file`. `guard` is dropped when the download ends.
pub fn response(
    file: File,
    length: u64,
    name: &str,
    warnings: &[String],
    guard: impl Send + 'static,
) -> Response {
    let chunks = try_unfold((file.take(length), guard), |(mut file, guard)| async move {
        let read = tokio::task::spawn_blocking(move || {
            let mut chunk = Vec::new();
            file.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk).map(|_| (chunk, file))
        });
        let (chunk, file) = read.await??;
        io::Result::Ok((!chunk.is_empty()).then(|| (Bytes::from(chunk), (file, guard))))
    });
    let name = name.replace(|it: char| !it.is_ascii_alphanumeric() && !"._-".contains(it), "_");
    let suffix = if warnings.is_empty() { "" } else { "-incomplete" };
    let warnings = warnings.join("\n");
    let warnings = &warnings[..warnings.floor_char_boundary(LONGEST_WARNINGS)];
    let headers = [
        ("content-type", CONTENT_TYPE.to_owned()),
        ("content-length", length.to_string()),
        ("content-disposition", format!("attachment; filename=\"{name}{suffix}.jsonl\"")),
        (WARNINGS, utf8_percent_encode(warnings, NON_ALPHANUMERIC).to_string()),
    ];
    (headers, Body::from_stream(chunks)).into_response()
}
