//! Many tasks or nodes taken together: which rank failed first, which is the heaviest, and which are alike.

mod groups;
mod outline;

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

pub use self::{
    groups::{Group, ranges, short_ranges},
    outline::{Member, Outline},
};
use super::{Finding, Kind, Lead, Level, answer, imbalance};
use crate::{
    history::ranks::{self, JobKey, Medians},
    model::record::{Detail, Memory, ProcessId},
};

/// An outline's place in the cluster, and a process in it.
pub type Address = (usize, ProcessId);

#[derive(Default)]
pub struct Cluster {
    pub outlines: Vec<Arc<Outline>>,
    /// The first failure; then other alarms; then the rest, the largest first.
    pub leads: Vec<SharedLead>,
    medians: BTreeMap<(JobKey, usize), Arc<Medians>>,
}

/// One thing that needs attention, in the words of the process that failed first or has most of it.
pub struct SharedLead {
    pub lead: Lead,
    /// The members that have it. The first is the one that the words are about.
    pub members: Vec<Address>,
}

impl Cluster {
    pub fn of(outlines: Vec<Arc<Outline>>) -> Self {
        let mut cluster = Self { outlines, ..Self::default() };
        let mut jobs = BTreeMap::<_, Vec<_>>::new();
        for (source, member) in cluster.members() {
            if let Some(job) = job_of(source, member) {
                jobs.entry(job).or_default().push(&member.rank);
            }
        }
        let medians = jobs.into_iter().map(|(job, all)| {
            let median = |on_host| ranks::median(all.iter().filter_map(|&it| Some((it.in_use(on_host)?, it)))).cloned();
            (job, Arc::new([false, true].map(median)))
        });
        cluster.medians = medians.collect();
        cluster.leads = cluster.find_leads();
        cluster
    }

    /// Each with the place of its outline.
    pub fn members(&self) -> impl Iterator<Item = (usize, &Member)> {
        self.outlines.iter().enumerate().flat_map(|(source, it)| it.members.iter().map(move |member| (source, member)))
    }

    pub fn ranks(&self) -> impl Iterator<Item = (usize, &Member)> {
        self.members().filter(|(_, member)| member.job.is_some())
    }

    pub fn member(&self, (source, id): Address) -> Option<&Member> {
        self.outlines.get(source)?.member_of(id)
    }

    pub fn medians_of(&self, source: usize, member: &Member) -> Option<&Arc<Medians>> {
        self.medians.get(&job_of(source, member)?)
    }

    /// For `History::medians`.
    pub fn medians_in(&self, source: usize) -> impl Iterator<Item = (ProcessId, Arc<Medians>)> {
        let members = self.outlines.get(source).into_iter().flat_map(|outline| &outline.members);
        members.filter_map(move |member| Some((member.rank.id, Arc::clone(self.medians_of(source, member)?))))
    }

    /// `rank 2 on gpu-07`, or `ranks 0-3, 8` for several.
    pub fn who(&self, addresses: &[Address]) -> String {
        let members: Vec<_> = addresses.iter().filter_map(|&it| self.member(it)).collect();
        let numbers: Option<Vec<_>> = members.iter().map(|member| member.rank.number).collect();
        match (&members[..], numbers) {
            ([only], _) if self.outlines[addresses[0].0].node.is_empty() => only.rank.name.clone(),
            ([only], _) => format!("{} on {}", only.rank.name, self.outlines[addresses[0].0].node),
            (_, Some(numbers)) => format!("ranks {}", ranges(numbers)),
            _ => format!("{} processes", members.len()),
        }
    }

    /// The processes that ran out of memory. Clocks differ, so they decide only within one step, or between two marks.
    pub fn failures(&self) -> Vec<Address> {
        let mut failed: Vec<_> =
            self.outlines.iter().enumerate().filter_map(|(at, it)| Some((at, it.failure?))).collect();
        failed.sort_by_key(|(_, failure)| (failure.progress.steps, failure.progress.marks, failure.time));
        failed.into_iter().map(|(source, failure)| (source, failure.process)).collect()
    }

    /// The rank that failed first, or else the one that needs attention most, or else the heaviest.
    pub fn focus(&self) -> Option<Address> {
        let heaviest = || {
            let weight =
                |(_, it): &(usize, &Member)| (it.rank.in_use(false), it.rank.in_use(true), Reverse(it.rank.number));
            self.members().max_by_key(weight).map(|(source, member)| (source, member.rank.id))
        };
        self.leads.first().map(|it| it.members[0]).or_else(heaviest)
    }

    /// The first thing to say: who ran out of memory or who is the heaviest, against the median.
    pub fn headline(&self) -> Vec<String> {
        let (failures, mut sentences) = (self.failures(), Vec::new());
        let on_host = self.ranks().all(|(_, member)| member.rank.in_use(false).is_none());
        let heaviest = self.ranks().max_by_key(|(_, it)| (it.rank.in_use(on_host), Reverse(it.rank.number)));
        let subject = failures.first().copied().or(heaviest.map(|(source, member)| (source, member.rank.id)));
        let Some((address, member)) = subject.and_then(|it| Some((it, self.member(it)?))) else { return sentences };
        let who = imbalance::capitalised(&self.who(&[address]));
        let outline = &self.outlines[address.0];
        let failed =
            outline.leads.iter().find(|it| it.process == address.1 && it.finding.kind == Kind::FailedAllocation);
        let on_host = failed.map_or(on_host, |lead| lead.finding.memory == Memory::Host);
        if let Some(failure) = outline.failure {
            let step =
                Some(failure.progress.steps).filter(|&steps| steps > 0).map(|steps| format!(", in step {}", steps + 1));
            let (kind, first) = (if on_host { "host" } else { "GPU" }, if failures.len() > 1 { " first" } else { "" });
            sentences.push(format!("{who} ran out of {kind} memory{first}{}.", step.unwrap_or_default()));
        }
        let median = self.medians_of(address.0, member).and_then(|it| it[usize::from(on_host)].as_ref());
        let measured = self.ranks().filter(|(_, it)| it.rank.in_use(on_host).is_some()).count();
        let sides = member.rank.demand(on_host).zip(median.and_then(|median| median.demand(on_host)));
        if let Some((own, usual)) = sides.filter(|(own, _)| own.bytes().is_some() && measured > 1) {
            let memory = if on_host { "on the host" } else { "on a GPU" };
            let (own, usual) = (&own.usage.in_use, &usual.usage.in_use);
            let figures = format!("{own} in use {memory} at its peak, against {usual} for the median rank.");
            sentences.push(match failures.first() {
                Some(_) => format!("It had {figures}"),
                None if imbalance::is_clearly_more(own.bytes(), usual.bytes(), on_host) => {
                    format!("{who} is the heaviest: {figures}")
                }
                None => format!("No rank needs clearly more than the others: the most in use {memory} is {own}."),
            });
        }
        sentences.extend(failures.get(1..).filter(|it| !it.is_empty()).map(|it| format!("Then {} did.", self.who(it))));
        sentences
    }

    fn find_leads(&self) -> Vec<SharedLead> {
        let of_outline = |(source, it): (usize, &Arc<Outline>)| {
            it.leads.iter().map(|lead| (source, lead.clone())).collect::<Vec<_>>()
        };
        let mut found: Vec<_> = self.outlines.iter().enumerate().flat_map(of_outline).collect();
        for (source, member) in self.ranks() {
            found.extend(
                [false, true]
                    .into_iter()
                    .filter_map(|on_host| Some((source, self.imbalance(source, member, on_host)?))),
            );
        }
        let failures = self.failures();
        let order = |address: Address, finding: &Finding| {
            let failed =
                (finding.kind == Kind::FailedAllocation).then(|| failures.iter().position(|it| *it == address));
            (
                failed.map_or(usize::MAX, |it| it.unwrap_or(failures.len())),
                finding.level != Level::Alarm,
                Reverse(finding.bytes),
            )
        };
        found.sort_by_cached_key(|(source, lead)| order((*source, lead.process), &lead.finding));
        let (mut shared, mut places) = (Vec::<SharedLead>::new(), BTreeMap::new());
        for (source, lead) in found {
            let member = self.member((source, lead.process));
            // Processes that are no ranks may be unrelated.
            let job = member.and_then(|it| job_of(source, it)).ok_or((source, lead.process));
            let place = *places.entry((job, answer::likeness(&lead))).or_insert(shared.len());
            let address = (source, lead.process);
            match shared.get_mut(place) {
                Some(same) => same.members.push(address),
                None => shared.push(SharedLead { lead, members: vec![address] }),
            }
        }
        shared
    }

    fn imbalance(&self, source: usize, member: &Member, on_host: bool) -> Option<Lead> {
        let (own, median) = (&member.rank, self.medians_of(source, member)?[usize::from(on_host)].as_ref()?);
        let claim = imbalance::compare(own, median, on_host).filter(|claim| claim.needs_attention)?;
        let demand = own.demand(on_host)?;
        let finding = super::gather(Kind::Imbalance, vec![(demand.memory, claim)])?;
        let places = demand.usage.detail.places().chain(demand.make_up().into_iter().flat_map(Detail::places));
        Some(Lead { process: own.id, quotes: answer::quotes_in(&finding.text, places), finding })
    }
}

/// A parent's PID means nothing on another node.
fn job_of(source: usize, member: &Member) -> Option<(JobKey, usize)> {
    member.job.map(|job| (job, if matches!(job, JobKey::Parent(..)) { source } else { 0 }))
}
