//! Llama3's block, under Hugging Face's names.

use crate::config::ModelConfig;
use crate::layers::attention::GroupedQueryAttention;
use crate::layers::block::{Block, Residual};
use crate::layers::feed_forward::FeedForward;
use crate::layout::Layout;

pub(crate) fn block(layout: &mut Layout, config: &ModelConfig, index: usize) -> Block {
    let module = |name: &str| format!("model.layers.{index}.{name}");
    Block {
        attention: Residual::new(layout, &module("input_layernorm"), config, |layout| {
            Box::new(GroupedQueryAttention::new(layout, &module("self_attn"), config))
        }),
        feed_forward: Residual::new(layout, &module("post_attention_layernorm"), config, |layout| {
            Box::new(FeedForward::new(layout, &module("mlp"), config.hidden, config.intermediate))
        }),
    }
}
