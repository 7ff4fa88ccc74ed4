//! The figures beside a chart: each layer at this moment and at the peak.

use super::WIDE;
use crate::{
    model::{chart::Unit, units::Bytes},
    tui::draw::{Canvas, Ink, Theme, width_of},
};

const FIGURE: i32 = 7;
/// The second column: a part's size at the moment of the total's peak, which need not be the part's own highest.
pub const AT_PEAK: &str = "at peak";

/// A size, and whether it is an estimate.
pub type Figure = Option<(Bytes, bool)>;

pub struct Layer {
    pub ink: Ink,
    pub name: String,
    pub figures: [Figure; 2],
    /// What belongs in it cannot be seen, so 0 would be a guess.
    pub unknown: [bool; 2],
    /// What it is made of, largest first. Shown in the rows that are spare.
    pub parts: Vec<(String, [Figure; 2])>,
}

fn largest(figures: [Figure; 2]) -> Bytes {
    figures.into_iter().flatten().map(|(size, _)| size).max().unwrap_or_default()
}

/// How much of a screen of this width the legend takes.
pub fn width(screen: i32) -> i32 {
    match screen {
        ..56 => 0,
        56..100 => 32,
        100..WIDE => 41,
        _ => 48,
    }
}

/// `layers` are in the order that they stack, top first.
pub fn draw(canvas: &mut Canvas, (moment, unit): (&str, Unit), total: [Figure; 2], layers: Vec<Layer>) {
    draw_heading(canvas, (moment, unit), &layers, canvas.height() - 1);
    draw_rows(canvas, ("total", total), layers, unit);
}

/// As [`draw`], where the total matters more than any layer: if rows are short, the smallest layers go before it.
pub fn draw_with_total(
    canvas: &mut Canvas,
    (moment, unit): (&str, Unit),
    name: &str,
    total: [Figure; 2],
    mut layers: Vec<Layer>,
) {
    draw_heading(canvas, (moment, unit), &layers, (canvas.height() - 2).max(0));
    while layers.len() as i32 > canvas.height() - 2
        && let Some(smallest) = (0..layers.len()).min_by_key(|&index| largest(layers[index].figures))
    {
        layers.remove(smallest);
    }
    draw_rows(canvas, (name, total), layers, unit);
}

/// It says so when the layers that hold something do not fit in `rows`.
fn draw_heading(canvas: &mut Canvas, (moment, unit): (&str, Unit), layers: &[Layer], rows: i32) {
    write(canvas, 0, [moment, AT_PEAK].map(String::from), Theme::FAINT);
    let filled = layers.iter().filter(|layer| largest(layer.figures) > Bytes::ZERO).count() as i32;
    canvas.text(1, 0, &if filled > rows { format!("{unit}, top {rows}") } else { unit.to_string() }, Theme::FAINT);
}

fn draw_rows(canvas: &mut Canvas, (name, total): (&str, [Figure; 2]), mut layers: Vec<Layer>, unit: Unit) {
    let text = |figure| text(figure, unit);
    let mut rows = canvas.height() - 1;
    // When rows are short: empty layers go, then the total, and last the smallest layers.
    while layers.len() as i32 >= rows {
        let Some((index, smallest)) = layers.iter().enumerate().min_by_key(|(_, layer)| largest(layer.figures)) else {
            break;
        };
        if largest(smallest.figures) > Bytes::ZERO && layers.len() as i32 == rows {
            break;
        }
        layers.remove(index);
    }
    let mut y = 1;
    if rows > layers.len() as i32 {
        canvas.text(1, y, name, Theme::STRONG);
        write(canvas, y, total.map(text), Theme::STRONG);
        (y, rows) = (y + 1, rows - 1);
    }
    let mut sizes: Vec<_> =
        layers.iter().flat_map(|layer| &layer.parts).map(|(_, figures)| largest(*figures)).collect();
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    // One row stays empty, to part this legend from the next.
    let mut spare = if canvas.width() > width(80) { (rows - 1 - layers.len() as i32).max(0) as usize } else { 0 };
    let least = sizes.get(spare.saturating_sub(1)).copied().unwrap_or_default().max(Bytes::mib(1));
    let names_end = canvas.width() - 2 - 2 * FIGURE;
    for layer in layers {
        let style = if largest(layer.figures) > Bytes::ZERO { Theme::PLAIN } else { Theme::FAINT };
        canvas.swatch(1, y, layer.ink);
        let figures = [0, 1].map(|side| if layer.unknown[side] { "?".into() } else { text(layer.figures[side]) });
        canvas.fit(4, y, names_end + FIGURE - 5 - width_of(&figures[0]), &layer.name, style);
        write(canvas, y, figures, style);
        y += 1;
        for (name, figures) in layer.parts.iter().filter(|(_, figures)| largest(*figures) >= least).take(spare) {
            canvas.fit(6, y, names_end - 5, name, Theme::FAINT);
            write(canvas, y, figures.map(text), Theme::FAINT);
            (y, spare) = (y + 1, spare - 1);
        }
    }
}

pub fn text(figure: Figure, unit: Unit) -> String {
    let Some((size, estimated)) = figure else { return "-".into() };
    let figure = unit.figure(size);
    if estimated && size > Bytes::ZERO && !figure.starts_with('<') { format!("~{figure}") } else { figure }
}

pub fn write(canvas: &mut Canvas, y: i32, [first, second]: [String; 2], style: ratatui::style::Style) {
    canvas.right(canvas.width() - 2 - FIGURE, y, &first, style);
    canvas.right(canvas.width() - 1, y, &second, style);
}
