//! What a run does with its steps, and what it leaves behind.

use fp8_tests::{Sandbox, backends, json_lines, number};
use serde_json::{Value, json};

const TRAIN: &str = "train --model llama --data tokens.npy --seq-len 48";

fn column(lines: &[Value], key: &str) -> Vec<f64> {
    lines.iter().map(|line| number(line, key)).collect()
}

#[test]
fn with_no_data_it_learns_its_manual_in_fp8_ends_with_a_sample_and_writes_nothing() {
    let sandbox = Sandbox::default();
    let before = sandbox.list("");
    let output = sandbox.fp8("train --steps 12 --batch 2").exits(0);
    let losses: Vec<f64> = (output.stderr.lines().filter(|line| line.starts_with("step ")))
        .inspect(|line| assert!(line.contains("tokens/s") && line.ends_with("left"), "{line}"))
        .map(|line| line.split_whitespace().nth(3).unwrap().parse().unwrap())
        .collect();
    // One batch may be all tables.
    assert!(losses[0] > 5.0 && losses.iter().rev().take(3).sum::<f64>() / 3.0 < 4.2, "{losses:?}");
    for said_once in
        ["passed over cuda: ", "using cpu:0", "in tilewise", "emulated", "no faster than bf16", "not saved"]
    {
        assert_eq!(output.stderr.matches(said_once).count(), 1, "{said_once}: {}", output.stderr);
    }
    assert!(!output.stderr.contains(['\r', '\x1b']), "a pipe gets plain lines");
    assert!(output.stdout.split_once("sample").unwrap().1.len() > 200, "{}", output.stdout);
    assert_eq!(sandbox.list(""), before);
}

#[test]
fn json_has_each_step_and_ends_with_the_final_validation_loss() {
    for backend in backends() {
        let sandbox = Sandbox::default();
        let flags = "--batch 4 --steps 5 --lr 1e-3 --val val.npy --eval-every 2 --recipe fp32 --out run --json";
        let output = sandbox.fp8(&format!("{TRAIN} {flags}")).flag("--backend", backend).exits(0);
        let mut lines = json_lines(&output.stdout);
        let summary = lines.pop().unwrap();
        assert_eq!(lines, sandbox.metrics("run"));
        let validated: Vec<_> =
            lines.iter().filter(|line| line.get("val_loss").is_some()).map(|line| &line["step"]).collect();
        assert_eq!(validated, [2, 4, 5]);
        let again =
            sandbox.fp8("eval --model run/model --data tokens.npy --seq-len 48 --batch 3 --recipe fp32").result();
        assert!((number(&summary, "val_loss") - number(&again, "loss")).abs() < 1e-5);
        assert_eq!(summary["peak_gib"], summary["predicted_peak_gib"]);
        assert_eq!(
            sandbox.list("run"),
            ["checkpoints", "config.toml", "data.json", "health.jsonl", "metrics.jsonl", "model", "tensorboard"]
        );
        assert!(!output.stderr.contains("emulated"));
    }
}

#[test]
fn an_epoch_sees_every_sequence_once_and_the_next_has_another_order() {
    let sandbox = Sandbox::default();
    let losses = |name: &str, flags: &str| {
        sandbox.fp8(&format!("{TRAIN} --recipe fp32 --batch 1 --lr 0 --out {name} {flags}")).exits(0);
        column(&sandbox.metrics(name), "loss")
    };
    let in_order = losses("a", "--no-shuffle --epochs 1.5");
    assert_eq!((in_order.len(), &in_order[20..]), (30, &in_order[..10]));
    let shuffled = losses("b", "--epochs 2");
    assert!(shuffled[..20] != shuffled[20..] && shuffled[..20] != losses("c", "--seed 1"));
    let sorted = |losses: &[f64]| {
        let mut losses = losses.to_vec();
        losses.sort_by(f64::total_cmp);
        losses
    };
    assert!(shuffled.chunks(20).all(|epoch| sorted(epoch) == sorted(&in_order[..20])));
}

#[test]
fn the_rate_follows_the_schedule_and_suits_the_weights() {
    let sandbox = Sandbox::default();
    let rates = |name: &str, flags: &str| {
        sandbox.fp8(&format!("train --data tokens.npy --seq-len 8 --out {name} {flags}")).exits(0);
        column(&sandbox.metrics(name), "lr")
    };
    let linear = rates("a", "--model llama --steps 4 --warmup 2 --lr 0.5 --min-lr 0.25 --schedule linear");
    assert_eq!(linear, [0.25, 0.5, 0.375, 0.25]);
    assert_eq!(rates("b", "--model llama --steps 1"), [2e-5]);
    assert_eq!(rates("c", "--model llama/config.json --steps 1"), [2.4e-3]);
}

#[test]
fn each_of_the_optimizers_flags_changes_the_result() {
    let sandbox = Sandbox::default();
    let flags = ["", "--clip 0", "--weight-decay 0", "--betas 0.5,0.95", "--betas 0.9,0.5"];
    let mut losses =
        flags.map(|flags| number(&sandbox.fp8(&format!("{TRAIN} --recipe fp32 --lr 1e-2 {flags}")).result(), "loss"));
    losses.sort_by(f64::total_cmp);
    assert!(losses.windows(2).all(|pair| pair[0] != pair[1]), "{losses:?}");
}

#[test]
fn the_model_is_saved_in_the_precision_of_the_state() {
    let sandbox = Sandbox::default();
    for (state, dtype, stored) in [("fp32", "float32", "F32"), ("bf16", "bfloat16", "BF16")] {
        sandbox.fp8(&format!("{TRAIN} --steps 1 --state {state} --out {state}")).exits(0);
        assert_eq!(sandbox.json(&format!("{state}/model/config.json"))["dtype"], dtype);
        let file = sandbox.read(&format!("{state}/model/model.safetensors"));
        let tensors = safetensors::SafeTensors::deserialize(&file).unwrap();
        assert!(tensors.len() == 21 && tensors.iter().all(|(_, tensor)| tensor.dtype().to_string() == stored));
    }
}

#[test]
fn a_deterministic_run_has_the_same_bits_on_any_number_of_threads() {
    let sandbox = Sandbox::default();
    let [one, three] = ["1", "3"].map(|threads| {
        let line = "train --model llama/config.json --data tokens.npy --seq-len 48 --state bf16 --deterministic";
        sandbox.fp8(line).flag("--out", threads).env("RAYON_NUM_THREADS", threads).exits(0);
        sandbox.read(&format!("{threads}/model/model.safetensors"))
    });
    assert!(one == three);
}

/// A race between the warps of a GEMM or its epilogue may show in one launch of a thousand, and only in large shapes.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_a_gpu_a_long_deterministic_run_repeats_itself() {
    let sandbox = Sandbox::default();
    // One dense layer, and one of experts.
    let model = json!({
        "model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 1, "vocab_size": 512,
        "hidden_size": 2048, "intermediate_size": 8192, "moe_intermediate_size": 1024, "n_routed_experts": 16,
        "n_shared_experts": 1, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "num_attention_heads": 8,
        "q_lora_rank": null, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128,
    });
    sandbox.write("model.json", model.to_string());
    let line = "train --backend cuda --model model.json --seq-len 128 --batch 64 --grad-accum 2 --steps 400 --state bf16 \
        --deterministic --json";
    for recipe in ["tilewise", "tilewise --fp8-swiglu-input=false", "tensorwise"] {
        let [first, second] = [(); 2].map(|()| {
            let fp8 = sandbox.fp8(&format!("{line} --recipe {recipe}")).env("CUDA_VISIBLE_DEVICES", "0");
            let lines = json_lines(&fp8.exits(0).stdout);
            ["loss", "grad_norm"].map(|key| column(&lines[..400], key))
        });
        assert!(first == second, "{recipe}");
    }
}

#[test]
fn a_run_never_overwrites_another() {
    let sandbox = Sandbox::default();
    sandbox.fp8(&format!("{TRAIN} --steps 1 --out run")).exits(0);
    let metrics = sandbox.read("run/metrics.jsonl");
    sandbox.fp8(&format!("{TRAIN} --steps 2 --out run")).is_refused(&["run already has", "another --out"]);
    sandbox.fp8(&format!("{TRAIN} --out tokens.npy")).is_refused(&["is a file"]);
    assert_eq!(sandbox.read("run/metrics.jsonl"), metrics);
}

#[test]
fn a_run_that_has_diverged_fails_and_saves_no_model() {
    let sandbox = Sandbox::default();
    sandbox.fp8(&format!("{TRAIN} --steps 30 --warmup 0 --lr 1e38 --out run")).fails(1, &["not finite", "--lr"]);
    let last = sandbox.metrics("run").pop().unwrap();
    assert!(last["skipped"] == true && last["grad_norm"].is_null() && !sandbox.path("run/model").exists());
}

#[test]
fn a_run_leaves_alone_what_else_its_folder_holds() {
    let sandbox = Sandbox::default();
    sandbox.write("mine/.partials/notes.txt", "mine");
    sandbox.fp8(&format!("{TRAIN} --steps 1 --out mine")).exits(0);
    assert_eq!(sandbox.read("mine/.partials/notes.txt"), b"mine");
}

#[test]
fn epochs_are_not_rounded_up_for_an_error_of_binary_numbers() {
    let line = "train --model llama --data ids.npy --seq-len 1 --batch 10 --epochs 1.1";
    let sandbox = Sandbox::default();
    sandbox.write("ids.npy", crate::data::npy("|u1", 101, &[7; 101]));
    assert_eq!(sandbox.fp8(line).result()["steps"], 11);
}

#[test]
fn flags_that_do_not_do_what_they_seem_to_are_said() {
    let sandbox = Sandbox::default();
    ["a", "b"].into_iter().for_each(|name| sandbox.write(&format!("ids/{name}.npy"), sandbox.read("tokens.npy")));
    let said = |line: &str| sandbox.fp8(&format!("{line} --model llama --seq-len 48")).exits(0).stderr;
    assert!(said("train --steps 1 --data ids --warmup 2").contains("never reaches --lr"));
    assert!(!said("train --steps 1 --data ids --warmup 1").contains("never reaches"));
    assert!(said("eval --data ids --bf16-layers o_proj").contains("--bf16-layers has no effect"));
    sandbox.fp8("generate --model llama --chat-template turns.jinja").is_refused(&["add --chat"]);
}
