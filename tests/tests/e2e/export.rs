//! `fp8 export`, and checkpoints in the published FP8 layout.

use fp8_tests::{Sandbox, number};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::outside::loss_by_transformers;
use crate::text::write_tokenizer;

const DOWN: &str = "model.layers.0.mlp.down_proj.weight";

pub fn whole_blocks(extra: Value) -> Value {
    let mut keys = json!({
        "model_type": "llama", "hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4,
        "num_key_value_heads": 2, "num_hidden_layers": 1, "vocab_size": 259, "initializer_range": 0.1, "use_cache": false,
    });
    keys.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    keys
}

/// As in DeepSeek-V3, only `kv_a_proj_with_mqa` is not whole blocks.
pub fn with_experts() -> Value {
    whole_blocks(json!({
        "model_type": "deepseek_v3", "num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128,
        "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32, "first_k_dense_replace": 0,
        "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "n_group": 1, "topk_group": 1,
    }))
}

/// Holds `run/model`, which has learnt enough for wrong weights to show in its loss.
pub fn trained(config: &Value) -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.write("shape.json", config.to_string());
    sandbox.fp8("train --model shape.json --data tokens.npy --seq-len 48 --steps 5 --lr 1e-3 --out run").exits(0);
    sandbox
}

pub fn loss(sandbox: &Sandbox, model: &str, recipe: &str) -> f64 {
    let line = format!("eval --model {model} --data tokens.npy --seq-len 48 --recipe {recipe}");
    number(&sandbox.fp8(&line).result(), "loss")
}

fn stored(sandbox: &Sandbox, model: &str, name: &str) -> (Dtype, Vec<usize>) {
    let file = sandbox.read(&format!("{model}/model.safetensors"));
    let tensor = SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap();
    (tensor.dtype(), tensor.shape().to_vec())
}

/// Adds, replaces or removes one tensor.
pub fn edit(sandbox: &Sandbox, model: &str, name: &str, new: Option<TensorView>) {
    let path = format!("{model}/model.safetensors");
    let file = sandbox.read(&path);
    let others = SafeTensors::deserialize(&file).unwrap().tensors().into_iter().filter(|(other, _)| other != name);
    sandbox.write(&path, safetensors::serialize(others.chain(new.map(|new| (name.to_owned(), new))), None).unwrap());
}

#[test]
fn an_export_keeps_every_file_and_key_and_computes_as_its_source_does() {
    let sandbox = trained(&whole_blocks(json!({})));
    write_tokenizer(&sandbox, "run/model");
    for name in ["chat_template.jinja", "merges.txt", "tokenizer.model"] {
        sandbox.write(&format!("run/model/{name}"), name);
    }
    for name in ["generation_config.json", "special_tokens_map.json", "vocab.json"] {
        sandbox.write(&format!("run/model/{name}"), "{}");
    }
    for (format, recipe, fp8_weights) in [("bf16", "bf16", 0), ("fp8", "tilewise", 256 * (768 + 3 * 384))] {
        let out = format!("served/{format}");
        let result = sandbox.fp8(&format!("export --model run/model --format {format} --out {out}")).result();
        assert_eq!(result["fp8_weights"], fp8_weights);
        let [mut before, mut after] = ["run/model", &out].map(|folder| sandbox.files(folder));
        for files in [&mut before, &mut after] {
            files.retain(|name, _| name != "config.json" && name != "model.safetensors");
        }
        assert_eq!(before, after);
        let config = sandbox.json(&format!("{out}/config.json"));
        assert_eq!((&config["use_cache"], &config["dtype"]), (&json!(false), &json!("bfloat16")));
        assert_eq!(config["quantization_config"]["weight_block_size"] == json!([128, 128]), format == "fp8");
        assert_eq!(stored(&sandbox, &out, "lm_head.weight").0, Dtype::BF16);
        // The bytes are those that the recipe computes with, but the source's norms are f32.
        let gap = loss(&sandbox, &out, recipe) - loss(&sandbox, "run/model", recipe);
        assert!(gap.abs() < 0.02, "{format}: {gap}");
    }
    assert_eq!(stored(&sandbox, "served/fp8", DOWN), (Dtype::F8_E4M3, vec![256, 384]));
    assert_eq!(stored(&sandbox, "served/fp8", &format!("{DOWN}_scale_inv")), (Dtype::F32, vec![2, 3]));
    assert_eq!(loss(&sandbox, "served/fp8", "tilewise"), loss(&sandbox, "served/bf16", "tilewise"));

    std::fs::remove_file(sandbox.path("run/model/tokenizer.json")).unwrap();
    sandbox.fp8("export --model run/model --out older").exits(0);
    assert_eq!(sandbox.read("older/tokenizer.model"), b"tokenizer.model");
}

#[test]
fn an_fp8_checkpoint_trains_on_and_its_result_does_not_claim_to_be_one() {
    let sandbox = trained(&whole_blocks(json!({})));
    sandbox.fp8("export --model run/model --format fp8 --out fp8").exits(0);
    sandbox.fp8("export --model fp8 --out bf16").exits(0);
    assert_eq!(loss(&sandbox, "fp8", "fp32"), loss(&sandbox, "bf16", "fp32"));
    sandbox.fp8("train --model fp8 --data tokens.npy --seq-len 48 --steps 5 --lr 1e-3 --out more").exits(0);
    assert!(loss(&sandbox, "more/model", "fp32") < loss(&sandbox, "fp8", "fp32"));
    for folder in ["bf16", "more/model"] {
        assert!(sandbox.json(&format!("{folder}/config.json")).get("quantization_config").is_none());
    }

    let (scales, eval) = (format!("{DOWN}_scale_inv"), "eval --model fp8 --data tokens.npy --seq-len 48");
    edit(&sandbox, "fp8", &scales, Some(TensorView::new(Dtype::F32, vec![3, 2], &[0; 24]).unwrap()));
    sandbox.fp8(eval).is_refused(&[&scales, "[3, 2]", "[256, 384]"]);
    edit(&sandbox, "fp8", &scales, None);
    sandbox.fp8(eval).is_refused(&[&scales, "has no"]);
}

#[test]
fn layers_that_servers_cannot_load_in_fp8_are_named_and_stay_in_bf16() {
    let sandbox = trained(&with_experts());
    let said = sandbox.fp8("export --model run/model --format fp8 --out fp8").exits(0).stderr;
    assert!(said.contains("kv_a_proj_with_mqa [160, 256]"), "{said}");
    sandbox.fp8("export --model run/model --format fp8 --bf16-layers experts.*.down_proj --out some").exits(0);
    for (model, module, dtype) in [
        ("fp8", "self_attn.q_a_proj", Dtype::BF16),
        ("fp8", "self_attn.q_b_proj", Dtype::F8_E4M3),
        ("fp8", "mlp.gate", Dtype::BF16),
        ("fp8", "mlp.experts.3.up_proj", Dtype::F8_E4M3),
        ("some", "mlp.experts.3.up_proj", Dtype::BF16),
        ("some", "mlp.shared_experts.down_proj", Dtype::F8_E4M3),
    ] {
        let (module, config) = (format!("model.layers.0.{module}"), sandbox.json(&format!("{model}/config.json")));
        assert_eq!(stored(&sandbox, model, &format!("{module}.weight")).0, dtype, "{module}");
        let plain = config["quantization_config"]["modules_to_not_convert"].as_array().unwrap();
        assert_eq!(plain.contains(&json!(module)), dtype == Dtype::BF16, "{module}");
    }
    assert_eq!(stored(&sandbox, "fp8", "model.layers.0.mlp.gate.e_score_correction_bias").0, Dtype::F32);
    assert!((loss(&sandbox, "fp8", "fp32") / loss(&sandbox, "run/model", "fp32") - 1.0).abs() < 0.01);
}

#[test]
fn what_cannot_be_exported_is_refused_and_leaves_nothing() {
    let sandbox = Sandbox::default();
    let before = sandbox.list("");
    sandbox.fp8("export --model tiny --out out").is_refused(&["no weights"]);
    sandbox.fp8("export --model llama --out deepseek").is_refused(&["never overwritten"]);
    sandbox.fp8("export --model llama --format fp8 --out out").is_refused(&["down_proj [64, 96]", "--format bf16"]);
    sandbox.fp8("export --model llama --format fp8 --bf16-layers * --out out").is_refused(&["no layer in FP8"]);
    edit(&sandbox, "llama", DOWN, Some(TensorView::new(Dtype::BF16, vec![64, 96], &[0xFF; 2 * 64 * 96]).unwrap()));
    sandbox.fp8("export --model llama --out out").is_refused(&[DOWN, "not finite"]);
    assert_eq!(sandbox.list(""), before);
}

#[test]
#[ignore = "needs transformers and accelerate, in FP8_TEST_PYTHON"]
fn transformers_loads_our_exports_and_gets_our_loss() {
    let tied = whole_blocks(json!({"tie_word_embeddings": true}));
    let qwen2 = whole_blocks(json!({"model_type": "qwen2"}));
    let qwen3 = whole_blocks(json!({
        "model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128,
    }));
    let mut halves = with_experts();
    (halves["rope_interleave"], halves["tie_word_embeddings"]) = (false.into(), true.into());
    for (config, format) in [(&tied, "bf16"), (&tied, "fp8"), (&halves, "fp8"), (&qwen2, "fp8"), (&qwen3, "fp8")] {
        let sandbox = trained(config);
        sandbox.fp8(&format!("export --model run/model --format {format} --out out")).exits(0);
        let theirs = loss_by_transformers(&sandbox, "out", "tokens.npy", "48");
        let [read_back, source] = ["out", "run/model"].map(|model| loss(&sandbox, model, "fp32"));
        println!("{} in {format}: {theirs} against {read_back}, and {source} before", config["model_type"]);
        assert!((theirs - read_back).abs() < 2e-4 && (theirs / source - 1.0).abs() < 0.01);
    }
}
