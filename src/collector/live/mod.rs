//! This machine as a stream of records: the watcher through the ledger, with this user's traced runs merged in.

#[cfg(test)]
mod bench;
mod hints;
mod live_stream;
mod merge;
mod runs;
mod shift;

use std::{
    mem,
    sync::{
        Arc, Mutex,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::Context;

use self::{live_stream::LiveStream, runs::Runs};
use crate::{
    model::{
        event::{Event, EventKind},
        record::Record,
        units::Time,
    },
    os::{clock::Clock, lock::lock},
    recording,
    source::{self, Filter, Watcher},
};

/// Events wait this long to be gathered, so that a tick wakes one thread and no more, and the screen is seldom redrawn.
const GATHER: (Time, Time) = (Time::millis(250), Time::seconds(1));
/// At the start they wait less, for a quick first frame.
const GATHER_AT_FIRST: (Duration, Time) = (Duration::from_millis(20), Time::millis(400));

/// One reading, from `Start` to `End`.
pub fn read_once(filter: Filter, interval: Time, mut each: impl FnMut(Record)) {
    let clock = Clock::start();
    let runs = runs::going_on();
    let mut out = Vec::new();
    let mut live_stream = LiveStream::new(filter.clone(), source::origin(clock, interval), &runs, &mut out);
    let events = source::read_once(filter, clock);
    for run in &runs {
        // A run that cannot be read is still shown, as watched.
        let _ = recording::read(&run.path, |record| {
            live_stream.add_traced(run, [record], &mut out);
            out.drain(..).for_each(&mut each);
        });
    }
    live_stream.add_events(events, &mut out);
    live_stream.finish(clock.now(), &mut out);
    out.into_iter().for_each(each);
}

enum Command {
    Mark(String),
    Include(u32),
    ReloadBaselines,
    LookForRuns,
    Stop,
}

/// Sends records from a thread of its own until it is stopped or dropped.
pub struct Live {
    orders: mpsc::Sender<Command>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Live {
    pub fn start(
        filter: Filter,
        interval: Time,
        send: impl FnMut(Vec<Record>) + Send + 'static,
    ) -> anyhow::Result<Self> {
        let (orders, received) = mpsc::channel();
        let thread =
            thread::Builder::new().name("live".into()).spawn(move || stream(filter, interval, &received, send));
        Ok(Self { orders, thread: Mutex::new(Some(thread.context("cannot start a thread; check `ulimit -u`")?)) })
    }

    pub fn mark(&self, name: String) {
        let _ = self.orders.send(Command::Mark(name));
    }

    /// Shows this process too, whatever the filters.
    pub fn follow(&self, pid: u32) {
        let _ = self.orders.send(Command::Include(pid));
    }

    /// Takes up a job that has just been attached to.
    pub fn look_for_runs(&self) {
        let _ = self.orders.send(Command::LookForRuns);
    }

    /// Takes up the result of a probe.
    pub fn reload_baselines(&self) {
        let _ = self.orders.send(Command::ReloadBaselines);
    }

    /// Returns once all that is known has been sent, and then `End`.
    pub fn stop(&self) {
        let _ = self.orders.send(Command::Stop);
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

fn stream(filter: Filter, interval: Time, orders: &Receiver<Command>, mut send: impl FnMut(Vec<Record>)) {
    let clock = Clock::start();
    let events = Arc::new(Mutex::new(Vec::new()));
    let sink = Arc::clone(&events);
    let watcher = Watcher::start(filter.clone(), interval, clock, move |batch| lock(&sink).extend(batch));
    watcher.fall_back_to_largest();

    let mut out = Vec::new();
    let gather = interval.clamp(GATHER.0, GATHER.1).into();
    let mut runs = Runs::default();
    let mut found = runs::going_on();
    let mut live_stream = LiveStream::new(filter, source::origin(clock, interval), &found, &mut out);
    let mut send = |out: &mut Vec<Record>| {
        if !out.is_empty() {
            send(mem::take(out));
        }
    };
    send(&mut out);
    loop {
        found.drain(..).for_each(|run| runs.follow(run));
        runs.gather(clock, |run, records| {
            match records {
                Some(records) => live_stream.add_traced(run, records, &mut out),
                None => live_stream.end_run(run, clock.now(), |pid| watcher.include(pid), &mut out),
            }
            send(&mut out);
        });
        let order = orders.recv_timeout(if clock.now() < GATHER_AT_FIRST.1 { GATHER_AT_FIRST.0 } else { gather });
        let (now, gathered) = (clock.now(), mem::take(&mut *lock(&events)));
        live_stream.add_events(gathered, &mut out);
        match order {
            Ok(Command::Mark(name)) => {
                live_stream.add_events([Event { time: now, kind: EventKind::Mark(name) }], &mut out);
            }
            Ok(Command::Include(pid)) => _ = watcher.include(pid),
            Ok(Command::ReloadBaselines) => live_stream.load_baselines(now, &mut out),
            Ok(Command::LookForRuns) => runs.look_soon(),
            Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {}
        }
        live_stream.tick(now, &mut out);
        send(&mut out);
        found = runs.newcomers(now);
    }
    live_stream.finish(clock.now(), &mut out);
    send(&mut out);
}
