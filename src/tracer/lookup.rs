//! Finds the functions that we hook or call, past our own `dlsym`.

use std::{
    ffi::{CStr, c_char},
    mem, ptr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    arch,
    sys::{self, RTLD_NEXT},
};

pub type Lookup = unsafe extern "C" fn(u64, *const c_char) -> u64;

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

pub fn libc_dlsym() -> Lookup {
    static LIBC: Cached = Cached::new();
    // SAFETY: the names are C strings, and every glibc has `dlsym`, of that type, under one of these versions.
    unsafe {
        let versioned = |version: &&CStr| present(sys::dlvsym(RTLD_NEXT, c"dlsym".as_ptr(), version.as_ptr()));
        let address = LIBC.get(|| arch::DLSYM_VERSIONS.iter().find_map(versioned));
        mem::transmute::<u64, Lookup>(address.unwrap_or(nothing as *const () as u64))
    }
}

/// Leaves no error behind for the job's next `dlerror`.
fn present(address: u64) -> Option<u64> {
    if address == 0 {
        sys::dlerror();
    }
    (address != 0).then_some(address)
}

pub fn symbol(handle: u64, name: &CStr) -> Option<u64> {
    let handle = if handle == RTLD_NEXT { crate::late::next_handle() } else { handle };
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

pub fn object_at(address: u64) -> Option<&'static CStr> {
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
