//! The calling thread's Python stack, as one id. Each new stack and frame is described to the collector once.

use std::{
    cell::Cell,
    sync::{
        Mutex,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
};

use super::{
    discovery::{interpreter, own_thread},
    modules::{self, Chain},
};
use crate::{
    channel,
    cpython::{Frame, Interpreter, LineCache, MOST_FRAMES, Memory, fold},
    sys::{
        self,
        memory::{Checked, Own, OwnFrames},
        thread,
    },
    wire::Message,
};

/// The state of the Python thread that allocated last, and a count of such allocations.
static LAST_THREAD: AtomicU64 = AtomicU64::new(0);
static CAPTURES: AtomicU64 = AtomicU64::new(1);

/// An import of a large package goes deeper than `MOST_FRAMES`, and the user's line is the outermost.
const MOST_PEEKED: usize = 750;

/// How many threads are reading their frames from inside `malloc`, and whether no more may.
static PEEKING: AtomicU64 = AtomicU64::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// As `capture`, inside `malloc`. It describes nothing, and says nothing of modules.
pub fn peek() -> u64 {
    let mut id = 0;
    while_peeking(|python, memory, thread| {
        python.walk_up_to(MOST_PEEKED, memory, thread, |frame| id = fold(id, frame.id))
    });
    id
}

/// The ids of those frames, once they have been described. It keeps none of what it allocates.
pub fn peek_at_frames() -> Option<Vec<u64>> {
    let mut ids = Vec::new();
    let whole = while_peeking(|python, memory, thread| describe_frames(python, memory, thread, &mut ids, true));
    whole.unwrap_or(true).then_some(ids)
}

fn while_peeking<T>(read: impl FnOnce(&Interpreter, &Own, u64) -> T) -> Option<T> {
    PEEKING.fetch_add(1, SeqCst);
    let own = (!IS_EXITING.load(SeqCst)).then(own_thread).flatten();
    (own.map(|(python, memory, thread)| read(python, &memory, thread)), PEEKING.fetch_sub(1, SeqCst)).0
}

/// An interpreter that exits frees the frames of its daemon threads, though those may still be running native code.
pub fn stop_peeking() {
    IS_EXITING.store(true, SeqCst);
    thread::yield_while(1_000_000_000, || PEEKING.load(SeqCst) != 0);
}

pub fn after_fork_in_child() {
    PEEKING.store(0, Relaxed);
}

/// Zero where there is no Python stack.
pub fn capture() -> u64 {
    capture_with_modules().0
}

/// The ids of the stack, and of the modules that are running in it.
pub fn capture_with_modules() -> (u64, u64) {
    let Some((thread, stack, modules)) = own_stack(0) else { return (0, 0) };
    LAST_THREAD.store(thread, Relaxed);
    CAPTURES.store(CAPTURES.load(Relaxed) + 1, Relaxed);
    modules::note_inside(thread, modules);
    (stack, modules)
}

/// Autograd's threads work for the thread that waits in `backward()`. They have frames of their own, which go inside
/// that one's, only in a hook, a function written in Python, or a checkpointed part that is run again.
pub fn capture_for_backward() -> (u64, u64) {
    thread_local!(static CALLER: Cell<(u64, u64)> = const { Cell::new((0, 0)) });
    let captures = CAPTURES.load(Relaxed);
    if CALLER.get().0 != captures {
        CALLER.set((captures, callers_stack().unwrap_or(0)));
    }
    let caller = CALLER.get().1;
    own_stack(caller).map_or((caller, 0), |(_, stack, modules)| (stack, modules))
}

/// The calling thread's state, and the ids of its stack and its modules. `outer` is the id of the caller's stack, or 0.
#[inline]
fn own_stack(outer: u64) -> Option<(u64, u64, u64)> {
    let (python, memory, thread) = own_thread()?;
    let walk = || own_ids(python, &memory, thread, outer).filter(|&(id, _)| id != outer);
    let (id, mut chain) = walk()?;
    if !channel::has_seen(id) {
        let describe = || {
            let mut frames = Vec::with_capacity(MOST_FRAMES);
            describe_frames(python, &memory, thread, &mut frames, false)
                && (outer == 0 || describe_callers_frames(python, &mut frames))
                && channel::send(Message::Stack { id, frames: &frames })
        };
        channel::once(id, describe).then_some(())?;
        // Describing it may be what has shown which frames are calls of modules.
        chain = walk()?.1;
    }
    Some((thread, id, chain.id(python, &memory, thread)))
}

/// This is most of what a block costs.
#[inline(never)]
fn own_ids(python: &Interpreter, memory: &Own, thread: u64, outer: u64) -> Option<(u64, Chain)> {
    python.specialised(
        #[inline(always)]
        |python| {
            let (mut id, mut chain) = (outer, Chain::new());
            python.walk(&OwnFrames::of(memory), thread, |frame| {
                id = fold(id, frame.id);
                chain.add(python, memory, frame);
            })?;
            Some((id, chain))
        },
    )
}

fn callers_stack() -> Option<u64> {
    let (python, mut id) = (interpreter()?, 0);
    python.walk(&Checked(sys::process_id()), LAST_THREAD.load(Relaxed), |frame| id = fold(id, frame.id))?;
    let describe = || {
        let mut frames = Vec::with_capacity(MOST_FRAMES);
        describe_callers_frames(&python, &mut frames) && channel::send(Message::Stack { id, frames: &frames })
    };
    (id != 0 && channel::once(id, describe)).then_some(id)
}

fn describe_callers_frames(python: &Interpreter, ids: &mut Vec<u64>) -> bool {
    describe_frames(python, &Checked(sys::process_id()), LAST_THREAD.load(Relaxed), ids, false)
}

/// Adds the ids of a thread's frames, up to the most that a stack has. Returns whether the collector knows them all.
#[cold]
fn describe_frames(
    python: &Interpreter,
    memory: &impl Memory,
    thread: u64,
    ids: &mut Vec<u64>,
    is_peeking: bool,
) -> bool {
    static LINES: Mutex<LineCache> = Mutex::new(LineCache::new());
    let describe = |frame: Frame| {
        // The lock is never waited for. While another thread has it, this one does without the cache.
        let mut cache = (!is_peeking).then(|| LINES.try_lock().ok()).flatten();
        let source = python.source(memory, frame, cache.as_deref_mut().unwrap_or(&mut LineCache::new()));
        source.is_some_and(|source| {
            modules::recognize(frame, &source);
            let text = format!("{}\0{}", source.file, source.function);
            channel::send_from_allocator(Message::Frame { id: frame.id, line: source.line, place: text.as_bytes() })
        })
    };
    let mut whole = true;
    let most = if is_peeking { MOST_PEEKED } else { MOST_FRAMES - ids.len() };
    python.walk_up_to(most, memory, thread, |frame| {
        whole &= channel::once(frame.id, || describe(frame));
        ids.push(frame.id);
    });
    whole
}
