//! Notices a large and lasting fall in the live bytes, as when a job drops a model. Users see it as a release.

use super::blocks::Blocks;
use crate::model::{
    bands::Band,
    units::{Bytes, Time},
};

/// A fall counts if it is at least this large, and at least a quarter of the live bytes.
const MIN_FALL: Bytes = Bytes::mib(64);
/// It must also last this long, which is longer than the trough between two training steps.
const MIN_DURATION: Time = Time::seconds(2);

#[derive(Clone, Copy)]
pub struct Fall {
    pub time: Time,
    /// The serial number of the latest block before the fall.
    pub serial: u64,
    pub from: Bytes,
    pub to: Bytes,
    /// Weights were freed too, or the cache was emptied, so the user meant to be rid of more than activations.
    pub clears_out: bool,
    /// Some memory has been taken again since, so it may only be the end of a step that was larger than the rest.
    work_goes_on: bool,
}

#[derive(Default)]
pub struct Falls {
    /// The most live bytes since the last lasting fall, and the most of them in `model`.
    high: Bytes,
    model_high: Bytes,
    /// A fall that has not yet lasted long enough.
    falling: Option<Fall>,
    latest: Option<Fall>,
    is_labelled: bool,
}

impl Falls {
    pub fn observe(&mut self, time: Time, blocks: &Blocks) {
        let model = blocks.tally().band(Band::Model);
        let live = model + blocks.tally().band(Band::Workspace);
        self.high = self.high.max(live);
        self.model_high = self.model_high.max(model);
        self.latest.take_if(|fall| live.0 >= fall.from.0 / 10 * 9);
        for fall in self.falling.iter_mut().chain(&mut self.latest) {
            fall.work_goes_on |= live >= fall.to + MIN_FALL;
        }
        if self.high - live < MIN_FALL.max(Bytes(self.high.0 / 4)) {
            self.falling = None;
        } else if self
            .falling
            .is_none_or(|fall| live + MIN_FALL <= fall.to || live < fall.to && fall.serial == blocks.serial())
        {
            let clears_out = model.0 < self.model_high.0 / 2;
            let serial = blocks.serial();
            self.falling = Some(Fall { time, serial, from: self.high, to: live, clears_out, work_goes_on: false });
        }
    }

    pub fn cache_emptied(&mut self) {
        self.falling.iter_mut().chain(&mut self.latest).for_each(|fall| fall.clears_out = true);
    }

    /// Returns the time and size of a fall that is now worth a label. With `at_once`, for a mark or an inspection, any
    /// fall becomes the latest; but that may be the trough between two steps, so its label still waits.
    pub fn confirm(&mut self, now: Time, at_once: bool, blocks: &Blocks) -> Option<(Time, Bytes)> {
        let has_lasted = |fall: &Fall| now - fall.time >= MIN_DURATION;
        if let Some(fall) = self.falling.take_if(|fall| at_once || has_lasted(fall)) {
            (self.latest, self.is_labelled) = (Some(fall), false);
            (self.high, self.model_high) = (fall.to, blocks.tally().band(Band::Model));
        }
        let is_release = |fall: &Fall| fall.clears_out || has_lasted(fall) && !fall.work_goes_on;
        let fall = self.latest.filter(|fall| !self.is_labelled && is_release(fall))?;
        self.is_labelled = true;
        Some((fall.time, fall.from - fall.to))
    }

    /// The latest fall that has lasted, unless the memory has been taken again since.
    pub fn latest(&self) -> Option<Fall> {
        self.latest
    }
}
