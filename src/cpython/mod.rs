//! Reads a CPython thread's stack straight from memory, without the GIL. Standard library only: the tracer shares it.
//!
//! The interpreter's own accessors allocate, and crash without the GIL. So this goes by a table of
//! offsets, compiled from each version's headers, and gives nothing for a version that is not in it.

mod line_table;

/// Whether a frame's file is PyTorch's. An environment's own path may have a folder named `torch` too.
pub fn in_torch(file: &str) -> bool {
    file.rsplit_once("-packages").map_or(file.contains("/torch/"), |(_, inside)| inside.starts_with("/torch/"))
}

/// An address space: our own thread's, or one that may change while we read.
pub trait Memory {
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

/// Up to 3.12, each statement at a prompt is line 1 of this file. The names that it uses tell it from the others.
const PROMPT: &str = "<stdin>";

const TYPE: u64 = 8;
const LENGTH: u64 = 16;
const BYTES_DATA: u64 = 32;
const STRING_STATE: u64 = 32;
const CODE_VERSION: u64 = 92;
const INSTRUCTION: u64 = 56;

#[derive(Clone, Copy)]
struct Layout {
    /// In the thread's state.
    top: u64,
    /// In the C frame that `top` points to, for the versions that have one.
    through: Option<u64>,
    previous: u64,
    code: u64,
    /// Its local variables, the arguments first.
    slots: u64,
    /// Up to 3.10, the frame's index of its instruction; then, the start of the bytecode in its code object.
    position: u64,
    /// A byte that tells the interpreter's own shim frames apart.
    owner: Option<u64>,
    first_line: u64,
    file: u64,
    table: u64,
    /// The sizes of the headers of ASCII strings and of other strings.
    headers: [u64; 2],
}

fn layout(minor: u64) -> Option<Layout> {
    let v9 = Layout {
        top: 24,
        through: None,
        previous: 24,
        code: 32,
        slots: 360,
        position: 104,
        owner: None,
        first_line: 40,
        file: 104,
        table: 120,
        headers: [48, 72],
    };
    let v11 = Layout {
        top: 56,
        through: Some(8),
        previous: 48,
        slots: 72,
        position: 184,
        first_line: 72,
        file: 112,
        table: 136,
        ..v9
    };
    let v12 = Layout {
        through: Some(0),
        previous: 8,
        code: 0,
        position: 192,
        owner: Some(70),
        first_line: 68,
        headers: [40, 56],
        ..v11
    };
    let v13 = Layout { top: 72, through: None, position: 200, ..v12 };
    match minor {
        9 => Some(v9),
        10 => Some(Layout { slots: 352, position: 96, ..v9 }),
        11 => Some(v11),
        12 => Some(v12),
        13 => Some(v13),
        14 | 15 => Some(Layout { slots: 80, position: 208, owner: Some(74), ..v13 }),
        _ => None,
    }
}

#[derive(Clone, Copy)]
pub struct Interpreter {
    pub minor: u64,
    pub code_type: u64,
    layout: Layout,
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

impl Interpreter {
    pub fn new(minor: u64, code_type: u64) -> Option<Self> {
        layout(minor).map(|layout| Self { minor, code_type, layout })
    }

    /// Whether the running build has the sizes that the table expects. Free-threaded ones do not.
    #[allow(dead_code, reason = "only the tracer asks")]
    pub fn fits(&self, memory: &impl Memory, float_type: u64) -> bool {
        const BASIC_SIZE: u64 = 32;
        memory.word(float_type + BASIC_SIZE) == Some(24)
            && (self.minor < 11 || memory.word(self.code_type + BASIC_SIZE) == Some(self.layout.position))
    }

    /// Hands over the thread's frames, innermost first. `None` if a read failed on the way.
    pub fn walk(&self, memory: &impl Memory, thread: u64, each: impl FnMut(Frame)) -> Option<()> {
        self.walk_up_to(MOST_FRAMES, memory, thread, each)
    }

    #[inline]
    pub fn walk_up_to(
        &self,
        most: usize,
        memory: &impl Memory,
        thread: u64,
        mut each: impl FnMut(Frame),
    ) -> Option<()> {
        let mut frame = self.top(memory, thread)?;
        for _ in 0..most {
            if frame == 0 {
                break;
            }
            self.position(memory, frame)?.map(&mut each);
            frame = memory.word(frame.wrapping_add(self.layout.previous))?;
        }
        Some(())
    }

    #[inline]
    fn top(&self, memory: &impl Memory, thread: u64) -> Option<u64> {
        let top = memory.word(thread.wrapping_add(self.layout.top))?;
        self.layout.through.filter(|_| top != 0).map_or(Some(top), |field| memory.word(top.wrapping_add(field)))
    }

    /// Whether some frame of the thread runs this code. It reads nothing but the frames.
    #[allow(dead_code, reason = "only the tracer asks")]
    pub fn is_running(&self, memory: &impl Memory, thread: u64, code: u64) -> Option<bool> {
        let mut frame = self.top(memory, thread)?;
        for _ in 0..MOST_FRAMES {
            if frame == 0 || memory.word(frame.wrapping_add(self.layout.code))? & !7 == code {
                break;
            }
            frame = memory.word(frame.wrapping_add(self.layout.previous))?;
        }
        Some(frame != 0)
    }

    /// The offset of a frame's local variables.
    #[allow(dead_code, reason = "only the tracer asks")]
    pub fn slots(&self) -> u64 {
        self.layout.slots
    }

    #[allow(dead_code, reason = "only the tracer asks")]
    pub fn first_argument(&self, memory: &impl Memory, frame: Frame) -> Option<u64> {
        Some(memory.word(frame.address.wrapping_add(self.layout.slots))? & !3).filter(|&object| object != 0)
    }

    /// `Some(None)` for one of the interpreter's own frames, which run no code.
    #[inline]
    #[allow(clippy::option_option, reason = "the outer one is for a read that failed, as everywhere here")]
    pub fn position(&self, memory: &impl Memory, frame: u64) -> Option<Option<Frame>> {
        let (layout, field) = (&self.layout, |offset: u64| frame.wrapping_add(offset));
        let mut owner = [0];
        if let Some(offset) = layout.owner {
            memory.read(field(offset), &mut owner)?;
        }
        // From 3.14 the low bits of the reference are tags.
        let code = if owner[0] < 3 { memory.word(field(layout.code))? & !7 } else { 0 };
        if code == 0 || memory.word(code.wrapping_add(TYPE))? != self.code_type {
            return Some(None);
        }
        let offset = match self.minor {
            9 => u64::from(memory.int(field(layout.position))?),
            10 => u64::from(memory.int(field(layout.position))?) * 2,
            _ => memory.word(field(INSTRUCTION))?.wrapping_sub(code.wrapping_add(layout.position)),
        };
        let id = code ^ offset << 48 ^ self.fingerprint(memory, code)?.wrapping_mul(SPREAD);
        Some(Some(Frame { address: frame, code, offset, id }))
    }

    fn fingerprint(&self, memory: &impl Memory, code: u64) -> Option<u64> {
        if self.minor >= 12 {
            return memory.int(code.wrapping_add(CODE_VERSION)).map(u64::from);
        }
        self.digest(memory, code)
    }

    /// Older versions do not number their code objects: takes the end of the file's name, and both ends of the table.
    #[inline(never)]
    fn digest(&self, memory: &impl Memory, code: u64) -> Option<u64> {
        let mut hash = u64::from(memory.int(code.wrapping_add(self.layout.first_line))?);
        let table = (self.layout.table, BYTES_DATA);
        for ((field, header), at_end) in
            [((self.layout.file, self.layout.headers[0]), true), (table, false), (table, true)]
        {
            let object = memory.word(code.wrapping_add(field))?;
            let length = memory.word(object.wrapping_add(LENGTH))?;
            let (start, words) = (object.wrapping_add(header), (length / 8).min(3));
            hash = mix(hash, length);
            if at_end && field == self.layout.file && length == PROMPT.len() as u64 {
                hash = self.names(memory, code)?.fold(hash, mix);
            }
            if words == 0 {
                let mut short = [0; 8];
                memory.read(start, &mut short[..length as usize])?;
                hash = mix(hash, u64::from_ne_bytes(short));
            }
            for index in 0..words {
                hash = mix(
                    hash,
                    memory.word(start.wrapping_add(if at_end { length - 8 * (index + 1) } else { 8 * index }))?,
                );
            }
        }
        Some(hash)
    }

    pub fn source(&self, memory: &impl Memory, frame: Frame) -> Option<Source> {
        let field = |offset: u64| memory.word(frame.code.wrapping_add(offset));
        let table = field(self.layout.table)?;
        let mut entries = vec![0; memory.word(table.wrapping_add(LENGTH)).filter(|&length| length < 1 << 24)? as usize];
        memory.read(table.wrapping_add(BYTES_DATA), &mut entries)?;
        let first = memory.int(frame.code.wrapping_add(self.layout.first_line))?;
        let (file, mut function) = self.file_and_function(memory, frame.code)?;
        if file == PROMPT && function == "<module>" {
            let names: Vec<_> = self.names(memory, frame.code)?.filter_map(|name| self.string(memory, name)).collect();
            function = format!("<{}>", names.join(" "));
        }
        Some(Source { file, function, line: line_table::line(self.minor, &entries, first, frame.offset) })
    }

    /// The addresses of the first few global names and attributes that the code uses.
    fn names(&self, memory: &impl Memory, code: u64) -> Option<impl Iterator<Item = u64>> {
        const MOST: u64 = 8;
        let tuple = memory.word(code.wrapping_add(if self.minor < 11 { 64 } else { 32 }))?;
        let first = tuple.wrapping_add(if self.minor < 14 { 24 } else { 32 });
        let count = memory.word(tuple.wrapping_add(LENGTH))?.min(MOST);
        Some((0..count).filter_map(move |index| memory.word(first.wrapping_add(index * 8))))
    }

    pub fn file_and_function(&self, memory: &impl Memory, code: u64) -> Option<(String, String)> {
        let string = |offset: u64| self.string(memory, memory.word(code.wrapping_add(offset))?);
        string(self.layout.file).zip(string(self.layout.file + 8))
    }

    /// Where the characters of a string are, if they are all ASCII.
    #[allow(dead_code, reason = "only the tracer asks")]
    pub fn ascii_start(&self, memory: &impl Memory, object: u64) -> Option<u64> {
        (memory.int(object.wrapping_add(STRING_STATE))? & 0x60 == 0x60).then(|| object + self.layout.headers[0])
    }

    /// Its first 1,024 characters.
    pub fn string(&self, memory: &impl Memory, object: u64) -> Option<String> {
        let state = memory.int(object.wrapping_add(STRING_STATE))?;
        let (width, compact, ascii) = (state as usize >> 2 & 7, state & 0x20 != 0, state & 0x40 != 0);
        if !compact || !matches!(width, 1 | 2 | 4) {
            return None;
        }
        let mut bytes = vec![0; memory.word(object.wrapping_add(LENGTH))?.min(1024) as usize * width];
        memory.read(object.wrapping_add(self.layout.headers[usize::from(!ascii)]), &mut bytes)?;
        let point = |unit: &[u8]| unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
        Some(bytes.chunks(width).map(|unit| char::from_u32(point(unit)).unwrap_or('\u{fffd}')).collect())
    }
}
