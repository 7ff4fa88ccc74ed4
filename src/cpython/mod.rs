//! Reads a CPython thread's stack straight from memory, without the GIL. Standard library only: the tracer shares it.
//!
//! The interpreter's own accessors allocate, and crash without the GIL. So this goes by the offsets in
//! `layout`, and gives nothing for a version that is not listed there.

#![allow(clippy::inline_always, reason = "a stack is read for every block of the pool")]

pub mod layout;
mod line_table;

use std::ops::Range;

pub use self::line_table::LineCache;
use self::{
    layout::{
        BYTES_DATA, CODE_VERSION, FLOAT_SIZE, INSTRUCTION, Layout, STRING_STATE, StackLayout,
        class::BASIC_SIZE,
        object::{LENGTH, TYPE},
    },
    line_table::LineTable,
};

/// Whether a frame's file is PyTorch's. An environment's own path may have a folder named `torch` too.
pub fn in_torch(file: &str) -> bool {
    file.rsplit_once("-packages").map_or(file.contains("/torch/"), |(_, inside)| inside.starts_with("/torch/"))
}

/// An address space: our own thread's, or one that may change while we read.
pub trait Memory {
    /// Whether only the calling thread's own running frames are read, which need fewer checks.
    const ARE_OWN_FRAMES: bool = false;

    fn read(&self, address: u64, into: &mut [u8]) -> Option<()>;

    fn word(&self, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes).map(|()| u64::from_ne_bytes(bytes))
    }

    fn int(&self, address: u64) -> Option<u32> {
        let mut bytes = [0; 4];
        self.read(address, &mut bytes).map(|()| u32::from_ne_bytes(bytes))
    }
}

pub const MOST_FRAMES: usize = 250;

/// Odd, so that multiplying by it loses nothing.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

/// Up to 3.12, every statement at a prompt is line 1 of this file, so statements are told apart by the names they use.
const PROMPT: &str = "<stdin>";

#[derive(Clone, Copy)]
pub struct Interpreter {
    pub minor: u64,
    pub code_type: u64,
    pub layout: &'static Layout,
    /// A copy of `layout.stack`, so that reading a stack follows no pointer.
    stack: StackLayout,
}

/// A place in a running code object.
#[derive(Clone, Copy, Default)]
pub struct Frame {
    pub address: u64,
    pub code: u64,
    /// In bytes from the start of the bytecode.
    offset: u64,
    /// Equal for equal places. Addresses alone would not do: a freed code object's is reused at once.
    pub id: u64,
}

pub struct Source {
    pub file: String,
    pub function: String,
    pub line: u32,
}

pub fn mix(hash: u64, value: u64) -> u64 {
    let product = u128::from(hash ^ value ^ 0x2545_f491_4f6c_dd1d) * u128::from(SPREAD);
    (product >> 64) as u64 ^ product as u64
}

/// Adds a frame to the id of a stack.
#[inline]
pub fn fold(stack: u64, frame: u64) -> u64 {
    (stack ^ frame).wrapping_mul(SPREAD).rotate_left(29)
}

/// The addresses of the first few global names and attributes that the code uses.
fn names(memory: &impl Memory, code: u64, layout: &Layout) -> Option<impl Iterator<Item = u64>> {
    const MOST: u64 = 8;
    let tuple = memory.word(code.wrapping_add(layout.names))?;
    let first = tuple.wrapping_add(layout.tuple_items);
    let count = memory.word(tuple.wrapping_add(LENGTH))?.min(MOST);
    Some((0..count).filter_map(move |index| memory.word(first.wrapping_add(index * 8))))
}

/// The fingerprint of a script, a cell or a statement at a prompt. Those replace each other all the time, and look
/// alike, so more of them is read than of a function.
#[inline(always)]
fn digest(memory: &impl Memory, code: u64, layout: &Layout) -> Option<u64> {
    let stack = &layout.stack;
    let mut hash = u64::from(memory.int(code.wrapping_add(stack.first_line))?);
    for (field, header) in [(stack.file, stack.string_headers[0]), (stack.line_table, BYTES_DATA)] {
        let object = memory.word(code.wrapping_add(field))?;
        let length = memory.word(object.wrapping_add(LENGTH))?;
        if field == stack.file && length == PROMPT.len() as u64 {
            hash = names(memory, code, layout)?.fold(hash, mix);
        }
        // Two words from each end. Those of a short text overlap, and begin in its header.
        for end in [length.min(8), length.min(16), length.saturating_sub(8), length] {
            hash = hash.wrapping_mul(SPREAD) ^ memory.word(object.wrapping_add(header - 8).wrapping_add(end))?;
        }
        hash = mix(hash, length);
    }
    Some(hash)
}

impl Interpreter {
    #[inline]
    pub fn new(minor: u64, code_type: u64) -> Option<Self> {
        layout::of_version(minor).map(|layout| Self { minor, code_type, layout, stack: layout.stack })
    }

    /// Has the compiler make a copy of `read` for each version, with the offsets as constants.
    #[inline(always)]
    pub fn specialised<T>(&self, read: impl Fn(&Self) -> Option<T>) -> Option<T> {
        match self.minor {
            9 => read(&Self::new(9, self.code_type)?),
            10 => read(&Self::new(10, self.code_type)?),
            11 => read(&Self::new(11, self.code_type)?),
            12 => read(&Self::new(12, self.code_type)?),
            13 => read(&Self::new(13, self.code_type)?),
            14 => read(&Self::new(14, self.code_type)?),
            _ => read(self),
        }
    }

    /// Whether the running build has the sizes that the table expects. Free-threaded ones do not.
    pub fn fits(&self, memory: &impl Memory, float_type: u64) -> bool {
        memory.word(float_type + BASIC_SIZE) == Some(FLOAT_SIZE)
            && (self.minor < 11 || memory.word(self.code_type + BASIC_SIZE) == Some(self.stack.position))
    }

    /// Hands over the thread's frames, innermost first. `None` if a read failed on the way.
    #[inline(always)]
    pub fn walk(&self, memory: &impl Memory, thread: u64, each: impl FnMut(Frame)) -> Option<()> {
        self.walk_up_to(MOST_FRAMES, memory, thread, each)
    }

    #[inline(always)]
    pub fn walk_up_to(&self, most: usize, memory: &impl Memory, thread: u64, each: impl FnMut(Frame)) -> Option<()> {
        self.walk_from(most, memory, self.top(memory, thread)?, each)
    }

    /// Hands over a frame and its callers, innermost first.
    #[inline(always)]
    pub fn walk_from(
        &self,
        most: usize,
        memory: &impl Memory,
        mut frame: u64,
        mut each: impl FnMut(Frame),
    ) -> Option<()> {
        for _ in 0..most {
            if frame == 0 {
                break;
            }
            self.position(memory, frame)?.map(&mut each);
            frame = memory.word(frame.wrapping_add(self.stack.previous))?;
        }
        Some(())
    }

    #[inline]
    fn top(&self, memory: &impl Memory, thread: u64) -> Option<u64> {
        let top = memory.word(thread.wrapping_add(self.stack.top))?;
        self.stack.through.filter(|_| top != 0).map_or(Some(top), |field| memory.word(top.wrapping_add(field)))
    }

    /// The addresses of the thread's frames that run this code, innermost first. It reads nothing but the frames.
    pub fn frames_of(&self, memory: &impl Memory, thread: u64, code: u64) -> impl Iterator<Item = u64> {
        let caller = |frame: &u64| memory.word(frame.wrapping_add(self.stack.previous)).filter(|&frame| frame != 0);
        std::iter::successors(self.top(memory, thread).filter(|&frame| frame != 0), caller)
            .take(MOST_FRAMES)
            .filter(move |frame| memory.word(frame.wrapping_add(self.stack.code)).is_some_and(|it| it & !7 == code))
    }

    pub fn argument(&self, memory: &impl Memory, frame: Frame, index: u64) -> Option<u64> {
        Some(memory.word(frame.address.wrapping_add(self.stack.slots + 8 * index))? & !3).filter(|&object| object != 0)
    }

    /// `Some(None)` for one of the interpreter's own frames, which run no code.
    #[inline(always)]
    #[allow(clippy::option_option, reason = "the outer one is for a read that failed, as everywhere here")]
    pub fn position<M: Memory>(&self, memory: &M, frame: u64) -> Option<Option<Frame>> {
        let (layout, field) = (&self.stack, |offset: u64| frame.wrapping_add(offset));
        let mut owner = [0];
        if let Some(offset) = layout.shim_owner {
            memory.read(field(offset), &mut owner)?;
        }
        // From 3.14 the low bits of the reference are tags.
        let code = memory.word(field(layout.code))? & if self.minor < 14 { !0 } else { !7 };
        let must_be_code = M::ARE_OWN_FRAMES && self.minor < 13;
        if owner[0] >= 3 || !must_be_code && (code == 0 || memory.word(code.wrapping_add(TYPE))? != self.code_type) {
            return Some(None);
        }
        let (place, offset) = if self.minor < 11 {
            let offset = u64::from(memory.int(field(layout.position))?) << u8::from(self.minor == 10);
            (code ^ offset << 48, offset)
        } else {
            let instruction = memory.word(field(INSTRUCTION))?;
            (instruction, instruction.wrapping_sub(code.wrapping_add(layout.position)))
        };
        let id = place ^ self.fingerprint(memory, code)?.wrapping_mul(SPREAD);
        Some(Some(Frame { address: frame, code, offset, id }))
    }

    /// Tells a code object from another that had its address. Before 3.12 they have no numbers, so it goes by the ends of
    /// the file's name and of the line table.
    #[inline(always)]
    fn fingerprint(&self, memory: &impl Memory, code: u64) -> Option<u64> {
        const IS_FUNCTION: u32 = 1;
        let (layout, field) = (&self.stack, |offset: u64| code.wrapping_add(offset));
        if self.minor >= 12 {
            return memory.int(field(CODE_VERSION)).map(u64::from);
        }
        if memory.int(field(layout.flags))? & IS_FUNCTION == 0 {
            return digest(memory, code, self.layout);
        }
        // The last eight bytes of a shorter text begin in its header.
        let end = |offset: u64, header: u64| {
            let object = memory.word(field(offset))?;
            memory.word(object.wrapping_add(header - 8).wrapping_add(memory.word(object.wrapping_add(LENGTH))?))
        };
        let place = memory.word(field(layout.file + 8))?.wrapping_add(memory.int(field(layout.first_line))?.into());
        let table = end(layout.line_table, BYTES_DATA)?.rotate_left(32);
        Some(end(layout.file, layout.string_headers[0])?.wrapping_add(table).wrapping_add(place))
    }

    pub fn source(&self, memory: &impl Memory, frame: Frame, lines: &mut LineCache) -> Option<Source> {
        let table = memory.word(frame.code.wrapping_add(self.stack.line_table))?;
        let length = memory.word(table.wrapping_add(LENGTH)).filter(|&length| length < 1 << 24)?;
        let read = |range: Range<usize>| {
            let mut part = Vec::new();
            part.try_reserve_exact(range.len()).ok()?;
            part.resize(range.len(), 0);
            memory.read(table.wrapping_add(BYTES_DATA + range.start as u64), &mut part).map(|()| part)
        };
        let key = [frame.code, table, length].into_iter().fold(self.fingerprint(memory, frame.code)?, mix);
        let table = LineTable { format: self.layout.line_format, key, length: length as usize, read };
        let first = memory.int(frame.code.wrapping_add(self.stack.first_line))?;
        let line = first.saturating_add_signed(lines.change_at(&table, frame.offset)?);
        let (file, mut function) = self.file_and_function(memory, frame.code)?;
        if file == PROMPT && function == "<module>" {
            let used: Vec<_> =
                names(memory, frame.code, self.layout)?.filter_map(|name| self.string(memory, name)).collect();
            function = format!("<{}>", used.join(" "));
        }
        Some(Source { file, function, line })
    }

    pub fn file_and_function(&self, memory: &impl Memory, code: u64) -> Option<(String, String)> {
        let string = |offset: u64| self.string(memory, memory.word(code.wrapping_add(offset))?);
        string(self.stack.file).zip(string(self.stack.file + 8))
    }

    /// Where the characters of a string are, if they are all ASCII.
    pub fn ascii_start(&self, memory: &impl Memory, object: u64) -> Option<u64> {
        (memory.int(object.wrapping_add(STRING_STATE))? & 0x60 == 0x60).then(|| object + self.stack.string_headers[0])
    }

    /// Its first 1,024 characters.
    pub fn string(&self, memory: &impl Memory, object: u64) -> Option<String> {
        let state = memory.int(object.wrapping_add(STRING_STATE))?;
        let (width, compact, ascii) = (state as usize >> 2 & 7, state & 0x20 != 0, state & 0x40 != 0);
        if !compact || !matches!(width, 1 | 2 | 4) {
            return None;
        }
        let mut bytes = vec![0; memory.word(object.wrapping_add(LENGTH))?.min(1024) as usize * width];
        memory.read(object.wrapping_add(self.stack.string_headers[usize::from(!ascii)]), &mut bytes)?;
        let point = |unit: &[u8]| unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
        Some(bytes.chunks(width).map(|unit| char::from_u32(point(unit)).unwrap_or('\u{fffd}')).collect())
    }
}
