//! The tables of a report, for text and for the web page alike.

use std::cmp::Reverse;

use super::{
    layout::Table,
    together,
    view::{ProcessView, views},
    words::{self, figure, or_absent},
};
use crate::{
    history::{History, Mark, Usage, change::with_inner_frames},
    model::{
        bands::Band,
        breakdown::{BREAKDOWNS, Pairing},
        record::Memory,
        units::{Bytes, Time},
    },
};

/// How many rows a list may have.
#[derive(Clone, Copy)]
pub struct RowLimits {
    pub under_a_band: usize,
    pub in_a_section: usize,
    pub modules: usize,
    pub marks: usize,
}

pub fn devices(history: &History) -> Vec<String> {
    let sentences = history.devices.values().filter(|_| history.origin.snapshot.is_none()).map(|known| {
        let device = &known.device;
        let peak = known.used.highest_since(Time::ZERO);
        let state = device.problem.clone().unwrap_or_else(|| match (peak, device.total) {
            (Some(peak), Some(total)) => format!("at most {peak} of {total} used"),
            (Some(peak), None) => format!("at most {peak} used"),
            (None, _) => "the driver gives no figure for its use".into(),
        });
        format!("GPU {}: {}, driver {}; {state}", device.index, device.name, device.driver)
    });
    sentences.collect()
}

/// A row for each process on each GPU, with one for workers that are alike. Also gives how many are past the first `most`.
pub fn processes(views: &[ProcessView], most: usize) -> (Table, usize) {
    let groups = together::folded(views);
    let mut table = Table::new(&["PID", "GPU", "peak", "in use", "at end", "host peak", "at end", "<command"]);
    let figures = |usage: Option<&Usage>| {
        [usage.map(|usage| usage.peak.bands.total()), usage.map(|usage| usage.detail.sample.bands.total())]
            .map(or_absent)
    };
    let on_gpu = |usage: Option<&Usage>| {
        let [peak, end] = figures(usage);
        [peak, usage.and_then(Usage::peak_in_use).map_or_else(|| or_absent(None), ToString::to_string), end]
    };
    for group in groups.iter().take(most) {
        let (view, others) = (group[0], together::others(group));
        let cells = |(device, usage): (u32, &Usage)| {
            let ([peak, in_use, _], [_, end]) = (on_gpu(view.peaks(Memory::Gpu(device))), figures(Some(usage)));
            (device.to_string(), [peak, in_use, end])
        };
        let mut gpus: Vec<_> = view.gpus().map(cells).collect();
        gpus.extend(view.unmeasured().map(|device| (device.to_string(), on_gpu(None))));
        if gpus.is_empty() {
            gpus.push(("-".into(), ["-"; 3].map(String::from)));
        }
        for (index, (device, gpu)) in gpus.into_iter().enumerate() {
            let rank = view.process.rank.map(|rank| format!("[rank {rank}] ")).unwrap_or_default();
            let rest = figures(view.host())
                .into_iter()
                .chain([format!("{rank}{others}{}", words::brief(view.process.title()))]);
            table.add(
                [view.process.known_pid().map_or("-".into(), |pid| pid.to_string()), device]
                    .into_iter()
                    .chain(gpu)
                    .chain(rest.filter(|_| index == 0)),
            );
        }
    }
    (table, groups.iter().skip(most).map(Vec::len).sum())
}

/// `GPU 0: peak 4.0 GiB at 12.3 s, peak in use 3.1 GiB; 730 MiB held at the end`
pub fn headline(view: &ProcessView, memory: Memory, usage: &Usage) -> String {
    let (peak, held, name) = (usage.peak.bands.total(), usage.detail.sample.bands.total(), view.past.name_of(memory));
    let last = view.past.tracks.get(&memory).and_then(|track| track.timeline.last());
    let released = last.filter(|last| last.bands.total() == Bytes::ZERO && last.time + Time::seconds(1) < view.at);
    let end = match released {
        Some(last) if held == Bytes::ZERO => format!("all was released by {}", last.time),
        Some(last) => format!("the last {held} was released at {}", last.time),
        None => format!("{held} held at the end"),
    };
    if view.process.peaks_unknown {
        let in_use = usage.detail.sample.bands.in_use();
        return format!("{name}: peak not known; {held} held at the dump, {in_use} of it in use");
    }
    let in_use = match (usage.separate_peak_in_use(), usage.peak_in_use()) {
        (Some(in_use), _) => format!(", peak in use {in_use} at {}", in_use.sample.time),
        (None, Some(in_use)) if in_use.bytes().to_string() != peak.to_string() => format!(", peak in use {in_use}"),
        (None, Some(_)) if memory != Memory::Host => ", all in use".into(),
        _ => String::new(),
    };
    format!("{name}: peak {peak} at {}{in_use}; {end}", usage.peak.time)
}

/// A sentence if the kernel's high-water mark of RSS shows a spike that fell between two samples.
pub fn high_water(usage: &Usage) -> Option<String> {
    let peak = usage.peak.bands.total();
    let seen = usage.detail.at_exit.map_or(peak, |at_exit| peak.max(at_exit + Bytes(at_exit.0 / 30)));
    let mark = usage.detail.high_water.filter(|&mark| mark > noticeably_over(seen))?;
    Some(format!("The kernel's high-water mark is {mark}: RSS was that high at a moment that was not sampled."))
}

/// A sentence if Python's exit went above the peak.
pub fn rise_at_exit(usage: &Usage) -> Option<String> {
    let peak = usage.peak.bands.total();
    let rise =
        usage.detail.at_exit.filter(|&rise| rise > noticeably_over(peak) && rise.to_string() != peak.to_string())?;
    Some(format!("Python's exit read libraries' pages, which took RSS to {rise}. That is not counted as the peak."))
}

fn noticeably_over(size: Bytes) -> Bytes {
    size + Bytes(size.0 / 50).max(Bytes::mib(4))
}

/// A table of the bands with the parts listed under them, then one for each other breakdown that peaks have.
/// Each gives the figures at the peak, at the peak in use if that was another moment, and at the end.
pub fn make_up(view: &ProcessView, memory: Memory, usage: &Usage, limits: RowLimits) -> Vec<Table> {
    let in_use = usage.separate_peak_in_use();
    let sides = [view.peak_detail(memory), in_use.and_then(|peak| usage.make_up_of(peak)), Some(&*usage.detail)];
    let samples = [&usage.peak, in_use.map_or(&usage.peak, |peak| &peak.sample), &usage.detail.sample];
    let shown: &[usize] = match in_use {
        _ if view.process.peaks_unknown => &[2],
        Some(_) => &[0, 1, 2],
        None => &[0, 2],
    };
    let table = |name: &str| {
        let headings = shown.iter().map(|&side| ["at peak", "at peak in use", "at end"][side]);
        Table::new(&[format!("<{name}").as_str()].into_iter().chain(headings).collect::<Vec<_>>())
    };
    let row = |name: String, sizes: [Option<Bytes>; 3], estimated: [bool; 3]| {
        let cell = move |&side: &usize| sizes[side].map_or_else(|| or_absent(None), |it| figure(it, estimated[side]));
        [name].into_iter().chain(shown.iter().map(cell))
    };
    let (mut under_bands, mut sections) = (Vec::new(), Vec::new());
    for breakdown in BREAKDOWNS.iter().filter(|breakdown| breakdown.in_peaks && breakdown.is_flat()) {
        let parts = with_inner_frames(breakdown, sides, Pairing::AcrossRuns);
        let Some(section) = &breakdown.section else {
            under_bands.extend(parts);
            continue;
        };
        let mut table = table(section.column(memory));
        for paired in parts.into_iter().take(limits.in_a_section) {
            let (name, aside) = (paired.name(), paired.part.aside());
            let name = if aside.is_empty() { name } else { format!("{name} in {aside}") };
            table.add(row(name, paired.sizes, paired.estimated)).source = paired.part.source().map(String::from);
        }
        sections.push(table);
    }

    let mut bands = table("band");
    for band in Band::ALL {
        let estimated = samples.map(|sample| sample.estimated.contains(band));
        let sizes =
            samples.map(|it| (!view.process.is_unknown(band, it, Some(&usage.detail))).then(|| it.bands.get(band)));
        bands.add(row(band.name().into(), sizes, estimated)).band = Some(band);
        let parts: Vec<_> = under_bands.iter().filter(|paired| paired.part.band() == Some(band)).collect();
        let (named, rest) =
            parts.split_at(if parts.len() > limits.under_a_band { limits.under_a_band - 1 } else { parts.len() });
        for paired in named {
            bands.add(row(paired.part.name(), paired.sizes, estimated)).minor = true;
        }
        if !rest.is_empty() {
            let sizes = [0, 1, 2].map(|side| rest.iter().map(|paired| paired.sizes[side]).sum());
            bands.add(row(format!("{} others", rest.len()), sizes, estimated)).minor = true;
        }
    }
    [bands].into_iter().chain(sections).collect()
}

pub const ABOUT_MARKS: &str = "A mark's peaks are of the stretch that it ends. In use is the total less cached.";

/// The character that stands for a mark on a chart's axis.
pub fn mark_flag(history: &History, index: usize) -> char {
    char::from_digit(index as u32 + 1, 36).filter(|_| history.marks.len() < 36).unwrap_or('|')
}

/// What a process held at each mark, and the peaks of the stretch that the mark ends. GPU figures are of `gpu`.
pub fn marks(history: &History, view: &ProcessView, gpu: Option<Memory>, limits: RowLimits) -> Table {
    let headings: &[_] = match gpu {
        Some(_) => &["", "<mark", "time", "GPU held", "peak", "peak in use", "host held", "peak"],
        None => &["", "<mark", "time", "host held", "peak", "peak in use"],
    };
    let memories = || gpu.into_iter().chain([Memory::Host]);
    let is_in = |mark: &Mark| memories().any(|memory| mark.scene.contains_key(&view.series(memory)));
    let marks: Vec<_> = history.marks.iter().enumerate().filter(|(_, mark)| is_in(mark)).collect();
    let left_out = if marks.len() > limits.marks { limits.marks / 2..marks.len() - limits.marks / 2 } else { 0..0 };
    let mut table = Table::new(headings);
    for (position, (index, mark)) in marks.into_iter().enumerate() {
        if left_out.contains(&position) {
            if position == left_out.start {
                table.add([String::new(), format!("({} more)", left_out.len())]);
            }
            continue;
        }
        let then = views(history, &mark.scene, mark.time).into_iter().find(|then| then.id == view.id);
        let figures = memories().flat_map(|memory| {
            let usage = then.as_ref().and_then(|then| then.usages.get(&memory));
            let cells = usage.map_or_else(
                || ["-"; 3].map(String::from),
                |usage| {
                    [
                        usage.detail.sample.bands.total().to_string(),
                        usage.peak_since_mark.bands.total().to_string(),
                        usage.peak_in_use_since_mark().map_or_else(|| or_absent(None), ToString::to_string),
                    ]
                },
            );
            // There is room for the peak in use of one memory.
            cells.into_iter().take(if Some(memory) == memories().next() { 3 } else { 2 })
        });
        table.add(
            [mark_flag(history, index).into(), mark.name.clone(), mark.time.to_string()].into_iter().chain(figures),
        );
    }
    table
}

/// The GPU that a process used most.
pub fn main_gpu(view: &ProcessView) -> Option<Memory> {
    view.gpus().min_by_key(|(_, usage)| Reverse(usage.peak.bands.total())).map(|(device, _)| Memory::Gpu(device))
}

/// Several tables as one, so that their columns line up.
pub fn stacked(tables: Vec<Table>) -> Table {
    let join = |mut upper: Table, lower: Table| {
        if !lower.rows.is_empty() {
            upper.add([]);
            upper.add(lower.columns().map(|(heading, _)| heading.to_owned()));
            upper.rows.extend(lower.rows);
        }
        upper
    };
    tables.into_iter().reduce(join).unwrap_or_default()
}
