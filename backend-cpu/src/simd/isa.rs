//! The instruction sets, and the few routines that are written by hand for each.
//!
//! Everything else is plain Rust that the compiler vectorizes once per instruction set, inside [`vectorized!`].

/// The rows of the output tile that [`Isa::tile`] keeps in registers.
pub const TILE_ROWS: usize = 6;
/// Its columns, and so the width of a packed panel.
pub const LANES: usize = 16;

/// One step along the summed axis of a packed panel.
pub type Lanes = [f32; LANES];

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    /// Private, and set only after detection: the unsafe calls below rest on that.
    avx2: bool,
}

/// Evaluates `$body` in code compiled for `$isa`. What it calls must be inlined to gain from that.
///
/// With `move`, the body gets copies of what it uses. A loop that reads a value through a reference while it writes
/// memory would stay scalar.
macro_rules! vectorized {
    ($isa:expr, move $body:block) => {
        $isa.run(
            #[inline(always)]
            move || $body,
        )
    };
    ($isa:expr, $body:expr) => {
        $isa.run(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

impl Isa {
    /// What every processor has.
    pub const PORTABLE: Self = Self { avx2: false };

    /// The best that this processor has.
    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
            return Self { avx2: true };
        }
        Self::PORTABLE
    }

    pub fn name(self) -> &'static str {
        if self.avx2 { "avx2" } else { "portable" }
    }

    #[inline(always)]
    pub fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: `detect` found the features.
            return unsafe { avx2::run(body) };
        }
        body()
    }

    /// `c[i * c_stride + j] (+)= sum over k of a[i * a_strides[0] + k * a_strides[1]] * b[k][j]`, for one tile.
    ///
    /// Each element is summed in the order of `k`, so a result does not depend on how a product is cut into tiles.
    #[inline]
    pub fn tile(self, a: &[f32], a_strides: [usize; 2], b: &[Lanes], c: &mut [f32], c_stride: usize, add: bool) {
        assert!(!b.is_empty() && (TILE_ROWS - 1) * a_strides[0] + (b.len() - 1) * a_strides[1] < a.len());
        assert!((TILE_ROWS - 1) * c_stride + LANES <= c.len());
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: `detect` found the features, and the assertions cover the last element of `a` and of `c`.
            return unsafe { avx2::tile(a.as_ptr(), a_strides, b, c.as_mut_ptr(), c_stride, add) };
        }
        // Two rows at a time fit the sixteen 128-bit registers of the smallest targets.
        for i in (0..TILE_ROWS).step_by(2) {
            let mut sums = [[0.0; LANES]; 2];
            for (row, sums) in sums.iter_mut().enumerate().filter(|_| add) {
                sums.copy_from_slice(&c[(i + row) * c_stride..][..LANES]);
            }
            for (k, b) in b.iter().enumerate() {
                for (row, sums) in sums.iter_mut().enumerate() {
                    let a = a[(i + row) * a_strides[0] + k * a_strides[1]];
                    sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                c[(i + row) * c_stride..][..LANES].copy_from_slice(sums);
            }
        }
    }

    /// Decodes and scales the leading E4M3FN codes, as many as this instruction set has a shortcut for.
    #[inline]
    pub fn decode_e4m3fn(self, codes: &[u8], scale: f32, values: &mut [f32]) -> usize {
        match self.avx2 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `detect` found the features.
            true => unsafe { avx2::decode_e4m3fn(codes.as_chunks().0, scale, values.as_chunks_mut().0) },
            _ => 0,
        }
    }

    /// `panel[k][j] = rows[j * stride + k]`: turns [`LANES`] rows into a panel.
    #[inline]
    pub fn transpose(self, rows: &[f32], stride: usize, panel: &mut [Lanes]) {
        assert!((LANES - 1) * stride + panel.len() <= rows.len());
        let done = if self.avx2 { panel.len() / 8 * 8 } else { 0 };
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: `detect` found the features, and the assertion covers the last element of `rows`.
            unsafe { avx2::transpose(rows.as_ptr(), stride, &mut panel[..done]) };
        }
        for (k, lanes) in panel.iter_mut().enumerate().skip(done) {
            *lanes = std::array::from_fn(|j| rows[j * stride + k]);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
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
            let mut sums = [[_mm256_setzero_ps(); 2]; TILE_ROWS];
            if add {
                for (i, sums) in sums.iter_mut().enumerate() {
                    *sums = [_mm256_loadu_ps(c.add(i * c_stride)), _mm256_loadu_ps(c.add(i * c_stride + 8))];
                }
            }
            for b in b {
                let b = [_mm256_loadu_ps(b.as_ptr()), _mm256_loadu_ps(b.as_ptr().add(8))];
                for (i, sums) in sums.iter_mut().enumerate() {
                    let a = _mm256_set1_ps(*a.add(i * strides[0]));
                    *sums = [_mm256_fmadd_ps(a, b[0], sums[0]), _mm256_fmadd_ps(a, b[1], sums[1])];
                }
                a = a.wrapping_add(strides[1]);
            }
            for (i, sums) in sums.iter().enumerate() {
                _mm256_storeu_ps(c.add(i * c_stride), sums[0]);
                _mm256_storeu_ps(c.add(i * c_stride + 8), sums[1]);
            }
        }
    }

    /// A code's bits, moved into an F16's exponent and mantissa, are worth 1/256 of it, subnormals included.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn decode_e4m3fn(codes: &[[u8; 16]], scale: f32, values: &mut [[f32; 16]]) -> usize {
        for (codes, values) in codes.iter().zip(&mut *values) {
            // SAFETY: this reads the sixteen codes.
            let codes = unsafe { _mm_loadu_si128(codes.as_ptr().cast()) };
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(codes));
            let magnitude = _mm256_set1_epi16(0x3F80);
            let nan = _mm256_cmpeq_epi16(_mm256_and_si256(shifted, magnitude), magnitude);
            let halves = _mm256_or_si256(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted), nan);
            for (start, halves) in [(0, _mm256_castsi256_si128(halves)), (8, _mm256_extracti128_si256::<1>(halves))] {
                let decoded = _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(256.0));
                // SAFETY: this writes eight of the sixteen values.
                unsafe {
                    _mm256_storeu_ps(values.as_mut_ptr().add(start), _mm256_mul_ps(decoded, _mm256_set1_ps(scale)))
                };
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
}

#[cfg(test)]
mod tests {
    use fp8_core::Format;

    use super::*;

    #[test]
    fn the_shortcut_decodes_every_code_as_the_format_does() {
        let (codes, mut values) = (Vec::from_iter(0..=255), [0.0; 256]);
        let done = Isa::detect().decode_e4m3fn(&codes, 0.3, &mut values);
        assert_eq!(done, if Isa::detect() == Isa::PORTABLE { 0 } else { 256 });
        for (&code, value) in codes.iter().zip(&values[..done]) {
            let expected = Format::E4M3FN.decode(code) * 0.3;
            assert!(value.to_bits() == expected.to_bits() || value.is_nan() && expected.is_nan(), "{code:02X}");
        }
    }
}
