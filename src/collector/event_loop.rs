//! The collector's loop: merges the rings with the machine's readings, in order of time.

mod answers;
mod attach;

use std::{
    collections::BTreeMap,
    mem,
    sync::mpsc::{Receiver, Sender},
    time::{Duration, Instant},
};

use super::{
    attached::Attached,
    inspections::{Due, Inspections, main_thread_time},
    listener::{Caller, Listener},
    measures::Measures,
    queue::Waiting,
    recorder::Recorder,
    waker::Waker,
};
use crate::{
    client::{
        Channel,
        launch::{Ending, Reply},
    },
    model::{
        event::{Agent, Event, EventKind, Trace},
        masking,
        record::{Exit, Job, Process},
        topic,
        units::{Bytes, Time},
    },
    os::{clock::Clock, job_mark::JobMark, signals},
    report::Budget,
    source::{
        Filter, Watcher,
        host::cgroup,
        rings::{Drained, Occasion, Rings},
    },
    wire::Request,
};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// With the wait for other processes' answers, this is within `wire::MARK_WAIT`.
const READING_TIMEOUT: Duration = Duration::from_millis(900);
/// How long the job's children may take to follow it out, and its parent to say how it ended.
const GRACE: Time = Time::seconds(1);
/// The samples of a running collector can be nearly this far apart.
const SHORTEST_PAUSE: Time = Time::millis(100);
const KILLED: i32 = 128 + libc::SIGKILL;

pub enum Message {
    Events(Vec<Event>),
    /// How the job ended, unless its parent is gone too.
    JobEnded(Option<Ending>),
    Request(Caller),
}

enum JobState {
    Running,
    /// It is dead, and its status is still to come.
    Dead(Time, Exit),
    Recorded(Time),
    Reported,
    /// It runs on, and the recording is to end.
    Detached,
}

pub struct Collector {
    clock: Clock,
    job: Job,
    state: JobState,
    /// For a job that was already running.
    attached: Option<Attached>,
    /// `Some` once the job's parent has reported how it ended.
    ended: Option<Exit>,
    /// The highest `VmHWM` seen in any process of the job.
    high_water: Bytes,
    rings: Rings,
    watcher: Watcher,
    recorder: Recorder,
    drained: Drained,
    /// The processes that the ledger knows, with their parents.
    known: BTreeMap<u32, Option<u32>>,
    inspections: Inspections,
    waker: Waker,
    listener: Listener,
    queue: Vec<Waiting>,
    measures: Measures,
    /// Processes that left a request unanswered, with its sequence number. Marks do not wait for them again.
    stuck: BTreeMap<u32, u64>,
}

impl Collector {
    pub fn new(
        clock: Clock,
        interval: Time,
        job: Job,
        rings: Rings,
        listener: Listener,
        recorder: Recorder,
        sender: Sender<Message>,
    ) -> Self {
        let job_mark = recorder.budget.is_some().then(|| JobMark::of_run(rings.name()));
        let watcher = Watcher::start(Filter { job_mark, ..Filter::default() }, interval, clock, move |events| {
            let _ = sender.send(Message::Events(events));
        });
        recorder.budget.as_ref().and_then(Budget::host).inspect(|&limit| watcher.set_host_limit(limit));
        let (drained, known, inspections, waker, queue, stuck) = Default::default();
        Self {
            clock,
            job,
            state: JobState::Running,
            attached: None,
            ended: None,
            high_water: Bytes::ZERO,
            rings,
            watcher,
            recorder,
            drained,
            known,
            inspections,
            waker,
            listener,
            queue,
            measures: Measures::new(clock),
            stuck,
        }
    }

    pub fn run(mut self, messages: &Receiver<Message>, control: &mut Channel) {
        self.watcher.follow(self.job.pid);
        // The tracer's events name devices by UUID, so NVML's list comes first.
        self.watcher.read_now(&[], READING_TIMEOUT);
        self.receive(messages.try_iter());
        // The other readings wait for the rings: a quick job has done much by now, and that came before them.
        self.apply_early(|kind| matches!(kind, EventKind::Device(_)));
        if self.attached.is_some() {
            self.gather(messages);
            self.put_lists_before_inventories();
        }
        let mut last_poll = Time::ZERO;
        loop {
            self.receive(messages.recv_timeout(POLL_INTERVAL).into_iter());
            let now = self.clock.now();
            self.note_pause(mem::replace(&mut last_poll, now), now);
            self.poll(messages);
            self.inspect_when_due(now);
            self.recorder.tick(now);
            self.update_attached(now);
            match self.state {
                JobState::Detached => break,
                JobState::Dead(time, exit) if self.ended.is_some() || now - time > GRACE => {
                    let status = self.ended.and_then(|ended| ended.status);
                    let exit =
                        Exit { status, oom_killed: exit.oom_killed && status.is_none_or(|status| status == KILLED) };
                    self.recorder.apply(Event { time: now, kind: EventKind::Exit { pid: self.job.pid, exit } });
                    self.state = JobState::Recorded(now);
                }
                JobState::Recorded(time) if now - time <= GRACE && self.untraced_survivor().is_some() => {}
                JobState::Recorded(_) if self.rings.is_empty() => {
                    self.note_untraced_survivor(now);
                    break;
                }
                JobState::Reported if self.rings.is_empty() => break,
                JobState::Recorded(time) if now - time > GRACE => {
                    self.note_untraced_survivor(now);
                    self.recorder.flush(now);
                    let _ = control.send(&Reply::Finished(self.recorder.outcome(true)));
                    self.state = JobState::Reported;
                }
                _ => {}
            }
        }
        self.recorder.finish(self.clock.now());
        self.answer_after_detach();
        if !matches!(self.state, JobState::Reported) {
            let _ = control.send(&Reply::Finished(self.recorder.outcome(false)));
        }
    }

    /// In a run with a budget, a process of the job that is still running and is not traced.
    fn untraced_survivor(&self) -> Option<u32> {
        self.recorder.budget.as_ref()?;
        let known = || self.recorder.history().processes.values().map(|known| &known.process);
        let is_traced = |pid| known().any(|process| process.pid == pid && process.traced);
        self.watcher.job_now(READING_TIMEOUT).into_iter().find(|&pid| !is_traced(pid))
    }

    fn note_untraced_survivor(&mut self, now: Time) {
        if let Some(pid) = self.untraced_survivor() {
            let text =
                format!("Process {pid} of the job is not traced, and was still running after the job had ended.");
            self.apply(Event { time: now, kind: EventKind::Notice { topic: topic::OUTLIVED.into(), text } });
        }
    }

    /// A slow pass of this loop loses nothing, since other threads go on reading. A SIGSTOP stops them all.
    fn note_pause(&mut self, from: Time, now: Time) {
        if now - from > SHORTEST_PAUSE && signals::take_pending(libc::SIGCONT) {
            let text = format!("The collector was stopped from {from} to {now}, so host memory was not read then.");
            self.apply(Event { time: now, kind: EventKind::Notice { topic: topic::PAUSED.into(), text } });
        }
    }

    fn poll(&mut self, messages: &Receiver<Message>) {
        let began = Instant::now();
        self.gather(messages);
        // Requests are taken up only after the events so far are applied, because those say which processes have
        // changed, and which are whose children.
        let (marks, is_ready) = (mem::take(&mut self.drained.marks), self.is_ready_for_requests());
        self.apply_drained();
        let now = self.clock.now();
        self.stuck.retain(|&pid, &mut sequence| self.rings.request_state(pid, sequence).is_pending());
        for mark in marks {
            self.take_up_mark(mark, now);
        }
        self.note_use(now);
        for waiting in mem::take(&mut self.queue) {
            let waiting = match waiting {
                Waiting::New(caller) if is_ready => self.take_up(caller, now),
                other => Some(other),
            };
            self.queue.extend(waiting);
        }
        self.answer_ready(began, now);
        self.rings.ask_for_older();
        let is_over =
            |waiting: &mut Waiting| waiting.asked().is_some_and(|asked| asked.is_over(&self.rings, &self.waker, now));
        let over: Vec<_> = self.queue.extract_if(.., is_over).collect();
        if !over.is_empty() {
            self.watcher.read_job_now(READING_TIMEOUT);
            self.known.keys().for_each(|&pid| self.rings.want_heap(pid, Occasion::Mark));
            self.gather(messages);
            self.apply_drained();
            for waiting in over {
                self.finish_inspection(waiting, self.clock.now());
            }
        }
    }

    /// For a process that has died while its marks waited.
    fn record_marks_of(&mut self, pid: u32, time: Time) {
        for waiting in self.queue.extract_if(.., |waiting| waiting.is_mark_of(pid)).collect::<Vec<_>>() {
            self.finish_inspection(waiting, time);
        }
    }

    fn inspect_when_due(&mut self, now: Time) {
        self.inspections.look_for_growth(self.recorder.history(), now);
        let budget = self.recorder.budget.as_ref().and_then(Budget::host);
        self.inspections.watch_room(now, budget, cgroup::room).inspect(|&room| self.rings.set_room(room));
        let is_in_mark = |pid| self.queue.iter().any(|waiting| waiting.is_mark_of(pid));
        let running_time = |pid| main_thread_time(pid).filter(|_| !is_in_mark(pid));
        for (pid, due) in self.inspections.due(now, running_time, |pid| self.measures.has_open_span_of(pid)) {
            match due {
                // Its CUDA calls wait, and the agent might make one while it holds Python's lock.
                Due::Inspection if self.recorder.history().is_parked(pid) => {}
                Due::Inspection => drop(self.rings.ask(pid, Request::Inspect)),
                Due::RanOn => {
                    self.apply(Event { time: now, kind: EventKind::Trace { pid, thread: pid, trace: Trace::RanOn } });
                }
            }
        }
        let is_awaited = |pid| self.queue.iter().any(|waiting| waiting.awaits(pid));
        self.waker.update(&self.rings.unheard().collect::<Vec<_>>(), is_awaited, now);
    }

    fn apply_drained(&mut self) {
        self.drained.events.sort_by_key(|event| event.time);
        for event in mem::take(&mut self.drained.events) {
            self.apply(event);
        }
    }

    /// Takes the readings first and the rings second, so that every call made before a reading is gathered with it.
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
        for pid in arrived.into_iter().filter(|pid| !self.known.contains_key(pid)).collect::<Vec<_>>() {
            let command = if pid == self.job.pid { self.job.command.clone() } else { masking::GONE.into() };
            let process = Box::new(Process { pid, command, of_job: true, ..Process::default() });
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
                Message::Request(caller) => self.admit(caller),
                Message::Events(events) => {
                    for event in events {
                        // The watcher may have met a traced process on its own, but only the rings report its exit.
                        if matches!(event.kind, EventKind::Exit { pid, .. } if self.rings.has(pid)) {
                            continue;
                        }
                        if let EventKind::Resident { pid, .. } = event.kind {
                            self.rings.want_heap(pid, Occasion::Moved(event.time));
                        }
                        self.drained.events.push(event);
                    }
                }
            }
        }
    }

    /// Applies some of the gathered events now, ahead of the others and whatever their times.
    fn apply_early(&mut self, wanted: impl Fn(&EventKind) -> bool) {
        for event in self.drained.events.extract_if(.., |event| wanted(&event.kind)).collect::<Vec<_>>() {
            self.apply(event);
        }
    }

    fn apply(&mut self, event: Event) {
        match &event.kind {
            EventKind::Process(process) if self.known.insert(process.pid, process.parent).is_none() => {
                // A fork changes the parent's share of the pages that the two now have in common.
                process.parent.inspect(|&parent| self.watcher.survey_soon(parent));
            }
            &EventKind::Exit { pid, exit } => {
                self.record_marks_of(pid, event.time);
                self.known.remove(&pid);
                self.inspections.forget(pid);
                self.measures.forget(pid);
                self.stuck.remove(&pid);
                self.watcher.forget(pid);
                if pid == self.job.pid && matches!(self.state, JobState::Running | JobState::Dead(..)) {
                    if matches!(self.state, JobState::Running) {
                        self.state = JobState::Dead(event.time, exit);
                    }
                    return;
                }
            }
            &EventKind::Resident { pid, resident } if self.rings.has(pid) => {
                let is_child = self.known.get(&pid).copied().flatten().is_some_and(|parent| self.rings.has(parent));
                self.inspections.observe_resident(
                    pid,
                    resident.total,
                    is_child,
                    !self.rings.is_listening(pid),
                    event.time,
                );
            }
            EventKind::Mappings { pid, mappings } if self.rings.has(*pid) => {
                self.high_water = self.high_water.max(mappings.high_water.unwrap_or_default());
            }
            &EventKind::Trace { pid, trace: Trace::HostCost { lasted, .. }, .. } => {
                self.watcher.survey_soon(pid);
                self.measures.note_driver_call(pid, event.time - lasted, event.time);
            }
            &EventKind::Trace { pid, trace: Trace::Released(action, ref it), .. } => {
                self.answer_release((pid, action), it);
            }
            &EventKind::Trace { pid, trace: Trace::Agent(Agent::UnknownPython { .. }), .. } => {
                self.measures.note_unknown_python(pid);
            }
            // The kernel may kill this process along with the job, so what was found goes to the disk at once.
            &EventKind::Trace { pid, trace: ref trace @ Trace::Inspection(_), .. }
                if self.inspections.is_short_of_room(pid) =>
            {
                let time = event.time;
                self.inspections.observe(pid, trace, time);
                self.recorder.apply(event);
                return self.recorder.flush(time);
            }
            EventKind::Trace { pid, trace, .. } => self.inspections.observe(*pid, trace, event.time),
            _ => {}
        }
        self.recorder.apply(event);
    }
}
