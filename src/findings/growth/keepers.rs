//! Finds the lines, holders and other parts of a total that keep a rise: those that rise with it, whatever their size.

use super::climb::{Climb, is_even};
use crate::{
    findings::{
        holders::{Holder, Holders},
        input::RuleInput,
    },
    history::Track,
    model::{
        record::{Detail, LibraryCall, Line, Place, Reference},
        units::{Bytes, Time},
    },
};

/// A part keeps the rise if it gains this share of it. One that gains far more than the whole is a temporary.
const SHARES: std::ops::Range<f64> = 0.08..2.0;

/// Some of the details that were written during a climb, in order.
pub struct Details<'a>(pub Vec<&'a Detail>);

/// A line whose live bytes rise. For an entry point such as `trainer.train()`, it is one of the frames inside it.
pub struct RisingLine<'a> {
    pub line: &'a Line,
    pub place: &'a Place,
    /// Its share of the rise.
    pub share: f64,
    /// Its blocks grow in number, and not only in size.
    pub accumulates: bool,
}

impl<'a> Details<'a> {
    pub fn during(track: &'a Track, climb: &Climb) -> Self {
        const COUNT: u64 = 30;
        let times = (0..=COUNT).map(|index| climb.to - Time((climb.to - climb.from).0 / COUNT * (COUNT - index)));
        let mut details: Vec<_> = times.filter_map(|time| Some(&*track.at(time)?.detail)).collect();
        details.dedup_by_key(|detail| detail.sample.time);
        Self(details)
    }

    /// How fast a figure rises, in a second, and whether evenly. Its least in each of a few groups of details is
    /// compared, which leaves out temporaries.
    pub fn rate_of(&self, figure: impl Fn(&Detail) -> Option<u64>) -> (f64, bool) {
        let known: Vec<_> = self.0.iter().filter_map(|detail| Some((figure(detail)?, detail.sample.time))).collect();
        let groups = if known.len() < 6 { 2 } else { (known.len() / 6).max(3) };
        let edge = |group: usize| known.len() * group / groups;
        let lows: Vec<_> = (0..groups).filter_map(|group| known[edge(group)..edge(group + 1)].iter().min()).collect();
        let rate =
            |from: &(u64, Time), to: &(u64, Time)| to.0.saturating_sub(from.0) as f64 / (to.1 - from.1).as_seconds();
        let rates: Vec<_> = lows.windows(2).map(|pair| rate(pair[0], pair[1]) as u64).collect();
        if rates.is_empty() { (0.0, false) } else { (rate(lows[0], lows[groups - 1]), is_even(&rates)) }
    }

    /// The share of the climb that these bytes keep. The jump that comes with a probe or an attach keeps none.
    pub fn share_of(&self, climb: &Climb, bytes: impl Fn(&Detail) -> Option<Bytes>) -> f64 {
        let (rate, is_even) = self.rate_of(|detail| Some(bytes(detail)?.0));
        Some(rate / climb.rate).filter(|share| is_even && SHARES.contains(share)).unwrap_or(0.0)
    }

    /// Those of `latest` that keep the rise, the fastest first.
    pub fn rising_lines(&self, climb: &Climb, latest: &'a Detail) -> Vec<RisingLine<'a>> {
        let mut rising = Vec::new();
        for line in &latest.lines {
            // Details from before an attach have no lines, and say nothing of this one.
            let of_line = |detail: &Detail, figure: &dyn Fn(&Line) -> u64| {
                let same = detail.lines.iter().find(|other| is_same(&other.place, &line.place));
                (!detail.lines.is_empty()).then(|| same.map_or(0, figure))
            };
            let inner = line.inner.iter().filter(|_| line.is_entry_point).map(|(place, bytes)| (place, *bytes));
            let parts = inner.chain((!line.is_entry_point).then_some((&line.place, line.bytes)));
            for (place, _) in parts.filter(|(_, bytes)| bytes.0 as f64 >= climb.rate * SHARES.start) {
                let part = |same: &Line| match same.inner.iter().find(|(frame, _)| is_same(frame, place)) {
                    _ if !line.is_entry_point => same.bytes.0,
                    frame => frame.map_or(0, |(_, bytes)| bytes.0),
                };
                let share = self.share_of(climb, |detail| of_line(detail, &part).map(Bytes));
                let (new_blocks, _) = self.rate_of(|detail| of_line(detail, &|same| same.count.into()));
                let accumulates = 4.0 * new_blocks * line.bytes.0 as f64 > share * climb.rate * f64::from(line.count);
                rising.extend((share > 0.0).then_some(RisingLine { line, place, share, accumulates }));
            }
        }
        rising.sort_by(|a, b| b.share.total_cmp(&a.share));
        rising
    }

    /// The call of a library whose handles or buffers keep the rise.
    pub fn rising_call(&self, climb: &Climb, latest: &'a Detail) -> Option<&'a LibraryCall> {
        latest.library_calls.iter().find(|call| {
            let is_its = |other: &&LibraryCall| (&other.function, &other.place) == (&call.function, &call.place);
            self.share_of(climb, |detail| Some(detail.library_calls.iter().find(is_its)?.bytes)) > 0.0
        })
    }

    /// The holders in `latest` that keep the rise. Each has more tensors or items than at an earlier inspection, or
    /// else has gained most among those that a rising line made.
    pub fn rising_holders(
        &self,
        input: &RuleInput<'a>,
        climb: &Climb,
        lines: &[RisingLine],
        latest: &'a Detail,
    ) -> Vec<Holder<'a>> {
        let holders = |detail| Holders::of(input.life, detail, input.at).map(|all| all.merged()).unwrap_or_default();
        let Some(time) = inspected(latest).filter(|&time| time > climb.from) else { return Vec::new() };
        let before = || self.0.iter().copied().filter(|detail| inspected(detail).is_some_and(|then| then < time));
        // What a holder gained since an inspection from before the climb may be a part of start-up.
        let during = before().find(|detail| inspected(detail) >= Some(climb.window.start));
        let risen = climb.rate * (time - during.and_then(inspected).unwrap_or(climb.from)).as_seconds();
        let earlier = during.or_else(|| before().next()).map(holders).unwrap_or_default();
        let (earlier, current) = (earlier.iter().map(|holder| &*holder.reference), holders(latest));
        let is_gone = |then: &&Reference| !current.iter().any(|now| is_same_holder(then, &now.reference));
        let gone: Vec<_> = earlier.clone().filter(is_gone).collect();
        let mut rising = Vec::new();
        for holder in current.into_iter().filter(|holder| !holder.reference.in_forward) {
            let now = &*holder.reference;
            let then = earlier.clone().find(|then| is_same_holder(then, now));
            // After `del model`, the optimizer alone has the parameters that both had. That is no gain.
            let shared = gone.iter().copied().filter(|gone| has_names_of(gone, now));
            let had: Bytes = then.into_iter().chain(shared).map(|then| then.bytes).sum();
            let share = (now.bytes - had).0 as f64 / risen;
            // A library's entry has all that it took at start-up too, so it must be seen to gain.
            let is_seen = during.is_some() && then.is_some();
            let is_named = !now.names.is_empty() || !now.also.is_empty() || is_seen && now.library.is_some();
            let has_more = is_seen && then.is_some_and(|then| items(then) < items(now));
            rising.extend((is_named && share > SHARES.start).then_some((holder, has_more, share)));
        }
        rising.sort_by(|a, b| b.1.cmp(&a.1).then(b.2.total_cmp(&a.2)));
        let mut unclaimed: Vec<_> = lines.iter().collect();
        rising.retain(|(holder, has_more, share)| {
            let is_its = |line: &mut &RisingLine| holder.reference.place.iter().any(|at| is_same(line.place, at));
            unclaimed.extract_if(.., |line| is_its(line) && 3.0 * share >= line.share).count() > 0 || *has_more
        });
        rising.into_iter().map(|(holder, ..)| holder).collect()
    }
}

pub fn inspected(detail: &Detail) -> Option<Time> {
    detail.references.as_ref().map(|references| references.time)
}

fn is_same_holder(one: &Reference, other: &Reference) -> bool {
    one.paths() == other.paths() && one.also == other.also
}

fn has_names_of(whole: &Reference, part: &Reference) -> bool {
    let paths = whole.paths();
    !part.names.is_empty() && part.paths().iter().all(|path| paths.contains(path))
}

fn items(reference: &Reference) -> u64 {
    u64::from(reference.tensors) + reference.counts.iter().map(|it| it.count).sum::<u64>()
}

/// A comprehension and the function around it are on one line.
pub fn is_same(one: &Place, other: &Place) -> bool {
    let needs_function = one.line == 0 || one.is_at_prompt();
    (one.line, &one.file) == (other.line, &other.file) && (!needs_function || one.function == other.function)
}
