//! The losses and gradient norms that transformers gives for the models in `fixtures`.

use fp8_tests::{Fp8, Sandbox, backends, number, package_file};
use serde_json::Value;

const FP8_RECIPES: [&str; 7] =
    ["tensorwise", "delayed", "rowwise", "rowwise_with_gw_hp", "blockwise", "tilewise", "mxfp8"];
/// The tolerances: of the loss, and of the gradients' norm as a share.
const EXACT: [f64; 2] = [2e-4, 1e-3];
const ROUNDED: [f64; 2] = [0.06, 0.05];
/// Rounding also sends some tokens to other experts.
const REROUTED: [f64; 2] = [0.15, 0.15];
pub const MODELS: [(&str, [f64; 2]); 2] = [("llama", ROUNDED), ("deepseek", REROUTED)];

fn assert_matches(model: &str, backend: &str, flags: &str, step_flags: &str, tolerances: [f64; 2]) -> Vec<u8> {
    assert_matches_with(|command| command, model, backend, flags, step_flags, tolerances)
}

/// Evaluates, trains and evaluates again, and returns the trained weights. Each command goes through `setting` first.
pub fn assert_matches_with(
    setting: fn(Fp8) -> Fp8,
    model: &str,
    backend: &str,
    flags: &str,
    step_flags: &str,
    [loss_tolerance, norm_tolerance]: [f64; 2],
) -> Vec<u8> {
    let fixture = |name| std::fs::read(package_file(&format!("fixtures/{model}/{name}"))).unwrap();
    let (sandbox, expected): (_, Value) =
        (Sandbox::default(), serde_json::from_slice(&fixture("expected.json")).unwrap());
    sandbox.add_tokens(model);
    sandbox.add_model(model);
    let run = |command: &str| {
        setting(sandbox.fp8(&format!("{command} --data tokens.npy --seq-len 48 {flags}")))
            .flag("--backend", backend)
            .result()
    };
    let assert_loss = |what: &str, actual: f64, expected: &Value| {
        assert!(
            (actual - expected.as_f64().unwrap()).abs() < loss_tolerance,
            "{model} {flags} {step_flags}: {what} {actual}, not {expected}"
        );
    };

    let before = run(&format!("eval --model {model}"));
    assert_loss("before", number(&before, "loss"), &expected["eval_loss"]);
    assert_eq!(before["tokens"], 960);
    assert!((number(&before, "perplexity").ln() - number(&before, "loss")).abs() < 1e-9);

    let schedule = "--steps 5 --lr 3e-3 --warmup 0 --schedule constant --no-shuffle --no-balance";
    let summary = run(&format!("train --model {model} {step_flags} {schedule} --val val.npy --out run"));
    let metrics = sandbox.metrics("run");
    assert_eq!(metrics.len(), 5);
    for (index, line) in metrics.iter().enumerate() {
        assert_eq!((&line["step"], number(line, "lr")), (&(index + 1).into(), 3e-3));
        assert_loss("step", number(line, "loss"), &expected["loss"][index]);
        let ratio = number(line, "grad_norm") / expected["grad_norm"][index].as_f64().unwrap();
        assert!(
            (ratio - 1.0).abs() < norm_tolerance,
            "{model} {flags} {step_flags}: the norm is off by a factor of {ratio}"
        );
    }
    assert_loss("validation", number(&summary, "val_loss"), &expected["eval_loss_after"]);
    assert_loss("after", number(&run("eval --model run/model"), "loss"), &expected["eval_loss_after"]);
    sandbox.read("run/model/model.safetensors")
}

#[test]
fn fp32_matches() {
    for ((model, _), backend) in MODELS.into_iter().flat_map(|model| backends().map(|backend| (model, backend))) {
        for flags in ["--recipe fp32", "--recipe fp32 --no-fuse", "--recipe fp32 --plain"] {
            assert_matches(model, backend, flags, "--batch 4", EXACT);
        }
    }
}

#[test]
fn llamas_neighbours_match() {
    for (model, rounded) in [("mistral", ROUNDED), ("qwen2", ROUNDED), ("qwen3", ROUNDED), ("qwen3_moe", REROUTED)] {
        assert_matches(model, "cpu", "--recipe fp32", "--batch 4", EXACT);
        assert_matches(model, "cpu", "--recipe fp32 --plain", "--batch 2 --grad-accum 2", EXACT);
        for recipe in FP8_RECIPES.iter().chain(&["bf16"]) {
            assert_matches(model, "cpu", &format!("--recipe {recipe}"), "--batch 4", rounded);
        }
        assert_matches(model, "cpu", "--recipe tilewise --no-fuse", "--batch 4 --state bf16", rounded);
    }
}

#[test]
fn the_families_with_windows_sinks_and_other_rotations_match() {
    let dense = ["mistral_window", "qwen2_window", "smollm3", "gemma3_text"].map(|model| (model, ROUNDED));
    for (model, rounded) in
        dense.into_iter().chain(["mixtral", "glm4_moe", "gpt_oss", "kimi_k2"].map(|model| (model, REROUTED)))
    {
        assert_matches(model, "cpu", "--recipe fp32", "--batch 4", EXACT);
        assert_matches(model, "cpu", "--recipe fp32 --plain", "--batch 2 --grad-accum 2", EXACT);
        for recipe in ["tilewise", "tensorwise", "mxfp8"] {
            assert_matches(model, "cpu", &format!("--recipe {recipe}"), "--batch 4", rounded);
        }
        assert_matches(model, "cpu", "--recipe tilewise --no-fuse", "--batch 4 --state bf16", rounded);
    }
}

#[test]
fn accumulation_equals_a_larger_batch() {
    for (model, rounded) in MODELS {
        for step in ["--batch 2 --grad-accum 2", "--batch 1 --grad-accum 4"] {
            assert_matches(model, "cpu", "--recipe fp32", step, EXACT);
            assert_matches(model, "cpu", "--recipe delayed", step, rounded);
        }
    }
}

#[test]
fn every_recipe_matches_in_both_flavors_with_the_same_bits_built_in_and_loaded() {
    for recipe in FP8_RECIPES.iter().chain(&["bf16"]) {
        for ((model, rounded), flavor) in MODELS.into_iter().flat_map(|model| [(model, "ocp"), (model, "fnuz")]) {
            let flags = format!("--recipe {recipe} --flavor {flavor} --deterministic");
            let [built_in, loaded] =
                backends().map(|backend| assert_matches(model, backend, &flags, "--batch 4", rounded));
            assert!(built_in == loaded, "{model} {flags}");
        }
    }
}

#[test]
fn every_recipe_matches_unfused_and_with_bf16_state() {
    for recipe in FP8_RECIPES.iter().chain(&["bf16"]) {
        for (model, rounded) in MODELS {
            assert_matches(model, "cpu", &format!("--recipe {recipe} --no-fuse"), "--batch 4", rounded);
            assert_matches(model, "cpu", &format!("--recipe {recipe}"), "--batch 4 --state bf16", rounded);
        }
    }
}

#[test]
fn the_recipe_and_the_flavor_reach_the_arithmetic() {
    let flags = ["bf16", "tensorwise", "delayed", "rowwise", "rowwise_with_gw_hp", "tensorwise --flavor fnuz"];
    let mut results =
        flags.map(|flags| assert_matches("llama", "cpu", &format!("--recipe {flags}"), "--batch 4", ROUNDED));
    results.sort();
    assert!(results.windows(2).all(|pair| pair[0] != pair[1]));
}
