//! Keeps what one GPU's peaks were made of, and corrects that when a block's role is learnt later.

use std::sync::Arc;

use super::{
    block::Block,
    shares::{BytesByStack, Shares},
    tally::Tally,
};
use crate::model::{
    bands::RankInUse,
    record::Sample,
    units::{Bytes, Time},
};

/// A copy of every claim on the total at one moment.
#[derive(Clone, Default)]
pub struct Frozen {
    pub total: Bytes,
    pub tally: Tally,
    pub shares: Shares,
    pub stacks: BytesByStack,
    /// The serial number of the latest block at that moment. Later blocks are not part of the copy.
    pub serial: u64,
    pub execution_contexts: usize,
}

impl Frozen {
    /// Counts a block under its present owner and module, in place of those that it had as `former`.
    pub fn amend(&mut self, block: &Block, former: &Block) {
        self.tally.transfer(&former.owner, &block.owner, block.site, block.size);
        self.shares.remove(former);
        self.shares.add(block);
        self.stacks.remove(former);
        self.stacks.add(block);
    }
}

#[derive(Default)]
struct Peak {
    time: Time,
    /// This is `None` while the peak is the present moment, since a copy at each step of a climb would be wasted. Peaks
    /// that fall on the same moment share one copy.
    frozen: Option<Arc<Frozen>>,
    unwritten: bool,
}

/// Two peaks of one quantity, each with its height: that of the process's whole life, and that since the last mark.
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
    /// What was held at the latest failure. It is corrected in the same way as the peaks.
    pub failure: Option<(Time, Frozen)>,
}

impl Peaks {
    pub fn observe(&mut self, sample: &Sample) {
        self.total.observe(sample.bands.rank(), sample.time);
        self.in_use.observe(sample.bands.rank_in_use(), sample.time);
    }

    /// The time at which the most was in use, in the process's whole life.
    pub fn time_of_peak_in_use(&self) -> Time {
        self.in_use.0[0].1.time
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Peak> {
        self.total.0.iter_mut().map(|(_, peak)| peak).chain(self.in_use.0.iter_mut().map(|(_, peak)| peak))
    }

    /// Copies the present state into each peak that is the present moment. Call this before any change other than
    /// growth. `now` is called only if there is such a peak.
    pub fn freeze(&mut self, now: impl Fn() -> Frozen) {
        let mut shared = None;
        for peak in self.all().filter(|peak| peak.frozen.is_none()) {
            peak.frozen = Some(Arc::clone(shared.get_or_insert_with(|| Arc::new(now()))));
        }
    }

    /// Corrects each peak that a block lived through, now that its true role or module is known.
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

    /// Modules have been renamed, so the peaks that include any must be written again.
    pub fn write_again(&mut self) {
        self.all().for_each(|peak| peak.unwritten |= peak.frozen.as_ref().is_some_and(|it| !it.shares.is_empty()));
    }

    pub fn start_stretch(&mut self, sample: &Sample) {
        self.total.start_stretch(sample.bands.rank(), sample.time);
        self.in_use.start_stretch(sample.bands.rank_in_use(), sample.time);
    }

    /// The peaks that have changed since they were last written, in order of time, and each moment only once.
    pub fn take_unwritten(&mut self) -> Vec<(Time, Arc<Frozen>)> {
        let taken = self.all().filter_map(|peak| std::mem::take(&mut peak.unwritten).then_some(peak));
        let mut peaks: Vec<_> = taken.filter_map(|peak| Some((peak.time, peak.frozen.clone()?))).collect();
        let moment = |(time, frozen): &(Time, Arc<Frozen>)| (*time, frozen.serial, frozen.total);
        peaks.sort_by_key(moment);
        peaks.dedup_by_key(|peak| moment(peak));
        peaks
    }
}
