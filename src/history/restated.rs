//! What is learnt late, from a probe or an attach, applied to the samples from before it.

use super::{ProcessHistory, Track};
use crate::model::{
    bands::{Band, Bands},
    record::{Memory, Sample},
    units::Bytes,
};

fn sees_pool(sample: &Sample) -> bool {
    [Band::Model, Band::Workspace, Band::Cached].iter().any(|&band| sample.bands.get(band) > Bytes::ZERO)
}

/// The most that was known, not estimated, to be the model's.
fn known_model(track: &Track) -> Option<Bytes> {
    let held = track.last_held();
    let samples = [held.detail.sample, held.peak, held.in_use.sample];
    let known = samples.into_iter().filter(|it| sees_pool(it) && !it.estimated.contains(Band::Model));
    known.map(|it| it.bands.get(Band::Model)).max()
}

impl ProcessHistory {
    /// Whether its pool on this GPU is seen, while nothing says how the rest splits into context and libraries.
    /// `restated` then has all of that in `context`.
    pub fn has_unsplit_overhead(&self, memory: Memory) -> bool {
        let latest = self.tracks.get(&memory).map(|track| track.last_held().detail.sample);
        let is_watched = memory != Memory::Host && !self.process.traced;
        is_watched && latest.is_some_and(|it| sees_pool(&it) && it.bands.get(Band::Context) == Bytes::ZERO)
    }

    /// A sample as it would have been with what is known today. Without this, a chart would change colour where the
    /// knowledge came, though the job had not changed.
    pub fn restated(&self, sample: Sample) -> Sample {
        let memory = sample.series.memory;
        let Some(track) = self.tracks.get(&memory) else { return sample };
        let latest = track.last_held().detail.sample;
        let (mut sizes, mut estimated) = (Band::ALL.map(|band| sample.bands.get(band)), sample.estimated);
        let mut transfer = |from: Band, to: Band, most: Bytes| {
            let moved = most.min(sizes[from as usize]);
            sizes[from as usize] -= moved;
            sizes[to as usize] += moved;
            if moved > Bytes::ZERO {
                estimated.insert(to);
            }
        };
        let lacks_context = latest.estimated.contains(Band::Context) && !sample.estimated.contains(Band::Context);
        let missing = latest.bands.get(Band::Context) - sample.bands.get(Band::Context);
        if memory == Memory::Host {
            let has_begun = self.gpu_start().is_some_and(|start| start <= sample.time);
            if lacks_context && has_begun && !self.process.traced {
                transfer(Band::Workspace, Band::Context, missing);
            }
        } else if self.has_unsplit_overhead(memory) {
            let outside = if sees_pool(&sample) { sample } else { latest }.bands.get(Band::Unattributed);
            transfer(Band::Unattributed, Band::Context, outside);
        } else if lacks_context {
            transfer(Band::Unattributed, Band::Context, missing);
            let libraries = if sees_pool(&sample) { sample.bands.total() } else { latest.bands.get(Band::Libraries) };
            transfer(Band::Unattributed, Band::Libraries, libraries);
        }
        // From outside, all that lives long is taken for the model, a leak too.
        if memory != Memory::Host && self.process.traced && sample.estimated.contains(Band::Model) {
            let model = sample.bands.get(Band::Model);
            transfer(Band::Model, Band::Workspace, model - known_model(track).unwrap_or(model));
        }
        Sample { bands: Bands::new(sizes), estimated, ..sample }
    }
}
