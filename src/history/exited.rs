//! Bounds the number of exited processes that a history keeps, without losing them from a job's sums.

use std::collections::{BTreeMap, BTreeSet};

use super::{History, ProcessHistory, Track};
use crate::model::{
    record::{HostSum, Memory, ProcessId, Series},
    units::{Bytes, Time},
};

const MOST_EXITED: usize = 256;
/// So many more are kept, with thin timelines, because a mark or a failure lists them.
const MOST_THINNED: usize = 4_096;
const POINTS_OF_THINNED: usize = 12;
const MOST_CHANGES: usize = 4_096;

/// The processes that have been dropped from the history, as one sum over time.
#[derive(Clone, Debug, Default)]
pub struct Dropped {
    pub count: usize,
    /// By how much the number of live processes, and the sum of their PSS, change at each moment.
    changes: BTreeMap<Time, [i64; 2]>,
}

/// Sums in order of time.
#[derive(Default)]
pub struct HostSums(pub Vec<HostSum>);

impl HostSums {
    pub fn at(&self, time: Time) -> HostSum {
        let sum = self.0[..self.0.partition_point(|sum| sum.time <= time)].last();
        HostSum { time, ..sum.copied().unwrap_or_default() }
    }

    /// The last moment at which the sum was highest by this measure.
    pub fn end_of_highest<K: Ord>(&self, measure: impl Fn(&HostSum) -> K) -> Option<Time> {
        self.0.windows(2).max_by_key(|pair| measure(&pair[0])).map(|pair| pair[1].time - Time(1))
    }
}

impl Dropped {
    /// All that were dropped from among the descendants of these processes.
    pub fn under<'a>(processes: impl IntoIterator<Item = &'a ProcessHistory>) -> Self {
        let mut all = Self::default();
        processes.into_iter().for_each(|process| all.merge(&process.dropped));
        all
    }

    pub fn sums(&self) -> HostSums {
        let add = |level: &mut [i64; 2], (&time, change): (&Time, &[i64; 2])| {
            *level = [0, 1].map(|index| level[index].wrapping_add(change[index]));
            Some(HostSum { time, processes: level[0].max(0) as usize, pss: Bytes(level[1].max(0) as u64) })
        };
        HostSums(self.changes.iter().scan([0, 0], add).collect())
    }

    fn add(&mut self, process: &ProcessHistory) {
        self.merge(&process.dropped);
        self.count += 1;
        let readings = process.tracks.get(&Memory::Host).into_iter().flat_map(Track::pss_readings);
        let held = readings.map(|(time, pss)| HostSum { time, processes: 1, pss });
        // A process counts up to and including the moment of its exit.
        let end = process.exit.map(|(time, _)| HostSum { time: time + Time(1), ..HostSum::default() });
        self.add_sums(held.chain(end));
        if self.changes.len() > MOST_CHANGES {
            self.thin();
        }
    }

    fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.add_sums(other.sums().0);
    }

    fn add_sums(&mut self, sums: impl IntoIterator<Item = HostSum>) {
        let mut before = [0, 0];
        for HostSum { time, processes, pss } in sums {
            let (level, change) = ([processes as i64, pss.0 as i64], self.changes.entry(time).or_default());
            *change = [0, 1].map(|index| change[index].wrapping_add(level[index].wrapping_sub(before[index])));
            before = level;
        }
    }

    /// Of every eight sums, keeps the highest, the one that ends it, and the last.
    fn thin(&mut self) {
        let HostSums(sums) = self.sums();
        self.changes.clear();
        self.add_sums(sums.chunks(8).flat_map(|chunk| {
            let highest = (0..chunk.len()).max_by_key(|&index| chunk[index].pss).unwrap_or(0);
            [highest, highest + 1, chunk.len()].map(|index| chunk[index.min(chunk.len() - 1)])
        }));
    }
}

impl History {
    /// Past the limit, the smallest exited process goes, so that thousands of short ones cannot push out the job.
    pub(super) fn limit_exited(&mut self) {
        let exited = |is_thinned| {
            self.processes.iter().filter(move |(_, process)| process.exit.is_some() && process.is_thinned == is_thinned)
        };
        if exited(false).count() <= MOST_EXITED {
            return;
        }
        let parents: BTreeSet<_> = self.processes.values().filter_map(|known| known.process.parent).collect();
        let weight = |known: &ProcessHistory| {
            let has_status = known.exit.is_some_and(|(_, exit)| exit.status.is_some() || exit.oom_killed);
            let on_gpus: Bytes = known.gpus().map(|(_, track)| track.peak_total()).sum();
            // A parent stays while it can, since it is what ties its children to the job.
            (
                has_status,
                on_gpus,
                parents.contains(&known.process.pid),
                known.tracks.values().map(Track::peak_total).max(),
            )
        };
        let Some((&smallest, _)) = exited(false).min_by_key(|(_, known)| weight(known)) else { return };
        if !self.is_in_a_scene(smallest) {
            return self.drop_process(smallest);
        }
        let oldest = exited(true).map(|(&id, _)| id).next().filter(|_| exited(true).count() >= MOST_THINNED);
        if let Some(id) = oldest {
            self.drop_process(id);
        }
        if let Some(known) = self.processes.get_mut(&smallest) {
            known.is_thinned = true;
            known.tracks.values_mut().for_each(|track| track.thin_to(POINTS_OF_THINNED, self.now));
        }
    }

    fn is_in_a_scene(&self, process: ProcessId) -> bool {
        let marks = self.marks.iter().rev().map(|mark| &mark.scene);
        let own = Series { process, memory: Memory::Gpu(0) }..=Series { process, memory: Memory::Host };
        marks.chain(self.failures.iter().map(|it| &it.scene)).any(|scene| scene.range(own.clone()).next().is_some())
    }

    /// Its host memory goes on counting under its parent, or under the job's first process if its parent is not kept.
    fn drop_process(&mut self, id: ProcessId) {
        let Some(gone) = self.processes.remove(&id) else { return };
        let job = self.origin.job.as_ref().filter(|_| gone.process.of_job).map(|job| job.pid);
        let with_pid = |pid| self.processes.iter().rfind(|(_, known)| Some(known.process.pid) == pid);
        let heir = with_pid(gone.process.parent).or_else(|| with_pid(job)).map(|(&heir, _)| heir);
        if let Some(heir) = heir.and_then(|heir| self.processes.get_mut(&heir)) {
            heir.dropped.add(&gone);
        }
        if job.is_some() {
            let text = format!(
                "Of the processes that exited, only the largest {MOST_EXITED} are listed. The job's sum counts them all."
            );
            self.notices.insert("exited".into(), text);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_sum_stays_bounded_and_keeps_its_peak() {
        let mut dropped = Dropped::default();
        for second in 0..20_000 {
            let (time, pss) = (Time::seconds(second), Bytes::mib(if second == 77 { 900 } else { 10 }));
            dropped.add_sums([
                HostSum { time, processes: 1, pss },
                HostSum { time: time + Time(9), ..HostSum::default() },
            ]);
            dropped.add(&ProcessHistory::default());
        }
        let sums = dropped.sums();
        let peak = sums.at(sums.end_of_highest(|sum| sum.pss).unwrap());
        assert_eq!((peak.time, peak.pss), (Time::seconds(77) + Time(8), Bytes::mib(900)));
        assert!(sums.0.len() <= MOST_CHANGES && sums.at(Time::MAX).pss == Bytes::ZERO);
    }
}
