//! "Who holds it?": the latest inspection of the selected process, with what frees each entry.

use super::prose::Prose;
use crate::{
    findings::Holder,
    model::units::{Bytes, Time},
    tui::{
        INSPECT_TOPIC,
        draw::{Canvas, Theme, mib},
        state::{Drawn, View},
    },
};

/// Where the column of figures ends, and where the text beside it starts.
const FIGURE: i32 = 7;
const TEXT: i32 = FIGURE + 2;
/// For how long the page says that it is waiting for an answer.
const INSPECTION_TIMEOUT: Time = Time::seconds(5);

pub fn draw(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    let shown = view.memory_in_focus();
    let on = shown.map(|series| format!(" on {}", series.memory.in_a_sentence())).unwrap_or_default();
    let x = canvas.heading(&format!("Who holds it{on}?"));
    let (theme, holders) = (canvas.theme, shown.and_then(|series| view.holders(series)));
    let is_waiting = view.state.inspection_asked.is_some_and(|(id, asked)| {
        view.state.selection.process() == Some(id)
            && view.is_following()
            && view.at < asked + INSPECTION_TIMEOUT
            && holders.as_ref().is_none_or(|holders| holders.time < asked)
    });

    let mut prose = Prose::new(canvas);
    if let Some(refusal) = view.history.notices.get(INSPECT_TOPIC) {
        prose.item(1, '!', refusal, theme.warning());
    } else if is_waiting {
        canvas.right(canvas.width() - 1, 0, " inspecting… ", theme.accent());
    } else if let Some(other) = view.memories().into_iter().find(|&series| Some(series) != shown) {
        canvas.right(canvas.width() - 1, 0, &format!(" Tab: {} ", other.memory.in_a_sentence()), Theme::FAINT);
    }
    let mut footer = Prose::new(canvas);
    if let Some(holders) = &holders {
        let total: Bytes = holders.entries.iter().map(|holder| holder.reference.bytes).sum();
        canvas.text(x, 0, &format!("{total} of model and workspace "), Theme::FAINT);
        prose.add(1, &holders.status, if holders.is_stale { theme.warning() } else { Theme::FAINT });
        if holders.entries.is_empty() {
            prose.add(1, "No tensor or array is alive.", Theme::PLAIN);
        } else {
            prose.add(FIGURE - 3, "MiB", Theme::FAINT);
        }
        // Empty rows part the entries while all of them fit that way.
        let has_room = holders.entries.len() as i32 * 4 + 4 <= canvas.height();
        for holder in &holders.entries {
            add_entry(&mut prose, holder, theme);
            if has_room {
                prose.gap();
            }
        }
        if let Some(footnote) = &holders.footnote {
            footer.add(1, footnote, if holders.is_stale { theme.warning() } else { Theme::FAINT });
        }
    } else if !is_waiting {
        prose.add(1, &why_unknown(view), Theme::FAINT);
    }
    let rows = prose.height().min(canvas.height() - 1 - footer.height());
    drawn.last_scroll = prose.draw(&mut canvas.rows(1, rows), view.state.scroll);
    footer.draw(&mut canvas.rows(1 + rows, footer.height()), 0);
}

fn add_entry(prose: &mut Prose, holder: &Holder, theme: Theme) {
    let is_suspect = holder.reference.suspicion.is_some();
    let style = if is_suspect { Theme::STRONG.patch(theme.warning()) } else { Theme::STRONG };
    let figure = format!("{:>width$}  ", mib(holder.reference.bytes, false), width = FIGURE as usize);
    prose.hanging(0, &figure, &holder.who, style);
    if !holder.what.is_empty() {
        prose.add(TEXT, &holder.what, Theme::PLAIN);
    }
    if let Some(quote) = holder.reference.quote() {
        prose.code(TEXT, &quote);
    }
    if let Some(remedy) = &holder.remedy {
        prose.item(TEXT, '→', remedy, if holder.can_be_freed { theme.accent() } else { Theme::FAINT });
    }
}

fn why_unknown(view: &View) -> String {
    let Some((_, listed)) = view.process() else { return "Select a process to see who holds its memory.".into() };
    let can_ask = view.can_act() && listed.exit.is_none();
    let reason = match (listed.process.traced, can_ask) {
        _ if listed.process.in_snapshot => "A snapshot has no names. Start the job as `vramscope run -- COMMAND`.",
        (false, _) => &format!("Only a traced job can say who holds its memory. {}", view.way_to_trace("inspect")),
        (true, true) if view.is_following() => {
            "It has not been inspected yet. Press i to ask it; it must be running Python."
        }
        (true, true) => "It had not been inspected by this moment. Press End, then i, to ask it now.",
        (true, false) => {
            "It had not been inspected by this moment. A job is inspected at each mark: n goes to the next."
        }
    };
    reason.into()
}
