//! `vramscope release`, and the key `R`: gives back what a job can no longer use.

use std::{
    io::{self, Write},
    process::ExitCode,
    thread,
};

use anyhow::{Context, bail};

use super::attach;
use crate::{
    release::{self, Mode, Release},
    report,
    tui::{Feed, ReleaseProgress},
};

#[derive(clap::Args)]
pub struct Args {
    /// The process
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pid: u32,
    /// Show the plan, and free nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the steps as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(&Args { pid, dry_run, json }: &Args) -> anyhow::Result<ExitCode> {
    let release = attach_and_release(pid, &if dry_run { Mode::DryRun } else { Mode::Apply })?;
    let text = if json { report::json_text(&report::release_json(&release)) } else { report::release_text(&release) };
    write!(io::stdout(), "{text}")?;
    if let Some(failure) = release.failure {
        bail!("the release in process {pid} is not complete: {failure}");
    }
    Ok(ExitCode::SUCCESS)
}

fn attach_and_release(pid: u32, mode: &Mode) -> anyhow::Result<Release> {
    let work = || release::release(pid, attach::ensure_attached(pid)?.with_context(|| attach::gone(pid))?, mode);
    work().with_context(|| format!("cannot release memory in process {pid}"))
}

/// For the key `R`. With no `agreed` steps it only makes the plan.
pub fn ask_from_screen(pid: u32, agreed: Option<Vec<&'static str>>, feed: &Feed) {
    feed.release(ReleaseProgress::Working);
    let theirs = feed.clone();
    let work = move || {
        theirs.release(match attach_and_release(pid, &agreed.as_deref().map_or(Mode::DryRun, Mode::Only)) {
            Ok(release) if release.is_dry_run && !release.plan.steps.is_empty() => ReleaseProgress::Planned {
                text: report::release_text(&release),
                steps: release.plan.steps.iter().map(|step| step.name).collect(),
            },
            Ok(release) => ReleaseProgress::Over { text: report::release_text(&release), failure: release.failure },
            Err(error) => ReleaseProgress::Over { text: String::new(), failure: Some(format!("{error:#}")) },
        });
    };
    if let Err(error) = thread::Builder::new().name("release".into()).spawn(work) {
        let failure = Some(format!("cannot start a thread ({error}); check `ulimit -u`"));
        feed.release(ReleaseProgress::Over { text: String::new(), failure });
    }
}
