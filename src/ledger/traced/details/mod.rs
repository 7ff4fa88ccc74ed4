//! Turns an account, or a saved copy of one, into a detail that has owners, lines and modules by name.

mod library_calls;

use std::collections::BTreeMap;

use super::{
    account::{Account, Frozen, Gpu, Owner},
    scope::Scope,
    stacks::{Sites, by_line, largest, largest_place, module_rows},
};
use crate::{
    ledger::{builder::BreakdownBuilder, downsampler::Urgency},
    model::{
        bands::Band,
        record::{self, Build, Detail, Line, Record, Series, StackGrowth, owner},
        units::{Bytes, Time},
    },
};

/// How many of its largest blocks each line lists.
const MAX_BLOCKS: usize = 4;

pub fn of_frozen(frozen: &Frozen, time: Time, series: Series, sites: &Sites) -> Detail {
    let mut builder = BreakdownBuilder::of(frozen.total);
    frozen.tally.claim(&mut builder);
    let (mut detail, mut lines) = (builder.into_detail(time, series), by_line(sites, frozen.tally.in_use_by_site()));
    if let Some(theirs) = detail.owners.iter_mut().find(|it| it.name == owner::EXECUTION_CONTEXT) {
        let count = frozen.execution_contexts;
        theirs.name = format!("{count} {}{}", theirs.name, if count == 1 { "" } else { "s" });
    }
    cut_to_fit(&mut lines, detail.sample.bands.model_and_workspace(), |line| &mut line.bytes);
    Detail { lines, modules: module_rows(&frozen.shares, &sites.modules), ..detail }
}

/// Cuts parts, which are sorted largest first, down to `room` bytes in all. That is needed while the total is NVML's:
/// it lags behind the events, so the bands can be smaller than their blocks.
pub fn cut_to_fit<T>(parts: &mut Vec<T>, mut room: Bytes, bytes_of: impl Fn(&mut T) -> &mut Bytes) {
    parts.retain_mut(|part| {
        let bytes = bytes_of(part);
        *bytes = room.min(*bytes);
        room -= *bytes;
        *bytes > Bytes::ZERO
    });
}

/// The detail of the present moment, as far as the account alone gives it.
pub fn of_present(gpu: &Gpu, sites: &Sites, scope: &Scope) -> Detail {
    let mut detail = of_frozen(&gpu.frozen(), scope.time, gpu.series(scope), sites);
    add_largest_blocks(&mut detail.lines, gpu, sites);
    let trusted = gpu.is_trusted();
    let grown = Some(gpu.outside.held_by(&Owner::STACK) - gpu.first_stack).filter(|&it| trusted && it > Bytes::ZERO);
    Detail {
        cap: gpu.cap,
        build: gpu.build.as_ref().map(|(callers, most)| Build {
            places: callers.iter().filter_map(|&site| sites.shown_line(site)).collect(),
            peak_since: gpu.ledger_total().max(*most),
        }),
        context_place: sites.shown_line(gpu.context_site),
        pools: gpu.pools.describe(&gpu.blocks, &gpu.outside, &|parts| largest_place(sites, parts.into_iter()), trusted),
        library_calls: library_calls::describe(gpu, sites),
        cublas_workspaces: gpu.blocks.tally().held_by(&Owner::CUBLAS_WORKSPACE),
        stack_growth: grown.map(|bytes| StackGrowth { bytes, place: sites.shown_line(gpu.stack_site) }),
        ..detail
    }
}

/// If a detail is due, writes the samples and peaks that come before it, and returns true.
pub fn write_peaks_if_due(gpu: &mut Gpu, urgency: Urgency, sites: &Sites, scope: &mut Scope) -> bool {
    let Some(peaks) = gpu.prepare_detail(urgency, scope) else { return false };
    for (time, frozen) in peaks {
        // Whole stacks take much room in a recording, so only the peak in use has them.
        let stacks = if time == gpu.time_of_peak_in_use() { sites.frames(&frozen.stacks) } else { Vec::new() };
        let detail = Detail { stacks, ..of_frozen(&frozen, time, gpu.series(scope), sites) };
        scope.out.push(Record::Peak(Box::new(detail)));
    }
    true
}

fn add_largest_blocks(lines: &mut [Line], account: &Account, sites: &Sites) {
    let mut by_place = BTreeMap::<_, Vec<_>>::new();
    for (_, block) in account.blocks.iter().filter(|(_, block)| block.owner.band != Band::Libraries) {
        by_place.entry(sites.line(block.site)).or_default().push(block);
    }
    for (place, blocks) in by_place {
        let Some(shown) = place.map(|place| sites.shown(place)) else { continue };
        if let Some(line) = lines.iter_mut().find(|line| line.place == shown) {
            line.count += blocks.len() as u32;
            line.blocks.extend(largest(blocks, MAX_BLOCKS, |block| block.size).map(|block| record::Block {
                bytes: block.size,
                born: block.born,
                owner: block.owner.name.text().into(),
            }));
        }
    }
}
