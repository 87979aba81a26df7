//! Copies a database that an agent may be writing to.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use rusqlite::{Connection, OpenFlags};

use super::open::{APPLICATION_ID, BUSY_TIMEOUT, beside};
use crate::private_file;

/// Writes a snapshot of the database, as committed when the call began, to the new file `copy`.
/// Returns that file's size.
pub fn back_up(database: &Path, copy: &Path) -> Result<u64> {
    let shown = database.display();
    let shown_copy = copy.display();
    ensure!(
        database.is_file(),
        "there is no database {shown}; give the agent's with --db or --config"
    );
    ensure!(!copy.exists(), "{shown_copy} exists already; give the name of a new file");

    let unreadable =
        |error| anyhow!("cannot read the database {shown}: {error}; run this as the agent's user");
    // Absolute, so that SQLite cannot mistake the name for a URI.
    let source = Connection::open_with_flags(
        std::path::absolute(database)?,
        OpenFlags::SQLITE_OPEN_READ_ONLY,
    )
    .map_err(unreadable)?;
    source.busy_timeout(BUSY_TIMEOUT)?;
    let application = source.query_row("PRAGMA application_id", [], |row| row.get::<_, i64>(0));
    let is_ours = match application {
        Err(error) if error.sqlite_error_code() == Some(rusqlite::ErrorCode::NotADatabase) => false,
        application => application.map_err(unreadable)? == APPLICATION_ID,
    };
    ensure!(
        is_ours,
        "{shown} is not a brokerscope database; give the agent's with --db or --config"
    );

    // Write under a temporary name, so that an interrupted copy cannot pass for a complete one.
    let partial = beside(&std::path::absolute(copy)?, &format!(".{}.partial", std::process::id()));
    let unwritable = |error: &dyn std::fmt::Display| {
        anyhow!("cannot write {shown_copy}: {error}; check its directory and the disk's free space")
    };
    let file = private_file::options()
        .create_new(true)
        .open(&partial)
        .map_err(|error| unwritable(&error))?;
    let write = || -> Result<u64> {
        source.execute("VACUUM INTO ?", [partial.to_str().context("its name is not UTF-8")?])?;
        file.sync_all()?;
        std::fs::rename(&partial, copy)?;
        Ok(file.metadata()?.len())
    };
    write().map_err(|error| {
        let _ = std::fs::remove_file(&partial);
        unwritable(&error)
    })
}
