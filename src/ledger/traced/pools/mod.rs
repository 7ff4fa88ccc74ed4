//! What the frameworks report about their pools: each of PyTorch's blocks, and the counters of the others.

mod pytorch;

pub use self::pytorch::PyTorchBlocks;
use super::{
    account::{Gpus, Owner, PoolKind},
    scope::Scope,
};
use crate::model::event::{Agent, Purpose};

/// Takes those of the agent's messages that give a pool's counters or settings, and ignores the rest.
pub fn apply(message: &Agent, gpus: &mut Gpus, scope: &mut Scope) {
    match *message {
        Agent::Cap { ordinal, bytes } => {
            if let Some(gpu) = gpus.at_ordinal(ordinal, scope.machine) {
                gpu.grow(scope, |account| account.cap = bytes);
            }
        }
        Agent::Pool { allocator, ordinal, size, used } => {
            if let Some(gpu) = gpus.at_ordinal(ordinal, scope.machine) {
                gpu.change(scope, |account| account.pools.set_counters(PoolKind::Of(allocator), size, used));
            }
        }
        Agent::PoolPeak { allocator, ordinal, used } => {
            if let Some(gpu) = gpus.at_ordinal(ordinal, scope.machine) {
                gpu.grow(scope, |account| account.pools.set_most_used(PoolKind::Of(allocator), used));
            }
        }
        Agent::PrivatePools(ref segments) => {
            gpus.iter_mut().for_each(|gpu| gpu.change(scope, |account| account.pools.set_private(segments)));
        }
        Agent::Queued(allocator, ref addresses) => {
            let owner = PoolKind::Of(allocator).free_owner();
            for &address in addresses {
                gpus.set_owner(address, &owner, false, scope);
                gpus.set_preexisting_owner(address, &owner, scope);
            }
        }
        _ => {}
    }
}

/// PyTorch keeps the block at this address for a purpose of its own.
pub fn keep_for(address: u64, purpose: Purpose, gpus: &mut Gpus, scope: &mut Scope) {
    let owner = match purpose {
        Purpose::AlgorithmSearch => &Owner::ALGORITHM_SEARCH,
        Purpose::AutocastCopy => &Owner::AUTOCAST_COPIES,
    };
    gpus.set_owner(address, owner, true, scope);
}

/// The block at this address was shared with another process.
pub fn note_sent(address: u64, gpus: &mut Gpus, scope: &mut Scope) {
    if let Some((gpu, start)) = gpus.block_holding(address) {
        gpu.change(scope, |account| account.blocks.get_mut(start).into_iter().for_each(|block| block.sent = true));
    }
}
