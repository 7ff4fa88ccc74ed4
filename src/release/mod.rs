//! Releasing: gives back what a traced job can no longer use, and measures what each step returned.
//!
//! The job is inspected, a plan is made from that, and each step is then asked of the job as a few fixed actions.

mod meter;
mod plan;

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};

use self::meter::Meter;
use crate::{
    client::{CollectorClient, Request, attach::ensure_attached, history_at},
    history::History,
    model::{
        event::{Action, Obstacle, ReleaseRefusal, Released},
        release::{Plan, Release, Step},
    },
    park,
};

/// How long a release waits for a CUDA graph capture to end.
const CAPTURE_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Mode<'a> {
    DryRun,
    Apply,
    /// Only the steps with these names, which someone has agreed to.
    Only(&'a [String]),
}

/// As `release`, for a job that may not be traced yet.
pub fn attach_and_release(pid: u32, mode: &Mode) -> anyhow::Result<(Release, History)> {
    let released = ensure_attached(pid).and_then(|collector| release(pid, collector, mode));
    released.with_context(|| format!("cannot release memory in process {pid}"))
}

/// Also gives the history of this process alone, as it is afterwards.
pub fn release(pid: u32, its_collector: CollectorClient, mode: &Mode) -> anyhow::Result<(Release, History)> {
    // After an attach, this also waits for the inventory.
    ensure!(!ask_and_read(pid, its_collector, &Request::Flush)?.is_parked(pid), park::parked_error(pid));
    let job = act(pid, Action::Check)?;
    let mut history = ask_and_read(pid, CollectorClient::required(pid)?, &Request::Inspect { pid })?;
    let scene = history.scene_now();
    let mut plan = Plan::of(&scene.values().map(|usage| &*usage.detail).collect::<Vec<_>>(), &job);
    if let Mode::Only(names) = mode {
        plan.steps.retain(|step| names.iter().any(|name| name == step.name));
    }
    let (is_dry_run, mut failure) = (matches!(mode, Mode::DryRun), None);
    if !is_dry_run {
        let mut meter = Meter::new(pid);
        let applied = apply_all(pid, &mut plan, &mut meter);
        // What the steps returned is worth showing, also if the job has gone since.
        let marked = CollectorClient::required(pid).and_then(|collector| collector.ask(&Request::MarkRelease { pid }));
        let marked = marked.and_then(|answer| history_at(&answer, &[pid])).map(|after| history = after);
        failure = applied.and(marked).err().map(|error| format!("{error:#}"));
    }
    Ok((Release { pid, is_dry_run, plan, failure }, history))
}

/// A step that the job declines is taken out of the plan, and listed with what is left alone.
fn apply_all(pid: u32, plan: &mut Plan, meter: &mut Meter) -> anyhow::Result<()> {
    let mut index = 0;
    while let Some(step) = plan.steps.get_mut(index) {
        match apply(pid, step, meter)? {
            Some(obstacle) => plan.leave_alone(index, &obstacle),
            None => index += 1,
        }
    }
    Ok(())
}

fn apply(pid: u32, step: &mut Step, meter: &mut Meter) -> anyhow::Result<Option<Obstacle>> {
    let before: Vec<_> = step.promises.iter().map(|promise| meter.read(promise.on_host)).collect();
    for &action in &step.actions {
        let done = act(pid, action).with_context(|| format!("stopped at the step \"{}\"", step.name))?;
        if done.obstacle.is_some() {
            return Ok(done.obstacle);
        }
    }
    for (promise, before) in step.promises.iter_mut().zip(before) {
        promise.returned = before.zip(meter.read(promise.on_host)).map(|(before, after)| before - after);
    }
    Ok(None)
}

fn act(pid: u32, action: Action) -> anyhow::Result<Released> {
    let deadline = Instant::now() + CAPTURE_TIMEOUT;
    loop {
        let released: Released = CollectorClient::required(pid)?.ask_for(&Request::Release { pid, action })?;
        bail!(match released.refusal {
            None => return Ok(released),
            Some(ReleaseRefusal::Capturing) if Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(20));
                continue;
            }
            Some(ReleaseRefusal::Capturing) => "it is capturing a CUDA graph; try again when that has ended",
            Some(ReleaseRefusal::Exiting) => "it is exiting",
            Some(ReleaseRefusal::UnknownPython) => "its build of Python is not one whose objects can be read",
            Some(ReleaseRefusal::NoMemory) => "it has too little host memory left to run the request",
            Some(ReleaseRefusal::AgentFailed) => "the agent in it failed; `vramscope inspect` shows the notice",
            Some(ReleaseRefusal::NotListening) => {
                "only a Python process can be asked. If it is a launcher, name one of its workers"
            }
            Some(ReleaseRefusal::Unreachable) => "it cannot be woken by ptrace; `vramscope inspect` says why",
            Some(ReleaseRefusal::TimedOut) => {
                "it has not answered: it is stopped, holds Python's lock, or waits for a long kernel. It will make \
                 this one call when it can"
            }
        });
    }
}

fn ask_and_read(pid: u32, collector: CollectorClient, request: &Request) -> anyhow::Result<History> {
    let answer = collector.ask(request)?;
    ensure!(answer.failures.is_empty(), answer.failures.join("; "));
    history_at(&answer, &[pid])
}
