//! Finds the memory behind objects that are written in C or C++, other than tensors and NumPy's arrays.
//!
//! Every read goes through the kernel, and a buffer is only ever measured. So a layout that has changed finds nothing.

use super::super::{objects::Type, torch::Torch};
use crate::cpython::Memory;

/// Adds the address and the size of each buffer of the object at an address.
pub type Reader = fn(u64, &Torch, &mut Vec<(u64, u64)>) -> Option<()>;

const READERS: [(&str, Reader); 11] = [
    ("bytearray", |object, cpp, out| plain(object, 32, 24, 1, cpp, out)),
    ("mmap.mmap", |object, cpp, out| plain(object, 16, 24, 1, cpp, out)),
    ("_ctypes.Array", |object, cpp, out| plain(object, 16, 40, 1, cpp, out)),
    ("array.array", |object, cpp, out| {
        let item = cpp.memory.int(cpp.memory.pointer(object, 40)? + 4).filter(|&item| item <= 16)?;
        plain(object, 24, 32, item.into(), cpp, out)
    }),
    ("ImagingCore", image),
    ("matplotlib.backends._backend_agg.RendererAgg", canvas),
    ("pyarrow.lib.Buffer", |object, cpp, out| arrow_in(object, Arrow::Buffer, cpp, out)),
    ("pyarrow.lib.Array", |object, cpp, out| arrow_in(object, Arrow::Array, cpp, out)),
    ("pyarrow.lib.ChunkedArray", |object, cpp, out| arrow_in(object, Arrow::Chunks, cpp, out)),
    ("pyarrow.lib.RecordBatch", |object, cpp, out| arrow_in(object, Arrow::Batch, cpp, out)),
    ("pyarrow.lib.Table", |object, cpp, out| arrow_in(object, Arrow::Table, cpp, out)),
];

pub fn reader_for(kind: Type) -> Option<Reader> {
    READERS.iter().find(|(name, _)| kind.full_name() == name.as_bytes()).map(|&(_, reader)| reader)
}

/// For an object with a pointer and a count of items at these offsets.
fn plain(object: u64, start: u64, count: u64, item: u64, cpp: &Torch, out: &mut Vec<(u64, u64)>) -> Option<()> {
    let size = cpp.memory.pointer(object, count)?.checked_mul(item).filter(|&size| size < 1 << 42)?;
    out.push((cpp.memory.pointer(object, start)?, size));
    Some(())
}

/// Pillow's. Its rows are in blocks of up to 16 MiB. From version 12 the fields come one word earlier.
fn image(object: u64, cpp: &Torch, out: &mut Vec<(u64, u64)>) -> Option<()> {
    let (memory, image) = (cpp.memory, cpp.memory.pointer(object, 16)?);
    let (height, line, rows) = [(16, image), (20, image + 8)].into_iter().find_map(|(sizes, rest)| {
        let [width, height, pixel, line] =
            [image + sizes, image + sizes + 4, rest + 72, rest + 76].map(|field| memory.int(field).map(u64::from));
        let is_sound = matches!(pixel?, 1 | 2 | 4) && line? == width? * pixel? && line? > 0;
        is_sound.then_some((height?, line?, memory.pointer(rest, 48)?))
    })?;
    let in_block = ((16 << 20) / line).max(1);
    for first in (0..height).step_by(in_block as usize) {
        out.push((memory.pointer(rows, first * 8)?, in_block.min(height - first) * line));
    }
    Some(())
}

/// The pixels of a figure that has been drawn. Its renderer has a table of virtual functions, a width and a height, the
/// resolution, and then the buffer's size and address.
fn canvas(object: u64, cpp: &Torch, out: &mut Vec<(u64, u64)>) -> Option<()> {
    let (memory, renderer) = (cpp.memory, cpp.memory.pointer(object, 16)? + 8);
    let pixels = u64::from(memory.int(renderer)?) * u64::from(memory.int(renderer + 4)?);
    (memory.word(renderer + 16)? == pixels.checked_mul(4)?).then(|| plain(renderer, 24, 16, 1, cpp, out))?
}

#[derive(Clone, Copy)]
enum Arrow {
    Table,
    Batch,
    Chunks,
    Array,
    Data,
    Buffer,
}

/// The first `shared_ptr` in one of pyarrow's objects leads to its C++ half.
fn arrow_in(object: u64, kind: Arrow, cpp: &Torch, out: &mut Vec<(u64, u64)>) -> Option<()> {
    let half = (2..8).find_map(|index| shared(object + index * 8, cpp))?;
    arrow(half, kind, 0, cpp, out)
}

/// What the `shared_ptr` at an address points to, if one is there.
fn shared(at: u64, cpp: &Torch) -> Option<u64> {
    cpp.class_of(cpp.memory.pointer(at, 8)?).filter(|class| class.starts_with("_Sp_counted"))?;
    cpp.memory.pointer(at, 0)
}

fn arrow(object: u64, kind: Arrow, depth: u32, cpp: &Torch, out: &mut Vec<(u64, u64)>) -> Option<()> {
    const DEEPEST: u32 = 32;
    const MOST_BUFFERS: usize = 1 << 18;
    let each = |vector: u64, kind: Arrow| cpp.memory.elements(object + vector, 16).map(move |at| (at, kind));
    let parts: Vec<_> = match kind {
        _ if depth > DEEPEST || out.len() > MOST_BUFFERS => return None,
        Arrow::Table => each(32, Arrow::Chunks).collect(),
        Arrow::Batch => each(32, Arrow::Data).collect(),
        Arrow::Chunks => each(0, Arrow::Array).collect(),
        Arrow::Array => vec![(object + 8, Arrow::Data)],
        // Its buffers, its children and its dictionary.
        Arrow::Data => each(40, Arrow::Buffer).chain(each(64, Arrow::Data)).chain([(object + 88, kind)]).collect(),
        Arrow::Buffer => {
            return cpp.class_of(object)?.contains("Buffer").then(|| plain(object, 16, 24, 1, cpp, out))?;
        }
    };
    for (at, kind) in parts {
        // A buffer that is not needed, such as that for nulls, is a null pointer.
        if cpp.memory.pointer(at, 0).is_some() {
            arrow(shared(at, cpp)?, kind, depth + 1, cpp, out);
        }
    }
    Some(())
}
