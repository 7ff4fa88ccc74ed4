//! An attach to a job that allocates and frees all the while.
//!
//! A simulated job and a simulated tracer take turns in a seeded order. Each call is cut into the steps between which
//! a real thread can be preempted, so the seeds cover the ways in which a call can overlap the hooks and the listings.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use super::{in_mib, records, scenarios::Script};
use crate::model::{
    event::{Agent, Callers, Driver, EventKind, Found, Trace, Via, Within},
    record::{Allocator, Memory, MomentKind, Record},
    units::Bytes,
};

/// Beside a library, the context has allocations of the same sizes as the buffers, which makes them harder to tell apart.
const CONTEXT_MIB: [&[u64]; 2] = [&[110, 410], &[100, 400, 20]];
/// The size of a page of an expandable segment.
const PAGE_MIB: u64 = 20;
const POOL_THREAD: usize = 0;
const LIBRARY_THREAD: usize = 1;
const TRACER_THREAD: usize = 2;
const SLOTS: u64 = 6;
const SEEDS: u64 = 200;

#[derive(Clone, Copy)]
struct Piece {
    handle: u32,
    address: u64,
    size: Bytes,
}

#[derive(Clone, Copy)]
enum Hook {
    Ioctl,
    Allocate,
    Map,
    Free,
    Blocks,
}

#[derive(Clone)]
enum Step {
    /// A call reads its function pointer. It is reported, in a later step, only if the hook was in by now.
    Call(Hook),
    Report(Trace),
    CallIoctl,
    ReportIoctl(Driver),
    Create(Piece),
    Destroy(Piece),
    Map(Piece),
    Unmap(Piece),
    /// The tracer's steps.
    Install(Hook),
    Walk(u32),
    ListMappings(u64),
    Snapshot,
    Send(Trace),
    Wait(u64),
}

#[derive(Default)]
struct Simulation {
    random: u64,
    expandable: bool,
    script: Script,
    steps: [VecDeque<Step>; 3],
    installed: [bool; 5],
    /// For each thread, whether its entry point and its `ioctl` call went through a hook.
    hooked: [[bool; 2]; 3],
    last_handle: u32,
    allocations: BTreeMap<u32, Bytes>,
    mappings: BTreeMap<u64, Bytes>,
    /// What the pool and the library hold, by slot. Each of the pool's segments has one block of half its size.
    held: [BTreeMap<u64, Piece>; 2],
}

fn block_of(segment: &Piece) -> Bytes {
    Bytes(segment.size.0 / 2)
}

impl Simulation {
    fn below(&mut self, limit: u64) -> u64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.random >> 33) % limit
    }

    fn send(&mut self, thread: usize, trace: Trace) {
        self.script.add(EventKind::Trace { pid: 1, thread: thread as u32 + 1, trace });
    }

    /// Queues the steps of the next call of one of the job's threads: it fills a slot, or empties it.
    fn begin_call(&mut self, thread: usize) {
        let (slot, pages) = (self.below(SLOTS), self.expandable && thread == POOL_THREAD);
        let (entry, via) = if pages { ("cuMemCreate", Via::Handle) } else { ("cuMemAlloc_v2", Via::Plain) };
        let object = ["libc10_cuda.so", "libcublas.so"][thread];
        let callers = Arc::new(Callers { entry: entry.into(), objects: vec![object.into()], ..Callers::default() });
        let (root, parent, ordinal, stack) = (1, 2, 0, 0);
        let mut steps = Vec::new();
        let block = |steps: &mut Vec<Step>, trace| {
            steps.extend(
                (thread == POOL_THREAD)
                    .then_some([Step::Call(Hook::Blocks), Step::Report(trace)])
                    .into_iter()
                    .flatten(),
            );
        };
        if let Some(piece @ Piece { handle, address, size }) = self.held[thread].remove(&slot) {
            let allocated = self.held[POOL_THREAD].values().map(block_of).sum();
            block(&mut steps, Trace::Give { address, allocated, ordinal });
            let release = if pages { Trace::Unmap { address, size } } else { Trace::Release { address } };
            steps.extend([Step::Call(Hook::Free), Step::Report(release), Step::Unmap(piece)]);
            steps.extend([Step::CallIoctl, Step::Destroy(piece), Step::ReportIoctl(Driver::Free { root, handle })]);
        } else {
            self.last_handle += 1;
            let size = Bytes::mib(if pages { PAGE_MIB } else { [2, 20, 20, 400, 600][self.below(5) as usize] });
            let address = ((thread as u64 + 1) << 40) + if pages { slot * size.0 } else { slot << 30 };
            let piece @ Piece { handle, .. } = Piece { handle: self.last_handle, address, size };
            self.held[thread].insert(slot, piece);
            let allocate =
                Driver::Allocate { root, parent, handle, size, pinned: false, stack, callers: callers.clone() };
            steps.extend([
                Step::Call(Hook::Allocate),
                Step::CallIoctl,
                Step::Create(piece),
                Step::ReportIoctl(allocate),
            ]);
            let buffer = |address| Step::Report(Trace::Buffer { via, address, size, ordinal, stack, callers });
            if pages {
                let map = Step::Report(Trace::Map { address, size, handle: handle.into() });
                steps.extend([buffer(handle.into()), Step::Call(Hook::Map), Step::Map(piece), map]);
            } else {
                steps.extend([Step::Map(piece), buffer(address)]);
            }
            let (size, allocated) = (block_of(&piece), self.held[POOL_THREAD].values().map(block_of).sum());
            let within = Within::default();
            block(&mut steps, Trace::Take { address, size, allocated, ordinal, stack, backward: false, within });
        }
        self.steps[thread] = steps.into();
    }

    fn finish_call(&mut self, thread: usize) {
        while !self.steps[thread].is_empty() {
            self.step(thread);
        }
    }

    fn step(&mut self, thread: usize) {
        let Some(step) = self.steps[thread].pop_front() else { return self.begin_call(thread) };
        match step {
            Step::Call(hook) => self.hooked[thread][0] = self.installed[hook as usize],
            Step::CallIoctl => self.hooked[thread][1] = self.installed[Hook::Ioctl as usize],
            Step::Report(trace) if self.hooked[thread][0] => self.send(thread, trace),
            Step::ReportIoctl(event) if self.hooked[thread][1] => self.send(thread, Trace::Driver(event)),
            Step::Report(_) | Step::ReportIoctl(_) => {}
            Step::Create(piece) => drop(self.allocations.insert(piece.handle, piece.size)),
            Step::Destroy(piece) => drop(self.allocations.remove(&piece.handle)),
            Step::Map(piece) => drop(self.mappings.insert(piece.address, piece.size)),
            Step::Unmap(piece) => drop(self.mappings.remove(&piece.address)),
            Step::Install(hook) => self.installed[hook as usize] = true,
            Step::Walk(from) => self.walk(from),
            Step::ListMappings(from) => {
                if let Some((&address, &size)) = self.mappings.range(from..).next() {
                    self.do_next([
                        send_found(Found::Mapping { address, size, ordinal: 0 }),
                        Step::ListMappings(address + 1),
                    ]);
                }
            }
            Step::Snapshot => self.snapshot(),
            Step::Send(trace) => self.send(thread, trace),
            Step::Wait(millis) => _ = self.script.wait(millis),
        }
    }

    fn do_next<const N: usize>(&mut self, steps: [Step; N]) {
        steps.into_iter().rev().for_each(|step| self.steps[TRACER_THREAD].push_front(step));
    }

    fn walk(&mut self, from: u32) {
        // The kernel answers a query only after the calls that reached it earlier.
        for thread in [POOL_THREAD, LIBRARY_THREAD] {
            if !self.hooked[thread][1] && matches!(self.steps[thread].front(), Some(Step::Create(_) | Step::Destroy(_)))
            {
                self.step(thread);
            }
        }
        if let Some((&handle, &size)) = self.allocations.range(from..).next() {
            self.do_next([send_found(Found::Allocation { root: 1, parent: 2, handle, size }), Step::Walk(handle + 1)]);
        }
    }

    /// It takes the allocator's lock, so the pool is between two calls. The job goes on before the lines are sent.
    fn snapshot(&mut self) {
        self.finish_call(POOL_THREAD);
        let mut segments = Vec::<(u64, Bytes)>::new();
        for piece in self.held[POOL_THREAD].values() {
            match segments.last_mut().filter(|(start, size)| self.expandable && start + size.0 == piece.address) {
                Some((_, size)) => *size += piece.size,
                None => segments.push((piece.address, piece.size)),
            }
        }
        let blocks = self.held[POOL_THREAD].values().map(|piece| (piece.address, block_of(piece))).collect();
        self.do_next([
            send_found(Found::Segments { ordinal: 0, mapped: self.expandable, segments }),
            Step::Send(Trace::Agent(Agent::Blocks { ordinal: 0, blocks })),
            Step::Send(Trace::Agent(Agent::BlocksEnd)),
        ]);
    }

    /// `delays` are before the mappings are listed and before the agent answers, in milliseconds.
    fn attach(seed: u64, expandable: bool, threads: usize, delays: [u64; 2]) -> Self {
        let mut job = Self { random: seed, expandable, script: Script::watched(), last_handle: 10, ..Self::default() };
        job.allocations = (3..).zip(CONTEXT_MIB[threads - 1].iter().copied().map(Bytes::mib)).collect();
        (0..job.below(200)).for_each(|turn| job.step(turn as usize % threads));
        job.script.trace(Trace::Attached).trace(Trace::Found(Found::Begin));
        job.script.trace(Trace::Agent(Agent::Loaded(Allocator::PyTorch)));
        let mut hooks = vec![Hook::Ioctl, Hook::Allocate, Hook::Map, Hook::Free, Hook::Blocks];
        while !hooks.is_empty() {
            let index = job.below(hooks.len() as u64) as usize;
            job.steps[TRACER_THREAD].push_back(Step::Install(hooks.swap_remove(index)));
        }
        let listings = [Step::Walk(0), Step::Wait(delays[0]), Step::ListMappings(0), Step::Wait(delays[1])];
        let answer = [Step::Snapshot, Step::Send(Trace::Inspection(Box::default())), send_found(Found::Answered)];
        job.steps[TRACER_THREAD].extend(listings.into_iter().chain(answer));
        while !job.steps[TRACER_THREAD].is_empty() {
            // A thread runs for a while and then is preempted, so one may sleep through a whole listing.
            let (thread, longest) = (job.below(threads as u64 + 1) as usize, 1 << job.below(6));
            for _ in 0..=job.below(longest) {
                if thread < threads {
                    job.step(thread);
                } else if !job.steps[TRACER_THREAD].is_empty() {
                    // Only the pool has a lock that the agent waits for. The library's call is given until then too.
                    if matches!(job.steps[TRACER_THREAD].front(), Some(Step::Snapshot)) {
                        job.finish_call(LIBRARY_THREAD);
                    }
                    job.step(TRACER_THREAD);
                }
            }
        }
        job
    }

    /// Lets the calls that are under way end, and compares the bands with what the job holds.
    fn check(&mut self, threads: usize, case: &str) {
        self.finish_call(POOL_THREAD);
        self.finish_call(LIBRARY_THREAD);
        self.script.trace(Trace::Mark("now".into()));
        let mut bands = [0; 6];
        for record in records(self.script.0.clone()) {
            match record {
                Record::Detail(detail) if detail.sample.series.memory != Memory::Host => bands = in_mib(&detail),
                Record::Moment(moment) => {
                    assert!(
                        !matches!(&moment.kind, MomentKind::Label { text, .. } if text == "context destroyed"),
                        "{case}"
                    );
                }
                _ => {}
            }
        }
        let [pool, library] = self.held.each_ref().map(|held| held.values().map(|it| it.size.0 >> 20).sum::<u64>());
        // Which older memory outside the pool is a library's is an estimate, so only the sum of the two is exact.
        let estimated = if threads > 1 { std::mem::take(&mut bands[1]) } else { 0 };
        bands[0] += estimated;
        let outside = CONTEXT_MIB[threads - 1].iter().sum::<u64>() + library;
        assert_eq!(bands, [outside, 0, 0, pool / 2, pool / 2, 0], "{case}");
    }
}

fn send_found(found: Found) -> Step {
    Step::Send(Trace::Found(found))
}

/// `PROPTEST_CASES` makes a longer run of these tests.
fn check_seeds(seeds: u64, expandable: bool, threads: usize, delays: [u64; 2]) {
    let seeds = std::env::var("PROPTEST_CASES").map_or(seeds, |cases| cases.parse().unwrap());
    // The last two reach rare orders: a segment seen before the hook on blocks, and a stale mapping that is charged.
    for seed in (0..seeds).chain([268, 319]) {
        let mut job = Simulation::attach(seed, expandable, threads, delays);
        job.check(threads, &format!("seed {seed}, after the attach"));
        (0..300).for_each(|turn| job.step(turn % threads));
        job.check(threads, &format!("seed {seed}, after more calls"));
    }
}

#[test]
fn the_bands_are_exact_whenever_a_pool_grows_and_shrinks() {
    check_seeds(SEEDS, false, 1, [0, 0]);
}

#[test]
fn the_bands_are_exact_whenever_an_expandable_pool_maps_and_unmaps() {
    check_seeds(SEEDS, true, 1, [0, 0]);
}

#[test]
fn the_bands_are_exact_with_a_library_that_allocates_on_another_thread() {
    check_seeds(SEEDS, false, 2, [0, 0]);
    check_seeds(SEEDS, true, 2, [0, 0]);
}

#[test]
fn the_bands_become_exact_after_a_slow_inventory_or_a_slow_agent() {
    check_seeds(SEEDS / 5, false, 2, [3500, 0]);
    check_seeds(SEEDS / 5, false, 2, [0, 3500]);
    check_seeds(SEEDS / 5, true, 2, [0, 3500]);
}

#[test]
fn numbas_queue_from_before_the_attach_is_cached_until_it_is_freed() {
    let cached = |script: &mut Script| {
        script.trace(Trace::Mark("now".into()));
        let on_gpu = |record| match record {
            Record::Detail(detail) if detail.sample.series.memory != Memory::Host => Some(detail),
            _ => None,
        };
        let detail = records(script.0.clone()).into_iter().filter_map(on_gpu).next_back().unwrap();
        let releasable: Bytes = detail.pools.iter().filter_map(|pool| pool.releasable).sum();
        (in_mib(&detail)[4], releasable.0 >> 20, in_mib(&detail).iter().sum::<u64>())
    };
    for is_release_seen in [true, false] {
        let (mut script, size, address) = (Script::watched(), Bytes::mib(512), |handle| u64::from(handle) << 40);
        script.trace(Trace::Attached).trace(Trace::Found(Found::Begin));
        script.trace(Trace::Found(Found::Allocation { root: 1, parent: 2, handle: 3, size: Bytes::mib(400) }));
        for handle in 4..7 {
            script.trace(Trace::Found(Found::Allocation { root: 1, parent: 2, handle, size }));
        }
        for handle in 4..7 {
            script.trace(Trace::Found(Found::Mapping { address: address(handle), size, ordinal: 0 }));
        }
        let queue = || Trace::Agent(Agent::Queued(Allocator::Numba, vec![address(5), address(6)]));
        script.trace(Trace::Found(Found::Answered)).trace(queue());
        script.trace(Trace::Inspection(Box::default())).trace(queue());
        assert_eq!(cached(&mut script), (1024, 1024, 1936));
        for (handle, left) in [(5, 512), (6, 0)] {
            if is_release_seen {
                script.trace(Trace::Release { address: address(handle) });
            }
            script.trace(Trace::Driver(Driver::Free { root: 1, handle }));
            assert_eq!(cached(&mut script), (left, left, 912 + left));
        }
    }
}
