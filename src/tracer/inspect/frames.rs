//! The functions that each thread is in, with their local variables. They stand still while we hold the GIL.

use std::iter;

use super::{objects::Python, pages::Pages};
use crate::cpython::{Frame as Position, Memory};

const MOST_FRAMES: usize = 10_000;

struct Layout {
    /// In a thread's state.
    identity: u64,
    handled: u64,
    /// In a frame.
    globals: u64,
    /// In a generator or a coroutine: its frame, or up to 3.10 the pointer to that.
    embedded: u64,
    /// In a code object.
    stack_size: u64,
}

fn layout(minor: u64) -> Layout {
    let v13 = Layout { identity: 152, handled: 120, globals: 24, embedded: 72, stack_size: 64 };
    match minor {
        9 | 10 => Layout { identity: 176, handled: 144, globals: 48, embedded: 16, stack_size: 32 },
        11 => Layout { globals: 8, embedded: 80, stack_size: 68, ..v13 },
        12 => Layout { identity: 136, handled: 104, ..v13 },
        13 | 14 => v13,
        _ => Layout { identity: 176, handled: 144, ..v13 },
    }
}

pub struct Local {
    /// The address of a string.
    pub name: u64,
    pub value: u64,
    /// From 3.14, a frame may hold a value without being in its reference count.
    pub borrowed: bool,
}

#[derive(Default)]
pub struct Frame {
    pub file: String,
    pub function: String,
    pub globals: u64,
    /// The dict that `locals()` has made, or 0.
    pub snapshot: u64,
    pub locals: Vec<Local>,
    /// What it may be working on. For a frame that is in a C call the stack's depth is not known, so these words
    /// can be stale.
    pub temporaries: Vec<u64>,
    /// The object that would tell the garbage collector of the same locals, or 0.
    pub object: u64,
}

pub struct Thread {
    pub identity: u64,
    /// The innermost first.
    pub frames: Vec<Frame>,
    /// The exceptions that its `except` blocks are handling.
    pub handled: Vec<u64>,
}

/// All but the calling one.
pub fn threads(python: Python, memory: &Pages) -> Vec<Thread> {
    let layout = layout(python.interpreter.minor);
    // SAFETY: the GIL is held.
    let first = unsafe { (python.api.PyInterpreterState_ThreadHead)((python.api.PyInterpreterState_Get)()) } as u64;
    let states = iter::successors(Some(first), |&state| memory.pointer(state, 8)).take(100_000);
    let read = |state: u64| {
        let mut frames = Vec::new();
        python
            .interpreter
            .walk_up_to(MOST_FRAMES, memory, state, |position| frames.extend(frame(python, memory, position)));
        // Up to 3.10 an item is a type, a value and a traceback; then a value alone. The next item follows.
        let words = if python.interpreter.minor < 11 { 3 } else { 1 };
        let items = iter::successors(memory.pointer(state, layout.handled), |&item| memory.pointer(item, words * 8));
        let handled = items
            .take(MOST_FRAMES)
            .flat_map(|item| (0..words).filter_map(move |index| memory.pointer(item, index * 8)));
        Some(Thread { identity: memory.word(state + layout.identity)?, frames, handled: handled.collect() })
    };
    states.filter(|&state| state != python.api.this_thread()).filter_map(read).collect()
}

/// Up to 3.10 a coroutine's frame is an object of its own. From 3.11 it lies inside the coroutine.
pub fn frame_of_coroutine(python: Python, memory: &Pages, coroutine: u64) -> Option<Frame> {
    let (minor, embedded) = (python.interpreter.minor, layout(python.interpreter.minor).embedded);
    let address = if minor < 11 { memory.pointer(coroutine, embedded)? } else { coroutine + embedded };
    frame(python, memory, python.interpreter.position(memory, address)??)
}

fn frame(python: Python, memory: &Pages, Position { address, code, .. }: Position) -> Option<Frame> {
    const OWNED_BY_GENERATOR: u8 = 1;
    const STACK_TOP: u64 = 64;
    let (minor, layout) = (python.interpreter.minor, layout(python.interpreter.minor));
    // Up to 3.10, the slots are named by three tuples: variables, cells, and free variables.
    let tuples: &[u64] = if minor < 11 { &[72, 88, 80] } else { &[96] };
    let elements = if minor < 14 { 24 } else { 32 };
    let mut names = Vec::new();
    for &field in tuples {
        let tuple = memory.pointer(code, field)?;
        names.extend(
            (0..memory.word(tuple + 16)?.min(1 << 16)).filter_map(|index| memory.word(tuple + elements + index * 8)),
        );
    }
    let slots = python.interpreter.slots();
    // From 3.14 the low bits are tags: 1 is a borrowed reference, and 3 an integer.
    let slot = |index: u64| memory.pointer(address, slots + index * 8).filter(|word| word & 3 != 3);
    let local = |(index, &name)| slot(index).map(|word| Local { name, value: word & !3, borrowed: word & 1 == 1 });

    let (base, most) =
        (names.len() as u64, names.len() as u64 + u64::from(memory.int(code + layout.stack_size)?.min(1 << 16)));
    let top = match minor {
        ..11 => most,
        11..14 => memory.int(address + STACK_TOP)?.into(),
        _ => memory.word(address + STACK_TOP)?.wrapping_sub(address + slots) / 8,
    };
    let stack = (base..if (base..=most).contains(&top) { top } else { most }).filter_map(slot);
    let function = memory.pointer(address, if minor == 11 { 0 } else { 16 }).filter(|_| minor >= 11);
    let object = match minor {
        ..11 => address,
        _ if memory.byte(address + [69, 70, 70, 74][(minor as usize - 11).min(3)])? == OWNED_BY_GENERATOR => {
            address - layout.embedded
        }
        _ => 0,
    };
    let (globals, snapshot) = (
        memory.word(address + layout.globals)?,
        memory.word(address + layout.globals + if minor < 11 { 8 } else { 16 })?,
    );
    let (file, name) = python.interpreter.file_and_function(memory, code)?;
    Some(Frame {
        file,
        function: name,
        globals,
        snapshot: if snapshot == globals { 0 } else { snapshot },
        locals: (0..).zip(&names).filter_map(local).collect(),
        temporaries: stack.chain(function).map(|word| word & !3).collect(),
        object,
    })
}
