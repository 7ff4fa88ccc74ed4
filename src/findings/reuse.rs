//! Tells a cache that a loop takes again at every step from one that lies idle.

use super::input::RuleInput;
use crate::model::units::{Bytes, Time};

/// Each of these stretches before the present is searched in as many columns, so that any pace of steps shows in one.
const LENGTHS: [Time; 4] = [Time::millis(250), Time::seconds(2), Time::seconds(16), Time::seconds(128)];
const COLUMNS: usize = 64;
const LEAST_STEPS: usize = 3;
/// A loop may pause for this long, or for two of its steps, and still be going on.
const PAUSE: Time = Time::seconds(1);

/// If a loop that is going on takes most of these free bytes at each step: the most that it has in use.
pub fn needed_by_a_loop(input: &RuleInput, free: Bytes) -> Option<Bytes> {
    let (timeline, sample) = (&input.history.track(input.series)?.timeline, input.detail().sample);
    let end = if input.life.alive_at(input.at) { input.at } else { sample.time };
    let (low, high) = (sample.bands.in_use() + Bytes(free.0 / 4), sample.bands.in_use() + Bytes(free.0 / 2));
    LENGTHS.into_iter().find_map(|length| {
        let from = end - length;
        let (mut steps, mut has_fallen) = (Vec::new(), false);
        for span in timeline.columns(from, end + Time(1), COLUMNS).into_iter().flatten() {
            let in_use = span.high.bands.in_use();
            // One sample can hold over several columns.
            if in_use >= high && has_fallen && steps.last().is_none_or(|&(time, _)| time != span.high.time) {
                steps.push((span.high.time, in_use));
                has_fallen = false;
            }
            has_fallen |= span.floor <= low;
        }
        let latest = &steps[steps.len().checked_sub(LEAST_STEPS)?..];
        let longest_step = latest.windows(2).map(|pair| pair[1].0 - pair[0].0).max()?;
        let is_going_on = end - latest.last()?.0 <= PAUSE.max(longest_step + longest_step);
        latest.iter().map(|&(_, in_use)| in_use).max().filter(|_| is_going_on)
    })
}
