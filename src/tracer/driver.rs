//! The driver's entry points: addresses inside its own blocks, uploads, and what its start-up costs the host.
//!
//! The CUDA runtime finds them through `dlsym` and `cuGetProcAddress`, which hand out our hooks.
//! A program linked to `libcuda` finds the same names exported here.

use std::{
    cell::Cell,
    ffi::CStr,
    mem,
    sync::atomic::{
        AtomicBool, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use crate::{
    agent,
    channel::{self, send},
    cpython::mix,
    harmless, heap, ioctl,
    lookup::{self, Cached},
    native_stack, python_stack, sys, torch,
    wire::{Kind, Stage, Via},
};

const LIBRARY: &CStr = c"libcuda.so.1";
const OUT_OF_MEMORY: u32 = 2;
const NOT_INITIALIZED: u32 = 3;

/// No entry point takes more, and none takes a float. Passing on what lies past the real ones does no harm.
type Arguments = [u64; 11];
type Entry = unsafe extern "C-unwind" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u32;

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
    Map,
    Unmap,
    Upload,
    /// Either end may be the host's.
    Copy,
    Wait,
}

macro_rules! entry_points {
    ($($role:expr => $($name:ident)+;)+) => {
        #[allow(non_camel_case_types)]
        enum Index { $($($name,)+)+ }

        const ENTRIES: &[(&str, Role, Entry)] = &[
            $($((concat!(stringify!($name), "\0"), $role, hook::<{ Index::$name as usize }, false>),)+)+
        ];

        $($(
            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name(
                a0: u64, a1: u64, a2: u64, a3: u64, a4: u64, a5: u64, a6: u64, a7: u64, a8: u64, a9: u64, a10: u64,
            ) -> u32 {
                // SAFETY: the job's own arguments.
                unsafe { hook::<{ Index::$name as usize }, true>(a0, a1, a2, a3, a4, a5, a6, a7, a8, a9, a10) }
            }
        )+)+
    };
}

entry_points! {
    Role::FindEntry => cuGetProcAddress cuGetProcAddress_v2;
    Role::Init => cuInit;
    Role::MakeContext(1) => cuDevicePrimaryCtxRetain;
    Role::MakeContext(2) => cuCtxCreate_v2;
    Role::MakeContext(3) => cuCtxCreate_v4;
    Role::MakeContext(4) => cuCtxCreate_v3;
    Role::EndContext => cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxReset_v2 cuCtxDestroy_v2;
    Role::Load => cuModuleLoad cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary cuModuleUnload
        cuLibraryLoadData cuLibraryLoadFromFile cuLibraryUnload;
    Role::UseKernel(0) => cuLaunchKernel cuLaunchKernel_ptsz;
    Role::UseKernel(1) => cuLaunchKernelEx cuLaunchKernelEx_ptsz cuKernelGetFunction cuLibraryGetModule;
    Role::UseKernel(2) => cuModuleGetFunction cuLibraryGetKernel;
    Role::Allocate(Via::Plain) => cuMemAlloc_v2;
    Role::Allocate(Via::Pooled) => cuMemAllocAsync cuMemAllocAsync_ptsz cuMemAllocFromPoolAsync
        cuMemAllocFromPoolAsync_ptsz;
    Role::Allocate(Via::Handle) => cuMemCreate;
    Role::AllocatePitch => cuMemAllocPitch_v2;
    Role::Release => cuMemFree_v2 cuMemFreeAsync cuMemFreeAsync_ptsz cuMemRelease;
    Role::Map => cuMemMap;
    Role::Unmap => cuMemUnmap;
    Role::Upload => cuMemcpyHtoD_v2 cuMemcpyHtoD_v2_ptds cuMemcpyHtoDAsync_v2 cuMemcpyHtoDAsync_v2_ptsz;
    Role::Copy => cuMemcpy cuMemcpy_ptds cuMemcpyAsync cuMemcpyAsync_ptsz;
    Role::Wait => cuGraphLaunch cuGraphLaunch_ptsz cuStreamSynchronize cuStreamSynchronize_ptsz;
}

/// Each entry point's address in the driver itself.
static IN_DRIVER: [AtomicU64; ENTRIES.len()] = [const { AtomicU64::new(0) }; ENTRIES.len()];
/// The same, but through the job's own interposer if it has one.
static NEXT: [Cached; ENTRIES.len()] = [const { Cached::new() }; ENTRIES.len()];

thread_local!(static INSIDE: Cell<bool> = const { Cell::new(false) });

fn name(index: usize) -> &'static CStr {
    CStr::from_bytes_until_nul(ENTRIES[index].0.as_bytes()).unwrap_or_default()
}

pub fn is_hooked(wanted: &CStr) -> bool {
    ENTRIES.iter().any(|entry| entry.0.as_bytes() == wanted.to_bytes_with_nul())
}

pub fn is_loaded() -> bool {
    static RESOLVED: AtomicBool = AtomicBool::new(false);
    if !RESOLVED.load(Acquire) {
        const LAZY_NOLOAD: i32 = 1 | 4;
        // SAFETY: the name is a C string. The handle is kept, so that the addresses stay good.
        let handle = unsafe { sys::dlopen(LIBRARY.as_ptr(), LAZY_NOLOAD) };
        if handle == 0 {
            sys::dlerror();
            return false;
        }
        for (index, slot) in IN_DRIVER.iter().enumerate() {
            slot.store(lookup::symbol(handle, name(index)).unwrap_or(0), Relaxed);
        }
        RESOLVED.store(true, Release);
    }
    true
}

/// Our hook for a function of the driver, or else the function.
pub fn swap(address: u64) -> u64 {
    let index = (address != 0 && is_loaded()).then(|| IN_DRIVER.iter().position(|slot| slot.load(Relaxed) == address));
    index.flatten().map_or(address, |index| ENTRIES[index].2 as usize as u64)
}

#[allow(clippy::too_many_arguments, reason = "the most that an entry point takes")]
unsafe extern "C-unwind" fn hook<const INDEX: usize, const EXPORTED: bool>(
    a0: u64,
    a1: u64,
    a2: u64,
    a3: u64,
    a4: u64,
    a5: u64,
    a6: u64,
    a7: u64,
    a8: u64,
    a9: u64,
    a10: u64,
) -> u32 {
    if let (Role::UseKernel(kernel), false) = (const { ENTRIES[INDEX].1 }, EXPORTED) {
        // Nearly every call is a launch of a kernel that is loaded already, so that path is short and ends in a jump.
        if channel::has_seen(mix(INDEX as u64, [a0, a1, a2][kernel])) {
            agent::tick_if_due();
            // SAFETY: the job's own arguments go to the function that this hook was handed out for.
            return unsafe {
                mem::transmute::<u64, Entry>(IN_DRIVER[INDEX].load(Relaxed))(
                    a0, a1, a2, a3, a4, a5, a6, a7, a8, a9, a10,
                )
            };
        }
    }
    // SAFETY: the job's own arguments.
    unsafe { pass_on(INDEX, EXPORTED, &[a0, a1, a2, a3, a4, a5, a6, a7, a8, a9, a10]) }
}

unsafe fn pass_on(index: usize, exported: bool, arguments: &Arguments) -> u32 {
    let in_driver = || Some(IN_DRIVER[index].load(Relaxed)).filter(|&address| address != 0);
    let target = if exported {
        NEXT[index].get(|| lookup::symbol(sys::RTLD_NEXT, name(index)).or_else(|| is_loaded().then(in_driver)?))
    } else {
        in_driver()
    };
    let Some(target) = target else { return NOT_INITIALIZED };
    let role = ENTRIES[index].1;
    // An interposer that sits between two of our hooks would have its call counted twice.
    let outermost = !INSIDE.replace(true);
    let heap_before = outermost.then(|| harmless(|| before(index, role, arguments))).flatten().flatten();
    let [a0, a1, a2, a3, a4, a5, a6, a7, a8, a9, a10] = *arguments;
    // SAFETY: the job's own arguments go to the function that they were meant for.
    let status = unsafe { mem::transmute::<u64, Entry>(target)(a0, a1, a2, a3, a4, a5, a6, a7, a8, a9, a10) };
    if outermost {
        INSIDE.set(false);
        harmless(|| {
            if let Some((stage, bytes)) = heap_before {
                heap::report_change(stage, bytes);
            }
            // SAFETY: these are the arguments and the status of a call in that role.
            unsafe { after(role, arguments, status) };
        });
    }
    status
}

/// The heap's size, if this call may move it.
fn before(index: usize, role: Role, arguments: &Arguments) -> Option<(Stage, u64)> {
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
            send(Kind::Release, &arguments[..1]);
            return None;
        }
        Role::Unmap => {
            send(Kind::Unmap, &arguments[..2]);
            return None;
        }
        _ => return None,
    };
    Some((stage, heap::anonymous_bytes()?))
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
        (Role::Init, 0) => name_devices(),
        (Role::Allocate(via), 0 | OUT_OF_MEMORY) => {
            // SAFETY: `cuMemCreate` has accepted these properties: a type, handle types, a location's type and id.
            let location = (via == Via::Handle).then(|| unsafe { *(third as *const [u32; 4]) });
            let ordinal = match location {
                Some([_, _, 1, device]) => device.into(),
                Some(_) => return,
                None => current_device(),
            };
            allocated(via, (status == 0).then(|| result(first)), second, ordinal);
        }
        (Role::AllocatePitch, 0 | OUT_OF_MEMORY) => {
            let width = if status == 0 { result(second) } else { third };
            allocated(Via::Plain, (status == 0).then(|| result(first)), width.saturating_mul(fourth), current_device());
        }
        (Role::MakeContext(device), OUT_OF_MEMORY) => refused_inside(u64::from(arguments[device] as u32)),
        (Role::Load | Role::UseKernel(_), OUT_OF_MEMORY) => refused_inside(current_device()),
        (Role::Map, 0) => drop(send(Kind::Map, &[first, second, fourth])),
        (Role::Upload, 0) => drop(send(Kind::Upload, &[first, third])),
        (Role::Copy, 0) => drop(send(Kind::Upload, &[first, third, second])),
        (Role::UseKernel(_) | Role::Wait, _) => agent::tick(sys::now()),
        _ => {}
    }
}

/// A call that names no size has failed for want of memory: only the kernel's side knows how much.
fn refused_inside(ordinal: u64) {
    if let Some(size) = ioctl::take_refused() {
        allocated(Via::Plain, None, size, ordinal);
    }
}

fn allocated(via: Via, address: Option<u64>, size: u64, ordinal: u64) {
    let stack = python_stack::capture();
    let Some(address) = address else {
        send(Kind::Refused, &[size, ordinal, stack, 0]);
        return;
    };
    let depth = if via == Via::Pooled { native_stack::SHALLOW } else { native_stack::DEEP };
    native_stack::send_with_callers(Kind::Buffer, &[via as u64, address, size, ordinal, stack], depth);
    agent::tick(sys::now());
}

/// Calls a query of the driver that writes its answer to its first argument.
fn ask<T: Default>(query: &Cached, name: &CStr, argument: u32) -> Option<T> {
    let mut answer = T::default();
    let function = query.get(|| lookup::symbol_in(LIBRARY, name))?;
    // SAFETY: each caller names a query of this shape, with `T` as the type of its answer.
    let status =
        unsafe { mem::transmute::<u64, unsafe extern "C" fn(*mut T, u32) -> u32>(function)(&raw mut answer, argument) };
    (status == 0).then_some(answer)
}

fn current_device() -> u64 {
    static QUERY: Cached = Cached::new();
    ask::<u32>(&QUERY, c"cuCtxGetDevice", 0).unwrap_or(0).into()
}

/// CUDA numbers devices in its own order, which `CUDA_VISIBLE_DEVICES` changes again: only UUIDs match NVML's.
fn name_devices() {
    static COUNT: Cached = Cached::new();
    static UUID: Cached = Cached::new();
    for ordinal in 0..ask::<u32>(&COUNT, c"cuDeviceGetCount", 0).unwrap_or(0) {
        channel::once(mix(Kind::Ordinal as u64, u64::from(ordinal) << 32), || {
            ask::<[u8; 16]>(&UUID, c"cuDeviceGetUuid", ordinal)
                .is_some_and(|uuid| channel::send_text(Kind::Ordinal, &[ordinal.into()], &uuid))
        });
    }
}
