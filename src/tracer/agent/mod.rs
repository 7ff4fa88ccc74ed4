//! Starts the Python agent and gives it its turns: short ones on the job's main thread, and inspections on ours.
//!
//! Nothing here may hold a value with a destructor, or a catch, across a call into Python: a thread
//! that wants the GIL at shutdown is ended by a forced unwind.

mod calls;
mod watched_calls;

use std::{
    ffi::{CStr, c_int, c_void},
    mem,
    ptr::null_mut,
    sync::atomic::{
        AtomicBool, AtomicPtr, AtomicU64,
        Ordering::{Relaxed, SeqCst},
    },
};

use crate::{
    channel, harmless, heap,
    lookup::{self, Cached},
    python_api::{self, Api, Method, Object},
    python_stack, requests, sys,
    wire::{Message, Outcome},
};

const LOADER: &str = concat!(include_str!("loader.py"), "\0");
/// An interpreter with none of these loaded gets no agent.
const WORTH_A_TURN: [&CStr; 5] = [c"torch", c"cupy", c"jax", c"numba.cuda", c"IPython"];
const BETWEEN_TURNS: u64 = 200_000_000;
/// The longest that the job's exit waits for an inspection to leave the interpreter.
const TO_LEAVE: u64 = 5_000_000_000;

/// The namespace of `turns.py`.
static TURNS: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
/// A thread is loading the agent, or the agent cannot be loaded.
static LOADING: AtomicBool = AtomicBool::new(false);
static FAILED: AtomicBool = AtomicBool::new(false);
/// The interpreter is exiting, and the agent takes no more turns.
static STOPPED: AtomicBool = AtomicBool::new(false);
static DUE: AtomicU64 = AtomicU64::new(0);

pub fn driver_changed() {
    if let Some(local) = channel::local() {
        local.driver_changes.fetch_add(1, Relaxed);
        request();
        if python_api::found().is_some() {
            requests::listen();
        }
    }
}

/// Asks for a turn if the last was long enough ago.
pub fn tick(now: u64) {
    if now >= DUE.load(Relaxed) {
        DUE.store(now + BETWEEN_TURNS, Relaxed);
        channel::send(Message::Working {});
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
    let Some(api) = python_api::running().filter(|_| channel::local().is_some()) else { return 0 };
    // An attach may have borrowed another thread than this, the main one.
    harmless(python_stack::announce_after_fork);
    // SAFETY: pending calls run with the GIL.
    unsafe {
        if call(api, c"take_turn") == Outcome::Done && channel::driver_changes() > 0 {
            harmless(heap::report_arenas_when_due);
        }
        // These come of running at all, at the job's limit of depth or memory.
        if matches_any(api, &[c"PyExc_RecursionError", c"PyExc_MemoryError"]) {
            (api.PyErr_Clear)();
        }
        -c_int::from(!(api.PyErr_Occurred)().is_null())
    }
}

/// It may leave an exception set, as `take_turn` does.
///
/// # Safety
/// The caller holds the GIL.
pub unsafe fn count_pools() {
    if let Some(api) = python_api::running().filter(|_| channel::driver_changes() > 0) {
        // SAFETY: the caller's promise.
        unsafe { call(api, c"count_pools") };
    }
}

/// Takes the GIL and has the agent inspect the job. Only for a thread of ours, which has none of the job's
/// thread-local modes, and runs none of its signal handlers.
pub fn inspect() -> Outcome {
    call_on_our_thread(c"inspect")
}

/// As `inspect`, for any function of `turns.py`.
pub fn call_on_our_thread(function: &CStr) -> Outcome {
    let Some(local) = channel::local().filter(|_| python_api::found().is_some()) else { return Outcome::NoPython };
    if python_stack::interpreter().is_none() {
        return Outcome::UnknownPython;
    }
    local.in_python.fetch_add(1, SeqCst);
    // SAFETY: the interpreter is running, and `at_exit` keeps it so until the GIL is released again.
    let outcome = python_api::running().filter(|_| !STOPPED.load(SeqCst)).map_or(Outcome::Exiting, |api| unsafe {
        let state = (api.PyGILState_Ensure)();
        while LOADING.load(Relaxed) && !STOPPED.load(Relaxed) {
            api.without_gil(|| sys::sleep(1_000_000));
        }
        let outcome = call(api, function);
        (api.PyErr_Clear)();
        (api.PyGILState_Release)(state);
        outcome
    });
    local.in_python.fetch_sub(1, SeqCst);
    outcome
}

/// Whether an inspection could find anything. The caller holds the GIL.
unsafe fn has_framework(api: &Api) -> bool {
    // SAFETY: the caller's promise.
    WORTH_A_TURN
        .iter()
        .any(|name| unsafe { !(api.PyDict_GetItemString)((api.PyImport_GetModuleDict)(), name.as_ptr()).is_null() })
}

/// Has the job inspected, and then does `then`. The calling thread may hold the GIL, or not be Python's at all.
pub fn inspect_and(then: impl FnOnce() + Copy) {
    match python_api::running() {
        // SAFETY: this is a thread of Python's, and it holds the GIL between the first call and the last.
        Some(api) if api.this_thread() != 0 => unsafe {
            let state = (api.PyGILState_Ensure)();
            let is_worth_it = has_framework(api);
            api.without_gil(|| {
                is_worth_it.then(requests::inspect_and_wait);
                then();
            });
            (api.PyGILState_Release)(state);
        },
        running => {
            if running.is_some() && channel::driver_changes() > 0 {
                requests::inspect_and_wait();
            }
            then();
        }
    }
}

/// Until no thread of ours is in the interpreter, or waiting to be. The caller does not hold the GIL.
pub fn wait_for_inspections() {
    let start = sys::now();
    while channel::local().is_some_and(|local| local.in_python.load(SeqCst) > 0) && sys::now() - start < TO_LEAVE {
        sys::sleep(500_000);
    }
}

/// What the job holds now is what stayed at the end: next, the interpreter takes its objects apart.
unsafe extern "C-unwind" fn at_exit(_: Object, _: Object) -> Object {
    let Some(api) = python_api::found() else { return null_mut() };
    // SAFETY: Python is the caller.
    unsafe {
        let is_worth_it = channel::driver_changes() > 0 && has_framework(api);
        api.without_gil(|| {
            is_worth_it.then(requests::inspect_and_wait);
            channel::send(Message::Agent { line: b"ending" });
            STOPPED.store(true, SeqCst);
            wait_for_inspections();
        });
        (api.PyBytes_FromStringAndSize)([].as_ptr(), 0)
    }
}

/// # Safety
/// The caller holds the GIL.
unsafe fn register_at_exit(api: &Api) {
    static AT_EXIT: Method = calls::method(c"vramscope", at_exit, calls::NO_ARGUMENTS);
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    if REGISTERED.swap(true, Relaxed) {
        return;
    }
    // SAFETY: the caller's promise; every object is checked for null before it is used.
    unsafe {
        let module = (api.PyImport_ImportModule)(c"atexit".as_ptr());
        let register =
            if module.is_null() { module } else { (api.PyObject_GetAttrString)(module, c"register".as_ptr()) };
        let function = if register.is_null() {
            register
        } else {
            (api.PyCFunction_NewEx)(&raw const AT_EXIT, null_mut(), null_mut())
        };
        REGISTERED.store(!function.is_null() && !api.call_with(register, function).is_null(), Relaxed);
        if matches_any(api, &[c"PyExc_ImportError", c"PyExc_RuntimeError", c"PyExc_AttributeError"]) {
            (api.PyErr_Clear)();
        }
    }
}

/// Calls a function of `turns.py`. It may leave an exception set.
///
/// # Safety
/// The caller holds the GIL.
unsafe fn call(api: &Api, function: &CStr) -> Outcome {
    static ENTER: Cached = Cached::new();
    static LEAVE: Cached = Cached::new();
    // SAFETY: the caller's promise; every object is checked for null before it is used.
    unsafe {
        if STOPPED.load(Relaxed) || (api.PyInterpreterState_Get)() != (api.PyInterpreterState_Main)() {
            return Outcome::Exiting;
        }
        // From 3.11, this keeps debuggers, profilers and coverage tools out of the agent.
        let tracing = |cached: &Cached, name: &CStr| {
            if let Some(address) = cached.get(|| lookup::symbol(sys::RTLD_DEFAULT, name)) {
                mem::transmute::<u64, unsafe extern "C" fn(u64)>(address)(api.this_thread());
            }
        };
        tracing(&ENTER, c"PyThreadState_EnterTracing");
        register_at_exit(api);
        let outcome = if !(api.PyErr_Occurred)().is_null() || !has_framework(api) {
            Outcome::NoPython
        } else if let Some(turns) = loaded(api) {
            let result = (api.PyObject_CallObject)((api.PyDict_GetItemString)(turns, function.as_ptr()), null_mut());
            let succeeded = !result.is_null() && (api.PyLong_AsUnsignedLongLongMask)(result) == 1;
            (api.Py_DecRef)(result);
            if succeeded { Outcome::Done } else { Outcome::Failed }
        } else {
            Outcome::Failed
        };
        tracing(&LEAVE, c"PyThreadState_LeaveTracing");
        outcome
    }
}

/// # Safety
/// The caller holds the GIL.
unsafe fn matches_any(api: &Api, classes: &[&CStr]) -> bool {
    // SAFETY: the caller's promise; each symbol is a pointer to a class.
    unsafe {
        let matches = |name: &&CStr| {
            lookup::symbol(sys::RTLD_DEFAULT, name)
                .is_some_and(|class| (api.PyErr_ExceptionMatches)(*(class as *const Object)) != 0)
        };
        !(api.PyErr_Occurred)().is_null() && classes.iter().any(matches)
    }
}

/// The namespace of `turns.py`, which is loaded at the first call.
///
/// # Safety
/// The caller holds the GIL.
unsafe fn loaded(api: &Api) -> Option<Object> {
    /// What a fault in the agent raises, or an audit hook that forbids it. Anything else is a signal handler's.
    const OURS: [&CStr; 6] = [
        c"PyExc_RuntimeError",
        c"PyExc_SyntaxError",
        c"PyExc_ImportError",
        c"PyExc_NameError",
        c"PyExc_AttributeError",
        c"PyExc_TypeError",
    ];
    if TURNS.load(Relaxed).is_null() && !FAILED.load(Relaxed) && !LOADING.swap(true, Relaxed) {
        // SAFETY: the caller's promise.
        unsafe {
            TURNS.store(run_loader(api), Relaxed);
            let is_passing = matches_any(api, &[c"PyExc_RecursionError"]);
            if let Some(class) = OURS.iter().find(|class| !is_passing && matches_any(api, &[class])) {
                (api.PyErr_Clear)();
                FAILED.store(true, Relaxed);
                harmless(|| {
                    channel::send(Message::Agent {
                        line: &[b"trouble start ", &class.to_bytes()["PyExc_".len()..]].concat(),
                    })
                });
            }
        }
        LOADING.store(false, Relaxed);
    }
    Some(TURNS.load(Relaxed)).filter(|turns| !turns.is_null())
}

/// Null, with an exception set, if it fails.
///
/// # Safety
/// The caller holds the GIL.
unsafe fn run_loader(api: &Api) -> Object {
    const FILE_INPUT: c_int = 257;
    // SAFETY: the caller's promise; every object is checked for null before it is used.
    unsafe {
        let code = (api.Py_CompileStringExFlags)(
            LOADER.as_ptr().cast(),
            c"<vramscope agent>".as_ptr(),
            FILE_INPUT,
            null_mut(),
            2,
        );
        let namespace = if code.is_null() { code } else { (api.PyDict_New)() };
        if namespace.is_null()
            || (api.PyDict_SetItemString)(namespace, c"__builtins__".as_ptr(), (api.PyEval_GetBuiltins)()) != 0
        {
            return null_mut();
        }
        for method in &calls::METHODS {
            let function = (api.PyCFunction_NewEx)(method, null_mut(), null_mut());
            if function.is_null() || (api.PyDict_SetItemString)(namespace, method.name, function) != 0 {
                return null_mut();
            }
        }
        if (api.PyEval_EvalCode)(code, namespace, namespace).is_null() {
            return null_mut();
        }
        api.call_with((api.PyDict_GetItemString)(namespace, c"start".as_ptr()), namespace)
    }
}
