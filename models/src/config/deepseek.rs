//! What a DeepSeek config adds: latent attention and experts.

use serde_json::{Value, json};

use super::experts::{ExpertsConfig, MAX_EXPERTS};
use super::keys::Keys;
use super::{MAX_HEAD_DIM, MAX_LAYERS, MAX_WIDTH};
use crate::error::{Result, refuse};

const MAX_SHARED: usize = 1 << 6;

#[derive(Clone, Copy, Debug)]
pub(crate) struct DeepSeekConfig {
    pub latent: LatentConfig,
    /// The layers after the last block that a checkpoint may have, to predict further tokens.
    pub prediction_layers: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LatentConfig {
    /// Absent if the queries are not compressed.
    pub query_rank: Option<usize>,
    pub key_value_rank: usize,
    /// The two parts of a query's or a key's head.
    pub unrotated: usize,
    pub rotated: usize,
    pub value_size: usize,
    pub interleaved: bool,
}

impl DeepSeekConfig {
    /// Absent keys take the defaults of transformers, which differ between the two versions.
    pub(super) fn parse(keys: Keys, v2: bool) -> Result<(Self, ExpertsConfig)> {
        let by_version = |in_v2, in_v3| Some(if v2 { in_v2 } else { in_v3 });
        let latent = LatentConfig {
            query_rank: match keys.is_null("q_lora_rank") {
                true => None,
                false => Some(keys.size("q_lora_rank", Some(1536), MAX_WIDTH)?),
            },
            key_value_rank: keys.size("kv_lora_rank", Some(512), MAX_WIDTH)?,
            unrotated: keys.size("qk_nope_head_dim", Some(128), MAX_HEAD_DIM)?,
            rotated: keys.size("qk_rope_head_dim", Some(64), MAX_HEAD_DIM)?,
            value_size: keys.size("v_head_dim", Some(128), MAX_HEAD_DIM)?,
            interleaved: v2 || keys.flag_or("rope_interleave", true)?,
        };
        let count = keys.size("n_routed_experts", None, MAX_EXPERTS)?;
        let top_k = keys.size("num_experts_per_tok", None, count)?;
        let experts = ExpertsConfig {
            dense_layers: keys.count("first_k_dense_replace", by_version(0, 3), MAX_LAYERS)?,
            count,
            top_k,
            hidden: keys.size("moe_intermediate_size", None, MAX_WIDTH)?,
            shared: keys.count("n_shared_experts", by_version(2, 1), MAX_SHARED)?,
            softmax: v2,
            normalize: keys.flag_or("norm_topk_prob", !v2)?,
            scale: keys.positive("routed_scaling_factor", Some(if v2 { 1.0 } else { 2.5 }))?,
            clusters: if v2 { None } else { clusters(keys, count, top_k)? },
        };
        refuse_what_we_lack(keys, experts)?;
        let prediction_layers = keys.count("num_nextn_predict_layers", by_version(0, 1), MAX_LAYERS)?;
        Ok((Self { latent, prediction_layers }, experts))
    }

    pub(super) fn to_json(self, experts: ExpertsConfig) -> Value {
        let (latent, [_, scoring, method]) = (self.latent, routing_names(experts));
        let [groups, kept_groups] = experts.clusters.unwrap_or([1, 1]);
        json!({
            "q_lora_rank": latent.query_rank,
            "kv_lora_rank": latent.key_value_rank,
            "qk_nope_head_dim": latent.unrotated,
            "qk_rope_head_dim": latent.rotated,
            "v_head_dim": latent.value_size,
            "rope_interleave": latent.interleaved,
            "first_k_dense_replace": experts.dense_layers,
            "moe_layer_freq": 1,
            "n_shared_experts": experts.shared,
            "scoring_func": scoring,
            "topk_method": method,
            "n_group": groups,
            "topk_group": kept_groups,
            "norm_topk_prob": experts.normalize,
            "routed_scaling_factor": experts.scale,
            "num_nextn_predict_layers": 0,
        })
    }
}

fn clusters(keys: Keys, experts: usize, top_k: usize) -> Result<Option<[usize; 2]>> {
    let all = keys.size("n_group", Some(8), MAX_EXPERTS)?;
    let (kept, size) = (keys.size("topk_group", Some(4), all)?, experts / all);
    if size < 2 || size * all != experts {
        refuse!("`n_group` ({all}) must split `n_routed_experts` ({experts}) into equal groups of two or more");
    }
    if kept * size < top_k {
        refuse!("`topk_group` ({kept}) groups of {size} experts are fewer than `num_experts_per_tok` ({top_k})");
    }
    Ok((kept < all).then_some([all, kept]))
}

/// The values of `model_type`, `scoring_func` and `topk_method` that go together.
fn routing_names(experts: ExpertsConfig) -> [&'static str; 3] {
    if experts.softmax { ["deepseek_v2", "softmax", "greedy"] } else { ["deepseek_v3", "sigmoid", "noaux_tc"] }
}

/// transformers routes by the model's type, whatever these keys say, so they must agree with it.
fn refuse_what_we_lack(keys: Keys, experts: ExpertsConfig) -> Result<()> {
    let [kind, scoring, method] = routing_names(experts);
    if let Some(other) = keys.get("scoring_func").filter(|name| *name != scoring) {
        refuse!("`scoring_func` {other} does not fit {kind}: deepseek_v2 has \"softmax\", and deepseek_v3 \"sigmoid\"");
    }
    if let Some(other) = keys.get("topk_method").filter(|name| *name != method) {
        refuse!("`topk_method` {other} is not supported in a {kind} model; only \"{method}\" is");
    }
    if experts.softmax && experts.normalize {
        refuse!("`norm_topk_prob` is not supported in a {kind} model; set it to false");
    }
    if keys.get("moe_layer_freq").is_some_and(|every| every != 1) {
        refuse!("`moe_layer_freq` is not supported; set it to 1");
    }
    Ok(())
}

impl LatentConfig {
    pub fn key_size(&self) -> usize {
        self.unrotated + self.rotated
    }

    /// The weights of the GEMMs, and those of the norms.
    pub(super) fn weights(&self, width: usize, heads: usize) -> [u64; 2] {
        let queries = heads * self.key_size();
        let queries = self.query_rank.map_or(width * queries, |rank| rank * (width + queries));
        let compression = width * (self.key_value_rank + self.rotated);
        let expansion = self.key_value_rank * heads * (self.unrotated + self.value_size);
        let gemms = queries + compression + expansion + heads * self.value_size * width;
        [gemms as u64, (self.query_rank.unwrap_or(0) + self.key_value_rank) as u64]
    }
}
