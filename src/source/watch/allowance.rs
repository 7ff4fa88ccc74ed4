//! Holds slow work to a share of the time, over the long run.

use crate::model::units::Time;

/// How much work may be saved up for, such as for the changes at a job's start.
const MOST_SAVED: Time = Time::millis(300);

pub struct Allowance {
    parts: u64,
    /// The time by which the work so far will have been paid for.
    paid_by: Time,
}

impl Allowance {
    pub fn one_part_in(parts: u64) -> Self {
        Self { parts, paid_by: Time::ZERO }
    }

    pub fn allows(&self, cost: Time, now: Time) -> bool {
        self.paid_by.max(now) + Time(cost.0 * self.parts) <= now + Time(MOST_SAVED.0 * self.parts)
    }

    pub fn spend(&mut self, cost: Time, now: Time) {
        self.paid_by = self.paid_by.max(now) + Time(cost.0 * self.parts);
    }
}
