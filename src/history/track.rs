//! Everything known about one series: its timeline, its details and its peaks.

use std::sync::Arc;

use super::{PeakInUse, StepHistory, Timeline};
use crate::model::{
    record::{Detail, Name, Sample},
    units::{Bytes, Time},
};

const MOST_DETAILS: usize = 160;
const POINTS_A_DETAIL: usize = 18;

/// A series at one moment. Its peaks run up to that moment.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub detail: Arc<Detail>,
    pub peak: Sample,
    pub peak_since_mark: Sample,
    /// Read these through `peak_in_use` and `peak_in_use_since_mark`, which say whether they are known.
    pub in_use: PeakInUse,
    pub in_use_since_mark: PeakInUse,
}

impl Usage {
    /// `None` if it is not known how much of the peak total was cached: the peak in use may have been then.
    pub fn peak_in_use(&self) -> Option<&PeakInUse> {
        self.peak.bands.known_in_use().map(|_| &self.in_use)
    }

    pub fn peak_in_use_since_mark(&self) -> Option<&PeakInUse> {
        self.peak_since_mark.bands.known_in_use().map(|_| &self.in_use_since_mark)
    }

    /// The peak in use, if more was in use then than at the peak of the total.
    pub fn separate_peak_in_use(&self) -> Option<&PeakInUse> {
        // On the host a few pages tell many moments apart.
        let noticeable = self.peak.bands.in_use() + Bytes(self.peak.bands.in_use().0 / 200);
        self.peak_in_use().filter(|peak| peak.bytes() > noticeable)
    }

    /// What one of its peaks in use was made of, if that was kept.
    pub fn make_up_of<'a>(&'a self, peak: &'a PeakInUse) -> Option<&'a Detail> {
        peak.latest_detail
            .as_deref()
            .into_iter()
            .chain([&*self.detail])
            .find(|detail| detail.sample.bands == peak.sample.bands)
    }

    pub(super) fn forget_make_up_of_peaks(&mut self) {
        (self.in_use.latest_detail, self.in_use_since_mark.latest_detail) = (None, None);
    }
}

#[derive(Clone, Debug, Default)]
pub struct Track {
    pub timeline: Timeline,
    pub steps: StepHistory,
    /// What the highest peak was made of.
    pub peak_detail: Option<Arc<Detail>>,
    /// The latest detail, with the peaks as they stand now.
    now: Usage,
    /// The latest detail from before the process's exit freed its memory.
    held: Option<Arc<Detail>>,
    past: Vec<Usage>,
}

impl Track {
    pub fn now(&self) -> &Usage {
        &self.now
    }

    /// The most that it has held.
    pub fn peak_total(&self) -> Bytes {
        self.now.peak.bands.total()
    }

    /// As last seen with its memory held, with the peaks of its whole life.
    pub fn last_held(&self) -> Usage {
        Usage { detail: Arc::clone(self.held.as_ref().unwrap_or(&self.now.detail)), ..self.now.clone() }
    }

    /// The latest detail kept from `time` or before. Old ones are thinned; marks keep their own.
    pub fn at(&self, time: Time) -> Option<&Usage> {
        if self.timeline.last().is_some_and(|last| time >= last.time.max(self.now.detail.sample.time)) {
            return Some(&self.now);
        }
        self.past[..self.past.partition_point(|usage| usage.detail.sample.time <= time)].last()
    }

    /// The latest detail kept whose PSS was read by `time`. A detail is written a little after its reading.
    pub(super) fn with_pss_from(&self, time: Time) -> Option<&Detail> {
        Some(&self.past[..self.past.partition_point(|usage| usage.detail.time_of_pss() <= time)].last()?.detail)
    }

    /// Each kept detail's PSS, for as long as the process held any memory.
    pub(super) fn pss_readings(&self) -> impl Iterator<Item = (Time, Bytes)> {
        let held = self.past.iter().map(|usage| &usage.detail).filter(|it| it.sample.bands.total() > Bytes::ZERO);
        held.filter_map(|detail| Some((detail.sample.time, detail.pss?)))
    }

    pub(super) fn add_sample(&mut self, sample: Sample) {
        let first = self.timeline.last().is_none();
        self.timeline.push(sample);
        for peak in [&mut self.now.peak, &mut self.now.peak_since_mark] {
            if first || sample.bands.rank() > peak.bands.rank() {
                *peak = sample;
            }
        }
        self.now.in_use.observe(sample);
        self.now.in_use_since_mark.observe(sample);
    }

    pub(super) fn add_detail(&mut self, detail: Detail) {
        if self.timeline.last().is_none_or(|last| last.time <= detail.sample.time && last.bands != detail.sample.bands)
        {
            self.add_sample(detail.sample);
        }
        self.now.detail = Arc::new(detail);
        // Only a live process is inspected, so with references an empty detail is of a context that it has destroyed.
        if self.now.detail.sample.bands.total() > Bytes::ZERO || self.now.detail.references.is_some() {
            self.held = Some(Arc::clone(&self.now.detail));
        } else if let Some(references) = self.held.as_mut().and_then(|held| Arc::make_mut(held).references.as_mut()) {
            // The process has ended, and the error that ended it is no holder to get rid of.
            let uncaught = references.entries.iter_mut().filter(|it| it.names.iter().any(Name::is_uncaught_error));
            uncaught.for_each(|entry| *entry = entry.before_the_error());
        }
        if self.past.len() >= MOST_DETAILS {
            self.drop_a_detail();
        }
        self.past.push_mut(self.now.clone()).forget_make_up_of_peaks();
    }

    pub(super) fn amend_peak(&mut self, detail: Detail, last_mark: Time) {
        let (amended, detail) = (detail.sample, Arc::new(detail));
        self.now.in_use.amend(&detail);
        if amended.time >= last_mark {
            self.now.in_use_since_mark.amend(&detail);
        }
        let moment = |sample: &Sample| (sample.time, sample.bands.total());
        let stands = |peak: &Sample| moment(&amended) == moment(peak) || amended.bands.rank() >= peak.bands.rank();
        if amended.time >= last_mark && stands(&self.now.peak_since_mark) {
            self.now.peak_since_mark = amended;
        }
        if stands(&self.now.peak) {
            self.now.peak = amended;
            self.peak_detail = Some(detail);
        }
    }

    /// The process was still at work at `time`. If it had no memory by then, that was not the doing of its exit.
    pub(super) fn note_alive(&mut self, time: Time) {
        if self.now.detail.sample.bands.total() == Bytes::ZERO && self.now.detail.sample.time <= time {
            self.held = Some(Arc::clone(&self.now.detail));
        }
    }

    pub(super) fn start_stretch(&mut self, time: Time) {
        if let Some(last) = self.timeline.last() {
            let sample = Sample { time, ..last };
            self.now.peak_since_mark = sample;
            self.now.in_use_since_mark = PeakInUse { sample, latest_detail: Some(Arc::clone(&self.now.detail)) };
        }
    }

    /// It keeps details in proportion to points, and the first, the last and the peak's.
    pub(super) fn thin_to(&mut self, points: usize, now: Time) {
        self.timeline.thin_to(points, now);
        while self.past.len() > (points / POINTS_A_DETAIL).max(2) {
            self.drop_a_detail();
        }
        if self.past.len() < self.past.capacity() {
            self.past = self.past.clone();
        }
    }

    /// Drops the one that leaves the smallest gap for its age.
    fn drop_a_detail(&mut self) {
        let time = |index: usize| self.past[index].detail.sample.time;
        let now = self.now.detail.sample.time;
        let gap = |&index: &usize| {
            (time(index + 1) - time(index - 1)).as_seconds() / ((now - time(index)).as_seconds() + 1.0).sqrt()
        };
        if let Some(index) = (1..self.past.len() - 1).min_by(|a, b| gap(a).total_cmp(&gap(b))) {
            self.past.remove(index);
        }
    }
}
