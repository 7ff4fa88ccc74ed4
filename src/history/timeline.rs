//! One series over time, in bounded memory. However far it is thinned, no peak is lost.

use std::ops::Range;

use crate::model::{
    bands::{Band, Bands},
    record::Sample,
    units::{Bytes, Time},
};

const MOST_BUCKETS: usize = 3_000;

/// A stretch of time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    /// Its highest sample. If that was taken before the stretch and still held in it, it keeps its own time.
    pub high: Sample,
    /// Each band's minimum. They need not be from one moment.
    pub low: Bands,
    /// The minimum of the total less `cached`.
    pub floor: Bytes,
    /// Its maximum, among the samples that know it.
    most_in_use: Bytes,
}

impl Span {
    fn of(sample: Sample) -> Self {
        let most_in_use = sample.bands.known_in_use().unwrap_or_default();
        Self { high: sample, low: sample.bands, floor: sample.bands.in_use(), most_in_use }
    }

    /// `None` if it is not known how much of the highest sample was cached.
    pub fn peak_in_use(&self) -> Option<Bytes> {
        self.high.bands.known_in_use().map(|_| self.most_in_use)
    }

    /// Its highest sample, with as much in use as there was at any time. A pool's total stands still while steps come
    /// and go, so the highest sample alone may be from any point of a step.
    pub fn fullest(&self) -> Bands {
        let mut sizes = Band::ALL.map(|band| self.high.bands.get(band));
        let more = (self.most_in_use - self.high.bands.in_use()).min(sizes[Band::Cached as usize]);
        sizes[Band::Cached as usize] -= more;
        sizes[Band::Workspace as usize] += more;
        Bands::new(sizes)
    }

    /// If two highs are equal, the earlier one is kept.
    fn join<'a>(&'a self, later: impl IntoIterator<Item = &'a Self>) -> Self {
        let (mut high, mut rank, mut low, mut floor) = (&self.high, self.high.bands.rank(), self.low, self.floor);
        let mut most_in_use = self.most_in_use;
        for span in later {
            if span.high.bands.rank() > rank {
                (high, rank) = (&span.high, span.high.bands.rank());
            }
            low.lower_to(&span.low);
            floor = floor.min(span.floor);
            most_in_use = most_in_use.max(span.most_in_use);
        }
        Self { high: *high, low, floor, most_in_use }
    }
}

/// `from..to` cut into `count` equal stretches, none of them empty.
pub fn parts(from: Time, to: Time, count: usize) -> impl Iterator<Item = (Time, Time)> {
    let edge = move |index: usize| from + Time((u128::from((to - from).0) * index as u128 / count as u128) as u64);
    (0..count).map(move |index| (edge(index), edge(index + 1).max(edge(index) + Time(1))))
}

#[derive(Clone, Copy, Debug)]
struct Bucket {
    start: Time,
    span: Span,
    /// Holds until the next bucket starts.
    last: Sample,
}

#[derive(Clone, Debug, Default)]
pub struct Timeline {
    buckets: Vec<Bucket>,
}

impl Timeline {
    pub fn push(&mut self, mut sample: Sample) {
        sample.time = sample.time.max(self.last().map_or(Time::ZERO, |last| last.time));
        if self.buckets.len() >= MOST_BUCKETS {
            self.thin(sample.time);
        }
        self.buckets.push(Bucket { start: sample.time, span: Span::of(sample), last: sample });
    }

    /// How many points it keeps.
    pub(super) fn size(&self) -> usize {
        self.buckets.len()
    }

    /// Gives back the memory too.
    pub(super) fn thin_to(&mut self, most: usize, now: Time) {
        while self.buckets.len() > most.max(1) {
            self.thin(now);
        }
        // A new allocation: shrinking in place would pin the large block that this was in.
        if self.buckets.len() < self.buckets.capacity() {
            self.buckets = self.buckets.clone();
        }
    }

    pub fn start(&self) -> Option<Time> {
        self.buckets.first().map(|bucket| bucket.start)
    }

    pub fn last(&self) -> Option<Sample> {
        self.buckets.last().map(|bucket| bucket.last)
    }

    /// Every point that it keeps, with the time at which that begins.
    pub fn points(&self) -> impl Iterator<Item = (Time, &Span)> {
        self.buckets.iter().map(|bucket| (bucket.start, &bucket.span))
    }

    /// The most that was in use and then given back, within `stretch`.
    pub fn swing(&self, stretch: &Range<Time>) -> Bytes {
        let index = |time| self.buckets.partition_point(|bucket| bucket.start < time);
        let (mut highest, mut swing) = (Bytes::ZERO, Bytes::ZERO);
        for Bucket { span, .. } in &self.buckets[index(stretch.start)..index(stretch.end)] {
            swing = swing.max(highest - span.floor);
            highest = highest.max(span.high.bands.in_use());
        }
        swing
    }

    /// The highest total from `since` on.
    pub fn highest_since(&self, since: Time) -> Option<Bytes> {
        self.span(since, Time::MAX).map(|span| span.high.bands.total())
    }

    /// The sample that holds at `time`; in a thinned stretch, the highest one of that stretch.
    pub fn at(&self, time: Time) -> Option<Sample> {
        self.span(time, time + Time(1)).map(|span| span.high)
    }

    /// All that held from `from` up to, but not including, `to`. `None` before the first sample.
    pub fn span(&self, from: Time, to: Time) -> Option<Span> {
        let earlier = self.buckets.partition_point(|bucket| bucket.start < from);
        let end = self.buckets.partition_point(|bucket| bucket.start < to).max(earlier);
        let inside = &self.buckets[earlier..end];
        let replaced_at_once = inside.first().is_some_and(|first| first.start == from);
        let carried = self.buckets[..earlier].last().and_then(|bucket| {
            if bucket.last.time >= from {
                Some(bucket.span)
            } else {
                (!replaced_at_once).then(|| Span::of(bucket.last))
            }
        });
        let mut spans = inside.iter().map(|bucket| &bucket.span);
        Some(carried.as_ref().or_else(|| spans.next())?.join(spans))
    }

    /// What a chart's column shows of `from..to`: see [`Span::fullest`].
    ///
    /// Of a busy stretch only the extremes were kept, and narrower columns would take turns between those. So there it
    /// also looks a little to either side for what was in use, unless the column is so narrow that each is wanted.
    pub fn column(&self, from: Time, to: Time) -> Option<Sample> {
        const WIDTHS: Range<Time> = Time::millis(5)..Time::millis(120);
        let mut span = self.span(from, to)?;
        let margin = Time((WIDTHS.end - (to - from)).0 / 2);
        let index = |time| self.buckets.partition_point(|bucket| bucket.start < time);
        if WIDTHS.contains(&(to - from)) && index(to + margin + margin) - index(from - margin - margin) > 3 {
            span.most_in_use = self.span(from - margin, to + margin)?.most_in_use;
        }
        Some(Sample { bands: span.fullest(), ..span.high })
    }

    /// `from..to` cut into `count` equal spans.
    pub fn columns(&self, from: Time, to: Time, count: usize) -> Vec<Option<Span>> {
        parts(from, to, count).map(|(from, to)| self.span(from, to)).collect()
    }

    /// Joins the neighbours that differ least: short, old and level stretches first, large steps last.
    fn thin(&mut self, now: Time) {
        let cost = |pair: &[Bucket]| {
            let [first, second] = [pair[0], pair[1]].map(|bucket| bucket.span.high.bands.total().0 as f64);
            let step = (first - second).abs() / first.max(second).max(1.0);
            let length = (pair[1].last.time - pair[0].start).as_seconds();
            (0.02 + step) * length / ((now - pair[0].start).as_seconds() + 1.0)
        };
        let costs: Vec<f64> = self.buckets.windows(2).map(cost).collect();
        let limit = *costs.clone().select_nth_unstable_by(costs.len() / 2, f64::total_cmp).1;
        let (mut read, mut kept) = (0, 0);
        while read < self.buckets.len() {
            let mut bucket = self.buckets[read];
            if costs.get(read).is_some_and(|&cost| cost <= limit) {
                read += 1;
                bucket.span = bucket.span.join([&self.buckets[read].span]);
                bucket.last = self.buckets[read].last;
            }
            self.buckets[kept] = bucket;
            (read, kept) = (read + 1, kept + 1);
        }
        self.buckets.truncate(kept);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample(millis: u64, bytes: u64) -> Sample {
        Sample { time: Time::millis(millis), bands: Bands::only(Band::Workspace, Bytes(bytes)), ..Sample::default() }
    }

    #[test]
    fn a_sample_holds_until_the_next() {
        let mut timeline = Timeline::default();
        timeline.push(sample(10, 7));
        timeline.push(sample(30, 2));
        let totals: Vec<_> = timeline
            .columns(Time::ZERO, Time::millis(50), 5)
            .iter()
            .map(|span| span.map(|span| span.high.bands.total().0))
            .collect();
        assert_eq!(totals, [None, Some(7), Some(7), Some(2), Some(2)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_zoom_level_loses_a_peak(
            steps in prop::collection::vec((0..50u64, 0..1_000_000u64), 1..9_000),
            count in 1..300usize,
        ) {
            let (mut timeline, mut now, mut samples) = (Timeline::default(), 0, Vec::new());
            for (wait, bytes) in steps {
                now += wait;
                samples.push(sample(now, bytes));
                timeline.push(sample(now, bytes));
            }
            prop_assert!(timeline.buckets.len() <= MOST_BUCKETS);
            let width = Time::millis(now / count as u64 + 1);
            let columns = timeline.columns(Time::ZERO, Time(width.0 * count as u64), count);
            for sample in samples {
                let span = columns[(sample.time.0 / width.0) as usize].unwrap();
                prop_assert!(span.high.bands.total() >= sample.bands.total());
                prop_assert!(span.floor <= sample.bands.total());
            }
        }
    }
}
