//! Chooses which thread to stop, and when, by looking at `/proc` alone.
//!
//! The best is one that sleeps in a call which the kernel restarts exactly. Only if there is none does the search
//! settle for a running thread, or for a timed wait whose end can be kept to within a few milliseconds.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::{
    moment::{Moments, TRACER_THREAD},
    process::Process,
    refusal::Reason,
    sleep_time,
    system_call::{Caller, EPOLL_TIMEOUT, Effect, SystemCall},
};

/// For this long, only a call that restarts exactly will do.
const EXACT_ONLY: Duration = Duration::from_millis(30);
/// After this long, the last resorts are used too: running threads other than the main one, and shortened timeouts.
const LAST_RESORTS: Duration = Duration::from_millis(200);
/// A timed wait is started over only if it is younger than this, which is thus the most that it is prolonged by.
const JUST_BEGUN: Duration = Duration::from_millis(10);
/// How long a thread is left alone after its call was interrupted in vain. Otherwise a timed wait that we had started
/// over would count as just begun, and would be started over again and again.
const REST: Duration = Duration::from_millis(100);
/// A thread whose timed wait has just ended counts as running, but is still in the call until it gets a processor.
/// Some calls then report our stop in place of the timeout, and would start over. So it is given this long to leave.
const TO_LEAVE_A_WAIT: Duration = Duration::from_millis(500);

/// The tracer's own thread comes first, then the driver's, which nearly always sleep in `poll`. The main thread comes
/// last: while it is traced, even a signal that the job ignores is delivered, and may interrupt another thread's call.
pub fn in_order_of_preference(process: &Process) -> Result<Vec<u32>, Reason> {
    let mut threads = process.threads()?;
    threads.sort_by_cached_key(|&thread| match process.thread_name(thread) {
        _ if thread == process.pid() => 3,
        name if name == TRACER_THREAD => 0,
        name if name.starts_with("cuda") => 1,
        _ => 2,
    });
    Ok(threads)
}

pub enum Choice {
    Leave,
    Stop,
    /// Stop it, and restart its `epoll_wait` with the time that is left.
    StopAndShorten(Timeout),
}

pub struct Timeout {
    call: SystemCall,
    sleeps: u64,
    ends: Instant,
}

impl Timeout {
    /// In milliseconds. `None` if the thread, now in `call` after so many stops, had meanwhile gone on to a new wait.
    pub fn left(&self, call: &SystemCall, stops: u64, caller: Caller) -> Option<u64> {
        let is_same_wait = *call == self.call && count_sleeps(caller)? <= self.sleeps + stops;
        is_same_wait.then(|| self.ends.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000) as u64)
    }
}

#[derive(Default)]
struct History {
    /// When the thread was last looked at, and how often it had gone to sleep if it was then in a timed wait.
    last_look: Option<(Instant, Option<u64>)>,
    /// Its present timed wait is known to have begun after this.
    began_after: Option<Instant>,
    last_seen_in_timed_wait: Option<Instant>,
    rests_until: Option<Instant>,
    /// It has been seen in a call that a stop would spoil, and so may be in one whenever it is running.
    is_fragile: bool,
}

pub struct Candidates {
    began: Instant,
    threads: HashMap<u32, History>,
    /// A thread has been passed over only for the sake of its system call.
    pub has_spared_a_call: bool,
    /// Only a call that restarts exactly will ever do.
    pub is_exact_only: bool,
}

impl Candidates {
    pub fn new(is_exact_only: bool) -> Self {
        Self { began: Instant::now(), threads: HashMap::new(), has_spared_a_call: false, is_exact_only }
    }

    /// Leaves a thread alone after a stop that led to nothing and took `pause`. On a busy machine it needs about as
    /// long again to get a processor, and if it were stopped before that, it would be found in the same place.
    pub fn rest(&mut self, thread: u32, pause: Duration, was_in_call: bool) {
        let rest = (2 * pause).max(if was_in_call { REST } else { Duration::ZERO });
        self.threads.entry(thread).or_default().rests_until = Some(Instant::now() + rest);
    }

    pub fn choose(&mut self, caller: Caller, moments: &Moments) -> Choice {
        let (now, age) = (Instant::now(), if self.is_exact_only { Duration::ZERO } else { self.began.elapsed() });
        let history = self.threads.entry(caller.thread).or_default();
        if history.rests_until.is_some_and(|end| now < end) {
            return Choice::Leave;
        }
        let previous = history.last_look.replace((now, None));
        let Some((call, address)) = caller.sleeping_call() else {
            let is_due = age >= if caller.thread == caller.process.pid() { EXACT_ONLY } else { LAST_RESORTS };
            let may_be_in_wait = history.last_seen_in_timed_wait.is_some_and(|then| now - then < TO_LEAVE_A_WAIT);
            return if is_due && !history.is_fragile && !may_be_in_wait { Choice::Stop } else { Choice::Leave };
        };
        match moments.effect_if_safe(&call, address, caller) {
            None => return Choice::Leave,
            Some(Effect::Restarts) => return Choice::Stop,
            Some(Effect::IsCutShort) => {}
            Some(Effect::IsSpoiled) => history.is_fragile = true,
            Some(effect @ (Effect::TimeoutStartsOver | Effect::EpollStartsOver)) => {
                let Some(sleeps) = count_sleeps(caller) else { return Choice::Leave };
                (history.last_look, history.last_seen_in_timed_wait) = (Some((now, Some(sleeps))), Some(now));
                if let Some((then, _)) = previous.filter(|&(_, before)| before != Some(sleeps)) {
                    history.began_after = Some(then);
                }
                if age >= EXACT_ONLY && history.began_after.is_some_and(|start| start.elapsed() < JUST_BEGUN) {
                    return Choice::Stop;
                }
                // libc's wrapper does not use the timeout's register again, but a program's own `syscall` might.
                if effect == Effect::EpollStartsOver && age >= LAST_RESORTS && moments.is_in_libc(address) {
                    let whole = Duration::from_millis((call.arguments[EPOLL_TIMEOUT] as u32).into());
                    match sleep_time::asleep_for(caller.process, caller.thread).and_then(|it| whole.checked_sub(it)) {
                        Some(left) => {
                            return Choice::StopAndShorten(Timeout { call, sleeps, ends: Instant::now() + left });
                        }
                        None => log::trace!("thread {} has waited for an unknown time", caller.thread),
                    }
                }
            }
        }
        self.has_spared_a_call = true;
        Choice::Leave
    }
}

fn count_sleeps(caller: Caller) -> Option<u64> {
    caller.process.thread_status(caller.thread).ok()?.status.voluntary_ctxt_switches
}
