//! An inspection as the user reads it: for each entry, who holds the bytes, what they are, and what frees them.

use std::{borrow::Cow, cmp::Reverse};

use super::{
    cause::{self, Cause},
    remedy::{self, Statement},
};
use crate::{
    history::ProcessHistory,
    model::{
        known_holders::Need,
        record::{CutShort, Detail, Memory, Name, Reference, ReferenceKind, References, Suspicion},
        units::{Bytes, Time},
    },
};

/// Once the job has run on for this long, a name may have been deleted or rebound, so it is not given as advice.
const STALE_AFTER: Time = Time::seconds(5);
/// A younger age is not worth showing.
const LEAST_AGE: Time = Time::seconds(1);
/// Views are suspect if they waste this many bytes. A step has a few views of its own, so in a job that is at work or
/// has ended, there must also be this many of them.
const SUSPECT_VIEWS: (Bytes, u32) = (Bytes::mib(64), 4);

pub struct Holders<'a> {
    /// In the order of `References::entries`: the largest first.
    pub entries: Vec<Holder<'a>>,
    /// When the job was inspected.
    pub time: Time,
    /// How old the names are, if the job has run on since they were read.
    pub age: Option<Time>,
    pub is_stale: bool,
    /// When the job was inspected, and whether all of it was.
    pub status: String,
    /// What follows any of the remedies, or else why there are none.
    pub footnote: Option<String>,
    situation: Situation<'a>,
}

/// All its text may quote names from the job: show it through `text::printable`.
#[allow(clippy::struct_excessive_bools, reason = "independent facts")]
pub struct Holder<'a> {
    pub reference: Cow<'a, Reference>,
    pub who: String,
    /// What the bytes are to the program; its tensors; and the line that made them.
    pub what: String,
    /// For a list: a line of Python that frees it, or else what to change or where to look. `None` for stale names and
    /// uninspected bytes.
    pub remedy: Option<String>,
    /// `remedy` is Python.
    pub can_be_freed: bool,
    /// It was probably meant to be gone.
    pub is_suspect: bool,
    /// It is a live model, its optimizer or data set, or a forward pass.
    pub is_in_use: bool,
    /// The way in which it is held has a fix of its own, so its advice is more than where to look.
    pub has_own_fix: bool,
    /// What to change in the job's code, or else where to look.
    pub(super) change: String,
    is_plain: bool,
    is_on_gpu: bool,
    /// One for each name, if the job may run them now.
    statements: Option<Vec<(Name, Statement)>>,
}

/// What decides the advice on each of a job's entries.
#[derive(Clone, Copy)]
#[allow(clippy::struct_excessive_bools, reason = "independent facts")]
struct Situation<'a> {
    memory: Memory,
    entries: &'a [Reference],
    /// The shape of the largest weight of its largest live model, in any memory.
    weights: Option<&'a str>,
    age: Option<Time>,
    has_ended: bool,
    at_prompt: bool,
    /// It takes steps, and the next may read any variable.
    is_at_work: bool,
    /// The last inspection comes after the job's exit handlers, and what those drop, such as pyplot's figures, is no leak.
    garbage_may_be_from_exit: bool,
}

impl<'a> Situation<'a> {
    fn of(process: &'a ProcessHistory, detail: &'a Detail, at: Time) -> Self {
        let references = detail.references.as_ref();
        let until = process.exit.map_or(at, |(exited, _)| exited.min(at));
        let age = references.filter(|it| it.ran_on).map(|it| until - it.time).filter(|&age| age >= LEAST_AGE);
        let on_gpus = process.gpus().filter_map(|(_, track)| Some(&*track.at(detail.sample.time)?.detail));
        let details: Vec<_> = on_gpus.chain([detail]).collect();
        let mut all = details.iter().flat_map(|detail| &detail.references).flat_map(|references| &references.entries);
        let weights = all.find(|entry| cause::is_live_model(entry)).and_then(|model| model.shape.as_deref());
        let is_at_work = details.iter().any(|detail| {
            detail.steps.is_some()
                || detail.pools.iter().any(|pool| pool.allocator.row().has_plain_models)
                || detail.references.as_ref().is_some_and(cause::has_model_at_work)
        });
        let (entries, at_prompt) = references.map_or((&[][..], false), |it| (&it.entries, it.at_prompt));
        let (has_ended, is_at_work) = (!process.alive_at(at), is_at_work && !(at_prompt && process.alive_at(at)));
        let memory = detail.sample.series.memory;
        let earlier = || process.tracks.get(&memory)?.at(references?.time - Time(1))?.detail.references.as_ref();
        let garbage_may_be_from_exit = memory == Memory::Host && has_ended && !earlier().is_some_and(has_much_garbage);
        Self { memory, entries, weights, age, has_ended, at_prompt, is_at_work, garbage_may_be_from_exit }
    }

    fn is_stale(self) -> bool {
        self.age.is_some_and(|age| age > STALE_AFTER)
    }

    /// A statement for each name, if all can be run now and leave the job correct.
    fn statements(self, reference: &Reference, cause: Cause) -> Option<Vec<(Name, Statement)>> {
        let may_drop = match cause {
            _ if self.has_ended => return None,
            Cause::Suspect(Suspicion::Garbage) => return Some(Vec::new()),
            _ if self.is_stale() && !reference.names.is_empty() => return None,
            Cause::Undroppable(_) | Cause::Needed(_) => return None,
            Cause::Graph if self.is_at_work => return None,
            Cause::Known(row, _) if row.need == Need::Yes => return None,
            Cause::Views(_) => false,
            Cause::Model | Cause::TensorRt => self.at_prompt,
            Cause::Suspect(
                Suspicion::ModuleGone
                | Suspicion::GraphOutlivedModule
                | Suspicion::Traceback
                | Suspicion::Cache
                | Suspicion::EngineKept
                | Suspicion::Ipc,
            ) => true,
            _ => !self.is_at_work,
        };
        let statement = |name: &Name| {
            let gentle = match cause {
                Cause::Known(..) if name.known.is_some() => return remedy::own_call(name),
                Cause::Model if !may_drop => None,
                _ if name.kind == ReferenceKind::Autograd => remedy::replacing(name, ".detach()"),
                Cause::Views(_) => remedy::replacing(name, remedy::copying(reference)),
                _ => None,
            };
            gentle.or_else(|| remedy::dropping(name).filter(|_| may_drop))
        };
        let is_needed = !matches!(cause, Cause::Model) && cause::needed_name(reference, self.entries).is_some();
        reference.names.iter().map(|name| Some((name.clone(), statement(name).filter(|_| !is_needed)?))).collect()
    }

    fn holder(self, reference: Cow<'a, Reference>) -> Holder<'a> {
        let is_checkpoint = self.is_at_work && cause::is_checkpoint(&reference, self.weights);
        let cause = Cause::of(&reference, self.entries, is_checkpoint);
        let (mut change, statements) = (cause.change(&reference), self.statements(&reference, cause));
        let may_be_from_exit = self.garbage_may_be_from_exit && reference.kind == ReferenceKind::Garbage;
        if may_be_from_exit {
            change = "An exit handler may have only just dropped it: a mark before the end shows who held it".into();
        }
        let (is_in_use, has_own_fix) = match cause {
            _ if may_be_from_exit => (false, false),
            Cause::Known(row, _) => (row.need == Need::Yes, row.need != Need::Yes),
            Cause::Suspect(suspicion) => (false, suspicion != Suspicion::OutlivedFunction),
            Cause::Views(_) | Cause::Checkpoint => (false, true),
            _ => (reference.in_forward || matches!(cause, Cause::Model | Cause::TensorRt), false),
        };
        let is_left_over = match (cause, SUSPECT_VIEWS) {
            (Cause::Known(row, _), _) => row.need == Need::No && cause::all_known(&reference),
            (Cause::Checkpoint, _) => true,
            (Cause::Views(used), (waste, many)) => {
                reference.bytes - used >= waste && (reference.tensors >= many || !self.is_at_work && !self.has_ended)
            }
            _ => false,
        };
        let has_no_names = reference.names.is_empty() && reference.kind != ReferenceKind::Native;
        let remedy = match &statements {
            Some(statements) => Some(remedy::line(&[(&*reference, &statements[..])])),
            None if !has_own_fix && (has_no_names || self.is_stale() && !reference.names.is_empty()) => None,
            None if reference.needs_collect && !has_own_fix && !may_be_from_exit => {
                Some(format!("{change}; a cycle then keeps it until gc.collect()"))
            }
            None => Some(change.clone()),
        };
        let what = [cause.role(&reference), reference.contents()].into_iter().flatten().collect::<Vec<_>>().join(": ");
        Holder {
            who: reference.holder(),
            what: with_origin(what, &reference),
            is_on_gpu: self.memory != Memory::Host,
            can_be_freed: statements.is_some(),
            is_suspect: reference.suspicion.is_some() && !may_be_from_exit || is_left_over,
            is_plain: matches!(cause, Cause::Plain | Cause::Suspect(Suspicion::OutlivedFunction)),
            // A list says what would free each entry. A finding must not suggest it for what the job may need.
            statements: statements.filter(|_| has_own_fix || reference.suspicion.is_some() || self.at_prompt),
            reference,
            remedy,
            is_in_use,
            has_own_fix,
            change,
        }
    }
}

impl<'a> Holders<'a> {
    /// `None` unless the detail has an inspection. `at` is the moment at which it is being looked at.
    pub fn of(process: &'a ProcessHistory, detail: &'a Detail, at: Time) -> Option<Self> {
        let (references, situation) = (detail.references.as_ref()?, Situation::of(process, detail, at));
        let entries: Vec<_> = references.entries.iter().map(|entry| situation.holder(Cow::Borrowed(entry))).collect();
        let (age, is_stale) = (situation.age, situation.is_stale());
        let footnote = match (is_stale, situation.has_ended) {
            (true, false) => Some(format!(
                "Names can change: inspect again (i, or `vramscope inspect {}`) to see what frees them.",
                process.process.pid
            )),
            (true, true) => Some("The names may have changed before the end; a mark reads them afresh.".into()),
            (false, _) => remedy::release_calls(&process.process, detail)
                .filter(|_| entries.iter().any(|holder| holder.can_be_freed))
                .map(|calls| format!("What is freed stays in the pool until {calls}.")),
        };
        Some(Self {
            entries,
            time: references.time,
            age,
            is_stale,
            status: status(references, age),
            footnote,
            situation,
        })
    }

    /// For findings: the entries with those in the fields of one library's object summed into one, the largest first.
    pub fn merged(&self) -> Vec<Holder<'a>> {
        let mut merged: Vec<(_, Cow<Reference>)> = Vec::new();
        for Holder { reference: part, .. } in &self.entries {
            let key = part.objects().map(|objects| (objects, part.suspicion, part.kind));
            match merged.iter_mut().find(|(other, _)| key.is_some() && *other == key) {
                Some((_, whole)) => whole.to_mut().add(part),
                None => merged.push((key, part.clone())),
            }
        }
        merged.sort_by_key(|(_, reference)| Reverse(reference.bytes));
        merged.into_iter().map(|(_, reference)| self.situation.holder(reference)).collect()
    }
}

fn has_much_garbage(references: &References) -> bool {
    let garbage = references.entries.iter().filter(|entry| entry.kind == ReferenceKind::Garbage);
    garbage.map(|entry| entry.bytes).sum::<Bytes>() >= Bytes::mib(64)
}

fn status(references: &References, age: Option<Time>) -> String {
    let when = match age {
        Some(age) => format!("Inspected at {}; the job then ran on for {age}.", references.time),
        None => format!("Inspected at {}.", references.time),
    };
    match references.cut_short {
        Some(CutShort::Deadline) => format!("{when} It stopped at its deadline, so some holders are missing."),
        Some(CutShort::MemoryCap) => format!("{when} It stopped at its memory cap, so some holders are missing."),
        None => when,
    }
}

impl<'a> Holder<'a> {
    /// For one entry of this process, in either memory. `at` is the moment at which it is being looked at.
    pub fn of(reference: &'a Reference, process: &'a ProcessHistory, detail: &'a Detail, at: Time) -> Self {
        Situation::of(process, detail, at).holder(Cow::Borrowed(reference))
    }

    /// The evidence: `2.0 GiB is held by adam: parameters of a deleted Net: 8 × float32[8192, 8192], from train.py:9.`
    pub fn sentence(&self) -> String {
        let (bytes, who) = (self.reference.bytes, self.reference.holder_by_objects());
        let is = if self.reference.kind == ReferenceKind::Garbage { "is" } else { "is held by" };
        let colon = match &self.what {
            what if what.starts_with("from ") => ", ",
            what if what.is_empty() => "",
            _ => ": ",
        };
        format!("{bytes} {is} {who}{colon}{}.", self.what)
    }

    /// What to do about it, in a sentence or two.
    pub fn advice(&self) -> String {
        match Self::line(&[self]) {
            Some(line) if self.is_plain => format!("If it is not needed: {line}"),
            Some(line) if !self.is_in_use => format!("{}. To free it now: {line}", self.change),
            _ => format!("{}.", self.change),
        }
    }

    /// The evidence of several in one sentence, which leaves out what they hold so as to stay short.
    pub fn sentence_of(holders: &[Self]) -> String {
        let part = |(index, Self { reference, .. }): (usize, &Self)| {
            let place = reference.place.as_ref().map(|place| format!(" ({place})")).unwrap_or_default();
            let by = if index == 0 { "is held by" } else { "by" };
            format!("{} {by} {}{place}", reference.bytes, reference.holder_by_objects())
        };
        match holders {
            [only] => only.sentence(),
            _ => holders.iter().enumerate().map(part).collect::<Vec<_>>().join(", ") + ".",
        }
    }

    /// The advice for holders that keep rising. What they have in common is said once.
    pub fn advice_for_growth(holders: &[Self]) -> String {
        let (unbounded, others): (Vec<_>, Vec<_>) = holders.iter().partition(|holder| holder.needs_a_bound());
        let mut advice: Vec<_> = others.iter().map(|holder| holder.change_for_growth()).collect();
        advice.dedup();
        advice.extend(Self::bounding(&unbounded));
        if let [Self { remedy: Some(line), can_be_freed: true, is_in_use: false, .. }] = holders {
            advice.push(format!("To free it now: {line}"));
        }
        advice.join(" ")
    }

    /// The change to the job's code that stops it from rising, with no statement to type.
    pub fn change_for_growth(&self) -> String {
        Self::bounding(&[self]).filter(|_| self.needs_a_bound()).unwrap_or_else(|| format!("{}.", self.change))
    }

    fn needs_a_bound(&self) -> bool {
        (self.is_plain || cause::is_live_model(&self.reference)) && !self.reference.names.iter().any(|it| it.in_library)
    }

    fn bounding(holders: &[&Self]) -> Option<String> {
        let or = if holders.first()?.is_on_gpu { ", or move what it keeps to the host" } else { "" };
        let targets: Vec<_> = holders.iter().map(|holder| remedy::targets(&holder.reference)).collect();
        let it = if holders.len() == 1 { "it" } else { "each" };
        Some(format!("Keep less in {}: put a bound on {it}{or}.", targets.join(", ")))
    }

    /// One line of Python that frees all of these, if a finding may give one for each.
    pub(super) fn line(holders: &[&Self]) -> Option<String> {
        let entries = holders.iter().map(|holder| Some((&*holder.reference, holder.statements.as_deref()?)));
        Some(remedy::line(&entries.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())?))
    }
}

fn with_origin(text: String, reference: &Reference) -> String {
    match &reference.place {
        Some(place) if text.is_empty() => format!("from {place}"),
        Some(place) => format!("{text}, from {place}"),
        None => text,
    }
}
