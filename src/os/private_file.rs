//! Files that only their owner may read.

use std::{
    fs::{self, File, OpenOptions},
    io,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

/// With `force`, replaces a regular file that is there.
pub fn create_private(path: &Path, force: bool) -> anyhow::Result<File> {
    if force {
        let _ = fs::symlink_metadata(path).map(|found| found.is_file().then(|| fs::remove_file(path)));
    }
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => anyhow::anyhow!("{} exists; name another file, or add --force", path.display()),
        _ => anyhow::Error::new(error).context(format!("cannot write {}", path.display())),
    })
}
