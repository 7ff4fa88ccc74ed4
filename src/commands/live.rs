//! This machine as a stream of snapshots: the watcher through the ledger, with this user's traced runs merged in.

mod assembly;
#[cfg(test)]
mod bench;
mod hints;
mod merge;
mod runs;
mod shift;

use std::{
    fmt, mem,
    sync::{
        Arc, Mutex,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, ensure};
use nix::{
    errno::Errno,
    sys::signal::kill,
    unistd::{Pid, User},
};

use self::{assembly::Assembly, runs::Runs};
use crate::{
    clock::Clock,
    event::{Event, EventKind},
    lock::lock,
    recording,
    snapshot::Snapshot,
    source::{self, Filter, Watcher},
    units::Time,
};

/// Events wait this long to be gathered, so that a tick wakes one thread and no more, and the screen is seldom redrawn.
const GATHER: (Time, Time) = (Time::millis(250), Time::seconds(1));
/// At the start they wait less, for a quick first frame.
const GATHER_AT_FIRST: (Duration, Time) = (Duration::from_millis(20), Time::millis(400));
const SHORTEST_INTERVAL: Time = Time::millis(1);
const LONGEST_INTERVAL: Time = Time::seconds(60);

#[derive(Clone, Debug, clap::Args)]
pub struct Filters {
    /// Only these processes and their children, whether or not they use a GPU
    #[arg(short = 'p', long = "pid", value_name = "PID", num_args = 1.., value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pids: Vec<u32>,
    /// Only the processes of these users, by name or number
    #[arg(short = 'u', long = "user", value_name = "USER", num_args = 1.., value_delimiter = ',')]
    pub users: Vec<String>,
    /// Only these GPUs, numbered as in nvidia-smi
    #[arg(short = 'o', long = "only", value_name = "GPU", num_args = 1.., value_delimiter = ',')]
    pub gpus: Vec<u32>,
    /// The time between readings
    #[arg(long, value_name = "TIME", default_value = "10ms", value_parser = interval)]
    pub interval: Time,
}

fn interval(text: &str) -> Result<Time, String> {
    let within = |interval: &Time| (SHORTEST_INTERVAL..=LONGEST_INTERVAL).contains(interval);
    Some(text.parse()?).filter(within).ok_or_else(|| "it must be from 1ms to 60s".into())
}

impl Filters {
    /// Refuses a process or a user that does not exist.
    pub fn checked(&self) -> anyhow::Result<Filter> {
        for &pid in &self.pids {
            let exists = kill(Pid::from_raw(pid as i32), None) != Err(Errno::ESRCH);
            ensure!(exists, "there is no process {pid}; `vramscope --once` lists those that use a GPU");
        }
        for user in &self.users {
            let exists = user.parse::<u32>().is_ok() || !matches!(User::from_name(user), Ok(None));
            ensure!(exists, "there is no user {user:?}; give a login name or a number");
        }
        Ok(Filter { pids: self.pids.clone(), users: self.users.clone(), gpus: self.gpus.clone() })
    }
}

/// The one mistake in a filter that shows only once the driver has started.
#[derive(Debug)]
pub struct NoSuchGpu(pub String);

impl fmt::Display for NoSuchGpu {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// One reading, from `Start` to `End`.
pub fn read_once(filters: &Filters, mut each: impl FnMut(Snapshot)) -> anyhow::Result<()> {
    let (filter, clock) = (filters.checked()?, Clock::start());
    let runs = runs::going_on();
    let mut out = Vec::new();
    let mut assembly = Assembly::new(filter.clone(), source::origin(clock, filters.interval), &runs, &mut out);
    let events = source::read_once(filter, clock);
    for run in &runs {
        // A run that cannot be read is still shown, as watched.
        let _ = recording::read(&run.path, |snapshot| {
            assembly.add_traced(run, [snapshot], &mut out);
            out.drain(..).for_each(&mut each);
        });
    }
    assembly.add_events(events, &mut out);
    assembly.finish(clock.now(), &mut out);
    out.into_iter().for_each(each);
    Ok(())
}

enum Order {
    Mark(String),
    Include(u32),
    ReloadBaselines,
    Stop,
}

/// Sends snapshots from a thread of its own until it is stopped or dropped.
pub struct Live {
    orders: mpsc::Sender<Order>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Live {
    pub fn start(filters: &Filters, send: impl FnMut(Vec<Snapshot>) + Send + 'static) -> anyhow::Result<Self> {
        let (filter, interval) = (filters.checked()?, filters.interval);
        let (orders, received) = mpsc::channel();
        let thread =
            thread::Builder::new().name("live".into()).spawn(move || stream(filter, interval, &received, send));
        Ok(Self { orders, thread: Mutex::new(Some(thread.context("cannot start a thread; check `ulimit -u`")?)) })
    }

    pub fn mark(&self, name: String) {
        let _ = self.orders.send(Order::Mark(name));
    }

    /// Shows this process too, whatever the filters.
    pub fn follow(&self, pid: u32) {
        let _ = self.orders.send(Order::Include(pid));
    }

    /// Takes up the result of a probe.
    pub fn reload_baselines(&self) {
        let _ = self.orders.send(Order::ReloadBaselines);
    }

    /// Returns once all that is known has been sent, and then `End`.
    pub fn stop(&self) {
        let _ = self.orders.send(Order::Stop);
        if let Some(thread) = lock(&self.thread).take() {
            let _ = thread.join();
        }
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        self.stop();
    }
}

fn stream(filter: Filter, interval: Time, orders: &Receiver<Order>, mut send: impl FnMut(Vec<Snapshot>)) {
    let clock = Clock::start();
    let events = Arc::new(Mutex::new(Vec::new()));
    let sink = Arc::clone(&events);
    let watcher = Watcher::start(filter.clone(), interval, clock, move |batch| lock(&sink).extend(batch));
    watcher.fall_back_to_largest();

    let mut out = Vec::new();
    let gather = interval.clamp(GATHER.0, GATHER.1).into();
    let mut runs = Runs::default();
    let mut found = runs::going_on();
    let mut assembly = Assembly::new(filter, source::origin(clock, interval), &found, &mut out);
    let mut send = |out: &mut Vec<Snapshot>| {
        if !out.is_empty() {
            send(mem::take(out));
        }
    };
    send(&mut out);
    loop {
        found.drain(..).for_each(|run| runs.follow(run));
        runs.gather(clock, |run, snapshots| {
            match snapshots {
                Some(snapshots) => assembly.add_traced(run, snapshots, &mut out),
                None => assembly.end_run(run, clock.now(), |pid| watcher.include(pid), &mut out),
            }
            send(&mut out);
        });
        let order = orders.recv_timeout(if clock.now() < GATHER_AT_FIRST.1 { GATHER_AT_FIRST.0 } else { gather });
        let (now, gathered) = (clock.now(), mem::take(&mut *lock(&events)));
        assembly.add_events(gathered, &mut out);
        match order {
            Ok(Order::Mark(name)) => assembly.add_events([Event { time: now, kind: EventKind::Mark(name) }], &mut out),
            Ok(Order::Include(pid)) => _ = watcher.include(pid),
            Ok(Order::ReloadBaselines) => assembly.load_baselines(now, &mut out),
            Ok(Order::Stop) | Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {}
        }
        assembly.tick(now, &mut out);
        send(&mut out);
        found = runs.newcomers(now);
    }
    assembly.finish(clock.now(), &mut out);
    send(&mut out);
}
