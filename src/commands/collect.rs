//! The hidden command that `run` starts as the job's collector.

use std::process::ExitCode;

use crate::collector::{self, Options};

#[derive(clap::Args)]
pub struct Args {
    /// Start the job, with its output in a log file
    #[arg(long)]
    parent: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    collector::serve(&args.options, args.parent)?;
    Ok(ExitCode::SUCCESS)
}
