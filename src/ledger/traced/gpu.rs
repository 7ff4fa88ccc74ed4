//! One traced process on one GPU: everything that it holds, as samples and details.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{
    Scope,
    blocks::Blocks,
    charges::Charge,
    cross_check::CrossCheck,
    owners::{Owner, PoolKind},
    peaks::{Frozen, Peaks},
    pools::Pools,
    releases::Releases,
    sites::{SiteId, Sites},
    tally::{Tally, largest},
};
use crate::{
    ledger::{Urgency, builder::BreakdownBuilder},
    model::{
        bands::{Band, BandSet, Bands},
        event::Baseline,
        record::{self, Detail, Line, Memory, Record, Sample, Series, StackGrowth, owner},
        units::{Bytes, Time},
    },
};

const MOST_BLOCKS: usize = 4;

#[derive(Default)]
pub struct Gpu {
    pub index: u32,
    /// The driver's physical allocations outside any pool.
    pub outside: Tally,
    pub pools: Pools,
    pub blocks: Blocks,
    pub cross_check: CrossCheck,
    pub releases: Releases,
    /// The Python names that reach blocks, by the block's address, with its serial number.
    pub holders: FxHashMap<u64, (u64, String)>,
    /// The stack block's size when the context was made, and the site that last made it grow.
    pub first_stack: Bytes,
    pub stack_site: SiteId,
    pub baseline: Option<Baseline>,
    peaks: Peaks,
}

impl Gpu {
    pub fn new(index: u32) -> Self {
        Self { index, ..Self::default() }
    }

    pub fn ledger_total(&self) -> Bytes {
        self.outside.total() + PoolKind::ALL.iter().map(|&pool| self.pools.size(pool, &self.blocks, true)).sum()
    }

    pub fn misses_buffers(&self) -> bool {
        let beyond = |&pool| self.pools.size(pool, &self.blocks, false) - self.pools.size(pool, &self.blocks, true);
        PoolKind::ALL.iter().map(beyond).sum::<Bytes>() > Bytes::mib(64) && self.ledger_total() == Bytes::ZERO
    }

    pub fn charge(&mut self, charge: &Charge, size: Bytes) {
        match charge {
            Charge::Owner(owner) => self.outside.add(owner, SiteId::default(), size),
            Charge::Pool(pool) => self.pools.account(*pool).physical += size,
        }
    }

    pub fn discharge(&mut self, charge: &Charge, size: Bytes) {
        self.before_change();
        match charge {
            Charge::Owner(owner) => drop(self.outside.remove(owner, SiteId::default(), size)),
            Charge::Pool(pool) => self.pools.account(*pool).physical -= size,
        }
    }

    /// Comes before any change that is not plain growth, since the present may be the peak.
    pub fn before_change(&mut self) {
        if self.peaks.is_now() {
            self.peaks.freeze(&self.frozen());
        }
    }

    /// With `all_along`, the block had this owner at any peak that it lived through.
    pub fn set_owner(&mut self, start: u64, owner: &Owner, all_along: bool) {
        if self.blocks.get(start).is_some_and(|block| block.owner != *owner) {
            self.before_change();
            let former = self.blocks.set_owner(start, owner).filter(|_| all_along);
            if let Some((former, block)) = former.zip(self.blocks.get(start)) {
                self.peaks.amend(block, &former);
            }
        }
    }

    /// The total, and each claim on it beyond the live blocks and the driver's allocations outside pools.
    fn rest(&self, mut claim: impl FnMut(&Owner, Bytes)) -> Bytes {
        let (trusted, total) = (self.cross_check.is_trusted(), self.cross_check.total(self.ledger_total()));
        let mut left = total - self.blocks.tally.total();
        for pool in PoolKind::ALL {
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
        self.cross_check.is_trusted().then_some(&self.outside).into_iter().chain([&self.blocks.tally])
    }

    fn frozen(&self) -> Frozen {
        let mut tally = Tally::default();
        self.tallies().for_each(|part| tally.absorb(part));
        let total = self.rest(|owner, bytes| tally.add(owner, SiteId::default(), bytes));
        Frozen { total, tally, serial: self.blocks.serial }
    }

    /// The same bands as a detail has, without a pass over the owners: this runs for every block.
    fn sample(&self, time: Time, series: Series) -> Sample {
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

    fn series(&self, scope: &Scope) -> Series {
        Series { process: scope.id, memory: Memory::Gpu(self.index) }
    }

    pub fn observe(&mut self, scope: &mut Scope) {
        let series = self.series(scope);
        let downsampler = scope.downsamplers.entry(series.memory).or_default();
        let sample = self.sample(downsampler.not_before(scope.time), series);
        downsampler.observe(sample, scope.out);
        self.peaks.observe(&sample);
        self.releases.observe(sample.time, &self.blocks);
    }

    pub fn start_stretch(&mut self, time: Time) {
        self.before_change();
        self.peaks.start_stretch(&self.sample(time, Series::default()));
    }

    pub fn write(&mut self, urgency: Urgency, with_detail: bool, sites: &Sites, scope: &mut Scope) {
        let series = self.series(scope);
        let Some(downsampler) = scope
            .downsamplers
            .get_mut(&series.memory)
            .filter(|downsampler| downsampler.wants_detail(scope.time, urgency))
        else {
            return;
        };
        self.before_change();
        downsampler.write_samples(scope.time, Urgency::Now, scope.out);
        for (time, frozen) in self.peaks.take_unwritten() {
            scope.out.push(Record::Peak(Box::new(detail_of(&frozen, time, series, sites))));
        }
        if with_detail {
            downsampler.write_detail(self.detail(scope.time, series, sites), scope.out);
        }
    }

    fn detail(&self, time: Time, series: Series, sites: &Sites) -> Detail {
        let mut detail = detail_of(&self.frozen(), time, series, sites);
        self.add_largest_blocks(&mut detail.lines, sites);
        let trusted = self.cross_check.is_trusted();
        let grown = Some(self.outside.held_by(&Owner::STACK) - self.first_stack)
            .filter(|&bytes| trusted && bytes > Bytes::ZERO);
        Detail {
            pools: self.pools.describe(&self.blocks, sites, trusted),
            cublas_workspaces: self.blocks.tally.held_by(&Owner::CUBLAS_WORKSPACE),
            stack_growth: grown.map(|bytes| StackGrowth { bytes, place: sites.shown_line(self.stack_site) }),
            release: self.releases.describe(&self.blocks, sites, &self.holders),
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

fn detail_of(frozen: &Frozen, time: Time, series: Series, sites: &Sites) -> Detail {
    let mut builder = BreakdownBuilder::of(frozen.total);
    frozen.tally.claim(&mut builder);
    Detail { lines: frozen.tally.lines(sites), ..builder.into_detail(time, series) }
}
