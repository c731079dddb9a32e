//! Attention whose keys lie in two parts, as attention on a copy that joins them.

use fp8_core::abi::{Attention, AttentionBackward, Cast};

use crate::{Result, Stream, Tensor};

impl Stream {
    pub(super) fn attend_to_joined_keys(&self, op: &Attention<&Tensor>, tail: &Tensor) -> Result<()> {
        let mut joined = op.k_tail(None);
        let keys = self.joined([op.k, tail])?;
        joined.k = &keys;
        self.run(joined)
    }

    pub(super) fn attend_to_joined_keys_backward(
        &self,
        op: &AttentionBackward<&Tensor>,
        [tail, grad_tail]: [&Tensor; 2],
    ) -> Result<()> {
        let mut joined = op.k_tail(None).grad_k_tail(None);
        let keys = self.joined([op.k, tail])?;
        let (grad_keys, [grad_front, grad_back]) = self.room_for([op.grad_k, grad_tail])?;
        (joined.k, joined.grad_k) = (&keys, &grad_keys);
        self.run(joined)?;
        self.run(Cast::new(&grad_front, op.grad_k))?;
        self.run(Cast::new(&grad_back, grad_tail))
    }

    fn joined(&self, parts: [&Tensor; 2]) -> Result<Tensor> {
        let (whole, places) = self.room_for(parts)?;
        parts.into_iter().zip(&places).try_for_each(|(part, place)| self.run(Cast::new(part, place)))?;
        Ok(whole)
    }

    /// Heads that are as wide as both parts, and the place of each in them.
    fn room_for(&self, [front, tail]: [&Tensor; 2]) -> Result<(Tensor, [Tensor; 2])> {
        let ([batch, keys, heads, start], [.., tail_size]) = (front.dims()?, tail.dims::<4>()?);
        let whole = self.device().tensor(front.dtype(), &[batch, keys, heads, start + tail_size])?;
        let places = [whole.slice(3, 0..start)?, whole.slice(3, start..start + tail_size)?];
        Ok((whole, places))
    }
}
