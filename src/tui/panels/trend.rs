//! A few cells that show where a process's memory has been going.

use crate::{
    history::{Span, Timeline},
    model::units::{Bytes, Time},
    tui::draw::{Canvas, RISING},
};

const LOOKS_BACK: Time = Time::seconds(300);

/// The highest total in each stretch up to `at`; under an alarm the most in use, since a leak can hide in a pool. The
/// lowest is at the bottom, and a rise of under a tenth stays low.
pub fn draw(canvas: &mut Canvas, timeline: &Timeline, at: Time, is_alarm: bool) {
    let style = if is_alarm { canvas.theme.alarm() } else { canvas.theme.accent() };
    let Some(start) = timeline.start().filter(|&start| start <= at && canvas.width() > 0) else { return };
    let spans = timeline.columns(start.max(at - LOOKS_BACK), at + Time(1), canvas.width() as usize);
    let fullest = spans.iter().flatten().map(Span::fullest);
    let sizes: Vec<_> = fullest.map(|bands| if is_alarm { bands.in_use() } else { bands.total() }).collect();
    let (low, high) =
        (sizes.iter().copied().min().unwrap_or_default(), sizes.iter().copied().max().unwrap_or_default());
    let range = (high - low).max(Bytes(high.0 / 10)).0.max(1) as f64;
    // The top eighths stay empty, to part one row from the next.
    let levels = if canvas.theme.is_smooth() { &RISING[..6] } else { &['_', '_', '.', '-', '-', '^'] };
    for (x, size) in (0..).zip(sizes) {
        canvas.put(x, 0, levels[((size - low).0 as f64 / range * 5.0).round() as usize], style);
    }
}
