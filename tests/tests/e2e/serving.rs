//! What inference servers read of the models that we save.

use fp8_tests::Sandbox;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::export::{loss, trained, with_experts};

/// The sizes, which a config must have anyway.
fn least_config(model_type: &str) -> Value {
    let mut keys = json!({
        "model_type": model_type, "hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 32,
        "num_hidden_layers": 1, "vocab_size": 259, "sliding_window": null, "tie_word_embeddings": true,
        "hidden_act": "swish", "rope_parameters": {
            "type": "yarn", "rope_theta": 500, "factor": 2, "original_max_position_embeddings": 64,
        },
    });
    let experts = match model_type {
        "qwen3_moe" => "num_local_experts",
        "deepseek_v2" | "deepseek_v3" => "n_routed_experts",
        _ => return keys,
    };
    (keys[experts], keys["num_experts_per_tok"], keys["moe_intermediate_size"]) = (16.into(), 2.into(), 8.into());
    keys
}

/// The keys are those that the models of vLLM 0.36 and SGLang 1.0 read of a config, and the values are what transformers
/// takes for an absent key. The servers' own defaults differ for many of them, and SGLang has none for some.
#[test]
fn each_family_is_saved_with_every_key_that_vllm_and_sglang_read() {
    let of_all = json!({
        "hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 32, "num_hidden_layers": 1, "vocab_size": 259,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "rope_theta": 500.0,
        "rope_scaling": {"type": "yarn", "rope_type": "yarn", "rope_theta": 500, "factor": 2, "original_max_position_embeddings": 64},
    });
    let dense = |class: &str, kv_heads: u32, head_dim: u32, context: u32| {
        json!({
            "architectures": [class], "num_key_value_heads": kv_heads, "head_dim": head_dim, "max_position_embeddings": context,
        })
    };
    let latent = json!({
        "num_key_value_heads": 32, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "rope_interleave": true, "n_routed_experts": 16, "num_experts_per_tok": 2,
        "moe_intermediate_size": 8, "moe_layer_freq": 1, "num_nextn_predict_layers": 0,
    });
    let v2 = json!({
        "architectures": ["DeepseekV2ForCausalLM"], "max_position_embeddings": 2048, "first_k_dense_replace": 0,
        "n_shared_experts": 2, "scoring_func": "softmax", "topk_method": "greedy", "n_group": 1, "topk_group": 1,
        "norm_topk_prob": false, "routed_scaling_factor": 1.0,
    });
    let v3 = json!({
        "architectures": ["DeepseekV3ForCausalLM"], "max_position_embeddings": 4096, "first_k_dense_replace": 3,
        "n_shared_experts": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_group": 8, "topk_group": 4,
        "norm_topk_prob": true, "routed_scaling_factor": 2.5,
    });
    let qwen_experts = json!({
        "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "decoder_sparse_step": 1,
        "mlp_only_layers": [], "norm_topk_prob": false,
    });
    let sandbox = Sandbox::default();
    for (family, expected) in [
        ("llama", vec![dense("LlamaForCausalLM", 32, 2, 2048)]),
        ("mistral", vec![dense("MistralForCausalLM", 8, 2, 131_072), json!({"sliding_window": null})]),
        ("qwen2", vec![dense("Qwen2ForCausalLM", 32, 2, 32_768)]),
        ("qwen3", vec![dense("Qwen3ForCausalLM", 32, 128, 32_768)]),
        ("qwen3_moe", vec![dense("Qwen3MoeForCausalLM", 4, 2, 32_768), qwen_experts]),
        ("deepseek_v2", vec![latent.clone(), v2]),
        ("deepseek_v3", vec![latent, v3]),
    ] {
        sandbox.write("shape.json", least_config(family).to_string());
        sandbox.fp8(&format!("train --model shape.json --data tokens.npy --seq-len 4 --batch 1 --steps 1 --state bf16 --recipe bf16 --out {family}")).exits(0);
        sandbox.fp8(&format!("export --model {family}/model --out {family}/served")).exits(0);
        for folder in ["model", "served"] {
            let config = sandbox.json(&format!("{family}/{folder}/config.json"));
            for (key, value) in expected.iter().chain([&of_all]).flat_map(|keys| keys.as_object().unwrap()) {
                assert_eq!(config.get(key), Some(value), "`{key}` of {family}/{folder}");
            }
            // One server or the other never ties the head of a model with experts.
            let file = sandbox.read(&format!("{family}/{folder}/model.safetensors"));
            let tensors = SafeTensors::deserialize(&file).unwrap();
            let [head, embedding] =
                ["lm_head.weight", "model.embed_tokens.weight"].map(|name| tensors.tensor(name).ok());
            assert!(head == embedding.filter(|_| config.get("moe_intermediate_size").is_some()), "{family}/{folder}");
        }
    }
}

#[test]
fn latent_attention_that_rotates_halves_is_exported_interleaved_as_vllm_computes_it() {
    for query_rank in [json!(128), json!(null)] {
        let mut config = with_experts();
        (config["rope_interleave"], config["q_lora_rank"]) = (false.into(), query_rank);
        let sandbox = trained(&config);
        sandbox.fp8("export --model run/model --out served").exits(0);
        let mut exported = sandbox.json("served/config.json");
        assert_eq!(exported["rope_interleave"], true);
        let (source, interleaved) = (loss(&sandbox, "run/model", "fp32"), loss(&sandbox, "served", "fp32"));
        exported["rope_interleave"] = false.into();
        sandbox.write("served/config.json", exported.to_string());
        let misread = loss(&sandbox, "served", "fp32");
        assert!((interleaved - source).abs() < (misread - source).abs() / 10.0, "{source}, {interleaved}, {misread}");
    }
}
