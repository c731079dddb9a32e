//! `fp8._native`: runs ops on PyTorch's memory and streams. It trusts the addresses that `fp8/_ops.py` gives it.
//!
//! It uses `pyo3-ffi` and not `pyo3`, which turns on features of crates that the command shares, so that the workspace
//! and the command would share almost no build.

mod allocator;
mod matrix;
mod recipes;

use std::ffi::{CStr, CString, c_char};
use std::ptr::{null, null_mut};

use fp8_core::abi::{
    self, Assign, Combine, Dequantize, DeviceOptions, Dispatch, Gemm, Op, Outputs, Quantize, Status, SwiGluBackward,
};
use fp8_host::{Backend, Device, Stream, Tensor};
use fp8_sdk::__private::{guard, last_error};
use fp8_sdk::{Error, Result};
use pyo3_ffi::*;
// A backend registers itself, but only if it is linked.
use {fp8_backend_cpu as _, fp8_backend_cuda as _, fp8_backend_rocm as _};

/// Fills variables from a tuple as the format says, or returns an error.
macro_rules! parse {
    ($tuple:expr, $format:literal, $($place:expr),*) => {
        if pyo3_ffi::PyArg_ParseTuple($tuple, $format.as_ptr(), $(&raw mut $place),*) == 0 {
            return Err(fp8_sdk::Error::failed("the arguments are not those of `_native.pyi`"));
        }
    };
}
use parse;

/// Declares the module, whose functions raise their errors and panics. `_native.pyi` has their arguments.
macro_rules! module {
    ($($name:literal => fn $function:ident($arguments:ident) $body:block)*) => {
        $(unsafe extern "C" fn $function(_: *mut PyObject, $arguments: *mut PyObject) -> *mut PyObject {
            // SAFETY: Python calls with its lock and a tuple. PyTorch never destroys its streams, and reuses a tensor's
            // memory only in the order of the current one.
            unsafe { answer(|| $body) }
        })*

        #[unsafe(no_mangle)]
        extern "C" fn PyInit__native() -> *mut PyObject {
            let methods = Box::new([$(PyMethodDef {
                ml_name: $name.as_ptr(),
                ml_meth: PyMethodDefPointer { PyCFunction: $function },
                ml_flags: METH_VARARGS,
                ml_doc: null(),
            },)* PyMethodDef::zeroed()]);
            // SAFETY: zero is absent in a definition, which lives for ever, and Python calls with its lock.
            unsafe {
                let (m_name, m_methods) = (c"_native".as_ptr(), Box::leak(methods).as_mut_ptr());
                let module = PyModuleDef { m_base: PyModuleDef_HEAD_INIT, m_name, m_methods, ..std::mem::zeroed() };
                PyModuleDef_Init(Box::leak(Box::new(module)))
            }
        }
    };
}

module! {
    c"open" => fn open(arguments) {
        let (mut name, mut ordinal, mut stream, mut options) = (null::<c_char>(), 0u32, 0u64, DeviceOptions::default());
        parse!(arguments, c"sIKIK", name, ordinal, stream, options.flavor.0, options.deterministic.0);
        let backend = Backend::named(&CStr::from_ptr(name).to_string_lossy())?;
        let device = backend.open_on(ordinal, &options, abi::Stream(stream))?;
        // It stays open, since at exit the vendor's runtime may be gone first.
        Ok(PyLong_FromVoidPtr(Box::into_raw(Box::new(device)).cast()))
    }

    c"stream" => fn stream(arguments) {
        let (mut device, mut stream, mut capturing, mut allocate) = (0u64, 0u64, 0i32, null_mut::<PyObject>());
        parse!(arguments, c"KKpO", device, stream, capturing, allocate);
        let device = (*(device as *const Device)).hosted(abi::Stream(stream), capturing != 0, allocator::of(allocate));
        Ok(PyLong_FromVoidPtr(Box::into_raw(Box::new(device.stream())).cast()))
    }

    c"quantize" => fn quantize(arguments) {
        let (stream, [Some(x), plain, rows, transposed, groups, sources], _) = &matrix::tensors(arguments)? else {
            return Err(missing());
        };
        let [plain, rows, transposed] = [plain, rows, transposed].map(Option::as_ref);
        let outputs = Outputs { plain, rows, transposed, ..Outputs::default() };
        match groups.as_ref().zip(sources.as_ref()) {
            None => run(stream, Quantize::new(x).outputs(outputs).groups(groups.as_ref()).requantize(x.dtype().is_fp8())),
            Some((groups, sources)) => run(stream, Dispatch::new(x, sources, groups).outputs(outputs).top_k(1u64)),
        }
    }

    c"dequantize" => fn dequantize(arguments) {
        let (stream, [Some(x), Some(out)], _) = &matrix::tensors(arguments)? else { return Err(missing()) };
        run(stream, Dequantize::new(x, out))
    }

    c"multiply" => fn multiply(arguments) {
        let (stream, [Some(a), Some(b), Some(out), groups, addend], fast) = &matrix::tensors(arguments)? else {
            return Err(missing());
        };
        run(stream, Gemm::new(a, b, out).groups(groups.as_ref()).addend(addend.as_ref()).fast_accumulation(*fast))
    }

    c"multiply_swiglu" => fn multiply_swiglu(arguments) {
        let (stream, [Some(a), Some(b), Some(out), groups, rows, image], fast) = &matrix::tensors(arguments)? else {
            return Err(missing());
        };
        let gemm = Gemm::new(a, b, out).groups(groups.as_ref()).fast_accumulation(*fast);
        let outputs = Outputs { rows: rows.as_ref(), ..Outputs::default() };
        run(stream, gemm.swiglu(true).outputs(outputs).image(image.as_ref()).scratch(true))
    }

    c"swiglu_backward" => fn swiglu_backward(arguments) {
        let (stream, tensors, _) = &matrix::tensors(arguments)?;
        let [Some(grad), Some(gate_up), plain, rows, transposed, forward, groups, weights, sources, grad_weights] =
            tensors.each_ref().map(Option::as_ref)
        else {
            return Err(missing());
        };
        let op = SwiGluBackward::new(grad, gate_up).outputs(Outputs { plain, rows, transposed, ..Outputs::default() });
        run(stream, op.forward(forward).groups(groups).weights(weights).sources(sources).grad_weights(grad_weights))
    }

    c"combine" => fn combine(arguments) {
        let (stream, [Some(rows), Some(slots), Some(out), weights], _) = &matrix::tensors(arguments)? else {
            return Err(missing());
        };
        run(stream, Combine::new(rows, slots, out).weights(weights.as_ref()).partial(true))
    }

    c"assign" => fn assign(arguments) {
        let (stream, [Some(picks), Some(groups), Some(slots), Some(sources)], _) = &matrix::tensors(arguments)? else {
            return Err(missing());
        };
        run(stream, Assign::new(picks, groups, slots, sources))
    }

    c"recipes" => fn list_recipes(_arguments) {
        let text = CString::new(recipes::as_json()).unwrap_or_default();
        Ok(PyUnicode_FromString(text.as_ptr()))
    }
}

/// Other threads go on meanwhile, since the CPU computes in this call, and a GPU may compile.
unsafe fn run<'a>(stream: &Stream, op: impl Into<Op<&'a Tensor>>) -> Result<*mut PyObject> {
    // SAFETY: the caller has Python's lock, and `guard` lets no panic pass before it is taken again.
    unsafe {
        let thread = PyEval_SaveThread();
        let status = guard(|| Ok(stream.run(op)?));
        PyEval_RestoreThread(thread);
        Ok(if status == Status::OK { Py_NewRef(Py_None()) } else { raise(status) })
    }
}

unsafe fn answer(call: impl FnOnce() -> Result<*mut PyObject>) -> *mut PyObject {
    let mut result = null_mut();
    let status = guard(|| call().map(|made| result = made));
    // SAFETY: the caller has Python's lock.
    if status == Status::OK { result } else { unsafe { raise(status) } }
}

unsafe fn raise(status: Status) -> *mut PyObject {
    // SAFETY: the caller has Python's lock.
    unsafe {
        let class = match status {
            Status::INVALID => PyExc_ValueError,
            Status::OUT_OF_MEMORY => PyExc_MemoryError,
            _ => PyExc_RuntimeError,
        };
        // What PyTorch's allocator raised is what its users catch.
        if PyErr_Occurred().is_null() {
            PyErr_SetString(class, last_error());
        }
    }
    null_mut()
}

fn missing() -> Error {
    Error::failed("a tensor that the op needs is None")
}
