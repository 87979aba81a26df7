//! `brokerscope backup`

use super::{arguments, progress, text};
use crate::config::values::check_path;
use crate::config::{Config, Overrides};
use crate::store;

pub async fn back_up(options: arguments::Backup) -> anyhow::Result<()> {
    check_path("FILE", Some(&options.file))?;
    let overrides =
        Overrides { config_file: options.config, database: options.db, ..Overrides::default() };
    let database = Config::database_path(&overrides)?;
    let (from, to) = (database.clone(), options.file.clone());
    let copying = tokio::task::spawn_blocking(move || store::back_up(&from, &to));
    let bytes = progress::waiting("Copying the database", copying).await??;
    let (database, file) = (database.display().to_string(), options.file.display().to_string());
    text::print(&match options.json {
        true => serde_json::to_string_pretty(
            &serde_json::json!({"database": database, "file": file, "bytes": bytes}),
        )?,
        false => format!("Copied {database} to {file} ({}).", bytesize::ByteSize(bytes)),
    })
}
