//! Decides which blocks are parameters, buffers, gradients and optimizer state.

use rustc_hash::FxHashSet;

use crate::{
    ledger::traced::account::{Block, Change, Owner},
    model::{bands::Band, event::Role, units::Bytes},
};

#[derive(Default)]
pub struct Roles {
    /// The sizes of the blocks that have been known to be gradients.
    gradient_sizes: FxHashSet<Bytes>,
}

impl Roles {
    /// Gives a role to the blocks that hold these addresses.
    pub fn assign(&mut self, role: Role, addresses: &[u64], account: &mut Change) {
        let owner = Owner::of(role);
        for &address in addresses.iter().filter(|_| !matches!(role, Role::Engine | Role::ExecutionContext)) {
            let Some(start) = account.blocks.holding(address) else { continue };
            account.set_owner(start, &owner, true);
            let Some(block) = account.blocks.get_mut(start) else { continue };
            block.listed = true;
            self.gradient_sizes.extend((role == Role::Gradients).then_some(block.size));
        }
    }

    /// For an optimizer step at which the agent had no time to list the gradients. A block is taken for one if the
    /// backward pass has left it alive and it has the size of a known gradient.
    pub fn guess_gradients(&self, account: &mut Change) {
        let is_likely = |block: &Block| {
            [Owner::BACKWARD, Owner::GATHERED].contains(&block.owner) && self.gradient_sizes.contains(&block.size)
        };
        for start in account.blocks.starts_of(is_likely) {
            account.set_owner(start, &Owner::GRADIENTS.guessed(), true);
        }
    }
}

/// Takes out of `model` each block up to `serial` that has not been given a role since the last inspection.
///
/// A guess that was never confirmed was wrong all along, so the peaks are corrected too. A role that was confirmed
/// earlier has only just ended, so the peaks keep it.
pub fn withdraw_unlisted(account: &mut Change, serial: u64) {
    for start in account.blocks.starts_of(|block| block.serial <= serial) {
        let Some(block) = account.blocks.get_mut(start) else { continue };
        let listed = std::mem::take(&mut block.listed);
        let is_known_otherwise = block.uploads.is_some() || block.pool.is_arena() || block.object != 0;
        if block.owner.band == Band::Model && !listed && !is_known_otherwise && block.owner != Owner::BUCKETS {
            let guessed = block.owner.estimated;
            account.set_owner(start, &Owner::TENSORS, guessed);
        }
    }
}
