//! Finds the largest attention logit of each head.
//!
//! Attention's log-sum-exp exceeds it by at most the logarithm of the number of keys, and by next to nothing once a few
//! large logits stand out. So QK-clip gets its figure for free, unless a sink is in that sum. Then, and in a step that
//! measures its health and wants small logits right too, attention runs again at a lower temperature.

use fp8_core::DType;
use fp8_core::abi::{Attention, HeadMaxima};
use fp8_host::{ErrorKind, Result, Tensor};

use super::Executor;

/// The factor on the logits in that second run, and so the divisor of its error: 0.04 at 32,768 keys.
const SHARPNESS: f64 = 256.0;

impl Executor<'_> {
    /// `forward` has run, and has heads from the `first_head` of the model on. Its `out` is only some room to write in, and
    /// may be too narrow.
    pub(crate) fn watch_logits(&self, forward: Attention<&Tensor>, first_head: usize, has_sinks: bool) -> Result<()> {
        let (Some(training), [_, _, heads, _]) = (&self.training, forward.q.dims()?) else { return Ok(()) };
        let own = |all: &Tensor| all.slice(0, first_head..first_head + heads);
        match training.logit_bounds.map(own).transpose()? {
            Some(bounds) if has_sinks => self.untraced(&[], &[], || self.raise_to_max_logits(forward, &bounds))?,
            Some(bounds) => self.run(HeadMaxima::new(forward.log_sum_exp, &bounds).factor(1.0))?,
            None => {}
        }
        // What only the probe needs is no part of a block's trace, and a backend can train without it.
        match training.probe.map_or(Ok(()), |probe| self.raise_to_max_logits(forward, &own(&probe.max_logits)?)) {
            Err(refusal) if refusal.kind() == ErrorKind::Unsupported => Ok(()),
            outcome => outcome,
        }
    }

    fn raise_to_max_logits(&self, forward: Attention<&Tensor>, maxima: &Tensor) -> Result<()> {
        let log_sum_exp = self.device().tensor(DType::F32, &forward.log_sum_exp.shape())?;
        let values = forward.v.slice(3, 0..forward.out.shape()[3])?;
        let sharp = Attention::new(forward.q, forward.k, &values, forward.out, &log_sum_exp).k_tail(forward.k_tail);
        self.stream.run(sharp.scale(forward.scale * SHARPNESS).documents(forward.documents).window(forward.window))?;
        self.stream.run(HeadMaxima::new(&log_sum_exp, maxima).factor(SHARPNESS.recip()))
    }
}
