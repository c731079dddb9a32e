//! Which weights make each head's attention logits, and QK-clip, which shrinks them where those grow too large.

use std::ops::Range;

use fp8_host::{Result, Stream};

use super::{Layout, ParamStore, Parameter};

/// The heads of one layer of attention.
pub struct AttentionHeads {
    /// Their numbers, counted through all layers.
    pub heads: Range<usize>,
    /// The equal runs of heads that are clipped together, since they share their keys.
    pub(super) groups: usize,
    /// None where a norm follows the weights, and would undo their shrinking.
    pub(super) factors: Vec<LogitFactor>,
}

/// Rows of a weight or a bias, to which some of a group's logits are proportional.
pub(crate) struct LogitFactor {
    pub parameter: Parameter,
    /// Those of the first group.
    pub rows: Range<usize>,
    /// From one group's rows to those of the next.
    pub stride: usize,
    /// Its share of the shrinking: half for a query and half for a key, or all for a query whose key every group uses.
    pub power: f32,
}

impl AttentionHeads {
    /// Whether there are weights to shrink, which all train.
    pub fn can_be_clipped(&self, layout: &Layout) -> bool {
        !self.factors.is_empty() && self.factors.iter().all(|factor| layout[factor.parameter].is_trainable())
    }
}

impl ParamStore {
    /// Shrinks the logits of each group of heads whose largest is above the `threshold`, so that it would have been that.
    /// `max_logits` has one for each head. Few groups need it in a step, so the host does the arithmetic.
    pub fn clip_logits(&self, stream: &Stream, max_logits: &[f32], threshold: f32) -> Result<()> {
        for layer in self.layout.attention().iter().filter(|layer| layer.can_be_clipped(&self.layout)) {
            for (group, logits) in max_logits[layer.heads.clone()].chunks(layer.heads.len() / layer.groups).enumerate()
            {
                let largest = logits.iter().copied().fold(0.0, f32::max);
                if largest > threshold {
                    layer.factors.iter().try_for_each(|rows| self.shrink(stream, rows, group, threshold / largest))?;
                }
            }
        }
        Ok(())
    }

    fn shrink(&self, stream: &Stream, factor: &LogitFactor, group: usize, ratio: f32) -> Result<()> {
        let (spec, start) = (&self.layout[factor.parameter], self.layout.start(factor.parameter));
        let element = |row: usize| start + (group * factor.stride + row) * (spec.elements() / spec.shape[0]);
        let elements = element(factor.rows.start)..element(factor.rows.end);
        let Some(own) = self.placement.locate(factor.parameter, &elements) else { return Ok(()) };
        let (weights, multiplier) =
            (self.weights.slice(0, own.start..own.start + own.elements())?, ratio.powf(factor.power));
        let shrunk: Vec<_> = stream.download_f32(&weights)?.iter().map(|weight| weight * multiplier).collect();
        stream.upload_f32(&weights, &shrunk)
    }
}
