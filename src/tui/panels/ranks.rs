//! A job's GPU processes side by side: their bands in a table, and their timelines on one scale.

use super::{
    chart::{self, GUTTER},
    first_shown,
    job_chart::Job,
    prose::Prose,
    table, timelines,
};
use crate::{
    findings,
    history::{ProcessHistory, Track},
    model::{
        bands::Band,
        record::{Memory, ProcessId, Sample, Series},
        units::Bytes,
    },
    tui::{
        draw::{Canvas, Theme, mib},
        state::{Drawn, View, Window, main_gpu},
    },
};

/// Headings, and the widths that they need: the bands at the peak in use, that peak, and the total now and at its peak.
const HEADS: [(&str, i32); 8] = [
    ("context", 9),
    ("libraries", 11),
    ("model", 7),
    ("workspace", 11),
    ("unattr.", 9),
    ("in use", 8),
    ("now", 7),
    ("peak", 7),
];
const IN_USE: [Band; 5] = [Band::Context, Band::Libraries, Band::Model, Band::Workspace, Band::Unattributed];
const NAME: i32 = 10;

struct Rank<'a> {
    id: ProcessId,
    listed: &'a ProcessHistory,
    track: &'a Track,
    device: u32,
    /// At its peak in use so far. One instant says little of ranks that are in different parts of a step.
    sample: Sample,
    now: Bytes,
    peak: Bytes,
}

impl Rank<'_> {
    fn name(&self) -> String {
        self.listed.process.rank.map_or_else(|| self.listed.process.pid.to_string(), |rank| format!("rank {rank}"))
    }

    fn figure(&self, column: usize) -> (Bytes, bool) {
        match (IN_USE.get(column), column) {
            (Some(&band), _) => (self.sample.bands.get(band), self.sample.estimated.contains(band)),
            (None, 5) => (self.sample.bands.in_use(), self.sample.estimated.contains(Band::Cached)),
            (None, 6) => (self.now, false),
            (None, _) => (self.peak, false),
        }
    }
}

pub fn draw(canvas: &mut Canvas, view: &View, ids: &[ProcessId], drawn: &mut Drawn) {
    let rank = |&id: &ProcessId| {
        let listed = view.history.processes.get(&id)?;
        let device = main_gpu(listed)?;
        let series = Series { process: id, memory: Memory::Gpu(device) };
        let track = view.history.track(series)?;
        let usage = view.scene().get(&series).unwrap_or(track.now());
        let sample = usage.peak_in_use().map_or(usage.peak, |peak| peak.sample);
        let now = view.sample(series).unwrap_or_default().bands.total();
        Some(Rank { id, listed, device, track, sample, now, peak: usage.peak.bands.total() })
    };
    let ranks: Vec<_> = ids.iter().filter_map(rank).collect();
    let mut family: Vec<_> = ids.iter().flat_map(|&id| view.tree().family(id)).collect();
    family.sort_unstable();
    family.dedup();
    family.retain(|id| view.history.processes[id].alive_at(view.at));
    let host =
        table::proportional(view, &family, table::dropped_under(view, family.iter())).filter(|_| !family.is_empty());
    let host = host.map(|sum| format!("; {sum} of host memory (PSS)")).unwrap_or_default();
    let x = canvas.heading(&format!("{} ranks", ids.len()));
    canvas.text(x, 0, &format!("MiB at each one's peak in use, * far from the median{host} "), Theme::FAINT);

    let count = ranks.len() as i32;
    let shown = count.min(canvas.height() - 2).max(0);
    draw_table(&mut canvas.rows(1, 1 + shown), view, &ranks);
    let mut reasons = Prose::new(canvas);
    let found = ids.iter().flat_map(|&id| findings::imbalances(view.history, view.scene(), id, view.at));
    found.take(4).for_each(|finding| reasons.item(1, '!', &finding.text, canvas.theme.warning()));
    let top = 2 + shown + reasons.height();
    reasons.draw(&mut canvas.rows(2 + shown, reasons.height()), 0);
    let rest = &mut canvas.rows(top, canvas.height() - top);
    // The ranks' strips come first. A launcher's job has its host memory in the rows that they can spare.
    let window = view.window(timelines::columns(rest));
    let spare = (rest.height() - count - 1).min(rest.height() / 2).min(10);
    let launcher = view.process().map(|(id, _)| id).filter(|id| spare >= 4 && !ids.contains(id));
    let job = launcher.and_then(|id| Job::of(view, id, window));
    let height = rest.height() - if job.is_some() { spare } else { 0 };
    if count > 0 && height > count {
        let window = if job.is_some() { window } else { view.window(rest.width() - GUTTER - 8) };
        draw_strips(&mut rest.rows(0, height), view, &ranks, window, drawn);
    }
    if let Some(job) = job {
        job.draw(&mut rest.rows(height, spare), view, window, false);
    }
}

fn draw_table(canvas: &mut Canvas, view: &View, ranks: &[Rank]) {
    let needed = NAME + HEADS.iter().map(|(_, width)| width).sum::<i32>();
    // Too narrow for the bands, it still has the sums.
    let (skipped, slack) = if canvas.width() > needed { (0, ((canvas.width() - needed) / 16).min(3)) } else { (5, 0) };
    let selected = ranks.iter().position(|rank| Some(rank.id) == view.state.selection.process());
    let first = first_shown(selected.unwrap_or(0) as i32, ranks.len() as i32, canvas.height() - 1);
    let shown = || (1..).zip(ranks.iter().skip(first as usize));
    let mut end = NAME;
    for (column, (head, width)) in HEADS.into_iter().enumerate().skip(skipped) {
        end += width + slack;
        let start = canvas.right(end - 1, 0, head, Theme::FAINT);
        if let Some(ink) = IN_USE.get(column).map(|&band| canvas.theme.band(band)) {
            canvas.part(start - 1, 0, 1, 1).swatch(0, 0, ink);
        }
        let mut sizes: Vec<_> = ranks.iter().map(|rank| rank.figure(column).0).collect();
        sizes.sort_unstable();
        let median = sizes.get(sizes.len().saturating_sub(1) / 2).copied().unwrap_or_default();
        for (y, rank) in shown() {
            let (size, estimated) = rank.figure(column);
            let far = column < 6 && findings::is_clearly_more(size.max(median), size.min(median), false);
            let usual = if rank.listed.alive_at(view.at) { Theme::PLAIN } else { Theme::FAINT };
            let text = format!("{}{}", mib(size, estimated), if far { "*" } else { " " });
            canvas.right(end, y, &text, if far { canvas.theme.warning() } else { usual });
        }
    }
    let largest = ranks.iter().map(|rank| rank.figure(7).0).max().unwrap_or_default();
    for (y, rank) in shown() {
        let style = if Some(rank.id) == view.state.selection.process() { Theme::STRONG } else { Theme::PLAIN };
        canvas.fit(1, y, NAME, &rank.name(), style);
        let bar = &mut canvas.part(end + 1, y, canvas.width() - end - 2, 1);
        bar.bar(&Band::ALL.map(|band| rank.sample.bands.get(band)), &bar.theme.bands(), largest);
    }
}

fn draw_strips(canvas: &mut Canvas, view: &View, ranks: &[Rank], window: Window, drawn: &mut Drawn) {
    let count = ranks.len() as i32;
    let each = ((canvas.height() - 1) / count).min(10);
    let stacks: Vec<_> = ranks.iter().map(|rank| timelines::stack(rank.listed, rank.track, window)).collect();
    let full =
        stacks.iter().flatten().flatten().map(|sizes| sizes.iter().copied().sum::<Bytes>()).max().unwrap_or_default();
    // A margin over each strip keeps it apart from the one above.
    let full = full + Bytes(full.0 / (3 * each as u64));
    for ((place, rank), stack) in (0..).zip(ranks).zip(stacks) {
        let bottom = (place + 1) * each - 1;
        canvas.fit(0, bottom, GUTTER, &format!("{:>6}", rank.name()), Theme::PLAIN);
        canvas.text(GUTTER + window.columns + 1, bottom, &format!("GPU {}", rank.device), Theme::FAINT);
        let plot = &mut canvas.part(GUTTER, place * each, window.columns, each);
        plot.repeat(0, each - 1, window.columns, '_', Theme::FAINT);
        for (x, sizes) in (0..).zip(stack) {
            plot.column(x, &sizes.unwrap_or_default(), &plot.theme.bands(), full);
        }
        if let Some(x) = view.state.playhead.cursor.and_then(|time| window.column_of(time)) {
            chart::draw_cursor(plot, x, '│');
        }
    }
    chart::draw_axis(&mut canvas.rows(count * each, 1), view, window);
    drawn.plot = Some(canvas.part(GUTTER, 0, window.columns, count * each).area);
}
