//! What a run that does not fit is told.

use super::plan::{Job, Plan, gib};
use super::settings::{Settings, State};
use crate::error::{Error, Result};

impl Job<'_, '_> {
    /// What sets the [room](Self::room), in words.
    pub fn limit(self) -> Result<String> {
        let (device, room) = (self.stream.device(), self.room()?);
        Ok(match self.settings.memory == Some(room) {
            true => format!("--memory allows {}", gib(room)),
            false => format!("{device} has {} free", gib(room)),
        })
    }

    pub fn refusal(self, state: State, needed: u64) -> Result<Error> {
        let remedy = match self.nearest_fit(state, needed)? {
            Some((flags, plan)) => format!("{flags} fits ({})", gib(plan.peak_bytes)),
            None => self.last_resort()?,
        };
        let (needed, state, limit) = (gib(needed), state.name(), self.limit()?);
        Ok(Error::Input(format!("the run needs at least {needed} with --state {state}, and {limit}; {remedy}")))
    }

    /// The advice when no shape of a step fits.
    fn last_resort(self) -> Result<String> {
        let (state, room, ranks) = (self.state_bytes(State::Bf16), self.room()?, self.stream.ranks().count() as u64);
        let each = if ranks > 1 { " on each rank" } else { "" };
        let memory = if self.settings.memory == Some(room) { "more --memory, " } else { "" };
        let gpus = (state.saturating_mul(ranks) / room.max(1)).max(ranks).saturating_add(1);
        Ok(format!(
            "weights, gradients and moments alone take {}{each} in bf16, so use {memory}a smaller model or at least \
             --gpus {gpus}",
            gib(state)
        ))
    }

    /// The flags that change the run least and make it fit. The step keeps its tokens.
    fn nearest_fit(self, state: State, needed: u64) -> Result<Option<(String, Plan)>> {
        let Settings { seq_len, batch, .. } = self.settings;
        let smaller_batches =
            (1..=batch).rev().filter(|smaller| batch.is_multiple_of(*smaller)).map(|batch| (seq_len, batch));
        let shorter_windows = (1..=seq_len.ilog2()).map(|halvings| (seq_len >> halvings, 1));
        let shapes: Vec<_> = smaller_batches.chain(shorter_windows).collect();
        // Whatever is not state shrinks at best in proportion to the micro-batch, which rules shapes out unrehearsed.
        let per_token = needed.saturating_sub(self.state_bytes(state)) as f64 / (seq_len * batch) as f64;
        // Smaller micro-batches change no result, a smaller state does, and shorter windows change the task.
        let with_state =
            |state, shapes: &[(usize, usize)]| shapes.iter().map(|&shape| (state, shape)).collect::<Vec<_>>();
        let whole_windows = shapes.partition_point(|shape| shape.0 == seq_len);
        let mut candidates = with_state(state, &shapes[1..whole_windows]);
        candidates.extend(with_state(State::Bf16, &shapes[if state == State::Bf16 { whole_windows } else { 0 }..]));
        for (other, (seq_len, batch)) in candidates {
            if self.state_bytes(other) as f64 + per_token * (seq_len * batch) as f64 > self.room()? as f64 {
                continue;
            }
            let grad_accum = self.settings.own_tokens() / (seq_len * batch);
            let global_batch = self.settings.global_batch.map(|_| self.settings.tokens() / seq_len);
            let settings = Settings { seq_len, batch, grad_accum, global_batch, ..self.settings };
            let settings = settings.on_ranks(self.stream.ranks().count())?;
            let Ok(plan) = Self { settings, validation: None, ..self }.fit(other)? else { continue };
            let count = match global_batch {
                Some(windows) => format!("--global-batch {windows}"),
                None => format!("--grad-accum {grad_accum}"),
            };
            let flags = [
                (other != state).then(|| format!("--state {}", other.name())),
                (seq_len != self.settings.seq_len).then(|| format!("--seq-len {seq_len}")),
                (grad_accum != self.settings.grad_accum).then(|| format!("--batch {batch} {count}")),
            ];
            return Ok(Some((flags.into_iter().flatten().collect::<Vec<_>>().join(" "), plan)));
        }
        Ok(None)
    }
}
