//! The pools of one GPU: their segments, how much of them is free, and what a release call would return.

use std::collections::BTreeMap;

use super::{
    arena::Requests,
    block::{SiteId, range_of},
    blocks::Blocks,
    owners::{Owner, PoolKind},
    tally::Tally,
};
use crate::model::{
    bands::Band,
    pools::{Growth, Usage},
    record::{Keeper, Place, Pool},
    units::{Bytes, Time},
};

/// A pool that takes most of the device up front does so in one segment of at least this size. A pool that grows on
/// demand starts with far smaller ones.
const MIN_PREALLOCATION: Bytes = Bytes::gib(1);
const EXPANDABLE_PAGE: Bytes = Bytes::mib(20);

/// Finds the line that has the most of some bytes, which are given by site.
pub type LargestPlace<'a> = &'a dyn Fn(Vec<(SiteId, Bytes)>) -> Option<Place>;

#[derive(Clone, Copy)]
pub struct Segment {
    pub size: Bytes,
    pub pool: PoolKind,
    /// It is one page of an expandable segment.
    pub mapped: bool,
    /// If it belongs to a `MemPool` with its own allocator, the pool that its physical allocation is charged to.
    pub lender: Option<PoolKind>,
}

#[derive(Clone, Default)]
struct PoolAccount {
    /// Its size by the driver's `ioctl` calls.
    physical: Bytes,
    /// Its size by the calls of the driver's entry points.
    segments: Bytes,
    /// For a pool that gives only counters: its free bytes, and whether it has grown since they were read.
    counted_free: Bytes,
    stale: bool,
    /// The bytes that are in use in blocks that we have not seen.
    unseen: Bytes,
    /// It should report its blocks but does not, so all of it counts as in use.
    is_silent: bool,
    /// For a pool that gives only counters: its free bytes when its arrays were last listed, and how much of that was in
    /// wholly free segments.
    releasable: Option<(Bytes, Bytes)>,
    /// The size of its segments that are charged to another pool, and of other pools' segments that are charged to it.
    borrowed: Bytes,
    lent: Bytes,
    /// For a pool that gives only counters: the sites that made its arrays, as far as they are known.
    sites: Vec<(SiteId, Bytes)>,
    /// The most that it has had in use, by its own count.
    most_used: Option<Bytes>,
    /// For an arena: its requests, and the site that last made it grow, which is given all that they use.
    requests: Requests,
    grown_at: SiteId,
}

#[derive(Default)]
pub struct Pools {
    accounts: [PoolAccount; PoolKind::COUNT],
    segments: BTreeMap<u64, Segment>,
    /// The segments of PyTorch's private pools, by their start.
    private: BTreeMap<u64, (Keeper, Bytes)>,
}

impl Pools {
    fn account(&mut self, pool: PoolKind) -> &mut PoolAccount {
        &mut self.accounts[pool.index()]
    }

    pub fn charge(&mut self, pool: PoolKind, size: Bytes) {
        self.account(pool).physical += size;
    }

    /// Takes up to `size` off the pool's physical allocations, and returns how much that was.
    pub fn discharge(&mut self, pool: PoolKind, size: Bytes) -> Bytes {
        let taken = size.min(self.account(pool).physical);
        self.account(pool).physical -= taken;
        taken
    }

    /// How much of the pool has been seen being allocated. The stream-ordered pool has no segments to go by.
    pub fn seen_size(&self, pool: PoolKind) -> Bytes {
        let account = &self.accounts[pool.index()];
        if pool == PoolKind::ASYNC { account.physical } else { account.segments }
    }

    pub fn unseen(&self, pool: PoolKind) -> Bytes {
        self.accounts[pool.index()].unseen
    }

    pub fn set_unseen(&mut self, pool: PoolKind, unseen: Bytes) {
        let account = self.account(pool);
        (account.unseen, account.is_silent) = (unseen, false);
    }

    pub fn is_silent(&self, pool: PoolKind) -> bool {
        self.accounts[pool.index()].is_silent
    }

    pub fn set_silent(&mut self, pool: PoolKind) {
        self.account(pool).is_silent = true;
    }

    pub fn set_most_used(&mut self, pool: PoolKind, used: Bytes) {
        self.account(pool).most_used = Some(used);
    }

    pub fn set_private(&mut self, segments: &[(Keeper, u64, Bytes)]) {
        self.private = segments.iter().map(|&(keeper, address, size)| (address, (keeper, size))).collect();
    }

    pub fn requests(&self, pool: PoolKind) -> Requests {
        self.accounts[pool.index()].requests
    }

    pub fn requests_mut(&mut self, pool: PoolKind) -> &mut Requests {
        &mut self.account(pool).requests
    }

    /// Adds a segment that `site` has just made the pool take from the driver.
    pub fn add_segment(&mut self, address: u64, segment: Segment, site: SiteId, now: Time) {
        self.add_known_segment(address, segment);
        let account = self.account(segment.pool);
        account.stale = true;
        if segment.pool.is_arena() {
            account.requests.note_growth(now);
            account.grown_at = site;
        } else if segment.pool.growth() == Some(Growth::OnDemand) {
            account.sites.push((site, segment.size));
        }
    }

    /// Adds a segment that the pool's latest counters already include.
    pub fn add_known_segment(&mut self, address: u64, segment: Segment) {
        self.remove_segments(address, Bytes(1));
        self.account(segment.pool).segments += segment.size;
        if let Some(lender) = segment.lender {
            self.account(segment.pool).borrowed += segment.size;
            self.account(lender).lent += segment.size;
        }
        self.segments.insert(address, segment);
    }

    /// Removes the segments that start in a range. A pool gives back only free memory, so its count of free bytes
    /// falls.
    pub fn remove_segments(&mut self, address: u64, size: Bytes) {
        for (start, segment) in self.segments.extract_if(range_of(address, size), |_, _| true) {
            let account = &mut self.accounts[segment.pool.index()];
            account.segments -= segment.size;
            account.counted_free -= segment.size;
            if let Some(lender) = segment.lender {
                account.borrowed -= segment.size;
                self.accounts[lender.index()].lent -= segment.size;
            }
            if !segment.mapped {
                self.private.remove(&start);
            }
        }
    }

    /// The pool that has a segment at this address.
    pub fn covering(&self, address: u64) -> Option<PoolKind> {
        self.segment_at(address).map(|segment| segment.pool)
    }

    pub fn segment_at(&self, address: u64) -> Option<&Segment> {
        let (&start, segment) = self.segments.range(..=address).next_back()?;
        (address - start < segment.size.0).then_some(segment)
    }

    pub fn set_counters(&mut self, pool: PoolKind, size: Bytes, used: Bytes) {
        let account = self.account(pool);
        account.stale = false;
        account.counted_free = size - used;
        account.unseen = used;
    }

    /// Takes the live arrays of a pool that gives only counters, each with its address, size and site. If they account
    /// for all that is in use, they show which segments the pool's release call would return.
    pub fn set_arrays(&mut self, pool: PoolKind, listed: &[(u64, Bytes, SiteId)]) {
        let arrays: BTreeMap<_, _> = listed.iter().map(|&(address, size, _)| (address, size)).collect();
        let is_free = |(start, segment): &(u64, Segment)| arrays.range(range_of(*start, segment.size)).next().is_none();
        let whole = self.segments_of(pool).filter(is_free).map(|(_, segment)| segment.size).sum();
        let account = self.account(pool);
        let all_seen = arrays.values().copied().sum::<Bytes>() == account.unseen;
        account.sites = listed.iter().map(|&(_, size, site)| (site, size)).collect();
        account.releasable = all_seen.then_some((account.counted_free, whole));
    }

    /// If the segment is in a private pool, what keeps that pool alive.
    pub fn keeper_of(&self, start: u64, segment: Segment) -> Option<Keeper> {
        let listed = self.private.range(..=start).next_back().filter(|&(from, (_, size))| start - from < size.0);
        listed.map(|(_, (keeper, _))| *keeper).or(segment.lender.map(|_| Keeper::MemPool))
    }

    pub fn segments_of(&self, pool: PoolKind) -> impl Iterator<Item = (u64, Segment)> {
        self.segments.iter().filter(move |(_, segment)| segment.pool == pool).map(|(&start, &segment)| (start, segment))
    }

    /// A pool's size is that of its physical allocations. If those are not `trusted`, it is that of its segments, or of
    /// its blocks where they come to more.
    pub fn size(&self, pool: PoolKind, blocks: &Blocks, trusted: bool) -> Bytes {
        let account = &self.accounts[pool.index()];
        if trusted {
            account.physical + account.borrowed - account.lent
        } else {
            account.segments.max(blocks.in_pool(pool))
        }
    }

    /// Splits the bytes of a pool that are in no known block into those in use and those that are free, in that order.
    pub fn remainder(&self, pool: PoolKind, blocks: &Blocks, trusted: bool) -> [(Owner, Bytes); 2] {
        let account = &self.accounts[pool.index()];
        let rest = self.size(pool, blocks, trusted) - blocks.in_pool(pool);
        let (free, estimated) = match pool.growth() {
            Some(Growth::OnDemand) => (account.counted_free.min(rest), account.stale),
            Some(Growth::AheadOfNeed) if account.stale || account.counted_free == Bytes::ZERO => {
                (rest - account.unseen, true)
            }
            Some(Growth::AheadOfNeed) => (account.counted_free.min(rest), false),
            None if pool.is_arena() => (rest - account.requests.in_use(rest), true),
            None if account.is_silent => (Bytes::ZERO, true),
            None => (rest - account.unseen, account.unseen > Bytes::ZERO),
        };
        let (free_name, used_name) = pool.names();
        [
            (Owner { estimated, ..Owner::new(Band::Workspace, used_name) }, rest - free),
            (Owner { estimated, ..Owner::new(Band::Cached, free_name) }, free),
        ]
    }

    /// The free bytes in PyTorch's private pools.
    fn private_free(&self, blocks: &Blocks) -> BTreeMap<Keeper, Bytes> {
        let mut free = BTreeMap::new();
        if self.private.is_empty() && self.accounts[PoolKind::PYTORCH.index()].borrowed == Bytes::ZERO {
            return free;
        }
        for (start, segment) in self.segments_of(PoolKind::PYTORCH) {
            if let Some(keeper) = self.keeper_of(start, segment) {
                let live = blocks.overlapping(start, segment.size).map(|(.., overlap)| overlap).sum();
                *free.entry(keeper).or_default() += segment.size - live;
            }
        }
        free
    }

    /// Moves the parts of `remainder` in a tally to more exact owners and to their sites. A detail needs that, but a
    /// sample does not.
    pub fn refine(&self, tally: &mut Tally, blocks: &Blocks, trusted: bool) {
        for (keeper, free) in self.private_free(blocks) {
            tally.transfer(&PoolKind::PYTORCH.free_owner(), &Owner::kept_by(keeper), SiteId::default(), free);
        }
        for pool in PoolKind::all() {
            let ([(owner, in_use), _], account) = (self.remainder(pool, blocks, trusted), &self.accounts[pool.index()]);
            let mut give = |site, size| {
                let moved = tally.remove(&owner, SiteId::default(), size);
                tally.add(&owner, site, moved);
            };
            if pool.is_arena() {
                give(account.grown_at, in_use);
            } else if account.sites.iter().map(|(_, size)| *size).sum::<Bytes>() <= in_use {
                // If less is in use than the arrays came to, some are gone, and we cannot tell which.
                account.sites.iter().for_each(|&(site, size)| give(site, size));
            }
        }
    }

    pub fn describe(&self, blocks: &Blocks, outside: &Tally, largest_place: LargestPlace, trusted: bool) -> Vec<Pool> {
        let describe = |kind: PoolKind| {
            let row = kind.row()?;
            if row.usage == Usage::Queue {
                let size = blocks.tally().held_by(&kind.free_owner()) + outside.held_by(&kind.free_owner());
                let size = Some(size).filter(|&size| size > Bytes::ZERO)?;
                return Some(Pool {
                    allocator: row.allocator,
                    size,
                    free: size,
                    releasable: Some(size),
                    ..Pool::default()
                });
            }
            let size = Some(self.size(kind, blocks, trusted)).filter(|&size| size > Bytes::ZERO)?;
            let [_, (owner, free)] = self.remainder(kind, blocks, trusted);
            let most_used = self.accounts[kind.index()].most_used;
            let mut pool = Pool { allocator: row.allocator, size, free, most_used, ..Pool::default() };
            if row.preallocation_switch.is_some() {
                let largest = self.segments_of(kind).map(|(_, segment)| segment.size).max().unwrap_or_default();
                pool.preallocated = largest >= MIN_PREALLOCATION && largest.0 >= size.0 / 10 * 9;
            }
            if !row.can_release() {
                pool.releasable = Some(Bytes::ZERO);
            } else if kind.is_arena() {
                let has_no_block =
                    |(start, segment): &(u64, Segment)| blocks.overlapping(*start, segment.size).next().is_none();
                let whole: Bytes = self.segments_of(kind).filter(has_no_block).map(|(_, segment)| segment.size).sum();
                pool.releasable = Some(whole.min(free));
            } else if owner.estimated {
                // The free bytes are an estimate, so no figure is promised.
            } else if kind.growth().is_some() {
                let listed = self.accounts[kind.index()].releasable.filter(|&(free_then, _)| free_then == free);
                pool.releasable = listed.map(|(_, whole)| whole.min(free));
                pool.fragmented = pool.releasable.map_or(Bytes::ZERO, |whole| free - whole);
            } else if self.segments_of(kind).next().is_some() {
                self.describe_segments(kind, &mut pool, blocks, largest_place);
            }
            Some(pool)
        };
        PoolKind::all().filter_map(describe).collect()
    }

    /// Works out what a release call would return, which is each segment, or page of an expandable segment, that has no
    /// live block and is not private. The free bytes of the other segments are fragmentation.
    fn describe_segments(&self, kind: PoolKind, pool: &mut Pool, blocks: &Blocks, largest_place: LargestPlace) {
        let (mut releasable, mut shared) = (Bytes::ZERO, Vec::<(SiteId, Bytes)>::new());
        for (start, segment) in self.segments_of(kind) {
            if self.keeper_of(start, segment).is_some() {
                continue;
            }
            pool.expandable |= segment.mapped;
            let inside = || blocks.overlapping(start, segment.size);
            match inside().max_by_key(|(_, _, overlap)| *overlap) {
                None => releasable += segment.size,
                Some((_, block, _)) => {
                    let free = segment.size - inside().map(|part| part.2).sum();
                    pool.in_small_segments += if segment.size <= EXPANDABLE_PAGE { free } else { Bytes::ZERO };
                    shared.push((block.site, free));
                }
            }
        }
        pool.releasable = Some(releasable.min(pool.free));
        pool.private = self.private_free(blocks).into_iter().filter(|&(_, free)| free > Bytes::ZERO).collect();
        pool.fragmented = shared.iter().map(|(_, free)| *free).sum();
        pool.fragmented_by = largest_place(shared);
    }
}
