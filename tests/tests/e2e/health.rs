//! FP8 that harms a layer says so, and a healthy run says nothing.

use fp8_core::Recipe;
use fp8_tests::{Sandbox, json_lines, number};
use safetensors::SafeTensors;
use serde_json::Value;

const TRAIN: &str = "train --data tokens.npy --seq-len 48 --deterministic";

/// Sets the elements of a tensor of the reference model whose row and column `chosen` accepts.
pub fn plant(sandbox: &Sandbox, name: &str, value: f32, chosen: impl Fn(usize, usize) -> bool) {
    plant_in(sandbox, "llama", &format!("model.{name}.weight"), value, chosen);
}

/// The same for any model in the sandbox, by the tensor's whole name.
pub fn plant_in(sandbox: &Sandbox, model: &str, name: &str, value: f32, chosen: impl Fn(usize, usize) -> bool) {
    let path = format!("{model}/model.safetensors");
    let mut file = sandbox.read(&path);
    let (length, header) = SafeTensors::read_metadata(&file).unwrap();
    let info = header.info(name).expect(name);
    let (width, columns) = (info.dtype.bitsize() / 8, info.shape[info.shape.len() - 1]);
    let elements = file[8 + length..][info.data_offsets.0..info.data_offsets.1].chunks_mut(width);
    for (_, element) in elements.enumerate().filter(|(index, _)| chosen(index / columns, index % columns)) {
        // BF16 is the upper half of f32.
        element.copy_from_slice(&value.to_le_bytes()[4 - width..]);
    }
    sandbox.write(&path, file);
}

/// Channel 5 is zero as it enters layer 1, where a norm multiplies it by 1e12. The forward pass sees nothing of that,
/// and in the backward pass that channel of the gradient reaches layer 0 with 1e12 times the size of the rest.
pub fn plant_outlier(sandbox: &Sandbox) {
    plant(sandbox, "embed_tokens", 0.0, |_, column| column == 5);
    plant(sandbox, "layers.0.self_attn.o_proj", 0.0, |row, _| row == 5);
    plant(sandbox, "layers.0.mlp.down_proj", 0.0, |row, _| row == 5);
    plant(sandbox, "layers.1.input_layernorm", 1e12, |_, column| column == 5);
}

fn health(sandbox: &Sandbox, run: &str) -> Vec<Value> {
    json_lines(&String::from_utf8(sandbox.read(&format!("{run}/health.jsonl"))).unwrap())
}

fn warnings(stderr: &str) -> Vec<&str> {
    stderr.lines().filter(|line| line.starts_with("warning: ")).collect()
}

#[test]
fn an_outlier_that_flushes_a_layers_gradients_is_named_with_a_recipe() {
    let sandbox = Sandbox::default();
    plant_outlier(&sandbox);
    let line = format!("{TRAIN} --model llama --recipe tensorwise --steps 3 --lr 0 --health-every 1 --out run");
    let said = sandbox.fp8(&line).exits(0).stderr;
    let warnings = warnings(&said);
    let expected =
        "step 1: tensorwise harms the gradient of model.layers.0.mlp.down_proj: 98.4% of its values are flushed";
    assert!(warnings[0].contains(expected) && warnings[0].contains("--recipe tilewise"), "{said}");
    assert!(warnings.iter().all(|line| line.contains("step 1: ") && !line.contains("layers.1")), "{said}");
    assert!(sandbox.metrics("run").iter().all(|line| line["skipped"] == false), "no error would have told");
}

#[test]
fn a_healthy_run_gives_no_warning_and_the_same_bits_as_one_that_is_not_measured() {
    let sandbox = Sandbox::default();
    for (model, operands) in [("llama", 24), ("deepseek", 42)] {
        for recipe in Recipe::ALL {
            let [measured, blind] = [2, 0].map(|every| {
                let run = format!("{model}-{recipe}-{every}");
                let flags = format!("--model {model} --recipe {recipe} --steps 4 --lr 1e-3 --health-every {every}");
                let output = sandbox.fp8(&format!("{TRAIN} {flags} --out {run} --json")).exits(0);
                let summary = json_lines(&output.stdout).pop().unwrap();
                assert!(warnings(&output.stderr).is_empty(), "{}", output.stderr);
                assert_eq!(summary["peak_gib"], summary["predicted_peak_gib"]);
                run
            });
            assert!(
                sandbox.files(&format!("{measured}/model")) == sandbox.files(&format!("{blind}/model")),
                "{measured}"
            );
            let lines = health(&sandbox, &measured);
            assert!(lines.iter().map(|line| &line["step"]).eq(&[1, 2, 4]) && health(&sandbox, &blind).is_empty());
            assert_eq!(lines[0]["operands"].as_array().unwrap().len(), operands);
            for reading in lines[0]["operands"].as_array().unwrap() {
                assert!(
                    number(reading, "amax") > 0.0 && reading.get("snr_db").is_some() == recipe.is_fp8(),
                    "{reading}"
                );
                // Rounding to three bits of mantissa leaves 31.5 dB, and to two 25.5.
                let is_e5m2 =
                    matches!(recipe, Recipe::Tensorwise | Recipe::Delayed) && reading["operand"] == "gradient";
                let expected = if is_e5m2 { 25.5 } else { 31.5 };
                assert!(!recipe.is_fp8() || (number(reading, "snr_db") - expected).abs() < 2.5, "{recipe}: {reading}");
            }
        }
    }
    let experts = "model.layers.1.mlp.experts.gate_proj+up_proj";
    assert!(
        health(&sandbox, "deepseek-tilewise-2")[0]["operands"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["layer"] == experts)
    );
}

#[test]
fn a_history_that_lags_behind_is_seen_to_saturate() {
    let sandbox = Sandbox::default();
    let line = format!("{TRAIN} --model llama/config.json --recipe delayed --steps 2 --lr 1 --health-every 1");
    let said = sandbox.fp8(&line).exits(0).stderr;
    assert!(warnings(&said)[0].contains("step 2: delayed harms") && said.contains("are saturated"), "{said}");
}

#[test]
fn a_step_that_is_not_finite_names_the_first_layer_and_changes_nothing() {
    for (tensor, recipe, origin) in [
        ("layers.1.mlp.up_proj", "tilewise", "the weight of model.layers.1.mlp.gate_proj+up_proj"),
        ("layers.0.post_attention_layernorm", "bf16", "the input of model.layers.0.mlp.gate_proj+up_proj"),
        ("norm", "delayed", "the gradient of model.layers.1.mlp.down_proj"),
    ] {
        let sandbox = Sandbox::default();
        plant(&sandbox, tensor, f32::NAN, |row, column| (row, column) == (0, 7));
        let line = format!("{TRAIN} --model llama --recipe {recipe} --steps 20 --resume --out run");
        // The first step is measured in any case, and the second only because it failed.
        let said = sandbox.fp8(&format!("{line} --stop-at 2")).exits(0).stderr;
        let expected = [1, 2]
            .map(|step| format!("warning: step {step} was skipped: its gradient was not finite, first in {origin}"));
        assert_eq!(warnings(&said), expected);
        sandbox.fp8(&format!("{line} --stop-at 3")).exits(0);
        for state in ["model", "first_moments", "second_moments"] {
            let [before, after] =
                [2, 3].map(|step| sandbox.files(&format!("run/checkpoints/step-0000000{step}/{state}")));
            assert!(before == after);
        }
        sandbox.fp8(&line).fails(1, &["every step from 4 to 13", origin]);
    }
}
