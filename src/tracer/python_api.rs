//! The few functions of CPython that the tracer calls, found at run time in whichever interpreter the job has.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    mem,
    sync::atomic::{
        AtomicPtr,
        Ordering::{Acquire, Release},
    },
};

use crate::{lookup, sys::RTLD_DEFAULT};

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

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// "C-unwind", because a thread that wants the GIL at shutdown is ended by a forced unwind.
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?,)*
        }

        impl Api {
            fn find() -> Option<Self> {
                Some(Self { $($name: {
                    let name = CStr::from_bytes_until_nul(concat!(stringify!($name), "\0").as_bytes()).ok()?;
                    let address = lookup::symbol(RTLD_DEFAULT, name)?;
                    // SAFETY: the function of that name has had this signature since Python 3.9.
                    unsafe { mem::transmute::<u64, unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?>(address) }
                },)* })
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
    PyInterpreterState_Get() -> Object;
    PyInterpreterState_Main() -> Object;
    PyInterpreterState_ThreadHead(Object) -> Object;
    PyEval_SaveThread() -> Object;
    PyEval_RestoreThread(Object);
    PyImport_ImportModule(*const c_char) -> Object;
    PyImport_GetModuleDict() -> Object;
    PyEval_GetBuiltins() -> Object;
    PyEval_EvalCode(Object, Object, Object) -> Object;
    PyDict_New() -> Object;
    PyDict_GetItemString(Object, *const c_char) -> Object;
    PyDict_SetItemString(Object, *const c_char, Object) -> c_int;
    PyDict_Next(Object, *mut isize, *mut Object, *mut Object) -> c_int;
    PyList_New(isize) -> Object;
    PyList_Append(Object, Object) -> c_int;
    PyTuple_New(isize) -> Object;
    PyTuple_SetItem(Object, isize, Object) -> c_int;
    PyWeakref_NewRef(Object, Object) -> Object;
    PyObject_GetAttrString(Object, *const c_char) -> Object;
    PyObject_Str(Object) -> Object;
    PyBytes_FromStringAndSize(*const u8, usize) -> Object;
    PyLong_AsUnsignedLongLongMask(Object) -> u64;
    PyCFunction_NewEx(*const Method, Object, Object) -> Object;
    PyObject_CallObject(Object, Object) -> Object;
    PyBytes_AsStringAndSize(Object, *mut *const u8, *mut usize) -> c_int;
    PyErr_Occurred() -> Object;
    PyErr_Clear();
    PyErr_ExceptionMatches(Object) -> c_int;
}

static API: AtomicPtr<Api> = AtomicPtr::new(std::ptr::null_mut());

/// Looks for an interpreter. This takes the loader's lock, so it is only for calls that come from the loader or a mark.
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
    let function = lookup::symbol(RTLD_DEFAULT, c"Py_GetVersion")?;
    // SAFETY: it returns a static C string, and needs no GIL.
    let version = unsafe { CStr::from_ptr(mem::transmute::<u64, extern "C" fn() -> *const c_char>(function)()) };
    version.to_str().ok()?.strip_prefix("3.")?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
