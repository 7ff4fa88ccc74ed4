//! The thread that answers requests. It sleeps until it is asked, so a job answers whatever its own threads wait in.

use std::{
    ffi::{c_int, c_void},
    ptr::{null, null_mut},
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use crate::{
    agent, arch, channel, harmless,
    sys::{self, address},
    wire::{Control, Message, Outcome, Request, Ring, Stamp},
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
    fn pthread_detach(thread: usize) -> c_int;
    fn pthread_sigmask(how: c_int, wanted: *const Signals, before: *mut Signals) -> c_int;
}

/// Starts the thread, unless it is running. This is for a job that uses CUDA: the driver has threads of its own by
/// then, so one more changes nothing about what the job may do, such as fork.
pub fn listen() {
    if let Some(ring) =
        channel::ring().filter(|_| channel::local().is_some_and(|local| !local.listening.swap(true, Relaxed)))
    {
        // SAFETY: the thread was started just now, and nothing joins it.
        let started = spawn(serve, address(ring.0)).map(|thread| unsafe { pthread_detach(thread) });
        channel::send(started.map_or(Message::Agent { line: b"trouble thread EAGAIN" }, |_| Message::Listening {}));
    }
}

/// Wakes the thread of a ring that is being closed, and keeps it from going to sleep again.
pub fn rouse(ring: Ring) {
    ring.control(Control::Asked).store(u32::MAX.into(), Release);
    futex(ring, FUTEX_WAKE, 1);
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
            return spawn(once, 0).map(|thread| _ = unsafe { pthread_join(thread, null_mut()) });
        }
        let (sequence, start) = (ring.ask(Request::Inspect), sys::now());
        futex(ring, FUTEX_WAKE, 1);
        let is_unanswered = || ring.control(Control::Answered).load(Acquire) < sequence && channel::ring().is_some();
        while is_unanswered() && sys::now() - start < PATIENCE {
            sys::sleep(200_000);
        }
        Some(())
    });
}

/// With every signal blocked, so that each goes to one of the job's own threads, as it would untraced.
fn spawn(body: Body, argument: u64) -> Option<usize> {
    const SET_MASK: c_int = 2;
    let (mut thread, mut before) = (0, [0; 16]);
    // SAFETY: the arrays have the shape of a sigset_t.
    unsafe {
        pthread_sigmask(SET_MASK, &[u64::MAX; 16], &raw mut before);
        let status = pthread_create(&raw mut thread, null(), body, argument as *mut c_void);
        pthread_sigmask(SET_MASK, &raw const before, null_mut());
        (status == 0).then_some(thread)
    }
}

fn futex(ring: Ring, operation: u64, value: u32) {
    // SAFETY: the word is in a mapping that is never unmapped.
    unsafe { sys::call(arch::FUTEX, [address(ring.control(Control::Asked)), operation, value.into()]) };
}

extern "C-unwind" fn serve(own_ring: *mut c_void) -> *mut c_void {
    const PR_SET_NAME: u64 = 15;
    // After a detach there is no ring, and after the next attach there is another, with a thread of its own.
    let open_ring = || channel::ring().filter(|ring| address(ring.0) == own_ring as u64);
    // SAFETY: the name is a C string.
    unsafe { sys::call(arch::PRCTL, [PR_SET_NAME, address(c"vramscope".as_ptr())]) };
    let mut outcome = Outcome::Done;
    while let Some(ring) = open_ring() {
        let sequence = ring.control(Control::Asked).load(Acquire);
        if open_ring().is_none() {
            break;
        }
        if sequence == ring.control(Control::Answered).load(Relaxed) {
            futex(ring, FUTEX_WAIT, sequence as u32);
            continue;
        }
        // A request that came as the last round began was taken up in it, and has the same outcome.
        let requests = ring.control(Control::Requests).swap(0, Relaxed);
        crate::release::serve(requests);
        if requests & Request::Inspect.bit() != 0 {
            outcome = agent::inspect();
        }
        ring.write(Stamp { time: sys::now(), thread: sys::thread_id() }, Message::Answer { sequence, outcome });
        ring.control(Control::Answered).store(sequence, Release);
    }
    null_mut()
}
