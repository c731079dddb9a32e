//! Rewrites an op that a device refuses as simpler ones on the same device.
//!
//! Each rule gets a valid op, and says whether it applied. What it queues may be lowered in turn.

mod key_tail;
mod rope;
mod row_weights;

use fp8_core::abi::{Add, Dequantize, Dispatch, Gemm, Multiply, Op, Outputs, Quantize, SwiGlu, SwiGluBackward};
use fp8_core::{DType, Unit};

use crate::{Result, Stream, Tensor, lock};

impl Stream {
    /// A producer writes its values and then quantizes them; a GEMM is followed by its addition or its SwiGLU,
    /// and follows its linear term or its thin one, whose backward pass is two GEMMs;
    /// SwiGLU reads a dequantized copy, and leaves the quantized copy of its input to a quantizer; its passes run
    /// apart, and so do the weights of its rows; what is requantized is dequantized first; a norm finds its `rstd` anew;
    /// a loss quantizes its gradient afterwards; RoPE runs apart from QK-norm; and attention reads a copy of its keys
    /// that has their tails in it.
    pub(crate) fn unfuse(&self, op: &Op<&Tensor>) -> Result<bool> {
        match (op, op.outputs()) {
            (Op::Gemm(gemm), _) if let Some((matmul, swiglu)) = gemm.split() => {
                self.run(matmul)?;
                self.run(swiglu)?;
            }
            (Op::Gemm(gemm), _) if let Some(terms) = gemm.terms() => {
                terms.into_iter().try_for_each(|term| self.run(term))?;
                // Added to a residual stream before the other, the small thin term would be rounded away.
                gemm.addend.map_or(Ok(()), |addend| self.run(Add::new(gemm.out, addend, gemm.out)))?;
            }
            (Op::Gemm(gemm), _) if gemm.linear != 0.0 => {
                let [rows, side] = gemm.out.dims()?;
                let [a, out] = [gemm.a, gemm.out].map(|all_rows| all_rows.reshape(&[rows / side, side, side]));
                self.run(Multiply::new(&a?, &out?).factor(gemm.linear).diagonal(gemm.diagonal))?;
                self.run(gemm.linear(0.0).diagonal(0.0).accumulate(true))?;
            }
            (Op::Gemm(gemm), _) => {
                let Some(addend) = gemm.addend else { return Ok(false) };
                self.run(gemm.addend(None))?;
                self.run(Add::new(gemm.out, addend, gemm.out))?;
            }
            (Op::ThinBackward(thin), _) => {
                let [grad_out, a, b] = [thin.grad_out, thin.a, thin.b].map(|matrix| matrix.transpose(0, 1));
                self.run(Gemm::new(thin.grad_out, &b?, thin.grad_a))?;
                self.run(Gemm::new(&grad_out?, &a?, thin.grad_b).accumulate(true))?;
            }
            (Op::RmsNorm(norm), _) if norm.again.is_set() => self.run(norm.again(false))?,
            (Op::Quantize(quantize), _) if quantize.requantize.is_set() => {
                let x = self.dequantized(quantize.x, DType::BF16)?;
                self.run(Quantize::new(&x).groups(quantize.groups).outputs(quantize.outputs))?;
            }
            (Op::Dispatch(fused), _) if fused.requantize.is_set() => {
                let x = self.dequantized(fused.x, fused.outputs.plain.map_or(DType::BF16, Tensor::dtype))?;
                let dispatch = Dispatch::new(&x, fused.sources, fused.groups).top_k(fused.top_k);
                self.run(dispatch.weights(fused.weights).outputs(fused.outputs))?;
            }
            (Op::SwiGluBackward(backward), _) if backward.weights.is_some() => self.weigh_rows_apart(backward)?,
            (Op::SwiGluBackward(backward), _) if let Some(forward) = backward.forward_alone() => {
                self.run(forward)?;
                self.run(backward.forward(None))?;
            }
            (Op::SwiGlu(SwiGlu { gate_up, .. }) | Op::SwiGluBackward(SwiGluBackward { gate_up, .. }), _)
                if gate_up.dtype().is_fp8() =>
            {
                let mut dtype = DType::BF16;
                op.map(|name, _, tensor| {
                    dtype = if matches!(name, "grad_out" | "plain") { tensor.dtype() } else { dtype }
                });
                let values = self.dequantized(gate_up, dtype)?;
                self.run(op.map(|name, _, tensor| if name == "gate_up" { &values } else { *tensor }))?;
            }
            (Op::SwiGlu(swiglu), _) if let Some(quantize) = swiglu.image_alone() => {
                self.run(quantize)?;
                self.run(swiglu.image(None))?;
            }
            (Op::CrossEntropy(fused), _) if let Some((loss, quantize)) = fused.split() => {
                self.run(loss)?;
                self.run(quantize)?;
            }
            (Op::Attention(attention), _) if let Some(tail) = attention.k_tail => {
                self.attend_to_joined_keys(attention, tail)?;
            }
            (Op::AttentionBackward(backward), _) if let Some(tails) = backward.k_tail.zip(backward.grad_k_tail) => {
                self.attend_to_joined_keys_backward(backward, tails.into())?;
            }
            (Op::NormRope(fused), _) => self.norm_then_rope(fused)?,
            (Op::RopeBackward(fused), _) if !fused.outputs.has_images() => self.rope_then_norm_backward(fused)?,
            (Op::Quantize(_), _) => return Ok(false),
            (_, Some(outputs)) if outputs.has_images() => {
                let plain = self.plain_output(op, outputs)?;
                self.run(op.map(|_, _, tensor| *tensor).with_outputs(Outputs::plain(&plain)))?;
                let quantize = Quantize::new(&plain).groups(op.output_groups().copied());
                self.run(quantize.outputs(Outputs { plain: None, ..*outputs }))?;
            }
            _ => return Ok(false),
        }
        lock(&self.device().0.log).detours.lowered += 1;
        Ok(true)
    }

    fn dequantized(&self, quantized: &Tensor, dtype: DType) -> Result<Tensor> {
        let values = self.device().tensor(dtype, &quantized.shape())?;
        self.run(Dequantize::new(quantized, &values)).map(|()| values)
    }

    /// The producer's own plain output, or a temporary one of the type of its first view.
    fn plain_output(&self, op: &Op<&Tensor>, outputs: &Outputs<&Tensor>) -> Result<Tensor> {
        let shape = match (outputs.plain, outputs.rows, outputs.transposed) {
            (Some(plain), ..) => return Ok(plain.clone()),
            (_, Some(rows), _) => rows.shape(),
            (.., transposed) => transposed.iter().flat_map(|quantized| quantized.shape().into_iter().rev()).collect(),
        };
        let mut dtype = None;
        op.map(|_, _, tensor| *dtype.get_or_insert(tensor.dtype()));
        self.device().tensor(dtype.unwrap_or_default(), &shape)
    }

    /// A quantizer writes one quantized copy at a time.
    pub(crate) fn split_outputs(&self, op: &Op<&Tensor>) -> Result<bool> {
        let Op::Quantize(op) = op else { return Ok(false) };
        let Outputs { rows: Some(rows), transposed: Some(transposed), .. } = op.outputs else { return Ok(false) };
        let amaxes = |quantized: &Tensor| match quantized.view().scales.scaling.unit {
            Unit::TENSOR => Outputs { rows: None, transposed: None, ..op.outputs },
            _ => Outputs::default(),
        };
        self.run(op.outputs(Outputs { rows: Some(rows), ..amaxes(rows) }))?;
        self.run(op.outputs(Outputs { transposed: Some(transposed), ..amaxes(transposed) }))?;
        lock(&self.device().0.log).detours.lowered += 1;
        Ok(true)
    }

    /// An FP8 GEMM runs on BF16 copies of its operands, unless a fusion may be what is in the way.
    pub(crate) fn emulate(&self, op: &Op<&Tensor>) -> Result<bool> {
        let Op::Gemm(gemm) = op else { return Ok(false) };
        let bare = Op::from(gemm.addend(None).thin_a(None).thin_b(None)).map(|_, _, tensor| *tensor.view());
        if !gemm.a.dtype().is_fp8() || gemm.swiglu.is_set() || self.device().plan(&bare).is_ok() {
            return Ok(false);
        }
        let (a, b) = (self.dequantized(gemm.a, DType::BF16)?, self.dequantized(gemm.b, DType::BF16)?);
        let mut widened = gemm.fast_accumulation(false);
        (widened.a, widened.b) = (&a, &b);
        self.run(widened)?;
        lock(&self.device().0.log).detours.emulated += 1;
        Ok(true)
    }
}
