//! The schedule of ticks, and of the less frequent reads of figures that are not changing.

use crate::model::units::Time;

/// A figure that has not moved for this long is read less often,
pub const STEADY_AFTER: Time = Time::seconds(1);
/// though still often enough for a 50 ms spike.
const SLOW_POLL: Time = Time::millis(40);

/// Ticks fall on multiples of the interval, so that all that is read seldom is read in the same tick.
#[derive(Clone, Copy)]
pub struct Pace {
    /// Zero for a single reading.
    pub interval: Time,
}

impl Pace {
    /// What is due by this time is done now: a tick that comes a little early must not put it off for a whole interval.
    pub fn soon(self, now: Time) -> Time {
        now + Time(self.interval.0 / 2)
    }

    /// The tick after the one that began at `began`. Missed ones are not made up, and there is always a rest.
    pub fn next_tick(self, began: Time, now: Time) -> Time {
        next_multiple(self.soon(began).max(now + Time(self.interval.0 / 4)), self.interval)
    }

    /// When to read a figure again that is standing still.
    pub fn next_slow_poll(self, now: Time) -> Time {
        let ticks = (SLOW_POLL.0 / self.interval.0.max(1)).max(1);
        next_multiple(self.soon(now), Time(self.interval.0 * ticks))
    }
}

fn next_multiple(time: Time, step: Time) -> Time {
    time - Time(time.0 % step.0.max(1)) + step
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_still_figure_is_read_within_40_ms_or_else_at_every_tick() {
        for (interval, poll_counters_only) in [(1, 40), (7, 35), (10, 40), (15, 30), (25, 25), (1_000, 1_000)] {
            let (pace, poll_counters_only) =
                (Pace { interval: Time::millis(interval) }, Time::millis(poll_counters_only));
            let late = Time(90);
            assert_eq!(
                pace.next_slow_poll(poll_counters_only + late),
                poll_counters_only + poll_counters_only,
                "every {interval} ms"
            );
        }
    }

    #[test]
    fn a_slow_tick_is_followed_by_a_rest_and_not_by_those_that_it_missed() {
        let pace = Pace { interval: Time::millis(10) };
        let next = |began, now| pace.next_tick(Time(began), Time(now));
        assert_eq!(next(10_090, 10_200), Time::millis(20));
        assert_eq!(next(10_090, 19_900), Time::millis(30));
        assert_eq!(next(10_090, 52_000), Time::millis(60));
    }
}
