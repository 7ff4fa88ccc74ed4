//! Stacked layers, as a column of a chart, cut to an eighth of a cell, or as a bar.

use ratatui::style::{Color, Style};

use super::{Canvas, Ink};
use crate::model::units::Bytes;

pub const RISING: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// One cell of a stack. It can show two layers: `near` fills some eighths, and `far`, if any, the rest.
#[derive(Debug, PartialEq)]
struct Slice {
    near: usize,
    eighths: usize,
    far: Option<usize>,
}

impl Slice {
    fn is_sliver(&self) -> bool {
        self.far.is_none() && self.eighths < 4
    }
}

/// Cuts a stack into cells, on a scale where `full` takes `cells`. Any total above zero shows, and no layer is left out
/// while a smaller one is drawn. Unless `shares_cells`, a cell has one layer.
fn slices(sizes: &[Bytes], full: Bytes, cells: i32, shares_cells: bool) -> Vec<Slice> {
    let all = cells.max(0) as usize * 8;
    let mut sum = Bytes::ZERO;
    let top_of = |layer: usize| {
        sum += sizes[layer];
        (layer, ((sum.0 as f64 / full.0.max(1) as f64 * all as f64).round() as usize).max(1).min(all))
    };
    let mut tops: Vec<_> = (0..sizes.len()).filter(|&layer| sizes[layer] > Bytes::ZERO).map(top_of).collect();
    let height = tops.last().map_or(0, |&(_, top)| top);
    loop {
        let cut: Vec<_> = (0..height.div_ceil(8)).map(|cell| slice(&tops, sizes, cell * 8, shares_cells)).collect();
        let is_drawn = |layer: usize| cut.iter().any(|slice| slice.near == layer || slice.far == Some(layer));
        let largest_hidden = (0..sizes.len()).filter(|&layer| !is_drawn(layer)).map(|layer| sizes[layer]).max();
        let drawn = tops.iter().enumerate().filter(|(_, (layer, _))| is_drawn(*layer));
        match drawn.map(|(index, &(layer, _))| (sizes[layer], index)).min() {
            // The smallest gives its room to a neighbour.
            Some((size, index)) if Some(size) < largest_hidden && tops.len() > 1 => drop(tops.remove(index)),
            _ => return cut,
        }
        tops.last_mut().into_iter().for_each(|(_, top)| *top = height);
    }
}

/// The cell that starts `from` eighths up. `tops` has each layer with its upper edge.
fn slice(tops: &[(usize, usize)], sizes: &[Bytes], from: usize, shares_cells: bool) -> Slice {
    let within = |edge: usize| edge.clamp(from, from + 8);
    let filled = tops.last().map_or(0, |&(_, top)| within(top) - from);
    let (mut bottom, mut best) = (0, [None; 2]);
    for &(layer, top) in tops {
        let share = within(top) - within(bottom);
        // A layer whose middle is here may show nowhere else, so it goes first, unless that would swell it too much.
        let is_at_home = (from * 2..from * 2 + 16).contains(&(bottom + top)) && share * 3 >= filled;
        let claim = (share > 0).then_some((is_at_home.then_some(sizes[layer]), share, layer, within(top) - from));
        best = [best[0].max(claim), best[1].max(best[0].min(claim))];
        bottom = top;
    }
    match best.map(|claim| claim.map(|(.., layer, eighths)| (layer, eighths))) {
        [Some(first), Some(second)] if shares_cells && filled == 8 => {
            let ((near, eighths), (far, _)) = (first.min(second), first.max(second));
            Slice { near, eighths, far: Some(far) }
        }
        [first, _] => Slice { near: first.map_or(0, |(layer, _)| layer), eighths: filled, far: None },
    }
}

impl Canvas<'_> {
    /// Fills column `x` from the bottom, with an ink for each size. `full` is the canvas's height.
    pub fn column(&mut self, x: i32, sizes: &[Bytes], inks: &[Ink], full: Bytes) {
        for (y, slice) in (0..self.height()).rev().zip(slices(sizes, full, self.height(), self.theme.is_smooth())) {
            let ink = inks[slice.near];
            if self.theme.is_smooth() {
                // A full cell takes its colour as background too, for fonts whose blocks leave gaps.
                let behind = slice.far.or((slice.eighths == 8).then_some(slice.near));
                let behind = behind.map_or(Color::Reset, |layer| inks[layer].colour);
                self.put(x, y, RISING[slice.eighths - 1], Style::new().fg(ink.colour).bg(behind));
            } else {
                self.put(x, y, if slice.is_sliver() { '_' } else { ink.texture }, Style::new().fg(ink.colour));
            }
        }
    }

    /// Fills the first row from the left, by whole cells. `full` is the canvas's width.
    pub fn bar(&mut self, sizes: &[Bytes], inks: &[Ink], full: Bytes) {
        for (x, slice) in (0..).zip(slices(sizes, full, self.width(), false)) {
            let ink = inks[slice.near];
            if !slice.is_sliver() || x == 0 {
                self.put(x, 0, if slice.is_sliver() { '▖' } else { ink.texture }, Style::new().fg(ink.colour));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(sizes: [u64; 6], full: u64, cells: i32) -> Vec<(usize, usize, Option<usize>)> {
        let slices = slices(&sizes.map(Bytes), Bytes(full), cells, true);
        slices.iter().map(|slice| (slice.near, slice.eighths, slice.far)).collect()
    }

    #[test]
    fn edges_fall_on_the_nearest_eighth() {
        assert_eq!(cut([11, 0, 10, 0, 0, 0], 32, 4), [(0, 8, None), (0, 3, Some(2)), (2, 5, None)]);
    }

    #[test]
    fn no_layer_is_left_out_while_a_smaller_one_is_drawn() {
        for seed in 0..20_000 {
            let sizes = [1, 6, 36, 216, 1296, 7776].map(|digit| [0, 150, 608, 2_561, 5_000, 30_000][seed / digit % 6]);
            let cut = cut(sizes, 80_000.max(sizes.iter().sum()), 3 + seed as i32 % 7);
            let is_drawn = |layer: &usize| cut.iter().any(|&(near, _, far)| near == *layer || far == Some(*layer));
            let (drawn, hidden): (Vec<_>, Vec<_>) = (0..6).partition(is_drawn);
            assert!(drawn.iter().all(|&it| hidden.iter().all(|&other| sizes[it] >= sizes[other])), "{sizes:?}");
        }
        assert_eq!(cut([1, 0, 0, 4, 3, 0], 8, 1), [(3, 5, Some(4))]);
    }

    #[test]
    fn a_tiny_total_shows_and_nothing_shows_nothing() {
        assert_eq!(cut([0, 0, 0, 1, 0, 0], 1 << 30, 4), [(3, 1, None)]);
        assert_eq!(cut([0; 6], 0, 4), []);
    }
}
