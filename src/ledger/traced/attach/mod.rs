//! Takes the listings that follow an attach, which say what memory the process had before it.
//!
//! They come in this order: the inventory's allocations, the address ranges that are mapped, the agent's list of
//! segments and blocks or its pools' counters, and then an inspection.

mod in_flight;

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    ops::{Range, RangeInclusive},
};

use self::in_flight::{InFlight, Mapping, Replacement};
use super::{
    account::{Account, Gpu, Gpus, Owner, PAGE, PoolKind, range_of},
    driver::DriverCalls,
    pools::PyTorchBlocks,
    scope::Scope,
};
use crate::model::{
    bands::Band,
    event::{Found, Trace, Via},
    record::Allocator,
    units::{Bytes, Time},
};

/// If nothing has been listed for this long, the bands are shown without waiting any longer for the agent.
const LISTING_TIMEOUT: Time = Time::seconds(3);
/// A listed block that the inspection found no tensor on. It may be a workspace of cuBLAS's.
const UNEXPLAINED_BLOCKS: Owner = Owner::estimate(Band::Workspace, "blocks from before the attach");

#[derive(Default)]
pub struct Attach {
    in_flight: InFlight,
    latest_listing: Time,
    /// Until the agent has answered, a preexisting pool may be mistaken for buffers.
    awaits_answer: bool,
    /// The devices on which the inventory has found a mapping. On any other, it may be unable to find them.
    has_mappings: BTreeSet<u32>,
    /// For each device, the serial numbers of the blocks that the agent has listed, until the next inspection.
    listed_blocks: BTreeMap<u32, RangeInclusive<u64>>,
}

impl Attach {
    pub fn awaits_answer(&self) -> bool {
        self.awaits_answer
    }

    /// Returns the events to apply in place of one that may overlap the attach. See `in_flight`.
    pub fn filter(&mut self, thread: u32, trace: Trace, gpus: &mut Gpus, scope: &mut Scope) -> Replacement {
        if let Trace::Buffer { via: Via::Plain, address, size, .. } | Trace::Map { address, size, .. } = trace {
            // The job has just been given this range, so no preexisting buffer can start in it.
            let is_stale = |gpu: &&mut Gpu| gpu.preexisting.buffers_in(range_of(address, size)).next().is_some();
            for gpu in gpus.iter_mut().filter(|_| size >= PAGE).filter(is_stale) {
                gpu.change(scope, |account| account.remove_preexisting_buffers(range_of(address, size)));
            }
        }
        if self.in_flight.is_idle() { [None, Some(trace)] } else { self.in_flight.filter(thread, trace) }
    }

    pub fn apply(
        &mut self,
        found: Found,
        gpus: &mut Gpus,
        driver: &mut DriverCalls,
        pytorch: &mut PyTorchBlocks,
        scope: &mut Scope,
    ) {
        self.latest_listing = scope.time;
        match found {
            Found::Begin => {
                self.awaits_answer = true;
                self.in_flight.begin();
                gpus.begin_attach();
                driver.cross_checks().take_latest_lists(scope);
                pytorch.begin_attach();
            }
            Found::Allocation { root, parent, handle, size } => {
                if self.in_flight.start_inventory() {
                    driver.forget_gpu_memory(gpus, scope);
                    pytorch.note_complete_hooks();
                }
                driver.add_preexisting((root, handle), parent, size, gpus, scope);
            }
            Found::Mapping { address, size, ordinal } => {
                self.has_mappings.insert(gpus.device_at(ordinal, scope.machine));
                self.in_flight.add_mapping(address, size, ordinal);
            }
            Found::Segments { ordinal, mapped, segments } => {
                let Some(gpu) = gpus.at_ordinal(ordinal, scope.machine) else { return };
                for (address, size) in segments {
                    let was_used = gpu.blocks.get(address).is_some() || pytorch.was_freed(address);
                    self.adopt_segment(range_of(address, size), mapped, was_used, gpu, scope);
                }
            }
            Found::Pool { allocator, ordinal, size, used } => {
                let Some(gpu) = gpus.at_ordinal(ordinal, scope.machine) else { return };
                gpu.change(scope, |account| {
                    account.count_preexisting_pool(PoolKind::Of(allocator), size);
                    if allocator == Allocator::PyTorch {
                        pytorch.note_only_totals();
                        pytorch.count_unseen(account, used);
                    } else if allocator != Allocator::Driver {
                        account.pools.set_counters(PoolKind::Of(allocator), size, used);
                    }
                });
            }
            Found::Answered => {
                self.awaits_answer = false;
                self.charge_mappings(true, gpus, scope);
                self.in_flight.end();
                guess_stacks(gpus, scope);
            }
        }
    }

    /// Makes a preexisting range a segment of PyTorch's pool. `was_used` says that the job has been seen to use a block
    /// at its start.
    fn adopt_segment(&mut self, range: Range<u64>, mapped: bool, was_used: bool, gpu: &mut Gpu, scope: &mut Scope) {
        let (size, mut known) = (Bytes(range.end - range.start), self.in_flight.changes_in(range.clone()));
        // An ordinary segment is allocated and released whole, so if any of it has changed, the list is out of date.
        let is_current = mapped || known.is_empty();
        let mappings = self.in_flight.take_mappings(range.clone(), |it| is_current || it.size == size);
        let would_be_listed = self.has_mappings.contains(&gpu.index()) && !was_used;
        gpu.change(scope, |account| {
            for (start, mapping) in mappings {
                account.add_preexisting_mapping(start, mapping.size);
            }
            known.extend(account.preexisting.mappings_in(range.clone()));
            if mapped {
                for gap in gaps(range.clone(), known) {
                    account.add_preexisting_mapping(gap.start, Bytes(gap.end - gap.start));
                }
            } else if known.is_empty() {
                // The inventory found no memory here. Either its allocator has unmapped it, as an engine does to sleep,
                // or it was still being allocated, in which case the job has since been given a block of it.
                if would_be_listed || !account.preexisting.has_unmapped(size) {
                    return account.asleep.add_segment(range.start, size);
                }
                account.add_preexisting_mapping(range.start, size);
            }
            account.adopt_as_segments(range, PoolKind::PYTORCH, mapped);
        });
    }

    /// Charges the mappings that no pool has claimed. Doubtful ones wait until the pools are listed, since a pool's
    /// segments come first, and then count only if an allocation of their size is left for them.
    pub fn charge_mappings(&mut self, pools_are_listed: bool, gpus: &mut Gpus, scope: &mut Scope) {
        let is_doubtful = |account: &Account, mapping: &Mapping| {
            mapping.is_inferred || account.preexisting.was_freed_unreleased(mapping.size)
        };
        let device_of = |ordinal| (ordinal, gpus.device_at(ordinal, scope.machine));
        let devices: BTreeMap<_, _> = self.in_flight.ordinals().into_iter().map(device_of).collect();
        let is_alone = gpus.iter().count() == 1;
        // A peer's memory can be mapped for this GPU while its handle is under the peer's.
        let has = |gpu: &Gpu, mapping: &Mapping| gpu.preexisting.has_unmapped(mapping.size);
        self.in_flight.take_mappings(0..u64::MAX, |mapping| {
            let own = mapping.ordinal.and_then(|ordinal| gpus.get(devices[&ordinal]));
            own.is_some_and(|own| !has(own, mapping) && gpus.iter().any(|other| has(other, mapping)))
        });
        for gpu in gpus.iter_mut() {
            let mappings = self.in_flight.take_mappings(0..u64::MAX, |mapping| {
                mapping.ordinal.map_or(is_alone, |ordinal| devices[&ordinal] == gpu.index())
                    && (pools_are_listed || !is_doubtful(gpu, mapping))
            });
            if !mappings.is_empty() {
                gpu.change(scope, |account| {
                    for (address, mapping) in mappings {
                        if !is_doubtful(account, &mapping) || account.preexisting.has_unmapped(mapping.size) {
                            account.add_preexisting_mapping(address, mapping.size);
                        }
                    }
                });
            }
        }
    }

    /// The agent has listed the blocks with these serial numbers.
    pub fn note_listed_blocks(&mut self, device: u32, serials: RangeInclusive<u64>) {
        let first = *self.listed_blocks.get(&device).unwrap_or(&serials).start();
        self.listed_blocks.insert(device, first..=*serials.end());
    }

    /// Uses an inspection's storages to finish the split of the preexisting memory. Call this before the inspection's
    /// roles and names are taken, since those need the blocks and segments.
    pub fn apply_inspection(
        &mut self,
        storages: impl Fn() -> BTreeMap<u64, Bytes>,
        gpus: &mut Gpus,
        pytorch: &mut PyTorchBlocks,
        scope: &mut Scope,
    ) {
        self.charge_mappings(pytorch.is_listed(), gpus, scope);
        let is_waiting = gpus.is_attaching() || pytorch.awaits_listing() || !self.listed_blocks.is_empty();
        if !is_waiting && !gpus.iter().any(|gpu| gpu.awaits_split()) {
            return;
        }
        let (storages, now) = (storages(), scope.time);
        for gpu in gpus.iter_mut().filter(|gpu| gpu.awaits_split()) {
            gpu.change(scope, |account| account.split_preexisting(&storages, now));
        }
        pytorch.list_from_storages(&storages, gpus, scope);
        for (device, serials) in std::mem::take(&mut self.listed_blocks) {
            let gpu = gpus.get_or_add(device);
            let explained: BTreeSet<_> = storages.keys().filter_map(|&address| gpu.blocks.holding(address)).collect();
            let listed = gpu.blocks.starts_of(|block| serials.contains(&block.serial) && block.owner == Owner::TENSORS);
            gpu.change(scope, |account| {
                for start in listed.into_iter().filter(|start| !explained.contains(start)) {
                    account.set_owner(start, &UNEXPLAINED_BLOCKS, true);
                }
            });
        }
        if gpus.is_attaching() && pytorch.is_listed() {
            guess_stacks(gpus, scope);
        }
    }

    pub fn has_timed_out(&self, now: Time) -> bool {
        now - self.latest_listing > LISTING_TIMEOUT
    }
}

fn guess_stacks(gpus: &mut Gpus, scope: &mut Scope) {
    gpus.iter_mut().for_each(|gpu| gpu.change(scope, |account| account.guess_stack()));
}

/// The parts of `whole` that are in none of `parts`.
fn gaps(whole: Range<u64>, mut parts: Vec<Range<u64>>) -> Vec<Range<u64>> {
    parts.sort_unstable_by_key(|part| part.start);
    let (mut gaps, mut covered) = (Vec::new(), whole.start);
    for part in parts.into_iter().chain(iter::once(whole.end..whole.end)) {
        gaps.extend((covered < part.start).then_some(covered..part.start));
        covered = covered.max(part.end);
    }
    gaps
}
