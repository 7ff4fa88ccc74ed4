//! The keys, and what the bands mean.

use super::prose::more_below;
use crate::{
    model::bands::Band,
    tui::{
        draw::{Canvas, Theme},
        keys::GROUPS,
        state::{Drawn, View},
    },
};

const COLUMN: i32 = 40;

const fn meaning(band: Band) -> &'static str {
    match band {
        Band::Context => "what the driver takes for a context",
        Band::Libraries => "handles, buffers and code of cuBLAS, cuDNN, NCCL and others",
        Band::Model => "parameters, gradients and optimizer state; weight files",
        Band::Workspace => "all else in use: activations, inputs, KV cache, heap",
        Band::Cached => "freed by the program, held by its allocator",
        Band::Unattributed => "what the evidence at hand cannot place",
    }
}

pub fn draw(canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
    let across = match canvas.width() / COLUMN {
        ..2 => 1,
        2 | 3 => 2,
        _ => 4,
    };
    let mut heights = vec![0; across];
    let places = GROUPS.map(|(_, bindings)| {
        let column = (0..across).min_by_key(|&column| heights[column]).unwrap_or(0);
        heights[column] += bindings.len() as i32 + 2;
        (column as i32 * COLUMN, heights[column] - bindings.len() as i32 - 2)
    });
    let keys_height = heights.into_iter().max().unwrap_or(0);
    drawn.last_scroll = (keys_height + 10 - canvas.height()).max(0);
    let top = -view.state.scroll.min(drawn.last_scroll);

    for ((title, bindings), (x, y)) in GROUPS.into_iter().zip(places) {
        canvas.text(x + 1, top + y, title, canvas.theme.accent());
        for (y, binding) in (top + y + 1..).zip(bindings) {
            canvas.text(x + 1, y, &canvas.theme.spell(&binding.names()), Theme::STRONG);
            canvas.text(x + 15, y, binding.help, Theme::PLAIN);
        }
    }
    let y = top + keys_height;
    canvas.text(1, y, "Bands, which always add up to the total", canvas.theme.accent());
    for (y, band) in (y + 1..).zip(Band::ALL.into_iter().rev()) {
        canvas.swatch(1, y, canvas.theme.band(band));
        canvas.text(4, y, band.name(), Theme::STRONG);
        canvas.text(18, y, meaning(band), Theme::PLAIN);
    }
    canvas.text(1, y + 8, "~ marks an estimate. A column shows the highest total, and the most in use.", Theme::PLAIN);
    canvas.text(1, y + 9, "The wheel zooms a chart. `vramscope help screen` says more.", Theme::PLAIN);
    more_below(canvas, -top < drawn.last_scroll);
}
