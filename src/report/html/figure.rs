//! Lays out a stacked chart for the page: its areas, axes and flags, and the values that are shown on hover.

use std::fmt::Write;

use serde::Serialize;

use crate::{
    history::Timeline,
    model::{
        bands::Band,
        chart::{Unit, time_step},
        units::{Bytes, Time},
    },
    report::{
        chart::Life,
        layout::shorten,
        words::{band_figure, or_absent},
    },
};

pub const COLUMNS: usize = 800;
/// Those that a zoom shows.
const FINE_COLUMNS: usize = 4 * COLUMNS;
pub const HEIGHT: f64 = 1000.0;
const MOST_TICKS: u64 = 9;
const LANES: usize = 3;
const LONGEST_LABEL: usize = 32;
const LONGEST_TIP: usize = 80;
/// A character of a label, as a part of the plot's width.
const CHARACTER: f64 = 0.0088;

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
    /// The scale reaches at least this.
    pub top: Bytes,
    /// It has finer columns too, which take room.
    pub zooms_in: bool,
}

/// A chart, with everything given its place.
pub struct Figure {
    /// How many rows of flags' labels stand above it.
    pub lanes: usize,
    pub columns: usize,
    /// JSON, for `page.js`.
    pub hover: String,
    /// The same with more columns, and their areas.
    pub fine: Option<String>,
    pub levels: Vec<Label>,
    /// Each area's class in the style sheet, and its SVG path.
    pub areas: Vec<(String, String)>,
    /// Each class with its name, from the bottom up.
    pub legend: Vec<(String, String)>,
    pub limit: Option<Label>,
    pub ticks: Vec<Label>,
    /// Rows of named stretches under the axis, each with its width in per cent.
    pub spans: Vec<Vec<(Label, f64)>>,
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

/// What `page.js` shows under the pointer. All sizes are already text.
#[derive(Default, Serialize)]
pub struct Hover {
    /// The class in the style sheet, the name and an aside of each kind of row.
    keys: Vec<[String; 3]>,
    /// From a column on: a title, a total, and rows that each have a key and a figure.
    runs: Vec<(usize, Tip)>,
    /// On a timeline, where the time is the title: the seconds at its two ends, and its flags by column.
    seconds: [f64; 2],
    flags: Vec<(usize, String)>,
}

type Tip = (Option<String>, String, Vec<(usize, String)>);

impl Hover {
    pub fn add(
        &mut self,
        column: usize,
        title: Option<&str>,
        total: &str,
        rows: impl Iterator<Item = ([String; 3], String)>,
    ) {
        let row = |(key, figure): ([String; 3], String)| {
            let key = key.map(|text| shorten(&text, LONGEST_TIP));
            let known = self.keys.iter().position(|known| *known == key).unwrap_or(self.keys.len());
            self.keys.extend((known == self.keys.len()).then_some(key));
            (known, figure)
        };
        let tip = (title.map(|title| shorten(title, LONGEST_TIP)), total.to_owned(), rows.map(row).collect());
        if self.runs.last().is_none_or(|(_, last)| *last != tip) {
            self.runs.push((column, tip));
        }
    }
}

pub fn label(fraction: f64, text: String) -> Label {
    Label { percent: format!("{:.2}", fraction * 100.0), text }
}

impl Figure {
    /// Each layer has its class in the style sheet and its name, and each column a size for each layer, or none. A flag
    /// has its place from 0 to 1, its class and its text.
    pub fn new<'a>(
        layers: &[(String, String)],
        columns: &[&[Bytes]],
        (least_top, limit): (Bytes, Option<(&str, Bytes)>),
        flags: impl DoubleEndedIterator<Item = (f64, &'static str, &'a str)>,
        hover: &Hover,
    ) -> Self {
        let highest: Bytes = columns.iter().map(|sizes| sizes.iter().copied().sum()).fold(least_top, Bytes::max);
        let (limit, unit) = (limit.filter(|(_, limit)| limit.0 / 2 < highest.0), Unit::of(highest));
        let top = highest.max(limit.unwrap_or_default().1).0.max(1) as f64 * 1.04;
        let step = ((top / 5.0) as u64).checked_next_power_of_two().unwrap_or(1 << 63).max(Bytes::mib(1).0);
        let levels = (0..6).map_while(|index| step.checked_mul(index)).filter(|&level| level as f64 <= top);
        let at_height = |bytes: u64| label(bytes as f64 / top, unit.size(Bytes(bytes)).replace(".00", ""));
        let is_used = |&layer: &usize| columns.iter().any(|sizes| sizes.get(layer) > Some(&Bytes::ZERO));
        let used: Vec<_> = (0..layers.len()).rev().filter(is_used).collect();
        let is_first = |&&layer: &&usize| used.iter().all(|&other| other >= layer || layers[other] != layers[layer]);
        let flags = place_flags(flags);
        Self {
            lanes: flags.iter().map(|flag| flag.lane).max().unwrap_or(0),
            columns: columns.len(),
            hover: serde_json::json!(hover).to_string(),
            fine: None,
            levels: levels.map(at_height).collect(),
            areas: used.iter().map(|&layer| (layers[layer].0.clone(), outline(columns, layer, top))).collect(),
            legend: used.iter().rev().filter(is_first).map(|&layer| layers[layer].clone()).collect(),
            limit: limit.map(|(name, limit)| label(limit.0 as f64 / top, format!("{name} {limit}"))),
            ticks: Vec::new(),
            spans: Vec::new(),
            flags,
        }
    }
}

/// Each layer is filled from the axis up, the topmost first, so that no seam shows between two.
fn outline(columns: &[&[Bytes]], layer: usize, top: f64) -> String {
    let (mut path, mut last) = (format!("M0 {HEIGHT}"), HEIGHT as u32);
    for (column, sizes) in columns.iter().enumerate() {
        let below: Bytes = sizes.iter().take(layer + 1).copied().sum();
        let y = (HEIGHT * (1.0 - below.0 as f64 / top)).round() as u32;
        if y != std::mem::replace(&mut last, y) {
            let _ = write!(path, "H{column}V{y}");
        }
    }
    format!("{path}H{}V{HEIGHT}Z", columns.len())
}

/// Gives each label the lowest lane that has room for it, the last first. Of flags of one kind that coincide, one is kept.
fn place_flags<'a>(flags: impl DoubleEndedIterator<Item = (f64, &'static str, &'a str)>) -> Vec<PlacedFlag> {
    let mut lanes = <[Vec<(f64, f64)>; LANES]>::default();
    let mut drawn = std::collections::BTreeSet::new();
    let distinct = flags.rev().filter(|&(at, kind, _)| drawn.insert((kind, (at * 300.0) as u32)));
    let place = |(at, kind, text): (f64, &'static str, &str)| {
        let text = shorten(text, LONGEST_LABEL);
        let width = (text.chars().count() + 2) as f64 * CHARACTER;
        let flipped = at + width > 1.0;
        let (left, right) = if flipped { (at - width, at) } else { (at, at + width) };
        let is_free = |lane: &Vec<(f64, f64)>| lane.iter().all(|taken| right < taken.0 || taken.1 < left);
        let lane = lanes.iter().position(is_free).inspect(|&lane| lanes[lane].push((left, right)));
        PlacedFlag { kind, label: label(at, text), lane: lane.map_or(0, |lane| lane + 1), flipped }
    };
    distinct.map(place).collect()
}

impl Plot<'_> {
    pub fn lay_out(&self) -> Figure {
        let figure = self.in_columns(COLUMNS);
        // The script pairs the areas up, so both must have the same layers.
        let fine = self.zooms_in.then(|| self.in_columns(FINE_COLUMNS)).filter(|it| it.legend == figure.legend);
        let fine = fine.map(|it| {
            let areas: Vec<_> = it.areas.iter().map(|(_, outline)| outline).collect();
            format!(r#"{{"columns":{FINE_COLUMNS},"hover":{},"areas":{}}}"#, it.hover, serde_json::json!(areas))
        });
        Figure { fine, ..figure }
    }

    fn in_columns(&self, count: usize) -> Figure {
        let flags = self.flags.iter().filter_map(|it| Some((self.life.fraction(it.time)?, it.kind, &*it.text)));
        let mut hover = Hover {
            seconds: [self.life.from, self.life.to].map(Time::as_seconds),
            flags: flags
                .clone()
                .map(|(at, _, text)| ((at * count as f64) as usize, shorten(text, LONGEST_TIP)))
                .collect(),
            ..Hover::default()
        };
        let bands = if self.stacked { &Band::ALL[..] } else { &[] };
        let mut columns = Vec::new();
        for (column, high) in self.life.highs(self.timeline, count).into_iter().enumerate() {
            let row =
                |&band: &Band| Some(([band.name(), band.name(), ""].map(String::from), band_figure(&high?, band)));
            let total = high.map(|high| high.bands.total());
            hover.add(column, None, &or_absent(total), bands.iter().rev().filter_map(row));
            let sizes = bands.iter().filter_map(|&band| Some(high?.bands.get(band)));
            columns.push(sizes.chain(total.filter(|_| !self.stacked)).collect::<Vec<_>>());
        }
        let names = bands.iter().map(|band| band.name()).chain((!self.stacked).then_some("used"));
        let layers: Vec<_> = names.map(|name| (name.to_owned(), name.to_owned())).collect();
        let columns: Vec<_> = columns.iter().map(Vec::as_slice).collect();
        Figure { ticks: self.ticks(), ..Figure::new(&layers, &columns, (self.top, self.limit), flags, &hover) }
    }

    fn ticks(&self) -> Vec<Label> {
        let step = time_step(Time((self.life.to - self.life.from).0 / MOST_TICKS + 1)).0;
        let first = self.life.from.0.div_ceil(step);
        let times = (0..=MOST_TICKS).map(|index| Time(first.saturating_add(index).saturating_mul(step)));
        let text = |time: Time| if time == Time::ZERO { "0".into() } else { time.to_string() };
        times.filter_map(|time| Some(label(self.life.fraction(time)?, text(time)))).collect()
    }
}
