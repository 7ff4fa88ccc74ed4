//! Tells the collector when the job calls `gc.collect()` or empties a cache.
//!
//! The function's object stays the same, under every name that the job has for it. Only its C function is exchanged.

use std::{
    mem::transmute,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use crate::{
    captures, channel, harmless,
    inspect::objects,
    python_api::{Method, Object},
    wire::Message,
};

/// No calling convention of Python's has more arguments, and those that a function lacks do no harm.
type Function = unsafe extern "C-unwind" fn(Object, Object, Object, Object, Object) -> Object;

const STAND_INS: [Function; 3] = [stand_in::<0>, stand_in::<1>, stand_in::<2>];
static ORIGINALS: [AtomicU64; STAND_INS.len()] = [const { AtomicU64::new(0) }; _];
static WATCHED: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C-unwind" fn stand_in<const INDEX: usize>(
    this: Object,
    first: Object,
    second: Object,
    third: Object,
    fourth: Object,
) -> Object {
    // SAFETY: Python's own arguments go to the function that they were meant for.
    let result =
        unsafe { transmute::<u64, Function>(ORIGINALS[INDEX].load(Relaxed))(this, first, second, third, fourth) };
    // A release comes at any moment, so what is alive after its calls is no sign of a mistake.
    harmless(|| captures::is_releaser() || channel::send(Message::TriedToFree {}));
    result
}

/// # Safety
/// The GIL is held, and a live object is at the address.
pub unsafe fn watch(function: u64) -> Option<()> {
    const DEFINITION: u64 = 16;
    // SAFETY: the caller's promise. The object is checked to be a C function, which has this layout.
    unsafe {
        let is_builtin = objects::Object::at(function)?.kind().full_name() == b"builtin_function_or_method";
        let index = is_builtin.then(|| WATCHED.fetch_add(1, Relaxed))?;
        let (stand_in, definition) = (*STAND_INS.get(index)?, (function + DEFINITION) as *mut *const Method);
        ORIGINALS[index].store((**definition).function as usize as u64, Relaxed);
        let function = transmute::<Function, unsafe extern "C-unwind" fn(Object, Object) -> Object>(stand_in);
        *definition = Box::leak(Box::new(Method { function, ..**definition }));
    }
    Some(())
}
