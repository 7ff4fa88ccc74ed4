//! Reads a process's live samples of the host's memory, finds out how much of each is resident, and says what changed.

mod ranges;

use std::{
    mem,
    ops::Range,
    sync::atomic::Ordering::{Acquire, Relaxed},
    time::{Duration, Instant},
};

use rustc_hash::{FxHashMap, FxHashSet};

use self::ranges::Ranges;
use crate::{
    model::{
        event::{HeapBlock, HeapChange, HeapSite},
        units::{Bytes, Time},
    },
    os::clock::thread_time,
    source::host::{pagemap::Pagemap, resident},
    wire::{Control, Message, Ring, Sample},
};

/// A process is read this often though its resident set stands still.
const ROUTINE: Time = Time::seconds(1);
/// A block that is wholly resident seldom changes, so it is looked up again only in one of this many readings.
const ROTATION: u32 = 16;
/// At a mark, such blocks are looked up too, but for no longer than this.
const LONGEST_AT_A_MARK: Duration = Duration::from_millis(300);
/// What is read of a library for this long after its loading is put down to that, unless CUDA starts first.
const LOADING: Time = Time::seconds(3);
/// For each time that the table has this many samples, the job is to take half as many.
const SAMPLES_PER_DOUBLING: usize = 32 << 10;
/// Past this many words of stacks, those that no live block has are dropped.
const MOST_STACK_WORDS: usize = 2 << 20;

/// Why a reading is wanted before the next routine one. A later variant outranks an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Occasion {
    /// The resident set was seen to move at this time.
    Moved(Time),
    /// The job is waiting for it.
    Asked,
    /// Every block is to be looked up afresh.
    Mark,
}

struct Known {
    sample: Sample,
    resident: Bytes,
    /// The count of the process's forks before the block was made. After one more, its pages may be shared.
    forks: u64,
    since: Time,
}

#[derive(Default)]
pub struct Heap {
    pid: u32,
    /// The sites that the ledger has not been given, since most never have a block that lasts: Python's frames, and
    /// return addresses.
    stacks: FxHashMap<u64, [Box<[u64]>; 2]>,
    stack_words: usize,
    given: FxHashSet<u64>,
    mappings: Ranges,
    libraries: Ranges,
    /// The site of the latest `dlopen`.
    loading: u64,
    /// The libraries up to this serial number have what they cost, and gain no more.
    settled: u32,
    known: FxHashMap<u64, Known>,
    forks: u64,
    readings: u32,
    occasion: Option<Occasion>,
    /// When it was last read, and how long that took.
    last: (Time, Time),
    /// The process is taking itself apart.
    is_over: bool,
}

fn pages(address: u64, size: u64) -> Range<u64> {
    address..address.saturating_add(size.checked_next_multiple_of(procfs::page_size()).unwrap_or(0))
}

impl Heap {
    pub fn new(pid: u32) -> Self {
        Self { pid, ..Self::default() }
    }

    /// Takes what it needs from any message.
    pub fn note(&mut self, message: Message) {
        match message {
            Message::Site { id, python, frames } if !self.given.contains(&id) => {
                let (python, native) = frames.split_at(frames.len().min(python as usize));
                self.stack_words += frames.len() + 8;
                self.stacks.insert(id, [python.into(), native.into()]);
            }
            Message::Mapped { address, size, site, moved_from }
                if moved_from == 0 || self.mappings.around(moved_from).is_some() =>
            {
                self.mappings.add(pages(address, size), site);
            }
            Message::Unmapped { address, size } => self.mappings.remove(pages(address, size)),
            Message::Loading { site } => self.loading = site,
            Message::Object { start, end, .. } if self.loading != 0 => self.libraries.add(start..end, self.loading),
            Message::HostCost { .. } => self.settled = self.libraries.iter().map(|it| it.serial).max().unwrap_or(0),
            Message::Leaving {} | Message::Agent { line: b"ending" } => self.is_over = true,
            _ => {}
        }
    }

    pub fn want(&mut self, occasion: Occasion) {
        self.occasion = self.occasion.max(Some(occasion));
    }

    /// If a reading is due, the time to give it. `others` is how many processes share the collector's time.
    ///
    /// One that follows a move of the resident set has that move's time, so that a peak has the lines that made it.
    pub fn due(&self, now: Time, others: usize) -> Option<Time> {
        let (last, cost) = self.last;
        let rest = Time(cost.0 * 20 * (1 + others as u64 / 2));
        match self.occasion {
            Some(Occasion::Moved(time)) => (now - last >= rest).then_some(time.max(last)),
            Some(_) => Some(now),
            None => (now - last >= rest.max(ROUTINE)).then_some(now),
        }
    }

    /// `None` if nothing has changed. `describe` makes a site from its id, Python's frames and return addresses.
    pub fn read(
        &mut self,
        ring: Ring,
        time: Time,
        mut describe: impl FnMut(u64, &[u64], &[u64]) -> HeapSite,
    ) -> Option<HeapChange> {
        let (began, is_thorough) = (thread_time(), self.occasion.take() == Some(Occasion::Mark));
        let mut change = (!self.is_over).then(|| self.compare(ring, time, is_thorough)).flatten().unwrap_or_default();
        self.last = (time, thread_time() - began);
        for block in &change.blocks {
            if let Some([python, native]) = self.stacks.remove(&block.site) {
                self.stack_words = self.stack_words.saturating_sub(python.len() + native.len() + 8);
                self.given.insert(block.site);
                change.sites.push(describe(block.site, &python, &native));
            }
        }
        if self.stack_words > MOST_STACK_WORDS {
            // The job then gives its sites new ids, and so describes them again.
            ring.control(Control::SiteGeneration).fetch_add(1, Relaxed);
            let live: FxHashSet<_> = self.known.values().map(|known| known.sample.site).collect();
            self.stacks.retain(|site, _| live.contains(site));
            self.stack_words = 0;
        }
        (change != HeapChange::default()).then_some(change)
    }

    /// Everything that is alive, each with whether it is a library.
    fn live(&mut self, ring: Ring) -> Vec<(Sample, bool)> {
        if ring.control(Control::LostUnmappings).swap(0, Relaxed) != 0 {
            self.mappings.clear();
        }
        let mut samples: Vec<_> = ring.samples().collect();
        ring.control(Control::Doublings).store((samples.len() / SAMPLES_PER_DOUBLING) as u64, Relaxed);
        for sample in &samples {
            // An allocator has mapped it, and gives it out in blocks that are sampled.
            self.mappings.remove_around(sample.address);
        }
        samples.extend(self.mappings.iter());
        let all = samples.into_iter().map(|sample| (sample, false)).chain(self.libraries.iter().map(|it| (it, true)));
        // A site's description may still be in the ring.
        all.filter(|(it, _)| self.given.contains(&it.site) || self.stacks.contains_key(&it.site)).collect()
    }

    /// `None` once the process has no memory.
    fn compare(&mut self, ring: Ring, time: Time, is_thorough: bool) -> Option<HeapChange> {
        let (total, pagemap) = (resident::read(self.pid)?.total, Pagemap::open(self.pid));
        let forks = || ring.control(Control::Forks).load(Acquire);
        let (forks_before, live) = (mem::replace(&mut self.forks, forks()), self.live(ring));
        let weight = |sample: &Sample| Bytes(if sample.weight == 0 { sample.size } else { sample.weight.into() });
        // gVisor has no `pagemap`. There, blocks count as resident only while all of them could be.
        let could_all_be = live.iter().filter(|it| !it.1).map(|it| weight(&it.0)).sum::<Bytes>() <= total;
        let (mut change, mut before) = (HeapChange::default(), mem::take(&mut self.known));
        self.readings = self.readings.wrapping_add(1);
        let began = Instant::now();
        for (sample, is_library) in live {
            let old = before.get(&sample.address).is_some_and(|old| old.sample == sample);
            let old = old.then(|| before.remove(&sample.address)).flatten();
            let (is_new, weight) = (old.is_none(), weight(&sample));
            let mut known = old.unwrap_or(Known { sample, resident: Bytes::ZERO, forks: forks_before, since: time });
            let is_settled = is_library && !is_new && (sample.serial <= self.settled || time - known.since > LOADING);
            let is_steady = is_settled || known.resident.0 >= weight.0 - weight.0 / 50;
            let has_time = is_thorough && began.elapsed() < LONGEST_AT_A_MARK;
            if has_time || !is_steady || self.readings.wrapping_add(sample.serial).is_multiple_of(ROTATION) {
                let range = sample.address..sample.address.saturating_add(sample.size);
                let part = match &pagemap {
                    Some(pagemap) => pagemap.resident_part(range, is_library || known.forks != forks()),
                    None => Some(f64::from(could_all_be && !is_library)),
                };
                let resident = part.map_or(known.resident, |part| Bytes((weight.0 as f64 * part) as u64));
                if resident < known.resident || resident > known.resident && !is_settled {
                    let Sample { address, size, site, .. } = sample;
                    change.blocks.push(HeapBlock { address, size: Bytes(size), weight, resident, site, is_library });
                    known.resident = resident;
                }
            }
            self.known.insert(sample.address, known);
        }
        change.freed.extend(before.into_keys());
        Some(change)
    }
}
