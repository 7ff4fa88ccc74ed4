//! What is missing and why, under the devices.

use crate::tui::{
    draw::{Canvas, wrap},
    state::{Source, View},
};

/// Topics written for reports. The screen makes these offers among the selected process's findings.
const OFFERED_PER_PROCESS: [&str; 2] = ["unattributed", "ptrace"];

/// Every notice, and with no GPU to show, the offer of the demo.
pub fn all(view: &View) -> Vec<String> {
    let mut notices: Vec<_> = (view.history.notices.iter())
        .filter(|(topic, _)| !OFFERED_PER_PROCESS.contains(&topic.as_str()))
        .map(|(_, text)| text.clone())
        .collect();
    let no_gpu = view.state.source == Source::Watch && view.history.devices.is_empty() && !notices.is_empty();
    if no_gpu && !notices.iter().any(|notice| notice.contains("vramscope demo")) {
        notices.push("`vramscope demo` shows this screen over a recording of a real job.".into());
    }
    notices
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
