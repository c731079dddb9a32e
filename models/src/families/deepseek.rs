//! DeepSeek-V2 and V3: latent attention, and after some dense layers a mixture of experts with shared ones. Kimi K2
//! is V3 by another name.

use fp8_nn::layers::spec::AttentionSpec;
use serde_json::{Value, json};

use super::keys::Keys;
use super::presets::with;
use super::{AUX_LOSS, Architecture, Family, MAX_LAYERS, Sizes, fine_grained_experts, latent, llama};
use crate::error::{Result, refuse};

pub(super) const V2: Family = Family {
    model_type: "deepseek_v2",
    class: "DeepseekV2ForCausalLM",
    default_context: 2048,
    servers_tie_head: false,
    parse: |keys, sizes| parse(keys, sizes, true),
    presets: Vec::new,
    ..llama::LLAMA
};

pub(super) const V3: Family = Family {
    model_type: "deepseek_v3",
    class: "DeepseekV3ForCausalLM",
    default_context: 4096,
    parse: |keys, sizes| parse(keys, sizes, false),
    presets,
    ..V2
};

/// It is saved as V3, since transformers knows its own name only through Python files that we do not copy.
pub(super) const KIMI_K2: Family = Family {
    model_type: "kimi_k2",
    normalize: |source| {
        source.insert("model_type".into(), V3.model_type.into());
        Ok(())
    },
    presets: Vec::new,
    ..V3
};

/// The defaults of transformers differ between the two versions.
fn parse(keys: Keys, sizes: &Sizes, v2: bool) -> Result<Architecture> {
    let (latent, experts) = (latent::attention(keys, sizes, v2)?, fine_grained_experts(keys, v2)?);
    let [scoring, method] = routing(keys, v2)?;
    let dense_layers = keys.count("first_k_dense_replace", Some(if v2 { 0 } else { 3 }), MAX_LAYERS)?;
    let [groups, kept_groups] = experts.clusters.unwrap_or([1, 1]);
    Ok(Architecture {
        blocks: sizes.blocks(|_| AttentionSpec::Latent(latent), |index| (index >= dense_layers).then_some(experts)),
        resolved: json!({
            "num_key_value_heads": latent.heads,
            "q_lora_rank": latent.query_rank,
            "kv_lora_rank": latent.key_value_rank,
            "qk_nope_head_dim": latent.unrotated,
            "qk_rope_head_dim": latent.rotated,
            "v_head_dim": latent.value_size,
            "rope_interleave": latent.interleaved,
            "first_k_dense_replace": dense_layers,
            "moe_layer_freq": 1,
            "n_shared_experts": experts.shared,
            "scoring_func": scoring,
            "topk_method": method,
            "n_group": groups,
            "topk_group": kept_groups,
            "norm_topk_prob": experts.normalize,
            "routed_scaling_factor": experts.scale,
            // Unless a checkpoint has such layers.
            "num_nextn_predict_layers": 0,
        }),
        aux_loss: if experts.has_bias { 0.0 } else { keys.positive("aux_loss_alpha", None).unwrap_or(AUX_LOSS) },
        prediction_layers: keys.count("num_nextn_predict_layers", Some(if v2 { 0 } else { 1 }), MAX_LAYERS)?,
        ..Architecture::default()
    })
}

/// The values of `scoring_func` and `topk_method`. transformers routes by the model's type, whatever these keys say, so
/// they must agree with it.
fn routing(keys: Keys, v2: bool) -> Result<[&'static str; 2]> {
    let [kind, scoring, method] =
        if v2 { ["deepseek_v2", "softmax", "greedy"] } else { ["deepseek_v3", "sigmoid", "noaux_tc"] };
    if let Some(other) = keys.get("scoring_func").filter(|name| *name != scoring) {
        refuse!("`scoring_func` {other} does not fit {kind}: deepseek_v2 has \"softmax\", and deepseek_v3 \"sigmoid\"");
    }
    if let Some(other) = keys.get("topk_method").filter(|name| *name != method) {
        refuse!("`topk_method` {other} is not supported in a {kind} model; only \"{method}\" is");
    }
    Ok([scoring, method])
}

fn presets() -> Vec<(&'static str, Value)> {
    let deepseek_v3 = json!({
        "model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168, "num_attention_heads": 128,
        "intermediate_size": 18432, "vocab_size": 129280, "tie_word_embeddings": false, "rms_norm_eps": 1e-6,
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "first_k_dense_replace": 3, "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
        "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
        "routed_scaling_factor": 2.5, "max_position_embeddings": 163840, "rope_theta": 1e4,
        "rope_scaling": {
            "rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0,
            "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0,
        },
    });
    let deepseek_16b = with(
        &deepseek_v3,
        json!({
            "num_hidden_layers": 27, "hidden_size": 2048, "num_attention_heads": 16, "intermediate_size": 10944,
            "vocab_size": 102400, "q_lora_rank": null, "first_k_dense_replace": 1, "n_routed_experts": 64,
            "num_experts_per_tok": 6, "n_shared_experts": 2, "moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1,
            "routed_scaling_factor": 1.0,
        }),
    );
    // The slices are the benchmark's: experts in every layer, no limit by group, and plain RoPE.
    let slice = |whole: &Value, layers: usize, experts: usize| {
        with(
            whole,
            json!({
                "num_hidden_layers": layers, "n_routed_experts": experts, "first_k_dense_replace": 0, "n_group": 1,
                "topk_group": 1, "routed_scaling_factor": 1.0, "max_position_embeddings": 4096, "rope_scaling": null,
            }),
        )
    };
    let tiny_moe = json!({
        "num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 768,
        "vocab_size": 256, "q_lora_rank": null, "kv_lora_rank": 128, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32,
        "v_head_dim": 64, "first_k_dense_replace": 1, "n_routed_experts": 16, "num_experts_per_tok": 4,
        "moe_intermediate_size": 128, "n_group": 4, "topk_group": 2, "max_position_embeddings": 128,
        "rope_scaling": null,
    });
    let mut kimi_k2 = json!({
        "model_type": "kimi_k2", "num_attention_heads": 64, "vocab_size": 163840, "first_k_dense_replace": 1,
        "n_routed_experts": 384, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827,
        "max_position_embeddings": 131072, "rope_theta": 5e4, "num_nextn_predict_layers": 0,
    });
    kimi_k2["rope_scaling"] = with(&deepseek_v3["rope_scaling"], json!({"factor": 32.0, "beta_fast": 1.0}));
    vec![
        ("tiny-moe", with(&deepseek_v3, tiny_moe)),
        ("deepseek-16b-slice", slice(&deepseek_16b, 8, 64)),
        ("deepseek-16b", deepseek_16b),
        // One rank's share under 8-way expert parallelism.
        ("deepseek-v3-slice", slice(&deepseek_v3, 2, 32)),
        ("deepseek-v3", deepseek_v3.clone()),
        ("kimi-k2", with(&deepseek_v3, kimi_k2)),
    ]
}
