//! A run in a few lines: after it ends, and in the list of runs.

use std::path::PathBuf;

use super::{
    layout::{Page, shorten},
    tables,
    text::{write_leads, write_notices, write_trouble},
    together,
    trouble::{caught, troubles},
    view::{by_importance, in_depth, in_job, is_of_interest, leads, without_brief_helpers},
    words::{self, count, or_absent},
};
use crate::{
    findings::Level,
    history::{History, ProcessHistory, ranks::fullest},
    model::{
        record::Memory,
        text::printable,
        units::{Bytes, Time},
    },
};

const MOST_LISTED: usize = 8;
const MOST_NOTES: usize = 3;

/// Leads with the first failure, and then with what else needs attention.
pub fn summary(history: &History) -> String {
    let mut page = Page::default();
    let (troubles, task) = (troubles(history), history.origin.job.as_ref().and_then(|job| job.task));
    if let Some(task) = task.filter(|task| task.rank > 0) {
        return in_a_line(history, task.rank, !troubles.is_empty());
    }
    if let Some((first, rest)) = troubles.split_first() {
        write_trouble(&mut page, first);
        if !rest.is_empty() {
            page.line(&format!("{} followed.", count(rest.len(), "more failure", "more failures")));
        }
        page.gap();
    }
    let (time, ending) = words::job_exit(history)
        .map_or_else(|| (history.now, "was still running".into()), |(time, exit)| (time, words::ending(exit)));
    page.hanging(
        0,
        2,
        &format!("vramscope: {} {ending} after {time}", shorten(&words::brief(&words::title(history)), 120)),
    );

    if let Some(sentence) = caught(history) {
        page.hanging(2, 4, &sentence);
    }

    let scene = history.scene_last_held();
    let mut job = by_importance(history, &scene);
    job.retain(|view| is_of_interest(history, view.process));
    let main = in_depth(history, &job, &[], 1).pop();
    let (lasting, _) = without_brief_helpers(history, &job);
    let leads = leads(history, &scene, &job);
    let alarms = leads.iter().filter(|lead| lead.finding.level == Level::Alarm).count();
    let shown = &leads[..leads.len().min(alarms + MOST_NOTES)];
    write_leads(&mut page, history, shown, lasting.len() > 1);
    if !shown.is_empty() {
        page.gap();
    }
    let on_gpus = job.iter().take_while(|view| view.past.gpu_peak() > Bytes::ZERO).count();
    if on_gpus > 1 {
        let (table, rest) = tables::processes(&job[..on_gpus], MOST_LISTED);
        page.table(2, &table);
        if rest > 0 {
            page.line(&format!("  ({rest} more)"));
        }
    }
    if let Some(sum) = together::sentence(history) {
        page.paragraph(2, &sum);
    }
    if let Some(view) = main {
        if lasting.len() > 1 {
            page.line(&words::who(view.process));
        }
        for (&memory, usage) in &view.usages {
            page.hanging(2, 4, &tables::headline(view, memory, usage));
            page.hanging(
                4,
                6,
                &match usage.separate_peak_in_use() {
                    Some(in_use) => format!("At the peak in use: {}", in_use.sample.make_up()),
                    None => format!("At the peak: {}", usage.peak.make_up()),
                },
            );
            for sentence in [view.steps(history, &scene, memory), tables::high_water(usage)].iter().flatten() {
                page.hanging(4, 6, sentence);
            }
        }
        let notes = view.notes(history, &scene, shown).len();
        if notes > 0 {
            page.line(&format!("  `vramscope report` has {} on what is held.", count(notes, "note", "notes")));
        }
    }
    write_notices(&mut page, history);
    if let Some(tasks) = task.and_then(|task| task.count).filter(|&count| count as usize > on_gpus.max(1)) {
        page.line(&format!("That is rank 0 of {tasks}. `vramscope report` compares them all."));
    }
    page.finish()
}

/// All tasks of a job print to one place, so only the first says more than this.
fn in_a_line(history: &History, rank: u32, has_failed: bool) -> String {
    let scene = history.scene_last_held();
    let mut job = by_importance(history, &scene);
    job.retain(|view| is_of_interest(history, view.process));
    let peak = |on_host| {
        let (memory, usage) = fullest(&scene, job.first()?.id, on_host)?;
        Some(format!(", {} peak {}", if memory == Memory::Host { "host" } else { "GPU" }, usage.peak.bands.total()))
    };
    let ending = words::job_exit(history).map_or_else(|| "was still running".into(), |(_, exit)| words::ending(exit));
    let lead = leads(history, &scene, &job).first().map(|lead| format!("; {}", lead.finding.kind.name()));
    let failed = if has_failed { "ran out of memory and " } else { "" };
    let figures: String = [peak(false), peak(true), lead].into_iter().flatten().collect();
    format!("vramscope: rank {rank} {failed}{ending}{figures}\n")
}

/// One of the user's runs. It keeps little, so that a folder of long runs can be listed.
pub struct Listed {
    path: PathBuf,
    command: String,
    started: Time,
    length: Time,
    gpu_peak: Option<Bytes>,
    outcome: String,
}

impl Listed {
    pub fn of(path: PathBuf, history: &History, is_live: bool) -> Self {
        let job = history.processes.values().filter(|past| in_job(history, &past.process));
        let outcome = match words::job_exit(history).and_then(|(_, exit)| exit.status) {
            _ if is_live => "running".into(),
            _ if !troubles(history).is_empty() => "out of memory".into(),
            Some(status) => format!("status {status}"),
            None if history.ended => "ended".into(),
            None => "cut short".into(),
        };
        let gpu_peak = job.filter(|past| past.gpus().next().is_some()).map(ProcessHistory::gpu_peak).max();
        Self {
            path,
            command: words::title(history),
            started: history.origin.started,
            length: history.now,
            gpu_peak,
            outcome,
        }
    }

    /// The path is never shortened, so that it can be copied.
    pub fn text(&self) -> String {
        let Self { length, outcome, .. } = self;
        let (started, command) = (words::utc(self.started, "%Y-%m-%d %H:%M UTC"), shorten(&self.command, 76));
        let (gpu, path) = (or_absent(self.gpu_peak), self.path.to_string_lossy());
        format!("{started}, {length}, {outcome}, GPU peak {gpu}\n  {command}\n  {}\n", printable(&path))
    }

    pub fn json(&self) -> impl serde::Serialize {
        super::json_out::object! {
            path: self.path.to_string_lossy(),
            command: &self.command,
            started: words::utc(self.started, "%Y-%m-%dT%H:%M:%SZ"),
            duration: self.length.as_seconds(),
            outcome: &self.outcome,
            gpu_peak: self.gpu_peak,
        }
    }
}
