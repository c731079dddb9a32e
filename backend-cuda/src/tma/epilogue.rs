//! What `swiglu_epilogue.h` can write, and what is left for a quantizer.

use fp8_core::abi::{Gemm, Op, Outputs, Quantize, View};
use fp8_core::{DType, ScaleLayout, ScaleRule, Scaling, Unit};
use fp8_sdk::{Error, Result};

use super::tensor_map::is_copyable;

/// The GEMM as the Hopper kernel takes it, and the op that must follow. Quantized tensors whose scale blocks do not fit
/// a tile are made from the plain result, which takes the place of a GEMM that nobody wants.
pub(crate) fn divide(op: &Gemm<View>) -> (Gemm<View>, Option<Op<View>>) {
    if !op.scratch.is_set() || writes_quantized(&op.outputs) {
        return (*op, None);
    }
    let mut left_half = op.out;
    left_half.shape[1] /= 2;
    let plain = op.outputs.plain.unwrap_or(left_half);
    let quantize = Quantize::new(plain).groups(op.groups).outputs(Outputs { plain: None, ..op.outputs });
    (op.outputs(Outputs::plain(plain)), Some(quantize.into()))
}

/// The kernel's constants.
pub(super) fn flags(op: &Gemm<View>) -> Result<[(&'static str, bool); 5]> {
    let Outputs { plain, rows, transposed, .. } = op.outputs;
    let [_, m, n] = op.out.as_stack();
    let fits = op.out.dtype == DType::BF16
        && m.is_multiple_of(16)
        && n.is_multiple_of(256)
        && plain.iter().all(is_copyable)
        && writes_quantized(&op.outputs)
        // There are no registers for both the GEMM and its quantized copy.
        && op.image.is_none_or(|quantized| op.scratch.is_set() && is_written(&quantized, Unit::BLOCK_1X128));
    if op.swiglu.is_set() && !fits {
        return Err(Error::unsupported(
            "the Hopper kernel's epilogue takes whole tiles, and scale blocks that lie within one",
        ));
    }
    Ok([
        ("KEEPS_OUT", !op.scratch.is_set()),
        ("PLAIN", plain.is_some()),
        ("ROWS", rows.is_some()),
        ("TRANSPOSED", transposed.is_some()),
        ("INPUT_COPY", op.image.is_some()),
    ])
}

fn writes_quantized(outputs: &Outputs<View>) -> bool {
    outputs.rows.is_none_or(|quantized| is_written(&quantized, Unit::BLOCK_1X128))
        && outputs.transposed.is_none_or(|quantized| is_written(&quantized, Unit::BLOCK_128X128))
}

fn is_written(quantized: &View, unit: Unit) -> bool {
    let scaling = Scaling { unit, rule: ScaleRule::POWER_OF_TWO };
    (quantized.dtype, quantized.scales.scaling, quantized.scales.layout)
        == (DType::E4M3FN, scaling, ScaleLayout::ALIGNED)
        && is_copyable(quantized)
}
