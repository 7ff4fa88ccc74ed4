//! An allocation that was refused: how that moment differed from the steps before, what to change, and who held what.

mod differences;
mod remedies;

use super::{Finding, Holder, Holders, Kind, Level, Limit};
use crate::{
    history::{History, ProcessHistory, Refusal},
    model::{
        record::{Detail, FailedStep, Failure, ModuleUse, Phase, ProcessId, Refuser, Series, StepKind, StepRun},
        units::{Bytes, Time},
    },
};

/// The latest failure of a process. It is only a note once the job has gone on from it.
pub fn failed_allocation(history: &History, process: ProcessId, at: Time) -> Option<Finding> {
    let mut refusals = history.failures.iter().filter(|it| it.process == process && it.time <= at);
    let refusal = refusals.rfind(|refusal| refusal.retried.is_none_or(|retried| retried > at))?;
    let (&Failure { memory, asked, ref by, .. }, account) = (&refusal.failure, Account::of(history, refusal)?);
    let ((mut sentences, mut remedy), is_alarm) = (account.explain(), !history.has_survived(refusal, at));
    sentences.push(format!("{asked} was refused by {by}{}.", account.whereabouts()));
    sentences.extend(account.shortfall());
    let holders = account.holders().into_iter().take(3).map(|it| format!("{} by {}", it.reference.bytes, it.who));
    let holders = holders.reduce(|all, next| format!("{all}; {next}")).map(|all| format!(": {all}"));
    sentences.push(format!("This process held {}{}.", account.own.sample.bands.total(), holders.unwrap_or_default()));
    if !is_alarm {
        sentences.insert(0, format!("The job caught a failure at {}, and went on.", refusal.time));
        remedy = format!("Nothing, if it expects that, as a search for the largest batch does. If not: {remedy}");
    }
    let (kind, level) = (Kind::FailedAllocation, if is_alarm { Level::Alarm } else { Level::Note });
    let text = sentences.join(" ");
    Some(Finding { kind, level, memory, bytes: asked, estimated: false, needs_attention: is_alarm, text, remedy })
}

/// One refusal, with the figures that its finding and its report have in common.
pub struct Account<'a> {
    refusal: &'a Refusal,
    history: &'a History,
    life: &'a ProcessHistory,
    failure: &'a Failure,
    /// What the process held.
    own: Detail,
    step: Option<&'a FailedStep>,
    /// The steps that had finished.
    runs: &'a [StepRun],
    /// `None` for a GPU of unknown size.
    limit: Option<Limit>,
}

impl<'a> Account<'a> {
    pub fn of(history: &'a History, refusal: &'a Refusal) -> Option<Self> {
        let (failure, life) = (&refusal.failure, history.processes.get(&refusal.process)?);
        let series = Series { process: refusal.process, memory: failure.memory };
        let own = refusal.scene.get(&series).map(|usage| (*usage.detail).clone()).unwrap_or_default();
        let runs = history.track(series).map_or(&[][..], |track| track.steps.runs_until(refusal.time));
        let limit = Limit::of(history, &refusal.scene, series, refusal.load);
        Some(Self { refusal, history, life, failure, own, step: failure.step.as_deref(), runs, limit })
    }

    /// ` in the forward pass of step 3, in layers.*.mlp (linear) at llama.py:80`
    pub fn whereabouts(&self) -> String {
        let step = self.step.map(|step| {
            let phase = match step.phase {
                Phase::Forward => "the forward pass",
                Phase::Backward => "the backward pass",
                Phase::Optimizer => "the optimizer's part",
            };
            format!(" in {phase} of {},", name_of(step))
        });
        let module = self.step.and_then(|step| step.module.as_deref()).map(ModuleUse::shorten);
        let within = match (module, &self.failure.operation) {
            (Some(module), Some(operation)) => format!(" in {module} ({operation})"),
            (Some(module), None) => format!(" in {module}"),
            (None, Some(operation)) if self.step.is_some() => format!(" in {operation}"),
            (None, _) => String::new(),
        };
        let place = match (&self.failure.inner, &self.failure.place) {
            (Some(inner), Some(place)) => format!(" at {inner}, under {place}"),
            (_, place) => place.as_ref().map(|place| format!(" at {place}")).unwrap_or_default(),
        };
        format!("{}{within}{place}", step.unwrap_or_default()).trim_end_matches(',').into()
    }

    /// Whether the job's own cap, or its pool's limit, refused it. Other processes then had no part in that.
    pub fn met_own_limit(&self) -> bool {
        let by_a_pool = matches!(self.failure.refuser, Some(Refuser::Pool(_)));
        self.limit.is_some_and(|limit| limit.is_cap || by_a_pool && self.shortfall().is_none())
    }

    pub fn shortfall(&self) -> Option<String> {
        let limit = self.limit?;
        let short = self.own.sample.bands.total() + self.failure.asked - limit.bytes;
        (short > Bytes::ZERO).then(|| format!("That is {short} more than was left of {}.", limit.words()))
    }

    /// Those with names, the largest first. Names from before the job ran on say little about the failure.
    pub fn holders(&self) -> Vec<Holder<'_>> {
        let holders = Holders::of(self.life, &self.own, self.refusal.time);
        let is_fresh = self.own.references.as_ref().is_some_and(|references| !references.ran_on);
        let mut holders = holders.filter(|_| is_fresh).map(|holders| holders.merged()).unwrap_or_default();
        let least = self.own.sample.bands.total().0 / 100;
        holders.retain(|it| !it.reference.names.is_empty() && it.reference.bytes.0 > least);
        holders
    }
}

/// `step 3`, or `evaluation`, which has no number.
fn name_of(step: &FailedStep) -> String {
    match step.kind {
        StepKind::Evaluation => "evaluation".into(),
        _ => format!("step {}{}", step.number, if step.since_attach { " since the attach" } else { "" }),
    }
}
