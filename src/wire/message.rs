//! Every message that the tracer sends. One declaration gives both its encoder and its decoder.

/// A value that travels as one word.
trait Field: Sized {
    fn to_word(self) -> u64;
    fn from_word(word: u64) -> Option<Self>;
}

macro_rules! fields {
    ($($name:ty: $from_word:expr;)*) => {$(
        impl Field for $name {
            #[allow(clippy::cast_lossless, reason = "one cast serves every type")]
            fn to_word(self) -> u64 {
                self as u64
            }

            fn from_word(word: u64) -> Option<Self> {
                $from_word(word)
            }
        }
    )*};
}

fields! {
    u64: Some;
    i64: |word| Some(word as i64);
    u32: |word| u32::try_from(word).ok();
    bool: |word| (word < 2).then_some(word == 1);
}

macro_rules! enums {
    ($($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident,)* })*) => {$(
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name { $($(#[$doc])* $variant,)* }

        fields!($name: |word| [$(Self::$variant,)*].get(word as usize).copied(););
    )*};
}

enums! {
    /// The driver call behind a `Buffer`.
    Via { Plain, Pooled, Handle, }

    /// See `model::event::Purpose`.
    Purpose { AlgorithmSearch, AutocastCopy, }

    /// What the driver was doing while host memory moved.
    Stage { StartUp, Kernels, }

    /// All that a job can be asked to do. A request is a bit in `Control::Requests`, and so never carries code.
    Request {
        Inspect,
        // The actions of a release: see `model::event::Action`.
        CheckRelease, CollectGarbage, CollectShared, EmptyPyTorch, EmptyCuPy, TrimDriverPools, EmptyPinned, TrimHeap,
    }

    /// How the job dealt with the requests up to a sequence number.
    Outcome {
        Done,
        /// It has no Python.
        NoPython,
        /// Its Python's objects are laid out in a way that is not known.
        UnknownPython,
        /// Its interpreter is shutting down.
        Exiting,
        /// The agent failed, and has said how.
        Failed,
        /// It has so little memory left that Python could not take on a thread of ours.
        NoMemory,
    }

    /// What kept a release from doing something: see `model::event::Obstacle`.
    Obstacle { None, Capturer, Finaliser, }

    /// What `vramscope_attach` and `vramscope_detach` return.
    AttachStatus {
        Started,
        /// Its collector is alive.
        AlreadyTraced,
        /// An earlier attach or detach is still under way.
        Busy,
        /// It cannot reach the socket, or cannot make its ring.
        NoCollector,
        Failed,
    }

    /// How an inventory ended. After the last two, the tracer takes its hooks out again.
    Inventory { Whole, NoCuda, UnknownLayout, Failed, }

    /// Why an inspection ended.
    Stop { Finished, Deadline, MemoryCap, }

    /// How a name leads to a tensor, from the most direct way to the least.
    HolderKind { Variable, Local, Cache, Traceback, Autograd, Garbage, }

    /// What a storage is to a model. A later one outranks an earlier one: a compiled graph, for one, holds optimizer
    /// state as its buffers.
    StorageRole { Other, Buffer, OptimizerState, KvCache, Gradient, Parameter, Gathered, Engine, ExecutionContext, }
}

impl Request {
    pub const fn bit(self) -> u64 {
        1 << self as u64
    }
}

/// Each message is a few one-word fields, then perhaps a `[list]` of words, then perhaps some `(text)`.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* } $([$list:ident])? $(($text:ident))?;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Message<'a> {
            $($(#[$doc])* $name { $($field: $type,)* $($list: &'a [u64],)? $($text: &'a [u8],)? },)*
        }

        #[derive(Clone, Copy)]
        enum Kind { $($name,)* }

        impl<'a> Message<'a> {
            /// Hands `write` the kind's number, the fields, the list and the text.
            #[inline(always)]
            #[allow(clippy::inline_always, reason = "a message of a known kind compiles to a few stores")]
            pub(super) fn encode<T>(self, write: impl FnOnce(u8, &[u64], &[u64], &[u8]) -> T) -> T {
                match self {$(
                    Self::$name { $($field,)* $($list,)? $($text,)? } => write(
                        Kind::$name as u8,
                        &[$(Field::to_word($field)),*],
                        [$($list,)? &[]][0],
                        [$($text,)? &[]][0],
                    ),
                )*}
            }

            /// `None` for an unknown kind, a field out of its range, or the wrong number of words.
            #[allow(unused_mut, unused_variables, reason = "some messages have no fields")]
            pub(super) fn decode(kind: u8, mut words: &'a [u64], text: &'a [u8]) -> Option<Self> {
                let message = match [$(Kind::$name,)*].get(usize::from(kind))? {$(
                    Kind::$name => Self::$name {
                        $($field: Field::from_word(*words.split_off_first()?)?,)*
                        $($list: std::mem::take(&mut words),)?
                        $($text: text,)?
                    },
                )*};
                words.is_empty().then_some(message)
            }
        }
    };
}

// `stack` is the id of a `Stack`, or 0. `callers` are return addresses, the innermost first.
messages! {
    /// A shared object, or with an empty path the program, is loaded at these addresses.
    Object { start: u64, end: u64, bias: u64 } (path);
    /// An `ioctl` that may change the driver's total is under way.
    Enter {};
    /// It ended and changed nothing.
    Leave {};
    /// The driver took GPU memory, or with `pinned` page-locked host memory. With `in_host`, it took the host's RAM
    /// itself, which is GPU memory only where the GPU has no other.
    Allocate { root: u32, parent: u32, handle: u32, size: u64, pinned: bool, in_host: bool, stack: u64 } [callers];
    Free { root: u32, handle: u32 };
    DeviceHandle { root: u32, handle: u32, instance: u32 };
    GpuUuid { instance: u32 } (uuid);
    UnknownLayout { request: u64 };
    /// The 16 bytes of the UUID of the device that CUDA calls by this number.
    Ordinal { ordinal: u32 } (uuid);
    /// With `Via::Handle`, the address is a handle that is still to be mapped.
    Buffer { via: Via, address: u64, size: u64, ordinal: u32, stack: u64 } [callers];
    Release { address: u64 };
    Map { address: u64, size: u64, handle: u64 };
    Unmap { address: u64, size: u64 };
    /// A copy to the device. `source` is 0 where it is surely on the host. One on a stream neither `waits` nor has a stack.
    Upload { address: u64, size: u64, source: u64, waits: bool, stack: u64 };
    Refused { size: u64, ordinal: u32, stack: u64 };
    /// Anonymous resident memory moved by this many bytes inside a driver call, which lasted so many nanoseconds.
    /// `own` is as in `model::event::Trace::HostCost`.
    HostCost { stage: Stage, change: i64, lasted: u64, own: i64, stack: u64 } [callers];
    /// Where samples of the host's memory are taken: `python` ids of `Frame`s, and then callers.
    Site { id: u64, python: u32 } [frames];
    /// Anonymous memory. Unless `moved_from` is 0, it is whatever kind of memory was mapped there.
    Mapped { address: u64, size: u64, site: u64, moved_from: u64 };
    Unmapped { address: u64, size: u64 };
    /// A call of `dlopen`, to which the `Object`s that follow are due. `site` may be 0.
    Loading { site: u64 };
    /// PyTorch gave out a block. `allocated` is its own total, and `modules` the id of a `Modules`, or 0.
    /// `node` is as in `model::event::Within`.
    Block { address: u64, size: u64, allocated: u64, ordinal: u32, stack: u64, backward: bool, modules: u64, node: u64 };
    Freed { address: u64, allocated: u64, ordinal: u32 };
    BlockRefused { size: u64, ordinal: u32, stack: u64, backward: bool, modules: u64, node: u64 } [callers];
    /// Modules that are running, the innermost first, and their classes' names with a NUL after each.
    Modules { id: u64 } [addresses] (classes);
    /// An outermost module is being called: see `model::event::ModuleCall`.
    Called { module: u64, in_eval_mode: bool, no_grad: bool, is_bare: bool } [input];
    /// The outermost module has returned.
    Returned {};
    /// Autograd's nodes are laid out in a way that is not known.
    UnknownNodes {};
    /// The block was lent to cuBLAS.
    Workspace { address: u64 };
    /// PyTorch keeps the block for a purpose of its own.
    Kept { address: u64, purpose: Purpose };
    /// A framework raised an error that speaks of memory.
    Exception { ordinal: u32, stack: u64 } (text);
    /// The job is giving the GPU work. It comes a few times a second at most.
    Working {};
    /// The block was shared with another process.
    Sent { address: u64 };
    /// The place is a file's name, a NUL, and a function's.
    Frame { id: u64, line: u32 } (place);
    Stack { id: u64 } [frames];
    /// An interpreter is running. `is_readable` if its layout is known.
    Python { minor: u32, is_readable: bool };
    /// The bytes of `malloc`'s arenas that a trim would not return.
    Malloc { kept: u64, anonymous: u64 };
    /// One line from the Python agent.
    Agent {} (line);
    Mark { sequence: u64 } (name);
    /// The tracer was loaded into a running process, and is about to list its memory.
    InventoryBegin {};
    /// GPU memory that exists at this point in the ring. An `Allocate` since the attach may have told of it already.
    FoundAllocation { root: u32, parent: u32, handle: u32, size: u64, in_host: bool };
    /// Device addresses that were mapped a moment ago. `block` numbers the physical allocations, from the oldest.
    FoundMapping { address: u64, size: u64, block: u64, ordinal: u32 };
    InventoryEnd { outcome: Inventory };
    /// The process is exiting of its own accord.
    Leaving {};
    /// The thread that answers requests has started.
    Listening {};
    Answer { sequence: u64, outcome: Outcome };
    /// The answer to one request of a release: see `model::event::Released`.
    Released {
        request: Request, outcome: Outcome, capturing: bool, pytorch_graph: bool, other_graph: bool, obstacle: Obstacle
    } (subject);
    /// The job called `gc.collect()`, or emptied a cache.
    TriedToFree {};
    /// The job is paused for an inspection. All up to `InspectionEnd` is its result, unless it begins again first.
    InspectionBegin {};
    /// A set of names, which the `Name` and `Storages` messages up to the next `Holding` belong to.
    Holding { native: bool, needs_collect: bool, frozen: bool, in_forward: bool, objects: u32 };
    /// Eight parts with NULs between them: an expression, a function, a thread, what lies between, a module to import,
    /// and the three of `inspect/fields.rs`. An error's name may have eight more, for a variable of a failed call.
    Name { kind: HolderKind } (parts);
    /// Pairs of an address and a size. The description is a shape, a NUL, and the class of the outermost module.
    /// `borrowed` memory was not allocated by its storage, so freeing the storage may not free it.
    /// `used` is how much of each its tensors cover, if that is under half, and else 0.
    Storages { role: StorageRole, borrowed: bool, used: u64 } [ranges] (description);
    /// The `Holding`s from here on are the host's. `rest` is the bytes that have names, but are in none of them.
    HostHeap { rest: u64, is_partial: bool };
    /// What the latest `Holding` has on the host. The description is a shape, an owner and the class of the `items`.
    HostContents { bytes: u64, unused: u64, tensors: u32, is_mixed: bool, items: u64, nodes: u64 } (description);
    /// Pairs of an address and a size, of blocks of the latest `HostContents`, or else of the rest.
    HostBlocks {} [pairs];
    /// Pairs of an array's address on the GPU and the stack that made it.
    Origins {} [pairs];
    /// A module, with the addresses of its weights, their gradients and their optimizer state, which may take several
    /// messages. `trained` is the bytes of its parameters that want a gradient. The names are the one that `parent`
    /// has for it, a NUL, and its class's.
    Module { address: u64, parent: u64, trained: u64 } [storages] (names);
    /// An optimizer exists.
    Optimizer {};
    /// A function that some thread is in, as in `Frame`.
    Running {} (place);
    /// The sums are of storages on the host: of parameters, and of page-locked ones as their pool rounds them,
    /// and of those among the page-locked that `gc.collect()` would free.
    InspectionEnd { stop: Stop, host_stop: Stop, host_parameters: u64, pinned: u64, pinned_garbage: u64 };
}

impl Message<'_> {
    /// Whether it may be dropped to keep room in the ring for the rest.
    pub(super) fn is_plentiful(&self) -> bool {
        use Message::{Block, Exception, Frame, HostCost, Kept, Stack, Upload, Working, Workspace};
        matches!(self, Block { .. } | Workspace { .. } | Frame { .. } | Stack { .. } | Upload { .. } | HostCost { .. })
            || matches!(self, Self::Site { .. } | Self::Mapped { .. } | Self::Unmapped { .. } | Self::Loading { .. })
            || matches!(self, Kept { .. } | Exception { .. } | Working {})
            || matches!(self, Self::Freed { .. } | Self::Modules { .. } | Self::Called { .. } | Self::Returned {})
    }
}
