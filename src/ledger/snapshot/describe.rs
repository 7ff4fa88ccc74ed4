//! What a snapshot's pool is made of at one moment: bands, owners, lines and fragmentation.

use rustc_hash::FxHashMap;

use super::pool::{Block, Pool, Purpose};
use crate::{
    ledger::{
        builder::BreakdownBuilder,
        traced::{
            account::SiteId,
            stacks::{Sites, by_line, largest},
        },
    },
    model::{
        bands::{Band, BandSet},
        record::{self, Allocator, Detail, Line, Sample, Series},
        units::{Bytes, Time},
    },
};

const MOST_BLOCKS: usize = 4;
/// Only the agent in a traced job can tell a gradient from the rest of what the backward pass allocates.
const BACKWARD: &str = "backward and gradients";
const PRIVATE: &str = "private pools";

/// `model` and `workspace` are told apart by stacks and lifetimes alone, so they are estimates.
pub fn sample(pool: &Pool, time: Time, series: Series) -> Sample {
    let (bands, mut estimated) = (pool.bands(), BandSet::default());
    for band in [Band::Model, Band::Workspace].into_iter().filter(|&band| bands.get(band) > Bytes::ZERO) {
        estimated.insert(band);
    }
    Sample { time, series, bands, estimated }
}

pub fn detail(pool: &Pool, sites: &Sites, time: Time, series: Series) -> Detail {
    let mut blocks: Vec<_> = pool.blocks().collect();
    blocks.sort_unstable_by_key(|(address, _)| *address);
    let mut held = FxHashMap::<Purpose, Vec<&Block>>::default();
    for (_, block) in &blocks {
        held.entry(block.purpose).or_default().push(block);
    }
    held.remove(&Purpose::Unknown);
    let bytes = |blocks: &[&Block]| blocks.iter().map(|block| block.requested).sum::<Bytes>();

    let sample = sample(pool, time, series);
    let (free, cached) = (Free::of(pool, &blocks), sample.bands.get(Band::Cached));
    let mut builder = BreakdownBuilder::of(sample.bands.total());
    for (&purpose, blocks) in &held {
        builder.estimated(purpose.band(), owner(purpose, sites), bytes(blocks));
    }
    builder.measured(Band::Cached, PRIVATE, free.private.min(cached));
    builder.measured(Band::Cached, Allocator::PyTorch.row().free_owner, cached - free.private);

    let mut lines = by_line(sites, held.iter().map(|(purpose, blocks)| (purpose.site(), bytes(blocks))));
    add_largest_blocks(&mut lines, &held, sites);
    let worst = by_line(sites, free.shared.iter().map(|(&site, &bytes)| (site, bytes))).into_iter().next();
    let described = record::Pool {
        allocator: Allocator::PyTorch,
        size: pool.segments.size(),
        free: cached,
        releasable: Some(free.releasable.min(cached)),
        fragmented: free.shared.values().copied().sum(),
        // With many blocks that have no line, the worst of the others may be to blame for little.
        fragmented_by: worst.filter(|line| line.bytes > free.shared_with_no_line(sites)).map(|line| line.place),
        expandable: pool.segments.iter().any(|segment| segment.page.is_some()),
        ..record::Pool::default()
    };
    Detail { sample, lines, pools: vec![described], ..builder.into_detail(time, series) }
}

fn owner(purpose: Purpose, sites: &Sites) -> std::borrow::Cow<'static, str> {
    match purpose {
        Purpose::Lasting => "older than the history".into(),
        Purpose::Unknown | Purpose::Passing => "no stack recorded".into(),
        Purpose::Backward(_) => BACKWARD.into(),
        Purpose::Of(site, _) => sites.owner(site).name.text(),
    }
}

fn add_largest_blocks(lines: &mut [Line], held: &FxHashMap<Purpose, Vec<&Block>>, sites: &Sites) {
    let mut of_lines = vec![Vec::new(); lines.len()];
    for (purpose, blocks) in held {
        let Some(place) = sites.shown_line(purpose.site()) else { continue };
        if let Some(index) = lines.iter().position(|it| (it.place.line, &it.place.file) == (place.line, &place.file)) {
            of_lines[index].extend_from_slice(blocks);
        }
    }
    for (line, mut blocks) in lines.iter_mut().zip(of_lines) {
        blocks.sort_by_key(|block| block.born);
        let described = |block: &Block| record::Block {
            bytes: block.requested,
            born: block.born,
            owner: owner(block.purpose, sites).into(),
        };
        line.blocks = largest(blocks, MOST_BLOCKS, |block| block.requested).map(described).collect();
    }
}

/// The bytes of the segments that are in no block.
#[derive(Default)]
struct Free {
    /// Whole segments, and whole pages of expandable ones.
    releasable: Bytes,
    /// The rest, by the largest block of their segment, or in an expandable one by the block beside them.
    shared: FxHashMap<SiteId, Bytes>,
    /// A snapshot does not say whether the graph that owns a private pool is alive, so none counts as releasable.
    private: Bytes,
}

impl Free {
    /// `blocks` are in the order of their addresses.
    fn of(pool: &Pool, blocks: &[(u64, &Block)]) -> Self {
        let end_of = |&(address, block): &(u64, &Block)| address.saturating_add(block.size.0);
        let mut free = Self::default();
        for segment in pool.segments.iter() {
            let [first, past] = [segment.address, segment.end()].map(|edge| blocks.partition_point(|it| it.0 < edge));
            // A block can reach in from a range that was mapped at another time.
            let reaches_in = first > 0 && end_of(&blocks[first - 1]) > segment.address;
            let inside = &blocks[first - usize::from(reaches_in)..past];
            let largest = inside.iter().max_by_key(|(_, block)| block.size);
            let page = segment.page.unwrap_or(segment.size).0.max(1);
            let starts = [segment.address].into_iter().chain(inside.iter().map(end_of));
            let ends = inside.iter().map(|(address, _)| *address).chain([segment.end()]);
            for (index, (start, end)) in starts.zip(ends).enumerate().filter(|(_, (start, end))| start < end) {
                let [start, end] = [start, end].map(|edge| edge.saturating_sub(segment.address));
                if segment.private {
                    free.private += Bytes(end - start);
                    continue;
                }
                let whole = (end / page).saturating_sub(start.div_ceil(page)) * page;
                free.releasable += Bytes(whole);
                let beside = if segment.page.is_some() { inside.get(index.saturating_sub(1)) } else { largest };
                let site = beside.map(|(_, block)| block.purpose.site()).unwrap_or_default();
                *free.shared.entry(site).or_default() += Bytes(end - start - whole);
            }
        }
        free
    }

    fn shared_with_no_line(&self, sites: &Sites) -> Bytes {
        self.shared.iter().filter(|(site, _)| sites.line(**site).is_none()).map(|(_, &bytes)| bytes).sum()
    }
}
