//! Many histories in the JSON of one: their lists are joined, and each entry has its `node`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::Overview;
use crate::{
    history::{History, Scene},
    model::units::Time,
    report::{
        json::{self, SCHEMA},
        json_out::object,
        view::{self, ProcessView},
        words::utc,
    },
};

type Entries = Vec<Box<RawValue>>;

/// One history's entries, as text, which takes a fraction of the history's memory.
#[derive(Default)]
pub struct JsonPart {
    devices: Vec<(u32, Box<RawValue>)>,
    processes: Entries,
    marks: Vec<(String, Time, Entries)>,
    failures: Entries,
    events: Entries,
    notices: Vec<String>,
}

impl JsonPart {
    /// A task's neighbours are left out, since they are mostly the other tasks.
    pub fn of(history: &History, scene: &Scene) -> Self {
        let processes = |views: Vec<ProcessView>, scene: &Scene| {
            let ours = views.iter().filter(|view| view::is_of_interest(history, view.process));
            entries(ours.map(|view| json::process(view, history, scene)))
        };
        let devices = history.devices.values().map(|device| json::device(history, device));
        let at_marks = history.marks.iter().map(|mark| {
            (mark.name.clone(), mark.time, processes(view::views(history, &mark.scene, mark.time), &mark.scene))
        });
        Self {
            devices: history.devices.keys().copied().zip(entries(devices)).collect(),
            processes: processes(view::everyone(history, scene), scene),
            marks: at_marks.collect(),
            failures: entries(history.failures.iter().map(|refusal| json::failure(history, refusal))),
            events: entries(history.labels.iter().map(|label| json::event(history, label))),
            notices: history.notices.values().map(|text| format!("{}: {text}", history.origin.host)).collect(),
        }
    }
}

fn entries(values: impl Iterator<Item = impl Serialize>) -> Entries {
    values.flat_map(|value| to_raw_value(&value)).collect()
}

/// `parts` are in the order of the cluster's outlines. Times count from the start of each entry's own recording.
pub fn cluster_json<'a>(Overview { cluster, gaps }: &'a Overview, parts: &'a [JsonPart]) -> impl Serialize + 'a {
    let (mut seen, mut devices) = (BTreeSet::new(), Vec::new());
    // A mark's second time in one task goes with its second time in the others.
    let (mut marks, mut places) = (Vec::<(&str, Time, Vec<&RawValue>)>::new(), BTreeMap::new());
    for (outline, part) in cluster.outlines.iter().zip(parts) {
        devices.extend(part.devices.iter().filter(|(index, _)| seen.insert((&outline.node, index))).map(|(_, it)| it));
        let mut counts = BTreeMap::<&str, usize>::new();
        for (name, time, processes) in &part.marks {
            let count = *counts.entry(name).and_modify(|count| *count += 1).or_default();
            let place = *places.entry((name, count)).or_insert_with(|| {
                marks.push((name, *time, Vec::new()));
                marks.len() - 1
            });
            marks[place].2.extend(processes.iter().map(|process| &**process));
        }
    }
    let mut by_failure: Vec<_> = cluster.failures().into_iter().map(|(source, _)| source).collect();
    by_failure.extend((0..parts.len()).filter(|&source| cluster.outlines[source].failure.is_none()));
    let first = cluster.outlines.iter().find(|it| !it.origin.host.is_empty()).map(|it| &it.origin);
    let notices: BTreeSet<_> = parts.iter().flat_map(|part| &part.notices).collect();
    object! {
        schema: SCHEMA,
        host: first.map_or("", |origin| &origin.host),
        started: first.map(|origin| utc(origin.started, "%Y-%m-%dT%H:%M:%SZ")),
        duration: cluster.outlines.iter().map(|it| it.length).max().unwrap_or_default().as_seconds(),
        complete: gaps.is_empty(),
        job: first.and_then(|origin| origin.job.as_ref()).map(|job| object! { pid: job.pid, command: &job.command }),
        snapshot: first.and_then(|origin| origin.snapshot.as_ref()),
        answer: cluster.headline().join(" "),
        nodes: (cluster.outlines.iter()).map(|it| object! {
            name: &it.node,
            node: &it.origin.host,
            task: it.origin.job.as_ref().and_then(|job| Some(job.task?.rank)),
            problem: &it.problem,
        }).collect::<Vec<_>>(),
        devices: devices,
        processes: parts.iter().flat_map(|part| &part.processes).collect::<Vec<_>>(),
        host_together: (),
        marks: (marks.into_iter())
            .map(|(name, time, processes)| object! { name: name, time: time.as_seconds(), processes: processes })
            .collect::<Vec<_>>(),
        failures: by_failure.into_iter().flat_map(|source| &parts[source].failures).collect::<Vec<_>>(),
        events: parts.iter().flat_map(|part| &part.events).collect::<Vec<_>>(),
        notices: gaps.iter().chain(notices).collect::<Vec<_>>(),
    }
}
