//! The charts of steps on the page: a bar for each, and the insides of those that were kept.

use super::figure::{COLUMNS, Figure, Hover, Label, label};
use crate::{
    history::{
        StepHistory,
        step_charts::{Flag, Picture, StepBars, StepProfile},
    },
    model::{chart::Colour, record::StepInside, units::Bytes},
    report::layout::Table,
};

const MOST_REMARKS: usize = 12;
const MOST_ALIVE: usize = 8;

pub struct Steps {
    pub tally: String,
    pub figure: Figure,
    pub remarks: Vec<String>,
    pub insides: Vec<Inside>,
}

pub struct Inside {
    pub title: String,
    /// Why it was kept: `highest, latest`.
    pub why: String,
    pub figure: Figure,
    /// What is alive at the failure or the peak, for a page that is printed or has no scripts.
    pub alive_title: String,
    pub alive: Table,
}

impl Steps {
    pub fn of(history: &StepHistory, limit: Option<(&str, Bytes)>) -> Option<Self> {
        let bars = StepBars::of(history)?;
        let picture = bars.picture(0, bars.count(), COLUMNS);
        let figure = figure(&picture, None, |hover, column, index| {
            let bar = &bars.0[index];
            let facts =
                bar.facts(picture.unit).into_iter().map(|(name, value)| (["", name, ""].map(String::from), value));
            hover.add(column, Some(&bar.name()), "", facts);
        });
        let mut remarks: Vec<_> = bars.remarks().into_iter().map(|(_, words)| words).collect();
        let more = remarks.drain(remarks.len().min(MOST_REMARKS)..).count();
        remarks.extend((more > 0).then(|| format!("and {more} more")));

        let mut kept: Vec<(String, &StepInside)> = Vec::new();
        for (why, inside) in StepProfile::kept(history) {
            match kept.iter_mut().find(|(_, other)| std::ptr::eq(*other, inside)) {
                Some((whys, _)) => *whys = format!("{whys}, {why}"),
                None => kept.push((why.into(), inside)),
            }
        }
        let insides = kept.into_iter().map(|(why, it)| Inside::of(why, &StepProfile::of(it), limit)).collect();
        Some(Self { tally: bars.tally(), figure, remarks, insides })
    }
}

impl Inside {
    fn of(why: String, profile: &StepProfile, limit: Option<(&str, Bytes)>) -> Self {
        let (unit, climax) = (profile.unit, profile.climax());
        let figure = figure(&profile.picture(COLUMNS), limit, |hover, column, point| {
            let alive = profile
                .alive(point)
                .into_iter()
                .take(MOST_ALIVE)
                .map(|it| ([class(it.colour), it.what, format!("{} {}", it.line, it.inner)], unit.size(it.bytes)));
            hover.add(column, Some(&profile.doing(point)), &unit.size(profile.totals[point]), alive);
        });
        let mut alive = Table::new(&[&unit.to_string(), "<what", "<line", "<", "<"]);
        for it in profile.alive(climax).into_iter().take(MOST_ALIVE) {
            alive.add([unit.figure(it.bytes), it.what, it.line, it.source.into(), it.inner]);
        }
        let moment = if profile.inside.refused.is_some() { "failure" } else { "peak" };
        let alive_title = format!("Alive at the {moment} ({})", profile.doing(climax));
        Self { title: profile.title().concat(), why, figure, alive_title, alive }
    }
}

fn class(colour: Colour) -> String {
    format!("{colour:?}").to_lowercase()
}

/// `describe` adds what is shown under the pointer, from a column on, for a bar or a point.
fn figure(picture: &Picture, limit: Option<(&str, Bytes)>, describe: impl Fn(&mut Hover, usize, usize)) -> Figure {
    let (count, mut hover) = (picture.columns.len(), Hover::default());
    for (index, column) in picture.columns.iter().enumerate() {
        if index == 0 || picture.columns[index - 1].shows != column.shows {
            describe(&mut hover, index, column.shows);
        }
    }
    let along = |column: usize| (column as f64 + 0.5) / count as f64;
    let flags = picture.flags.iter().rev().map(|(column, flag, text)| match flag {
        Flag::Failure => (along(*column), "failure", &**text),
        Flag::Peak => (along(*column), "peak", &**text),
        Flag::Unusual => (along(*column), "unusual", &**text),
    });
    let layers: Vec<_> = picture.layers.iter().map(|(colour, name)| (class(*colour), name.clone())).collect();
    let columns: Vec<_> = picture.columns.iter().map(|column| &*column.sizes).collect();
    let spans = |spans: &Vec<(std::ops::Range<usize>, String)>| -> Vec<(Label, f64)> {
        let part = |columns: usize| columns as f64 / count as f64;
        spans.iter().map(|(span, name)| (label(part(span.start), name.clone()), part(span.len()) * 100.0)).collect()
    };
    Figure {
        ticks: picture.ticks.iter().map(|(column, number)| label(along(*column), number.clone())).collect(),
        spans: picture.spans.iter().filter(|it| !it.is_empty()).map(spans).collect(),
        ..Figure::new(&layers, &columns, (Bytes::ZERO, limit.filter(|it| picture.comes_near(it.1))), flags, &hover)
    }
}
