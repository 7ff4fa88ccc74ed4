//! Keeps what one GPU's peaks were made of, and amends that when a role is learnt late.

use super::{blocks::Block, owners::Owner, sites::Sites, tally::Tally};
use crate::ledger::builder::BreakdownBuilder;
use crate::model::{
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
    rank: (Bytes, Bytes),
    time: Time,
    /// `None` while the peak is the present: a copy at each step of a climb would be wasted.
    frozen: Option<Frozen>,
    unwritten: bool,
}

/// Of the whole life, and since the last mark.
#[derive(Default)]
pub struct Peaks([Peak; 2]);

impl Peaks {
    pub fn observe(&mut self, sample: &Sample) {
        let rank = sample.bands.rank();
        for peak in self.0.iter_mut().filter(|peak| rank > peak.rank) {
            *peak = Peak { rank, time: sample.time, frozen: None, unwritten: true };
        }
    }

    pub fn is_now(&self) -> bool {
        self.0.iter().any(|peak| peak.frozen.is_none())
    }

    /// To be called before any change that is not plain growth.
    pub fn freeze(&mut self, now: &Frozen) {
        for peak in &mut self.0 {
            peak.frozen.get_or_insert_with(|| now.clone());
        }
    }

    /// The block had `former` for its owner only because its role was not known yet.
    pub fn amend(&mut self, block: &Block, former: &Owner) {
        for peak in &mut self.0 {
            if let Some(frozen) = peak.frozen.as_mut().filter(|frozen| block.serial <= frozen.serial) {
                frozen.tally.transfer(former, &block.owner, block.site, block.size);
                peak.unwritten = true;
            }
        }
    }

    pub fn start_stretch(&mut self, sample: &Sample) {
        self.0[1] = Peak { rank: sample.bands.rank(), time: sample.time, frozen: None, unwritten: false };
    }

    pub fn take_unwritten(&mut self) -> Vec<(Time, Frozen)> {
        let taken = self.0.iter_mut().filter_map(|peak| std::mem::take(&mut peak.unwritten).then_some(peak));
        let mut peaks: Vec<_> = taken.filter_map(|peak| Some((peak.time, peak.frozen.clone()?))).collect();
        peaks.dedup_by_key(|(time, frozen)| (*time, frozen.serial));
        peaks
    }
}
