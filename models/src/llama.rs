//! Llama3's block, which is also Mistral's, under Hugging Face's names.

use crate::config::ModelConfig;
use crate::layers::attention::GroupedQueryAttention;
use crate::layers::block::{Block, Branch, Residual};
use crate::layers::experts::Experts;
use crate::layers::feed_forward::FeedForward;
use crate::layout::Layout;

pub(crate) fn block(layout: &mut Layout, config: &ModelConfig, index: usize) -> Block {
    block_with(layout, config, index, |layout, module| GroupedQueryAttention::new(layout, module, config))
}

/// The same with any `attention`, and with experts where the config has them.
pub(crate) fn block_with<A: Branch + 'static>(
    layout: &mut Layout,
    config: &ModelConfig,
    index: usize,
    attention: impl FnOnce(&mut Layout, &str) -> A,
) -> Block {
    let module = |name: &str| format!("model.layers.{index}.{name}");
    Block {
        attention: Residual::new(layout, &module("input_layernorm"), config, |layout| {
            Box::new(attention(layout, &module("self_attn")))
        }),
        feed_forward: Residual::new(layout, &module("post_attention_layernorm"), config, |layout| {
            match config.experts.and_then(|experts| Some((experts, index.checked_sub(experts.dense_layers)?))) {
                None => Box::new(FeedForward::new(layout, &module("mlp"), config.hidden, config.intermediate)),
                Some((experts, number)) => {
                    Box::new(Experts::new(layout, &module("mlp"), config.hidden, experts, number))
                }
            }
        }),
    }
}
