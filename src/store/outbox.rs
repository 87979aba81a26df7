//! The spans that wait for the trace store.

use rusqlite::Connection;

use super::{Database, Result};

/// Encoded spans. Parcels joined end to end are a valid request too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parcel {
    pub spans: u32,
    pub has_failures: bool,
    pub request: Vec<u8>,
}

pub(super) fn insert(connection: &Connection, parcel: &Parcel) -> Result<()> {
    let mut insert = connection.prepare_cached("INSERT INTO rr_outbox VALUES (NULL, ?, ?, ?)")?;
    insert.execute((parcel.spans, parcel.has_failures, &parcel.request)).map(drop)
}

/// The exporter's own connection, so that it can finish after the writer has stopped.
pub struct Outbox(Connection);

impl Outbox {
    pub fn open(database: &Database) -> Result<Self> {
        let connection = database.connect()?;
        connection.execute_batch("PRAGMA cache_size = -256")?;
        Ok(Self(connection))
    }

    /// The oldest parcels after `after`, joined while they fit in `max_bytes`, and the last one's id.
    pub fn peek(&self, after: i64, max_bytes: usize) -> Result<Option<(i64, Parcel)>> {
        let mut select = self.0.prepare_cached("SELECT id, spans, has_failures, length(request), request FROM rr_outbox WHERE id > ? ORDER BY id")?;
        let (mut rows, mut joined, mut last) = (select.query([after])?, Parcel::default(), None);
        while let Some(row) = rows.next()?
            && (last.is_none()
                || joined.request.len() + row.get::<_, u32>(3)? as usize <= max_bytes)
        {
            last = Some(row.get(0)?);
            joined.spans += row.get::<_, u32>(1)?;
            joined.has_failures |= row.get::<_, bool>(2)?;
            joined.request.extend_from_slice(row.get_ref(4)?.as_blob()?);
        }
        Ok(last.map(|last| (last, joined)))
    }

    pub fn remove_through(&self, id: i64) -> Result<()> {
        self.0.prepare_cached("DELETE FROM rr_outbox WHERE id <= ?")?.execute([id]).map(drop)
    }
}
