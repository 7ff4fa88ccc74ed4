//! Native stacks that are cheap enough to take inside `malloc`.
//!
//! The unwinder needs a microsecond for each frame. So it is used once, to learn where on the stack each frame keeps
//! its return address. A later walk through the same frames at the same depth only reads those places.

use std::{
    ffi::{c_int, c_void},
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::unindexed;
use crate::{
    cpython::mix,
    sys::{
        abi,
        arch::{Call, unsigned},
    },
};

pub const DEPTH: usize = 48;
const DISTANCE_BITS: u32 = 20;
const DISTANCE: u64 = (1 << DISTANCE_BITS) - 1;

/// By the hash of a return address and its place: the rest of that hash, and how many words further up the next one is.
/// The distance is 0 for the last.
static NEXT: [AtomicU64; 1 << 15] = [const { AtomicU64::new(0) }; _];

/// The callers of a hook, innermost first.
pub struct QuickStack {
    addresses: [u64; DEPTH],
    length: usize,
    /// Where the last of them is on the stack.
    place: u64,
    /// The stack pointer of the frame that the last of them is in, while unwinding.
    bottom: u64,
    /// A walk ends at code in this range.
    end: Range<u64>,
}

impl QuickStack {
    /// It starts with the direct caller alone.
    pub fn new(call: &Call, end: Range<u64>) -> Self {
        let place = std::ptr::from_ref(call) as u64;
        Self { addresses: [call.caller; DEPTH], length: 1, place, bottom: 0, end }
    }

    pub fn addresses(&self) -> &[u64] {
        &self.addresses[..self.length]
    }

    fn entry(&self) -> (&'static AtomicU64, u64) {
        let hash = mix(self.addresses[self.length - 1], self.place << 16);
        (&NEXT[hash as usize % NEXT.len()], hash & !DISTANCE)
    }

    fn set_distance(&self, words: u64) {
        let (entry, hash) = self.entry();
        entry.store(hash | words, Relaxed);
    }

    /// Adds the callers that are known. Returns whether that is all of them.
    pub fn recall(&mut self) -> bool {
        while self.length < DEPTH {
            let (entry, hash) = self.entry();
            match entry.load(Relaxed) ^ hash {
                0 => break,
                distance @ 1..=DISTANCE => self.place += distance * 8,
                _ => return false,
            }
            // SAFETY: when the same function last made the same call at this depth, this was a part of its frame.
            let address = unsigned(unsafe { (self.place as *const u64).read_volatile() });
            if self.end.contains(&address) {
                break;
            }
            self.addresses[self.length] = address;
            self.length += 1;
        }
        true
    }

    /// Unwinds. It must be called on a new one, with the loader's lock held.
    pub fn learn(&mut self) {
        extern "C" fn visit(context: *mut c_void, stack: *mut c_void) -> c_int {
            const END_OF_STACK: c_int = 5;
            // SAFETY: the unwinder gave us this context, and the stack that is passed below.
            let goes_on =
                unsafe { (*stack.cast::<QuickStack>()).add(abi::_Unwind_GetIP(context), abi::_Unwind_GetCFA(context)) };
            if goes_on { 0 } else { END_OF_STACK }
        }
        self.set_distance(0);
        if unindexed::has(self.addresses[0]) {
            return;
        }
        // SAFETY: the callback has the C signature that the function expects.
        unsafe { abi::_Unwind_Backtrace(visit, std::ptr::from_mut(self).cast()) };
    }

    /// Takes a frame's return address and its stack pointer. Returns whether to go on.
    fn add(&mut self, address: u64, top: u64) -> bool {
        // First come our own frames, and then the direct caller's.
        if self.bottom == 0 {
            self.bottom = if top > self.place { top } else { 0 };
            return true;
        }
        // A frame that is out of reach is on another stack, such as the one that a signal has interrupted.
        if address == 0 || !(self.bottom..self.place + DISTANCE * 8).contains(&top) {
            return false;
        }
        // SAFETY: the words are those of the frame that returns to this address.
        let holds_it = |&place: &u64| unsigned(unsafe { (place as *const u64).read_volatile() }) == address;
        let Some(place) = (self.bottom / 8..top / 8).rev().take(4096).map(|word| word * 8).find(holds_it) else {
            return false;
        };
        self.set_distance((place - self.place) / 8);
        if self.end.contains(&address) {
            return false;
        }
        self.addresses[self.length] = address;
        (self.length, self.place, self.bottom) = (self.length + 1, place, top);
        // It is the last until another comes.
        (self.length < DEPTH).then(|| self.set_distance(0)).is_some() && !unindexed::has(address)
    }
}
