//! The rules that decide, from the native stack of an allocation, who pays for it.

use crate::ledger::traced::account::{Charge, Name, Owner, PoolKind};
use crate::model::{
    bands::Band,
    event::{CalledFor, Callers},
    pools::{Libraries, POOLS, PoolRow},
    record::{Allocator, owner},
};

/// Who asked for a buffer.
#[derive(Clone, Debug, PartialEq)]
pub enum User {
    Framework(PoolKind),
    Library(Name),
    /// An inference runtime or an unknown library, with its name. Without a name, it is the program itself.
    Program(Option<Name>),
}

/// The known libraries and runtimes, by the start of their file names. They are kept apart because a library's buffers
/// are its own state, whereas a runtime's are the model's weights and activations.
const LIBRARIES: [(&str, &str); 14] = [
    ("libcublas", "cuBLAS"),
    ("libcudnn", "cuDNN"),
    ("libcufft", "cuFFT"),
    ("libcusolver", "cuSOLVER"),
    ("libcusparse", "cuSPARSE"),
    ("libcurand", "cuRAND"),
    ("libcutensor", "cuTENSOR"),
    ("libcudss", "cuDSS"),
    ("libcufile", "cuFile"),
    ("libcupti", "CUPTI"),
    ("libnccl", "NCCL"),
    ("libnvshmem", "NVSHMEM"),
    ("libnvjpeg", "nvJPEG"),
    ("libnpp", "NPP"),
];
pub const TENSORRT: &str = "TensorRT";
const RUNTIMES: [(&str, &str); 7] = [
    ("libnvinfer", TENSORRT),
    ("libtensorrt", TENSORRT),
    ("libonnxruntime", "ONNX Runtime"),
    ("onnxruntime_", "ONNX Runtime"),
    ("libggml", "ggml"),
    ("libllama", "ggml"),
    ("libctranslate2", "CTranslate2"),
];

fn find(table: &[(&str, &'static str)], object: &str) -> Option<Name> {
    table.iter().find(|(prefix, _)| object.starts_with(prefix)).map(|&(_, name)| Name::Known(name))
}

fn has_a_library(callers: &Callers) -> bool {
    callers.objects.iter().any(|object| find(&LIBRARIES, object).is_some())
}

/// The outermost known library on the stack or, if there is none, the outermost known runtime.
fn outermost_known(objects: &[String]) -> Option<Name> {
    let outermost = |table| objects.iter().rev().find_map(|object| find(table, object));
    outermost(&LIBRARIES).or_else(|| outermost(&RUNTIMES))
}

/// Who took a block of the host's heap. With no objects on its stack, that is the interpreter itself.
pub fn library_of_heap(objects: &[String]) -> Name {
    outermost_known(objects).unwrap_or_else(|| match objects.first() {
        None => Name::Known("Python"),
        Some(object) if object.starts_with("libcuda.so") => Name::Known("the CUDA driver"),
        Some(object) => Name::Text(object.as_str().into()),
    })
}

/// The shared object that called the CUDA runtime or the driver. The name is empty for the program itself, and a call
/// through one of Python's foreign-function modules counts as the program's.
fn caller(callers: &Callers) -> &str {
    let object = callers.objects.iter().find(|object| !object.starts_with("libcudart")).map_or("", String::as_str);
    if ["libffi", "_ctypes", "libpython", "_cffi", "cydriver.", "cyruntime.", "driver.cpython"]
        .iter()
        .any(|prefix| object.starts_with(prefix))
    {
        ""
    } else {
        object
    }
}

/// The pool whose allocator made the call, if any did.
fn framework(callers: &Callers) -> Option<PoolKind> {
    let is_calling = |row: &&PoolRow| match row.libraries {
        Libraries::Named { caller: direct, above, .. } => {
            caller(callers).starts_with(direct) && callers.objects.iter().any(|object| object.starts_with(above))
        }
        Libraries::Any => false,
    };
    POOLS.iter().find(is_calling).map(|row| PoolKind::Of(row.allocator))
}

/// The framework whose code is on the stack, however far out.
pub fn framework_above(callers: &Callers) -> Option<Allocator> {
    POOLS.iter().find(|row| callers.objects.iter().any(|object| is_part_of(row, object))).map(|row| row.allocator)
}

/// Whether a shared object is part of a framework. The kernels that such an object loads are not charged to a library.
fn belongs_to_a_framework(object: &str) -> bool {
    POOLS.iter().any(|row| is_part_of(row, object))
}

fn is_part_of(framework: &PoolRow, object: &str) -> bool {
    matches!(framework.libraries, Libraries::Named { kernels, .. } if object.starts_with(kernels))
}

pub fn user(callers: &Callers) -> User {
    if let Some(pool) = framework(callers) {
        return User::Framework(pool);
    }
    let library = has_a_library(callers);
    let known = outermost_known(&callers.objects);
    match (caller(callers), known) {
        // A `MemPool` can use a library's allocator, such as NCCL's. Its segments are still part of PyTorch's pool.
        _ if library && callers.objects.iter().any(|object| object.starts_with("libc10_cuda")) => {
            User::Framework(PoolKind::PYTORCH)
        }
        _ if callers.is_for(CalledFor::SymmetricMemory) => User::Program(None),
        (_, Some(name)) if library => User::Library(name),
        (_, Some(runtime)) => User::Program(Some(runtime)),
        ("", None) => User::Program(None),
        // Older wheels of PyTorch link NCCL and cuDNN statically into this object.
        (object, None) if object.starts_with("libtorch") => User::Library(Name::Text(object.into())),
        (object, None) => User::Program(Some(Name::Text(object.into()))),
    }
}

pub fn makes_a_context(callers: &Callers) -> bool {
    ["cuDevicePrimaryCtx", "cuCtxCreate", "cuInit"].iter().any(|prefix| callers.entry.starts_with(prefix))
}

pub fn asks_for_memory(callers: &Callers) -> bool {
    ["cuMemAlloc", "cuMemCreate", "cuMemPool", "cuMemHost"].iter().any(|prefix| callers.entry.starts_with(prefix))
}

/// Whether the call that makes this allocation returns it as a buffer. The stream-ordered pool cuts its own up.
pub fn has_its_own_buffer(callers: &Callers) -> bool {
    ["cuMemAlloc_v2", "cuMemAllocPitch", "cuMemCreate"].iter().any(|prefix| callers.entry.starts_with(prefix))
}

/// Who pays for one of the driver's physical allocations. The entry point counts for more than the caller: a context is
/// made by whichever library happens to call first, and is not that library's cost.
pub fn charge(callers: &Callers) -> Charge {
    let entry = callers.entry.as_str();
    let library = |name| Charge::Owner(Owner { band: Band::Libraries, name, estimated: false });
    let context = |part| Charge::Owner(Owner::new(Band::Context, part));
    if makes_a_context(callers) {
        return Charge::Owner(Owner::BASE);
    }
    if asks_for_memory(callers) && !entry.contains("Host") && !entry.contains("Managed") {
        return match user(callers) {
            _ if entry.contains("Async") || entry.contains("Pool") => Charge::Pool(PoolKind::ASYNC),
            User::Framework(pool) => Charge::Pool(pool),
            User::Library(name) => library(name),
            User::Program(_) => Charge::Pool(PoolKind::Direct),
        };
    }
    let loads = ["cuLaunch", "cuKernel", "cuLibrary", "cuModule", "cuFunc", "cuOccupancy", "cuLink"];
    match (outermost_known(&callers.objects), caller(callers)) {
        (Some(Name::Known(TENSORRT)), _) if callers.is_for(CalledFor::Build) => library(Name::Known(owner::BUILDER)),
        (Some(name), _) => library(name),
        _ if entry.starts_with("cuStream") && !entry.contains("Capture") => context("streams"),
        _ if entry.starts_with("cuGraph") || entry.contains("Capture") => context("graphs"),
        _ if !entry.is_empty() && !loads.iter().any(|prefix| entry.starts_with(prefix)) => {
            context("other driver state")
        }
        (None, object) if object.is_empty() || belongs_to_a_framework(object) => library(Name::Known(owner::KERNELS)),
        (None, object) => library(Name::Text(object.into())),
    }
}

/// Who pays for page-locked host memory. What a framework or the program asks for directly is not a cost of the
/// driver's.
pub fn charge_pinned(callers: &Callers) -> Charge {
    match caller(callers) {
        _ if !asks_for_memory(callers) || has_a_library(callers) => charge(callers),
        object if object.starts_with("libtorch_cuda") && callers.entry.contains("Alloc") => {
            Charge::Pool(PoolKind::PYTORCH)
        }
        _ => Charge::Pool(PoolKind::Direct),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn charged(entry: &str, objects: &[&str]) -> Charge {
        charge(&Callers {
            entry: entry.into(),
            objects: objects.iter().map(ToString::to_string).collect(),
            ..Callers::default()
        })
    }

    fn library(name: &'static str) -> Charge {
        Charge::Owner(Owner::new(Band::Libraries, name))
    }

    #[test]
    fn a_context_is_the_contexts_whoever_called() {
        assert_eq!(charged("cuDevicePrimaryCtxRetain", &["libcublas.so.13", ""]), Charge::Owner(Owner::BASE));
    }

    #[test]
    fn the_outermost_known_library_owns_what_inner_ones_take() {
        let stack = ["libcublas.so.13", "libcusolver.so.12", "libtorch_cuda.so"];
        assert_eq!(charged("cuMemAlloc_v2", &stack), library("cuSOLVER"));
        assert_eq!(charged("cuMemAlloc_v2", &["libcublas.so.13", "libnvinfer.so.10", ""]), library("cuBLAS"));
    }

    #[test]
    fn a_library_that_allocates_for_pytorchs_pool_is_not_its_owner() {
        let stack = ["libnccl.so.2", "libtorch_cuda.so", "libc10_cuda.so"];
        assert_eq!(charged("cuMemCreate", &stack), Charge::Pool(PoolKind::PYTORCH));
    }

    #[test]
    fn a_runtimes_buffers_are_the_programs_but_its_kernels_are_its_own() {
        assert_eq!(charged("cuMemAlloc_v2", &["libnvinfer.so.10", ""]), Charge::Pool(PoolKind::Direct));
        assert_eq!(charged("cuModuleLoadData", &["libnvinfer.so.10", ""]), library("TensorRT"));
    }

    #[test]
    fn pinned_memory_that_pytorch_asks_for_is_not_the_contexts() {
        let pinned = |entry: &str| {
            charge_pinned(&Callers {
                entry: entry.into(),
                objects: vec!["libtorch_cuda.so".into()],
                ..Callers::default()
            })
        };
        assert_eq!(pinned("cuMemHostAlloc"), Charge::Pool(PoolKind::PYTORCH));
        assert_eq!(pinned("cuDevicePrimaryCtxRetain"), Charge::Owner(Owner::BASE));
    }

    #[test]
    fn an_unknown_library_goes_by_its_file_name() {
        let Charge::Owner(owner) = charged("cuLaunchKernel", &["libcudart.so.13", "libflash.so", ""]) else { panic!() };
        assert_eq!((owner.band, owner.name.text().as_ref()), (Band::Libraries, "libflash.so"));
    }
}
