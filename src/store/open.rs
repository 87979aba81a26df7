//! Opens, checks and migrates the database.
//!
//! A file that is corrupt, has a newer format, belongs to another program or is in use by another
//! agent is refused and left unchanged. The schema, or all the migrations that are due, are applied
//! in one transaction.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};
use strum::IntoEnumIterator;

use super::Result;
use super::columns::Coded;
use crate::crash_point::crash_point;
use crate::model::flow::{Capture, DeadlineSource, EventKind, LatencySource, MatchedBy, ReplyKind};
use crate::model::{GapCause, Reason, State};
use crate::private_file;

const SCHEMA: &str = include_str!("../../schema.sql");
pub(super) const APPLICATION_ID: i64 = 0x6273_6370;
/// Entry 0 migrates format 1 to format 2, and so on.
const MIGRATIONS: [&str; 4] = [
    include_str!("../../migrations/2.sql"),
    include_str!("../../migrations/3.sql"),
    include_str!("../../migrations/4.sql"),
    include_str!("../../migrations/5.sql"),
];
const VERSION: i64 = MIGRATIONS.len() as i64 + 1;
pub(super) const BUSY_TIMEOUT: Duration = Duration::from_secs(2);
/// A job stops if it cannot record a batch, so this timeout is long enough to outlast even a commit
/// of every open flow.
const DURABLE_BUSY_TIMEOUT: Duration = Duration::from_secs(15);
const LOCK_SUFFIX: &str = ".lock";
const ELSEWHERE: &str = "give another file with --db";

/// A database that this process has checked. It stays locked against other agents until every clone
/// is dropped.
#[derive(Clone, Debug)]
pub struct Database {
    path: PathBuf,
    _lock: Arc<File>,
}

impl Database {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let shown = path.display();
        ensure!(!path.is_dir(), "the database {shown} is a directory; {ELSEWHERE}");
        // Absolute, so that SQLite cannot mistake the name for a URI or an in-memory database.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let database = Self { _lock: Arc::new(lock(&path)?), path };
        if !database.path.exists() {
            // SQLite would create the file readable by every user. The -wal and -shm files get the
            // mode of this file.
            create(&database.path, &database.path)?;
        }

        let explain = |error: anyhow::Error| match error
            .downcast_ref()
            .and_then(rusqlite::Error::sqlite_error_code)
        {
            Some(ErrorCode::NotADatabase) => {
                anyhow!("{shown} is not a SQLite database; {ELSEWHERE}")
            }
            Some(ErrorCode::DatabaseCorrupt) => {
                anyhow!(
                    "the database {shown} is corrupt; move it aside to start afresh, or rescue it with sqlite3's .recover"
                )
            }
            Some(ErrorCode::DatabaseBusy) => anyhow!(
                "another program is writing to the database {shown}; close it, or {ELSEWHERE}"
            ),
            Some(_) => anyhow!(
                "cannot use the database {shown}: {error}; check its permissions and the disk's free space"
            ),
            None => anyhow!("the database {shown} {error}"),
        };
        database.check_and_prepare().map_err(explain)?;
        database.restrict_access();
        Ok(database)
    }

    /// Makes private any files that an earlier version left open to every user. Call this only
    /// after checking that the database is ours.
    fn restrict_access(&self) {
        for path in ["", "-wal", "-shm", LOCK_SUFFIX].map(|suffix| beside(&self.path, suffix)) {
            if let Err(error) = private_file::restrict(&path) {
                let shown = path.display();
                tracing::warn!(
                    "{shown} is open to every user, and cannot be changed: {error}; run `chmod 600` on it as its owner"
                );
            }
        }
    }

    fn check_and_prepare(&self) -> anyhow::Result<()> {
        let mut connection = self.connect()?;
        let number = |query: &str| connection.query_row(query, [], |row| row.get::<_, i64>(0));
        let is_empty = number("SELECT count(*) FROM sqlite_schema")? == 0;
        let version = number("PRAGMA user_version")?;
        if !is_empty && number("PRAGMA application_id")? != APPLICATION_ID {
            bail!("belongs to another program; {ELSEWHERE}");
        }
        if version > VERSION {
            bail!(
                "was written by a newer brokerscope (format {version}, and this one reads {VERSION}); upgrade, or {ELSEWHERE}"
            );
        }

        if connection.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))? != "ok"
        {
            return Err(rusqlite::Error::SqliteFailure(
                rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_CORRUPT),
                None,
            )
            .into());
        }

        if is_empty {
            connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL")?;
        }
        connection.execute_batch("PRAGMA journal_mode = WAL")?;

        let transaction = connection.transaction()?;
        if is_empty {
            transaction.execute_batch(SCHEMA)?;
        } else {
            for (_, migration) in (1..).zip(MIGRATIONS).filter(|(from, _)| *from >= version) {
                transaction.execute_batch(migration)?;
                crash_point("migration", 0);
            }
        }
        transaction.pragma_update(None, "user_version", VERSION)?;
        write_names(&transaction)?;
        Ok(transaction.commit()?)
    }

    pub(super) fn connect(&self) -> Result<Connection> {
        let connection = Connection::open(&self.path)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        connection.set_prepared_statement_cache_capacity(96);
        // Without the query planner stability guarantee, the partial index on flows makes SQLite
        // prepare a statement again for each new bound value.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
        // With WAL this survives a crash of the process; a power cut may undo the last commits.
        connection.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = OFF; PRAGMA journal_size_limit = 8388608")?;
        Ok(connection)
    }

    /// Opens a connection whose commits survive a power cut.
    pub(super) fn connect_durably(&self) -> Result<Connection> {
        let connection = self.connect()?;
        connection.execute_batch("PRAGMA synchronous = FULL")?;
        connection.busy_timeout(DURABLE_BUSY_TIMEOUT)?;
        Ok(connection)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn connect_read_only(&self) -> Result<Connection> {
        let connection = Connection::open_with_flags(
            &self.path,
            OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX,
        )?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        Ok(connection)
    }
}

pub(super) fn beside(database: &Path, suffix: &str) -> PathBuf {
    let mut path = database.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

fn cannot_create(database: &Path, error: &std::io::Error) -> anyhow::Error {
    anyhow!(
        "cannot create the database {}: {error}; check that its directory exists and is writable, or {ELSEWHERE}",
        database.display()
    )
}

/// Opens one of the database's files, and creates it if it is missing.
fn create(database: &Path, file: &Path) -> anyhow::Result<File> {
    let opened = private_file::options().create(true).open(file);
    opened.map_err(|error| cannot_create(database, &error))
}

/// Locks out other agents. The lock is on a separate file, because closing any handle on the
/// database file would drop SQLite's own locks.
fn lock(database: &Path) -> anyhow::Result<File> {
    let file = create(database, &beside(database, LOCK_SUFFIX))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!(
            "the database {} is held by another brokerscope agent; stop that one, or {ELSEWHERE}",
            database.display()
        ),
        Err(TryLockError::Error(error)) => Err(cannot_create(database, &error)),
    }
}

fn write_names(connection: &Connection) -> Result<()> {
    fn write<T: Coded + IntoEnumIterator + Into<&'static str>>(
        connection: &Connection,
        list: &str,
    ) -> Result<()> {
        let mut insert =
            connection.prepare_cached("INSERT OR REPLACE INTO rr_name VALUES (?, ?, ?)")?;
        T::iter().try_for_each(|value| insert.execute((list, value.code(), value.into())).map(drop))
    }
    write::<State>(connection, "state")?;
    write::<Reason>(connection, "reason")?;
    write::<ReplyKind>(connection, "reply_kind")?;
    write::<MatchedBy>(connection, "matched_by")?;
    write::<LatencySource>(connection, "latency_source")?;
    write::<DeadlineSource>(connection, "deadline_source")?;
    write::<Capture>(connection, "capture")?;
    write::<GapCause>(connection, "gap_cause")?;
    write::<EventKind>(connection, "event_kind")
}
