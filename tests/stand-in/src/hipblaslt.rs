//! A hipBLASLt that is right in BF16 and MXFP8, and else computes nothing, for the self-check to catch. Its one algorithm needs a
//! large workspace, and a handle serves only one live stream.

use fp8_core::{DType, Format, round_to_bf16, widen_bf16};

use crate::memory::DESTROYED_STREAMS;
use crate::{SUCCESS, functions, status};

const BF16: u32 = 14;
const E4M3: u32 = 28;
const TRANSPOSED: u64 = 112;
const MX: u64 = 2;
/// The attributes of A. Those of B follow them.
const OPERATION: usize = 0;
const SCALES: usize = 5;
const SCALE_MODE: usize = 31;
const LEAST_WORKSPACE: u64 = 72 << 20;

/// A handle's stream, a preference's workspace, or the attributes of a description.
type Object = [u64; 33];

/// Of a column-major matrix.
pub struct Layout {
    dtype: u32,
    shape: [u64; 2],
    stride: u64,
}

impl Layout {
    unsafe fn get(&self, matrix: *const u8, [row, column]: [u64; 2]) -> f32 {
        let index = (column * self.stride + row) as usize;
        match self.dtype {
            BF16 => widen_bf16(unsafe { *matrix.cast::<u16>().add(index) }),
            E4M3 => Format::from_dtype(DType::E4M3FN).unwrap().decode(unsafe { *matrix.add(index) }),
            _ => unsafe { *matrix.cast::<f32>().add(index) },
        }
    }

    unsafe fn set(&self, matrix: *mut u8, [row, column]: [u64; 2], value: f32) {
        let index = (column * self.stride + row) as usize;
        match self.dtype {
            BF16 => unsafe { *matrix.cast::<u16>().add(index) = round_to_bf16(value) },
            _ => unsafe { *matrix.cast::<f32>().add(index) = value },
        }
    }
}

functions! {
    fn hipblasLtGetVersion(_: &Object, version: &mut i32) { *version = 109_900 }
    fn hipblasLtCreate | hipblasLtMatmulDescCreate | hipblasLtMatmulPreferenceCreate(made: &mut *mut Object) {
        *made = Box::into_raw(Box::new([0; 33]))
    }
    fn hipblasLtDestroy | hipblasLtMatmulDescDestroy | hipblasLtMatmulPreferenceDestroy(object: *mut Object) {
        drop(Box::from_raw(object))
    }
    fn hipblasLtMatmulDescSetAttribute(description: &mut Object, attribute: u32, value: *const u8, bytes: usize) {
        (&raw mut description[attribute as usize]).cast::<u8>().copy_from(value, bytes)
    }
    fn hipblasLtMatmulPreferenceSetAttribute(preference: &mut Object, _: u32, bytes: &u64) { preference[0] = *bytes }
    fn hipblasLtMatrixLayoutCreate(made: &mut *mut Layout, dtype: u32, rows: u64, columns: u64, stride: u64) {
        *made = Box::into_raw(Box::new(Layout { dtype, shape: [rows, columns], stride }))
    }
    fn hipblasLtMatrixLayoutDestroy(layout: *mut Layout) { drop(Box::from_raw(layout)) }

    fn hipblasLtMatmulAlgoGetHeuristic(_: u64, _: u64, _: u64, _: u64, _: u64, _: u64, preference: &Object, _: i32, _: u64, found: &mut i32) {
        *found = i32::from(preference[0] >= LEAST_WORKSPACE)
    }
    fn hipblasLtMatmul(
        handle: &mut Object, description: &Object, _: &f32, a: *const u8, a_is: &Layout, b: *const u8, b_is: &Layout, beta: &f32,
        c: *const u8, c_is: &Layout, d: *mut u8, d_is: &Layout, _: u64, _: u64, _: usize, stream: u64
    ) -> i32 {
        let earlier = std::mem::replace(&mut handle[0], stream);
        if ![0, stream].contains(&earlier) && !DESTROYED_STREAMS.lock().unwrap().contains(&earlier) {
            return status(Err("a handle of hipBLASLt serves two streams"));
        }
        let has_mx_scales = description[SCALE_MODE] == MX;
        if a_is.dtype != BF16 && !has_mx_scales {
            return SUCCESS;
        }
        // Whether K is the first axis of A, and of B.
        let k_first = [description[OPERATION] == TRANSPOSED, description[OPERATION + 1] != TRANSPOSED];
        let ([rows, columns], depth) = (d_is.shape, a_is.shape[usize::from(!k_first[0])]);
        let value = |side: usize, line: u64, k: u64| {
            let scale = description[SCALES + side] + (line * depth + k) / 32;
            let exponent = if has_mx_scales { i32::from(*(scale as *const u8)) - 127 } else { 0 };
            [a_is, b_is][side].get([a, b][side], if k_first[side] { [k, line] } else { [line, k] }) * 2f32.powi(exponent)
        };
        for [row, column] in (0..rows * columns).map(|index| [index % rows, index / rows]) {
            let sum: f32 = (0..depth).map(|k| value(0, row, k) * value(1, column, k)).sum();
            d_is.set(d, [row, column], if *beta == 0.0 { sum } else { sum + c_is.get(c, [row, column]) });
        }
        SUCCESS
    }
}
