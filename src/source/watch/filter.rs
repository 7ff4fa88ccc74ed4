//! Which processes and devices to show.

use crate::model::record::Process;

/// An empty list takes everything; a process must pass each list that is not. The default is every GPU process.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub pids: Vec<u32>,
    /// Names or numbers.
    pub users: Vec<String>,
    pub gpus: Vec<u32>,
}

impl Filter {
    pub fn takes(&self, process: &Process) -> bool {
        let is_theirs = |user: &String| *user == process.user || user.parse().is_ok_and(|uid| Some(uid) == process.uid);
        (self.pids.is_empty() || self.pids.contains(&process.pid))
            && (self.users.is_empty() || self.users.iter().any(is_theirs))
    }

    pub fn takes_gpu(&self, index: u32) -> bool {
        self.gpus.is_empty() || self.gpus.contains(&index)
    }
}
