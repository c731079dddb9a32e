//! The casts, against ml_dtypes and against their definition.

mod common;

use fp8_core::{E8M0, Flavor, Format, Role, RoundingNoise, round_stochastically, round_to_bf16, widen_bf16};
use proptest::prelude::*;
use safetensors::SafeTensors;

#[test]
fn every_code_and_every_bf16_match_ml_dtypes() {
    let file = common::fixture("casts.safetensors");
    let tables = SafeTensors::deserialize(&file).unwrap();
    for format in Format::ALL {
        let values = tables.tensor(&format!("{format}.values")).unwrap();
        let values: Vec<f32> = values.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        assert_eq!(values.len(), 256);
        for (code, expected) in values.iter().enumerate() {
            let value = format.decode(code as u8);
            let same = value.to_bits() == expected.to_bits() || value.is_nan() && expected.is_nan();
            assert!(same, "{format} {code:02X}: {value} is not {expected}");
        }
        let casts = tables.tensor(&format!("{format}.from_bf16")).unwrap();
        assert_eq!(casts.data().len(), 1 << 16);
        for (bits, &expected) in casts.data().iter().enumerate() {
            let code = format.encode(widen_bf16(bits as u16));
            let same = code == expected || values[usize::from(code)].is_nan() && values[usize::from(expected)].is_nan();
            assert!(same, "{format} of BF16 {bits:04X}: {code:02X} is not {expected:02X}");
        }
    }
}

#[test]
fn the_limits_are_those_of_the_codes() {
    for format in Format::ALL {
        let largest = (0..=255).map(|code| format.decode(code)).filter(|value| value.is_finite()).fold(0.0, f32::max);
        assert_eq!((format.largest(), format.smallest()), (largest, format.decode(1)));
        assert_eq!(Format::from_dtype(format.dtype()), Some(format));
    }
}

#[test]
fn a_role_resolves_within_the_flavor() {
    for flavor in [Flavor::OCP, Flavor::FNUZ] {
        let formats = [Role::E4M3, Role::E5M2].map(|role| role.format(flavor));
        assert_eq!(formats.map(|format| (format.flavor(), format.mantissa_bits())), [(flavor, 3), (flavor, 2)]);
    }
}

#[test]
fn e8m0_decodes_its_extremes() {
    assert_eq!(f64::from(E8M0(0).decode()), 2f64.powi(-127));
    assert_eq!(f64::from(E8M0(254).decode()), 2f64.powi(127));
    assert!(E8M0(255).decode().is_nan());
    assert!((0..=255).all(|code| E8M0::encode(E8M0(code).decode()) == E8M0(code)));
}

#[test]
fn a_subnormal_scale_leaves_its_neighbours_alone() {
    assert_eq!([1.0, 2f64.powi(-127) as f32, 1.0, 1.0].map(|scale| E8M0::encode(scale).0), [127, 0, 127, 127]);
}

#[test]
fn stochastic_rounding_is_unbiased_over_the_indices() {
    let value = 1.0 + 0.3 / 128.0;
    for pick in [|n: RoundingNoise| n.weight, |n: RoundingNoise| n.first_moment, |n: RoundingNoise| n.second_moment] {
        let rounded = |index| widen_bf16(round_stochastically(value, pick(RoundingNoise::new(7, index))));
        let up = (0..100_000).filter(|&index| rounded(index) > 1.0).count();
        assert!((29_400..30_600).contains(&up), "{up} of 100,000 went up");
    }
    assert_ne!(RoundingNoise::new(7, 1), RoundingNoise::new(7, 1 + (1 << 32)));
    assert_ne!(RoundingNoise::new(7, 1), RoundingNoise::new(8, 1));
}

#[test]
fn rounding_to_bf16_keeps_non_finite_values() {
    for nan in [0x7F80_0001, 0xFFFF_FFFF].map(f32::from_bits) {
        assert!(widen_bf16(round_to_bf16(nan)).is_nan() && widen_bf16(round_stochastically(nan, 0xFFFF)).is_nan());
    }
    assert_eq!(widen_bf16(round_stochastically(f32::NEG_INFINITY, 0xFFFF)), f32::NEG_INFINITY);
}

proptest! {
    #![proptest_config(common::seeded())]

    #[test]
    fn a_cast_is_the_nearest_code(format in common::formats(), mantissa in -2f32..2.0, exponent in -22..18) {
        let value = mantissa * 2f32.powi(exponent);
        let distance = |code| (f64::from(format.decode(code)) - f64::from(value)).abs();
        let nearest = (0..=255).map(distance).fold(f64::INFINITY, f64::min);
        prop_assert_eq!(distance(format.encode(value)), nearest);
    }

    #[test]
    fn ties_go_to_even_and_their_neighbours_do_not(format in common::formats(), low in 0..0x7Bu8) {
        let tie = (format.decode(low) + format.decode(low + 1)) / 2.0;
        let codes = [tie.next_down(), tie, tie.next_up()].map(|value| format.encode(value));
        prop_assert_eq!(codes, [low, low + low % 2, low + 1]);
    }

    #[test]
    fn stochastic_rounding_picks_a_neighbour(value in -1e30f32..1e30, noise: u16) {
        let toward_zero = (value.to_bits() >> 16) as u16;
        prop_assert!([toward_zero, toward_zero + 1].contains(&round_stochastically(value, noise)));
        prop_assert_eq!(round_stochastically(widen_bf16(toward_zero), noise), toward_zero);
    }
}
