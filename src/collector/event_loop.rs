//! The collector's loop: merges the rings with the machine's readings, in order of time.

use std::{
    collections::BTreeSet,
    mem,
    sync::mpsc::{Receiver, Sender},
    time::Duration,
};

use super::{
    control::{Channel, Reply},
    job::Ending,
    recorder::Recorder,
};
use crate::{
    model::{
        event::{Event, EventKind, Trace},
        record::{Exit, Job, Process},
        units::{Bytes, Time},
    },
    os::clock::Clock,
    source::{
        Filter, Watcher,
        rings::{Drained, Rings},
    },
};

const BETWEEN_LOOKS: Duration = Duration::from_millis(10);
/// Under the tracer's own limits: it waits 2 s for a mark, and gives up on a collector that is silent for 1 s.
const READING_LIMIT: Duration = Duration::from_millis(900);
/// How long the job's children may take to follow it out, and its parent to say how it ended.
const GRACE: Time = Time::seconds(1);
const KILLED: i32 = 128 + libc::SIGKILL;

pub enum Message {
    Events(Vec<Event>),
    /// How the job ended, unless its parent is gone too.
    JobEnded(Option<Ending>),
}

enum JobState {
    Running,
    /// It is dead, and its status is still to come.
    Dead(Time, Exit),
    Recorded(Time),
    Reported,
}

pub struct Collector {
    clock: Clock,
    job: Job,
    state: JobState,
    /// `Some` once the job's parent has spoken.
    ended: Option<Exit>,
    /// The highest of the kernel's marks seen in any process of the job.
    high_water: Bytes,
    rings: Rings,
    watcher: Watcher,
    recorder: Recorder,
    drained: Drained,
    /// The processes that the ledger knows.
    known: BTreeSet<u32>,
}

impl Collector {
    pub fn new(
        clock: Clock,
        interval: Time,
        job: Job,
        rings: Rings,
        recorder: Recorder,
        sender: Sender<Message>,
    ) -> Self {
        let watcher = Watcher::start(Filter::default(), interval, clock, move |events| {
            let _ = sender.send(Message::Events(events));
        });
        let (drained, known) = Default::default();
        Self {
            clock,
            job,
            state: JobState::Running,
            ended: None,
            high_water: Bytes::ZERO,
            rings,
            watcher,
            recorder,
            drained,
            known,
        }
    }

    pub fn run(mut self, messages: &Receiver<Message>, control: &mut Channel) {
        self.watcher.follow(self.job.pid);
        // The tracer's events name devices by UUID, so NVML's list comes first.
        self.watcher.read_now(&[], READING_LIMIT);
        self.receive(messages.try_iter());
        // The other readings wait for the rings: a quick job has done much by now, and that came before them.
        self.apply_early(|kind| matches!(kind, EventKind::Device(_)));
        loop {
            self.receive(messages.recv_timeout(BETWEEN_LOOKS).into_iter());
            let now = self.clock.now();
            self.turn(messages);
            self.recorder.tick(now);
            match self.state {
                JobState::Dead(time, exit) if self.ended.is_some() || now - time > GRACE => {
                    let status = self.ended.and_then(|ended| ended.status);
                    let exit =
                        Exit { status, oom_killed: exit.oom_killed && status.is_none_or(|status| status == KILLED) };
                    self.recorder.apply(Event { time: now, kind: EventKind::Exit { pid: self.job.pid, exit } });
                    self.state = JobState::Recorded(now);
                }
                JobState::Recorded(_) | JobState::Reported if self.rings.is_empty() => break,
                JobState::Recorded(time) if now - time > GRACE => {
                    self.recorder.flush(now);
                    let _ = control.send(&Reply::Flushed { lingering: true, trouble: self.recorder.trouble.clone() });
                    self.state = JobState::Reported;
                }
                _ => {}
            }
        }
        self.recorder.finish(self.clock.now());
        let _ = control.send(&Reply::Flushed { lingering: false, trouble: self.recorder.trouble.take() });
    }

    fn turn(&mut self, messages: &Receiver<Message>) {
        self.gather(messages);
        let marks = mem::take(&mut self.drained.marks);
        if !marks.is_empty() {
            self.watcher.read_now(&marks.iter().map(|mark| mark.pid).collect::<Vec<_>>(), READING_LIMIT);
            self.gather(messages);
        }
        self.drained.events.sort_by_key(|event| event.time);
        for event in mem::take(&mut self.drained.events) {
            self.apply(event);
        }
        for mark in marks {
            self.apply(Event { time: self.clock.now(), kind: mark.kind.clone() });
            self.recorder.write();
            self.rings.acknowledge(&mark);
        }
    }

    /// Readings first, then the rings, so that every call made before a reading is in hand with it.
    fn gather(&mut self, messages: &Receiver<Message>) {
        self.receive(messages.try_iter());
        self.rings.drain(&mut self.drained);
        let arrived = mem::take(&mut self.drained.arrived);
        for &pid in &arrived {
            self.watcher.follow(pid);
            self.watcher.survey_soon(pid);
        }
        if !arrived.is_empty() {
            self.receive(messages.try_iter());
            // A description is stamped later than the first events of the process that it describes.
            self.apply_early(|kind| matches!(kind, EventKind::Process(process) if arrived.contains(&process.pid)));
        }
        for pid in arrived.into_iter().filter(|pid| !self.known.contains(pid)).collect::<Vec<_>>() {
            let command =
                if pid == self.job.pid { self.job.command.clone() } else { "(gone before it could be named)".into() };
            let process = Box::new(Process { pid, command, ..Process::default() });
            self.apply(Event { time: self.clock.now(), kind: EventKind::Process(process) });
        }
    }

    fn receive(&mut self, messages: impl Iterator<Item = Message>) {
        for message in messages {
            match message {
                Message::JobEnded(ending) => {
                    self.ended = Some(Exit { status: ending.map(|ending| ending.status), oom_killed: false });
                    // A spike that came after the last survey, in the first process or one that it waited for.
                    let unseen =
                        ending.map(|ending| ending.high_water).filter(|&bytes| bytes > self.high_water + Bytes::mib(1));
                    let kind = unseen.map(|bytes| EventKind::HighWater { pid: self.job.pid, bytes });
                    self.drained.events.extend(kind.map(|kind| Event { time: self.clock.now(), kind }));
                }
                Message::Events(events) => {
                    for event in events {
                        // The watcher may have met a traced process on its own, but the rings says when that is over.
                        if matches!(event.kind, EventKind::Exit { pid, .. } if self.rings.has(pid)) {
                            continue;
                        }
                        let moved = if let EventKind::Resident { pid, resident } = event.kind {
                            Some((pid, resident.total))
                        } else {
                            None
                        };
                        self.drained.events.push(event);
                        self.drained
                            .events
                            .extend(moved.into_iter().flat_map(|(pid, total)| self.rings.sample_line(pid, total)));
                    }
                }
            }
        }
    }

    /// Takes some of the waiting events out of their turn.
    fn apply_early(&mut self, wanted: impl Fn(&EventKind) -> bool) {
        for event in self.drained.events.extract_if(.., |event| wanted(&event.kind)).collect::<Vec<_>>() {
            self.apply(event);
        }
    }

    fn apply(&mut self, event: Event) {
        match &event.kind {
            EventKind::Process(process) if self.known.insert(process.pid) => {
                // A fork changes the parent's share of the pages that the two now have in common.
                process.parent.inspect(|&parent| self.watcher.survey_soon(parent));
            }
            &EventKind::Exit { pid, exit } => {
                self.known.remove(&pid);
                self.watcher.forget(pid);
                if pid == self.job.pid && matches!(self.state, JobState::Running | JobState::Dead(..)) {
                    if matches!(self.state, JobState::Running) {
                        self.state = JobState::Dead(event.time, exit);
                    }
                    return;
                }
            }
            EventKind::Mappings { pid, mappings } if self.rings.has(*pid) => {
                self.high_water = self.high_water.max(mappings.high_water.unwrap_or_default());
            }
            EventKind::Trace { pid, trace: Trace::HostCost { .. }, .. } => self.watcher.survey_soon(*pid),
            _ => {}
        }
        self.recorder.apply(event);
    }
}
