//! In a tracer that was loaded late, points the job's calls at our hooks, as preloading would have, and back again.
//!
//! The hooks are whatever this library exports, so a new one needs no entry here.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    ffi::{CStr, CString, c_char},
    sync::{
        Mutex, OnceLock,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use crate::{
    arch::{Call, routed},
    driver,
    got::{self, Patcher},
    harmless, internal_calls, inventory,
    loaded::Object,
    lookup,
    sys::{self, RTLD_DEFAULT, RTLD_NEXT},
};

/// How the names of exports that are not hooks start.
const OWN_PREFIX: &[u8] = b"vramscope_";

static INSTALLED: AtomicBool = AtomicBool::new(false);
/// The loader's count of loads at the last pass over the objects.
static LOADS_SEEN: AtomicU64 = AtomicU64::new(0);
static EXPORTS: OnceLock<BTreeMap<CString, u64>> = OnceLock::new();
/// Pairs of an entry point of the driver and our hook for it, in order.
static ENTRY_POINTS: OnceLock<Vec<(u64, u64)>> = OnceLock::new();
/// Taken only inside `got::patch_objects`, so never waited for, and never held across a fork.
static PATCHED: Mutex<Patched> = Mutex::new(Patched { objects: BTreeSet::new(), slots: Vec::new() });

struct Patched {
    objects: BTreeSet<u64>,
    slots: Vec<Slot>,
}

struct Slot {
    address: u64,
    old: u64,
    hook: u64,
}

fn exports() -> &'static BTreeMap<CString, u64> {
    EXPORTS.get_or_init(|| {
        let mut exports = BTreeMap::new();
        got::each_object(&mut |object| {
            if object.is_ours() {
                exports.extend(object.exports().map(|(name, address)| (name.to_owned(), address)));
            }
            exports.is_empty()
        });
        exports
    })
}

pub fn are_installed() -> bool {
    INSTALLED.load(Acquire)
}

/// Returns false if the job was loading libraries so fast that no pass over them could be made.
pub fn install() -> bool {
    let Some(&ioctl) = exports().get(c"ioctl") else { return false };
    inventory::pass_calls_to(ioctl);
    INSTALLED.store(true, Release);
    internal_calls::install();
    patch_new_objects()
}

/// Our hooks stay callable: one that the job has copied elsewhere just passes its calls on.
pub fn remove() {
    INSTALLED.store(false, Release);
    internal_calls::remove();
    let mut back: Vec<_> = ENTRY_POINTS.get().into_iter().flatten().map(|&(entry, hook)| (hook, entry)).collect();
    back.sort_unstable();
    got::patch_objects(|object, patcher| {
        let Ok(mut patched) = PATCHED.try_lock() else { return };
        patched.objects.clear();
        for slot in patched.slots.extract_if(.., |slot| object.contains(slot.address)) {
            patcher.replace(object, slot.address, slot.hook, slot.old);
        }
        if may_call_the_driver(object) {
            patcher.swap_in_zeroed_data(object, &back);
        }
    });
}

fn may_call_the_driver(object: &Object) -> bool {
    let is_part_of_it = [&b"libcupti"[..], b"libnvidia-"].iter().any(|start| object.file_name().starts_with(start));
    !(object.is_ours() || object.is_driver() || is_part_of_it)
}

/// Empty until the job has loaded the driver.
fn entry_points() -> &'static [(u64, u64)] {
    let mut has_driver = false;
    got::each_object(&mut |object| {
        has_driver = object.is_driver();
        !has_driver
    });
    if has_driver && ENTRY_POINTS.get().is_none() {
        let names = exports().keys().filter(|name| driver::is_hooked(name));
        let entries = names.filter_map(|name| lookup::symbol_in(c"libcuda.so.1", name));
        let mut pairs: Vec<_> = entries.map(|entry| (entry, driver::swap(entry))).collect();
        pairs.sort_unstable();
        ENTRY_POINTS.get_or_init(|| pairs);
    }
    ENTRY_POINTS.get().map_or(&[], Vec::as_slice)
}

fn patch_new_objects() -> bool {
    let entry_points = entry_points();
    let loads = got::patch_objects(|object, patcher| {
        if let Ok(mut patched) = PATCHED.try_lock()
            && are_installed()
            && !object.is_ours()
            && patched.is_new(object)
        {
            patched.patch_imports(object, patcher);
            if may_call_the_driver(object) {
                patcher.swap_in_zeroed_data(object, entry_points);
            }
        }
    });
    loads.inspect(|&loads| LOADS_SEEN.store(loads, Relaxed)).is_some()
}

impl Patched {
    /// An object that was unloaded and loaded again at the same address has lost its hooks, and so is new too.
    fn is_new(&mut self, object: &Object) -> bool {
        // SAFETY: it is read only if it is in this object.
        let is_lost =
            |slot: &mut Slot| object.contains(slot.address) && unsafe { got::read(slot.address) } != slot.hook;
        let lost = self.slots.extract_if(.., is_lost).count();
        self.objects.insert(object.id()) || lost > 0
    }

    fn patch_imports(&mut self, object: &Object, patcher: &Patcher) {
        for (address, name) in object.imports() {
            let hook = match (name.to_bytes(), object.is_driver()) {
                (b"ioctl", true) => inventory::hook(),
                (b"ioctl", _) | (_, true) => continue,
                (b"dlsym", _) => exports()[c"vramscope_dlsym"],
                _ => match exports().get(name) {
                    Some(&hook) if !name.to_bytes().starts_with(OWN_PREFIX) => hook,
                    _ => continue,
                },
            };
            // SAFETY: it is a slot of this object.
            let old = unsafe { got::read(address) };
            // A weak import that nothing defines must stay null.
            if old != 0 && old != hook && patcher.replace(object, address, old, hook) {
                self.slots.push(Slot { address, old, hook });
            }
        }
    }
}

routed!(vramscope_dlsym, route_dlsym);

/// A job looks a symbol up between loading a library and using it, so this is where new libraries get their hooks.
/// `dlopen` itself cannot be wrapped: it searches by the address of its caller.
unsafe extern "C" fn route_dlsym(call: *const Call) -> u64 {
    thread_local!(static INSIDE: Cell<bool> = const { Cell::new(false) });
    if are_installed() {
        harmless(|| {
            if got::load_count() != LOADS_SEEN.load(Relaxed) && !INSIDE.replace(true) {
                patch_new_objects();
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
    let is_search = handle == RTLD_DEFAULT || handle == RTLD_NEXT;
    let ours = exports().get(c"dlsym").copied().filter(|_| !is_search && are_installed());
    ours.unwrap_or_else(crate::dlsym::next_dlsym)
}

/// So that the job finds `vramscope_mark`, though this library is in nobody's search path.
unsafe extern "C" fn own_export(_handle: u64, name: *const c_char) -> u64 {
    // `dlsym` clears any earlier error, and callers look for one.
    sys::dlerror();
    // SAFETY: `route_dlsym` has read the same string.
    exports().get(unsafe { CStr::from_ptr(name) }).copied().unwrap_or(0)
}
