//! What each process of a job adds to its host memory, from PSS readings that are not of one moment.
//!
//! A fork shares out pages that earlier readings of the parent and its other children have already counted. Until
//! those are read again, each counts only what is surely its own, so that the sum errs low and fails no budget.

use std::collections::BTreeMap;

use crate::model::{
    record::{ProcessId, Sample},
    units::{Bytes, Time},
};

/// A reading is written up to a second after it is taken, so one from before a fork can look later.
const SETTLING: Time = Time::seconds(2);

struct Member {
    parent: Option<ProcessId>,
    born: Time,
    reading: Option<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    /// When this PSS was first given.
    time: Time,
    pss: Bytes,
    /// RSS less PSS.
    of_others: Bytes,
}

#[derive(Default)]
pub struct Shares(BTreeMap<ProcessId, Member>);

impl Shares {
    pub fn see(&mut self, sample: Sample, parent: Option<ProcessId>, pss: Option<Bytes>) {
        let member = self.0.entry(sample.series.process).or_insert(Member { parent, born: sample.time, reading: None });
        if let Some(pss) = pss.filter(|&pss| member.reading.is_none_or(|reading| reading.pss != pss)) {
            member.reading = Some(Reading { time: sample.time, pss, of_others: sample.bands.total() - pss });
        }
    }

    pub fn forget(&mut self, id: ProcessId) {
        self.0.remove(&id);
    }

    /// Until its PSS is read, a forked worker's RSS may be all its parent's, and it adds nothing.
    pub fn sum(&self, latest: &[Sample], now: Time) -> Bytes {
        let mut last_fork = BTreeMap::<ProcessId, Time>::new();
        for (parent, born) in self.0.values().filter_map(|member| Some((member.parent?, member.born))) {
            last_fork.entry(parent).and_modify(|last| *last = born.max(*last)).or_insert(born);
        }
        let is_current = |id: ProcessId| {
            let Some(Member { parent, reading: Some(reading), .. }) = self.0.get(&id) else { return true };
            let mut forks = [Some(id), *parent].into_iter().flatten().filter_map(|forker| last_fork.get(&forker));
            forks.all(|&fork| reading.time >= fork && now >= fork + SETTLING)
        };
        let own = |sample: &Sample| {
            let member = self.0.get(&sample.series.process)?;
            let of_others = member.reading?.of_others;
            let pss = sample.bands.total() - of_others;
            // A shared page has at least two owners, so no more of PSS is shared than others hold.
            Some(if is_current(sample.series.process) && member.parent.is_none_or(is_current) {
                pss
            } else {
                pss - of_others
            })
        };
        latest.iter().filter_map(own).sum()
    }
}
