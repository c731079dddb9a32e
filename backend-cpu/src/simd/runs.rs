//! Moves runs of neighbouring elements between arrays and f32 slices.

use std::iter::zip;

use fp8_core::{DType, Format, round_to_bf16, widen_bf16};
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::isa::{Isa, vectorized};
use crate::array::{Array, Quantized};

/// Evaluates `$body` with `$name` as a constant, so that each format gets a loop of its own.
macro_rules! with_format {
    ($format:expr, $name:ident => $body:expr) => {
        with_format!($format, $name => $body, E4M3FN E5M2 E4M3FNUZ E5M2FNUZ)
    };
    ($format:expr, $name:ident => $body:expr, $($variant:ident)*) => {
        match $format {
            $(Format::$variant => {
                const $name: Format = Format::$variant;
                $body
            })*
        }
    };
}

/// Reads the elements of a float array from `start` on, along its last axis.
pub fn load<const N: usize>(isa: Isa, from: &Array, start: [usize; N], values: &mut [f32]) {
    let len = values.len();
    match (from.dtype(), from.has_packed_rows()) {
        (DType::F32, true) => values.copy_from_slice(from.run(start, len)),
        (DType::BF16, true) => map_into(isa, from.run(start, len), values, widen_bf16),
        (DType::F16, true) => from.run::<u16, N>(start, len).reinterpret_cast::<f16>().convert_to_f32_slice(values),
        _ => zip(along(start), values).for_each(|(index, value)| *value = from.get(index)),
    }
}

/// Writes the elements of a float array from `start` on, along its last axis.
pub fn store<const N: usize>(isa: Isa, to: &Array, start: [usize; N], values: &[f32]) {
    let len = values.len();
    match (to.dtype(), to.has_packed_rows()) {
        (DType::F32, true) => to.update_run(start, len, |run| run.copy_from_slice(values)),
        (DType::BF16, true) => to.update_run(start, len, |run| map_into(isa, values, run, round_to_bf16)),
        (DType::F16, true) => to
            .update_run(start, len, |run: &mut [u16]| run.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values)),
        _ => zip(along(start), values).for_each(|(index, &value)| to.set(index, value)),
    }
}

/// [`load`] as a quantizer reads: rounded to BF16.
pub fn load_as_bf16(isa: Isa, from: &Array, start: [usize; 2], values: &mut [f32]) {
    match from.dtype() {
        DType::F32 => map_into(isa, from.run(start, values.len()), values, |value| widen_bf16(round_to_bf16(value))),
        _ => load(isa, from, start, values),
    }
}

/// [`load`] for a quantized matrix: decoded and scaled.
pub fn decode(isa: Isa, from: &Quantized, [row, column]: [usize; 2], mut values: &mut [f32]) {
    let ([height, width], mut codes) = (from.unit_size(), from.codes.run::<u8, 2>([row, column], values.len()));
    let (mut block, mut left_in_block) = ([row / height, column / width], width - column % width);
    while !codes.is_empty() {
        let (len, scale) = (left_in_block.min(codes.len()), from.scale(block));
        let done = if from.format == Format::E4M3FN { isa.decode_e4m3fn(&codes[..len], scale, values) } else { 0 };
        if done < len {
            let (codes, values) = (&codes[done..len], &mut values[done..]);
            with_format!(from.format, FORMAT => map_into(isa, codes, values, move |code| FORMAT.decode(code) * scale));
        }
        (codes, values, left_in_block) = (&codes[len..], &mut values[len..], width);
        block[1] += 1;
    }
}

/// Casts `values * multiplier`.
pub fn encode(isa: Isa, format: Format, values: &[f32], multiplier: f32, codes: &mut [u8]) {
    with_format!(format, FORMAT => map_into(isa, values, codes, move |value| FORMAT.encode(value * multiplier)));
}

/// `sums += factor * values`
pub fn add_scaled(isa: Isa, sums: &mut [f32], factor: f32, values: &[f32]) {
    vectorized!(isa, move {
        for (sum, value) in zip(sums, values) {
            *sum += factor * value;
        }
    });
}

#[inline(always)]
fn map_into<A: Copy, B>(isa: Isa, from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    vectorized!(isa, move {
        for (&from, to) in zip(from, to) {
            *to = convert(from);
        }
    });
}

fn along<const N: usize>(start: [usize; N]) -> impl Iterator<Item = [usize; N]> {
    (0..).map(move |step| std::array::from_fn(|axis| start[axis] + if axis + 1 == N { step } else { 0 }))
}
