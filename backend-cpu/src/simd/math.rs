//! Arithmetic in forms that vectorize.

/// Partial results that are kept apart, so that they fill vector registers.
const WAYS: usize = 16;

/// `e^x`, within two units in the last place. Zero below `e^-87` and infinite above `e^88`.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the sum.
    const ROUNDER: f32 = (3 << 22) as f32;
    // Nine bits of ln 2, so that its GEMM with `n` is exact, and the rest.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = x - n * LN_2[0] - n * LN_2[1];
    let r2 = r * r;
    let high = (1.0 / 24.0 + r * (1.0 / 120.0)) + r2 * (1.0 / 720.0 + r * (1.0 / 5040.0));
    let series = 1.0 + (r + r2 * ((0.5 + r * (1.0 / 6.0)) + r2 * high));
    let value = series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    let value = if x > 88.0 { f32::INFINITY } else { value };
    if x < -87.0 { 0.0 } else { value }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// The sum of `a[i] * b[i]`.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<WAYS>(), b.as_chunks::<WAYS>());
    let mut sums = [0.0; WAYS];
    for (a, b) in a.iter().zip(b) {
        for way in 0..WAYS {
            sums[way] += a[way] * b[way];
        }
    }
    let rest: f32 = a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum();
    reduce(&sums, |a, b| a + b) + rest
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    fold(values, 0.0, |a, b| a + b)
}

/// The largest value that is not NaN.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    fold(values, f32::NEG_INFINITY, |a, b| if b > a { b } else { a })
}

#[inline(always)]
fn fold(values: &[f32], identity: f32, combine: impl Fn(f32, f32) -> f32 + Copy) -> f32 {
    let (chunks, rest) = values.as_chunks::<WAYS>();
    let mut partial = [identity; WAYS];
    for chunk in chunks {
        for way in 0..WAYS {
            partial[way] = combine(partial[way], chunk[way]);
        }
    }
    rest.iter().copied().fold(reduce(&partial, combine), combine)
}

/// Not inlined: seeing these scalar steps makes the compiler split the caller's loop into narrow vectors.
#[inline(never)]
fn reduce(partial: &[f32; WAYS], combine: impl Fn(f32, f32) -> f32) -> f32 {
    let quad = |at: usize| combine(combine(partial[at], partial[at + 4]), combine(partial[at + 8], partial[at + 12]));
    combine(combine(quad(0), quad(1)), combine(quad(2), quad(3)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_range() {
        for step in -87_000..88_000 {
            let x = step as f32 / 1000.0;
            let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error < 2.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
    }

    #[test]
    fn exp_keeps_non_finite_input_visible() {
        assert_eq!([exp(f32::NEG_INFINITY), exp(-1e30), exp(0.0)], [0.0, 0.0, 1.0]);
        assert_eq!([exp(1e30), exp(f32::INFINITY)], [f32::INFINITY; 2]);
        assert!(exp(f32::NAN).is_nan());
    }
}
