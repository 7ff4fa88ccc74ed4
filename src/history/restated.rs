//! An estimate that comes late, as a probe's does, applied to the samples from before it.

use super::ProcessHistory;
use crate::model::{
    bands::{Band, Bands},
    record::{Memory, Sample},
    units::Bytes,
};

impl ProcessHistory {
    /// A watched sample as it would have been with today's estimate of the context. Without this, a chart would jump
    /// where the estimate came, though the job had not changed.
    pub fn restated(&self, sample: Sample) -> Sample {
        let track = self.tracks.get(&sample.series.memory).filter(|_| !self.process.traced);
        let latest = track.map(|track| track.last_held().detail.sample);
        let is_new =
            |latest: &Sample| latest.estimated.contains(Band::Context) && !sample.estimated.contains(Band::Context);
        let Some(latest) = latest.filter(is_new) else { return sample };
        let (mut sizes, mut estimated) = (Band::ALL.map(|band| sample.bands.get(band)), sample.estimated);
        let mut transfer = |from: Band, to: Band, most: Bytes| {
            let moved = most.min(sizes[from as usize]);
            sizes[from as usize] -= moved;
            sizes[to as usize] += moved;
            if moved > Bytes::ZERO {
                estimated.insert(to);
            }
        };
        let missing = latest.bands.get(Band::Context) - sample.bands.get(Band::Context);
        if sample.series.memory != Memory::Host {
            transfer(Band::Unattributed, Band::Context, missing);
            if [Band::Model, Band::Workspace, Band::Cached].iter().any(|&band| sample.bands.get(band) > Bytes::ZERO) {
                transfer(Band::Unattributed, Band::Libraries, sample.bands.total());
            }
        } else if self.gpus().any(|(_, gpu)| gpu.timeline.start().is_some_and(|start| start <= sample.time)) {
            transfer(Band::Workspace, Band::Context, missing);
        }
        Sample { bands: Bands::new(sizes), estimated, ..sample }
    }
}
