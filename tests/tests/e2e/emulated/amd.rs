//! The ROCm plugin, on a stand-in for the HIP runtime that runs its kernels in the emulator.

use std::os::unix::fs::symlink;
use std::{env, fs};

use fp8_tests::{Sandbox, library, package_file};

use super::{on, passes_the_check, trains_as_the_cpu_does};

#[test]
fn each_card_has_its_format_and_its_dense_peaks() {
    for (gpu, words) in [
        ("gfx942,AMD Instinct MI300X", ["fnuz", "1307", "2615"]),
        ("gfx942,AMD Instinct MI325X", ["fnuz", "1307", "2615"]),
        ("gfx950,AMD Instinct MI350X", ["ocp", "2307", "4614"]),
        ("gfx950,AMD Instinct MI355X", ["ocp", "2517", "5033"]),
    ] {
        let listed = on(&Sandbox::default(), gpu, "devices").exits(0).stdout;
        assert!(words.iter().all(|word| listed.contains(word)), "{listed}");
    }
}

#[test]
fn other_cards_and_flavors_are_refused_with_the_reason() {
    let refused =
        |gpu, flags, words: &[&str]| on(&Sandbox::default(), gpu, &format!("train {flags}")).is_refused(words);
    refused("gfx90a,AMD Instinct MI250X", "", &["MI250X", "no FP8 matrix units"]);
    refused("gfx1201", "", &["gfx1201", "not known", "gfx942"]);
    refused("gfx950,AMD Instinct MI355X,6", "", &["ROCm 7.0 or later"]);
    refused("gfx942", "--flavor ocp", &["computes in fnuz"]);
}

#[test]
#[ignore = "needs the HIP runtime in FP8_TEST_ROCM, and no AMD GPU"]
fn the_real_runtime_finds_no_device() {
    let rocm = env::var_os("FP8_TEST_ROCM").expect("set FP8_TEST_ROCM");
    Sandbox::default().fp8("train --backend rocm").env("ROCM_PATH", rocm).is_refused(&["finds no device", "rocminfo"]);
}

fn passes_the_check_and_trains_as_the_cpu_does(gpu: &str, flavor: &str, recipes: &[&str]) {
    let sandbox = Sandbox::default();
    passes_the_check(on(&sandbox, gpu, "check --quick --json"));
    // The tolerances are those of the reference models.
    for (model, loss, norm) in [("llama", 0.06, 0.05), ("deepseek", 0.15, 0.15)] {
        for recipe in recipes {
            trains_as_the_cpu_does(&sandbox, [gpu, flavor], model, recipe, [loss, norm]);
        }
    }
}

#[test]
#[ignore = "needs Clang"]
fn an_emulated_card_trains_qwen_as_the_cpu_does() {
    let sandbox = Sandbox::default();
    sandbox.write("tokens.npy", fs::read(package_file("fixtures/qwen2/tokens.npy")).unwrap());
    for (model, tolerances) in [("qwen2", [0.06, 0.05]), ("qwen3_moe", [0.15, 0.15])] {
        sandbox.add_model(model);
        trains_as_the_cpu_does(&sandbox, ["gfx942", "fnuz"], model, "tilewise", tolerances);
    }
}

#[test]
#[ignore = "needs Clang"]
fn an_emulated_mi300_passes_the_check_and_trains_as_the_cpu_does() {
    passes_the_check_and_trains_as_the_cpu_does("gfx942", "fnuz", &["tilewise", "tensorwise"]);
}

#[test]
#[ignore = "needs Clang"]
fn an_emulated_mi350_passes_the_check_and_trains_as_the_cpu_does() {
    passes_the_check_and_trains_as_the_cpu_does("gfx950", "ocp", &["tilewise", "mxfp8"]);
}

#[test]
#[ignore = "needs Clang"]
fn what_fails_its_self_check_is_not_used() {
    let faulty = |fault: &str, case: &str, status| {
        let sandbox = Sandbox::default();
        if fault.is_empty() {
            symlink(library("fp8_stand_in"), sandbox.path("libhipblaslt.so.1")).unwrap();
        }
        let command =
            on(&sandbox, "gfx942", &format!("check --verbose {case}")).env("FP8_CACHE", sandbox.path("cache"));
        let output = command.env("STAND_IN_FAULT", fault).exits(status);
        assert!(output.stderr.contains("failed its self-check"), "{}", output.stderr);
        output.stdout + &output.stderr
    };
    // A wrong FP8 GEMM runs in BF16, wrong attention without matrix instructions, and a wrong library not at all.
    assert!(faulty("32_fp8_fp8(x, y=>32_fp8_fp8(y, x", "gemm/tilewise/whole_tiles", 0).contains("emulated"));
    let swapped = "four(b[0]), four(a[0])=>four(a[0]), four(b[0])";
    assert!(faulty(swapped, "attention_backward/bf16/2x48", 0).contains("attention_backward by MFMA"));
    let library = faulty("", "gemm/bf16/only_a_transposed", 0);
    assert!(library.contains("by hipBLASLt") && library.contains("and hipBLASLt 109900"), "{library}");
    // Nothing is left to take a BF16 GEMM.
    assert!(faulty(swapped, "gemm/bf16/only_a_transposed", 1).contains("unsupported"));
}

#[test]
#[ignore = "needs Clang"]
fn a_self_check_holds_until_hip_is_patched() {
    let sandbox = Sandbox::default();
    let has_failed = |patch: u32, fault: &str| {
        let command = on(&sandbox, &format!("gfx942,A card,7,{patch}"), "check gemm/tilewise/whole_tiles");
        let output = command.env("FP8_CACHE", sandbox.path("cache")).env("STAND_IN_FAULT", fault).exits(0);
        output.stderr.contains("failed its self-check")
    };
    assert!(has_failed(1, "32_fp8_fp8(x, y=>32_fp8_fp8(y, x") && has_failed(1, ""));
    assert!(!has_failed(2, ""));
}
