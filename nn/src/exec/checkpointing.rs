//! Activation checkpointing: runs a block's forward pass as the plan has it, and recomputes what that did not keep.

use fp8_host::{Result, Tensor};

use super::loans::Loans;
use super::offload::Checkpoint;
use super::{Executor, Mode};
use crate::params::Parameter;
use crate::quant::OperandId;
use crate::recompute::{Pass, Run, Store, Trace, Tracer};

/// What a block leaves for its backward pass, which needs all of `Saved`.
pub(crate) enum Kept<Saved> {
    Everything(Saved),
    Some(Box<Checkpoint>),
}

impl<Saved> Kept<Saved> {
    /// Frees the device's memory of what it offloads. Later work waits until that has left.
    pub fn release(&mut self) -> Result<()> {
        if let Self::Some(checkpoint) = self { checkpoint.wait() } else { Ok(()) }
    }

    /// Starts to bring that back.
    pub fn prefetch(&mut self, exec: &Executor) -> Result<()> {
        if let Self::Some(checkpoint) = self { checkpoint.fetch(exec.stream) } else { Ok(()) }
    }
}

impl Executor<'_> {
    /// Prepares the plan's [loans](super::loans) for a step. `lendable` gives the gradients that a block may borrow.
    pub(crate) fn lend(&self, micro_batches: usize, lendable: impl Fn(usize) -> Result<Tensor>) -> Result<()> {
        if let Some(training) = &self.training {
            self.loans.replace(Loans::new(self.stream, training.choices, micro_batches, lendable)?);
        }
        Ok(())
    }

    /// Runs the `forward` pass of a block on `x`, and keeps what the plan says. What it offloads starts to leave.
    pub(crate) fn checkpoint<Saved>(
        &self,
        block: usize,
        x: Tensor,
        forward: impl FnOnce(&Tensor) -> Result<(Tensor, Saved)>,
    ) -> Result<(Tensor, Kept<Saved>)> {
        let measures = self.training.as_ref().is_some_and(|training| training.probe.is_some());
        let ((y, saved), store) =
            self.in_pass(block, if measures { Run::Whole } else { Run::First }, || forward(&x))?;
        let Some((store, training)) = store.zip(self.training.as_ref()) else {
            return Ok((y, Kept::Everything(saved)));
        };
        drop(saved);
        Ok((y, Kept::Some(Checkpoint::new(self.stream, x, store, training.choices.offloaded(block))?.into())))
    }

    /// Runs the `backward` pass of a block, with its gradients in their place.
    pub(crate) fn with_gradients<R>(&self, block: usize, backward: impl FnOnce() -> Result<R>) -> Result<R> {
        self.loans.borrow_mut().before_backward(block)?;
        let result = backward()?;
        self.loans.borrow_mut().after_backward(self.stream, block).map(|()| result)
    }

    /// All that the block's backward pass reads. What was not `kept` is recomputed by a second run of `forward`.
    pub(crate) fn recompute<Saved>(
        &self,
        block: usize,
        kept: Kept<Saved>,
        forward: impl FnOnce(&Tensor) -> Result<(Tensor, Saved)>,
    ) -> Result<Saved> {
        let (x, store) = match kept {
            Kept::Everything(saved) => return Ok(saved),
            Kept::Some(checkpoint) => checkpoint.restore(self.stream)?,
        };
        let ((_, saved), _) = self.in_pass(block, Run::Second(store), || forward(&x))?;
        Ok(saved)
    }

    /// Unless the block keeps everything, this also gives what it does keep.
    fn in_pass<R>(&self, block: usize, run: Run, forward: impl FnOnce() -> Result<R>) -> Result<(R, Option<Store>)> {
        let Some(choice) = self.training.as_ref().and_then(|training| training.choices.of(block)) else {
            return Ok((forward()?, None));
        };
        let weights = self.weight_stores.borrow().get(&block).cloned().unwrap_or_default();
        let rooms = self.loans.borrow_mut().before_forward(block)?;
        self.mode.replace(Mode::Following(Pass::new(self.device(), choice, run, weights, &rooms)?.into()));
        let result = forward()?;
        let Mode::Following(pass) = self.mode.take() else { unreachable!("passes do not nest") };
        let [activations, weights] = pass.finish();
        self.weight_stores.borrow_mut().insert(block, weights);
        Ok((result, Some(activations)))
    }

    /// Watches a block's passes without running them. `forward` gives its result, and what `backward` takes.
    pub(crate) fn trace<Context, Saved>(
        &self,
        context: &mut Context,
        forward: impl FnOnce(&mut Context) -> Result<(Tensor, Saved)>,
        backward: impl FnOnce(&mut Context, Saved) -> Result<()>,
    ) -> Result<Trace> {
        self.mode.replace(Mode::Tracing(Tracer::default()));
        let (result, saved) = forward(context)?;
        if let Mode::Tracing(tracer) = &mut *self.mode.borrow_mut() {
            tracer.turn(&result);
        }
        backward(context, saved)?;
        let Mode::Tracing(tracer) = self.mode.take() else { unreachable!("passes do not nest") };
        Ok(tracer.finish())
    }

    /// Says which weight the next GEMM reads, and whether it `stays` on this rank after its block.
    pub(crate) fn announce_weight(&self, weight: Parameter, stays: bool) {
        if let Mode::Tracing(tracer) = &mut *self.mode.borrow_mut() {
            tracer.weight = Some((weight, stays));
        }
    }

    /// Whether the plan decides what is kept of the values that are now allocated.
    pub(crate) fn is_checkpointing(&self) -> bool {
        !matches!(*self.mode.borrow(), Mode::Direct)
    }

    /// Whether an operand that is now made has been measured before, in a step that measures.
    pub(super) fn is_measured(&self, operand: OperandId) -> bool {
        let Mode::Following(pass) = &*self.mode.borrow() else { return false };
        pass.is_second() || pass.spares_weights() && matches!(operand, OperandId::Weight(_))
    }
}
