//! One file for each panel. This one shares the rows of the screen out among them.

mod advice;
mod answer;
mod beneath;
mod chart;
mod detail_table;
mod device_chart;
mod devices;
mod footer;
mod header;
mod help;
mod inside;
mod job_chart;
mod largest;
mod legend;
mod modules;
pub mod nodes;
mod notices;
mod output;
mod picture;
mod probe;
mod prose;
mod ranks;
mod references;
mod release;
mod steps;
mod table;
mod tabs;
mod timelines;
mod trend;

use ratatui::buffer::Buffer;

use self::beneath::Beneath;
use super::{
    draw::{Canvas, Theme},
    feed::Data,
    state::{Drawn, Page, Row, State, Target, View},
};

/// From this width on, panels stand side by side.
const WIDE: i32 = 130;
const LEAST_FOR_TABS: i32 = 16;

pub fn draw(buffer: &mut Buffer, theme: Theme, state: &mut State, data: &Data) {
    state.settle(data);
    let (view, mut drawn) = (View::new(state, data), Drawn::default());
    let mut screen = Canvas::new(buffer, theme);
    let height = screen.height();
    header::draw(&mut screen.rows(0, 1), &view);
    let top = 1 + i32::from(height >= LEAST_FOR_TABS && view.state.page != Page::Help);
    tabs::draw(&mut screen.rows(1, top - 1), &view, &mut drawn);
    let body = &mut screen.rows(top, height - top - 1);
    match (view.state.page, &view.state.probe) {
        (Page::Help, _) => help::draw(body, &view, &mut drawn),
        (Page::Output, _) => drawn.last_scroll = output::draw(body, &view, view.state.scroll),
        (Page::Probe, Some(probe)) => probe::draw(body, &view, probe, &mut drawn),
        (Page::Details | Page::Compare | Page::Modules | Page::Why | Page::References | Page::Release, _) => {
            process_page(body, &view, &mut drawn);
        }
        (Page::Steps | Page::Inside, _) => step_page(body, &view, &mut drawn),
        _ => overview(body, &view, &mut drawn),
    }
    footer::draw(&mut screen.rows((height - 1).max(1), 1), &view, &drawn);
    theme.restrict(buffer);
    state.drawn = Drawn { clock: view.clock.get(), ..drawn };
}

/// Devices, notices and processes, and under them the selection.
fn overview(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    let height = canvas.height();
    let (margin, top) = (i32::from(height >= 30), i32::from(height >= 40));
    let mut y = top + devices::draw(&mut canvas.rows(top, (height / 5).max(1)), view, drawn);
    // With no GPU to list, the notice that says why may use the rows that the list would have had.
    y += notices::draw(&mut canvas.rows(y, (height / if y == top { 5 } else { 10 }).max(1)), view);
    y += top;
    let ranks = view.process().map_or(Vec::new(), |(id, _)| match view.state.page {
        Page::Ranks => view.tree().ranks(id),
        _ if view.device().is_none() => view.tree().launched(id),
        _ => Vec::new(),
    });
    let of_process = view.process().is_some() && ranks.is_empty();
    let beneath = Beneath::of(view, canvas.width(), !ranks.is_empty());
    let rows = view.rows();
    let listed = table_rows(view, &rows, height, height - y - 1 - margin - answer::ROWS);
    table::draw(&mut canvas.rows(y, 1 + listed), view, &rows, drawn);
    y += 1 + listed + margin;

    let rest = &mut canvas.rows(y, height - y);
    let charted = rest.height() - beneath.rows(rest.height());
    let charts = &mut rest.rows(0, charted - top);
    match view.state.selection.target {
        Some(Target::Device(index)) => device_chart::draw(charts, view, index, drawn),
        Some(Target::Process(_)) if of_process => timelines::draw(charts, view, drawn),
        Some(Target::Process(_)) => ranks::draw(charts, view, &ranks, drawn),
        None => {}
    }
    beneath.draw(&mut rest.rows(charted, rest.height() - charted), view);
}

/// How many processes the table lists. `left` is the rows that it shares with the charts.
fn table_rows(view: &View, rows: &[Row], height: i32, left: i32) -> i32 {
    // Processes that matter may take more from the charts: in a run the job's own, and otherwise the live ones.
    let matters = |row: &&Row| {
        let listed = &view.history.processes[&row.id];
        if view.history.origin.job.is_some() {
            listed.process.traced
        } else {
            listed.exit.is_none() || !view.data.is_live()
        }
    };
    let wanted = (rows.iter().filter(matters).count() as i32).min(height / 4).max(height / 6);
    let spare = left - if view.history.devices.is_empty() { 9 } else { 13 };
    // It has three rows, unless that leaves too few for one chart.
    let least = (left - beneath::LEAST_CHART).clamp(1, 3);
    wanted.min(spare).max(least).min(rows.len().max(1) as i32)
}

/// The selected process's row of the table. Gives how many rows that took.
fn own_row(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) -> i32 {
    let mut rows = view.rows();
    rows.retain(|row| Some(row.id) == view.state.selection.process());
    table::draw(&mut canvas.rows(0, 2 * rows.len() as i32), view, &rows, drawn);
    2 * rows.len() as i32
}

/// On a small screen the chart takes the rows of the process too.
fn step_page(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    let y = if canvas.height() >= 30 { own_row(canvas, view, drawn) } else { 0 };
    let draw = if view.state.page == Page::Steps { steps::draw } else { inside::draw };
    draw(&mut canvas.rows(y, canvas.height() - y), view, drawn);
}

/// One process: its row, its first chart if there is room, and a page about it.
fn process_page(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    let mut y = own_row(canvas, view, drawn);
    if canvas.height() >= 36 && y > 0 {
        timelines::draw_first(&mut canvas.rows(y, 9), view, drawn);
        y += 9;
    }
    let page = &mut canvas.rows(y, canvas.height() - y);
    match view.state.page {
        Page::Why => advice::draw_in_full(page, view, drawn),
        Page::Modules => modules::draw(page, view, drawn),
        Page::Release => release::draw(page, view, drawn),
        Page::References => references::draw(page, view, drawn),
        _ => detail_table::draw(page, view, drawn),
    }
}

/// The first of `shown` rows out of `count`, such that row `wanted` is among them and near the middle.
fn first_shown(wanted: i32, count: i32, shown: i32) -> i32 {
    (wanted - shown / 2).min(count - shown).max(0)
}
