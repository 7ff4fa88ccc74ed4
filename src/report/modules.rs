//! Modules in a report.

use super::{layout::Table, view::ProcessView, words::or_absent};
use crate::{
    history::module_tree::{Branch, ModuleTree, ROLES},
    model::{record::Memory, units::Bytes},
};

/// The largest modules, as a tree.
pub struct Modules {
    pub title: String,
    pub table: Table,
    pub about_compiled: Option<String>,
}

/// `None` if no module is known.
pub fn modules(view: &ProcessView, memory: Memory, most: usize) -> Option<Modules> {
    let (detail, when) = view.fullest(memory)?;
    let tree = Some(ModuleTree::of([Some(detail)])).filter(|tree| !tree.roots.is_empty())?;
    let mut table = Table::new(&[&["<module"][..], &ROLES, &["total"]].concat());
    for (depth, branch) in tree.top(most, Branch::size) {
        let roles = branch.sides[0].and_then(|held| held.roles);
        let cell = |size: Bytes| if size == Bytes::ZERO { "0".into() } else { size.to_string() };
        let cells = roles.map_or_else(<[String; 4]>::default, |roles| roles.map(cell));
        table.add([branch.label.clone()].into_iter().chain(cells).chain([or_absent(branch.sizes()[0])])).depth = depth;
    }
    Some(Modules {
        title: format!("By module {when}, each with its children"),
        table,
        about_compiled: tree.about_compiled(),
    })
}
