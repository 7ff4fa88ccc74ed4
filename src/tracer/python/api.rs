//! The few functions of CPython that the tracer calls, found at run time in whichever interpreter the job has.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    mem,
    sync::atomic::{
        AtomicPtr,
        Ordering::{Acquire, Release},
    },
};

use crate::{
    cpython::layout::gc::HEADER_SIZE,
    sys::{abi, lookup},
};

pub type Object = *mut c_void;
pub type Pending = unsafe extern "C-unwind" fn(Object) -> c_int;

#[repr(C)]
pub struct Method {
    pub name: *const c_char,
    pub function: unsafe extern "C-unwind" fn(Object, Object) -> Object,
    pub flags: c_int,
    pub doc: *const c_char,
}

// SAFETY: its pointers are to constants.
unsafe impl Sync for Method {}

/// What not every version has under the same name.
struct ByVersion {
    /// The state of the thread that holds the GIL, or from 3.12 that of the calling thread if it does. Otherwise null.
    attached_thread: unsafe extern "C" fn() -> Object,
    /// `PyGC_Disable` and `PyGC_Enable`, from 3.10.
    gc_switches: Option<[unsafe extern "C" fn() -> c_int; 2]>,
    /// `PyThreadState_EnterTracing`, from 3.11.
    enter_tracing: Option<unsafe extern "C" fn(u64)>,
    builtin_function_type: u64,
}

impl ByVersion {
    fn find() -> Option<Self> {
        let find = |name| lookup::symbol(abi::RTLD_DEFAULT, name);
        let attached = find(c"PyThreadState_GetUnchecked").or_else(|| find(c"_PyThreadState_UncheckedGet"))?;
        let switches = find(c"PyGC_Disable").zip(find(c"PyGC_Enable")).map(<[u64; 2]>::from);
        // SAFETY: these are the functions' signatures.
        unsafe {
            Some(Self {
                attached_thread: mem::transmute::<u64, unsafe extern "C" fn() -> Object>(attached),
                gc_switches: switches
                    .map(|both| mem::transmute::<[u64; 2], [unsafe extern "C" fn() -> c_int; 2]>(both)),
                enter_tracing: find(c"PyThreadState_EnterTracing")
                    .map(|it| mem::transmute::<u64, unsafe extern "C" fn(u64)>(it)),
                builtin_function_type: find(c"PyCFunction_Type")?,
            })
        }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// "C-unwind", because a thread that wants the GIL at shutdown is ended by a forced unwind.
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?,)*
            by_version: ByVersion,
        }

        impl Api {
            fn find() -> Option<Self> {
                Some(Self { $($name: {
                    let name = CStr::from_bytes_until_nul(concat!(stringify!($name), "\0").as_bytes()).ok()?;
                    let address = lookup::symbol(abi::RTLD_DEFAULT, name)?;
                    // SAFETY: the function of that name has had this signature since Python 3.9.
                    unsafe { mem::transmute::<u64, unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?>(address) }
                },)* by_version: ByVersion::find()? })
            }
        }
    };
}

functions! {
    Py_IsInitialized() -> c_int;
    Py_AddPendingCall(Pending, Object) -> c_int;
    Py_CompileStringExFlags(*const c_char, *const c_char, c_int, Object, c_int) -> Object;
    Py_DecRef(Object);
    Py_IncRef(Object);
    PyGILState_GetThisThreadState() -> Object;
    PyGILState_Ensure() -> c_int;
    PyGILState_Release(c_int);
    PyThreadState_New(Object) -> Object;
    PyThreadState_Clear(Object);
    PyThreadState_DeleteCurrent();
    PyInterpreterState_Get() -> Object;
    PyInterpreterState_Main() -> Object;
    PyInterpreterState_ThreadHead(Object) -> Object;
    PyEval_SaveThread() -> Object;
    PyEval_RestoreThread(Object);
    PyImport_ImportModule(*const c_char) -> Object;
    PyImport_GetModuleDict() -> Object;
    PyEval_GetBuiltins() -> Object;
    PyEval_EvalCode(Object, Object, Object) -> Object;
    PyModule_New(*const c_char) -> Object;
    PyModule_GetDict(Object) -> Object;
    PyModule_AddStringConstant(Object, *const c_char, *const c_char) -> c_int;
    PyType_GetFlags(Object) -> u64;
    PyType_GenericAlloc(Object, isize) -> Object;
    PyMem_GetAllocator(c_int, *mut c_void);
    PyMem_SetAllocator(c_int, *mut c_void);
    PyDict_New() -> Object;
    PyDict_GetItem(Object, Object) -> Object;
    PyDict_GetItemString(Object, *const c_char) -> Object;
    PyDict_SetItemString(Object, *const c_char, Object) -> c_int;
    PyDict_Next(Object, *mut isize, *mut Object, *mut Object) -> c_int;
    PyList_New(isize) -> Object;
    PyList_Append(Object, Object) -> c_int;
    PyList_Size(Object) -> isize;
    PyList_GetItem(Object, isize) -> Object;
    PyList_SetSlice(Object, isize, isize, Object) -> c_int;
    PyTuple_New(isize) -> Object;
    PyTuple_Size(Object) -> isize;
    PyTuple_GetItem(Object, isize) -> Object;
    PyTuple_SetItem(Object, isize, Object) -> c_int;
    PyWeakref_NewRef(Object, Object) -> Object;
    PyObject_GetAttrString(Object, *const c_char) -> Object;
    PyBytes_FromStringAndSize(*const u8, usize) -> Object;
    PyLong_AsUnsignedLongLongMask(Object) -> u64;
    PyCFunction_NewEx(*const Method, Object, Object) -> Object;
    PyObject_CallObject(Object, Object) -> Object;
    PyBytes_AsStringAndSize(Object, *mut *const u8, *mut usize) -> c_int;
    PyErr_Occurred() -> Object;
    PyErr_Clear();
    PyErr_GetExcInfo(*mut Object, *mut Object, *mut Object);
    PyErr_NoMemory() -> Object;
    PyExceptionClass_Name(Object) -> *const c_char;
}

static API: AtomicPtr<Api> = AtomicPtr::new(std::ptr::null_mut());

/// Looks for an interpreter. This takes the loader's lock, so it is only for the loader's calls, an attach or a mark.
pub fn discover() {
    if let Some(api) = found().is_none().then(Api::find).flatten() {
        API.store(Box::leak(Box::new(api)), Release);
    }
}

pub fn found() -> Option<&'static Api> {
    // SAFETY: the pointer is null or leaked.
    unsafe { API.load(Acquire).as_ref() }
}

/// The interpreter, if one has been discovered and is between its start and its shutdown.
pub fn running() -> Option<&'static Api> {
    // SAFETY: this may be called at any time.
    found().filter(|api| unsafe { (api.Py_IsInitialized)() } != 0)
}

impl Api {
    /// Zero on a thread that Python has never run on.
    pub fn this_thread(&self) -> u64 {
        // SAFETY: it reads a thread-local value, and needs no GIL.
        unsafe { (self.PyGILState_GetThisThreadState)() as u64 }
    }

    /// Keeps debuggers, profilers and coverage tools from being called on this thread, for as long as its state lasts.
    /// Before Python 3.12, none can reach a thread that the job did not start.
    ///
    /// # Safety
    /// The GIL is held.
    pub unsafe fn hide_thread_from_tools(&self) {
        // SAFETY: the caller's promise.
        self.by_version.enter_tracing.inspect(|enter| unsafe { enter(self.this_thread()) });
    }

    pub fn holds_gil(&self) -> bool {
        // SAFETY: it reads one value, and needs no GIL.
        self.this_thread() != 0 && unsafe { (self.by_version.attached_thread)() } as u64 == self.this_thread()
    }

    /// # Safety
    /// The GIL is held.
    pub unsafe fn is_in_main_interpreter(&self) -> bool {
        // SAFETY: the caller's promise.
        unsafe { (self.PyInterpreterState_Get)() == (self.PyInterpreterState_Main)() }
    }

    /// # Safety
    /// The object is alive, in an interpreter whose layout is known.
    pub unsafe fn is_builtin_function(&self, object: Object) -> bool {
        // SAFETY: an object's second word is its type.
        unsafe { *object.cast::<u64>().add(1) == self.by_version.builtin_function_type }
    }

    /// The module of this name in `sys.modules`, as a borrowed reference, or null.
    ///
    /// # Safety
    /// The GIL is held.
    pub unsafe fn imported(&self, name: &CStr) -> Object {
        // SAFETY: the caller's promise.
        unsafe { (self.PyDict_GetItemString)((self.PyImport_GetModuleDict)(), name.as_ptr()) }
    }

    /// # Safety
    /// The GIL is held.
    pub unsafe fn new_bytes(&self, bytes: &[u8]) -> Object {
        // SAFETY: the caller's promise.
        unsafe { (self.PyBytes_FromStringAndSize)(bytes.as_ptr(), bytes.len()) }
    }

    /// The address of the garbage collector's youngest generation, which the older ones follow. It starts no collection.
    ///
    /// # Safety
    /// The GIL is held, no exception is set, and the interpreter's layout is known.
    pub unsafe fn youngest_generation(&self) -> Option<u64> {
        // SAFETY: the caller's promise. A new list is the last in its generation, so its next link is that generation's head.
        unsafe {
            // Python 3.9 has no switch, but does not collect while an exception is set.
            let switches = self.by_version.gc_switches;
            let was_enabled =
                switches.map_or_else(|| !(self.PyErr_NoMemory)().is_null(), |[disable, _]| disable() != 0);
            let probe = (self.PyList_New)(0);
            let head = (!probe.is_null()).then(|| *probe.byte_sub(HEADER_SIZE as usize).cast::<u64>() & !3);
            (self.Py_DecRef)(probe);
            (self.PyErr_Clear)();
            switches.filter(|_| was_enabled).map(|[_, enable]| enable());
            head
        }
    }

    /// `object.name(argument)`, or null, with an exception set unless `object` is null.
    ///
    /// # Safety
    /// The GIL is held, and the argument is alive.
    pub unsafe fn call_method(&self, object: Object, name: &CStr, argument: Object) -> Object {
        // SAFETY: the caller's promise.
        unsafe {
            let method = if object.is_null() { object } else { (self.PyObject_GetAttrString)(object, name.as_ptr()) };
            let result = if method.is_null() { method } else { self.call_with(method, argument) };
            (self.Py_DecRef)(method);
            result
        }
    }

    /// `function(argument)`, or null with an exception set.
    ///
    /// # Safety
    /// The GIL is held, and both objects are alive.
    pub unsafe fn call_with(&self, function: Object, argument: Object) -> Object {
        // SAFETY: the caller's promise. The tuple takes over the reference that is made for it.
        unsafe {
            let arguments = (self.PyTuple_New)(1);
            if arguments.is_null() {
                return arguments;
            }
            (self.Py_IncRef)(argument);
            (self.PyTuple_SetItem)(arguments, 0, argument);
            let result = (self.PyObject_CallObject)(function, arguments);
            (self.Py_DecRef)(arguments);
            result
        }
    }

    /// # Safety
    /// The GIL is held.
    pub unsafe fn without_gil<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: the caller's promise.
        unsafe {
            let state = (self.PyEval_SaveThread)();
            let result = work();
            (self.PyEval_RestoreThread)(state);
            result
        }
    }
}

/// Of any Python, also one that is too old to have all of `Api`.
pub fn minor_version() -> Option<u64> {
    let function = lookup::symbol(abi::RTLD_DEFAULT, c"Py_GetVersion")?;
    // SAFETY: it returns a static C string, and needs no GIL.
    let version = unsafe { CStr::from_ptr(mem::transmute::<u64, extern "C" fn() -> *const c_char>(function)()) };
    version.to_str().ok()?.strip_prefix("3.")?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
