//! The schedule of ticks, and of the less frequent reads of figures that are not changing.

use crate::model::units::Time;

/// A figure that has not moved for this long is read less often,
pub const STEADY_AFTER: Time = Time::seconds(1);
/// though still often enough for a 50 ms spike.
const SLOW_POLL: Time = Time::millis(40);
/// With a short `--interval`, it is read at least once in this many ticks.
const MOST_TICKS: u64 = 4;

/// Tells totals that never stand still from a burst of changes.
#[derive(Default)]
pub struct Movement {
    since: Time,
    last: Time,
}

impl Movement {
    const PAUSE: Time = Time::millis(200);
    const LONG: Time = Time::seconds(2);

    pub fn note(&mut self, now: Time) {
        if now > self.last + Self::PAUSE {
            self.since = now;
        }
        self.last = now;
    }

    pub fn is_restless(&self, now: Time) -> bool {
        now <= self.last + Self::PAUSE && self.last >= self.since + Self::LONG
    }
}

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
        next_multiple(self.soon(now), self.slow_interval())
    }

    /// Every tick is a costly one while totals never stand still, so they come as seldom as slow polls.
    pub fn while_restless(self) -> Self {
        Self { interval: self.slow_interval() }
    }

    fn slow_interval(self) -> Time {
        Time(self.interval.0 * (SLOW_POLL.0 / self.interval.0.max(1)).clamp(1, MOST_TICKS))
    }
}

fn next_multiple(time: Time, step: Time) -> Time {
    time - Time(time.0 % step.0.max(1)) + step
}

#[cfg(test)]
mod tests {
    use super::*;

    const LATE: Time = Time(90);

    #[test]
    fn a_still_figure_is_read_within_40_ms_or_else_at_every_tick() {
        for (interval, gap) in [(1, 4), (7, 28), (10, 40), (15, 30), (25, 25), (1_000, 1_000)] {
            let (pace, gap) = (Pace { interval: Time::millis(interval) }, Time::millis(gap));
            assert_eq!(pace.next_slow_poll(gap + LATE), gap + gap, "every {interval} ms");
        }
    }

    #[test]
    fn totals_are_restless_after_two_seconds_of_changes_and_until_they_pause() {
        let restless_after = |every: usize, until: u64, asked: u64| {
            let mut movement = Movement::default();
            (1_000..=until).step_by(every).for_each(|time| movement.note(Time::millis(time)));
            movement.is_restless(Time::millis(asked))
        };
        assert!(restless_after(50, 3_000, 3_100));
        assert!(!restless_after(50, 2_900, 2_900) && !restless_after(50, 3_000, 3_300));
        assert!(!restless_after(400, 9_000, 9_000));
        let slowed = |interval| Pace { interval: Time::millis(interval) }.while_restless().interval;
        assert_eq!([10, 7, 1_000].map(slowed), [40, 28, 1_000].map(Time::millis));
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
