//! The spans that wait for the trace store.

use rusqlite::{Connection, OptionalExtension};

use super::{Database, Reader, Result};
use crate::model::Timestamp;

/// Spans repeat their keys, so even a quick level saves SQLite more work than it costs.
const COMPRESSION_LEVEL: i32 = -1;
/// Far above any parcel, so that a damaged one cannot ask for all the memory there is.
const MAX_SPAN_BATCH: usize = 16 << 20;

/// Encoded spans. Parcels joined end to end are a valid request too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SpanBatch {
    pub spans: u32,
    /// At most this many.
    pub traces: u32,
    pub has_failures: bool,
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
        .execute((span_batch.spans, span_batch.has_failures, packed, span_batch.traces, now))
        .map(drop)
}

/// Deletes about `bytes` of the oldest parcels, those with no failure first. Returns their spans.
pub(super) fn drop_least_wanted(connection: &Connection, bytes: i64) -> Result<u64> {
    let mut delete = connection.prepare_cached(
        "DELETE FROM rr_outbox WHERE id = (SELECT id FROM rr_outbox ORDER BY has_failures, id LIMIT 1)
        RETURNING spans, length(request)",
    )?;
    let mut spans = 0;
    let mut freed = 0;
    while freed < bytes
        && let Some((count, length)) = delete
            .query_row([], |row| Ok((row.get::<_, u32>(0)?, row.get::<_, i64>(1)?)))
            .optional()?
    {
        spans = spans + u64::from(count);
        freed = freed + length;
    }
    Ok(spans)
}

fn unpacked_size(packed: &[u8]) -> Option<usize> {
    let size = zstd::zstd_safe::get_frame_content_size(packed).ok()??;
    usize::try_from(size).ok().filter(|size| *size <= MAX_SPAN_BATCH)
}

/// Returns whether it could be unpacked. If not, `joined` is as it was.
fn unpack_onto(joined: &mut Vec<u8>, packed: &[u8]) -> bool {
    let (start, Some(size)) = (joined.len(), unpacked_size(packed)) else { return false };
    joined.reserve(size);
    let mut end = std::io::Cursor::new(&mut *joined);
    end.set_position(start as u64);
    zstd::zstd_safe::decompress(&mut end, packed).is_ok()
}

/// The ids of the last parcels that were dealt with: the one with no failure, and the one with.
pub type SentThrough = [i64; 2];

/// The parcels that are next in turn, as one.
#[derive(Debug, Default)]
pub struct ExportRequest {
    pub through: SentThrough,
    /// When the oldest of them was stored.
    pub stored_at: Timestamp,
    pub traces: u32,
    pub request: Vec<u8>,
    pub spans: u64,
    /// Those of parcels that could not be read, and so are not in the request.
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

    /// The parcels after `after`, failures first: one, and further ones while all fit the limits.
    pub fn peek(
        &self,
        after: SentThrough,
        max_bytes: usize,
        max_traces: u32,
    ) -> Result<Option<ExportRequest>> {
        let mut select = self.0.prepare_cached(
            "SELECT id, spans, request, traces, stored_at FROM rr_outbox WHERE has_failures = ? AND id > ? ORDER BY id",
        )?;
        let mut joined =
            ExportRequest { through: after, stored_at: Timestamp::MAX, ..ExportRequest::default() };
        for has_failures in [true, false] {
            let mut rows = select.query((has_failures, after[usize::from(has_failures)]))?;
            while let Some(row) = rows.next()? {
                let (packed, traces) =
                    (row.get_ref(2)?.as_blob().unwrap_or_default(), row.get::<_, u32>(3)?);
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
                joined.through[usize::from(has_failures)] = row.get(0)?;
            }
        }
        Ok((joined.through != after).then_some(joined))
    }

    pub fn remove_through(&self, [others, failures]: SentThrough) -> Result<()> {
        let statement = "DELETE FROM rr_outbox WHERE (has_failures = 0 AND id <= ?) OR (has_failures = 1 AND id <= ?)";
        self.0.prepare_cached(statement)?.execute([others, failures]).map(drop)
    }
}

/// What waits for the trace store.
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

    /// Each letter makes a parcel of two spans and one trace. Capitals are failures.
    fn outbox_of(folder: &tempfile::TempDir, letters: &[u8]) -> Outbox {
        let outbox = Outbox::open(&Database::open(&folder.path().join("db")).unwrap()).unwrap();
        for letter in letters {
            let (has_failures, request) = (letter.is_ascii_uppercase(), vec![*letter; 1_000]);
            insert(
                &outbox.0,
                &SpanBatch { spans: 2, traces: 1, has_failures, request },
                Timestamp(1),
            )
            .unwrap();
        }
        outbox
    }

    fn letters(consignment: &ExportRequest) -> Vec<u8> {
        consignment.request.iter().copied().step_by(1_000).collect()
    }

    #[test]
    fn parcels_come_back_joined_up_to_a_size_and_a_damaged_one_spoils_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let outbox = outbox_of(&folder, b"abcde");
        let damage = "UPDATE rr_outbox SET request = iif(id = 2, 'text', substr(request, 1, 12)) WHERE id IN (2, 3)";
        outbox.0.execute(damage, []).unwrap();

        let first = outbox.peek([0, 0], 2_500, 9).unwrap().unwrap();
        assert_eq!((first.through, first.spans, first.damaged_spans), ([4, 0], 4, 4));
        assert_eq!(letters(&first), b"ad");
        assert_eq!(letters(&outbox.peek([4, 0], 1, 9).unwrap().unwrap()), b"e");
        assert!(outbox.peek([5, 0], 1, 9).unwrap().is_none());
    }

    #[test]
    fn failures_are_sent_first_and_dropped_last() {
        let folder = tempfile::tempdir().unwrap();
        let outbox = outbox_of(&folder, b"aBcDeF");
        let first = outbox.peek([0, 0], usize::MAX, 2).unwrap().unwrap();
        assert_eq!(letters(&first), b"BD");
        outbox.remove_through(first.through).unwrap();
        assert_eq!(drop_least_wanted(&outbox.0, 1).unwrap(), 2);
        assert_eq!(letters(&outbox.peek([0, 0], usize::MAX, 9).unwrap().unwrap()), b"Fce");
    }
}
