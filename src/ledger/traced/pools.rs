//! The pools of one GPU: their segments, what of them is free, and what a release call would return.

use std::collections::BTreeMap;

use super::{
    blocks::Blocks,
    owners::{Owner, PoolKind},
    sites::{SiteId, Sites},
    tally::by_line,
};
use crate::model::{bands::Band, record::Pool, units::Bytes};

/// JAX takes most of the device in one piece unless told not to; growing pools start far smaller.
const PREALLOCATED_FROM: Bytes = Bytes::gib(1);

#[derive(Clone, Copy)]
pub struct Segment {
    pub size: Bytes,
    pub pool: PoolKind,
    /// A page of an expandable segment.
    pub mapped: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Account {
    /// By the driver's `ioctl` calls.
    pub physical: Bytes,
    /// By its entry points.
    pub segments: Bytes,
    /// For a pool known by its counters: its free bytes, and whether it has changed size since they were read.
    counted_free: Bytes,
    stale: bool,
    /// Bytes in use whose blocks we have not seen.
    pub unseen: Bytes,
}

#[derive(Default)]
pub struct Pools {
    accounts: [Account; PoolKind::ALL.len()],
    segments: BTreeMap<u64, Segment>,
    pub graphs: Vec<(u64, Bytes)>,
    /// CuPy's free bytes when its blocks were last listed, and how much of them whole segments made up.
    cupy_releasable: Option<(Bytes, Bytes)>,
}

impl Pools {
    pub fn account(&mut self, pool: PoolKind) -> &mut Account {
        &mut self.accounts[pool as usize]
    }

    /// CuPy grows its pool for an array; JAX grows it far ahead of need. Both shrink it only by what is free.
    pub fn add_segment(&mut self, address: u64, segment: Segment) {
        self.remove_segments(address, Bytes(1));
        let account = self.account(segment.pool);
        account.segments += segment.size;
        account.stale = true;
        self.segments.insert(address, segment);
    }

    pub fn remove_segments(&mut self, address: u64, size: Bytes) {
        for (_, segment) in self.segments.extract_if(address..address.saturating_add(size.0), |_, _| true) {
            let account = &mut self.accounts[segment.pool as usize];
            account.segments -= segment.size;
            account.counted_free -= segment.size;
        }
    }

    pub fn covers(&self, address: u64) -> bool {
        self.segments.range(..=address).next_back().is_some_and(|(&start, segment)| address - start < segment.size.0)
    }

    pub fn set_counters(&mut self, pool: PoolKind, size: Bytes, used: Bytes) {
        let account = self.account(pool);
        account.stale = false;
        account.counted_free = size - used;
        account.unseen = used;
    }

    pub fn set_cupy_blocks(&mut self, addresses: &[u64]) {
        let mut sorted = addresses.to_vec();
        sorted.sort_unstable();
        let is_free = |(start, segment): &(u64, Segment)| {
            sorted
                .get(sorted.partition_point(|address| address < start))
                .is_none_or(|next| next - start >= segment.size.0)
        };
        let whole = self.segments_of(PoolKind::CuPy).filter(is_free).map(|(_, segment)| segment.size).sum();
        self.cupy_releasable = Some((self.accounts[PoolKind::CuPy as usize].counted_free, whole));
    }

    fn segments_of(&self, pool: PoolKind) -> impl Iterator<Item = (u64, Segment)> {
        self.segments.iter().filter(move |(_, segment)| segment.pool == pool).map(|(&start, &segment)| (start, segment))
    }

    /// Without the driver's ledger, a pool is as large as its segments, or else as its blocks.
    pub fn size(&self, pool: PoolKind, blocks: &Blocks, trusted: bool) -> Bytes {
        let account = &self.accounts[pool as usize];
        if trusted { account.physical } else { account.segments.max(blocks.in_pool(pool)) }
    }

    /// The parts of a pool that no known block accounts for: in use, then free.
    pub fn remainder(&self, pool: PoolKind, blocks: &Blocks, trusted: bool) -> [(Owner, Bytes); 2] {
        let account = &self.accounts[pool as usize];
        let rest = self.size(pool, blocks, trusted) - blocks.in_pool(pool);
        let (free, estimated) = match pool {
            PoolKind::CuPy => (account.counted_free.min(rest), account.stale),
            PoolKind::Jax if account.stale || account.counted_free == Bytes::ZERO => (rest - account.unseen, true),
            PoolKind::Jax => (account.counted_free.min(rest), false),
            _ => (rest - account.unseen, account.unseen > Bytes::ZERO),
        };
        let (free_name, used_name) = pool.names();
        [
            (Owner { estimated, ..Owner::new(Band::Workspace, used_name) }, rest - free),
            (Owner { estimated, ..Owner::new(Band::Cached, free_name) }, free),
        ]
    }

    pub fn describe(&self, blocks: &Blocks, sites: &Sites, trusted: bool) -> Vec<Pool> {
        let describe = |kind: PoolKind| {
            let size = Some(self.size(kind, blocks, trusted)).filter(|&size| size > Bytes::ZERO)?;
            let [_, (owner, free)] = self.remainder(kind, blocks, trusted);
            let mut pool = Pool { allocator: kind.allocator()?, size, free, ..Pool::default() };
            match kind {
                PoolKind::PyTorch if !owner.estimated => self.describe_pytorch(&mut pool, blocks, sites),
                PoolKind::CuPy => {
                    let listed = self.cupy_releasable.filter(|&(free_then, _)| free_then == free && !owner.estimated);
                    pool.releasable = listed.map(|(_, whole)| whole.min(free));
                    pool.fragmented = pool.releasable.map_or(Bytes::ZERO, |whole| free - whole);
                }
                PoolKind::Jax => {
                    let first = self.segments_of(kind).map(|(_, segment)| segment.size).max().unwrap_or_default();
                    pool.preallocated = first >= PREALLOCATED_FROM && first.0 >= size.0 / 10 * 9;
                    // It has no release call.
                    pool.releasable = Some(Bytes::ZERO);
                }
                _ => {}
            }
            Some(pool)
        };
        PoolKind::ALL.into_iter().filter_map(describe).collect()
    }

    /// `empty_cache` returns each segment, or page of an expandable one, that has no live block and no live graph.
    fn describe_pytorch(&self, pool: &mut Pool, blocks: &Blocks, sites: &Sites) {
        let (mut releasable, mut pins) = (Bytes::ZERO, Vec::<(SiteId, Bytes)>::new());
        for (start, segment) in self.segments_of(PoolKind::PyTorch) {
            pool.expandable |= segment.mapped;
            if self.graphs.iter().any(|&(from, size)| (from..from.saturating_add(size.0)).contains(&start)) {
                continue;
            }
            let inside = || blocks.overlapping(start, segment.size);
            match inside().max_by_key(|(_, _, overlap)| *overlap) {
                None => releasable += segment.size,
                Some((_, block, _)) => pins.push((block.site, segment.size - inside().map(|part| part.2).sum())),
            }
        }
        pool.releasable = Some(releasable.min(pool.free));
        pool.fragmented = pins.iter().map(|(_, free)| *free).sum();
        let pinning = by_line(sites, pins.into_iter()).into_iter().next();
        pool.fragmented_by = pinning.filter(|line| line.bytes > Bytes::ZERO).map(|line| line.place);
    }
}
