//! Says why memory is held and how to get it back. Each rule is a pure function of the history.

mod answer;
mod builder;
mod cause;
pub mod cluster;
mod copy_on_write;
mod digest;
mod driver;
mod engines;
mod failure;
mod finding;
mod fit;
#[cfg(test)]
mod fixture;
mod growth;
mod holders;
mod host;
mod imbalance;
mod input;
mod kept;
mod killed;
mod libraries;
mod pool;
mod referenced;
mod remedy;
mod reuse;
pub mod steps;
pub mod unattributed;
mod waste;

use std::cmp::Reverse;

use self::input::{Claim, RuleInput};
pub use self::{
    answer::{Lead, answer},
    digest::{Digest, about_model},
    failure::Account,
    finding::{Finding, Kind, Level},
    fit::{Fit, Limit},
    growth::wants_inspection,
    holders::{Holder, Holders},
    imbalance::is_clearly_more,
};
use crate::{
    history::{History, Scene, ranks::fullest},
    model::{
        record::{Memory, ProcessId, Series},
        units::{Bytes, Time},
    },
};

type Rule = fn(&RuleInput) -> Option<Claim>;

/// Each rule, for a GPU and for the host. That for a refused request is not here, since a process that
/// holds no memory can be refused too.
const RULES: &[(Kind, Option<Rule>, Option<Rule>)] = &[
    (Kind::Context, Some(driver::context), None),
    (Kind::LibraryState, Some(libraries::library_state), None),
    (Kind::StackReservation, Some(driver::stack_reservation), None),
    (Kind::EagerLoading, Some(driver::eager_loading), Some(driver::eager_loading)),
    (Kind::AllocatorCache, Some(pool::allocator_cache), None),
    (Kind::Fragmentation, Some(pool::fragmentation), None),
    (Kind::CublasWorkspace, Some(pool::cublas_workspace), None),
    (Kind::PreallocatedPool, Some(pool::preallocated_pool), None),
    (Kind::PrivatePool, Some(kept::private_pool), None),
    (Kind::AutocastCopies, Some(kept::autocast_copies), None),
    (Kind::AlgorithmSearch, Some(kept::algorithm_search), None),
    (Kind::KvCache, Some(engines::kv_cache), None),
    (Kind::Builder, Some(builder::on_gpu), Some(builder::on_host)),
    (Kind::StillReferenced, Some(referenced::still_referenced), Some(referenced::still_referenced)),
    (Kind::HostHolder, None, Some(referenced::host_holder)),
    (Kind::Growth, Some(growth::growth), Some(growth::growth)),
    (Kind::FailedAllocation, None, Some(killed::killed)),
    (Kind::SharedMemory, None, Some(host::shared_memory)),
    (Kind::PinnedCache, None, Some(host::pinned_cache)),
    (Kind::MallocRetained, None, Some(host::malloc_retained)),
    (Kind::MappedWeights, None, Some(host::mapped_weights)),
    (Kind::CopyOnWrite, None, Some(copy_on_write::copy_on_write)),
    (Kind::IdleContext, Some(waste::idle_context), None),
    (Kind::OrphanHolder, Some(waste::orphan_holder), Some(waste::orphan_holder)),
    (Kind::Imbalance, Some(imbalance::imbalance), Some(imbalance::imbalance)),
];

/// The findings of one process in `scene`, which is the moment `at`: alarms first, then largest first.
///
/// A kind gives at most one for all its GPUs, and one for the host. Nothing after `at` counts.
pub fn of(history: &History, scene: &Scene, process: ProcessId, at: Time) -> Vec<Finding> {
    let Some(life) = history.processes.get(&process) else { return Vec::new() };
    let own = scene.range(Series { process, memory: Memory::Gpu(0) }..=Series { process, memory: Memory::Host });
    let cases: Vec<_> = own.map(|(&series, usage)| RuleInput { history, scene, life, series, usage, at }).collect();
    let (gpus, host) = cases.split_at(cases.partition_point(|input| input.series.memory != Memory::Host));
    let apply = |kind, rule: Option<Rule>, cases: &[RuleInput]| {
        gather(kind, cases.iter().filter_map(|input| Some((input.series.memory, rule?(input)?))).collect())
    };
    let held =
        RULES.iter().flat_map(|&(kind, on_gpu, on_host)| [apply(kind, on_gpu, gpus), apply(kind, on_host, host)]);
    let mut findings: Vec<_> = held.chain([failure::failed_allocation(history, process, at)]).flatten().collect();
    findings.sort_by_key(|finding| Reverse((finding.level, finding.bytes)));
    findings
}

/// Only why a rank needs more than the others, in either memory.
pub fn imbalances(history: &History, scene: &Scene, process: ProcessId, at: Time) -> Vec<Finding> {
    let in_memory = |on_host| {
        let ((memory, usage), life) = (fullest(scene, process, on_host)?, history.processes.get(&process)?);
        let input = RuleInput { history, scene, life, series: Series { process, memory }, usage, at };
        gather(Kind::Imbalance, vec![(memory, imbalance::imbalance(&input)?)])
    };
    [false, true].into_iter().filter_map(in_memory).collect()
}

/// One finding from the claims on several GPUs: the words of the largest, and the bytes of all.
fn gather(kind: Kind, claims: Vec<(Memory, Claim)>) -> Option<Finding> {
    let (count, bytes) = (claims.len(), claims.iter().map(|(_, claim)| claim.bytes).sum::<Bytes>());
    let estimated = claims.iter().any(|(_, claim)| claim.estimated);
    let needs_attention = kind.level() == Level::Alarm || claims.iter().any(|(_, claim)| claim.needs_attention);
    let (memory, Claim { mut text, remedy, .. }) = claims.into_iter().rev().max_by_key(|(_, claim)| claim.bytes)?;
    if let (Memory::Gpu(index), 2..) = (memory, count) {
        text = format!("On GPU {index}, {text} Over {count} GPUs: {}.", input::figure(bytes, estimated));
    }
    Some(Finding { kind, level: kind.level(), memory, bytes, estimated, needs_attention, text, remedy })
}

#[cfg(test)]
mod tests {
    use super::{fixture::*, *};
    use crate::model::{bands::Band, record::Process};

    #[test]
    fn alarms_come_first_and_a_kind_sums_over_gpus() {
        let mut job = Job::of(Process { orphan: true, ..Process::default() });
        job.set(0.0, Memory::Gpu(0), &[(Band::Context, 500), (Band::Libraries, 100)], |_| {});
        job.set(0.0, Memory::Gpu(1), &[(Band::Context, 600), (Band::Libraries, 100)], |_| {});
        let found = job.findings(1.0);
        let ranked: Vec<_> = found.iter().map(|finding| (finding.kind, finding.bytes.0 >> 20)).collect();
        assert_eq!(ranked, [(Kind::OrphanHolder, 1300), (Kind::Context, 1100), (Kind::LibraryState, 200)]);
        assert_eq!(found[1].memory, Memory::Gpu(1));
        assert!(found[1].text.starts_with("On GPU 1, 600 MiB") && found[1].text.ends_with("Over 2 GPUs: 1.1 GiB."));
    }

    #[test]
    fn a_sum_over_gpus_is_an_estimate_only_if_a_part_is_whatever_the_text_has_in_it() {
        let sum = |estimated| {
            let claim =
                |gpu| (Memory::Gpu(gpu), Claim::new(Bytes::gib(1), "from ~/a.py".into(), "").estimated_if(estimated));
            gather(Kind::Context, vec![claim(0), claim(1)]).unwrap().text
        };
        assert!(sum(false).ends_with(": 2.0 GiB.") && sum(true).ends_with(": ~2.0 GiB."));
    }
}
