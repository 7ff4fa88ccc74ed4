//! The pools of one GPU: their segments, what of them is free, and what a release call would return.

use std::collections::BTreeMap;

use super::{
    arena::Requests,
    blocks::Blocks,
    owners::{Owner, PoolKind},
    sites::{SiteId, Sites},
    tally::{Tally, by_line},
};
use crate::model::{
    bands::Band,
    pools::Growth,
    pools::Usage,
    record::{Keeper, Pool},
    units::Bytes,
};

/// A pool that takes most of the device does so in one piece. One that grows starts far smaller.
const PREALLOCATED_FROM: Bytes = Bytes::gib(1);

#[derive(Clone, Copy)]
pub struct Segment {
    pub size: Bytes,
    pub pool: PoolKind,
    /// A page of an expandable segment.
    pub mapped: bool,
    /// For the segment of a `MemPool` with its own allocator: the pool that the driver's allocation is charged to.
    pub lender: Option<PoolKind>,
}

#[derive(Clone, Default)]
pub struct PoolAccount {
    /// By the driver's `ioctl` calls.
    pub physical: Bytes,
    /// By its entry points.
    pub segments: Bytes,
    /// For a pool known by its counters: its free bytes, and whether it has changed size since they were read.
    counted_free: Bytes,
    stale: bool,
    /// Bytes in use whose blocks we have not seen.
    pub unseen: Bytes,
    /// For a pool known by its counters: its free bytes when its arrays were last listed, and how much of them whole
    /// segments made up.
    releasable: Option<(Bytes, Bytes)>,
    /// Its segments that another pool is charged for, and the other way round.
    borrowed: Bytes,
    lent: Bytes,
    /// For a pool that reports no blocks: the lines that made what is in use, as far as they are known.
    pub sites: Vec<(SiteId, Bytes)>,
    pub most_used: Option<Bytes>,
    /// For an arena.
    pub requests: Requests,
}

#[derive(Default)]
pub struct Pools {
    accounts: [PoolAccount; PoolKind::COUNT],
    segments: BTreeMap<u64, Segment>,
    /// The segments of PyTorch's private pools, by their start.
    pub private: BTreeMap<u64, (Keeper, Bytes)>,
}

impl Pools {
    pub fn account(&mut self, pool: PoolKind) -> &mut PoolAccount {
        &mut self.accounts[pool.index()]
    }

    pub fn unseen(&self, pool: PoolKind) -> Bytes {
        self.accounts[pool.index()].unseen
    }

    pub fn requests(&self, pool: PoolKind) -> Requests {
        self.accounts[pool.index()].requests
    }

    pub fn add_segment(&mut self, address: u64, segment: Segment) {
        self.add_known_segment(address, segment);
        self.account(segment.pool).stale = true;
    }

    /// For a segment that the pool's counters include already.
    pub fn add_known_segment(&mut self, address: u64, segment: Segment) {
        self.remove_segments(address, Bytes(1));
        self.account(segment.pool).segments += segment.size;
        if let Some(lender) = segment.lender {
            self.account(segment.pool).borrowed += segment.size;
            self.account(lender).lent += segment.size;
        }
        self.segments.insert(address, segment);
    }

    /// A pool gives back only what is free.
    pub fn remove_segments(&mut self, address: u64, size: Bytes) {
        for (start, segment) in self.segments.extract_if(address..address.saturating_add(size.0), |_, _| true) {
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

    /// Takes the live arrays of a pool that is known by its counters. If they account for all that is in use, they
    /// tell which segments its release call would return.
    pub fn set_arrays(&mut self, pool: PoolKind, arrays: &BTreeMap<u64, Bytes>) {
        let is_free = |(start, segment): &(u64, Segment)| {
            arrays.range(*start..start.saturating_add(segment.size.0)).next().is_none()
        };
        let whole = self.segments_of(pool).filter(is_free).map(|(_, segment)| segment.size).sum();
        let account = self.account(pool);
        let all_seen = arrays.values().copied().sum::<Bytes>() == account.unseen;
        account.releasable = all_seen.then_some((account.counted_free, whole));
    }

    /// What keeps the private pool that this segment is in.
    pub fn keeper_of(&self, start: u64, segment: Segment) -> Option<Keeper> {
        let listed = self.private.range(..=start).next_back().filter(|&(from, (_, size))| start - from < size.0);
        listed.map(|(_, (keeper, _))| *keeper).or(segment.lender.map(|_| Keeper::MemPool))
    }

    pub fn segments_of(&self, pool: PoolKind) -> impl Iterator<Item = (u64, Segment)> {
        self.segments.iter().filter(move |(_, segment)| segment.pool == pool).map(|(&start, &segment)| (start, segment))
    }

    /// Without the driver's ledger, a pool is as large as its segments, or else as its blocks.
    pub fn size(&self, pool: PoolKind, blocks: &Blocks, trusted: bool) -> Bytes {
        let account = &self.accounts[pool.index()];
        if trusted {
            account.physical + account.borrowed - account.lent
        } else {
            account.segments.max(blocks.in_pool(pool))
        }
    }

    /// The parts of a pool that no known block accounts for: in use, then free.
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

    /// Gives the parts of `remainder` in a tally the owners and lines that a sample has no need of.
    pub fn refine(&self, tally: &mut Tally, blocks: &Blocks, trusted: bool) {
        for (keeper, free) in self.private_free(blocks) {
            tally.transfer(&PoolKind::PYTORCH.free_owner(), &Owner::kept_by(keeper), SiteId::default(), free);
        }
        for pool in PoolKind::all() {
            let ([(owner, in_use), _], sites) =
                (self.remainder(pool, blocks, trusted), &self.accounts[pool.index()].sites);
            // When a pool of arrays has shrunk, there is no telling which of them are left.
            if pool.is_arena() || sites.iter().map(|(_, size)| *size).sum::<Bytes>() <= in_use {
                for &(site, size) in sites {
                    let moved = tally.remove(&owner, SiteId::default(), size);
                    tally.add(&owner, site, moved);
                }
            }
        }
    }

    pub fn describe(&self, blocks: &Blocks, sites: &Sites, trusted: bool) -> Vec<Pool> {
        let describe = |kind: PoolKind| {
            let row = kind.row()?;
            if row.usage == Usage::Queue {
                let size = Some(blocks.tally.held_by(&kind.free_owner())).filter(|&size| size > Bytes::ZERO)?;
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
                pool.preallocated = largest >= PREALLOCATED_FROM && largest.0 >= size.0 / 10 * 9;
            }
            if !row.can_release() {
                pool.releasable = Some(Bytes::ZERO);
            } else if kind.is_arena() {
                let has_no_block =
                    |(start, segment): &(u64, Segment)| blocks.overlapping(*start, segment.size).next().is_none();
                let whole: Bytes = self.segments_of(kind).filter(has_no_block).map(|(_, segment)| segment.size).sum();
                pool.releasable = Some(whole.min(free));
            } else if owner.estimated {
                // What would come back is not known.
            } else if kind.growth().is_some() {
                let listed = self.accounts[kind.index()].releasable.filter(|&(free_then, _)| free_then == free);
                pool.releasable = listed.map(|(_, whole)| whole.min(free));
                pool.fragmented = pool.releasable.map_or(Bytes::ZERO, |whole| free - whole);
            } else if self.segments_of(kind).next().is_some() {
                self.describe_segments(kind, &mut pool, blocks, sites);
            }
            Some(pool)
        };
        PoolKind::all().filter_map(describe).collect()
    }

    /// A release call returns each segment, or page of an expandable one, that has no live block and is not private.
    fn describe_segments(&self, kind: PoolKind, pool: &mut Pool, blocks: &Blocks, sites: &Sites) {
        let (mut releasable, mut shared) = (Bytes::ZERO, Vec::<(SiteId, Bytes)>::new());
        for (start, segment) in self.segments_of(kind) {
            if self.keeper_of(start, segment).is_some() {
                continue;
            }
            pool.expandable |= segment.mapped;
            let inside = || blocks.overlapping(start, segment.size);
            match inside().max_by_key(|(_, _, overlap)| *overlap) {
                None => releasable += segment.size,
                Some((_, block, _)) => shared.push((block.site, segment.size - inside().map(|part| part.2).sum())),
            }
        }
        pool.releasable = Some(releasable.min(pool.free));
        pool.private = self.private_free(blocks).into_iter().filter(|&(_, free)| free > Bytes::ZERO).collect();
        pool.fragmented = shared.iter().map(|(_, free)| *free).sum();
        let largest = by_line(sites, shared.into_iter()).into_iter().next();
        pool.fragmented_by = largest.filter(|line| line.bytes > Bytes::ZERO).map(|line| line.telling().clone());
    }
}
