//! What the Python agent says: roles, holders and the counters of other pools.

use super::{
    Phase, Scope, Traced,
    blocks::Block,
    owners::{Owner, PoolKind},
    sites::SiteId,
};
use crate::model::{
    bands::Band,
    event::{Agent, Role},
    record::Allocator,
    units::Bytes,
};

impl Traced {
    pub(super) fn agent(&mut self, message: Agent, scope: &mut Scope) {
        match message {
            Agent::RolesBegin => self.each_block(|_| true, |block| block.listed = false),
            Agent::Role { role, addresses } => self.give_role(role, &addresses),
            Agent::RolesWhole => self.withdraw_unlisted_roles(),
            Agent::Step => self.guess_gradients(),
            Agent::HostParameters(bytes) => self.host.inside.parameters = bytes,
            Agent::PinnedCache(bytes) => self.host.inside.pinned_cache = bytes,
            Agent::Pool { allocator, ordinal, size, used } => {
                let pool = if allocator == Allocator::Jax { PoolKind::Jax } else { PoolKind::CuPy };
                let device = self.device_at(ordinal, scope.machine);
                if let Some(gpu) = self.gpus.get_mut(&device) {
                    gpu.before_change();
                    gpu.pools.set_counters(pool, size, used);
                }
            }
            Agent::CuPyBlocks { ordinal, addresses } => {
                let device = self.device_at(ordinal, scope.machine);
                self.gpus.get_mut(&device).into_iter().for_each(|gpu| gpu.pools.set_cupy_blocks(&addresses));
            }
            Agent::GraphPools(segments) => {
                self.gpus.values_mut().for_each(|gpu| gpu.pools.graphs.clone_from(&segments));
            }
            Agent::Blocks { ordinal, blocks } => self.find_again(ordinal, blocks, scope),
            Agent::BlocksEnd => {
                self.lost = None;
                for gpu in self.gpus.values_mut() {
                    gpu.before_change();
                    gpu.pools.account(PoolKind::PyTorch).unseen = Bytes::ZERO;
                }
                self.say_drops(scope);
            }
            Agent::HoldersBegin => self.gpus.values_mut().for_each(|gpu| gpu.holders.clear()),
            Agent::Holder { addresses, name } => {
                for address in addresses {
                    let Some((gpu, start)) = self.block_holding(address) else { continue };
                    let serial = gpu.blocks.get(start).map_or(0, |block| block.serial);
                    gpu.holders.entry(start).or_insert_with(|| (serial, name.clone()));
                }
                return;
            }
            Agent::Cell { number, file } => self.sites.name_cell(file, number),
            Agent::Ending => self.phase = Phase::Ending,
            Agent::Trouble { part, error } => scope.notice(
                &format!("agent {part}"),
                &format!("the Python agent's {part} failed with {error}, so some owners may be missing"),
            ),
            Agent::UnknownPython { minor } => scope.notice(
                "python",
                &format!("this build of Python 3.{minor} is not one whose frames can be read, so there are no lines"),
            ),
        }
        self.gpus.values_mut().for_each(|gpu| gpu.observe(scope));
    }

    fn each_block(&mut self, wanted: impl Fn(&Block) -> bool, change: impl Fn(&mut Block)) {
        for gpu in self.gpus.values_mut() {
            for start in gpu.blocks.starts_of(&wanted) {
                gpu.blocks.get_mut(start).into_iter().for_each(&change);
            }
        }
    }

    fn give_role(&mut self, role: Role, addresses: &[u64]) {
        let owner = Owner::of(role);
        for &address in addresses {
            let Some((gpu, start)) = self.block_holding(address) else { continue };
            gpu.set_owner(start, &owner, true);
            let Some(block) = gpu.blocks.get_mut(start) else { continue };
            block.listed = true;
            let size = block.size;
            if role == Role::Gradients {
                self.gradient_sizes.insert(size);
            }
        }
    }

    /// A guess that the agent has not confirmed was wrong all along; a role that it gave before has only ended.
    fn withdraw_unlisted_roles(&mut self) {
        let unlisted = |block: &Block| {
            block.owner.band == Band::Model && !block.listed && block.uploads.is_none() && block.owner != Owner::BUCKETS
        };
        for gpu in self.gpus.values_mut() {
            for start in gpu.blocks.starts_of(unlisted) {
                let guessed = gpu.blocks.get(start).is_some_and(|block| block.owner.estimated);
                gpu.set_owner(start, &Owner::TENSORS, guessed);
            }
        }
    }

    /// What the backward pass has left alive at a step, in the size of a known gradient, is taken for one.
    fn guess_gradients(&mut self) {
        for gpu in self.gpus.values_mut() {
            let likely = |block: &Block| block.owner == Owner::BACKWARD && self.gradient_sizes.contains(&block.size);
            for start in gpu.blocks.starts_of(likely) {
                gpu.set_owner(start, &Owner::GRADIENTS.guessed(), true);
            }
        }
    }

    fn find_again(&mut self, ordinal: u32, blocks: Vec<(u64, Bytes)>, scope: &Scope) {
        let device = self.device_at(ordinal, scope.machine);
        let (Some(gpu), Some(lost)) = (self.gpus.get_mut(&device), &mut self.lost) else { return };
        gpu.before_change();
        for (address, size) in blocks {
            if gpu.blocks.get(address).is_none() {
                let known = lost.blocks.remove(&address).filter(|block| block.size == size);
                let unknown = || Block::new(size, PoolKind::PyTorch, Owner::TENSORS, SiteId::default(), scope.time);
                gpu.blocks.insert(address, known.unwrap_or_else(unknown));
                gpu.pools.account(PoolKind::PyTorch).unseen -= size;
            }
        }
    }
}
