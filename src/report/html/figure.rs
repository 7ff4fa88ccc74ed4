//! One timeline as SVG, with its axes, its flags and the values that the page shows on hover.

use std::fmt::{self, Display, Formatter};

use super::Text;
use crate::{
    history::Timeline,
    model::{
        bands::Band,
        record::Sample,
        units::{Bytes, Time},
    },
    report::{chart::Life, layout::shorten, words::band_figure},
};

const COLUMNS: usize = 900;
const HEIGHT: f64 = 1000.0;
const LANES: usize = 3;
const LONGEST_LABEL: usize = 24;
/// A character of a label, as a part of the plot's width.
const CHARACTER: f64 = 0.0075;

pub struct Flag {
    pub time: Time,
    /// Its class in the style sheet: `event`, `mark`, `failure` or `peak`.
    pub kind: &'static str,
    pub text: String,
}

pub struct Figure<'a> {
    pub timeline: &'a Timeline,
    pub life: Life,
    /// Drawn if the timeline comes near it.
    pub limit: Option<Bytes>,
    /// The later in the list, the sooner a flag gets room for its label.
    pub flags: Vec<Flag>,
    /// Otherwise only the total means anything.
    pub stacked: bool,
}

impl Display for Figure<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let highs = self.life.highs(self.timeline, COLUMNS);
        let highest = highs.iter().flatten().map(|sample| sample.bands.total()).max().unwrap_or_default();
        let limit = self.limit.filter(|limit| limit.0 / 2 < highest.0);
        let top = highest.max(limit.unwrap_or_default()).0.max(1) as f64 * 1.04;
        let (labels, lanes) = self.labels();
        write!(out, "<figure style=\"--lanes:{lanes}\"><div class=plot data-hover=\"{}\">", Text(self.hover(&highs)))?;

        let step = ((top / 5.0) as u64).checked_next_power_of_two().unwrap_or(1 << 63);
        let from_bottom = |bytes: u64| bytes as f64 / top * 100.0;
        for level in (0..6).map_while(|index| step.checked_mul(index)).filter(|&level| level as f64 <= top) {
            let label = if level == 0 { "0".into() } else { Bytes(level).to_string() };
            write!(out, "<div class=level style=\"bottom:{:.2}%\"><span>{label}</span></div>", from_bottom(level))?;
        }
        self.areas(out, &highs, top)?;
        if let Some(limit) = limit {
            write!(
                out,
                "<div class=limit style=\"bottom:{:.2}%\"><span>limit {limit}</span></div>",
                from_bottom(limit.0)
            )?;
        }
        self.time_axis(out)?;
        writeln!(out, "{labels}<div class=cursor hidden></div></div></figure>")
    }
}

impl Figure<'_> {
    /// Each band is filled from the axis up, the topmost first, so that no seam shows between two.
    fn areas(&self, out: &mut Formatter, highs: &[Option<Sample>], top: f64) -> fmt::Result {
        write!(
            out,
            "<svg viewBox=\"0 0 {COLUMNS} {HEIGHT}\" preserveAspectRatio=none role=img aria-label=\"memory over time\">"
        )?;
        for band in Band::ALL.into_iter().rev() {
            if highs.iter().flatten().all(|sample| sample.bands.get(band) == Bytes::ZERO) {
                continue;
            }
            write!(out, "<path class={} d=\"M0 {HEIGHT}", if self.stacked { band.name() } else { "used" })?;
            let mut last = HEIGHT as u32;
            for (column, high) in highs.iter().enumerate() {
                let below = Band::ALL[..=band as usize].iter().filter_map(|&band| high.map(|it| it.bands.get(band)));
                let y = (HEIGHT * (1.0 - below.sum::<Bytes>().0 as f64 / top)).round() as u32;
                if y != std::mem::replace(&mut last, y) {
                    write!(out, "H{column}V{y}")?;
                }
            }
            write!(out, "H{COLUMNS}V{HEIGHT}Z\"/>")?;
        }
        write!(out, "</svg>")
    }

    fn time_axis(&self, out: &mut Formatter) -> fmt::Result {
        let fractions = [1, 2, 5, 10, 20, 50, 100, 200, 500].map(Time::millis);
        let seconds = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800].map(Time::seconds);
        let hours = [1, 2, 3, 6, 12, 24, 48, 168, 720].map(|hours| Time::seconds(hours * 3600));
        let length = (self.life.to - self.life.from).0;
        let step = fractions.iter().chain(&seconds).chain(&hours).map(|step| step.0).find(|step| length / step < 9);
        let step = step.unwrap_or(length / 8);
        for time in
            (0..10).map(|index| Time(self.life.from.0.div_ceil(step).saturating_add(index).saturating_mul(step)))
        {
            if let Some(fraction) = self.life.fraction(time) {
                let label = if time == Time::ZERO { "0".into() } else { time.to_string() };
                write!(out, "<span class=tick style=\"left:{:.2}%\">{label}</span>", fraction * 100.0)?;
            }
        }
        Ok(())
    }

    fn placed(&self) -> impl DoubleEndedIterator<Item = (f64, &Flag)> {
        self.flags.iter().filter_map(|flag| Some((self.life.fraction(flag.time)?, flag)))
    }

    /// The flags, and how many lanes their labels take. One with no room for a label has its text on hover.
    fn labels(&self) -> (String, usize) {
        let (mut markup, mut lanes) = (Vec::new(), <[Vec<(f64, f64)>; LANES]>::default());
        let mut drawn = std::collections::BTreeSet::new();
        for (at, flag) in self.placed().rev().filter(|(at, flag)| drawn.insert((flag.kind, (at * 300.0) as u32))) {
            let text = shorten(&flag.text, LONGEST_LABEL);
            let width = (text.chars().count() + 2) as f64 * CHARACTER;
            let (side, (left, right)) =
                if at + width > 1.0 { (" flipped", (at - width, at)) } else { ("", (at, at + width)) };
            let is_free = |lane: &Vec<(f64, f64)>| lane.iter().all(|taken| right < taken.0 || taken.1 < left);
            let lane = lanes.iter().position(is_free).inspect(|&lane| lanes[lane].push((left, right)));
            let label = lane.map(|_| format!("<span>{}</span>", Text(&text))).unwrap_or_default();
            let (kind, height) = (flag.kind, lane.map_or(0, |lane| lane + 1));
            markup.push(format!(
                "<div class=\"flag {kind}{side}\" style=\"left:{:.2}%;--lane:{height}\">{label}</div>",
                at * 100.0
            ));
        }
        (markup.concat(), lanes.iter().filter(|lane| !lane.is_empty()).count())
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
