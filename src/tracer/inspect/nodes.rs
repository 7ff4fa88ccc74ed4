//! Learns where each class of autograd node keeps its saved tensors.
//!
//! PyTorch has a `_raw_saved_*` getter for each, which only adds an offset to the node's address. So the getters
//! are called on a node that is made up, and the offset is read from the answer.

use std::mem::transmute;

use super::objects::{Flag, Object, Python, Type};

/// Far more than any node takes.
const NODE_WORDS: usize = 1024;
/// Where a pybind11 object keeps the address of the value that it stands for.
const VALUE: u64 = 16;

/// In the form of `Settings::saved`. `first` is the offset at which a node's own fields begin, and `size` that of
/// a `SavedVariable`.
///
/// # Safety
/// The GIL is held, and `kind` is the Python type of a node that is written in C++.
pub unsafe fn saved_offsets(python: Python, kind: Type, first: usize, size: u64) -> Vec<u64> {
    let mut offsets = Vec::new();
    let mut node = [0u64; NODE_WORDS];
    for (_, getter, closure) in kind.getters().filter(|(name, ..)| name.to_bytes().starts_with(b"_raw_saved_")) {
        // A reference count that never falls to zero, the type, and the pointer to the node.
        let mut ask = |fill: &dyn Fn(&mut [u64])| {
            fill(&mut node);
            let wrapper = [1 << 20, kind.address(), node.as_ptr() as u64, 0];
            // SAFETY: the caller's promise. The getter reads no more of the node than a vector's two ends and a flag.
            unsafe {
                let answer = transmute::<u64, extern "C" fn(*const u64, u64) -> u64>(getter)(wrapper.as_ptr(), closure);
                (python.api.PyErr_Clear)();
                let found = Object::at(answer)
                    .and_then(|answer| if answer.is(Flag::Tuple) { answer.elements().next() } else { Some(answer) });
                let address = found
                    .filter(|found| found.kind().name() == "SavedTensor")
                    .map(|found| *((found.address() + VALUE) as *const u64));
                (python.api.Py_DecRef)(answer as *mut _);
                address.map(|address| address.wrapping_sub(wrapper[2]))
            }
        };
        // A vector is empty in a node of zeroes. In this one, each word and the next make a vector of 32 elements
        // whose start tells its offset, and the low byte of every word, which may be a flag, is zero.
        let stride = 32 * size;
        let ramp = |node: &mut [u64]| {
            let base = (node.as_ptr() as u64).next_multiple_of(256);
            (0..).zip(node).skip(first / 8).for_each(|(index, word)| *word = base + index * stride);
        };
        let single = ask(&|node| node.fill(0));
        let offset = single.or_else(|| ask(&ramp).map(|distance| distance / stride * 8 + 1));
        offsets.extend(offset.filter(|&offset| offset < 8 * NODE_WORDS as u64));
    }
    offsets
}
