//! The loading itself: looks for a thread at a safe moment, and has it make the calls.

use std::{
    fs::TryLockError,
    thread,
    time::{Duration, Instant},
};

use super::{
    Target,
    address_space::AddressSpace,
    candidates::{self, Candidates, Choice},
    completion::complete,
    fork_guard::ForkGuard,
    gadgets::Gadgets,
    library::Library,
    loader::Loader,
    moment::Moments,
    process::{Process, Report},
    processor,
    ptrace::on_own_thread,
    refusal::Reason,
    remainder::Remainder,
    rights,
    routine::Routine,
    seccomp,
    system_call::{Caller, EPOLL_TIMEOUT},
    tracee::Tracee,
};

/// How long a safe moment is waited for. On a busy machine each try waits for a processor, so the search gets more.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_SEARCH: Duration = Duration::from_secs(20);
/// A thread that takes longer than this to stop was waiting for a processor.
const PROMPT_STOP: Duration = Duration::from_millis(1);
/// How long a thread may take to stop. One that waits for a disk stops only after that.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const BETWEEN_TRIES: Duration = Duration::from_micros(200);
/// A survey is made again after this, to take in new threads.
const SURVEY_LIFE: Duration = Duration::from_millis(500);
/// The stack that completing a call needs, apart from its list of buffers. A signal handler would need as much.
const STACK_TO_COMPLETE: u64 = 16 << 10;

/// Gives the entry point's status, and the longest time for which a thread was stopped.
pub fn load(target: &Target, library: &Library, argument: &[u8]) -> Result<(i32, Duration), Reason> {
    let Target { ref process, only_if_asleep } = *target;
    // Two loaders at once would each find no tracer there, and each load one.
    let (lock_file, began) = (rights::open_memory(process)?, Instant::now());
    while let Err(error) = lock_file.try_lock() {
        match error {
            TryLockError::WouldBlock if began.elapsed() < SEARCH_TIMEOUT => thread::sleep(BETWEEN_TRIES),
            TryLockError::WouldBlock => return Err(Reason::Busy),
            TryLockError::Error(error) => return Err(Reason::failed("cannot lock its memory file", error)),
        }
    }
    on_own_thread(|| {
        let began = Instant::now();
        let mut search = Search {
            process,
            candidates: Candidates::new(only_if_asleep),
            fork_guard: None,
            longest_pause: Duration::ZERO,
            stops: 0,
            timeout: SEARCH_TIMEOUT,
        };
        loop {
            let outcome = match search.survey_and_try(library, argument) {
                Err(Reason::Starting | Reason::NoSafeMoment) if began.elapsed() < search.timeout && !only_if_asleep => {
                    thread::sleep(BETWEEN_TRIES);
                    continue;
                }
                Err(Reason::NoSafeMoment) if search.candidates.has_spared_a_call => Err(Reason::InSystemCall),
                outcome => outcome,
            };
            log::debug!("loading into {} gave {outcome:?} after {} stops", process.pid(), search.stops);
            return outcome.map(|status| (status, search.longest_pause));
        }
    })
}

struct Search<'a> {
    process: &'a Process,
    candidates: Candidates,
    fork_guard: Option<ForkGuard>,
    longest_pause: Duration,
    stops: usize,
    timeout: Duration,
}

/// All that is worked out from one look at the job's address space.
struct Survey<'a> {
    space: &'a AddressSpace,
    gadgets: &'a Gadgets,
    moments: Moments<'a>,
    routine: Routine<'a>,
}

impl Search<'_> {
    /// Tries for as long as one survey of the address space is good. Gives the entry point's status.
    fn survey_and_try(&mut self, library: &Library, argument: &[u8]) -> Result<i32, Reason> {
        let process = self.process;
        process.check_state()?;
        let space = &AddressSpace::survey(process, rights::open_memory(process)?)?;
        let filters = seccomp::check(process)?;
        let (gadgets, loader) = (&Gadgets::find(space)?, &Loader::find(space)?);
        let routine = Routine::new(space, gadgets, loader, library, argument)?;
        let survey = Survey { space, gadgets, moments: Moments::new(space, loader, &gadgets.signal_returns), routine };
        self.fork_guard = self.fork_guard.take().filter(|guard| guard.is_in(&space.memory));
        let (surveyed, threads) = (Instant::now(), candidates::in_order_of_preference(process)?);
        while surveyed.elapsed() < SURVEY_LIFE {
            if space.memory.is_replaced() {
                return Err(Reason::Starting);
            }
            for &thread in &threads {
                let caller = Caller { process, thread, memory: &space.memory };
                let choice = self.candidates.choose(caller, &survey.moments);
                if matches!(choice, Choice::Leave)
                    || !loader.is_idle(&space.memory)
                    || !self.may_borrow(thread, filters)
                {
                    continue;
                }
                let had_guard = self.fork_guard.is_some();
                let stopped = Instant::now();
                let status = self.try_thread(caller, &choice, &survey);
                self.longest_pause = self.longest_pause.max(stopped.elapsed());
                match status {
                    Ok(Some(status)) => return Ok(status),
                    // The best thread may be usable again, so the round starts over.
                    Ok(None) if self.fork_guard.is_some() && !had_guard => {
                        thread::sleep(ForkGuard::EARLIER_FORKS);
                        break;
                    }
                    Ok(None) => {}
                    // That thread has ended, perhaps by another's `exec`. The next survey shows whether the job has.
                    Err(Reason::Gone) if thread != process.pid() => return Err(Reason::Starting),
                    Err(reason) => return Err(reason),
                }
            }
            if self.candidates.is_exact_only {
                break;
            }
            thread::sleep(BETWEEN_TRIES);
        }
        Err(Reason::NoSafeMoment)
    }

    /// Stops a thread, repairs its system call, and uses it if that is safe. `None` if the search must go on.
    fn try_thread(&mut self, caller: Caller, choice: &Choice, survey: &Survey) -> Result<Option<i32>, Reason> {
        let Survey { space, gadgets, moments, routine } = survey;
        let began = Instant::now();
        let Some(tracee) = self.stop(caller)? else { return Ok(None) };
        // The wait costs three times its length, since the thread then rests for twice as long.
        self.timeout = (self.timeout + 3 * began.elapsed().saturating_sub(PROMPT_STOP)).min(LONGEST_SEARCH);
        if space.memory.is_replaced() {
            return Err(Reason::Starting);
        }
        let (can_call, mut position) = (processor::can_call(&tracee.thread)?, tracee.position()?);
        if let (Choice::StopAndShorten(timeout), Some(call)) = (choice, &position.interrupted)
            && let Some(left) = timeout.left(call, tracee.thread.stops(), caller)
        {
            tracee.set_argument(EPOLL_TIMEOUT, left)?;
        }
        if let Some((call, done)) = tracee.state.get().returning_call()
            && let Some(remainder) = Remainder::of(&call, done, caller)
            && moments.has_stack_room(&position, STACK_TO_COMPLETE + remainder.size() as u64)
        {
            complete(&tracee, &remainder, &space.memory, gadgets)?;
            position.interrupted = Some(call);
        }
        let mut is_ready = can_call && moments.is_safe(&position, caller);
        if is_ready && routine.calls_dlopen() && self.fork_guard.is_none() && self.process.status()?.status.threads > 1
        {
            self.fork_guard = ForkGuard::install(&tracee, space, gadgets)?;
            is_ready = self.fork_guard.is_some();
            match position.interrupted {
                // A sleeping thread will be there later too. A running one may be slow to come to a safe place again.
                Some(_) if is_ready => return Ok(None),
                None if is_ready => thread::sleep(ForkGuard::EARLIER_FORKS),
                _ => {}
            }
        }
        let status = if is_ready { routine.run(self.process, &tracee, self.fork_guard.as_ref())? } else { None };
        self.candidates.rest(caller.thread, began.elapsed(), position.interrupted.is_some());
        Ok(status)
    }

    fn may_borrow(&self, id: u32, filters: u32) -> bool {
        self.process.thread_status(id).is_ok_and(|it| it.status.tracerpid == 0 && seccomp::filters(&it) <= filters)
    }

    /// `None` if that thread has been taken by a debugger, or is ending, while the process goes on.
    fn stop(&mut self, caller: Caller) -> Result<Option<Tracee>, Reason> {
        self.stops += 1;
        match Tracee::stop(caller, Instant::now() + STOP_TIMEOUT) {
            Err(Reason::Forbidden) => {
                self.process.check_state()?;
                let is_free = |it: Report| it.status.tracerpid == 0 && it.status.vmsize.is_some();
                if self.process.thread_status(caller.thread).is_ok_and(is_free) {
                    return Err(rights::why_denied(self.process));
                }
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}
