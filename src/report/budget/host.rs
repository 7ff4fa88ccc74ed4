//! The peak of a job's host memory: the PSS of its processes together.
//!
//! Only figures of one moment add up, since a fork, an exit or a shared mapping moves pages from one process's PSS to
//! another's. So this starts from each `Shares` event, and adds only the changes that are sure: a new anonymous page
//! is the process's own. Between two events it errs low.

use std::collections::{BTreeMap, BTreeSet};

use super::aliases::{AliasTally, CorrectedPeak};
use crate::model::{
    event::{Basis, Event, EventKind, Resident, Share, Shares, Trace},
    units::{Bytes, Time},
};

#[derive(Clone, Debug, Default)]
pub struct JobPeak {
    pub sum: Bytes,
    pub time: Time,
    /// By PID.
    pub shares: Vec<(u32, Bytes)>,
}

struct ProcessShare {
    now: Resident,
    /// From the last `Shares`. A process that was not in it starts from nothing: all its pages may be its parent's.
    share: Share,
}

pub struct HostTally {
    limit: Bytes,
    /// The job's processes: traced, descended from one that is, or found by the job's mark.
    job: BTreeSet<u32>,
    members: BTreeMap<u32, ProcessShare>,
    /// By PID: `Mappings::in_gpu`, which counts against the GPU's limit alone.
    in_gpu: BTreeMap<u32, Bytes>,
    overlap: Bytes,
    /// By how much the last `Shares` may be too high, if it was an estimate.
    error: Bytes,
    /// The processes of an estimate that was over the limit, until they have all been read.
    to_check: BTreeSet<u32>,
    /// When the last change came, until the sum has been taken.
    changed: Option<Time>,
    peak: JobPeak,
    aliases: AliasTally,
}

impl HostTally {
    pub fn new(limit: Bytes, first_pid: u32) -> Self {
        let (members, in_gpu, overlap, error, to_check, changed, peak, aliases) = Default::default();
        Self { limit, job: [first_pid].into(), members, in_gpu, overlap, error, to_check, changed, peak, aliases }
    }

    pub fn apply(&mut self, event: &Event) {
        // The readings of one tick have the same time, and are summed only once they are all in.
        if self.changed.is_some_and(|time| time != event.time) {
            self.take_sum();
        }
        self.aliases.apply(&event.kind, |pid| self.job.contains(&pid));
        match &event.kind {
            EventKind::Process(process)
                if process.of_job || process.parent.is_some_and(|parent| self.job.contains(&parent)) =>
            {
                self.job.insert(process.pid);
            }
            &EventKind::Trace { pid, trace: Trace::Attached, .. } => drop(self.job.insert(pid)),
            EventKind::Exit { pid, .. } => {
                self.job.remove(pid);
                self.members.remove(pid);
                self.in_gpu.remove(pid);
            }
            EventKind::Mappings { pid, mappings } => drop(self.in_gpu.insert(*pid, mappings.in_gpu)),
            &EventKind::Resident { pid, resident } if self.job.contains(&pid) => {
                let unread = || ProcessShare { now: resident, share: Share { resident, ..Share::default() } };
                self.members.entry(pid).or_insert_with(unread).now = resident;
                self.changed = Some(event.time);
            }
            EventKind::Shares(shares) if shares.each.iter().any(|share| self.job.contains(&share.pid)) => {
                self.start_from(shares);
                self.changed = Some(event.time);
            }
            _ => {}
        }
    }

    pub fn peak(&mut self) -> &JobPeak {
        self.take_sum();
        &self.peak
    }

    /// The peak of any one process, where its RSS overstates that. Call it once, at the end.
    pub fn corrected_peak(&mut self) -> Option<CorrectedPeak> {
        self.aliases.finish()
    }

    /// An estimate was over the limit, and some of its processes exited before they could be read.
    pub fn has_unchecked_estimate(&self) -> bool {
        !self.to_check.is_empty()
    }

    fn start_from(&mut self, shares: &Shares) {
        for member in self.members.values_mut() {
            member.share = Share { resident: member.now, ..Share::default() };
        }
        for &share in shares.each.iter().filter(|share| self.job.contains(&share.pid)) {
            self.members.entry(share.pid).or_insert(ProcessShare { now: share.resident, share }).share = share;
        }
        let sum: Bytes = self.members.values().map(|member| member.share.pss).sum();
        // An estimate fails no budget by itself, however high: a reading is about to check it, or has refuted its like.
        self.error = if shares.basis == Basis::Reading { Bytes::ZERO } else { Bytes(sum.0 / 10) + (sum - self.limit) };
        let pids = || shares.each.iter().map(|share| share.pid);
        match shares.basis {
            Basis::EstimateToCheck if sum - shares.overlap > self.limit => self.to_check.extend(pids()),
            Basis::Reading if self.to_check.is_subset(&pids().collect()) => self.to_check.clear(),
            _ => {}
        }
        self.overlap = shares.overlap;
    }

    fn take_sum(&mut self) {
        let Some(time) = self.changed.take() else { return };
        let in_gpu = |pid| self.in_gpu.get(&pid).copied().unwrap_or_default();
        let shares = || self.members.iter().map(|(&pid, member)| (pid, member.share.pss_at(member.now) - in_gpu(pid)));
        let sum = shares().map(|(_, pss)| pss).sum::<Bytes>() - self.overlap;
        let is_in_doubt = sum > self.limit && sum - self.error <= self.limit;
        if sum > self.peak.sum && !is_in_doubt {
            self.peak = JobPeak { sum, time, shares: shares().collect() };
        }
    }
}
