//! Tensors as `describe` in `fp8/_device.py` gives them.

use std::ptr::null_mut;

use fp8_core::abi::{Buffer, Scales, View};
use fp8_core::{DType, Role, ScaleLayout, ScaleRule, Scaling};
use fp8_host::{Device, Stream, Tensor};
use fp8_sdk::{Error, Result};
use pyo3_ffi::{Py_None, PyLong_AsUnsignedLongLong, PyObject, PyTuple_GetItem, PyTuple_Size};

use crate::parse;

/// Reads the arguments of an op: an open device, a tuple of `N` tensors or `None`s, and maybe a flag.
///
/// # Safety
/// The caller has Python's lock, `open` gave the device, and the tensors may be [wrapped](Device::wrap).
pub unsafe fn tensors<const N: usize>(
    arguments: *mut PyObject,
) -> Result<(&'static Stream, [Option<Tensor>; N], bool)> {
    let (mut stream, mut tuple, mut flag) = (0u64, null_mut::<PyObject>(), 0i32);
    // SAFETY: the caller's promise, and the format has the variables' types.
    unsafe {
        parse!(arguments, c"KO|p", stream, tuple, flag);
        assert_eq!(PyTuple_Size(tuple), N as isize, "the op's number of tensors");
        let (stream, mut tensors) = (&*(stream as *const Stream), [const { None }; N]);
        for (index, tensor) in tensors.iter_mut().enumerate() {
            let item = PyTuple_GetItem(tuple, index as isize);
            *tensor = (item != Py_None()).then(|| wrap(item, stream.device())).transpose()?;
        }
        Ok((stream, tensors, flag != 0))
    }
}

unsafe fn wrap(item: *mut PyObject, device: &Device) -> Result<Tensor> {
    let (mut view, mut scaling) = (View::packed(Buffer(0), 0, DType::U8, &[]), Scaling::default());
    let (mut shape, mut strides) = (null_mut::<PyObject>(), null_mut::<PyObject>());
    let (mut columns, mut scales, mut room, mut wide, mut dense) = (0u64, 0u64, 0u64, 0i32, 0i32);
    // SAFETY: the caller has Python's lock, the format has the variables' types, and both objects are tuples.
    unsafe {
        let (View { buffer, dtype, .. }, Scaling { unit, rule }) = (&mut view, &mut scaling);
        parse!(
            item,
            c"KIOO|KKK(pIII)p",
            buffer.0,
            dtype.0,
            shape,
            strides,
            columns,
            scales,
            room,
            wide,
            unit.rows,
            unit.columns,
            rule.0,
            dense
        );
        view.rank = PyTuple_Size(shape) as u32;
        for axis in 0..view.rank as usize {
            [view.shape[axis], view.strides[axis]] =
                [shape, strides].map(|sizes| PyLong_AsUnsignedLongLong(PyTuple_GetItem(sizes, axis as isize)));
        }
    }
    if scaling.rule != ScaleRule::default() {
        view.shape[view.rank as usize - 1] = columns;
        let layout = if dense != 0 { ScaleLayout::DENSE } else { device.info().scale_layout.of(scaling) };
        view.dtype = if wide != 0 { Role::E5M2 } else { Role::E4M3 }.format(device.info().flavor).dtype();
        view.scales = Scales { buffer: Buffer(scales), offset: 0, scaling, layout };
        if view.scale_span() > room {
            return Err(Error::failed(format!("{room} bytes are too few for the scales of {view}")));
        }
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { device.wrap(&view) }?)
}
