//! The memory that a process had on one GPU before it was attached to.
//!
//! The inventory gives the size of every allocation, so the total is exact, but it does not say who asked for any of
//! them. Each starts as context. One that has a device address is then counted as a buffer, unless the agent names
//! the pool that it is a segment of.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    ops::Range,
};

use super::{
    Account,
    block::{Block, PAGE, SiteId, range_of},
    owners::{Charge, Owner, PoolKind},
    pools::Segment,
};
use crate::model::{
    bands::Band,
    event::Baseline,
    units::{Bytes, Time},
};

const NAME: &str = "from before the attach";
pub const CONTEXT: Owner = Owner::estimate(Band::Context, NAME);
/// The reservation for the threads' stacks, which is taken to be the largest allocation that has no address.
pub const STACK: Owner = Owner::estimate(Band::Context, "stack reservation");
/// In a job that has a framework, a buffer outside its pool is most likely a library's. In any other, it is the program's.
const LIBRARY_BUFFERS: Owner = Owner::estimate(Band::Libraries, NAME);
const PROGRAM_BUFFERS: Owner = Owner::estimate(Band::Workspace, NAME);

/// The owners that imported memory may be in, the likeliest first.
const MAY_BE_IMPORTED: [Owner; 4] = [PROGRAM_BUFFERS, LIBRARY_BUFFERS, CONTEXT, STACK];
/// The stack reservation holds at least 1 KiB for each resident thread, which is tens of MiB on the smallest GPU.
pub const MIN_STACK: Bytes = Bytes::mib(8);

#[derive(Default)]
pub struct Preexisting {
    /// The address ranges of the preexisting allocations, by their start, with who is charged for each.
    mappings: BTreeMap<u64, (Bytes, Charge)>,
    /// Mappings that were released, but whose allocations the driver has yet to free. The latest is last.
    released: Vec<(Bytes, Charge)>,
    /// For each size, the number of allocations that no mapping has been found for.
    unmapped_sizes: BTreeMap<Bytes, u32>,
    /// The sizes of the allocations that were freed with no release. A listed mapping of such a size may be gone.
    freed_sizes: BTreeSet<Bytes>,
    /// For each pool that does not list its segments, how much of it is preexisting by its counters.
    counted: Vec<(PoolKind, Bytes)>,
    /// The preexisting part of the stream-ordered pool, which frees allocations without releasing any address.
    in_async_pool: Bytes,
    /// What has been taken out of each owner as imported.
    imported: Vec<(Owner, Bytes)>,
}

impl Preexisting {
    pub fn imported(&self) -> Bytes {
        self.imported.iter().map(|(_, bytes)| *bytes).sum()
    }

    pub fn has_unmapped(&self, size: Bytes) -> bool {
        self.unmapped_sizes.get(&size).is_some_and(|&count| count > 0)
    }

    fn add_unmapped(&mut self, size: Bytes) {
        *self.unmapped_sizes.entry(size).or_default() += 1;
    }

    fn remove_unmapped(&mut self, size: Bytes) {
        self.unmapped_sizes.entry(size).and_modify(|count| *count = count.saturating_sub(1));
    }

    pub fn was_freed_unreleased(&self, size: Bytes) -> bool {
        self.freed_sizes.contains(&size)
    }

    /// The mappings that start in a range.
    pub fn mappings_in(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.mappings.range(range).map(|(&start, &(size, _))| range_of(start, size))
    }

    /// The mappings that start in a range and that no pool has claimed, each with its size and owner.
    pub fn buffers_in(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Bytes, Owner)> {
        self.mappings.range(range).filter_map(|(&start, (size, charge))| match charge {
            Charge::Owner(owner) => Some((start, *size, owner.clone())),
            Charge::Pool(_) => None,
        })
    }

    /// The buffer that starts here, unless it is a single page, which small buffers share.
    pub fn large_buffer_at(&self, address: u64) -> Option<(Bytes, Owner)> {
        let (_, size, owner) = self.buffers_in(range_of(address, Bytes(1))).next()?;
        (size > PAGE).then_some((size, owner))
    }

    /// The job is releasing this range. The driver's calls that free its allocations will follow.
    pub fn release(&mut self, range: Range<u64>) {
        self.released.extend(self.mappings.extract_if(range, |_, _| true).map(|(_, mapping)| mapping));
    }
}

impl Account {
    /// An estimate of the context's size, for when the traced total cannot be believed and there has been no probe.
    pub fn preexisting_baseline(&self) -> Option<Baseline> {
        let gpu = self.outside.held_by(&CONTEXT) + self.outside.held_by(&STACK);
        (gpu > Bytes::ZERO).then_some(Baseline { gpu, host: Bytes::ZERO })
    }

    pub fn add_preexisting(&mut self, size: Bytes) {
        self.charge(&Charge::Owner(CONTEXT), size);
        self.preexisting.add_unmapped(size);
    }

    /// Takes back an allocation that counted as preexisting until the call that made it was seen.
    pub fn withdraw_preexisting(&mut self, size: Bytes) {
        self.preexisting.remove_unmapped(size);
        if self.outside.held_by(&STACK) == size && !self.preexisting.has_unmapped(size) {
            self.discharge(&Charge::Owner(STACK), size);
            self.guess_stack();
        } else {
            self.take_unclaimed(size, &CONTEXT);
        }
    }

    /// The most that can have been imported from other processes: all that the inventory found outside the pools.
    pub fn importable(&self) -> Bytes {
        MAY_BE_IMPORTED.iter().map(|owner| self.outside.held_by(owner)).sum::<Bytes>() + self.preexisting.imported()
    }

    /// Takes so many bytes out of the account, in place of those taken before. The driver lists a handle to a peer's
    /// memory like any other, and only the amount by which NVML's figure is lower shows that there are some.
    pub fn set_imported(&mut self, mut bytes: Bytes) {
        for (owner, taken) in mem::take(&mut self.preexisting.imported) {
            self.outside.add(&owner, SiteId::default(), taken);
        }
        for owner in MAY_BE_IMPORTED {
            let taken = self.outside.remove(&owner, SiteId::default(), bytes);
            bytes -= taken;
            self.preexisting.imported.extend((taken > Bytes::ZERO).then_some((owner, taken)));
        }
    }

    /// Discharges a preexisting allocation that the driver has freed, and returns who was paying for it. If it may have
    /// been imported it is taken to be, until the next comparison with NVML.
    pub fn free_preexisting(&mut self, size: Bytes) -> Charge {
        let imported = self.preexisting.imported();
        self.set_imported(Bytes::ZERO);
        let payer = self.discharge_preexisting(size);
        let was_imported = size <= imported && matches!(payer, Charge::Owner(_));
        self.set_imported(if was_imported { imported - size } else { imported });
        payer
    }

    fn discharge_preexisting(&mut self, size: Bytes) -> Charge {
        // Several threads may each be between a release and its free, so the sizes must be matched.
        let released = |it: &Preexisting| it.released.iter().rposition(|&(bytes, _)| bytes == size);
        if released(&self.preexisting).is_none() {
            // Numba empties its queue through a function that it looked up before the attach, so we see no release.
            let is_queued = |(_, bytes, owner): &(u64, Bytes, Owner)| *bytes == size && owner.band == Band::Cached;
            let queued = self.preexisting.buffers_in(0..u64::MAX).find(is_queued);
            if let Some((start, ..)) = queued {
                self.preexisting.release(range_of(start, size));
            }
        }
        if let Some(index) = released(&self.preexisting) {
            let (_, charge) = self.preexisting.released.remove(index);
            self.discharge_mapping(&charge, size);
            return charge;
        }
        self.preexisting.freed_sizes.insert(size);
        let is_unmapped = self.preexisting.has_unmapped(size);
        self.preexisting.remove_unmapped(size);
        if self.outside.held_by(&STACK) == size {
            self.discharge(&Charge::Owner(STACK), size);
            return Charge::Owner(STACK);
        }
        // One mapping may have covered several allocations, or the other way round.
        let (mut left, mut payer) = (size, None);
        while left > Bytes::ZERO
            && !is_unmapped
            && let Some((bytes, charge)) = self.preexisting.released.pop()
        {
            self.discharge_mapping(&charge, bytes.min(left));
            self.preexisting.released.extend((bytes > left).then(|| (bytes - left, charge.clone())));
            left -= bytes;
            payer.get_or_insert(charge);
        }
        let [_, (_, free_in_async)] = self.pools.remainder(PoolKind::ASYNC, &self.blocks, true);
        if left > Bytes::ZERO && left <= self.preexisting.in_async_pool.min(free_in_async) {
            self.preexisting.in_async_pool -= left;
            self.discharge(&Charge::Pool(PoolKind::ASYNC), left);
            return Charge::Pool(PoolKind::ASYNC);
        }
        // A buffer can be freed with no release, by a call that began before the hooks were in.
        let buffer = self.preexisting.buffers_in(0..u64::MAX).find(|&(_, bytes, _)| bytes == size && !is_unmapped);
        left -= self.take_unclaimed(left, &buffer.map_or(CONTEXT, |(.., owner)| owner));
        // Destroying a context frees the pools' segments with no release.
        PoolKind::all().for_each(|pool| left -= self.pools.discharge(pool, left));
        payer.unwrap_or(Charge::Owner(CONTEXT))
    }

    fn discharge_mapping(&mut self, charge: &Charge, size: Bytes) {
        match charge {
            Charge::Owner(owner) => _ = self.take_unclaimed(size, owner),
            Charge::Pool(_) => self.discharge(charge, size),
        }
    }

    /// Takes up to `wanted` of the preexisting bytes that no pool has, and returns how much there was. Their split is
    /// an estimate, so whatever `first` lacks comes from the other owners, which keeps the total exact.
    fn take_unclaimed(&mut self, wanted: Bytes, first: &Owner) -> Bytes {
        let take = |taken, owner| taken + self.outside.remove(owner, SiteId::default(), wanted - taken);
        [first, &PROGRAM_BUFFERS, &LIBRARY_BUFFERS, &CONTEXT].into_iter().fold(Bytes::ZERO, take)
    }

    /// Takes the largest preexisting allocation that has no address for the stack reservation.
    pub fn guess_stack(&mut self) {
        let sizes = self.preexisting.unmapped_sizes.iter().filter(|&(_, &count)| count > 0);
        let is_plausible = |size: &Bytes| (MIN_STACK..=self.outside.held_by(&CONTEXT)).contains(size);
        let largest = sizes.map(|(&size, _)| size).next_back().filter(is_plausible);
        if let Some(size) = largest.filter(|_| self.outside.held_by(&STACK) == Bytes::ZERO) {
            self.outside.transfer(&CONTEXT, &STACK, SiteId::default(), size);
            self.first_stack = size;
        }
    }

    /// Moves an allocation from the context to the buffers, now that its address is known.
    pub fn add_preexisting_mapping(&mut self, address: u64, size: Bytes) {
        let size = if self.preexisting.has_unmapped(size) {
            self.take_unclaimed(size, &CONTEXT)
        } else {
            // The same allocation can be mapped twice, so this may not take more than the context has.
            self.outside.remove(&CONTEXT, SiteId::default(), size)
        };
        self.outside.add(&PROGRAM_BUFFERS, SiteId::default(), size);
        self.preexisting.mappings.insert(address, (size, Charge::Owner(PROGRAM_BUFFERS)));
        self.preexisting.remove_unmapped(size);
    }

    /// Moves the buffers that start in a range back to the context, because they have proved not to exist.
    pub fn remove_preexisting_buffers(&mut self, range: Range<u64>) {
        for (start, size, owner) in self.preexisting.buffers_in(range).collect::<Vec<_>>() {
            self.preexisting.mappings.remove(&start);
            self.outside.transfer(&owner, &CONTEXT, SiteId::default(), size);
            self.preexisting.add_unmapped(size);
        }
    }

    /// Gives the large buffer that starts here to another owner.
    pub fn set_preexisting_owner(&mut self, address: u64, owner: &Owner) {
        let Some((size, former)) = self.preexisting.large_buffer_at(address) else { return };
        self.outside.transfer(&former, owner, SiteId::default(), size);
        self.preexisting.mappings.insert(address, (size, Charge::Owner(owner.clone())));
    }

    /// Makes the buffers that start in a range segments of a pool. `mapped` ones are pages of an expandable segment.
    pub fn adopt_as_segments(&mut self, range: Range<u64>, pool: PoolKind, mapped: bool) {
        for (start, size, owner) in self.preexisting.buffers_in(range).collect::<Vec<_>>() {
            let size = self.take_unclaimed(size, &owner);
            self.charge(&Charge::Pool(pool), size);
            self.pools.add_known_segment(start, Segment { size, pool, mapped, lender: None });
            self.preexisting.mappings.insert(start, (size, Charge::Pool(pool)));
        }
    }

    /// Takes the size of a pool that does not list its segments. The next inspection will show which buffers are its.
    pub fn count_preexisting_pool(&mut self, pool: PoolKind, size: Bytes) {
        self.preexisting.counted.push((pool, size - self.pools.seen_size(pool)));
    }

    /// Whether `split_preexisting` has anything to do.
    pub fn awaits_split(&self) -> bool {
        !self.preexisting.counted.is_empty() || self.outside.held_by(&PROGRAM_BUFFERS) > Bytes::ZERO
    }

    /// Gives the counted pools their buffers, by the `storages` that an inspection found, and the libraries the rest.
    pub fn split_preexisting(&mut self, storages: &BTreeMap<u64, Bytes>, now: Time) {
        for (pool, size) in mem::take(&mut self.preexisting.counted) {
            if pool == PoolKind::ASYNC {
                self.adopt_async_pool(size, storages, now);
            } else {
                self.adopt_by_size(pool, size, storages);
            }
        }
        let everything = self.outside.held_by(&PROGRAM_BUFFERS);
        self.outside.transfer(&PROGRAM_BUFFERS, &LIBRARY_BUFFERS, SiteId::default(), everything);
        for (_, charge) in self.preexisting.mappings.values_mut().chain(&mut self.preexisting.released) {
            if *charge == Charge::Owner(PROGRAM_BUFFERS) {
                *charge = Charge::Owner(LIBRARY_BUFFERS);
            }
        }
    }

    /// Gives a pool `missing` bytes of buffers: first those that its arrays lie in, and then the largest that fit.
    fn adopt_by_size(&mut self, pool: PoolKind, mut missing: Bytes, arrays: &BTreeMap<u64, Bytes>) {
        let rank = |(start, size, _)| (arrays.range(range_of(start, size)).next().is_some(), size, start);
        let mut buffers: Vec<_> = self.preexisting.buffers_in(0..u64::MAX).map(rank).collect();
        buffers.sort_unstable();
        for (has_array, size, start) in buffers.into_iter().rev() {
            // The driver rounds a segment up to whole pages, which the pool's counters do not.
            if missing > Bytes::ZERO && size < missing + PAGE + if has_array { PAGE } else { Bytes::ZERO } {
                self.adopt_as_segments(range_of(start, Bytes(1)), pool, false);
                missing -= size;
            }
        }
    }

    /// The stream-ordered pool lists nothing, so its blocks are taken to be the storages that lie in no other pool.
    fn adopt_async_pool(&mut self, missing: Bytes, storages: &BTreeMap<u64, Bytes>, now: Time) {
        let mut found = Bytes::ZERO;
        for (&address, &bytes) in storages.iter().filter(|_| missing > Bytes::ZERO) {
            let before = self.preexisting.mappings.range(..=address).next_back().map(|(&at, it)| (at, it.clone()));
            if let Some((start, (size, Charge::Owner(owner)))) = before.filter(|(at, it)| address - at < it.0.0) {
                found += self.outside.remove(&owner, SiteId::default(), size);
                self.preexisting.mappings.remove(&start);
            }
            if self.blocks.holding(address).is_none() && self.pools.covering(address).is_none() {
                self.blocks.insert(address, Block::new(bytes, PoolKind::ASYNC, Owner::TENSORS, SiteId::default(), now));
            }
        }
        found += self.take_unclaimed(missing - found, &PROGRAM_BUFFERS);
        self.charge(&Charge::Pool(PoolKind::ASYNC), found);
        self.preexisting.in_async_pool += found;
    }
}
