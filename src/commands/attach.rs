//! `vramscope attach`: traces a job that is already running.

use std::{
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::ensure;

use super::{
    filters::Filters,
    screen::{self, Looks},
};
use crate::{
    client::{
        CollectorClient,
        attach::{self, AttachOptions, Attachment, INTERVAL},
    },
    model::text::printable,
};

#[derive(clap::Args)]
pub struct Args {
    /// The job's process. Its ranks and workers come along
    #[arg(value_parser = super::pid_parser())]
    pid: u32,
    /// Return once the job's memory is listed; the recording goes on
    #[arg(long)]
    no_tui: bool,
    #[command(flatten)]
    options: AttachOptions,
    #[command(flatten)]
    looks: Looks,
}

pub fn run(&Args { pid, no_tui, ref options, ref looks }: &Args) -> anyhow::Result<ExitCode> {
    let AttachOptions { record, events, duration, .. } = options;
    ensure!(record.as_deref() != Some(Path::new("-")), "an attached job cannot be recorded to a pipe; name a file");
    let Attachment { collector, is_new } = attach::attach(pid, options)?;
    ensure!(
        is_new || record.is_none() && events.is_none() && duration.is_none(),
        "process {pid} is traced already, so --record, --events and --duration cannot apply"
    );
    let answer = collector.inspect(pid)?;
    let is_new = is_new || attach::make_permanent(pid);
    for failure in &answer.failures {
        writeln!(io::stderr(), "vramscope: {}", printable(failure))?;
    }
    if !no_tui && screen::usable() {
        screen::watch(
            &Filters { pids: vec![pid], users: Vec::new(), gpus: Vec::new(), interval: INTERVAL },
            None,
            looks,
        )?;
    }
    let state = match (is_new, duration) {
        _ if CollectorClient::of(pid).ok().flatten().is_none() => format!("Process {pid} is no longer traced."),
        (false, _) => format!("Process {pid} is traced already."),
        (true, None) => format!("Attached to process {pid}, until it exits or `vramscope detach {pid}`."),
        (true, Some(duration)) => {
            format!("Attached to process {pid}, for {duration} or until `vramscope detach {pid}`.")
        }
    };
    writeln!(io::stdout(), "{state}\nRecording: {}", printable(&answer.recording.to_string_lossy()))?;
    Ok(ExitCode::SUCCESS)
}
