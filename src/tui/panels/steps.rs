//! A bar for each step, the figures of the one at the cursor, and the unusual ones in words.

use super::{
    chart::GUTTER,
    first_shown, picture,
    prose::{more_below, under_heading},
};
use crate::{
    findings::Kind,
    history::step_charts::{Bar, Picture},
    model::record::Memory,
    tui::{
        draw::{Canvas, Theme, width_of},
        state::{Drawn, View},
    },
};

pub fn draw(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    let Some((bars, chosen)) = view.step_bars() else { return draw_empty(canvas, view, "Steps") };
    let x = canvas.heading(&format!("Steps on GPU {}", view.device().unwrap_or(0)));
    let in_view = (bars.count() >> view.state.steps.zoom).max(1);
    let zoomed = if in_view < bars.count() { format!(", {in_view} in view") } else { String::new() };
    canvas.text(x + 1, 0, &format!(" {}{zoomed} ", bars.tally()), Theme::PLAIN);

    let grows = view.findings().iter().any(|it| it.kind == Kind::Growth && it.memory != Memory::Host);
    let mut remarks = bars.remarks();
    remarks.splice(..0, grows.then(|| (None, "memory keeps growing: w says who holds it".into())));
    let listed = (remarks.len() as i32).clamp(1, (canvas.height() / 5).max(1));
    let picture = bars.picture(chosen, in_view, (canvas.width() - GUTTER - 1).max(1) as usize);
    let y = canvas.height() - listed - 4;
    picture::draw(&mut canvas.rows(1, y - 1), &picture, chosen, None, drawn);
    draw_legend(&mut canvas.rows(y, 1), &picture);
    draw_facts(&mut canvas.rows(y + 1, 2), &bars.0[chosen], &picture);

    let list = &mut canvas.rows(y + 3, listed + 1);
    list.heading("What differs");
    if remarks.is_empty() {
        list.text(1, 1, "No step stands out from the others.", Theme::FAINT);
    }
    let nearest = remarks.partition_point(|(index, _)| *index < Some(chosen));
    let first = first_shown(nearest as i32, remarks.len() as i32, listed);
    for (y, (index, words)) in (1..=listed).zip(&remarks[first as usize..]) {
        let has_failed = index.is_some_and(|index| bars.0[index].refused.is_some());
        let (sign, style) = if has_failed { ('×', list.theme.alarm()) } else { ('!', list.theme.warning()) };
        list.put(1, y, sign, style);
        let end = list.text(3, y, words, Theme::PLAIN);
        if *index == Some(chosen) {
            list.highlight(3, y, end - 3);
        }
    }
    more_below(list, first + listed < remarks.len() as i32);
}

/// Only the layers that are in view.
fn draw_legend(row: &mut Canvas, picture: &Picture) {
    const ABOUT_FLOOR: &str = "floor: in use at a step's end";
    let mut x = 1;
    for (colour, name) in picture.legend() {
        row.swatch(x, 0, row.theme.ink_of(*colour));
        x = row.text(x + 3, 0, name, Theme::PLAIN) + 2;
    }
    if x + width_of(ABOUT_FLOOR) < row.width() {
        row.right(row.width() - 1, 0, ABOUT_FLOOR, Theme::FAINT);
    }
}

/// A figure that does not fit goes whole to the next row.
fn draw_facts(canvas: &mut Canvas, bar: &Bar, picture: &Picture) {
    let (mut x, mut y) = (canvas.text(1, 0, &format!("▲ {}", bar.name()), Theme::STRONG), 0);
    for (name, value) in bar.facts(picture.unit) {
        if x + 3 + width_of(name) + 1 + width_of(&value) >= canvas.width() {
            (x, y) = (0, y + 1);
        }
        x = canvas.text(x + 3, y, name, Theme::FAINT);
        x = canvas.text(x + 1, y, &value, Theme::PLAIN);
    }
}

/// Says why there is nothing to draw.
pub fn draw_empty(canvas: &mut Canvas, view: &View, title: &str) {
    let why = match view.process().map(|(_, listed)| listed) {
        None => "Select a process to see its steps.".into(),
        Some(listed) if !listed.process.traced => {
            format!(
                "This process is only watched, and steps cannot be seen from outside. {}",
                view.way_to_trace("attach")
            )
        }
        Some(_) if view.device().is_none() => "This process has no GPU memory, so it has no steps.".into(),
        Some(_) if view.step_bars().is_some() => "The inside of no step has been recorded.".into(),
        Some(listed) => format!(
            "No step {}. A step ends when a PyTorch optimizer has stepped or, with no optimizer, when the outermost \
             torch.nn.Module returns.",
            if view.data.is_live() && listed.exit.is_none() { "has finished yet" } else { "was recorded" }
        ),
    };
    canvas.heading(title);
    under_heading(canvas, &why, Theme::PLAIN);
}
