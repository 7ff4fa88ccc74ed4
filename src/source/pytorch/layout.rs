//! Finds the allocator's counters by their shape, since their offsets change between releases.
//!
//! An exported pointer leads to an object that holds a vector of per-device allocators. Each of those starts with a
//! lock, then arrays of `{current, peak, allocated, freed}` for all, small and large blocks. From about 2.13 on, a hash map
//! lies between two of them.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use object::{Object, ObjectSegment, ObjectSymbol, ReadCache};

use crate::{
    model::{text::file_name, units::Bytes},
    source::host::{
        mapping::{self, Mapping},
        open_plain,
    },
};

const SYMBOL: &[u8] = b"_ZN3c104cuda20CUDACachingAllocator9allocatorE";
/// In 8-byte words, as all sizes here are.
const ARRAY: usize = 12;
/// The arrays up to the reserved bytes, which follow each other with no gap.
const FIRST_ARRAYS: usize = 6;
/// What may lie before the next two, the active bytes and the free bytes in split segments.
const LONGEST_GAP: usize = ARRAY - 1;
const COUNTERS: usize = (FIRST_ARRAYS + 2) * ARRAY + LONGEST_GAP;
const ALLOCATIONS: usize = 0;
const ALLOCATED_BYTES: usize = 4;
const RESERVED_BYTES: usize = 5;
const AFTER_THE_LOCK: usize = size_of::<libc::pthread_mutex_t>() / 8;
/// Where known releases have the counters: 2.1 to 2.11, and 2.16.
const KNOWN_PLACES: [usize; 2] = [AFTER_THE_LOCK, AFTER_THE_LOCK + 3];
const OBJECT_SEARCHED: usize = 8192;
/// The counters start within this. It is less than their own size, so a search cannot stray into the next device's.
const DEVICE_SEARCHED: usize = 64;
/// Where the counters are not found, this much is searched for any one array of them.
const STRAYS_SEARCHED: usize = 512;
const MOST_DEVICES: u64 = 128;
/// Bounds the work on an object that is not what we expect.
const MOST_CANDIDATES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stats {
    pub allocated: Bytes,
    pub reserved: Bytes,
    /// `None` if the later arrays were caught mid-update, or are not where we look.
    pub fragmented: Option<Bytes>,
    /// It has held memory at some time.
    pub used: bool,
}

pub enum Reading {
    Sound(Stats),
    Torn,
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absent {
    /// It is no PyTorch job, has allocated nothing yet, or may not be read.
    NoCounters,
    UnknownLayout,
}

/// The address of each CUDA ordinal's counters.
pub fn find(pid: u32, memory: &File) -> Result<Vec<u64>, Absent> {
    let vectors = vectors_in_allocator(pid, memory).ok_or(Absent::NoCounters)?;
    let search = |anywhere: bool| {
        let offset = |device| offset_of_counters(memory, device, anywhere);
        // A busy job may be caught mid-update, so two looks must agree.
        let agreed = |&device: &u64| offset(device).filter(|&found| offset(device) == Some(found));
        vectors.iter().find_map(|devices| {
            let offset = devices.iter().find_map(agreed)?;
            Some(devices.iter().map(|device| device + offset).collect())
        })
    };
    // The places that known releases use come first.
    [false, false, false, true].into_iter().find_map(search).ok_or_else(|| {
        let counts_bytes = |array: &[u64]| current(array).is_some_and(is_size_of_a_pool);
        let has_strays = |&device: &u64| words(memory, device, STRAYS_SEARCHED).windows(ARRAY).any(counts_bytes);
        if vectors.iter().flatten().any(has_strays) { Absent::UnknownLayout } else { Absent::NoCounters }
    })
}

/// Its vectors of pointers. One of them is of the devices' allocators.
fn vectors_in_allocator(pid: u32, memory: &File) -> Option<Vec<Vec<u64>>> {
    let objects: Vec<_> = mapping::all(pid).filter(|mapping| mapping.offset == 0 && !mapping.path.is_empty()).collect();
    let library = objects.iter().find(|mapping| file_name(&mapping.path).starts_with("libc10_cuda"))?;
    let pointer_in = |object: &Mapping| words(memory, symbol_address(pid, object)?, 1).pop().filter(|&word| word != 0);
    // A C++ program that names the pointer has its own copy, and the library's stays null.
    let allocator = pointer_in(library).or_else(|| {
        let program = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
        pointer_in(objects.iter().find(|mapping| program == Path::new(&mapping.path))?)
    })?;
    let object = words(memory, allocator, OBJECT_SEARCHED);
    let vectors = object.windows(3).filter_map(|vector| {
        let length = vector[1].checked_sub(vector[0])?;
        let plausible = is_pointer(vector[0]) && is_pointer(vector[1]) && vector[2] >= vector[1];
        (plausible && (8..=8 * MOST_DEVICES).contains(&length)).then_some((vector[0], length as usize / 8))
    });
    let vectors = vectors.take(MOST_CANDIDATES).map(|(start, count)| words(memory, start, count));
    Some(vectors.filter(|devices| devices.iter().copied().all(is_pointer)).collect())
}

pub fn read(memory: &File, address: u64) -> Reading {
    let mut best = Reading::Torn;
    for _ in 0..3 {
        let mut bytes = [[0; 8]; COUNTERS];
        if memory.read_exact_at(bytes.as_flattened_mut(), address).is_err() {
            return Reading::Gone;
        }
        match stats(&bytes.map(u64::from_ne_bytes)) {
            Some(whole) if whole.fragmented.is_some() => return Reading::Sound(whole),
            Some(part) => best = Reading::Sound(part),
            None => {}
        }
    }
    best
}

fn symbol_address(pid: u32, mapping: &Mapping) -> Option<u64> {
    // The first is the very file, even if it has been replaced since, but only root may open it.
    let file = open_plain(format!("/proc/{pid}/map_files/{:x}-{:x}", mapping.start, mapping.end))
        .or_else(|| open_plain(format!("/proc/{pid}/root{}", mapping.path)))?;
    let data = ReadCache::new(file);
    let elf = object::File::parse(&data).ok()?;
    let symbol = elf.dynamic_symbols().find(|symbol| !symbol.is_undefined() && symbol.name_bytes() == Ok(SYMBOL))?;
    mapping.start.checked_add(symbol.address().checked_sub(elf.segments().next()?.address())?)
}

fn offset_of_counters(memory: &File, device: u64, anywhere: bool) -> Option<u64> {
    let words = words(memory, device, DEVICE_SEARCHED + COUNTERS);
    let fits = |index: usize| words.get(index..index + COUNTERS).and_then(stats).is_some_and(|stats| stats.used);
    let index = if anywhere {
        // A pool that has freed nothing, read one word early, looks like one that has freed everything.
        (0..DEVICE_SEARCHED).find(|&index| fits(index)).filter(|&index| !fits(index + 1))
    } else {
        KNOWN_PLACES.into_iter().find(|&index| fits(index))
    };
    index.map(|index| 8 * index as u64)
}

/// `None` unless the words keep the allocator's own rules.
///
/// `current = allocated - freed` is not among them: `reset_accumulated_memory_stats` breaks it.
fn stats(words: &[u64]) -> Option<Stats> {
    let array = |index: usize| &words[index * ARRAY..][..ARRAY];
    let (allocated, reserved) = (current(array(ALLOCATED_BYTES))?, current(array(RESERVED_BYTES))?);
    if !(0..ALLOCATED_BYTES).map(array).all(adds_up) || allocated > reserved || !reserved.0.is_multiple_of(512) {
        return None;
    }
    let fragmented = words[FIRST_ARRAYS * ARRAY..].windows(2 * ARRAY).find_map(|arrays| {
        let (active, split) = arrays.split_at(ARRAY);
        // A block becomes active as it is allocated, so the two have been given the same bytes.
        let is_active = active[2] == array(ALLOCATED_BYTES)[2];
        let (active, split) = (current(active).filter(|_| is_active)?, current(split)?);
        (allocated <= active && active + split <= reserved).then_some(split)
    });
    let ever = |index| array(index)[1].max(array(index)[2]);
    // Even the smallest segment is larger than this.
    let used = ever(RESERVED_BYTES) >= 1 << 20 && ever(ALLOCATIONS) > 0;
    Some(Stats { allocated, reserved, fragmented, used })
}

/// All blocks are the small ones and the large ones, in every figure but the peak.
fn adds_up(array: &[u64]) -> bool {
    [0, 2, 3].iter().all(|&at| array[at] == array[at + 4].wrapping_add(array[at + 8]))
}

fn current(array: &[u64]) -> Option<Bytes> {
    (adds_up(array) && array[0] <= array[1]).then_some(Bytes(array[0]))
}

/// Pointers are larger.
fn is_size_of_a_pool(size: Bytes) -> bool {
    (Bytes::mib(2)..Bytes::gib(1024)).contains(&size) && size.0.is_multiple_of(Bytes::mib(2).0)
}

fn is_pointer(word: u64) -> bool {
    (4096..1 << 56).contains(&word) && word.is_multiple_of(8)
}

/// As many of `count` words as are mapped.
fn words(memory: &File, address: u64, count: usize) -> Vec<u64> {
    let mut bytes = vec![0; count * 8];
    let length = memory.read_at(&mut bytes, address).unwrap_or(0);
    bytes[..length].as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect()
}
