//! A process's GPU and host memory over time, in bands.

use super::{
    chart::{Chart, GUTTER, Peak},
    job_chart::Job,
    legend::{self, Figure, Layer},
};
use crate::{
    findings::{Limit, about_model},
    history::{
        ProcessHistory, Track,
        change::{Paired, side_by_side},
    },
    model::{
        bands::Band,
        breakdown::{OWNERS, Pairing},
        record::{Memory, Sample, Series},
        units::{Bytes, Time},
    },
    tui::{
        draw::{Canvas, Theme},
        state::{Drawn, View, Window, detail_table},
    },
};

/// How many columns of a canvas are the plot.
pub fn columns(canvas: &Canvas) -> i32 {
    (canvas.width() - GUTTER - legend::width(canvas.width())).max(1)
}

pub fn draw(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    let (height, window) = (canvas.height(), view.window(columns(canvas)));
    let mut top = 0;
    if let Some(device) = view.process().and_then(|(_, listed)| listed.process.unmeasured.first()) {
        let x = canvas.text(1, 0, &format!("GPU {device}"), Theme::STRONG);
        canvas.text(x + 2, 0, "n/a: the driver lists this process, but gives no figure for it", Theme::FAINT);
        top = 1;
    }
    let (canvas, height) = (&mut canvas.rows(top, height - top), height - top);
    // A parent's host chart is that of its whole job. Its own bands are on the page of details.
    let draw = |canvas: &mut Canvas, series: Series, has_axis: bool| match (series.memory == Memory::Host)
        .then(|| Job::of(view, series.process, window))
        .flatten()
    {
        Some(job) => job.draw(canvas, view, window, has_axis),
        None => draw_series(canvas, view, series, window, has_axis),
    };
    match view.memories()[..] {
        [gpu, host] if height >= 12 => {
            let gap = i32::from(height >= 26);
            let host_rows = if height < 17 { (height - 8).clamp(4, 7) } else { (height - gap) * 3 / 7 };
            draw(&mut canvas.rows(0, height - host_rows - gap), gpu, true);
            draw(&mut canvas.rows(height - host_rows, host_rows), host, true);
        }
        [first, ..] => draw(canvas, view.memory_in_focus().unwrap_or(first), height >= 4),
        [] => drop(canvas.text(2, 1, "Nothing has been read of this process.", Theme::FAINT)),
    }
    drawn.plot = Some(canvas.part(GUTTER, 0, window.columns, height).area);
}

/// Only the memory that a page of details is about.
pub fn draw_first(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    let window = view.window(columns(canvas));
    if let Some(series) = view.memory_in_focus() {
        draw_series(canvas, view, series, window, true);
        drawn.plot = Some(canvas.part(GUTTER, 0, window.columns, canvas.height()).area);
    }
}

pub fn stack(process: &ProcessHistory, track: &Track, window: Window) -> Vec<Option<[Bytes; 6]>> {
    let peak = track.now().peak;
    let column = |column| {
        let start = window.start_of(column);
        let fullest = track.timeline.column(start, window.start_of(column + 1)).filter(|_| process.alive_at(start))?;
        let is_peak = window.column_of(peak.time) == Some(column) && peak.bands.in_use() >= fullest.bands.in_use();
        let bands = process.restated(if is_peak { peak } else { fullest }).bands;
        Some(Band::ALL.map(|band| bands.get(band)))
    };
    (0..window.columns).map(column).collect()
}

fn draw_series(canvas: &mut Canvas, view: &View, series: Series, window: Window, has_axis: bool) {
    let Some((process, track)) = view.history.processes.get(&series.process).zip(view.history.track(series)) else {
        return;
    };
    let overall = track.now().peak;
    let has_peaks = !process.process.peaks_unknown;
    let peak = Some(overall).filter(|_| has_peaks);
    let failures = view
        .history
        .failures
        .iter()
        .rev()
        .filter(|refusal| refusal.process == series.process && refusal.failure.memory == series.memory);
    let failures = failures.map(|refusal| {
        let outcome = if refusal.retried.is_some() { "refused, then granted" } else { "refused" };
        (refusal.time, format!("{} {outcome}", refusal.failure.asked), refusal.retried.is_some())
    });
    let killed = process.exit.filter(|(_, exit)| exit.oom_killed && series.memory == Memory::Host);
    let killed = killed.map(|(time, _)| (time - Time(1), "killed: out of memory".to_owned(), false));
    let labels = view.history.labels.iter().filter(|label| label.series == series);
    let limit = match series.memory {
        Memory::Gpu(_) => Limit::cap_of(view.detail(series).unwrap_or(&track.last_held().detail)),
        Memory::Host => process.process.host_limit,
    };
    let (title, remark) = match series.memory {
        Memory::Gpu(index) => {
            let ordinal = process.ordinal_to_show(series.memory).map(|ordinal| format!("cuda:{ordinal}"));
            let count = Some(process.gpus().count()).filter(|&it| it > 1).map(|it| format!("one of {it} GPUs (g)"));
            (format!("GPU {index}"), ordinal.into_iter().chain(count).collect::<Vec<_>>().join(", "))
        }
        Memory::Host => ("Host".into(), limit.map(|limit| format!("cgroup limit {limit}")).unwrap_or_default()),
    };
    let chart = Chart {
        title,
        remark,
        window,
        columns: stack(process, track, window),
        inks: canvas.theme.bands(),
        peak: peak.map(|peak| Peak { time: peak.time, total: peak.bands.total() }),
        peak_in_use: (track.now().peak_in_use().map(|peak| (peak.sample.time, peak.bytes()))).filter(|&(_, size)| {
            has_peaks && series.memory != Memory::Host && size.0 < overall.bands.total().0 / 100 * 99
        }),
        limit,
        limit_name: if series.memory == Memory::Host { "" } else { "own cap" },
        failures: killed.into_iter().chain(failures).collect(),
        labels: labels.map(|label| (label.time, label.text.as_str())).collect(),
        has_axis,
    };
    let unit = chart.draw(canvas, view);

    let samples = [view.sample(series), peak].map(|sample| sample.map(|sample| process.restated(sample)));
    let mut layers: Vec<_> =
        Band::ALL.into_iter().rev().map(|band| layer(view, series, track, band, samples, canvas.theme)).collect();
    if process.has_unsplit_overhead(series.memory) {
        // The last two are `libraries` and `context`.
        layers.remove(layers.len() - 2);
        let name = if legend::width(canvas.width()) > 40 { "~context and libraries" } else { "~context, libs" };
        layers.last_mut().into_iter().for_each(|context| context.name = name.into());
    }
    let total = samples.map(|sample| sample.map(|sample| (sample.bands.total(), false)));
    let (x, height) = (GUTTER + window.columns, canvas.height());
    legend::draw(
        &mut canvas.part(x, 0, canvas.width() - x, height),
        (view.moment_name(Some(process)), unit),
        total,
        layers,
    );
}

fn layer(view: &View, series: Series, track: &Track, band: Band, samples: [Option<Sample>; 2], theme: Theme) -> Layer {
    let figures: [Figure; 2] =
        samples.map(|sample| sample.map(|sample| (sample.bands.get(band), sample.estimated.contains(band))));
    // Details are rarer than samples. Owners are given only where they add up to the figure above them.
    let details = [view.detail(series), track.peak_detail.as_deref()];
    let details = [0, 1].map(|side| {
        details[side].filter(|detail| {
            figures[side].is_some_and(|(size, _)| size.0.abs_diff(detail.sample.bands.get(band).0) < Bytes::mib(1).0)
        })
    });
    let is_long_lived = band == Band::Model && view.detail(series).and_then(about_model).is_some();
    let owners = side_by_side(&OWNERS, details, Pairing::SameProcess);
    let parts = owners.into_iter().filter(|it| it.part.band() == Some(band)).map(|Paired { part, sizes, .. }| {
        (part.name(), [0, 1].map(|side| sizes[side].zip(figures[side].map(|(_, estimated)| estimated))))
    });
    Layer {
        ink: theme.band(band),
        name: if is_long_lived { "model or KV" } else { band.name() }.into(),
        figures,
        unknown: samples.map(|sample| sample.is_some_and(|sample| detail_table::is_unknown(view, &sample, band))),
        parts: parts.collect(),
    }
}
