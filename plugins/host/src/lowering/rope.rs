//! `norm_rope` and `rope_backward` as `rope`, norms, copies, and a GEMM with ones that sums rows.
//!
//! A norm reads evenly spaced rows, and the heads within a packed projection are not. So they are copied out and back.

use std::ops::Range;

use fp8_core::DType;
use fp8_core::abi::{Cast, Fill, Gemm, NormRope, Outputs, RmsNorm, RmsNormBackward, Rope, RopeBackward};

use crate::{Result, Stream, Tensor};

impl Stream {
    pub(super) fn norm_then_rope(&self, op: &NormRope<&Tensor>) -> Result<()> {
        for (norm, heads) in queries_and_keys(op.x, op.query_heads)? {
            let (x, out) = (self.as_rows(&op.x.slice(1, heads.clone())?)?, op.out.slice(1, heads)?);
            let (normed, _) = self.normed(&x, &row(op.weight, norm)?, op.epsilon)?;
            self.run(Cast::new(&normed.reshape(&out.shape())?, &out))?;
        }
        self.run(Rope::new(&rotated_part(op.out, op.table)?, op.table).positions(op.positions))
    }

    /// For an op whose only output is `plain`.
    pub(super) fn rope_then_norm_backward(&self, op: &RopeBackward<&Tensor>) -> Result<()> {
        let result = op.outputs.plain.expect("a valid producer has an output");
        if let Some(grad_bias) = op.grad_bias {
            self.run(op.grad_bias(None))?;
            let [tokens, width] = result.dims()?;
            let (ones, sums) = (self.device().tensor(result.dtype(), &[1, tokens])?, grad_bias.reshape(&[1, width])?);
            self.run(Fill::new(&ones).value(1.0))?;
            return self.run(Gemm::new(&ones, &result.transpose(0, 1)?, &sums).accumulate(true));
        }
        let grad = result.reshape(&op.grad_out.shape())?;
        self.run(Cast::new(op.grad_out, &grad))?;
        let rotated = rotated_part(&grad.slice(1, 0..op.rotated_heads as usize)?, op.table)?;
        self.run(Rope::new(&rotated, op.table).positions(op.positions).inverse(true))?;

        let (Some(x), Some(weights), Some(grad_weights)) = (op.x, op.weight, op.grad_weight) else { return Ok(()) };
        for (norm, heads) in queries_and_keys(x, op.query_heads)? {
            let (x, grad) = (self.as_rows(&x.slice(1, heads.clone())?)?, grad.slice(1, heads)?);
            let (weight, grad_weight) = (row(weights, norm)?, row(grad_weights, norm)?);
            // Only `rstd` is wanted of the norm, so the gradient takes the place of its result.
            let (grad_x, rstd) = self.normed(&x, &weight, op.epsilon)?;
            let grad_normed = self.as_rows(&grad)?;
            let backward = RmsNormBackward::new(&grad_normed, &x, &weight, &rstd, &grad_weight);
            self.run(backward.outputs(Outputs::plain(&grad_x)))?;
            self.run(Cast::new(&grad_x.reshape(&grad.shape())?, &grad))?;
        }
        Ok(())
    }

    /// A copy with a row for each head.
    fn as_rows(&self, heads: &Tensor) -> Result<Tensor> {
        let [tokens, count, size] = heads.dims()?;
        let rows = self.device().tensor(heads.dtype(), &[tokens * count, size])?;
        self.run(Cast::new(heads, &rows.reshape(&heads.shape())?)).map(|()| rows)
    }

    /// The norm's result, and its `rstd`.
    fn normed(&self, x: &Tensor, weight: &Tensor, epsilon: f64) -> Result<(Tensor, Tensor)> {
        let [rows, size] = x.dims()?;
        let (normed, rstd) =
            (self.device().tensor(x.dtype(), &[rows, size])?, self.device().tensor(DType::F32, &[rows])?);
        self.run(RmsNorm::new(x, weight, &rstd).epsilon(epsilon).outputs(Outputs::plain(&normed)))?;
        Ok((normed, rstd))
    }
}

/// The number of each of the two norms, and its heads.
fn queries_and_keys(x: &Tensor, query_heads: u64) -> Result<[(usize, Range<usize>); 2]> {
    let ([_, heads, _], queries) = (x.dims()?, query_heads as usize);
    Ok([(0, 0..queries), (1, queries..heads)])
}

/// The values of each head for which the table has angles.
fn rotated_part(heads: &Tensor, table: &Tensor) -> Result<Tensor> {
    let [_, pairs, _] = table.dims()?;
    heads.slice(2, 0..2 * pairs)
}

fn row(matrix: &Tensor, index: usize) -> Result<Tensor> {
    matrix.slice(0, index..index + 1)?.flatten()
}
