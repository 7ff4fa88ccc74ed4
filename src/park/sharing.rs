//! Finds what the driver cannot checkpoint: managed memory, memory shared with another process, and NCCL.

use std::{
    collections::HashSet,
    fs,
    hash::{BuildHasher, RandomState},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};

use crate::{
    attach::{self, Enter},
    model::units::Bytes,
    source::{host::mapping, rings::TRACER},
    wire::parking::{Answer, ENTRY},
};

const CANNOT_SAVE: &str = "which the driver cannot save";
const CANNOT_TELL: &str = "cannot tell whether it has managed or shared GPU memory";

/// The GPU memory that the process has handles to, rounded down to MiB.
pub struct Handles(Bytes);

/// `held` is NVML's figure for the process.
pub fn look(pid: u32, held: Bytes, enter: Option<&mut Enter>) -> anyhow::Result<Handles> {
    let Some(enter) = enter else {
        return look(pid, held, Some(&mut attach::check(pid).context(CANNOT_TELL)?.entering(TRACER)));
    };
    let paths: Vec<_> = mapping::all(pid).map(|mapping| mapping.path).collect();
    let maps = |name: &str| paths.iter().any(|path| path.contains(name));
    ensure!(!maps("/shm/nccl-") && !has_nccl_thread(pid) && !has_nccl_socket(pid), "it uses NCCL, {CANNOT_SAVE}");
    // The driver makes these files when a handle is given out or opened.
    ensure!(!maps("/shm/cuda.shm."), "it shares GPU memory or events with another process (CUDA IPC), {CANNOT_SAVE}");

    let question = format!("{} {}", RandomState::new().hash_one(pid) as u32 | 1, held.0);
    let (deadline, mut pause) = (Instant::now() + Duration::from_secs(10), Duration::from_millis(20));
    while Instant::now() < deadline {
        match Answer::from_status(enter(ENTRY, &question).context(CANNOT_TELL)?) {
            Answer::NotYet => thread::sleep(pause),
            Answer::Unknown => bail!("{CANNOT_TELL}: this driver's answers are laid out in a way that is not known"),
            Answer::Managed => bail!("it has managed memory (cudaMallocManaged), {CANNOT_SAVE}"),
            Answer::Holds(mib) => return Ok(Handles(Bytes::mib(mib.into()))),
        }
        pause = (pause * 2).min(Duration::from_secs(1));
    }
    bail!("{CANNOT_TELL}: the driver inside it does not answer")
}

impl Handles {
    /// Against NVML's figures from before and after the look. NVML does not count imported memory.
    pub fn check(&self, before: Bytes, after: Bytes) -> anyhow::Result<()> {
        let (least, most) = (before.min(after), before.max(after));
        ensure!(
            self.0 <= most,
            "it has {} of another process's GPU memory (CUDA IPC), {CANNOT_SAVE}; if it was just allocating, try again",
            self.0 - most
        );
        ensure!(self.0 + Bytes::mib(1) > least, "{CANNOT_TELL}: only {} of its {least} were found", self.0);
        Ok(())
    }
}

/// Every PyTorch process loads NCCL's library. These threads exist only beside a communicator.
fn has_nccl_thread(pid: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut names = threads.filter_map(|thread| fs::read(thread.path().join("comm")).ok());
    names.any(|name| name.starts_with(b"pt_nccl") || name.starts_with(b"NCCL"))
}

/// A communicator's proxy listens on a Unix socket with this in its name.
fn has_nccl_socket(pid: u32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let own: HashSet<_> = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok()).collect();
    let table = fs::read(format!("/proc/{pid}/net/unix")).unwrap_or_default();
    let is_own = |line: &str| {
        line.split_whitespace()
            .nth(6)
            .is_some_and(|inode| own.contains(std::path::Path::new(&format!("socket:[{inode}]"))))
    };
    String::from_utf8_lossy(&table).lines().any(|line| line.contains("nccl-socket-") && is_own(line))
}
