//! The routines for AVX2, with FMA and F16C.

use std::arch::x86_64::*;

use super::{Lanes, TILE_ROWS};

#[target_feature(enable = "avx2,fma,f16c")]
pub fn run<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// # Safety
/// `a` and `c` hold a whole tile at their strides.
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn tile(mut a: *const f32, strides: [usize; 2], b: &[Lanes], c: *mut f32, c_stride: usize, add: bool) {
    // SAFETY: every access is to an element of the tile.
    unsafe {
        let mut acc = [[_mm256_setzero_ps(); 2]; TILE_ROWS];
        if add {
            for (i, acc) in acc.iter_mut().enumerate() {
                *acc = [_mm256_loadu_ps(c.add(i * c_stride)), _mm256_loadu_ps(c.add(i * c_stride + 8))];
            }
        }
        for b in b {
            let b = [_mm256_loadu_ps(b.as_ptr()), _mm256_loadu_ps(b.as_ptr().add(8))];
            for (i, acc) in acc.iter_mut().enumerate() {
                let a = _mm256_set1_ps(*a.add(i * strides[0]));
                *acc = [_mm256_fmadd_ps(a, b[0], acc[0]), _mm256_fmadd_ps(a, b[1], acc[1])];
            }
            a = a.wrapping_add(strides[1]);
        }
        for (i, acc) in acc.iter().enumerate() {
            _mm256_storeu_ps(c.add(i * c_stride), acc[0]);
            _mm256_storeu_ps(c.add(i * c_stride + 8), acc[1]);
        }
    }
}

/// A code's bits, moved into an F16's exponent and mantissa, are worth 1/256 of it, subnormals included.
#[inline]
#[target_feature(enable = "avx2")]
pub fn as_halves(codes: &[u8; 16]) -> __m256i {
    // SAFETY: this reads the sixteen codes.
    let codes = unsafe { _mm_loadu_si128(codes.as_ptr().cast()) };
    let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(codes));
    let magnitude = _mm256_set1_epi16(0x3F80);
    let nan = _mm256_cmpeq_epi16(_mm256_and_si256(shifted, magnitude), magnitude);
    _mm256_or_si256(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted), nan)
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn decode_e4m3fn(codes: &[[u8; 16]], scale: f32, values: &mut [[f32; 16]]) -> usize {
    for (codes, values) in codes.iter().zip(&mut *values) {
        let halves = as_halves(codes);
        for (start, halves) in [(0, _mm256_castsi256_si128(halves)), (8, _mm256_extracti128_si256::<1>(halves))] {
            let decoded = _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(256.0));
            // SAFETY: this writes eight of the sixteen values.
            unsafe { _mm256_storeu_ps(values.as_mut_ptr().add(start), _mm256_mul_ps(decoded, _mm256_set1_ps(scale))) };
        }
    }
    16 * codes.len().min(values.len())
}

/// # Safety
/// `rows` holds sixteen rows as long as `panel`, at `stride`.
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn transpose(rows: *const f32, stride: usize, panel: &mut [Lanes]) {
    for (index, quad) in panel.chunks_exact_mut(4).enumerate() {
        for j in [0, 8] {
            // SAFETY: four elements from `4 * index` lie within each row, and `j + 8` lanes within a step.
            unsafe {
                // Rows `r` and `r + 4` share a register, which leaves a 4x4 transposition in each half.
                let at = |row: usize| rows.add((j + row) * stride + 4 * index);
                let pair = |row: usize| _mm256_loadu2_m128(at(row + 4), at(row));
                let (r0, r1, r2, r3) = (pair(0), pair(1), pair(2), pair(3));
                let (low01, low23) = (_mm256_unpacklo_ps(r0, r1), _mm256_unpacklo_ps(r2, r3));
                let (high01, high23) = (_mm256_unpackhi_ps(r0, r1), _mm256_unpackhi_ps(r2, r3));
                _mm256_storeu_ps(quad[0].as_mut_ptr().add(j), _mm256_shuffle_ps::<0x44>(low01, low23));
                _mm256_storeu_ps(quad[1].as_mut_ptr().add(j), _mm256_shuffle_ps::<0xEE>(low01, low23));
                _mm256_storeu_ps(quad[2].as_mut_ptr().add(j), _mm256_shuffle_ps::<0x44>(high01, high23));
                _mm256_storeu_ps(quad[3].as_mut_ptr().add(j), _mm256_shuffle_ps::<0xEE>(high01, high23));
            }
        }
    }
}
