//! Tensors as `describe` and `describe_quantized` in `fp8/_device.py` give them.

use std::ptr::null_mut;

use fp8_core::abi::{Buffer, MAX_RANK, Scales, View};
use fp8_core::{DType, Role, ScaleLayout, ScaleRule, Scaling};
use fp8_host::{Device, Stream, Tensor};
use fp8_sdk::{Error, Result};
use pyo3_ffi::{Py_None, PyLong_AsUnsignedLongLong, PyObject, PyTuple_GetItem, PyTuple_Size};

use crate::parse;
use crate::recipes::BY_DEVICE;

/// Reads the arguments of an op: a stream, a tuple of `N` tensors or `None`s, and maybe a flag.
///
/// # Safety
/// The caller has Python's lock, `stream` gave the stream, and the tensors may be [wrapped](Device::wrap).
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
    // SAFETY: the caller's promise.
    unsafe {
        let view = if PyTuple_Size(item) == 4 { values(item)? } else { quantized(item, device)? };
        Ok(device.wrap(&view)?)
    }
}

unsafe fn values(item: *mut PyObject) -> Result<View> {
    let (mut address, mut dtype, mut shape, mut strides) = (0u64, 0u32, null_mut::<PyObject>(), null_mut::<PyObject>());
    // SAFETY: the caller has Python's lock, the format has the variables' types, and both objects are tuples.
    unsafe {
        parse!(item, c"KIOO", address, dtype, shape, strides);
        let ((shape, rank), (strides, _)) = (axes(shape), axes(strides));
        let mut view = View::packed(Buffer(address), 0, DType(dtype), &shape[..rank]);
        view.strides = strides;
        Ok(view)
    }
}

unsafe fn quantized(item: *mut PyObject, device: &Device) -> Result<View> {
    let (mut codes, mut dense, mut room, mut wide) = (0u64, 0u64, 0u64, 0i32);
    let (mut shape, mut scaling) = (null_mut::<PyObject>(), Scaling::default());
    // SAFETY: the caller has Python's lock, the format has the variables' types, and the shape is a tuple.
    let (shape, rank) = unsafe {
        let Scaling { unit, rule } = &mut scaling;
        parse!(item, c"KO(pIII)KK", codes, shape, wide, unit.rows, unit.columns, rule.0, dense, room);
        axes(shape)
    };
    if scaling.rule == BY_DEVICE {
        scaling.rule = if device.info().applies_scales() { ScaleRule::POWER_OF_TWO } else { ScaleRule::ANY };
    }
    let dtype = if wide != 0 { Role::E5M2 } else { Role::E4M3 }.format(device.info().flavor).dtype();
    let mut view = View::packed(Buffer(codes), 0, dtype, &shape[..rank]);
    let (start, layout, room) = match dense {
        0 => (codes + view.span(), device.info().scale_layout.of(scaling), room.saturating_sub(view.span())),
        _ => (dense, ScaleLayout::DENSE, room),
    };
    view.scales = Scales { buffer: Buffer(start), offset: 0, scaling, layout };
    if view.scale_span() > room {
        return Err(Error::failed(format!("{room} bytes are too few for the scales of {view}")));
    }
    Ok(view)
}

/// The numbers of a tuple, and how many they are.
unsafe fn axes(tuple: *mut PyObject) -> ([u64; MAX_RANK], usize) {
    let mut numbers = [0; MAX_RANK];
    // SAFETY: the caller has Python's lock.
    unsafe {
        let rank = PyTuple_Size(tuple) as usize;
        for (axis, number) in numbers[..rank].iter_mut().enumerate() {
            *number = PyLong_AsUnsignedLongLong(PyTuple_GetItem(tuple, axis as isize));
        }
        (numbers, rank)
    }
}
