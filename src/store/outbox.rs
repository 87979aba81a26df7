//! The outbox: spans that the trace store has not accepted yet.
//!
//! The writer inserts compressed batches of spans in the same transaction as their flows, so a
//! crash cannot store a verdict and lose its spans. The exporter reads batches with
//! [`Outbox::peek`], and removes them only once it has dealt with them. Batches of a higher
//! [`SpanClass`] are sent first and dropped last. A damaged batch is counted and skipped, and does not affect the
//! others.

use rusqlite::{Connection, OptionalExtension};

use super::{Database, Reader, Result};
use crate::model::{Flow, State, Timestamp};

/// Spans repeat their keys, so even a fast compression level saves SQLite more work than it costs.
const COMPRESSION_LEVEL: i32 = -1;
/// The limit on a decompressed batch, in bytes. It is far above any real batch, and keeps a damaged
/// batch from exhausting memory.
const MAX_SPAN_BATCH: usize = 16 << 20;

/// How much a flow's spans matter. The numbers are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SpanClass {
    /// Also the flows that are not known to have failed.
    #[default]
    Success = 0,
    /// Error replies can be most of a route's traffic, and must not displace the other failures.
    Error = 1,
    Failure = 2,
}

impl SpanClass {
    pub const HIGHEST_FIRST: [Self; 3] = [Self::Failure, Self::Error, Self::Success];

    pub fn of(flow: &Flow) -> Self {
        match flow.state {
            State::ErrorReply => Self::Error,
            _ if flow.is_failure() => Self::Failure,
            _ => Self::Success,
        }
    }
}

/// Spans encoded as an OTLP request. Several batches concatenated are a valid request too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SpanBatch {
    pub spans: u32,
    /// An upper bound on the number of distinct traces.
    pub traces: u32,
    pub class: SpanClass,
    pub request: Vec<u8>,
}

pub(super) fn insert(
    connection: &Connection,
    span_batch: &SpanBatch,
    now: Timestamp,
) -> Result<()> {
    let mut insert =
        connection.prepare_cached("INSERT INTO rr_outbox VALUES (NULL, ?, ?, ?, ?, ?)")?;
    let packed = zstd::bulk::compress(&span_batch.request, COMPRESSION_LEVEL)
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?;
    insert
        .execute((span_batch.spans, span_batch.class as u8, packed, span_batch.traces, now))
        .map(drop)
}

/// Deletes about `bytes` of the oldest batches, those of the lowest class first. Returns the number of
/// spans deleted.
pub(super) fn drop_oldest(connection: &Connection, bytes: i64) -> Result<u64> {
    let mut delete = connection.prepare_cached(
        "DELETE FROM rr_outbox WHERE id = (SELECT id FROM rr_outbox ORDER BY class, id LIMIT 1)
        RETURNING spans, length(request)",
    )?;
    let mut spans = 0;
    let mut freed = 0;
    while freed < bytes
        && let Some((count, length)) = delete
            .query_row([], |row| Ok((row.get::<_, u32>(0)?, row.get::<_, i64>(1)?)))
            .optional()?
    {
        spans += u64::from(count);
        freed += length;
    }
    Ok(spans)
}

fn unpacked_size(packed: &[u8]) -> Option<usize> {
    let size = zstd::zstd_safe::get_frame_content_size(packed).ok()??;
    usize::try_from(size).ok().filter(|size| *size <= MAX_SPAN_BATCH)
}

/// Decompresses `packed` onto the end of `joined`. Returns `false`, with `joined` unchanged, if
/// `packed` is damaged.
fn unpack_onto(joined: &mut Vec<u8>, packed: &[u8]) -> bool {
    let Some(size) = unpacked_size(packed) else { return false };
    let start = joined.len();
    joined.reserve(size);
    let mut end = std::io::Cursor::new(&mut *joined);
    end.set_position(start as u64);
    zstd::zstd_safe::decompress(&mut end, packed).is_ok()
}

/// For each [`SpanClass`], the id of the last batch that was dealt with.
pub type SentThrough = [i64; 3];

/// The next batches to send, concatenated into one request.
#[derive(Debug, Default)]
pub struct ExportRequest {
    pub through: SentThrough,
    /// When the oldest of the batches was stored.
    pub stored_at: Timestamp,
    pub traces: u32,
    pub request: Vec<u8>,
    pub spans: u64,
    /// The spans of batches that could not be read, and so are not in the request.
    pub damaged_spans: u64,
}

/// The exporter's own connection, so that it can finish after the writer has stopped.
pub struct Outbox(Connection);

impl Outbox {
    pub fn open(database: &Database) -> Result<Self> {
        let connection = database.connect()?;
        connection.execute_batch("PRAGMA cache_size = -256")?;
        Ok(Self(connection))
    }

    /// Joins the batches after `after`, failures first. Takes the first batch whatever its size,
    /// and further batches while the total fits both limits.
    pub fn peek(
        &self,
        after: SentThrough,
        max_bytes: usize,
        max_traces: u32,
    ) -> Result<Option<ExportRequest>> {
        let mut select = self.0.prepare_cached(
            "SELECT id, spans, request, traces, stored_at FROM rr_outbox WHERE class = ? AND id > ? ORDER BY id",
        )?;
        let mut joined =
            ExportRequest { through: after, stored_at: Timestamp::MAX, ..ExportRequest::default() };
        for class in SpanClass::HIGHEST_FIRST {
            let mut rows = select.query((class as u8, after[class as usize]))?;
            while let Some(row) = rows.next()? {
                let packed = row.get_ref(2)?.as_blob().unwrap_or_default();
                let traces = row.get::<_, u32>(3)?;
                let size = joined.request.len() + unpacked_size(packed).unwrap_or(0);
                if joined.spans > 0
                    && (size > max_bytes || joined.traces.saturating_add(traces) > max_traces)
                {
                    return Ok(Some(joined));
                }

                let spans = u64::from(row.get::<_, u32>(1)?);
                if unpack_onto(&mut joined.request, packed) {
                    joined.spans += spans;
                    joined.traces += traces;
                } else {
                    joined.damaged_spans += spans;
                }
                joined.stored_at = joined.stored_at.min(row.get(4)?);
                joined.through[class as usize] = row.get(0)?;
            }
        }
        Ok((joined.through != after).then_some(joined))
    }

    pub fn remove_through(&self, through: SentThrough) -> Result<()> {
        let statement = "DELETE FROM rr_outbox WHERE (class = 0 AND id <= ?) OR (class = 1 AND id <= ?) OR (class = 2 AND id <= ?)";
        self.0.prepare_cached(statement)?.execute(through).map(drop)
    }
}

/// How many spans wait for the trace store, and since when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backlog {
    pub spans: i64,
    pub since: Option<Timestamp>,
}

impl Reader {
    pub fn backlog(&self) -> Result<Backlog> {
        let query = "SELECT coalesce(sum(spans), 0), (SELECT stored_at FROM rr_outbox ORDER BY id LIMIT 1) FROM rr_outbox";
        self.0.query_row(query, [], |row| Ok(Backlog { spans: row.get(0)?, since: row.get(1)? }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each byte of `labels` makes a batch of two spans and one trace. Capitals are failures, and
    /// digits are error replies.
    fn outbox_of(folder: &tempfile::TempDir, labels: &[u8]) -> Outbox {
        let outbox = Outbox::open(&Database::open(&folder.path().join("db")).unwrap()).unwrap();
        for label in labels {
            let class = match label {
                b'A'..=b'Z' => SpanClass::Failure,
                b'0'..=b'9' => SpanClass::Error,
                _ => SpanClass::Success,
            };
            let request = vec![*label; 1_000];
            insert(&outbox.0, &SpanBatch { spans: 2, traces: 1, class, request }, Timestamp(1))
                .unwrap();
        }
        outbox
    }

    fn letters(export: &ExportRequest) -> Vec<u8> {
        export.request.iter().copied().step_by(1_000).collect()
    }

    #[test]
    fn batches_come_back_joined_up_to_a_size_and_a_damaged_one_spoils_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let outbox = outbox_of(&folder, b"abcde");
        let damage = "UPDATE rr_outbox SET request = iif(id = 2, 'text', substr(request, 1, 12)) WHERE id IN (2, 3)";
        outbox.0.execute(damage, []).unwrap();

        let first = outbox.peek([0, 0, 0], 2_500, 9).unwrap().unwrap();
        assert_eq!((first.through, first.spans, first.damaged_spans), ([4, 0, 0], 4, 4));
        assert_eq!(letters(&first), b"ad");
        assert_eq!(letters(&outbox.peek([4, 0, 0], 1, 9).unwrap().unwrap()), b"e");
        assert!(outbox.peek([5, 0, 0], 1, 9).unwrap().is_none());
    }

    #[test]
    fn failures_are_sent_first_and_dropped_last() {
        let folder = tempfile::tempdir().unwrap();
        let outbox = outbox_of(&folder, b"aB1cDeF");
        let first = outbox.peek([0, 0, 0], usize::MAX, 2).unwrap().unwrap();
        assert_eq!(letters(&first), b"BD");
        outbox.remove_through(first.through).unwrap();
        assert_eq!(drop_oldest(&outbox.0, 1).unwrap(), 2);
        assert_eq!(letters(&outbox.peek([0, 0, 0], usize::MAX, 9).unwrap().unwrap()), b"F1ce");
    }
}
