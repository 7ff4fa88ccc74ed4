//! Files and folders that only their owner may read, made without losing or taking what is someone else's.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    process,
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::{Context, ensure};
use nix::unistd::geteuid;

pub fn create_private(path: &Path) -> anyhow::Result<File> {
    let created = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path);
    created.with_context(|| format!("cannot write {}", path.display()))
}

/// Makes a folder and those above it, each private.
pub fn create_private_dir(folder: &Path) -> io::Result<()> {
    refuse_anothers(folder)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Under `sudo -E`, `HOME` is still the user's, and a folder of root's there would lock them out of it.
pub fn refuse_anothers(folder: &Path) -> io::Result<()> {
    let nearest = folder.ancestors().find_map(|path| path.metadata().ok());
    // Anyone may put files in a sticky folder, such as `/tmp`.
    if geteuid().is_root() && nearest.is_some_and(|found| found.uid() != 0 && found.mode() & 0o1000 == 0) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user"));
    }
    Ok(())
}

/// A new file that is removed again unless it is kept. A file that it replaces stays until then.
pub struct Provisional {
    /// `None` once there is nothing to remove.
    written: Option<PathBuf>,
    replaces: Option<PathBuf>,
}

impl Provisional {
    /// `create` makes a new file at the path that it is given: `path`, or with `force` a temporary name beside it.
    pub fn create<T>(
        path: &Path,
        force: bool,
        create: impl FnOnce(&Path) -> anyhow::Result<T>,
    ) -> anyhow::Result<(T, Self)> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let Ok(existing) = fs::metadata(path) else {
            return Ok((create(path)?, Self { written: Some(path.into()), replaces: None }));
        };
        let shown = path.display();
        ensure!(!existing.is_dir(), "{shown} is a folder; name a file");
        ensure!(existing.is_file(), "{shown} is a pipe or a device, and a run needs a regular file; name one");
        ensure!(force, "{shown} exists; name another file, or add --force to replace it");
        let target = fs::canonicalize(path)?;
        let name = format!(".vramscope-{}-{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let written = target.with_file_name(name);
        let created = create(&written).with_context(|| format!("cannot replace {shown}"))?;
        Ok((created, Self { written: Some(written), replaces: Some(target) }))
    }

    pub fn keep(mut self) -> anyhow::Result<()> {
        let (Some(written), Some(target)) = (self.written.take(), &self.replaces) else { return Ok(()) };
        let kept = || format!("cannot replace {}, so the new file is {}", target.display(), written.display());
        fs::rename(&written, target).with_context(kept)
    }
}

impl Drop for Provisional {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.written.as_ref().map(fs::remove_file) {
            log::warn!("cannot remove {:?}: {error}", self.written);
        }
    }
}
