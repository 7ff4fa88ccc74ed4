//! The hidden command behind the Python package, whose caller is the process to be worked on.
//!
//! It speaks a line of JSON at a time. Where another command would stop the job by ptrace to call the tracer, this one
//! writes a `call`, and reads the status back once the caller has made it. Its last line is `done` or `error`.

use std::{
    ffi::CStr,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::{attach, inspect, park::bring_recording_up_to_date};
use crate::{
    collector::requests::{Collector, Request},
    model::{
        event::{Action, ReleaseRefusal, Released},
        text::printable,
        units::Bytes,
    },
    park::{self, Parked, Resumed},
    release::{self, Mode},
    report,
    source::rings::Preload,
};

#[derive(clap::Args)]
#[allow(clippy::struct_excessive_bools, reason = "flags")]
pub struct Args {
    verb: Verb,
    pid: u32,
    #[arg(long)]
    record: Option<PathBuf>,
    #[arg(long)]
    force: bool,
    /// Keep the recording out of the list of runs
    #[arg(long)]
    unlisted: bool,
    #[arg(long)]
    dry_run: bool,
    #[arg(long)]
    wait: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Verb {
    Attach,
    Detach,
    Inspect,
    Release,
    Park,
    Resume,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let pid = args.pid;
    let outcome = match args.verb {
        Verb::Attach => attach(args),
        Verb::Detach => detach(pid),
        Verb::Inspect => inspect(pid),
        Verb::Release => release(pid, args.dry_run),
        Verb::Park => park(pid),
        Verb::Resume => resume(pid, args.wait),
    };
    let error = |error| json!({ "error": printable(&format!("{error:#}")) });
    writeln!(io::stdout(), "{}", outcome.map_or_else(error, |done| json!({ "done": done })))?;
    Ok(ExitCode::SUCCESS)
}

/// Has the caller call an entry point of the tracer.
fn call(entry: &CStr, argument: &str) -> anyhow::Result<i32> {
    let library = Preload::install()?;
    let call = json!({ "library": library.file().as_os_str(), "entry": entry.to_string_lossy(), "argument": argument });
    writeln!(io::stdout(), "{}", json!({ "call": call }))?;
    let status = io::stdin().lines().next().transpose()?;
    status.and_then(|status| status.parse().ok()).context("it did not load the tracer")
}

fn collector(pid: u32) -> anyhow::Result<Collector> {
    Collector::of(pid)?.with_context(|| attach::gone(pid))
}

fn attach(Args { pid, record, force, unlisted, .. }: &Args) -> anyhow::Result<Value> {
    let is_new = Collector::of(*pid)?.is_none() && attach::invite(*pid, record.clone(), *force, !unlisted, &mut call)?;
    ensure!(is_new || record.is_none() || *unlisted, "this process is traced already, so it has its recording");
    let request = if is_new { Request::Inspect { pid: *pid } } else { Request::Flush };
    let answer = collector(*pid)?.ask(&request)?;
    ensure!(answer.is_traced, answer.failures.join("; "));
    Ok(json!({ "socket": Collector::socket_of(*pid)?, "recording": answer.recording }))
}

fn detach(pid: u32) -> anyhow::Result<Value> {
    let Some(collector) = Collector::of(pid)? else { return Ok(Value::Null) };
    let answer = collector.ask(&Request::Detach)?;
    ensure!(!answer.is_traced, answer.failures.join("; "));
    // A collector with no rights has ended the recording, and left the hooks.
    if !answer.failures.is_empty() {
        call(c"vramscope_detach", "")?;
    }
    Ok(Value::Null)
}

fn inspect(pid: u32) -> anyhow::Result<Value> {
    let answer = collector(pid)?.ask(&Request::Inspect { pid })?;
    let history = inspect::history_at(&answer)?;
    let scene = history.scene_now();
    let failures: Vec<_> = answer.failures.iter().map(|failure| printable(failure)).collect();
    Ok(json!({ "text": report::once_text(&history), "json": report::json(&history, &scene), "failures": failures }))
}

fn release(pid: u32, dry_run: bool) -> anyhow::Result<Value> {
    park::ensure_not_parked(pid)?;
    let job: Released = collector(pid)?.ask_for(&Request::Release { pid, action: Action::Check })?;
    if job.refusal == Some(ReleaseRefusal::NotListening) {
        let text = "This process has not started CUDA, so there is nothing to release.";
        return Ok(json!({ "text": text, "json": { "schema": 1, "pid": pid, "steps": [], "left_alone": [] } }));
    }
    let release = release::release(pid, collector(pid)?, &if dry_run { Mode::DryRun } else { Mode::Apply })?;
    let failure = release.failure.as_deref().map(printable);
    Ok(json!({ "text": report::release_text(&release), "json": report::release_json(&release), "failure": failure }))
}

fn park(pid: u32) -> anyhow::Result<Value> {
    let parked = park::park(pid, Some(&mut call))?;
    bring_recording_up_to_date(pid);
    Ok(json!(if let Parked::Now(bytes) = parked { bytes } else { Bytes::ZERO }))
}

fn resume(pid: u32, wait: bool) -> anyhow::Result<Value> {
    let resumed = park::resume(pid, wait.then_some(|_: &str| ()))?;
    bring_recording_up_to_date(pid);
    Ok(json!(if let Resumed::Now(bytes) = resumed { bytes } else { Some(Bytes::ZERO) }))
}
