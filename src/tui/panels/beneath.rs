//! What is under the charts: the answer, with the job's output or else the largest parts beside it.

use super::{WIDE, answer, largest::Largest, legend, output};
use crate::tui::{
    draw::Canvas,
    state::{self, Source, View, advice::Advice},
};

/// The rows of one chart with its legend.
pub const LEAST_CHART: i32 = 8;
/// With this many rows to share, the job's output has some under the answer.
const ROOM_FOR_OUTPUT: i32 = 14;

pub struct Beneath {
    advice: Vec<Advice>,
    largest: Option<Largest>,
    has_output: bool,
    /// The columns of what stands beside the answer.
    side: i32,
}

impl Beneath {
    /// Ranks that are set side by side give their own reasons.
    pub fn of(view: &View, width: i32, shows_ranks: bool) -> Self {
        let has_output = view.state.source == Source::Run;
        let largest = (!shows_ranks && width >= WIDE && !has_output).then(|| Largest::of(view)).flatten();
        let advice = if shows_ranks { Vec::new() } else { state::advice::in_brief(view) };
        let side = match (width >= WIDE && has_output && !advice.is_empty(), &largest) {
            (true, _) => width * 2 / 5,
            (false, Some(_)) => legend::width(width) + 1,
            (false, None) => 0,
        };
        Self { advice, largest, has_output, side }
    }

    fn answer_rows(&self) -> i32 {
        if self.advice.is_empty() { 0 } else { answer::ROWS }
    }

    /// How many it takes of the rows that it shares with the charts.
    pub fn rows(&self, shared: i32) -> i32 {
        let own = self.answer_rows();
        let rows = match self.side {
            0 if self.has_output && (shared >= ROOM_FOR_OUTPUT || own == 0) => own + (shared / 6).max(3),
            0 => own,
            _ => (shared / 5).clamp(own, 9),
        };
        // A chart of under four rows shows nothing.
        if shared - rows < 4 { shared.min(own) } else { rows }
    }

    pub fn draw(&self, canvas: &mut Canvas, view: &View) {
        let (width, height, side) = (canvas.width(), canvas.height(), self.side);
        let own = height.min(self.answer_rows());
        answer::draw(&mut canvas.part(0, 0, width - side, own), &self.advice);
        match &self.largest {
            Some(largest) => largest.draw(&mut canvas.part(width - side, 0, side, height), view),
            None if side > 0 => drop(output::draw(&mut canvas.part(width - side, 0, side, height), view, 0)),
            None => drop(output::draw(&mut canvas.rows(own, height - own), view, 0)),
        }
    }
}
