//! A diff as a page to send: its verdict, the two charts on one scale, and its tables. The markup is in `diff.html`.

use askama::Template;

use super::{SCRIPT, STYLE, chart, figure, figure::Figure};
use crate::{
    model::{text::file_name, units::Bytes},
    report::{
        diff::{Diff, Verdict},
        layout::{Table, shorten},
        words,
    },
};

#[derive(Template)]
#[template(path = "diff.html", config = "src/report/html/askama.toml")]
struct Page {
    title: String,
    sides: Vec<String>,
    verdict: Verdict,
    charts: Vec<(String, Figure)>,
    processes: Vec<(String, Vec<Table>)>,
    more: Option<String>,
}

pub fn diff_html<'a>(diff: &'a Diff<'a>) -> String {
    let (processes, more) = diff.tables();
    let title = diff.0.each_ref().map(|side| shorten(file_name(side.name), 200)).join(" → ");
    Page { title, sides: diff.sides(), verdict: diff.verdict(), charts: charts(diff), processes, more }.to_string()
}

/// Of the memory that differs most. Two moments of one recording share a chart.
fn charts<'a>(diff: &'a Diff<'a>) -> Vec<(String, Figure)> {
    let Some((pair, compared)) = diff.most_changed() else { return Vec::new() };
    let shown = [0, 1].map(|side| {
        let (view, memory) = (pair[side]?, compared.memories[side]);
        Some((view, memory, view.usages.get(&memory)?))
    });
    let top: Bytes = shown.iter().flatten().map(|(.., usage)| usage.peak.bands.total()).max().unwrap_or_default();
    let sides = diff.0.iter().zip(shown).zip(["before", "after"]).skip(usize::from(diff.is_one_recording()));
    let charted = sides.filter_map(|((side, shown), word)| {
        let (view, memory, usage) = shown?;
        let word = if diff.is_one_recording() { String::new() } else { format!(", {word}") };
        let title = format!("{memory}{word}: {}", shorten(&words::title(side.history), 200));
        Some((title, chart(side.history, view, (memory, usage), top, true)?))
    });
    charted.collect()
}
