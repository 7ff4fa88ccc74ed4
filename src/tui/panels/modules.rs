//! The tree of modules, with what each holds at a failure, at the peak in use or at the cursor.

use super::{
    first_shown,
    prose::{Prose, more_below, under_heading},
};
use crate::{
    history::module_tree::{Branch, Held},
    model::{bands::Band, units::Bytes},
    tui::{
        draw::{Canvas, Theme, mib},
        state::{Drawn, Modules, View, When},
    },
};

const FIGURE: i32 = 7;
const HEADS: [&str; 5] = ["weight", "grad", "optim", "activ", "total"];
/// From this width on there are bars, and the totals of the other moments.
const ROOMY: i32 = 110;

pub fn draw(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    let mut x = canvas.heading("By module");
    let Some(modules) = Modules::of(view) else {
        return under_heading(canvas, &why_unknown(view), Theme::FAINT);
    };
    for when in modules.moments() {
        let time = modules.details[when as usize].map(|detail| detail.sample.time).unwrap_or_default();
        x = if when == modules.when {
            canvas.text(x + 1, 0, &format!(" [{}, {time}] ", name(when, view, false)), canvas.theme.accent())
        } else {
            canvas.text(x + 1, 0, &format!(" {} ", name(when, view, false)), Theme::FAINT)
        };
    }
    let mut notes = Prose::new(canvas);
    for sentence in modules.tree.about_compiled().into_iter().chain(view.steps()) {
        notes.add(1, &sentence, Theme::PLAIN);
    }
    let table = (canvas.height() - 1 - notes.height()).max(4).min(modules.rows().len() as i32 + 2);
    draw_table(&mut canvas.rows(1, table), view, &modules, drawn);
    notes.draw(&mut canvas.rows(1 + table, notes.height()), 0);
}

fn name(when: When, view: &View, is_short: bool) -> &'static str {
    match when {
        When::Failure if is_short => "failed",
        When::Failure => "failure",
        When::Peak if is_short => "peak",
        When::Peak => "peak in use",
        When::Cursor => view.moment_name(view.process().map(|(_, process)| process)),
    }
}

fn draw_table(canvas: &mut Canvas, view: &View, modules: &Modules, drawn: &mut Drawn) {
    let is_roomy = canvas.width() >= ROOMY;
    let others: Vec<_> = modules.moments().filter(|&when| is_roomy && when != modules.when).collect();
    let bar = if is_roomy { canvas.width() / 6 } else { 0 };
    let names_end = (canvas.width() - 2 - bar - FIGURE * (HEADS.len() + others.len()) as i32).min(72);
    let end = names_end + FIGURE * HEADS.len() as i32;
    let write = |row: &mut Canvas, start: i32, texts: &[String], style| {
        for (column, text) in (1..).zip(texts) {
            row.right(start + column * FIGURE, 0, text, style);
        }
    };
    canvas.text(1, 0, "MiB, children included", Theme::FAINT);
    write(canvas, names_end, &HEADS.map(String::from), Theme::FAINT);
    let heads: Vec<_> = others.iter().map(|&when| name(when, view, true).to_owned()).collect();
    write(canvas, end + 1 + bar, &heads, Theme::FAINT);

    let rows = modules.rows();
    let (count, shown) = (rows.len() as i32, (canvas.height() - 1).max(0));
    drawn.last_scroll = count - 1;
    let highlighted = view.state.scroll.min(count - 1);
    let first = first_shown(highlighted - shown / 3, count, shown);
    let side = modules.when as usize;
    let longest = modules.tree.roots.iter().filter_map(|root| root.sizes()[side]).max().unwrap_or_default();
    for (index, &(depth, branch)) in (0..).zip(&rows).skip(first as usize).take(shown as usize) {
        let row = &mut canvas.rows(1 + index - first, 1);
        draw_name(&mut row.part(1, 0, names_end, 1), depth, branch, modules.is_open(&branch.name));
        let figure = |size: Option<Bytes>| size.map_or("n/a".into(), |size| mib(size, false));
        let held = branch.sides[side];
        if let Some(roles) = held.and_then(|held| held.roles) {
            write(row, names_end, &roles.map(Some).map(figure), Theme::PLAIN);
        }
        row.right(end, 0, &figure(branch.sizes()[side]), Theme::STRONG);
        let inks = row.theme.bands();
        row.part(end + 1, 0, bar, 1).bar(&by_band(held.unwrap_or_default()), &inks, longest);
        let totals: Vec<_> = others.iter().map(|&when| figure(branch.sizes()[when as usize])).collect();
        write(row, end + 1 + bar, &totals, Theme::FAINT);
        if index == highlighted {
            row.highlight(1, 0, end - 1);
            drawn.branch = (!branch.children.is_empty()).then(|| (branch.name.clone(), modules.is_open(&branch.name)));
        }
    }
    more_below(canvas, first + shown < count);
}

fn draw_name(cell: &mut Canvas, depth: usize, branch: &Branch<3>, is_open: bool) {
    let step = if cell.width() >= 50 { 2 } else { 1 };
    let indent = (depth as i32 * step).min(cell.width() / 2);
    if !branch.children.is_empty() {
        cell.put(indent, 0, if is_open { '-' } else { '+' }, Theme::FAINT);
    }
    let x = cell.text(indent + 2, 0, &branch.label, Theme::PLAIN);
    cell.text(x + 1, 0, &branch.aside, if branch.is_compiled { cell.theme.warning() } else { Theme::FAINT });
}

fn by_band(held: Held) -> [Bytes; 6] {
    let model = held.roles.map(|[.., activations]| held.total - activations);
    Band::ALL.map(|band| match (band, model) {
        (Band::Model, Some(model)) => model,
        (Band::Workspace, Some(model)) => held.total - model,
        (Band::Unattributed, None) => held.total,
        _ => Bytes::ZERO,
    })
}

fn why_unknown(view: &View) -> String {
    match view.process().map(|(_, listed)| listed.process.traced) {
        None => "Select a process to see its modules.".into(),
        Some(false) => format!("Only a traced job has modules. {}", view.way_to_trace("attach")),
        Some(true) => "No torch.nn.Module of this process is known to hold GPU memory.".into(),
    }
}
