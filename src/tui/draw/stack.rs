//! Stacked layers, as a column of a chart, cut to an eighth of a cell, or as a bar.

use ratatui::style::{Color, Style};

use super::{Canvas, Ink};
use crate::model::units::Bytes;

const RISING: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// One cell of a stack. It can show two layers: `near` fills some eighths, and `far`, if any, the rest.
#[derive(Debug, PartialEq)]
struct Slice {
    near: usize,
    eighths: usize,
    far: Option<usize>,
}

impl Slice {
    /// The layer that has most of the cell.
    fn main(&self) -> usize {
        self.far.filter(|_| self.eighths < 4).unwrap_or(self.near)
    }

    fn is_sliver(&self) -> bool {
        self.far.is_none() && self.eighths < 4
    }
}

/// Cuts a stack into cells, on a scale where `full` takes `cells`. Anything above zero shows.
fn slices(sizes: [Bytes; 6], full: Bytes, cells: i32) -> impl Iterator<Item = Slice> {
    let all = cells.max(0) as usize * 8;
    let mut sum = Bytes::ZERO;
    let edges = sizes.map(|size| {
        sum += size;
        let edge = (sum.0 as f64 / full.0.max(1) as f64 * all as f64).round() as usize;
        edge.max(usize::from(sum > Bytes::ZERO)).min(all)
    });
    (0..edges[5].div_ceil(8)).map(move |cell| {
        // Most cells lie inside one layer.
        let lowest = edges.iter().take_while(|&&edge| edge <= cell * 8).count();
        if edges[lowest] >= cell * 8 + 8 {
            return Slice { near: lowest, eighths: 8, far: None };
        }
        let within = |edge: usize| edge.clamp(cell * 8, cell * 8 + 8);
        let share = |layer: usize| within(edges[layer]) - within(if layer == 0 { 0 } else { edges[layer - 1] });
        let largest = |but: Option<usize>| {
            (0..6).rev().filter(|&layer| Some(layer) != but && share(layer) > 0).max_by_key(|&layer| share(layer))
        };
        let (filled, first) = (within(edges[5]) - cell * 8, largest(None).unwrap_or(0));
        // In the bottom row, the lowest layer is drawn even if two larger ones share the cell. Otherwise the context
        // would vanish from the chart whenever the total grew.
        let floor = (0..first).find(|&layer| share(layer) > 0).filter(|_| cell == 0);
        match floor.or(largest(Some(first))).filter(|_| filled == 8) {
            Some(second) => {
                let (near, far) = (first.min(second), first.max(second));
                Slice { near, eighths: share(near) + (8 - share(near) - share(far)) / 2, far: Some(far) }
            }
            None => Slice { near: first, eighths: filled, far: None },
        }
    })
}

impl Canvas<'_> {
    /// Fills column `x` from the bottom. `full` is the canvas's height.
    pub fn column(&mut self, x: i32, sizes: [Bytes; 6], inks: &[Ink; 6], full: Bytes) {
        for (y, slice) in (0..self.height()).rev().zip(slices(sizes, full, self.height())) {
            if self.theme.is_smooth() {
                // A full cell takes its colour as background too, for fonts whose blocks leave gaps.
                let behind = slice.far.or((slice.eighths == 8).then_some(slice.near));
                let behind = behind.map_or(Color::Reset, |layer| inks[layer].colour);
                self.put(x, y, RISING[slice.eighths - 1], Style::new().fg(inks[slice.near].colour).bg(behind));
            } else {
                let ink = inks[slice.main()];
                self.put(x, y, if slice.is_sliver() { '_' } else { ink.texture }, Style::new().fg(ink.colour));
            }
        }
    }

    /// Fills the first row from the left, by whole cells. `full` is the canvas's width.
    pub fn bar(&mut self, sizes: [Bytes; 6], inks: &[Ink; 6], full: Bytes) {
        for (x, slice) in (0..).zip(slices(sizes, full, self.width())) {
            let ink = inks[slice.main()];
            if !slice.is_sliver() {
                self.put(x, 0, ink.texture, Style::new().fg(ink.colour));
            } else if x == 0 {
                self.put(x, 0, '▖', Style::new().fg(ink.colour));
            }
        }
    }

    pub fn plain_bar(&mut self, size: Bytes, ink: Ink, full: Bytes) {
        self.bar(std::array::from_fn(|layer| if layer == 0 { size } else { Bytes::ZERO }), &[ink; 6], full);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(sizes: [u64; 6], full: u64, cells: i32) -> Vec<(usize, usize, Option<usize>)> {
        slices(sizes.map(Bytes), Bytes(full), cells).map(|slice| (slice.near, slice.eighths, slice.far)).collect()
    }

    #[test]
    fn edges_fall_on_the_nearest_eighth() {
        assert_eq!(cut([11, 0, 10, 0, 0, 0], 32, 4), [(0, 8, None), (0, 3, Some(2)), (2, 5, None)]);
    }

    #[test]
    fn the_lowest_layer_stays_visible_under_larger_ones() {
        assert_eq!(cut([1, 0, 0, 4, 3, 0], 8, 1), [(0, 2, Some(3))]);
    }

    #[test]
    fn a_tiny_total_shows_and_nothing_shows_nothing() {
        assert_eq!(cut([0, 0, 0, 1, 0, 0], 1 << 30, 4), [(3, 1, None)]);
        assert_eq!(cut([0; 6], 0, 4), []);
    }
}
