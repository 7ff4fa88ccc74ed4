//! The ring through which one traced process speaks to the collector. Standard library only: the tracer shares it.
//!
//! The ring is a run of 64-bit words. A record is a header, a time, a thread, its numbers, then its
//! text. Writers claim room with one compare-and-swap and never wait; the header's top bit is set last.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

/// Names the collector's socket, in the abstract namespace.
pub const SOCKET_VARIABLE: &str = "VRAMSCOPE_COLLECTOR";

const CONTROL_WORDS: usize = 512;
const DATA_WORDS: usize = 1 << 18;
pub const RING_WORDS: usize = CONTROL_WORDS + DATA_WORDS;
/// Room that a flood of pool blocks leaves for driver events and marks.
const RESERVED_WORDS: usize = DATA_WORDS / 4;
pub const MOST_TEXT: usize = 1 << 18;
const MOST_NUMBERS: usize = 0xff;
const LEAD_WORDS: usize = 3;
const COMMITTED: u64 = 1 << 63;

macro_rules! numbered {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$doc])* $variant,)* }

        impl $name {
            pub fn from_number(number: u64) -> Option<Self> {
                [$(Self::$variant,)*].get(number as usize).copied()
            }
        }
    };
}

numbered! {
    /// Each kind's numbers are listed in order. `stack` is a `Stack`'s id, or 0; `callers` are return addresses.
    Kind {
        /// start, end, bias; text: path
        Object,
        /// An `ioctl` that may change the driver's total is under way.
        Enter,
        /// It ended and changed nothing.
        Leave,
        /// root, parent, handle, size, pinned host memory, stack, callers...
        Allocate,
        /// root, handle
        Free,
        /// root, handle, device instance
        DeviceHandle,
        /// device instance; text: UUID
        GpuUuid,
        /// request
        UnknownLayout,
        /// CUDA ordinal; text: the UUID's 16 bytes
        Ordinal,
        /// `Via`, address or handle, size, ordinal, stack, callers...
        Buffer,
        /// address or handle
        Release,
        /// address, size, handle
        Map,
        /// address, size
        Unmap,
        /// address, size, and the source where that may be on a device too
        Upload,
        /// size, ordinal, stack, by PyTorch
        Refused,
        /// `Stage`, signed change of anonymous resident bytes
        HostCost,
        /// address, signed size, total allocated, ordinal, stack, on an autograd thread
        Block,
        /// address
        Workspace,
        /// id, line; text: file, NUL, function
        Frame,
        /// id, frame ids from the innermost...
        Stack,
        /// minor version, main thread's state or 0 if the layout is unknown, address of `PyCode_Type`
        Python,
        /// bytes of `malloc`'s arenas that a trim would not return
        Malloc,
        /// text: one message of the agent
        Agent,
        /// sequence number; text: name
        Mark,
        /// The process is exiting of its own accord.
        Leaving,
    }
}

numbered! {
    /// The driver call behind a `Buffer`.
    Via { Plain, Pooled, Handle, }
}

numbered! {
    /// What the driver was doing while host memory moved.
    Stage { StartUp, Kernels, }
}

impl Kind {
    /// Whether it may be dropped to keep room for the rest.
    fn is_plentiful(self) -> bool {
        matches!(self, Self::Block | Self::Workspace | Self::Frame | Self::Stack | Self::Upload | Self::HostCost)
    }
}

/// Words at the front of the ring. Those that are written often have a cache line each.
#[derive(Clone, Copy)]
pub enum Control {
    Head = 0,
    Tail = 8,
    /// When the collector last looked, so that a mark does not wait for one that is gone.
    Heartbeat = 16,
    /// The highest sequence number of a mark that the collector has recorded.
    Marked = 17,
    DroppedPlentiful = 24,
    DroppedVital = 25,
    /// Set by the collector after drops: the agent is to list the pool's live blocks.
    Resynchronise = 32,
}

pub struct RawMessage<'a> {
    pub kind: Kind,
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    pub thread: u64,
    pub numbers: &'a [u64],
    pub text: &'a [u8],
}

#[derive(Clone, Copy)]
pub struct Ring<'a>(pub &'a [AtomicU64; RING_WORDS]);

impl<'a> Ring<'a> {
    pub fn control(self, word: Control) -> &'a AtomicU64 {
        &self.0[word as usize]
    }

    fn word(self, position: u64) -> &'a AtomicU64 {
        &self.0[CONTROL_WORDS + position as usize % DATA_WORDS]
    }

    /// A word in each of the two cache lines that the next few records will reach.
    pub fn ahead(self) -> [&'a AtomicU64; 2] {
        let head = self.control(Control::Head).load(Relaxed);
        [24, 32].map(|words| self.word(head.wrapping_add(words)))
    }

    /// Counts a drop and returns false if there is no room.
    #[inline(always)]
    #[allow(clippy::inline_always, reason = "a record of a known size compiles to a few stores")]
    pub fn write(self, record: &RawMessage) -> bool {
        let numbers = &record.numbers[..record.numbers.len().min(MOST_NUMBERS)];
        let text = &record.text[..record.text.len().min(MOST_TEXT)];
        let length = (LEAD_WORDS + numbers.len() + text.len().div_ceil(8)) as u64;
        let (room, dropped) = if record.kind.is_plentiful() {
            (DATA_WORDS - RESERVED_WORDS, Control::DroppedPlentiful)
        } else {
            (DATA_WORDS, Control::DroppedVital)
        };
        let claim = |head: u64| {
            let end = head.wrapping_add(length);
            (end.saturating_sub(self.control(Control::Tail).load(Acquire)) <= room as u64).then_some(end)
        };
        let Ok(start) = self.control(Control::Head).fetch_update(Relaxed, Relaxed, claim) else {
            self.control(dropped).fetch_add(1, Relaxed);
            return false;
        };
        let header = (record.kind as u64) << 40 | (numbers.len() as u64) << 32 | text.len() as u64;
        let mut position = start;
        let mut put = |word: u64| {
            self.word(position).store(word, Relaxed);
            position = position.wrapping_add(1);
        };
        // The length goes first, so that a record whose writer was killed can be stepped over.
        [header, record.time, record.thread].into_iter().chain(numbers.iter().copied()).for_each(&mut put);
        for chunk in text.chunks(8) {
            let mut bytes = [0; 8];
            bytes[..chunk.len()].copy_from_slice(chunk);
            put(u64::from_le_bytes(bytes));
        }
        self.word(start).store(header | COMMITTED, Release);
        true
    }

    /// Hands over each complete record, in order. With `writers_gone`, unfinished ones are skipped, not awaited.
    ///
    /// The job can write anything here: nothing read is trusted further than the ring's own size.
    pub fn drain(self, writers_gone: bool, mut each: impl FnMut(&RawMessage)) {
        let mut tail = self.control(Control::Tail).load(Relaxed);
        let mut waiting = self.control(Control::Head).load(Acquire).wrapping_sub(tail).min(DATA_WORDS as u64);
        let (mut words, mut text) = (Vec::new(), Vec::new());
        while waiting > 0 {
            let header = self.word(tail).load(Acquire);
            let committed = header & COMMITTED != 0;
            if !committed && !writers_gone {
                break;
            }
            let (count, text_length) = ((header >> 32) as usize & MOST_NUMBERS, header as u32 as usize);
            let declared = if header == 0 { 1 } else { LEAD_WORDS + count + text_length.div_ceil(8) };
            let length = (declared as u64).min(waiting);
            words.clear();
            for offset in 0..length {
                let word = self.word(tail.wrapping_add(offset));
                words.push(word.load(Relaxed));
                word.store(0, Relaxed);
            }
            (tail, waiting) = (tail.wrapping_add(length), waiting - length);
            let whole = committed && words.len() == declared && text_length <= MOST_TEXT;
            if let Some(kind) = Kind::from_number(header >> 40 & 0xff).filter(|_| whole) {
                let (numbers, packed) = words[LEAD_WORDS..].split_at(count);
                text.clear();
                text.extend(packed.iter().flat_map(|word| word.to_le_bytes()).take(text_length));
                each(&RawMessage { kind, time: words[1], thread: words[2], numbers, text: &text });
            }
        }
        self.control(Control::Tail).store(tail, Release);
    }
}
