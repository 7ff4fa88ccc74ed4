//! Notices a large release that lasts, and lists what outlived it.

use std::collections::BTreeMap;

use super::{blocks::Blocks, sites::Sites, tally::largest};
use crate::model::{
    bands::Band,
    record::{Release, Survivor},
    units::{Bytes, Time},
};

const LARGE: Bytes = Bytes::mib(64);
/// Longer than the trough of a training step.
const LASTING: Time = Time::seconds(2);
const STILL_WORKING: u64 = 100;
const MOST_SURVIVORS: usize = 8;

#[derive(Clone, Copy)]
struct Fall {
    time: Time,
    /// Of the latest allocation before it.
    serial: u64,
    from: Bytes,
    to: Bytes,
    /// Weights went too, or the cache was emptied: the user meant to be rid of more than activations.
    clears_out: bool,
}

#[derive(Default)]
pub struct Releases {
    /// The most live bytes since the last release, and the most of them in `model`.
    high: Bytes,
    model_high: Bytes,
    falling: Option<Fall>,
    latest: Option<Fall>,
}

impl Releases {
    pub fn observe(&mut self, time: Time, blocks: &Blocks) {
        let model = blocks.tally.band(Band::Model);
        let live = model + blocks.tally.band(Band::Workspace);
        self.high = self.high.max(live);
        self.model_high = self.model_high.max(model);
        self.latest.take_if(|fall| live.0 >= fall.from.0 / 10 * 9);
        if self.high - live < LARGE.max(Bytes(self.high.0 / 4)) {
            self.falling = None;
        } else if self
            .falling
            .is_none_or(|fall| live + LARGE <= fall.to || live < fall.to && fall.serial == blocks.serial)
        {
            let clears_out = model.0 < self.model_high.0 / 2;
            self.falling = Some(Fall { time, serial: blocks.serial, from: self.high, to: live, clears_out });
        }
    }

    pub fn cache_emptied(&mut self) {
        self.falling.iter_mut().chain(&mut self.latest).for_each(|fall| fall.clears_out = true);
    }

    /// Returns the time and size of a release that has now lasted, or that a mark or an exit has followed.
    pub fn confirm(&mut self, now: Time, at_once: bool, blocks: &Blocks) -> Option<(Time, Bytes)> {
        let fall = self.falling.take_if(|fall| at_once || now - fall.time >= LASTING)?;
        self.latest = Some(fall);
        (self.high, self.model_high) = (fall.to, blocks.tally.band(Band::Model));
        Some((fall.time, fall.from - fall.to))
    }

    pub fn describe(&self, blocks: &Blocks, sites: &Sites) -> Option<Release> {
        let fall = self.latest?;
        // A job that has gone on allocating still needs its model.
        let working = blocks.serial - fall.serial > STILL_WORKING;
        let mut groups = BTreeMap::<_, (Bytes, Time)>::new();
        for (_, block) in blocks.iter().filter(|(_, block)| block.serial <= fall.serial) {
            if block.owner.band == Band::Workspace || block.owner.band == Band::Model && fall.clears_out && !working {
                let (bytes, born) = groups.entry(sites.line(block.site)).or_insert((Bytes::ZERO, block.born));
                *bytes += block.size;
                *born = block.born.min(*born);
            }
        }
        let outlived = Some(groups.values().map(|(bytes, _)| *bytes).sum()).filter(|&bytes| bytes > Bytes::ZERO)?;
        let survivors = largest(groups, MOST_SURVIVORS, |(_, (bytes, _))| *bytes).map(|(place, (bytes, born))| {
            Survivor { place: place.map(|place| sites.shown(place)), bytes, born, holder: None }
        });
        Some(Release { time: fall.time, bytes: fall.from - fall.to, outlived, survivors: survivors.collect() })
    }
}
