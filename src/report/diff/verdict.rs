//! What a diff leads with: how each run ended, the two peaks, and the three largest causes of the difference.

use std::cmp::Reverse;

use super::{Compared, Diff, Pair, Side, change_of};
use crate::{
    history::change::{Change, Paired, Shift},
    model::{
        bands::Band,
        record::{Detail, Memory, Origin},
        units::Bytes,
    },
    report::words,
};

const MOST_CAUSES: usize = 3;

#[derive(Default)]
pub struct Verdict {
    pub sentences: Vec<String>,
    /// They are parts of one total, and so do not overlap. The largest comes first.
    pub causes: Vec<(Shift, String)>,
}

/// How a run ended, with the failure that it ended on.
fn outcome(side: &Side) -> Option<String> {
    let history = side.history;
    let (time, exit) = words::job_exit(history)?;
    let refusal = history.unsurvived(history.now).next().filter(|_| exit.status != Some(0));
    let ending = if exit.status == Some(0) { "finished".into() } else { words::ending(exit) };
    let failure = refusal.map(|it| format!("ran out of memory on {}, and ", it.failure.memory.in_a_sentence()));
    Some(format!("{}{ending} after {time}", failure.unwrap_or_default()))
}

fn total(sides: &[Option<Detail>; 2]) -> Option<Shift> {
    let [before, after] = sides.each_ref().map(|side| Some(side.as_ref()?.sample.bands.total()));
    Some(Shift { before: before?, after: after? })
}

impl<'a> Diff<'a> {
    /// Whole runs are judged by what they needed, and moments by what was held.
    fn is_of_whole_runs(&self) -> bool {
        !self.is_one_recording() && self.0.iter().all(|side| side.time.is_some() && !side.at_mark)
    }

    fn judged<'b>(&self, compared: &'b Compared) -> (&'b [Option<Detail>; 2], &'static str) {
        let peaks = [(&compared.peak_in_use, "peak in use"), (&compared.peak, "peak")];
        let peak = peaks.into_iter().find(|(sides, _)| self.is_of_whole_runs() && total(sides).is_some());
        peak.unwrap_or((&compared.held, "total"))
    }

    /// The process and the memory that differ most. A GPU's goes before any of the host's that is within its noise.
    pub(in crate::report) fn most_changed(&'a self) -> Option<(Pair<'a>, Compared)> {
        let all = self.pairs().into_iter().flat_map(|pair| self.compare(pair).into_iter().map(move |it| (pair, it)));
        let comparable = all.filter(|(_, it)| it.memory != Memory::Host || !self.has_a_snapshot());
        comparable.min_by_key(|(_, it)| {
            let shift = total(self.judged(it).0).unwrap_or_default();
            let is_noise = it.memory == Memory::Host && shift.size() < Bytes(shift.before.0 / 10).max(Bytes::mib(32));
            Reverse((!is_noise, shift.size()))
        })
    }

    pub fn verdict(&'a self) -> Verdict {
        let mut verdict = Verdict::default();
        let [before, after] = self.0.each_ref().map(|side| &side.history.origin);
        let launch = |it: &Origin| it.job.as_ref().and_then(|job| job.task).map(|task| (task.launch, task.rank));
        let are_ranks = launch(before).zip(launch(after)).is_some_and(|(a, b)| a.0 == b.0 && a.1 != b.1);
        let are_runs = self.is_of_whole_runs() && before != after && !are_ranks;
        if let (true, [Some(first), Some(second)]) = (are_runs, self.0.each_ref().map(outcome)) {
            verdict.sentences.push(format!("The first run {first}. The second {second}."));
        }
        let Some((pair, compared)) = self.most_changed() else { return verdict };
        let (sides, name) = self.judged(&compared);
        let Some(change) = change_of(sides) else { return verdict };
        let went = |it: Shift| match it.size() {
            Bytes::ZERO => format!("stayed at {}", it.after),
            _ => format!("went from {} to {} ({})", it.before, it.after, it.signed()),
        };
        let process = pair[1].or(pair[0]).filter(|_| self.pairs().len() > 1).and_then(|it| it.process.known_pid());
        let of = process.map(|pid| format!(" of PID {pid}")).unwrap_or_default();
        let peak = total(&compared.peak).filter(|&it| name == "peak in use" && it != change.total);
        verdict.sentences.push(format!(
            "On {}, the {name}{of} {}{}.",
            compared.memory.in_a_sentence(),
            went(change.total),
            peak.map(|it| format!(", and the peak {}", went(it))).unwrap_or_default()
        ));
        verdict.causes = causes(&change);
        verdict
    }
}

/// By owner, each with the holder or else the line that changed by about as much.
fn causes(change: &Change) -> Vec<(Shift, String)> {
    let mut parts = Vec::new();
    for &(band, shift) in &change.bands {
        let owners = change.under(band).map(|it| (it.shift(), band, format!("{}: {}", band.name(), it.part.name())));
        let count = parts.len();
        parts.extend(owners);
        parts.extend((parts.len() == count).then(|| (shift, band, band.name().to_owned())));
    }
    parts.sort_by_key(|(shift, ..)| Reverse(shift.size()));
    let least = Bytes(parts.first().map_or(0, |(shift, ..)| shift.size().0 / 100)).max(Bytes::mib(1));
    let explained = |(shift, band, name): (Shift, Band, String)| {
        let is_like = |it: &&Paired| {
            let other = it.shift();
            (other.after > other.before) == (shift.after > shift.before)
                && other.size().0.abs_diff(shift.size().0) <= shift.size().0 / 4
        };
        let sections = change.sections.iter().filter(|_| matches!(band, Band::Model | Band::Workspace));
        let clues = sections.filter_map(|(section, parts)| Some((section.preposition, parts.iter().find(is_like)?)));
        (shift, clues.fold(name, |text, (word, it)| format!("{text}, {word} {}", it.name())))
    };
    parts.into_iter().filter(|(shift, ..)| shift.size() >= least).take(MOST_CAUSES).map(explained).collect()
}
