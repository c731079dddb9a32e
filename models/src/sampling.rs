//! Draws a token from logits. The device waits meanwhile, so the loops are written to be vectorized.

use std::iter::zip;

use crate::error::{Error, Result};

/// The tokens whose weights are summed as one, and the lanes in which that is done.
const RUN: usize = 256;
const LANES: usize = 16;

/// The token at which the cumulative probability passes `uniform`, which is in `0..1`.
pub(crate) fn sample(logits: &[f32], temperature: f64, uniform: f64) -> Result<u32> {
    if !logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
        return Err(Error::Run("the model's logits are not finite; its weights have diverged".into()));
    }
    let highest = reduce(logits, f32::MIN, |logit| logit, |a, b| if a < b { b } else { a });
    let likeliest = || logits.iter().position(|&logit| logit == highest).unwrap_or(0);
    let sharpness = (std::f64::consts::LOG2_E / temperature) as f32;
    if sharpness.is_infinite() {
        return Ok(likeliest() as u32);
    }
    let weight = |logit: f32| exp2((logit - highest) * sharpness);
    let totals: Vec<_> = logits.chunks(RUN).map(|run| f64::from(reduce(run, 0.0, weight, |a, b| a + b))).collect();
    let mut rest = uniform * totals.iter().sum::<f64>();
    let mut passes = |weight: f64| {
        let passes = rest < weight;
        rest -= if passes { 0.0 } else { weight };
        passes
    };
    let found = totals.into_iter().position(&mut passes).and_then(|run| {
        logits[run * RUN..].iter().position(|&logit| passes(weight(logit).into())).map(|place| run * RUN + place)
    });
    Ok(found.unwrap_or_else(likeliest) as u32)
}

fn reduce(values: &[f32], neutral: f32, map: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (mut lanes, (whole, rest)) = ([neutral; LANES], values.as_chunks::<LANES>());
    for values in whole {
        zip(&mut lanes, values).for_each(|(lane, &value)| *lane = combine(*lane, map(value)));
    }
    lanes.into_iter().chain(rest.iter().copied().map(&map)).fold(neutral, combine)
}

/// For `x` up to 0, within a millionth. It gives 0 from -127 down. The library's is a call for each value.
fn exp2(x: f32) -> f32 {
    // A sum with this has no fraction, and has the exponent of a power of two in its low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    let x = if x > -127.0 { x } else { -127.0 };
    let rounded = x + ROUNDER;
    let rest = (x - (rounded - ROUNDER)) * std::f32::consts::LN_2;
    let series =
        [120.0, 24.0, 6.0, 2.0, 1.0, 1.0].iter().fold(1.0 / 720.0, |sum, factorial| sum * rest + 1.0 / factorial);
    series * f32::from_bits(rounded.to_bits() << (f32::MANTISSA_DIGITS - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_drawn_by_their_tempered_probability() {
        let logits = [0.0, 3f32.ln()];
        let draws =
            |temperature| [0.09, 0.11, 0.24, 0.26].map(|uniform| sample(&logits, temperature, uniform).unwrap());
        assert_eq!([draws(1.0), draws(0.5), draws(0.0), draws(1e-300)], [[0, 0, 0, 1], [0, 1, 1, 1], [1; 4], [1; 4]]);
        assert!(sample(&[0.0, f32::NAN], 1.0, 0.5).is_err());
    }

    #[test]
    fn every_token_of_several_runs_has_its_share() {
        let logits: Vec<_> = (0..3 * RUN + 21).map(|token| (token as f32).sin()).collect();
        let weights: Vec<_> = logits.iter().map(|&logit| (f64::from(logit) / 0.7).exp()).collect();
        let (total, mut before) = (weights.iter().sum::<f64>(), 0.0);
        for (token, weight) in (0..).zip(weights) {
            assert_eq!(sample(&logits, 0.7, (before + weight / 2.0) / total).unwrap(), token);
            before += weight;
        }
    }

    #[test]
    fn powers_of_two_are_exact_to_a_millionth() {
        for x in (0..12_500).map(|step| step as f32 * -0.01) {
            assert!((exp2(x) / x.exp2() - 1.0).abs() < 1e-6, "{x}");
        }
        assert_eq!([exp2(0.0), exp2(-127.0), exp2(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
    }
}
