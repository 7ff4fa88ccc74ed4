//! One process's resident set: the kernel's account of its mappings, kept current between surveys.

use std::cmp::Reverse;

use super::builder::BreakdownBuilder;
use crate::model::{
    bands::Band,
    event::{Mapped, MappingKind, Mappings, Resident, Share},
    pools::POOLS,
    record::{Detail, Series, owner},
    shared_files::SharedFiles,
    units::{Bytes, Time},
};

/// Smaller files, and those past this many, share one owner.
const NAMED_FROM: Bytes = Bytes::mib(8);
const MOST_NAMED: usize = 16;
/// Less than this is within the error of the two readings that it is the difference of.
const LEAST_TRIMMABLE: Bytes = Bytes::mib(1);
/// The pages of managed memory that are on the host are in a mapping of the driver's, beside a few of its own.
const LEAST_MANAGED: Bytes = Bytes::mib(16);

/// What is known of the heap and of pinned memory beyond their sizes.
#[derive(Clone, Copy, Default)]
pub struct Inside {
    pub start_up_heap: Bytes,
    pub kernel_heap: Bytes,
    pub context_pinned: Bytes,
    pub library_pinned: Bytes,
    /// The free part of each framework's pool of page-locked memory, in the order of the table of pools.
    pub pinned_caches: [Bytes; POOLS.len()],
    /// No call returns PyTorch's.
    pub pinned_for_good: bool,
    /// The page-locked memory in which a sleeping engine keeps its weights.
    pub offloaded: Bytes,
    pub pinned_garbage: Bytes,
    pub parameters: Bytes,
    /// The GPU memory of a parked process, which is now in its heap.
    pub parked: Bytes,
    /// What `malloc`'s arenas would keep after a trim, and the anonymous bytes that were resident at that reading.
    pub malloc_kept: Option<(Bytes, Option<Bytes>)>,
    /// What the sampled allocations that are alive stand for.
    pub live_heap: Bytes,
    /// For a watched process: what its contexts should have cost in all, by the baseline.
    pub expected_context: Bytes,
}

#[derive(Default)]
pub struct Host {
    resident: Option<Resident>,
    mappings: Option<Mappings>,
    share: Option<Share>,
    share_time: Time,
    is_share_estimated: bool,
    /// The share came with mappings, and belongs to the next resident set. The kernel's running count of that can be
    /// megabytes away from the sum over `smaps`.
    share_awaits_resident: bool,
    shared_files: Option<SharedFiles>,
    most_shared_files: Option<SharedFiles>,
}

/// Takes parts out of a whole.
fn take(whole: &mut Bytes, part: Bytes) -> Bytes {
    let taken = part.min(*whole);
    *whole -= taken;
    taken
}

impl Host {
    pub fn set_resident(&mut self, resident: Resident) {
        self.resident = Some(resident);
        if let Some(share) = self.share.as_mut().filter(|_| std::mem::take(&mut self.share_awaits_resident)) {
            share.resident = resident;
        }
    }

    pub fn set_share(&mut self, time: Time, share: Share, estimated: bool) {
        (self.share, self.share_time) = (Some(share), time);
        (self.is_share_estimated, self.share_awaits_resident) = (estimated, false);
    }

    pub fn set_mappings(&mut self, time: Time, mut mappings: Mappings) {
        mappings.parts.sort_by_key(|part| Reverse(part.bytes));
        self.resident.get_or_insert(mappings.resident);
        if let Some(pss) = mappings.pss {
            let (private, copied) = (mappings.private.unwrap_or_default(), self.share.and_then(|share| share.copied));
            self.set_share(
                time,
                Share { resident: mappings.resident, pss, private, copied, ..Share::default() },
                false,
            );
            self.share_awaits_resident = true;
        }
        self.mappings = Some(mappings);
    }

    pub fn set_shared_files(&mut self, files: Option<SharedFiles>) {
        if files.as_ref().map(|it| it.bytes) > self.most_shared_files.as_ref().map(|it| it.bytes) {
            self.most_shared_files.clone_from(&files);
        }
        self.shared_files = files;
    }

    pub fn forget_mappings(&mut self) {
        (self.mappings, self.share) = (None, None);
    }

    pub fn mapped(&self, kind: MappingKind) -> Bytes {
        self.parts(kind).map(|part| part.bytes).sum()
    }

    fn parts(&self, kind: MappingKind) -> impl Iterator<Item = &Mapped> {
        self.mappings.iter().flat_map(|mappings| &mappings.parts).filter(move |part| part.kind == kind)
    }

    pub fn detail(&self, time: Time, series: Series, inside: &Inside) -> Option<Detail> {
        let resident = self.resident?;
        let mut builder = BreakdownBuilder::of(resident.total);
        let Some(mappings) = &self.mappings else {
            let mut heap = resident.anonymous;
            builder.estimated(Band::Workspace, owner::PARKED, take(&mut heap, inside.parked));
            builder.estimated(Band::Workspace, owner::HEAP, heap);
            return Some(self.with_share(builder.into_detail(time, series), resident));
        };
        // The kernel keeps the anonymous figure current. Any other growth waits for the next survey, unattributed.
        let surveyed = self.mapped(MappingKind::Arena) + self.mapped(MappingKind::Anonymous);
        let mut heap = surveyed + resident.anonymous - mappings.resident.anonymous;
        let mut pinned = self.mapped(MappingKind::Pinned);
        let unified = self.parts(MappingKind::Driver).filter(|part| part.name == "nvidia-uvm");
        let managed = Some(unified.map(|part| part.bytes).sum()).filter(|&it| it >= LEAST_MANAGED).unwrap_or_default();
        let driver = self.mapped(MappingKind::Driver) - managed;

        builder.estimated(Band::Workspace, owner::PARKED, take(&mut heap, inside.parked));
        let mut expected = inside.expected_context - driver;
        let guessed = take(&mut pinned, expected);
        expected -= guessed;
        builder.estimated(Band::Context, "start-up, by the baseline", guessed + take(&mut heap, expected));
        builder.estimated(Band::Context, "heap at start-up", take(&mut heap, inside.start_up_heap));
        builder.estimated(Band::Libraries, owner::KERNELS, take(&mut heap, inside.kernel_heap));
        // What was free may have been used again since. Shared anonymous maps are sampled too, and count as pinned.
        let not_live = heap + pinned - inside.live_heap;
        builder.estimated(Band::Model, owner::PARAMETERS, take(&mut heap, inside.parameters));
        let trimmable = inside.malloc_kept.map_or(Bytes::ZERO, |(kept, then)| {
            // The two readings are of different moments. What came between them is live, and what went may be this.
            let (surveyed, now) = (mappings.resident.anonymous, resident.anonymous);
            self.mapped(MappingKind::Arena) - kept - (surveyed - then.unwrap_or(surveyed).min(now))
        });
        let trimmable = Some(trimmable.min(not_live)).filter(|&bytes| bytes >= LEAST_TRIMMABLE).unwrap_or_default();
        builder.estimated(Band::Cached, owner::MALLOC_FREE, take(&mut heap, trimmable));
        builder.measured(Band::Workspace, owner::HEAP, heap);

        // If RSS has shrunk since the survey, the last claims are cut short. So the most changeable kinds come last.
        builder.measured(Band::Context, "driver", driver);
        self.claim_files(&mut builder, MappingKind::Library, Band::Libraries, "", "other libraries");
        builder.measured(Band::Libraries, "vramscope's tracer", self.mapped(MappingKind::Tracer));
        builder.measured(Band::Context, "driver's pinned memory", take(&mut pinned, inside.context_pinned));
        builder.measured(Band::Libraries, "libraries' pinned memory", take(&mut pinned, inside.library_pinned));
        builder.estimated(Band::Model, "weights of a sleeping engine", take(&mut pinned, inside.offloaded));
        for ((name, _), free) in
            POOLS.iter().zip(inside.pinned_caches).filter_map(|(row, free)| row.pinned.zip(Some(free)))
        {
            let name =
                if name == owner::PINNED_CACHE && inside.pinned_for_good { owner::PINNED_FOR_GOOD } else { name };
            builder.estimated(Band::Cached, name, take(&mut pinned, free));
        }
        builder.measured(Band::Workspace, "pinned", pinned);
        builder.estimated(Band::Workspace, "managed memory", managed);
        builder.measured(Band::Workspace, "shared memory", self.mapped(MappingKind::Shared));
        self.claim_files(&mut builder, MappingKind::Weights, Band::Model, owner::WEIGHT_FILE, "(others)");
        builder.measured(Band::Workspace, owner::MAPPED_FILES, self.mapped(MappingKind::File));
        Some(self.with_share(Detail { high_water: mappings.high_water, ..builder.into_detail(time, series) }, resident))
    }

    fn with_share(&self, detail: Detail, now: Resident) -> Detail {
        let detail = Detail {
            shared_files: self.shared_files.clone(),
            most_shared_files: self.most_shared_files.clone(),
            ..detail
        };
        let Some(share) = self.share else { return detail };
        let moved =
            now.anonymous.0.abs_diff(share.resident.anonymous.0) + now.mapped().0.abs_diff(share.resident.mapped().0);
        // Events from before `private` was read have PSS alone.
        let has_private = self.mappings.as_ref().is_none_or(|mappings| mappings.private.is_some());
        let in_gpu = self.mappings.as_ref().map_or(Bytes::ZERO, |mappings| mappings.in_gpu);
        Detail {
            pss: Some(share.pss_at(now) - in_gpu),
            pss_time: Some(self.share_time),
            pss_estimated: self.is_share_estimated || moved > (share.pss.0 / 100).max(Bytes::mib(1).0),
            private: has_private.then(|| share.private_at(now) - in_gpu),
            copied: share.copied,
            ..detail
        }
    }

    fn claim_files(&self, builder: &mut BreakdownBuilder, kind: MappingKind, band: Band, prefix: &str, rest: &str) {
        let worth_a_name = |part: &&Mapped| part.bytes >= NAMED_FROM || kind == MappingKind::Weights;
        let mut others = self.mapped(kind);
        for part in self.parts(kind).take(MOST_NAMED).filter(worth_a_name) {
            builder.measured(band, format!("{prefix}{}", part.name), take(&mut others, part.bytes));
        }
        builder.measured(band, format!("{prefix}{rest}"), others);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn managed_pages_on_the_host_are_the_jobs_and_not_the_contexts() {
        let bands = |size| {
            let parts = vec![Mapped { kind: MappingKind::Driver, name: "nvidia-uvm".into(), bytes: Bytes::mib(size) }];
            let (mut host, resident) = (Host::default(), Resident { total: Bytes::mib(size), ..Resident::default() });
            host.set_mappings(Time::ZERO, Mappings { resident, parts, ..Mappings::default() });
            let bands = host.detail(Time::ZERO, Series::default(), &Inside::default()).unwrap().sample.bands;
            [Band::Context, Band::Workspace].map(|band| bands.get(band).0 >> 20)
        };
        assert_eq!([bands(2), bands(900)], [[2, 0], [0, 900]]);
    }
}
