//! Processes under their parents, in the order that the table lists them.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::Selection;
use crate::{
    history::{History, ProcessHistory},
    model::{
        record::{Memory, ProcessId},
        units::{Bytes, Time},
    },
};

/// A process with more ancestors than this is listed as a root. That also breaks loops made by reused PIDs.
const DEEPEST: usize = 32;

pub struct Row {
    pub id: ProcessId,
    pub depth: i32,
    /// Living descendants that hold no GPU memory, and have no rows of their own.
    pub folded: Vec<ProcessId>,
}

pub struct Tree<'a> {
    history: &'a History,
    /// Roots are under `None`.
    children: FxHashMap<Option<ProcessId>, Vec<ProcessId>>,
}

/// It has started, and has not exited.
pub fn is_present(process: &ProcessHistory, at: Time) -> bool {
    process.alive_at(at) && process.start().is_none_or(|start| start <= at)
}

fn host_peak(process: &ProcessHistory) -> Bytes {
    process.tracks.get(&Memory::Host).map_or(Bytes::ZERO, |track| track.now().peak.bands.total())
}

fn uses_gpu(process: &ProcessHistory) -> bool {
    process.gpu_peak() > Bytes::ZERO || !process.process.unmeasured.is_empty()
}

impl<'a> Tree<'a> {
    pub fn new(history: &'a History) -> Self {
        let mut by_pid = FxHashMap::<u32, Vec<ProcessId>>::default();
        history.processes.iter().for_each(|(&id, listed)| by_pid.entry(listed.process.pid).or_default().push(id));
        let parent = |id: &ProcessId| {
            let same_pid = by_pid.get(&history.processes.get(id)?.process.parent?)?;
            same_pid.iter().rfind(|&other| other < id).or(same_pid.first()).copied()
        };
        let mut children = FxHashMap::<_, Vec<_>>::default();
        for &id in history.processes.keys() {
            let rooted = std::iter::successors(Some(id), parent).nth(DEEPEST).is_none();
            children.entry(parent(&id).filter(|_| rooted)).or_default().push(id);
        }
        Self { history, children }
    }

    pub fn rows(&self, selection: &Selection, at: Time) -> Vec<Row> {
        let mut rows = Vec::new();
        if selection.filter.is_empty() {
            self.list(self.under(None).to_vec(), 0, selection, at, &mut rows);
        } else {
            let admitted = self.history.processes.iter().filter(|(_, process)| selection.admits(process));
            let ids = self.sorted(admitted.map(|(&id, _)| id).collect(), at);
            rows.extend(ids.into_iter().map(|id| Row { id, depth: 0, folded: Vec::new() }));
        }
        rows
    }

    /// The GPU processes that a launcher started, if there are several.
    pub fn launched(&self, id: ProcessId) -> Vec<ProcessId> {
        self.several(self.family(id))
    }

    /// The GPU processes of the job that `id` leads or belongs to, if there are several.
    pub fn ranks(&self, id: ProcessId) -> Vec<ProcessId> {
        let launched = self.launched(id);
        let parent = self.get(id).process.parent.filter(|&parent| parent > 1);
        if !launched.is_empty() || parent.is_none() {
            return launched;
        }
        let siblings = self.history.processes.iter().filter(|(_, other)| other.process.parent == parent);
        self.several(siblings.map(|(&id, _)| id).collect())
    }

    fn several(&self, mut ids: Vec<ProcessId>) -> Vec<ProcessId> {
        ids.retain(|&id| uses_gpu(self.get(id)));
        ids.sort_by_key(|&id| (self.get(id).process.rank, id));
        if ids.len() > 1 { ids } else { Vec::new() }
    }

    /// The process and all its descendants.
    pub fn family(&self, id: ProcessId) -> Vec<ProcessId> {
        let (mut family, mut next) = (vec![id], 0);
        while let Some(&member) = family.get(next) {
            family.extend(self.under(Some(member)));
            next += 1;
        }
        family
    }

    fn list(&self, ids: Vec<ProcessId>, depth: i32, selection: &Selection, at: Time, rows: &mut Vec<Row>) {
        for id in self.sorted(ids, at) {
            // A child far larger than its parent is the job itself, started by a script.
            let worker_size = Bytes(host_peak(self.get(id)).0.saturating_mul(2)).max(Bytes::mib(64));
            let is_worker = |&member: &ProcessId| {
                let process = self.get(member);
                !uses_gpu(process) && host_peak(process) <= worker_size && selection.process() != Some(member)
            };
            let (workers, shown): (Vec<_>, Vec<_>) = (self.under(Some(id)).iter())
                .partition(|&&child| !selection.unfolded && self.family(child).iter().all(is_worker));
            let present = |&member: &ProcessId| is_present(self.get(member), at);
            let folded = workers.into_iter().flat_map(|worker| self.family(worker)).filter(present).collect();
            rows.push(Row { id, depth, folded });
            self.list(shown, depth + 1, selection, at, rows);
        }
    }

    /// A run's own job first; then live processes before exited ones; then by rank; then by peak. Sorting by the
    /// current size would make rows change places all the time.
    fn sorted(&self, mut ids: Vec<ProcessId>, at: Time) -> Vec<ProcessId> {
        ids.sort_by_cached_key(|&id| {
            let (process, family) = (self.get(id), self.family(id));
            let members = || family.iter().map(|&member| self.get(member));
            let outside_job = self.history.origin.job.is_some() && !members().any(|member| member.process.traced);
            let dead = !members().any(|member| is_present(member, at));
            let gpu = members().map(ProcessHistory::gpu_peak).sum::<Bytes>();
            (outside_job, dead, process.process.rank.unwrap_or(0), Reverse((gpu, members().map(host_peak).max())), id)
        });
        ids
    }

    fn under(&self, parent: Option<ProcessId>) -> &[ProcessId] {
        self.children.get(&parent).map_or(&[], Vec::as_slice)
    }

    fn get(&self, id: ProcessId) -> &'a ProcessHistory {
        &self.history.processes[&id]
    }
}
