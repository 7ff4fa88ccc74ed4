//! A survey is one read of a process's `smaps`. It is slow and holds the job's memory-map lock, so it is rationed.

use std::sync::{Arc, Mutex};

use super::{
    TimedTasks, Watch,
    entry::{Entry, SmapsSchedule},
};
use crate::{
    model::{
        event::{EventKind, MappingKind, Mappings, Resident},
        units::{Bytes, Time},
    },
    os::lock::lock,
    source::host::{parking, resident, sharing::Sharing, smaps},
};

/// No process has its mappings read for more than one part in this many of the time.
const SHARE_OF_A_PROCESS: u64 = 100;
/// What a first survey is expected to read in a microsecond.
const SURVEYED_A_MICROSECOND: u64 = 100_000;
const SURVEY_THREADS: usize = 8;

impl SmapsSchedule {
    /// What a survey is expected to cost, unless one now would take more than the process's share of the time.
    pub fn cost_if_allowed(&self, resident: Resident, now: Time) -> Option<Time> {
        let Some((time, cost, _)) = self.last else { return Some(Time(resident.total.0 / SURVEYED_A_MICROSECOND)) };
        (now >= time + Time(cost.0 * SHARE_OF_A_PROCESS)).then_some(cost)
    }

    /// How far the resident set has moved from the last survey, if another is wanted and allowed.
    pub fn urgency(&self, resident: Resident, now: Time) -> Option<Bytes> {
        let (time, cost, then) = self.last?;
        let moved = |a: Bytes, b: Bytes| Bytes(a.0.abs_diff(b.0));
        let mapped = moved(resident.total - resident.anonymous, then.total - then.anonymous);
        let heap = moved(resident.anonymous, then.anonymous);
        // A change of heap is placed fairly well without a survey; a change of what is mapped is not.
        let large = self.asked || mapped >= Bytes::mib(4) || heap >= Bytes(then.total.0 / 10).max(Bytes::mib(4));
        let pause = match () {
            () if large => Time(cost.0 * SHARE_OF_A_PROCESS),
            () if mapped + heap >= Bytes::mib(1) => Time(cost.0 * SHARE_OF_A_PROCESS * 25).max(Time::seconds(2)),
            // Its share of common pages changes when others come and go.
            () => Time(cost.0 * SHARE_OF_A_PROCESS * 50).max(Time::seconds(30)),
        };
        (now >= time + pause).then_some(if self.asked { Bytes(u64::MAX) } else { mapped + heap })
    }
}

/// Sends the process's mappings and then its resident set. Returns the time that it took.
pub fn survey(watch: &Watch, pid: u32) -> Time {
    let Some(started) = watch.table().entries.get(&pid).and_then(Entry::started) else { return Time::ZERO };
    let began = watch.clock.now();
    let at_start = resident::read(pid).unwrap_or_default();
    let mut mappings = smaps::survey(pid);
    if watch.table().devices.values().any(|device| device.shares_host_memory) {
        mappings.iter_mut().for_each(Mappings::set_gpu_memory_apart);
    }
    // A process can have the driver loaded a moment before NVML lists it. A forked child only inherits the driver.
    let has_driver = mappings.iter().flat_map(|it| &it.parts).any(|part| part.kind == MappingKind::Driver);
    let may_use_gpu =
        |entry: &Entry| !entry.held.is_empty() || (has_driver && entry.identity.as_ref().is_some_and(|it| !it.forked));
    let may_use_gpu = watch.table().entries.get(&pid).is_some_and(may_use_gpu);
    let obstacle = may_use_gpu.then(|| parking::obstacle(pid)).flatten();
    let communicators = (obstacle == Some(parking::ParkingObstacle::Nccl)).then(|| parking::communicators(pid));
    let communicators = communicators.filter(|&count| count > 0);
    let now = watch.clock.now();
    let cost = (now - began).max(Time(1));
    log::trace!("surveyed {pid} in {cost}");
    // A mark's survey may have begun later than this one and finished sooner.
    let is_new = |entry: &&mut Entry| {
        entry.started() == Some(started) && entry.survey.last.is_none_or(|(ended, cost, _)| ended - cost <= began)
    };
    if let Some(entry) = watch.table().entries.get_mut(&pid).filter(is_new) {
        if (entry.has_parking_obstacle, entry.communicators) != (obstacle.is_some(), communicators) {
            (entry.has_parking_obstacle, entry.communicators) = (obstacle.is_some(), communicators);
            entry.describe(entry.process.clone(), &watch.sink);
        }
        let figures = mappings.as_ref().and_then(|it| {
            Some(Sharing {
                resident: it.resident,
                pss: it.pss?,
                private: it.private.unwrap_or_default(),
                shared_anonymous: it.shared_anonymous,
                private_anonymous: it.resident.anonymous - it.shared_anonymous,
            })
        });
        let mapped_with_aliases =
            mappings.as_ref().filter(|it| it.aliases.mapped > Bytes::ZERO).map(|it| it.resident.mapped());
        let mut events =
            Vec::from_iter(mappings.map(|mappings| EventKind::Mappings { pid, mappings: Box::new(mappings) }));
        let before = entry.resident.take();
        if entry.read_resident(&mut events) {
            watch.sink.send(events);
        }
        entry.resident = entry.resident.or(before);
        if let (Some(figures), Some(at_end)) = (figures, entry.resident) {
            // The larger of each part: growth during the survey may be in the figures already, and a loss may not.
            let anonymous = at_start.anonymous.max(at_end.anonymous);
            let resident = Resident { anonymous, total: anonymous + at_start.mapped().max(at_end.mapped()) };
            entry.sharing = Some((began, Sharing { resident, ..figures }));
            entry.inherited = entry.inherited.max(figures.shared_anonymous);
        }
        // Where a file is mapped twice, only another survey can tell whether pages that came during this one are new.
        let has_missed_pages = |(read, now): (Bytes, Resident)| now.mapped() >= read + Bytes::mib(4);
        entry.survey = SmapsSchedule {
            asked: mapped_with_aliases.zip(entry.resident).is_some_and(has_missed_pages),
            count: entry.survey.count.saturating_add(1),
            last: Some((now, cost, entry.resident.unwrap_or_default())),
        };
    }
    cost
}

/// Surveys `pids` now, whatever the budget.
pub fn survey_all(watch: &Arc<Watch>, pids: &[u32], tasks: &TimedTasks) {
    share_out(watch, pids, tasks, |watch, pid| {
        survey(watch, pid);
    });
}

/// Does `work` for each of `pids`, in order, on a few threads.
pub fn share_out(watch: &Arc<Watch>, pids: &[u32], tasks: &TimedTasks, work: fn(&Watch, u32)) {
    let waiting = Arc::new(Mutex::new(pids.iter().copied().rev().collect::<Vec<_>>()));
    for _ in 0..pids.len().min(SURVEY_THREADS) {
        let waiting = Arc::clone(&waiting);
        tasks.run(watch, move |watch| {
            let next = || lock(&waiting).pop().filter(|_| watch.sink.is_open());
            std::iter::from_fn(next).for_each(|pid| work(watch, pid));
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn surveys_take_at_most_a_hundredth_of_the_time_and_far_less_of_a_steady_job() {
        let resident = |total, anonymous| Resident { total: Bytes::mib(total), anonymous: Bytes::mib(anonymous) };
        let wait = |asked, now: Resident| {
            let survey =
                SmapsSchedule { asked, count: 1, last: Some((Time::ZERO, Time::millis(200), resident(9000, 8000))) };
            (0..9_999).find(|&second| survey.urgency(now, Time::seconds(second)).is_some()).unwrap()
        };
        assert_eq!(wait(true, resident(9000, 8000)), 20);
        assert_eq!(wait(false, resident(9500, 8000)), 20);
        assert_eq!(wait(false, resident(9100, 8100)), 500);
        assert_eq!(wait(false, resident(9000, 8000)), 1000);
    }
}
