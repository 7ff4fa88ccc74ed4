//! Puts hooks into objects that are loaded already, by rewriting the function pointers through which they call.
//!
//! Most of those are slots of the global offset table (GOT). The CUDA runtime instead looks the driver's entry points
//! up and keeps them in its zero-initialised data (`.bss`), where only their values give them away.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ops::Range,
    ptr, slice,
    sync::{
        Once,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use crate::{
    cpython::mix,
    loaded::{Object, PT_LOAD, Segment},
    regions::{self, Region},
    sys,
};

const PT_DYNAMIC: u32 = 2;
const DT_PLTRELSZ: u64 = 2;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const DT_RELACOUNT: u64 = 0x6fff_fff9;
/// `GLOB_DAT` and `JUMP_SLOT`.
const SLOT_RELOCATIONS: [u32; 2] = if cfg!(target_arch = "x86_64") { [6, 7] } else { [1025, 1026] };

#[repr(C)]
struct Relocation {
    offset: u64,
    kind: u32,
    symbol: u32,
    addend: u64,
}

#[repr(C)]
struct Symbol {
    name: u32,
    kind: u16,
    section: u16,
    value: u64,
    size: u64,
}

type Visitor<'a> = &'a mut dyn FnMut(&Object) -> bool;

unsafe extern "C" {
    fn mprotect(address: u64, length: u64, protection: c_int) -> c_int;
}

/// Visits objects until `visit` returns false. The loader adds and removes none meanwhile, so `visit` must not call it.
#[allow(clashing_extern_declarations, reason = "the data is whatever each callback takes")]
pub fn each_object(mut visit: Visitor) {
    unsafe extern "C" {
        fn dl_iterate_phdr(each: extern "C" fn(&Object, usize, *mut c_void) -> c_int, data: *mut c_void) -> c_int;
    }
    extern "C" fn each(object: &Object, _size: usize, visit: *mut c_void) -> c_int {
        // SAFETY: this is the visitor passed below.
        let visit = unsafe { &mut *visit.cast::<Visitor>() };
        c_int::from(crate::harmless(|| visit(object)) != Some(true))
    }
    // SAFETY: the callback has the C signature that the loader expects.
    unsafe { dl_iterate_phdr(each, (&raw mut visit).cast()) };
}

pub fn load_count() -> u64 {
    let mut loads = 0;
    each_object(&mut |object| {
        loads = object.loads;
        false
    });
    loads
}

/// Held while objects are being changed. A fork waits for it: the child would inherit the loader's lock, taken.
static PATCHING: AtomicBool = AtomicBool::new(false);

/// Gives up after a second, so that an unforeseen order of locks costs a hook and does not hang the job.
fn lock() -> bool {
    let deadline = sys::now() + 1_000_000_000;
    while PATCHING.swap(true, Acquire) {
        if sys::now() > deadline {
            return false;
        }
        sys::sleep(100_000);
    }
    true
}

fn guard_forks() {
    thread_local!(static HELD: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    extern "C" fn before() {
        HELD.set(crate::harmless(lock) == Some(true));
    }
    extern "C" fn after() {
        PATCHING.fetch_and(!HELD.take(), Release);
    }
    static GUARDED: Once = Once::new();
    // SAFETY: the handlers make only calls that are safe around a fork.
    GUARDED.call_once(|| _ = unsafe { sys::pthread_atfork(Some(before), Some(after), Some(after)) });
}

/// Hands `patch` every object, at a time when none is half relocated. No two callers are inside at once.
/// Gives the loader's count of loads at that time, or `None` if no such time came.
pub fn patch_objects(mut patch: impl FnMut(&Object, &Patcher)) -> Option<u64> {
    guard_forks();
    (0..1000).find_map(|_| {
        let loads = load_count();
        // An object is listed before it is relocated. `dladdr` waits for any `dlopen` that is under way to finish.
        let mut found = sys::Found { file: ptr::null(), rest: [0; 3] };
        // SAFETY: `found` has the shape of a Dl_info.
        unsafe { sys::dladdr(load_count as *const () as u64, &raw mut found) };
        if !lock() {
            return Some(None);
        }
        let (patcher, mut is_settled) = (Patcher(std::cell::OnceCell::new()), true);
        each_object(&mut |object| {
            is_settled = object.loads == loads;
            is_settled.then(|| patch(object, &patcher)).is_some()
        });
        PATCHING.store(false, Release);
        is_settled.then_some(Some(loads))
    })?
}

/// Knows how each page is protected, from when it is first asked.
pub struct Patcher(std::cell::OnceCell<Vec<Region>>);

impl Patcher {
    fn regions(&self) -> &[Region] {
        self.0.get_or_init(regions::all)
    }

    /// Changes a slot of `object` if it still holds `old`. A read-only page is made writable for the moment.
    pub fn replace(&self, object: &Object, slot: u64, old: u64, new: u64) -> bool {
        const READ: c_int = 1;
        const READ_WRITE: c_int = 3;
        let regions = self.regions();
        let region = regions.get(regions.partition_point(|region| region.range.end <= slot));
        let Some(region) = region.filter(|region| region.range.contains(&slot) && object.contains(slot)) else {
            return false;
        };
        let size = sys::getpagesize() as u64;
        // SAFETY: the slot is an aligned word in a loaded object, which is written only while its page is writable.
        unsafe {
            let swap = || AtomicU64::from_ptr(slot as *mut u64).compare_exchange(old, new, Release, Relaxed).is_ok();
            match &region.access {
                _ if !slot.is_multiple_of(8) => false,
                b"rw-p" => swap(),
                b"r--p" if mprotect(slot / size * size, size, READ_WRITE) == 0 => {
                    (swap(), mprotect(slot / size * size, size, READ)).0
                }
                _ => false,
            }
        }
    }

    /// Replaces each word of the `.bss` that is the first of a pair by the second. The pairs are in order.
    /// Initialised data is left out: it would be paged in from its file.
    pub fn swap_in_zeroed_data(&self, object: &Object, pairs: &[(u64, u64)]) {
        /// Past this, it is a program's own arrays.
        const MOST: u64 = 256 << 20;
        let (Some(&(lowest, _)), Some(&(highest, _))) = (pairs.first(), pairs.last()) else { return };
        for segment in object.segments(PT_LOAD).filter(|segment| segment.size > segment.file_size) {
            let span = object.span(segment);
            let start = (span.start + segment.file_size).next_multiple_of(8);
            let end = span.end.min(start + MOST) / 8 * 8;
            for region in self.regions().iter().filter(|region| &region.access == b"rw-p") {
                for slot in (start.max(region.range.start)..end.min(region.range.end)).step_by(8) {
                    // SAFETY: it is in this object, and its page is readable.
                    let word = unsafe { read(slot) };
                    if (lowest..=highest).contains(&word)
                        && let Ok(index) = pairs.binary_search_by_key(&word, |pair| pair.0)
                    {
                        self.replace(object, slot, word, pairs[index].1);
                    }
                }
            }
        }
    }
}

/// # Safety
/// The slot is in an object that stays loaded, and is readable.
pub unsafe fn read(slot: u64) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { (slot as *const u64).read_volatile() }
}

impl Object {
    /// Empty for the program itself.
    pub fn file_name(&self) -> &[u8] {
        // SAFETY: the loader gives every object a name.
        unsafe { CStr::from_ptr(self.name) }.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    /// The same for as long as the same file is at the same address.
    pub fn id(&self) -> u64 {
        self.file_name().iter().fold(self.bias, |id, &byte| mix(id, byte.into()))
    }

    pub fn is_ours(&self) -> bool {
        self.contains(load_count as *const () as u64)
    }

    pub fn is_driver(&self) -> bool {
        self.file_name().starts_with(b"libcuda.so")
    }

    pub fn contains(&self, address: u64) -> bool {
        self.segments(PT_LOAD).any(|segment| self.span(segment).contains(&address))
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = &Segment> {
        // SAFETY: the loader describes a loaded object.
        unsafe { slice::from_raw_parts(self.segments, self.count.into()) }.iter().filter(move |it| it.kind == kind)
    }

    fn span(&self, segment: &Segment) -> Range<u64> {
        let start = self.bias.wrapping_add(segment.address);
        start..start + segment.size
    }

    fn dynamic(&self, tag: u64) -> Option<u64> {
        let section = self.span(self.segments(PT_DYNAMIC).next()?);
        // SAFETY: the segment is loaded, and is pairs of a tag and a value.
        let entries = unsafe { slice::from_raw_parts(section.start as *const [u64; 2], section.count() / 16) };
        entries.iter().take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|entry| entry[1])
    }

    /// glibc adds the bias to these entries in place, unless the section is read-only.
    fn table(&self, tag: u64) -> Option<u64> {
        self.dynamic(tag).map(|value| if value < self.bias { value.wrapping_add(self.bias) } else { value })
    }

    /// The names that it defines, with their addresses. They are the symbols in its hash table.
    pub fn exports(&self) -> impl Iterator<Item = (&CStr, u64)> {
        let list = || {
            let (table, symbols, names) = (self.table(DT_GNU_HASH)?, self.table(DT_SYMTAB)?, self.table(DT_STRTAB)?);
            // SAFETY: every index below is inside the table, by the sizes in its header.
            let word = |index: u32| unsafe { *(table as *const u32).add(index as usize) };
            let (count, first, buckets) = (word(0), word(1), 4 + 2 * word(2));
            let last_chain = (buckets..buckets + count).map(word).max().filter(|&start| start >= first)?;
            // A set low bit ends a chain.
            let last = (last_chain..u32::MAX).find(|index| word(buckets + count + index - first) & 1 != 0)?;
            // SAFETY: these are indexes of symbols, whose names are in the string table.
            Some((first..=last).map(move |index| unsafe {
                let symbol = &*(symbols as *const Symbol).add(index as usize);
                (CStr::from_ptr((names + u64::from(symbol.name)) as *const c_char), self.bias + symbol.value)
            }))
        };
        list().into_iter().flatten()
    }

    /// Each GOT slot that is bound to a name, with that name.
    pub fn imports(&self) -> impl Iterator<Item = (u64, &CStr)> {
        let relocations = |table, size| {
            let (start, size) = self.table(table).zip(self.dynamic(size)).filter(|&(start, _)| self.contains(start))?;
            // SAFETY: the loader has just used the same table.
            Some(unsafe { slice::from_raw_parts(start as *const Relocation, size as usize / size_of::<Relocation>()) })
        };
        // Relative relocations come first and name nothing. Reading them would page in megabytes.
        let relative = self.dynamic(DT_RELACOUNT).unwrap_or(0) as usize;
        let data = relocations(DT_RELA, DT_RELASZ).and_then(|all| all.get(relative..));
        let tables = self.table(DT_SYMTAB).zip(self.table(DT_STRTAB));
        let all = data.into_iter().chain(relocations(DT_JMPREL, DT_PLTRELSZ)).flatten();
        all.filter(|relocation| SLOT_RELOCATIONS.contains(&relocation.kind)).filter_map(move |relocation| {
            let (symbols, names) = tables?;
            // SAFETY: a relocation's symbol is in the symbol table, and its name in the string table.
            let name = unsafe {
                let symbol = &*(symbols as *const Symbol).add(relocation.symbol as usize);
                CStr::from_ptr((names + u64::from(symbol.name)) as *const c_char)
            };
            Some((self.bias.wrapping_add(relocation.offset), name))
        })
    }
}
