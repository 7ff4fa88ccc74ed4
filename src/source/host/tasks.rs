//! What each thread of a process has done.

use std::{collections::BTreeMap, fs};

use super::{read_text, stat};

/// Counts of page faults. The default is a process's start.
#[derive(Default)]
pub struct Faults {
    /// Includes those of threads that have exited.
    pub total: u64,
    pub by_thread: BTreeMap<u32, u64>,
}

pub fn faults(pid: u32) -> Option<Faults> {
    // The total comes first, so that it has no fault that a live thread's count lacks.
    let total = stat(pid).map(|stat| stat.minflt + stat.majflt)?;
    let of_thread = |entry: fs::DirEntry| {
        let text = read_text(entry.path().join("stat"), 1024)?;
        let mut fields = text.rsplit(')').next()?.split_whitespace().map(|field| field.parse::<u64>().ok());
        Some((entry.file_name().to_str()?.parse().ok()?, fields.nth(7)?? + fields.nth(1)??))
    };
    Some(Faults {
        total,
        by_thread: fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten().filter_map(of_thread).collect(),
    })
}

/// The nanoseconds that a thread has spent on a processor.
pub fn run_time(pid: u32, thread: u32) -> Option<u64> {
    read_text(format!("/proc/{pid}/task/{thread}/schedstat"), 128)?.split(' ').next()?.parse().ok()
}
