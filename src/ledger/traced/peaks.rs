//! Keeps what one GPU's peaks were made of, and amends that when a role is learnt late.

use std::sync::Arc;

use super::{blocks::Block, modules::Shares, sites::Sites, stacks::Stacks, tally::Tally};
use crate::ledger::builder::BreakdownBuilder;
use crate::model::{
    bands::Band,
    bands::RankInUse,
    record::{Detail, Sample, Series},
    units::{Bytes, Time},
};

/// Every claim at one moment.
#[derive(Clone, Default)]
pub struct Frozen {
    pub total: Bytes,
    pub tally: Tally,
    pub shares: Shares,
    pub stacks: Stacks,
    /// Of the latest allocation.
    pub serial: u64,
}

impl Frozen {
    pub fn amend(&mut self, block: &Block, former: &Block) {
        self.tally.transfer(&former.owner, &block.owner, block.site, block.size);
        self.shares.remove(former);
        self.shares.add(block);
        self.stacks.remove(former);
        self.stacks.add(block);
    }

    pub fn detail(&self, time: Time, series: Series, sites: &Sites) -> Detail {
        let mut builder = BreakdownBuilder::of(self.total);
        self.tally.claim(&mut builder);
        let (detail, mut lines) = (builder.into_detail(time, series), self.tally.lines(sites));
        // The bands can be smaller than their blocks while the total is NVML's, which lags. The smallest lines give way.
        let mut room = detail.sample.bands.get(Band::Model) + detail.sample.bands.get(Band::Workspace);
        lines.retain_mut(|line| {
            line.bytes = line.bytes.min(room);
            room -= line.bytes;
            line.bytes > Bytes::ZERO
        });
        Detail { lines, modules: self.shares.rows(&sites.modules), ..detail }
    }
}

#[derive(Default)]
struct Peak {
    time: Time,
    /// `None` while the peak is the present: a copy at each step of a climb would be wasted. Peaks of one moment share it.
    frozen: Option<Arc<Frozen>>,
    unwritten: bool,
}

/// The peaks of one measure, each with its rank: of the whole life, and since the last mark.
#[derive(Default)]
struct Highest<Rank>([(Rank, Peak); 2]);

impl<Rank: Copy + Ord> Highest<Rank> {
    fn observe(&mut self, rank: Rank, time: Time) {
        for held in self.0.iter_mut().filter(|(highest, _)| rank > *highest) {
            *held = (rank, Peak { time, frozen: None, unwritten: true });
        }
    }

    fn start_stretch(&mut self, rank: Rank, time: Time) {
        self.0[1] = (rank, Peak { time, frozen: None, unwritten: false });
    }
}

#[derive(Default)]
pub struct Peaks {
    total: Highest<(Bytes, Bytes)>,
    in_use: Highest<RankInUse>,
    /// The moment of the latest failure, which is amended as the peaks are.
    pub failure: Option<(Time, Frozen)>,
}

impl Peaks {
    pub fn observe(&mut self, sample: &Sample) {
        self.total.observe(sample.bands.rank(), sample.time);
        self.in_use.observe(sample.bands.rank_in_use(), sample.time);
    }

    /// That of the whole life.
    pub fn time_of_peak_in_use(&self) -> Time {
        self.in_use.0[0].1.time
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Peak> {
        self.total.0.iter_mut().map(|(_, peak)| peak).chain(self.in_use.0.iter_mut().map(|(_, peak)| peak))
    }

    /// To be called before any change that is not plain growth. `now` is asked only if a peak is the present.
    pub fn freeze(&mut self, now: impl Fn() -> Frozen) {
        let mut shared = None;
        for peak in self.all().filter(|peak| peak.frozen.is_none()) {
            peak.frozen = Some(Arc::clone(shared.get_or_insert_with(|| Arc::new(now()))));
        }
    }

    /// The block was `former` only because its role or its module was not known yet.
    pub fn amend(&mut self, block: &Block, former: &Block) {
        for peak in self.all() {
            if let Some(frozen) = peak.frozen.as_mut().filter(|frozen| block.serial <= frozen.serial) {
                Arc::make_mut(frozen).amend(block, former);
                peak.unwritten = true;
            }
        }
        if let Some((_, frozen)) = self.failure.as_mut().filter(|(_, frozen)| block.serial <= frozen.serial) {
            frozen.amend(block, former);
        }
    }

    /// Modules have new names.
    pub fn write_again(&mut self) {
        self.all().for_each(|peak| peak.unwritten |= peak.frozen.as_ref().is_some_and(|it| !it.shares.is_empty()));
    }

    pub fn start_stretch(&mut self, sample: &Sample) {
        self.total.start_stretch(sample.bands.rank(), sample.time);
        self.in_use.start_stretch(sample.bands.rank_in_use(), sample.time);
    }

    /// In order of time, and each moment once.
    pub fn take_unwritten(&mut self) -> Vec<(Time, Arc<Frozen>)> {
        let taken = self.all().filter_map(|peak| std::mem::take(&mut peak.unwritten).then_some(peak));
        let mut peaks: Vec<_> = taken.filter_map(|peak| Some((peak.time, peak.frozen.clone()?))).collect();
        let moment = |(time, frozen): &(Time, Arc<Frozen>)| (*time, frozen.serial, frozen.total);
        peaks.sort_by_key(moment);
        peaks.dedup_by_key(|peak| moment(peak));
        peaks
    }
}
