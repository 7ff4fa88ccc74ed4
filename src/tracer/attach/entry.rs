//! Attaching and detaching: the entry points for a tracer that is loaded into a job that is already running.

use std::{
    ffi::{CStr, c_char, c_int},
    ptr,
    sync::atomic::Ordering::Relaxed,
};

use super::{
    exported,
    inventory::{Allocation, Device, Pointers, UnknownLayout, Walk},
    worker_thread::{self, Start},
};
use crate::{
    agent,
    channel::{self, send},
    hooks::forks::{ATTACH_THREAD, HOOKS_PENDING},
    process::devices,
    python::discovery,
    sys::{self, abi, address, catch_panic_keep_errno, lookup, regions},
    wire::{AttachStatus, Inventory, Message},
};

/// The argument is the name of the collector's socket, then perhaps a space and NVML's figure for the process in bytes.
/// It hands the ring over at once. The hooks and the inventory follow, up to `Message::InventoryEnd`.
#[unsafe(no_mangle)]
unsafe extern "C" fn vramscope_attach(argument: *const c_char) -> c_int {
    // SAFETY: the loader passes a C string.
    let argument = unsafe { CStr::from_ptr(argument) }.to_str().unwrap_or_default();
    let (socket, expected) = argument.split_once(' ').unwrap_or((argument, ""));
    catch_panic_keep_errno(|| attach(socket, expected.parse().unwrap_or(0))).unwrap_or(AttachStatus::Failed) as c_int
}

/// The hooks are gone when the job's memory map no longer shows the ring.
#[unsafe(no_mangle)]
extern "C" fn vramscope_detach(_: *const c_char) -> c_int {
    catch_panic_keep_errno(|| status_of(&worker_thread::start(&agent::BRIEF_THREAD, detach)))
        .unwrap_or(AttachStatus::Failed) as c_int
}

/// Has the waiting requests answered, in a process that keeps no thread for them. Returns 1 if it does keep one.
#[unsafe(no_mangle)]
extern "C" fn vramscope_wake(_: *const c_char) -> c_int {
    catch_panic_keep_errno(agent::wake).unwrap_or(false).into()
}

fn detach() {
    // At that poll, the main thread waits for this one.
    agent::request_poll();
    exported::remove();
    agent::detach_and(channel::close);
}

fn status_of(start: &Start) -> AttachStatus {
    match start {
        Start::Started => AttachStatus::Started,
        Start::Busy => AttachStatus::Busy,
        Start::NoThread => AttachStatus::Failed,
    }
}

/// This runs on a thread of the job's that may hold any of libcuda's locks, or Python's.
fn attach(socket: &str, expected: u64) -> AttachStatus {
    if worker_thread::is_running() {
        return AttachStatus::Busy;
    }
    if channel::has_live_collector() {
        return AttachStatus::AlreadyTraced;
    }
    prepare_lookups();
    HOOKS_PENDING.store(true, Relaxed);
    if !channel::open_to(socket.as_bytes()) {
        HOOKS_PENDING.store(false, Relaxed);
        return AttachStatus::NoCollector;
    }
    send(Message::InventoryBegin {});
    discovery::announce();
    let status = status_of(&worker_thread::start(&ATTACH_THREAD, move || {
        let outcome = catch_panic_keep_errno(|| send_inventory(expected)).unwrap_or(Inventory::Failed);
        // First, so that the collector knows by the inventory's end whether there is a thread to ask.
        match outcome {
            Inventory::Whole => agent::driver_changed(),
            Inventory::NoCuda => agent::request_poll(),
            Inventory::UnknownLayout | Inventory::Failed => exported::remove(),
        }
        send(Message::InventoryEnd { outcome });
        if !exported::are_installed() {
            channel::close();
        }
    }));
    if status != AttachStatus::Started {
        channel::close();
    }
    status
}

/// Makes up for what preloading would have given this library: a place in the search order, and a name.
fn prepare_lookups() {
    let mut own = abi::Dl_info::default();
    // SAFETY: `own` is a Dl_info. A handle is a `link_map`, whose second word is the object's name. The
    // loader frees that name only when it unloads the object, which this one forbids.
    unsafe {
        let global = abi::dlopen(ptr::null(), abi::RTLD_LAZY | abi::RTLD_NOLOAD);
        if global != 0 && lookup::symbol(global, c"vramscope_attach").is_none() {
            lookup::search_next_in(global);
        }
        // It was loaded by the number of a descriptor, which now leads debuggers and our collector to some other file.
        if abi::dladdr(prepare_lookups as *const () as u64, &raw mut own) != 0
            && CStr::from_ptr(own.dli_fname).to_bytes().starts_with(b"/proc/")
            && let Some(handle) =
                (abi::dlopen(own.dli_fname, abi::RTLD_LAZY | abi::RTLD_NOLOAD) as *mut [*const c_char; 2]).as_mut()
        {
            handle[1] = c"libvramscope-attached.so".as_ptr();
        }
    }
}

/// Puts the hooks in, and then lists the GPU memory that is already there. `expected` is NVML's figure for it.
fn send_inventory(expected: u64) -> Inventory {
    let is_hooked = exported::install();
    HOOKS_PENDING.store(false, Relaxed);
    if !is_hooked {
        return Inventory::Failed;
    }
    let list = || {
        let walk = Walk::begin();
        let devices = walk.devices()?;
        (0..).zip(&devices).for_each(|(ordinal, device)| name_device(ordinal, device));
        walk.allocations(&devices, expected, |Allocation { root, parent, handle, size, in_host }| {
            send(Message::FoundAllocation { root, parent, handle, size, in_host });
        })?;
        Ok(devices.first().map(|device| device.client.name_instances()).is_some())
    };
    match list() {
        Ok(true) => {
            list_mappings();
            Inventory::Whole
        }
        Ok(false) => Inventory::NoCuda,
        Err(UnknownLayout) => Inventory::UnknownLayout,
    }
}

/// The kernel does not say which instance a device's handle is of, so it gets a number that no real instance has.
fn name_device(ordinal: u32, device: &Device) {
    let (mut uuid, instance) = ([0u8; 16], u32::MAX - ordinal);
    // SAFETY: it writes 16 bytes.
    if unsafe { devices::call_driver(c"cuDeviceGetUuid", [address(&raw mut uuid), ordinal.into(), 0, 0]) }.is_some() {
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let text = ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
        send(Message::Ordinal { ordinal, uuid: &uuid });
        send(Message::GpuUuid { instance, uuid: text.as_bytes() });
        send(Message::DeviceHandle { root: device.client.root, handle: device.handle, instance });
    }
}

/// Device addresses lie in ranges that the driver has reserved with no access, and are mapped in pages of 2 MiB.
fn list_mappings() {
    const PAGE: u64 = 2 << 20;
    const ON_DEVICE: u64 = 2;
    /// The kind of memory, the device's ordinal, and the mapping's size, start and physical block.
    const ATTRIBUTES: [u32; 5] = [2, 9, 18, 19, 20];
    /// A sanitizer or a language's runtime can reserve terabytes. No range of the driver's is this long.
    const LONGEST_RANGE: u64 = 4 << 40;
    let Some(pointers) = Pointers::new() else { return };
    let reserved = regions::all().into_iter().filter(|region| &region.access == b"---p").map(|region| region.range);
    for range in reserved.filter(|range| (PAGE..=LONGEST_RANGE).contains(&(range.end - range.start))) {
        let mut at = range.start.next_multiple_of(PAGE);
        while at < range.end {
            let mut end = at + 1;
            if let Some([ON_DEVICE, ordinal, size @ (1..), address, block]) = pointers.attributes(at, ATTRIBUTES) {
                wait_for_room();
                send(Message::FoundMapping { address, size, block, ordinal: ordinal as u32 });
                end = end.max(address.saturating_add(size));
            }
            at = end.min(range.end).next_multiple_of(PAGE);
        }
    }
}

/// An expandable pool is mapped page by page, which can be more messages than the ring holds.
fn wait_for_room() {
    while channel::has_live_collector() && channel::ring().is_some_and(|ring| !ring.has_room()) {
        sys::sleep(1_000_000);
    }
}
