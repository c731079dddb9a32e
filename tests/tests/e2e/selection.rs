//! Keeping layers out of FP8, by name or by `--recipe auto`.

use fp8_tests::Sandbox;
use serde_json::json;

const TRAIN: &str = "train --model deepseek --data tokens.npy --seq-len 48 --steps 4 --lr 1e-3";

#[test]
fn naming_every_layer_is_bf16_and_naming_some_is_neither() {
    let sandbox = Sandbox::default();
    let weights = |out: &str, flags: &str| {
        sandbox.fp8(&format!("{TRAIN} {flags} --out {out}")).exits(0);
        sandbox.read(&format!("{out}/model/model.safetensors"))
    };
    let (bf16, fp8) = (weights("bf16", "--recipe bf16"), weights("fp8", "--recipe delayed"));
    assert!(weights("all", "--recipe delayed --bf16-layers self_attn,layers.*.mlp") == bf16);
    assert!(weights("none", "--recipe delayed --bf16-layers embed_tokens") == fp8);
    let head = weights("head", "--recipe delayed --bf16-head");
    assert!(head != bf16 && head != fp8 && head == weights("named", "--recipe delayed --bf16-layers lm_head"));
    let some = weights("some", "--recipe delayed --bf16-layers layers.0 experts.*.down_proj");
    assert!(some != bf16 && some != fp8);

    sandbox.fp8("train --config some/config.toml --out again --stop-at 2 --memory 1").exits(0);
    sandbox.fp8("train --resume --out again").exits(0);
    assert!(sandbox.read("again/model/model.safetensors") == some);
    let loss = |flags| {
        sandbox.fp8(&format!("eval --model llama --data tokens.npy --seq-len 48 {flags}")).result()["loss"].clone()
    };
    assert_eq!(loss("--recipe tilewise --bf16-layers layers"), loss("--recipe bf16"));
}

#[test]
fn inputs_have_free_scales_by_default_and_those_of_blockwise_on_request() {
    let sandbox = Sandbox::default();
    let first_step = |out: &str, flags: &str| {
        sandbox.fp8(&format!("{TRAIN} {flags} --out {out}")).exits(0);
        sandbox.metrics(out)[0]["loss"].clone()
    };
    let blockwise = first_step("blockwise", "--recipe blockwise");
    assert_eq!(first_step("powers", "--power-of-two-scales"), blockwise);
    assert_ne!(first_step("free", ""), blockwise);
}

#[test]
fn a_stale_name_is_refused_and_a_shared_gemm_is_said() {
    let sandbox = Sandbox::default();
    for name in ["output", "layers.2", "proj"] {
        sandbox.fp8(&format!("{TRAIN} --bf16-layers {name}")).is_refused(&[&format!("no layer `{name}`"), "down_proj"]);
    }
    let notes = sandbox.fp8(&format!("{TRAIN} --bf16-layers layers.0.mlp.gate_proj")).exits(0).stderr;
    assert!(
        notes.contains("also keeps those like `model.layers.0.mlp.up_proj.weight`") && !notes.contains("never"),
        "{notes}"
    );
    let notes = sandbox.fp8(&format!("{TRAIN} --bf16-layers input_layernorm")).exits(0).stderr;
    assert!(notes.contains("`input_layernorm` is never in FP8"), "{notes}");
}

#[test]
fn names_may_have_spaces_and_an_empty_list_clears_them() {
    let sandbox = Sandbox::default();
    let plan = sandbox.fp8("plan --card h100 --model smollm2-135m --recipe auto");
    let notes = plan.flag("--bf16-layers", "lm_head, down_proj,").exits(0).stderr;
    assert!(notes.contains("chose tilewise with --bf16-layers lm_head,down_proj, by"), "{notes}");

    let is_saved = || String::from_utf8(sandbox.read("run/config.toml")).unwrap().contains("o_proj");
    sandbox.fp8(&format!("{TRAIN} --bf16-layers o_proj --out run --stop-at 2")).exits(0);
    assert!(is_saved());
    sandbox.fp8("train --resume --out run").flag("--bf16-layers", "").exits(0);
    assert!(!is_saved());
}

#[test]
fn auto_says_and_saves_its_choice_and_a_resumed_run_keeps_it() {
    let sandbox = Sandbox::default();
    let auto = format!("{TRAIN} --backend cpu --recipe auto --resume");
    let notes = sandbox.fp8(&format!("{auto} --out run")).exits(0).stderr;
    assert!(notes.contains("auto chose bf16: cpu:0 has no FP8 matrix units"), "{notes}");
    assert!(String::from_utf8(sandbox.read("run/config.toml")).unwrap().contains("recipe = \"bf16\""));

    // As if it had been chosen on a GPU.
    sandbox.fp8(&format!("{TRAIN} --bf16-layers o_proj --out whole")).exits(0);
    sandbox.fp8(&format!("{TRAIN} --bf16-layers o_proj --out parts --stop-at 2")).exits(0);
    let notes = sandbox.fp8(&format!("{auto} --out parts")).exits(0).stderr;
    assert!(notes.contains("auto keeps tilewise"), "{notes}");
    assert!(sandbox.files("parts/model") == sandbox.files("whole/model"));
}

#[test]
fn without_timing_auto_goes_by_width() {
    let plan =
        |model: &str| Sandbox::default().fp8(&format!("plan --card h100 --recipe auto --model {model}")).result();
    assert_eq!(plan("tiny")["recipe"], "bf16");
    assert_eq!(plan("smollm2-135m")["recipe"], "tilewise");
    let (wide, mixed) = (plan("llama3-1b"), plan("deepseek-16b-slice"));
    assert!(wide["recipe"] == "tilewise" && wide["bf16_layers"] == json!([]), "{wide}");
    assert!(mixed["recipe"] == "tilewise" && mixed["bf16_layers"] == json!(["self_attn.kv_b_proj"]), "{mixed}");
}
