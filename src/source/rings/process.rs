//! One process of a run, from its arrival to its death.

use std::{
    fs,
    os::fd::{AsFd, FromRawFd, OwnedFd},
    path::PathBuf,
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{
    Drained, Occasion,
    decode::{Decoded, Decoder},
    drainer::BufferedRing,
    symbols::Files,
};
use crate::{
    model::{
        event::{Event, EventKind, Found, Trace},
        units::{Bytes, Time},
    },
    os::clock::Clock,
    source::{OomCounter, host, oom_kills},
    wire::{self, Control, Inventory, MARK_WAIT, Message, Outcome, Request},
};

/// A process that dies younger than this, having said nothing, gets no row: a shell script starts thousands.
const WORTH_A_ROW: Time = Time::millis(100);
/// By this age a program that takes the tracer has connected.
const OVERDUE: Time = Time::seconds(2);
/// The tracer waits this long for a mark to be recorded.
const MARK_AWAITED: Time = Time(MARK_WAIT / 1_000);

/// A mark whose caller waits for fresh readings to be taken.
pub struct PendingMark {
    pub pid: u32,
    pub kind: EventKind,
    sequence: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestState {
    /// The job has not taken it up: it is stopped, or another of its threads holds Python's lock.
    Waiting,
    /// The same in a process that keeps no thread for requests, and so needs longer.
    Waking,
    Inspecting,
    Answered(Outcome),
    /// The process has exited, or runs another program.
    Gone,
}

impl RequestState {
    pub fn is_pending(self) -> bool {
        matches!(self, Self::Waiting | Self::Waking)
    }
}

/// How far a process that was attached to has come in listing its older memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Listing {
    UnderWay,
    /// The driver's part is in, and the pools come with its first inspection.
    WantsInspection,
    /// Also for a process that has had the tracer from its start.
    #[default]
    Done,
    /// Why the tracer has taken itself out again.
    Failed(&'static str),
}

struct Attachment {
    ring: Arc<BufferedRing>,
    decoder: Decoder,
    /// The counts of drops that have been reported.
    dropped: [u64; 2],
    undecodable: u64,
    /// It keeps a thread that answers requests.
    listening: bool,
    /// The sequence number and outcome of its latest answer.
    answer: (u64, Outcome),
}

#[allow(clippy::struct_excessive_bools, reason = "independent facts")]
pub struct TracedProcess {
    pid: u32,
    arrived: Time,
    /// Readable once the process is dead. Old kernels have none.
    pidfd: Option<OwnedFd>,
    attachment: Option<Attachment>,
    /// The program that it ran when it connected, and when that was last compared.
    program: Option<PathBuf>,
    checked: Time,
    /// It is the job itself, or has asked to be measured.
    pub is_wanted: bool,
    pub listing: Listing,
    /// Its run is an attach, where a program has no tracer until it has loaded CUDA.
    pub is_of_an_attach: bool,
    announced: bool,
    noted_untraced: bool,
    leaving: bool,
    kills: Option<OomCounter>,
    /// The time of its latest event. No later one gets an earlier time, though threads may reach the ring out of order.
    latest: Time,
}

impl TracedProcess {
    pub fn new(pid: u32, now: Time, is_wanted: bool) -> Self {
        // SAFETY: the call takes a PID and flags, and returns a new descriptor that nothing else owns.
        let pidfd = unsafe {
            let descriptor = libc::syscall(libc::SYS_pidfd_open, pid, 0);
            (descriptor >= 0).then(|| OwnedFd::from_raw_fd(descriptor as i32))
        };
        Self {
            pid,
            arrived: now,
            pidfd,
            attachment: None,
            program: None,
            checked: now,
            is_wanted,
            listing: Listing::Done,
            is_of_an_attach: false,
            announced: false,
            noted_untraced: false,
            leaving: false,
            kills: None,
            latest: Time::ZERO,
        }
    }

    pub fn is_announced(&self) -> bool {
        self.announced
    }

    /// A second ring under one PID means that the process has called `exec`.
    pub fn attach(&mut self, ring: Option<Arc<BufferedRing>>, clock: Clock, files: &mut Files, drained: &mut Drained) {
        self.read(true, clock, files, drained);
        (self.program, self.listing) = (self.current_program(), Listing::Done);
        self.checked = clock.now();
        self.attachment = ring.map(|ring| Attachment {
            ring,
            decoder: Decoder::new(self.pid),
            dropped: [0; 2],
            undecodable: 0,
            listening: false,
            answer: (0, Outcome::Done),
        });
        if self.announced {
            drained.arrived.push(self.pid);
            self.push(self.latest, if self.attachment.is_some() { Trace::Attached } else { Trace::Detached }, drained);
        }
        if self.attachment.is_none() {
            self.note_untraced("it could not make its ring; raise `ulimit -f` to 11 MiB or more", clock.now(), drained);
        }
    }

    pub fn drain(&mut self, dead: bool, clock: Clock, files: &mut Files, drained: &mut Drained) {
        self.read(dead, clock, files, drained);
        let now = clock.now();
        if self.is_wanted || !dead && now - self.arrived >= WORTH_A_ROW {
            self.announce(drained);
        }
        let reason = "it is linked statically or to musl, is setuid, has a seccomp filter of its own, or was started with a cleared environment";
        if let Listing::Failed(reason) = self.listing
            && self.attachment.take().is_some()
        {
            self.push(now, Trace::Detached, drained);
            self.note_untraced(reason, now, drained);
        } else if self.attachment.is_none() && (dead || now - self.arrived >= OVERDUE) {
            if !self.is_of_an_attach {
                self.note_untraced(reason, now, drained);
            }
        } else if !dead && now - self.checked >= OVERDUE {
            self.checked = now;
            // Seen twice, so that a program which is about to connect is not given up on.
            match self.current_program() {
                Some(_) if self.program.is_none() && self.attachment.take().is_some() => {
                    drained.arrived.push(self.pid);
                    self.push(now, Trace::Detached, drained);
                }
                Some(program) => drop(self.program.take_if(|known| *known != program)),
                None => {}
            }
        }
    }

    fn current_program(&self) -> Option<PathBuf> {
        let link = fs::read_link(format!("/proc/{}/exe", self.pid)).ok()?;
        Some(link.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map_or_else(|| link.clone(), PathBuf::from))
    }

    fn announce(&mut self, drained: &mut Drained) {
        if !std::mem::replace(&mut self.announced, true) {
            self.kills = oom_kills(self.pid);
            drained.arrived.push(self.pid);
            if self.attachment.is_some() {
                self.push(self.latest, Trace::Attached, drained);
            }
        }
    }

    fn note_untraced(&mut self, reason: &str, time: Time, drained: &mut Drained) {
        if !std::mem::replace(&mut self.noted_untraced, true) {
            let text = format!("Process {} is watched, not traced: {reason}.", self.pid);
            drained.events.push(Event { time, kind: EventKind::Notice { topic: "untraced".into(), text } });
        }
    }

    fn push(&self, time: Time, trace: Trace, drained: &mut Drained) {
        drained.events.push(Event { time, kind: EventKind::Trace { pid: self.pid, thread: self.pid, trace } });
    }

    fn read(&mut self, writers_gone: bool, clock: Clock, files: &mut Files, drained: &mut Drained) {
        let Some(Attachment { ring, decoder, dropped, undecodable, listening, answer }) = &mut self.attachment else {
            return;
        };
        let (pid, words, ring, now) = (self.pid, ring.take(writers_gone), ring.ring(), clock.now());
        let (mut events, mut marks, mut traces) = (Vec::new(), Vec::new(), Vec::new());
        let (mut time, undecodable_before) = (self.latest, *undecodable);
        for (stamp, message) in wire::decode_all(&words) {
            time = clock.at(stamp.time).min(now).max(time);
            let kind = |trace| EventKind::Trace { pid, thread: stamp.thread as u32, trace };
            if message == Some(Message::InspectionBegin {}) {
                // What the walk finds is set against the blocks that are alive as it begins.
                traces.extend(decoder.read_heap(ring, time, files));
            }
            let decoded = message.and_then(|message| decoder.decode(message, files, &mut traces));
            events.extend(traces.drain(..).map(|trace| Event { time, kind: kind(trace) }));
            match decoded {
                Some(Decoded::Mark { sequence, name }) if !writers_gone && now - time < MARK_AWAITED => {
                    marks.push(PendingMark { pid, kind: kind(Trace::Mark(name)), sequence });
                }
                Some(Decoded::Mark { name, .. }) => events.push(Event { time, kind: kind(Trace::Mark(name)) }),
                Some(Decoded::Leaving) => self.leaving = true,
                Some(Decoded::Listening) => *listening = true,
                Some(Decoded::Answer { sequence, outcome }) => *answer = (sequence, outcome),
                Some(Decoded::InventoryBegin) => self.listing = Listing::UnderWay,
                Some(Decoded::InventoryEnd(outcome)) => {
                    self.listing = match outcome {
                        Inventory::Whole | Inventory::NoCuda => Listing::WantsInspection,
                        Inventory::UnknownLayout => Listing::Failed("this driver answers in a way that is not known"),
                        Inventory::Failed => Listing::Failed("it loads libraries too fast for them to be hooked"),
                    };
                    ring.control(Control::ListOlder).store(1, Relaxed);
                }
                Some(Decoded::Nothing) => {}
                None => {
                    log::debug!("process {pid} sent a message that makes no sense: {message:?}");
                    *undecodable += 1;
                }
            }
        }
        // The agent takes the order as it starts, so an earlier request's answer says nothing of the listing.
        let has_listed = ring.control(Control::ListOlder).load(Acquire) == 0
            && answer.0 >= ring.control(Control::Asked).load(Relaxed).max(1);
        let has_answered = has_listed || answer.1 != Outcome::Done;
        if self.listing == Listing::WantsInspection && (has_answered || !*listening) {
            self.listing = Listing::Done;
            events.push(Event {
                time,
                kind: EventKind::Trace { pid, thread: pid, trace: Trace::Found(Found::Answered) },
            });
        }
        if *undecodable > undecodable_before {
            let text = format!(
                "Process {pid} sent {undecodable} messages that could not be decoded, so its figures may be wrong."
            );
            events.push(Event { time, kind: EventKind::Notice { topic: format!("tracer {pid} undecodable"), text } });
        }
        let counts = [Control::DroppedPlentiful, Control::DroppedVital].map(|word| ring.control(word).load(Relaxed));
        if counts != *dropped {
            let [plentiful, vital] = [0, 1].map(|index| counts[index].wrapping_sub(dropped[index]));
            *dropped = counts;
            ring.control(Control::Resynchronise).store(1, Relaxed);
            let trace = Trace::Dropped { plentiful, vital };
            events.push(Event { time, kind: EventKind::Trace { pid, thread: pid, trace } });
        }
        if !events.is_empty() || !marks.is_empty() {
            self.announce(drained);
        }
        self.latest = time;
        drained.events.append(&mut events);
        drained.marks.append(&mut marks);
    }

    pub fn want_heap(&mut self, occasion: Occasion) {
        self.attachment.iter_mut().for_each(|attachment| attachment.decoder.heap.want(occasion));
    }

    pub fn read_heap_if_due(&mut self, now: Time, others: usize, files: &mut Files, drained: &mut Drained) {
        let Some(Attachment { ring, decoder, .. }) = self.attachment.as_mut().filter(|_| self.announced) else {
            return;
        };
        // Where the process has only just been announced, the ledger must hear of it first.
        let earliest = if drained.arrived.contains(&self.pid) { self.latest } else { Time::ZERO };
        let Some(time) = decoder.heap.due(now, others).map(|time| time.max(earliest)) else { return };
        decoder.read_heap(ring.ring(), time, files).into_iter().for_each(|trace| self.push(time, trace, drained));
    }

    pub fn acknowledge(&mut self, mark: &PendingMark, recorded: Time) {
        // Blocks are stamped by a clock that lags by milliseconds, and what follows a mark must not come before it.
        self.latest = self.latest.max(recorded + Time(1));
        if let Some(attachment) = &self.attachment {
            attachment.ring.ring().control(Control::Marked).fetch_max(mark.sequence, Release);
        }
    }

    /// `None` unless it has Python in it.
    fn askable(&self) -> Option<&Attachment> {
        self.attachment
            .as_ref()
            .filter(|it| it.listening || it.ring.ring().control(Control::HasPython).load(Relaxed) != 0)
    }

    pub fn is_listening(&self) -> bool {
        self.attachment.as_ref().is_some_and(|attachment| attachment.listening)
    }

    pub fn is_unheard(&self) -> bool {
        self.askable().is_some_and(|attachment| attachment.ring.ring().is_unheard())
    }

    pub fn set_room(&self, room: Bytes) {
        self.askable()
            .inspect(|attachment| attachment.ring.ring().control(Control::Room).store(room.0.max(1), Relaxed));
    }

    pub fn ask(&self, request: Request) -> Option<u64> {
        let ring = self.askable()?.ring.ring();
        let sequence = ring.ask(request);
        // SAFETY: the word is in a live mapping, and a wake only uses its address.
        unsafe { libc::syscall(libc::SYS_futex, ring.control(Control::Asked).as_ptr(), libc::FUTEX_WAKE, 1) };
        Some(sequence)
    }

    /// Asks for the inspection that follows an inventory, unless one is on its way.
    pub fn ask_for_older(&self) {
        let Some(Attachment { ring, answer, .. }) = &self.attachment else { return };
        if self.listing == Listing::WantsInspection && ring.ring().control(Control::Asked).load(Relaxed) == answer.0 {
            self.ask(Request::Inspect);
        }
    }

    pub fn request_state(&self, sequence: u64) -> RequestState {
        match self.askable() {
            None => RequestState::Gone,
            Some(Attachment { answer: (answered, outcome), .. }) if *answered >= sequence => {
                RequestState::Answered(*outcome)
            }
            Some(attachment) if attachment.decoder.is_inspecting() => RequestState::Inspecting,
            // The first inspection after an attach loads the agent and lists the pools before it says that it has begun.
            Some(Attachment { ring, .. })
                if self.listing == Listing::WantsInspection
                    && ring.ring().control(Control::ListOlder).load(Relaxed) == 0 =>
            {
                RequestState::Inspecting
            }
            Some(Attachment { listening: false, .. }) => RequestState::Waking,
            Some(_) => RequestState::Waiting,
        }
    }

    /// For a dead process: its cgroup's counter, if that has risen and the process did not leave of its own accord.
    pub fn killed_for_memory(&self) -> Option<&OomCounter> {
        self.kills.as_ref().filter(|kills| !self.leaving && kills.rose())
    }

    pub fn discount_kill(&mut self, victim: &OomCounter) {
        self.kills.iter_mut().for_each(|kills| kills.discount(victim));
    }
}

pub fn dead_among<'a>(processes: impl Iterator<Item = &'a TracedProcess>) -> Vec<u32> {
    let (mut dead, mut polled, mut descriptors) = (Vec::new(), Vec::new(), Vec::new());
    for process in processes {
        match &process.pidfd {
            Some(pidfd) => {
                polled.push(process.pid);
                descriptors.push(PollFd::new(pidfd.as_fd(), PollFlags::POLLIN));
            }
            None => dead.extend(host::stat(process.pid).as_ref().is_none_or(host::is_dead).then_some(process.pid)),
        }
    }
    if poll(&mut descriptors, PollTimeout::ZERO).is_ok_and(|ready| ready > 0) {
        dead.extend(polled.into_iter().zip(&descriptors).filter(|(_, it)| it.any() == Some(true)).map(|(pid, _)| pid));
    }
    dead
}
