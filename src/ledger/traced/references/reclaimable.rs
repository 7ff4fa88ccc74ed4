//! What collecting garbage, or shared tensors, would give back to the driver once the caches are emptied too.
//!
//! That is not the size of the tensors: a pool returns a segment only when its last block has gone, and then all of it.

use super::{Array, Inspected};
use crate::{
    ledger::traced::{account::Account, blocks::Block, owners::PoolKind},
    model::record::{Reclaimable, Reference, ReferenceKind},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FreedBy {
    Collection,
    SharedCollection,
    Nothing,
}

impl Inspected {
    /// `entries` are those of the detail that this is for.
    pub(super) fn reclaimable(&self, entries: &[Reference], account: &Account) -> Reclaimable {
        let mut sums = Reclaimable::default();
        if !entries.iter().any(|entry| matches!(entry.kind, ReferenceKind::Garbage | ReferenceKind::Ipc)) {
            return sums;
        }
        for (start, segment) in account.pools.segments_of(PoolKind::PYTORCH) {
            let blocks = account.blocks.overlapping(start, segment.size);
            match blocks.map(|(start, block, _)| self.freed_by(start, block)).max() {
                _ if account.pools.keeper_of(start, segment).is_some() => {}
                Some(FreedBy::Collection) => sums.garbage += segment.size,
                Some(FreedBy::SharedCollection) => sums.shared += segment.size,
                Some(FreedBy::Nothing) | None => {}
            }
        }
        // The segments of the other pools are not known well enough.
        for (start, block) in account.blocks.iter().filter(|(_, block)| block.pool != PoolKind::PYTORCH) {
            if self.freed_by(start, block) == FreedBy::Collection {
                sums.garbage_at_most += block.size;
            }
        }
        for Array { pool, size, tag, .. } in &self.arrays {
            if pool.can_release() && self.entries[tag.entry].is_collectable() {
                sums.garbage_at_most += *size;
            }
        }
        sums
    }

    fn freed_by(&self, start: u64, block: &Block) -> FreedBy {
        let was_inspected = self.ended.is_some_and(|(_, serial)| block.serial <= serial) && self.cut_short.is_none();
        match self.blocks.get(&start).filter(|tag| tag.serial == block.serial) {
            Some(tag) if !self.entries[tag.entry].is_collectable() => FreedBy::Nothing,
            Some(_) if !block.sent => FreedBy::Collection,
            Some(_) => FreedBy::SharedCollection,
            None if block.sent && was_inspected => FreedBy::SharedCollection,
            None => FreedBy::Nothing,
        }
    }
}
