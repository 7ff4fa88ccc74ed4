//! Runs the stages of one inspection, which `mod.rs` lists.

use std::{
    cmp::Reverse,
    sync::atomic::{AtomicUsize, Ordering},
};

use super::{
    arrays::Arrays,
    checkpoints,
    classes::{Class, Classes},
    failed_calls, frames,
    gil::Gil,
    graph::{Graph, Link},
    heap::Heap,
    holders::{self, Found},
    host::{groups::Groups, owners::Search, summary::Summary},
    limits::{Limits, Map},
    links::{self, Untracked},
    modules::Modules,
    names::Names,
    naming::Naming,
    objects::Object,
    opaque::OpaqueObjects,
    pages::Pages,
    report,
    roles::Roles,
    root_search::RootSearch,
    roots::{Root, Roots},
    settings::Settings,
    subgraph::{Facts, Subgraph},
    tensors::{self, Tensors},
    torch::{Part, Torch},
    unseen::{Audit, Unseen},
    vocabulary::Vocabulary,
};
use crate::{
    channel,
    wire::{Message, Stop, StorageRole},
};

/// With the search for instances that may come before them, these are under 1.5 s.
const WALK_TIMEOUT_NS: u64 = 1_000_000_000;
const HOST_EXTRA_NS: u64 = 350_000_000;
const SEND_TIMEOUT_NS: u64 = 150_000_000;

/// How many parameters and JAX arrays the last walk found in the hands of native code.
static HELD_NATIVELY: AtomicUsize = AtomicUsize::new(0);

pub enum Outcome {
    Sent,
    /// It was sent, and the walk met an instance of `Settings::wanted`.
    MetWanted,
    /// It was not sent, because native code seems to hold parameters or JAX arrays, and the last walk found otherwise.
    /// That may pass: a thread lets go of the GIL while it frees a tensor or launches a computation.
    InDoubt,
}

pub struct Inspection<'text> {
    settings: Settings<'text>,
    limits: Limits,
    arrays: Result<Arrays, Stop>,
}

impl<'text> Inspection<'text> {
    pub fn begin(gil: &Gil, settings: &'text str) -> Option<Self> {
        let (settings, limits) = (Settings::parse(settings)?, Limits::new(WALK_TIMEOUT_NS));
        channel::send(Message::InspectionBegin {});
        Some(Self { arrays: Arrays::find(gil, &settings.types, &limits), settings, limits })
    }

    pub fn ask_arrays(&mut self, gil: &mut Gil) {
        self.arrays.iter_mut().for_each(|arrays| arrays.ask(gil, &self.limits));
    }

    pub fn release_arrays(&mut self, gil: &mut Gil) {
        self.arrays.iter_mut().for_each(|arrays| arrays.release(gil));
    }

    pub fn walk(&self, gil: &Gil) -> Outcome {
        let Self { settings, limits, arrays } = self;
        let classes = Classes::new(gil.python(), &settings.types);
        let mut walk = Walk { gil, settings, classes, tensors: Tensors::default(), pinned_garbage: 0, host: None };
        let sent = match arrays.as_ref().map_err(|&stop| stop).and_then(|arrays| walk.run(arrays, limits)) {
            Ok(Walked::Sent(sent)) => sent,
            Ok(Walked::InDoubt) => return Outcome::InDoubt,
            Err(stop) => report::send_unnamed(&walk.tensors.storages, &Limits::new(SEND_TIMEOUT_NS)).and(Err(stop)),
        };
        channel::send(Message::InspectionEnd {
            stop: sent.err().unwrap_or(Stop::Finished),
            host_stop: walk.host.unwrap_or(sent).err().unwrap_or(Stop::Finished),
            host_parameters: walk.tensors.host_parameters.values().sum(),
            pinned: tensors::pinned_bytes(walk.tensors.storages.iter()),
            pinned_garbage: walk.pinned_garbage,
        });
        if walk.classes.has_met(&settings.wanted) { Outcome::MetWanted } else { Outcome::Sent }
    }
}

struct Walk<'heap> {
    gil: &'heap Gil,
    settings: &'heap Settings<'heap>,
    classes: Classes<'heap>,
    tensors: Tensors,
    pinned_garbage: u64,
    /// How the host's part ended, if it began.
    host: Option<Result<(), Stop>>,
}

/// A walk that got to its end.
enum Walked {
    /// With what cut the sending short, if anything did.
    Sent(Result<(), Stop>),
    InDoubt,
}

impl<'heap> Walk<'heap> {
    fn run(&mut self, arrays: &Arrays, limits: &Limits) -> Result<Walked, Stop> {
        let (python, settings) = (self.gil.python(), self.settings);
        limits.check()?;
        report::send_pairs(&arrays.origins(), |pairs| Message::Origins { pairs }, limits)?;

        let (mut notable, mut latest) = (Vec::new(), None);
        let (heap, numbered) = Heap::number(python, limits, |object| {
            let kind = object.kind();
            latest = latest.filter(|&(known, _)| known == kind).or_else(|| Some((kind, self.classes.of(object))));
            notable.extend(latest.filter(|(_, class)| class.is_notable()).map(|(_, class)| (object, class)));
        });
        // A walk that is out of time already still gets a moment to find the roles of what it has seen.
        let spare = numbered.is_err().then(|| Limits::new(SEND_TIMEOUT_NS / 2));
        let limits = spare.as_ref().unwrap_or(limits);

        let (memory, mut graph) = (Pages::new(), Graph::new(heap.count));
        let torch = Torch::new(settings, &memory);
        self.add_tensors(&notable, &heap, &torch, &mut graph, limits)?;
        arrays.add_to(self.gil, &heap, &mut self.tensors, &mut graph);
        let opaque = OpaqueObjects::add_storages(python, &settings.opaque, &mut self.tensors, &mut graph);
        let modules = self.assign_roles(&notable, &heap, &torch, limits)?;
        let (threads, later) = (frames::threads(python, &memory), limits.extended(HOST_EXTRA_NS));
        let vocabulary = Vocabulary::new(&heap, &threads, &later);
        let has_gpu = !self.tensors.storages.is_empty();
        if has_gpu {
            modules.send(python, &notable, &self.tensors.storages, &vocabulary, limits)?;
        }
        numbered?;

        let links = graph.links();
        let roots = RootSearch::new(python, &heap, &memory, &mut graph, limits).run(threads, &notable, &vocabulary)?;
        for (file, function) in &roots.running {
            report::send(Message::Running { place: format!("{file}\0{function}").as_bytes() }, limits)?;
        }
        let (count, parents) = (graph.count(), modules.parent_addresses());
        let holders = modules.holder_addresses();
        let mut scene = Scene { heap: &heap, torch: &torch, vocabulary: &vocabulary, roots, parents, holders };
        // The GPU's names are sent before the host's are looked for, so that a large heap cannot cost them.
        let walked = if has_gpu {
            self.name_storages(&mut scene, graph, (arrays, &opaque), limits)
        } else {
            Ok(Walked::Sent(Ok(())))
        };
        if !matches!(walked, Ok(Walked::InDoubt)) {
            self.host = Some(self.name_heap(&mut scene, count, &links, &later));
        }
        walked
    }

    fn name_storages(
        &mut self,
        scene: &mut Scene<'_, 'heap>,
        mut graph: Graph,
        (arrays, opaque): (&Arrays, &OpaqueObjects<'heap>),
        limits: &Limits,
    ) -> Result<Walked, Stop> {
        let Scene { heap, torch, ref roots, ref parents, .. } = *scene;
        links::add_tracked(heap.python, heap, roots, &mut self.classes, &mut graph, limits)?;
        let untracked = opaque.link(heap, &mut graph);
        heap.set_untracked(&untracked);
        let mut subgraph = self.subgraph(&graph, heap, limits)?;
        let mut audit = Audit::of(&subgraph, &self.tensors, roots, parents);
        // The search for untracked holders is slow, so it is made only where some holder is missing.
        if audit.unseen.contains(&Some(Unseen::Native)) {
            let search = Untracked::new(heap, torch, &mut self.tensors, &mut graph, untracked);
            if let Some(found) = search.add(roots, &limits.part(1, 3)) {
                heap.set_untracked(&found);
                self.tensors.expand(heap, torch, &mut graph, limits)?;
                subgraph = self.subgraph(&graph, heap, limits)?;
                audit = Audit::of(&subgraph, &self.tensors, roots, parents);
            }
        }
        self.tensors.measure_views(&graph, torch);
        drop(graph);

        let (names, found) = scene.name(&mut subgraph, &audit, &Map::default(), limits)?;
        let storages = || self.tensors.storages.iter().zip(found.of.iter().map(|&set| &found.sets[set]));
        let native =
            arrays.busy + storages().filter(|(it, set)| it.role == StorageRole::Parameter && set.native).count();
        if HELD_NATIVELY.swap(native, Ordering::Relaxed) != native && native > 0 && !self.settings.is_last_try {
            return Ok(Walked::InDoubt);
        }
        self.pinned_garbage =
            tensors::pinned_bytes(storages().filter(|(_, set)| set.is_collectable()).map(|(it, _)| it));
        // A shard or a quantizer's scales can be too far from their module for the audit to see that they are in it.
        let by_role = |storage| audit.modules[*subgraph.index.get(&heap.number_of(*scene.holders.get(&storage)?)?)?];
        let modules =
            (0..self.tensors.storages.len()).map(|storage| audit.modules[storage].or_else(|| by_role(storage)));
        let modules: Vec<_> = modules.map(|module| Some(heap.object_at(module?)?.kind())).collect();
        let named = report::Named { found: &found, names: &names, roots: &scene.roots, modules: &modules };
        let sent = named.send(&self.tensors.storages, &Limits::new(SEND_TIMEOUT_NS));
        Ok(Walked::Sent(sent.and(if self.tensors.is_partial() { Err(Stop::Deadline) } else { Ok(()) })))
    }

    /// `count` and `links` are those of the graph before Python's own references were added.
    fn name_heap(
        &mut self,
        scene: &mut Scene<'_, 'heap>,
        count: u32,
        links: &[(u32, u32, Link)],
        limits: &Limits,
    ) -> Result<(), Stop> {
        let Scene { heap, torch, ref roots, ref parents, .. } = *scene;
        let owners = Search::new(heap, torch, &self.tensors, roots, &mut self.classes, limits).run(count, links)?;
        let mut summary = Summary::of(&Groups::find(&owners, heap, roots, limits)?, &self.tensors, torch)?;
        drop(owners);
        // The summary's counts of references have the C++ holders in them already.
        self.tensors.native_holders.values_mut().for_each(|count| *count = 0);
        let audit = Audit::of(&summary.subgraph, &self.tensors, roots, parents);
        let (names, found) = scene.name(&mut summary.subgraph, &audit, &summary.garbage, limits)?;
        let named = report::Named { found: &found, names: &names, roots: &scene.roots, modules: &[] };
        summary.send(&named, self.tensors.is_partial(), &limits.extended(SEND_TIMEOUT_NS / 2))
    }

    fn add_tensors(
        &mut self,
        notable: &[(Object<'heap>, Class)],
        heap: &Heap<'heap>,
        torch: &Torch,
        graph: &mut Graph,
        limits: &Limits,
    ) -> Result<(), Stop> {
        let Self { gil, settings, classes, tensors, .. } = self;
        tensors.add_objects(notable, heap, torch, graph, limits)?;
        for &(module, tensor, _) in &settings.scripted {
            heap.number_of(module)
                .inspect(|&it| tensors.link(it, Part::Tensor(tensor), Link::Native, heap, torch, graph));
        }
        for &(checkpoint, _) in notable.iter().filter(|(_, class)| *class == Class::Checkpoint) {
            limits.step()?;
            if let Some((list, held)) = checkpoints::inputs_of(checkpoint, gil.python(), classes, torch)
                && let Some(list) = heap.number_of(list.address())
            {
                for (part, link) in held {
                    tensors.link(list, part, link, heap, torch, graph);
                }
            }
        }
        tensors.expand(heap, torch, graph, limits)
    }

    fn assign_roles(
        &mut self,
        notable: &[(Object<'heap>, Class)],
        heap: &Heap<'heap>,
        torch: &Torch,
        limits: &Limits,
    ) -> Result<Modules<'heap>, Stop> {
        let Self { gil, settings, classes, tensors, .. } = self;
        let mut roles =
            Roles { python: gil.python(), heap, torch, classes, tensors, limits, modules: Modules::default() };
        roles.assign(notable)?;
        for &(module, tensor, role) in &settings.scripted {
            roles.give_to_tensor(tensor, role, heap.object_at(module), 0)?;
        }
        Ok(roles.modules)
    }

    fn subgraph(&mut self, graph: &Graph, heap: &Heap<'heap>, limits: &Limits) -> Result<Subgraph, Stop> {
        let facts = |number: u32| {
            let object = heap.object(number)?;
            let (address, references, frozen) = (object.address(), object.references(), heap.is_frozen(object));
            Some((self.classes.of(object), Facts { address, references, frozen }))
        };
        Subgraph::leading_to(self.tensors.storages.iter().map(|storage| storage.vertex), graph, facts, limits)
    }
}

/// What the names of either memory are made from.
struct Scene<'a, 'heap> {
    heap: &'a Heap<'heap>,
    torch: &'a Torch<'a>,
    vocabulary: &'a Vocabulary<'a, 'heap>,
    roots: Roots,
    /// The address of each submodule's parent.
    parents: Map<u64, u64>,
    /// The address of the module that has each storage, by the storage's index.
    holders: Map<usize, u64>,
}

impl Scene<'_, '_> {
    /// `garbage` has, by address, the objects that stand for several of their class.
    fn name(
        &mut self,
        subgraph: &mut Subgraph,
        audit: &Audit,
        garbage: &Map<u64, u32>,
        limits: &Limits,
    ) -> Result<(Names, Found), Stop> {
        let (heap, vocabulary, memory) = (self.heap, self.vocabulary, self.torch.memory);
        let mut names = Naming::new(heap.python, heap, memory, &self.roots, vocabulary).run(subgraph, limits)?;
        let describe = |members: &[usize]| describe_cycle(members, subgraph, heap, garbage);
        let mut found = holders::find(subgraph, &audit.unseen, &self.roots, &mut names, describe, limits)?;
        // If time runs out here, the errors are still named.
        let (read, graph) = ((heap, memory, vocabulary), (subgraph, &audit.unseen[..], &mut self.roots));
        let _ = failed_calls::name_variables(read, graph, (&mut names, &mut found), limits);
        // Drops the roots that it made of failed calls' frames. Only those frames have the number of a heap object.
        self.roots.by_vertex.retain(|&number, root| number >= heap.count || !matches!(root, Root::Frame(..)));
        Ok((names, found))
    }
}

/// The most informative class among the objects of a cycle, and how many of them have that class.
fn describe_cycle(
    members: &[usize],
    subgraph: &Subgraph,
    heap: &Heap,
    counts: &Map<u64, u32>,
) -> Option<(String, u32)> {
    let objects = members.iter().map(|&member| &subgraph.vertices[member]);
    let objects = objects.filter_map(|vertex| Some((heap.object_at(vertex.object?.address)?, vertex.class)));
    let (best, _) =
        objects.clone().max_by_key(|&(it, class)| (class.rank(it.kind()), Reverse(it.kind().full_name())))?;
    let alike = objects.filter(|&(object, _)| object.kind() == best.kind());
    Some((best.kind().name(), alike.map(|(object, _)| counts.get(&object.address()).unwrap_or(&1)).sum()))
}
