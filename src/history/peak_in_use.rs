//! The moment at which a series had most in use: what a job needed, however much its pools kept.

use std::{fmt, sync::Arc};

use crate::model::{
    bands::Band,
    record::{Detail, Sample},
    units::Bytes,
};

#[derive(Clone, Debug, Default)]
pub struct PeakInUse {
    pub sample: Sample,
    /// The make-up that was recorded last. During a climb it is up to a second behind `sample`.
    pub latest_detail: Option<Arc<Detail>>,
}

/// Its size, with `~` if what was cached is an estimate.
impl fmt::Display for PeakInUse {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&format!("{}{}", if self.sample.estimated.contains(Band::Cached) { "~" } else { "" }, self.bytes()))
    }
}

impl PeakInUse {
    /// The total less `cached`.
    pub fn bytes(&self) -> Bytes {
        self.sample.bands.in_use()
    }

    pub(super) fn observe(&mut self, sample: Sample) {
        if sample.bands.rank_in_use() > self.sample.bands.rank_in_use() {
            self.sample = sample;
        }
    }

    /// Takes the record of some peak, if it is of this one or of a higher.
    pub(super) fn amend(&mut self, peak: &Arc<Detail>) {
        let moment = |sample: &Sample| (sample.time, sample.bands.known_in_use());
        if moment(&peak.sample) == moment(&self.sample)
            || peak.sample.bands.rank_in_use() >= self.sample.bands.rank_in_use()
        {
            *self = Self { sample: peak.sample, latest_detail: Some(Arc::clone(peak)) };
        }
    }
}
