//! The source lines that hold most, beside the findings on a wide screen.

use super::legend;
use crate::{
    model::{
        record::{Memory, Place},
        units::Bytes,
    },
    tui::{
        draw::{Canvas, Theme},
        state::{View, detail_table},
    },
};

fn largest<'a>(view: &'a View) -> Vec<(&'a Place, [Option<Bytes>; 2])> {
    let Some(&series) = view.memories().first().filter(|series| series.memory != Memory::Host) else {
        return Vec::new();
    };
    detail_table::lines([
        view.detail(series),
        view.history.track(series).and_then(|track| track.peak_detail.as_deref()),
    ])
}

pub fn are_known(view: &View) -> bool {
    !largest(view).is_empty()
}

pub fn draw(canvas: &mut Canvas, view: &View) {
    canvas.text(2, 0, "GPU MiB by line", Theme::STRONG);
    let moment = view.moment_name(view.process().map(|(_, process)| process));
    legend::write(canvas, 0, [moment, "peak"].map(String::from), Theme::FAINT);
    let end = canvas.width() - 15;
    for (y, (place, sizes)) in (1..canvas.height()).zip(largest(view)) {
        let x = canvas.fit(2, y, end - 2, &place.to_string(), Theme::PLAIN);
        canvas.fit(x + 1, y, end - x - 1, if place.line > 0 { &place.function } else { "" }, Theme::FAINT);
        legend::write(canvas, y, sizes.map(|size| legend::text(size.map(|size| (size, false)))), Theme::PLAIN);
    }
}
