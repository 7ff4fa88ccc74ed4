//! The source lines that hold most, beside the findings on a wide screen.

use super::legend;
use crate::{
    history::change::{Paired, side_by_side},
    model::{
        breakdown::{LINES, Pairing},
        record::Memory,
    },
    tui::{
        draw::{Canvas, Theme},
        state::View,
    },
};

fn largest<'a>(view: &'a View) -> Vec<Paired<'a>> {
    let Some(&series) = view.memories().first().filter(|series| series.memory != Memory::Host) else {
        return Vec::new();
    };
    let peak = view.history.track(series).and_then(|track| track.peak_detail.as_deref());
    side_by_side(&LINES, [view.detail(series), peak], Pairing::SameProcess)
}

pub fn are_known(view: &View) -> bool {
    !largest(view).is_empty()
}

pub fn draw(canvas: &mut Canvas, view: &View) {
    canvas.text(2, 0, "GPU MiB by line", Theme::STRONG);
    let moment = view.moment_name(view.process().map(|(_, process)| process));
    legend::write(canvas, 0, [moment, "peak"].map(String::from), Theme::FAINT);
    let end = canvas.width() - 15;
    for (y, Paired { part, sizes, .. }) in (1..canvas.height()).zip(largest(view)) {
        let x = canvas.fit(2, y, end - 2, &part.name(), Theme::PLAIN);
        canvas.fit(x + 1, y, end - x - 1, part.aside(), Theme::FAINT);
        legend::write(canvas, y, sizes.map(|size| legend::text(size.map(|size| (size, false)))), Theme::PLAIN);
    }
}
