//! The few driver calls that the probe makes, as safe functions.

use std::{
    ffi::{CStr, c_char, c_void},
    ptr,
    sync::LazyLock,
};

use anyhow::{Context, anyhow, bail};
use libloading::Library;

use crate::model::text::gpu_uuid;

/// What every function of the toolkit's stub returns.
const STUB_LIBRARY: u32 = 34;

type RawContext = *mut c_void;

/// Declares `Calls`, which has a field for each of these functions. All return a status.
macro_rules! calls {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case, reason = "the driver's own names")]
        #[allow(clippy::struct_field_names, reason = "the same")]
        struct Calls {
            $($name: unsafe extern "C" fn($($argument),*) -> u32,)*
        }

        impl Calls {
            fn of(library: &'static Library) -> Result<Self, String> {
                let missing = |name| format!("this libcuda.so.1 has no {name}; the probe needs driver 450 or later");
                // SAFETY: each has the signature that the driver's header gives it, and the library is never unloaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name)).map_err(|_| missing(stringify!($name)))?,)* }) }
            }
        }
    };
}

calls! {
    cuInit(u32);
    cuGetErrorName(u32, *mut *const c_char);
    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut i32, i32);
    cuDeviceGetUuid(*mut [u8; 16], i32);
    cuDevicePrimaryCtxRetain(*mut RawContext, i32);
    cuDevicePrimaryCtxRelease_v2(i32);
    cuCtxCreate_v2(*mut RawContext, u32, i32);
    cuCtxDestroy_v2(RawContext);
    cuCtxSetCurrent(RawContext);
    cuCtxSynchronize();
    cuMemAlloc_v2(*mut u64, usize);
    cuMemsetD32_v2(u64, u32, usize);
}

/// Loads it by the name that jobs use. Plain `libcuda.so` is for the linker, and is often the toolkit's stub.
static CALLS: LazyLock<Result<Calls, String>> = LazyLock::new(|| {
    // SAFETY: loading the driver runs only its own initialisers.
    let library = unsafe { Library::new("libcuda.so.1") }.or(Err("the CUDA driver, libcuda.so.1, is not there"))?;
    let library = Box::leak(Box::new(library));
    // SAFETY: that is its signature, the pointer is to a temporary, and it may be called before `cuInit`.
    let status =
        unsafe { library.get::<unsafe extern "C" fn(&mut i32) -> u32>("cuDriverGetVersion").map(|it| it(&mut 0)) };
    if status.is_ok_and(|status| status == STUB_LIBRARY) {
        return Err(
            "the libcuda.so.1 that loads is the toolkit's stub; take its `stubs` folder out of LD_LIBRARY_PATH".into(),
        );
    }
    Calls::of(library)
});

/// Proof that the driver is loaded, complete and started.
#[derive(Clone, Copy)]
pub struct Driver(&'static Calls);

/// A device in CUDA's numbering, which is not NVML's.
#[derive(Clone, Copy)]
pub struct Device {
    pub ordinal: i32,
    handle: i32,
    cu: &'static Calls,
}

/// A context, given back on drop.
pub struct CudaContext {
    raw: RawContext,
    primary_of: Option<i32>,
    cu: &'static Calls,
}

impl Driver {
    pub fn check() -> anyhow::Result<()> {
        Self::calls().map(drop)
    }

    fn calls() -> anyhow::Result<&'static Calls> {
        CALLS.as_ref().map_err(|why| anyhow!("{why}"))
    }

    pub fn start() -> anyhow::Result<Self> {
        let cu = Self::calls().context("cannot probe (`vramscope doctor` says what to do)")?;
        // SAFETY: 0 is the only valid flag.
        done(cu, "cuInit", unsafe { (cu.cuInit)(0) }).with_context(|| match visible() {
            Some(setting) => format!("CUDA does not start, with {setting}"),
            None => "CUDA does not start (`vramscope doctor` may say why)".into(),
        })?;
        Ok(Self(cu))
    }

    /// In CUDA's order, spelt as NVML spells them.
    pub fn uuids(self) -> Vec<String> {
        self.devices().into_iter().map(|(uuid, _)| uuid).collect()
    }

    pub fn device(self, uuid: &str) -> anyhow::Result<Device> {
        match (self.devices().into_iter().find(|(its, _)| its.eq_ignore_ascii_case(uuid)), visible()) {
            (Some((_, device)), _) => Ok(device),
            (None, Some(setting)) => bail!("{setting} hides that GPU; unset it, or choose another with -o"),
            (None, None) => bail!("CUDA does not list {uuid}; choose another GPU with -o"),
        }
    }

    fn devices(self) -> Vec<(String, Device)> {
        let (cu, mut count) = (self.0, 0);
        // SAFETY: the driver is started and the pointer is to a local. On failure the count stays 0.
        unsafe { (cu.cuDeviceGetCount)(&raw mut count) };
        let describe = |ordinal| {
            let (mut handle, mut uuid) = (0, [0; 16]);
            // SAFETY: as above.
            unsafe {
                done(cu, "cuDeviceGet", (cu.cuDeviceGet)(&raw mut handle, ordinal)).ok()?;
                done(cu, "cuDeviceGetUuid", (cu.cuDeviceGetUuid)(&raw mut uuid, handle)).ok()?;
            }
            Some((gpu_uuid(uuid), Device { ordinal, handle, cu }))
        };
        (0..count).filter_map(describe).collect()
    }
}

impl Device {
    /// The context that the CUDA runtime, and so every framework, uses.
    pub fn primary_context(self) -> anyhow::Result<CudaContext> {
        let (cu, mut raw) = (self.cu, ptr::null_mut());
        // SAFETY: the handle came from the started driver, and the pointer is to a local.
        done(cu, "cuDevicePrimaryCtxRetain", unsafe { (cu.cuDevicePrimaryCtxRetain)(&raw mut raw, self.handle) })?;
        Ok(CudaContext { raw, primary_of: Some(self.handle), cu })
    }

    pub fn further_context(self) -> anyhow::Result<CudaContext> {
        let (cu, mut raw) = (self.cu, ptr::null_mut());
        // SAFETY: as for the primary context.
        done(cu, "cuCtxCreate", unsafe { (cu.cuCtxCreate_v2)(&raw mut raw, 0, self.handle) })?;
        Ok(CudaContext { raw, primary_of: None, cu })
    }
}

impl CudaContext {
    /// Makes this the thread's context, and waits for its work.
    pub fn enter(&self) -> anyhow::Result<()> {
        let cu = self.cu;
        // SAFETY: the context lives until `self` drops.
        unsafe {
            done(cu, "cuCtxSetCurrent", (cu.cuCtxSetCurrent)(self.raw))?;
            done(cu, "cuCtxSynchronize", (cu.cuCtxSynchronize)())
        }
    }

    /// The address of zeroed GPU memory that lasts as long as the context.
    pub fn zeroed(&self, bytes: usize) -> anyhow::Result<u64> {
        self.enter()?;
        let (cu, mut address) = (self.cu, 0);
        // SAFETY: the context is current, and the words set are those just allocated.
        unsafe {
            done(cu, "cuMemAlloc", (cu.cuMemAlloc_v2)(&raw mut address, bytes))?;
            done(cu, "cuMemsetD32", (cu.cuMemsetD32_v2)(address, 0, bytes / 4))?;
        }
        Ok(address)
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        let cu = self.cu;
        // SAFETY: gives back, once, what was retained or made. A failure shows in the figures that follow.
        unsafe {
            match self.primary_of {
                Some(device) => (cu.cuDevicePrimaryCtxRelease_v2)(device),
                None => (cu.cuCtxDestroy_v2)(self.raw),
            };
        }
    }
}

fn done(cu: &Calls, call: &str, status: u32) -> anyhow::Result<()> {
    if status == 0 {
        return Ok(());
    }
    let mut name = ptr::null();
    // SAFETY: the driver leaves null, or the address of a static string.
    let name = unsafe {
        (cu.cuGetErrorName)(status, &raw mut name);
        (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
    };
    bail!("{call} gave {}", name.unwrap_or_else(|| format!("error {status}")))
}

fn visible() -> Option<String> {
    std::env::var_os("CUDA_VISIBLE_DEVICES").map(|value| format!("CUDA_VISIBLE_DEVICES={}", value.display()))
}
