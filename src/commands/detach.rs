//! `vramscope detach`: takes the tracer's hooks out of a job that was attached to, and ends its recording.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::ensure;

use crate::{
    client::{CollectorClient, Request},
    model::text::printable,
};

#[derive(clap::Args)]
pub struct Args {
    /// Any process of the job
    #[arg(value_parser = super::pid_parser())]
    pid: u32,
}

pub fn run(&Args { pid }: &Args) -> anyhow::Result<ExitCode> {
    let Some(collector) = CollectorClient::of(pid)? else {
        writeln!(io::stdout(), "No vramscope is attached to process {pid}.")?;
        return Ok(ExitCode::SUCCESS);
    };
    let answer = collector.ask(&Request::Detach)?;
    if !answer.is_traced {
        let recording = answer.recording.to_string_lossy();
        writeln!(io::stdout(), "Detached from process {pid}.\nRecording: {}", printable(&recording))?;
    }
    ensure!(answer.failures.is_empty(), answer.failures.join("; "));
    Ok(ExitCode::SUCCESS)
}
