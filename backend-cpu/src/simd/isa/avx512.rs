//! The routines for AVX-512. They give the bits of those for AVX2.

use std::arch::x86_64::*;

use super::{LANES, Panels, TILE_ROWS};

#[target_feature(enable = "avx512bw,avx512vl")]
pub fn run<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// # Safety
/// `a` holds a whole tile at its strides, and `b` and `c` hold `N` of them.
#[target_feature(enable = "avx512bw,avx512vl")]
pub unsafe fn tile<const N: usize>(
    mut a: *const f32,
    strides: [usize; 2],
    b: Panels,
    c: *mut f32,
    c_stride: usize,
    add: bool,
) {
    // SAFETY: every access is to an element of the tiles.
    unsafe {
        let mut acc = [[_mm512_setzero_ps(); N]; TILE_ROWS];
        if add {
            for (x, sum) in acc.as_flattened_mut().iter_mut().enumerate() {
                *sum = _mm512_loadu_ps(c.add(x / N * c_stride + x % N * LANES));
            }
        }
        for step in 0..b.depth {
            let mut lanes = [_mm512_setzero_ps(); N];
            for (panel, lanes) in lanes.iter_mut().enumerate() {
                *lanes = _mm512_loadu_ps(b.lanes.as_ptr().add(panel * b.stride + step).cast());
            }
            for (i, acc) in acc.iter_mut().enumerate() {
                let a = _mm512_set1_ps(*a.add(i * strides[0]));
                for (sum, lanes) in acc.iter_mut().zip(lanes) {
                    *sum = _mm512_fmadd_ps(a, lanes, *sum);
                }
            }
            a = a.wrapping_add(strides[1]);
        }
        for (x, sum) in acc.as_flattened().iter().enumerate() {
            _mm512_storeu_ps(c.add(x / N * c_stride + x % N * LANES), *sum);
        }
    }
}

#[target_feature(enable = "avx512bw,avx512vl")]
pub fn decode_e4m3fn(codes: &[[u8; 16]], scale: f32, values: &mut [[f32; 16]]) -> usize {
    for (codes, values) in codes.iter().zip(&mut *values) {
        let decoded = _mm512_mul_ps(_mm512_cvtph_ps(super::avx2::as_halves(codes)), _mm512_set1_ps(256.0));
        // SAFETY: this writes the sixteen values.
        unsafe { _mm512_storeu_ps(values.as_mut_ptr(), _mm512_mul_ps(decoded, _mm512_set1_ps(scale))) };
    }
    16 * codes.len().min(values.len())
}
