//! The files in which a job saves messages before acting on them, as one JSON message per line.

use std::fs::{DirBuilder, File};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::private_file;

const BUFFER_BYTES: usize = 256 << 10;
/// The subfolder for the archives of replays and moves. These expire, unlike those of removals.
const EXPIRING_FOLDER: &str = "replays";

/// The folder that holds one database's archives.
#[derive(Clone, Debug)]
pub struct Archives(PathBuf);

impl Archives {
    pub fn beside(database: &Path) -> Self {
        Self(database.with_added_extension("archive"))
    }

    /// An archive that `is_kept` never expires.
    pub fn path(&self, job: &str, is_kept: bool) -> PathBuf {
        let folder = if is_kept { self.0.clone() } else { self.0.join(EXPIRING_FOLDER) };
        folder.join(format!("{job}.jsonl"))
    }

    /// The file that has a job's edit. It expires as the archive of a replay does.
    pub fn edit_path(&self, job: &str) -> PathBuf {
        self.path(&format!("{job}.edit"), false)
    }

    /// Opens a file for reading and writing that has no name, and so goes when it is closed.
    pub fn temporary_file(&self) -> io::Result<File> {
        let path = self.path(&uuid::Uuid::new_v4().to_string(), false);
        create_folder(path.parent().unwrap_or(&path))?;
        let file = private_file::options().read(true).create_new(true).open(&path)?;
        std::fs::remove_file(path).map(|()| file)
    }

    /// Denies other users access to the folder, in case it was created with the default mode.
    pub fn restrict(&self) -> io::Result<()> {
        #[cfg(unix)]
        if self.0.is_dir() {
            std::fs::set_permissions(&self.0, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        }
        Ok(())
    }

    /// Deletes the archives of replays and moves that are older than `max_age`, and then the oldest
    /// until the rest fit in `max_bytes`. The newest is never deleted for its size, and the archive
    /// of a running job is never deleted.
    pub fn expire(
        &self,
        max_age: Duration,
        max_bytes: u64,
        is_running: impl Fn(&str) -> bool,
    ) -> io::Result<()> {
        let folder = self.0.join(EXPIRING_FOLDER);
        if !folder.is_dir() {
            return Ok(());
        }
        let mut files = Vec::new();
        for entry in std::fs::read_dir(folder)? {
            let entry = entry?;
            if let Some(job) = entry.file_name().to_str().and_then(|it| it.strip_suffix(".jsonl")) {
                let metadata = entry.metadata()?;
                let age = metadata.modified()?.elapsed().unwrap_or_default();
                files.push((age, metadata.len(), is_running(job), entry.path()));
            }
        }
        files.sort();
        let mut total = 0;
        for (index, (age, bytes, is_in_use, path)) in files.into_iter().enumerate() {
            total += bytes;
            if !is_in_use && (age > max_age || (total > max_bytes && index > 0)) {
                std::fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

fn create_folder(folder: &Path) -> io::Result<()> {
    let mut folders = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folders, 0o700);
    folders.recursive(true).create(folder)
}

/// Truncates an archive to its recorded length. Anything written after that may end in half a line.
pub fn trim(path: &Path, known_length: u64) -> io::Result<()> {
    match path.metadata() {
        Ok(metadata) if metadata.len() > known_length => {
            File::options().write(true).open(path)?.set_len(known_length)
        }
        _ => Ok(()),
    }
}

pub struct ArchiveWriter(BufWriter<File>);

impl ArchiveWriter {
    /// Opens an archive for appending after `known_length` bytes. Creates the file if it is
    /// missing, as when someone has moved it away.
    pub fn open(path: &Path, known_length: u64) -> io::Result<Self> {
        let folder = path.parent().unwrap_or(path);
        create_folder(folder)?;
        trim(path, known_length)?;
        let mut file = private_file::options().create(true).truncate(false).open(path)?;
        file.seek(SeekFrom::End(0))?;
        // The new file and folders must outlast a power cut too.
        #[cfg(unix)]
        {
            let made = if folder.ends_with(EXPIRING_FOLDER) { 2 } else { 1 };
            folder.ancestors().take(made + 1).try_for_each(|it| File::open(it)?.sync_all())?;
        }
        Ok(Self(BufWriter::with_capacity(BUFFER_BYTES, file)))
    }

    pub fn add(&mut self, line: &[u8]) -> io::Result<()> {
        self.0.write_all(line)
    }

    /// Flushes the archive to disk, and returns its length.
    pub fn sync(&mut self) -> io::Result<u64> {
        self.0.flush()?;
        self.0.get_ref().sync_data()?;
        self.0.stream_position()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::repair::Action;

    const DAY: Duration = Duration::from_secs(86_400);

    fn write(archives: &Archives, job: &str, action: Action, days_old: u32) -> PathBuf {
        let path = archives.path(job, action.may_destroy());
        let mut writer = ArchiveWriter::open(&path, 0).unwrap();
        writer.add(&[b'x'; 100]).unwrap();
        assert_eq!(writer.sync().unwrap(), 100);
        let file = writer.0.get_ref();
        file.set_modified(file.metadata().unwrap().modified().unwrap() - DAY * days_old).unwrap();
        path
    }

    #[test]
    fn archives_of_replays_go_by_age_and_size_and_those_of_removals_never() {
        let folder = tempfile::tempdir().unwrap();
        let archives = Archives::beside(&folder.path().join("db"));
        let paths = [
            write(&archives, "purge", Action::Purge, 99),
            write(&archives, "running", Action::Replay, 9),
            write(&archives, "old", Action::Replay, 8),
            write(&archives, "third", Action::Move, 3),
            write(&archives, "second", Action::Replay, 2),
            write(&archives, "newest", Action::Move, 1),
        ];
        let kept_within = |max_bytes| {
            archives.expire(DAY * 7, max_bytes, |job| job == "running").unwrap();
            paths.each_ref().map(|path| path.exists())
        };
        assert_eq!(kept_within(1_000), [true, true, false, true, true, true]);
        assert_eq!(kept_within(250), [true, true, false, false, true, true]);
        assert_eq!(kept_within(1), [true, true, false, false, false, true]);
    }

    #[cfg(unix)]
    #[test]
    fn an_archive_and_its_folders_are_closed_to_other_users() {
        use std::os::unix::fs::PermissionsExt;
        let folder = tempfile::tempdir().unwrap();
        let path = write(&Archives::beside(&folder.path().join("db")), "job", Action::Replay, 0);
        for made in path.ancestors().take(3) {
            assert_eq!(made.metadata().unwrap().permissions().mode() & 0o077, 0, "{made:?}");
        }
    }
}
