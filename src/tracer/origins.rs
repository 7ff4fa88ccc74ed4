//! Where each of CuPy's and JAX's arrays was made. Their pools report no blocks, so this notes the Python objects.
//!
//! Only the class's function for allocating an instance is exchanged. An inspection looks the live ones up.

use std::{collections::HashMap, sync::Mutex};

use crate::{
    channel, harmless,
    lookup::{self, Cached},
    python_api::Object,
    python_stack, sys,
};

/// `tp_alloc`, in a type of any version.
const ALLOCATE: u64 = 304;
/// The addresses of dead arrays are soon reused, and an inspection drops the rest. This is for a job that has none.
const MOST: usize = 1 << 20;

/// The order in which an array was made, and its stack.
pub type Origin = (u64, u64);

/// By the object's address. It is taken only with the GIL held, and so never waited for.
static MADE: Mutex<Option<(u64, HashMap<u64, Origin>)>> = Mutex::new(None);
static GENERIC: Cached = Cached::new();

/// # Safety
/// The GIL is held, and a live class is at the address.
pub unsafe fn follow(class: u64) -> Option<()> {
    python_stack::interpreter()?;
    let generic = GENERIC.get(|| lookup::symbol(sys::RTLD_DEFAULT, c"PyType_GenericAlloc"))?;
    let slot = (class + ALLOCATE) as *mut u64;
    // SAFETY: the caller's promise.
    unsafe { (*slot == generic).then(|| *slot = allocate as *const () as u64) }
}

unsafe extern "C-unwind" fn allocate(class: Object, items: isize) -> Object {
    type Allocate = unsafe extern "C-unwind" fn(Object, isize) -> Object;
    let generic = GENERIC.get(|| None).unwrap_or(lookup::nothing as *const () as u64);
    // SAFETY: Python's own arguments go to the function that they were meant for.
    let object = unsafe { std::mem::transmute::<u64, Allocate>(generic)(class, items) };
    harmless(|| {
        let mut made = MADE.try_lock().ok()?;
        let (count, origins) = made.get_or_insert_default();
        if origins.len() >= MOST || channel::ring().is_none() {
            return origins.remove(&(object as u64));
        }
        *count += 1;
        origins.insert(object as u64, (*count, python_stack::capture()))
    });
    object
}

/// The origins of these objects, which are all the live arrays. The others' are forgotten.
pub fn of_live(objects: impl Iterator<Item = u64>) -> HashMap<u64, Origin> {
    let mut made = MADE.try_lock();
    let Ok(Some((_, origins))) = made.as_deref_mut() else { return HashMap::new() };
    *origins = objects.filter_map(|object| Some((object, *origins.get(&object)?))).collect();
    origins.clone()
}
