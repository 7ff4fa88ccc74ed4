//! What is kept of one task's recording, or of one node's stream, so that a thousand can be compared.

use crate::{
    findings::{Kind, Lead, answer},
    history::{
        History, Scene,
        ranks::{JobKey, Progress, Rank},
    },
    model::{
        record::{Device, Load, Origin, ProcessId},
        units::Time,
    },
};

#[derive(Clone, Default)]
pub struct Outline {
    /// The node, by the name that the user knows.
    pub node: String,
    /// Why some or all of it is missing.
    pub problem: Option<String>,
    pub origin: Origin,
    pub length: Time,
    pub gpus: Vec<(Device, Load)>,
    /// Its ranks, and whatever else uses a GPU.
    pub members: Vec<Member>,
    /// What needs attention in each process. Imbalance is left out, since only the whole job shows it.
    pub leads: Vec<Lead>,
    pub failure: Option<FirstFailure>,
}

#[derive(Clone)]
pub struct Member {
    pub rank: Rank,
    pub command: String,
    /// `None` for a process that is not a rank.
    pub job: Option<JobKey>,
    /// It, and the descendants that are no members themselves.
    pub family: Vec<ProcessId>,
}

#[derive(Clone, Copy)]
pub struct FirstFailure {
    pub process: ProcessId,
    pub progress: Progress,
    /// Since the Unix epoch, by its node's clock.
    pub time: Time,
}

impl Outline {
    /// Of a node as it is now. A process that has ended is left out, unless it ran out of memory.
    pub fn of_node(node: &str, history: &History) -> Self {
        let has_failed = |id: &ProcessId| history.unsurvived(history.now).any(|it| it.process == *id);
        let shown = history.processes.iter().filter(|(id, life)| {
            life.exit.is_none_or(|(time, exit)| {
                history.now - time < Time::seconds(600) && (exit.oom_killed || has_failed(id))
            })
        });
        Self::of(node, history, &shown.map(|(&id, _)| id).collect::<Vec<_>>())
    }

    /// Of the recording of one task. If no launcher has numbered its processes, the largest is its rank.
    pub fn of_task(history: &History) -> Self {
        let is_run = history.origin.job.is_some();
        let job = history.processes.iter().filter(|(_, it)| !is_run || it.process.of_job || it.process.traced);
        let mut outline = Self::of(&history.origin.host, history, &job.map(|(&id, _)| id).collect::<Vec<_>>());
        if outline.members.iter().all(|member| member.job.is_none()) {
            outline.members.truncate(1);
            outline.members.iter_mut().for_each(|member| member.job = Some(Self::ONE_JOB));
        }
        outline.members.iter_mut().for_each(|member| member.job = member.job.and(Some(Self::ONE_JOB)));
        outline
    }

    const ONE_JOB: JobKey = JobKey::Launch(None, 0);

    fn of(node: &str, history: &History, ids: &[ProcessId]) -> Self {
        let scene = history.scene_last_held();
        let found = ids.iter().flat_map(|&id| answer::of_process(history, &scene, id, history.now));
        let leads: Vec<_> = found.filter(|lead| lead.finding.kind != Kind::Imbalance).collect();
        let failed = leads.iter().filter(|lead| lead.finding.kind == Kind::FailedAllocation);
        let failure = failed.filter_map(|lead| FirstFailure::of(history, lead.process)).min_by_key(|it| it.time);
        Self {
            node: node.into(),
            problem: None,
            origin: history.origin.clone(),
            length: history.now,
            gpus: history.devices.values().map(|it| (it.device.clone(), it.load)).collect(),
            members: members(history, &scene, ids),
            leads,
            failure,
        }
    }

    /// The member that this process is, or works for.
    pub fn member_of(&self, id: ProcessId) -> Option<&Member> {
        self.members.iter().find(|member| member.family.contains(&id)).or(self.members.first())
    }
}

impl FirstFailure {
    fn of(history: &History, process: ProcessId) -> Option<Self> {
        let refusal = history.unsurvived(history.now).find(|it| it.process == process);
        let time = refusal.map(|it| it.time).or(history.processes.get(&process)?.exit.map(|(time, _)| time))?;
        Some(Self { process, progress: history.progress(process, time), time: history.origin.started + time })
    }
}

/// The ranks in order, and then the others, the largest first.
fn members(history: &History, scene: &Scene, ids: &[ProcessId]) -> Vec<Member> {
    let life = |id: &ProcessId| &history.processes[id];
    let is_rank = |id: &ProcessId| history.ranks_beside(*id).contains(id);
    let uses_gpu = |id: &ProcessId| life(id).gpu_peak().0 > 0;
    let mut chosen: Vec<_> = ids.iter().copied().filter(uses_gpu).collect();
    if chosen.is_empty() {
        // A launcher that is itself a task has a number too.
        let ranks: Vec<_> = ids.iter().copied().filter(is_rank).collect();
        let is_launcher = |id: &ProcessId| ranks.iter().any(|it| life(it).process.parent == Some(life(id).process.pid));
        chosen.extend(ranks.iter().copied().filter(|id| !is_launcher(id)));
    }
    if chosen.is_empty() {
        chosen.extend(ids.iter().copied().max_by_key(|id| life(id).weight()));
    }
    let member = |id: &ProcessId| {
        let children = ids.iter().filter(|it| life(it).process.parent == Some(life(id).process.pid));
        Some(Member {
            rank: Rank::of(history, scene, *id, history.now)?,
            command: life(id).process.title().into(),
            job: life(id).job_key().filter(|_| is_rank(id)),
            family: children.filter(|it| !chosen.contains(it)).chain([id]).copied().collect(),
        })
    };
    let mut members: Vec<_> = chosen.iter().filter_map(member).collect();
    members.sort_by_key(|it| (it.job.is_none(), it.job, it.rank.number, std::cmp::Reverse(life(&it.rank.id).weight())));
    members
}
