//! What the Python agent says between inspections: gradients, the counters of pools, and its own troubles.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Phase, Scope, Traced,
    blocks::Block,
    owners::{Owner, PoolKind},
    sites::SiteId,
};
use crate::model::{
    event::Agent,
    record::{Allocator, Engine, Keeper, Process},
    units::{Bytes, Time},
};

/// A process that lives on for this long after an engine's teardown was not on its way out.
const LONGEST_TEARDOWN: Time = Time::seconds(15);

/// What the agent adds to the description of its process.
#[derive(Default)]
pub struct Learnt {
    frameworks: BTreeSet<Allocator>,
    settings: BTreeMap<String, String>,
    engine: Option<Engine>,
}

impl Learnt {
    pub fn rules_out(&self, framework: Allocator) -> bool {
        !self.frameworks.is_empty() && !self.frameworks.contains(&framework)
    }

    pub fn add_to(&self, process: &mut Process) {
        process.frameworks.clone_from(&self.frameworks);
        process.settings.extend(self.settings.clone());
        process.engine = self.engine;
    }
}

impl Traced {
    pub(super) fn agent(&mut self, message: Agent, scope: &mut Scope) {
        match message {
            Agent::Role { role, addresses } => self.take_listed_role(role, &addresses, scope),
            Agent::Step => self.guess_gradients(scope),
            Agent::Stepped => {
                for gpu in self.gpus.values_mut() {
                    gpu.with_steps(|steps, blocks| steps.optimizer_stepped(blocks, &self.sites.modules));
                    gpu.touch(scope);
                }
            }
            Agent::Cap { ordinal, bytes } => {
                if let Some(gpu) = self.gpus.get_mut(&self.device_at(ordinal, scope.machine)) {
                    gpu.grow(scope, |account| account.cap = bytes);
                }
            }
            Agent::PinnedCache(bytes) => self.agent(Agent::PinnedFree(Allocator::PyTorch, bytes), scope),
            Agent::PinnedFree(allocator, bytes) => self.host.inside.pinned_caches[allocator as usize] = bytes,
            Agent::PinnedUncounted { can_be_emptied } => {
                self.pinned_pool = Some(self.host.pytorch_pinned);
                self.host.inside.pinned_for_good = !can_be_emptied;
            }
            Agent::PinnedPool(bytes) => self.pinned_pool = Some(bytes),
            Agent::Pool { allocator, ordinal, size, used } => {
                let device = self.device_at(ordinal, scope.machine);
                if let Some(gpu) = self.gpus.get_mut(&device) {
                    gpu.change(scope, |account| account.pools.set_counters(PoolKind::Of(allocator), size, used));
                }
            }
            Agent::PoolPeak { allocator, ordinal, used } => {
                let device = self.device_at(ordinal, scope.machine);
                if let Some(gpu) = self.gpus.get_mut(&device) {
                    gpu.grow(scope, |account| account.pools.account(PoolKind::Of(allocator)).most_used = Some(used));
                }
            }
            Agent::GraphPools(segments) => {
                let segments = segments.into_iter().map(|(address, size)| (Keeper::Graph, address, size));
                self.agent(Agent::PrivatePools(segments.collect()), scope);
            }
            Agent::PrivatePools(segments) => {
                for gpu in self.gpus.values_mut() {
                    let by_start = segments.iter().map(|&(keeper, address, size)| (address, (keeper, size)));
                    gpu.change(scope, |account| account.pools.private = by_start.collect());
                }
            }
            Agent::Queued(allocator, addresses) => {
                for address in addresses {
                    if let Some((gpu, start)) = self.block_holding(address) {
                        gpu.change(scope, |account| account.set_owner(start, &PoolKind::Of(allocator).free_owner(), false));
                    }
                }
            }
            Agent::Loaded(allocator) => drop(self.learnt.frameworks.insert(allocator)),
            Agent::Setting { name, value } => drop(self.learnt.settings.insert(name, value)),
            Agent::Engine(engine) => self.learnt.engine = Some(engine),
            Agent::Offloaded(bytes) => self.host.inside.offloaded = bytes,
            Agent::Teardown if self.phase == Phase::Running => {
                (self.phase, self.teardown) = (Phase::Ending, Some(scope.time));
            }
            Agent::Teardown => {}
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
            Agent::Ending if self.teardown.take().is_some() => {}
            Agent::Ending => {
                self.rest_arenas(true, scope);
                self.phase = Phase::Ending;
            }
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

    /// Details go on after an engine's teardown if the process does. With `at_once`, it has just shown that it does.
    pub(super) fn outlive_teardown(&mut self, at_once: bool, now: Time) {
        if self.teardown.take_if(|began| at_once || now - *began > LONGEST_TEARDOWN).is_some() {
            self.phase = Phase::Running;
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
                    account.add_pytorch_block(address, known.unwrap_or_else(unknown));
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
