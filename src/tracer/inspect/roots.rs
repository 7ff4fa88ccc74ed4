//! Where names begin: modules' namespaces, the classes in them, and the frames of running functions.

use super::{
    classes::Class,
    frames::{self, Frame, Local},
    graph::{Graph, Link},
    heap::Heap,
    limits::{Limits, Map, Set},
    objects::{Flag, Object, Python},
    pages::Pages,
    settings::Settings,
};
use crate::{cpython::in_torch, wire::Stop};

/// Namespaces whose variables are a compiler's caches.
const COMPILERS: [&str; 4] = ["torch._dynamo", "torch._inductor", "torch._functorch", "jax._src"];

/// What the names that begin at a root have in common.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Scope {
    /// A module's name. It is empty for the main module and for a function.
    pub module: String,
    pub function: Option<String>,
    /// Unless it is the main one.
    pub thread: Option<String>,
    /// How many steps longer its names count as: a user knows their own variables best.
    pub distance: u32,
    pub is_compiler: bool,
    pub in_forward: bool,
    /// A forward pass, or code of PyTorch's, IPython's or ours, whose locals will be gone in a moment.
    pub is_passing: bool,
}

pub enum Root {
    Namespace(usize),
    /// With the scope that it is in, and that scope's namespace.
    Class(usize, Object),
    /// With what the frame holds, by name and address.
    Frame(usize, Vec<(Slot, u64)>),
    /// A module's object. What it holds beside its namespace has no name.
    Module,
}

pub enum Slot {
    /// The address of the variable's name.
    Variable(u64),
    /// The dict that `locals()` has made.
    Snapshot,
    HandledException,
}

#[derive(Default)]
pub struct Roots {
    pub scopes: Vec<Scope>,
    pub by_vertex: Map<u32, Root>,
    /// Frames and generators whose locals are in the graph already.
    pub accounted_for: Set<u64>,
    /// For each vertex: how many frames hold it without being in its reference count.
    pub borrowed: Map<u32, u32>,
    /// The vertices that a frame may be working on, with its scope, and whether it is the last of its thread.
    pub temporaries: Map<u32, (usize, bool)>,
    /// The file and the name of each function that is under way.
    pub running: Set<(String, String)>,
    pub in_backward: bool,
    scope_index: Map<Scope, usize>,
}

pub struct Search<'a> {
    pub python: Python,
    pub heap: &'a Heap,
    pub memory: &'a Pages,
    pub graph: &'a mut Graph,
    pub limits: &'a Limits,
    /// The addresses of the heap's classes.
    pub types: Set<u64>,
}

impl Search<'_> {
    pub fn roots(&mut self, settings: &Settings, objects: &[(Object, Class)]) -> Result<Roots, Stop> {
        let mut roots = Roots::default();
        self.add_modules(&mut roots)?;
        for thread in frames::threads(self.python, self.memory) {
            let name = settings
                .threads
                .get(&thread.identity)
                .map_or_else(|| format!("thread {}", thread.identity), |&name| name.into());
            let mut scope = Scope { thread: Some(name).filter(|name| !name.is_empty()), ..Scope::default() };
            let handled = thread.handled.iter().map(|&exception| (Slot::HandledException, exception)).collect();
            let index = roots.scope(Scope { is_passing: true, ..scope.clone() });
            self.add_slots(&mut roots, index, handled);
            for (depth, frame) in thread.frames.into_iter().enumerate().rev() {
                scope = scope.inside(&frame);
                roots.in_backward |=
                    frame.file.contains("/torch/autograd/") && ["backward", "grad"].contains(&&*frame.function);
                self.add_frame(&mut roots, frame, scope.clone(), depth == 0)?;
            }
        }
        for &(coroutine, _) in objects.iter().filter(|(_, class)| *class == Class::Coroutine) {
            self.add_coroutine(&mut roots, coroutine)?;
        }
        Ok(roots)
    }

    fn add_root(&mut self, roots: &mut Roots, address: u64, root: Root) -> bool {
        let Some(vertex) = self.heap.number_of(address).filter(|&vertex| !self.graph.is_root(vertex)) else {
            return false;
        };
        self.graph.make_root(vertex);
        roots.by_vertex.insert(vertex, root);
        true
    }

    fn add_modules(&mut self, roots: &mut Roots) -> Result<(), Stop> {
        let python = self.python;
        // SAFETY: the GIL is held, and the interpreter keeps this dict alive.
        let modules = unsafe { Object::at((python.api.PyImport_GetModuleDict)() as u64) };
        let mut namespaces = Vec::new();
        for (name, module) in modules.into_iter().flat_map(|modules| python.items(modules)) {
            let is_module = module.kind().mro().any(|kind| kind.full_name() == b"module" && !kind.has(Flag::HeapType));
            let (Some(name), Some(dict), true) = (python.text(name), python.dict_of(module), is_module) else {
                continue;
            };
            let file = python.item(dict, "__file__").and_then(|file| python.text(file));
            let scope = if &*name == "__main__" {
                Scope::default()
            } else {
                let distance = if file.is_none_or(|file| is_library(&file)) { 4 } else { 1 };
                let is_compiler = COMPILERS.iter().any(|compiler| name.starts_with(compiler));
                Scope { module: name, distance, is_compiler, ..Scope::default() }
            };
            self.add_root(roots, module.address(), Root::Module);
            namespaces.push((scope, dict));
        }
        // A class that several modules have goes by the name that is nearest to the user.
        namespaces.sort_by_key(|(scope, _)| (scope.distance, scope.module.len()));
        for (scope, dict) in namespaces {
            let scope = roots.scope(scope);
            self.add_namespace(roots, dict, scope)?;
        }
        Ok(())
    }

    fn add_namespace(&mut self, roots: &mut Roots, dict: Object, scope: usize) -> Result<(), Stop> {
        if self.add_root(roots, dict.address(), Root::Namespace(scope)) {
            self.limits.check()?;
            // By address alone, since looking at each value would take as long as the rest of the walk.
            dict.traverse(|value| {
                if self.types.contains(&value) {
                    self.add_root(roots, value, Root::Class(scope, dict));
                }
                true
            });
        }
        Ok(())
    }

    fn add_frame(&mut self, roots: &mut Roots, frame: Frame, scope: Scope, is_last: bool) -> Result<(), Stop> {
        self.limits.step()?;
        // A script that `pdb`, `cProfile` or `exec` runs has globals that are no module's.
        if let Some(globals) = self.heap.object_at(frame.globals) {
            let bare = roots.scope(Scope::default());
            self.add_namespace(roots, globals, bare)?;
        }
        let scope = roots.scope(scope);
        for vertex in frame.temporaries.iter().filter_map(|&word| self.heap.number_of(word)) {
            roots.temporaries.insert(vertex, (scope, is_last));
        }
        for vertex in
            frame.locals.iter().filter(|local| local.borrowed).filter_map(|local| self.heap.number_of(local.value))
        {
            *roots.borrowed.entry(vertex).or_default() += 1;
        }
        let locals = frame.locals.iter().map(|&Local { name, value, .. }| (Slot::Variable(name), value));
        self.add_slots(roots, scope, locals.chain([(Slot::Snapshot, frame.snapshot)]).collect());
        roots.accounted_for.insert(frame.object);
        roots.running.insert((frame.file, frame.function));
        Ok(())
    }

    fn add_slots(&mut self, roots: &mut Roots, scope: usize, slots: Vec<(Slot, u64)>) {
        let vertex = self.graph.add_vertex();
        self.graph.make_root(vertex);
        for held in slots.iter().filter_map(|&(_, value)| self.heap.number_of(value)) {
            self.graph.link(vertex, held, Link::Python);
        }
        roots.by_vertex.insert(vertex, Root::Frame(scope, slots));
    }

    /// A suspended coroutine is a function under way. The names that lead to it are only the event loop's.
    fn add_coroutine(&mut self, roots: &mut Roots, coroutine: Object) -> Result<(), Stop> {
        let frame = frames::frame_of_coroutine(self.python, self.memory, coroutine.address());
        let Some(mut frame) = frame.filter(|frame| !roots.accounted_for.contains(&frame.object)) else { return Ok(()) };
        // The slots of one that has finished are stale, and then it tells the collector of none of them.
        frame.temporaries.clear();
        self.heap.object_at(frame.object).inspect(|object| {
            object.traverse(|referent| {
                frame.temporaries.push(referent);
                true
            });
        });
        frame.locals.retain(|local| {
            let found = frame.temporaries.iter().position(|&referent| referent == local.value);
            found.map(|index| frame.temporaries.swap_remove(index)).is_some()
        });
        if frame.locals.is_empty() {
            return Ok(());
        }
        let scope = Scope::default().inside(&frame);
        self.add_frame(roots, Frame { globals: 0, snapshot: 0, ..frame }, scope, false)
    }
}

impl Roots {
    fn scope(&mut self, scope: Scope) -> usize {
        *self.scope_index.entry(scope).or_insert_with_key(|scope| {
            self.scopes.push(scope.clone());
            self.scopes.len() - 1
        })
    }
}

impl Scope {
    /// That of a frame which was called from this one.
    fn inside(self, frame: &Frame) -> Self {
        let is_pytorch = in_torch(&frame.file) && is_library(&frame.file);
        let in_forward = self.in_forward || frame.function == "forward" || is_pytorch && frame.function == "_call_impl";
        let is_shell = ["/IPython/", "/ipykernel/", "<vramscope agent"].iter().any(|sign| frame.file.contains(sign));
        let distance = if is_library(&frame.file) { 3 } else { 1 };
        Self {
            function: Some(frame.function.clone()),
            distance,
            in_forward,
            is_passing: in_forward || is_pytorch || is_shell,
            ..self
        }
    }
}

fn is_library(file: &str) -> bool {
    ["-packages/", "/lib/python3", "<frozen "].iter().any(|sign| file.contains(sign))
}
