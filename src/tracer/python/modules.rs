//! Which of PyTorch's modules the calling thread is in, read from its frames. The model itself gets no hook.

use std::{
    ffi::{CStr, c_char},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{api, discovery};
use crate::{
    channel,
    cpython::{
        Frame, Interpreter, Memory, Source,
        layout::{class::NAME as TYPE_NAME, object::TYPE},
        mix,
    },
    sys::memory::Own,
    wire::Message,
};

const LONGEST_NAME: usize = 100;

/// The code of `Module.__call__`. Its `self` is a plain argument, which that of `_call_impl` is not in all versions.
static CALL: AtomicU64 = AtomicU64::new(0);
/// The state of the thread that was last seen inside a module, until it is seen outside.
static INSIDE: AtomicU64 = AtomicU64::new(0);

/// To be shown each new frame.
pub fn recognize(frame: Frame, source: &Source) {
    if source.function == "_wrapped_call_impl" && source.file.ends_with("torch/nn/modules/module.py") {
        set_code_of_call(frame.code);
    }
}

pub fn set_code_of_call(code: u64) {
    CALL.store(code, Relaxed);
}

/// If the calling thread is at the start of an outermost module's call: the module, its tuple of arguments and its
/// dict of keywords.
pub fn beginning_call(python: &Interpreter, memory: &Own, thread: u64) -> Option<[u64; 3]> {
    /// `__call__` is the caller of `_call_impl`. After `model.compile()`, there are two other frames in its place.
    const MAX_DEPTH: usize = 2;
    let (code, mut depth, mut call) = (CALL.load(Relaxed), 0, None);
    (python.frames_of(memory, thread, code).take(2).count() == 1).then_some(())?;
    // The limit also counts the interpreter's own frames, which may lie between any two of Python's.
    python.walk_up_to(2 * MAX_DEPTH + 1, memory, thread, |frame| {
        call = call.or((frame.code == code && depth <= MAX_DEPTH).then_some(frame));
        depth += 1;
    })?;
    let argument = |index| python.argument(memory, call?, index);
    Some([argument(0)?, argument(1)?, argument(2)?])
}

/// The module that one of the calling thread's frames is a call of, and its class.
#[inline]
fn called(python: &Interpreter, memory: &Own, frame: Frame, call: u64) -> Option<[u64; 2]> {
    let module = (frame.code == call).then(|| python.argument(memory, frame, 0))??;
    Some([module, memory.word(module + TYPE)?])
}

/// The modules that a thread is in, as one id. It is 0 for none.
pub struct Chain {
    id: u64,
    call: u64,
}

impl Chain {
    #[inline]
    pub fn new() -> Self {
        Self { id: 0, call: CALL.load(Relaxed) }
    }

    /// Takes the calling thread's frames, innermost first.
    #[inline]
    pub fn add(&mut self, python: &Interpreter, memory: &Own, frame: Frame) {
        if let Some([module, class]) = called(python, memory, frame, self.call) {
            self.id = mix(self.id, module ^ class << 20);
        }
    }

    /// Describes it to the collector the first time.
    pub fn id(self, python: &Interpreter, memory: &Own, thread: u64) -> u64 {
        if self.id != 0 && channel::once(self.id, || describe(python, memory, thread, self.id)) { self.id } else { 0 }
    }
}

#[cold]
fn describe(python: &Interpreter, memory: &Own, thread: u64, id: u64) -> bool {
    let (mut addresses, mut classes) = (Vec::new(), Vec::new());
    python.walk(memory, thread, |frame| {
        if let Some([module, class]) = called(python, memory, frame, CALL.load(Relaxed)) {
            // SAFETY: the frame keeps the module alive, the module its class, and the class its name.
            let name = unsafe { CStr::from_ptr(*((class + TYPE_NAME) as *const *const c_char)) }.to_bytes();
            addresses.push(module);
            classes.extend(name.iter().take(LONGEST_NAME).chain(&[0]));
        }
    });
    channel::send(Message::Modules { id, addresses: &addresses, classes: &classes })
}

/// For a thread that has just allocated, and is in the modules of this id.
pub fn note_inside(thread: u64, id: u64) {
    if id != 0 {
        INSIDE.store(thread, Relaxed);
    } else if INSIDE.load(Relaxed) == thread {
        send_returned();
    }
}

/// For a thread that has just freed a block. Between two calls of a model, that may be all that a job does.
pub fn look_for_return() -> Option<()> {
    let inside = Some(INSIDE.load(Relaxed)).filter(|&thread| thread != 0)?;
    let thread = Some(api::running()?.this_thread()).filter(|&thread| thread == inside)?;
    // SAFETY: this is the calling thread's own state.
    let is_inside =
        discovery::interpreter()?.frames_of(&unsafe { Own::new() }, thread, CALL.load(Relaxed)).next().is_some();
    (!is_inside).then(send_returned)
}

fn send_returned() {
    INSIDE.store(0, Relaxed);
    channel::send(Message::Returned {});
}
