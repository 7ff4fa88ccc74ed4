//! Takes everyone but the job out of a history, so that its report can be shared.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};

use super::{view::in_job, words::count};
use crate::{
    history::{History, Scene, Timeline},
    model::{
        record::{Load, Memory, ProcessId},
        units::Bytes,
    },
};

/// The job is the run's, or else the process with the PID `first` and its descendants. What the others held on a GPU
/// becomes `unlisted`, so that a failure still shows that the GPU was full.
pub fn keep_job_only(history: &mut History, first: Option<u32>) -> anyhow::Result<()> {
    let job = members(history, first)?;
    let others = history.processes.len() - job.len();
    let now = history.scene_now();
    for device in history.devices.values_mut() {
        count_as_unlisted(&mut device.load, &now, &job);
        device.unlisted = Timeline::default();
    }
    history.failures.retain(|refusal| job.contains(&refusal.process));
    for refusal in &mut history.failures {
        refusal.load.iter_mut().for_each(|load| count_as_unlisted(load, &refusal.scene, &job));
        refusal.scene.retain(|series, _| job.contains(&series.process));
    }
    history.marks.retain(|mark| mark.process.is_none_or(|id| job.contains(&id)));
    for mark in &mut history.marks {
        mark.scene.retain(|series, _| job.contains(&series.process));
    }
    history.labels.retain(|label| job.contains(&label.series.process));
    history.processes.retain(|id, _| job.contains(id));
    if others > 0 {
        let others = count(others, "process outside the job is", "processes outside the job are");
        history.notices.insert("job only".into(), format!("{others} left out. Their GPU memory counts as unlisted."));
    }
    Ok(())
}

fn members(history: &History, first: Option<u32>) -> anyhow::Result<BTreeSet<ProcessId>> {
    let all = history.processes.iter();
    let Some(first) = first else {
        if history.origin.job.is_none() && history.origin.snapshot.is_none() {
            bail!("this recording is of a machine, and does not say which job is yours; name it with --job-only=PID");
        }
        let ours = all.filter(|(_, past)| past.process.in_snapshot || in_job(history, &past.process));
        return Ok(ours.map(|(&id, _)| id).collect());
    };
    ensure!(history.origin.job.is_none(), "this recording is of one job, so --job-only needs no PID; leave that out");
    let mut unseen: Vec<_> =
        all.filter(|(_, past)| past.process.known_pid() == Some(first)).map(|(&id, _)| id).collect();
    ensure!(!unseen.is_empty(), "the recording has no PID {first}; the report without --job-only lists its processes");
    let mut job = BTreeSet::new();
    while let Some(id) = unseen.pop() {
        if job.insert(id) {
            for child in history.children(id) {
                unseen.extend(history.processes.iter().find(|(_, past)| std::ptr::eq(*past, child)).map(|(&id, _)| id));
            }
        }
    }
    Ok(job)
}

fn count_as_unlisted(load: &mut Load, scene: &Scene, job: &BTreeSet<ProcessId>) {
    let others = scene.iter().filter(|(it, _)| it.memory == Memory::Gpu(load.device) && !job.contains(&it.process));
    let held: Bytes = others.map(|(_, usage)| usage.detail.sample.bands.total()).sum();
    if held > Bytes::ZERO {
        load.unlisted = Some(load.unlisted.unwrap_or_default() + held);
    }
}
