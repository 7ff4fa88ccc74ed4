//! What `run`'s summary, the screen and the reports all lead with: the findings that need attention, in any process.

use std::cmp::Reverse;

use super::{Finding, Kind, Level, input::figure};
use crate::{
    history::{History, Scene},
    model::{
        record::{Memory, Place, ProcessId},
        units::Time,
    },
};

/// One thing that needs attention.
#[derive(Clone)]
pub struct Lead {
    /// Where several processes have it, the one with the most bytes.
    pub process: ProcessId,
    pub finding: Finding,
    /// The user's lines that the finding names, each with its text, as `Place::quote` gives it.
    pub quotes: Vec<String>,
}

/// A failure first, the earliest; then other alarms; then the rest, the largest first. A healthy job has none.
///
/// `scene` is the moment `at`. A process that had exited by then is judged as it was at its exit.
pub fn answer(history: &History, scene: &Scene, job: impl IntoIterator<Item = ProcessId>, at: Time) -> Vec<Lead> {
    let mut found: Vec<_> = job.into_iter().flat_map(|process| of_process(history, scene, process, at)).collect();
    found.sort_by_key(|lead| Reverse(lead.finding.bytes));

    // Workers and ranks run the same code, so what they have in common is said once.
    let mut groups: Vec<Vec<Lead>> = Vec::new();
    for lead in found {
        let key = |it: &Lead| {
            // A recording of a machine has unrelated programs.
            let command = history.origin.job.is_none().then(|| &history.processes[&it.process].process.command);
            (likeness(it), command)
        };
        match groups.iter_mut().find(|group| key(&group[0]) == key(&lead)) {
            Some(group) => group.push(lead),
            None => groups.push(vec![lead]),
        }
    }
    let failed_at = |lead: &Lead| {
        let refused = history.unsurvived(at).find(|it| it.process == lead.process);
        (lead.finding.kind == Kind::FailedAllocation).then(|| refused.map_or(Time::ZERO, |refusal| refusal.time))
    };
    let first_to_fail = |group: &[Lead]| (0..group.len()).min_by_key(|&index| failed_at(&group[index]));
    let mut leads: Vec<_> = groups.into_iter().map(|group| joined(first_to_fail(&group).unwrap_or(0), group)).collect();
    leads.sort_by_key(|lead| {
        (failed_at(lead).unwrap_or(Time::MAX), lead.finding.level != Level::Alarm, Reverse(lead.finding.bytes))
    });
    leads
}

/// What needs attention in one process.
pub fn of_process(history: &History, scene: &Scene, process: ProcessId, at: Time) -> Vec<Lead> {
    let Some(life) = history.processes.get(&process) else { return Vec::new() };
    let findings = super::of(history, scene, process, life.exit.map_or(at, |(exited, _)| exited.min(at)));
    // A failure may lead with the very words of another finding.
    let failure = findings.iter().find(|it| it.kind == Kind::FailedAllocation).map(|it| it.text.clone());
    let is_said =
        |it: &Finding| it.kind != Kind::FailedAllocation && failure.iter().any(|text| text.contains(&it.text));
    let wanted = findings.into_iter().filter(|finding| finding.needs_attention && !is_said(finding));
    wanted.map(|finding| Lead { process, quotes: quotes(history, scene, process, &finding), finding }).collect()
}

/// It is the same for two leads that can be said as one.
pub fn likeness(lead: &Lead) -> impl Ord + use<> {
    // Ranks can be heavier for different reasons, with no line to tell those apart.
    let reason = (lead.finding.kind == Kind::Imbalance).then(|| lead.finding.remedy.replace(char::is_numeric, ""));
    (lead.finding.kind, lead.finding.memory == Memory::Host, lead.quotes.clone(), reason)
}

/// The same finding in several processes, in the words of the one at `index`.
fn joined(index: usize, mut group: Vec<Lead>) -> Lead {
    let (count, sum) = (group.len(), group.iter().map(|lead| lead.finding.bytes).sum());
    let estimated = group.iter().any(|lead| lead.finding.estimated);
    let mut lead = group.swap_remove(index);
    let Finding { kind, memory, text, bytes, .. } = &mut lead.finding;
    // Forked processes share pages on the host, so their figures there do not add up. Nor do refused requests.
    if count > 1 && (*memory == Memory::Host || *kind == Kind::FailedAllocation) {
        *text = format!("{text} {count} processes have this.");
    } else if count > 1 {
        (*text, *bytes) = (format!("{text} {count} processes have this: {} in all.", figure(sum, estimated)), sum);
    }
    lead
}

fn quotes(history: &History, scene: &Scene, process: ProcessId, finding: &Finding) -> Vec<String> {
    let failures = history.failures.iter().filter(|refusal| refusal.process == process);
    let scenes = failures.clone().map(|refusal| &refusal.scene).chain([scene]);
    let details = scenes.flatten().filter(|(series, _)| series.process == process).map(|(_, usage)| &usage.detail);
    // A line that has since freed its memory may be left only in a peak.
    let tracks = history.processes[&process].tracks.values();
    let peaks = tracks.flat_map(|track| [&track.peak_detail, &track.now().in_use.latest_detail]).flatten();
    let places =
        details.chain(peaks).flat_map(|detail| detail.places()).chain(failures.flat_map(|it| &it.failure.place));
    quotes_in(&finding.text, places)
}

/// Those of the places that a text names, in its order.
pub fn quotes_in<'a>(text: &str, places: impl Iterator<Item = &'a Place>) -> Vec<String> {
    let mut named: Vec<_> = places.filter_map(|place| Some((position(text, place)?, place.quote()?))).collect();
    named.sort();
    named.dedup_by_key(|(position, _)| *position);
    named.into_iter().map(|(_, quote)| quote).collect()
}

/// Where a text first names a line. `train.py:1` is not in `pretrain.py:12`.
fn position(text: &str, place: &Place) -> Option<usize> {
    let name = Some(place).filter(|place| !place.source.is_empty())?.to_string();
    let is_whole = |&at: &usize| {
        !text[..at].ends_with(|c: char| c.is_alphanumeric() || c == '_')
            && !text[at + name.len()..].starts_with(|c: char| c.is_ascii_digit())
    };
    text.match_indices(&name).map(|(at, _)| at).find(is_whole)
}
