//! Takes what inspections find in the job: the roles of its blocks, its modules, and the names that hold each block.

mod host;
mod reclaimable;
mod references;
mod releases;
mod roles;
mod suspicion;

use std::{collections::BTreeMap, mem, ops::Range};

use rustc_hash::FxHashMap;

use self::{host::InspectedHost, references::Inspected, roles::Roles};
use super::{
    account::{Change, Gpu, Gpus, Owner, PoolKind},
    scope::Scope,
    stacks::{Modules, Sites},
};
use crate::model::{
    event::{Inspection, Role, Storages},
    record::{Detail, References},
    units::Bytes,
};

#[derive(Default)]
pub struct Inspections {
    by_device: BTreeMap<u32, Inspected>,
    /// While the process is parked, the inspections from before. It has no blocks to match them with meanwhile.
    parked: BTreeMap<u32, Inspected>,
    roles: Roles,
    pub host: InspectedHost,
}

fn storages_of(inspection: &Inspection) -> impl Iterator<Item = &Storages> {
    inspection.holdings.iter().flat_map(|holding| &holding.storages)
}

/// The size of every storage that an inspection found, by address.
pub fn storage_sizes(inspection: &Inspection) -> BTreeMap<u64, Bytes> {
    storages_of(inspection).flat_map(|storages| storages.ranges.iter().copied()).collect()
}

/// Takes the modules that an inspection found, and returns whether any known module has a new name.
pub fn name_modules(inspection: &Inspection, modules: &mut Modules) -> bool {
    let parameters = storages_of(inspection).filter(|storages| storages.role == Some(Role::Parameters));
    let sizes: FxHashMap<_, _> = parameters.flat_map(|storages| storages.ranges.iter().copied()).collect();
    let weights = |addresses: &[u64]| addresses.iter().filter_map(|address| sizes.get(address).copied()).collect();
    !inspection.modules.is_empty() && modules.take_tree(&inspection.modules, weights)
}

impl Inspections {
    fn on(&mut self, gpu: &Gpu) -> &mut Inspected {
        self.by_device.entry(gpu.index()).or_default()
    }

    pub fn note_begin(&mut self, gpus: &Gpus) {
        gpus.iter().for_each(|gpu| self.on(gpu).note_begin(gpu.blocks.serial()));
    }

    pub fn note_attempt_to_free(&mut self, gpus: &Gpus) {
        gpus.iter().for_each(|gpu| self.on(gpu).note_attempt_to_free(gpu.blocks.serial()));
    }

    pub fn note_ran_on(&mut self, gpus: &Gpus, scope: &mut Scope) {
        self.host.note_ran_on();
        for gpu in gpus.iter() {
            self.on(gpu).note_ran_on();
            gpu.touch(scope);
        }
    }

    /// Takes a role that the agent has listed between inspections. It lists gradients only at an optimizer's step.
    pub fn assign_role(&mut self, role: Role, addresses: &[u64], gpus: &mut Gpus, scope: &mut Scope) {
        for gpu in gpus.iter_mut() {
            gpu.change(scope, |account| self.roles.assign(role, addresses, account));
            if role == Role::Gradients {
                self.on(gpu).note_step(gpu.blocks.serial());
            }
        }
    }

    /// An optimizer is about to step, and the agent had no time to list its gradients.
    pub fn guess_gradients(&mut self, gpus: &mut Gpus, scope: &mut Scope) {
        for gpu in gpus.iter_mut() {
            gpu.change(scope, |account| self.roles.guess_gradients(account));
            self.on(gpu).note_step(gpu.blocks.serial());
        }
    }

    /// `has_new_names` is what `name_modules` returned for this inspection.
    pub fn apply(
        &mut self,
        inspection: &Inspection,
        has_new_names: bool,
        gpus: &mut Gpus,
        sites: &mut Sites,
        scope: &mut Scope,
    ) {
        for gpu in gpus.iter_mut() {
            let (inspected, now) = (self.by_device.entry(gpu.index()).or_default(), scope.time);
            gpu.change(scope, |account| {
                for (role, storages) in storages_of(inspection).filter_map(|it| Some((it.role?, it))) {
                    let blocks =
                        storages.ranges.iter().flat_map(|&range| account.blocks.under(range, storages.borrowed));
                    let starts: Vec<_> = blocks.map(|(start, _)| start).collect();
                    self.roles.assign(role, &starts, account);
                }
                assign_modules(inspection, &mut sites.modules, account);
                if has_new_names {
                    account.note_renamed_modules();
                }
                if inspection.cut_short.is_none() {
                    roles::withdraw_unlisted(account, inspected.begun());
                }
                inspected.apply(inspection, now, account, sites);
                for pool in PoolKind::all().filter(|pool| pool.growth().is_some()) {
                    account.pools.set_arrays(pool, &inspected.arrays_in(pool));
                }
                let sent = account.blocks.iter().filter(|&(start, block)| inspected.is_held_by_receivers(start, block));
                for start in sent.map(|(start, _)| start).collect::<Vec<_>>() {
                    account.set_owner(start, &Owner::SENT, false);
                }
            });
        }
    }

    /// Adds the references to a detail or, if there are none, the blocks that outlived the latest large release.
    pub fn describe(&self, detail: &mut Detail, gpu: &Gpu, sites: &Sites) {
        detail.references = self.by_device.get(&gpu.index()).and_then(|inspected| {
            let mut references = inspected.describe(gpu, sites)?;
            references.reclaimable = reclaimable::reclaimable(inspected, &references.entries, gpu);
            Some(references)
        });
        detail.release = detail.references.is_none().then(|| releases::describe(gpu, sites)).flatten();
    }

    /// Who holds the live blocks that have these serial numbers.
    pub fn describe_blocks(&self, serials: Range<u64>, gpu: &Gpu, sites: &Sites) -> Option<References> {
        self.by_device.get(&gpu.index())?.describe_blocks(serials, gpu, sites)
    }

    pub fn park(&mut self) {
        self.parked = mem::take(&mut self.by_device);
    }

    pub fn resume(&mut self) {
        self.by_device = mem::take(&mut self.parked);
        self.by_device.values_mut().for_each(Inspected::note_ran_on);
    }
}

/// Counts each weight, with its gradient and optimizer state, for the module that has it.
fn assign_modules(inspection: &Inspection, modules: &mut Modules, account: &mut Change) {
    for found in &inspection.modules {
        for &address in &found.storages {
            if let Some(start) = account.blocks.holding(address) {
                account.set_module(start, modules.owner(found));
            }
        }
    }
}
