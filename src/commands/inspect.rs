//! `vramscope inspect`: a fresh inspection of a job, printed as `--once` prints a reading.

use std::process::ExitCode;

use anyhow::ensure;

use super::once;
use crate::{
    attach::Reason,
    client::{CollectorClient, attach::ensure_attached, history_at},
    source::host::process_tree::ProcessTree,
};

#[derive(clap::Args)]
pub struct Args {
    /// The process to inspect, with its children
    #[arg(value_parser = super::pid_parser())]
    pid: u32,
    /// Print JSON, as --once --json does
    #[arg(long)]
    json: bool,
}

pub fn run(&Args { pid, json }: &Args) -> anyhow::Result<ExitCode> {
    let pid = job_of_run(pid).unwrap_or(pid);
    let answer = ensure_attached(pid)?.inspect(pid)?;
    once::print(&history_at(&answer, &answer.pids)?, json)?;
    ensure!(answer.failures.is_empty(), answer.failures.join("; "));
    Ok(ExitCode::SUCCESS)
}

/// A shell gives the PID of `run`, which stands for its job.
fn job_of_run(pid: u32) -> Option<u32> {
    let is_ours = |pid| crate::attach::check(pid).is_err_and(|refusal| matches!(refusal.reason, Reason::Ours));
    if !is_ours(pid) {
        return None;
    }
    let mut tree = ProcessTree::default();
    tree.update();
    // The collector maps the job's rings too.
    let mut children = tree.descendants(&[pid]).into_iter().map(|(child, _)| child);
    children.find(|&child| !is_ours(child) && matches!(CollectorClient::of(child), Ok(Some(_))))
}
