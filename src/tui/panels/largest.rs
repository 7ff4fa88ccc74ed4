//! The modules, or else the source lines, that hold most, beside the findings on a wide screen.

use super::legend;
use crate::{
    history::{change::with_inner_frames, module_tree::ModuleTree},
    model::{
        breakdown::{LINES, Pairing},
        chart::Unit,
        record::Memory,
        units::Bytes,
    },
    tui::{
        draw::{Canvas, Theme},
        state::View,
    },
};

pub struct Largest {
    title: &'static str,
    /// Each with its name, what is said faintly after that, and its size now and at the peak.
    rows: Vec<(String, String, [Option<Bytes>; 2])>,
}

impl Largest {
    pub fn of(view: &View) -> Option<Self> {
        let series = *view.memories().first().filter(|series| series.memory != Memory::Host)?;
        let sides = [view.detail(series), view.history.track(series)?.peak_detail.as_deref()];
        let tree = ModuleTree::of(sides);
        // Modules that hold little, beside the job's own tensors, say less than its lines do.
        let modules = Some(tree.parts()).filter(|parts| parts.first().is_some_and(|it| !it.is_outside()));
        let largest = if let Some(parts) = modules {
            let rows = parts.iter().map(|it| (it.short_name.clone(), String::new(), it.sizes())).collect();
            Self { title: "by module", rows }
        } else {
            let lines = with_inner_frames(&LINES, sides, Pairing::SameProcess);
            let rows = lines
                .iter()
                .map(|it| (it.name(), it.part.source().unwrap_or(it.part.aside()).into(), it.sizes))
                .collect();
            Self { title: "by line", rows }
        };
        (!largest.rows.is_empty()).then_some(largest)
    }

    pub fn draw(&self, canvas: &mut Canvas, view: &View) {
        let unit =
            Unit::of(self.rows.iter().flat_map(|(.., sizes)| sizes).flatten().copied().max().unwrap_or_default());
        canvas.text(2, 0, &format!("GPU {unit} {}", self.title), Theme::STRONG);
        let moment = view.moment_name(view.process().map(|(_, process)| process));
        legend::write(canvas, 0, [moment, legend::AT_PEAK].map(String::from), Theme::FAINT);
        let end = canvas.width() - 16;
        for (y, (name, aside, sizes)) in (1..canvas.height()).zip(&self.rows) {
            let x = canvas.fit(2, y, end - 2, name, Theme::PLAIN);
            canvas.fit(x + 1, y, end - x - 1, aside, Theme::FAINT);
            legend::write(
                canvas,
                y,
                sizes.map(|size| legend::text(size.map(|size| (size, false)), unit)),
                Theme::PLAIN,
            );
        }
    }
}
