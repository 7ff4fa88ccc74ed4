//! The page of modules: which moment it is about, and which branches are open.

use std::collections::BTreeMap;

use super::View;
use crate::{
    history::module_tree::{ModuleTree, Row},
    model::record::{Detail, Memory, Series},
};

/// In the order in which the page prefers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Failure,
    Peak,
    Cursor,
}

const MOMENTS: [When; 3] = [When::Failure, When::Peak, When::Cursor];

/// What the user has chosen on the page.
#[derive(Default)]
pub struct ModuleChoices {
    pub when: Option<When>,
    /// By name. Any other branch is open if it is on the heaviest way down.
    pub is_open: BTreeMap<String, bool>,
}

pub struct Modules<'a> {
    pub when: When,
    /// By `When`.
    pub details: [Option<&'a Detail>; 3],
    /// Its sides are by `When` too, so that the rows keep their places from one moment to another.
    pub tree: ModuleTree<3>,
    choices: &'a ModuleChoices,
}

impl<'a> Modules<'a> {
    fn details(view: &'a View) -> Option<[Option<&'a Detail>; 3]> {
        let series = Series { process: view.process()?.0, memory: Memory::Gpu(view.device()?) };
        let mut failures = view.history.failures.iter().filter(|it| it.retried.is_none());
        let failure = failures.rfind(|it| it.process == series.process && it.failure.memory == series.memory);
        let track = view.history.track(series)?;
        Some([
            failure.and_then(|refusal| Some(&*refusal.scene.get(&series)?.detail)),
            track.now().peak_in_use().and_then(|peak| peak.latest_detail.as_deref()),
            view.detail(series),
        ])
    }

    /// `None` if no module of the selected process is known.
    pub fn of(view: &'a View) -> Option<Self> {
        let details = Self::details(view)?;
        let has_modules = |when: &When| details[*when as usize].is_some_and(|it| it.modules.is_some());
        let choices = &view.state.modules;
        let when =
            choices.when.filter(|&when| details[when as usize].is_some()).or(MOMENTS.into_iter().find(has_modules))?;
        let tree = ModuleTree::of(details);
        (!tree.roots.is_empty()).then_some(Self { when, details, tree, choices })
    }

    pub fn moments(&self) -> impl Iterator<Item = When> {
        MOMENTS.into_iter().filter(|&when| self.details[when as usize].is_some())
    }

    pub fn next_moment(&self) -> Option<When> {
        self.moments().find(|&when| when as usize > self.when as usize).or(self.moments().next())
    }

    pub fn is_open(&self, name: &str) -> bool {
        self.choices.is_open.get(name).copied().unwrap_or_else(|| self.tree.heaviest().any(|it| it.name == name))
    }

    pub fn rows(&self) -> Vec<Row<'_, 3>> {
        self.tree.rows(|branch| self.is_open(&branch.name))
    }
}
