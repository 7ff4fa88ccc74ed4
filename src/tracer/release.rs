//! Carries out the requests of `vramscope release`, on the request thread. Each is one fixed call that frees only what
//! the job can no longer use. The frameworks' calls are in `agent/release.py`.

use std::{
    cell::Cell,
    ffi::c_int,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{
    agent, captures, channel, harmless, heap,
    inventory::call_driver,
    lookup,
    sys::{self, address},
    wire::{Message, Outcome, Request},
};

/// Each with its name in `agent/release.py`.
const REQUESTS: [(Request, &str); 8] = [
    (Request::CheckRelease, "check"),
    (Request::CollectGarbage, "garbage"),
    (Request::CollectShared, "shared"),
    (Request::EmptyPyTorch, "pytorch"),
    (Request::EmptyCuPy, "cupy"),
    (Request::TrimDriverPools, "check"),
    (Request::EmptyPinned, "pinned"),
    (Request::TrimHeap, ""),
];

thread_local!(static CURRENT: Cell<&'static str> = const { Cell::new("") });
/// What the agent has found during the current request.
static FOUND_CAPTURE: AtomicBool = AtomicBool::new(false);
static FOUND_GRAPH: AtomicBool = AtomicBool::new(false);
static FOUND_NO_OLDER_GRAPH: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    fn malloc_trim(pad: usize) -> c_int;
}

/// Answers each request of a release among these bits.
pub fn serve(requests: u64) {
    for (request, name) in REQUESTS.into_iter().filter(|(request, _)| requests & request.bit() != 0) {
        FOUND_CAPTURE.store(false, Relaxed);
        FOUND_GRAPH.store(false, Relaxed);
        FOUND_NO_OLDER_GRAPH.store(false, Relaxed);
        CURRENT.set(name);
        let outcome = if request == Request::TrimHeap { trim_heap() } else { between_captures(request) };
        if matches!(request, Request::CheckRelease | Request::TrimHeap) {
            harmless(heap::report_arenas);
        }
        let (capturing, pytorch_graph) = (FOUND_CAPTURE.load(Relaxed), FOUND_GRAPH.load(Relaxed));
        let other_graph = may_have_any_graph();
        channel::send(Message::Released { request, outcome, capturing, pytorch_graph, other_graph });
    }
}

fn trim_heap() -> Outcome {
    // SAFETY: it may be called at any time, and returns only pages that are free.
    unsafe { malloc_trim(0) };
    Outcome::Done
}

fn between_captures(request: Request) -> Outcome {
    captures::hold_back(true);
    let mut outcome = Outcome::Done;
    if captures::is_under_way() {
        FOUND_CAPTURE.store(true, Relaxed);
    } else {
        harmless(spare_unseen_captures);
        outcome = agent::call_on_our_thread(c"release");
    }
    // The driver's pools need no framework.
    if outcome == Outcome::NoPython {
        outcome = Outcome::Done;
    }
    if request == Request::TrimDriverPools && outcome == Outcome::Done && !FOUND_CAPTURE.load(Relaxed) {
        harmless(trim_driver_pools);
    }
    captures::hold_back(false);
    outcome
}

/// Native code may have begun a capture before an attach, where nothing can find it. In the relaxed mode, this thread's
/// frees do not make such a capture fail.
fn spare_unseen_captures() {
    const RELAXED: u32 = 2;
    let mut mode = RELAXED;
    // SAFETY: it reads and writes one mode.
    unsafe { call_driver(c"cuThreadExchangeStreamCaptureMode", [address(&raw mut mode), 0, 0, 0]) };
}

fn trim_driver_pools() {
    let (mut count, mut flags, mut is_active, mut pool) = (0u32, 0u32, 0u32, 0u64);
    // SAFETY: each call writes one value of the type that it is given the address of.
    unsafe {
        call_driver(c"cuDeviceGetCount", [address(&raw mut count), 0, 0, 0]);
        for device in 0..u64::from(count) {
            let state = [device, address(&raw mut flags), address(&raw mut is_active), 0];
            if call_driver(c"cuDevicePrimaryCtxGetState", state).is_some() && is_active != 0 {
                for query in [c"cuDeviceGetDefaultMemPool", c"cuDeviceGetMemPool"] {
                    call_driver(query, [address(&raw mut pool), device, 0, 0])
                        .and_then(|()| call_driver(c"cuMemPoolTrimTo", [pool, 0, 0, 0]));
                }
            }
        }
    }
}

/// Whether the tracer has been there from the start, and so has seen every capture.
fn was_preloaded() -> bool {
    let ours = lookup::object_at(was_preloaded as *const () as u64);
    lookup::symbol(sys::RTLD_DEFAULT, c"ioctl").is_some_and(|first| lookup::object_at(first) == ours)
}

fn may_have_any_graph() -> bool {
    captures::any_has_begun() || !was_preloaded() && !FOUND_NO_OLDER_GRAPH.load(Relaxed)
}

/// For the agent: see `release_fact` in `native.pyi`.
pub fn fact(name: &str) -> Option<Vec<u8>> {
    let holds = match name {
        "request" => return Some(CURRENT.get().into()),
        "capturing" => captures::is_under_way(),
        "preloaded" => was_preloaded(),
        "graphs" => may_have_any_graph(),
        _ => false,
    };
    holds.then(|| "yes".into())
}

/// For the agent: see `release_found` in `native.pyi`.
pub fn note_found(name: &str) {
    let found = match name {
        "capture" => &FOUND_CAPTURE,
        "graph" => &FOUND_GRAPH,
        _ => &FOUND_NO_OLDER_GRAPH,
    };
    found.store(true, Relaxed);
}
