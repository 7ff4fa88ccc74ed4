//! Starts the Python agent and gives it its turns, on the job's own threads.
//!
//! Nothing here may hold a value with a destructor, or a catch, across a call into Python: a thread
//! that wants the GIL at shutdown is ended by a forced unwind.

use std::{
    ffi::{CStr, c_int},
    mem,
    ptr::null_mut,
    sync::atomic::{AtomicPtr, AtomicU64, Ordering::Relaxed},
};

use crate::{
    agent_calls::{METHODS, STOPPED},
    channel, harmless, heap,
    lookup::{self, Cached},
    python_api::{self, Api, Object},
    sys,
};

/// One namespace, in this order. Each file stands alone for the linters; their imports of each other are cut.
const SOURCES: [&str; 4] = [
    include_str!("agent/link.py"),
    include_str!("agent/roles.py"),
    include_str!("agent/pools.py"),
    include_str!("agent/turns.py"),
];
const FILE_NAME: &CStr = c"<vramscope agent>";
/// An interpreter with none of these loaded is left alone.
const WORTH_A_TURN: [&CStr; 4] = [c"torch", c"cupy", c"jax", c"IPython"];
const BETWEEN_TURNS: u64 = 200_000_000;

static NAMESPACE: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(null_mut());
static DUE: AtomicU64 = AtomicU64::new(0);

pub fn driver_changed() {
    if let Some(local) = channel::local() {
        local.driver_changes.fetch_add(1, Relaxed);
        request();
    }
}

/// Asks for a turn if the last was long enough ago.
pub fn tick(now: u64) {
    if now >= DUE.load(Relaxed) {
        DUE.store(now + BETWEEN_TURNS, Relaxed);
        request();
    }
}

/// As `tick`, for a caller that has no other use for the time, and comes in bursts.
pub fn tick_if_due() {
    let now = sys::roughly_now();
    if now >= DUE.load(Relaxed) {
        harmless(|| tick(now));
    }
}

/// Asks the main thread to give the agent a turn between two of its instructions.
#[cold]
pub fn request() {
    let (Some(api), Some(local), Some(_)) = (python_api::running(), channel::local(), channel::ring()) else { return };
    if !STOPPED.load(Relaxed) && !local.agent_queued.swap(true, Relaxed) {
        // SAFETY: the interpreter is running, and this call needs no GIL.
        let queued = unsafe { (api.Py_AddPendingCall)(take_turn, null_mut()) } == 0;
        local.agent_queued.fetch_and(queued, Relaxed);
    }
}

/// Returning -1 delivers the exception, which can only be the job's own: Ctrl-C, or what its signal handler raised.
unsafe extern "C-unwind" fn take_turn(_: Object) -> c_int {
    channel::local().inspect(|local| local.agent_queued.store(false, Relaxed));
    // SAFETY: pending calls run with the GIL.
    python_api::running().map_or(0, |api| unsafe { call(api, c"take_turn") })
}

/// Runs the agent on the calling thread, if that is one of Python's.
pub fn run_for_mark() {
    unsafe extern "C-unwind" fn raise(error: Object) -> c_int {
        let Some(api) = python_api::running() else { return 0 };
        // SAFETY: this is the box made below, and pending calls run with the GIL.
        unsafe {
            let [kind, value, traceback] = *Box::from_raw(error.cast::<[Object; 3]>());
            (api.PyErr_Restore)(kind, value, traceback);
        }
        -1
    }
    let Some(api) = python_api::running().filter(|api| api.this_thread() != 0) else { return };
    // SAFETY: the GIL is held between these two calls.
    unsafe {
        let state = (api.PyGILState_Ensure)();
        if (api.PyErr_Occurred)().is_null() && call(api, c"before_mark") != 0 {
            // A C function has no way to raise, so the exception waits for the caller's next instruction.
            let [mut kind, mut value, mut traceback] = [null_mut(); 3];
            (api.PyErr_Fetch)(&raw mut kind, &raw mut value, &raw mut traceback);
            (api.Py_AddPendingCall)(raise, Box::into_raw(Box::new([kind, value, traceback])).cast());
        }
        (api.PyGILState_Release)(state);
    }
}

/// # Safety
/// The caller holds the GIL.
unsafe fn call(api: &Api, function: &CStr) -> c_int {
    static ENTER: Cached = Cached::new();
    static LEAVE: Cached = Cached::new();
    // SAFETY: the caller's promise; every object is checked for null before it is used.
    unsafe {
        let loaded =
            |name: &&CStr| !(api.PyDict_GetItemString)((api.PyImport_GetModuleDict)(), name.as_ptr()).is_null();
        let in_main_interpreter = (api.PyInterpreterState_Get)() == (api.PyInterpreterState_Main)();
        if STOPPED.load(Relaxed) || !in_main_interpreter || !WORTH_A_TURN.iter().any(loaded) {
            return 0;
        }
        // From 3.11, this keeps debuggers, profilers and coverage tools out of the agent.
        let tracing = |cached: &Cached, name: &CStr| {
            if let Some(address) = cached.get(|| lookup::symbol(sys::RTLD_DEFAULT, name)) {
                mem::transmute::<u64, unsafe extern "C" fn(u64)>(address)(api.this_thread());
            }
        };
        tracing(&ENTER, c"PyThreadState_EnterTracing");
        let mut result = null_mut();
        if !NAMESPACE.load(Relaxed).is_null() || start(api) {
            let function = (api.PyDict_GetItemString)(NAMESPACE.load(Relaxed), function.as_ptr());
            result = (api.PyObject_CallObject)(function, null_mut());
        }
        tracing(&LEAVE, c"PyThreadState_LeaveTracing");
        if !result.is_null() {
            (api.Py_DecRef)(result);
            if channel::driver_changes() > 0 {
                harmless(heap::report_arenas_when_due);
            }
            return 0;
        }
        // These come of running at all, at the job's limit of depth or memory, or under an audit hook that forbids it.
        let ours = [c"PyExc_RuntimeError", c"PyExc_MemoryError", c"PyExc_SyntaxError", c"PyExc_ImportError"];
        let ours = if NAMESPACE.load(Relaxed).is_null() { &ours[..] } else { &[c"PyExc_RecursionError", ours[1]] };
        let matches = |name: &&CStr| {
            let class = lookup::symbol(sys::RTLD_DEFAULT, name);
            class.is_some_and(|class| (api.PyErr_ExceptionMatches)(*(class as *const Object)) != 0)
        };
        if ours.iter().any(matches) {
            (api.PyErr_Clear)();
        }
        -c_int::from(!(api.PyErr_Occurred)().is_null())
    }
}

/// # Safety
/// The caller holds the GIL.
unsafe fn start(api: &Api) -> bool {
    const FILE_INPUT: c_int = 257;
    let lines = SOURCES.iter().flat_map(|source| source.lines());
    let kept = lines.filter(|line| !line.starts_with("from .") && !line.starts_with("from __future__"));
    let source = kept.fold(String::new(), |source, line| source + line + "\n") + "\0";
    // SAFETY: the caller's promise; every object is checked for null before it is used.
    unsafe {
        // The flag of `from __future__ import annotations`, without the import; and the grammar of 3.9.
        let mut flags: [c_int; 2] = [0x100_0000, 9];
        let code = (api.Py_CompileStringExFlags)(
            source.as_ptr().cast(),
            FILE_NAME.as_ptr(),
            FILE_INPUT,
            (&raw mut flags).cast(),
            2,
        );
        drop(source);
        let namespace = if code.is_null() { null_mut() } else { (api.PyDict_New)() };
        if namespace.is_null() {
            return false;
        }
        (api.PyDict_SetItemString)(namespace, c"__builtins__".as_ptr(), (api.PyEval_GetBuiltins)());
        for method in &METHODS {
            let function = (api.PyCFunction_NewEx)(method, null_mut(), null_mut());
            if function.is_null() || (api.PyDict_SetItemString)(namespace, method.name, function) != 0 {
                return false;
            }
        }
        let started = !(api.PyEval_EvalCode)(code, namespace, namespace).is_null();
        if started {
            NAMESPACE.store(namespace, Relaxed);
        }
        started
    }
}
