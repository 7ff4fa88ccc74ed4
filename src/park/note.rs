//! What a parked process held, for the check before its resume: the driver does not say.
//!
//! The note is a file in the state folder. Its lock keeps two commands from acting on one process at once.

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    io,
    os::{
        fd::AsFd,
        unix::fs::{FileExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};

use crate::{
    model::parking::ParkingNote,
    os::folder::{existing, private_dir},
    source::parked,
};

pub struct NoteFile {
    pub pid: u32,
    path: PathBuf,
    file: File,
}

fn path_of(pid: u32) -> anyhow::Result<PathBuf> {
    let name = parked::file_name(pid).context("it has ended")?;
    // The state folder may have been full when it was parked, or may be now.
    let written = existing(&parked::folder()).into_iter().map(|folder| folder.join(&name)).find(|path| path.exists());
    written.map_or_else(|| Ok(private_dir(&parked::folder())?.join(name)), Ok)
}

impl NoteFile {
    pub fn lock(pid: u32) -> anyhow::Result<Self> {
        let path = path_of(pid)?;
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        match file.try_lock() {
            // The last holder may have removed the file just before letting go of it.
            Ok(()) if file.metadata()?.nlink() > 0 => Ok(Self { pid, path, file }),
            Ok(()) | Err(TryLockError::WouldBlock) => bail!("another vramscope is parking or resuming it; try again"),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
        }
    }

    /// For the worker, which makes no checks of its own. Having the note as its input shows that a command made them.
    pub fn from_input(pid: u32) -> anyhow::Result<Self> {
        let (path, file) = (path_of(pid)?, File::from(io::stdin().as_fd().try_clone_to_owned()?));
        let identity = |file: io::Result<fs::Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        ensure!(identity(fs::metadata(&path)) == identity(file.metadata()), "--worker is for vramscope's own use");
        Ok(Self { pid, path, file })
    }

    /// Fails if the process has ended meanwhile, also if another has its PID.
    pub fn released_during(self, work: impl FnOnce()) -> anyhow::Result<Self> {
        let (pid, path) = (self.pid, self.path.clone());
        drop(self);
        work();
        if !path_of(pid).is_ok_and(|now| now == path) {
            remove(&path)?;
            bail!("it has ended");
        }
        Self::lock(pid)
    }

    /// The lock lasts until this is closed too.
    pub fn share_lock(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    pub fn read(&self) -> Option<ParkingNote> {
        parked::read_note(&self.path)
    }

    pub fn write(&self, note: &ParkingNote) -> anyhow::Result<()> {
        let bytes = serde_json::to_vec(note)?;
        let written = self.file.set_len(0).and_then(|()| self.file.write_all_at(&bytes, 0));
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn remove(&self) -> anyhow::Result<()> {
        remove(&self.path)
    }
}

impl Drop for NoteFile {
    /// A file that only served as the lock is not left behind.
    fn drop(&mut self) {
        if self.file.metadata().is_ok_and(|file| file.len() == 0 && file.nlink() > 0)
            && let Err(error) = self.remove()
        {
            log::debug!("{error:#}");
        }
    }
}

fn remove(path: &Path) -> anyhow::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}
