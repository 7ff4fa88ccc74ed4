//! Finds the notes that `vramscope park` keeps in the state folder. `resume` and the watcher both go by these.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use super::host;
use crate::{
    model::parking::ParkingNote,
    os::{folder::existing, xdg},
};

pub fn read_note(path: &Path) -> Option<ParkingNote> {
    let note = fs::read(path).map_err(anyhow::Error::from).and_then(|it| Ok(serde_json::from_slice(&it)?));
    note.inspect_err(|error| log::debug!("no note in {}: {error}", path.display())).ok()
}

pub fn folder() -> PathBuf {
    xdg::state().join("parked")
}

/// Named for the host, the PID and the start time, since a home may be shared and a PID used again.
/// `None` if the process has ended.
pub fn file_name(pid: u32) -> Option<String> {
    let stat = host::stat(pid).filter(|stat| !host::is_dead(stat))?;
    let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().replace('/', "_");
    Some(format!("{host}_{pid}_{}.json", stat.starttime))
}

/// The notes of this machine's live processes, by PID.
pub fn noted() -> BTreeMap<u32, ParkingNote> {
    let read = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok()?;
        let pid = name.rsplit('_').nth(1)?.parse().ok().filter(|&pid| file_name(pid).as_ref() == Some(&name))?;
        Some((pid, read_note(&file.path())?))
    };
    existing(&folder()).into_iter().flat_map(fs::read_dir).flatten().flatten().filter_map(read).collect()
}
