//! The driver's entry points: addresses inside its own blocks, uploads, and what its start-up costs the host.
//!
//! The CUDA runtime finds them through `dlsym` and `cuGetProcAddress`, which hand out our hooks.
//! A program linked to `libcuda` finds the same names exported here.

mod signs;

use std::{
    cell::Cell,
    ffi::CStr,
    sync::atomic::{
        AtomicBool, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use super::{heap::Pause, internal_calls, ioctl, torch};
use crate::{
    agent,
    channel::{self, send},
    cpython::mix,
    process::{
        captures,
        devices::{current_device, name_devices},
        heap, native_stack,
    },
    python::stack,
    sys::{
        self, abi, catch_panic_keep_errno,
        lookup::{self, Cached},
    },
    wire::{Message, Stage, Via},
};

const LIBRARY: &CStr = c"libcuda.so.1";
const OUT_OF_MEMORY: u32 = 2;
const NOT_INITIALIZED: u32 = 3;
/// The types of location that are a GPU's own memory.
const ON_DEVICE: u32 = 1;
const IN_LOCALITY_DOMAIN: u32 = 6;

/// A call's arguments, padded with zeroes. No role reads past the fifth, and no entry point takes a float.
type Arguments = [u64; 5];

/// Whether the caller waits for a copy, or puts it on a stream.
type Waits = bool;

#[derive(Clone, Copy)]
enum Role {
    FindEntry,
    Init,
    /// On the device that the argument at this index names.
    MakeContext(usize),
    EndContext,
    Load,
    /// Loads a kernel the first time that it sees the argument at this index.
    UseKernel(usize),
    Allocate(Via),
    AllocatePitch,
    Release,
    AllocateManaged,
    /// Gives out a handle to the buffer whose address is the second argument.
    ExportBuffer,
    /// Gives out a handle that can outlive everything that this process has of the memory.
    ExportHandle,
    Map,
    Unmap,
    Upload(Waits),
    /// Either end may be the host's.
    Copy(Waits),
    /// The same, for arrays of destinations, sources and sizes.
    CopyMany,
    Wait,
    BeginCapture,
    EndCapture,
}

struct Entry {
    /// Ends in NUL.
    name: &'static str,
    role: Role,
    hook: fn() -> u64,
}

/// Declares each entry point with its own arguments, and makes two hooks for it: one that is exported under the
/// driver's name, and one that `dlsym` and `cuGetProcAddress` hand out.
macro_rules! entry_points {
    ($($role:expr => $($name:ident($($argument:ident)+))+;)+) => {
        #[allow(non_camel_case_types)]
        enum Index { $($($name,)+)+ }

        const ENTRIES: &[Entry] = &[$($(
            Entry { name: concat!(stringify!($name), "\0"), role: $role, hook: || $name::hook::<false> as *const () as u64 },
        )+)+];

        $($(
            #[allow(non_snake_case, clippy::too_many_arguments)]
            mod $name {
                #[unsafe(no_mangle)]
                unsafe extern "C-unwind" fn $name($($argument: u64),+) -> u32 {
                    // SAFETY: the job's own arguments.
                    unsafe { hook::<true>($($argument),+) }
                }

                pub unsafe extern "C-unwind" fn hook<const EXPORTED: bool>($($argument: u64),+) -> u32 {
                    // SAFETY: the job's own arguments go to the function that they were meant for.
                    let call = |target| unsafe {
                        std::mem::transmute::<u64, unsafe extern "C-unwind" fn($($argument: u64),+) -> u32>(target)($($argument),+)
                    };
                    // SAFETY: these are the arguments of that entry point.
                    unsafe { super::intercept::<{ super::Index::$name as usize }, EXPORTED>(&[$($argument),+], call) }
                }
            }
        )+)+
    };
}

entry_points! {
    Role::FindEntry => cuGetProcAddress(name out version flags) cuGetProcAddress_v2(name out version flags status);
    Role::Init => cuInit(flags);
    Role::MakeContext(1) => cuDevicePrimaryCtxRetain(out device);
    Role::MakeContext(2) => cuCtxCreate_v2(out flags device);
    Role::MakeContext(3) => cuCtxCreate_v4(out parameters flags device);
    Role::MakeContext(4) => cuCtxCreate_v3(out parameters count flags device);
    Role::EndContext => cuDevicePrimaryCtxRelease_v2(device) cuDevicePrimaryCtxReset_v2(device) cuCtxDestroy_v2(context);
    Role::Load => cuModuleLoad(out path) cuModuleLoadData(out image) cuModuleLoadDataEx(out image count options values)
        cuModuleLoadFatBinary(out image) cuModuleUnload(module) cuLibraryUnload(library)
        cuLibraryLoadData(out image jit_options jit_values jit_count options values count)
        cuLibraryLoadFromFile(out path jit_options jit_values jit_count options values count);
    Role::UseKernel(0) => cuLaunchKernel(kernel grid_x grid_y grid_z block_x block_y block_z shared stream values extra)
        cuLaunchKernel_ptsz(kernel grid_x grid_y grid_z block_x block_y block_z shared stream values extra);
    Role::UseKernel(1) => cuLaunchKernelEx(config kernel values extra) cuLaunchKernelEx_ptsz(config kernel values extra)
        cuKernelGetFunction(out kernel) cuLibraryGetModule(out library);
    Role::UseKernel(2) => cuModuleGetFunction(out module name) cuLibraryGetKernel(out library name);
    Role::Allocate(Via::Plain) => cuMemAlloc_v2(out size);
    Role::Allocate(Via::Pooled) => cuMemAllocAsync(out size stream) cuMemAllocAsync_ptsz(out size stream)
        cuMemAllocFromPoolAsync(out size pool stream) cuMemAllocFromPoolAsync_ptsz(out size pool stream);
    Role::Allocate(Via::Handle) => cuMemCreate(out size properties flags);
    Role::AllocatePitch => cuMemAllocPitch_v2(out pitch width height element);
    Role::Release => cuMemFree_v2(address) cuMemFreeAsync(address stream) cuMemFreeAsync_ptsz(address stream)
        cuMemRelease(handle);
    Role::AllocateManaged => cuMemAllocManaged(out size flags);
    Role::ExportBuffer => cuIpcGetMemHandle(out address) cuMemPoolExportPointer(out address);
    Role::ExportHandle => cuMemExportToShareableHandle(out handle kind flags);
    Role::Map => cuMemMap(address size offset handle flags);
    Role::Unmap => cuMemUnmap(address size);
    Role::Upload(true) => cuMemcpyHtoD_v2(to from size) cuMemcpyHtoD_v2_ptds(to from size);
    Role::Upload(false) => cuMemcpyHtoDAsync_v2(to from size stream) cuMemcpyHtoDAsync_v2_ptsz(to from size stream);
    Role::Copy(true) => cuMemcpy(to from size) cuMemcpy_ptds(to from size);
    Role::Copy(false) => cuMemcpyAsync(to from size stream) cuMemcpyAsync_ptsz(to from size stream)
        cuMemcpyWithAttributesAsync(to from size attributes stream)
        cuMemcpyWithAttributesAsync_ptsz(to from size attributes stream);
    Role::CopyMany => cuMemcpyBatchAsync(to from sizes count attributes indexes attribute_count failed stream)
        cuMemcpyBatchAsync_ptsz(to from sizes count attributes indexes attribute_count failed stream)
        cuMemcpyBatchAsync_v2(to from sizes count attributes indexes attribute_count stream)
        cuMemcpyBatchAsync_v2_ptsz(to from sizes count attributes indexes attribute_count stream);
    Role::BeginCapture => cuStreamBeginCapture(stream) cuStreamBeginCapture_ptsz(stream)
        cuStreamBeginCapture_v2(stream mode) cuStreamBeginCapture_v2_ptsz(stream mode)
        cuStreamBeginCaptureToGraph(stream graph nodes edges count mode)
        cuStreamBeginCaptureToGraph_ptsz(stream graph nodes edges count mode);
    Role::EndCapture => cuStreamEndCapture(stream out) cuStreamEndCapture_ptsz(stream out);
    Role::Wait => cuGraphLaunch(graph stream) cuGraphLaunch_ptsz(graph stream) cuStreamSynchronize(stream)
        cuStreamSynchronize_ptsz(stream);
}

/// Each entry point's address in the driver itself.
static IN_DRIVER: [AtomicU64; ENTRIES.len()] = [const { AtomicU64::new(0) }; ENTRIES.len()];
/// The same, but through the job's own interposer if it has one.
static NEXT: [Cached; ENTRIES.len()] = [const { Cached::new() }; ENTRIES.len()];

thread_local!(static INSIDE: Cell<bool> = const { Cell::new(false) });

fn name(index: usize) -> &'static CStr {
    CStr::from_bytes_until_nul(ENTRIES[index].name.as_bytes()).unwrap_or_default()
}

pub fn is_hooked(wanted: &CStr) -> bool {
    ENTRIES.iter().any(|entry| entry.name.as_bytes() == wanted.to_bytes_with_nul())
}

pub fn is_loaded() -> bool {
    static RESOLVED: AtomicBool = AtomicBool::new(false);
    if !RESOLVED.load(Acquire) {
        // The handle is never closed, so that the addresses stay valid.
        let handle = lookup::open_if_loaded(LIBRARY);
        if handle == 0 {
            abi::dlerror();
            return false;
        }
        for (index, slot) in IN_DRIVER.iter().enumerate() {
            slot.store(lookup::symbol(handle, name(index)).unwrap_or(0), Relaxed);
        }
        let begins_capture =
            ENTRIES.iter().zip(&IN_DRIVER).filter(|(entry, _)| matches!(entry.role, Role::BeginCapture));
        captures::set_entry_points(begins_capture.flat_map(|(entry, slot)| [slot.load(Relaxed), (entry.hook)()]));
        RESOLVED.store(true, Release);
    }
    true
}

/// Our hook for a function of the driver, or else the function.
pub fn swap(address: u64) -> u64 {
    let index = (address != 0 && is_loaded()).then(|| IN_DRIVER.iter().position(|slot| slot.load(Relaxed) == address));
    index.flatten().map_or(address, |index| (ENTRIES[index].hook)())
}

/// `call` calls the function at an address with the job's arguments.
///
/// # Safety
/// `given` are the arguments of a call to the entry point at `INDEX`.
#[inline(always)]
#[allow(clippy::inline_always, reason = "the short path must end in a jump")]
unsafe fn intercept<const INDEX: usize, const EXPORTED: bool>(given: &[u64], call: impl Fn(u64) -> u32) -> u32 {
    if let (Role::UseKernel(kernel), false) = (const { ENTRIES[INDEX].role }, EXPORTED) {
        // Nearly every call is a launch of a kernel that is loaded already, so that path is kept short.
        if channel::has_seen(mix(INDEX as u64, given[kernel])) {
            agent::tick_if_due();
            return call(IN_DRIVER[INDEX].load(Relaxed));
        }
    }
    let arguments = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: the caller's promise.
    unsafe { pass_on(INDEX, EXPORTED, &arguments, &call) }
}

unsafe fn pass_on(index: usize, exported: bool, arguments: &Arguments, call: &dyn Fn(u64) -> u32) -> u32 {
    let in_driver = || Some(IN_DRIVER[index].load(Relaxed)).filter(|&address| address != 0);
    let target = if exported {
        NEXT[index].get(|| lookup::symbol(abi::RTLD_NEXT, name(index)).or_else(|| is_loaded().then(in_driver)?))
    } else {
        in_driver()
    };
    let Some(target) = target else { return NOT_INITIALIZED };
    let role = ENTRIES[index].role;
    // An interposer that sits between two of our hooks would have its call counted twice.
    let outermost = !INSIDE.replace(true);
    let heap_before = outermost.then(|| catch_panic_keep_errno(|| before(index, role, arguments))).flatten().flatten();
    let measuring = heap_before.map(|before| (before, sys::now(), Pause::begin()));
    let status = call(target);
    if outermost {
        INSIDE.set(false);
        catch_panic_keep_errno(|| {
            if let Some(((stage, before), began, pause)) = measuring {
                heap::report_change(stage, before, began, pause.end());
            }
            // SAFETY: these are the arguments and the status of a call in that role.
            unsafe { after(role, arguments, status) };
        });
    }
    status
}

/// Does what must come before the call. If the call may move the host's memory, gives `heap::resident_bytes` too.
fn before(index: usize, role: Role, arguments: &Arguments) -> Option<(Stage, [u64; 2])> {
    if let Role::BeginCapture = role {
        captures::before_begin();
    }
    channel::ring()?;
    let stage = match role {
        Role::Init | Role::MakeContext(_) | Role::EndContext => Stage::StartUp,
        Role::Load => Stage::Kernels,
        Role::UseKernel(kernel) => {
            let mut first = false;
            channel::once(mix(index as u64, arguments[kernel]), || {
                first = true;
                true
            });
            first.then_some(Stage::Kernels)?
        }
        // These go first: once the driver has them back, another thread may be given the same address.
        Role::Release => {
            torch::forget_workspace(arguments[0]);
            send(Message::Release { address: arguments[0] });
            return None;
        }
        Role::Unmap => {
            send(Message::Unmap { address: arguments[0], size: arguments[1] });
            return None;
        }
        _ => return None,
    };
    Some((stage, heap::resident_bytes()?))
}

unsafe fn after(role: Role, arguments: &Arguments, status: u32) {
    let [first, second, third, fourth, ..] = *arguments;
    // SAFETY: each role reads only the results that its entry points write when they succeed.
    let result = |pointer: u64| unsafe { *(pointer as *const u64) };
    match (role, status) {
        (Role::FindEntry, 0) if second != 0 => {
            // SAFETY: the driver has just written there.
            unsafe { *(second as *mut u64) = swap(result(second)) };
        }
        (Role::BeginCapture, 1..) => captures::note_ended(),
        (Role::EndCapture, _) if captures::has_ended(status) => captures::note_ended(),
        (Role::AllocateManaged, 0) => signs::note_managed_memory(),
        (Role::ExportBuffer, 0) => signs::note_exported_buffer(second),
        (Role::ExportHandle, 0) => signs::note_lasting_export(),
        (Role::Release, 0) => signs::note_freed_buffer(first),
        (Role::Init, 0) => name_devices(),
        (Role::Allocate(via), 0 | OUT_OF_MEMORY) => {
            // SAFETY: `cuMemCreate` has accepted these properties: a type, handle types, a location's type and id.
            let location = (via == Via::Handle).then(|| unsafe { *(third as *const [u32; 4]) });
            let ordinal = match location {
                Some([_, _, ON_DEVICE, device]) => device,
                Some([_, _, IN_LOCALITY_DOMAIN, device_and_domain]) => device_and_domain & 0xff,
                Some(_) => return,
                None => current_device(),
            };
            allocated(via, (status == 0).then(|| result(first)), second, ordinal);
        }
        (Role::AllocatePitch, 0 | OUT_OF_MEMORY) => {
            let width = if status == 0 { result(second) } else { third };
            allocated(Via::Plain, (status == 0).then(|| result(first)), width.saturating_mul(fourth), current_device());
        }
        (Role::MakeContext(device), OUT_OF_MEMORY) => refused_inside(arguments[device] as u32),
        (Role::Load | Role::UseKernel(_), OUT_OF_MEMORY) => refused_inside(current_device()),
        (Role::Map, 0) => drop(send(Message::Map { address: first, size: second, handle: fourth })),
        (Role::Upload(waits), 0) => uploaded(first, 0, third, waits),
        (Role::Copy(waits), 0) => uploaded(first, second, third, waits),
        (Role::CopyMany, 0) => {
            for index in 0..fourth {
                let [address, source, size] = [first, second, third].map(|array| result(array + 8 * index));
                uploaded(address, source, size, false);
            }
        }
        (Role::UseKernel(_) | Role::Wait, _) => agent::tick(sys::now()),
        _ => {}
    }
}

fn uploaded(address: u64, source: u64, size: u64, waits: Waits) {
    let stack = if waits { stack::capture() } else { 0 };
    send(Message::Upload { address, size, source, waits, stack });
}

/// A call that names no size has failed for want of memory: only the kernel's side knows how much.
fn refused_inside(ordinal: u32) {
    if let Some(size) = ioctl::take_refused() {
        allocated(Via::Plain, None, size, ordinal);
    }
}

fn allocated(via: Via, address: Option<u64>, size: u64, ordinal: u32) {
    if via != Via::Pooled && channel::ring().is_some() {
        internal_calls::install();
    }
    let stack = stack::capture();
    let Some(address) = address else {
        send(Message::Refused { size, ordinal, stack });
        return;
    };
    let depth = if via == Via::Pooled { native_stack::SHALLOW } else { native_stack::DEEP };
    native_stack::with_callers(depth, |callers| send(Message::Buffer { via, address, size, ordinal, stack, callers }));
    agent::tick(sys::now());
}
