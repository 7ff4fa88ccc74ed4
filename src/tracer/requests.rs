//! The thread that answers requests. It sleeps until it is asked, so a job answers whatever its own threads wait in.

use std::{
    ffi::{c_int, c_void},
    ptr::{null, null_mut},
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use crate::{
    agent, arch, channel, harmless,
    sys::{self, address},
    wire::{Control, Message, Outcome, Request, Ring},
};

/// The longest that the job waits for an inspection of its own asking.
const PATIENCE: u64 = 4_000_000_000;
const FUTEX_WAIT: u64 = 0;
const FUTEX_WAKE: u64 = 1;

/// "C-unwind", because a thread that wants the GIL at shutdown is ended by a forced unwind.
type Body = extern "C-unwind" fn(*mut c_void) -> *mut c_void;
type Signals = [u64; 16];

#[link(name = "pthread")]
#[allow(clashing_extern_declarations, reason = "the argument is whatever each thread takes")]
unsafe extern "C" {
    fn pthread_create(thread: *mut usize, attributes: *const c_void, body: Body, argument: *mut c_void) -> c_int;
    fn pthread_join(thread: usize, result: *mut *mut c_void) -> c_int;
    fn pthread_sigmask(how: c_int, wanted: *const Signals, before: *mut Signals) -> c_int;
}

/// Starts the thread, unless it is running. This is for a job that uses CUDA: the driver has threads of its own by
/// then, so one more changes nothing about what the job may do, such as fork.
pub fn listen() {
    if channel::ring().and(channel::local()).is_some_and(|local| !local.listening.swap(true, Relaxed))
        && spawn(serve).is_none()
    {
        channel::send(Message::Agent { line: b"trouble thread EAGAIN" });
    }
}

/// The caller must not hold the GIL.
pub fn inspect_and_wait() {
    extern "C-unwind" fn once(_: *mut c_void) -> *mut c_void {
        agent::inspect();
        null_mut()
    }
    harmless(|| {
        let ring = channel::ring().filter(|&ring| channel::is_heard(ring))?;
        if !channel::local()?.listening.load(Relaxed) {
            // SAFETY: the thread was started just now, and is joined once.
            return spawn(once).map(|thread| _ = unsafe { pthread_join(thread, null_mut()) });
        }
        let (sequence, start) = (ring.ask(Request::Inspect), sys::now());
        futex(ring, FUTEX_WAKE, 1);
        while ring.control(Control::Answered).load(Acquire) < sequence && sys::now() - start < PATIENCE {
            sys::sleep(200_000);
        }
        Some(())
    });
}

/// With every signal blocked, so that each goes to one of the job's own threads, as it would untraced.
fn spawn(body: Body) -> Option<usize> {
    const SET_MASK: c_int = 2;
    let (mut thread, mut before) = (0, [0; 16]);
    // SAFETY: the arrays have the shape of a sigset_t.
    unsafe {
        pthread_sigmask(SET_MASK, &[u64::MAX; 16], &raw mut before);
        let status = pthread_create(&raw mut thread, null(), body, null_mut());
        pthread_sigmask(SET_MASK, &raw const before, null_mut());
        (status == 0).then_some(thread)
    }
}

fn futex(ring: Ring, operation: u64, value: u32) {
    // SAFETY: the word is in a mapping that is never unmapped.
    unsafe { sys::call(arch::FUTEX, [address(ring.control(Control::Asked)), operation, value.into()]) };
}

extern "C-unwind" fn serve(_: *mut c_void) -> *mut c_void {
    const PR_SET_NAME: u64 = 15;
    let Some(ring) = channel::ring() else { return null_mut() };
    // SAFETY: the name is a C string.
    unsafe { sys::call(arch::PRCTL, [PR_SET_NAME, address(c"vramscope".as_ptr())]) };
    channel::send(Message::Listening {});
    let mut outcome = Outcome::Done;
    loop {
        let sequence = ring.control(Control::Asked).load(Acquire);
        if sequence == ring.control(Control::Answered).load(Relaxed) {
            futex(ring, FUTEX_WAIT, sequence as u32);
            continue;
        }
        // A request that came as the last round began was taken up in it, and has the same outcome.
        if ring.control(Control::Requests).swap(0, Relaxed) & Request::Inspect.bit() != 0 {
            outcome = agent::inspect();
        }
        channel::send(Message::Answer { sequence, outcome });
        ring.control(Control::Answered).store(sequence, Release);
    }
}
