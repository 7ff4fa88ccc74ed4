//! A job of many tasks, or one reading of many nodes, as text.

mod json;

use std::collections::BTreeSet;

pub use self::json::{JsonPart, cluster_json};
use super::{
    layout::{Page, Table, shorten},
    text::{write_finding, write_in_depth, write_notices, write_troubles},
    words::{self, count, or_absent},
};
use crate::{
    findings::{
        Kind,
        cluster::{Cluster, Group, SharedLead},
    },
    history::History,
};

const MOST_GROUPS: usize = 16;
const MOST_LEADS: usize = 6;

/// What a report says of the whole job, before it goes into one task.
pub struct Overview<'a> {
    pub cluster: &'a Cluster,
    /// Sentences on the files that are missing or incomplete.
    pub gaps: Vec<String>,
}

impl Overview<'_> {
    /// `8 ranks on 2 nodes, 2027-01-02 10:00:00 UTC, 10m 00s long`
    pub(super) fn circumstances(&self) -> String {
        let read = || self.cluster.outlines.iter().filter(|it| !it.members.is_empty());
        let nodes: BTreeSet<_> = read().map(|it| &it.node).collect();
        let started = read().map(|it| it.origin.started).filter(|started| started.0 > 0).min();
        format!(
            "{} on {}{}, {} long",
            count(self.cluster.ranks().count(), "rank", "ranks"),
            count(nodes.len(), "node", "nodes"),
            started.map(|it| words::utc(it, ", %Y-%m-%d %H:%M:%S UTC")).unwrap_or_default(),
            read().map(|it| it.length).max().unwrap_or_default()
        )
    }

    /// With a sentence on the rows that were left out, if any were.
    pub(super) fn table(&self, most: usize) -> (Table, Option<String>) {
        let (mut table, groups) = (Table::new(&Group::HEADINGS), self.cluster.groups());
        for group in groups.iter().take(most) {
            table.add(group.cells(self.cluster));
        }
        let rest: usize = groups.iter().skip(most).map(|group| group.members.len()).sum();
        (table, (rest > 0).then(|| format!("({}; --json has them all)", count(rest, "lighter rank", "lighter ranks"))))
    }

    /// Failures are left out where `shown`, the history that is explained in depth, has the first.
    pub(super) fn leads(&self, shown: &History) -> impl Iterator<Item = &SharedLead> {
        let first = self.cluster.failures().first().map(|&(source, _)| &self.cluster.outlines[source].origin);
        let is_told = first == Some(&shown.origin);
        self.cluster.leads.iter().skip_while(move |it| is_told && it.lead.finding.kind == Kind::FailedAllocation)
    }

    /// `history` is that of the task to explain in depth, and `pids` are the processes in it.
    pub fn text(&self, history: &History, pids: &[u32]) -> String {
        let mut page = Page::default();
        page.hanging(0, 2, &format!("vramscope report: {}", shorten(&words::title(history), 400)));
        page.hanging(0, 2, &self.circumstances());
        page.gap();
        page.paragraph(0, &self.cluster.headline().join(" "));
        self.gaps.iter().for_each(|gap| page.hanging(0, 2, gap));
        write_troubles(&mut page, history);
        write_leads(&mut page, self.cluster, &self.leads(history).collect::<Vec<_>>());
        page.heading("Ranks");
        let (table, rest) = self.table(MOST_GROUPS);
        page.table(0, &table);
        rest.inspect(|rest| page.line(rest));
        page.paragraph(0, "Each row has its heaviest rank's peaks. `vramscope report FOLDER:rank2` explains any one.");
        write_in_depth(&mut page, history, pids);
        write_notices(&mut page, history);
        page.finish()
    }
}

fn write_leads(page: &mut Page, cluster: &Cluster, leads: &[&SharedLead]) {
    if !leads.is_empty() {
        page.heading("What needs attention");
    }
    for SharedLead { lead, members } in leads.iter().take(MOST_LEADS) {
        let others = (members.len() > 1).then(|| format!(", and the same in {}", cluster.who(&members[1..])));
        page.hanging(0, 2, &format!("{}{}", cluster.who(&members[..1]), others.unwrap_or_default()));
        write_finding(page, &lead.finding, &lead.quotes);
    }
    if leads.len() > MOST_LEADS {
        page.line(&format!("({} more; --json has them all)", leads.len() - MOST_LEADS));
    }
}

pub fn nodes_text(cluster: &Cluster) -> String {
    let mut page = Page::default();
    page.line(&format!("vramscope on {}", count(cluster.outlines.len(), "node", "nodes")));
    let mut gpus = Table::new(&["<node", "GPU", "<name", "used", "total", "busy"]);
    let mut processes = Table::new(&["<node", "PID", "rank", "GPU", "GPU memory", "host", "<command"]);
    for outline in &cluster.outlines {
        let node = || outline.node.clone();
        outline.problem.iter().for_each(|problem| page.hanging(0, 2, &format!("{}: {problem}", node())));
        for (device, load) in &outline.gpus {
            let (name, busy) =
                (device.problem.as_ref().unwrap_or(&device.name), load.busy.map(|busy| format!("{busy}%")));
            let figures = [or_absent(load.used), or_absent(device.total), busy.unwrap_or_else(|| or_absent(None))];
            gpus.add([node(), device.index.to_string(), name.clone()].into_iter().chain(figures));
        }
        for member in &outline.members {
            let (rank, or_none) = (&member.rank, |it: Option<u32>| it.map_or("-".into(), |it| it.to_string()));
            let held = |on_host| {
                rank.demand(on_host).map_or("-".into(), |it| it.usage.detail.sample.bands.total().to_string())
            };
            let gpu = rank.demand(false).and_then(|it| super::json::device_of(it.memory));
            let command = words::brief(&member.command);
            processes.add([
                node(),
                rank.pid.to_string(),
                or_none(rank.number),
                or_none(gpu),
                held(false),
                held(true),
                command,
            ]);
        }
    }
    for table in [gpus, processes] {
        page.gap();
        page.table(0, &table);
    }
    write_leads(&mut page, cluster, &cluster.leads.iter().collect::<Vec<_>>());
    page.finish()
}
