//! Lays out a flame graph that hangs from its root.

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
    pub rows: usize,
    /// The first is the whole.
    pub cells: Vec<Cell>,
}

pub struct Cell {
    pub row: usize,
    /// As parts of the whole width.
    pub left: f64,
    pub width: f64,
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
        let whole = live(detail).max(flames.iter().filter(|it| it.depth == 0).map(|it| it.bytes).sum());
        let part = |bytes: Bytes| bytes.0 as f64 / whole.0.max(1) as f64;
        let label = "model and workspace".into();
        let mut cells = vec![Cell { row: 0, left: 0.0, width: 1.0, model: None, label, size: whole, more: Vec::new() }];
        // Where the next cell of each row starts, down to the row below the last cell.
        let mut starts = vec![Bytes::ZERO];
        for flame in flames.iter().take(MOST_CELLS) {
            starts.truncate(flame.depth + 1);
            let start = starts.pop().unwrap_or_default();
            starts.extend([start + flame.bytes, start]);
            cells.push(Cell { row: starts.len() - 1, left: part(start), width: part(flame.bytes), ..Cell::of(flame) });
        }
        let title = format!("By {} {when}", if by == By::Module { "module" } else { "stack" });
        Some(Self { title, rows: cells.iter().map(|cell| cell.row + 1).max().unwrap_or(0), cells })
    }
}

impl Cell {
    fn of(flame: &Flame) -> Self {
        let roles = flame.roles.into_iter().flat_map(|roles| ROLES.into_iter().zip(roles));
        let roles = roles.filter(|(_, size)| *size > Bytes::ZERO).map(|(role, size)| format!("{role} {size}"));
        let aside = (!flame.aside.is_empty()).then(|| shorten(&flame.aside, LONGEST_TEXT));
        let percent = |bytes: Bytes| (bytes.0 as f64 * 100.0 / flame.bytes.0.max(1) as f64).round() as u64;
        Self {
            row: 0,
            left: 0.0,
            width: 0.0,
            model: flame.roles.map(|[.., activations]| percent(flame.bytes - activations)),
            label: shorten(&flame.label, LONGEST_TEXT),
            size: flame.bytes,
            more: aside.into_iter().chain(roles).collect(),
        }
    }
}
