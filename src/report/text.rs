//! The report that one pastes into a bug report.

use super::{
    chart::{self, Life},
    layout::{Page, shorten},
    modules::modules,
    tables::{self, RowLimits},
    together,
    trouble::{Trouble, retries, troubles},
    view::{ProcessView, by_importance, in_depth, leads, ours_and_others, without_brief_helpers},
    words::{self, count},
};
use crate::{
    findings::{Digest, Finding, Holders, Lead, Level},
    history::{History, Scene, step_charts::StepBars},
    model::{record::Memory, units::Bytes},
};

const MOST_LISTED: usize = 20;
const MOST_OTHERS: usize = 4;
const MOST_IN_DEPTH: usize = 2;
const MOST_TROUBLES: usize = 3;
const MOST_UNUSUAL_STEPS: usize = 3;
const LONGEST_COMMAND: usize = 400;
const ROW_LIMITS: RowLimits = RowLimits { under_a_band: 4, in_a_section: 6, modules: 12, marks: 36 };

/// Explains the processes with these PIDs in depth; with none given, the largest.
pub fn text(history: &History, pids: &[u32]) -> String {
    let mut page = Page::default();
    page.hanging(0, 2, &format!("vramscope report: {}", shorten(&words::title(history), LONGEST_COMMAND)));
    for sentence in words::circumstances(history).iter().chain(&tables::devices(history)) {
        page.hanging(0, 2, sentence);
    }
    write_troubles(&mut page, history);

    let scene = history.scene_last_held();
    let everyone = by_importance(history, &scene);
    let deep = in_depth(history, &everyone, pids, MOST_IN_DEPTH);
    let (ours, others) = ours_and_others(history, &everyone);
    let (lasting, about_brief) = without_brief_helpers(history, ours);
    let leads = leads(history, &scene, ours);
    if !leads.is_empty() {
        page.heading("What needs attention");
        write_leads(&mut page, history, &leads, lasting.len() > 1);
    }
    if everyone.is_empty() {
        page.gap();
        page.line("No process was recorded.");
    } else if lasting.len() > 1 || deep.is_empty() {
        list(&mut page, "Processes", lasting, MOST_LISTED);
        about_brief.inspect(|sentence| page.paragraph(0, sentence));
        if let Some(sum) = together::sentence(history) {
            page.paragraph(0, &sum);
        }
        page.line("`vramscope report -p PID` explains any one of them.");
    } else {
        for sentence in about_brief.into_iter().chain(together::sentence(history)) {
            page.paragraph(0, &sentence);
        }
    }
    for view in &deep {
        process(&mut page, history, &scene, view, &leads);
    }
    if !others.is_empty() {
        list(&mut page, "Outside the job", others, MOST_OTHERS);
    }
    write_notices(&mut page, history);
    page.gap();
    page.line("Charts: ^ peak, * peak in use, ! failed allocation, others marks. ~ estimated.");
    page.finish()
}

/// For a task of a larger job, whose report has said what needs attention.
pub fn write_in_depth(page: &mut Page, history: &History, pids: &[u32]) {
    let scene = history.scene_last_held();
    let everyone = by_importance(history, &scene);
    let leads = leads(history, &scene, ours_and_others(history, &everyone).0);
    for view in in_depth(history, &everyone, pids, 1) {
        process(page, history, &scene, view, &leads);
    }
}

pub fn write_troubles(page: &mut Page, history: &History) {
    let (all, retries) = (troubles(history), retries(history));
    if !all.is_empty() {
        page.heading("What went wrong");
    }
    // Of many failures, keep the first ones, which are often the cause, and the last, which ended the job.
    let left_out = if all.len() > MOST_TROUBLES { MOST_TROUBLES - 1..all.len() - 1 } else { 0..0 };
    for (index, trouble) in all.iter().enumerate() {
        if !left_out.contains(&index) {
            write_trouble(page, trouble);
        } else if index == left_out.start {
            page.line(&format!("({} more; --json has them all)", left_out.len()));
        }
    }
    if let Some(retries) = retries {
        page.paragraph(0, &retries);
    }
}

pub fn write_trouble(page: &mut Page, trouble: &Trouble) {
    page.paragraph(0, &trouble.headline);
    for sentence in &trouble.evidence {
        page.hanging(2, 4, sentence);
    }
}

fn list(page: &mut Page, heading: &str, views: &[ProcessView], most: usize) {
    page.heading(heading);
    let (table, rest) = tables::processes(views, most);
    page.table(0, &table);
    if rest > 0 {
        page.line(&format!("({}; --json has them all)", count(rest, "smaller one", "smaller ones")));
    }
}

fn process(page: &mut Page, history: &History, scene: &Scene, view: &ProcessView, leads: &[Lead]) {
    page.heading(&format!("{}, {}", words::who(view.process), view.process.seen_how()));
    let marks = history.marks.iter().enumerate().map(|(index, mark)| (mark.time, tables::mark_flag(history, index)));
    for device in view.unmeasured() {
        page.line(&format!("GPU {device}: the driver gives no figure for this process"));
    }
    for (&memory, usage) in &view.usages {
        page.gap();
        page.hanging(0, 2, &tables::headline(view, memory, usage));
        if let Some(sentence) = tables::high_water(usage).or(tables::rise_at_exit(usage)) {
            page.paragraph(0, &sentence);
        }
        if let Some(sentence) = view.steps(history, scene, memory) {
            page.hanging(0, 2, &sentence);
        }
        let bars = view.past.tracks.get(&memory).and_then(|track| StepBars::of(&track.steps));
        for remark in bars.iter().flat_map(|bars| bars.worth_saying(MOST_UNUSUAL_STEPS)) {
            page.hanging(2, 4, &format!("! {remark}"));
        }
        let failures = history.failures.iter().filter(|it| it.process == view.id && it.failure.memory == memory);
        let failures = failures.map(|refusal| (refusal.time, '!'));
        let in_use = usage.separate_peak_in_use().map(|peak| (peak.sample.time, '*'));
        let flags: Vec<_> = marks
            .clone()
            .chain(in_use)
            .chain(view.peaks(memory).map(|it| (it.peak.time, '^')))
            .chain(failures)
            .collect();
        if let Some(track) = view.past.tracks.get(&memory) {
            let rows = if memory == Memory::Host { 5 } else { 8 };
            chart::draw(page, &track.timeline, Life::of(history, view.past, memory), rows, &flags);
        }
        if let Some(modules) = modules(view, memory, ROW_LIMITS.modules) {
            page.line(&format!("  {}:", modules.title));
            page.table(2, &modules.table);
            modules.about_compiled.inspect(|sentence| page.paragraph(2, sentence));
            page.gap();
        }
        page.table(2, &tables::stacked(tables::make_up(view, memory, usage, ROW_LIMITS)));
        if let Some(holders) = view.holders(memory) {
            write_holders(page, memory, &holders, ROW_LIMITS.in_a_section);
        }
    }
    page.gap();
    let marks = tables::marks(history, view, tables::main_gpu(view), ROW_LIMITS);
    page.table(0, &marks);
    if !marks.rows.is_empty() {
        page.line(tables::ABOUT_MARKS);
    }
    let findings = view.notes(history, scene, leads);
    if !findings.is_empty() {
        page.gap();
        page.line("Why is it still here?");
    }
    write_findings(page, findings);
}

pub fn write_findings(page: &mut Page, findings: Vec<Finding>) {
    let Digest { findings, overhead } = Digest::of(findings);
    for finding in &findings {
        write_finding(page, finding, &[]);
    }
    if let Some(overhead) = overhead {
        page.hanging(2, 4, &format!("* {}", overhead.text));
        if !overhead.remedy.is_empty() {
            page.hanging(4, 7, &format!("-> {}", overhead.remedy));
        }
    }
}

/// `has_several` says that the job has more than one process, so that each lead must name its own.
pub fn write_leads(page: &mut Page, history: &History, leads: &[Lead], has_several: bool) {
    for (index, lead) in leads.iter().enumerate() {
        if has_several && index.checked_sub(1).is_none_or(|previous| leads[previous].process != lead.process) {
            page.line(&words::who(&history.processes[&lead.process].process));
        }
        write_finding(page, &lead.finding, &lead.quotes);
    }
}

/// The largest entries of an inspection, each with what it is and what frees it.
pub fn write_holders(page: &mut Page, memory: Memory, holders: &Holders, most: usize) {
    const FIGURE: usize = 12;
    const TEXT: usize = FIGURE + 2;
    const LEAST_ON_HOST: Bytes = Bytes::mib(8);
    if holders.entries.is_empty() {
        return;
    }
    page.gap();
    page.hanging(2, 4, &format!("Who holds it on {}? {}", memory.in_a_sentence(), holders.status));
    // Any Python process has many small entries on the host.
    let least = if memory == Memory::Host { LEAST_ON_HOST } else { Bytes::ZERO };
    let large = holders.entries.iter().take(most).take_while(|holder| holder.reference.bytes >= least);
    let (named, rest) = holders.entries.split_at(large.count());
    for holder in named {
        let size = holder.reference.bytes.to_string();
        page.hanging(FIGURE.saturating_sub(size.len()), TEXT, &format!("{size}  {}", holder.who));
        if !holder.what.is_empty() {
            page.paragraph(TEXT, &holder.what);
        }
        if let Some(quote) = holder.reference.quote() {
            page.code(TEXT, &quote);
        }
        if let Some(remedy) = &holder.remedy {
            page.hanging(TEXT, TEXT + 3, &format!("-> {remedy}"));
        }
    }
    if !rest.is_empty() {
        let size: Bytes = rest.iter().map(|holder| holder.reference.bytes).sum();
        page.line(&format!(
            "{size:>FIGURE$}  in {}; --json has them all",
            count(rest.len(), "more entry", "more entries")
        ));
    }
    if let Some(footnote) = &holders.footnote {
        page.hanging(2, 4, footnote);
    }
}

pub fn write_finding(page: &mut Page, finding: &Finding, quotes: &[String]) {
    let level = if finding.level == Level::Alarm { "ALARM " } else { "" };
    let (kind, memory) = (finding.kind.name(), finding.memory);
    page.hanging(2, 4, &format!("* {level}{kind} ({memory}): {}", finding.text));
    for quote in quotes {
        page.code(6, quote);
    }
    page.hanging(4, 7, &format!("-> {}", finding.remedy));
}

pub fn write_notices(page: &mut Page, history: &History) {
    if !history.notices.is_empty() {
        page.gap();
    }
    for notice in history.notices.values() {
        page.hanging(0, 2, &format!("Notice: {notice}"));
    }
}
