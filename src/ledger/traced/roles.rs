//! Which blocks are parameters, buffers, gradients and optimizer state, by an inspection or by the agent's word.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Phase, Scope, Traced,
    blocks::Block,
    gpu::Change,
    owners::{Owner, PoolKind},
};
use crate::ledger::Urgency;
use crate::model::{
    bands::Band,
    event::{Inspection, Role},
    record::Place,
    units::Bytes,
};

impl Traced {
    pub(super) fn take_inspection(&mut self, inspection: &Inspection, scope: &mut Scope) {
        self.host.inside.parameters = inspection.host_parameters;
        self.host.inside.pinned_garbage = inspection.pinned_garbage;
        if let Some(pool) = self.pinned_pool.take().filter(|_| inspection.cut_short.is_none()) {
            self.host.inside.pinned_caches[PoolKind::PYTORCH.index()] = pool - inspection.pinned;
        }
        let renamed = self.take_modules(inspection);
        for gpu in self.gpus.values_mut() {
            let (mut inspected, now) = (std::mem::take(&mut gpu.inspected), scope.time);
            gpu.change(scope, |account| {
                for storages in inspection.holdings.iter().flat_map(|holding| &holding.storages) {
                    let Some(role) = storages.role else { continue };
                    give_role(
                        account,
                        role,
                        storages.ranges.iter().map(|(address, _)| *address),
                        &mut self.gradient_sizes,
                    );
                }
                for found in &inspection.modules {
                    for &address in &found.storages {
                        let Some(start) = account.blocks.holding(address) else { continue };
                        account.set_module(start, self.sites.modules.owner(found));
                    }
                }
                if renamed {
                    account.note_new_names();
                }
                if inspection.cut_short.is_none() {
                    withdraw_unlisted_roles(account, inspected.begun);
                }
                inspected.take(inspection, now, account, &self.sites);
                for start in inspected.waiting_on_receivers(account) {
                    account.set_owner(start, &Owner::SENT, false);
                }
            });
            gpu.inspected = inspected;
            // At once, while the references still describe every live block.
            gpu.write(Urgency::Now, self.phase != Phase::ShuttingDown, &self.sites, scope);
        }
    }

    /// Returns whether any module has a new name.
    fn take_modules(&mut self, inspection: &Inspection) -> bool {
        let storages = inspection.holdings.iter().flat_map(|holding| &holding.storages);
        let parameters = storages.filter(|storages| storages.role == Some(Role::Parameters));
        let sizes: FxHashMap<_, _> = parameters.flat_map(|storages| storages.ranges.iter().copied()).collect();
        let weights = |addresses: &[u64]| addresses.iter().filter_map(|address| sizes.get(address).copied()).collect();
        // One that was cut short may have missed any of them.
        let is_whole = inspection.cut_short.is_none();
        let renamed = !inspection.modules.is_empty() && self.sites.modules.take_tree(&inspection.modules, weights);
        let is_in_a_pass =
            |place: &Place| place.function == "_wrapped_call_impl" || place.file.contains("/torch/autograd/");
        let is_resting = is_whole && !inspection.running.iter().any(is_in_a_pass);
        for gpu in self.gpus.values_mut() {
            if is_whole || inspection.has_optimizer {
                gpu.steps.note_optimizer(inspection.has_optimizer);
            }
            if is_resting {
                gpu.with_steps(|steps, blocks| steps.rest(blocks, &self.sites.modules));
            }
        }
        renamed
    }

    pub(super) fn take_listed_role(&mut self, role: Role, addresses: &[u64], scope: &mut Scope) {
        for gpu in self.gpus.values_mut() {
            gpu.change(scope, |account| give_role(account, role, addresses.iter().copied(), &mut self.gradient_sizes));
            if role == Role::Gradients {
                gpu.inspected.note_step(gpu.blocks.serial);
            }
        }
    }

    /// What the backward pass has left alive at a step, in the size of a known gradient, is taken for one.
    pub(super) fn guess_gradients(&mut self, scope: &mut Scope) {
        let likely = |block: &Block| {
            [Owner::BACKWARD, Owner::GATHERED].contains(&block.owner) && self.gradient_sizes.contains(&block.size)
        };
        for gpu in self.gpus.values_mut() {
            gpu.change(scope, |account| {
                for start in account.blocks.starts_of(likely) {
                    account.set_owner(start, &Owner::GRADIENTS.guessed(), true);
                }
            });
            gpu.inspected.note_step(gpu.blocks.serial);
        }
    }
}

fn give_role(
    account: &mut Change,
    role: Role,
    addresses: impl Iterator<Item = u64>,
    gradient_sizes: &mut FxHashSet<Bytes>,
) {
    let owner = Owner::of(role);
    for address in addresses {
        let Some(start) = account.blocks.holding(address) else { continue };
        account.set_owner(start, &owner, true);
        let Some(block) = account.blocks.get_mut(start) else { continue };
        block.listed = true;
        gradient_sizes.extend((role == Role::Gradients).then_some(block.size));
    }
}

/// Takes out of `model` each block up to `serial` that nothing has given a role since the last inspection.
///
/// A guess that was never confirmed was wrong all along, so it is mended in the peaks too. A role that was
/// confirmed before has only ended.
fn withdraw_unlisted_roles(account: &mut Change, serial: u64) {
    for start in account.blocks.starts_of(|block| block.serial <= serial) {
        let Some(block) = account.blocks.get_mut(start) else { continue };
        let listed = std::mem::take(&mut block.listed);
        let is_known_by_uploads = block.uploads.is_some() || block.pool.is_arena();
        if block.owner.band == Band::Model && !listed && !is_known_by_uploads && block.owner != Owner::BUCKETS {
            let guessed = block.owner.estimated;
            account.set_owner(start, &Owner::TENSORS, guessed);
        }
    }
}
