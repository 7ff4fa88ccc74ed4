//! Tells a launcher's worker from any other process, and whether its launcher is still there.

use std::{collections::BTreeSet, fs, path::PathBuf};

use procfs::process::{Stat, StatFlags};

use super::{environment::Environment, proc_text, stat};
use crate::model::text::file_name;

/// `torchrun` sets it for each rank.
const RUN_ID: &str = "TORCHELASTIC_RUN_ID";
/// Programs that adopt orphans though they are not PID 1.
const SUBREAPERS: [&str; 6] = ["systemd", "init", "tini", "docker-init", "dumb-init", "catatonit"];

/// A process that has no purpose without the one that launched it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Worker {
    Rank,
    /// A child of Python's `multiprocessing`, as data loaders' and vLLM's are.
    Multiprocessing,
    /// The same, but forked by a server process, which stays for as long as any worker does.
    OfForkServer,
}

impl Worker {
    pub fn of(stat: &Stat, command: &str, environment: &Environment) -> Option<Self> {
        let is_forked = stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0;
        if is_forked && is_fork_server(command) {
            Some(Self::OfForkServer)
        } else if command.contains("--multiprocessing-fork")
            || command.starts_with("VLLM::")
            || stat.comm == "pt_data_worker"
        {
            Some(Self::Multiprocessing)
        } else {
            environment.get(RUN_ID).map(|_| Self::Rank)
        }
    }

    /// Whether the launcher is gone. `own` is the worker's.
    pub fn is_orphan(self, own: &Stat) -> bool {
        match stat(own.ppid as u32) {
            Some(server) if self == Self::OfForkServer && is_fork_server(&command_of(server.pid)) => {
                // The server never closes its pipe to the launcher, so this holds whoever has adopted it.
                let lost_pipe =
                    pipes(server.pid).zip(pipes(server.ppid)).map(|(ours, theirs)| ours.is_disjoint(&theirs));
                lost_pipe.unwrap_or_else(|| Self::Multiprocessing.is_orphan(&server))
            }
            Some(parent) if SUBREAPERS.contains(&parent.comm.as_str()) => true,
            // PID 1 adopts orphans whatever it runs, but in a container it may be the launcher itself.
            Some(parent) => is_first_process(parent.pid) && !self.may_be_launched_by(own, parent.pid),
            None => false,
        }
    }

    fn may_be_launched_by(self, own: &Stat, parent: i32) -> bool {
        // `multiprocessing` keeps a pipe open between a parent and each child.
        if let (Self::Multiprocessing | Self::OfForkServer, Some(ours), Some(theirs)) =
            (self, pipes(own.pid), pipes(parent))
        {
            return !ours.is_disjoint(&theirs);
        }
        // A variable that the whole container has does not make a worker.
        let environment = Environment(proc_text(parent as u32, "environ").unwrap_or_default());
        let lost_its_leader =
            [own.pgrp, own.session].into_iter().any(|leader| leader > 1 && stat(leader as u32).is_none());
        (self == Self::Rank && environment.get(RUN_ID).is_some()) || (is_python(parent) && !lost_its_leader)
    }
}

fn is_fork_server(command: &str) -> bool {
    command.contains("from multiprocessing.forkserver import main")
}

fn command_of(pid: i32) -> String {
    proc_text(pid as u32, "cmdline").unwrap_or_default()
}

/// Also the first process of a container, seen from outside it.
fn is_first_process(pid: i32) -> bool {
    let is_one_inside = |line: &str| line.starts_with("NSpid:") && line.split_whitespace().next_back() == Some("1");
    pid == 1 || proc_text(pid as u32, "status").is_some_and(|status| status.lines().any(is_one_inside))
}

fn is_python(pid: i32) -> bool {
    let program = fs::read_link(format!("/proc/{pid}/exe")).map(|path| path.to_string_lossy().into_owned());
    let program = program.unwrap_or_else(|_| command_of(pid).split('\0').next().unwrap_or_default().into());
    file_name(&program).starts_with("python")
}

/// Its open pipes, but for the standard streams, which a whole container has in common. `None` if we may not look.
fn pipes(pid: i32) -> Option<BTreeSet<PathBuf>> {
    let folder = PathBuf::from(format!("/proc/{pid}/fd"));
    let streams: Vec<_> = ["0", "1", "2"].iter().filter_map(|name| fs::read_link(folder.join(name)).ok()).collect();
    let targets = fs::read_dir(folder).ok()?.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    Some(targets.filter(|target| target.to_string_lossy().starts_with("pipe:") && !streams.contains(target)).collect())
}
