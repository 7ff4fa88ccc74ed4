//! A small stacked timeline in ASCII, which survives any terminal, mail or bug tracker.

use super::layout::{Page, WIDTH, glyph};
use crate::{
    history::{History, ProcessHistory, Timeline, parts},
    model::{
        bands::Band,
        record::{Memory, Sample},
        units::{Bytes, Time},
    },
};

const GUTTER: usize = 10;
const COLUMNS: usize = WIDTH - GUTTER - 1;

/// The stretch that a chart covers.
#[derive(Clone, Copy)]
pub struct Life {
    pub from: Time,
    pub to: Time,
}

impl Life {
    pub fn of(history: &History, past: &ProcessHistory, memory: Memory) -> Self {
        let from = past.start().unwrap_or_default();
        let last = past.tracks.values().filter_map(|track| Some(track.timeline.last()?.time)).max().unwrap_or(from);
        let to = past.exit.map_or(history.now, |(time, _)| time).max(last) + Time(1);
        Self { from: if memory == Memory::Host { from } else { past.chart_start(&(from..to)) }, to }
    }

    /// How far along `time` is, from 0 to just under 1.
    pub fn fraction(self, time: Time) -> Option<f64> {
        (self.from..self.to).contains(&time).then(|| (time - self.from).0 as f64 / (self.to - self.from).0 as f64)
    }

    /// The highest sample of each of `count` columns, with the most that was in use there.
    pub fn highs(self, timeline: &Timeline, count: usize) -> Vec<Option<Sample>> {
        parts(self.from, self.to, count).map(|(from, to)| timeline.column(from, to)).collect()
    }
}

/// `flags` go on the axis; a later one covers an earlier.
pub fn draw(page: &mut Page, timeline: &Timeline, life: Life, rows: usize, flags: &[(Time, char)]) {
    let highs = life.highs(timeline, COLUMNS);
    let top = highs.iter().flatten().map(|sample| sample.bands.total()).max().unwrap_or_default();
    if top == Bytes::ZERO {
        return;
    }
    for row in (0..rows).rev() {
        let label = if row + 1 == rows { top.to_string() } else { String::new() };
        let cells: String = highs.iter().map(|high| high.map_or(' ', |high| cell(&high, top, row, rows))).collect();
        page.line(&format!("{label:>width$} |{cells}", width = GUTTER - 1));
    }
    let mut axis = ['-'; COLUMNS];
    for (fraction, flag) in flags.iter().filter_map(|&(time, flag)| Some((life.fraction(time)?, flag))) {
        axis[((fraction * COLUMNS as f64) as usize).min(COLUMNS - 1)] = flag;
    }
    page.line(&format!("{:>width$} +{}", 0, String::from_iter(axis), width = GUTTER - 1));
    page.line(&format!("{:GUTTER$} {:<12}{:>width$}", "", life.from, life.to - Time(1), width = COLUMNS - 12));
}

/// The band that fills most of the cell. A cell that is less than half full stays empty, but for the lowest.
fn cell(sample: &Sample, top: Bytes, row: usize, rows: usize) -> char {
    let height = top.0 as f64 / rows as f64;
    let (floor, ceiling) = (height * row as f64, height * (row + 1) as f64);
    let mut base = 0.0_f64;
    let shares = Band::ALL.map(|band| {
        let below = base;
        base += sample.bands.get(band).0 as f64;
        (band, base.min(ceiling) - below.max(floor))
    });
    let is_filled = base > floor && (row == 0 || base >= floor + height / 2.0);
    shares.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| is_filled).map_or(' ', |(band, _)| glyph(band))
}
