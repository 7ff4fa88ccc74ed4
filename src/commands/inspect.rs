//! `vramscope inspect`: a fresh inspection of a job, printed as `--once` prints a reading.

use std::{io::Read, path::Path, process::ExitCode, thread};

use anyhow::{Context, ensure};

use super::{filters::Filters, once};
use crate::{
    collector::requests::{Collector, Request},
    history::History,
    model::units::Time,
    recording,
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
    let filters = Filters { pids: vec![pid], users: Vec::new(), gpus: Vec::new(), interval: Time::millis(10) };
    filters.checked()?;
    let Some(collector) = Collector::of(pid)? else {
        once::run(&filters, json, None)?;
        return Ok(ExitCode::SUCCESS);
    };
    let answer = collector.ask(Request::Inspect { pid })?;
    let mut history = History::default();
    // No further than the answer: a job that trains has freed many of the inspected blocks a moment later.
    let recorded = recording::open(Path::new(&answer.recording))?.take(answer.length);
    recording::read_from(recorded, |record| history.apply(record))?;
    history.processes.retain(|_, known| known.exit.is_none() && answer.pids.contains(&known.process.pid));
    once::print(&history, json)?;
    ensure!(answer.failures.is_empty(), answer.failures.join("; "));
    Ok(ExitCode::SUCCESS)
}

/// For the key `i`. The answer reaches the screen through the recording, and a failure as a notice.
pub fn ask_from_screen(pid: u32, feed: Feed) {
    let ask = move || Collector::of(pid)?.context("the job's collector is gone")?.ask(Request::Inspect { pid });
    let tell = move || {
        feed.notice(INSPECT_TOPIC, ask().map_or_else(|error| format!("{error:#}"), |answer| answer.failures.join("; ")))
    };
    if let Err(error) = thread::Builder::new().name("inspect".into()).spawn(tell) {
        log::warn!("cannot start a thread to inspect process {pid}: {error}");
    }
}
