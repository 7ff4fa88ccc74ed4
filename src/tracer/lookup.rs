//! `dlsym`: finding the functions that we stand in for, and standing in for those that the job looks up.

use std::{
    ffi::{CStr, c_char},
    mem, ptr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    agent,
    arch::{self, Call, routed},
    driver, harmless, python_stack,
    sys::{self, RTLD_DEFAULT, RTLD_NEXT},
};

type Lookup = unsafe extern "C" fn(u64, *const c_char) -> u64;

/// An address that is looked up until it is found.
pub struct Cached(AtomicU64);

impl Cached {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn get(&self, find: impl FnOnce() -> Option<u64>) -> Option<u64> {
        match self.0.load(Relaxed) {
            0 => find().inspect(|&address| self.0.store(address, Relaxed)),
            address => Some(address),
        }
    }
}

fn libc_dlsym() -> Lookup {
    static LIBC: Cached = Cached::new();
    // SAFETY: the names are C strings, and every glibc has `dlsym`, of that type, under one of these versions.
    unsafe {
        let versioned = |version: &&CStr| present(sys::dlvsym(RTLD_NEXT, c"dlsym".as_ptr(), version.as_ptr()));
        let address = LIBC.get(|| arch::DLSYM_VERSIONS.iter().find_map(versioned));
        mem::transmute::<u64, Lookup>(address.unwrap_or(nothing as *const () as u64))
    }
}

/// The job's own interposer, if it has one.
fn next_dlsym() -> u64 {
    static NEXT: Cached = Cached::new();
    NEXT.get(|| symbol(RTLD_NEXT, c"dlsym")).unwrap_or(libc_dlsym() as usize as u64)
}

/// Leaves no error behind for the job's next `dlerror`.
fn present(address: u64) -> Option<u64> {
    if address == 0 {
        sys::dlerror();
    }
    (address != 0).then_some(address)
}

pub fn symbol(handle: u64, name: &CStr) -> Option<u64> {
    // SAFETY: the name is a C string, and the handle came from the loader.
    present(unsafe { libc_dlsym()(handle, name.as_ptr()) })
}

/// Looks in an object that is loaded already, and in what it depends on.
pub fn symbol_in(object: &CStr, name: &CStr) -> Option<u64> {
    const LAZY_NOLOAD: i32 = 1 | 4;
    // SAFETY: the name is a C string. The object stays loaded after our handle is closed: it was before.
    unsafe {
        let handle = present(sys::dlopen(object.as_ptr(), LAZY_NOLOAD))?;
        let found = symbol(handle, name);
        sys::dlclose(handle);
        found
    }
}

fn object_at(address: u64) -> Option<&'static CStr> {
    let mut found = sys::Found { file: ptr::null(), rest: [0; 3] };
    // SAFETY: `found` has the shape of a Dl_info, and the name lives as long as its object.
    unsafe { (sys::dladdr(address, &raw mut found) != 0 && !found.file.is_null()).then(|| CStr::from_ptr(found.file)) }
}

/// Looks in the object that holds `caller`, and in what it depends on.
pub fn dependency(name: &CStr, caller: u64) -> Option<u64> {
    let ours = object_at(dependency as *const () as u64);
    symbol_in(object_at(caller)?, name).filter(|&found| object_at(found) != ours)
}

pub extern "C" fn nothing() -> u64 {
    0
}

routed!(dlsym, route);

/// `RTLD_NEXT` and `RTLD_DEFAULT` depend on the caller's address, so all but the driver's names go by a plain jump.
unsafe extern "C" fn route(call: *const Call) -> u64 {
    // SAFETY: `dlsym` takes a handle and a C string.
    let (handle, name) = unsafe {
        let Some(name) = (Call::argument(call, 1) as *const c_char).as_ref() else { return next_dlsym() };
        (Call::argument(call, 0), CStr::from_ptr(name))
    };
    // A sanitizer looks its functions up before anything is ready, so the common path touches nothing else.
    let bytes = name.to_bytes();
    if bytes.starts_with(b"PyInit_") {
        harmless(|| {
            python_stack::announce();
            agent::request();
        });
    } else if handle == RTLD_DEFAULT && matches!(bytes, b"cublasSetWorkspace_v2" | b"cublasLtMatmul") {
        return look_past_us as *const () as u64;
    } else if bytes.starts_with(b"cu") && driver::stands_in_for(name) {
        if handle != RTLD_DEFAULT && handle != RTLD_NEXT {
            return look_up_and_swap as *const () as u64;
        }
        // A program that asks whether the driver is there must not find our stand-in.
        if harmless(driver::is_loaded) != Some(true) {
            return look_past_us as *const () as u64;
        }
    }
    next_dlsym()
}

unsafe extern "C" fn look_up_and_swap(handle: u64, name: *const c_char) -> u64 {
    // SAFETY: the job's own arguments go to the function that they were meant for.
    let found = unsafe { mem::transmute::<u64, Lookup>(next_dlsym())(handle, name) };
    if found == 0 { 0 } else { harmless(|| driver::swap(found)).unwrap_or(found) }
}

unsafe extern "C" fn look_past_us(_handle: u64, name: *const c_char) -> u64 {
    // SAFETY: as above. `black_box` prevents a tail call, after which "next" would count from the job.
    std::hint::black_box(unsafe { libc_dlsym()(RTLD_NEXT, name) })
}
