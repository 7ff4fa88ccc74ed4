//! Processes under their parents, in the order that the table lists them.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::Selection;
use crate::{
    history::{History, ProcessHistory},
    model::{
        record::{Memory, ProcessId},
        text::file_name,
        units::{Bytes, Time},
    },
    tui::keys::Order,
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

/// vramscope's own processes, such as the probe's, have no rows.
pub fn is_ours(process: &ProcessHistory) -> bool {
    let program = process.process.command.split(' ').next().unwrap_or_default();
    file_name(program.trim_matches(['[', ']'])) == "vramscope" && !process.process.traced
}

/// A process in a word or two: `train.py` for `python -u /src/train.py --epochs 3`.
pub fn brief_title(listed: &ProcessHistory) -> String {
    let mut words = listed.process.title().split(' ');
    let program = file_name(words.next().unwrap_or_default());
    let script = words.take_while(|&word| word != "-c").find(|word| !word.starts_with('-'));
    script.filter(|_| program.starts_with("python")).map_or(program, file_name).into()
}

/// For how long it has taken no processor time, and has not changed its GPU memory.
pub fn idle_for(process: &ProcessHistory, at: Time) -> Option<Time> {
    let changes = process.gpus().filter_map(|(_, track)| Some(track.timeline.last()?.time));
    let since = changes.fold(process.process.idle_since.filter(|_| process.alive_at(at))?, Time::max);
    Some(at - since).filter(|&idle| idle >= Time::seconds(10))
}

fn host_peak(process: &ProcessHistory) -> Bytes {
    process.host_peak().unwrap_or_default()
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
            let ids = self.sorted(admitted.map(|(&id, _)| id).collect(), selection, at);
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
        ids.retain(|&id| self.get(id).uses_gpu() && !is_ours(self.get(id)));
        ids.sort_by_key(|&id| (self.get(id).process.rank, id));
        if ids.len() > 1 { ids } else { Vec::new() }
    }

    /// The family of its topmost ancestor that is listed.
    pub fn job_of(&self, id: ProcessId) -> Vec<ProcessId> {
        self.under(None).iter().map(|&root| self.family(root)).find(|job| job.contains(&id)).unwrap_or_default()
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
        for id in self.sorted(ids, selection, at) {
            if is_ours(self.get(id)) {
                self.list(self.under(Some(id)).to_vec(), depth, selection, at, rows);
                continue;
            }
            // A child far larger than its parent is the job itself, started by a script.
            let worker_size = Bytes(host_peak(self.get(id)).0.saturating_mul(2)).max(Bytes::mib(64));
            let is_worker = |&member: &ProcessId| {
                let process = self.get(member);
                let is_small = !process.uses_gpu() && host_peak(process) <= worker_size;
                is_small && selection.process() != Some(member) && !selection.attention.has_alarm(member)
            };
            let (workers, shown): (Vec<_>, Vec<_>) = (self.under(Some(id)).iter())
                .partition(|&&child| !selection.unfolded && self.family(child).iter().all(is_worker));
            let present = |&member: &ProcessId| is_present(self.get(member), at) && !is_ours(self.get(member));
            let folded = workers.into_iter().flat_map(|worker| self.family(worker)).filter(present).collect();
            rows.push(Row { id, depth, folded });
            self.list(shown, depth + 1, selection, at, rows);
        }
    }

    /// A run's own job first; then live processes before exited ones; then the order that was chosen; then by rank;
    /// then by peak. The current size is not the default, since rows would change places all the time.
    fn sorted(&self, mut ids: Vec<ProcessId>, selection: &Selection, at: Time) -> Vec<ProcessId> {
        ids.sort_by_cached_key(|&id| {
            let (process, family) = (self.get(id), self.family(id));
            let members = || family.iter().map(|&member| self.get(member));
            let outside_job = self.history.origin.job.is_some() && !members().any(|member| member.process.traced);
            let dead = !members().any(|member| is_present(member, at));
            let gpu = members().map(ProcessHistory::gpu_peak).sum::<Bytes>();
            let held = |on_host: bool| {
                let tracks = members().filter(|it| it.alive_at(at)).flat_map(|it| &it.tracks);
                let tracks = tracks.filter(|(memory, _)| (**memory == Memory::Host) == on_host);
                tracks.filter_map(|(_, track)| track.timeline.at(at)).map(|it| it.bands.total().0).sum::<u64>()
            };
            let chosen = match selection.order {
                Order::Attention => family.iter().any(|&it| selection.attention.has_alarm(it)).into(),
                Order::Now => held(self.history.devices.is_empty()),
                Order::Host => held(true),
                Order::Idle => idle_for(process, at).unwrap_or_default().0,
                Order::Pid => u64::from(u32::MAX - process.process.pid),
            };
            (
                outside_job,
                dead,
                Reverse(chosen),
                process.process.rank.unwrap_or(0),
                Reverse((gpu, members().map(host_peak).max())),
                id,
            )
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
