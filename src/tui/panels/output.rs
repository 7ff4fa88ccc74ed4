//! What the job has printed.

use crate::tui::{
    draw::{Canvas, Theme},
    state::{Page, View},
};

/// Shows the end of the output, less `back` lines. Gives how far back it can go.
pub fn draw(canvas: &mut Canvas, view: &View, back: i32) -> i32 {
    let x = canvas.heading("Output");
    let (width, rows) = (canvas.width() - 2, (canvas.height() - 1).max(0));
    let lines = view.data.output.lines();
    let (lines, last): (Vec<String>, _) = if view.state.page == Page::Output {
        if let Some(log) = view.history.origin.job.as_ref().and_then(|job| job.log.as_ref()) {
            canvas.text(x, 0, &format!("{log} "), Theme::FAINT);
        }
        let all: Vec<_> = lines.flat_map(|line| folded(&line, width)).collect();
        let last = (all.len() as i32 - rows).max(0);
        (all.into_iter().skip((last - back.min(last)) as usize).collect(), last)
    } else {
        let mut tail: Vec<_> = lines.rev().take(rows as usize).map(String::from).collect();
        tail.reverse();
        (tail, 0)
    };
    if lines.is_empty() {
        canvas.text(1, 1, "The job has printed nothing.", Theme::FAINT);
    }
    for (y, line) in (1..=rows).zip(lines) {
        canvas.fit(1, y, width, &line, Theme::PLAIN);
    }
    last
}

/// Long lines go on in the next row, as a terminal would have shown them.
fn folded(line: &str, width: i32) -> Vec<String> {
    if line.len() as i32 <= width {
        return vec![line.into()];
    }
    textwrap::core::Word::from(line).break_apart(width.max(1) as usize).map(|part| part.word.into()).collect()
}
