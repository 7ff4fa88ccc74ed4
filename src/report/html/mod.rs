//! The report as one web page that needs nothing else. It reads the same with scripts off, less the hover values.
//!
//! This file gathers what the page says; the markup is in `page.html`, `frame.html` and `parts.html`.

mod diff;
mod figure;
mod icicle;
mod steps;

use std::fmt;

use askama::{
    Template,
    filters::{Escaper, Html},
};

pub use self::diff::diff_html;
use self::{
    figure::{Figure, Flag, Plot},
    icicle::Icicle,
    steps::Steps,
};
use super::{
    Overview,
    chart::Life,
    flame::By,
    layout::{Table, shorten},
    modules::{Modules, modules},
    tables::{self, RowLimits},
    together,
    trouble::{Trouble, retries, troubles},
    view::{ProcessView, by_importance, in_depth, leads, ours_and_others, without_brief_helpers},
    words::{self, count},
};
use crate::{
    findings::{Digest, Finding, Holders, Lead, Limit},
    history::{History, Scene, Usage},
    model::{
        record::Memory,
        text::printable,
        units::{Bytes, Time},
    },
};

const MOST_LISTED: usize = 200;
const MOST_IN_DEPTH: usize = 16;
const MOST_TROUBLES: usize = 10;
const MOST_HOLDERS: usize = 16;
const ROW_LIMITS: RowLimits = RowLimits { under_a_band: 6, in_a_section: 16, modules: 16, marks: 200 };
const NO_QUOTES: &[String] = &[];
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

/// The templates' escaper: it spells out control characters, as all other outputs do, and then escapes for HTML.
#[derive(Clone, Copy)]
struct PrintableHtml;

impl Escaper for PrintableHtml {
    fn write_escaped_str<W: fmt::Write>(&self, out: W, text: &str) -> fmt::Result {
        Html.write_escaped_str(out, &printable(text))
    }
}

#[derive(Template)]
#[template(path = "page.html", config = "src/report/html/askama.toml")]
struct Page<'a> {
    title: String,
    circumstances: Vec<String>,
    /// Of a job of many tasks: who failed first or is the heaviest.
    headline: Option<String>,
    troubles: Vec<Trouble>,
    /// Each with the name of its process, if the job has several.
    leads: Vec<(Option<String>, &'a Lead)>,
    notices: Vec<String>,
    ours: Option<ProcessList>,
    in_depth: Vec<ProcessSection<'a>>,
    others: Option<ProcessList>,
}

struct ProcessList {
    heading: String,
    table: Table,
    /// The host memory of the processes together, or how many ranks are left out.
    footnote: Option<String>,
    /// The charts of whole GPUs, by index.
    devices: Vec<(u32, Figure)>,
}

struct ProcessSection<'a> {
    who: String,
    seen_how: &'static str,
    memories: Vec<MemorySection<'a>>,
    marks: Table,
}

struct MemorySection<'a> {
    headline: String,
    high_water: Option<String>,
    steps: Option<String>,
    figure: Option<Figure>,
    step_charts: Option<Steps>,
    modules: Option<Modules>,
    icicles: Vec<Icicle>,
    tables: Vec<Table>,
    holders: Option<Holders<'a>>,
    findings: Digest,
}

/// Explains the processes with these PIDs in depth; with none given, the largest. `job` is there if the history is of
/// one task of many.
pub fn html(history: &History, pids: &[u32], job: Option<&Overview>) -> String {
    let scene = history.scene_last_held();
    let everyone = by_importance(history, &scene);
    let deep = in_depth(history, &everyone, pids, MOST_IN_DEPTH);
    let (ours, others) = ours_and_others(history, &everyone);

    let mut troubles = troubles(history);
    let more = troubles.drain(troubles.len().min(MOST_TROUBLES)..).count();
    let more = (more > 0).then(|| format!("{} followed.", count(more, "more failure", "more failures")));
    let leads = leads(history, &scene, ours);
    // The GPUs' charts go under the last list.
    let list = |heading: String, views: &[ProcessView], is_last: bool| ProcessList {
        heading,
        table: tables::processes(views, MOST_LISTED).0,
        footnote: None,
        devices: if is_last { devices(history, &everyone) } else { Vec::new() },
    };
    let (ours, about_brief) = without_brief_helpers(history, ours);
    let host_sum = together::sentence(history);
    let needs_list =
        ours.len() != 1 || host_sum.is_some() || ours.iter().any(|view| view.unmeasured().next().is_some());
    let who = |lead: &Lead| words::who(&history.processes[&lead.process].process);
    let mut page = Page {
        headline: None,
        title: shorten(&words::title(history), 400),
        circumstances: [words::circumstances(history), tables::devices(history), Vec::from_iter(about_brief)].concat(),
        troubles,
        leads: leads.iter().map(|lead| ((ours.len() > 1).then(|| who(lead)), lead)).collect(),
        notices: more.into_iter().chain(retries(history)).chain(history.notices.values().cloned()).collect(),
        ours: needs_list.then(|| ProcessList {
            footnote: host_sum,
            ..list(count(ours.len(), "process", "processes"), ours, others.is_empty())
        }),
        in_depth: (deep.iter().enumerate())
            .map(|(index, view)| process(history, &scene, view, &leads, index == 0))
            .collect(),
        others: (!others.is_empty()).then(|| list("Outside the job".into(), others, true)),
    };
    if let Some(job) = job {
        let (table, rest) = job.table(MOST_LISTED);
        (page.circumstances, page.headline) = (vec![job.circumstances()], Some(job.cluster.headline().join(" ")));
        page.leads =
            job.leads(history).take(MOST_LISTED).map(|it| (Some(job.cluster.who(&it.members)), &it.lead)).collect();
        page.notices.splice(..0, job.gaps.iter().cloned());
        (page.ours, page.others) =
            (Some(ProcessList { heading: "Ranks".into(), table, footnote: rest, devices: Vec::new() }), None);
    }
    page.to_string()
}

fn devices(history: &History, everyone: &[ProcessView]) -> Vec<(u32, Figure)> {
    let life = Life { from: Time::ZERO, to: history.now + Time(1) };
    // Where one measured process is alone on a device, its own chart says it all.
    let needs_chart = |index: u32| {
        let on_it = everyone.iter().filter(|view| view.usages.contains_key(&Memory::Gpu(index))).count();
        on_it > 1 || everyone.is_empty() || everyone.iter().any(|it| it.unmeasured().any(|device| device == index))
    };
    let charted = history.devices.iter().filter(|(index, known)| known.used.last().is_some() && needs_chart(**index));
    let figures = charted.map(|(&index, known)| {
        let flags = mark_flags(history).collect();
        (
            index,
            Plot {
                timeline: &known.used,
                life,
                limit: known.device.total.map(|total| ("limit", total)),
                flags,
                stacked: false,
                top: Bytes::ZERO,
                zooms_in: false,
            }
            .lay_out(),
        )
    });
    figures.collect()
}

fn process<'a>(
    history: &History,
    scene: &Scene,
    view: &'a ProcessView,
    leads: &[Lead],
    zooms_in: bool,
) -> ProcessSection<'a> {
    let found = view.notes(history, scene, leads);
    let section = |(&memory, usage): (&Memory, &Usage)| {
        // A finding on a memory that has no chart goes under the last.
        let is_last = view.usages.keys().next_back() == Some(&memory);
        let belongs = |it: &&Finding| it.memory == memory || (is_last && !view.usages.contains_key(&it.memory));
        MemorySection {
            headline: tables::headline(view, memory, usage),
            high_water: tables::high_water(usage).or(tables::rise_at_exit(usage)),
            steps: view.steps(history, scene, memory),
            figure: chart(history, view, (memory, usage), Bytes::ZERO, zooms_in),
            step_charts: (view.past.tracks.get(&memory))
                .and_then(|track| Steps::of(&track.steps, limit(history, view, memory, usage))),
            modules: modules(view, memory, ROW_LIMITS.modules),
            icicles: (view.fullest(memory).filter(|_| memory != Memory::Host).into_iter())
                .flat_map(|(detail, when)| [By::Module, By::Stack].map(|by| Icicle::of(detail, when, by)))
                .flatten()
                .collect(),
            tables: tables::make_up(view, memory, usage, ROW_LIMITS),
            holders: view.holders(memory).filter(|holders| !holders.entries.is_empty()),
            findings: Digest::of(found.iter().filter(belongs).cloned().collect()),
        }
    };
    ProcessSection {
        who: words::who(view.process),
        seen_how: view.process.seen_how(),
        memories: view.usages.iter().map(section).collect(),
        marks: tables::marks(history, view, tables::main_gpu(view), ROW_LIMITS),
    }
}

fn chart(
    history: &History,
    view: &ProcessView,
    (memory, usage): (Memory, &Usage),
    top: Bytes,
    zooms_in: bool,
) -> Option<Figure> {
    let labels = history.labels.iter().filter(|label| label.series == view.series(memory));
    let mut flags: Vec<_> =
        labels.map(|label| Flag { time: label.time, kind: "event", text: label.text.clone() }).collect();
    flags.extend(mark_flags(history));
    let refusals = history.failures.iter().filter(|it| it.process == view.id && it.failure.memory == memory);
    flags.extend(refusals.map(|it| Flag {
        time: it.time,
        kind: "failure",
        text: format!("{} refused", it.failure.asked),
    }));
    let in_use = usage.separate_peak_in_use();
    flags.extend(in_use.map(|it| Flag { time: it.sample.time, kind: "in-use", text: format!("peak in use {it}") }));
    let peak = view.peaks(memory).map(|usage| usage.peak);
    flags.extend(peak.map(|peak| Flag { time: peak.time, kind: "peak", text: format!("peak {}", peak.bands.total()) }));
    let (timeline, limit) = (&view.past.tracks.get(&memory)?.timeline, limit(history, view, memory, usage));
    Some(
        Plot { timeline, life: Life::of(history, view.past, memory), limit, flags, stacked: true, top, zooms_in }
            .lay_out(),
    )
}

fn limit(history: &History, view: &ProcessView, memory: Memory, usage: &Usage) -> Option<(&'static str, Bytes)> {
    let limit = match memory {
        Memory::Gpu(index) => history.devices.get(&index).and_then(|known| known.device.total),
        Memory::Host => view.process.host_limit,
    };
    let cap = Limit::cap_of(&usage.detail).filter(|&cap| limit.is_none_or(|limit| cap < limit));
    cap.map(|cap| ("the job's own cap", cap)).or(limit.map(|limit| ("limit", limit)))
}

fn mark_flags(history: &History) -> impl Iterator<Item = Flag> {
    history.marks.iter().map(|mark| Flag { time: mark.time, kind: "mark", text: mark.name.clone() })
}
