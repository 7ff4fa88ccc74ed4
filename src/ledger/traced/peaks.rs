//! Keeps what one GPU's peaks were made of, and amends that when a role is learnt late.

use std::sync::Arc;

use super::{blocks::Block, owners::Owner, sites::Sites, tally::Tally};
use crate::ledger::builder::BreakdownBuilder;
use crate::model::{
    bands::RankInUse,
    record::{Detail, Sample, Series},
    units::{Bytes, Time},
};

/// Every claim at one moment.
#[derive(Clone, Default)]
pub struct Frozen {
    pub total: Bytes,
    pub tally: Tally,
    /// Of the latest allocation.
    pub serial: u64,
}

impl Frozen {
    pub fn detail(&self, time: Time, series: Series, sites: &Sites) -> Detail {
        let mut builder = BreakdownBuilder::of(self.total);
        self.tally.claim(&mut builder);
        Detail { lines: self.tally.lines(sites), ..builder.into_detail(time, series) }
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
}

impl Peaks {
    pub fn observe(&mut self, sample: &Sample) {
        self.total.observe(sample.bands.rank(), sample.time);
        self.in_use.observe(sample.bands.rank_in_use(), sample.time);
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

    /// The block had `former` for its owner only because its role was not known yet.
    pub fn amend(&mut self, block: &Block, former: &Owner) {
        for peak in self.all() {
            if let Some(frozen) = peak.frozen.as_mut().filter(|frozen| block.serial <= frozen.serial) {
                Arc::make_mut(frozen).tally.transfer(former, &block.owner, block.site, block.size);
                peak.unwritten = true;
            }
        }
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
