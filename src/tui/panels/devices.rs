//! Every GPU: how full, of what, and how busy. Several share a row when rows are short.

use std::collections::BTreeMap;

use super::{WIDE, first_shown};
use crate::{
    history::DeviceHistory,
    model::{
        bands::{Band, Bands},
        units::Bytes,
    },
    tui::{
        draw::{Canvas, Theme, width_of},
        state::{Drawn, Target, View},
    },
};

const NARROWEST: i32 = 19;

/// Gives the number of rows that it took.
pub fn draw(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) -> i32 {
    let (devices, most_rows) = (&view.history.devices, canvas.height());
    let count = devices.len() as i32;
    if count == 0 || most_rows == 0 {
        return 0;
    }
    let fewest = if canvas.width() >= WIDE && count > 2 { 2 } else { 1 };
    let across = ((count + most_rows - 1) / most_rows).max(fewest).min((canvas.width() / NARROWEST).max(1));
    let (rows, width) = ((count + across - 1) / across, canvas.width() / across);
    let wanted = devices.keys().position(|&index| Some(index) == view.device()).unwrap_or(0) as i32;
    let first = first_shown(wanted % rows, rows, most_rows);

    let mut held = BTreeMap::<u32, Bands>::new();
    let alive = view.history.processes.values().filter(|process| process.alive_at(view.at));
    for (listed, (device, track)) in alive.flat_map(|listed| listed.gpus().map(move |gpu| (listed, gpu))) {
        let bands = listed.restated(view.reading(&track.timeline).unwrap_or_default()).bands;
        for band in Band::ALL {
            held.entry(device).or_default().add(band, bands.get(band));
        }
    }
    let columns = Columns {
        index: devices.keys().next_back().map_or(1, |index| index.to_string().len() as i32),
        name: devices.values().map(|listed| width_of(short_name(&listed.device.name))).max().unwrap_or(0),
    };
    for (place, (&index, listed)) in (0..).zip(devices).filter(|(place, _)| place % rows >= first) {
        let cell = &mut canvas.part(place / rows * width, place % rows - first, width, 1);
        draw_one(cell, view, listed, held.get(&index).copied().unwrap_or_default(), columns);
        drawn.targets.push((cell.area, Target::Device(index)));
    }
    rows.min(most_rows)
}

#[derive(Clone, Copy)]
struct Columns {
    index: i32,
    name: i32,
}

fn short_name(name: &str) -> &str {
    name.trim_start_matches("NVIDIA ").trim_start_matches("GeForce ").trim_start_matches("Tesla ")
}

fn draw_one(cell: &mut Canvas, view: &View, listed: &DeviceHistory, mut bands: Bands, columns: Columns) {
    let (device, width) = (&listed.device, cell.width());
    let selected = view.state.selection.target == Some(Target::Device(device.index));
    let label = format!("{}{:>2$}", if width >= 60 { "GPU " } else { "" }, device.index, columns.index as usize);
    let mut x = cell.text(1, 0, &label, Theme::STRONG) + 1;
    let name = short_name(&device.name);
    if width >= 60 {
        cell.fit(x, 0, width / 4, name, Theme::PLAIN);
        x += columns.name.min(width / 4) + 1;
    } else if width >= 38 {
        let model = name.trim_start_matches("RTX ").split([' ', '-']).next().unwrap_or_default();
        cell.fit(x, 0, 5, model, Theme::PLAIN);
        x += 6;
    }
    if selected {
        cell.put(0, 0, '►', Theme::PLAIN);
        cell.highlight(0, 0, x - 1);
    }
    if let Some(problem) = &device.problem {
        cell.fit(x, 0, width - x - 1, problem, cell.theme.alarm());
        return;
    }

    // The history keeps only `used` over time, so the other figures are not shown for a moment in the past.
    let (used, load) = if view.is_following() {
        (listed.load.used, Some(listed.load))
    } else {
        // The tracer sees spikes that fall between two readings of the device.
        (view.reading(&listed.used).map(|sample| sample.bands.total().max(bands.total())), None)
    };
    let mut end = width - 1;
    if width >= 110 {
        let unlisted = load.and_then(|load| load.unlisted).filter(|&bytes| bytes >= Bytes::mib(256));
        cell.right(
            end,
            0,
            &unlisted.map(|bytes| format!("{bytes} {}", device.name_of_unlisted())).unwrap_or_default(),
            Theme::FAINT,
        );
        end -= if unlisted.is_some() { 12 + width_of(device.name_of_unlisted()) } else { 0 };
    }
    if width >= 30 && view.data.is_live() {
        let busy = load.map(|load| load.busy.map_or("n/a".into(), |busy| format!("{busy}%")));
        let word = if width >= 60 { " busy" } else { "" };
        cell.right(end, 0, &busy.map(|busy| busy + word).unwrap_or_default(), Theme::PLAIN);
        end -= if width >= 60 { 11 } else { 5 };
    }
    let gib = |bytes: Option<Bytes>, decimals| {
        bytes.map_or("n/a".into(), |bytes| format!("{:.decimals$}", bytes.as_mib() / 1024.0))
    };
    let (of, room) = match width {
        60.. => (format!(" / {} GiB", gib(device.total, 1)), 18),
        30.. => (format!("/{}G", gib(device.total, 0)), 11),
        _ => ("G".into(), 7),
    };
    let nearly_full = used.zip(device.total).is_some_and(|(used, total)| used.0 > total.0 / 20 * 19);
    let start = cell.right(end, 0, if used.is_some() || width >= 30 { &of } else { "" }, Theme::FAINT);
    cell.right(start, 0, &gib(used, 1), if nearly_full { cell.theme.alarm() } else { Theme::STRONG });

    let Some((used, total)) = used.zip(device.total) else { return };
    bands.add(Band::Unattributed, used - bands.total());
    let bar = &mut cell.part(x, 0, end - room - x, 1);
    bar.repeat(0, 0, bar.width(), if bar.theme.is_smooth() { '·' } else { '─' }, Theme::FAINT);
    bar.bar(&Band::ALL.map(|band| bands.get(band)), &bar.theme.bands(), total);
}
