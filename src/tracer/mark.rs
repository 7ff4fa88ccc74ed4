//! A mark, which waits until the collector has recorded the moment.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::{
    channel, heap, sys,
    wire::{Control, MARK_WAIT, Message},
};

const LONGEST_NAME: usize = 256;

/// Returns whether the collector recorded the mark in time.
pub fn drop_and_wait(name: &[u8]) -> bool {
    let (Some(ring), Some(local)) = (channel::ring(), channel::local()) else { return false };
    heap::report_arenas();
    let (sequence, start) = (local.marks.fetch_add(1, Relaxed) + 1, sys::now());
    if !channel::send(Message::Mark { sequence, name: &name[..name.len().min(LONGEST_NAME)] }) {
        return false;
    }
    while ring.control(Control::Marked).load(Acquire) < sequence {
        if sys::now() - start > MARK_WAIT || !channel::is_heard(ring) {
            return false;
        }
        sys::sleep(500_000);
    }
    true
}
