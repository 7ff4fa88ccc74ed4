//! The agent: Python code that the tracer runs inside the job, for what only the frameworks' own objects can tell.
//!
//! It runs on a thread of ours (`interpreter`): on the one that answers requests, or on a short-lived one that a
//! thread of the job's waits for (`handoff`). `polling` decides when the job's main thread does that, and `calls` has
//! the functions that the agent can call in turn. `gc_pause`, `garbage` and `locks` keep it from harming the job.
//!
//! Only `count_pools`, and the hooks that the agent puts into the job's frameworks, run on the job's own threads.

mod calls;
mod exceptions;
mod garbage;
mod gc_pause;
mod handoff;
mod interpreter;
mod locks;
mod polling;
mod release;
mod requests;
mod watched_calls;

use std::{ptr::null_mut, sync::atomic::Ordering::Relaxed};

pub use self::{
    exceptions::{note_refusal, send as send_exception},
    polling::{notice_requests, request as request_poll, tick, tick_if_due, wake, watch_for_exit},
    requests::BRIEF_THREAD,
};
use crate::{
    channel,
    process::heap,
    python::{
        api::{self, Method, Object},
        stack,
    },
    wire::Message,
};

/// A job with no CUDA is inspected at its exit only if its heap is this large. A script may run thousands of Pythons.
const HEAP_WORTH_NAMES: u64 = 128 << 20;

/// Must be called once, when the tracer is loaded.
pub fn set_up() {
    static AT_EXIT: Method = calls::method(c"vramscope", at_exit, calls::NO_ARGUMENTS);
    _ = interpreter::BINDINGS.set(interpreter::Bindings { functions: &calls::METHODS, at_exit: &AT_EXIT });
}

pub fn driver_changed() {
    if let Some(local) = channel::local() {
        local.driver_changes.fetch_add(1, Relaxed);
        polling::request();
        if api::found().is_some() {
            requests::listen();
        }
    }
}

/// Has the agent read the counters of CuPy's and JAX's pools, on the calling thread. It may leave an exception set.
///
/// # Safety
/// The caller holds the GIL.
pub unsafe fn count_pools() {
    // SAFETY: the caller's promise.
    unsafe {
        let api = interpreter::usable().filter(|api| channel::driver_changes() > 0 && api.is_in_main_interpreter());
        if let Some(api) = api.filter(|api| interpreter::is_wanted(api)) {
            if !interpreter::is_loaded() {
                api.without_gil(|| handoff::call_and_wait(c"poll", null_mut()));
            }
            interpreter::call_loaded(api, c"count_pools", null_mut());
        }
    }
}

/// Has the job inspected, and then does `then`. The calling thread may hold the GIL, or not be Python's at all.
pub fn inspect_and(then: impl FnOnce() + Copy) {
    match api::running() {
        // SAFETY: this is a thread of Python's, and it holds the GIL between the first call and the last.
        Some(api) if api.this_thread() != 0 => unsafe {
            let state = (api.PyGILState_Ensure)();
            api.without_gil(|| {
                interpreter::usable().inspect(|_| requests::inspect_and_wait());
                then();
            });
            (api.PyGILState_Release)(state);
        },
        running => {
            running.inspect(|_| requests::inspect_and_wait());
            then();
        }
    }
}

/// Takes the agent's hooks out of the job's Python, and then does `then`. The caller must not hold the GIL.
pub fn detach_and(then: impl FnOnce()) {
    interpreter::set_detaching(true);
    interpreter::wait_until_left();
    if interpreter::is_loaded() {
        handoff::call_and_wait(interpreter::DETACH, null_mut());
    }
    then();
    interpreter::set_detaching(false);
}

/// Forgets the threads of ours that the parent had, and whatever they were in the middle of.
pub fn after_fork_in_child() {
    garbage::after_fork_in_child();
    handoff::after_fork_in_child();
    interpreter::after_fork_in_child();
    locks::after_fork_in_child();
}

/// What the job holds now is what stayed at the end: next, the interpreter takes its objects apart.
unsafe extern "C-unwind" fn at_exit(_: Object, _: Object) -> Object {
    let Some(api) = api::found() else { return null_mut() };
    // SAFETY: Python is the caller.
    unsafe {
        let is_wanted = channel::driver_changes() > 0 && interpreter::is_wanted(api)
            || heap::anonymous_bytes() >= Some(HEAP_WORTH_NAMES);
        api.without_gil(|| {
            is_wanted.then(requests::inspect_and_wait);
            channel::send(Message::Agent { line: b"ending" });
            stack::stop_peeking();
            interpreter::stop_for_exit();
        });
        api.new_bytes(&[])
    }
}
