//! A stacked timeline: its title, scale, columns and time axis, and what is marked on them.

use ratatui::style::Style;

use crate::{
    model::{
        chart::{Unit, time_step},
        units::{Bytes, Time},
    },
    tui::{
        draw::{Canvas, Ink, Lane, Scale, Theme, short_time, width_of},
        state::{View, Window},
    },
};

/// The columns left of the plot, for the scale.
pub const GUTTER: i32 = 7;

pub struct Chart<'a> {
    pub title: String,
    /// Said on the title row, where there is room.
    pub remark: String,
    pub window: Window,
    pub columns: Vec<Option<[Bytes; 6]>>,
    pub inks: [Ink; 6],
    pub peak: Option<Peak>,
    /// When the most was in use, and how much, if that is less than the peak.
    pub peak_in_use: Option<(Time, Bytes)>,
    pub limit: Option<Bytes>,
    /// Written on the limit's line, or in the top row if the limit is too far to draw.
    pub limit_name: &'static str,
    /// Refused allocations, the most important first: when, the caption, and whether a retry was granted.
    pub failures: Vec<(Time, String, bool)>,
    pub labels: Vec<(Time, &'a str)>,
    pub has_axis: bool,
}

/// The highest total of all time, wherever the window is.
pub struct Peak {
    pub time: Time,
    pub total: Bytes,
}

fn total(column: Option<[Bytes; 6]>) -> Bytes {
    column.into_iter().flatten().sum()
}

impl Chart<'_> {
    /// The canvas is `GUTTER` wider than the window. Gives the unit, which the legend is to have too.
    pub fn draw(&self, canvas: &mut Canvas, view: &View) -> Unit {
        let rows = canvas.height() - 1 - i32::from(self.has_axis);
        let highest = self.columns.iter().copied().map(total).max().unwrap_or_default();
        // A far limit would flatten the chart, so then it is only named.
        let limit = self.limit.filter(|limit| limit.0 / 2 <= highest.0);
        let highest = if highest == Bytes::ZERO { self.limit.unwrap_or(Bytes::gib(1)) } else { highest };
        let top = highest.max(limit.unwrap_or_default());
        let scale = Scale::new(top, rows, Unit::of(top));
        let unit = scale.unit;
        draw_scale(canvas, scale, rows, &scale.unit.to_string()[..1]);
        canvas.fit(1, 0, GUTTER - 1, &self.title, Theme::STRONG);
        self.draw_title_row(&mut canvas.part(GUTTER, 0, self.window.columns, 1), unit, limit.is_some());

        let plot = &mut canvas.part(GUTTER, 1, self.window.columns, rows);
        for (x, sizes) in (0..).zip(&self.columns) {
            plot.column(x, &sizes.unwrap_or_default(), &self.inks, scale.full);
        }
        self.name_limit(plot, unit, limit.map(|limit| row_of(limit, scale, rows)));
        self.draw_labels(plot);
        if let Some(limit) = limit {
            draw_limit(plot, scale, limit);
        }
        self.draw_verticals(plot, view);
        // Labels were written with no-break spaces, so that their gaps did not count as blank cells to draw in.
        // Now that all is drawn, those become ordinary spaces.
        for (x, y) in (0..rows).flat_map(|y| (0..self.window.columns).map(move |x| (x, y))) {
            plot.cell(x, y).filter(|cell| cell.symbol() == "\u{a0}").map(|cell| cell.set_char(' '));
        }
        if self.has_axis {
            draw_axis(&mut canvas.rows(rows + 1, 1), view, self.window);
        }
        unit
    }

    fn draw_title_row(&self, row: &mut Canvas, unit: Unit, near_limit: bool) {
        row.repeat(1, 0, row.width() - 1, '─', Theme::FAINT);
        let mut flags = Vec::new();
        for (time, caption, retried) in &self.failures {
            let style = if *retried { row.theme.warning() } else { row.theme.alarm() };
            flags.extend(self.window.column_of(*time).map(|x| (x, '×', caption.clone(), style)));
        }
        let peak = self.peak.as_ref().filter(|peak| peak.total > Bytes::ZERO).map(|peak| {
            let outside = if peak.time < self.window.from { (0, '←') } else { (self.window.columns - 1, '→') };
            let (x, glyph) = self.window.column_of(peak.time).map_or(outside, |x| (x, '▼'));
            (x, glyph, format!("peak {}", unit.size(peak.total)), Theme::STRONG)
        });
        let in_use = (self.peak_in_use.as_ref()).and_then(|(time, size)| {
            Some((self.window.column_of(*time)?, '▽', format!("{} in use", unit.size(*size)), Theme::PLAIN))
        });
        // Captions get room in this order: the most important failure, the peaks, the other failures.
        let after_first = flags.len().min(1);
        flags.splice(after_first..after_first, peak.into_iter().chain(in_use));
        let mut lane = draw_flags(row, &flags);
        let (remark, width) = (format!(" {} ", self.remark), width_of(&self.remark) + 2);
        if let Some(x) = (0..row.width()).find(|&x| !self.remark.is_empty() && lane.take(x, width)) {
            row.text(x, 0, &remark, if near_limit { row.theme.warning() } else { Theme::FAINT });
        }
    }

    /// A limit that is drawn is named even if that covers some of the chart.
    fn name_limit(&self, plot: &mut Canvas, unit: Unit, line: Option<i32>) {
        let Some(limit) = self.limit.filter(|_| !self.limit_name.is_empty()) else { return };
        let text = format!("{} {} ", self.limit_name, unit.size(limit)).replace(' ', "\u{a0}");
        let (y, width) = (line.unwrap_or(0), width_of(&text));
        let free = (0..=plot.width() - width).find(|&start| (start..start + width).all(|x| plot.is_blank(x, y)));
        if let Some(x) = free.or(line.map(|_| 0)) {
            plot.text(x, y, &text, if line.is_some() { plot.theme.warning() } else { Theme::FAINT });
        }
    }

    /// Writes each label in the empty space beside its step, the largest steps first.
    fn draw_labels(&self, plot: &mut Canvas) {
        let height = |x: i32| total(self.columns.get(x as usize).copied().flatten()).0;
        let labels = self.labels.iter().filter_map(|&(time, text)| Some((self.window.column_of(time)?, text)));
        let mut labels: Vec<_> = labels.collect();
        labels.sort_by_key(|&(x, _)| std::cmp::Reverse(height(x - 1).abs_diff(height(x + 1).max(height(x)))));
        labels.truncate(24);
        let top_of_stack =
            |&(x, _): &(i32, &str)| (0..plot.height()).find(|&y| !plot.is_blank(x, y)).unwrap_or(plot.height());
        let tops: Vec<_> = labels.iter().map(top_of_stack).collect();
        for ((x, text), top) in labels.into_iter().zip(tops) {
            let width = width_of(text) + 1;
            // Try above the step's own column first, and then to the left or right of it.
            let over = (0..top).rev().take(4).flat_map(|y| [(x - width + 1, y, "", "┐"), (x, y, "┌", "")]);
            let beside = (top..plot.height()).take(2).flat_map(|y| [(x - width, y, "", "→"), (x + 1, y, "←", "")]);
            let mut places = over.chain(beside);
            let free = |plot: &mut Canvas, start: i32, y| (start..start + width).all(|x| plot.is_blank(x, y));
            if let Some((start, y, before, after)) = places.find(|&(start, y, ..)| free(plot, start, y)) {
                plot.text(start, y, &format!("{before}{text}{after}").replace(' ', "\u{a0}"), Theme::FAINT);
                (y + 1..top).for_each(|y| put_if_blank(plot, x, y, '│', Theme::FAINT));
            }
        }
    }

    fn draw_verticals(&self, plot: &mut Canvas, view: &View) {
        let (window, theme) = (self.window, plot.theme);
        let marks: Vec<_> = view.marks().filter_map(|(time, _)| window.column_of(time)).collect();
        // With very many marks, their lines would cover the chart, so they show only on the axis.
        let marks = marks.iter().filter(|_| marks.len() as i32 <= window.columns / 4).map(|&x| (x, theme.accent()));
        let failures = self.failures.iter().filter(|(.., retried)| !retried);
        let failures = failures.filter_map(|(time, ..)| window.column_of(*time)).map(|x| (x, theme.alarm()));
        for (x, style) in failures.chain(marks) {
            (0..plot.height()).for_each(|y| put_if_blank(plot, x, y, '┊', style));
        }
        let pin = view.state.pin.as_ref().map(|pin| (pin.time, '┊'));
        for (time, glyph) in pin.into_iter().chain(view.state.playhead.cursor.map(|time| (time, '│'))) {
            draw_cursor(plot, window.column_of(time).unwrap_or(-1), glyph);
        }
    }
}

/// In the gutter, from the second row down.
pub fn draw_scale(canvas: &mut Canvas, scale: Scale, rows: i32, suffix: &str) {
    for y in 1..=rows {
        let label = scale.label(rows + 1 - y).map(|value| format!("{value}{suffix}"));
        canvas.put(GUTTER - 1, y, if label.is_some() { '┤' } else { '│' }, Theme::FAINT);
        canvas.right(GUTTER - 1, y, &label.unwrap_or_default(), Theme::FAINT);
    }
}

/// Each flag is a column, a sign and a caption. The first get room for their captions first. Gives what is taken.
pub fn draw_flags(row: &mut Canvas, flags: &[(i32, char, String, Style)]) -> Lane {
    let mut lane = Lane::new(row.width());
    for (x, glyph, _, style) in flags {
        if lane.take(*x, 1) {
            row.put(*x, 0, *glyph, *style);
        }
    }
    for (rank, (x, glyph, caption, style)) in flags.iter().enumerate() {
        let reach = if *glyph != '!' && (rank < 2 || *glyph == '▽') { 30 } else { 0 };
        let terse = || caption.replace(" GiB", "G").replace(" MiB", "M");
        let _ = lane.caption(row, *x, caption, *style, reach) || lane.caption(row, *x, &terse(), *style, reach);
    }
    lane
}

fn row_of(size: Bytes, scale: Scale, rows: i32) -> i32 {
    (rows - (size.0 as f64 / scale.full.0.max(1) as f64 * f64::from(rows)).ceil() as i32).max(0)
}

/// A dashed line behind the chart. Gives its row.
pub fn draw_limit(plot: &mut Canvas, scale: Scale, limit: Bytes) -> i32 {
    let y = row_of(limit, scale, plot.height());
    (0..plot.width()).for_each(|x| put_if_blank(plot, x, y, '╌', plot.theme.warning()));
    y
}

fn put_if_blank(plot: &mut Canvas, x: i32, y: i32, glyph: char, style: Style) {
    if plot.is_blank(x, y) {
        plot.put(x, y, glyph, style);
    }
}

/// A line above a column, which leaves its bands alone.
pub fn draw_cursor(plot: &mut Canvas, x: i32, glyph: char) {
    (0..plot.height()).for_each(|y| put_if_blank(plot, x, y, glyph, Theme::STRONG));
}

/// The cursor's time, then marks, then round times in the room that is left.
pub fn draw_axis(row: &mut Canvas, view: &View, window: Window) {
    row.right(GUTTER, 0, "0└", Theme::FAINT);
    let row = &mut row.part(GUTTER, 0, window.columns, 1);
    row.repeat(0, 0, window.columns, '─', Theme::FAINT);
    let mut lane = Lane::new(window.columns);
    let rolling = view.is_following() && view.data.is_live() && window.end() > view.history.now;

    if let Some(x) = view.state.playhead.cursor.and_then(|time| window.column_of(time)) {
        lane.take(x, 1);
        row.put(x, 0, '▲', Theme::STRONG);
    }
    let mut marks: Vec<_> = view.marks().filter_map(|(time, name)| Some((window.column_of(time)?, name))).collect();
    for &(x, _) in &marks {
        if lane.take(x, 1) {
            row.put(x, 0, '┴', row.theme.accent());
        }
    }
    let now = format!(" now {}", short_time(Time::seconds(view.history.now.0 / 1_000_000)));
    let (x, width) = (window.columns - width_of(&now), width_of(&now));
    if rolling && lane.take(x, width) {
        row.text(x, 0, &now, Theme::FAINT);
        view.clock.set(view.clock.get().or(Some(row.part(x, 0, width, 1).area)));
    }
    marks.sort_by_key(|&(x, _)| x);
    for &(x, name) in marks.iter().rev() {
        let (width, room) = (width_of(name).min(24), lane.room(x + 1));
        let place = match room {
            _ if room >= width => Some((x + 1, width)),
            _ if lane.room(x - width - 1) > width => Some((x - width, width)),
            4.. => Some((x + 1, room)),
            _ => None,
        };
        if let Some((start, width)) = place.filter(|&(start, width)| lane.take(start, width)) {
            row.fit(start, 0, width, name, row.theme.accent());
            lane.take(start - 1, 1);
        }
    }

    let step = time_step(Time(window.step.0.saturating_mul(12))).0;
    let ticks = (0..=window.columns as u64 / 12 + 1).map(|count| {
        if rolling {
            let ago = Time(step.saturating_mul(count + 1));
            (window.end().0.checked_sub(ago.0).map(Time), format!("-{}", short_time(ago)))
        } else {
            let time = Time((window.from.0.div_ceil(step).saturating_add(count)).saturating_mul(step));
            (Some(time), short_time(time))
        }
    });
    for (time, text) in ticks {
        let Some(x) = time.and_then(|time| window.column_of(time)) else { continue };
        let text = format!(" {text} ");
        let start = (x - width_of(&text) / 2).max(0);
        if lane.take(start, width_of(&text)) {
            row.text(start, 0, &text, Theme::FAINT);
        }
    }
}
