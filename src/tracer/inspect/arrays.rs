//! CuPy's, JAX's and Numba's arrays, which are asked for their memory through attributes that are written in C.

use super::{
    classes::{Class, Classes},
    graph::{Graph, Link},
    heap::{Heap, each_tracked},
    limits::Limits,
    objects::{Object, Python},
    tensors::Tensors,
};
use crate::{
    origins::{self, Origin},
    wire::Stop,
};

pub struct Array {
    object: u64,
    address: u64,
    size: u64,
    shape: String,
    origin: Option<Origin>,
}

/// Comes before the rest of an inspection, since asking makes objects, and might let another thread run.
pub fn read_all(
    python: Python,
    readers: &[[u64; 4]],
    classes: &mut Classes,
    limits: &Limits,
) -> Result<Vec<Array>, Stop> {
    let mut found = Vec::new();
    if !readers.is_empty() {
        each_tracked(python, limits, |object, _| {
            if let Class::Array(index) = classes.of(object) {
                found.push((object, readers[usize::from(index)]));
            }
        })?;
    }
    let origins = origins::of_live(found.iter().map(|(array, _)| array.address()));
    // SAFETY: the GIL is held, and each array is kept alive until all have been read.
    unsafe {
        for (array, _) in &found {
            (python.api.Py_IncRef)(array.pointer());
        }
        let arrays = found.iter().take_while(|_| limits.check().is_ok()).filter_map(|&(array, readers)| {
            let [address, size, dtype, shape] = readers.map(|reader| ask(python, reader, array));
            let shape = format!("{}[{}]", dtype?, shape?.trim_matches(['(', ')', ',']));
            // Numba's addresses are objects, which print as `<CUdeviceptr 123>`.
            let address = address?.trim_matches(|letter: char| !letter.is_ascii_digit()).parse().ok()?;
            let object = array.address();
            Some(Array { object, address, size: size?.parse().ok()?, shape, origin: origins.get(&object).copied() })
        });
        let arrays = arrays.collect();
        for (array, _) in &found {
            (python.api.Py_DecRef)(array.pointer());
        }
        limits.check().map(|()| arrays)
    }
}

/// `str(reader(array))`, or `None` if that raises, as it does for an array that was deleted or is sharded.
///
/// # Safety
/// The GIL is held, and both objects are alive.
unsafe fn ask(python: Python, reader: u64, array: Object) -> Option<String> {
    let api = python.api;
    // SAFETY: the caller's promise; each new object is checked for null, and is released.
    unsafe {
        let answer = api.call_with(reader as *mut _, array.pointer());
        let text = if answer.is_null() { answer } else { (api.PyObject_Str)(answer) };
        let result = Object::at(text as u64).and_then(|text| python.text(text));
        (api.PyErr_Clear)();
        (api.Py_DecRef)(answer);
        (api.Py_DecRef)(text);
        result
    }
}

/// Pairs of an address and a stack. Of arrays that share their memory, the oldest allocated it.
pub fn origins(arrays: &[Array]) -> Vec<u64> {
    let mut known: Vec<_> = arrays.iter().filter_map(|array| Some((array.address, array.origin?))).collect();
    known.sort_unstable();
    known.dedup_by_key(|(address, _)| *address);
    known.into_iter().flat_map(|(address, (_, stack))| [address, stack]).collect()
}

/// Arrays that share their memory share a vertex for it.
pub fn add(arrays: Vec<Array>, heap: &Heap, tensors: &mut Tensors, graph: &mut Graph) {
    for Array { object, address, size, shape, .. } in arrays {
        let Some(holder) = heap.number_of(object).filter(|_| address != 0) else { continue };
        let known = tensors.storage_index.get(&address).copied();
        let index = known.unwrap_or_else(|| tensors.add_storage(address, graph.add_vertex(), (address, size), false));
        let storage = &mut tensors.storages[index];
        storage.largest.1.get_or_insert(shape);
        graph.link(holder, storage.vertex, Link::Native);
    }
}
