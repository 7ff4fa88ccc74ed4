//! Reduces the log of a step to a few points, and to groups of the blocks that are alive at each.

use std::{cmp::Reverse, collections::BTreeMap, iter};

use super::log::{Entry, Log};
use crate::{
    ledger::traced::{
        account::{Gpu, ModuleId},
        stacks::Sites,
    },
    model::{
        bands::Band,
        record::{BlockGroup, Phase, StepInside, StepPoint, StepRun},
        units::Bytes,
    },
};

const MAX_POINTS: usize = 160;
/// How many groups keep their module and line.
const MAX_GROUPS: usize = 48;

/// The last point is the step's end. `refused` is the size, the phase and the module of a request that ended it.
pub fn describe(
    run: &StepRun,
    log: &Log,
    refused: Option<((Bytes, Option<Phase>), ModuleId)>,
    gpu: &Gpu,
    sites: &Sites,
) -> StepInside {
    let (entries, name) = (log.entries(), |module| sites.modules.name(module));
    let stretches = entries.len().min(MAX_POINTS - 1);
    let highest_in = |stretch: usize| {
        let start = |stretch| stretch * entries.len() / stretches;
        (start(stretch)..start(stretch + 1)).max_by_key(|&index| entries[index].in_use)
    };
    let indices: Vec<_> = (0..stretches).filter_map(highest_in).chain([entries.len()]).collect();
    let last = refused.map_or((None, ModuleId::default()), |((_, phase), module)| (phase, module));
    let point = |&index: &usize| {
        let (phase, module) = entries.get(index).map_or(last, |entry| (entry.phase, entry.module));
        StepPoint(phase, name(module).map(String::from))
    };

    let (older, mut groups) = (log.older(&gpu.blocks), BTreeMap::new());
    let own = entries.iter().enumerate().map(|(index, entry)| (Some(index), entry));
    for (born, Entry { owner, module, site, size, end, .. }) in own.chain(older.iter().map(|entry| (None, entry))) {
        let point_at = |index: usize| indices.partition_point(|&it| it < index);
        let places = (sites.line(*site), sites.informative_inner(*site));
        // The tree of modules has the weights and their state, which would take up most of the groups.
        let module = name(*module).filter(|_| owner.band != Band::Model);
        let key = (owner.band, owner.name.text(), born.is_none(), module, places);
        let changes: &mut Vec<i64> = groups.entry(key).or_insert_with(|| vec![0; indices.len()]);
        let (from, until) = (point_at(born.unwrap_or(0)), end.map_or(indices.len(), point_at));
        changes[from] = changes[from].saturating_add_unsigned(size.0);
        changes.get_mut(until).into_iter().for_each(|change| *change = change.saturating_sub_unsigned(size.0));
    }
    let group = |((band, owner, from_before, module, (place, inner)), changes): (_, _)| {
        let [place, inner] = [place, inner].map(|place: Option<_>| place.map(|place| sites.shown(place)));
        let module = Option::map(module, String::from);
        BlockGroup { band, owner: String::from(owner), from_before, module, place, inner, changes }
    };
    let mut groups: Vec<_> = groups.into_iter().map(group).collect();
    let most = |group: &BlockGroup| Reverse(group.bytes().max());
    groups.sort_by_cached_key(most);
    for small in groups.split_off(MAX_GROUPS.min(groups.len())) {
        let is_same = |it: &&mut BlockGroup| (&it.owner, it.from_before) == (&small.owner, small.from_before);
        match groups[MAX_GROUPS..].iter_mut().find(is_same) {
            Some(rest) => add_to(&mut rest.changes, &small.changes, 1),
            None => groups.push(BlockGroup { module: None, place: None, inner: None, ..small }),
        }
    }

    // Bytes outside PyTorch's blocks were not logged. Apart from the context, they are libraries' or another framework's.
    let in_use = indices.iter().map(|&index| entries.get(index).map_or(run.floor, |entry| entry.in_use).0 as i64);
    let mut rest: Vec<_> = in_use.scan(0, |last, now| Some(now.wrapping_sub(std::mem::replace(last, now)))).collect();
    let context = iter::once(gpu.outside.band(Band::Context).0 as i64).chain(iter::repeat(0));
    groups.push(outside_blocks(Band::Context, "context", context.take(indices.len()).collect()));
    for group in &groups {
        add_to(&mut rest, &group.changes, -1);
    }
    groups.push(outside_blocks(Band::Libraries, "libraries and others", rest));
    groups.retain(|group| group.bytes().any(|bytes| bytes > Bytes::ZERO));
    groups.sort_by_cached_key(most);
    let (refused, points) = (refused.map(|((size, _), _)| size), indices.iter().map(point).collect());
    StepInside { step: run.clone(), refused, points, groups }
}

fn add_to(sums: &mut [i64], changes: &[i64], sign: i64) {
    sums.iter_mut().zip(changes).for_each(|(sum, change)| *sum = sum.saturating_add(change.saturating_mul(sign)));
}

fn outside_blocks(band: Band, owner: &str, changes: Vec<i64>) -> BlockGroup {
    BlockGroup { band, owner: owner.into(), from_before: true, module: None, place: None, inner: None, changes }
}
