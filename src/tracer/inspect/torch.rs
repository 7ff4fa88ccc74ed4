//! Reads PyTorch's C++ objects: tensors, storages and autograd nodes. The offsets are learned by `agent/layout.py`.

use std::{cell::RefCell, rc::Rc};

use super::{
    graph::Link,
    libraries,
    limits::Map,
    pages::Pages,
    settings::{self, Settings},
};
use crate::cpython::{
    Memory,
    layout::{class, object},
};

/// In the order of `c10::ScalarType`, with the size of an element.
const DTYPES: [(&str, u64); 30] = [
    ("uint8", 1),
    ("int8", 1),
    ("int16", 2),
    ("int32", 4),
    ("int64", 8),
    ("float16", 2),
    ("float32", 4),
    ("float64", 8),
    ("complex32", 4),
    ("complex64", 8),
    ("complex128", 16),
    ("bool", 1),
    ("qint8", 1),
    ("quint8", 1),
    ("qint32", 4),
    ("bfloat16", 2),
    ("quint4x2", 1),
    ("quint2x4", 1),
    ("bits1x8", 1),
    ("bits2x4", 1),
    ("bits4x2", 1),
    ("bits8", 1),
    ("bits16", 2),
    ("float8_e5m2", 1),
    ("float8_e4m3fn", 1),
    ("float8_e5m2fnuz", 1),
    ("float8_e4m3fnuz", 1),
    ("uint16", 2),
    ("uint32", 4),
    ("uint64", 8),
];

/// In a `ViewInfo`, the function that undoes the view follows the base and one pointer.
const INVERSE_AFTER_BASE: u64 = 16;
/// Of the argument of a storage's deleter, for the one that has lent its memory.
const SEARCHED_WORDS: u64 = 5;
/// Where a NumPy array has the address of its memory.
const ARRAY_DATA: u64 = 16;

/// A C++ object, by its address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Tensor(u64),
    Storage(u64),
    Node(u64),
    /// A node that only the one before it holds. Most are such, and they share that one's vertex.
    SoleNode(u64),
    /// It may be anything: only the heap can say whether a Python object is there.
    Python(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Location {
    Gpu,
    Host,
    Pinned,
    Elsewhere,
}

pub struct Storage {
    pub address: u64,
    pub size: u64,
    pub location: Location,
    /// It did not allocate its memory.
    pub borrowed: bool,
}

/// As in `float32[32768, 1024]`.
pub fn shape_text(dtype: &str, sizes: impl IntoIterator<Item = u64>) -> String {
    format!("{dtype}[{}]", sizes.into_iter().map(|size| size.to_string()).collect::<Vec<_>>().join(", "))
}

pub struct Torch<'a> {
    settings: &'a Settings<'a>,
    pub memory: &'a Pages,
    /// By table of virtual functions.
    class_names: RefCell<Map<u64, Option<Rc<str>>>>,
    /// By an address of code: the file of its library.
    libraries: RefCell<Map<u64, String>>,
}

#[allow(clippy::inline_always, reason = "see `settings::key`")]
impl<'a> Torch<'a> {
    pub fn new(settings: &'a Settings, memory: &'a Pages) -> Self {
        Self { settings, memory, class_names: RefCell::default(), libraries: RefCell::default() }
    }

    #[inline(always)]
    fn learned(&self, name: &str) -> Option<u64> {
        self.settings.layout.get(&settings::key(name)).copied()
    }

    #[inline(always)]
    fn place(&self, object: u64, field: &str) -> Option<u64> {
        Some(object.wrapping_add(self.learned(field)?))
    }

    #[inline(always)]
    fn follow(&self, object: u64, field: &str) -> Option<u64> {
        self.memory.pointer(object, self.learned(field)?)
    }

    pub fn class_of(&self, object: u64) -> Option<Rc<str>> {
        let table = self.memory.pointer(object, 0)?;
        self.class_names
            .borrow_mut()
            .entry(table)
            .or_insert_with(|| self.memory.class_name(table).map(Rc::from))
            .clone()
    }

    fn is_tensor(&self, address: u64) -> bool {
        let is_defined = |name: Rc<str>| {
            (name.ends_with("TensorImpl") || name.ends_with("TensorWrapper")) && !name.starts_with("Undefined")
        };
        self.class_of(address).is_some_and(is_defined)
    }

    /// The C++ object behind a Python tensor.
    pub fn tensor_in(&self, wrapper: u64) -> Option<u64> {
        self.follow(wrapper, "wrapper.tensor").filter(|&tensor| self.is_tensor(tensor))
    }

    pub fn storage_in(&self, wrapper: u64) -> Option<u64> {
        self.follow(wrapper, "wrapper.storage")
    }

    pub fn node_in(&self, wrapper: u64) -> Option<u64> {
        self.follow(wrapper, "wrapper.node")
    }

    pub fn storage_of(&self, tensor: u64) -> Option<u64> {
        self.follow(tensor, "tensor.storage")
    }

    pub fn grad_of(&self, tensor: u64) -> Option<u64> {
        self.follow(self.follow(tensor, "tensor.autograd")?, "autograd.grad").filter(|&grad| self.is_tensor(grad))
    }

    /// For a leaf.
    pub fn wants_grad(&self, tensor: u64) -> bool {
        let flag = self.follow(tensor, "tensor.autograd").and_then(|meta| self.place(meta, "autograd.wanted"));
        flag.and_then(|flag| self.memory.byte(flag)) == Some(1)
    }

    /// Whether it holds nothing but its storage, and only its Python object holds it.
    pub fn is_plain(&self, tensor: u64) -> bool {
        let has_more = |meta: u64| {
            self.follow(meta, "autograd.grad").or_else(|| self.follow(meta, "autograd.node")).is_some()
                || self.class_of(meta).as_deref() != Some("AutogradMeta")
        };
        !self.follow(tensor, "tensor.autograd").is_some_and(has_more)
            && self.storage_of(tensor).is_some()
            && self.holders(Part::Tensor(tensor), false) <= 1
    }

    /// How many hold a tensor or a storage, beside its Python object if it has one.
    pub fn holders(&self, part: Part, has_wrapper: bool) -> u32 {
        let (address, counted_in_wrapper) = match part {
            Part::Tensor(address) => (address, "tensor.counted_in_wrapper"),
            Part::Storage(address) => (address, "storage.counted_in_wrapper"),
            _ => return 0,
        };
        let count = self.memory.int(address.wrapping_add(8)).unwrap_or(0);
        // Where the first of them adds one to the Python object's count, that stands for it.
        count.saturating_sub(if has_wrapper { 1 + self.learned(counted_in_wrapper).unwrap_or(0) as u32 } else { 0 })
    }

    pub fn storage(&self, storage: u64) -> Option<Storage> {
        // A `c10::DataPtr`: the data, a deleter and its argument in the standard library's order, and a device.
        let data = self.place(storage, "storage.data")?;
        let (address, context) =
            (self.memory.pointer(data, 0)?, self.memory.word(self.place(storage, "storage.context")?)?);
        let location = match self.memory.byte(data + 24)? {
            0 if context != address && self.is_in(self.follow(storage, "storage.deleter")?, "libtorch_cuda.so") => {
                Location::Pinned
            }
            0 => Location::Host,
            1 => Location::Gpu,
            _ => Location::Elsewhere,
        };
        Some(Storage { address, size: self.follow(storage, "storage.size")?, location, borrowed: context != address })
    }

    fn is_in(&self, code: u64, library: &str) -> bool {
        let file = || libraries::containing(code, self.memory).map(|library| library.file).unwrap_or_default();
        self.libraries.borrow_mut().entry(code).or_insert_with(file).ends_with(library)
    }

    fn sizes(&self, tensor: u64) -> Option<(impl Iterator<Item = u64> + use<'a>, (&'static str, u64))> {
        const MOST_INLINE: u64 = 5;
        let (sizes, memory) = (self.place(tensor, "tensor.sizes")?, self.memory);
        let dimensions = memory.word(sizes).filter(|&dimensions| dimensions <= 64)?;
        let first = if dimensions > MOST_INLINE { memory.pointer(sizes, 8)? } else { sizes + 8 };
        let dtype = DTYPES.get(usize::from(memory.byte(self.place(tensor, "tensor.dtype")?)?)).copied();
        Some((
            (0..dimensions).filter_map(move |index| memory.word(first.wrapping_add(index * 8))),
            dtype.unwrap_or(("", 1)),
        ))
    }

    pub fn bytes_of(&self, tensor: u64) -> u64 {
        self.sizes(tensor).map_or(0, |(sizes, (_, element))| sizes.fold(element, u64::saturating_mul))
    }

    pub fn shape_of(&self, tensor: u64) -> Option<String> {
        let (sizes, (dtype, _)) = self.sizes(tensor)?;
        Some(shape_text(dtype, sizes))
    }

    /// The tensor that PyTorch has lent out as this `DLManagedTensor`, in either version of that structure. Its
    /// `manager_ctx` leads to a pair of the tensor and the structure itself, which no other library's does.
    pub fn dlpack_tensor(&self, managed: u64) -> Option<u64> {
        const MANAGER_OFFSETS: [u64; 2] = [48, 8];
        let mut managers = MANAGER_OFFSETS.iter().filter_map(|&offset| self.memory.pointer(managed, offset));
        let pair = managers.find(|manager| manager.wrapping_add(8) == managed)?;
        self.memory.pointer(pair, 0).filter(|&tensor| self.is_tensor(tensor))
    }

    /// For a storage that `from_dlpack` has made of another tensor of PyTorch's: that tensor. The argument of the
    /// storage's deleter has a `std::function`, whose closure is within it or one pointer away.
    pub fn lender_of(&self, storage: u64) -> Option<u64> {
        let Storage { address, borrowed: true, location: Location::Gpu, .. } = self.storage(storage)? else {
            return None;
        };
        let context = self.follow(storage, "storage.context")?;
        let words = (0..SEARCHED_WORDS).filter_map(|index| self.memory.pointer(context, index * 8));
        let candidates =
            words.filter(|&word| word != address).flat_map(|word| [Some(word), self.memory.pointer(word, 0)]);
        candidates.flatten().filter_map(|managed| self.dlpack_tensor(managed)).find(|&tensor| {
            let lent = self.storage_of(tensor).and_then(|storage| self.storage(storage));
            lent.is_some_and(|lent| address.wrapping_sub(lent.address) < lent.size)
        })
    }

    /// For a storage that `from_numpy` has made: the array. Its deleter's closure is only that.
    pub fn lending_array(&self, storage: u64) -> Option<u64> {
        let Storage { address, borrowed: true, .. } = self.storage(storage)? else { return None };
        let context = self.follow(storage, "storage.context")?;
        let is_array = |word: u64| {
            let mut name = [0; 14];
            self.memory.word(word.wrapping_add(ARRAY_DATA)).filter(|&data| data == address)?;
            self.memory.read(self.memory.pointer(self.memory.pointer(word, object::TYPE)?, class::NAME)?, &mut name)?;
            (name == *b"numpy.ndarray\0" && self.memory.int(word)? > 0).then_some(word)
        };
        (0..SEARCHED_WORDS).find_map(|index| is_array(self.memory.pointer(context, index * 8)?))
    }

    /// Adds all that a part holds to `held`.
    pub fn list_held(&self, part: Part, held: &mut Vec<(Part, Link)>) {
        match part {
            Part::Tensor(tensor) => self.held_by_tensor(tensor, held),
            Part::Node(node) | Part::SoleNode(node) => self.held_by_node(node, held),
            Part::Storage(storage) => self.lender_of(storage).map(|it| held.push((Part::Tensor(it), Link::Native))),
            Part::Python(_) => None,
        };
    }

    fn held_by_tensor(&self, tensor: u64, held: &mut Vec<(Part, Link)>) -> Option<()> {
        let (storage, class) = (self.storage_of(tensor), self.class_of(tensor)?);
        if let Some(storage) = storage {
            let covers_it = self.bytes_of(tensor) >= self.follow(storage, "storage.size").unwrap_or(0) / 2;
            held.push((Part::Storage(storage), if covers_it { Link::Native } else { Link::View }));
        } else if class.starts_with("Sparse") {
            // Its indices and values are the first tensors after the fields that every tensor has.
            let words =
                (0..16).filter_map(|index| self.memory.pointer(self.place(tensor, "tensor.dtype")? & !7, index * 8));
            let parts =
                words.filter(|&word| self.is_tensor(word)).take(if &*class == "SparseTensorImpl" { 2 } else { 3 });
            held.extend(parts.map(|part| (Part::Tensor(part), Link::Native)));
        }
        let autograd = self.follow(tensor, "tensor.autograd")?;
        held.extend(self.grad_of(tensor).map(|grad| (Part::Tensor(grad), Link::Native)));
        held.extend(self.follow(autograd, "autograd.node").map(|node| (Part::Node(node), Link::Autograd)));
        let base = self
            .follow(autograd, "view.base")
            .filter(|_| self.class_of(autograd).as_deref() == Some("DifferentiableViewMeta"))?;
        // The field is optional, and what an empty one has in it is not defined. A real base shares the view's storage,
        // unless one of the two has no memory of its own, as a jagged tensor has not.
        let is_wrapper = |tensor: u64| self.storage_of(tensor).and_then(|storage| self.storage(storage)).is_none();
        let is_base =
            self.is_tensor(base) && (self.storage_of(base) == storage || is_wrapper(tensor) || is_wrapper(base));
        held.push((Part::Tensor(is_base.then_some(base)?), Link::View));
        self.held_by_inverse(self.place(autograd, "view.base")? + INVERSE_AFTER_BASE, 0, held)
    }

    /// From PyTorch 2.3, a view that strides cannot describe, such as a nested tensor or a conjugate, has a
    /// `std::function` that undoes it. Its closure begins with the tensor that the view was made of. For a view of a
    /// view, the closure has one or two further functions instead, and the sizes of a plain view before or after them.
    /// `None` if no function is at the address.
    fn held_by_inverse(&self, function: u64, depth: u32, held: &mut Vec<(Part, Link)>) -> Option<()> {
        const DEEPEST: u32 = 16;
        const FUNCTION_SIZE: u64 = 32;
        const SIZES_SIZE: u64 = 56;
        // A function is a pointer to its closure, a spare word, and two addresses of code.
        let is_code =
            |offset: u64| self.memory.pointer(function, offset).is_some_and(|it| self.is_in(it, "libtorch_cpu.so"));
        let closure = self.memory.pointer(function, 0).filter(|_| depth < DEEPEST && is_code(16) && is_code(24))?;
        if let Some(tensor) = self.memory.pointer(closure, 0).filter(|&word| self.is_tensor(word)) {
            held.push((Part::Tensor(tensor), Link::View));
        } else {
            let has_first = self.held_by_inverse(closure, depth + 1, held).is_some();
            self.held_by_inverse(closure + if has_first { FUNCTION_SIZE } else { SIZES_SIZE }, depth + 1, held);
        }
        Some(())
    }

    fn held_by_node(&self, node: u64, held: &mut Vec<(Part, Link)>) -> Option<()> {
        let edges = self.memory.elements(self.place(node, "node.next")?, self.learned("edge.size")?);
        held.extend(edges.filter_map(|edge| {
            let count = self.follow(edge, "edge.count").and_then(|count| self.memory.int(count.wrapping_add(8)));
            let next = self.memory.pointer(edge, 0)?;
            Some((if count == Some(1) { Part::SoleNode(next) } else { Part::Node(next) }, Link::Autograd))
        }));
        let part = match &*self.class_of(node)? {
            "AccumulateGrad" => Part::Tensor(self.follow(node, "leaf.tensor").filter(|&leaf| self.is_tensor(leaf))?),
            "PyNode" => Part::Python(self.follow(node, "function.context")?),
            "CopySlices" => Part::Node(self.follow(node, "slices.node")?),
            class => {
                for &offset in self.settings.saved.get(class)? {
                    if offset & 1 == 0 {
                        self.held_by_saved(node + offset, held)
                    } else {
                        self.held_by_all_saved(node + offset - 1, held)
                    };
                }
                return Some(());
            }
        };
        held.push((part, Link::Autograd));
        Some(())
    }

    /// What `ctx.save_for_backward` has saved.
    pub fn held_by_context(&self, context: u64, held: &mut Vec<(Part, Link)>) -> Option<()> {
        self.held_by_all_saved(self.place(context, "context.saved")?, held)
    }

    /// What a Python `SavedTensor` owns. One that only refers to a node's field owns nothing.
    pub fn held_by_saved_object(&self, wrapper: u64, held: &mut Vec<(Part, Link)>) -> Option<()> {
        self.held_by_saved(self.follow(wrapper, "wrapper.saved")?, held)
    }

    fn held_by_all_saved(&self, vector: u64, held: &mut Vec<(Part, Link)>) -> Option<()> {
        for saved in self.memory.elements(vector, self.learned("saved.size")?) {
            self.held_by_saved(saved, held);
        }
        Some(())
    }

    /// A `SavedVariable` has a tensor, or else the hooks that packed one, as checkpointing and offloading do.
    fn held_by_saved(&self, saved: u64, held: &mut Vec<(Part, Link)>) -> Option<()> {
        let tensor = self.follow(saved, "saved.tensor").filter(|&tensor| self.is_tensor(tensor));
        held.extend(tensor.map(|tensor| (Part::Tensor(tensor), Link::Autograd)));
        let hooks = self.follow(saved, "saved.hooks")?;
        let objects =
            ["hooks.pack", "hooks.unpack", "hooks.packed"].into_iter().filter_map(|field| self.follow(hooks, field));
        held.extend(objects.map(|object| (Part::Python(object), Link::Autograd)));
        Some(())
    }
}
