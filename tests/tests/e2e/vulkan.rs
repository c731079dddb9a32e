//! The Vulkan backend on Mesa's software device, under the validation layers.

use std::env::consts::ARCH;

use fp8_tests::{Fp8, Sandbox, json_lines, library, number};

use crate::reference::{MODELS, assert_matches_with};

/// The layers write their complaints to standard output, where they spoil the JSON.
fn on_mesa(command: Fp8) -> Fp8 {
    command
        .env("VK_ICD_FILENAMES", format!("/usr/share/vulkan/icd.d/lvp_icd.{ARCH}.json"))
        .env("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
        .env("VK_LAYER_ENABLES", "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT")
}

#[test]
fn a_missing_driver_is_named_with_its_remedy() {
    Sandbox::default().fp8("train --backend vulkan").is_refused(&["not found", "install your GPU's Vulkan driver"]);
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers and the validation layers"]
fn every_case_passes_and_the_layers_are_silent() {
    let sandbox = Sandbox::default();
    let loader = on_mesa(sandbox.fp8("devices")).env("VK_LOADER_DEBUG", "layer").exits(0).stderr;
    assert!(loader.contains("Inserted device layer") && loader.contains("VK_LAYER_KHRONOS_validation"), "{loader}");

    let fnuz = "--flavor fnuz faults quantize/delayed quantize/mxfp8 dequantize gemm/tensorwise inspect";
    for (backend, cases) in [("vulkan".as_ref(), ""), (library("fp8_plugin_vulkan"), fnuz)] {
        let command = on_mesa(sandbox.fp8(&format!("check --quick --json {cases}"))).flag("--backend", backend);
        let mut lines = json_lines(&command.exits(0).stdout);
        let all = lines.pop().unwrap();
        assert!(number(&all, "passed") > 100.0 && all["emulated"] == 0, "{all}");
        // It has no collectives, and only expert parallelism needs the first three. Muon does without F16.
        for line in lines.iter().filter(|line| line["outcome"] == "unsupported") {
            let case = line["case"].as_str().unwrap();
            assert!(
                ["gather/", "assign/destinations/", "/partial", "gemm/f16", "_to_f16"]
                    .iter()
                    .any(|part| case.contains(part)),
                "{line}"
            );
        }
    }
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers and the validation layers"]
fn both_models_train_with_the_reference_losses() {
    for ((model, tolerances), flags) in MODELS.into_iter().zip(["--recipe delayed --flavor fnuz", "--recipe tilewise"])
    {
        assert_matches_with(on_mesa, model, "vulkan", flags, "--batch 4", tolerances);
    }
}

/// Without F16, Newton-Schulz goes step by step in BF16, as on every GPU but Hopper.
#[test]
#[ignore = "needs Mesa's Vulkan drivers and the validation layers"]
fn muon_trains_adapters_as_on_the_cpu() {
    let sandbox = Sandbox::default();
    let line = "train --model llama --data tokens.npy --seq-len 48 --batch 1 --steps 2 --lr 1e-2 --warmup 0 \
        --recipe bf16 --optimizer muon --lora-rank 4 --lora-targets v_proj --health-every 0";
    let [expected, found] = ["cpu", "vulkan"].map(|backend| {
        on_mesa(sandbox.fp8(&format!("{line} --backend {backend} --out {backend}"))).exits(0);
        let eval = format!("eval --model llama --adapter {backend} --data tokens.npy --seq-len 48 --recipe fp32");
        number(&sandbox.fp8(&eval).result(), "loss")
    });
    let before =
        number(&sandbox.fp8("eval --model llama --data tokens.npy --seq-len 48 --recipe fp32").result(), "loss");
    assert!((found - expected).abs() < 0.1 * (before - expected).abs(), "from {before} to {found}, not {expected}");
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers and the validation layers"]
fn auto_prefers_the_cpu_and_the_devices_limits_hold() {
    let sandbox = Sandbox::default();
    let said = on_mesa(sandbox.fp8("eval --model llama --data tokens.npy")).exits(0).stderr;
    assert!(said.contains("passed over vulkan: llvmpipe") && said.contains("using cpu:0"), "{said}");

    // A shader of this device reaches 128 MiB.
    sandbox.write(
        "wide.json",
        r#"{"model_type": "llama", "hidden_size": 64, "intermediate_size": 64,
        "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 600000}"#,
    );
    on_mesa(sandbox.fp8("bench train --model wide.json --seq-len 8 --backend vulkan")).is_refused(&["spans 147 MiB"]);
    let long = |tokens| on_mesa(sandbox.fp8(&format!("bench train --model llama --seq-len {tokens} --backend vulkan")));
    long(20_000).is_refused(&["attention(", "cuts a shader's loops short", "shorter sequences"]);
    let said = long(6_000).exits(2).stderr;
    assert!(said.contains("loops short after 65535 turns, and this attention_backward"), "{said}");
    let line = "bench train --model llama --seq-len 8 --steps 1 --untimed 0 --profile --backend vulkan";
    assert!(number(&on_mesa(sandbox.fp8(line)).result(), "tokens_per_s") > 0.0);
}
