//! The ring through which one traced process speaks to the collector.
//!
//! The ring is a run of 64-bit words. A message is a header, a time, a thread, its numbers, then its text.
//! Writers claim room with one compare-and-swap and never wait. They set the header's top bit last, to commit it.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release, SeqCst},
};

use super::Message;

const CONTROL_WORDS: usize = 512;
const DATA_WORDS: usize = 1 << 18;
/// The table of `samples` comes last.
pub const TABLE_WORDS: usize = 1 << 20;
pub const RING_WORDS: usize = CONTROL_WORDS + DATA_WORDS + TABLE_WORDS;
/// Room that a flood of pool blocks leaves for driver events and marks.
const RESERVED_WORDS: usize = DATA_WORDS / 4;
const MOST_TEXT: usize = 1 << 18;
pub const MOST_NUMBERS: usize = 0xff;
const LEAD_WORDS: usize = 3;
const COMMITTED: u64 = 1 << 63;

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
    /// Set by the collector after an inventory: the agent is to list the pools, at its next inspection.
    ListOlder = 33,
    /// The `Request::bit` of each request that is waiting.
    Requests = 40,
    /// Counts requests. The job's request thread sleeps on its low half, as a futex.
    Asked = 41,
    /// What `Asked` was when the requests that were last finished were taken up.
    Answered = 42,
    /// Set while a request thread runs. In a process that has not started CUDA, one runs only when there is work.
    Serving = 43,
    /// Set by a process that has Python in it, and so can answer requests.
    HasPython = 44,
    /// Set by the collector: the bytes that the job can still take before the kernel kills it. Zero if not known.
    Room = 48,
    /// How many layers of the table of samples have been used.
    Layers = 56,
    /// Set by the collector as that table fills: how many times the interval between samples is doubled.
    Doublings = 57,
    /// Raised by the collector when it has dropped descriptions of sites. It is a part of each site's id.
    SiteGeneration = 58,
    /// Set when a `Message::Unmapped` was dropped, so that any mapping may be gone.
    LostUnmappings = 59,
    /// Counts the process's forks.
    Forks = 60,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    pub thread: u64,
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

    /// Whether at least half of the ring is free.
    pub fn has_room(self) -> bool {
        let [head, tail] = [Control::Head, Control::Tail].map(|word| self.control(word).load(Relaxed));
        head.wrapping_sub(tail) <= DATA_WORDS as u64 / 2
    }

    /// Posts a request, and returns the sequence number that its answer will reach. The caller wakes `Control::Asked`.
    pub fn ask(self, request: super::Request) -> u64 {
        self.control(Control::Requests).fetch_or(request.bit(), Relaxed);
        self.control(Control::Asked).fetch_add(1, Release).wrapping_add(1)
    }

    /// Whether a request is waiting, and no thread of the job's is there to take it up.
    pub fn is_unheard(self) -> bool {
        self.control(Control::Requests).load(SeqCst) != 0 && self.control(Control::Serving).load(SeqCst) == 0
    }

    /// Counts a drop and returns false if there is no room.
    #[inline(always)]
    #[allow(clippy::inline_always, reason = "a message of a known size compiles to a few stores")]
    pub fn write(self, stamp: Stamp, message: Message) -> bool {
        let (room, dropped) = if message.is_plentiful() {
            (DATA_WORDS - RESERVED_WORDS, Control::DroppedPlentiful)
        } else {
            (DATA_WORDS, Control::DroppedVital)
        };
        message.encode(
            #[inline(always)]
            |kind, fields, list, text| {
                let list = &list[..list.len().min(MOST_NUMBERS - fields.len())];
                let text = &text[..text.len().min(MOST_TEXT)];
                let header = u64::from(kind) << 40 | ((fields.len() + list.len()) as u64) << 32 | text.len() as u64;
                let claim = |head: u64| {
                    let end = head.wrapping_add(length_of(header) as u64);
                    (end.saturating_sub(self.control(Control::Tail).load(Acquire)) <= room as u64).then_some(end)
                };
                let Ok(start) = self.control(Control::Head).fetch_update(Relaxed, Relaxed, claim) else {
                    self.control(dropped).fetch_add(1, Relaxed);
                    return false;
                };
                let mut position = start;
                let mut put = |word: u64| {
                    self.word(position).store(word, Relaxed);
                    position = position.wrapping_add(1);
                };
                // The length goes first, so that a message whose writer was killed can be stepped over.
                [header, stamp.time, stamp.thread].iter().chain(fields).chain(list).copied().for_each(&mut put);
                for chunk in text.chunks(8) {
                    let mut bytes = [0; 8];
                    bytes[..chunk.len()].copy_from_slice(chunk);
                    put(u64::from_ne_bytes(bytes));
                }
                self.word(start).store(header | COMMITTED, Release);
                true
            },
        )
    }

    /// Moves the committed messages to the end of `out`, still encoded, and frees their room. With `writers_gone`,
    /// unfinished ones are skipped instead of awaited.
    ///
    /// The job can write anything here, so no length is trusted further than the ring's own size.
    pub fn drain_into(self, writers_gone: bool, out: &mut Vec<u64>) {
        let mut tail = self.control(Control::Tail).load(Relaxed);
        let mut waiting = self.control(Control::Head).load(Acquire).wrapping_sub(tail).min(DATA_WORDS as u64);
        while waiting > 0 {
            let header = self.word(tail).load(Acquire);
            let committed = header & COMMITTED != 0;
            if !committed && !writers_gone {
                break;
            }
            let declared = if header == 0 { 1 } else { length_of(header) as u64 };
            let (length, start) = (declared.min(waiting), out.len());
            out.extend((0..length).map(|offset| {
                let word = self.word(tail.wrapping_add(offset));
                let value = word.load(Relaxed);
                word.store(0, Relaxed);
                value
            }));
            (tail, waiting) = (tail.wrapping_add(length), waiting - length);
            if committed && length == declared {
                out[start] = header;
            } else {
                out.truncate(start);
                // A header with no kind stands for a committed message that overruns the ring, so that it is counted.
                out.extend([0xff << 40, 0, 0].into_iter().filter(|_| committed));
            }
        }
        self.control(Control::Tail).store(tail, Release);
    }
}

/// In words.
fn length_of(header: u64) -> usize {
    LEAD_WORDS + ((header >> 32) as usize & MOST_NUMBERS) + (header as u32 as usize).div_ceil(8)
}

/// The messages in what `Ring::drain_into` gave. One that cannot be decoded is `None`.
pub fn decode_all(mut words: &[u64]) -> impl Iterator<Item = (Stamp, Option<Message<'_>>)> {
    std::iter::from_fn(move || {
        let header = *words.first()?;
        let (&[_, time, thread], rest) = words.split_off(..length_of(header))?.split_first_chunk()?;
        let (numbers, packed) = rest.split_at((header >> 32) as usize & MOST_NUMBERS);
        // SAFETY: words can be read as bytes, and `length_of` counted enough of them for the text.
        let text = unsafe { std::slice::from_raw_parts(packed.as_ptr().cast(), header as u32 as usize) };
        Some((Stamp { time, thread }, Message::decode((header >> 40) as u8, numbers, text)))
    })
}
