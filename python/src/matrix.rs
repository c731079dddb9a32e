//! Tensors as `describe` in `fp8/_device.py` gives them.

use fp8_core::abi::{Buffer, Scales, View};
use fp8_core::{DType, Role, ScaleLayout, ScaleRule, Scaling};
use fp8_host::{Device, Stream, Tensor};
use fp8_sdk::{Error, Result};
use pyo3_ffi::{Py_None, PyObject, PyTuple_GetItem, PyTuple_Size};

use crate::parse;

/// Reads the arguments of an op: an open device, a tuple of `N` tensors or `None`s, and maybe a flag.
///
/// # Safety
/// The caller has Python's lock, `open` gave the device, and the tensors may be [wrapped](Device::wrap).
pub unsafe fn tensors<const N: usize>(
    arguments: *mut PyObject,
) -> Result<(&'static Stream, [Option<Tensor>; N], bool)> {
    let (mut stream, mut tuple, mut flag) = (0u64, std::ptr::null_mut::<PyObject>(), 0i32);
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
    let (mut scales, mut room, mut wide, mut dense) = (0u64, 0u64, 0i32, 0i32);
    // SAFETY: the caller has Python's lock, and the format has the variables' types.
    unsafe {
        let View { buffer, dtype, rank, shape, strides, .. } = &mut view;
        let Scaling { unit, rule } = &mut scaling;
        parse!(
            item,
            c"KII(KKK)(KKK)|KK(pIII)p",
            buffer.0,
            dtype.0,
            *rank,
            shape[0],
            shape[1],
            shape[2],
            strides[0],
            strides[1],
            strides[2],
            scales,
            room,
            wide,
            unit.rows,
            unit.columns,
            rule.0,
            dense
        );
    }
    if scaling.rule != ScaleRule::default() {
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
