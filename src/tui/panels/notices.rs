//! What is missing and why, under the devices.

use crate::{
    model::topic,
    tui::{
        draw::{Canvas, wrap},
        state::{Source, View},
    },
};

/// Every notice, and with no GPU to show, the offer of the demo.
pub fn all(view: &View) -> Vec<String> {
    let mut topics: Vec<_> = view.history.notices.iter().collect();
    // The notices on unattributed bytes are for reports. The screen gives that advice for the selected process,
    // among its findings.
    topics.retain(|(name, _)| !topic::OFFERS.contains(&name.as_str()));
    // That figures are stale matters more than anything said about them.
    topics.sort_by_key(|(name, _)| !name.starts_with(topic::STALE));
    let mut notices = merged(topics.into_iter().map(|(_, text)| text.as_str()));
    let no_gpu = view.state.source == Source::Watch && view.history.devices.is_empty() && !notices.is_empty();
    if no_gpu && !notices.iter().any(|notice| notice.contains("vramscope demo")) {
        notices.push("`vramscope demo` shows this screen over a recording of a real job.".into());
    }
    notices
}

/// What is said of several GPUs in the same words is said once.
fn merged<'a>(texts: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut groups: Vec<(&str, &str, usize)> = Vec::new();
    for text in texts {
        let rest = text.strip_prefix("GPU ").map_or(text, |rest| rest.trim_start_matches(|c: char| c.is_ascii_digit()));
        match groups.iter_mut().find(|(_, other, _)| *other == rest) {
            Some((.., more)) => *more += 1,
            None => groups.push((&text[..text.len() - rest.len()], rest, 0)),
        }
    }
    let said = |(gpu, rest, more): (&str, &str, usize)| {
        if more == 0 || gpu.is_empty() { [gpu, rest].concat() } else { format!("{gpu} (and {more} more){rest}") }
    };
    groups.into_iter().map(said).collect()
}

/// Gives the number of rows that it took.
pub fn draw(canvas: &mut Canvas, view: &View) -> i32 {
    let (notices, style, width) = (all(view), canvas.theme.warning(), canvas.width() - 4);
    let mut y = 0;
    for (index, notice) in notices.iter().enumerate() {
        let (left, later) = (canvas.height() - y, (notices.len() - index - 1) as i32);
        if left <= 0 {
            canvas.right(canvas.width() - 1, y - 1, &format!(" +{} more (w)", later + 1), style);
            break;
        }
        canvas.put(1, y, '!', style);
        for line in shortened(notice, width, (left - later).max(1)) {
            canvas.fit(3, y, width, &line, style);
            y += 1;
        }
    }
    y
}

/// Wrapped into at most `most` lines, of which the last takes all that is left.
pub fn shortened(text: &str, width: i32, most: i32) -> Vec<String> {
    let mut lines = wrap(text, width);
    if lines.len() as i32 > most {
        let rest = lines.split_off(most.max(1) as usize - 1).join(" ");
        lines.push(rest);
    }
    lines
}
