//! The notes that `vramscope park` keeps in the state folder. The driver neither lists a parked process nor says what
//! it held, so `resume` and the watcher both go by these.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::host;
use crate::{model::units::Bytes, recording};

#[derive(Serialize, Deserialize)]
pub struct Note {
    pub shares: Vec<Share>,
}

/// A process's part of one GPU.
#[derive(Serialize, Deserialize)]
pub struct Share {
    pub uuid: String,
    pub bytes: Bytes,
    /// What was free beside it.
    pub free: Bytes,
}

impl Note {
    pub fn read(path: &Path) -> Option<Self> {
        let note = fs::read(path).map_err(anyhow::Error::from).and_then(|it| Ok(serde_json::from_slice(&it)?));
        note.inspect_err(|error| log::debug!("no note in {}: {error}", path.display())).ok()
    }
}

pub fn folder() -> PathBuf {
    recording::runs::home().join("parked")
}

/// Named for the host, the PID and the start time, since a home may be shared and a PID used again.
/// `None` if the process has ended.
pub fn file_name(pid: u32) -> Option<String> {
    let stat = host::stat(pid).filter(|stat| !host::is_dead(stat))?;
    let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().replace('/', "_");
    Some(format!("{host}_{pid}_{}.json", stat.starttime))
}

/// The live processes of this machine that have a note, each with the GPU memory that it held.
pub fn noted() -> BTreeMap<u32, Bytes> {
    let read = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok()?;
        let pid = name.rsplit('_').nth(1)?.parse().ok().filter(|&pid| file_name(pid).as_ref() == Some(&name))?;
        Some((pid, Note::read(&file.path())?.shares.iter().map(|share| share.bytes).sum()))
    };
    fs::read_dir(folder()).into_iter().flatten().flatten().filter_map(read).collect()
}
