//! The report as one web page that needs nothing else. It reads the same with scripts off, less the hover values.

mod figure;

use std::fmt::{self, Display, Write};

use self::figure::{Figure, Flag};
use super::{
    chart::Life,
    layout::{Table, shorten},
    tables::{self, RowLimits},
    trouble::{retries, troubles},
    view::{ProcessView, by_importance, in_depth, ours_and_others},
    words::{self, count},
};
use crate::{
    findings::{Finding, Level},
    history::{History, Scene, Usage},
    model::{record::Memory, text::printable, units::Time},
};

const MOST_LISTED: usize = 200;
const MOST_IN_DEPTH: usize = 16;
const MOST_TROUBLES: usize = 10;
const ROW_LIMITS: RowLimits = RowLimits { owners: 6, lines: 16, marks: 200 };
const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

/// Text that stays text, in an element or in a quoted attribute.
struct Text<T>(T);

impl<T: AsRef<str>> Display for Text<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        printable(self.0.as_ref()).chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(out, "&#{};", u32::from(c)),
            c => out.write_char(c),
        })
    }
}

/// Explains the processes with these PIDs in depth; with none given, the largest.
pub fn html(history: &History, pids: &[u32]) -> String {
    fmt::from_fn(|out| page(out, history, pids)).to_string()
}

fn page(out: &mut fmt::Formatter, history: &History, pids: &[u32]) -> fmt::Result {
    let title = Text(shorten(&words::title(history), 400));
    writeln!(out, "<!doctype html>\n<html lang=en><head><meta charset=utf-8>")?;
    writeln!(out, "<meta http-equiv=Content-Security-Policy content=\"{POLICY}\">")?;
    writeln!(
        out,
        "<meta name=viewport content=\"width=device-width, initial-scale=1\"><link rel=icon href=\"data:,\">"
    )?;
    writeln!(out, "<title>vramscope: {title}</title>\n<style>\n{}</style></head><body>", include_str!("page.css"))?;
    writeln!(out, "<header><p class=brand>vramscope report</p><h1>{title}</h1>")?;
    for sentence in words::circumstances(history).iter().chain(&tables::devices(history)) {
        writeln!(out, "<p>{}</p>", Text(sentence))?;
    }
    writeln!(out, "</header>")?;
    warnings(out, history)?;

    let scene = history.scene_last_held();
    let everyone = by_importance(history, &scene);
    let deep = in_depth(history, &everyone, pids, MOST_IN_DEPTH);
    let (ours, others) = ours_and_others(history, &everyone);
    if ours.len() != 1 || ours.iter().any(|view| view.unmeasured().next().is_some()) {
        writeln!(out, "<section>")?;
        list(out, history, &count(ours.len(), "process", "processes"), ours)?;
        if others.is_empty() {
            devices(out, history, &everyone)?;
        }
        writeln!(out, "</section>")?;
    }
    for view in &deep {
        process(out, history, &scene, view)?;
    }
    for view in ours.iter().filter(|other| deep.iter().all(|view| view.id != other.id)) {
        let mut alarms = view.findings(history, &scene);
        alarms.retain(|finding| finding.level == Level::Alarm);
        if !alarms.is_empty() {
            writeln!(out, "<section><h2>{}</h2>", Text(words::who(view.process)))?;
            findings(out, &alarms)?;
            writeln!(out, "</section>")?;
        }
    }
    if !others.is_empty() {
        writeln!(out, "<section>")?;
        list(out, history, "Outside the job", others)?;
        devices(out, history, &everyone)?;
        writeln!(out, "</section>")?;
    }
    writeln!(
        out,
        "<footer>Each column of a chart is the highest sample in its stretch of time. ~ marks an estimate.</footer>"
    )?;
    writeln!(out, "<div id=tip hidden></div>\n<script>\n{}</script></body></html>", include_str!("page.js"))
}

fn warnings(out: &mut fmt::Formatter, history: &History) -> fmt::Result {
    let all = troubles(history);
    for trouble in all.iter().take(MOST_TROUBLES) {
        writeln!(out, "<div class=trouble><b>{}</b><ul>", Text(&trouble.headline))?;
        trouble.evidence.iter().try_for_each(|sentence| writeln!(out, "<li>{}</li>", Text(sentence)))?;
        writeln!(out, "</ul></div>")?;
    }
    let more = all.len().saturating_sub(MOST_TROUBLES);
    let more = (more > 0).then(|| format!("{} followed.", count(more, "more failure", "more failures")));
    for notice in more.iter().chain(&retries(history)).chain(history.notices.values()) {
        writeln!(out, "<p class=notice>{}</p>", Text(notice))?;
    }
    Ok(())
}

fn list(out: &mut fmt::Formatter, history: &History, heading: &str, views: &[ProcessView]) -> fmt::Result {
    writeln!(out, "<h2>{heading}</h2><div class=list>")?;
    table(out, &tables::processes(&views[..views.len().min(MOST_LISTED)]))?;
    writeln!(out, "</div>")?;
    tables::tree_sum(history, views).map_or(Ok(()), |sum| writeln!(out, "<p class=aside>{}</p>", Text(sum)))
}

fn devices(out: &mut fmt::Formatter, history: &History, everyone: &[ProcessView]) -> fmt::Result {
    let life = Life { from: Time::ZERO, to: history.now + Time(1) };
    for (&index, known) in history.devices.iter().filter(|(_, known)| known.used.last().is_some()) {
        // Where one measured process is alone on a device, its own chart says it all.
        let on_it = everyone.iter().filter(|view| view.usages.contains_key(&Memory::Gpu(index))).count();
        if on_it > 1 || everyone.is_empty() || everyone.iter().any(|it| it.unmeasured().any(|device| device == index)) {
            writeln!(out, "<h3>GPU {index}: used by all processes</h3>")?;
            let flags = mark_flags(history).collect();
            write!(
                out,
                "{}",
                Figure { timeline: &known.used, life, limit: known.device.total, flags, stacked: false }
            )?;
        }
    }
    Ok(())
}

fn process(out: &mut fmt::Formatter, history: &History, scene: &Scene, view: &ProcessView) -> fmt::Result {
    let how = if view.process.traced { "traced" } else { "watched" };
    writeln!(out, "<section><h2>{} <span class=tag>{how}</span></h2>", Text(words::who(view.process)))?;
    let found = view.findings(history, scene);
    for (&memory, usage) in &view.usages {
        one_memory(out, history, view, memory, usage)?;
        // A finding on a memory that has no chart goes under the last.
        let is_last = view.usages.keys().next_back() == Some(&memory);
        let belongs = |it: &&Finding| it.memory == memory || (is_last && !view.usages.contains_key(&it.memory));
        let here: Vec<_> = found.iter().filter(belongs).cloned().collect();
        if !here.is_empty() {
            writeln!(out, "<h4>Why is it still here?</h4>")?;
            findings(out, &here)?;
        }
    }
    let marks = tables::marks(history, view, tables::main_gpu(view), ROW_LIMITS);
    if !marks.rows.is_empty() {
        writeln!(out, "<h3>Marks</h3>")?;
        table(out, &marks)?;
    }
    writeln!(out, "</section>")
}

fn one_memory(
    out: &mut fmt::Formatter,
    history: &History,
    view: &ProcessView,
    memory: Memory,
    usage: &Usage,
) -> fmt::Result {
    writeln!(out, "<h3>{}</h3>", Text(tables::headline(view, memory, usage)))?;
    if let Some(sentence) = tables::high_water(usage) {
        writeln!(out, "<p class=aside>{}</p>", Text(sentence))?;
    }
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
    flags.push(Flag { time: usage.peak.time, kind: "peak", text: format!("peak {}", usage.peak.bands.total()) });
    let limit = match memory {
        Memory::Gpu(index) => history.devices.get(&index).and_then(|known| known.device.total),
        Memory::Host => view.process.host_limit,
    };
    if let Some(track) = view.past.tracks.get(&memory) {
        let life = Life::of(history, view.past);
        write!(out, "{}", Figure { timeline: &track.timeline, life, limit, flags, stacked: true })?;
    }
    writeln!(out, "<div class=pair>")?;
    tables::make_up(view, memory, usage, ROW_LIMITS).iter().try_for_each(|part| table(out, part))?;
    writeln!(out, "</div>")
}

fn mark_flags(history: &History) -> impl Iterator<Item = Flag> {
    history.marks.iter().map(|mark| Flag { time: mark.time, kind: "mark", text: mark.name.clone() })
}

fn findings(out: &mut fmt::Formatter, findings: &[Finding]) -> fmt::Result {
    findings.iter().try_for_each(|Finding { kind, level, memory, bytes, text, remedy }| {
        let (kind, level) = (kind.name(), level.name());
        write!(
            out,
            "<div class=\"finding {level}\"><div><b>{bytes}</b><small>{kind}<br>{memory}, {level}</small></div>"
        )?;
        writeln!(out, "<div><p>{}</p><p class=remedy>{}</p></div></div>", Code(text), Code(remedy))
    })
}

/// Text whose backquoted parts are code.
struct Code<'a>(&'a str);

impl Display for Code<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.split('`').map(Text).enumerate().try_for_each(|(index, part)| match index % 2 {
            0 => write!(out, "{part}"),
            _ => write!(out, "<code>{part}</code>"),
        })
    }
}

fn table(out: &mut fmt::Formatter, table: &Table) -> fmt::Result {
    if table.rows.is_empty() {
        return Ok(());
    }
    let class = |is_text| if is_text { " class=text" } else { "" };
    write!(out, "<table><tr>")?;
    table.columns().try_for_each(|(heading, is_text)| write!(out, "<th{}>{heading}</th>", class(is_text)))?;
    for row in &table.rows {
        write!(out, "</tr>\n<tr{}>", if row.minor { " class=minor" } else { "" })?;
        let mut key = row.band.map(|band| format!("<i class=\"key {}\"></i>", band.name()));
        for (cell, (_, is_text)) in row.cells.iter().zip(table.columns()) {
            write!(out, "<td{}>{}{}</td>", class(is_text), key.take().unwrap_or_default(), Text(shorten(cell, 200)))?;
        }
    }
    writeln!(out, "</tr></table>")
}
