//! The live blocks and buffers of one GPU, by address.

use std::collections::BTreeMap;

use super::{
    modules::{ModuleId, Shares},
    owners::{Name, Owner, PoolKind},
    sites::SiteId,
    stacks::Stacks,
    tally::Tally,
};
use crate::model::{
    event::StackId,
    units::{Bytes, Time},
};

#[derive(Clone)]
pub struct Block {
    pub size: Bytes,
    pub pool: PoolKind,
    pub owner: Owner,
    pub site: SiteId,
    /// Zero where it is not known.
    pub stack: StackId,
    pub module: ModuleId,
    pub born: Time,
    /// Its place in the order of all allocations on this GPU.
    pub serial: u64,
    /// The agent has given it a role since the last inspection.
    pub listed: bool,
    /// It was shared with another process.
    pub sent: bool,
    /// Some of it was copied from the host, as an input is.
    pub uploaded: bool,
    /// For a buffer outside any framework.
    pub uploads: Option<Box<Uploads>>,
}

impl Block {
    pub fn new(size: Bytes, pool: PoolKind, owner: Owner, site: SiteId, born: Time) -> Self {
        let module = ModuleId::default();
        Self {
            size,
            pool,
            owner,
            site,
            stack: 0,
            module,
            born,
            serial: 0,
            listed: false,
            sent: false,
            uploaded: false,
            uploads: None,
        }
    }
}

/// Tells weights from inputs: weights are uploaded for the most part, and no byte of them twice.
#[derive(Clone, Default)]
pub struct Uploads {
    pub user: Option<Name>,
    /// From start to end.
    ranges: BTreeMap<u64, u64>,
    bytes: Bytes,
    twice: bool,
}

impl Uploads {
    pub fn by(user: Option<Name>) -> Self {
        Self { user, ..Self::default() }
    }

    /// Returns whether a buffer of `whole` bytes now looks like weights.
    pub fn add(&mut self, start: u64, size: Bytes, whole: Bytes) -> bool {
        let end = start.saturating_add(size.0);
        if !self.twice && size > Bytes::ZERO {
            match self.ranges.range_mut(..end).next_back() {
                Some((_, earlier)) if *earlier > start => self.twice = true,
                Some((_, earlier)) if *earlier == start => *earlier = end,
                _ => drop(self.ranges.insert(start, end)),
            }
            self.bytes += size;
        }
        if self.twice {
            self.ranges.clear();
        }
        !self.twice && self.bytes.0 >= whole.0 / 2
    }
}

#[derive(Default)]
pub struct Blocks {
    live: BTreeMap<u64, Block>,
    pub tally: Tally,
    pub shares: Shares,
    pub stacks: Stacks,
    by_pool: [Bytes; PoolKind::COUNT],
    pub serial: u64,
}

impl Blocks {
    pub fn insert(&mut self, address: u64, mut block: Block) {
        self.serial += 1;
        block.serial = self.serial;
        self.tally.add(&block.owner, block.site, block.size);
        self.shares.add(&block);
        self.stacks.add(&block);
        self.by_pool[block.pool.index()] += block.size;
        if let Some(stale) = self.live.insert(address, block) {
            self.discount(&stale);
        }
    }

    pub fn remove(&mut self, address: u64) -> Option<Block> {
        self.live.remove(&address).inspect(|block| self.discount(block))
    }

    fn discount(&mut self, block: &Block) {
        self.tally.remove(&block.owner, block.site, block.size);
        self.shares.remove(block);
        self.stacks.remove(block);
        self.by_pool[block.pool.index()] -= block.size;
    }

    pub fn in_pool(&self, pool: PoolKind) -> Bytes {
        self.by_pool[pool.index()]
    }

    /// The start of the block that holds `address`.
    pub fn holding(&self, address: u64) -> Option<u64> {
        let (&start, block) = self.live.range(..=address).next_back()?;
        (address - start < block.size.0).then_some(start)
    }

    pub fn get(&self, start: u64) -> Option<&Block> {
        self.live.get(&start)
    }

    /// For its flags and uploads: size, owner, site and module are counted elsewhere too.
    pub fn get_mut(&mut self, start: u64) -> Option<&mut Block> {
        self.live.get_mut(&start)
    }

    /// Gives a block another owner or module. Returns it as it was, if that changes anything.
    pub fn reassign(&mut self, start: u64, owner: Option<&Owner>, module: Option<ModuleId>) -> Option<Block> {
        let block = self.live.get_mut(&start)?;
        let (owner, module) = (owner.unwrap_or(&block.owner).clone(), module.unwrap_or(block.module));
        let former = (block.owner != owner || block.module != module).then(|| Block {
            uploads: None,
            owner: block.owner.clone(),
            ..*block
        })?;
        self.tally.transfer(&block.owner, &owner, block.site, block.size);
        (block.owner, block.module) = (owner, module);
        self.shares.remove(&former);
        self.shares.add(block);
        self.stacks.remove(&former);
        self.stacks.add(block);
        Some(former)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &Block)> {
        self.live.iter().map(|(&start, block)| (start, block))
    }

    pub fn starts_of(&self, wanted: impl Fn(&Block) -> bool) -> Vec<u64> {
        self.iter().filter(|(_, block)| wanted(block)).map(|(start, _)| start).collect()
    }

    /// Each block that overlaps a range, with the size of the overlap.
    pub fn overlapping(&self, start: u64, size: Bytes) -> impl Iterator<Item = (u64, &Block, Bytes)> {
        let end = start.saturating_add(size.0);
        self.live.range(self.holding(start).unwrap_or(start)..end.max(start)).map(move |(&at, block)| {
            (at, block, Bytes(at.saturating_add(block.size.0).min(end).saturating_sub(at.max(start))))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_may_come_in_parts_but_no_byte_twice() {
        let (mut uploads, whole) = (Uploads::default(), Bytes(300));
        assert!(!uploads.add(1000, Bytes(100), whole));
        assert!(uploads.add(1200, Bytes(100), whole));
        assert!(uploads.add(1100, Bytes(100), whole));
        assert!(!uploads.add(1150, Bytes(1), whole));
    }
}
