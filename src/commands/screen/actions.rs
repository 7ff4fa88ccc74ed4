//! The keys that ask a job's collector for something. Each works on a thread, on the machine where the job runs.

use std::{
    collections::BTreeMap, env, os::unix::process::CommandExt, process::Command, sync::Arc, thread, time::Duration,
};

use crate::{
    client::{CollectorClient, attach},
    collector::live::Live,
    release::{self, Mode},
    report,
    tui::{Control, Feed, INSPECT_TOPIC, ReleaseProgress, ScreenRequest, Update},
};

/// How often the screen's processes are searched for jobs that have been attached to.
const HOLD_INTERVAL: Duration = Duration::from_secs(1);

/// The way back to the screen, which may be on another machine.
pub type Tell = Arc<dyn Fn(Update) + Send + Sync>;

pub fn tell(feed: Feed) -> Tell {
    Arc::new(move |update| feed.update(update))
}

/// An inspection reaches the screen through the job's recording, which `live` follows, and a failure as a notice.
pub fn carry_out(request: ScreenRequest, live: Option<&Arc<Live>>, tell: Tell) {
    match (request, live.cloned()) {
        (ScreenRequest::Mark(name), Some(live)) => live.mark(name),
        (ScreenRequest::Inspect(pid), _) => {
            in_background(tell, move || Ok(CollectorClient::required(pid)?.inspect(pid)?.failures));
        }
        (ScreenRequest::Control(Control::Attach, pid), Some(live)) => in_background(tell, move || {
            let answer = attach::attach(pid, &attach::AttachOptions::default())?.collector.inspect(pid)?;
            attach::make_permanent(pid);
            live.look_for_runs();
            Ok(answer.failures)
        }),
        (ScreenRequest::Control(Control::Detach, pid), _) => in_background(tell, move || command("detach", pid)),
        (ScreenRequest::Control(Control::Park, pid), _) => in_background(tell, move || command("park", pid)),
        (ScreenRequest::Control(Control::Resume, pid), _) => in_background(tell, move || command("resume", pid)),
        (ScreenRequest::Release { pid, agreed }, _) => release(pid, agreed, &tell),
        _ => {}
    }
}

/// Runs one of our own commands, in a process that finishes it even if the screen is closed meanwhile.
fn command(name: &str, pid: u32) -> anyhow::Result<Vec<String>> {
    let output = Command::new(env::current_exe()?).args([name, &pid.to_string()]).process_group(0).output()?;
    Ok(String::from_utf8_lossy(&output.stderr)
        .lines()
        .map(|line| line.trim_start_matches("vramscope: ").into())
        .collect())
}

/// `ask` gives what has failed.
fn in_background(tell: Tell, ask: impl FnOnce() -> anyhow::Result<Vec<String>> + Send + 'static) {
    let work = move || {
        let failures = ask().map_or_else(|error| format!("{error:#}"), |failures| failures.join("; "));
        tell(Update::notice(INSPECT_TOPIC, failures));
    };
    if let Err(error) = thread::Builder::new().name("inspect".into()).spawn(work) {
        log::warn!("cannot start a thread to ask for an inspection: {error}");
    }
}

/// With no `agreed` steps it only makes the plan.
fn release(pid: u32, agreed: Option<Vec<String>>, tell: &Tell) {
    tell(Update::Release(ReleaseProgress::Working));
    let theirs = Arc::clone(tell);
    let work = move || {
        theirs(Update::Release(
            match release::attach_and_release(pid, &agreed.as_deref().map_or(Mode::DryRun, Mode::Only)) {
                Ok((release, history)) => {
                    let text = report::release_text(&release, &history);
                    if release.is_dry_run && !release.plan.steps.is_empty() {
                        ReleaseProgress::Planned {
                            pid,
                            text,
                            steps: release.plan.steps.iter().map(|step| step.name.into()).collect(),
                        }
                    } else {
                        ReleaseProgress::Over { text, failure: release.failure }
                    }
                }
                Err(error) => ReleaseProgress::Over { text: String::new(), failure: Some(format!("{error:#}")) },
            },
        ));
    };
    if let Err(error) = thread::Builder::new().name("release".into()).spawn(work) {
        let failure = Some(format!("cannot start a thread ({error}); check `ulimit -u`"));
        tell(Update::Release(ReleaseProgress::Over { text: String::new(), failure }));
    }
}

/// The live processes on the screen that are traced. `None` once the screen's source has ended.
pub fn traced_pids(feed: &Feed) -> Option<Vec<u32>> {
    feed.is_live().then(|| {
        feed.with_history(|history| {
            let traced = history.processes.values().filter(|listed| listed.process.traced && listed.exit.is_none());
            traced.map(|listed| listed.process.pid).collect()
        })
    })
}

/// Keeps a connection open to the collector of each traced job on the screen, so that a temporary attach does not end
/// while someone is looking at it. The connections close when this process ends.
pub fn hold_attaches(traced_pids: impl Fn() -> Option<Vec<u32>> + Send + 'static) {
    let work = move || {
        let mut held: BTreeMap<u32, Option<CollectorClient>> = BTreeMap::new();
        while let Some(pids) = traced_pids() {
            held.retain(|pid, _| pids.contains(pid));
            for pid in pids {
                held.entry(pid).or_insert_with(|| {
                    let mut collector = CollectorClient::of(pid).ok()??;
                    collector.hold().is_ok().then_some(collector)
                });
            }
            thread::sleep(HOLD_INTERVAL);
        }
    };
    if let Err(error) = thread::Builder::new().name("hold".into()).spawn(work) {
        log::warn!("a temporary attach may end under this screen: cannot start a thread: {error}");
    }
}
