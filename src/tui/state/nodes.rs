//! The screen over many nodes or tasks: which process of which is selected, and whether its own screen is open.

use crossterm::event::KeyEvent;

use super::{Page, State};
use crate::{
    findings::cluster::{Address, Cluster},
    model::record::ProcessId,
    tui::keys::{Action, Landmark, Way, action_for},
};

#[derive(Default)]
pub struct Nodes {
    pub source: usize,
    /// `None` on a node that has no process.
    pub process: Option<ProcessId>,
    /// Until the user moves, the selection follows whatever needs attention most.
    is_chosen: bool,
    /// The selected node's own screen is shown.
    pub is_open: bool,
    /// The table of ranks stands in place of the list of nodes.
    pub shows_ranks: bool,
    pub scroll: i32,
}

/// One node. In a replay it has the outlines of several tasks.
pub struct NodeRow {
    pub sources: Vec<usize>,
    pub members: Vec<Address>,
}

pub fn rows(cluster: &Cluster) -> Vec<NodeRow> {
    let (mut rows, mut places) = (Vec::<NodeRow>::new(), rustc_hash::FxHashMap::default());
    for (source, outline) in cluster.outlines.iter().enumerate() {
        // A file that could not be read is of no node.
        let place = *places.entry((&outline.node, outline.node.is_empty().then_some(source))).or_insert(rows.len());
        if place == rows.len() {
            rows.push(NodeRow { sources: Vec::new(), members: Vec::new() });
        }
        rows[place].sources.push(source);
        rows[place].members.extend(outline.members.iter().map(|member| (source, member.rank.id)));
    }
    rows
}

impl Nodes {
    pub fn address(&self) -> Option<Address> {
        Some((self.source, self.process?))
    }

    /// Brings the selection up to date with the cluster. It stays on its node, whatever becomes of that.
    pub fn settle(&mut self, cluster: &Cluster) {
        if let Some(address) = cluster.leads.first().map(|it| it.members[0]).filter(|_| !self.is_chosen) {
            self.select(cluster, address);
        } else if let Some(address) = cluster.focus().filter(|_| !self.is_chosen && self.process.is_none()) {
            self.select(cluster, address);
        } else if !self.is_open {
            self.select(cluster, (self.source, self.process.unwrap_or_default()));
        }
    }

    fn select(&mut self, cluster: &Cluster, address: Address) {
        (self.source, self.process) = (address.0, cluster.member(address).map(|member| member.rank.id));
    }

    /// Returns false for a key that is for the selected node's own screen.
    pub fn press(&mut self, key: KeyEvent, cluster: &Cluster, inner: &State) -> bool {
        let action = action_for(key);
        self.is_chosen = true;
        if self.is_open {
            let is_at_top = inner.page == Page::Charts && inner.prompt.is_none() && inner.pin.is_none();
            self.is_open = !(action == Some(Action::Back) && is_at_top && inner.selection.filter.is_empty());
            return !self.is_open;
        }
        match action {
            Some(Action::Move(rows)) if self.shows_ranks => {
                self.scroll = (self.scroll + rows).clamp(0, inner.drawn.last_scroll);
            }
            Some(Action::Move(rows)) => self.step(cluster, rows, 0),
            Some(Action::Scrub(columns)) => self.step(cluster, 0, columns),
            Some(Action::Jump(Landmark::Finding, way)) => self.go_to_lead(cluster, way),
            Some(Action::Ranks) => (self.shows_ranks, self.scroll) = (!self.shows_ranks, 0),
            Some(Action::Back) => self.shows_ranks = false,
            Some(Action::Quit | Action::Interrupt | Action::Suspend | Action::Repaint) => return false,
            Some(Action::Help) => {
                self.is_open = true;
                return false;
            }
            // Any other key opens the node, unless it has a problem and no process: its history is then stale. With no
            // process selected the key goes no further, so that it cannot act on one that the user has not chosen.
            Some(action)
                if self.process.is_some()
                    || cluster.outlines.get(self.source).is_some_and(|it| it.problem.is_none()) =>
            {
                self.is_open = true;
                return action == Action::Open || self.process.is_none();
            }
            _ => {}
        }
        true
    }

    fn step(&mut self, cluster: &Cluster, down: i32, right: i32) {
        let rows = rows(cluster);
        let Some(row) = rows.iter().position(|row| row.sources.contains(&self.source)) else { return };
        let column = rows[row].members.iter().position(|&it| Some(it) == self.address()).unwrap_or(0);
        let row = &rows[row.saturating_add_signed(down as isize).min(rows.len() - 1)];
        let member = row.members.get(column.saturating_add_signed(right as isize)).or(row.members.last());
        (self.source, self.process) = member.map_or((row.sources[0], None), |&(source, id)| (source, Some(id)));
    }

    fn go_to_lead(&mut self, cluster: &Cluster, way: Way) {
        let first = |address: Address| Some((address.0, cluster.member(address)?.rank.id));
        let mut all: Vec<_> = cluster.leads.iter().filter_map(|it| first(it.members[0])).collect();
        all.sort_unstable();
        let found = match way {
            Way::Next => all.iter().find(|&&it| Some(it) > self.address()).or(all.first()),
            Way::Previous => all.iter().rfind(|&&it| Some(it) < self.address()).or(all.last()),
        };
        if let Some(&address) = found {
            self.select(cluster, address);
        }
    }
}
