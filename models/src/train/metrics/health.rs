//! Which steps are measured, and what is said of an operand that FP8 is ruining.

use std::collections::HashSet;

use fp8_core::Recipe;
use fp8_nn::quant::{Loss, Reading};
use serde::{Deserialize, Serialize};

use crate::balance::Router;
use crate::progress::Progress;
use crate::setting::RECIPE;

/// The warnings that one step prints. The rest are counted.
const WARNINGS_PER_STEP: usize = 3;

/// One line of `health.jsonl`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Health {
    /// The step that was measured.
    pub step: u64,
    /// In the order of the step: forward, and then backward.
    pub operands: Vec<Reading>,
    /// None in a model without experts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub routers: Vec<Router>,
    /// The largest attention logit of each layer. It is 0 where none is positive, or the backward pass does not come.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub max_logits: Vec<f32>,
}

impl Health {
    /// The worst of each figure over all operands, if any is quantized.
    pub fn worst(&self) -> Option<Loss> {
        self.operands.iter().filter_map(|reading| reading.loss).reduce(Loss::worst)
    }

    /// The largest attention logit of any layer.
    pub fn max_logit(&self) -> Option<f32> {
        self.max_logits.iter().copied().reduce(f32::max)
    }

    /// Where a step whose gradient was not finite first went wrong.
    pub(crate) fn origin(&self) -> String {
        match self.operands.iter().find(|reading| reading.amax.is_none()) {
            Some(Reading { layer, operand, .. }) => format!("first in the {operand} of {layer}"),
            None => "though every operand of the linear layers was".to_owned(),
        }
    }
}

/// Picks the first step that a trainer takes, and each whose number is a multiple of `every`.
pub(crate) struct Sampler {
    /// 0 for none at all.
    every: u64,
    /// The number of the last step.
    step: u64,
    is_first: bool,
}

impl Sampler {
    pub fn after(step: u64, every: u64) -> Self {
        Self { every, step, is_first: true }
    }

    /// Counts a step, and says whether to measure it.
    pub fn next(&mut self) -> bool {
        self.step += 1;
        self.every > 0 && (std::mem::take(&mut self.is_first) || self.step.is_multiple_of(self.every))
    }
}

/// Warns of each operand once.
#[derive(Default)]
pub(crate) struct Watch(HashSet<(String, String)>);

impl Watch {
    pub fn warn(&mut self, health: &Health, recipe: Recipe, progress: &mut dyn Progress) {
        let mut ailing: Vec<_> = (health.operands.iter())
            .filter_map(|reading| Some((reading, reading.loss?.problem()?)))
            .filter(|(reading, _)| self.0.insert((reading.layer.clone(), reading.operand.clone())))
            .collect();
        let (step, remedy) = (health.step, remedy(recipe));
        // What comes first in the step may be the cause of the rest.
        let rest = ailing.split_off(ailing.len().min(WARNINGS_PER_STEP));
        for (Reading { layer, operand, .. }, problem) in ailing {
            progress.warn(&format!("step {step}: {recipe} harms the {operand} of {layer}: {problem}; {remedy}"));
        }
        if !rest.is_empty() {
            progress
                .warn(&format!("step {step}: {} more operands are harmed; `fp8 report` shows them all", rest.len()));
        }
    }
}

/// The next recipe in which an outlier shares its scale with fewer values.
fn remedy(recipe: Recipe) -> String {
    match recipe {
        Recipe::Blockwise | Recipe::Tilewise => {
            format!("{RECIPE} mxfp8 has a scale for every 32 values, and bf16 needs none")
        }
        Recipe::Mxfp8 => format!("{RECIPE} bf16 needs no scales"),
        _ => format!("{RECIPE} tilewise has scales of its own for each block of values"),
    }
}
