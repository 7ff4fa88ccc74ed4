//! Keeps unwinding cheap in a library that has no index of its functions, as TensorRT 8.5 has none.
//!
//! There the unwinder searches megabytes for each frame, which takes milliseconds. So a stack of the host's heap ends at
//! such a library, and for the driver's stacks, which must go through it, the results of the search are remembered.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::patch::loaded::Object;

const PT_GNU_EH_FRAME: u32 = 0x6474_e550;
/// The header of an index, with no table after it.
const EMPTY_INDEX: u64 = 8;
/// A search of a smaller library is quick enough.
const LARGE: u64 = 8 << 20;

/// The start and the end of each such library. Once all four places are taken, a new one overwrites the last.
static EXTENTS: [[AtomicU64; 2]; 4] = [const { [const { AtomicU64::new(0) }; 2] }; _];

pub fn note(object: &Object) {
    let extent = object.extent();
    let has_none = object.segments(PT_GNU_EH_FRAME).any(|index| index.size <= EMPTY_INDEX);
    if has_none && extent.end - extent.start >= LARGE && !has(extent.start) {
        let [start, end] = EXTENTS.iter().find(|[_, end]| end.load(Relaxed) == 0).unwrap_or(&EXTENTS[3]);
        start.store(extent.start, Relaxed);
        end.store(extent.end, Relaxed);
    }
}

pub fn has(address: u64) -> bool {
    EXTENTS.iter().any(|[start, end]| (start.load(Relaxed)..end.load(Relaxed)).contains(&address))
}

/// The linker sends libgcc's searches here: see `build.rs`. Zig's unwinder remembers its results by itself.
///
/// A search gives a function's unwinding rules, and writes its start to the last of the three `bases`.
#[cfg(libgcc)]
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap__Unwind_Find_FDE(address: u64, bases: *mut [u64; 3]) -> u64 {
    unsafe extern "C" {
        fn __real__Unwind_Find_FDE(address: u64, bases: *mut [u64; 3]) -> u64;
    }
    /// A key is stored mixed with the two results, so that an entry which is half written matches nothing.
    static FOUND: [[AtomicU64; 3]; 4096] = [const { [const { AtomicU64::new(0) }; 3] }; _];
    // SAFETY: the unwinder's own arguments.
    let search = || unsafe { __real__Unwind_Find_FDE(address, bases) };
    if !has(address) {
        return search();
    }
    // After another load, another library may be at this address.
    let mut key = 0;
    crate::patch::loaded::each_object_while_locked(&mut |object| {
        key = crate::cpython::mix(address, object.loads << 48);
        false
    });
    let entry = &FOUND[key as usize % FOUND.len()];
    let [check, rules, start] = entry.each_ref().map(|word| word.load(Relaxed));
    if rules != 0 && check ^ rules ^ start.rotate_left(32) == key {
        // SAFETY: the unwinder passes room for its three bases, of which it uses only the last on our processors.
        unsafe { *bases = [0, 0, start] };
        return rules;
    }
    let rules = search();
    if rules != 0 {
        // SAFETY: the search has written them.
        let start = unsafe { (*bases)[2] };
        entry
            .iter()
            .zip([key ^ rules ^ start.rotate_left(32), rules, start])
            .for_each(|(to, it)| to.store(it, Relaxed));
    }
    rules
}
