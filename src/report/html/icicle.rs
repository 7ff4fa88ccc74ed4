//! Lays out a flame graph on its side, so that even a thin box is wide enough for its name.

use crate::{
    history::module_tree::{ROLES, live},
    model::{record::Detail, units::Bytes},
    report::{
        flame::{By, Flame, flames},
        layout::shorten,
    },
};

const MOST_CELLS: usize = 1_000;
const LONGEST_TEXT: usize = 200;

pub struct Icicle {
    pub title: String,
    pub levels: usize,
    /// The first is the whole.
    pub cells: Vec<Cell>,
}

pub struct Cell {
    pub level: usize,
    /// As parts of the whole height.
    pub start: f64,
    pub share: f64,
    /// For a module: the percentage of it that is `model`.
    pub model: Option<u64>,
    pub label: String,
    pub size: Bytes,
    /// The lines that are shown on hover.
    pub more: Vec<String>,
}

impl Icicle {
    /// `when` is as in `at the peak`.
    pub fn of(detail: &Detail, when: &str, by: By) -> Option<Self> {
        let flames = Some(flames(detail, by)).filter(|flames| !flames.is_empty())?;
        let flames = if by == By::Stack { without_wrappers(flames) } else { flames };
        let whole = live(detail).max(flames.iter().filter(|it| it.depth == 0).map(|it| it.bytes).sum());
        let part = |bytes: Bytes| bytes.0 as f64 / whole.0.max(1) as f64;
        let label = "model and workspace".into();
        let mut cells =
            vec![Cell { level: 0, start: 0.0, share: 1.0, model: None, label, size: whole, more: Vec::new() }];
        // Where the next cell of each level starts, up to the level after the last cell.
        let mut starts = vec![Bytes::ZERO];
        for flame in flames.iter().take(MOST_CELLS) {
            starts.truncate(flame.depth + 1);
            let start = starts.pop().unwrap_or_default();
            starts.extend([start + flame.bytes, start]);
            cells.push(Cell {
                level: starts.len() - 1,
                start: part(start),
                share: part(flame.bytes),
                ..Cell::of(flame)
            });
        }
        let title = format!("By {} {when}", if by == By::Module { "module" } else { "stack" });
        Some(Self { title, levels: cells.iter().map(|cell| cell.level + 1).max().unwrap_or(0), cells })
    }
}

/// Leaves out the frames inside a line that only pass nearly all of their bytes on to one other.
fn without_wrappers(flames: Vec<Flame>) -> Vec<Flame> {
    // For each frame above the present one: whether it was left out.
    let (mut above, mut kept) = (Vec::new(), Vec::new());
    let mut flames = flames.into_iter().peekable();
    while let Some(flame) = flames.next() {
        above.truncate(flame.depth);
        let is_wrapper = flame.depth > 0
            && flames.peek().is_some_and(|it| it.depth > flame.depth && it.bytes.0 >= flame.bytes.0 / 50 * 49);
        let depth = above.iter().filter(|&&is_left_out: &&bool| !is_left_out).count();
        above.push(is_wrapper);
        kept.extend((!is_wrapper).then_some(Flame { depth, ..flame }));
    }
    kept
}

impl Cell {
    fn of(flame: &Flame) -> Self {
        let roles = flame.roles.into_iter().flat_map(|roles| ROLES.into_iter().zip(roles));
        let roles = roles.filter(|(_, size)| *size > Bytes::ZERO).map(|(role, size)| format!("{role} {size}"));
        let aside = (!flame.aside.is_empty()).then(|| shorten(&flame.aside, LONGEST_TEXT));
        let parts = flame.label.strip_suffix(')').and_then(|it| it.split_once(" (")).filter(|_| flame.roles.is_none());
        let place_first = parts.map(|(function, place)| format!("{place} {function}"));
        let percent = |bytes: Bytes| (bytes.0 as f64 * 100.0 / flame.bytes.0.max(1) as f64).round() as u64;
        Self {
            level: 0,
            start: 0.0,
            share: 0.0,
            model: flame.roles.map(|[.., activations]| percent(flame.bytes - activations)),
            // A place tells frames apart where their functions' names do not.
            label: shorten(&place_first.unwrap_or_else(|| flame.label.clone()), LONGEST_TEXT),
            size: flame.bytes,
            more: aside.into_iter().chain(roles).collect(),
        }
    }
}
