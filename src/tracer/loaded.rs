//! How the loader describes an object that it has loaded.

use std::ffi::c_char;

pub const PT_LOAD: u32 = 1;

/// The loader's `dl_phdr_info`.
#[repr(C)]
pub struct Object {
    pub bias: u64,
    pub name: *const c_char,
    pub segments: *const Segment,
    pub count: u16,
    /// How many objects the process has ever loaded.
    pub loads: u64,
}

#[repr(C)]
pub struct Segment {
    pub kind: u32,
    pub flags: u32,
    pub offset: u64,
    pub address: u64,
    pub physical: u64,
    pub file_size: u64,
    pub size: u64,
    pub align: u64,
}
