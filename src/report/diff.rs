//! What changed between two recordings, or two moments in them.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, bail};
use serde::Serialize;

use super::{
    change::{Shift, between},
    json::{self, Joined, SCHEMA, by_band, device_of, estimated, object},
    layout::{Page, Table, shorten},
    subject::{Subject, bare_detail, by_importance, in_job, subjects},
    words::{self, count, figure, or_absent},
};
use crate::{
    bands::Band,
    history::{History, Mark},
    snapshot::{Detail, Memory},
    units::{Bytes, Time},
};

const MOST_IN_TEXT: usize = 8;
const MOST_OWNERS: usize = 5;
const MOST_LINES: usize = 10;
const MOST_MARKS_NAMED: usize = 12;

/// One end of a comparison.
pub struct Side<'a> {
    name: &'a str,
    history: &'a History,
    /// `None` where each process is taken at its own peak.
    time: Option<Time>,
    at_mark: bool,
    subjects: Vec<Subject<'a>>,
}

impl<'a> Side<'a> {
    /// `moment` is a mark's name (the last so named, or the Nth as `NAME#N`), `peak` or `end`.
    pub fn new(name: &'a str, history: &'a History, moment: Option<&str>) -> anyhow::Result<Self> {
        let mark = moment.and_then(|moment| find_mark(history, moment));
        let mut side = Self { name, history, time: Some(history.now), at_mark: mark.is_some(), subjects: Vec::new() };
        side.subjects = by_importance(history, &history.scene_last_held());
        match (mark, moment) {
            (Some(mark), _) => {
                let order: Vec<_> = side.subjects.iter().map(|subject| subject.id).collect();
                (side.time, side.subjects) = (Some(mark.time), subjects(history, &mark.scene, mark.time));
                side.subjects.sort_by_cached_key(|subject| order.iter().position(|&id| id == subject.id));
            }
            (None, None | Some("end")) => {}
            (None, Some("peak")) => {
                side.time = None;
                side.subjects.iter_mut().for_each(move_to_peak);
            }
            (None, Some(missing)) => bail!("there is no mark {missing:?}; {}", known_marks(history)),
        }
        Ok(side)
    }

    /// The stretch that a mark ends, or the whole life.
    fn peak_of(&self, subject: &Subject, memory: Memory) -> Option<Detail> {
        let usage = subject.usages.get(&memory)?;
        Some(match subject.peak_detail(memory) {
            Some(detail) if !self.at_mark || usage.peak == usage.peak_since_mark => detail.clone(),
            _ => Detail { sample: if self.at_mark { usage.peak_since_mark } else { usage.peak }, ..Detail::default() },
        })
    }
}

fn move_to_peak(subject: &mut Subject) {
    for memory in subject.usages.keys().copied().collect::<Vec<_>>() {
        let kept = subject.peak_detail(memory).cloned();
        subject
            .usages
            .entry(memory)
            .and_modify(|usage| usage.detail = Arc::new(kept.unwrap_or(bare_detail(usage.peak))));
    }
}

fn find_mark<'a>(history: &'a History, name: &str) -> Option<&'a Mark> {
    history.marks.iter().rfind(|mark| mark.name == name).or_else(|| {
        let (name, ordinal) = name.rsplit_once('#')?;
        history.marks.iter().filter(|mark| mark.name == name).nth(ordinal.parse::<usize>().ok()?.checked_sub(1)?)
    })
}

fn known_marks(history: &History) -> String {
    let mut seen = BTreeSet::new();
    let names = history.marks.iter().filter(|mark| seen.insert(&mark.name)).take(MOST_MARKS_NAMED);
    let names: Vec<_> = names.map(|mark| format!("\"{}\", ", shorten(&mark.name, 40))).collect();
    format!("choose from {}\"peak\" and \"end\"", names.concat())
}

type Pair<'a> = [Option<&'a Subject<'a>>; 2];

/// One memory of a pair. A process that is absent, or not on a GPU, holds nothing there.
struct Compared {
    memory: Memory,
    /// `None` where a side has no figure.
    held: [Option<Detail>; 2],
    peak: [Option<Detail>; 2],
}

pub struct Diff<'a>(pub [Side<'a>; 2]);

impl<'a> Diff<'a> {
    fn is_one_recording(&self) -> bool {
        self.0[0].history.origin == self.0[1].history.origin
    }

    /// Within a recording a process is itself. Across two, it is the one with its rank and command, or else the next largest.
    fn pairs(&'a self) -> Vec<Pair<'a>> {
        let [mut pairs, mut unmatched] = self.0.each_ref().map(|side| {
            let ours = |it: &&Subject| side.history.origin.job.is_none() || in_job(side.history, it.process);
            side.subjects.iter().filter(ours).map(|subject| [Some(subject), None]).collect::<Vec<Pair>>()
        });
        let role = |subject: &Subject| (subject.process.rank, subject.past.gpus().next().is_some());
        let tests: &[&dyn Fn(&Subject, &Subject) -> bool] = if self.is_one_recording() {
            &[&|a, b| a.id == b.id]
        } else {
            &[
                &|a, b| role(a) == role(b) && a.process.command == b.process.command,
                &|a, b| role(a) == role(b),
                &|a, b| role(a).1 == role(b).1,
                &|_, _| true,
            ]
        };
        for alike in tests {
            for [before, after] in pairs.iter_mut().filter(|pair| pair[1].is_none()) {
                let found = unmatched.iter().position(|[it, _]| before.zip(*it).is_some_and(|(a, b)| alike(a, b)));
                *after = found.and_then(|index| unmatched.remove(index)[0]);
            }
        }
        pairs.extend(unmatched.into_iter().map(|[after, _]| [None, after]));
        pairs
    }

    /// Across recordings GPUs pair up in order, for the same job may be given another device.
    fn compare(&self, pair: Pair) -> Vec<Compared> {
        let gpus = pair.map(|subject| {
            let devices = subject.iter().flat_map(|it| it.gpus().map(|(device, _)| device).chain(it.unmeasured()));
            devices.map(Memory::Gpu).collect::<Vec<_>>()
        });
        let mut memories: Vec<[Memory; 2]> = if self.is_one_recording() {
            gpus.concat().into_iter().collect::<BTreeSet<_>>().into_iter().map(|memory| [memory; 2]).collect()
        } else {
            let nth =
                |index: usize| Some([0, 1].map(|side| gpus[side].get(index).or(gpus[1 - side].get(index)).copied()));
            (0..).map_while(|index| nth(index).and_then(|[a, b]| Some([a?, b?]))).collect()
        };
        memories.push([Memory::Host; 2]);
        let compared = |memory: [Memory; 2]| {
            let figures = |of: &dyn Fn(&Side, &Subject, Memory) -> Option<Detail>| {
                [0, 1].map(|side| match pair[side] {
                    Some(subject) if memory[side] == Memory::Host || gpus[side].contains(&memory[side]) => {
                        of(&self.0[side], subject, memory[side])
                    }
                    _ => Some(Detail::default()),
                })
            };
            let held = figures(&|_, subject, memory| Some(Detail::clone(&subject.usages.get(&memory)?.detail)));
            Compared { memory: memory[1], held, peak: figures(&|side, subject, memory| side.peak_of(subject, memory)) }
        };
        memories.into_iter().map(compared).collect()
    }

    pub fn text(&'a self) -> String {
        let mut page = Page::default();
        for (word, side) in ["before", "after "].into_iter().zip(&self.0) {
            let when = side.time.map_or_else(|| "each process at its peak".into(), |time| format!("at {time}"));
            page.line(&format!("{word}  {} ({when})", shorten(side.name, 44)));
        }
        let pairs = self.pairs();
        for &pair in pairs.iter().take(MOST_IN_TEXT) {
            page.heading(&match pair.map(|subject| subject.map(|subject| subject.process)) {
                [Some(before), Some(after)] if before.pid != after.pid => {
                    format!("PID {} -> {}", before.pid, words::who(after))
                }
                [Some(_), Some(after)] => words::who(after),
                [Some(before), None] => format!("{}, gone", words::who(before)),
                [None, after] => format!("{}, new", after.map(words::who).unwrap_or_default()),
            });
            for compared in self.compare(pair) {
                self.write_memory(&mut page, &compared);
            }
        }
        page.gap();
        match pairs.len() {
            0 => page.line("No process is in either."),
            1..=MOST_IN_TEXT => {}
            all => page.line(&format!(
                "({}; --json has them all)",
                count(all - MOST_IN_TEXT, "more process", "more processes")
            )),
        }
        format!("{}\n", page.finish().trim_end())
    }

    fn write_memory(&self, page: &mut Page, Compared { memory, held, peak }: &Compared) {
        let mut table = Table::new(&["<", "before", "after", "change"]);
        add_rows(&mut table, &words::memory(*memory), held, *memory, true);
        if self.0.iter().all(|side| side.time.is_some()) {
            let name = if self.0.iter().all(|side| side.at_mark) { "peak since the last mark" } else { "peak" };
            table.add([]);
            add_rows(&mut table, name, peak, *memory, !self.is_one_recording());
        }
        page.gap();
        page.table(0, &table);
    }

    pub fn json(&'a self) -> impl Serialize + 'a {
        let [before, after] =
            self.0.each_ref().map(|side| object! { name: side.name, time: side.time.map(Time::as_seconds) });
        let process = |pair: Pair<'a>| {
            let [before, after] =
                pair.map(|it| it.map(|it| object! { pid: it.process.pid, command: &it.process.command }));
            let memory = |it: Compared| {
                let rest = object! { device: device_of(it.memory), peak: change_json(&it.peak) };
                Joined(change_json(&it.held), rest)
            };
            let mut memories: Vec<_> = self.compare(pair).into_iter().map(memory).collect();
            let host = memories.pop();
            object! { before: before, after: after, gpu: memories, host: host }
        };
        let processes: Vec<_> = self.pairs().into_iter().map(process).collect();
        object! { schema: SCHEMA, before: before, after: after, processes: processes }
    }
}

/// The change, with no owners or lines if one side's were not kept: they would all look new.
fn change_of(sides: &[Option<Detail>; 2]) -> Option<super::change::Change> {
    let [Some(before), Some(after)] = sides else { return None };
    let mut change = between(before, after);
    let is_bare =
        |it: &Detail| it.owners.is_empty() && it.sample.bands.total() > it.sample.bands.get(Band::Unattributed);
    if is_bare(before) || is_bare(after) {
        (change.owners, change.lines) = (Vec::new(), Vec::new());
    }
    Some(change)
}

fn add_rows(table: &mut Table, name: &str, sides: &[Option<Detail>; 2], memory: Memory, in_depth: bool) {
    let Some(change) = change_of(sides) else {
        let totals = sides.each_ref().map(|side| or_absent(side.as_ref().map(|it| it.sample.bands.total())));
        table.add([name.into()].into_iter().chain(totals).chain([or_absent(None)]));
        return;
    };
    let mut add = |name: String, shift: Shift, estimated: [bool; 2]| {
        let about = if estimated.contains(&true) { "~" } else { "" };
        let change = format!("{about}{}", shift.signed());
        table.add([name, figure(shift.before, estimated[0]), figure(shift.after, estimated[1]), change]);
    };
    add(name.into(), change.total, [false; 2]);
    if !in_depth {
        return;
    }
    for &(band, shift) in &change.bands {
        let estimated = sides.each_ref().map(|side| side.as_ref().is_some_and(|it| it.sample.estimated.contains(band)));
        let owners: Vec<_> = change.owners.iter().filter(|owner| owner.0 == band).take(MOST_OWNERS).collect();
        if shift.size() > Bytes::ZERO || !owners.is_empty() {
            add(format!("  {}", band.name()), shift, estimated);
        }
        for (_, owner, shift) in owners {
            add(format!("    {owner}"), *shift, estimated);
        }
    }
    for (place, shift) in change.lines.iter().take(MOST_LINES) {
        add(format!("  at {place}"), *shift, [memory == Memory::Host; 2]);
    }
}

fn change_json(sides: &[Option<Detail>; 2]) -> impl Serialize + use<> {
    let figures = |[before, after]: [Option<Bytes>; 2]| {
        let change = before.zip(after).map(|(before, after)| i128::from(after.0) - i128::from(before.0));
        object! { before: before, after: after, change: change.map(|change| change.clamp(i64::MIN.into(), i64::MAX.into()) as i64) }
    };
    let shift = |shift: &Shift| figures([Some(shift.before), Some(shift.after)]);
    let samples = sides.each_ref().map(|side| side.as_ref().map(|detail| detail.sample));
    let change = change_of(sides).unwrap_or_default();
    let owners =
        change.owners.iter().map(|(band, name, it)| Joined(object! { band: *band, name: name.clone() }, shift(it)));
    let either = samples.iter().flatten().fold(0, |set, sample| set | sample.estimated.0);
    object! {
        total: figures(samples.map(|sample| sample.map(|sample| sample.bands.total()))),
        bands: by_band(Band::ALL.map(|band| figures(samples.map(|sample| sample.map(|it| it.bands.get(band)))))),
        estimated: estimated(crate::bands::BandSet(either)),
        owners: owners.collect::<Vec<_>>(),
        lines: change.lines.iter().map(|(place, it)| Joined(json::place(place), shift(it))).collect::<Vec<_>>(),
    }
}
