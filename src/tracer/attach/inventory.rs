//! Lists the GPU memory that the process has now, whenever it was allocated.
//!
//! The kernel's driver answers read-only queries about any handle of a client, and libcuda numbers its handles upwards
//! from a round base. The descriptor and the client are learnt by watching one harmless call of libcuda's.

use std::{
    cell::Cell,
    ffi::{CStr, c_int},
    mem,
    sync::{
        Mutex, PoisonError,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use crate::{
    process::devices::call_driver,
    sys::{self, lookup},
};

const LIBRARY: &CStr = c"libcuda.so.1";
const CONTROL: u64 = 0xc020_462a;
const HOST_MEMORY: u32 = 0x3e;
const GPU_MEMORY: u32 = 0x40;
const SUBDEVICE: u32 = 0x2080;
/// The walk ends after so many unused numbers in a row, if it has found exactly what NVML counts.
const SHORT_GAP: u32 = 512;
/// If it has found more, the job may have grown since NVML was read, and the sum does not show that nothing is missing.
/// The longest gap that was seen on a real GPU was about 7,300.
const LONG_GAP: u32 = 16_384;
/// If it has found less, it also goes on for this long, in nanoseconds. Freed handles can leave a gap of any length.
const SEARCH_TIME: u64 = 1_000_000_000;
/// Each query waits for the driver's lock, so a long gap takes seconds to cross while other jobs are allocating.
const LONGEST_WALK: u64 = 8_000_000_000;

type Ioctl = unsafe extern "C-unwind" fn(c_int, u64, u64) -> c_int;

/// The `ioctl` to which `watch_ioctl` passes libcuda's calls.
static NEXT: AtomicU64 = AtomicU64::new(0);
/// The PID of the process while it is being walked, so that a forked child does not think that it is.
static WALKING: AtomicU64 = AtomicU64::new(0);
/// During a walk, keeps a handle from being freed between our finding it and our reporting it.
static HANDLES: Mutex<()> = Mutex::new(());

thread_local!(static LAST_SEEN: Cell<Option<(Client, u32)>> = const { Cell::new(None) });

pub fn pass_calls_to(next: u64) {
    NEXT.store(next, Release);
}

/// The hook for libcuda's `ioctl` slot, without which no client is found. `pass_calls_to` comes first.
pub fn hook() -> u64 {
    watch_ioctl as *const () as u64
}

unsafe extern "C-unwind" fn watch_ioctl(descriptor: c_int, request: u64, argument: u64) -> c_int {
    let is_walking = WALKING.load(Relaxed) != 0 && WALKING.load(Relaxed) == sys::process_id();
    let changes_handles = request >> 8 & 0xff == u64::from(b'F') && matches!(request & 0xff, 0x29 | 0x2b);
    let _held = (is_walking && changes_handles).then(|| HANDLES.lock());
    // SAFETY: the job's own arguments go to the function that they were meant for. A control call that succeeded
    // starts with a client and an object.
    unsafe {
        let result = mem::transmute::<u64, Ioctl>(NEXT.load(Acquire))(descriptor, request, argument);
        if is_walking && request as u32 == CONTROL as u32 && result == 0 {
            let [root, object] = (argument as *const [u32; 2]).read_unaligned();
            if object != root {
                LAST_SEEN.set(Some((Client { descriptor, root }, object)));
            }
        }
        result
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Client {
    descriptor: c_int,
    pub root: u32,
}

/// One physical allocation.
pub struct Allocation {
    pub root: u32,
    pub parent: u32,
    pub handle: u32,
    pub size: u64,
    pub in_host: bool,
}

impl Client {
    /// A control call. `None` if the kernel refuses it, as it does for an unused handle or a wrong size.
    fn control<T>(self, object: u32, command: u32, parameters: &mut T) -> Option<()> {
        let ids = u64::from(object) << 32 | u64::from(self.root);
        let mut call = [ids, command.into(), sys::address(&raw mut *parameters), size_of::<T>() as u64];
        // SAFETY: the array has the layout of a control call, and the kernel checks the size of its parameters.
        let result = unsafe {
            mem::transmute::<u64, Ioctl>(NEXT.load(Acquire))(self.descriptor, CONTROL, sys::address(&raw mut call))
        };
        (result == 0 && call[3] >> 32 == 0).then_some(())
    }

    fn handle_info(self, handle: u32, index: u64) -> Option<u32> {
        let mut query = [index << 32 | u64::from(handle), 0];
        self.control(self.root, 0xd02, &mut query).map(|()| query[1] as u32)
    }

    fn parent(self, handle: u32) -> Option<u32> {
        self.handle_info(handle, 1)
    }

    fn class(self, handle: u32) -> Option<u32> {
        self.handle_info(handle, 2)
    }

    fn allocation(self, handle: u32, in_host: bool) -> Option<Allocation> {
        const SIZE_IN_PAGES: u32 = 7;
        let mut answer = [SIZE_IN_PAGES, 0];
        self.control(handle, 0x41_0110, &mut [1, sys::address(&raw mut answer)])?;
        Some(Allocation {
            root: self.root,
            parent: self.parent(handle)?,
            handle,
            size: u64::from(answer[1]) << 12,
            in_host,
        })
    }

    /// Repeats the queries of `cuInit` from which the `ioctl` hook learns each GPU's instance, for devices opened later.
    pub fn name_instances(self) {
        const ATTACHED_IDS: u32 = 0x201;
        const ID_INFO: u32 = 0x205;
        let mut ids = [u32::MAX; 32];
        self.control(self.root, ATTACHED_IDS, &mut ids);
        for id in ids.into_iter().take_while(|&id| id != u32::MAX) {
            self.control(self.root, ID_INFO, &mut [id, 0, 0, 0, 0, 0, 0, 0]);
        }
    }
}

/// A GPU as the kernel's driver knows it.
pub struct Device {
    pub client: Client,
    pub handle: u32,
}

/// The driver does not answer in the way that every known version does.
pub struct UnknownLayout;

/// While one exists, the job's allocations wait for each single query. One thread at a time may have one.
pub struct Walk(());

impl Walk {
    pub fn begin() -> Self {
        WALKING.store(sys::process_id(), Relaxed);
        Self(())
    }

    /// In CUDA's order. There are none in a process that has not started CUDA, and this does not start it.
    #[allow(clippy::unused_self, reason = "calls are watched only during a walk")]
    pub fn devices(&self) -> Result<Vec<Device>, UnknownLayout> {
        // The one attribute that libcuda asks of the kernel every time. It needs no context.
        const CLOCK_RATE: u64 = 13;
        let (mut count, mut rate) = (0u32, 0u32);
        // SAFETY: it writes one integer.
        unsafe { call_driver(c"cuDeviceGetCount", [sys::address(&raw mut count), 0, 0, 0]) };
        let device = |ordinal: u32| {
            LAST_SEEN.take();
            // SAFETY: it writes one integer.
            unsafe {
                call_driver(c"cuDeviceGetAttribute", [sys::address(&raw mut rate), CLOCK_RATE, ordinal.into(), 0])
            }?;
            let (client, seen) = LAST_SEEN.take()?;
            Some(Device { client, handle: if client.class(seen)? == SUBDEVICE { client.parent(seen)? } else { seen } })
        };
        (0..count).map(device).collect::<Option<_>>().ok_or(UnknownLayout)
    }

    /// Hands `each` every allocation of GPU memory, and gives their sum. `expected` is NVML's figure for the process.
    /// Memory imported from another process is among them, though NVML does not count it. So is what the driver has of
    /// the host's RAM, which is in the sum only if there is no other, as on GB10.
    #[allow(clippy::unused_self, reason = "handles are held still only during a walk")]
    pub fn allocations(
        &self,
        devices: &[Device],
        expected: u64,
        mut each: impl FnMut(Allocation),
    ) -> Result<u64, UnknownLayout> {
        // For each client: the next handle to try, and how many before it were unused.
        let mut places: Vec<(Client, u32, u32)> = Vec::new();
        for device in devices {
            if places.iter().all(|&(client, ..)| client != device.client) {
                places.push((device.client, device.handle & !0xffff, 0));
            }
        }
        let (mut sums, start) = ([0; 2], sys::now());
        let sum = |[in_gpu, in_host]: [u64; 2]| if in_gpu == 0 && expected > 0 { in_host } else { in_gpu };
        let goes_on = |sum: u64, gap: u32| match gap {
            ..SHORT_GAP => true,
            SHORT_GAP..LONG_GAP => sum != expected && sys::now() - start < LONGEST_WALK,
            LONG_GAP.. => sum < expected && sys::now() - start < SEARCH_TIME,
        };
        while places.iter().any(|&(.., gap)| goes_on(sum(sums), gap)) {
            for (client, handle, gap) in &mut places {
                let class = client.class(*handle);
                // The lock is not fair, so taking it for every unused number could stall the job for the whole walk.
                if let Some(HOST_MEMORY | GPU_MEMORY) = class {
                    let in_host = class == Some(HOST_MEMORY);
                    let _held = HANDLES.lock().unwrap_or_else(PoisonError::into_inner);
                    match client.allocation(*handle, in_host) {
                        Some(allocation) => {
                            sums[usize::from(in_host)] += allocation.size;
                            each(allocation);
                        }
                        // The job has freed it since its class was read.
                        None if in_host || client.class(*handle) != class => {}
                        None => return Err(UnknownLayout),
                    }
                }
                (*handle, *gap) = (handle.wrapping_add(1), if class.is_some() { 0 } else { *gap + 1 });
            }
        }
        Ok(sum(sums))
    }
}

impl Drop for Walk {
    fn drop(&mut self) {
        WALKING.store(0, Relaxed);
    }
}

/// Asks `cuPointerGetAttributes`, which needs no current context, and gives zeros for an address that it does not know.
pub struct Pointers(unsafe extern "C" fn(u32, *const u32, *const *mut u64, u64) -> u32);

impl Pointers {
    pub fn new() -> Option<Self> {
        let function = lookup::symbol_in(LIBRARY, c"cuPointerGetAttributes")?;
        // SAFETY: that is its signature.
        Some(Self(unsafe { mem::transmute::<u64, unsafe extern "C" fn(_, _, _, _) -> _>(function) }))
    }

    /// No attribute that is asked for may be wider than a word.
    pub fn attributes<const N: usize>(&self, address: u64, attributes: [u32; N]) -> Option<[u64; N]> {
        let mut values = [0; N];
        let places = values.each_mut().map(|value| &raw mut *value);
        // SAFETY: there is a place for each attribute.
        (unsafe { self.0(N as u32, attributes.as_ptr(), places.as_ptr(), address) } == 0).then_some(values)
    }
}
