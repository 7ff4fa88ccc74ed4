//! The processes of a scene, each with its figures, as every kind of report needs them.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use super::words::count;
use crate::{
    findings::{self, Finding, Holders, Kind, Lead},
    history::{History, ProcessHistory, Scene, Usage},
    model::{
        bands::Band,
        record::{Detail, Memory, Owner, Process, ProcessId, Sample, Series},
        units::{Bytes, Time},
    },
};

const DEEPEST_TREE: usize = 64;

pub struct ProcessView<'a> {
    pub id: ProcessId,
    pub past: &'a ProcessHistory,
    pub process: &'a Process,
    /// GPUs in order, then the host.
    pub usages: BTreeMap<Memory, Usage>,
    /// The moment asked for, or its exit if that came first.
    pub at: Time,
}

/// The processes of `scene`, which is the moment `at`, in the order that they appeared.
pub fn views<'a>(history: &'a History, scene: &Scene, at: Time) -> Vec<ProcessView<'a>> {
    let mut found: Vec<ProcessView> = Vec::new();
    for (series, usage) in scene {
        let Some(past) = history.processes.get(&series.process) else { continue };
        if found.last().is_none_or(|last| last.id != series.process) {
            found.push(ProcessView::new(series.process, past, at));
        }
        if let Some(view) = found.last_mut() {
            view.usages.insert(series.memory, usage_in(history, *series, usage, view.at));
        }
    }
    found
}

/// As `views` at the latest time, with the live processes that have no figure at all.
pub fn everyone<'a>(history: &'a History, scene: &Scene) -> Vec<ProcessView<'a>> {
    let mut found = views(history, scene, history.now);
    let blank = history.processes.iter().filter(|(_, past)| {
        past.tracks.is_empty() && (past.exit.is_none() || !past.process.unmeasured.is_empty() || past.process.traced)
    });
    found.extend(blank.map(|(&id, past)| ProcessView::new(id, past, history.now)));
    found.sort_by_key(|view| view.id);
    found
}

/// As [`everyone`], with the job first and then the largest.
pub fn by_importance<'a>(history: &'a History, scene: &Scene) -> Vec<ProcessView<'a>> {
    let mut found = everyone(history, scene);
    found.sort_by_cached_key(|view| {
        let host = view.host().map(|usage| usage.peak.bands.total());
        Reverse((in_job(history, view.process), view.past.gpu_peak(), !history.is_brief_helper(view.past), host))
    });
    found
}

/// The processes of interest, and the rest. `ranked` comes from [`by_importance`].
pub fn ours_and_others<'a, 'b>(
    history: &History,
    ranked: &'a [ProcessView<'b>],
) -> (&'a [ProcessView<'b>], &'a [ProcessView<'b>]) {
    ranked.split_at(ranked.partition_point(|view| is_of_interest(history, view.process)))
}

/// Those that did the work, and a sentence on the others. `ours` comes from [`ours_and_others`].
pub fn without_brief_helpers<'a, 'b>(
    history: &History,
    ours: &'a [ProcessView<'b>],
) -> (&'a [ProcessView<'b>], Option<String>) {
    let (lasting, brief) = ours.split_at(ours.partition_point(|view| !history.is_brief_helper(view.past)));
    let largest = brief.first().map(|view| view.host().map(|usage| usage.peak.bands.total()));
    let sentence = largest.map(|peak| {
        let children = count(brief.len(), "short-lived child process", "short-lived child processes");
        let size = peak.map(|peak| format!(", none larger than {peak}")).unwrap_or_default();
        format!("Left out: {children} with no GPU memory{size}.")
    });
    (lasting, sentence)
}

/// Those to explain in depth: the ones named; or else any that ran out of memory, then the largest on a GPU.
pub fn in_depth<'a>(
    history: &History,
    ranked: &'a [ProcessView<'a>],
    pids: &[u32],
    most: usize,
) -> Vec<&'a ProcessView<'a>> {
    if !pids.is_empty() {
        return ranked.iter().filter(|view| pids.contains(&view.process.pid)).collect();
    }
    let failed = |view: &ProcessView| {
        view.past.exit.is_some_and(|(_, exit)| exit.oom_killed)
            || history.unsurvived(history.now).any(|refusal| refusal.process == view.id)
    };
    let ours = |view: &ProcessView| is_of_interest(history, view.process);
    let measured = ranked.iter().filter(|view| !view.usages.is_empty()).enumerate();
    let worth =
        measured.filter(|(rank, it)| *rank == 0 || failed(it) || (it.past.gpu_peak() > Bytes::ZERO && ours(it)));
    let mut chosen: Vec<_> = worth.map(|(_, view)| view).collect();
    chosen.sort_by_cached_key(|view| !failed(view));
    chosen.truncate(most);
    chosen
}

/// What needs attention in these processes. Failures are left out: a report gives those first, as its troubles.
pub fn leads(history: &History, scene: &Scene, job: &[ProcessView]) -> Vec<Lead> {
    let mut leads = findings::answer(history, scene, job.iter().map(|view| view.id), history.now);
    leads.retain(|lead| lead.finding.kind != Kind::FailedAllocation);
    leads
}

/// A series can have samples and no detail yet, as in a recording that was cut short. It then gets a detail made
/// from its sample, so that it does not show as 0.
fn usage_in(history: &History, series: Series, usage: &Usage, at: Time) -> Usage {
    let sample = || history.track(series)?.timeline.at(at);
    match (*usage.detail == Detail::default()).then(sample).flatten() {
        Some(sample) => Usage { detail: Arc::new(bare_detail(sample)), ..usage.clone() },
        None => usage.clone(),
    }
}

pub fn bare_detail(sample: Sample) -> Detail {
    let held = Band::ALL.into_iter().filter(|&band| band != Band::Unattributed && sample.bands.get(band) > Bytes::ZERO);
    let owners = held.map(|band| Owner { band, name: "not itemised".into(), bytes: sample.bands.get(band) });
    Detail { sample, owners: owners.collect(), ..Detail::default() }
}

/// Whether a report is about this process: in a run, the job's are; in a recording of a machine, all are.
pub fn is_of_interest(history: &History, process: &Process) -> bool {
    history.origin.job.is_none() || in_job(history, process)
}

/// Whether a run started it. Ancestors count too, since a static program belongs to the job but cannot be traced.
pub fn in_job(history: &History, process: &Process) -> bool {
    let Some(job) = &history.origin.job else { return false };
    let parent = |child: &&Process| {
        history.processes.values().map(|past| &past.process).find(|other| Some(other.pid) == child.parent)
    };
    std::iter::successors(Some(process), parent)
        .take(DEEPEST_TREE)
        .any(|member| member.of_job || member.traced || member.pid == job.pid)
}

impl<'a> ProcessView<'a> {
    fn new(id: ProcessId, past: &'a ProcessHistory, at: Time) -> Self {
        let at = past.exit.map_or(at, |(exited, _)| at.min(exited));
        Self { id, past, process: &past.process, usages: BTreeMap::new(), at }
    }

    pub fn series(&self, memory: Memory) -> Series {
        Series { process: self.id, memory }
    }

    pub fn host(&self) -> Option<&Usage> {
        self.usages.get(&Memory::Host)
    }

    pub fn gpus(&self) -> impl Iterator<Item = (u32, &Usage)> {
        self.usages.iter().filter_map(|(memory, usage)| match memory {
            Memory::Gpu(device) => Some((*device, usage)),
            Memory::Host => None,
        })
    }

    /// The GPU memory that it has given up, if it is parked.
    pub fn parked(&self) -> Option<Bytes> {
        Some(self.host()?.detail.parked).filter(|&bytes| bytes > Bytes::ZERO)
    }

    /// Devices that list it and give no figure.
    pub fn unmeasured(&self) -> impl Iterator<Item = u32> {
        self.process.unmeasured.iter().copied().filter(|&device| !self.usages.contains_key(&Memory::Gpu(device)))
    }

    /// Every GPU that it is on, with a figure or without.
    pub fn devices(&self) -> impl Iterator<Item = u32> {
        self.gpus().map(|(device, _)| device).chain(self.unmeasured())
    }

    /// Who holds its part of this memory, if it has been inspected.
    pub fn holders(&self, memory: Memory) -> Option<Holders<'_>> {
        Holders::of(self.past, &self.usages.get(&memory)?.detail, self.at)
    }

    /// The usage of this memory, for reading its peaks. `None` where those are not known.
    pub fn peaks(&self, memory: Memory) -> Option<&Usage> {
        self.usages.get(&memory).filter(|_| !self.process.peaks_unknown)
    }

    /// What the peak of this memory was made of, if that was kept.
    pub fn peak_detail(&self, memory: Memory) -> Option<&Detail> {
        let usage = self.peaks(memory)?;
        let kept = self.past.tracks.get(&memory).and_then(|track| track.peak_detail.as_deref());
        kept.into_iter().chain([&*usage.detail]).find(|detail| detail.sample.bands == usage.peak.bands)
    }

    /// The make-up that says most of what it needed, and when that was: the peak in use if that was kept.
    pub fn fullest(&self, memory: Memory) -> Option<(&Detail, &'static str)> {
        let usage = self.usages.get(&memory)?;
        let in_use = self
            .peaks(memory)
            .and_then(Usage::peak_in_use)
            .and_then(|peak| usage.make_up_of(peak))
            .map(|it| (it, "at the peak in use"));
        in_use.or(self.peak_detail(memory).map(|it| (it, "at the peak"))).or(Some((&usage.detail, "at the end")))
    }

    /// How many steps it has finished, and what batch would fit.
    pub fn steps(&self, history: &History, scene: &Scene, memory: Memory) -> Option<String> {
        findings::steps::sentence(history, scene, self.series(memory), self.at)
    }

    /// Its findings, less those that the report has led with.
    pub fn notes(&self, history: &History, scene: &Scene, leads: &[Lead]) -> Vec<Finding> {
        let has_led = |finding: &Finding| {
            let is_it =
                |it: &Lead| (it.process, it.finding.kind, it.finding.memory) == (self.id, finding.kind, finding.memory);
            finding.kind == Kind::FailedAllocation || leads.iter().any(is_it)
        };
        self.findings(history, scene).into_iter().filter(|finding| !has_led(finding)).collect()
    }

    pub fn findings(&self, history: &History, scene: &Scene) -> Vec<Finding> {
        findings::of(history, scene, self.id, self.at)
    }
}
