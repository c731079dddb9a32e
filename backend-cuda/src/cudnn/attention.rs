//! Causal attention as the two graphs that cuDNN recognises and turns into flash kernels.
//!
//! It matches them step for step, so a step that looks needless, such as a product with one, must stay.

use std::convert::identity;

use cudarc::cudnn::sys::cudnnDataType_t::{CUDNN_DATA_BFLOAT16 as BF16, CUDNN_DATA_BOOLEAN, CUDNN_DATA_FLOAT as F32};
use cudarc::cudnn::sys::cudnnPointwiseMode_t::{
    CUDNN_POINTWISE_ADD as ADD, CUDNN_POINTWISE_BINARY_SELECT as SELECT, CUDNN_POINTWISE_CMP_GE as AT_LEAST,
    CUDNN_POINTWISE_DIV as DIVIDE, CUDNN_POINTWISE_EXP as EXP, CUDNN_POINTWISE_IDENTITY as COPY,
    CUDNN_POINTWISE_LOG as LOG, CUDNN_POINTWISE_MUL as MULTIPLY, CUDNN_POINTWISE_SUB as SUBTRACT,
};
use cudarc::cudnn::sys::cudnnReduceTensorOp_t::{CUDNN_REDUCE_TENSOR_ADD as SUM, CUDNN_REDUCE_TENSOR_MAX as MAX};
use fp8_core::abi::{Attention, AttentionBackward, View};
use fp8_sdk::Result;

use super::graph::{Graph, Source, Tensor, packed, swapped};

pub(super) fn forward(op: &Attention<View>) -> Result<Graph> {
    let mut g = Graph::default();
    let (q, k_t, v) = (g.heads("q", &op.q, identity)?, g.heads("k", &op.k, swapped)?, g.heads("v", &op.v, identity)?);
    let (out, log_sum_exp) = (g.heads("out", &op.out, identity)?, log_sum_exp(&mut g, q)?);

    let (products, scale) = (g.matmul(F32, q, k_t)?, g.constant(op.score_scale())?);
    let scores = g.pointwise(MULTIPLY, &[products, scale])?;
    let scores = mask(&mut g, scores)?;
    let peak = g.reduce_rows(MAX, scores)?;
    let shifted = g.pointwise(SUBTRACT, &[scores, peak])?;
    let weights = g.pointwise(EXP, &[shifted])?;
    let total = g.reduce_rows(SUM, weights)?;
    let log_total = g.pointwise(LOG, &[total])?;
    g.pointwise_into(log_sum_exp, ADD, &[peak, log_total])?;
    let probabilities = g.temporary(BF16, scores.dims)?;
    g.pointwise_into(probabilities, DIVIDE, &[weights, total])?;
    g.matmul_into(out, probabilities, v)?;
    Ok(g)
}

/// The queries' gradient is normally summed with atomics. The `deterministic` way keeps the whole gradient of the scores
/// in the workspace instead: `2 * batch * heads * tokens^2` bytes.
pub(super) fn backward(op: &AttentionBackward<View>, deterministic: bool) -> Result<Graph> {
    let mut g = Graph::default();
    let (q, k_t, v_t) = (g.heads("q", &op.q, identity)?, g.heads("k", &op.k, swapped)?, g.heads("v", &op.v, swapped)?);
    let (out, grad_out) = (g.heads("out", &op.out, identity)?, g.heads("grad_out", &op.grad_out, identity)?);
    let (log_sum_exp, scale, one) = (log_sum_exp(&mut g, q)?, g.constant(op.score_scale())?, g.constant(1.0)?);

    let terms = g.pointwise(MULTIPLY, &[grad_out, out])?;
    let (sums, deltas) = (g.reduce_rows(SUM, terms)?, g.scratch(log_sum_exp.dims)?);
    g.pointwise_into(deltas, MULTIPLY, &[sums, one])?;

    let products = g.matmul(F32, q, k_t)?;
    let scores = g.pointwise(MULTIPLY, &[products, scale])?;
    let shifted = g.pointwise(SUBTRACT, &[scores, log_sum_exp])?;
    let shifted = mask(&mut g, shifted)?;
    let probabilities = g.pointwise(EXP, &[shifted])?;
    sum_over_queries(&mut g, ("grad_v", &op.grad_v), probabilities, grad_out)?;

    let grad_probabilities = g.matmul(F32, grad_out, v_t)?;
    let centred = g.pointwise(SUBTRACT, &[grad_probabilities, deltas])?;
    let grad_scores = g.pointwise(MULTIPLY, &[centred, probabilities])?;
    let grad_products = g.pointwise(MULTIPLY, &[grad_scores, scale])?;
    sum_over_queries(&mut g, ("grad_k", &op.grad_k), grad_products, q)?;

    let (k, grad_q) = (g.transpose(F32, k_t)?, g.heads("grad_q", &op.grad_q, identity)?);
    if deterministic {
        g.matmul_into(grad_q, grad_products, k)?;
    } else {
        let sums = g.scratch(q.dims)?;
        g.matmul_into(sums, grad_products, k)?;
        g.pointwise_into(grad_q, COPY, &[sums])?;
    }
    Ok(g)
}

fn log_sum_exp(g: &mut Graph, q: Tensor) -> Result<Tensor> {
    let dims = [q.dims[0], q.dims[1], q.dims[2], 1];
    g.tensor(F32, dims, packed(dims), Some(Source::Field("log_sum_exp")))
}

/// Minus infinity above the diagonal.
fn mask(g: &mut Graph, scores: Tensor) -> Result<Tensor> {
    let (query, key) = (g.index(scores, 2)?, g.index(scores, 3)?);
    let (visible, hidden) = (g.temporary(CUDNN_DATA_BOOLEAN, scores.dims)?, g.constant(f32::NEG_INFINITY)?);
    g.pointwise_into(visible, AT_LEAST, &[query, key])?;
    g.pointwise(SELECT, &[scores, hidden, visible])
}

/// `weights^T values`, summed over the query heads that share a key and value head.
fn sum_over_queries(
    g: &mut Graph,
    (field, view): (&'static str, &View),
    weights: Tensor,
    values: Tensor,
) -> Result<Tensor> {
    let (result, transposed) = (g.heads(field, view, identity)?, g.transpose(BF16, weights)?);
    if result.dims[1] == weights.dims[1] {
        return g.matmul_into(result, transposed, values);
    }
    let per_query_head = g.matmul(BF16, transposed, values)?;
    g.reduce_into(result, SUM, per_query_head)
}
