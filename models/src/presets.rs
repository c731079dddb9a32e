//! Well-known shapes, for training from random weights.

use serde_json::{Value, json};

use crate::config::ModelConfig;

/// Each preset's name and the keys of its `config.json`.
fn all() -> [(&'static str, Value); 10] {
    let tiny = json!({
        "model_type": "llama", "num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4,
        "num_key_value_heads": 2, "intermediate_size": 768, "vocab_size": 256, "tie_word_embeddings": false,
        "max_position_embeddings": 128, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "rope_scaling": null,
    });
    let smollm2 = json!({
        "num_hidden_layers": 30, "hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3,
        "intermediate_size": 1536, "vocab_size": 49152, "tie_word_embeddings": true, "max_position_embeddings": 8192,
        "rope_theta": 1e5,
    });
    let llama3_8b = with(
        &tiny,
        json!({
            "num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8,
            "intermediate_size": 14336, "vocab_size": 128256, "max_position_embeddings": 131072, "rope_theta": 5e5,
            "rope_scaling": llama3_scaling(8.0),
        }),
    );
    let llama3_1b = json!({
        "num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": true,
        "rope_scaling": llama3_scaling(32.0),
    });
    let llama3_70b =
        json!({"num_hidden_layers": 80, "hidden_size": 8192, "num_attention_heads": 64, "intermediate_size": 28672});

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
    [
        ("tiny", tiny.clone()),
        ("smollm2-135m", with(&tiny, smollm2)),
        ("llama3-1b", with(&llama3_8b, llama3_1b)),
        ("llama3-8b", llama3_8b.clone()),
        ("llama3-70b", with(&llama3_8b, llama3_70b)),
        ("tiny-moe", with(&deepseek_v3, tiny_moe)),
        ("deepseek-16b-slice", slice(&deepseek_16b, 8, 64)),
        ("deepseek-16b", deepseek_16b),
        // One rank's share under 8-way expert parallelism.
        ("deepseek-v3-slice", slice(&deepseek_v3, 2, 32)),
        ("deepseek-v3", deepseek_v3),
    ]
}

fn with(base: &Value, changes: Value) -> Value {
    let keys = [base, &changes].into_iter().filter_map(Value::as_object).flatten();
    keys.map(|(key, value)| (key.clone(), value.clone())).collect()
}

fn llama3_scaling(factor: f64) -> Value {
    json!({
        "rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    })
}

pub(crate) fn names() -> Vec<&'static str> {
    all().map(|(name, _)| name).into()
}

pub(crate) fn find(name: &str) -> Option<ModelConfig> {
    let (_, keys) = all().into_iter().find(|(preset, _)| preset.eq_ignore_ascii_case(name))?;
    ModelConfig::parse(keys.as_object()?.clone()).ok()
}

#[cfg(test)]
mod tests {
    use super::{find, names};
    use crate::decoder::Decoder;
    use crate::layout::Layout;

    #[test]
    fn presets_have_the_published_numbers_of_weights() {
        for (name, weights) in [
            ("smollm2-135m", 134_515_008),
            ("llama3-1b", 1_235_814_400),
            ("llama3-8b", 8_030_261_248),
            ("llama3-70b", 70_553_706_496),
            ("deepseek-16b", 15_706_484_224),
            ("deepseek-v3", 671_026_404_352),
        ] {
            assert_eq!(find(name).unwrap().parameters(), weights, "{name}");
        }
    }

    #[test]
    fn the_number_of_weights_is_that_of_the_layers() {
        for name in names() {
            let (config, mut layout) = (find(name).unwrap(), Layout::default());
            Decoder::new(&mut layout, &config);
            assert_eq!(
                layout.parts().iter().map(|part| part.range.len() as u64).sum::<u64>(),
                config.parameters(),
                "{name}"
            );
        }
    }

    /// DeepSeek-V3 is known to use 37 billion weights for a token, with its embedding.
    #[test]
    fn only_the_experts_that_a_token_meets_count_as_arithmetic() {
        let config = find("deepseek-v3").unwrap();
        assert_eq!((config.flops_per_token(0) / 6e8).round(), 366.0);
        assert_eq!(config.flops_per_token(1) - config.flops_per_token(0), 3.0 * 61.0 * 128.0 * (192.0 + 128.0));
    }
}
