//! The functions that the tracer gives the agent to call. `agent/link.py` declares them.

use std::{
    ffi::{CStr, c_int},
    ptr::{self, null_mut},
    slice,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{
    channel, harmless, mark,
    python_api::{self, Method, Object},
    wire::{Control, Message},
};

/// The interpreter is exiting, and the agent takes no more turns.
pub static STOPPED: AtomicBool = AtomicBool::new(false);

pub static METHODS: [Method; 4] = [
    method(c"_send", send, ONE_ARGUMENT),
    method(c"_mark", drop_mark, ONE_ARGUMENT),
    method(c"_status", status, NO_ARGUMENTS),
    method(c"_stop", stop, NO_ARGUMENTS),
];

const NO_ARGUMENTS: c_int = 4;
const ONE_ARGUMENT: c_int = 8;

const fn method(
    name: &'static CStr,
    function: unsafe extern "C-unwind" fn(Object, Object) -> Object,
    flags: c_int,
) -> Method {
    Method { name: name.as_ptr(), function, flags, doc: ptr::null() }
}

/// Runs a function for the agent: its argument, if any, is `bytes`, and its result an `int`.
///
/// # Safety
/// Python is the caller.
unsafe fn serve(argument: Object, work: impl FnOnce(&[u8]) -> u64) -> Object {
    let Some(api) = python_api::found() else { return null_mut() };
    let (mut start, mut length) = (ptr::dangling(), 0);
    // SAFETY: the GIL is held, and the bytes outlive this call.
    unsafe {
        if !argument.is_null() && (api.PyBytes_AsStringAndSize)(argument, &raw mut start, &raw mut length) != 0 {
            return null_mut();
        }
        (api.PyLong_FromUnsignedLongLong)(harmless(|| work(slice::from_raw_parts(start, length))).unwrap_or(0))
    }
}

unsafe extern "C-unwind" fn send(_: Object, message: Object) -> Object {
    // SAFETY: Python is the caller.
    unsafe { serve(message, |line| channel::send(Message::Agent { line }).into()) }
}

unsafe extern "C-unwind" fn drop_mark(_: Object, name: Object) -> Object {
    // SAFETY: Python is the caller.
    unsafe { serve(name, |name| mark::drop_and_wait(name).into()) }
}

/// Twice the count of the driver's changes, plus one if the collector wants the pool's blocks listed.
unsafe extern "C-unwind" fn status(_: Object, nothing: Object) -> Object {
    let wanted = || channel::ring().map_or(0, |ring| ring.control(Control::Resynchronise).swap(0, Relaxed));
    // SAFETY: Python is the caller.
    unsafe { serve(nothing, |_| channel::driver_changes() * 2 + wanted().min(1)) }
}

unsafe extern "C-unwind" fn stop(_: Object, nothing: Object) -> Object {
    // SAFETY: Python is the caller.
    unsafe { serve(nothing, |_| STOPPED.swap(true, Relaxed).into()) }
}
