//! RMSNorm over each head of the queries and of the keys.
//!
//! A norm reads evenly spaced rows, and the heads within a packed projection are not. So they are copied out and back.

use fp8_core::abi::Cast;
use fp8_host::Tensor;

use super::norm::{self, Norm};
use crate::error::Result;
use crate::layout::Layout;
use crate::operand::QuantizationSpec;
use crate::step::Step;

/// That of the queries, and that of the keys.
pub(crate) struct HeadNorms([Norm; 2]);

pub(crate) struct Saved([norm::Saved; 2]);

impl HeadNorms {
    pub fn new(layout: &mut Layout, module: &str, head_dim: usize, epsilon: f32) -> Self {
        Self(["q_norm", "k_norm"].map(|name| Norm::new(layout, &format!("{module}.{name}"), head_dim, epsilon)))
    }

    /// Writes the queries, keys and values of `from` to `to`. Each is `[tokens, its heads, size]`.
    pub fn forward(&self, step: &Step, from: [Tensor; 3], to: [Tensor; 3]) -> Result<Saved> {
        let normalize = |index: usize| -> Result<_> {
            let (normed, saved) =
                self.0[index].forward(step, &as_rows(step, &from[index])?, QuantizationSpec::PLAIN)?;
            put_back(step, normed.values()?, &to[index]).map(|()| saved)
        };
        let saved = Saved([normalize(0)?, normalize(1)?]);
        step.run(Cast::new(&from[2], &to[2])).map(|()| saved)
    }

    /// Turns the gradients of `to` into those of `from`, in place.
    pub fn backward(&self, step: &Step, saved: Saved, grads: [Tensor; 3]) -> Result<()> {
        self.0.iter().zip(saved.0).zip(grads).try_for_each(|((norm, saved), grad)| {
            let grad_x = norm.backward(step, saved, as_rows(step, &grad)?, None, QuantizationSpec::PLAIN)?;
            put_back(step, grad_x.values()?, &grad)
        })
    }
}

/// A copy with a row for each head.
fn as_rows(step: &Step, heads: &Tensor) -> Result<Tensor> {
    let [tokens, count, size] = heads.dims()?;
    let rows = step.activation(&[tokens * count, size])?;
    step.run(Cast::new(heads, &rows.reshape(&heads.shape())?)).map(|()| rows)
}

fn put_back(step: &Step, rows: &Tensor, heads: &Tensor) -> Result<()> {
    step.run(Cast::new(&rows.reshape(&heads.shape())?, heads))
}
