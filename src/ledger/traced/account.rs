//! All that one traced process holds on one GPU, and the figures that follow from it.

use std::collections::BTreeMap;

use super::{
    blocks::Blocks,
    charges::Charge,
    cross_check::Verdict,
    libraries::LibraryBuffers,
    older::Older,
    own_allocator::Asleep,
    owners::{Owner, PoolKind},
    peaks::Frozen,
    pools::Pools,
    sites::{SiteId, Sites},
    tally::{Tally, largest},
};
use crate::model::{
    bands::{Band, BandSet, Bands},
    event::Baseline,
    record::{self, Detail, Line, Sample, Series, StackGrowth, owner},
    units::{Bytes, Time},
};

const MOST_BLOCKS: usize = 4;

#[derive(Default)]
pub struct Account {
    /// The driver's physical allocations outside any pool.
    pub outside: Tally,
    pub pools: Pools,
    pub blocks: Blocks,
    pub verdict: Verdict,
    /// The stack block's size when the context was made, and the site that last made it grow.
    pub first_stack: Bytes,
    pub stack_site: SiteId,
    pub baseline: Option<Baseline>,
    pub older: Older,
    pub asleep: Asleep,
    pub library_buffers: LibraryBuffers,
    pub cap: Option<Bytes>,
}

impl Account {
    pub fn is_trusted(&self) -> bool {
        !self.verdict.falls_back
    }

    pub fn ledger_total(&self) -> Bytes {
        self.outside.total() + PoolKind::all().map(|pool| self.pools.size(pool, &self.blocks, true)).sum()
    }

    /// The bytes of a pool that are in use, but in no block that the ledger knows.
    pub fn in_use_without_blocks(&self, pool: PoolKind) -> Bytes {
        let [(_, in_use), _] = self.pools.remainder(pool, &self.blocks, self.is_trusted());
        in_use
    }

    pub fn misses_buffers(&self) -> bool {
        let beyond = |pool| self.pools.size(pool, &self.blocks, false) - self.pools.size(pool, &self.blocks, true);
        PoolKind::all().map(beyond).sum::<Bytes>() > Bytes::mib(64) && self.ledger_total() == Bytes::ZERO
    }

    pub fn charge(&mut self, charge: &Charge, size: Bytes) {
        match charge {
            Charge::Owner(owner) => self.outside.add(owner, SiteId::default(), size),
            Charge::Pool(pool) => self.pools.account(*pool).physical += size,
        }
    }

    pub fn discharge(&mut self, charge: &Charge, size: Bytes) {
        match charge {
            Charge::Owner(owner) => drop(self.outside.remove(owner, SiteId::default(), size)),
            Charge::Pool(pool) => self.pools.account(*pool).physical -= size,
        }
    }

    /// The total, and each claim on it beyond the live blocks and the driver's allocations outside pools.
    fn rest(&self, mut claim: impl FnMut(&Owner, Bytes)) -> Bytes {
        let (trusted, total) = (self.is_trusted(), self.verdict.total(self.ledger_total()));
        let mut left = total - self.blocks.tally.total();
        for pool in PoolKind::all() {
            for (owner, bytes) in self.pools.remainder(pool, &self.blocks, trusted) {
                left -= bytes;
                claim(&owner, bytes);
            }
        }
        if let Some(baseline) = self.baseline.filter(|_| !trusted) {
            claim(&Owner::new(Band::Context, "baseline").guessed(), baseline.gpu.min(left));
            claim(&Owner::new(Band::Libraries, owner::OUTSIDE_POOL).guessed(), left - baseline.gpu);
        }
        total
    }

    fn tallies(&self) -> impl Iterator<Item = &Tally> {
        self.is_trusted().then_some(&self.outside).into_iter().chain([&self.blocks.tally])
    }

    pub fn frozen(&self) -> Frozen {
        let mut tally = Tally::default();
        self.tallies().for_each(|part| tally.absorb(part));
        let total = self.rest(|owner, bytes| tally.add(owner, SiteId::default(), bytes));
        self.pools.refine(&mut tally, &self.blocks, self.is_trusted());
        Frozen {
            total,
            tally,
            shares: self.blocks.shares.clone(),
            stacks: self.blocks.stacks.clone(),
            serial: self.blocks.serial,
        }
    }

    /// The same bands as a detail has, without a pass over the owners: this runs for every block.
    pub fn sample(&self, time: Time, series: Series) -> Sample {
        let mut claims = [(Bytes::ZERO, false); 5];
        let mut left = self.rest(|owner, bytes| {
            let claim = &mut claims[owner.band as usize];
            *claim = (claim.0 + bytes, claim.1 || owner.estimated && bytes > Bytes::ZERO);
        });
        let (mut bands, mut estimated) = (Bands::default(), BandSet::default());
        for (band, (rest, guessed)) in Band::ALL.into_iter().zip(claims) {
            let granted = (rest + self.tallies().map(|tally| tally.band(band)).sum()).min(left);
            left -= granted;
            bands.add(band, granted);
            if granted > Bytes::ZERO && (guessed || self.tallies().any(|tally| tally.is_estimated(band))) {
                estimated.insert(band);
            }
        }
        bands.add(Band::Unattributed, left);
        Sample { time, series, bands, estimated }
    }

    pub fn detail(&self, time: Time, series: Series, sites: &Sites) -> Detail {
        let mut detail = self.frozen().detail(time, series, sites);
        self.add_largest_blocks(&mut detail.lines, sites);
        let trusted = self.is_trusted();
        let grown = Some(self.outside.held_by(&Owner::STACK) - self.first_stack)
            .filter(|&bytes| trusted && bytes > Bytes::ZERO);
        Detail {
            cap: self.cap,
            pools: self.pools.describe(&self.blocks, sites, trusted),
            library_calls: self.library_buffers.describe(sites),
            cublas_workspaces: self.blocks.tally.held_by(&Owner::CUBLAS_WORKSPACE),
            stack_growth: grown.map(|bytes| StackGrowth { bytes, place: sites.shown_line(self.stack_site) }),
            ..detail
        }
    }

    fn add_largest_blocks(&self, lines: &mut [Line], sites: &Sites) {
        let mut by_line = BTreeMap::<_, Vec<_>>::new();
        for (_, block) in self.blocks.iter().filter(|(_, block)| block.owner.band != Band::Libraries) {
            by_line.entry(sites.line(block.site)).or_default().push(block);
        }
        for (place, blocks) in by_line {
            let Some(shown) = place.map(|place| sites.shown(place)) else { continue };
            if let Some(line) = lines.iter_mut().find(|line| line.place == shown) {
                let largest = largest(blocks, MOST_BLOCKS, |block| block.size);
                line.blocks.extend(largest.map(|block| record::Block {
                    bytes: block.size,
                    born: block.born,
                    owner: block.owner.name.text().into(),
                }));
            }
        }
    }
}
