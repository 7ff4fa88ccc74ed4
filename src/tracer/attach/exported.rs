//! In a tracer that was loaded late, points the job's calls at our hooks, as preloading would have, and back again.
//!
//! The hooks are whatever this library exports, so a new one needs no entry here.

use std::{
    cell::Cell,
    collections::BTreeMap,
    ffi::{CStr, CString, c_char},
    sync::{
        OnceLock,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use super::inventory;
use crate::{
    hooks::{driver, heap, internal_calls},
    patch::{
        got::{self, Group, Patcher},
        loaded::{Object, each_object, load_count},
    },
    sys::{
        abi,
        arch::{Call, routed},
        catch_panic_keep_errno, lookup,
    },
};

/// Exports whose names start with this are entry points of our own, and not hooks.
const OWN_PREFIX: &[u8] = b"vramscope_";
/// How often installing or removing the hooks is tried, in a job that keeps forking or loading libraries.
const ATTEMPTS: usize = 5;

static INSTALLED: AtomicBool = AtomicBool::new(false);
/// The loader's count of loads at the last pass over the objects.
static LOADS_SEEN: AtomicU64 = AtomicU64::new(0);
// These two are set only inside `each_object`, so that a forked child never finds one half set.
static EXPORTS: OnceLock<BTreeMap<CString, u64>> = OnceLock::new();
/// Sorted pairs of an entry point of the driver and our hook for it.
static ENTRY_POINTS: OnceLock<Vec<(u64, u64)>> = OnceLock::new();

/// Empty until the hooks have been installed for the first time.
fn exports() -> &'static BTreeMap<CString, u64> {
    static NONE: BTreeMap<CString, u64> = BTreeMap::new();
    EXPORTS.get().unwrap_or(&NONE)
}

pub fn are_installed() -> bool {
    INSTALLED.load(Acquire)
}

/// Returns false if the job was loading libraries so fast that no pass over them could be made.
pub fn install() -> bool {
    (0..ATTEMPTS).any(|_| {
        each_object(&mut |object| {
            let list = || object.exports().map(|(name, address)| (name.to_owned(), address)).collect();
            object.is_ours().then(|| EXPORTS.get_or_init(list)).is_none()
        });
        let Some(&ioctl) = exports().get(c"ioctl") else { return false };
        inventory::pass_calls_to(ioctl);
        heap::prepare();
        INSTALLED.store(true, Release);
        internal_calls::set_enabled(true);
        internal_calls::install();
        patch_new_objects() && heap::start()
    })
}

/// Takes out every hook but those of `Group::Locks`, which a guarded call takes out itself. The hooks stay callable: one
/// that the job has copied elsewhere just passes its calls on.
pub fn remove() {
    INSTALLED.store(false, Release);
    heap::stop();
    internal_calls::set_enabled(false);
    let mut back: Vec<_> = ENTRY_POINTS.get().into_iter().flatten().map(|&(entry, hook)| (hook, entry)).collect();
    back.sort_unstable();
    let unhook = |object: &Object, patcher: &Patcher| {
        patcher.unhook(&[Group::Exported, Group::Heap, Group::InternalCalls, Group::Parking], object);
        if may_call_the_driver(object) {
            patcher.swap_in_zeroed_data(object, &back);
        }
    };
    (0..ATTEMPTS).find_map(|_| got::patch_objects(unhook));
}

fn may_call_the_driver(object: &Object) -> bool {
    let is_part_of_it = [&b"libcupti"[..], b"libnvidia-"].iter().any(|start| object.file_name().starts_with(start));
    !(object.is_ours() || object.is_driver() || is_part_of_it)
}

/// Empty until the job has loaded the driver.
fn entry_points() -> &'static [(u64, u64)] {
    let mut has_driver = false;
    each_object(&mut |object| {
        has_driver = object.is_driver();
        !has_driver
    });
    if has_driver && ENTRY_POINTS.get().is_none() {
        let names = exports().keys().filter(|name| driver::is_hooked(name));
        let entries = names.filter_map(|name| lookup::symbol_in(c"libcuda.so.1", name));
        let mut pairs: Vec<_> = entries.map(|entry| (entry, driver::swap(entry))).collect();
        pairs.sort_unstable();
        each_object(&mut |_| {
            ENTRY_POINTS.get_or_init(|| pairs.clone());
            false
        });
    }
    ENTRY_POINTS.get().map_or(&[], Vec::as_slice)
}

fn patch_new_objects() -> bool {
    let entry_points = entry_points();
    let loads = got::patch_objects(|object, patcher| {
        if are_installed() && !object.is_ours() && got::is_first_visit(Group::Exported, object) {
            patch_imports(object, patcher);
            if may_call_the_driver(object) {
                patcher.swap_in_zeroed_data(object, entry_points);
            }
        }
    });
    loads.inspect(|&loads| LOADS_SEEN.store(loads, Relaxed)).is_some()
}

fn patch_imports(object: &Object, patcher: &Patcher) {
    for (address, name) in object.imports() {
        let hook = match (name.to_bytes(), object.is_driver()) {
            (b"ioctl", true) => inventory::hook(),
            (b"ioctl", _) | (_, true) => continue,
            (b"dlsym", _) => exports()[c"vramscope_dlsym"],
            _ => match exports().get(name) {
                Some(&hook) if !name.to_bytes().starts_with(OWN_PREFIX) && !heap::is_hooked(name) => hook,
                _ => continue,
            },
        };
        patcher.hook(Group::Exported, object, address, hook, |_| true);
    }
}

routed!(vramscope_dlsym, route_dlsym);

/// A job looks a symbol up between loading a library and using it, so this is where new libraries get their hooks.
/// The end of `dlopen` itself cannot be seen: it searches by the address of its caller, so its hook ends in a jump.
unsafe extern "C" fn route_dlsym(call: *const Call) -> u64 {
    thread_local!(static INSIDE: Cell<bool> = const { Cell::new(false) });
    if are_installed() {
        catch_panic_keep_errno(|| {
            if load_count() != LOADS_SEEN.load(Relaxed) && !INSIDE.replace(true) {
                patch_new_objects();
                heap::patch_new_objects();
                INSIDE.set(false);
            }
        });
    }
    // SAFETY: `dlsym` takes a handle and a C string.
    let (handle, name) = unsafe {
        (Call::argument(call, 0), (Call::argument(call, 1) as *const c_char).as_ref().map(|it| CStr::from_ptr(it)))
    };
    if name.is_some_and(|name| name.to_bytes().starts_with(OWN_PREFIX) && exports().contains_key(name)) {
        return own_export as *const () as u64;
    }
    // The preloaded `dlsym` hides our exports from these two searches, which here do not reach us anyway.
    let is_search = handle == abi::RTLD_DEFAULT || handle == abi::RTLD_NEXT;
    let ours = exports().get(c"dlsym").copied().filter(|_| !is_search && are_installed());
    ours.unwrap_or_else(crate::hooks::dlsym::next_dlsym)
}

/// Stands in for `dlsym`, so that the job finds `vramscope_mark` although this library is in no search path.
unsafe extern "C" fn own_export(_handle: u64, name: *const c_char) -> u64 {
    // `dlsym` clears any earlier error, and callers look for one.
    abi::dlerror();
    // SAFETY: `route_dlsym` has read the same string.
    exports().get(unsafe { CStr::from_ptr(name) }).copied().unwrap_or(0)
}
