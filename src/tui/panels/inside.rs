//! Memory in use through one step, and what is alive at the cursor.

use super::{chart::GUTTER, picture, prose::more_below, steps::draw_empty};
use crate::{
    findings::Limit,
    history::step_charts::StepProfile,
    model::{record::Memory, units::Bytes},
    tui::{
        draw::{Canvas, Theme, width_of},
        state::{Drawn, View},
    },
};

const FIGURE: i32 = 7;

pub fn draw(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    let Some((whys, chosen, profile, point)) = view.step_profile() else {
        return draw_empty(canvas, view, "Inside a step");
    };
    let ([name, input], tabs) = (profile.title(), whys.iter().map(|why| width_of(why) + 3).sum::<i32>());
    let has_room = width_of(&name) + width_of(&input) + tabs + 11 <= canvas.width();
    let mut x = canvas.heading(&format!("Inside {name}{}", if has_room { &input } else { "" }));
    for (index, why) in whys.iter().enumerate() {
        let (text, style) = if index == chosen {
            (format!(" [{why}] "), canvas.theme.accent())
        } else {
            (format!(" {why} "), Theme::FAINT)
        };
        x = canvas.text(x + 1, 0, &text, style);
    }

    let layers = profile.layers_at(point);
    let names = layers.iter().map(|((_, name), _)| width_of(name)).max().unwrap_or(0);
    let legend = (names + FIGURE + 5).min((canvas.width() / 4).max(29)).min(canvas.width() / 2);
    let (width, height) = (canvas.width() - legend, canvas.height() - 1 - canvas.height() * 3 / 10);
    let picture = profile.picture((width - GUTTER).max(1) as usize);
    picture::draw(&mut canvas.part(0, 1, width, height), &picture, point, limit(view), drawn);
    draw_legend(&mut canvas.part(width, 1, legend, height), &profile, point);
    draw_alive(&mut canvas.rows(1 + height, canvas.height()), view, &profile, point, drawn);
}

fn limit(view: &View) -> Option<(&'static str, Bytes)> {
    let index = view.device()?;
    let cap = Limit::cap_of(&view.process()?.1.tracks.get(&Memory::Gpu(index))?.last_held().detail);
    cap.map(|cap| ("own cap", cap)).or_else(|| Some(("GPU", view.history.devices.get(&index)?.device.total?)))
}

fn draw_legend(canvas: &mut Canvas, profile: &StepProfile, point: usize) {
    let (end, mut layers) = (canvas.width() - 1, profile.layers_at(point));
    canvas.text(1, 0, &format!("{} in use", profile.unit), Theme::STRONG);
    canvas.right(end, 0, &profile.unit.figure(profile.totals[point]), Theme::STRONG);
    while layers.len() as i32 >= canvas.height()
        && let Some(smallest) = (0..layers.len()).min_by_key(|&index| layers[index].1)
    {
        layers.remove(smallest);
    }
    for (y, ((colour, name), size)) in (1..).zip(layers.iter().rev()) {
        let style = if *size > Bytes::ZERO { Theme::PLAIN } else { Theme::FAINT };
        canvas.swatch(1, y, canvas.theme.ink_of(*colour));
        let start = canvas.right(end, y, &profile.unit.figure(*size), style);
        let name = name.split_once(": ").filter(|_| width_of(name) > start - 5).map_or(&**name, |(_, module)| module);
        canvas.fit(4, y, start - 5, name, style);
    }
}

fn draw_alive(canvas: &mut Canvas, view: &View, profile: &StepProfile, point: usize, drawn: &mut Drawn) {
    let x = canvas.heading(&format!("Alive at ▲, in {}", profile.unit));
    canvas.text(x + 1, 0, &format!(" {} ", profile.doing(point)), Theme::PLAIN);
    let (alive, rows) = (profile.alive(point), (canvas.height() - 1).max(0));
    drawn.last_scroll = (alive.len() as i32 - rows).max(0);
    let first = view.state.scroll.min(drawn.last_scroll);
    let listed = &alive[first as usize..alive.len().min((first + rows) as usize)];
    let line = FIGURE + 7 + listed.iter().map(|group| width_of(&group.what)).max().unwrap_or(0);
    for (y, group) in (1..).zip(listed) {
        canvas.right(FIGURE, y, &profile.unit.figure(group.bytes), Theme::STRONG);
        canvas.swatch(FIGURE + 2, y, canvas.theme.ink_of(group.colour));
        canvas.text(FIGURE + 5, y, &group.what, Theme::PLAIN);
        let mut x = canvas.text(line, y, &group.line, Theme::PLAIN);
        // The line's text gives way to the inner line, and is left out where only a stub of it would fit.
        let room = canvas.width() - x - 4 - width_of(&group.inner);
        if room >= width_of(group.source).clamp(1, 18) {
            x = canvas.fit(x + 2, y, room, group.source, Theme::FAINT);
        }
        canvas.text(x + 1, y, &group.inner, Theme::PLAIN);
    }
    more_below(canvas, first < drawn.last_scroll);
}
