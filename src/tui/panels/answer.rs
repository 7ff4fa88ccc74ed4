//! The answer under the charts: a headline and at most three short lines, with its keys beside it.

use ratatui::style::{Modifier, Style};

use super::{advice::sign, notices::shortened};
use crate::tui::{
    draw::{Canvas, Theme, width_of, wrap},
    keys::{Action, name_of},
    state::advice::{Advice, Tone},
};

/// The headline and its lines.
pub const ROWS: i32 = 4;
const INDENT: i32 = 3;

/// The first sentence, and the rest. A full stop inside a name has no space after it.
fn first_sentence(text: &str) -> (&str, &str) {
    text.find(". ").map_or((text, ""), |end| (&text[..=end], &text[end + 2..]))
}

/// From the last to the first. The commas of a shape are followed by digits.
fn clause_ends(text: &str) -> impl Iterator<Item = usize> {
    let goes_on = |rest: &str| rest.strip_prefix(' ').is_some_and(|it| !it.starts_with(|c: char| c.is_ascii_digit()));
    text.rmatch_indices([',', ';']).map(|(end, _)| end).filter(move |&end| goes_on(&text[end + 1..]))
}

/// As many whole sentences as fit. If not even the first does, its middle goes, so that the line that it ends in stays.
fn fitted(text: &str, width: i32, rows: i32) -> Vec<String> {
    let fits = |text: &str| wrap(text, width).len() as i32 <= rows;
    let mut ends = text.match_indices(". ").map(|(end, _)| end + 1).chain([text.len()]).collect::<Vec<_>>().into_iter();
    if let Some(end) = ends.rfind(|&end| fits(&text[..end])) {
        return wrap(&text[..end], width);
    }
    let sentence = first_sentence(text).0;
    let (start, tail) = sentence.split_at(sentence.rfind(", from ").unwrap_or(sentence.len()));
    // A clause is the best place to cut, unless that leaves little.
    let clauses = clause_ends(start).filter(|&end| end as i32 >= width * rows * 2 / 3);
    let ends = clauses.chain(start.rmatch_indices(' ').map(|(end, _)| end));
    let mut shorter = ends.map(|end| format!("{}…{tail}", start[..end].trim_end_matches([',', ':'])));
    shortened(&shorter.find(|text| fits(text)).unwrap_or_else(|| sentence.into()), width, rows)
}

/// The headline, and the evidence that is not in it.
fn headline(item: &Advice, width: i32) -> (String, &str) {
    match first_sentence(&item.text) {
        (first, rest) if width_of(first) <= width + 1 => (first.trim_end_matches('.').into(), rest),
        (first, rest) if item.headline.is_empty() => {
            let mut starts = clause_ends(first).map(|end| &first[..end]);
            (starts.find(|start| width_of(start) <= width).unwrap_or(first).into(), rest)
        }
        _ => (item.headline.clone(), &item.text),
    }
}

/// The lines of the first item, and in the rows that are left, those of others that it does not quote.
fn lines(advice: &[Advice], evidence: &str, canvas: &Canvas) -> Vec<(String, Style)> {
    let (item, width, rows) = (&advice[0], canvas.width() - INDENT - 1, canvas.height().min(ROWS) - 1);
    let styled = |lines: Vec<String>, style| lines.into_iter().map(move |line| (line, style));
    let has_remedy = !item.remedy.is_empty();
    let mut lines = Vec::new();
    if !evidence.is_empty() {
        lines.extend(styled(fitted(evidence, width, (rows - i32::from(has_remedy)).max(1)), Theme::PLAIN));
    }
    if has_remedy {
        let quote = item.quotes.first().filter(|_| rows - lines.len() as i32 > 1);
        let remedy = |rows| fitted(&format!("→ {}", item.remedy), width, rows);
        // The text of its line says more than a second sentence of the remedy, but less than the end of the first.
        let is_whole = |rows| !remedy(rows).concat().contains('…');
        lines.extend(quote.filter(|_| is_whole(rows - lines.len() as i32 - 1)).map(|it| (it.clone(), Theme::FAINT)));
        lines.extend(styled(remedy((rows - lines.len() as i32).max(1)), canvas.theme.accent()));
    }
    let others: Vec<_> =
        advice[1..].iter().filter(|other| !item.text.contains(first_sentence(&other.text).0)).collect();
    for (index, other) in others.iter().enumerate() {
        let left = rows - lines.len() as i32;
        let style = if other.tone == Tone::Note {
            Theme::PLAIN
        } else {
            sign(other.tone, canvas.theme).1.remove_modifier(Modifier::BOLD)
        };
        let own = (left - (others.len() - index - 1) as i32).clamp(1, 2);
        lines.extend(styled(fitted(&other.text, width, own), style).take(left.max(0) as usize));
    }
    lines
}

pub fn draw(canvas: &mut Canvas, advice: &[Advice]) {
    let Some(first) = advice.first() else { return };
    canvas.repeat(0, 0, canvas.width(), '─', Theme::FAINT);
    let mut end = canvas.width();
    for (action, what) in
        [(Action::Why, "more")].into_iter().chain(first.key).filter(|_| canvas.width() >= 60).collect::<Vec<_>>()
    {
        end = canvas.right(end, 0, &format!(" {what} "), Theme::FAINT);
        end = canvas.right(end, 0, &format!(" {}", name_of(action)), Theme::STRONG);
    }
    let (glyph, style) = sign(first.tone, canvas.theme);
    let (headline, evidence) = headline(first, end - INDENT - 1);
    canvas.fit(0, 0, end, &format!(" {glyph} {headline} "), style);
    for (y, (line, style)) in (1..).zip(lines(advice, evidence, canvas)) {
        canvas.fit(INDENT, y, canvas.width() - INDENT - 1, &line, style);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_sentence_loses_its_middle_and_keeps_its_line() {
        let text = "859 MiB is held by recent[*], through a view: 520 × float32[2, 768], from server.py:14. More.";
        assert_eq!(fitted(text, 60, 1), ["859 MiB is held by recent[*], through a…, from server.py:14."]);
        assert_eq!(fitted(text, 90, 1), [text.trim_end_matches(" More.")]);
    }

    #[test]
    fn it_has_three_lines_however_tall_its_room_and_repeats_nothing() {
        let texts =
            ["It grows. In all, 1 GiB is held by a.", "1 GiB is held by a. The names are old.", "B.", "C.", "D."];
        let advice = texts.map(|text| Advice::note(String::new(), text.into(), String::new()));
        let mut buffer = ratatui::buffer::Buffer::empty(ratatui::layout::Rect::new(0, 0, 160, 9));
        let canvas = Canvas::new(&mut buffer, Theme::detect(false, |_| None));
        let lines = lines(&advice, first_sentence(texts[0]).1, &canvas).into_iter().map(|(text, _)| text);
        assert_eq!(lines.collect::<Vec<_>>(), ["In all, 1 GiB is held by a.", "B.", "C."]);
    }
}
