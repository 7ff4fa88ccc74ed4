//! The loading itself: looks for a thread at a safe moment, and has it make the calls.

mod borrowed;
mod frame;
mod moment;
mod routine;
mod tracee;

use std::{
    fs::TryLockError,
    thread,
    time::{Duration, Instant},
};

use self::{borrowed::Borrowed, frame::Gadgets, moment::Moments, routine::Routine, tracee::Tracee};
use super::{
    Loaded, Reason,
    address_space::AddressSpace,
    library::Library,
    process::{Process, Report},
    rights, seccomp,
};

/// How long a safe moment is waited for.
const PATIENCE: Duration = Duration::from_secs(5);
/// Other threads are tried only after this: less is known of their stacks, and of what waits for them.
const MAIN_THREAD_ONLY: Duration = Duration::from_millis(200);
const BETWEEN_TRIES: Duration = Duration::from_micros(200);
/// A survey is made again after this, to take in new threads.
const SURVEY_LIFE: Duration = Duration::from_millis(500);

pub fn load(process: &Process, library: &Library, argument: &[u8]) -> Result<Loaded, Reason> {
    // Two loaders at once would each find no tracer there, and each load one.
    let (turn, began) = (process.memory()?, Instant::now());
    while let Err(error) = turn.try_lock() {
        match error {
            TryLockError::WouldBlock if began.elapsed() < PATIENCE => thread::sleep(BETWEEN_TRIES),
            TryLockError::WouldBlock => return Err(Reason::Busy),
            TryLockError::Error(error) => return Err(Reason::failed("cannot lock its memory file", error)),
        }
    }
    tracee::on_own_thread(|| {
        let mut search = Search { process, began: Instant::now(), longest_pause: Duration::ZERO, tries: 0 };
        loop {
            let outcome = search.survey_and_try(library, argument);
            match outcome {
                Err(Reason::Starting | Reason::NoSafeMoment) if search.began.elapsed() < PATIENCE => {
                    thread::sleep(BETWEEN_TRIES);
                }
                _ => {
                    let Search { tries, longest_pause, .. } = search;
                    log::debug!("loading into {} gave {outcome:?} after {tries} tries", process.pid());
                    return outcome.map(|status| Loaded { longest_pause, status });
                }
            }
        }
    })
}

struct Search<'a> {
    process: &'a Process,
    began: Instant,
    longest_pause: Duration,
    tries: usize,
}

impl Search<'_> {
    /// Tries for as long as one survey of the address space is good. Gives the entry point's status.
    fn survey_and_try(&mut self, library: &Library, argument: &[u8]) -> Result<i32, Reason> {
        let process = self.process;
        process.check_state()?;
        let space = AddressSpace::survey(process, process.memory()?)?;
        let filters = seccomp::check(process)?;
        let gadgets = Gadgets::find(&space)?;
        let routine = Routine::new(&space, library, argument).map_err(|reason| space.memory.unless_replaced(reason))?;
        let moments = Moments::new(&space, &gadgets)?;
        let (surveyed, threads) = (Instant::now(), process.threads()?);
        while surveyed.elapsed() < SURVEY_LIFE {
            if space.memory.is_replaced() {
                return Err(Reason::Starting);
            }
            self.tries += 1;
            let main_only = self.began.elapsed() < MAIN_THREAD_ONLY || self.tries.is_multiple_of(2);
            let other = threads.get(self.tries / 2 % threads.len().max(1)).filter(|_| !main_only);
            let id = other.copied().unwrap_or(process.pid());
            if moments.is_worth_stopping(process, id) && self.may_borrow(id, filters) {
                let stopped = Instant::now();
                let Some(tracee) = self.stop(id)? else { continue };
                let status = match tracee.state() {
                    Ok(state) if moments.is_safe(&state) => Borrowed::new(tracee, state, &space.memory, &gadgets)
                        .and_then(|borrowed| routine.run(process, borrowed))
                        .map(Some),
                    _ => {
                        tracee.release_untouched();
                        Ok(None)
                    }
                };
                self.longest_pause = self.longest_pause.max(stopped.elapsed());
                if let Some(status) = status? {
                    return Ok(status);
                }
            }
            thread::sleep(BETWEEN_TRIES);
        }
        Err(Reason::NoSafeMoment)
    }

    fn may_borrow(&self, id: u32, filters: u32) -> bool {
        self.process.thread_status(id).is_ok_and(|it| it.status.tracerpid == 0 && seccomp::filters(&it) <= filters)
    }

    /// `None` if that thread has ended, or has been taken by a debugger, while the process goes on.
    fn stop(&self, id: u32) -> Result<Option<Tracee>, Reason> {
        match Tracee::stop(id, id == self.process.pid(), self.began + PATIENCE) {
            Err(Reason::Gone) if id != self.process.pid() => Ok(None),
            Err(Reason::Forbidden) => {
                self.process.check_state()?;
                let is_free = |it: Report| it.status.tracerpid == 0 && it.status.vmsize.is_some();
                if self.process.thread_status(id).is_ok_and(is_free) {
                    return Err(rights::why_denied(self.process));
                }
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}
