//! The first row: what is being looked at, and whether it is live.

use ratatui::style::Style;

use crate::{
    model::units::{Bytes, Time},
    tui::{
        draw::{Canvas, Theme, width_of},
        state::{Source, View},
    },
};

pub fn draw(canvas: &mut Canvas, view: &View) {
    let (status, style) = status(view, canvas.theme);
    let origin = &view.history.origin;
    let mut end = canvas.width() - 1;
    if view.state.source == Source::Watch && origin.interval > Time::ZERO && canvas.width() >= 78 {
        end = canvas.right(end, 0, &format!("  up to every {}", origin.interval), Theme::FAINT);
    }
    let mut x = canvas.text(1, 0, "vramscope", Theme::STRONG);
    let end = if end - width_of(&status) > x { canvas.right(end, 0, &status, style) } else { end };

    let driver = view.history.devices.values().map(|listed| &listed.device.driver).find(|driver| !driver.is_empty());
    let (place, place_style) = match view.state.source {
        Source::Demo => ("demo: a recording of a real job".into(), canvas.theme.warning()),
        Source::Replay => (format!("replay of {}", origin.snapshot.as_ref().unwrap_or(&origin.host)), Theme::PLAIN),
        Source::Watch | Source::Run => (origin.host.clone(), Theme::PLAIN),
    };
    x = canvas.fit(x + 2, 0, end - x - 4, &place, place_style);
    let load = view.history.host_load_at(view.at);
    // One pool has one figure, which is in the GPU's row.
    let is_one_pool = view.history.devices.values().any(|listed| listed.device.shares_host_memory);
    let memory = load.map(|load| in_gib("RAM", load.used, load.total));
    let memory = if is_one_pool { Some("GPU and host share one memory".into()) } else { memory };
    let swap =
        load.filter(|load| load.swap_total > Bytes::ZERO).map(|load| in_gib("swap", load.swap_used, load.swap_total));
    for text in [memory, swap, driver.map(|driver| format!("driver {driver}"))].into_iter().flatten() {
        if x + 4 + width_of(&text) <= end {
            x = canvas.text(x + 2, 0, &text, Theme::FAINT);
        }
    }
}

/// `RAM 3.2/24 GiB`
fn in_gib(name: &str, used: Bytes, total: Bytes) -> String {
    let [used, total] = [used, total].map(|bytes| {
        let gib = bytes.0 as f64 / Bytes::gib(1).0 as f64;
        format!("{gib:.*}", usize::from(gib < 9.95))
    });
    format!("{name} {used}/{total} GiB")
}

fn status(view: &View, theme: Theme) -> (String, Style) {
    let (playhead, history) = (&view.state.playhead, view.history);
    let position = format!("{} of {}", view.at, history.now);
    if let Some(silence) = view.data.silence() {
        return (format!("stale: no data for {} s", silence.as_secs()), theme.alarm());
    }
    if playhead.playing {
        return (format!("► playing ×{}  {position}", playhead.speed()), theme.accent());
    }
    match (playhead.cursor, view.data.is_live()) {
        (Some(cursor), true) => (format!("paused, {} ago", history.now - cursor), theme.warning()),
        (Some(_), false) => (format!("paused at {position}"), theme.warning()),
        (None, true) => ("● live".into(), theme.accent()),
        (None, false) => {
            let job = history.origin.job.as_ref();
            let first = job.and_then(|job| history.processes.values().find(|listed| listed.process.pid == job.pid));
            match first.and_then(|listed| listed.exit).and_then(|(_, exit)| exit.status) {
                Some(0) => (format!("job ended with status 0 after {}", history.now), Theme::STRONG),
                Some(status) => (format!("job ended with status {status} after {}", history.now), theme.alarm()),
                None if history.ended => (format!("ended after {}", history.now), Theme::STRONG),
                None => (format!("cut short after {}", history.now), theme.warning()),
            }
        }
    }
}
