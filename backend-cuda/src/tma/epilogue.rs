//! What `swiglu_epilogue.h` can write, and what is left for a quantizer.

use fp8_core::abi::{Gemm, Op, Outputs, Quantize, View};
use fp8_core::{DType, ScaleLayout, ScaleRule, Unit};
use fp8_sdk::{Error, Result};

use super::Engine;
use super::tensor_map::is_copyable;

impl Engine {
    /// The GEMM as the kernel takes it, and the op that must follow. Quantized tensors whose scale blocks do not fit a
    /// tile are made from the plain result, which takes the place of a GEMM that nobody wants.
    pub fn divide(self, op: &Gemm<View>) -> (Gemm<View>, Option<Op<View>>) {
        if !op.scratch.is_set() || self.writes_quantized(&op.outputs) {
            return (*op, None);
        }
        let mut left_half = op.out;
        left_half.shape[1] /= 2;
        let plain = op.outputs.plain.unwrap_or(left_half);
        let quantize = Quantize::new(plain).groups(op.groups).outputs(Outputs { plain: None, ..op.outputs });
        (op.outputs(Outputs::plain(plain)), Some(quantize.into()))
    }

    /// The kernel's constants.
    pub(super) fn epilogue(self, op: &Gemm<View>) -> Result<[(&'static str, u32); 8]> {
        let Outputs { plain, rows, transposed, .. } = op.outputs;
        let [_, m, n] = op.out.as_stack();
        let fits = op.out.dtype == DType::BF16
            && m.is_multiple_of(16)
            && n.is_multiple_of(256)
            && plain.iter().all(is_copyable)
            && self.writes_quantized(&op.outputs)
            // There are no registers for both the GEMM and its quantized copy.
            && op.image.is_none_or(|copy| op.scratch.is_set() && self.writes(&copy, &[Unit::BLOCK_1X128]));
        if op.swiglu.is_set() && !fits {
            return Err(Error::unsupported(
                "our GEMM's epilogue takes whole tiles, and scale blocks that lie within one",
            ));
        }
        let strip = |copy: Option<View>| copy.map(|copy| copy.scales.scaling.unit).filter(|unit| unit.rows == 1);
        Ok([
            ("KEEPS_OUT", (!op.scratch.is_set()).into()),
            ("PLAIN", plain.is_some().into()),
            ("ROWS", rows.is_some().into()),
            ("ROWS_STRIP", strip(rows).map_or(128, |unit| unit.columns)),
            ("ROWS_FREE", rows.is_some_and(|rows| rows.scales.scaling.rule == ScaleRule::ANY).into()),
            ("TRANSPOSED", transposed.is_some().into()),
            ("TRANSPOSED_STRIP", strip(transposed).map_or(0, |unit| unit.columns)),
            ("INPUT_COPY", op.image.is_some().into()),
        ])
    }

    fn writes_quantized(self, outputs: &Outputs<View>) -> bool {
        let [rows, transposed]: [&[Unit]; 2] = match self {
            Self::Wgmma => [&[Unit::BLOCK_1X128], &[Unit::BLOCK_128X128]],
            _ => [&[Unit::BLOCK_1X128, Unit::BLOCK_1X32], &[Unit::BLOCK_128X128, Unit::BLOCK_1X128, Unit::BLOCK_1X32]],
        };
        // Where scales are f32, those of the rows may also be free.
        let as_powers_of_two = |mut copy: View| {
            if self == Self::Wgmma && copy.scales.scaling.rule == ScaleRule::ANY {
                copy.scales.scaling.rule = ScaleRule::POWER_OF_TWO;
            }
            copy
        };
        outputs.rows.is_none_or(|copy| self.writes(&as_powers_of_two(copy), rows))
            && outputs.transposed.is_none_or(|copy| self.writes(&copy, transposed))
    }

    fn writes(self, quantized: &View, units: &[Unit]) -> bool {
        let scaling = quantized.scales.scaling;
        let rule = if scaling.unit == Unit::BLOCK_1X32 { ScaleRule::MX_CEIL } else { ScaleRule::POWER_OF_TWO };
        let layout = if self == Self::Wgmma { ScaleLayout::ALIGNED } else { ScaleLayout::TILED };
        units.contains(&scaling.unit)
            && (quantized.dtype, scaling.rule, quantized.scales.layout) == (DType::E4M3FN, rule, layout)
            && is_copyable(quantized)
    }
}
