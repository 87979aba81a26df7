//! The file that takes messages before they are removed: one JSON message a line.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;

use crate::model::message::Message;

pub struct Archive(BufWriter<File>);

impl Archive {
    /// What lies past `known_length` was written by a run that died before it could note that.
    pub fn open(path: &Path, known_length: u64) -> io::Result<Self> {
        let folder = path.parent().unwrap_or(path);
        std::fs::create_dir_all(folder)?;
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let mut file = options.write(true).create(true).truncate(false).open(path)?;
        // If someone has moved the file away, a new one starts.
        file.set_len(known_length.min(file.metadata()?.len()))?;
        file.seek(SeekFrom::End(0))?;
        #[cfg(unix)]
        folder.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())?;
        Ok(Self(BufWriter::new(file)))
    }

    pub fn add(&mut self, message: &Message) -> io::Result<()> {
        serde_json::to_writer(&mut self.0, message)?;
        self.0.write_all(b"\n")
    }

    /// Returns its length, once all of that is on disk.
    pub fn finish(self) -> io::Result<u64> {
        let mut file = self.0.into_inner()?;
        file.sync_all()?;
        file.stream_position()
    }
}
