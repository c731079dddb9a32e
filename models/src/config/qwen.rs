//! What a `qwen3_moe` config adds: experts.

use serde_json::{Value, json};

use super::experts::{ExpertsConfig, MAX_EXPERTS};
use super::keys::Keys;
use super::{MAX_LAYERS, MAX_WIDTH};
use crate::error::{Result, refuse};

pub(super) fn experts(keys: Keys) -> Result<ExpertsConfig> {
    // Published configs have the second spelling, and transformers 5 saves the first.
    let key = if keys.get("num_local_experts").is_some() { "num_local_experts" } else { "num_experts" };
    let count = keys.size(key, None, MAX_EXPERTS)?;
    if keys.size("decoder_sparse_step", Some(1), MAX_LAYERS)? != 1 {
        refuse!("`decoder_sparse_step` is not supported; use a model in which it is 1");
    }
    let dense_layers = match keys.get("mlp_only_layers") {
        None => 0,
        Some(Value::Array(layers)) if layers.iter().enumerate().all(|(index, layer)| *layer == index) => layers.len(),
        Some(_) => refuse!("`mlp_only_layers` is supported only as a list of the first layers, such as [0, 1]"),
    };
    Ok(ExpertsConfig {
        dense_layers,
        count,
        top_k: keys.size("num_experts_per_tok", None, count)?,
        hidden: keys.size("moe_intermediate_size", None, MAX_WIDTH)?,
        shared: 0,
        softmax: true,
        normalize: keys.flag("norm_topk_prob")?,
        scale: 1.0,
        clusters: None,
    })
}

pub(super) fn to_json(experts: ExpertsConfig, head_dim: usize) -> Value {
    json!({
        "head_dim": head_dim,
        "num_experts": experts.count,
        "decoder_sparse_step": 1,
        "mlp_only_layers": Vec::from_iter(0..experts.dense_layers),
        "norm_topk_prob": experts.normalize,
    })
}
