//! Compares the traced total with NVML's figure, and decides which of the two is used as the total.

use std::collections::BTreeMap;

use crate::{
    ledger::traced::{
        account::{Gpus, Verdict},
        scope::Scope,
    },
    model::units::{Bytes, Time},
};

/// The two figures are comparable only if the reading is at least this far from any call that changes the total.
const QUIET_MARGIN: Time = Time::millis(50);
/// NVML's figure becomes the total once the traced total has exceeded it for this long.
const MAX_DISAGREEMENT: Time = Time::seconds(1);

#[derive(Clone, Copy)]
struct Reading {
    began: Time,
    ended: Time,
    /// This is `None` if the process was not in NVML's list. In a PID namespace, that can happen though it has memory.
    bytes: Option<Bytes>,
}

/// The calls to the driver in one process that can change its total.
#[derive(Default)]
struct Activity {
    /// The threads that are in such a call now, and the time of the latest change.
    under_way: Vec<u32>,
    latest: Time,
}

/// The comparisons of one process, on all of its GPUs.
#[derive(Default)]
pub struct CrossChecks {
    by_device: BTreeMap<u32, CrossCheck>,
    activity: Activity,
    /// Some of the driver's calls were dropped or not understood, so the traced total can never be right again.
    is_broken: bool,
}

impl CrossChecks {
    pub fn note_reading(&mut self, device: u32, began: Time, ended: Time, bytes: Option<Bytes>) {
        self.by_device.entry(device).or_default().read(began, ended, bytes);
    }

    /// At the start of an attach, takes NVML's latest lists for readings, since the next may come after the inventory.
    pub fn take_latest_lists(&mut self, scope: &Scope) {
        let lists =
            || scope.machine.0.iter().filter_map(|(&device, card)| Some((device, card.gpu_processes.as_ref()?)));
        // In a PID namespace NVML may list it nowhere. If it is listed on another GPU, it has nothing on this one.
        let is_listed = lists().any(|(_, list)| list.iter().any(|it| it.pid == scope.pid));
        for (device, list) in lists().filter(|_| is_listed) {
            if let Some(bytes) = list.iter().find(|it| it.pid == scope.pid).map_or(Some(Bytes::ZERO), |it| it.bytes) {
                self.note_reading(device, scope.time, scope.time, Some(bytes));
            }
        }
    }

    /// Records whether a thread is in a call that may change the total.
    pub fn set_in_call(&mut self, thread: u32, is_in_call: bool) {
        self.activity.under_way.retain(|&busy| busy != thread);
        self.activity.under_way.extend(is_in_call.then_some(thread));
    }

    pub fn note_change(&mut self, now: Time) {
        self.activity.latest = now;
    }

    /// How long ago the total last changed, or `None` while a call is under way.
    pub fn quiet_for(&self, now: Time) -> Option<Time> {
        self.activity.under_way.is_empty().then(|| now - self.activity.latest)
    }

    /// Compares each GPU's traced total with NVML's, and gives its account the verdict. See `CrossCheck::compare`.
    pub fn compare(&mut self, at_once: bool, gpus: &mut Gpus, scope: &mut Scope) {
        let any_falls_back = |gpus: &Gpus| gpus.iter().any(|gpu| gpu.verdict.falls_back);
        let fell_back = any_falls_back(gpus);
        for gpu in gpus.iter_mut() {
            let cross_check = self.by_device.entry(gpu.index()).or_default();
            // Until an attach has listed everything, the traced total is only a part.
            let is_whole = at_once || gpu.is_sampled();
            if let Some(nvml) = is_whole.then(|| cross_check.take_figure(scope.time, at_once, &self.activity)).flatten()
            {
                let excess = gpu.ledger_total() + gpu.preexisting.imported() - nvml;
                let imported = if excess <= gpu.importable() { excess } else { Bytes::ZERO };
                if imported != gpu.preexisting.imported() {
                    gpu.change(scope, |account| account.set_imported(imported));
                }
                cross_check.compare(scope.time, at_once, nvml, gpu.ledger_total(), gpu.misses_buffers());
            }
            let verdict = cross_check.verdict(self.is_broken);
            let guessed = || verdict.falls_back.then(|| gpu.preexisting_baseline())?;
            let baseline = scope.machine.baseline(gpu.index()).or_else(guessed);
            // The baseline is used only when the verdict falls back, so only then is a new one a change.
            if verdict != gpu.verdict || verdict.falls_back && baseline != gpu.baseline {
                gpu.change(scope, |account| (account.verdict, account.baseline) = (verdict, baseline));
            }
        }
        if any_falls_back(gpus) != fell_back && !self.is_broken {
            let text = (!fell_back).then(|| fallback("the driver's calls do not add up to NVML's figure"));
            scope.notice("ledger", &text.unwrap_or_default());
        }
    }

    /// Makes NVML's figure the total for the rest of the process's life, with a notice that gives the reason.
    pub fn distrust(&mut self, reason: &str, gpus: &mut Gpus, scope: &mut Scope) {
        if !std::mem::replace(&mut self.is_broken, true) {
            scope.notice("ledger", &fallback(reason));
            self.compare(false, gpus, scope);
        }
    }

    pub fn note_dropped_calls(&mut self, gpus: &mut Gpus, scope: &mut Scope) {
        // The end of a call may be among those that were dropped.
        self.activity.under_way.clear();
        self.distrust("some of the driver's calls were dropped", gpus, scope);
    }
}

fn fallback(reason: &str) -> String {
    format!("{reason}: its total is NVML's, and its context and libraries are estimates")
}

/// The comparison on one GPU.
#[derive(Default)]
struct CrossCheck {
    /// The oldest reading that has not been compared yet, and the newest reading.
    waiting: Option<Reading>,
    latest: Option<Reading>,
    residual: Bytes,
    wrong_since: Option<Time>,
    /// The traced total has disagreed with NVML's for too long to be believed.
    lapsed: bool,
}

impl CrossCheck {
    /// With `broken`, the traced total is known to be incomplete, whatever the readings say.
    fn verdict(&self, broken: bool) -> Verdict {
        let falls_back = broken || self.lapsed;
        let nvml = self.latest.filter(|_| falls_back).map(|reading| reading.bytes.unwrap_or_default());
        Verdict { falls_back, nvml, residual: self.residual }
    }

    fn read(&mut self, began: Time, ended: Time, bytes: Option<Bytes>) {
        let reading = Reading { began, ended, bytes };
        self.latest = Some(reading);
        self.waiting.get_or_insert(reading);
    }

    /// Normally a reading is used once it is clear that no call came near it. With `at_once`, the job is waiting at a
    /// mark, so the newest reading is used unless a call overlapped it.
    fn take_figure(&mut self, now: Time, at_once: bool, activity: &Activity) -> Option<Bytes> {
        let margin = if at_once { Time::ZERO } else { QUIET_MARGIN };
        let due = self.waiting.take_if(|reading| at_once || now - reading.ended >= QUIET_MARGIN);
        let reading = if at_once { self.latest } else { due }?;
        if !activity.under_way.is_empty() || activity.latest + margin > reading.began {
            return None;
        }
        if reading.bytes.is_none() {
            self.residual = Bytes::ZERO;
        }
        reading.bytes
    }

    /// `bytes` is NVML's figure. `misses_buffers` says that the entry points have shown far more memory than the `ioctl`
    /// calls have.
    fn compare(&mut self, now: Time, at_once: bool, bytes: Bytes, ledger: Bytes, misses_buffers: bool) {
        self.residual = bytes - ledger;
        if bytes < ledger || misses_buffers {
            self.lapsed = at_once || misses_buffers || now - *self.wrong_since.get_or_insert(now) >= MAX_DISAGREEMENT;
        } else {
            (self.lapsed, self.wrong_since) = (false, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEDGER: Bytes = Bytes::mib(500);

    fn total_after(cross_check: &mut CrossCheck, at: u64, nvml: u64, activity: &Activity) -> Bytes {
        cross_check.read(Time::millis(at), Time::millis(at + 1), Some(Bytes::mib(nvml)));
        let now = Time::millis(at + 100);
        if let Some(nvml) = cross_check.take_figure(now, false, activity) {
            cross_check.compare(now, false, nvml, LEDGER, false);
        }
        cross_check.verdict(false).total(LEDGER)
    }

    #[test]
    fn a_reading_near_a_driver_call_changes_nothing() {
        let mut cross_check = CrossCheck::default();
        let busy = Activity { under_way: vec![1], latest: Time::ZERO };
        assert_eq!(total_after(&mut cross_check, 1000, 4596, &busy), LEDGER);
        let recent = Activity { under_way: Vec::new(), latest: Time::millis(2020) };
        assert_eq!(total_after(&mut cross_check, 2000, 4596, &recent), LEDGER);
        assert_eq!(total_after(&mut cross_check, 3000, 510, &recent), Bytes::mib(510));
    }

    #[test]
    fn only_a_lasting_shortfall_hands_the_total_to_nvml() {
        let (mut cross_check, quiet) = (CrossCheck::default(), Activity::default());
        assert_eq!(total_after(&mut cross_check, 1000, 400, &quiet), LEDGER);
        assert_eq!(total_after(&mut cross_check, 2500, 400, &quiet), Bytes::mib(400));
        assert!(cross_check.verdict(false).falls_back);
    }
}
