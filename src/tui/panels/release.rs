//! The page of a release: its plan, and then its result.

use super::prose::{Prose, more_below};
use crate::tui::{
    ReleaseProgress,
    draw::{Canvas, Theme},
    state::{Drawn, View},
};

pub fn draw(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    canvas.heading("Release what it no longer uses");
    let mut prose = Prose::new(canvas);
    let text = match (view.state.releasing.filter(|it| it.asks_to_attach), view.state.release_progress(view.data)) {
        (Some(releasing), _) => {
            let text = format!(
                "Process {0} is not traced. To find what it can release, vramscope pauses it for a moment and loads \
                 the tracer into it. It then stays traced until `vramscope detach {0}`.",
                releasing.pid
            );
            prose.add(1, &text, Theme::PLAIN);
            ""
        }
        (None, None | Some(ReleaseProgress::Working)) => {
            prose.add(1, &canvas.theme.spell("Asking the job…"), Theme::FAINT);
            ""
        }
        (None, Some(ReleaseProgress::Planned { text, .. })) => text,
        (None, Some(ReleaseProgress::Over { text, failure })) => {
            if let Some(failure) = failure {
                prose.item(1, '!', failure, canvas.theme.warning());
            }
            text
        }
    };
    let top = 1 + prose.height();
    prose.draw(&mut canvas.rows(1, prose.height()), 0);

    // The text has its own columns, and is no wider than 80.
    let page = &mut canvas.rows(top, canvas.height() - top);
    drawn.last_scroll = (text.lines().count() as i32 - page.height()).max(0);
    let (scroll, margin) = (view.state.scroll.clamp(0, drawn.last_scroll), i32::from(page.width() > 80));
    for (y, line) in (0..page.height()).zip(text.lines().skip(scroll as usize)) {
        page.text(margin, y, line, if line.starts_with(' ') { Theme::PLAIN } else { Theme::STRONG });
    }
    more_below(page, scroll < drawn.last_scroll);
}
