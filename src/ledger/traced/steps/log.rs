//! The blocks of one step, and which of them would grow with the batch.
//!
//! A block does, unless it lives through the step, is part of the model, is an optimizer's or a sharded weight's scratch
//! space, is left by the backward pass, or is a copy of a weight.

use crate::{
    ledger::traced::{
        blocks::{Block, Blocks},
        modules::{ModuleId, Modules, Share},
        owners::Owner,
    },
    model::{bands::Band, event::Role, record::Need, units::Bytes},
};

/// A longer step gives no estimate.
const LONGEST: usize = 500_000;
/// The end of a block that has outlived the log.
const ALIVE: usize = usize::MAX;

#[derive(Clone)]
pub struct Entry {
    address: u64,
    serial: u64,
    pub size: Bytes,
    pub module: ModuleId,
    pub backward: bool,
    /// The process's bytes in use with it.
    in_use: Bytes,
    /// How many blocks had been taken when it was freed.
    end: usize,
    /// As it was when it was freed, or when the log was settled.
    share: Option<Share>,
    is_fixed: bool,
}

#[derive(Clone, Default)]
#[allow(clippy::struct_excessive_bools, reason = "independent facts")]
pub struct Log {
    /// The serial number of the last block before this step, and before the previous one.
    pub start: u64,
    previous_start: u64,
    pub entries: Vec<Entry>,
    /// Blocks of the previous step that grow with the batch and were freed in this one: each one's size and end.
    leftovers: Vec<(Bytes, usize)>,
    has_forward: bool,
    has_backward: bool,
    /// It replaced a KV cache that the previous step left.
    pub goes_on: bool,
    /// Some of its blocks were not seen.
    pub is_partial: bool,
}

fn is_fixed(block: &Block) -> bool {
    block.owner.band == Band::Model
        || [Owner::OPTIMIZER_STEP, Owner::GATHERED, Owner::AUTOCAST_COPIES].contains(&block.owner)
}

/// The pool leaves a large block unsplit when less than this would remain.
fn is_about(size: Bytes, wanted: u64) -> bool {
    size.0.abs_diff(wanted) < if wanted > 1 << 20 { 1 << 20 } else { 512 }
}

impl Entry {
    pub fn is_alive(&self) -> bool {
        self.end == ALIVE
    }
}

impl Log {
    pub fn after(start: u64, previous_start: u64) -> Self {
        Self { start, previous_start, ..Self::default() }
    }

    pub fn has_passes(&self) -> bool {
        self.has_forward || self.has_backward
    }

    pub fn has_backward(&self) -> bool {
        self.has_backward
    }

    pub fn take(&mut self, address: u64, block: &Block, backward: bool, in_use: Bytes) {
        self.has_forward |= block.module.is_some() && !backward;
        self.has_backward |= backward;
        self.is_partial |= self.entries.len() >= LONGEST;
        if self.is_partial {
            self.entries = Vec::new();
            return;
        }
        let Block { serial, size, module, .. } = *block;
        let (share, is_fixed) = (Share::of(&block.owner), is_fixed(block));
        self.entries.push(Entry { address, serial, size, module, backward, in_use, end: ALIVE, share, is_fixed });
    }

    pub fn give(&mut self, block: &Block) {
        let end = self.entries.len();
        if let Ok(index) = self.entries.binary_search_by_key(&block.serial, |entry| entry.serial) {
            let entry = &mut self.entries[index];
            (entry.end, entry.share, entry.is_fixed) = (end, Share::of(&block.owner), is_fixed(block));
        } else if (self.previous_start + 1..=self.start).contains(&block.serial) && !self.is_partial {
            self.goes_on |= self.has_forward && block.owner == Owner::of(Role::KvCache);
            let scales = !is_fixed(block) && block.owner != Owner::BACKWARD && self.leftovers.len() < LONGEST;
            self.leftovers.extend(scales.then_some((block.size, end)));
        }
    }

    /// Takes the roles that the blocks which are still alive have now.
    pub fn settle(&mut self, blocks: &Blocks) {
        for entry in self.entries.iter_mut().filter(|entry| entry.is_alive()) {
            if let Some(block) = blocks.get(entry.address).filter(|block| block.serial == entry.serial) {
                (entry.share, entry.is_fixed) =
                    (Share::of(&block.owner), is_fixed(block) || block.owner.band == Band::Libraries);
            }
        }
    }

    /// For each entry, whether it grows with the batch.
    pub fn scaling(&self, modules: &Modules) -> Vec<bool> {
        let mut scales: Vec<_> = self.entries.iter().map(|entry| !entry.is_fixed).collect();
        // Where the backward pass that an entry is in had ended. A failure may have cut the last one short.
        let mut after_backward = None;
        for (index, entry) in self.entries.iter().enumerate().rev() {
            after_backward = if entry.backward { after_backward } else { Some(index) };
            scales[index] &= !(entry.backward && after_backward.is_some_and(|after| entry.end > after));
        }
        let (weights, mut first) = (modules.weights_by_user(), 0);
        for call in self.entries.chunk_by(|one, next| (one.module, one.backward) == (next.module, next.backward)) {
            let own = weights.get(&modules.address(call[0].module)).map_or(&[][..], Vec::as_slice);
            // Autocast halves a weight, and the backward pass makes a gradient in either size.
            let halves = own.iter().map(|weight| weight.0 / 2);
            let mut copies: Vec<_> =
                halves.chain(own.iter().map(|weight| weight.0).filter(|_| call[0].backward)).collect();
            // The last block of a forward call is its result.
            for (index, entry) in (first..).zip(&call[..call.len() - usize::from(!call[0].backward)]) {
                if let Some(found) = copies.iter().position(|&copy| is_about(entry.size, copy)) {
                    copies.swap_remove(found);
                    scales[index] = false;
                }
            }
            first += call.len();
        }
        scales
    }

    /// What was in use as each block was taken.
    pub fn needs(&self, modules: &Modules) -> Vec<Need> {
        let (count, scales) = (self.entries.len(), self.scaling(modules));
        let mut freed = vec![Bytes::ZERO; count + 1];
        let lives = self.entries.iter().zip(&scales).filter(|(_, scales)| **scales).map(|(it, _)| (it.size, it.end));
        for (size, end) in lives.chain(self.leftovers.iter().copied()) {
            freed[end.min(count)] += size;
        }
        // An optimizer makes its state in its first step, and every later one has it from the start.
        let is_new_state =
            |entry: &&Entry| entry.share == Some(Share::Optimizer) && entry.is_alive() && self.previous_start == 0;
        let mut state_to_come: Bytes = self.entries.iter().filter(is_new_state).map(|entry| entry.size).sum();
        let mut scaling: Bytes = self.leftovers.iter().map(|&(size, _)| size).sum();
        let need = |((entry, scales), freed): ((&Entry, bool), Bytes)| {
            scaling = scaling - freed + if scales { entry.size } else { Bytes::ZERO };
            state_to_come -= if is_new_state(&entry) { entry.size } else { Bytes::ZERO };
            Need { fixed: entry.in_use - scaling + state_to_come, scaling }
        };
        self.entries.iter().zip(scales).zip(freed).map(need).collect()
    }

    /// The bytes that grow with the batch, and are still alive.
    pub fn scaling_now(&self, scales: &[bool]) -> Bytes {
        self.entries
            .iter()
            .zip(scales)
            .filter(|(entry, scales)| **scales && entry.is_alive())
            .map(|(it, _)| it.size)
            .sum()
    }
}
