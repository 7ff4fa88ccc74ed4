//! Carries out the requests of `vramscope release`, on the request thread. Each is one fixed call that frees only what
//! the job can no longer use. The frameworks' calls are in `release.py`.

use std::{
    cell::RefCell,
    ptr::null_mut,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{garbage, interpreter};
use crate::{
    channel,
    patch::capturers,
    process::{captures, devices, heap},
    python::api::{Api, Object},
    sys::{abi, address, catch_panic_keep_errno, lookup},
    wire::{Message, Obstacle, Outcome, Request},
};

/// Each with its name in `release.py`. The two trims are done here, that of the driver's pools after the agent's check.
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

/// The request that the calling thread is carrying out, and what has been found on the way.
#[derive(Default)]
struct Current {
    name: &'static str,
    capturing: bool,
    pytorch_graph: bool,
    no_older_graph: bool,
    /// With the name of what is in the way.
    obstacle: Option<(Obstacle, String)>,
}

thread_local!(static CURRENT: RefCell<Current> = RefCell::default());
/// Whether the tracer has been there from the start, and so has seen every capture.
static WAS_PRELOADED: AtomicBool = AtomicBool::new(false);

/// Answers each request of a release among these bits.
pub fn serve(requests: u64) {
    for (request, name) in REQUESTS.into_iter().filter(|(request, _)| requests & request.bit() != 0) {
        CURRENT.set(Current { name, ..Current::default() });
        // This asks the loader, whose lock must not be waited for with the GIL.
        WAS_PRELOADED.store(was_preloaded(), Relaxed);
        let outcome = if request == Request::TrimHeap { trim_heap() } else { between_captures(request) };
        if matches!(request, Request::CheckRelease | Request::TrimHeap) {
            catch_panic_keep_errno(heap::report_arenas);
        }
        if request == Request::CheckRelease && !WAS_PRELOADED.load(Relaxed) {
            catch_panic_keep_errno(|| {
                capturers::find(&captures::entry_points()).map(|name| note_obstacle(Obstacle::Capturer, &name))
            });
        }
        let other_graph = may_have_any_graph();
        let Current { capturing, pytorch_graph, obstacle, .. } = CURRENT.take();
        let (obstacle, subject) = obstacle.unwrap_or((Obstacle::None, String::new()));
        let subject = subject.as_bytes();
        channel::send(Message::Released { request, outcome, capturing, pytorch_graph, other_graph, obstacle, subject });
    }
}

fn note_obstacle(obstacle: Obstacle, subject: &str) {
    CURRENT.with_borrow_mut(|current| current.obstacle = Some((obstacle, subject.into())));
}

/// # Safety
/// This is the request thread, and it holds the GIL. `function` is `gc.collect`.
pub unsafe fn collect_garbage(api: &Api, function: Object) {
    // SAFETY: the caller's promise.
    if unsafe { garbage::collect(api, function, |hazard| note_obstacle(Obstacle::Finaliser, hazard)) } {
        CURRENT.with_borrow_mut(|current| current.obstacle = None);
    } else if captures::is_under_way() {
        note_found("capture");
    }
}

fn trim_heap() -> Outcome {
    // SAFETY: it may be called at any time, and returns only pages that are free.
    unsafe { abi::malloc_trim(0) };
    Outcome::Done
}

fn between_captures(request: Request) -> Outcome {
    captures::hold_back(true);
    let mut outcome = Outcome::Done;
    if captures::is_under_way() {
        note_found("capture");
    } else {
        catch_panic_keep_errno(spare_unseen_captures);
        outcome = interpreter::call(c"release", null_mut());
    }
    // The driver's pools need no framework.
    if outcome == Outcome::NoPython {
        outcome = Outcome::Done;
    }
    if request == Request::TrimDriverPools && outcome == Outcome::Done && !CURRENT.with_borrow(|it| it.capturing) {
        catch_panic_keep_errno(trim_driver_pools);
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
    unsafe { devices::call_driver(c"cuThreadExchangeStreamCaptureMode", [address(&raw mut mode), 0, 0, 0]) };
}

fn trim_driver_pools() {
    let (active, mut pool) = (devices::with_primary_context(), 0u64);
    for device in (0..u128::BITS).filter(|ordinal| active >> ordinal & 1 != 0) {
        for query in [c"cuDeviceGetDefaultMemPool", c"cuDeviceGetMemPool"] {
            // SAFETY: the first call writes one handle, and the second takes it.
            unsafe {
                devices::call_driver(query, [address(&raw mut pool), device.into(), 0, 0])
                    .and_then(|()| devices::call_driver(c"cuMemPoolTrimTo", [pool, 0, 0, 0]));
            }
        }
    }
}

fn was_preloaded() -> bool {
    let ours = lookup::object_at(was_preloaded as *const () as u64);
    lookup::symbol(abi::RTLD_DEFAULT, c"ioctl").is_some_and(|first| lookup::object_at(first) == ours)
}

fn may_have_any_graph() -> bool {
    captures::any_has_begun() || !WAS_PRELOADED.load(Relaxed) && !CURRENT.with_borrow(|it| it.no_older_graph)
}

/// For the agent: see `release_fact` in `native.pyi`.
pub fn fact(name: &str) -> Option<Vec<u8>> {
    let holds = match name {
        "request" => return Some(CURRENT.with_borrow(|current| current.name.into())),
        "capturing" => captures::is_under_way(),
        "preloaded" => WAS_PRELOADED.load(Relaxed),
        "graphs" => may_have_any_graph(),
        _ => false,
    };
    holds.then(|| "yes".into())
}

/// For the agent: see `release_found` in `native.pyi`.
pub fn note_found(what: &str) {
    match what.strip_prefix("capturer ") {
        Some(name) => note_obstacle(Obstacle::Capturer, name),
        None => CURRENT.with_borrow_mut(|current| match what {
            "capture" => current.capturing = true,
            "graph" => current.pytorch_graph = true,
            _ => current.no_older_graph = true,
        }),
    }
}
