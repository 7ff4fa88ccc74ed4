//! Lays out one timeline for the page: its areas, axes and flags, and the values that are shown on hover.

use std::fmt::Write;

use crate::{
    history::Timeline,
    model::{
        bands::Band,
        chart::time_step,
        record::Sample,
        units::{Bytes, Time},
    },
    report::{chart::Life, layout::shorten, words::band_figure},
};

pub const COLUMNS: usize = 900;
pub const HEIGHT: f64 = 1000.0;
const MOST_TICKS: u64 = 9;
const LANES: usize = 3;
const LONGEST_LABEL: usize = 24;
/// A character of a label, as a part of the plot's width.
const CHARACTER: f64 = 0.0075;

pub struct Flag {
    pub time: Time,
    /// Its class in the style sheet: `event`, `mark`, `failure`, `peak` or `in-use`.
    pub kind: &'static str,
    pub text: String,
}

pub struct Plot<'a> {
    pub timeline: &'a Timeline,
    pub life: Life,
    /// With its name. Drawn if the timeline comes near it.
    pub limit: Option<(&'static str, Bytes)>,
    /// The later in the list, the sooner a flag gets room for its label.
    pub flags: Vec<Flag>,
    /// Otherwise only the total means anything.
    pub stacked: bool,
}

/// A [`Plot`], with everything given its place.
pub struct Figure {
    /// How many rows of flags' labels stand above it.
    pub lanes: usize,
    /// JSON, for `page.js`.
    pub hover: String,
    pub levels: Vec<Label>,
    /// Each area's class in the style sheet, and its SVG path.
    pub areas: Vec<(&'static str, String)>,
    pub limit: Option<Label>,
    pub ticks: Vec<Label>,
    pub flags: Vec<PlacedFlag>,
}

pub struct Label {
    /// How far along its axis it is.
    pub percent: String,
    pub text: String,
}

pub struct PlacedFlag {
    pub kind: &'static str,
    pub label: Label,
    /// Counted from 1. With 0 there was no room for the label, and its text is shown only on hover.
    pub lane: usize,
    /// The label is on the left of the flag's line.
    pub flipped: bool,
}

fn label(fraction: f64, text: String) -> Label {
    Label { percent: format!("{:.2}", fraction * 100.0), text }
}

impl Plot<'_> {
    pub fn lay_out(&self) -> Figure {
        let highs = self.life.highs(self.timeline, COLUMNS);
        let highest = highs.iter().flatten().map(|sample| sample.bands.total()).max().unwrap_or_default();
        let limit = self.limit.filter(|(_, limit)| limit.0 / 2 < highest.0);
        let top = highest.max(limit.unwrap_or_default().1).0.max(1) as f64 * 1.04;
        let step = ((top / 5.0) as u64).checked_next_power_of_two().unwrap_or(1 << 63);
        let levels = (0..6).map_while(|index| step.checked_mul(index)).filter(|&level| level as f64 <= top);
        let at_height =
            |bytes: u64| label(bytes as f64 / top, if bytes == 0 { "0".into() } else { Bytes(bytes).to_string() });
        let flags = self.flags();
        Figure {
            lanes: flags.iter().map(|flag| flag.lane).max().unwrap_or(0),
            hover: self.hover(&highs),
            levels: levels.map(at_height).collect(),
            areas: self.areas(&highs, top),
            limit: limit.map(|(name, limit)| label(limit.0 as f64 / top, format!("{name} {limit}"))),
            ticks: self.ticks(),
            flags,
        }
    }

    /// Each band is filled from the axis up, the topmost first, so that no seam shows between two.
    fn areas(&self, highs: &[Option<Sample>], top: f64) -> Vec<(&'static str, String)> {
        let area = |band: Band| {
            let (mut path, mut last) = (format!("M0 {HEIGHT}"), HEIGHT as u32);
            for (column, high) in highs.iter().enumerate() {
                let below = Band::ALL[..=band as usize].iter().filter_map(|&band| high.map(|it| it.bands.get(band)));
                let y = (HEIGHT * (1.0 - below.sum::<Bytes>().0 as f64 / top)).round() as u32;
                if y != std::mem::replace(&mut last, y) {
                    let _ = write!(path, "H{column}V{y}");
                }
            }
            (if self.stacked { band.name() } else { "used" }, format!("{path}H{COLUMNS}V{HEIGHT}Z"))
        };
        let is_used = |&band: &Band| highs.iter().flatten().any(|sample| sample.bands.get(band) > Bytes::ZERO);
        Band::ALL.into_iter().rev().filter(is_used).map(area).collect()
    }

    fn ticks(&self) -> Vec<Label> {
        let step = time_step(Time((self.life.to - self.life.from).0 / MOST_TICKS + 1)).0;
        let first = self.life.from.0.div_ceil(step);
        let times = (0..=MOST_TICKS).map(|index| Time(first.saturating_add(index).saturating_mul(step)));
        let text = |time: Time| if time == Time::ZERO { "0".into() } else { time.to_string() };
        times.filter_map(|time| Some(label(self.life.fraction(time)?, text(time)))).collect()
    }

    fn placed(&self) -> impl DoubleEndedIterator<Item = (f64, &Flag)> {
        self.flags.iter().filter_map(|flag| Some((self.life.fraction(flag.time)?, flag)))
    }

    /// Gives each label the lowest lane that has room for it. Of flags of one kind that coincide, one is kept.
    fn flags(&self) -> Vec<PlacedFlag> {
        let mut lanes = <[Vec<(f64, f64)>; LANES]>::default();
        let mut drawn = std::collections::BTreeSet::new();
        let distinct = self.placed().rev().filter(|(at, flag)| drawn.insert((flag.kind, (at * 300.0) as u32)));
        let place = |(at, flag): (f64, &Flag)| {
            let text = shorten(&flag.text, LONGEST_LABEL);
            let width = (text.chars().count() + 2) as f64 * CHARACTER;
            let flipped = at + width > 1.0;
            let (left, right) = if flipped { (at - width, at) } else { (at, at + width) };
            let is_free = |lane: &Vec<(f64, f64)>| lane.iter().all(|taken| right < taken.0 || taken.1 < left);
            let lane = lanes.iter().position(is_free).inspect(|&lane| lanes[lane].push((left, right)));
            PlacedFlag { kind: flag.kind, label: label(at, text), lane: lane.map_or(0, |lane| lane + 1), flipped }
        };
        distinct.map(place).collect()
    }

    /// `runs`: where each run of equal columns starts, its total and its bands. All sizes are already text.
    fn hover(&self, highs: &[Option<Sample>]) -> String {
        let mut runs: Vec<(usize, Vec<String>)> = Vec::new();
        for (column, high) in highs.iter().enumerate() {
            let figures = high.iter().flat_map(|sample| {
                let bands = Band::ALL.into_iter().filter(|_| self.stacked).map(|band| band_figure(sample, band));
                [sample.bands.total().to_string()].into_iter().chain(bands)
            });
            runs.push((column, figures.collect()));
        }
        runs.dedup_by(|later, earlier| later.1 == earlier.1);
        let flags: Vec<_> =
            self.placed().map(|(at, flag)| ((at * COLUMNS as f64) as usize, shorten(&flag.text, 80))).collect();
        let (from, to) = (self.life.from.as_seconds(), self.life.to.as_seconds());
        serde_json::json!({ "columns": COLUMNS, "from": from, "to": to, "runs": runs, "flags": flags }).to_string()
    }
}
