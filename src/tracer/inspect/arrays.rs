//! CuPy's and JAX's arrays, which are asked for their memory through attributes that are written in C.

use super::{
    classes::{Class, Classes},
    graph::{Graph, Link},
    heap::{Heap, each_tracked},
    limits::Limits,
    objects::{Object, Python},
    tensors::Tensors,
};
use crate::wire::Stop;

pub struct Array {
    object: u64,
    address: u64,
    size: u64,
    shape: String,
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
    // SAFETY: the GIL is held, and each array is kept alive until all have been read.
    unsafe {
        for (array, _) in &found {
            (python.api.Py_IncRef)(array.pointer());
        }
        let arrays = found.iter().take_while(|_| limits.check().is_ok()).filter_map(|&(array, readers)| {
            let [address, size, dtype, shape] = readers.map(|reader| ask(python, reader, array));
            let shape = format!("{}[{}]", dtype?, shape?.trim_matches(['(', ')', ',']));
            Some(Array { object: array.address(), address: address?.parse().ok()?, size: size?.parse().ok()?, shape })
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

/// Arrays that share their memory share a vertex for it.
pub fn add(arrays: Vec<Array>, heap: &Heap, tensors: &mut Tensors, graph: &mut Graph) {
    for Array { object, address, size, shape } in arrays {
        let Some(holder) = heap.number_of(object).filter(|_| address != 0) else { continue };
        let known = tensors.storage_index.get(&address).copied();
        let index = known.unwrap_or_else(|| tensors.add_storage(address, graph.add_vertex(), (address, size), false));
        let storage = &mut tensors.storages[index];
        storage.largest.1.get_or_insert(shape);
        graph.link(holder, storage.vertex, Link::Native);
    }
}
