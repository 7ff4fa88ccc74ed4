//! Round numbers for axes, and the short forms of figures.

use crate::model::{
    chart::Unit,
    units::{Bytes, Time},
};

/// A vertical axis whose round values fall on the top edges of rows.
#[derive(Clone, Copy)]
pub struct Scale {
    pub full: Bytes,
    tick: f64,
    pub unit: Unit,
    rows_per_tick: i32,
}

impl Scale {
    pub fn new(highest: Bytes, rows: i32, unit: Unit) -> Self {
        let rows_per_tick = match rows {
            ..4 => rows.max(1),
            4..12 => 2,
            _ => 3,
        };
        let ticks = f64::from(rows.max(1)) / f64::from(rows_per_tick);
        let least = highest.as_mib() / ticks;
        let (mib, finest) = if unit == Unit::GiB { (1024.0, 0.05) } else { (1.0, 1.0) };
        let power = 10f64.powf((least / mib).max(finest).log10().floor());
        let round = [1.0, 1.2, 1.5, 1.6, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0].map(|digit| digit * power * mib);
        let tick = round.into_iter().find(|&tick| tick >= least).unwrap_or(10.0 * power * mib) * f64::from(1 << 20);
        Self { full: Bytes((tick * ticks) as u64), tick: tick / mib / f64::from(1 << 20), unit, rows_per_tick }
    }

    /// The label of a row, counted from 1 at the bottom.
    pub fn label(self, row: i32) -> Option<f64> {
        let value = (self.tick * f64::from(row / self.rows_per_tick) * 100.0).round() / 100.0;
        (row % self.rows_per_tick == 0).then_some(value)
    }
}

/// A figure for a column headed "MiB".
pub fn mib(bytes: Bytes, estimated: bool) -> String {
    let tilde = if estimated && bytes.as_mib() >= 0.95 { "~" } else { "" };
    format!("{tilde}{}", Unit::MiB.figure(bytes))
}

/// `40s`, `12m`, `3h`: it changes seldom, and so needs few frames.
pub fn rough_time(time: Time) -> String {
    let seconds = time.0 / 1_000_000;
    let unit = [86_400, 3_600, 60].into_iter().find(|&unit| seconds >= unit).unwrap_or(10);
    short_time(Time::seconds(seconds / unit * unit))
}

/// `0.25s`, `40s`, `1m30s`, `2h`: with no part that is zero.
pub fn short_time(time: Time) -> String {
    let (minutes, millis) = (time.0 / 60_000_000, time.0 / 1_000 % 60_000);
    let parts = [(minutes / 1_440, 'd'), (minutes / 60 % 24, 'h'), (minutes % 60, 'm')];
    let mut parts: Vec<_> =
        parts.iter().filter(|(count, _)| *count > 0).map(|(n, unit)| format!("{n}{unit}")).collect();
    if millis > 0 || parts.is_empty() {
        parts.push(format!("{}s", millis as f64 / 1e3));
    }
    parts.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_holds_its_peak_and_wastes_at_most_a_third() {
        for rows in 1..60 {
            for highest in (100..200_000).step_by(997).map(Bytes::mib) {
                let full = Scale::new(highest, rows, Unit::of(highest)).full;
                assert!(full + Bytes(1) >= highest && full.0 < highest.0 / 2 * 3, "{highest} in {rows} rows: {full}");
            }
        }
    }

    #[test]
    fn short_forms_drop_only_what_is_zero() {
        assert_eq!([0, 250, 90_000, 7_200_000].map(|n| short_time(Time::millis(n))), ["0s", "0.25s", "1m30s", "2h"]);
        assert_eq!([0, 512, 1 << 19, 5 << 20].map(|n| mib(Bytes(n), true)), ["0", "<1", "<1", "~5"]);
    }
}
