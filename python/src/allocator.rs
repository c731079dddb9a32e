//! Workspaces from PyTorch's allocator, which knows the current stream and the graph that it is captured in.

use fp8_core::abi::Buffer;
use pyo3_ffi::*;

/// A reference that any thread may hold, with Python's lock or without.
pub struct Object(*mut PyObject);

// SAFETY: it is used only under Python's lock.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the reference is its own, and the lock is held.
        locked(|| unsafe { Py_DecRef(self.0) });
    }
}

impl Object {
    /// A failure leaves Python's exception set.
    ///
    /// # Safety
    /// The caller has Python's lock, and this is a function as [`of`] takes it.
    unsafe fn allocate(&self, bytes: u64) -> Option<(Buffer, Self)> {
        // SAFETY: the caller's promise.
        unsafe {
            let pair = PyObject_CallFunction(self.0, c"K".as_ptr(), bytes);
            (!pair.is_null()).then(|| (Buffer(PyLong_AsUnsignedLongLong(PyTuple_GetItem(pair, 0))), Self(pair)))
        }
    }
}

/// # Safety
/// The caller has Python's lock, and `function(bytes)` gives a tuple of an address and of what keeps its memory.
pub unsafe fn of(function: *mut PyObject) -> impl Fn(u64) -> Option<(Buffer, Object)> + Send + Sync + use<> {
    // SAFETY: the caller's promise.
    let function = Object(unsafe { Py_NewRef(function) });
    // SAFETY: the caller's promise, and the lock is held.
    move |bytes| locked(|| unsafe { function.allocate(bytes) })
}

fn locked<T>(call: impl FnOnce() -> T) -> T {
    // SAFETY: the interpreter runs, and the lock is given back on the thread that took it.
    unsafe {
        let state = PyGILState_Ensure();
        let result = call();
        PyGILState_Release(state);
        result
    }
}
