//! Holds the tracer's ledger against NVML, and decides which of the two gives the total.

use crate::model::units::{Bytes, Time};

/// How far a reading must be from any of the driver's calls for the two figures to be comparable.
const QUIET: Time = Time::millis(50);
const LASTING: Time = Time::seconds(1);

#[derive(Clone, Copy)]
struct Reading {
    began: Time,
    ended: Time,
    /// `None` if the process was not in the list, which a PID namespace can also cause.
    bytes: Option<Bytes>,
}

/// The driver's calls in one process.
#[derive(Default)]
pub struct Activity {
    pub under_way: Vec<u32>,
    pub latest: Time,
}

/// Which figure gives the total.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Verdict {
    /// The ledger cannot be believed.
    pub falls_back: bool,
    /// NVML's figure, while that is the total.
    nvml: Option<Bytes>,
    /// What NVML counts beyond the ledger.
    residual: Bytes,
}

impl Verdict {
    pub fn total(self, ledger: Bytes) -> Bytes {
        self.nvml.unwrap_or(ledger + self.residual)
    }
}

#[derive(Default)]
pub struct CrossCheck {
    /// The oldest reading that is still to be judged, and the newest.
    waiting: Option<Reading>,
    latest: Option<Reading>,
    residual: Bytes,
    wrong_since: Option<Time>,
    /// The ledger has disagreed for too long.
    lapsed: bool,
}

impl CrossCheck {
    /// `broken` says that the ledger cannot be whole: calls were dropped, or not understood.
    pub fn verdict(&self, broken: bool) -> Verdict {
        let falls_back = broken || self.lapsed;
        let nvml = self.latest.filter(|_| falls_back).map(|reading| reading.bytes.unwrap_or_default());
        Verdict { falls_back, nvml, residual: self.residual }
    }

    pub fn read(&mut self, began: Time, ended: Time, bytes: Option<Bytes>) {
        let reading = Reading { began, ended, bytes };
        self.latest = Some(reading);
        self.waiting.get_or_insert(reading);
    }

    /// `at_once` is for a mark, whose caller waits: the newest reading counts unless a call overlapped it.
    /// `misses_buffers` says that the entry points have shown far more than the ledger has.
    pub fn judge(&mut self, now: Time, at_once: bool, activity: &Activity, ledger: Bytes, misses_buffers: bool) {
        let margin = if at_once { Time::ZERO } else { QUIET };
        let due = self.waiting.take_if(|reading| at_once || now - reading.ended >= QUIET);
        let Some(reading) = (if at_once { self.latest } else { due }) else { return };
        if !activity.under_way.is_empty() || activity.latest + margin > reading.began {
            return;
        }
        let Some(bytes) = reading.bytes else {
            self.residual = Bytes::ZERO;
            return;
        };
        self.residual = bytes - ledger;
        if bytes < ledger || misses_buffers {
            self.lapsed = at_once || misses_buffers || now - *self.wrong_since.get_or_insert(now) >= LASTING;
        } else {
            (self.lapsed, self.wrong_since) = (false, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEDGER: Bytes = Bytes::mib(500);

    fn judged(cross_check: &mut CrossCheck, at: u64, nvml: u64, activity: &Activity) -> Bytes {
        cross_check.read(Time::millis(at), Time::millis(at + 1), Some(Bytes::mib(nvml)));
        cross_check.judge(Time::millis(at + 100), false, activity, LEDGER, false);
        cross_check.verdict(false).total(LEDGER)
    }

    #[test]
    fn a_reading_near_a_driver_call_changes_nothing() {
        let mut cross_check = CrossCheck::default();
        let busy = Activity { under_way: vec![1], latest: Time::ZERO };
        assert_eq!(judged(&mut cross_check, 1000, 4596, &busy), LEDGER);
        let recent = Activity { under_way: Vec::new(), latest: Time::millis(2020) };
        assert_eq!(judged(&mut cross_check, 2000, 4596, &recent), LEDGER);
        assert_eq!(judged(&mut cross_check, 3000, 510, &recent), Bytes::mib(510));
    }

    #[test]
    fn only_a_lasting_shortfall_hands_the_total_to_nvml() {
        let (mut cross_check, quiet) = (CrossCheck::default(), Activity::default());
        assert_eq!(judged(&mut cross_check, 1000, 400, &quiet), LEDGER);
        assert_eq!(judged(&mut cross_check, 2500, 400, &quiet), Bytes::mib(400));
        assert!(cross_check.verdict(false).falls_back);
    }
}
