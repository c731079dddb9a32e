//! Planning a run's memory.

use fp8_tests::{Sandbox, number, package_file};
use serde_json::Value;

const LLAMA3_8B: &str = "plan --card h100 --model llama3-8b --seq-len 8192 --batch 1 --grad-accum 4";

/// The number of layers that make the value of this name again.
fn recomputed(plan: &Value, name: &str) -> usize {
    let value = plan["values"].as_array().unwrap().iter().find(|value| value["name"] == name);
    value.unwrap_or_else(|| panic!("no {name} in {plan}"))["remade_in"].as_array().unwrap().len()
}

#[test]
fn llama3_8b_fills_an_h100_and_repeats_only_its_cheapest_gemms() {
    let sandbox = Sandbox::default();
    // With SwiGLU's input in FP8, no GEMM is repeated.
    let (in_fp8, exact) = (("swiglu input", 0..=0), ("mlp.gate_proj+up_proj result", 1..=15));
    for (recipe, (swiglu_input, blocks)) in [
        ("tilewise", &in_fp8),
        ("tensorwise", &in_fp8),
        ("rowwise", &in_fp8),
        ("bf16", &exact),
        ("tilewise --fp8-swiglu-input=false --bf16-head", &exact),
        ("tensorwise --fp8-swiglu-input=false --bf16-head", &exact),
        ("rowwise --fp8-swiglu-input=false --bf16-head", &exact),
    ] {
        let plan = sandbox.fp8(&format!("{LLAMA3_8B} --host-memory 0 --recipe {recipe}")).result();
        assert!(plan["state"] == "bf16" && (77.7..=78.0).contains(&number(&plan, "peak_gib")), "{plan}");
        let kinds = ["weights", "gradients", "moments", "cached_weights", "activations", "working"];
        let sum: f64 = kinds.iter().map(|kind| number(&plan, &format!("{kind}_gib"))).sum();
        assert!((sum - number(&plan, "peak_gib")).abs() < 0.01, "{plan}");
        assert!(blocks.contains(&recomputed(&plan, swiglu_input)), "{plan}");
        assert_eq!(
            recomputed(&plan, "attention result") + recomputed(&plan, "self_attn.q_proj+k_proj+v_proj result"),
            0
        );
    }
    let plan = sandbox.fp8(LLAMA3_8B).result();
    let statistics = plan["values"].as_array().unwrap().iter().filter(|value| value["name"] == "rms_norm result");
    assert_eq!(statistics.map(|value| value["kept_in"].as_array().unwrap().len()).sum::<usize>(), 2 * 32);

    let text = sandbox.fp8(&LLAMA3_8B.replace("h100", "mi300x")).exits(0).stdout;
    assert!(text.contains("fp32 state, on mi300x") && text.contains("nothing is recomputed"), "{text}");
}

#[test]
fn a_gpus_default_step_is_large_and_only_its_micro_batches_depend_on_the_card() {
    let shape = |flags: &str| {
        let plan = Sandbox::default().fp8(&format!("plan --model llama3-1b {flags}")).result();
        ["batch", "grad_accum"].map(|key| plan[key].as_u64().unwrap())
    };
    let ([large, few], [small, many]) = (shape("--card h200"), shape("--card h200 --memory 24"));
    assert!(large > small && large * few == 64 && small * many == 64, "{large} x {few}, {small} x {many}");
    assert_eq!(shape("--card h200 --grad-accum 1"), [4, 1]);
    assert_eq!(shape("--backend cpu --layers 1"), [4, 1]);
}

#[test]
fn the_slices_of_deepseek_take_at_most_a_tenth_more_than_pytorch() {
    for (model, batch, peer) in [("deepseek-v3-slice", 2, 52.0), ("deepseek-16b-slice", 4, 62.0)] {
        let line =
            format!("plan --card h100 --model {model} --seq-len 4096 --batch {batch} --grad-accum 4 --state bf16");
        let plan = Sandbox::default().fp8(&line).result();
        assert!(number(&plan, "peak_gib") < 1.1 * peer && plan["recomputed_share"] == 0.0, "{plan}");
    }
}

#[test]
fn a_run_that_cannot_fit_is_refused_with_settings_that_do() {
    let sandbox = Sandbox::default();
    let plan = |flags: &str| sandbox.fp8(&format!("plan --card h100 --model llama3-8b --host-memory 0 {flags}"));
    plan("--state fp32").is_refused(&["119.7 GiB", "h100 has 78.0 GiB free", "--state bf16 fits"]);
    plan("--seq-len 8192 --batch 12").is_refused(&["; --batch 4 --grad-accum 3 fits"]);
    plan("--seq-len 8192 --batch 4 --grad-accum 3").exits(0);
    plan("--seq-len 131072 --batch 1").is_refused(&["; --seq-len 32768 --batch 1 --grad-accum 4 fits"]);
    plan("--seq-len 131072 --global-batch 2").is_refused(&["; --seq-len 32768 --batch 1 --global-batch 8 fits"]);
    plan("--memory 40").is_refused(&["--memory allows 40.0 GiB; --gpus 2 fits"]);
    plan("--memory 0").exits(2);
    assert!(
        plan("--layers 1 --backend cuda:3").exits(0).stderr.contains("--backend, --flavor and --plain are ignored")
    );
    plan("--recipe fp32").is_refused(&["only the CPU"]);
    plan("--memory 0.1").is_refused(&["smaller model"]);
    let large = |flags: &str| sandbox.fp8(&format!("plan --card h100 --model llama3-70b --host-memory 0 {flags}"));
    large("--gpus 4").is_refused(&["; --gpus 16 fits"]);
    large("--gpus 16 --shard-ranks 2 --pipeline-ranks 1").is_refused(&["; --gpus 16 without --shard-ranks fits"]);
    large("--gpus 16").exits(0);
    assert!(sandbox.fp8("plan --card gtx").exits(2).stderr.contains("h100"));
}

#[test]
fn a_run_with_less_memory_has_the_planned_peak_and_the_same_result() {
    let sandbox = Sandbox::default();
    let step = "--model tiny --batch 8 --grad-accum 2 --state bf16 --backend cpu";
    let train = |flags: &str| sandbox.fp8(&format!("train {step} --data tokens.npy --steps 2 {flags}")).result();
    let whole = number(&train("--out whole"), "peak_gib");
    let limit = format!("--memory {}", 0.75 * whole);
    let (tight, plan) = (train(&format!("{limit} --out tight")), sandbox.fp8(&format!("plan {step} {limit}")).result());
    assert!(tight["peak_gib"] == plan["peak_gib"] && number(&plan, "peak_gib") < 0.77 * whole, "{tight} and {plan}");
    assert!(sandbox.files("tight/model") == sandbox.files("whole/model"));
}

#[test]
fn a_run_that_offloads_has_the_planned_peaks_and_resumes_to_the_same_result() {
    let sandbox = Sandbox::default();
    let step = "--model tiny --seq-len 16 --batch 1 --grad-accum 2 --state bf16 --backend cpu";
    let train = |flags: &str| sandbox.fp8(&format!("train {step} --data tokens.npy --steps 4 {flags}"));
    let limit = format!("--memory {}", 0.37 * number(&train("--out whole").result(), "peak_gib"));
    train(&format!("{limit} --out never")).is_refused(&["--memory allows"]);
    train(&format!("{limit} --host-memory 0.001 --out never")).is_refused(&["by offloading", "--host-memory allows"]);
    assert!(!sandbox.path("never").exists());

    let plan = sandbox.fp8(&format!("plan {step} {limit} --host-memory 1")).result();
    assert!(number(&plan, "host_weights_gib") > 0.0 && plan["moments_gib"] == 0.0, "{plan}");
    train(&format!("{limit} --host-memory 1 --out tight --stop-at 2")).exits(0);
    let resumed = sandbox.fp8("train --resume --out tight").result();
    assert!(["peak_gib", "host_peak_gib"].iter().all(|&key| resumed[key] == plan[key]), "{resumed} and {plan}");
    for folder in ["model", "checkpoints/step-00000004/second_moments"] {
        assert!(sandbox.files(&format!("tight/{folder}")) == sandbox.files(&format!("whole/{folder}")), "{folder}");
    }
}

#[test]
fn adapters_that_offload_resume_to_the_same_result() {
    let sandbox = Sandbox::default();
    let data = "--data tokens.npy --seq-len 16 --batch 1 --grad-accum 2 --state bf16 --backend cpu";
    sandbox.fp8(&format!("train --model tiny {data} --steps 1 --out base")).exits(0);
    let train = |flags: &str| sandbox.fp8(&format!("train --model base/model --lora-rank 64 {data} --steps 4 {flags}"));
    let memory = 0.7 * number(&train("--out whole").result(), "peak_gib");
    train(&format!("--memory {memory} --host-memory 1 --out tight --stop-at 2")).exits(0);
    let resumed = sandbox.fp8("train --resume --out tight").result();
    assert!(number(&resumed, "host_peak_gib") > 0.0, "{resumed}");
    assert!(sandbox.files("tight/adapter") == sandbox.files("whole/adapter"));
}

#[test]
fn an_h100_offloads_only_to_fit_or_to_be_faster() {
    let sandbox = Sandbox::default();
    assert_eq!(sandbox.fp8(LLAMA3_8B).result()["host_peak_gib"], 0.0);

    let [offloading, recomputing] =
        ["", " --host-memory 0"].map(|flag| sandbox.fp8(&(LLAMA3_8B.replace("8192", "32768") + flag)).result());
    let speed = |plan: &Value| number(&plan["projection"], "tokens_per_s");
    assert!(speed(&offloading) > 1.1 * speed(&recomputing) && offloading["host_moments_gib"] == 0.0, "{offloading}");

    let qwen = sandbox.fp8("plan --card h100 --seq-len 1024 --batch 8 --grad-accum 4");
    let said = qwen.flag("--model", package_file("../bench/models/qwen2.5-14b.json")).exits(0);
    assert!(
        said.stdout.contains("0.00 GiB    55.02 GiB") && said.stdout.contains("waits for offloaded state"),
        "{}",
        said.stdout
    );
    assert!(said.stderr.contains("of a step; a larger --grad-accum"), "{}", said.stderr);
}
