//! A process's resident set, cheaply enough to read at every tick.

use std::{fs::File, os::unix::fs::FileExt};

use crate::model::{event::Resident, units::Bytes};

/// An open `statm`. It stays tied to its process, so a reused PID cannot answer in its place.
pub struct Statm(File);

impl Statm {
    pub fn open(pid: u32) -> Option<Self> {
        File::open(format!("/proc/{pid}/statm")).ok().map(Self)
    }

    /// `None` once the process has no memory map: it is exiting, or gone.
    pub fn read(&self) -> Option<Resident> {
        let mut buffer = [0; 160];
        let length = self.0.read_at(&mut buffer, 0).ok()?;
        let mut pages = str::from_utf8(&buffer[..length]).ok()?.split(' ').map(|word| word.parse::<u64>().ok());
        let (mapped, resident, shared) = (pages.next()??, pages.next()??, pages.next()??);
        let bytes = |pages: u64| Bytes(pages.saturating_mul(procfs::page_size()));
        (mapped > 0).then(|| Resident { total: bytes(resident), anonymous: bytes(resident) - bytes(shared) })
    }
}

/// One reading. `None` from the moment that a process begins to exit, which with a GPU can take seconds.
pub fn read(pid: u32) -> Option<Resident> {
    Statm::open(pid)?.read()
}
