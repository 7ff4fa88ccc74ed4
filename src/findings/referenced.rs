//! `still-referenced`: live memory that was probably meant to be gone.

use super::{
    holders::{Holder, Holders},
    input::{Claim, RuleInput, at_least, first_few},
    remedy,
};
use crate::model::record::Survivor;

/// How many entries the text names, and the remedy frees.
const MOST_NAMED: usize = 3;

pub fn still_referenced(input: &RuleInput) -> Option<Claim> {
    match Holders::of(input.life, input.detail(), input.at) {
        Some(holders) => suspects(input, &holders),
        None => survivors_of_release(input),
    }
}

/// The entries of an inspection that the ledger marked as suspect.
fn suspects(input: &RuleInput, holders: &Holders) -> Option<Claim> {
    let suspects: Vec<_> = holders.entries.iter().filter(|holder| holder.reference.suspicion.is_some()).collect();
    let bytes = at_least(suspects.iter().map(|holder| holder.reference.bytes).sum(), 4)?;
    let worth_naming = suspects.iter().copied().filter(|holder| holder.reference.bytes.0 >= bytes.0 / 200);
    let named: Vec<_> = worth_naming.take(MOST_NAMED).collect();

    let mut sentences: Vec<_> = named.iter().map(|holder| holder.sentence()).collect();
    let rest = bytes - named.iter().map(|holder| holder.reference.bytes).sum();
    if at_least(rest, 1).is_some() {
        sentences.push(format!("{rest} more is in smaller entries."));
    }
    if sentences.len() > 1 {
        sentences.insert(0, format!("{bytes} was probably meant to be gone."));
    }
    sentences.extend(holders.age.map(|age| format!("The names are {age} old.")));

    let advised: Vec<_> = named.iter().filter(|holder| holder.can_be_freed).map(|holder| holder.reference).collect();
    let remedy = if advised.is_empty() {
        let reason = named.iter().find_map(|holder: &&Holder| holder.remedy.as_ref());
        let fallback = || holders.footnote.clone().unwrap_or_else(|| "`vramscope inspect` lists who holds it.".into());
        reason.filter(|_| !holders.is_stale).map_or_else(fallback, |reason| format!("{reason}."))
    } else {
        let freed = advised.iter().map(|reference| reference.bytes).sum();
        let scope = if at_least(bytes - freed, 1).is_some() { format!("For {freed} of it: ") } else { String::new() };
        let release = remedy::release_calls(&input.life.process, input.detail())
            .map(|calls| format!("; then {calls}"))
            .unwrap_or_default();
        let offer = if advised.iter().all(|it| it.is_collectable()) { input.release_offer() } else { String::new() };
        format!("{scope}{}{release}.{offer}", remedy::steps(&advised))
    };
    Some(Claim::new(bytes, sentences.join(" "), remedy))
}

/// For a detail with no inspection: what was allocated before the latest large release, and outlived it.
fn survivors_of_release(input: &RuleInput) -> Option<Claim> {
    let release = input.detail().release.as_ref()?;
    let bytes = at_least(release.outlived, 1)?;
    let now = input.life.exit.map_or(input.at, |(exited, _)| exited.min(input.at));
    let describe = |survivor: &Survivor| {
        let from = survivor.place.as_ref().map(|place| format!(" from {place}")).unwrap_or_default();
        let holder = survivor.holder.as_ref().map(|holder| format!(", held by {holder}")).unwrap_or_default();
        format!("{}{from}, {} old{holder}", survivor.bytes, now - survivor.born)
    };
    let worth_naming = || release.survivors.iter().filter(|survivor| survivor.bytes.0 >= bytes.0 / 200);
    let survivors = first_few(worth_naming().map(describe), "; ");
    let colon = if survivors.is_empty() { "" } else { ": " };
    let text = format!("{bytes} outlived the release of {} and is still referenced{colon}{survivors}.", release.bytes);
    let step = match worth_naming().find_map(|survivor| survivor.holder.as_deref()) {
        Some(holder) => way_to_drop(holder),
        None => "drop what refers to it, and run gc.collect() for cycles".to_owned(),
    };
    Some(Claim::new(bytes, text, format!("If it should have gone too, {step}; then empty the cache.")))
}

/// Goes by how the agent begins each kind of name: the rest is the job's own text, and may say anything.
fn way_to_drop(holder: &str) -> String {
    if holder.starts_with("Out[") {
        format!("clear IPython's outputs with {}", super::remedy::CLEAR_OUTPUTS)
    } else if holder.starts_with("the last traceback:") {
        "drop the last traceback: sys.last_traceback = sys.last_value = sys.last_exc = None".into()
    } else {
        let exception = holder.strip_prefix("the traceback of ").and_then(|rest| Some(rest.rsplit_once(": ")?.0));
        format!("drop {}", exception.unwrap_or(holder))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        findings::{Finding, Kind, fixture::*},
        model::{
            bands::Band,
            record::Release,
            units::{Bytes, Time},
        },
    };

    fn after_release(size: u64, holder: &str) -> Option<Finding> {
        let (bytes, place) = (Bytes::mib(size), Some(place("train.py", 12)));
        let survivors = vec![Survivor { place, bytes, born: Time::ZERO, holder: Some(holder.into()) }];
        let release = Release { time: Time::ZERO, bytes: Bytes::gib(4), outlived: bytes, survivors };
        Job::traced().holding(GPU, &[(Band::Workspace, size)], Kind::StillReferenced, |it| it.release = Some(release))
    }

    #[test]
    fn survivors_are_named_by_line_age_and_holder() {
        assert_says(
            after_release(256, "history[3]"),
            256,
            &["train.py:12, 1.0 s old, held by history[3]", "drop history[3]"],
        );
        assert_says(after_release(256, "Out[7]"), 256, &["%reset -f out"]);
        assert_says(after_release(256, "the last traceback: batch"), 256, &["sys.last_traceback"]);
    }

    #[test]
    fn a_saved_exception_is_dropped_by_its_name_and_no_name_is_taken_for_a_kind() {
        for (holder, step) in [
            ("the traceback of errors[0]: logits in validate()", "drop errors[0];"),
            ("cycle_loss", "drop cycle_loss;"),
            ("tracebacks", "drop tracebacks;"),
            ("lastOut['x']", "drop lastOut['x'];"),
        ] {
            assert_says(after_release(256, holder), 256, &[step]);
        }
    }

    #[test]
    fn a_release_that_left_nothing_is_no_finding() {
        assert_eq!(after_release(0, "x"), None);
    }
}
