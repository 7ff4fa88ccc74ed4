//! Wrapped text that scrolls.

use ratatui::style::Style;

use crate::tui::draw::{Canvas, Theme, width_of, wrap};

pub struct Prose {
    width: i32,
    /// Each with its indent.
    lines: Vec<(i32, String, Style)>,
}

impl Prose {
    pub fn new(canvas: &Canvas) -> Self {
        Self { width: canvas.width().min(120), lines: Vec::new() }
    }

    pub fn add(&mut self, indent: i32, text: &str, style: Style) {
        self.lines.extend(wrap(text, self.width - indent - 1).into_iter().map(|line| (indent, line, style)));
    }

    /// A paragraph that hangs from a sign.
    pub fn item(&mut self, indent: i32, sign: char, text: &str, style: Style) {
        self.hanging(indent, &format!("{sign} "), text, style);
    }

    /// A paragraph whose first line starts with `lead`, and whose other lines are indented by as much.
    pub fn hanging(&mut self, indent: i32, lead: &str, text: &str, style: Style) {
        let first = self.lines.len();
        self.add(indent + width_of(lead), text, style);
        if let Some((at, line, _)) = self.lines.get_mut(first) {
            (*at, *line) = (indent, format!("{lead}{line}"));
        }
    }

    /// A line of code, which is cut at the edge and never wrapped.
    pub fn code(&mut self, indent: i32, text: &str) {
        self.line(indent, text, Theme::FAINT);
    }

    pub fn line(&mut self, indent: i32, text: &str, style: Style) {
        self.lines.push((indent, text.into(), style));
    }

    pub fn gap(&mut self) {
        self.add(0, "", Theme::PLAIN);
    }

    pub fn height(&self) -> i32 {
        self.lines.len() as i32
    }

    /// Gives how far it can scroll.
    pub fn draw(&self, canvas: &mut Canvas, scroll: i32) -> i32 {
        let last = (self.height() - canvas.height()).max(0);
        for (y, (indent, line, style)) in (0..canvas.height()).zip(&self.lines[scroll.clamp(0, last) as usize..]) {
            canvas.fit(*indent, y, canvas.width() - indent, line, *style);
        }
        more_below(canvas, scroll < last);
        last
    }
}

/// One paragraph, from the second row on.
pub fn under_heading(canvas: &mut Canvas, text: &str, style: Style) {
    let mut prose = Prose::new(canvas);
    prose.add(1, text, style);
    prose.draw(&mut canvas.rows(1, canvas.height() - 1), 0);
}

pub fn more_below(canvas: &mut Canvas, more: bool) {
    if more {
        canvas.put(canvas.width() - 1, canvas.height() - 1, '↓', Theme::STRONG);
    }
}
