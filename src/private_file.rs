//! Files that only their owner can read, since they hold ids, headers and bodies of messages.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::Path;

#[cfg(unix)]
const OWNER_ONLY: u32 = 0o600;

/// Options for writing. A file that they create is private from its first moment.
pub fn options() -> OpenOptions {
    let mut options = File::options();
    options.write(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, OWNER_ONLY);
    options
}

/// Makes a file private if it exists and is open to every user. A file that is shared only with
/// its group keeps its mode, as somebody chose that.
#[cfg(unix)]
pub fn restrict(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    match path.metadata() {
        Ok(file) if file.permissions().mode() & 0o007 != 0 => {
            std::fs::set_permissions(path, PermissionsExt::from_mode(OWNER_ONLY))
        }
        _ => Ok(()),
    }
}

#[cfg(not(unix))]
pub fn restrict(_: &Path) -> io::Result<()> {
    Ok(())
}
