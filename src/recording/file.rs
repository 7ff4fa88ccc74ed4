//! A recording's file while it is written: private, locked to show that it is live, and pushed to the disk.

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    io::{self, ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::mpsc::{self, SyncSender},
    thread,
    time::Duration,
};

use anyhow::{Context, ensure};
use nix::sys::resource::{Resource, getrlimit};

const SYNC_EVERY: Duration = Duration::from_secs(1);
/// A writer ticks every second.
const SILENCE: Duration = Duration::from_secs(10);

pub struct LiveFile {
    file: File,
    /// What `ulimit -f` leaves. To write past it is a fatal signal, not an error.
    room: u64,
    syncer: Option<SyncSender<()>>,
}

impl LiveFile {
    pub fn create(path: &Path, force: bool) -> anyhow::Result<Self> {
        if let Ok(existing) = fs::metadata(path) {
            ensure!(!existing.is_dir(), "it is a folder; name a file");
            if !existing.is_file() {
                return Ok(Self { file: OpenOptions::new().write(true).open(path)?, room: u64::MAX, syncer: None });
            }
            ensure!(force, "it exists; choose another name, or pass --force to replace it");
            ensure!(!is_live(path), "another vramscope is writing it; choose another name");
            // A new file, not the old one emptied: whoever has the old one open must not see what comes now.
            let target = fs::canonicalize(path)?;
            fs::remove_file(&target).context("cannot replace it")?;
            return Self::create(&target, false);
        }
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
        // Where the file system has no locks, `has_writer` goes by the file's age.
        let _ = file.lock();
        let room = getrlimit(Resource::RLIMIT_FSIZE).map_or(u64::MAX, |(soft, _)| soft);
        Ok(Self { syncer: start_syncer(&file).ok(), file, room })
    }
}

/// Keeps all but the last second through a power cut. A busy disk then stalls this thread, not the writer.
fn start_syncer(file: &File) -> io::Result<SyncSender<()>> {
    let (file, (wake, woken)) = (file.try_clone()?, mpsc::sync_channel(1));
    thread::Builder::new().name("sync".into()).spawn(move || {
        while woken.recv().is_ok() && file.sync_data().is_ok() {
            thread::sleep(SYNC_EVERY);
        }
    })?;
    Ok(wake)
}

impl Write for LiveFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.room == 0 {
            return Err(io::Error::new(ErrorKind::FileTooLarge, "the file has reached the limit set by `ulimit -f`"));
        }
        let written = self.file.write(&bytes[..bytes.len().min(self.room as usize)])?;
        self.room -= written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(syncer) = &self.syncer {
            let _ = syncer.try_send(());
        }
        Ok(())
    }
}

impl Drop for LiveFile {
    fn drop(&mut self) {
        // The syncer's copy of the descriptor would hold the lock for a while longer.
        let _ = self.file.unlock();
    }
}

/// Whether a vramscope is writing this recording now.
pub fn is_live(path: &Path) -> bool {
    path.is_file() && File::open(path).is_ok_and(|file| has_writer(&file))
}

pub fn has_writer(file: &File) -> bool {
    match file.try_lock_shared() {
        Ok(()) => {
            let _ = file.unlock();
            false
        }
        Err(TryLockError::WouldBlock) => true,
        Err(TryLockError::Error(_)) => {
            let modified = file.metadata().and_then(|metadata| metadata.modified());
            modified.is_ok_and(|time| time.elapsed().unwrap_or_default() < SILENCE)
        }
    }
}
