//! Decides when a traced process is inspected without being asked to be.
//!
//! An inspection pauses the job, so the unasked ones draw on an allowance of time, which refills at 1%.
//! A job that nears the limit of its host memory is inspected whatever that costs: after a kill it is too late.

use std::{collections::BTreeMap, fs};

use crate::{
    findings,
    history::History,
    model::{
        event::{Agent, Driver, Trace},
        record::Series,
        units::{Bytes, Time},
    },
};

/// The time that unasked inspections may take before the allowance has to refill. It covers the first few.
const ALLOWANCE: Time = Time::seconds(2);
/// The allowance refills by one part in this many of the time that passes.
const SHARE: u64 = 100;
/// `gc.collect()` and `empty_cache()` come in pairs, and one inspection serves both.
const AFTER_TRYING_TO_FREE: Time = Time::millis(100);
/// After the driver's total moves, the job is left this long to finish loading whatever it is.
const SETTLING: Time = Time::millis(500);
/// A busy job whose total stands still is inspected this many times its last inspection's length apart.
const ROUTINE: u64 = 1_000;
/// A walk whose result is in doubt is made again within this time of the first, as part of the same inspection.
const WALKS_AGAIN: Time = Time::seconds(3);
/// The least time between inspections of a job whose memory keeps growing.
const WHILE_GROWING: Time = Time::seconds(1);
/// How often a job is checked for having gone idle.
const WINDOW: Time = Time::millis(250);
/// Less running time than this in a window is a thread that only woke to check on something.
const RAN: Time = Time(200);
/// With less running time than this in a window, and no change of GPU memory, a job is idle.
const IDLE: Time = Time::millis(10);
/// A resident set that has moved by this, and by an eighth, needs new names once it has stood for `HOST_SETTLING`.
const HOST_STEP: Bytes = Bytes::mib(128);
const HOST_SETTLING: Time = Time::seconds(2);
/// Near the limit, less growth than this is not worth an inspection, and with less room than this there is none.
const LEAST_NEAR_LIMIT: Bytes = Bytes::mib(24);
/// The room is read again after this, or once the job's memory has moved by one part in `ROOM_PARTS` of it.
const ROOM_LIFE: Time = Time::seconds(1);
const ROOM_PARTS: u64 = 32;

#[derive(Default)]
pub struct Inspections {
    schedules: BTreeMap<u32, Schedule>,
    /// What the job could still take on the host, when that was read, and how far its memory has moved since.
    room: (Option<Bytes>, Time, Bytes),
}

/// What is to be done for a process now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Due {
    Inspection,
    /// Its references are to be shown with their age.
    RanOn,
}

#[derive(Default)]
#[allow(clippy::struct_excessive_bools, reason = "independent facts")]
struct Schedule {
    /// When the allowance will be whole again.
    paid_off: Time,
    /// When an inspection was asked for here, until it ends.
    asked: Option<Time>,
    /// It is paused for one, or was when it failed.
    inspecting: bool,
    /// When the latest inspection began, and how long the last whole one took.
    began: Option<Time>,
    took: Time,
    /// These are all since the latest inspection began.
    changed: Option<Time>,
    total_moved: Option<Time>,
    wanted: Option<Time>,
    ran_on: bool,
    /// When the window ends, and the main thread's running time at its start.
    window: (Time, Option<Time>),
    idle: bool,
    growth_check: Time,
    has_grown: bool,
    host: HostSchedule,
}

#[derive(Clone, Copy, Default)]
struct HostSchedule {
    /// The resident set: now, at the latest inspection or else at the fork, and at its latest step.
    resident: Option<Bytes>,
    inspected: Bytes,
    at_step: Bytes,
    /// When it took that step, until an inspection is asked for.
    stepped: Option<Time>,
    /// It keeps no thread for requests, so it is not disturbed merely because it has run on.
    must_be_woken: bool,
    is_near_limit: bool,
}

impl Inspections {
    pub fn observe(&mut self, pid: u32, trace: &Trace, time: Time) {
        let schedule = self.schedules.entry(pid).or_default();
        match trace {
            Trace::Take { .. } | Trace::Give { .. } | Trace::Sent { .. } | Trace::Agent(Agent::Pool { .. }) => {
                schedule.changed = Some(time);
            }
            Trace::Buffer { .. }
            | Trace::Release { .. }
            | Trace::Map { .. }
            | Trace::Unmap { .. }
            | Trace::InHost(_)
            | Trace::Driver(Driver::Allocate { .. } | Driver::Free { .. }) => {
                schedule.changed = Some(time);
                schedule.total_moved.get_or_insert(time);
            }
            Trace::TriedToFree => schedule.wanted = Some(time + AFTER_TRYING_TO_FREE),
            Trace::Refused { .. } | Trace::PoolOutOfMemory { .. } => schedule.wanted = Some(time),
            Trace::InspectionBegin => {
                let Schedule { paid_off, asked, took, has_grown, host, .. } = *schedule;
                let inspected = host.resident.unwrap_or_default();
                let host = HostSchedule { inspected, at_step: inspected, stepped: None, ..host };
                let first_walk = schedule.began.filter(|&began| schedule.inspecting && time - began < WALKS_AGAIN);
                let began = first_walk.or(Some(time));
                *schedule =
                    Schedule { paid_off, asked, took, began, has_grown, host, inspecting: true, ..Schedule::default() };
            }
            // What the main thread did while it waited for these is not the job's own running.
            Trace::Mark(_) => schedule.window = Default::default(),
            Trace::Inspection(_) => {
                (schedule.inspecting, schedule.window) = Default::default();
                schedule.took = time - schedule.began.unwrap_or(time);
                if schedule.asked.take().is_some() {
                    schedule.paid_off = schedule.paid_off.max(time) + Time(schedule.took.0 * SHARE);
                }
            }
            Trace::Attached | Trace::Detached => *schedule = Schedule { host: schedule.host, ..Schedule::default() },
            _ => {}
        }
    }

    /// What a child of the job's holds when it is first seen, it has from its parent.
    pub fn observe_resident(&mut self, pid: u32, total: Bytes, is_child: bool, must_be_woken: bool, time: Time) {
        let Schedule { host, inspecting, began, .. } = self.schedules.entry(pid).or_default();
        // What an inspection takes for itself uses up room, but is no growth.
        if *inspecting && began.is_some_and(|began| time - began < WALKS_AGAIN) {
            self.room.2 += Bytes(total.0.abs_diff(host.inspected.0));
            return;
        }
        if host.resident.is_none() && is_child {
            (host.inspected, host.at_step) = (total, total);
        }
        self.room.2 += Bytes(total.0.abs_diff(host.resident.replace(total).unwrap_or_default().0));
        host.must_be_woken = must_be_woken;
        if total.0.abs_diff(host.at_step.0) >= HOST_STEP.0.max(host.at_step.0 / 8) {
            (host.at_step, host.stepped) = (total, Some(time));
        }
    }

    pub fn forget(&mut self, pid: u32) {
        self.schedules.remove(&pid);
    }

    /// Returns the room that the job has left on the host, if that has just been read. `read` gives a process's.
    ///
    /// Once the job has grown since its inspections by as much as is left, the process that has grown most is due. So
    /// a job that only grows is inspected with a half of its memory left, then with a quarter, and so on.
    pub fn watch_room(
        &mut self,
        now: Time,
        budget: Option<Bytes>,
        read: impl Fn(u32) -> Option<Bytes>,
    ) -> Option<Bytes> {
        let (room, time, moved) = self.room;
        if time > Time::ZERO && now - time < ROOM_LIFE && room.is_none_or(|room| moved.0 <= room.0 / ROOM_PARTS) {
            return None;
        }
        let growth = |it: &Schedule| {
            if it.asked.is_some() { Bytes::ZERO } else { it.host.resident.unwrap_or_default() - it.host.inspected }
        };
        let in_all: Bytes = self.schedules.values().map(growth).sum();
        // An inspection must not be what takes a job over its budget either.
        let held: Bytes = self.schedules.values().filter_map(|it| it.host.resident).sum();
        let in_budget = budget.filter(|&budget| budget > held).map(|budget| budget - held);
        let (&pid, most) = self.schedules.iter_mut().max_by_key(|(_, it)| (growth(it), it.host.resident))?;
        self.room = (read(pid).into_iter().chain(in_budget).min(), now, Bytes::ZERO);
        let room = self.room.0?;
        most.host.is_near_limit |= in_all >= room && growth(most).min(room) >= LEAST_NEAR_LIMIT;
        Some(room)
    }

    /// Whether the process holds more than the job has left.
    pub fn is_short_of_room(&self, pid: u32) -> bool {
        self.room.0.is_some() && self.schedules.get(&pid).is_some_and(|it| it.host.resident > self.room.0)
    }

    /// Memory that keeps growing needs fresh names.
    pub fn look_for_growth(&mut self, history: &History, now: Time) {
        for (&process, known) in history.processes.iter().filter(|(_, known)| known.exit.is_none()) {
            let Some(schedule) = self.schedules.get_mut(&known.process.pid) else { continue };
            let is_fresh = schedule.began.is_some_and(|began| now - began < WHILE_GROWING);
            if !is_fresh && now >= schedule.growth_check {
                schedule.growth_check = now + WINDOW;
                let mut series = known.tracks.keys().map(|&memory| Series { process, memory });
                if series.any(|series| findings::wants_inspection(history, series, now)) {
                    schedule.wanted.get_or_insert(now);
                    // The first alarm gets its names though start-up has overdrawn the allowance.
                    if !std::mem::replace(&mut schedule.has_grown, true) {
                        schedule.paid_off = schedule.paid_off.min(now + Time(ALLOWANCE.0 / 2 * SHARE));
                    }
                }
            }
        }
    }

    /// The processes whose memory has changed since their latest inspection began.
    pub fn changed(&self) -> impl Iterator<Item = u32> {
        self.schedules.iter().filter(|(_, it)| it.changed.or(it.host.stepped).is_some()).map(|(&pid, _)| pid)
    }

    /// `running_time` is that of a process's main thread, unless that is waiting in a mark.
    /// A process that `is_measuring` is not inspected just because its RSS has moved: the walk's memory would count too.
    pub fn due(
        &mut self,
        now: Time,
        running_time: impl Fn(u32) -> Option<Time>,
        is_measuring: impl Fn(u32) -> bool,
    ) -> Vec<(u32, Due)> {
        let mut due = Vec::new();
        for (&pid, schedule) in &mut self.schedules {
            let is_followed = schedule.began.or(schedule.changed).is_some() && !schedule.inspecting;
            if is_followed && now >= schedule.window.0 && schedule.close_window(now, running_time(pid)) {
                due.push((pid, Due::RanOn));
            }
            let is_needed = schedule.wanted.or(schedule.changed).is_some() || schedule.host.is_near_limit;
            if schedule.is_due(now) && (is_needed || !is_measuring(pid)) {
                (schedule.asked, schedule.host.stepped, schedule.host.is_near_limit) = (Some(now), None, false);
                due.push((pid, Due::Inspection));
            }
        }
        due
    }
}

impl Schedule {
    /// Returns whether the job has just been found to have run on.
    fn close_window(&mut self, now: Time, running_time: Option<Time>) -> bool {
        let ran = self.window.1.zip(running_time).map(|(before, after)| after - before);
        self.idle = self.is_quiet(now) && ran.is_none_or(|ran| ran < IDLE);
        self.window = (now + WINDOW, running_time);
        let newly = !self.ran_on && self.began.is_some() && ran.is_some_and(|ran| ran > RAN);
        self.ran_on |= newly;
        newly
    }

    fn is_due(&self, now: Time) -> bool {
        // A process that cannot be inspected answers with no inspection, and is not pestered.
        if self.asked.is_some_and(|asked| now - asked < Time(ALLOWANCE.0 * 5)) {
            return false;
        }
        let spent = Time((self.paid_off - now).0 / SHARE);
        // The half of the allowance that is left is for when the job tries to free memory, fails, or leaks.
        let has_spare = spent <= Time(ALLOWANCE.0 / 2);
        let is_routine = self.began.is_some_and(|began| now - began >= Time(self.took.0 * ROUTINE).max(ALLOWANCE));
        let has_news = self.changed.is_some() || self.ran_on && !self.host.must_be_woken;
        match self.wanted {
            _ if self.host.is_near_limit => true,
            Some(wanted) => now >= wanted && spent <= ALLOWANCE,
            None if self.total_moved.is_some_and(|moved| now - moved >= SETTLING) => has_spare,
            None if self.host.stepped.is_some_and(|stepped| now - stepped >= HOST_SETTLING) => has_spare,
            None => has_spare && has_news && (self.idle && self.is_quiet(now) || is_routine),
        }
    }

    fn is_quiet(&self, now: Time) -> bool {
        self.changed.is_none_or(|changed| now - changed >= WINDOW)
    }
}

/// How long the main thread has been on a processor. Some sandboxed kernels do not say.
pub fn main_thread_time(pid: u32) -> Option<Time> {
    let statistics = fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?;
    statistics.split(' ').next()?.parse::<u64>().ok().map(|nanoseconds| Time(nanoseconds / 1_000))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PID: u32 = 7;
    const TOOK: Time = Time::millis(200);
    const GIVE: Trace = Trace::Give { address: 0, allocated: Bytes::ZERO, ordinal: 0 };

    /// Runs a job in steps of 10 ms, and returns when it was inspected. `job` gives its event and its running time.
    fn inspected(seconds: u64, job: impl Fn(Time) -> (Option<Trace>, Time)) -> Vec<Time> {
        let (mut inspections, mut times, mut now) = (Inspections::default(), Vec::new(), Time::ZERO);
        inspections.observe(PID, &Trace::Release { address: 0 }, now);
        while now < Time::seconds(seconds) {
            now += Time::millis(10);
            let (trace, running) = job(now);
            trace.inspect(|trace| inspections.observe(PID, trace, now));
            if inspections.due(now, |_| Some(running), |_| false).contains(&(PID, Due::Inspection)) {
                times.push(now);
                inspections.observe(PID, &Trace::InspectionBegin, now);
                now += TOOK;
                inspections.observe(PID, &Trace::Inspection(Box::default()), now);
            }
        }
        times
    }

    #[test]
    fn a_job_that_collects_at_every_step_is_paused_for_a_hundredth_of_its_time() {
        let times = inspected(2_000, |now| (Some(if now.0 % 200_000 == 0 { Trace::TriedToFree } else { GIVE }), now));
        let late = times.iter().filter(|&&time| time > Time::seconds(1_000)).count();
        assert!((48..=50).contains(&late), "{late} inspections of {TOOK} in 1,000 s");
    }

    #[test]
    fn a_steady_job_is_paused_for_a_thousandth_of_its_time() {
        assert_eq!(inspected(1_000, |now| (Some(GIVE), now)).len(), 5);
    }

    #[test]
    fn a_walk_that_is_made_again_counts_twice_and_one_that_failed_long_ago_does_not() {
        let took = |again: Time| {
            let mut inspections = Inspections::default();
            inspections.observe(PID, &Trace::InspectionBegin, Time::ZERO);
            inspections.observe(PID, &Trace::InspectionBegin, again);
            inspections.observe(PID, &Trace::Inspection(Box::default()), again + TOOK);
            inspections.schedules[&PID].took
        };
        assert_eq!([TOOK, Time::seconds(60)].map(took), [TOOK + TOOK, TOOK]);
    }

    #[test]
    fn a_sleeping_job_is_inspected_once() {
        assert_eq!(inspected(1_000, |_| (None, Time::ZERO)).len(), 1);
    }

    #[test]
    fn a_statement_at_a_prompt_is_followed_by_an_inspection_though_it_frees_nothing() {
        let typed = Time::seconds(30);
        let times = inspected(60, |now| (None, if now < typed { Time::ZERO } else { Time::millis(1) }));
        assert!(times.len() == 2 && times[1] >= typed && times[1] - typed <= WINDOW, "{times:?}");
    }

    #[test]
    fn a_restless_job_leaves_room_for_the_moment_that_it_tries_to_free_memory() {
        let tried = Time::seconds(100);
        let times = inspected(102, |now| {
            let trace = if (tried..tried + Time::millis(300)).contains(&now) {
                Trace::TriedToFree
            } else {
                Trace::Release { address: 0 }
            };
            (Some(trace), now)
        });
        assert!(
            times.iter().any(|&time| time > tried + Time::millis(300) && time < tried + Time::millis(700)),
            "{times:?}"
        );
    }
}
