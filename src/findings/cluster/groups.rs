//! The table of a job's ranks, with like ranks in one row.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::{Address, Cluster, Member, job_of};
use crate::{
    findings::{Kind, imbalance::is_clearly_more},
    history::change::Shift,
    model::units::Bytes,
};

/// Ranks of one job that ended alike, need the same attention, and peaked within a little of each other.
pub struct Group<'a> {
    /// The heaviest first.
    pub members: Vec<(usize, &'a Member)>,
    /// How they ended, unless that was well, and what needs attention in them.
    pub remarks: Vec<String>,
}

impl Cluster {
    /// Those that ran out of memory first, and then the heaviest.
    pub fn groups(&self) -> Vec<Group<'_>> {
        let mut kinds = BTreeMap::<Address, BTreeSet<Kind>>::new();
        for (shared, &address) in self.leads.iter().flat_map(|it| it.members.iter().map(move |address| (it, address))) {
            let Some(member) = self.member(address) else { continue };
            kinds.entry((address.0, member.rank.id)).or_default().insert(shared.lead.finding.kind);
        }
        let mut ranks: Vec<_> = self.ranks().collect();
        ranks.sort_by_key(|(_, it)| Reverse((it.rank.in_use(false), it.rank.in_use(true))));
        let mut groups: Vec<Group> = Vec::new();
        for (source, member) in ranks {
            let kinds = kinds.get(&(source, member.rank.id)).into_iter().flatten();
            let kinds = kinds.map(|&kind| kind.label().into());
            let status = member.rank.exit.and_then(|exit| exit.status).filter(|&status| status != 0);
            let is_partial = self.outlines[source].problem.is_some().then(|| "incomplete".into());
            let remarks: Vec<_> = kinds.chain(status.map(|it| format!("status {it}"))).chain(is_partial).collect();
            let is_alike = |group: &&mut Group| {
                let (first_source, first) = group.members[0];
                let is_near = |on_host| match (first.rank.in_use(on_host), member.rank.in_use(on_host)) {
                    (Some(one), Some(other)) => !is_clearly_more(one.max(other), one.min(other), on_host),
                    (one, other) => one == other,
                };
                is_near(false)
                    && is_near(true)
                    && group.remarks == remarks
                    && job_of(first_source, first) == job_of(source, member)
            };
            match groups.iter_mut().find(is_alike) {
                Some(group) => group.members.push((source, member)),
                None => groups.push(Group { members: vec![(source, member)], remarks }),
            }
        }
        groups.sort_by_key(|group| !group.remarks.iter().any(|remark| remark == Kind::FailedAllocation.label()));
        groups
    }
}

impl Group<'_> {
    /// One that starts with `<` is of text. Sizes are peaks in use, but for `total`, which is the GPU's peak.
    pub const HEADINGS: [&'static str; 7] = ["<ranks", "<node", "GPU in use", "to median", "total", "host", "<"];

    /// The figures are those of its heaviest.
    pub fn cells(&self, cluster: &Cluster) -> [String; 7] {
        let (source, first) = self.members[0];
        let numbers: Option<Vec<_>> = self.members.iter().map(|(_, it)| it.rank.number).collect();
        let others = Some(self.members.len() - 1).filter(|&it| it > 0).map(|it| format!(" +{it}")).unwrap_or_default();
        let nodes: BTreeSet<_> = self.members.iter().map(|(source, _)| &cluster.outlines[*source].node).collect();
        let node =
            if nodes.len() == 1 { cluster.outlines[source].node.clone() } else { format!("{} nodes", nodes.len()) };
        let in_use = |on_host| match first.rank.demand(on_host) {
            Some(demand) if demand.bytes().is_some() => demand.usage.in_use.to_string(),
            Some(_) => "n/a".into(),
            None => "-".into(),
        };
        let median = cluster.medians_of(source, first).and_then(|medians| medians[0].as_ref()?.in_use(false));
        let shift = median.zip(first.rank.in_use(false)).map(|(before, after)| Shift { before, after });
        [
            numbers.map_or_else(|| format!("{}{others}", first.rank.name), short_ranges),
            node,
            in_use(false),
            shift.filter(|it| it.size() >= Bytes::mib(1)).map(Shift::signed).unwrap_or_default(),
            first.rank.demand(false).map_or("-".into(), |it| it.usage.peak.bands.total().to_string()),
            in_use(true),
            self.remarks.join(", "),
        ]
    }
}

/// `0-3, 8, 10-11`, for a sentence.
pub fn ranges(numbers: Vec<u32>) -> String {
    first_ranges(numbers, 6)
}

/// The same for a table's cell.
pub fn short_ranges(numbers: Vec<u32>) -> String {
    first_ranges(numbers, 3)
}

/// A longer list than `most` ends with how many numbers are left out.
fn first_ranges(mut numbers: Vec<u32>, most: usize) -> String {
    numbers.sort_unstable();
    numbers.dedup();
    let runs: Vec<_> = numbers.chunk_by(|one, next| one + 1 == *next).collect();
    let (named, rest) = runs.split_at(if runs.len() > most { most - 1 } else { runs.len() });
    let named = named.iter().map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let named = named.collect::<Vec<_>>().join(", ");
    if rest.is_empty() { named } else { format!("{named} +{}", rest.concat().len()) }
}
