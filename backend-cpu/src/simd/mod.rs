//! The threaded, vectorized path.
//!
//! A task decodes runs of its inputs to f32, computes on slices, and encodes runs of its outputs. Wherever a sum spans
//! tasks, they are cut by the shapes alone and added in order, so results do not depend on the number of threads.

mod attention;
mod dispatch;
mod elementwise;
mod embedding;
mod gemm;
mod inspect;
mod isa;
mod loss;
mod math;
mod norm;
mod optimizer;
mod quantize;
mod rope;
mod runs;
mod swiglu;
mod tasks;

use fp8_core::DType;
use fp8_core::abi::{Op, View};
use fp8_sdk::Result;
pub use isa::Isa;

use crate::array::Array;
use crate::reference;

pub fn workspace_floats(op: &Op<View>) -> usize {
    match op {
        Op::RmsNormBackward(op) => norm::workspace_floats(op),
        Op::AttentionBackward(op) => attention::workspace_floats(op),
        _ => 0,
    }
}

pub fn run(isa: Isa, op: &Op<Array>, workspace: &mut [f32]) -> Result<()> {
    match op {
        Op::Fill(op) if op.out.dtype() != DType::I32 => elementwise::fill(isa, op),
        Op::Cast(op) if op.to.dtype() != DType::I32 => elementwise::cast(isa, op),
        Op::Add(op) => elementwise::add(isa, op),
        Op::Multiply(op) => elementwise::multiply(isa, op),
        Op::Amax(op) => quantize::amax(isa, op),
        Op::Quantize(op) => quantize::quantize(isa, op),
        Op::Dequantize(op) => elementwise::dequantize(isa, op),
        Op::Inspect(op) => inspect::inspect(isa, op),
        Op::Gemm(op) => gemm::gemm(isa, op),
        Op::SumSquares(op) => optimizer::sum_squares(isa, op),
        Op::AdamW(op) => optimizer::adamw(isa, op),
        Op::Nesterov(op) => optimizer::nesterov(isa, op),
        Op::Sgd(op) => optimizer::sgd(isa, op),
        Op::Normalize(op) => optimizer::normalize(isa, op),
        Op::CrossEntropy(op) => loss::cross_entropy(isa, op),
        Op::Embedding(op) => embedding::forward(isa, op),
        Op::EmbeddingBackward(op) => embedding::backward(isa, op),
        Op::RmsNorm(op) => norm::forward(isa, op),
        Op::RmsNormBackward(op) => norm::backward(isa, op, workspace),
        Op::Rope(op) => rope::rotate(isa, op),
        Op::Attention(op) => attention::forward(isa, op),
        Op::AttentionBackward(op) => attention::backward(isa, op, workspace),
        Op::SwiGlu(op) => swiglu::forward(isa, op),
        Op::SwiGluBackward(op) => swiglu::backward(isa, op),
        Op::Dispatch(op) => dispatch::dispatch(isa, op),
        Op::Combine(op) => dispatch::combine(isa, op),
        Op::CombineBackward(op) => dispatch::combine_backward(isa, op),
        // What is left handles a few numbers per token.
        other => return reference::run(other),
    }
    Ok(())
}
