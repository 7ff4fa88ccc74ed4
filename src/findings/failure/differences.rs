//! How the moment of a failure differed from the steps before it. Those steps fitted, so undoing that is the remedy.

use std::cmp::Reverse;

use super::{Account, name_of};
use crate::{
    findings::Holder,
    model::{
        bands::Band,
        record::{Phase, ReferenceKind, StepKind, StepRun, owner},
        units::Bytes,
    },
};

/// A step that is larger than the earlier ones by less than this is like them.
const LARGER: f64 = 1.1;
/// This many like tensors under one name have been collected there.
const MANY_TENSORS: u32 = 8;
const DROP_A_MODEL: &str = "If the job is done with a model, have it drop that one and its optimizer before the next.";

struct Difference {
    /// About what it costs.
    bytes: Bytes,
    /// What it is, and then perhaps who holds it.
    sentences: Vec<String>,
    /// Empty where it cannot be undone.
    change: String,
    /// The job can do without it, and then fits. Otherwise the advice for a job that is too large follows.
    is_enough: bool,
}

fn differs(bytes: Bytes, what: String, holder: Option<&Holder>, change: &str, is_enough: bool) -> Difference {
    let sentences = [what].into_iter().chain(holder.map(Holder::sentence)).collect();
    Difference { bytes, sentences, change: change.into(), is_enough }
}

impl Account<'_> {
    /// What differed, in two sentences at most, and the remedy.
    pub fn explain(&self) -> (Vec<String>, String) {
        // Less than the room that the earlier steps left is no cause, unless it is large.
        let reached = self.room().min(self.own.sample.bands.total() + self.failure.asked);
        let least = Bytes(reached.0 / 16).min(self.room() - self.highest_peak()).max(Bytes::mib(32));
        // An engine's options decide what it takes, and its own rule knows them.
        let matters = |it: &Difference| it.bytes >= least && self.life.process.engine.is_none();
        // These three see the same bytes, the first most exactly.
        let kept = [self.unused_graph(), self.risen_floor(), self.idle_holder()].into_iter().flatten().find(matters);
        let all = [kept, self.larger_step(), self.neighbour(), self.new_state(), self.loading()];
        let mut found: Vec<_> = all.into_iter().flatten().chain([self.earlier_error()]).filter(matters).collect();
        found.sort_by_key(|it| Reverse(it.bytes));
        found.truncate(if found.len() > 1 && found[1].bytes.0 >= found[0].bytes.0 / 4 { 2 } else { 1 });

        let mut changes: Vec<_> = found.iter().map(|it| it.change.clone()).filter(|it| !it.is_empty()).collect();
        changes.dedup();
        match self.remedy() {
            _ if found.first().is_some_and(|lead| lead.is_enough) => {}
            Ok(remedy) | Err(remedy) if changes.is_empty() => changes.push(remedy),
            Ok(remedy) => changes.push(format!("Otherwise, {}{}", remedy[..1].to_lowercase(), &remedy[1..])),
            Err(_) => {}
        }
        let each = 3 - found.len();
        (found.into_iter().flat_map(|it| it.sentences.into_iter().take(each)).collect(), changes.join(" "))
    }

    fn highest_peak(&self) -> Bytes {
        self.runs.iter().map(|run| run.peak_in_use).max().unwrap_or_default()
    }

    fn runs_of(&self, kind: StepKind) -> impl Iterator<Item = &StepRun> {
        self.runs.iter().filter(move |run| run.kind == kind)
    }

    /// The name that holds the most of what the job had taken since its first step, if that is at least `least`.
    fn gainer(&self, least: Bytes) -> Option<Holder<'_>> {
        let entry = self.failure.gained.first().filter(|entry| entry.bytes >= least)?;
        let whole = self.holders().into_iter().find(|holder| holder.reference.names == entry.names);
        Some(whole.unwrap_or_else(|| Holder::of(entry, self.life, &self.own, self.refusal.time)))
    }

    fn unused_graph(&self) -> Option<Difference> {
        let step = self.step.filter(|step| !step.without_graph.is_empty())?;
        let (what, run) = match step.kind {
            StepKind::Evaluation => ("Evaluation records an autograd graph, which no backward pass will use.", "Run"),
            _ => ("The model records autograd graphs, and no backward pass has come.", "If it is not to train, run"),
        };
        let and = match self.smaller_batch(&step.without_graph) {
            _ if self.fits(&step.without_graph, 1.0) => String::new(),
            batch => format!(", and {}", batch.as_deref().unwrap_or("if that is not enough, give it a smaller input")),
        };
        let (bytes, change) = (self.own.owned(owner::FORWARD), format!("{run} it under torch.no_grad(){and}."));
        let holder = self.gainer(Bytes(bytes.0 / 8)).filter(|it| it.reference.kind == ReferenceKind::Autograd);
        Some(differs(bytes, what.into(), holder.as_ref(), &change, step.calls > 1 || !self.runs.is_empty()))
    }

    fn earlier_error(&self) -> Difference {
        let bytes = self.failure.left_by_error;
        let change = "Try again only once that error is gone: after its except block, not in it.";
        differs(bytes, format!("{bytes} of a pass that had failed before was still held."), None, change, false)
    }

    fn risen_floor(&self) -> Option<Difference> {
        let (first, last) = (self.runs_of(StepKind::Training).next().or(self.runs.first())?, self.runs.last()?);
        let bytes = self.failure.floor? - first.first_floor - self.failure.left_by_error;
        // Floors are compared within a kind, since only those of training have the gradients in them.
        let base = self.runs_of(last.kind).next()?.first_floor.min(first.first_floor);
        let has_risen = |run: &&StepRun| run.kind == last.kind && run.floor > base + Bytes(bytes.0 / 16);
        let count: u64 = self.runs.iter().rev().take_while(has_risen).map(|run| run.count).sum();
        let steps = if last.kind == StepKind::Evaluation { "batches of evaluation" } else { "steps" };
        let when = if count > 1 { format!("over the last {count} {steps}") } else { "since the first step".into() };
        // A list that a comprehension is building has no name, and may be gone before the error is handled.
        let is_nameless = |it: &Holder| it.reference.names.first().is_some_and(|name| name.root() == "<temporary>");
        let holder = self.gainer(Bytes(bytes.0 / 8)).filter(|it| !is_nameless(it));
        let (change, is_enough) = match &holder {
            _ if self.failure.gained.iter().any(|it| it.module.is_some() && it.bytes.0 >= bytes.0 / 8) => {
                let what = format!("Another model has come since the first step: {bytes} more stays in use.");
                return Some(differs(bytes, what, holder.as_ref(), DROP_A_MODEL, false));
            }
            Some(it) if it.reference.owner == owner::KV_CACHE => {
                ("Generate fewer tokens, or fewer texts at once.".into(), true)
            }
            Some(it) if it.is_in_use => (String::new(), false),
            Some(it) => (it.change_for_growth(), it.has_own_fix || count > 1),
            None if let Some(line) = self.own.lines.first()
                && self.step.is_some_and(|step| {
                    step.training && (self.own.owned(owner::FORWARD) - step.held.scaling).0 >= bytes.0 / 2
                }) =>
            {
                let what = format!("Autograd graphs from {} were kept {when}: {bytes} more stays in use.", line.place);
                return Some(differs(
                    bytes,
                    what,
                    None,
                    "Keep only results of .detach() or .item() from a step.",
                    true,
                ));
            }
            None => ("Look among the largest lines for what the job keeps from each step.".into(), count > 1),
        };
        let what = format!("What stays in use between steps rose by {bytes} {when}.");
        Some(differs(bytes, what, holder.as_ref(), &change, is_enough))
    }

    /// What the work at hand does not use: a checkpoint that has been read, or results that have been collected.
    fn idle_holder(&self) -> Option<Difference> {
        let need = self.own.sample.bands.in_use() + self.failure.asked;
        let is_full = self.runs.is_empty() && self.without_a_change(need).is_none();
        self.holders().into_iter().filter(|holder| !holder.is_in_use).find_map(|holder| {
            let (entry, are_many) = (&*holder.reference, holder.reference.tensors >= MANY_TENSORS);
            let is_collected = are_many && entry.uniform && entry.kind != ReferenceKind::Autograd && is_full;
            let change = if are_many && entry.place.as_ref().is_some_and(|it| it.source.contains("torch.load(")) {
                "Load that checkpoint with map_location='cpu'.".into()
            } else {
                (holder.has_own_fix || is_collected).then(|| holder.change_for_growth())?
            };
            let is_most = entry.bytes.0 > self.own.sample.bands.get(Band::Workspace).0 / 4 * 3;
            Some(differs(entry.bytes, holder.sentence(), None, &change, is_most && self.step.is_none()))
        })
    }

    fn larger_step(&self) -> Option<Difference> {
        let step = self.step.filter(|step| step.phase != Phase::Optimizer)?;
        let (name, like) = (name_of(step), self.runs_of(step.kind).next().or(self.runs.last())?.kind);
        let before = match (like, self.runs_of(like).map(|run| run.count).sum::<u64>()) {
            (StepKind::Evaluation, _) => "the batches of evaluation before".into(),
            (StepKind::Training, _) if like != step.kind => "training".into(),
            (_, 1) => "the step before".into(),
            (_, count) => format!("the {count} steps before"),
        };
        let scaling = step.projected.iter().map(|need| need.scaling).fold(step.held.scaling, Bytes::max);
        let extra = |ratio: f64| Bytes((scaling.0 as f64 * (1.0 - 1.0 / ratio)) as u64);
        let largest = self.runs_of(like).filter_map(|run| run.input.as_ref()).max_by_key(|input| input.elements());
        if let Some((input, largest)) = step.input.as_ref().zip(largest)
            && let ratio @ LARGER.. = input.elements() as f64 / largest.elements().max(1) as f64
        {
            let change = match &largest.0[..] {
                [batch, rest @ ..] if input.0.get(1..) == Some(rest) => {
                    format!("Keep its batch to {batch}, which has fitted.")
                }
                _ => format!("Keep inputs within {largest}, which has fitted: cut the larger ones down, or skip them."),
            };
            let what = format!("The input of {name} was {input}; {before} had at most {largest}.");
            return Some(differs(extra(ratio), what, None, &change, true));
        }
        let (what, ratio) = match (step.kind, step.growth) {
            _ if !step.without_graph.is_empty() => return None,
            (StepKind::Evaluation, _) if like == StepKind::Training => {
                ("Evaluation needs more than training did.".into(), f64::MAX)
            }
            (_, ratio @ LARGER..) => {
                (format!("By then, {name} had taken {ratio:.1} times as much as the last."), ratio)
            }
            _ => return None,
        };
        Some(differs(extra(ratio).min(step.need() - self.highest_peak()), what, None, "", false))
    }

    fn neighbour(&self) -> Option<Difference> {
        let (limit, then) = (self.limit.filter(|limit| !limit.is_cap)?, self.runs.first()?.end);
        let others = self
            .refusal
            .scene
            .iter()
            .filter(|(it, _)| it.memory == self.failure.memory && it.process != self.refusal.process);
        let gains = others.filter_map(|(&series, usage)| {
            let before = self.history.track(series)?.timeline.at(then).unwrap_or_default().bands.total();
            Some((usage.detail.sample.bands.total() - before, self.history.processes.get(&series.process)?.process.pid))
        });
        // A process in another container is not listed, but shows in that the earlier steps would no longer fit.
        let bytes = gains.clone().map(|(gain, _)| gain).sum::<Bytes>().max(self.highest_peak() - limit.bytes);
        let who = gains
            .max()
            .filter(|&(gain, _)| gain == bytes)
            .map_or("Other processes".into(), |(_, pid)| format!("PID {pid}"));
        let what = format!("{who} took {bytes} of {} after the job's first step.", self.failure.memory);
        Some(differs(bytes, what, None, "Give the job a GPU of its own.", true))
    }

    fn new_state(&self) -> Option<Difference> {
        let bytes = self.step.filter(|step| step.number == 2 && step.kind == StepKind::Training)?.new_state;
        Some(differs(
            bytes,
            format!("The optimizer made its state, {bytes}, only at the end of step 1."),
            None,
            "",
            false,
        ))
    }

    fn loading(&self) -> Option<Difference> {
        let holders = (self.failure.owner == owner::PARAMETERS).then(|| self.holders())?;
        let mut models = holders.iter().filter(|holder| holder.reference.module.is_some());
        let other = models.find(|holder| !self.runs.is_empty() || holder.reference.place != self.failure.place)?;
        Some(differs(
            other.reference.bytes,
            "A model was being loaded beside another.".into(),
            Some(other),
            DROP_A_MODEL,
            false,
        ))
    }
}
