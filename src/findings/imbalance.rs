//! A rank that needs clearly more than the median rank of its job, and what makes the difference.

use std::cmp::Reverse;

use super::input::{Claim, RuleInput, figure};
use crate::{
    history::{
        change::{self, Paired},
        module_tree::Branch,
        ranks::{self, Demand, Progress, Rank},
    },
    model::{
        bands::Band,
        breakdown::{LINES, Pairing},
        record::{Memory, Reference, ReferenceKind},
        units::{Bytes, Time},
    },
};

/// Ranks do not start at quite the same moment.
const START_SPREAD: Time = Time::seconds(2);
const MOST_NAMED: usize = 2;

/// Whether `own` is more than `median` by more than like ranks differ. Their pools do the same, but their heaps do not.
pub fn is_clearly_more(own: Bytes, median: Bytes, on_host: bool) -> bool {
    let (share, least) = if on_host { (10, Bytes::mib(128)) } else { (50, Bytes::mib(64)) };
    own - median >= Bytes(median.0 / share).max(least)
}

pub fn imbalance(input: &RuleInput) -> Option<Claim> {
    let (history, id, on_host) = (input.history, input.series.process, input.on_host());
    let rank = |id| Rank::of(history, input.scene, id, input.at);
    let in_use = |id| Some(ranks::fullest(input.scene, id, on_host)?.1.peak_in_use()?.bytes());
    ranks::fullest(input.scene, id, on_host).filter(|(memory, _)| *memory == input.series.memory)?;
    if let Some(medians) = history.medians.get(&id) {
        return compare(&rank(id)?, medians[usize::from(on_host)].as_ref()?, on_host);
    }
    let all = Some(history.ranks_beside(id)).filter(|all| all.contains(&id))?;
    let median = ranks::median(all.into_iter().filter_map(|id| Some((in_use(id)?, id))))?;
    is_clearly_more(in_use(id)?, in_use(median)?, on_host).then(|| compare(&rank(id)?, &rank(median)?, on_host))?
}

pub fn compare(own: &Rank, median: &Rank, on_host: bool) -> Option<Claim> {
    let (ours, theirs) = (own.demand(on_host)?, median.demand(on_host)?);
    let (needed, usual) = (ours.bytes()?, theirs.bytes()?);
    if !is_clearly_more(needed, usual, on_host) || is_behind(median, ours.peak_came) {
        return None;
    }
    let estimated = [ours, theirs].iter().any(|it| it.usage.in_use.sample.estimated.contains(Band::Cached));
    let (extra, other) = (needed - usual, &median.name);
    let mut text = vec![format!(
        "{} needs {} more than the median rank: {} in use at its peak, against {} for {other}.",
        capitalised(&own.name),
        figure(extra, estimated),
        ours.usage.in_use,
        theirs.usage.in_use,
    )];
    let mut remedies = Vec::new();
    let inputs = ours.input.as_ref().zip(theirs.input.as_ref());
    if let Some((input, usual)) = inputs.filter(|(input, usual)| input.elements() > usual.elements() / 20 * 21) {
        text.push(format!("Its largest input is {input}, not {usual}."));
        remedies
            .push("Give the ranks inputs of like size: spread the long samples over them, or cap their length.".into());
    }
    let holders = extra_holders(ours, theirs, extra);
    for &(entry, before) in &holders {
        let (holder, more) = (entry.holder_by_objects(), entry.bytes - before);
        let from = entry.place.as_ref().map(|place| format!(", from {place}")).unwrap_or_default();
        text.push(match before {
            Bytes::ZERO => format!("{more} is held by {holder}{from}; {other} has no such thing."),
            _ => format!("{more} more is held by {holder}{from}: {}, against {before}.", entry.bytes),
        });
    }
    if let Some((entry, _)) = holders.first().filter(|_| remedies.is_empty()) {
        let elsewhere = if on_host { "keep less of it" } else { "keep it on the host" };
        remedies.push(format!(
            "If this rank must have {}, {elsewhere} or split it over the ranks.",
            entry.holder_by_objects()
        ));
    }
    let named: Bytes = holders.iter().map(|(entry, before)| entry.bytes - *before).sum();
    if named.0 < extra.0 / 2 {
        text.extend(at_the_peaks(ours, theirs, extra));
    }
    // A little more with no name to it is what chance gives.
    let needs_attention = !holders.is_empty() || extra.0 >= usual.0 / 10;
    let remedy = remedies.pop().unwrap_or_else(|| match own.number.zip(median.number) {
        Some((own, median)) => {
            format!("`vramscope diff FILE:rank{median} FILE:rank{own}` compares the two, line by line.")
        }
        None => format!("Compare its lines with those of {other}."),
    });
    Some(Claim::new(extra, text.join(" "), remedy).estimated_if(estimated).needing_attention_if(needs_attention))
}

/// Whether it has not been seen to get as far as the point at which another rank peaked.
fn is_behind(rank: &Rank, peak: Progress) -> bool {
    let Progress { steps, marks, age } = rank.progress;
    match rank.exit {
        Some(exit) if exit.status == Some(0) => false,
        _ if steps > 0 || peak.steps > 0 => steps < peak.steps,
        _ => marks <= peak.marks && age + START_SPREAD < peak.age,
    }
}

/// The entries that hold a fifth of `extra` more than the same names do in the other rank, each with what those hold.
fn extra_holders<'a>(ours: &'a Demand, theirs: &Demand, extra: Bytes) -> Vec<(&'a Reference, Bytes)> {
    let Some((ours, theirs)) = ours.usage.detail.references.as_ref().zip(theirs.usage.detail.references.as_ref())
    else {
        return Vec::new();
    };
    // What an error or a pass holds depends on the moment at which each rank was inspected.
    let is_lasting = |entry: &&Reference| {
        !entry.in_forward && !matches!(entry.kind, ReferenceKind::Traceback | ReferenceKind::Autograd)
    };
    let with_theirs = |entry: &'a Reference| {
        let paths = Some(entry.paths()).filter(|paths| !paths.is_empty())?;
        // One more name for the same thing makes it no other thing.
        let same = theirs.entries.iter().filter(|it| it.paths().iter().any(|path| paths.contains(path)));
        Some((entry, same.map(|it| it.bytes).sum::<Bytes>()))
    };
    let is_much = |bytes: Bytes| bytes.0 >= extra.0 / 5;
    let large = ours.entries.iter().take_while(|entry| is_much(entry.bytes)).filter(is_lasting);
    let mut found: Vec<_> = large.filter_map(with_theirs).filter(|(it, before)| is_much(it.bytes - *before)).collect();
    found.sort_by_key(|(entry, before)| Reverse(entry.bytes - *before));
    found.truncate(if theirs.cut_short.is_some() { 0 } else { MOST_NAMED });
    found
}

/// The modules and the lines that differ most between the two peaks.
fn at_the_peaks(ours: &Demand, theirs: &Demand, extra: Bytes) -> Option<String> {
    // The host's peaks do not always keep their lines.
    let sides = [theirs, ours].map(|it| it.make_up().filter(|peak| !peak.lines.is_empty()));
    let on_host = (ours.memory == Memory::Host).then_some((&*theirs.usage.detail, &*ours.usage.detail));
    let (theirs, ours) = sides[0].zip(sides[1]).or(on_host)?;
    let change = change::between(theirs, ours);
    let largest = |mut parts: Vec<(Bytes, String)>, word: &str| {
        parts.retain(|(more, _)| more.0 >= extra.0 / 5);
        parts.sort_by_key(|(more, _)| Reverse(*more));
        let about = if on_host.is_some() { "~" } else { "" };
        let named = parts.iter().take(MOST_NAMED).map(|(more, name)| format!("{name} ({about}{more})"));
        named.reduce(|first, second| format!("{first} and {second}")).map(|names| format!("{word} {names}"))
    };
    let of_module = |it: &Branch<2>| Some((it.sizes()[1]? - it.sizes()[0]?, it.short_name.clone()));
    let modules = change.modules.parts().into_iter().filter(|it| !it.is_outside()).filter_map(of_module).collect();
    let of_line = |it: &Paired| (it.shift().after - it.shift().before, it.name());
    let lines = change::with_inner_frames(&LINES, [Some(theirs), Some(ours)], Pairing::AcrossRuns);
    let parts = [largest(modules, "in"), largest(lines.iter().map(of_line).collect(), "from")];
    Some(format!(
        "The difference is {}.",
        parts.into_iter().flatten().reduce(|modules, lines| format!("{modules}, {lines}"))?
    ))
}

pub fn capitalised(name: &str) -> String {
    name.strip_prefix("rank ").map_or_else(|| name.into(), |number| format!("Rank {number}"))
}
