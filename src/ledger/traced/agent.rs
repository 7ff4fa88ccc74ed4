//! What the Python agent says between inspections: gradients, the counters of pools, and its own troubles.

use super::{
    Phase, Scope, Traced,
    blocks::Block,
    owners::{Owner, PoolKind},
    sites::SiteId,
};
use crate::model::{event::Agent, units::Bytes};

impl Traced {
    pub(super) fn agent(&mut self, message: Agent, scope: &mut Scope) {
        match message {
            Agent::Role { role, addresses } => self.take_listed_role(role, &addresses, scope),
            Agent::Step => self.guess_gradients(scope),
            Agent::PinnedCache(bytes) => self.host.inside.pinned_cache = bytes,
            Agent::PinnedPool(bytes) => self.pinned_pool = Some(bytes),
            Agent::Pool { allocator, ordinal, size, used } => {
                let device = self.device_at(ordinal, scope.machine);
                if let Some(gpu) = self.gpus.get_mut(&device) {
                    gpu.change(scope, |account| account.pools.set_counters(PoolKind::Of(allocator), size, used));
                }
            }
            Agent::GraphPools(segments) => {
                for gpu in self.gpus.values_mut() {
                    gpu.change(scope, |account| account.pools.graphs.clone_from(&segments));
                }
            }
            Agent::Blocks { ordinal, blocks } => self.find_again(ordinal, blocks, scope),
            Agent::BlocksEnd => {
                self.lost = None;
                for gpu in self.gpus.values_mut() {
                    gpu.change(scope, |account| account.pools.account(PoolKind::PYTORCH).unseen = Bytes::ZERO);
                }
                self.say_drops(scope);
            }
            Agent::Cell { number, file } => {
                self.sites.name_cell(file, number);
                self.gpus.values().for_each(|gpu| gpu.touch(scope));
            }
            Agent::Ending => self.phase = Phase::Ending,
            Agent::Trouble { part, error } => scope.notice(
                &format!("agent {part}"),
                &format!("the Python agent's {part} failed with {error}, so some owners may be missing"),
            ),
            Agent::UnknownPython { minor } => scope.notice(
                "python",
                &format!("this build of Python 3.{minor} is not one whose frames can be read, so there are no lines or references"),
            ),
        }
    }

    /// Takes back blocks that were given up on when events were dropped, or that are from before an attach.
    fn find_again(&mut self, ordinal: u32, blocks: Vec<(u64, Bytes)>, scope: &mut Scope) {
        let (device, now) = (self.device_at(ordinal, scope.machine), scope.time);
        let is_first_listing = self.dropped == 0;
        let (Some(gpu), Some(lost)) = (self.gpus.get_mut(&device), &mut self.lost) else { return };
        gpu.change(scope, |account| {
            let first = account.blocks.serial + 1;
            for (address, size) in blocks {
                if account.blocks.overlapping(address, size).next().is_none() && !lost.freed.contains(&address) {
                    let owner = if lost.lent.contains(&address) { Owner::CUBLAS_WORKSPACE } else { Owner::TENSORS };
                    let known = lost.blocks.remove(&address).filter(|block| block.size == size);
                    let unknown = || Block::new(size, PoolKind::PYTORCH, owner, SiteId::default(), now);
                    account.blocks.insert(address, known.unwrap_or_else(unknown));
                    account.pools.account(PoolKind::PYTORCH).unseen -= size;
                }
            }
            if is_first_listing {
                let last = account.blocks.serial;
                account.older.note_listed(first, last);
            }
        });
    }
}
