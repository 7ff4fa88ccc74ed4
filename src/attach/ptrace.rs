//! One thread under ptrace. No step here leaves it in a state from which it could not go on without us.
//!
//! That rules out breakpoints and single steps: their `SIGTRAP` would kill the job once nobody catches it.

use std::{
    cell::Cell,
    mem, panic,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use libc::user_regs_struct;
use nix::{
    errno::Errno,
    sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction},
};

use super::{process::LOADER_THREAD, refusal::Reason};

/// With `PTRACE_O_TRACESYSGOOD`. It is no valid signal, so the kernel drops it if we die at such a stop.
const SYSTEM_CALL_STOP: i32 = libc::SIGTRAP | 0x80;

/// Runs `work` on a new thread, whose waits are interrupted now and then so that they can time out.
///
/// When a thread ends, the kernel lets go of all that it traces. Nothing else can release a tracee that is not
/// stopped, so `work` may simply return from any state.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T, Reason> + Send) -> Result<T, Reason> {
    extern "C" fn wake(_: i32) {}
    let action = SigAction::new(SigHandler::Handler(wake), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing, and the signal is otherwise ignored.
    unsafe { sigaction(Signal::SIGURG, &action) }.map_err(|error| Reason::failed("cannot catch SIGURG", error))?;
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel();
        let worker = thread::Builder::new().name(LOADER_THREAD.into()).spawn_scoped(scope, move || {
            SigSet::from(Signal::SIGURG).thread_unblock().map_err(|error| Reason::failed("sigprocmask", error))?;
            // SAFETY: it has no preconditions.
            sender.send(unsafe { libc::pthread_self() }).expect("the receiver outlives this thread");
            work()
        });
        let worker = worker.map_err(|error| Reason::failed("cannot start a thread", error))?;
        if let Ok(id) = receiver.recv() {
            while receiver.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
                // SAFETY: the thread has not been joined, so its id is valid.
                unsafe { libc::pthread_kill(id, libc::SIGURG) };
            }
        }
        worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

pub enum Stop {
    SystemCall,
    Interrupt,
    /// The whole process is being stopped, as by `SIGSTOP`.
    Group,
    /// One of the job's own signals is about to be delivered.
    Signal(i32),
}

/// The thread is let go when this is dropped.
pub struct Thread {
    pub id: u32,
    is_main: bool,
    stops: Cell<u64>,
}

impl Thread {
    /// Fails with `Forbidden` where the kernel denies it, for whatever reason.
    pub fn stop(id: u32, is_main: bool, deadline: Instant) -> Result<Self, Reason> {
        match raw_request(id, libc::PTRACE_SEIZE, 0, libc::PTRACE_O_TRACESYSGOOD as usize) {
            Err(Errno::EPERM | Errno::EACCES) => return Err(Reason::Forbidden),
            other => other.map_err(|error| Reason::failed("ptrace", error))?,
        }
        let thread = Self { id, is_main, stops: Cell::new(0) };
        thread.interrupt()?;
        thread.wait_for_interrupt(deadline).map(|()| thread)
    }

    /// How often it has stopped for us. The kernel counts each as a sleep.
    pub fn stops(&self) -> u64 {
        self.stops.get()
    }

    pub fn blocked_signals(&self) -> Result<u64, Reason> {
        let mut mask = 0u64;
        self.request(libc::PTRACE_GETSIGMASK, 8, &raw mut mask as usize).map(|()| mask)
    }

    pub fn block_signals(&self, mask: u64) -> Result<(), Reason> {
        self.request(libc::PTRACE_SETSIGMASK, 8, &raw const mask as usize)
    }

    pub fn general_registers(&self) -> Result<user_regs_struct, Reason> {
        let bytes = self.register_set(libc::NT_PRSTATUS, size_of::<user_regs_struct>())?;
        let bytes: [u8; size_of::<user_regs_struct>()] = bytes.try_into().map_err(|_| Reason::Architecture)?;
        // SAFETY: it is all integers.
        Ok(unsafe { mem::transmute::<[u8; _], user_regs_struct>(bytes) })
    }

    pub fn set_general_registers(&self, registers: user_regs_struct) -> Result<(), Reason> {
        // SAFETY: it is all integers, with no padding.
        let bytes = unsafe { mem::transmute::<user_regs_struct, [u8; size_of::<user_regs_struct>()]>(registers) };
        self.set_register_set(libc::NT_PRSTATUS, &bytes)
    }

    /// Up to `most` bytes of one of the kernel's sets of registers, named by its kind of ELF note.
    pub fn register_set(&self, kind: i32, most: usize) -> Result<Vec<u8>, Reason> {
        let mut bytes = vec![0u8; most];
        let mut area = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        self.request(libc::PTRACE_GETREGSET, kind as usize, &raw mut area as usize)?;
        bytes.truncate(area.iov_len);
        Ok(bytes)
    }

    pub fn set_register_set(&self, kind: i32, bytes: &[u8]) -> Result<(), Reason> {
        let mut area = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        self.request(libc::PTRACE_SETREGSET, kind as usize, &raw mut area as usize)
    }

    /// Has it stop soon after it next goes on. A system call that would wait returns as it does for a signal.
    pub fn interrupt(&self) -> Result<(), Reason> {
        self.request(libc::PTRACE_INTERRUPT, 0, 0)
    }

    /// Lets it run until it enters or leaves a system call, or stops for any other reason.
    pub fn run_to_any_stop(&self, deadline: Instant) -> Result<Stop, Reason> {
        self.request(libc::PTRACE_SYSCALL, 0, 0)?;
        self.next_stop(deadline)?.ok_or(Reason::Stalled)
    }

    /// Lets it run until it enters or leaves a system call.
    pub fn run_to_system_call(&self, deadline: Instant) -> Result<(), Reason> {
        let mut stop = self.run_to_any_stop(deadline)?;
        while !matches!(stop, Stop::SystemCall) {
            self.request(libc::PTRACE_SYSCALL, 0, stop.signal())?;
            stop = self.next_stop(deadline)?.ok_or(Reason::Stalled)?;
        }
        Ok(())
    }

    /// From the end of a system call, or from a signal that is then delivered, to the kind of stop that `stop` gives,
    /// with no instruction run between. Only from there does the kernel restart an interrupted call, or fail it for a
    /// signal that has come since.
    pub fn run_to_interrupt(&self, from: &Stop, deadline: Instant) -> Result<(), Reason> {
        self.interrupt()?;
        self.request(libc::PTRACE_CONT, 0, from.signal())?;
        self.wait(deadline)?.map(drop).ok_or(Reason::Stalled)
    }

    fn wait_for_interrupt(&self, deadline: Instant) -> Result<(), Reason> {
        match self.wait(deadline)? {
            Some(Stop::Group) => Err(Reason::Stopped),
            Some(_) => Ok(()),
            None => Err(Reason::NoSafeMoment),
        }
    }

    /// Passes the job's own signals on. `None` once the deadline has passed.
    fn wait(&self, deadline: Instant) -> Result<Option<Stop>, Reason> {
        loop {
            match self.next_stop(deadline)? {
                Some(Stop::Signal(signal)) => self.request(libc::PTRACE_CONT, 0, signal as usize)?,
                other => return Ok(other),
            }
        }
    }

    fn next_stop(&self, deadline: Instant) -> Result<Option<Stop>, Reason> {
        // Without WNOWAIT the kernel would forget the signal at once, and our death could lose it.
        let stops = libc::WSTOPPED | libc::WEXITED | libc::__WALL | libc::WNOWAIT;
        let (code, status) = loop {
            match self.wait_once(stops) {
                Ok(found) => break found,
                Err(Errno::EINTR) if Instant::now() < deadline => {}
                Err(Errno::EINTR) => return Ok(None),
                Err(Errno::ECHILD) => return Err(Reason::Gone),
                Err(error) => return Err(Reason::failed("waitid", error)),
            }
        };
        if code != libc::CLD_TRAPPED {
            // The process's exit status is its parent's to collect, but a traced thread waits for its tracer.
            if !self.is_main {
                self.wait_once(libc::WEXITED | libc::__WALL).map_err(|error| Reason::failed("waitid", error))?;
            }
            return Err(Reason::Gone);
        }
        self.stops.update(|count| count + 1);
        Ok(Some(match (status >> 8, status & 0xff) {
            (0, SYSTEM_CALL_STOP) => Stop::SystemCall,
            (0, signal) => Stop::Signal(signal),
            (_, libc::SIGTRAP) => Stop::Interrupt,
            _ => Stop::Group,
        }))
    }

    /// nix's `waitid` cannot give a real-time signal.
    fn wait_once(&self, flags: i32) -> nix::Result<(i32, i32)> {
        // SAFETY: zeroes are a valid `siginfo_t`, and the kernel fills in a child's status.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            Errno::result(libc::waitid(libc::P_PID, self.id, &raw mut info, flags))?;
            Ok((info.si_code, info.si_status()))
        }
    }

    fn request(&self, request: u32, address: usize, data: usize) -> Result<(), Reason> {
        raw_request(self.id, request, address, data).map_err(|error| Reason::failed("ptrace", error))
    }
}

impl Stop {
    /// The signal to pass on when the thread goes on from here, or 0.
    fn signal(&self) -> usize {
        if let Self::Signal(signal) = *self { signal as usize } else { 0 }
    }
}

impl Drop for Thread {
    /// Detaching fails if the thread is not stopped. If it has been killed, an `exec` by another thread waits for us to
    /// reap it. Otherwise the search has failed, and the kernel lets the thread go when ours ends.
    fn drop(&mut self) {
        if self.request(libc::PTRACE_DETACH, 0, 0).is_err() {
            let ending = self.wait(Instant::now()).err();
            log::debug!("thread {} could not be let go: {ending:?}", self.id);
        }
    }
}

fn raw_request(id: u32, request: u32, address: usize, data: usize) -> nix::Result<()> {
    // SAFETY: every caller in this file passes what its request takes, and pointers to values that outlive it.
    Errno::result(unsafe { libc::ptrace(request, id, address, data) }).map(drop)
}
