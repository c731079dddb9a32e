//! Models with experts, as a user meets them.

use fp8_tests::{Sandbox, backends, number, package_file};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::export::edit;

const TRAIN: &str = "train --model deepseek --data tokens.npy --seq-len 48 --steps 3";

/// The header of a safetensors file, and the bytes after it.
fn split(file: &[u8]) -> (Value, &[u8]) {
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    (serde_json::from_slice(header).unwrap(), data)
}

#[test]
fn tiny_moe_learns_real_text_with_its_load_in_the_metrics_and_then_writes() {
    let sandbox = Sandbox::default();
    sandbox.write("manual.txt", std::fs::read(package_file("../docs/training.md")).unwrap());
    let train = sandbox.fp8("train --model tiny-moe --data manual.txt --steps 16 --batch 2 --out run");
    train.flag("--backend", backends()[1]).exits(0);
    let metrics = sandbox.metrics("run");
    assert!(number(&metrics[0], "loss") > 5.0 && number(&metrics[15], "loss") < 4.0, "{metrics:?}");
    assert!(metrics.iter().all(|line| number(line, "min_expert_load") < 1.0 && number(line, "max_expert_load") > 1.0));
    assert_eq!(sandbox.fp8("generate --model run/model --prompt The --tokens 5").result()["tokens"], 5);
}

#[test]
fn biases_are_saved_in_f32_and_move_only_with_balancing() {
    let sandbox = Sandbox::default();
    let biases = |out: &str, flags: &str| {
        sandbox.fp8(&format!("{TRAIN} --state bf16 {flags} --out {out}")).exits(0);
        let file = sandbox.read(&format!("{out}/model/model.safetensors"));
        let (header, data) = split(&file);
        let (bias, router) =
            (&header["model.layers.1.mlp.gate.e_score_correction_bias"], &header["model.layers.1.mlp.gate.weight"]);
        assert!(bias["dtype"] == "F32" && router["dtype"] == "BF16");
        let [start, end] = [0, 1].map(|side| bias["data_offsets"][side].as_u64().unwrap() as usize);
        data[start..end].as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect::<Vec<_>>()
    };
    let (still, moved) = (biases("a", "--no-balance"), biases("b", ""));
    assert_eq!(still, biases("c", "--no-balance --aux-loss 0.1"));
    assert!(still != moved && still.iter().zip(&moved).all(|(still, moved)| (still - moved).abs() < 3.1e-3));
    assert!(sandbox.read("a/model/model.safetensors") != sandbox.read("c/model/model.safetensors"));
}

#[test]
fn experts_from_random_weights_are_balanced_by_default_in_every_family() {
    let sandbox = Sandbox::default();
    sandbox.write("text.txt", std::fs::read(package_file("../LICENSE-APACHE")).unwrap());
    for family in ["qwen3_moe", "deepseek_v2", "deepseek_v3"] {
        let shape = json!({
            "model_type": family, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16,
            "num_hidden_layers": 2, "vocab_size": 256, "num_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2,
            "moe_intermediate_size": 32, "q_lora_rank": null, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8,
            "v_head_dim": 16, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "router_aux_loss_coef": 0.001,
        });
        sandbox.write("shape.json", shape.to_string());
        let [balanced, unbalanced] = ["", "--no-balance"].map(|flags| {
            let line =
                format!("train --model shape.json --data text.txt --seq-len 128 --steps 100 --recipe bf16 {flags}");
            let metrics = sandbox.metrics(sandbox.fp8(&line).result()["out"].as_str().unwrap());
            metrics[80..].iter().map(|line| number(line, "min_expert_load")).sum::<f64>() / 20.0
        });
        println!("{family}: the idlest expert has {balanced} of the mean, and {unbalanced} without balancing");
        assert!(balanced > 0.3 && unbalanced < 0.1, "{family}: {balanced}, and {unbalanced} without balancing");
    }
}

#[test]
fn a_trained_router_takes_its_configs_auxiliary_loss_and_a_resumed_run_keeps_its_own() {
    let sandbox = Sandbox::default();
    sandbox.add_model("qwen3_moe");
    sandbox.write("tokens.npy", std::fs::read(package_file("fixtures/qwen3_moe/tokens.npy")).unwrap());
    let mut config = sandbox.json("qwen3_moe/config.json");
    config["router_aux_loss_coef"] = json!(0.004);
    sandbox.write("qwen3_moe/config.json", config.to_string());
    for (out, flags, expected) in [
        ("a", "--model qwen3_moe --stop-at 1", "0.004"),
        ("a", "--stop-at 2 --no-balance", "0.0"),
        ("b", "--model qwen3_moe --stop-at 1 --aux-loss 0", "0.0"),
        ("b", "", "0.0"),
        ("c", "--model tiny-moe --stop-at 1", "0.01"),
        ("c", "", "0.01"),
        ("d", "--model deepseek", "0.0"),
    ] {
        sandbox.fp8(&format!("train --data tokens.npy --seq-len 8 --steps 3 --resume --out {out} {flags}")).exits(0);
        let config = String::from_utf8(sandbox.read(&format!("{out}/config.toml"))).unwrap();
        assert!(config.contains(&format!("aux_loss = {expected}\n")), "{flags}: {config}");
    }
}

#[test]
fn a_stored_run_whose_config_has_no_version_resumes_and_repeats_with_the_defaults_that_it_had() {
    let sandbox = Sandbox::default();
    sandbox.add_model("qwen3_moe");
    sandbox.write("tokens.npy", std::fs::read(package_file("fixtures/qwen3_moe/tokens.npy")).unwrap());
    let earlier = "--aux-loss 0 --bf16-head --bf16-layers o_proj --fp8-swiglu-input=false --power-of-two-scales";
    let line = format!("train --model qwen3_moe --data tokens.npy --seq-len 8 --steps 3 --deterministic {earlier}");
    sandbox.fp8(&format!("{line} --out whole")).exits(0);
    sandbox.fp8(&format!("{line} --stop-at 1 --out run")).exits(0);
    let config = String::from_utf8(sandbox.read("run/config.toml")).unwrap();
    let is_newer = |line: &&str| {
        ["version", "aux_loss", "bf16_head", "fp8_swiglu", "power_of_two"].iter().any(|key| line.starts_with(key))
    };
    let stored = config.lines().filter(|line| !is_newer(line)).collect::<Vec<_>>().join("\n");
    ["run/config.toml", "copy.toml"].into_iter().for_each(|path| sandbox.write(path, &stored));
    // A job script gives its flags again.
    sandbox.fp8("train --resume --out run --bf16-layers o_proj").exits(0);
    sandbox.fp8("train --config copy.toml --out repeated").exits(0);
    for run in ["run", "repeated"] {
        assert!(sandbox.files(&format!("{run}/model")) == sandbox.files("whole/model"), "{run}");
    }
    // A config that people wrote takes today's defaults, wherever it lies.
    sandbox.write("run/own.toml", "model = 'qwen3_moe'\ndata = 'tokens.npy'\nseq_len = 8\nsteps = 1");
    sandbox.fp8("train --config run/own.toml --out own").exits(0);
    assert!(String::from_utf8(sandbox.read("own/config.toml")).unwrap().contains("bf16_head = false"));
    sandbox.write("newer.toml", "version = 3");
    sandbox.fp8("train --config newer.toml").is_refused(&["newer.toml:1: `version` is 3"]);
}

#[test]
fn the_layers_that_predict_further_tokens_are_carried_through_and_no_others_are() {
    let sandbox = Sandbox::default();
    let mut config = sandbox.json("deepseek/config.json");
    config["num_hidden_layers"] = json!(1);
    sandbox.write("deepseek/config.json", config.to_string());
    sandbox.fp8(TRAIN).is_refused(&["model.layers.1.", "no place"]);

    let projection = TensorView::new(Dtype::BF16, vec![1, 2], &[0; 4]).unwrap();
    edit(&sandbox, "deepseek", "model.layers.1.eh_proj.weight", Some(projection));
    let train = "train --model deepseek --data tokens.npy --seq-len 8 --steps 4 --save-every 1 --keep 1 --stop-at 1";
    let notes = sandbox.fp8(&format!("{train} --out run")).exits(0).stderr;
    assert!(notes.contains("51 tensors for multi-token prediction are not used"), "{notes}");
    // This run removes the checkpoint that it reads them from.
    sandbox.fp8("train --resume --out run").exits(0);
    assert!(!sandbox.path("run/checkpoints/step-00000001").exists());
    sandbox.fp8(&format!("{train} --lora-rank 2 --out lora")).exits(0);
    sandbox.fp8("train --resume --out lora").exits(0);
    sandbox.fp8("export --model deepseek --adapter lora --out merged").exits(0);
    let further = |model: &str| {
        let mut tensors = crate::families::tensors(&sandbox, model);
        tensors.retain(|name, _| name.starts_with("model.layers.1."));
        tensors
    };
    for model in ["run/model", "merged"] {
        assert_eq!(sandbox.json(&format!("{model}/config.json"))["num_nextn_predict_layers"], 1);
        assert!(further(model).len() == 51 && further(model) == further("deepseek"), "{model}");
    }

    config["num_nextn_predict_layers"] = json!(0);
    sandbox.write("deepseek/config.json", config.to_string());
    sandbox.fp8(TRAIN).is_refused(&["model.layers.1.", "no place"]);
}
