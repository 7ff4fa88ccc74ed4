//! The page of findings: "Why is it still here?"

use ratatui::style::Style;

use super::{notices, prose::Prose};
use crate::{
    findings::unattributed::Offer,
    tui::{
        draw::{Canvas, Theme},
        state::{
            Drawn, View,
            advice::{self, Tone},
        },
    },
};

const TITLE: &str = "Why is it still here?";
const NOTHING: &str = "No finding at this moment.";

pub fn sign(tone: Tone, theme: Theme) -> (char, Style) {
    match tone {
        Tone::Alarm => ('!', theme.alarm()),
        Tone::Advice => ('!', theme.warning()),
        Tone::Offer => ('?', theme.warning()),
        Tone::Note => ('•', Theme::STRONG),
    }
}

fn add_ways(prose: &mut Prose, ways: &[Offer], theme: Theme) {
    for way in ways {
        prose.item(3, '→', &way.text, theme.accent());
        if let Some(paste) = &way.paste {
            prose.add(5, paste, Theme::STRONG);
        }
    }
}

pub fn draw_in_full(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    canvas.heading(TITLE);
    let (mut prose, theme, advice) = (Prose::new(canvas), canvas.theme, advice::in_full(view));
    if advice.is_empty() {
        prose.add(
            1,
            if view.process().is_some() { NOTHING } else { "Select a process to see its findings." },
            Theme::FAINT,
        );
        prose.gap();
    }
    for item in &advice {
        let (glyph, style) = sign(item.tone, theme);
        prose.item(1, glyph, &item.title, style);
        prose.add(3, &item.text, Theme::PLAIN);
        for quote in &item.quotes {
            prose.code(5, quote);
        }
        if item.ways.is_empty() && !item.remedy.is_empty() {
            prose.item(3, '→', &item.remedy, theme.accent());
        }
        add_ways(&mut prose, &item.ways, theme);
        prose.gap();
    }
    for notice in notices::all(view) {
        prose.item(1, '!', &notice, theme.warning());
    }
    drawn.last_scroll = prose.draw(&mut canvas.rows(1, canvas.height() - 1), view.state.scroll);
}
