//! Describes a view to the tensor memory accelerator.

use cudarc::driver::sys::{self, CUtensorMap, CUtensorMapDataType::*};
use fp8_backend_gpu::address;
use fp8_core::DType;
use fp8_core::abi::View;
use fp8_sdk::Result;

use crate::driver::returned;

/// The sizes of a stack of matrices with its packed axis first, and the bytes between its lines and its matrices.
fn geometry(view: &View) -> ([u64; 3], [u64; 2]) {
    let ([matrices, rows, columns], last, bytes) = (view.as_stack(), view.rank as usize - 1, view.dtype.bytes());
    let (length, lines, stride) = match view.has_packed_rows() {
        true => (columns, rows, view.strides[last - 1]),
        false => (rows, columns, view.strides[last]),
    };
    // An axis of one may have any stride, which the driver would still check.
    let line_bytes = if lines == 1 { (length * bytes).next_multiple_of(16) } else { stride * bytes };
    ([length, lines, matrices], [line_bytes, if matrices == 1 { lines * line_bytes } else { view.strides[0] * bytes }])
}

/// Whether the accelerator can copy it.
pub(super) fn is_copyable(view: &View) -> bool {
    let (sizes, strides) = geometry(view);
    view.offset.is_multiple_of(16)
        && strides.iter().all(|&bytes| bytes > 0 && bytes < 1 << 40 && bytes.is_multiple_of(16))
        && sizes.iter().all(|&size| size < 1 << 30)
}

/// A map for copying boxes of this many lines of 128 bytes, swizzled.
pub(super) fn tensor_map(view: &View, lines: u32) -> Result<CUtensorMap> {
    let dtype = match view.dtype {
        DType::F32 => CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        DType::BF16 => CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        DType::F16 => CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        _ => CU_TENSOR_MAP_DATA_TYPE_UINT8,
    };
    let ((sizes, strides), shape) = (geometry(view), [128 / view.dtype.bytes() as u32, lines, 1]);
    // SAFETY: the arrays have the lengths of rank 3, and the call writes its result.
    unsafe {
        returned("describe a matrix", |map| {
            sys::cuTensorMapEncodeTiled(
                map,
                dtype,
                3,
                address(view) as *mut _,
                sizes.as_ptr(),
                strides.as_ptr(),
                shape.as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        })
    }
}
