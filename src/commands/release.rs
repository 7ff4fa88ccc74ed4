//! `vramscope release`: gives back what a job can no longer use.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::bail;

use crate::{
    release::{Mode, attach_and_release},
    report,
};

#[derive(clap::Args)]
pub struct Args {
    /// The process
    #[arg(value_parser = super::pid_parser())]
    pid: u32,
    /// Show the plan, and free nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the steps as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(&Args { pid, dry_run, json }: &Args) -> anyhow::Result<ExitCode> {
    let (release, history) = attach_and_release(pid, &if dry_run { Mode::DryRun } else { Mode::Apply })?;
    let text = if json {
        report::json_text(&report::release_json(&release))
    } else {
        report::release_text(&release, &history)
    };
    write!(io::stdout(), "{text}")?;
    if let Some(failure) = release.failure {
        bail!("the release in process {pid} is not complete: {failure}");
    }
    Ok(ExitCode::SUCCESS)
}
