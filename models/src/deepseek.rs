//! DeepSeek-V3's block, under Hugging Face's names.

use crate::config::{DeepSeekConfig, ModelConfig};
use crate::layers::block::{Block, Residual};
use crate::layers::experts::Experts;
use crate::layers::feed_forward::FeedForward;
use crate::layers::latent_attention::LatentAttention;
use crate::layout::Layout;

pub(crate) fn block(layout: &mut Layout, config: &ModelConfig, deepseek: &DeepSeekConfig, index: usize) -> Block {
    let module = |name: &str| format!("model.layers.{index}.{name}");
    Block {
        attention: Residual::new(layout, &module("input_layernorm"), config, |layout| {
            Box::new(LatentAttention::new(layout, &module("self_attn"), config, deepseek.latent))
        }),
        feed_forward: Residual::new(layout, &module("post_attention_layernorm"), config, |layout| {
            match index.checked_sub(deepseek.dense_layers) {
                None => Box::new(FeedForward::new(layout, &module("mlp"), config.hidden, config.intermediate)),
                Some(number) => Box::new(Experts::new(layout, &module("mlp"), config.hidden, deepseek.experts, number)),
            }
        }),
    }
}

/// The name of each router's balancing bias, if the model has them.
pub(crate) fn bias_names(config: &ModelConfig) -> Vec<String> {
    let biased = config.deepseek.filter(|deepseek| deepseek.experts.has_bias());
    let layers = biased.map_or(0..0, |deepseek| deepseek.dense_layers..config.layers);
    layers.map(|index| format!("model.layers.{index}.mlp.gate.e_score_correction_bias")).collect()
}

/// Whether a checkpoint's tensor belongs to the layers after the last block, which predict further tokens.
pub(crate) fn is_of_further_prediction(config: &ModelConfig, name: &str) -> bool {
    let layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split('.').next()?.parse().ok());
    let further = config.layers..config.layers + config.deepseek.map_or(0, |deepseek| deepseek.prediction_layers);
    layer.is_some_and(|layer: usize| further.contains(&layer))
}
