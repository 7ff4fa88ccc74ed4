//! A bar for each step, from its floor to its peak, with the unusual ones put into words.

use std::ops::Range;

use super::{Column, Flag, Picture, name_of};
use crate::{
    history::steps::StepHistory,
    model::{
        chart::{Colour, Unit},
        record::{StepKind, StepRun},
        units::Bytes,
    },
};

/// Where steps share a bar, all of them reach the strong colour, and some the pale one. Evaluation that shares a bar
/// with training stands in front of it if it is lower, and otherwise behind.
const LAYERS: [(Colour, &str); 7] = [
    (Colour::Blue, "floor"),
    (Colour::Green, "evaluation"),
    (Colour::Orange, "peak"),
    (Colour::Sand, "peak of some steps"),
    (Colour::Green, "evaluation"),
    (Colour::Teal, "of some batches"),
    (Colour::Red, "refused"),
];

/// One step, or a run of like steps that the history has merged.
pub struct Bar {
    pub run: StepRun,
    /// Its place among all steps and batches of evaluation, counted from 0.
    places: Range<u64>,
    pub refused: Option<Bytes>,
    /// What is unusual about it: `step 31: input [32, 4096], not [32, ~450]`.
    pub remark: Option<String>,
}

/// In order of time, and never empty.
pub struct StepBars(pub Vec<Bar>);

impl Bar {
    pub fn name(&self) -> String {
        name_of(&self.run)
    }

    /// Its figures, each with its name. Those of merged steps are ranges.
    pub fn facts(&self, unit: Unit) -> Vec<(&'static str, String)> {
        let run = &self.run;
        let range = |from: String, to: String| if from == to { to } else { format!("{from} to {to}") };
        let sizes = |from, to| format!("{} {unit}", range(unit.figure(from), unit.figure(to)));
        let inputs = run.smallest_input.as_ref().zip(run.input.as_ref());
        let is_merged_evaluation = run.kind == StepKind::Evaluation && run.count > 1;
        let facts = [
            ("batches", is_merged_evaluation.then(|| run.count.to_string())),
            ("peak", Some(sizes(run.lowest_peak, run.peak_in_use))),
            ("refused", self.refused.map(|size| unit.size(size))),
            ("floor", self.refused.is_none().then(|| sizes(run.first_floor, run.floor))),
            ("input", inputs.map(|(low, high)| range(low.to_string(), high.to_string()))),
            ("host floor", run.host_floor.map(|last| sizes(run.first_host_floor.unwrap_or(last), last))),
            ("took", (run.count == 1).then(|| (run.end - run.start).to_string())),
        ];
        facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    fn top(&self) -> Bytes {
        self.run.peak_in_use + self.refused.unwrap_or_default()
    }

    /// Only the first and the last floor of merged steps are known, so those between are taken to lie on a line.
    fn floor_at(&self, place: u64) -> Bytes {
        let along = (place.saturating_sub(self.places.start) as f64 / (self.run.count.max(2) - 1) as f64).min(1.0);
        let floor = self.run.first_floor.0 as f64 * (1.0 - along) + self.run.floor.0 as f64 * along;
        Bytes(floor as u64)
    }
}

impl StepBars {
    pub fn of(history: &StepHistory) -> Option<Self> {
        let mut runs = history.runs().to_vec();
        let failed = history.failed().map(|inside| {
            let index = runs.partition_point(|run| run.end <= inside.step.end);
            // It never ended, so it stands on the floor that it began with.
            let floor = inside.groups.iter().filter(|it| it.from_before).filter_map(|it| it.bytes().next()).sum();
            runs.insert(index, StepRun { first_floor: floor, floor, ..inside.step.clone() });
            (index, inside.refused.unwrap_or_default())
        });
        let (differences, mut place) = (StepHistory::differences(&runs), 0u64);
        let bar = |(index, (run, mut differences)): (usize, (StepRun, Vec<String>))| {
            let refused = failed.filter(|&(at, _)| at == index).map(|(_, size)| size);
            if refused.is_some() {
                // Its peak is only as far as it got.
                differences.retain(|words| !words.starts_with("peak"));
                differences.insert(0, "out of memory".into());
            }
            let remark = (!differences.is_empty()).then(|| format!("{}: {}", name_of(&run), differences.join("; ")));
            let places = place..place.saturating_add(run.count.clamp(1, 1 << 40));
            place = places.end;
            Bar { run, places, refused, remark }
        };
        let bars: Vec<_> = runs.into_iter().zip(differences).enumerate().map(bar).collect();
        (!bars.is_empty()).then_some(Self(bars))
    }

    /// How many steps and batches of evaluation there are.
    pub fn count(&self) -> u64 {
        self.0.last().map_or(0, |bar| bar.places.end)
    }

    /// The index of the highest bar. One that ran out of memory counts only if there is no other.
    pub fn highest(&self) -> usize {
        let height = |&index: &usize| (self.0[index].refused.is_none(), self.0[index].run.peak_in_use);
        (0..self.0.len()).rev().max_by_key(height).unwrap_or(0)
    }

    /// `240 steps and 12 batches of evaluation`
    pub fn tally(&self) -> String {
        let tally = |is_evaluation: bool, one: &str, many: &str| {
            let bars = self.0.iter().filter(|bar| (bar.run.kind == StepKind::Evaluation) == is_evaluation);
            let count: u64 =
                bars.filter(|bar| bar.refused.is_none()).map(|bar| bar.places.end - bar.places.start).sum();
            format!("{count} {}", if count == 1 { one } else { many })
        };
        let batches = tally(true, "batch", "batches");
        let evaluation = (!batches.starts_with('0')).then(|| format!(" and {batches} of evaluation"));
        tally(false, "step", "steps") + &evaluation.unwrap_or_default()
    }

    /// All that differs, each with the index of its bar if it is about one.
    pub fn remarks(&self) -> Vec<(Option<usize>, String)> {
        let of_bars = self.0.iter().enumerate().filter_map(|(index, bar)| Some((Some(index), bar.remark.clone()?)));
        self.about_evaluation().map(|words| (None, words)).into_iter().chain(of_bars).collect()
    }

    /// Says so if evaluation needs clearly more than training does.
    fn about_evaluation(&self) -> Option<String> {
        let peak = |kind| self.0.iter().filter(|bar| bar.run.kind == kind).map(|bar| bar.run.peak_in_use).max();
        let (evaluation, training) = (peak(StepKind::Evaluation)?, peak(StepKind::Training)?);
        (evaluation > training + Bytes(training.0 / 10))
            .then(|| format!("evaluation peaks at {evaluation}, and training at {training}"))
    }

    /// Evaluation against training, and the remarks on the highest `most` of the unusual steps that are above the
    /// rest. One that is lower costs nobody any memory, and a failed one has an explanation of its own.
    pub fn worth_saying(&self, most: usize) -> Vec<String> {
        let finished = || self.0.iter().filter(|bar| bar.refused.is_none());
        let usual = |kind| finished().filter(move |bar| bar.run.kind == kind && bar.remark.is_none());
        let is_high = |bar: &&Bar| usual(bar.run.kind).all(|usual| usual.top() < bar.top());
        let mut high: Vec<_> = finished().filter(|bar| bar.remark.is_some()).filter(is_high).collect();
        high.sort_by_key(|bar| std::cmp::Reverse(bar.top()));
        self.about_evaluation().into_iter().chain(high.iter().take(most).filter_map(|bar| bar.remark.clone())).collect()
    }

    /// `length` steps around bar `middle`, in at most `width` columns.
    pub fn picture(&self, middle: usize, length: u64, width: usize) -> Picture {
        let (length, width) = (length.clamp(1, self.count()), width.max(1) as u64);
        let middle = self.0[middle].places.start.midpoint(self.0[middle].places.end);
        let from = middle.saturating_sub(length / 2).min(self.count() - length);
        let (count, thickness) = (length.min(width), (width / length.max(8)).max(1));
        let place_of = |slot: u64| from + (u128::from(slot) * u128::from(length) / u128::from(count)) as u64;
        let layers = LAYERS.map(|(colour, name)| (colour, name.to_owned())).into();
        let unit = Unit::of(self.0.iter().map(Bar::top).max().unwrap_or_default());
        let mut picture = Picture { unit, layers, ..Picture::default() };
        let gap = if thickness > 1 { thickness.div_ceil(6) } else { 0 };
        for slot in 0..count {
            let column = self.column(&(place_of(slot)..place_of(slot + 1)));
            picture.columns.extend(std::iter::repeat_n(column.clone(), (thickness - gap) as usize));
            picture.columns.extend(std::iter::repeat_n(Column { sizes: Vec::new(), ..column }, gap as usize));
        }

        let highest = self.highest();
        for (index, bar) in self.0.iter().enumerate() {
            let flag = match (bar.refused, &bar.remark) {
                (Some(_), _) => (Flag::Failure, format!("{} failed", bar.name())),
                _ if index == highest => (Flag::Peak, format!("highest {}", unit.size(bar.top()))),
                (_, Some(_)) => (Flag::Unusual, bar.name()),
                _ => continue,
            };
            picture.flags.extend(picture.column_of(index).map(|column| (column, flag.0, flag.1)));
        }
        picture.flags.sort_by_key(|&(_, flag, _)| flag as u8);

        let least = length.div_ceil((count * thickness / 8).clamp(1, 10));
        let round = (0..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
        let interval = { round }.find(|&interval| interval >= least).unwrap_or(least);
        for bar in self.0.iter().filter(|bar| bar.run.kind != StepKind::Evaluation) {
            let number_at = |place: u64| bar.run.first.saturating_add(place - bar.places.start);
            let in_view = bar.places.start.max(from)..bar.places.end.min(from + length);
            let to_round = (interval - number_at(in_view.start) % interval) % interval;
            for place in (in_view.start + to_round..in_view.end).step_by(interval as usize) {
                let slot = (u128::from(place - from) * u128::from(count) / u128::from(length)) as u64;
                picture.ticks.push(((slot * thickness + (thickness - gap) / 2) as usize, number_at(place).to_string()));
            }
        }
        picture
    }

    fn column(&self, places: &Range<u64>) -> Column {
        let covers = self.0.partition_point(|bar| bar.places.end <= places.start)
            ..self.0.partition_point(|bar| bar.places.start < places.end);
        let bars = &self.0[covers.clone()];
        let peaks = |is_evaluation: bool| {
            let runs =
                bars.iter().map(|bar| &bar.run).filter(|run| (run.kind == StepKind::Evaluation) == is_evaluation);
            let ranges = runs.map(|run| [run.lowest_peak, run.peak_in_use]);
            ranges.reduce(|one, other| [one[0].min(other[0]), one[1].max(other[1])]).unwrap_or_default()
        };
        let ([low, high], [evaluation_low, evaluation_high]) = (peaks(false), peaks(true));
        let floor = bars.iter().map(|bar| bar.floor_at(places.end - 1)).min().unwrap_or_default();
        let in_front = if evaluation_high <= high { evaluation_high } else { Bytes::ZERO };
        let top = bars.iter().map(Bar::top).max().unwrap_or_default();
        let mut below = Bytes::ZERO;
        let sizes = [floor, in_front, low, high, evaluation_low, evaluation_high, top].map(|edge| {
            let size = edge - below;
            below += size;
            size
        });
        let shows = covers.clone().max_by_key(|&index| self.0[index].top()).unwrap_or(covers.start);
        Column { covers, shows, sizes: sizes.into() }
    }
}
