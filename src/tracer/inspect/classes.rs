//! Sorts Python's types into the few classes that an inspection treats differently.

use super::{
    limits::Map,
    objects::{Flag, Object, Type},
    settings::Settings,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Tensor,
    Parameter,
    Storage,
    /// The Python face of an autograd node that is written in C++.
    Node,
    /// The `ctx` of an autograd function that is written in Python.
    Context,
    /// What a checkpoint keeps, to run its forward pass again.
    Checkpoint,
    /// A saved tensor that is in no node.
    Saved,
    Module,
    /// A module whose C++ half holds the parameters too, and goes with it.
    ParallelModule,
    Optimizer,
    /// Of CuPy or JAX: an index into `Settings::array_readers`.
    Array(u8),
    Type,
    Dict,
    /// A list, a deque or a set.
    Collection,
    Tuple,
    Cell,
    Function,
    Method,
    Frame,
    Traceback,
    Generator,
    Coroutine,
    LruCache,
    ThreadLocal,
    Other,
}

impl Class {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "tensor" => Self::Tensor,
            "parameter" => Self::Parameter,
            "storage" => Self::Storage,
            "node" => Self::Node,
            "context" => Self::Context,
            "checkpoint" => Self::Checkpoint,
            "saved" => Self::Saved,
            "module" => Self::Module,
            "parallel" => Self::ParallelModule,
            "optimizer" => Self::Optimizer,
            _ => return None,
        })
    }

    pub fn is_tensor(self) -> bool {
        matches!(self, Self::Tensor | Self::Parameter)
    }

    /// Whether its objects are looked at wherever they are, and not only if they lead to a storage.
    pub fn is_notable(self) -> bool {
        self.is_tensor()
            || self.is_module()
            || matches!(
                self,
                Self::Storage
                    | Self::Node
                    | Self::Context
                    | Self::Checkpoint
                    | Self::Optimizer
                    | Self::Coroutine
                    | Self::Type
            )
    }

    pub fn is_module(self) -> bool {
        matches!(self, Self::Module | Self::ParallelModule)
    }
}

pub struct Classes<'a> {
    settings: &'a Settings<'a>,
    known: Map<Type, Class>,
}

impl<'a> Classes<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self { settings, known: Map::default() }
    }

    /// Whether any object so far was an instance of one of these.
    pub fn has_met(&self, bases: &[u64]) -> bool {
        self.known.keys().any(|kind| kind.mro().any(|base| bases.contains(&base.address())))
    }

    pub fn of(&mut self, object: Object) -> Class {
        *self.known.entry(object.kind()).or_insert_with_key(|&kind| classify(kind, self.settings))
    }
}

fn classify(kind: Type, settings: &Settings) -> Class {
    let is_of = |base: u64, class: Class| match class {
        // There are hundreds of these, with no base in common.
        // SAFETY: the agent keeps the type alive.
        Class::Node => unsafe { Object::at(base) }
            .and_then(Object::as_type)
            .is_some_and(|sample| sample.deallocator() == kind.deallocator()),
        _ => kind.mro().any(|ancestor| ancestor.address() == base),
    };
    let by_flag = [
        (Flag::Type, Class::Type),
        (Flag::Dict, Class::Dict),
        (Flag::List, Class::Collection),
        (Flag::Tuple, Class::Tuple),
    ];
    let framework = settings.types.iter().find(|&&(base, class)| is_of(base, class)).map(|&(_, class)| class);
    framework
        .or_else(|| by_flag.into_iter().find(|&(flag, _)| kind.has(flag)).map(|(_, class)| class))
        .or_else(|| kind.mro().find_map(by_name))
        .unwrap_or(Class::Other)
}

fn by_name(kind: Type) -> Option<Class> {
    Some(match kind.full_name() {
        b"collections.deque" => Class::Collection,
        b"functools._lru_cache_wrapper" => Class::LruCache,
        b"_thread._local" => Class::ThreadLocal,
        // The job may have a class of its own with one of the names below.
        _ if kind.has(Flag::HeapType) => return None,
        b"set" => Class::Collection,
        b"cell" => Class::Cell,
        b"function" => Class::Function,
        b"method" | b"builtin_function_or_method" => Class::Method,
        b"frame" => Class::Frame,
        b"traceback" => Class::Traceback,
        b"generator" | b"async_generator" => Class::Generator,
        b"coroutine" => Class::Coroutine,
        _ => return None,
    })
}
