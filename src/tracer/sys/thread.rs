//! Starts the tracer's own threads.

use std::{
    ffi::c_void,
    ptr::{null, null_mut},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{abi, arch};
use crate::sys;

/// A running thread, which must be either joined or detached.
#[must_use]
pub struct Thread(usize);

/// A short-lived thread, which the job waits for before it forks: from 3.12, Python warns of a fork with several threads.
pub struct Brief {
    kernel_id: AtomicU64,
    deadline: AtomicU64,
}

impl Brief {
    pub const fn new() -> Self {
        Self { kernel_id: AtomicU64::new(0), deadline: AtomicU64::new(0) }
    }

    /// Lets `thread` run on by itself. It is waited for during the next `timeout` nanoseconds at most.
    pub fn set(&self, thread: Thread, timeout: u64) {
        self.kernel_id.store(thread.kernel_id().unwrap_or(0), Relaxed);
        self.deadline.store(sys::now() + timeout, Relaxed);
        thread.detach();
    }

    pub fn is_awaited(&self) -> bool {
        sys::now() < self.deadline.load(Relaxed) && sys::thread_exists(self.kernel_id.load(Relaxed))
    }
}

pub fn spawn(body: abi::ThreadBody, argument: *mut c_void) -> Option<Thread> {
    let mut thread = 0;
    // SAFETY: the body has the signature that the function expects.
    let status = with_signals_blocked(|| unsafe { abi::pthread_create(&raw mut thread, null(), body, argument) });
    (status == 0).then_some(Thread(thread))
}

/// A thread or a process that `start` makes has every signal blocked. So signals go to the job's own threads, as they
/// would without us, and none of the job's handlers runs in what is ours.
pub fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    let mut before = [0; _];
    // SAFETY: each call reads one set of signals, and the first writes one.
    unsafe {
        abi::pthread_sigmask(abi::SIG_SETMASK, &[u64::MAX; _], &raw mut before);
        let result = start();
        abi::pthread_sigmask(abi::SIG_SETMASK, &raw const before, null_mut());
        result
    }
}

/// Waits up to `timeout` nanoseconds for `is_awaited` to turn false, and returns whether it did. It only yields, because
/// a thread that an attach has borrowed may not sleep.
pub fn yield_while(timeout: u64, is_awaited: impl Fn() -> bool) -> bool {
    let start = sys::now();
    while is_awaited() {
        if sys::now() - start >= timeout {
            return false;
        }
        // SAFETY: it takes no arguments.
        unsafe { sys::call(arch::SCHED_YIELD, []) };
    }
    true
}

impl Thread {
    pub fn detach(self) {
        // SAFETY: the thread has been neither joined nor detached, since both consume `self`.
        unsafe { abi::pthread_detach(self.0) };
    }

    /// Waits up to `timeout` nanoseconds, and returns whether the thread ended. If it did not, it runs on by itself.
    pub fn join_within(self, timeout: u64) -> bool {
        let kernel_id = self.kernel_id();
        let deadline = abi::timespec::from_nanoseconds(sys::wall_clock() + timeout);
        // SAFETY: as in `detach`.
        if unsafe { abi::pthread_timedjoin_np(self.0, null_mut(), &raw const deadline) } != 0 {
            self.detach();
            return false;
        }
        // A join returns a moment before the kernel stops listing the thread. A job that forked in that moment would
        // be warned by Python that it has several threads.
        yield_while(timeout, || kernel_id.is_some_and(sys::thread_exists));
        true
    }

    /// Linux makes the id of a thread's CPU clock from the thread's own id, which glibc has no other call to give.
    fn kernel_id(&self) -> Option<u64> {
        let mut clock = 0;
        // SAFETY: as in `detach`.
        (unsafe { abi::pthread_getcpuclockid(self.0, &raw mut clock) } == 0).then_some(!(clock >> 3) as u64)
    }
}
