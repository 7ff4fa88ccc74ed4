//! The memory that a process had before it was attached to.
//!
//! The inventory gives every allocation's size, so the total is exact, but not who asked for it. Each starts as
//! context. One that has a device address is a buffer instead, until the agent names the pool that it is part of.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Scope, Traced,
    account::Account,
    blocks::Block,
    charges::Charge,
    owners::{Owner, PoolKind},
    pools::Segment,
    sites::SiteId,
};
use crate::ledger::Urgency;
use crate::model::{
    bands::Band,
    event::{Baseline, Found, Inspection},
    record::Allocator,
    units::{Bytes, Time},
};

const NAME: &str = "from before the attach";
pub const CONTEXT: Owner = Owner::estimate(Band::Context, NAME);
/// The largest allocation with no address.
pub const STACK: Owner = Owner::estimate(Band::Context, "stack reservation");
/// Beside a framework, a buffer outside its pool is most likely a library's. With none, it is the program's.
const LIBRARY_BUFFERS: Owner = Owner::estimate(Band::Libraries, NAME);
const PROGRAM_BUFFERS: Owner = Owner::estimate(Band::Workspace, NAME);
/// A block of a pool that no tensor was found on: it may be cuBLAS's workspace.
const UNEXPLAINED_BLOCKS: Owner = Owner::estimate(Band::Workspace, "blocks from before the attach");

/// The driver maps memory in pages of this size.
const PAGE: u64 = 2 << 20;
/// If the agent has not answered by then, the bands are shown without its help.
const PATIENCE: Time = Time::seconds(3);

/// From the inventory's start until the pools are known too. No sample is taken meanwhile: it would count a pool's
/// free bytes as in use, and so make a false peak.
pub struct Attaching {
    since: Time,
    /// Addresses that were given out or released since. What a listing says of them may be out of date.
    touched: BTreeSet<u64>,
}

/// One GPU's older memory.
#[derive(Default)]
pub struct Older {
    /// By address, with who is charged for each.
    mappings: BTreeMap<u64, (Bytes, Charge)>,
    found_mappings: bool,
    /// Mappings that were released, whose allocations the driver has yet to free. The latest is last.
    leaving: Vec<(Bytes, Charge)>,
    /// Sizes that an allocation has, and no mapping.
    unmapped_sizes: BTreeMap<Bytes, u32>,
    /// The sizes of pools that do not list their segments, by their counters.
    counted: Vec<(PoolKind, Bytes)>,
    /// The older part of the stream-ordered pool, which frees allocations without releasing any address.
    in_async_pool: Bytes,
    /// The serial numbers of the blocks that the agent listed, until the next inspection.
    listed: Option<(u64, u64)>,
}

impl Older {
    pub fn add_allocation(&mut self, size: Bytes) {
        *self.unmapped_sizes.entry(size).or_default() += 1;
    }

    pub fn note_listed(&mut self, first: u64, last: u64) {
        self.listed = Some((self.listed.map_or(first, |(first, _)| first), last));
    }
}

impl Account {
    /// What a context is taken to cost where the ledger cannot be believed, and there has been no probe.
    pub fn older_baseline(&self) -> Option<Baseline> {
        let gpu = self.outside.held_by(&CONTEXT) + self.outside.held_by(&STACK);
        (gpu > Bytes::ZERO).then_some(Baseline { gpu, host: Bytes::ZERO })
    }

    /// Discharges an older allocation. Returns who paid for the most recent part of it.
    pub fn free_older(&mut self, size: Bytes) -> Charge {
        let (mut left, mut payer) = (size, None);
        while left > Bytes::ZERO
            && let Some((bytes, charge)) = self.older.leaving.pop()
        {
            self.discharge(&charge, bytes.min(left));
            self.older.leaving.extend((bytes > left).then(|| (bytes - left, charge.clone())));
            left -= bytes;
            payer.get_or_insert(charge);
        }
        let [_, (_, free_in_async)] = self.pools.remainder(PoolKind::ASYNC, &self.blocks, true);
        if left > Bytes::ZERO && left <= self.older.in_async_pool.min(free_in_async) {
            self.older.in_async_pool -= left;
            self.discharge(&Charge::Pool(PoolKind::ASYNC), left);
            return Charge::Pool(PoolKind::ASYNC);
        }
        left -= self.take_unclaimed(left, [&CONTEXT, &PROGRAM_BUFFERS, &LIBRARY_BUFFERS]);
        // Destroying a context frees the pools' segments with no release.
        for pool in PoolKind::all() {
            let bytes = left.min(self.pools.account(pool).physical);
            self.discharge(&Charge::Pool(pool), bytes);
            left -= bytes;
        }
        payer.unwrap_or(Charge::Owner(CONTEXT))
    }

    /// Takes up to `wanted` from these owners, in order. Returns how much they had.
    fn take_unclaimed(&mut self, wanted: Bytes, owners: [&Owner; 3]) -> Bytes {
        let take = |taken, owner| taken + self.outside.remove(owner, SiteId::default(), wanted - taken);
        owners.into_iter().fold(Bytes::ZERO, take)
    }

    fn add_older_mapping(&mut self, address: u64, size: Bytes) {
        // The same allocation can be mapped twice, and must not be charged twice.
        let size = self.outside.remove(&CONTEXT, SiteId::default(), size);
        self.outside.add(&PROGRAM_BUFFERS, SiteId::default(), size);
        self.older.mappings.insert(address, (size, Charge::Owner(PROGRAM_BUFFERS)));
        self.older.unmapped_sizes.entry(size).and_modify(|count| *count = count.saturating_sub(1));
    }

    /// Makes an older mapping a segment of a pool, unless it is one.
    fn adopt(&mut self, address: u64, pool: PoolKind, mapped: bool) {
        let Some((size, Charge::Owner(owner))) = self.older.mappings.get(&address).cloned() else { return };
        let size = self.outside.remove(&owner, SiteId::default(), size);
        self.charge(&Charge::Pool(pool), size);
        self.pools.add_known_segment(address, Segment { size, pool, mapped, lender: None });
        self.older.mappings.insert(address, (size, Charge::Pool(pool)));
    }

    /// The mappings that no pool has claimed.
    fn older_buffers(&self) -> impl Iterator<Item = (u64, Bytes)> {
        let unclaimed = self.older.mappings.iter().filter(|(_, (_, charge))| matches!(charge, Charge::Owner(_)));
        unclaimed.map(|(&address, &(size, _))| (address, size))
    }

    /// Gives a pool buffers until it has its counters' size: those that its arrays lie in, then the largest that fit.
    fn adopt_by_size(&mut self, pool: PoolKind, size: Bytes, arrays: &BTreeMap<u64, Bytes>) {
        let has_array =
            |address: u64, size: Bytes| arrays.range(address..address.saturating_add(size.0)).next().is_some();
        let mut buffers: Vec<_> = self.older_buffers().map(|(at, size)| (has_array(at, size), size, at)).collect();
        buffers.sort_unstable();
        for (has_array, bytes, address) in buffers.into_iter().rev() {
            let missing = size - self.pools.account(pool).segments;
            if missing > Bytes::ZERO && bytes.0 < missing.0.saturating_add(PAGE * if has_array { 2 } else { 1 }) {
                self.adopt(address, pool, false);
            }
        }
    }

    /// The stream-ordered pool lists nothing, so its blocks are the storages that lie in no other pool.
    fn adopt_async_pool(&mut self, size: Bytes, storages: &BTreeMap<u64, Bytes>, now: Time) {
        let missing = size - self.pools.account(PoolKind::ASYNC).physical;
        let mut found = Bytes::ZERO;
        for (&address, &bytes) in storages.iter().filter(|_| missing > Bytes::ZERO) {
            let in_buffer = self.older.mappings.range(..=address).next_back().map(|(&start, it)| (start, it.clone()));
            if let Some((start, (size, Charge::Owner(owner)))) = in_buffer.filter(|(at, it)| address - at < it.0.0) {
                found += self.outside.remove(&owner, SiteId::default(), size);
                self.older.mappings.remove(&start);
            }
            if self.blocks.holding(address).is_none() && self.pools.covering(address).is_none() {
                self.blocks.insert(address, Block::new(bytes, PoolKind::ASYNC, Owner::TENSORS, SiteId::default(), now));
            }
        }
        found += self.take_unclaimed(missing - found, [&PROGRAM_BUFFERS, &LIBRARY_BUFFERS, &CONTEXT]);
        self.charge(&Charge::Pool(PoolKind::ASYNC), found);
        self.older.in_async_pool += found;
    }

    fn give_buffers_to_libraries(&mut self) {
        let everything = self.outside.held_by(&PROGRAM_BUFFERS);
        self.outside.transfer(&PROGRAM_BUFFERS, &LIBRARY_BUFFERS, SiteId::default(), everything);
        for (_, charge) in self.older.mappings.values_mut().chain(&mut self.older.leaving) {
            if *charge == Charge::Owner(PROGRAM_BUFFERS) {
                *charge = Charge::Owner(LIBRARY_BUFFERS);
            }
        }
    }
}

impl Traced {
    pub(super) fn found(&mut self, found: Found, scope: &mut Scope) {
        match found {
            Found::Begin => {
                self.attaching = Some(Attaching { since: scope.time, touched: BTreeSet::new() });
                self.awaits_older_pools = true;
                self.lost.get_or_insert_default();
            }
            Found::Allocation { root, parent, handle, size } => self.add_older((root, handle), parent, size, scope),
            Found::Mapping { address, size, ordinal } => {
                let (device, is_older) = (self.device_at(ordinal, scope.machine), self.is_untouched(address, size));
                if let Some(gpu) = self.gpus.get_mut(&device).filter(|_| is_older) {
                    gpu.change(scope, |account| {
                        account.older.found_mappings = true;
                        account.add_older_mapping(address, size);
                    });
                }
            }
            Found::Segments { ordinal, mapped, segments } => {
                for (address, size) in segments {
                    self.adopt_segment(self.device_at(ordinal, scope.machine), address, size, mapped, scope);
                }
            }
            Found::Pool { allocator, ordinal, size, used } => {
                let (device, pool) = (self.device_at(ordinal, scope.machine), PoolKind::Of(allocator));
                let Some(gpu) = self.gpus.get_mut(&device) else { return };
                gpu.change(scope, |account| {
                    account.older.counted.push((pool, size));
                    if allocator != Allocator::Driver {
                        account.pools.set_counters(pool, size, used);
                    }
                });
            }
            Found::Answered => {
                self.awaits_older_pools = false;
                self.finish_attaching(scope);
            }
        }
    }

    fn is_untouched(&self, address: u64, size: Bytes) -> bool {
        let range = address..address.saturating_add(size.0);
        self.attaching.as_ref().is_some_and(|attaching| attaching.touched.range(range).next().is_none())
    }

    pub(super) fn note_touched(&mut self, address: u64) {
        self.attaching.iter_mut().for_each(|attaching| _ = attaching.touched.insert(address));
    }

    fn adopt_segment(&mut self, device: u32, address: u64, size: Bytes, mapped: bool, scope: &mut Scope) {
        let (range, is_older) = (address..address.saturating_add(size.0), self.is_untouched(address, size));
        let Some(gpu) = self.gpus.get_mut(&device) else { return };
        gpu.change(scope, |account| {
            // The inventory looks only at ranges with no access, which is where every known driver puts them. If it
            // found others, this one has been unmapped by its own allocator.
            if is_older && account.older.mappings.range(range.clone()).next().is_none() {
                if account.older.found_mappings || !account.older.unmapped_sizes.contains_key(&size) && !mapped {
                    return account.asleep.add_segment(address, size);
                }
                account.add_older_mapping(address, size);
            }
            for start in account.older.mappings.range(range).map(|(&start, _)| start).collect::<Vec<_>>() {
                account.adopt(start, PoolKind::PYTORCH, mapped);
            }
        });
    }

    pub(super) fn release_older(&mut self, address: u64, size: Bytes, scope: &mut Scope) {
        self.note_touched(address);
        let range = address..address.saturating_add(size.0);
        for gpu in self.gpus.values_mut().filter(|gpu| gpu.older.mappings.range(range.clone()).next().is_some()) {
            gpu.change(scope, |account| {
                let Older { mappings, leaving, .. } = &mut account.older;
                leaving.extend(mappings.extract_if(range.clone(), |_, _| true).map(|(_, mapping)| mapping));
            });
        }
    }

    /// Call it before the inspection's roles and names are taken, since they need the blocks and segments.
    pub(super) fn place_older(&mut self, inspection: &Inspection, scope: &mut Scope) {
        let is_waiting = |account: &Account| {
            let Older { counted, listed, .. } = &account.older;
            !counted.is_empty() || listed.is_some() || account.outside.held_by(&PROGRAM_BUFFERS) > Bytes::ZERO
        };
        let now = scope.time;
        for gpu in self.gpus.values_mut().filter(|gpu| is_waiting(gpu)) {
            let storages = inspection.holdings.iter().flat_map(|holding| &holding.storages);
            let storages: BTreeMap<_, _> = storages.flat_map(|storages| storages.ranges.iter().copied()).collect();
            gpu.change(scope, |account| {
                for (pool, size) in std::mem::take(&mut account.older.counted) {
                    if pool == PoolKind::ASYNC {
                        account.adopt_async_pool(size, &storages, now);
                    } else {
                        account.adopt_by_size(pool, size, &storages);
                    }
                }
                account.give_buffers_to_libraries();
                let Some((first, last)) = account.older.listed.take() else { return };
                let mut unexplained: BTreeSet<_> = account
                    .blocks
                    .starts_of(|block| (first..=last).contains(&block.serial) && block.owner == Owner::TENSORS)
                    .into_iter()
                    .collect();
                for start in storages.keys().filter_map(|&address| account.blocks.holding(address)) {
                    unexplained.remove(&start);
                }
                for start in unexplained {
                    account.set_owner(start, &UNEXPLAINED_BLOCKS, true);
                }
            });
        }
    }

    /// One that the job asked for itself may come before the pools were listed.
    pub(super) fn finish_attaching_after_inspection(&mut self, scope: &mut Scope) {
        if self.attaching.is_some() && self.lost.is_none() {
            self.finish_attaching(scope);
            self.write(Urgency::Now, scope);
        }
    }

    pub(super) fn give_up_on_the_agent_when_due(&mut self, scope: &mut Scope) {
        if self.attaching.as_ref().is_some_and(|attaching| scope.time - attaching.since > PATIENCE) {
            self.finish_attaching(scope);
        }
    }

    pub(super) fn finish_attaching(&mut self, scope: &mut Scope) {
        if self.attaching.take().is_none() {
            return;
        }
        // Imported memory is in the inventory and not in NVML's figure, which then gives the total.
        self.judge(true, scope);
        for device in self.gpus.keys().copied().collect::<Vec<_>>() {
            let gpu = self.gpu(device);
            let unmapped = gpu.older.unmapped_sizes.iter().rev().find(|&(_, &count)| count > 0).map(|(&size, _)| size);
            let stack = unmapped.filter(|&size| size <= gpu.outside.held_by(&CONTEXT));
            let holds_memory = gpu.ledger_total() > Bytes::ZERO;
            stack.inspect(|&size| self.guess_stack(device, size, scope));
            self.gpu(device).start_sampling(scope);
            if holds_memory {
                self.host.inside.expected_context += scope.machine.baseline(device).unwrap_or_default().host;
                scope.label(scope.time, device, "attached".to_owned());
            }
        }
    }
}
