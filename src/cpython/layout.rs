//! Every offset into CPython's own structures, in bytes, for 64-bit builds that have a GIL.
//!
//! The constants are the same in every supported version. What differs is in `ROWS`, one row for each version, taken
//! from that version's headers. To support a new version, add its row and run the tests with it in `TEST_PYTHONS`.

/// Any object.
pub mod object {
    pub const REFERENCES: u64 = 0;
    pub const TYPE: u64 = 8;
    /// Of a string, a bytes object, a list or a tuple.
    pub const LENGTH: u64 = 16;
    /// From Python 3.11, the pointer to the dict of an instance whose class has `Flag::ManagedDict` lies before it.
    pub const MANAGED_DICT: u64 = 24u64.wrapping_neg();
}

/// A `PyTypeObject`.
pub mod class {
    pub const NAME: u64 = 24;
    pub const BASIC_SIZE: u64 = 32;
    pub const DEALLOCATOR: u64 = 48;
    pub const NUMBER_METHODS: u64 = 96;
    pub const FLAGS: u64 = 168;
    pub const TRAVERSE: u64 = 184;
    pub const WEAK_LIST_OFFSET: u64 = 208;
    pub const MEMBERS: u64 = 240;
    pub const GETTERS: u64 = 248;
    pub const BASE: u64 = 256;
    pub const DICT: u64 = 264;
    pub const DESCRIPTOR_GET: u64 = 272;
    pub const DESCRIPTOR_SET: u64 = 280;
    pub const DICT_OFFSET: u64 = 288;
    pub const ALLOCATE: u64 = 304;
    pub const BASES: u64 = 336;
    pub const MRO: u64 = 344;
    /// `tp_del` and `tp_finalize`.
    pub const FINALISERS: [u64; 2] = [376, 392];
    /// `nb_int`, in the table that `NUMBER_METHODS` points to.
    pub const TO_INTEGER: u64 = 128;
}

/// A `PyMemberDef` or a `PyGetSetDef`. Both have the same size, and begin with a name.
pub mod definition {
    pub const SIZE: usize = 40;
    pub const MEMBER_TYPE: u64 = 8;
    pub const MEMBER_OFFSET: u64 = 16;
    pub const MEMBER_FLAGS: u64 = 24;
    pub const GETTER: u64 = 8;
    pub const CLOSURE: u64 = 32;
}

/// The keys that the instances of a class share.
pub mod keys {
    /// Up to Python 3.10, the number of slots. Then a byte with its base-2 logarithm, `INDEX_BITS`, and one for the kind.
    pub const SIZE: u64 = 8;
    /// A byte: the base-2 logarithm of the size of the indices, which the entries follow.
    pub const INDEX_BITS: u64 = 9;
    pub const ENTRY_COUNT: u64 = 24;
    pub const INDICES: u64 = 32;
    pub const ENTRY_SIZE: u64 = 16;
}

pub mod weak_reference {
    pub const REFERENT: u64 = 16;
    pub const CALLBACK: u64 = 24;
    pub const NEXT: u64 = 48;
}

/// The garbage collector's lists.
pub mod gc {
    /// The links before each tracked object: the next, and then the previous.
    pub const HEADER_SIZE: u64 = 16;
    /// A generation is the head of a list of objects, then a threshold and a count of four bytes each.
    pub const GENERATION_SIZE: u64 = 24;
    pub const GENERATION_COUNT: u64 = 20;
}

pub mod thread {
    pub const NEXT: u64 = 8;
}

pub const BYTES_DATA: u64 = 32;
pub const STRING_STATE: u64 = 32;
pub const LIST_ITEMS: u64 = 24;
pub const LIST_CAPACITY: u64 = 32;
pub const DICT_KEYS: u64 = 32;
pub const DICT_VALUES: u64 = 40;
pub const SET_MASK: u64 = 32;
pub const SET_TABLE: u64 = 40;
pub const BYTES_IO_DATA: u64 = 16;
pub const STRING_IO_LENGTH: u64 = 32;
pub const STRING_IO_ROOM: u64 = 40;
pub const FLOAT_SIZE: u64 = 24;
/// In a function that is written in C: its `PyMethodDef`.
pub const BUILTIN_DEFINITION: u64 = 16;
pub const CAPSULE_POINTER: u64 = 16;
pub const CAPSULE_NAME: u64 = 24;
/// In a `FileIO`.
pub const FILE_DESCRIPTOR: u64 = 16;
/// In a code object, from Python 3.12.
pub const CODE_VERSION: u64 = 92;
/// In a frame, from Python 3.11.
pub const INSTRUCTION: u64 = 56;
pub const STACK_TOP: u64 = 64;

/// What is needed to read a stack, which the tracer does for every allocation.
#[derive(Clone, Copy)]
pub struct StackLayout {
    /// In a thread's state: the innermost frame.
    pub top: u64,
    /// For the versions in which `top` points to a C frame: where that has the innermost frame.
    pub through: Option<u64>,
    // In a frame.
    pub previous: u64,
    pub code: u64,
    /// The local variables, the arguments first. The value stack follows them.
    pub slots: u64,
    /// Up to 3.10, the frame's index of its instruction. From 3.11, the start of the bytecode in a code object.
    pub position: u64,
    /// The byte that says who owns the frame, for the versions in which some frames are the interpreter's own shims.
    pub shim_owner: Option<u64>,
    // In a code object.
    pub flags: u64,
    pub first_line: u64,
    /// The function's name follows it.
    pub file: u64,
    pub line_table: u64,
    /// The sizes of the headers of ASCII strings and of other strings.
    pub string_headers: [u64; 2],
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub minor: u64,
    pub stack: StackLayout,
    pub line_format: LineFormat,
    // In a thread's state.
    /// Its `pthread_t`, which is what `threading` calls its ident.
    pub thread_id: u64,
    /// The innermost item of its list of exceptions that are being handled.
    pub handled: u64,
    /// How many objects such an item has, before the pointer to the next: a type, a value and a traceback, or a value.
    pub handled_objects: u64,
    /// Its current `contextvars.Context`.
    pub context: u64,
    // In a frame.
    pub globals: u64,
    /// The dict that `locals()` has made.
    pub locals: u64,
    pub stack_depth: StackDepth,
    /// `None` up to 3.10, where a frame is itself a Python object.
    pub inner_frame: Option<InnerFrame>,
    /// In a generator or a coroutine: its frame, or up to 3.10 the pointer to that.
    pub generator_frame: u64,
    // In a code object.
    pub stack_size: u64,
    /// The tuples that name a frame's slots, in the slots' order.
    pub slot_names: &'static [u64],
    /// The global names and attributes that it uses.
    pub names: u64,
    pub constants: u64,
    // In other objects.
    pub function_code: u64,
    pub function_defaults: u64,
    pub tuple_items: u64,
    pub inline_values: InlineValues,
    /// In a class that is written in Python: the keys of its instances' inline values.
    pub shared_keys: u64,
}

/// From Python 3.11 a frame is a plain structure, for which an object is made only on demand.
#[derive(Clone, Copy)]
pub struct InnerFrame {
    /// In such an object: the pointer to the frame.
    pub in_object: u64,
    pub function: u64,
    /// The byte that says whether a thread or a generator owns the frame.
    pub owner: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LineFormat {
    Starts,
    Ranges,
    Locations,
}

/// How a frame gives the depth of its value stack, at `STACK_TOP`.
#[derive(Clone, Copy)]
pub enum StackDepth {
    NotGiven,
    Index,
    Pointer,
}

/// Where an instance keeps the values of its attributes while it has no dict.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InlineValues {
    Nowhere,
    /// Behind a pointer at this offset.
    Pointer(u64),
    /// Behind the word at `object::MANAGED_DICT`, if that is odd.
    InPlaceOfDict,
    /// At this offset.
    Fixed(u64),
    /// After the fields of the instance's class.
    AfterFields,
}

const V9: Layout = Layout {
    minor: 9,
    stack: StackLayout {
        top: 24,
        through: None,
        previous: 24,
        code: 32,
        slots: 360,
        position: 104,
        shim_owner: None,
        flags: 36,
        first_line: 40,
        file: 104,
        line_table: 120,
        string_headers: [48, 72],
    },
    line_format: LineFormat::Starts,
    thread_id: 176,
    handled: 144,
    handled_objects: 3,
    context: 240,
    globals: 48,
    locals: 56,
    stack_depth: StackDepth::NotGiven,
    inner_frame: None,
    generator_frame: 16,
    stack_size: 32,
    slot_names: &[72, 88, 80],
    names: 64,
    constants: 56,
    function_code: 16,
    function_defaults: 32,
    tuple_items: 24,
    inline_values: InlineValues::Nowhere,
    shared_keys: 0,
};

const V10: Layout = Layout {
    minor: 10,
    stack: StackLayout { slots: 352, position: 96, ..V9.stack },
    line_format: LineFormat::Ranges,
    function_code: 48,
    function_defaults: 56,
    ..V9
};

const V11: Layout = Layout {
    minor: 11,
    stack: StackLayout {
        top: 56,
        through: Some(8),
        previous: 48,
        slots: 72,
        position: 184,
        flags: 48,
        first_line: 72,
        file: 112,
        line_table: 136,
        ..V10.stack
    },
    line_format: LineFormat::Locations,
    thread_id: 152,
    handled: 120,
    handled_objects: 1,
    context: 224,
    globals: 8,
    locals: 24,
    stack_depth: StackDepth::Index,
    inner_frame: Some(InnerFrame { in_object: 24, function: 0, owner: 69 }),
    generator_frame: 80,
    stack_size: 68,
    slot_names: &[96],
    names: 32,
    constants: 24,
    inline_values: InlineValues::Pointer(32u64.wrapping_neg()),
    shared_keys: 872,
    ..V10
};

const V12: Layout = Layout {
    minor: 12,
    stack: StackLayout {
        through: Some(0),
        previous: 8,
        code: 0,
        position: 192,
        shim_owner: Some(70),
        first_line: 68,
        string_headers: [40, 56],
        ..V11.stack
    },
    thread_id: 136,
    handled: 104,
    context: 208,
    globals: 24,
    locals: 40,
    inner_frame: Some(InnerFrame { in_object: 24, function: 16, owner: 70 }),
    generator_frame: 72,
    stack_size: 64,
    inline_values: InlineValues::InPlaceOfDict,
    shared_keys: 880,
    ..V11
};

const V13: Layout = Layout {
    minor: 13,
    stack: StackLayout { top: 72, through: None, position: 200, ..V12.stack },
    thread_id: 152,
    handled: 120,
    inline_values: InlineValues::Fixed(16),
    ..V12
};

const V14: Layout = Layout {
    minor: 14,
    stack: StackLayout { slots: 80, position: 208, shim_owner: Some(74), ..V13.stack },
    stack_depth: StackDepth::Pointer,
    inner_frame: Some(InnerFrame { in_object: 24, function: 16, owner: 74 }),
    tuple_items: 32,
    inline_values: InlineValues::AfterFields,
    ..V13
};

const V15: Layout = Layout { minor: 15, thread_id: 176, handled: 144, context: 232, shared_keys: 888, ..V14 };

const ROWS: [Layout; 7] = [V9, V10, V11, V12, V13, V14, V15];

/// `None` for a version of Python 3 that is not supported.
#[inline]
pub fn of_version(minor: u64) -> Option<&'static Layout> {
    const { &ROWS }.iter().find(|row| row.minor == minor)
}
