//! `brokerscope backup`

use super::{arguments, text};
use crate::config::values::check_path;
use crate::config::{Config, Overrides};
use crate::store;

pub fn back_up(options: arguments::Backup) -> anyhow::Result<()> {
    check_path("FILE", Some(&options.file))?;
    let overrides =
        Overrides { config_file: options.config, database: options.db, ..Overrides::default() };
    let database = Config::database_path(&overrides)?;
    let size = bytesize::ByteSize(store::back_up(&database, &options.file)?);
    text::print(&format!("Copied {} to {} ({size}).", database.display(), options.file.display()))
}
