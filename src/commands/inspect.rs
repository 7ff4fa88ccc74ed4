//! `vramscope inspect`: a fresh inspection of a job, printed as `--once` prints a reading.

use std::{io::Read, path::Path, process::ExitCode, thread};

use anyhow::{Context, ensure};

use super::{attach, once};
use crate::{
    attach::Reason,
    collector::requests::{Answer, Collector, Request},
    history::{History, ProcessHistory},
    recording,
    source::host::process_tree::ProcessTree,
    tui::{Feed, INSPECT_TOPIC},
};

#[derive(clap::Args)]
pub struct Args {
    /// The process to inspect, with its children
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pid: u32,
    /// Print JSON, as --once --json does
    #[arg(long)]
    json: bool,
}

pub fn run(&Args { pid, json }: &Args) -> anyhow::Result<ExitCode> {
    let answer = ask(job_of_run(pid).unwrap_or(pid))?;
    once::print(&history_at(&answer)?, json)?;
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
    children.find(|&child| !is_ours(child) && matches!(Collector::of(child), Ok(Some(_))))
}

/// The processes that an answer covers, as they were then.
pub fn history_at(answer: &Answer) -> anyhow::Result<History> {
    let mut history = History::default();
    // No further than the answer: a job that trains has freed many of the inspected blocks a moment later.
    let recorded = recording::open(Path::new(&answer.recording))?.take(answer.length);
    recording::read_from(recorded, |record| history.apply(record))?;
    // A job that inspects itself has this command as a child.
    let is_wanted = |pid: u32| answer.pids.contains(&pid) && pid != std::process::id();
    // A short-lived child's exit, such as that of the previous such command, may not be in the recording yet.
    let has_just_left = |known: &ProcessHistory| {
        let is_child = known.process.parent.is_some_and(is_wanted);
        is_child && known.gpus().next().is_none() && !Path::new(&format!("/proc/{}", known.process.pid)).exists()
    };
    history.processes.retain(|_, known| known.exit.is_none() && is_wanted(known.process.pid) && !has_just_left(known));
    Ok(history)
}

fn ask(pid: u32) -> anyhow::Result<Answer> {
    let answer = attach::ensure_attached(pid)?.with_context(|| attach::gone(pid))?.ask(&Request::Inspect { pid })?;
    ensure!(answer.is_traced, answer.failures.join("; "));
    Ok(answer)
}

/// For the key `i`. The answer reaches the screen through the recording, and a failure as a notice.
pub fn ask_from_screen(pid: u32, feed: Feed) {
    in_background(feed, move || {
        Collector::of(pid)?.context("the job's collector is gone")?.ask(&Request::Inspect { pid })
    });
}

/// For the key `a`. `then` is called once there is a recording to follow.
pub fn attach_from_screen(pid: u32, feed: Feed, then: impl FnOnce() + Send + 'static) {
    in_background(feed, move || ask(pid).inspect(|_| then()));
}

fn in_background(feed: Feed, ask: impl FnOnce() -> anyhow::Result<Answer> + Send + 'static) {
    let tell = move || {
        feed.notice(
            INSPECT_TOPIC,
            ask().map_or_else(|error| format!("{error:#}"), |answer| answer.failures.join("; ")),
        );
    };
    if let Err(error) = thread::Builder::new().name("inspect".into()).spawn(tell) {
        log::warn!("cannot start a thread to ask for an inspection: {error}");
    }
}
