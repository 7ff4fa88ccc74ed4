//! Every object that the garbage collector tracks, the frozen ones included, each with a number.
//!
//! There is a bit for each 16 bytes of the heap, and an object's number is the rank of its bit. That takes 2% of
//! the heap's size, and lets objects be visited in the order of their addresses, which is many times faster.

use std::cell::{Cell, RefCell};

use super::{
    limits::{Limits, Map},
    objects::{Object, Python, Type},
};
use crate::{
    cpython::layout::gc::{GENERATION_SIZE, HEADER_SIZE},
    sys::arch,
    wire::Stop,
};

const SEARCH_TIMEOUT_NS: u64 = 200_000_000;
const REGION_BITS: u32 = 20;
const WORDS: usize = 1 << (REGION_BITS - 10);

/// Hands `each` every tracked object, and whether `gc.freeze()` has set it aside.
pub fn each_tracked<'heap>(
    python: Python<'heap>,
    limits: &Limits,
    mut each: impl FnMut(Object<'heap>, bool),
) -> Result<(), Stop> {
    let young = python.young_generation;
    // SAFETY: the GIL is held and Python is not called, so the lists stand still.
    unsafe {
        // Some builds, such as Debian's 3.13, align the lists' heads to four bytes only.
        let next = |link: u64| (link as *const u64).read_unaligned() & !3;
        // Some versions keep a pointer to the youngest list before the frozen one.
        let (end, pointer) = (young + 3 * GENERATION_SIZE, (young + 3 * GENERATION_SIZE).next_multiple_of(8));
        let frozen = if next(pointer) == young { pointer + 8 } else { end };
        for head in [young, young + GENERATION_SIZE, young + 2 * GENERATION_SIZE, frozen] {
            // Nearly every step misses the processor's caches. From both ends, two of them wait at once.
            let (mut first, mut last) = (next(head), next(head + 8));
            while first != head {
                limits.step()?;
                let (after, before) = (next(first), next(last + 8));
                [after, before, first.wrapping_add(1024), last.wrapping_sub(1024)].into_iter().for_each(arch::prefetch);
                let ends = [first, last].into_iter().take(if first == last { 1 } else { 2 });
                ends.filter_map(|link| python.object_at(link + HEADER_SIZE))
                    .for_each(|object| each(object, head == frozen));
                (first, last) = if first == last || after == last { (head, head) } else { (after, before) };
            }
        }
    }
    Ok(())
}

/// The tracked objects that are instances of the classes at these addresses.
pub fn instances<'heap>(python: Python<'heap>, bases: &[u64]) -> Result<Vec<Object<'heap>>, Stop> {
    let (mut wanted, mut latest, mut found) = (Map::default(), None, Vec::new());
    let is_wanted = |&kind: &Type<'heap>| python.mro(kind).any(|base| bases.contains(&base.address()));
    each_tracked(python, &Limits::new(SEARCH_TIMEOUT_NS), |object, _| {
        let kind = object.kind();
        latest = latest
            .filter(|&(known, _)| known == kind)
            .or_else(|| Some((kind, *wanted.entry(kind).or_insert_with_key(is_wanted))));
        found.extend(latest.is_some_and(|(_, wanted)| wanted).then_some(object));
    })?;
    Ok(found)
}

/// One MiB of the address space.
struct Region {
    start: u64,
    tracked: [u64; WORDS],
    frozen: [u64; WORDS],
    /// How many objects come before each word.
    ranks: [u32; WORDS],
}

pub struct Heap<'heap> {
    pub python: Python<'heap>,
    regions: Vec<Region>,
    index: Map<u64, usize>,
    /// Answers of `index`, by the key's low bits.
    recent: [Cell<(u64, Option<usize>)>; 256],
    pub count: u32,
    untracked: RefCell<AddedVertices<'heap>>,
}

/// The few untracked objects that have been given a vertex.
#[derive(Default)]
struct AddedVertices<'heap> {
    numbers: Map<u64, u32>,
    objects: Map<u32, Object<'heap>>,
}

fn place(address: u64) -> (usize, u64) {
    ((address >> 10) as usize % WORDS, 1 << (address >> 4 & 63))
}

impl<'heap> Heap<'heap> {
    /// Also hands each object to `each`. A heap that was cut short has the objects up to there.
    pub fn number(
        python: Python<'heap>,
        limits: &Limits,
        mut each: impl FnMut(Object<'heap>),
    ) -> (Self, Result<(), Stop>) {
        let (regions, index, untracked) = Default::default();
        let mut heap =
            Self { python, regions, index, recent: [const { Cell::new((u64::MAX, None)) }; _], count: 0, untracked };
        let mut latest = (u64::MAX, 0);
        let outcome = each_tracked(python, limits, |object, frozen| {
            let key = object.address() >> REGION_BITS;
            if latest.0 != key {
                latest = (key, heap.region_for(key));
            }
            let (region, (word, bit)) = (&mut heap.regions[latest.1], place(object.address()));
            region.tracked[word] |= bit;
            region.frozen[word] |= if frozen { bit } else { 0 };
            each(object);
        });
        for region in &mut heap.regions {
            for (rank, word) in region.ranks.iter_mut().zip(&region.tracked) {
                *rank = heap.count;
                heap.count += word.count_ones();
            }
        }
        (heap, outcome)
    }

    fn region_for(&mut self, key: u64) -> usize {
        *self.index.entry(key).or_insert_with(|| {
            self.regions.push(Region {
                start: key << REGION_BITS,
                tracked: [0; WORDS],
                frozen: [0; WORDS],
                ranks: [0; WORDS],
            });
            self.regions.len() - 1
        })
    }

    fn region_of(&self, address: u64) -> Option<&Region> {
        let key = address >> REGION_BITS;
        let recent = &self.recent[key as usize % self.recent.len()];
        if recent.get().0 != key {
            recent.set((key, self.index.get(&key).copied()));
        }
        self.regions.get(recent.get().1?).filter(|_| address.is_multiple_of(16))
    }

    /// `None` unless a tracked object is at the address, which may be any word at all.
    pub fn number_of(&self, address: u64) -> Option<u32> {
        let (region, (word, bit)) = (self.region_of(address)?, place(address));
        (region.tracked[word] & bit != 0).then(|| region.ranks[word] + (region.tracked[word] & (bit - 1)).count_ones())
    }

    pub fn set_untracked(&self, vertices: &Map<Object<'heap>, u32>) {
        self.untracked.replace(AddedVertices {
            numbers: vertices.iter().map(|(object, &number)| (object.address(), number)).collect(),
            objects: vertices.iter().map(|(&object, &number)| (number, object)).collect(),
        });
    }

    /// As `number_of`, with the untracked objects that have been added.
    pub fn vertex_of(&self, address: u64) -> Option<u32> {
        self.number_of(address).or_else(|| self.untracked.borrow().numbers.get(&address).copied())
    }

    pub fn object_at(&self, address: u64) -> Option<Object<'heap>> {
        // SAFETY: an object that has a vertex is alive.
        self.vertex_of(address).and_then(|_| unsafe { self.python.object_at(address) })
    }

    /// `None` for a vertex that is no Python object.
    pub fn object(&self, number: u32) -> Option<Object<'heap>> {
        if number >= self.count {
            return self.untracked.borrow().objects.get(&number).copied();
        }
        let region = self.regions[..self.regions.partition_point(|region| region.ranks[0] <= number)].last()?;
        let word = region.ranks.partition_point(|&rank| rank <= number) - 1;
        region.objects_in(word, self.python).nth((number - region.ranks[word]) as usize)
    }

    pub fn is_frozen(&self, object: Object) -> bool {
        let (word, bit) = place(object.address());
        self.region_of(object.address()).is_some_and(|region| region.frozen[word] & bit != 0)
    }

    /// The tracked ones, in the order of their numbers.
    pub fn objects(&self) -> impl Iterator<Item = Object<'heap>> {
        self.regions.iter().flat_map(|region| (0..WORDS).flat_map(|word| region.objects_in(word, self.python)))
    }
}

impl Region {
    fn objects_in<'heap>(
        &self,
        word: usize,
        python: Python<'heap>,
    ) -> impl Iterator<Item = Object<'heap>> + use<'heap> {
        let (start, mut bits) = (self.start + ((word as u64) << 10), self.tracked[word]);
        std::iter::from_fn(move || {
            let bit = (bits != 0).then(|| bits.trailing_zeros())?;
            bits &= bits - 1;
            // SAFETY: a tracked object is alive.
            unsafe { python.object_at(start + u64::from(bit) * 16) }
        })
    }
}
