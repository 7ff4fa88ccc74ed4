//! The history's present in Prometheus's text format.

use std::{collections::BTreeMap, fmt::Write};

use super::{
    json::memory_name,
    layout::shorten,
    view::{ProcessView, everyone},
};
use crate::{
    history::{DeviceHistory, History, PeakInUse, ProcessHistory},
    model::{
        bands::Band,
        masking::program_and_script,
        record::{Memory, Process},
        text::file_name,
        units::{Bytes, Time},
    },
};

const LONGEST_LABEL: usize = 128;

type Labels = Vec<(&'static str, String)>;

/// Gauges by name, each with its help and its series. A series that is set twice, as under a reused PID, keeps the higher.
#[derive(Default)]
struct Gauges(BTreeMap<String, (&'static str, BTreeMap<String, f64>)>);

impl Gauges {
    fn set(&mut self, name: &str, help: &'static str, labels: &[(&str, String)], value: f64) {
        let quoted = |value: &str| shorten(value, LONGEST_LABEL).replace('\\', "\\\\").replace('"', "\\\"");
        let given = labels.iter().filter(|(_, value)| !value.is_empty());
        let labels: Vec<_> = given.map(|(label, value)| format!("{label}=\"{}\"", quoted(value))).collect();
        let series = &mut self.0.entry(format!("vramscope_{name}")).or_insert((help, BTreeMap::new())).1;
        series.entry(labels.join(",")).and_modify(|old| *old = old.max(value)).or_insert(value);
    }

    /// A figure that the driver did not give has no series.
    fn set_bytes(&mut self, name: &str, help: &'static str, labels: &[(&str, String)], bytes: Option<Bytes>) {
        if let Some(bytes) = bytes {
            self.set(&format!("{name}_bytes"), help, labels, bytes.0 as f64);
        }
    }

    fn text(self) -> String {
        let mut text = String::new();
        for (name, (help, series)) in self.0 {
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} gauge");
            for (labels, value) in series {
                let _ = writeln!(text, "{name}{{{labels}}} {value}");
            }
        }
        text
    }
}

/// Recent peaks run from `since`. A process that exited after it keeps only its peaks, so that its last spike is seen.
pub fn metrics(history: &History, since: Time) -> String {
    let mut gauges = Gauges::default();
    gauges.set("build_info", "The version of vramscope.", &[("version", history.origin.version.clone())], 1.0);
    for topic in history.notices.keys() {
        gauges.set("notice_info", "Something that vramscope cannot see.", &[("topic", topic.clone())], 1.0);
    }
    for known in history.devices.values() {
        device(&mut gauges, history, known, since);
    }
    for past in history.processes.values().filter(|past| past.alive_at(since)) {
        peaks(&mut gauges, history, past, since);
    }
    let scene = history.scene_now();
    for view in everyone(history, &scene).iter().filter(|view| view.past.exit.is_none()) {
        present(&mut gauges, history, view);
        for finding in view.findings(history, &scene) {
            let mut labels = series_labels(history, view.process, finding.memory);
            let about = [
                ("kind", finding.kind.name()),
                ("level", finding.level.name()),
                ("memory", memory_name(finding.memory)),
            ];
            labels.extend(about.map(|(label, value)| (label, value.to_owned())));
            gauges.set_bytes("finding", "The bytes that a finding is about.", &labels, Some(finding.bytes));
        }
    }
    gauges.text()
}

fn device(gauges: &mut Gauges, history: &History, known: &DeviceHistory, since: Time) {
    let DeviceHistory { device, load, used, .. } = known;
    let labels = memory_labels(history, Memory::Gpu(device.index));
    let described = [&labels[..], &[("name", device.name.clone()), ("driver", device.driver.clone())]].concat();
    gauges.set("gpu_info", "A GPU's model and driver.", &described, 1.0);
    gauges.set("gpu_up", "Whether the GPU can be read.", &labels, u8::from(device.problem.is_none()).into());
    if device.problem.is_some() {
        return;
    }
    for (name, help, bytes) in [
        ("gpu_memory_capacity", "All of the GPU's memory.", device.total),
        ("gpu_memory_reserved", "Memory that the driver keeps for itself.", load.reserved),
        ("gpu_memory_used", "Memory in use.", load.used),
        ("gpu_memory_unlisted", "Memory in use by no visible process.", load.unlisted),
        (
            "gpu_memory_recent_peak",
            "The most memory in use lately, and since the last scrape.",
            used.highest_since(since),
        ),
    ] {
        gauges.set_bytes(name, help, &labels, bytes);
    }
    if let Some(busy) = load.busy {
        gauges.set(
            "gpu_busy_ratio",
            "The part of the time that a kernel was running.",
            &labels,
            f64::from(busy) / 100.0,
        );
    }
}

fn peaks(gauges: &mut Gauges, history: &History, past: &ProcessHistory, since: Time) {
    for (&memory, track) in &past.tracks {
        let (labels, prefix) = (series_labels(history, &past.process, memory), prefix(memory));
        let (peak, recent) = (track.peak_total(), track.timeline.highest_since(since));
        gauges.set_bytes(
            &format!("{prefix}_peak"),
            "The most that the process has been seen to hold.",
            &labels,
            Some(peak),
        );
        let help = "The most that the process held lately, and since the last scrape.";
        gauges.set_bytes(&format!("{prefix}_recent_peak"), help, &labels, recent);
        let help = "The most that the process has been seen to have in use: its total less cached.";
        gauges.set_bytes(
            &format!("{prefix}_peak_in_use"),
            help,
            &labels,
            track.now().peak_in_use().map(PeakInUse::bytes),
        );
        let recent = track.timeline.span(since, Time::MAX).and_then(|span| span.peak_in_use());
        let help = "The most that the process had in use lately, and since the last scrape.";
        gauges.set_bytes(&format!("{prefix}_recent_peak_in_use"), help, &labels, recent);
    }
}

fn present(gauges: &mut Gauges, history: &History, view: &ProcessView) {
    let process = view.process;
    let labels = series_labels(history, process, Memory::Host);
    let described = [&labels[..], &[("program", program(process)), ("traced", process.traced.to_string())]].concat();
    gauges.set("process_info", "What a process runs, and whether it is traced.", &described, 1.0);
    gauges.set_bytes(
        "process_host_memory_limit",
        "The memory limit of the process's cgroup.",
        &labels,
        process.host_limit,
    );
    for (&memory, track) in &view.past.tracks {
        let Some(sample) = track.timeline.last() else { continue };
        let (labels, prefix) = (series_labels(history, process, memory), prefix(memory));
        for band in Band::ALL {
            let labels = [&labels[..], &[("band", band.name().to_owned())]].concat();
            let help = "What the process holds, by band. The bands add up to its total.";
            gauges.set_bytes(&prefix, help, &labels, Some(sample.bands.get(band)));
            if sample.estimated.contains(band) {
                gauges.set(&format!("{prefix}_estimated"), "1 for each band that is an estimate.", &labels, 1.0);
            }
        }
    }
}

fn prefix(memory: Memory) -> String {
    format!("process_{}_memory", memory_name(memory))
}

fn memory_labels(history: &History, memory: Memory) -> Labels {
    let Memory::Gpu(index) = memory else { return Vec::new() };
    let uuid = history.devices.get(&index).map(|known| known.device.uuid.clone());
    vec![("gpu", index.to_string()), ("gpu_uuid", uuid.unwrap_or_default())]
}

fn series_labels(history: &History, process: &Process, memory: Memory) -> Labels {
    let mut labels = vec![
        ("pid", process.pid.to_string()),
        ("user", process.user.clone()),
        ("container", process.container.clone().unwrap_or_default()),
        ("pod", process.pod.as_ref().map(|pod| pod.name.clone()).unwrap_or_default()),
        ("namespace", process.pod.as_ref().and_then(|pod| pod.namespace.clone()).unwrap_or_default()),
        ("slurm_job", process.slurm_job.clone().unwrap_or_default()),
        ("rank", process.rank.map(|rank| rank.to_string()).unwrap_or_default()),
    ];
    labels.extend(memory_labels(history, memory));
    labels
}

/// Even the job's own processes have no arguments here, and no folders: anyone who can connect reads this.
fn program(process: &Process) -> String {
    program_and_script(&process.command).split(' ').map(file_name).collect::<Vec<_>>().join(" ")
}
