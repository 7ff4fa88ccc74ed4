//! The hooks of `malloc`'s family. Nearly every call counts its size or looks at one word, and then jumps on.
//!
//! The C library's names are exported. The same hooks are written into the job's libraries where that does not put them
//! in the way: after an attach, and for the functions with which jemalloc and tcmalloc go past their own `malloc`.
//! `operator new` cannot be exported, as a library that brings its own must still get that.

use std::{
    array,
    ffi::CStr,
    mem,
    sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed},
};

use super::{
    code,
    sampling::{self, Countdown},
    small_objects,
};
use crate::{
    patch::{
        got::{self, Group},
        loaded::{self, Object},
    },
    process::samples,
    sys::{
        abi,
        arch::{Call, exported, routed},
        catch_panic_keep_errno, lookup,
    },
};

/// None of them takes more than three arguments. `operator new` may throw.
type Function = unsafe extern "C-unwind" fn(u64, u64, u64) -> u64;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The argument at this index is the size.
    Allocate(usize),
    AllocateArray,
    /// It stores the address where its first argument points, and returns a status.
    AllocateInto,
    Resize,
    Free,
}

struct Entry {
    name: &'static CStr,
    role: Role,
    /// The one that is exported, and the one that is written into libraries.
    hooks: [Function; 2],
}

macro_rules! entries {
    ($($role:expr => $($name:ident)+;)+) => {
        #[allow(non_camel_case_types)]
        enum Index { $($($name,)+)+ }

        const ENTRIES: &[Entry] = &[$($(Entry {
            name: match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            },
            role: $role,
            hooks: [hook::<{ Index::$name as usize }, EXPORTED>, hook::<{ Index::$name as usize }, PATCHED>],
        },)+)+];
    };
}

entries! {
    Role::Allocate(0) => malloc valloc pvalloc;
    Role::Allocate(1) => memalign aligned_alloc;
    Role::AllocateArray => calloc;
    Role::AllocateInto => posix_memalign;
    Role::Resize => realloc;
    Role::Free => free;
    Role::Allocate(0) => _Znwm _Znam _ZnwmRKSt9nothrow_t _ZnamRKSt9nothrow_t _ZnwmSt11align_val_t _ZnamSt11align_val_t
        _ZnwmSt11align_val_tRKSt9nothrow_t _ZnamSt11align_val_tRKSt9nothrow_t mallocx;
    Role::Resize => rallocx;
    Role::Free => _ZdlPv _ZdaPv _ZdlPvm _ZdaPvm _ZdlPvRKSt9nothrow_t _ZdaPvRKSt9nothrow_t _ZdlPvSt11align_val_t
        _ZdaPvSt11align_val_t _ZdlPvmSt11align_val_t _ZdaPvmSt11align_val_t _ZdlPvSt11align_val_tRKSt9nothrow_t
        _ZdaPvSt11align_val_tRKSt9nothrow_t dallocx sdallocx free_sized free_aligned_sized cfree tc_free;
}

/// The entries up to `free` are the C library's.
const STANDARD: usize = Index::free as usize + 1;

macro_rules! export {
    ($($name:ident)+) => { $(exported!($name, hook::<{ Index::$name as usize }, EXPORTED>);)+ };
}

export!(malloc valloc pvalloc memalign aligned_alloc calloc posix_memalign realloc free);

const EXPORTED: usize = 0;
const PATCHED: usize = 1;
const NOTHING: *mut () = lookup::nothing as *mut ();

/// Where each hook passes its calls on. For an exported one, that is the next definition after ours. For the others it
/// is the first, which may come before ours.
static NEXT: [[AtomicPtr<()>; ENTRIES.len()]; 2] = [const { [const { AtomicPtr::new(NOTHING) }; _] }; _];

/// Whether the job's `malloc` is linked into the program itself.
static IS_PROGRAMS: AtomicBool = AtomicBool::new(false);

fn next(kind: usize, index: usize) -> Option<u64> {
    Some(NEXT[kind][index].load(Relaxed)).filter(|&next| next != NOTHING).map(|next| next as u64)
}

unsafe extern "C-unwind" fn hook<const INDEX: usize, const KIND: usize>(first: u64, second: u64, third: u64) -> u64 {
    type Sampling = unsafe extern "C-unwind" fn(u64, u64, u64, u64, usize, usize) -> u64;
    let role = const { ENTRIES[INDEX].role };
    let size = match role {
        Role::Allocate(index) => [first, second][index],
        Role::AllocateArray => first.wrapping_mul(second),
        Role::AllocateInto => third,
        Role::Resize | Role::Free => second,
    };
    let may_free_a_sample = matches!(role, Role::Resize | Role::Free) && samples::may_be_sampled(first);
    // SAFETY: the job's own arguments go to the function that they were meant for.
    unsafe {
        let next = || mem::transmute::<*mut (), Function>(NEXT[KIND][INDEX].load(Relaxed));
        match role {
            Role::Free if may_free_a_sample => free_sample(first, second, third, next()),
            _ if role == Role::Free || !may_free_a_sample && Countdown::of_this_thread().passes(size) => {
                next()(first, second, third)
            }
            _ => mem::transmute::<*const (), Sampling>(vramscope_sample as _)(first, second, third, size, KIND, INDEX),
        }
    }
}

#[cold]
#[inline(never)]
unsafe extern "C-unwind" fn free_sample(address: u64, second: u64, third: u64, next: Function) -> u64 {
    samples::remove(address);
    // SAFETY: as in `hook`.
    unsafe { next(address, second, third) }
}

routed!(vramscope_sample, sample);

/// `hook` jumps here, so the call's return address is the job's.
unsafe extern "C-unwind" fn sample(call: *mut Call) -> u64 {
    // A countdown starts at zero, so the process's first allocation comes this way.
    find_next();
    // SAFETY: these are the arguments that `hook` passes, and the first three are the job's for that function.
    unsafe {
        let [first, second, third, size, kind, index] = Call::arguments(call);
        let (role, next) = (ENTRIES[index as usize].role, NEXT[kind as usize][index as usize].load(Relaxed));
        (role == Role::Resize).then(|| samples::remove(first));
        let Some((weight, site)) = sampling::take(size, &*call) else { return next as u64 };
        catch_panic_keep_errno(small_objects::hook_once);
        let result = mem::transmute::<*mut (), Function>(next)(first, second, third);
        let address = match role {
            Role::AllocateInto if result as u32 == 0 => *(first as *const u64),
            Role::AllocateInto => 0,
            _ => result,
        };
        samples::add(address, size, weight, site);
        Call::answer(call, result)
    }
}

/// Before glibc 2.34, a lookup calls `calloc`. That gets null from `NOTHING`, and the lookup does without.
fn find_next() {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    if !HAS_BEGUN.load(Relaxed) && !HAS_BEGUN.swap(true, Relaxed) {
        let find = |index: usize| lookup::symbol(abi::RTLD_NEXT, ENTRIES[index].name);
        let found: Option<[_; STANDARD]> = catch_panic_keep_errno(|| array::from_fn(find));
        for (next, found) in NEXT[EXPORTED].iter().zip(found.unwrap_or_default()) {
            next.store(found.map_or(NOTHING, |found| found as *mut ()), Relaxed);
        }
    }
}

/// Finds the job's allocator, and those of its functions that the job reaches without passing through our exports.
pub fn find_allocator() {
    find_next();
    let definition = |entry: &Entry| loaded::definition(abi::RTLD_DEFAULT, entry.name);
    let first = definition(&ENTRIES[0]).filter(|&first| !code::OURS.has(first));
    let malloc = first.or(next(EXPORTED, 0)).unwrap_or(0);
    code::ALLOCATOR.find(|object| {
        IS_PROGRAMS.fetch_or(object.contains(malloc) && object.path().is_empty(), Relaxed);
        object.contains(malloc) && !object.is_libc()
    });
    let wanted = if code::ALLOCATOR.range().is_empty() { STANDARD } else { ENTRIES.len() };
    for (index, entry) in ENTRIES[..wanted].iter().enumerate().filter(|_| sees_every_free()) {
        let is_passed_by =
            |&found: &u64| if index < STANDARD { !code::OURS.has(found) } else { code::ALLOCATOR.has(found) };
        definition(entry).filter(is_passed_by).inspect(|&found| NEXT[PATCHED][index].store(found as _, Relaxed));
    }
}

/// A program that has `malloc` linked into it calls its own `free` directly, so none of its blocks is sampled.
pub fn sees_every_free() -> bool {
    !IS_PROGRAMS.load(Relaxed)
}

fn index_of(name: &CStr) -> Option<usize> {
    ENTRIES.iter().position(|entry| entry.name == name)
}

pub fn is_hooked(name: &CStr) -> bool {
    index_of(name).is_some()
}

/// Our hook for one of the allocator's functions, or else the function.
pub fn swap(address: u64) -> u64 {
    let hooks =
        ENTRIES.iter().enumerate().flat_map(|(index, entry)| [0, 1].map(|kind| (kind, index, entry.hooks[kind])));
    let mut found = hooks.filter(|&(kind, index, _)| next(kind, index) == Some(address));
    found.next_back().map_or(address, |(.., hook)| hook as usize as u64)
}

/// Writes the hooks into the objects that have been loaded since the last call. Returns false if it could not.
pub fn patch_new_objects() -> bool {
    let patch = |object: &Object, patcher: &got::Patcher| {
        if !code::is_wanted() || code::is_ignored(object.extent().start) || !got::is_first_visit(Group::Heap, object) {
            return;
        }
        for (slot, index) in object.imports().filter_map(|(slot, name)| Some((slot, index_of(name)?))) {
            let Some(next) = next(PATCHED, index) else { continue };
            // A slot that is bound lazily points into its own object. Any other address is another allocator's.
            let is_lazy = |now| object.contains(now) && object.exports().all(|(_, export)| export != now);
            let hook = ENTRIES[index].hooks[PATCHED] as usize as u64;
            patcher.hook(Group::Heap, object, slot, hook, |now| now == next || is_lazy(now));
        }
    };
    (0..ENTRIES.len()).all(|index| next(PATCHED, index).is_none()) || got::patch_objects(patch).is_some()
}
