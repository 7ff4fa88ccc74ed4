//! "Why is it still here?": in brief under the charts, and in full on its own page.

use ratatui::style::Style;

use super::{
    notices::{self, shortened},
    prose::Prose,
};
use crate::tui::{
    draw::{Canvas, Theme, wrap},
    state::{
        Drawn, View,
        advice::{self, Advice, Tone},
    },
};

const TITLE: &str = "Why is it still here?";
const NOTHING: &str = "No finding at this moment.";

fn sign(tone: Tone, theme: Theme) -> (char, Style) {
    match tone {
        Tone::Alarm => ('!', theme.alarm()),
        Tone::Offer => ('?', theme.warning()),
        Tone::Note => ('•', Theme::STRONG),
    }
}

pub fn draw_brief(canvas: &mut Canvas, advice: &[Advice]) {
    canvas.heading(TITLE);
    if advice.is_empty() {
        canvas.text(1, 1, NOTHING, Theme::FAINT);
    }
    let (width, mut y, mut shown, mut cut) = (canvas.width() - 4, 1, 0, false);
    for item in advice {
        let (left, later) = (canvas.height() - y, (advice.len() - shown - 1) as i32);
        if left <= 0 {
            break;
        }
        let whole = format!("{} {}", item.text, item.remedy);
        let needed = wrap(&whole, width).len() as i32;
        // A note leaves a row for each that follows. An alarm or an offer is worth more than they are.
        let allowed = if item.tone == Tone::Note { (left - later).max(left.min(2)) } else { left };
        cut |= needed > allowed;
        let (glyph, style) = sign(item.tone, canvas.theme);
        canvas.put(1, y, glyph, style);
        let style = if item.tone == Tone::Alarm { style } else { Theme::PLAIN };
        let mut words = item.text.split_whitespace().count();
        for line in shortened(&whole, width, allowed) {
            let split = line.split_inclusive(' ').take(words).map(str::len).sum();
            words = words.saturating_sub(line.split_whitespace().count());
            let x = canvas.fit(3, y, width, &line[..split], style);
            canvas.fit(x, y, width + 3 - x, &line[split..], canvas.theme.accent());
            y += 1;
        }
        shown += 1;
    }
    let more = match advice.len() - shown {
        0 if cut => " w: in full ".into(),
        0 => String::new(),
        count => format!(" w: {count} more "),
    };
    if canvas.width() >= 40 {
        canvas.right(canvas.width() - 1, 0, &more, Theme::FAINT);
    }
}

pub fn draw_in_full(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    canvas.heading(TITLE);
    let (mut prose, theme, advice) = (Prose::new(canvas), canvas.theme, advice::of(view));
    if advice.is_empty() {
        prose.add(
            1,
            if view.process().is_some() { NOTHING } else { "Select a process to see its findings." },
            Theme::FAINT,
        );
        prose.gap();
    }
    for item in advice {
        let (glyph, style) = sign(item.tone, theme);
        prose.item(1, glyph, &item.title, style);
        prose.add(3, &item.text, Theme::PLAIN);
        if item.ways.is_empty() && !item.remedy.is_empty() {
            prose.item(3, '→', &item.remedy, theme.accent());
        }
        for way in item.ways {
            prose.item(3, '→', &way.text, theme.accent());
            way.paste.inspect(|paste| prose.add(5, paste, Theme::STRONG));
        }
        prose.gap();
    }
    for notice in notices::all(view) {
        prose.item(1, '!', &notice, theme.warning());
    }
    drawn.last_scroll = prose.draw(&mut canvas.rows(1, canvas.height() - 1), view.state.scroll);
}
