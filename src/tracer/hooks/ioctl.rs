//! The driver's `ioctl` calls: a ledger of every physical allocation.
//!
//! Offsets follow NVIDIA's open kernel module headers, 515 to 595. A size that is not one of theirs is
//! reported and left unread.

use std::{cell::Cell, ffi::c_int, mem, slice};

use crate::{
    agent,
    channel::{self, send},
    cpython::mix,
    process::native_stack,
    python::stack,
    sys::{
        self, abi, arch, catch_panic_keep_errno,
        lookup::{self, Cached},
    },
    wire::Message,
};

const ALLOCATE_MEMORY: u64 = 0x27;
const FREE: u64 = 0x29;
const CONTROL: u64 = 0x2a;
const ALLOCATE: u64 = 0x2b;
const VIDEO_HEAP: u64 = 0x4a;

const HOST_MEMORY: u64 = 0x3e;
const GPU_MEMORY: u64 = 0x40;
const DEVICE: u64 = 0x80;
const NO_MEMORY: u64 = 0x51;

thread_local!(static REFUSED: Cell<u64> = const { Cell::new(0) });

/// The size that the kernel last refused this thread. The driver often recovers, so alone it is no failure.
pub fn take_refused() -> Option<u64> {
    Some(REFUSED.take()).filter(|&size| size > 0)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ioctl(descriptor: c_int, request: u64, argument: u64) -> c_int {
    let number = request & 0xff;
    let is_drivers = request >> 8 & 0xff == u64::from(b'F') && request >> 30 & 3 == 3 && argument != 0;
    let counted = is_drivers && matches!(number, ALLOCATE_MEMORY | FREE | ALLOCATE | VIDEO_HEAP);
    if counted {
        catch_panic_keep_errno(|| send(Message::Enter {}));
    }
    // SAFETY: the job's own arguments go to the function that they were meant for.
    let result = unsafe { next(descriptor, request, argument) };
    if is_drivers {
        catch_panic_keep_errno(|| {
            // SAFETY: the kernel has just read and written this many bytes there.
            let fields = (result == 0).then(|| unsafe { Fields::at(argument, request >> 16 & 0x3fff) });
            if fields.and_then(|fields| report(descriptor, request, fields)).is_none() && counted {
                send(Message::Leave {});
            }
        });
    }
    result
}

unsafe fn next(descriptor: c_int, request: u64, argument: u64) -> c_int {
    type Ioctl = unsafe extern "C-unwind" fn(c_int, u64, u64) -> c_int;
    static NEXT: Cached = Cached::new();
    // SAFETY: the caller's promise that these are the arguments of an `ioctl`.
    unsafe {
        match NEXT.get(|| lookup::symbol(abi::RTLD_NEXT, c"ioctl")) {
            Some(next) => mem::transmute::<u64, Ioctl>(next)(descriptor, request, argument),
            None => sys::call(arch::IOCTL, [descriptor as u64, request, argument]).map_or(-1, |result| result as c_int),
        }
    }
}

#[derive(Clone, Copy)]
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    unsafe fn at(address: u64, length: u64) -> Self {
        // SAFETY: the caller's promise that so many bytes are readable.
        Self(if address == 0 { &[] } else { unsafe { slice::from_raw_parts(address as *const u8, length as usize) } })
    }

    fn handle(self, offset: usize) -> Option<u32> {
        self.0.get(offset..)?.first_chunk().map(|bytes| u32::from_ne_bytes(*bytes))
    }

    fn int(self, offset: usize) -> Option<u64> {
        self.handle(offset).map(u64::from)
    }

    fn long(self, offset: usize) -> Option<u64> {
        self.0.get(offset..)?.first_chunk().map(|bytes| u64::from_ne_bytes(*bytes))
    }

    fn succeeded(self, status: usize) -> Option<()> {
        (self.int(status)? == 0).then_some(())
    }
}

/// `Some` if it sent an allocation or a free.
fn report(descriptor: c_int, request: u64, fields: Fields) -> Option<()> {
    match (request & 0xff, fields.0.len()) {
        (ALLOCATE, 32 | 40 | 48) => allocate(fields),
        (ALLOCATE_MEMORY, 48 | 56) => {
            fields.succeeded(40)?;
            let class = fields.int(12)?;
            allocated(fields, fields.handle(8)?, fields.long(32)?.wrapping_add(1), class, class != GPU_MEMORY)
        }
        (FREE, 16) => fields.succeeded(12).and_then(|()| freed(fields, 8)),
        (VIDEO_HEAP, 184) => video_heap(fields),
        (CONTROL, 32) => control(descriptor, request, fields).and(None),
        (ALLOCATE | ALLOCATE_MEMORY | FREE | VIDEO_HEAP, _) => {
            channel::once(request, || send(Message::UnknownLayout { request }));
            None
        }
        _ => None,
    }
}

fn allocate(fields: Fields) -> Option<()> {
    let class = fields.int(12).filter(|class| matches!(*class, HOST_MEMORY | GPU_MEMORY | DEVICE))?;
    let status = fields.int(match (fields.0.len(), driver_major()) {
        (32, ..535) => 24,
        (32, _) => 28,
        (40, ..525) => 32,
        (40, _) => 36,
        _ => 40,
    })?;
    let refused = status == NO_MEMORY && class == GPU_MEMORY;
    (status == 0 || refused).then_some(())?;
    // SAFETY: the kernel has read the call, so its parameters are those of its class, which are at least this long.
    let parameters = unsafe { Fields::at(fields.long(16)?, if class == DEVICE { 4 } else { 72 }) };
    if refused {
        REFUSED.set(parameters.long(64)?);
        return None;
    }
    if class == DEVICE {
        send(Message::DeviceHandle {
            root: fields.handle(0)?,
            handle: fields.handle(8)?,
            instance: parameters.handle(0)?,
        });
        return None;
    }
    allocated(fields, fields.handle(8)?, parameters.long(64)?, class, false)
}

fn video_heap(fields: Fields) -> Option<()> {
    const VIRTUAL_ONLY: u64 = 0x80000;
    /// Either bit says that the memory is not the GPU's.
    const ELSEWHERE: u64 = 3 << 25;
    fields.succeeded(20)?;
    match fields.int(8)? {
        2 if fields.int(52)? & VIRTUAL_ONLY == 0 && fields.int(56)? & ELSEWHERE == 0 => {
            allocated(fields, fields.handle(44)?, fields.long(88)?, GPU_MEMORY, false)
        }
        3 => freed(fields, 44),
        _ => None,
    }
}

/// Ties a device handle to a UUID. CUDA asks which instance each GPU is, but not for its UUID: that we ask ourselves.
fn control(descriptor: c_int, request: u64, fields: Fields) -> Option<bool> {
    const GPU_ID_INFO: [u64; 2] = [0x202, 0x205];
    const UUID_FROM_GPU_ID: u64 = 0x275;
    fields.int(8).filter(|command| GPU_ID_INFO.contains(command))?;
    fields.succeeded(28)?;
    // SAFETY: the call succeeded, so the kernel has copied parameters of the stated size.
    let parameters = unsafe { Fields::at(fields.long(16)?, fields.int(24)?) };
    let (root, gpu, instance) = (fields.int(0)?, parameters.int(0)?, parameters.int(8)?);
    Some(channel::once(mix(mix(UUID_FROM_GPU_ID, gpu), instance), || {
        // The GPU's id, flags, 256 bytes of text, and their length.
        let mut answer = [0u8; 268];
        answer[..4].copy_from_slice(&(gpu as u32).to_ne_bytes());
        let mut query = [root << 32 | root, UUID_FROM_GPU_ID, sys::address(&raw mut answer), answer.len() as u64];
        // SAFETY: a read-only query, in the layout of the call that has just succeeded, with room for its answer.
        let answered = unsafe { next(descriptor, request, sys::address(&raw mut query)) } == 0 && query[3] >> 32 == 0;
        answered && send(Message::GpuUuid { instance: instance as u32, uuid: &answer[8..48] })
    }))
}

fn allocated(fields: Fields, handle: u32, size: u64, class: u64, pinned: bool) -> Option<()> {
    let (root, parent, stack) = (fields.handle(0)?, fields.handle(4)?, stack::capture());
    native_stack::with_callers(native_stack::DEEP, |callers| {
        send(Message::Allocate { root, parent, handle, size, pinned, in_host: class == HOST_MEMORY, stack, callers })
    });
    agent::driver_changed();
    Some(())
}

fn freed(fields: Fields, handle: usize) -> Option<()> {
    send(Message::Free { root: fields.handle(0)?, handle: fields.handle(handle)? });
    agent::driver_changed();
    Some(())
}

/// Only where the status lies depends on it. A version that cannot be read is taken to be recent.
fn driver_major() -> u64 {
    static MAJOR: Cached = Cached::new();
    let read = || {
        let mut buffer = [0; 256];
        let text = str::from_utf8(sys::read_file(c"/proc/driver/nvidia/version", &mut buffer)?).ok()?;
        text.split_whitespace().find_map(|word| word.split_once('.')?.0.parse().ok())
    };
    MAJOR.get(|| read().or(Some(u64::MAX))).unwrap_or(u64::MAX)
}
