//! The JSON of `--once` and `report`. Scripts rely on it: a key may be added, but never renamed or removed.

use serde::Serialize;
use serde_json::Value;

use super::{
    json_out::{Joined, Keys, Lazy, object},
    together::host_together,
    view::{self, ProcessView},
    words::utc,
};
use crate::{
    findings::{Finding, Fit, steps},
    history::{DeviceHistory, History, Label, PeakInUse, Refusal, Scene, Usage},
    model::{
        bands::{Band, BandSet, Bands},
        breakdown::{BREAKDOWNS, Breakdown, Part, REFERENCES},
        record::{CutShort, Detail, Memory, Place, Sample, Series, StepRun},
        units::Time,
    },
};

pub const SCHEMA: u32 = 1;

/// `scene` gives the top-level `processes`.
pub fn json<'a>(history: &'a History, scene: &'a Scene) -> impl Serialize + 'a {
    let origin = &history.origin;
    let processes = move |views: Vec<ProcessView<'a>>, scene: &Scene| {
        views.iter().map(|view| process(view, history, scene)).collect::<Vec<_>>()
    };
    object! {
        schema: SCHEMA,
        host: &origin.host,
        started: (origin.snapshot.is_none() || origin.started > Time::ZERO).then(|| utc(origin.started, "%Y-%m-%dT%H:%M:%SZ")),
        duration: history.now.as_seconds(),
        complete: history.ended,
        job: origin.job.as_ref().map(|job| object! { pid: job.pid, command: &job.command }),
        snapshot: &origin.snapshot,
        devices: history.devices.values().map(|known| device(history, known)).collect::<Vec<_>>(),
        processes: processes(view::everyone(history, scene), scene),
        host_together: host_together(history).map(|sum| object! {
            time: sum.time.as_seconds(),
            processes: sum.processes,
            pss: sum.pss,
        }),
        marks: Lazy(move || history.marks.iter().map(move |mark| object! {
            name: &mark.name,
            time: mark.time.as_seconds(),
            processes: processes(view::views(history, &mark.scene, mark.time), &mark.scene),
        })),
        failures: Lazy(move || history.failures.iter().map(move |refusal| failure(history, refusal))),
        events: Lazy(move || history.labels.iter().map(move |label| event(history, label))),
        notices: history.notices.values().collect::<Vec<_>>(),
    }
}

pub fn event<'a>(history: &'a History, label: &'a Label) -> impl Serialize + 'a {
    object! {
        time: label.time.as_seconds(),
        node: &history.origin.host,
        pid: history.processes.get(&label.series.process).map(|past| past.process.pid),
        memory: memory_name(label.series.memory),
        device: device_of(label.series.memory),
        text: &label.text,
    }
}

pub fn device<'a>(
    history: &'a History,
    DeviceHistory { device, load, used, .. }: &'a DeviceHistory,
) -> impl Serialize + 'a {
    object! {
        node: &history.origin.host,
        index: device.index,
        uuid: &device.uuid,
        name: &device.name,
        driver: &device.driver,
        total: device.total,
        shares_host_memory: device.shares_host_memory,
        reserved: load.reserved,
        used: load.used,
        unlisted: load.unlisted,
        peak_used: used.highest_since(Time::ZERO),
        busy: load.busy,
        problem: &device.problem,
    }
}

pub fn process<'a>(view: &ProcessView<'a>, history: &History, scene: &Scene) -> impl Serialize + use<'a> {
    let (process, findings) = (view.process, view.findings(history, scene));
    let fit = |memory| steps::fit(history, scene, Series { process: view.id, memory }, view.at);
    let usage = |memory| usage(view, memory, fit(memory).as_ref());
    let exit = view.past.exit.filter(|&(time, _)| time <= view.at);
    object! {
        node: history.origin.host.clone(),
        pid: process.known_pid(),
        parent: process.parent,
        user: &process.user,
        command: &process.command,
        notebook: &process.notebook,
        container: &process.container,
        pod: &process.pod,
        slurm_job: &process.slurm_job,
        rank: process.rank,
        communicators: process.communicators,
        traced: process.traced,
        parked: view.parked(),
        exit: exit.map(|(time, exit)| object! { time: time.as_seconds(), status: exit.status, oom_killed: exit.oom_killed }),
        gpu: view.devices().map(|device| usage(Memory::Gpu(device))).collect::<Vec<_>>(),
        host: usage(Memory::Host),
        host_limit: process.host_limit,
        findings: findings.iter().map(finding).collect::<Vec<_>>(),
    }
}

/// Where there is no figure, the keys are all there and the figures null.
fn usage(view: &ProcessView, memory: Memory, fit: Option<&Fit>) -> impl Serialize + use<> {
    let (usage, peaks) = (view.usages.get(&memory), view.peaks(memory));
    let detail = usage.map(|usage| &*usage.detail);
    let in_use = |it: &PeakInUse| Joined(peak(it.sample), made_of(usage.and_then(|usage| usage.make_up_of(it))));
    let holders = view.holders(memory);
    let none = Detail::default();
    let breakdowns = BREAKDOWNS.iter().map(|breakdown| {
        let mut parts = parts(breakdown, detail.unwrap_or(&none));
        // What frees an entry depends on the moment and on the other entries, so it is not a field of the part.
        if let Some(holders) = holders.as_ref().filter(|_| breakdown.key == REFERENCES.key) {
            for (part, holder) in parts.iter_mut().flatten().zip(&holders.entries) {
                part.0.push(("remedy", holder.remedy.clone().into()));
            }
        }
        (breakdown.key, parts)
    });
    let inspection = detail.and_then(|detail| detail.references.as_ref()).map(|references| {
        object! {
            time: references.time.as_seconds(),
            ran_on: references.ran_on,
            cut_short: references.cut_short.map(|why| if why == CutShort::Deadline { "deadline" } else { "memory-cap" }),
        }
    });
    let is_unknown = |band: &Band| detail.is_some_and(|it| view.process.is_unknown(*band, &it.sample, detail));
    let figures = object! {
        device: device_of(memory),
        ordinal: detail.and_then(|detail| detail.ordinal),
        total: detail.map(|detail| detail.sample.bands.total()),
        bands: detail.map(|detail| bands(detail.sample.bands)),
        estimated: estimated(detail.map(|detail| detail.sample.estimated).unwrap_or_default()),
        unknown: Band::ALL.into_iter().filter(is_unknown).collect::<Vec<_>>(),
    };
    let steps = view.past.tracks.get(&memory).map(|track| track.steps.runs_until(view.at));
    let rest = object! {
        inspection: inspection,
        steps: detail.and_then(|detail| Some(detail.steps.as_ref()?.finished)),
        step_history: steps.filter(|runs| !runs.is_empty()).map(|runs| runs.iter().map(step_run).collect::<Vec<_>>()),
        fit: fit.map(|fit| object! {
            limit: fit.limit.bytes,
            capped: fit.limit.is_cap,
            factor: fit.factor,
            tightest: device_of(fit.tightest),
            at: Fit::FACTORS.map(|factor| object! { factor: factor, in_use: fit.in_use(factor) }),
        }),
        peak: peaks.map(|usage| Joined(peak(usage.peak), made_of(view.peak_detail(memory)))),
        peak_since_mark: peaks.map(|usage| peak(usage.peak_since_mark)),
        // Scripts expect a figure here even where it is not known what was cached. It is then the peak total.
        peak_in_use: peaks.map(|usage| usage.peak_in_use().map_or(usage.peak.bands.total(), PeakInUse::bytes)),
        at_peak_in_use: peaks.and_then(Usage::peak_in_use).map(in_use),
        peak_in_use_since_mark: peaks.and_then(Usage::peak_in_use_since_mark).map(PeakInUse::bytes),
        at_peak_in_use_since_mark: peaks.and_then(Usage::peak_in_use_since_mark).map(in_use),
        pss: detail.and_then(|detail| detail.pss),
        private: detail.and_then(|detail| detail.private),
        pss_estimated: detail.filter(|detail| detail.pss.is_some()).map(|detail| detail.pss_estimated),
        high_water: detail.and_then(|detail| detail.high_water),
    };
    Joined(Joined(figures, Keys(breakdowns.collect())), rest)
}

fn step_run(run: &StepRun) -> impl Serialize + use<> {
    object! {
        first: run.first,
        last: run.last,
        kind: run.kind,
        floor: run.floor,
        peak_in_use: run.peak_in_use,
        input: run.input.clone(),
        count: run.count,
        first_floor: run.first_floor,
        host_floor: run.host_floor,
        start: run.start.as_seconds(),
        end: run.end.as_seconds(),
    }
}

/// The breakdowns of a peak, each null if its make-up was not kept.
fn made_of(detail: Option<&Detail>) -> impl Serialize + use<> {
    let in_peaks = BREAKDOWNS.iter().filter(|breakdown| breakdown.in_peaks);
    Keys(in_peaks.map(|breakdown| (breakdown.key, detail.and_then(|it| parts(breakdown, it)))).collect())
}

fn peak(sample: Sample) -> impl Serialize {
    object! {
        total: sample.bands.total(),
        time: sample.time.as_seconds(),
        bands: bands(sample.bands),
        estimated: estimated(sample.estimated),
    }
}

pub fn by_band<T: Serialize>(values: [T; 6]) -> impl Serialize {
    let [context, libraries, model, workspace, cached, unattributed] = values;
    object! {
        context: context,
        libraries: libraries,
        model: model,
        workspace: workspace,
        cached: cached,
        unattributed: unattributed,
    }
}

fn bands(bands: Bands) -> impl Serialize {
    by_band(Band::ALL.map(|band| bands.get(band)))
}

pub fn estimated(set: BandSet) -> Vec<Band> {
    set.iter().collect()
}

fn parts(breakdown: &Breakdown, detail: &Detail) -> Option<Vec<Keys<Value>>> {
    let fields = |part: &dyn Part| [part.identity(), vec![("bytes", part.bytes().0.into())], part.description()];
    Some(
        (breakdown.parts)(detail)?.into_iter().map(|part| Keys(fields(part).into_iter().flatten().collect())).collect(),
    )
}

fn place(place: &Place) -> impl Serialize + use<> {
    object! { file: place.file.clone(), line: place.line, function: place.function.clone() }
}

fn finding(finding: &Finding) -> impl Serialize + use<> {
    object! {
        kind: finding.kind.name(),
        level: finding.level.name(),
        memory: memory_name(finding.memory),
        device: device_of(finding.memory),
        bytes: finding.bytes,
        estimated: finding.estimated,
        text: finding.text.clone(),
        remedy: finding.remedy.clone(),
        needs_attention: finding.needs_attention,
    }
}

pub fn failure<'a>(history: &'a History, refusal: &'a Refusal) -> impl Serialize + 'a {
    let Refusal { time, process, failure, scene, load, retried } = refusal;
    let holder = |view: ProcessView<'a>| {
        let sample = view.usages.get(&failure.memory)?.detail.sample;
        Some(object! {
            pid: view.process.known_pid(),
            command: &view.process.command,
            total: sample.bands.total(),
            bands: bands(sample.bands),
            estimated: estimated(sample.estimated),
        })
    };
    object! {
        time: time.as_seconds(),
        node: &history.origin.host,
        rank: history.processes.get(process).and_then(|past| past.process.rank),
        pid: history.processes.get(process).and_then(|past| past.process.known_pid()),
        memory: memory_name(failure.memory),
        device: device_of(failure.memory),
        asked: failure.asked,
        by: &failure.by,
        place: failure.place.as_ref().map(place),
        operation: &failure.operation,
        step: failure.step.as_ref().map(|step| step.number),
        phase: failure.step.as_ref().map(|step| step.phase),
        module: failure.step.as_ref().and_then(|step| step.module.as_ref()),
        retried: retried.map(Time::as_seconds),
        used: load.and_then(|load| load.used),
        unlisted: load.and_then(|load| load.unlisted),
        free: failure.device_free,
        holders: view::views(history, scene, *time).into_iter().filter_map(holder).collect::<Vec<_>>(),
    }
}

pub fn memory_name(memory: Memory) -> &'static str {
    if memory == Memory::Host { "host" } else { "gpu" }
}

pub fn device_of(memory: Memory) -> Option<u32> {
    if let Memory::Gpu(device) = memory { Some(device) } else { None }
}
