//! The spans that wait for the trace store.

use rusqlite::Connection;

use super::{Database, Result};

/// Spans repeat their keys, so even a quick level saves SQLite more work than it costs.
const COMPRESSION_LEVEL: i32 = -1;
/// Far above any parcel, so that a damaged one cannot ask for all the memory there is.
const MAX_PARCEL: usize = 16 << 20;

/// Encoded spans. Parcels joined end to end are a valid request too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parcel {
    pub spans: u32,
    pub has_failures: bool,
    pub request: Vec<u8>,
}

pub(super) fn insert(connection: &Connection, parcel: &Parcel) -> Result<()> {
    let mut insert = connection.prepare_cached("INSERT INTO rr_outbox VALUES (NULL, ?, ?, ?)")?;
    let packed = zstd::bulk::compress(&parcel.request, COMPRESSION_LEVEL)
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?;
    insert.execute((parcel.spans, parcel.has_failures, packed)).map(drop)
}

fn unpacked_size(packed: &[u8]) -> Option<usize> {
    let size = zstd::zstd_safe::get_frame_content_size(packed).ok()??;
    usize::try_from(size).ok().filter(|size| *size <= MAX_PARCEL)
}

/// Returns whether it could be unpacked. If not, `joined` is as it was.
fn unpack_onto(joined: &mut Vec<u8>, packed: &[u8]) -> bool {
    let (start, Some(size)) = (joined.len(), unpacked_size(packed)) else { return false };
    joined.reserve(size);
    let mut end = std::io::Cursor::new(&mut *joined);
    end.set_position(start as u64);
    zstd::zstd_safe::decompress(&mut end, packed).is_ok()
}

/// The oldest parcels, as one.
#[derive(Debug, Default)]
pub struct Consignment {
    pub last_id: i64,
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

    /// The parcels after `after`, joined while they fit in `max_bytes`.
    pub fn peek(&self, after: i64, max_bytes: usize) -> Result<Option<Consignment>> {
        let query = "SELECT id, spans, request FROM rr_outbox WHERE id > ? ORDER BY id";
        let mut select = self.0.prepare_cached(query)?;
        let (mut rows, mut joined) = (select.query([after])?, Consignment::default());
        while let Some(row) = rows.next()? {
            let packed = row.get_ref(2)?.as_blob().unwrap_or_default();
            let size = joined.request.len() + unpacked_size(packed).unwrap_or(0);
            if joined.spans > 0 && size > max_bytes {
                break;
            }
            let spans = u64::from(row.get::<_, u32>(1)?);
            if unpack_onto(&mut joined.request, packed) {
                joined.spans += spans;
            } else {
                joined.damaged_spans += spans;
            }
            joined.last_id = row.get(0)?;
        }
        Ok((joined.last_id > after).then_some(joined))
    }

    pub fn remove_through(&self, id: i64) -> Result<()> {
        self.0.prepare_cached("DELETE FROM rr_outbox WHERE id <= ?")?.execute([id]).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parcels_come_back_joined_up_to_a_size_and_a_damaged_one_spoils_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let outbox = Outbox::open(&Database::open(&folder.path().join("db")).unwrap()).unwrap();
        for letter in *b"abcde" {
            let parcel = Parcel { spans: 2, has_failures: false, request: vec![letter; 1_000] };
            insert(&outbox.0, &parcel).unwrap();
        }
        let damage = "UPDATE rr_outbox SET request = iif(id = 2, 'text', substr(request, 1, 12)) WHERE id IN (2, 3)";
        outbox.0.execute(damage, []).unwrap();

        let first = outbox.peek(0, 2_500).unwrap().unwrap();
        assert_eq!((first.last_id, first.spans, first.damaged_spans), (4, 4, 4));
        assert_eq!(first.request, [[b'a'; 1_000], [b'd'; 1_000]].concat());
        assert_eq!(outbox.peek(4, 1).unwrap().unwrap().request, [b'e'; 1_000]);
        assert!(outbox.peek(5, 1).unwrap().is_none());
    }
}
