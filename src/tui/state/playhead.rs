//! Which stretch of time is in view, and which moment of it is being looked at.

use std::ops::Range;

use crate::{
    history::{Span, Timeline},
    model::units::Time,
};

/// A live chart grows with the job up to this length, and then scrolls.
const DEFAULT_LIVE_LENGTH: Time = Time::seconds(300);
const ZOOM_MILLIS: [u64; 20] = [
    10,
    30,
    100,
    300,
    1_000,
    2_000,
    5_000,
    10_000,
    30_000,
    60_000,
    120_000,
    300_000,
    900_000,
    1_800_000,
    3_600_000,
    10_800_000,
    21_600_000,
    43_200_000,
    86_400_000,
    259_200_000,
];

#[derive(Clone, Debug, Default)]
pub struct Playhead {
    /// `None` follows the latest moment.
    pub cursor: Option<Time>,
    /// While a live screen is paused, nothing later than this is charted.
    pub frozen: Option<Time>,
    pub playing: bool,
    /// Until the user zooms, or moves the cursor there, nothing earlier than this is charted.
    pub start: Time,
    /// As a power of two.
    speed: i32,
    length: Option<Time>,
    /// The chart's right edge, when that is not the latest moment.
    edge: Option<Time>,
}

/// Equal columns of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub from: Time,
    pub step: Time,
    pub columns: i32,
}

impl Window {
    pub fn covering(stretch: &Range<Time>, columns: i32) -> Self {
        let columns = columns.max(1);
        Self {
            from: stretch.start,
            step: Time((stretch.end - stretch.start).0.div_ceil(columns as u64).max(1)),
            columns,
        }
    }

    pub fn start_of(self, column: i32) -> Time {
        let offset = Time(self.step.0.saturating_mul(column.unsigned_abs().into()));
        if column < 0 { self.from - offset } else { self.from + offset }
    }

    pub fn end(self) -> Time {
        self.start_of(self.columns)
    }

    pub fn column_of(self, time: Time) -> Option<i32> {
        (self.from..self.end()).contains(&time).then(|| ((time - self.from).0 / self.step.0) as i32)
    }

    pub fn span(self, timeline: &Timeline, column: i32) -> Option<Span> {
        timeline.span(self.start_of(column), self.start_of(column + 1))
    }

    /// The moment that a column shows: that of its highest sample.
    pub fn moment(self, timeline: &Timeline, column: i32) -> Time {
        let (start, end) = (self.start_of(column), self.start_of(column + 1));
        self.span(timeline, column).map_or(start, |span| span.high.time.min(end - Time(1)).max(start))
    }
}

impl Playhead {
    pub fn window(&self, life: Range<Time>, live: bool, columns: i32) -> Window {
        let (life, length) = self.extent(life, live);
        if length >= life.end - life.start {
            return Window::covering(&life, columns);
        }
        // Columns start at multiples of their width, so that each keeps covering the same samples as time passes.
        // Otherwise every column would change a little in every frame.
        let window = Window::covering(&(Time::ZERO..length), columns);
        let edge = self.edge.unwrap_or(life.end).clamp(life.start + length, life.end);
        Window { from: Time(edge.0.div_ceil(window.step.0).saturating_mul(window.step.0)) - window.end(), ..window }
    }

    /// Scrolls the chart when the cursor has left it.
    pub fn follow_cursor(&mut self, life: Range<Time>, live: bool) {
        let (life, length) = self.extent(life, live);
        let edge = self.edge.unwrap_or(life.end).clamp(life.start + length, life.end);
        let margin = Time(length.0 / 40);
        self.edge = match self.cursor {
            None => None,
            Some(cursor) if cursor >= edge => Some(cursor + Time(length.0 / 4 * 3)),
            Some(cursor) if cursor < edge - length + margin => Some(cursor + Time(length.0 / 2)),
            Some(_) => self.edge,
        };
    }

    pub fn zoom(&mut self, closer: bool, life: Range<Time>, live: bool) {
        let (life, length) = self.extent(life, live);
        let mut levels = ZOOM_MILLIS.map(Time::millis).into_iter();
        self.length = if closer {
            levels.rfind(|level| level.0 <= length.0 / 4 * 3).or(self.length)
        } else {
            Some(levels.find(|&level| level > length && level < life.end - life.start).unwrap_or(Time::MAX))
        };
        self.edge = self.cursor.zip(self.length).map(|(cursor, length)| cursor + Time(length.0 / 2));
    }

    /// The user has zoomed in so far that the chart scrolls by several columns a second.
    pub fn is_close_up(&self) -> bool {
        self.length.is_some_and(|length| length <= Time::seconds(30))
    }

    pub fn show_all(&mut self) {
        self.length = Some(Time::MAX);
    }

    /// Stops at `time`. A live chart stops moving too.
    pub fn go_to(&mut self, time: Time, now: Time) {
        (self.cursor, self.playing) = (Some(time), false);
        self.frozen = Some(self.frozen.unwrap_or(now).max(time));
    }

    pub fn go_to_now(&mut self) {
        (self.cursor, self.frozen, self.playing) = (None, None, false);
    }

    pub fn speed(&self) -> f64 {
        2f64.powi(self.speed)
    }

    pub fn change_speed(&mut self, doublings: i32) {
        self.speed = (self.speed + doublings).clamp(-4, 12);
    }

    /// Plays on for `passed` of real time.
    pub fn advance(&mut self, passed: Time, now: Time) {
        let Some(cursor) = self.cursor.filter(|_| self.playing) else { return };
        let cursor = cursor + Time((passed.0 as f64 * self.speed()) as u64);
        (self.cursor, self.frozen) = (Some(cursor), self.frozen.map(|frozen| frozen.max(cursor)));
        if cursor >= now {
            self.go_to_now();
        }
    }

    /// What can be charted, and how much of it is.
    fn extent(&self, life: Range<Time>, live: bool) -> (Range<Time>, Time) {
        let end = self.frozen.map_or(life.end, |frozen| life.end.min(frozen + Time(1))).max(life.start + Time(1));
        let length = self.length.unwrap_or(if live { DEFAULT_LIVE_LENGTH } else { Time::MAX });
        let skips = self.length.is_none() && self.start < end && self.cursor.is_none_or(|cursor| cursor >= self.start);
        let start = if skips { life.start.max(self.start) } else { life.start };
        (start..end, length.min(end - start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_young_job_fills_the_width_and_an_old_one_scrolls_by_whole_columns() {
        let window = |end| Playhead::default().window(Time::seconds(5)..Time::millis(end), true, 100);
        assert_eq!(window(7_000), Window { from: Time::seconds(5), step: Time::millis(20), columns: 100 });
        assert_eq!(window(901_000), Window { from: Time::seconds(603), step: Time::seconds(3), columns: 100 });
        assert_eq!(window(902_000), window(901_000));
    }

    #[test]
    fn the_cursor_stays_in_view_at_every_zoom() {
        let life = || Time::ZERO..Time::seconds(86_400);
        for cursor in [Time::ZERO, Time::millis(4_321), Time::seconds(50_000), life().end - Time(1)] {
            let mut playhead = Playhead::default();
            playhead.go_to(cursor, life().end);
            for closer in [true; 25].into_iter().chain([false; 25]) {
                playhead.zoom(closer, life(), true);
                playhead.follow_cursor(life(), true);
                assert!(playhead.window(life(), true, 47).column_of(cursor).is_some(), "{playhead:?}");
            }
        }
    }
}
