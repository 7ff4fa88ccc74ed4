//! What went wrong: allocations that were refused, and processes that the kernel killed.

use std::cmp::Reverse;

use super::{
    view::{ProcessView, views},
    words::{count, largest_of, who},
};
use crate::{
    findings::{Account, Holder, Kind, answer},
    history::{History, ProcessHistory, Refusal},
    model::{
        bands::Band,
        breakdown::{LINES, MODULES, OWNERS, REFERENCES},
        record::{Failure, Memory, Place, ProcessId},
        units::{Bytes, Time},
    },
};

const MOST_HOLDERS: usize = 8;
const MOST_NAMED: usize = 3;

pub struct Trouble {
    pub time: Time,
    pub headline: String,
    /// Who held what.
    pub evidence: Vec<String>,
}

/// In order of time. A request that was granted when made again, or that the job went on from, is no trouble.
pub fn troubles(history: &History) -> Vec<Trouble> {
    let mut all: Vec<_> =
        failures(history, false).map(|(refusal, account)| refused(history, refusal, &account)).collect();
    all.extend(history.processes.iter().filter_map(|(&id, past)| killed(history, id, past)));
    all.sort_by_key(|trouble| trouble.time);
    all
}

/// The refusals that the job saw: those that it went on from, or else the others.
fn failures(history: &History, survived: bool) -> impl Iterator<Item = (&Refusal, Account<'_>)> {
    let seen = history.failures.iter().filter(|refusal| refusal.retried.is_none());
    let accounts = seen.filter_map(|refusal| Some((refusal, Account::of(history, refusal)?)));
    accounts.filter(move |(refusal, _)| history.has_survived(refusal, history.now) == survived)
}

/// The failures that the job went on from, with the cause of the first.
pub fn caught(history: &History) -> Option<String> {
    let (number, (first, account)) = (failures(history, true).count(), failures(history, true).next()?);
    let cause = account.explain().0.into_iter().next();
    let cause = cause.unwrap_or_else(|| format!("{} was refused{}.", first.failure.asked, account.whereabouts()));
    let errors = count(number, "out-of-memory error", "out-of-memory errors");
    Some(format!("The job caught {errors} and went on. At {}: {cause}", first.time))
}

/// The refusals that are no trouble, if there are any.
pub fn retries(history: &History) -> Option<String> {
    let retried = history.failures.iter().filter(|refusal| refusal.retried.is_some()).count();
    let requests = count(retried, "allocation was", "allocations were");
    let retries = (retried > 0).then(|| format!("{requests} refused at first, and then granted or done without."));
    caught(history).into_iter().chain(retries).reduce(|first, second| format!("{first} {second}"))
}

/// What differed, or else the request; the remedy; the request; and then who held what.
fn refused(history: &History, refusal: &Refusal, account: &Account) -> Trouble {
    let Refusal { time, process, failure, scene, load, .. } = refusal;
    let asker = history.processes.get(process).map_or_else(|| "a process".into(), |past| who(&past.process));
    let Failure { memory, asked, by, place, .. } = failure;
    let name = history.processes.get(process).map_or_else(|| memory.to_string(), |past| past.name_of(*memory));
    let request = format!("{asker} asked for {asked} on {name}{}, and {by} refused.", account.whereabouts());
    let (mut evidence, remedy) = account.explain();
    evidence.extend(if evidence.is_empty() { [request, remedy] } else { [remedy, request] });
    let headline = format!("Out of memory at {time}: {}", evidence.remove(0));
    let holders: Vec<_> = account.holders().iter().take(MOST_NAMED).map(Holder::sentence).collect();
    let is_new = |sentence: &&String| !evidence.contains(sentence) && !headline.ends_with(*sentence);
    let unsaid: Vec<_> = holders.iter().filter(is_new).cloned().collect();
    evidence.extend(place.as_ref().and_then(Place::quote).into_iter().chain(account.shortfall()).chain(unsaid));
    let is_alone = scene.iter().all(|(series, _)| series.memory != *memory || series.process == *process);
    let others_matter = !account.met_own_limit()
        && (!is_alone || load.and_then(|load| load.unlisted).unwrap_or_default() >= Bytes::mib(64));
    // Owners, lines and bands would only count the holders' bytes again.
    if !holders.is_empty() && !others_matter {
        return Trouble { time: *time, headline, evidence };
    }
    if let Some(load) = load.filter(|load| load.used.is_some() && !account.met_own_limit()) {
        // The device's own figure is a moment old, and would not be the sum of its holders'.
        let holders = scene.iter().filter(|(series, _)| series.memory == failure.memory);
        let used = holders.map(|(_, usage)| usage.detail.sample.bands.total()).chain(load.unlisted).sum::<Bytes>();
        let device = history.devices.get(&load.device).map(|known| &known.device);
        let by =
            if device.is_some_and(|it| it.shares_host_memory) { "as host memory" } else { "by no visible process" };
        let of = device.and_then(|it| it.total).map(|total| format!(" of {total}")).unwrap_or_default();
        let unlisted = load.unlisted.filter(|&bytes| bytes >= Bytes::mib(1));
        let unlisted = unlisted.map(|bytes| format!(", {bytes} of it {by}")).unwrap_or_default();
        evidence.push(format!("{memory} had {used}{of} in use{unlisted}."));
    }
    evidence.extend(failure.device_free.map(|free| format!("{memory} had {free} free.")));
    let mut everyone = views(history, scene, *time);
    everyone.retain(|view| others_matter || view.id == *process);
    evidence.extend(largest_processes(&everyone, failure.memory, |view| view.id == *process));
    Trouble { time: *time, headline, evidence }
}

fn killed(history: &History, id: ProcessId, past: &ProcessHistory) -> Option<Trouble> {
    let (time, _) = past.exit.filter(|(_, exit)| exit.oom_killed)?;
    let headline = format!(
        "Out of memory at {time}: {} was killed by the kernel's out-of-memory killer. The host's RAM ran out, not the GPU's.",
        who(&past.process)
    );
    let leads = answer(history, &history.scene_last_held(), [id], time).into_iter();
    let lead = leads.rev().find(|it| (it.finding.kind, it.finding.memory) == (Kind::FailedAllocation, Memory::Host));
    let mut evidence: Vec<_> =
        lead.into_iter().flat_map(|it| [vec![it.finding.text], it.quotes, vec![it.finding.remedy]].concat()).collect();
    let before = time - Time(1);
    let mut scene = history.scene_at(before);
    scene.extend(history.scene_last_held().into_iter().filter(|(series, _)| series.process == id));
    evidence.extend(largest_processes(&views(history, &scene, before), Memory::Host, |view| view.id == id));
    Some(Trouble { time, headline, evidence })
}

/// The one in trouble first, with its owners and lines; then the largest.
fn largest_processes(
    everyone: &[ProcessView],
    memory: Memory,
    is_troubled: impl Fn(&ProcessView) -> bool,
) -> Vec<String> {
    let mut held: Vec<_> = everyone.iter().filter_map(|it| Some((it, &*it.usages.get(&memory)?.detail))).collect();
    held.retain(|(_, detail)| detail.sample.bands.total() > Bytes::ZERO);
    held.sort_by_key(|(view, detail)| Reverse((is_troubled(view), detail.sample.bands.total())));
    let (named, rest) = held.split_at(held.len().min(MOST_HOLDERS));
    let mut sentences = Vec::new();
    for (view, detail) in named {
        let sample = &detail.sample;
        sentences.push(format!("{} held {}: {}.", who(view.process), sample.bands.total(), sample.make_up()));
        if is_troubled(view) {
            // Names from before the job ran on would be mostly "not inspected yet".
            let is_fresh = memory == Memory::Host && detail.references.as_ref().is_some_and(|it| !it.ran_on);
            let breakdowns = [OWNERS, MODULES, LINES].into_iter().chain(is_fresh.then_some(REFERENCES));
            let mut detail = (*detail).clone();
            detail.owners.retain(|owner| !matches!(owner.band, Band::Context | Band::Cached));
            sentences.extend(breakdowns.filter_map(|breakdown| largest_of(&breakdown, &detail, 3)));
        }
    }
    if !rest.is_empty() {
        let sum: Bytes = rest.iter().map(|(_, detail)| detail.pss.unwrap_or(detail.sample.bands.total())).sum();
        sentences.push(format!("{} held {sum}.", count(rest.len(), "more process", "more processes")));
    }
    sentences
}
