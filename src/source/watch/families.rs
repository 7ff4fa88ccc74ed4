//! Keeps the PSS of related processes current, and consistent with each other.
//!
//! Copy-on-write, a fork, an exit or a touch of shared memory changes the PSS of all of them, often with no change in
//! any RSS. Page faults show cheaply that this may have happened, and a sample of pages shows whether it has. Then
//! `smaps` is read for the whole family if the limit on that allows. Until it does, the sample stands as an estimate.

use std::{
    collections::BTreeMap,
    iter,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    TimedTasks, Watch,
    allowance::Allowance,
    entry::{Entry, Reason},
    shared_files::Searched,
    survey::{survey, survey_all},
    table::ProcessTable,
};
use crate::{
    model::{
        event::{Basis, EventKind, Resident, Share, Shares},
        units::{Bytes, Time},
    },
    os::{clock::thread_time, lock::lock},
    source::host::{
        self, resident,
        sharing::{Estimator, Sharing},
    },
};

/// The key of the traced job's family. Others go by the PID of their eldest member.
const TRACED: u32 = 0;
const DEEPEST_TREE: usize = 64;
/// A family's PSS is looked at again once it may have moved by one part in this many, and by at least `LEAST_MOVE`.
const TOLERANCE: u64 = 50;
const LEAST_MOVE: Bytes = Bytes::mib(1);
/// A busy family is sampled at least this often, unless that would take over a twentieth of a core.
const LONGEST_REST: Time = Time::millis(900);

const LONGEST_CHECK: Duration = Duration::from_secs(30);
const QUICK_READING: Time = Time::millis(100);

/// The cheap figures of one process.
#[derive(Clone, Copy, Default)]
struct Activity {
    faults: u64,
    resident: Resident,
}

#[derive(Default)]
struct Family {
    estimator: Estimator,
    /// Each member's, at the last sample.
    activity: BTreeMap<u32, Activity>,
    /// Each member's PSS by the sample, when figures were last sent. Later samples are compared with it.
    sampled: BTreeMap<u32, Bytes>,
    /// The PSS that was last sent, in all.
    total: Bytes,
    /// When it was last sampled, and how long that took.
    last_sample: (Time, Time),
    /// What was last sent is an estimate, or is known to be out of date.
    wants_reading: bool,
    shared_files: Searched,
}

/// An estimate must not fail a budget, so one that is over the limit is replaced by a reading, whatever that costs.
#[derive(Clone, Copy)]
pub struct HostLimit {
    pub limit: Bytes,
    /// Raised each time a reading refutes an estimate, so that a job near its limit is not read over and over.
    pub read_above: Bytes,
}

pub struct Families {
    by_key: BTreeMap<u32, Family>,
    readings: Allowance,
    /// For the cheap figures and the samples of families that are neither traced nor named by the filter.
    samples: Allowance,
    /// For the searches for files in /dev/shm.
    searches: Allowance,
}

impl Default for Families {
    fn default() -> Self {
        let [readings, samples, searches] = [100, 400, 400].map(Allowance::one_part_in);
        Self { by_key: BTreeMap::new(), readings, samples, searches }
    }
}

impl Families {
    pub fn update(&mut self, watch: &Arc<Watch>) {
        let groups = group(&mut watch.table());
        self.by_key.retain(|key, _| groups.contains_key(key));
        // Asked once for all, so that the first families cannot use it up round after round.
        let has_allowance = self.samples.allows(Time::ZERO, watch.clock.now());
        for (key, pids) in groups {
            let is_asked_for = key == TRACED || pids.iter().any(|pid| watch.filter.pids.contains(pid));
            if !is_asked_for && !has_allowance {
                continue;
            }
            let began = thread_time();
            let activity = read_activity(watch, &pids);
            // A lone process has just had its first reading, or is about to.
            let lone = || Family { activity: activity.clone(), ..Family::default() };
            let family =
                self.by_key.entry(key).or_insert_with(|| if pids.len() == 1 { lone() } else { Family::default() });
            let now = watch.clock.now();
            let limit = lock(&watch.host_limit).filter(|_| key == TRACED);
            family.shared_files.update(watch, &pids, &mut self.searches);
            let mut estimates = Vec::new();
            if family.wants_sample(&activity, limit, now) {
                estimates = family.sample(watch, activity.clone());
            }
            if !is_asked_for && (pids.len() > 1 || !estimates.is_empty()) {
                self.samples.spend(thread_time() - began, now);
            }
            let estimated: Bytes = estimates.iter().map(|(_, estimate)| estimate.pss).sum();
            let limit = limit.filter(|limit| estimated > limit.read_above);
            let has_moved = family.has_moved(&estimates);
            family.wants_reading |= has_moved;
            if has_moved {
                family.sampled = estimates.iter().map(|(pid, estimate)| (*pid, estimate.pss)).collect();
            }
            // While pages are moving, a slow reading would be out of date at once, and would hold up the next sample.
            let is_worth = |cost| self.readings.allows(cost, now) && (!has_moved || cost <= QUICK_READING);
            let may_read = || reading_cost(watch, &pids, now).is_some_and(is_worth);
            let will_read = limit.is_some() || (family.wants_reading && may_read());
            if limit.is_some() || (has_moved && !will_read) {
                let before = activity.iter().map(|(&pid, activity)| (pid, activity.resident)).collect();
                let basis = if limit.is_some() { Basis::EstimateToCheck } else { Basis::Estimate };
                family.total = send(watch, &before, &estimates, basis).0;
            }
            if will_read {
                let before = Before::read(watch, &pids);
                if limit.is_some() {
                    // On several threads, to be done before the peak is over.
                    TimedTasks::until(Instant::now() + LONGEST_CHECK, |tasks| survey_all(watch, &pids, tasks));
                } else {
                    self.readings.spend(pids.iter().map(|&pid| survey(watch, pid)).fold(Time::ZERO, |a, b| a + b), now);
                }
                let (total, overlap) = send_readings(watch, &before);
                (family.total, family.wants_reading) = (total, is_significant(overlap, total));
                if let Some(HostLimit { limit, .. }) = limit.filter(|_| !family.wants_reading) {
                    let read_above = Bytes(estimated.0 + estimated.0 / 100);
                    *lock(&watch.host_limit) = (total - overlap <= limit).then_some(HostLimit { limit, read_above });
                }
            }
        }
    }
}

fn is_significant(change: Bytes, total: Bytes) -> bool {
    change >= Bytes(total.0 / TOLERANCE).max(LEAST_MOVE)
}

impl Family {
    fn wants_sample(&self, activity: &BTreeMap<u32, Activity>, limit: Option<HostLimit>, now: Time) -> bool {
        let (time, cost) = self.last_sample;
        if now < time + Time(cost.0 * 20) {
            return false;
        }
        if !activity.keys().eq(self.activity.keys()) {
            return true;
        }
        let moved = |(new, old): (&Activity, &Activity)| {
            let mapped = new.resident.mapped().0.abs_diff(old.resident.mapped().0);
            let anonymous = new.resident.anonymous.0.abs_diff(old.resident.anonymous.0);
            let faulted = new.faults.saturating_sub(old.faults) * procfs::page_size();
            // A lone process shares no anonymous page, so the ledger can follow those from its RSS.
            Bytes(if activity.len() == 1 { mapped } else { mapped + anonymous.max(faulted) })
        };
        let largest = activity.values().map(|activity| activity.resident.total).max().unwrap_or_default();
        let moved: Bytes = activity.values().zip(self.activity.values()).map(moved).sum();
        let may_be_over = limit.is_some_and(|limit| self.total + moved > limit.read_above);
        (may_be_over || now >= time + Time(cost.0 * 100).min(LONGEST_REST))
            && is_significant(moved, self.total.max(largest))
    }

    fn sample(&mut self, watch: &Watch, activity: BTreeMap<u32, Activity>) -> Vec<(u32, Sharing)> {
        self.estimator.prepare(&activity.keys().copied().collect::<Vec<_>>());
        let (time, began) = (watch.clock.now(), thread_time());
        let estimates = self.estimator.estimate();
        (self.activity, self.last_sample) = (activity, (time, thread_time() - began));
        log::trace!("sampled in {}: {estimates:?}", self.last_sample.1);
        // Where pages cannot be sampled, only a reading can tell.
        self.wants_reading |= estimates.is_empty();
        estimates
    }

    fn has_moved(&self, estimates: &[(u32, Sharing)]) -> bool {
        let change = |(pid, new): &(u32, Sharing)| Some(Bytes(new.pss.0.abs_diff(self.sampled.get(pid)?.0)));
        let changes: Option<Bytes> = estimates.iter().map(change).sum();
        !estimates.is_empty()
            && (estimates.len() != self.sampled.len() || changes.is_none_or(|sum| is_significant(sum, self.total)))
    }
}

/// The PIDs of each family. A process stays in its family when its parent exits.
pub fn group(table: &mut ProcessTable) -> BTreeMap<u32, Vec<u32>> {
    let mut groups = BTreeMap::<u32, Vec<u32>>::new();
    for (&pid, entry) in table.entries.iter().filter(|(_, entry)| entry.identity.is_some()) {
        let line = || iter::successors(Some(entry), |it| table.entries.get(&it.process.parent?)).take(DEEPEST_TREE);
        let eldest = line().last().unwrap_or(entry);
        let is_traced = line().any(|it| it.reason == Reason::Followed || it.process.of_job);
        groups
            .entry(if is_traced { TRACED } else { eldest.family.unwrap_or(eldest.process.pid) })
            .or_default()
            .push(pid);
    }
    for (&key, pid) in groups.iter().flat_map(|(key, pids)| pids.iter().map(move |pid| (key, pid))) {
        table.entries.entry(*pid).and_modify(|entry| entry.family = Some(key));
    }
    groups
}

fn faults(pid: u32) -> u64 {
    host::stat(pid).map_or(0, |stat| stat.minflt + stat.majflt)
}

/// For a lone process it reads no file.
fn read_activity(watch: &Watch, pids: &[u32]) -> BTreeMap<u32, Activity> {
    let read = |&pid: &u32| {
        Some(match pids {
            [_] => (pid, Activity { faults: 0, resident: watch.table().entries.get(&pid)?.resident? }),
            _ => (pid, Activity { faults: faults(pid), resident: resident::read(pid)? }),
        })
    };
    pids.iter().filter_map(read).collect()
}

/// What reading `smaps` of them all would take. `None` if one of them was read too recently.
fn reading_cost(watch: &Watch, pids: &[u32], now: Time) -> Option<Time> {
    let table = watch.table();
    let mut entries = pids.iter().filter_map(|pid| table.entries.get(pid));
    entries.try_fold(Time::ZERO, |sum, entry| Some(sum + entry.survey.cost_if_allowed(entry.resident?, now)?))
}

/// The resident sets of a family's members, just before their `smaps` are read one after another.
pub struct Before {
    time: Time,
    residents: BTreeMap<u32, Resident>,
}

impl Before {
    pub fn read(watch: &Watch, pids: &[u32]) -> Self {
        let residents = pids.iter().filter_map(|&pid| Some((pid, resident::read(pid)?))).collect();
        Self { time: watch.clock.now(), residents }
    }
}

/// The traced processes, and their untraced children.
pub fn traced(watch: &Watch) -> Vec<u32> {
    group(&mut watch.table()).remove(&TRACED).unwrap_or_default()
}

/// Sends the readings that were taken since `before` as one event. Returns what `send` does.
pub fn send_readings(watch: &Watch, before: &Before) -> (Bytes, Bytes) {
    let fresh = |&pid: &u32| {
        let (began, reading) = watch.table().entries.get(&pid)?.sharing?;
        (began >= before.time).then_some((pid, reading))
    };
    send(watch, &before.residents, &before.residents.keys().filter_map(fresh).collect::<Vec<_>>(), Basis::Reading)
}

/// Returns the sum of PSS, and its [`Shares::overlap`].
fn send(watch: &Watch, before: &BTreeMap<u32, Resident>, figures: &[(u32, Sharing)], basis: Basis) -> (Bytes, Bytes) {
    let faults: Vec<_> = figures.iter().map(|&(pid, _)| faults(pid)).collect();
    let (mut table, mut events) = (watch.table(), Vec::new());
    let mut shares = Shares { basis, ..Shares::default() };
    for (&(pid, sharing), faults) in figures.iter().zip(faults) {
        // The pages of a process that has exited meanwhile may be in the figures of those that were read after it.
        let Some(now) = resident::read(pid) else { continue };
        let Some(entry) = table.entries.get_mut(&pid) else { continue };
        if entry.resident.replace(now) != Some(now) {
            events.push(EventKind::Resident { pid, resident: now });
        }
        if figures.len() > 1 {
            shares.overlap += now.mapped() - before.get(&pid).map_or(Bytes::ZERO, |then| then.mapped());
        }
        let copied = copied(&table, &table.entries[&pid], sharing, faults);
        shares.each.push(Share { pid, resident: sharing.resident, pss: sharing.pss, private: sharing.private, copied });
    }
    let sums = (shares.each.iter().map(|share| share.pss).sum(), shares.overlap);
    events.extend((!shares.each.is_empty()).then(|| EventKind::Shares(Box::new(shares))));
    watch.sink.send(events);
    sums
}

/// The inherited pages that a forked process no longer shares, as far as copying can explain that.
fn copied(table: &ProcessTable, entry: &Entry, sharing: Sharing, faults: u64) -> Option<Bytes> {
    let identity = entry.identity.as_ref().filter(|identity| identity.forked)?;
    let parent = table.entries.get(&identity.process.parent?)?.resident?;
    // A page also stops being shared when either side frees it, or when the parent copies it. After a copy by this
    // process, each side has a page that the other lacks, and this one has taken a fault.
    let (own, parents) = (sharing.private_anonymous, parent.anonymous - sharing.shared_anonymous);
    Some((entry.inherited - sharing.shared_anonymous).min(own).min(parents).min(Bytes(faults * procfs::page_size())))
}
