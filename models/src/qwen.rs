//! Qwen's blocks: Llama's, with a bias on the queries, keys and values in Qwen2, and with normed heads in Qwen3.

use crate::config::ModelConfig;
use crate::layers::attention::GroupedQueryAttention;
use crate::layers::block::Block;
use crate::layout::Layout;
use crate::llama::block_with;

pub(crate) fn qwen2_block(layout: &mut Layout, config: &ModelConfig, index: usize) -> Block {
    block_with(layout, config, index, |layout, module| {
        GroupedQueryAttention::new(layout, module, config).with_bias(layout)
    })
}

/// With experts or without.
pub(crate) fn qwen3_block(layout: &mut Layout, config: &ModelConfig, index: usize) -> Block {
    block_with(layout, config, index, |layout, module| {
        GroupedQueryAttention::new(layout, module, config).with_head_norms(layout, module, config.norm_epsilon)
    })
}
