//! Scales, scale blocks and histories: faults that other trainers shipped, and properties of every rule.

mod common;

use fp8_core::{AmaxHistory, E8M0, Format, Scale, ScaleGrid, ScaleLayout, ScaleRule, Unit, amax, dequantize, quantize};
use proptest::prelude::*;

const RULES: [ScaleRule; 4] = [ScaleRule::ANY, ScaleRule::POWER_OF_TWO, ScaleRule::MX_CEIL, ScaleRule::MX_FLOOR];

fn round_trip(values: &[f32], format: Format, rule: ScaleRule) -> (Vec<u8>, Scale, Vec<f32>) {
    let (mut codes, mut restored) = (vec![0; values.len()], vec![0.0; values.len()]);
    let scale = quantize(values, format, rule, &mut codes);
    dequantize(&codes, format, scale.stored, &mut restored);
    (codes, scale, restored)
}

#[test]
fn fnuz_has_its_own_maximum_and_no_negative_zero() {
    let codes = |values| round_trip(values, Format::E4M3FNUZ, ScaleRule::ANY).0;
    assert_eq!(codes(&[1.0, 0.5, -0.25, 0.0]), [0x7F, 0x77, 0xEF, 0x00]);
    assert_eq!(codes(&[1.0, -1e-9, -0.0]), [0x7F, 0x00, 0x00]);
}

#[test]
fn zero_and_tiny_units_have_finite_scales() {
    for (format, rule) in Format::ALL.into_iter().flat_map(|format| RULES.map(|rule| (format, rule))) {
        for first in [0.0, 2f32.powi(-125)] {
            let (_, scale, restored) = round_trip(&[first, 0.0], format, rule);
            assert!(scale.stored.is_finite() && scale.multiplier.is_finite() && restored[0].is_finite());
            assert_eq!(restored[1], 0.0);
        }
    }
    assert_eq!(E8M0::encode(Scale::new(0.0, Format::E4M3FN, ScaleRule::MX_CEIL).stored), E8M0(0));
}

#[test]
fn a_non_finite_value_in_any_position_makes_the_scale_nan() {
    for (position, bad) in (0..32).flat_map(|position| [f32::NAN, f32::NEG_INFINITY].map(|bad| (position, bad))) {
        let mut values = [1.0; 32];
        values[position] = bad;
        for rule in RULES {
            let stored = round_trip(&values, Format::E4M3FN, rule).1.stored;
            assert!(stored.is_nan() && E8M0::encode(stored) == E8M0::NAN);
        }
    }
}

#[test]
fn the_mx_rules_differ_above_the_largest_mantissa() {
    for (rule, byte, value) in [(ScaleRule::MX_FLOOR, 127, 448.0), (ScaleRule::MX_CEIL, 128, 512.0)] {
        let (_, scale, restored) = round_trip(&[500.0; 32], Format::E4M3FN, rule);
        assert_eq!((E8M0::encode(scale.stored).0, restored[0]), (byte, value));
    }
    let byte = |amax| E8M0::encode(Scale::new(amax, Format::E4M3FN, ScaleRule::MX_CEIL).stored).0;
    assert_eq!([byte(448.0), byte(448f32.next_up())], [127, 128]);
}

#[test]
fn a_history_ages_only_when_it_records() {
    let mut history = AmaxHistory::<4>::new();
    assert_eq!(history.amax(), None);
    for amax in [8.0, 2.0, f32::NAN, f32::INFINITY, f32::NAN] {
        history.record(amax);
    }
    assert_eq!(Scale::new(history.amax().unwrap(), Format::E4M3FN, ScaleRule::ANY).multiplier, 56.0);
    assert!(history.iter().eq([8.0, 2.0]));
}

#[test]
fn a_history_of_zeros_gives_no_amax() {
    let amax = |amaxes: &[f32]| amaxes.iter().copied().collect::<AmaxHistory<2>>().amax();
    assert_eq!([amax(&[0.0]), amax(&[3.0, 0.0]), amax(&[3.0, 0.0, 0.0])], [None, Some(3.0), None]);
}

fn units() -> impl Strategy<Value = Vec<f32>> {
    (prop::collection::vec(-1f32..1.0, 1..40), -20..100)
        .prop_map(|(values, exponent)| values.iter().map(|value| value * 2f32.powi(exponent)).collect())
}

proptest! {
    #![proptest_config(common::seeded())]

    #[test]
    fn values_come_back_within_half_a_step(
        values in units(),
        format in common::formats(),
        rule in prop::sample::select(&RULES[..3]),
    ) {
        let (_, scale, restored) = round_trip(&values, format, rule);
        for (value, restored) in values.iter().zip(restored) {
            let step = (value.abs() / (1 << format.mantissa_bits()) as f32).max(format.smallest() * scale.stored);
            prop_assert!((value - restored).abs() <= 0.5001 * step, "{value} came back as {restored}");
        }
    }

    #[test]
    fn a_power_of_two_scale_is_the_largest_that_fits(values in units(), format in common::formats()) {
        for rule in [ScaleRule::POWER_OF_TWO, ScaleRule::MX_CEIL] {
            let scale = Scale::new(amax(&values), format, rule);
            let filled = amax(&values) * scale.multiplier / format.largest();
            prop_assert!(0.5 < filled && filled <= 1.0, "{filled}");
            prop_assert_eq!((scale.multiplier.to_bits() << 9, scale.multiplier * scale.stored), (0, 1.0));
        }
    }

    #[test]
    fn mx_bytes_follow_their_formulas(bits in 1..0x7F80_0000u32, format in common::formats()) {
        let (amax, largest) = (f64::from(f32::from_bits(bits)), f64::from(format.largest()));
        let exponents = [(amax / largest).log2().ceil(), amax.log2().floor() - largest.log2().floor()];
        let bytes = [ScaleRule::MX_CEIL, ScaleRule::MX_FLOOR].map(|rule| Scale::new(amax as f32, format, rule).stored);
        prop_assert_eq!(bytes.map(E8M0::encode), exponents.map(|exponent| E8M0((127.0 + exponent) as u8)));
    }

    #[test]
    fn a_history_holds_the_last_steps(amaxes in prop::collection::vec(0.1f32..100.0, 1..20)) {
        let history: AmaxHistory<5> = amaxes.iter().copied().collect();
        let last = &amaxes[amaxes.len().saturating_sub(5)..];
        prop_assert!(history.iter().eq(last.iter().copied()));
        prop_assert_eq!(history.amax(), Some(amax(last)));
    }
}

#[test]
fn tiled_scales_lie_where_torchao_puts_them() {
    let file = common::fixture("tiles.safetensors");
    let grids = safetensors::SafeTensors::deserialize(&file).unwrap().tensors();
    assert_eq!(grids.len(), 4);
    for (name, expected) in grids {
        let (rows, blocks): (u64, u64) =
            name.split_once('x').map(|(m, n)| (m.parse().unwrap(), n.parse().unwrap())).unwrap();
        for unit in [Unit::BLOCK_1X32, Unit::BLOCK_128X128, Unit::ROW] {
            let grid = ScaleGrid::new(rows, blocks * 32 - 7, unit, ScaleLayout::TILED);
            let mut found = vec![[0; 2]; grid.len as usize];
            for number in 0..rows * blocks {
                let place = grid.index_of_value(number / blocks, number % blocks * 32 + 24);
                found[place as usize] = (number as u16 + 1).to_le_bytes();
            }
            assert_eq!(found.as_flattened(), expected.data(), "{name}");
        }
    }
}
