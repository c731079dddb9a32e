//! Each op as its formula, on one thread. Long sums are f64, so that this path is the more exact side of a comparison.

mod attention;
mod dispatch;
mod elementwise;
mod embedding;
mod gemm;
mod inspect;
mod loss;
mod norm;
mod optimizer;
mod quantize;
mod rope;
mod routing;
mod sinks;
mod swiglu;

pub use dispatch::{counted_slots, source};
use fp8_core::abi::Op;
use fp8_sdk::{Error, Result};
pub use gemm::factors;
pub use inspect::{BEYOND, add_sums};
pub use optimizer::{Step, normalizer};
pub use swiglu::{row_weight, set_grad_weight};

use crate::array::Array;

pub fn run(op: &Op<Array>) -> Result<()> {
    match op {
        Op::Fill(op) => elementwise::fill(op),
        Op::Cast(op) => elementwise::cast(op),
        Op::Add(op) => elementwise::add(op),
        Op::Multiply(op) => elementwise::multiply(op),
        Op::Amax(op) => quantize::amax(op),
        Op::Quantize(op) => quantize::quantize(op),
        Op::Dequantize(op) => quantize::dequantize(op),
        Op::Inspect(op) => inspect::inspect(op),
        Op::Gemm(op) => gemm::gemm(op),
        Op::SumSquares(op) => optimizer::sum_squares(op),
        Op::AdamW(op) => optimizer::adamw(op),
        Op::Nesterov(op) => optimizer::nesterov(op),
        Op::Sgd(op) => optimizer::sgd(op),
        Op::Normalize(op) => optimizer::normalize(op),
        Op::HeadMaxima(op) => optimizer::head_maxima(op),
        Op::CrossEntropy(op) => loss::cross_entropy(op),
        Op::Embedding(op) => embedding::forward(op),
        Op::EmbeddingBackward(op) => embedding::backward(op),
        Op::RmsNorm(op) => norm::forward(op),
        Op::RmsNormBackward(op) => norm::backward(op),
        Op::Rope(op) => rope::rotate(op),
        Op::NormRope(op) => rope::norm_and_rotate(op),
        Op::RopeBackward(op) => rope::backward(op),
        Op::Attention(op) => attention::forward(op),
        Op::AttentionBackward(op) => attention::backward(op),
        Op::Sinks(op) => sinks::forward(op),
        Op::SinksBackward(op) => sinks::backward(op),
        Op::SwiGlu(op) => swiglu::forward(op),
        Op::SwiGluBackward(op) => swiglu::backward(op),
        Op::Route(op) => routing::forward(op),
        Op::RouteBackward(op) => routing::backward(op),
        Op::Assign(op) => routing::assign(op),
        Op::Dispatch(op) => dispatch::dispatch(op),
        Op::Gather(op) => dispatch::gather(op),
        Op::Combine(op) => dispatch::combine(op),
        Op::CombineBackward(op) => dispatch::combine_backward(op),
        other => return Err(Error::unsupported(format!("the CPU backend lacks `{}`", other.name()))),
    }
    Ok(())
}

/// Every `[row, column]` of a matrix.
fn cells([rows, columns]: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
    (0..rows).flat_map(move |row| (0..columns).map(move |column| [row, column]))
}

/// The sum of `term(i)` for `i` below `count`.
fn sum(count: usize, term: impl Fn(usize) -> f32) -> f32 {
    (0..count).map(|i| f64::from(term(i))).sum::<f64>() as f32
}

/// `ln(sum(exp(x)))`, with the largest taken out so that nothing overflows.
fn log_sum_exp(x: &[f32]) -> f32 {
    let largest = x.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    largest + sum(x.len(), |i| (x[i] - largest).exp()).ln()
}
