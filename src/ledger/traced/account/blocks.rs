//! The live blocks and buffers of one GPU by address, with running sums of them by owner, module and stack.

use std::collections::BTreeMap;

use super::{
    block::{Block, ModuleId},
    owners::{Owner, PoolKind},
    shares::{BytesByStack, Shares},
    tally::Tally,
};
use crate::model::units::Bytes;

#[derive(Default)]
pub struct Blocks {
    live: BTreeMap<u64, Block>,
    tally: Tally,
    shares: Shares,
    stacks: BytesByStack,
    by_pool: [Bytes; PoolKind::COUNT],
    serial: u64,
}

impl Blocks {
    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    pub fn shares(&self) -> &Shares {
        &self.shares
    }

    pub fn stacks(&self) -> &BytesByStack {
        &self.stacks
    }

    /// The serial number of the latest block, whether or not it is still alive.
    pub fn serial(&self) -> u64 {
        self.serial
    }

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

    /// Removes the blocks that `wanted` accepts, and returns them with their addresses.
    pub fn remove_all(&mut self, wanted: impl Fn(&Block) -> bool) -> Vec<(u64, Block)> {
        self.starts_of(wanted).into_iter().filter_map(|start| Some((start, self.remove(start)?))).collect()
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

    /// Use this only to change a block's flags and uploads. Its size, owner, site and module are part of the sums.
    pub fn get_mut(&mut self, start: u64) -> Option<&mut Block> {
        self.live.get_mut(&start)
    }

    /// Gives a block another owner or module. If that changes anything, returns the block as it was before.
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

    /// The blocks of a storage, with their starts. One that has borrowed its memory may lie over many, with gaps between.
    pub fn under(&self, (address, size): (u64, Bytes), is_borrowed: bool) -> impl Iterator<Item = (u64, &Block)> {
        let size = if is_borrowed { size.max(Bytes(1)) } else { Bytes(1) };
        self.overlapping(address, size).map(|(start, block, _)| (start, block))
    }

    /// Each block that overlaps a range, with the size of the overlap.
    pub fn overlapping(&self, start: u64, size: Bytes) -> impl Iterator<Item = (u64, &Block, Bytes)> {
        let end = start.saturating_add(size.0);
        self.live.range(self.holding(start).unwrap_or(start)..end.max(start)).map(move |(&at, block)| {
            (at, block, Bytes(at.saturating_add(block.size.0).min(end).saturating_sub(at.max(start))))
        })
    }
}
