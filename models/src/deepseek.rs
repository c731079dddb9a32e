//! DeepSeek-V3's block, under Hugging Face's names.

use std::collections::HashSet;

use crate::config::{LatentConfig, ModelConfig};
use crate::layers::block::Block;
use crate::layers::latent_attention::LatentAttention;
use crate::layout::Layout;
use crate::llama::block_with;

pub(crate) fn block(layout: &mut Layout, config: &ModelConfig, latent: LatentConfig, index: usize) -> Block {
    block_with(layout, config, index, |layout, module| LatentAttention::new(layout, module, config, latent))
}

/// The name of each router's balancing bias, if the model has them.
pub(crate) fn bias_names(config: &ModelConfig) -> Vec<String> {
    let biased = config.experts.filter(|experts| experts.has_bias());
    let layers = biased.map_or(0..0, |experts| experts.dense_layers..config.layers);
    layers.map(|index| format!("model.layers.{index}.mlp.gate.e_score_correction_bias")).collect()
}

/// Whether a checkpoint's tensor belongs to the layers after the last block, which predict further tokens.
///
/// Only those have an `eh_proj` among the `stored` names. Any other is a block that the config leaves out.
pub(crate) fn is_of_further_prediction(config: &ModelConfig, stored: &HashSet<&str>, name: &str) -> bool {
    let layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split('.').next()?.parse().ok());
    let further = config.layers..config.layers + config.deepseek.map_or(0, |deepseek| deepseek.prediction_layers);
    layer.is_some_and(|layer: usize| {
        further.contains(&layer) && stored.contains(&*format!("model.layers.{layer}.eh_proj.weight"))
    })
}

/// vLLM and llama.cpp always rotate neighbouring values, whatever `rope_interleave` says. For a model that rotates
/// halves, this is the order of the `rows` of the matrix `name` in which they compute the same, if that is another.
pub(crate) fn interleaved_rows(config: &ModelConfig, name: &str, rows: usize) -> Option<Vec<usize>> {
    let latent = config.deepseek.map(|deepseek| deepseek.latent).filter(|latent| !latent.interleaved)?;
    // The rotated values end each head of the queries, and the compressed keys and values.
    let period = match name.rsplit('.').nth(1)? {
        "q_proj" | "q_b_proj" => latent.key_size(),
        "kv_a_proj_with_mqa" => rows,
        _ => return None,
    };
    let source = |row: usize| match (row % period).checked_sub(period - latent.rotated) {
        Some(place) => row - place + place / 2 + place % 2 * (latent.rotated / 2),
        None => row,
    };
    Some((0..rows).map(source).collect())
}
