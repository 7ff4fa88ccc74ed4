//! One GPU over time, stacked by process.

use std::cmp::Reverse;

use super::{
    chart::{Chart, GUTTER, Peak},
    legend::{self, Layer},
    timelines,
};
use crate::{
    history::{ProcessHistory, Timeline},
    model::{
        record::Memory,
        units::{Bytes, Time},
    },
    tui::{
        draw::Canvas,
        state::{Drawn, View, brief_title, is_ours},
    },
};

/// The sixth layer is all the rest.
const NAMED: usize = 5;

pub fn draw(canvas: &mut Canvas, view: &View, index: u32, drawn: &mut Drawn) {
    let Some(device) = view.history.devices.get(&index) else { return };
    let (window, memory) = (view.window(timelines::columns(canvas)), Memory::Gpu(index));
    let mut gpu_processes: Vec<(&ProcessHistory, &Timeline, Bytes)> = (view.history.processes.values())
        .filter(|process| process.alive_at(window.from) && !is_ours(process))
        .filter_map(|process| {
            let timeline = &process.tracks.get(&memory)?.timeline;
            Some((process, timeline, timeline.span(window.from, window.end())?.high.bands.total()))
        })
        .filter(|&(.., highest)| highest > Bytes::ZERO)
        .collect();
    // A run's own job has a layer, however small it is beside its neighbours.
    let is_own = |listed: &ProcessHistory| view.history.origin.job.is_some() && listed.process.traced;
    gpu_processes.sort_by_key(|&(listed, _, highest)| Reverse((is_own(listed), highest)));
    let unnamed = gpu_processes.len().saturating_sub(NAMED);
    gpu_processes.truncate(NAMED);
    // The oldest at the bottom, so that layers keep their places.
    gpu_processes.sort_by_key(|(_, timeline, _)| timeline.start());

    let layers_at = |time: Time| {
        let size = |timeline: &Timeline| timeline.at(time).map_or(Bytes::ZERO, |sample| sample.bands.total());
        let mut layers = [Bytes::ZERO; 6];
        for (layer, (process, timeline, _)) in layers.iter_mut().zip(&gpu_processes) {
            *layer = if process.alive_at(time) { size(timeline) } else { Bytes::ZERO };
        }
        layers[NAMED] = size(&device.used) - layers.into_iter().sum();
        layers
    };
    // The processes' own highs need not coincide, so a column shows the one moment at which their sum was highest.
    let highest = |column| {
        let timelines = gpu_processes.iter().map(|&(_, timeline, _)| timeline).chain([&device.used]);
        let moments = timelines.map(|timeline| window.moment(timeline, column)).map(|time| (time, layers_at(time)));
        moments.max_by_key(|(_, layers)| layers.iter().copied().sum::<Bytes>())
    };
    let columns: Vec<_> = (0..window.columns).map(highest).collect();
    let total = |layers: [Bytes; 6]| layers.into_iter().sum::<Bytes>();
    let timelines = gpu_processes.iter().map(|&(_, timeline, _)| timeline).chain([&device.used]);
    let highs = timelines.filter_map(|timeline| Some(timeline.span(Time::ZERO, Time::MAX)?.high.time));
    let peak = highs.map(|time| (time, layers_at(time))).chain(columns.iter().flatten().copied());
    let peak = peak.max_by_key(|&(time, layers)| (total(layers), Reverse(time)));
    let peak = peak.filter(|&(_, layers)| total(layers) > Bytes::ZERO);
    let failures = view.history.failures.iter().rev().filter(|refusal| refusal.failure.memory == memory);
    let inks = canvas.theme.processes();
    let chart = Chart {
        title: format!("GPU {index}"),
        remark: "by process".into(),
        window,
        columns: columns.iter().map(|column| column.map(|(_, layers)| layers)).collect(),
        inks,
        peak_in_use: None,
        peak: peak.map(|(time, layers)| Peak { time, total: total(layers) }),
        limit: device.device.total,
        limit_name: "",
        failures: failures
            .map(|refusal| (refusal.time, format!("{} refused", refusal.failure.asked), refusal.retried.is_some()))
            .collect(),
        labels: Vec::new(),
        has_axis: canvas.height() >= 4,
    };
    let unit = chart.draw(canvas, view);
    drawn.plot = Some(canvas.part(GUTTER, 0, window.columns, canvas.height()).area);

    let known = device.used.start().is_some();
    let sides = [Some(layers_at(view.at)), peak.map(|(_, layers)| layers)];
    let layer = |layer: usize, name: String| {
        let figures = sides.map(|side| side.filter(|_| known || layer < NAMED).map(|side| (side[layer], false)));
        Layer { ink: inks[layer], name, figures, unknown: [false; 2], parts: Vec::new() }
    };
    let mut layers: Vec<_> = (gpu_processes.iter().enumerate())
        .map(|(place, (listed, ..))| layer(place, format!("{} {}", listed.process.pid, brief_title(listed))))
        .collect();
    layers.push(layer(
        NAMED,
        if unnamed > 0 { format!("{unnamed} more, rest") } else { device.device.name_of_unlisted().into() },
    ));
    layers.reverse();
    let totals = sides.map(|side| side.filter(|_| known).map(|side| (total(side), false)));
    let x = GUTTER + window.columns;
    legend::draw(
        &mut canvas.part(x, 0, canvas.width() - x, canvas.height()),
        (view.moment_name(None), unit),
        totals,
        layers,
    );
}
