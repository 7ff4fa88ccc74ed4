//! A diff as JSON.

use serde::Serialize;

use super::{Compared, Diff, Pair, change_of};
use crate::{
    history::change::{Paired, Shift},
    model::{
        bands::{Band, BandSet},
        breakdown::{BREAKDOWNS, Breakdown},
        record::Detail,
        units::{Bytes, Time},
    },
    report::{
        json::{SCHEMA, by_band, device_of, estimated},
        json_out::{Joined, Keys, object},
    },
};

impl<'a> Diff<'a> {
    pub fn json(&'a self) -> impl Serialize + 'a {
        let [before, after] =
            self.0.each_ref().map(|side| object! { name: side.name, time: side.time.map(Time::as_seconds) });
        let process = |pair: Pair<'a>| {
            let [before, after] =
                pair.map(|it| it.map(|it| object! { pid: it.process.known_pid(), command: &it.process.command }));
            let memory = |it: Compared| {
                let rest = object! { device: device_of(it.memory), peak: change_json(&it.peak), peak_in_use: change_json(&it.peak_in_use) };
                Joined(change_json(&it.held), rest)
            };
            let mut memories: Vec<_> = self.compare(pair).into_iter().map(memory).collect();
            let host = memories.pop();
            object! { before: before, after: after, gpu: memories, host: host }
        };
        let processes: Vec<_> = self.pairs().into_iter().map(process).collect();
        let verdict = self.verdict();
        let causes: Vec<_> =
            verdict.causes.iter().map(|(shift, cause)| format!("{} {cause}", shift.signed())).collect();
        object! { schema: SCHEMA, before: before, after: after, verdict: verdict.sentences.join(" "), causes: causes, processes: processes }
    }
}

fn change_json(sides: &[Option<Detail>; 2]) -> impl Serialize + use<> {
    let figures = |[before, after]: [Option<Bytes>; 2]| {
        let change = before.zip(after).map(|(before, after)| i128::from(after.0) - i128::from(before.0));
        object! { before: before, after: after, change: change.map(|change| change.clamp(i64::MIN.into(), i64::MAX.into()) as i64) }
    };
    let shift = |shift: &Shift| figures([Some(shift.before), Some(shift.after)]);
    let samples = sides.each_ref().map(|side| side.as_ref().map(|detail| detail.sample));
    let change = change_of(sides).unwrap_or_default();
    let parts = |breakdown: &Breakdown| {
        let known = change.breakdowns.iter().find(|(it, _)| it.key == breakdown.key);
        let part = |paired: &Paired| Joined(Keys(paired.part.identity()), shift(&paired.shift()));
        // Owners and lines are an empty list where they are not known; scripts rely on that.
        known.map(|(_, parts)| parts.iter().map(part).collect::<Vec<_>>()).or(breakdown.in_peaks.then(Vec::new))
    };
    let either = samples.iter().flatten().fold(0, |set, sample| set | sample.estimated.0);
    let figures = object! {
        total: figures(samples.map(|sample| sample.map(|sample| sample.bands.total()))),
        bands: by_band(Band::ALL.map(|band| figures(samples.map(|sample| sample.map(|it| it.bands.get(band)))))),
        estimated: estimated(BandSet(either)),
    };
    Joined(figures, Keys(BREAKDOWNS.iter().map(|breakdown| (breakdown.key, parts(breakdown))).collect()))
}
