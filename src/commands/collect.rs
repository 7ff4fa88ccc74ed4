//! The hidden commands that a run is made of. They take no arguments.

use std::process::ExitCode;

use crate::collector::{self, job_log};

pub fn run() -> anyhow::Result<ExitCode> {
    collector::serve()?;
    Ok(ExitCode::SUCCESS)
}

pub fn keep_log() -> anyhow::Result<ExitCode> {
    job_log::keep()?;
    Ok(ExitCode::SUCCESS)
}
