//! GLM-4.5: grouped-query attention with RoPE on a part of each head, and DeepSeek-V3's experts.

use fp8_nn::layers::spec::GroupedQuerySpec;
use serde_json::{Map, Value, json};

use super::keys::{Keys, fill_in};
use super::llama::{self, HeadDefaults};
use super::presets::with;
use super::{Architecture, Family, MAX_LAYERS, Sizes, fine_grained_experts, rope, windows};
use crate::error::{Result, refuse};

pub(super) const GLM4_MOE: Family = Family {
    model_type: "glm4_moe",
    class: "Glm4MoeForCausalLM",
    default_context: 131_072,
    servers_tie_head: false,
    stacks_experts: false,
    normalize,
    parse,
    presets,
};

fn normalize(source: &mut Map<String, Value>) -> Result<()> {
    let defaults = json!({
        "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "attention_bias": false, "use_qk_norm": false,
        "first_k_dense_replace": 1, "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
        "routed_scaling_factor": 1.0,
    });
    fill_in(source, defaults)?;
    // The outer key outlasts a change of the scaling.
    let share = rope::rotated_share(Keys(source))?;
    source.insert("partial_rotary_factor".into(), share.into());
    Ok(())
}

fn parse(keys: Keys, sizes: &Sizes) -> Result<Architecture> {
    windows::refuse_any(keys)?;
    let attention = llama::attention(keys, sizes, HeadDefaults { kv_heads: Some(8), head_dim: None })?;
    let (size, share) = (attention.head_dim, rope::rotated_share(keys)?);
    let rotated = (size as f64 * share) as usize;
    if !(2..=size).contains(&rotated) || !rotated.is_multiple_of(2) {
        refuse!("`partial_rotary_factor` ({share}) must leave an even number of a head's {size} values, not {rotated}");
    }
    let attention = GroupedQuerySpec {
        rotated,
        qkv_bias: keys.flag("attention_bias")?,
        qk_norm: keys.flag("use_qk_norm")?,
        ..attention
    };
    let (experts, dense_layers) =
        (fine_grained_experts(keys, false)?, keys.count("first_k_dense_replace", None, MAX_LAYERS)?);
    let model = llama::model(sizes, |_| attention, |index| (index >= dense_layers).then_some(experts));
    Ok(Architecture {
        // Unless a checkpoint has such layers.
        resolved: with(&model.resolved, json!({"num_nextn_predict_layers": 0})),
        prediction_layers: keys.count("num_nextn_predict_layers", Some(1), MAX_LAYERS)?,
        rotates_part: true,
        ..model
    })
}

fn presets() -> Vec<(&'static str, Value)> {
    let keys = json!({
        "model_type": "glm4_moe", "num_hidden_layers": 46, "hidden_size": 4096, "num_attention_heads": 96, "head_dim": 128,
        "intermediate_size": 10944, "vocab_size": 151552, "rope_theta": 1e6, "attention_bias": true,
        "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408,
    });
    vec![("glm4.5-air", keys)]
}
