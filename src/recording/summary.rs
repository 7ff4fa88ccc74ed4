//! Picks the entries of a segment that must outlive the rest.
//!
//! Read in their order, the picks give the same peaks, marks, failures and exits as all the entries would.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::entries::Entry;
use crate::model::{
    bands::Band,
    record::{Detail, Load, Moment, MomentKind, Record, Sample, Series},
    units::{Bytes, Time},
};

const BUCKET: Time = Time::seconds(10);

/// Something with its place among the segment's entries.
type Placed<T> = (u64, T);

#[derive(Default)]
pub struct Summary {
    count: u64,
    kept: Kept,
    samples: FxHashMap<Series, Samples>,
    details: FxHashMap<Series, Details>,
    loads: FxHashMap<u32, Loads>,
    host_load: Option<Placed<Entry>>,
    tick: Option<Placed<Entry>>,
}

#[derive(Default)]
struct Kept {
    entries: BTreeMap<u64, Entry>,
    size: usize,
}

impl Kept {
    fn add(&mut self, (place, entry): Placed<Entry>) {
        // A detail carries its sample, and takes the place of one that was picked from it.
        if matches!(entry, Entry::Named(_)) || !self.entries.contains_key(&place) {
            self.size += entry.size();
            self.entries.insert(place, entry);
        }
    }
}

impl Summary {
    /// `sample` is the one that the record adds to its timeline, if any.
    pub fn add(&mut self, record: &Record, sample: Option<Sample>, entry: Entry) {
        let place = self.count;
        self.count += 1;
        if let Some(sample) = sample {
            self.add_sample((place, sample));
        }
        match record {
            Record::Sample(_) => {}
            Record::Detail(detail) => self.add_detail(detail, (place, entry)),
            Record::Peak(detail) => {
                self.details.entry(detail.sample.series).or_default().add_peak(detail.sample, (place, entry));
            }
            Record::Load(load) => self.add_load((place, *load)),
            Record::HostLoad(_) => self.host_load = Some((place, entry)),
            Record::Tick(_) => self.tick = Some((place, entry)),
            Record::Moment(Moment { kind: MomentKind::Mark(_) | MomentKind::Failure(_), .. }) => {
                self.settle();
                self.kept.add((place, entry));
            }
            _ => self.kept.add((place, entry)),
        }
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        self.kept.size
    }

    pub fn into_entries(mut self) -> impl Iterator<Item = Placed<Entry>> {
        self.settle();
        self.kept.entries.extend(self.host_load.into_iter().chain(self.tick));
        self.kept.entries.into_iter()
    }

    fn add_sample(&mut self, placed: Placed<Sample>) {
        let samples = self.samples.entry(placed.1.series).or_insert_with(|| Samples::of(placed));
        if bucket(placed.1.time) > bucket(samples.first.1.time) {
            std::mem::replace(samples, Samples::of(placed)).keep(&mut self.kept);
        }
        samples.add(placed);
    }

    fn add_detail(&mut self, detail: &Detail, placed: Placed<Entry>) {
        let sample = &detail.sample;
        let details = self.details.entry(sample.series).or_default();
        if sample.bands.total() > Bytes::ZERO {
            (details.held, details.empty) = (Some(placed), None);
        } else {
            details.empty = Some(placed);
        }
    }

    fn add_load(&mut self, placed: Placed<Load>) {
        let fresh = Loads { high: placed, low: placed, last: placed };
        let loads = self.loads.entry(placed.1.device).or_insert(fresh);
        if bucket(placed.1.time) > bucket(loads.last.1.time) {
            std::mem::replace(loads, fresh).keep(&mut self.kept);
        }
        if placed.1.used > loads.high.1.used {
            loads.high = placed;
        }
        if placed.1.used <= loads.low.1.used {
            loads.low = placed;
        }
        loads.last = placed;
    }

    /// Keeps the state of everything as it is now.
    fn settle(&mut self) {
        self.samples.drain().for_each(|(_, samples)| samples.keep(&mut self.kept));
        self.loads.drain().for_each(|(_, loads)| loads.keep(&mut self.kept));
        for (_, Details { held, empty, peaks }) in self.details.drain() {
            let picks = held.into_iter().chain(empty).chain(peaks.into_iter().map(|peak| peak.placed));
            picks.for_each(|placed| self.kept.add(placed));
        }
    }
}

fn bucket(time: Time) -> u64 {
    time.0 / BUCKET.0
}

/// One series in one bucket of time.
struct Samples {
    first: Placed<Sample>,
    high: Placed<Sample>,
    /// Ends the highest, so that a spike stays as narrow as it was.
    after_high: Option<Placed<Sample>>,
    most_in_use: Placed<Sample>,
    least_in_use: Placed<Sample>,
    least_of_band: [Placed<Sample>; 6],
    last: Placed<Sample>,
}

impl Samples {
    fn of(first: Placed<Sample>) -> Self {
        Self {
            first,
            high: first,
            after_high: None,
            most_in_use: first,
            least_in_use: first,
            least_of_band: [first; 6],
            last: first,
        }
    }

    fn add(&mut self, placed: Placed<Sample>) {
        let bands = placed.1.bands;
        if bands.rank() > self.high.1.bands.rank() {
            (self.high, self.after_high) = (placed, None);
        } else if placed.0 > self.high.0 {
            self.after_high.get_or_insert(placed);
        }
        if bands.rank_in_use() > self.most_in_use.1.bands.rank_in_use() {
            self.most_in_use = placed;
        }
        if bands.in_use() < self.least_in_use.1.bands.in_use() {
            self.least_in_use = placed;
        }
        for (band, least) in Band::ALL.into_iter().zip(&mut self.least_of_band) {
            if bands.get(band) < least.1.bands.get(band) {
                *least = placed;
            }
        }
        self.last = placed;
    }

    fn keep(self, kept: &mut Kept) {
        let picks = [self.first, self.high, self.most_in_use, self.least_in_use, self.last];
        for (place, sample) in picks.into_iter().chain(self.after_high).chain(self.least_of_band) {
            kept.add((place, Entry::Sample(sample)));
        }
    }
}

/// One series since the last mark or failure.
#[derive(Default)]
struct Details {
    held: Option<Placed<Entry>>,
    /// A later one, with nothing held.
    empty: Option<Placed<Entry>>,
    peaks: Vec<Peak>,
}

struct Peak {
    sample: Sample,
    placed: Placed<Entry>,
    /// Whether a record that came after it, of a moment no earlier, has as high a total; and as much in use.
    outranked: [bool; 2],
}

impl Details {
    /// A peak that is outranked in both ways stands for no stretch, wherever the last mark was.
    fn add_peak(&mut self, sample: Sample, placed: Placed<Entry>) {
        for peak in self.peaks.iter_mut().filter(|peak| peak.sample.time <= sample.time) {
            peak.outranked[0] |= sample.bands.rank() >= peak.sample.bands.rank();
            peak.outranked[1] |= sample.bands.rank_in_use() >= peak.sample.bands.rank_in_use();
        }
        self.peaks.retain(|peak| peak.outranked != [true; 2]);
        self.peaks.push(Peak { sample, placed, outranked: [false; 2] });
    }
}

/// One device in one bucket of time.
#[derive(Clone, Copy)]
struct Loads {
    high: Placed<Load>,
    low: Placed<Load>,
    last: Placed<Load>,
}

impl Loads {
    fn keep(self, kept: &mut Kept) {
        for (place, load) in [self.high, self.low, self.last] {
            kept.add((place, Entry::of(&Record::Load(load))));
        }
    }
}
