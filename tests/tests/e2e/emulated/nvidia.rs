//! NVIDIA's own kernels, with their launch code. The stand-in's libraries take no op from them unless a test asks.

use fp8_tests::Sandbox;

use super::{on, passes_the_check, trains_as_the_cpu_does};

#[test]
#[ignore = "needs Clang"]
fn hoppers_gemms_and_attention_pass_the_check() {
    passes_the_check(on(&Sandbox::default(), "sm_90", "check --quick --json gemm/ attention expert"));
}

#[test]
#[ignore = "needs Clang"]
fn heads_of_256_pass_the_check() {
    passes_the_check(on(&Sandbox::default(), "sm_90", "check --json heads_of_256"));
}

#[test]
#[ignore = "needs Clang"]
fn the_gemms_of_sm_100_pass_the_check() {
    let line = "check --quick --json gemm/bf16 gemm/tensorwise gemm/tilewise gemm/mxfp8 gemm/blockwise/with_swiglu";
    passes_the_check(on(&Sandbox::default(), "sm_100", line));
}

/// Each fault leaves one role of the kernel waiting.
#[test]
#[ignore = "needs Clang"]
fn a_missing_arrival_fails_the_self_check_of_sm_100_and_the_next_kernel_takes_over() {
    const WARNING: &str = "warning: gemm by tcgen05 failed its self-check";
    let with_fault = |sandbox: &Sandbox, arrival: &str, case: &str| {
        let command = on(sandbox, "sm_100", &format!("check {case}")).env("FP8_CACHE", sandbox.path("cache"));
        command.env("STAND_IN_FAULT", format!("{arrival}=>"))
    };
    let (sandbox, case) = (Sandbox::default(), "gemm/tilewise/whole_tiles");
    for (arrival, case) in [
        ("commit(s.empty[ring.stage]);", "gemm/bf16/forward/bf16/16x272x576"),
        ("publish_to_pair(), arrive_in_first_block(s.full[ring.stage]);", "gemm/bf16/grouped/forward/uneven"),
        ("if (TILED) release();", case),
    ] {
        let said = with_fault(&sandbox, arrival, case).exits(0).stderr;
        assert!(said.contains(WARNING) && said.contains("it would hang"), "{arrival}: {said}");
    }
    // The verdict is remembered, and a kernel that is turned off is not tried.
    assert!(with_fault(&sandbox, "no such text", case).exits(0).stderr.contains(WARNING));
    let off = with_fault(&sandbox, "if (TILED) release();", case).env("FP8_CUDA_TCGEN05", "0");
    assert!(!off.exits(0).stderr.contains("warning"));
}

#[test]
#[ignore = "needs Clang"]
fn the_pipelined_gemm_passes_the_check_as_ada_and_sm_120() {
    let sandbox = Sandbox::default();
    let check = |gpu, cases: &[&str]| on(&sandbox, gpu, &format!("check --json {}", cases.join(" ")));
    let (by_rows, by_k) = ("gemm/bf16/grouped/forward/uneven", "gemm/bf16/grouped/weight_gradient/uneven/136x160/bf16");
    let scaled = "gemm/tilewise/grouped/forward/uneven";
    let on_ada = [
        by_rows,
        by_k,
        scaled,
        "gemm/bf16/input_gradient/bf16/130x136x160/addend",
        "gemm/bf16/forward/bf16/16x272x576",
        "gemm/blockwise/grouped/weight_gradient/uneven/136x160/f32",
        "gemm/rowwise/forward/bf16/260x16x144",
        "gemm/tensorwise/grouped/input_gradient/uneven",
    ];
    passes_the_check(check("sm_89", &on_ada));
    passes_the_check(check(
        "sm_120",
        &[scaled, "gemm/mxfp8/forward/bf16/16x272x576", "gemm/tensorwise/grouped/weight_gradient/uneven/136x160/f32"],
    ));

    // Only autotuning takes the other configs. The refusal of an unknown one lists them.
    let refusal = check("sm_89", &[by_k]).env("FP8_GEMM_CONFIG", "none").exits(2).stderr;
    let configs: Vec<_> = refusal.split([' ', ',', '\n', ';']).filter(|word| word.contains("_k")).collect();
    assert!(configs.len() > 2, "{refusal}");
    for config in &configs[1..] {
        passes_the_check(check("sm_89", &[by_rows, by_k]).env("FP8_GEMM_CONFIG", config));
    }
}

/// The fault stops the portable backward pass from compiling.
#[test]
#[ignore = "needs Clang"]
fn the_pipelined_attention_passes_the_check_as_ada_and_sm_120() {
    let sandbox = Sandbox::default();
    let check = |gpu, flags, cases: &[&str]| {
        let cases: Vec<_> = cases.iter().map(|case| format!("attention_backward/bf16/{case}")).collect();
        let command = on(&sandbox, gpu, &format!("check {flags} {}", cases.join(" ")));
        command
            .env("STAND_IN_FAULT", "constexpr int OWNED = 128,=>static_assert(PASS == 0); constexpr int OWNED = 128,")
    };
    passes_the_check(check("sm_89", "--json", &["1x100", "1x270", "1x400"]));
    passes_the_check(check("sm_120", "--json", &["3x70"]));
    let said = check("sm_89", "--deterministic", &["3x70"]).exits(0).stderr;
    assert!(said.contains("attention_backward runs on another kernel"), "{said}");
}

/// The fault stops our own kernels from compiling, so the library is what passes.
#[test]
#[ignore = "needs Clang"]
fn cublaslts_grouped_gemm_is_a_candidate_in_its_sound_versions() {
    let sandbox = Sandbox::default();
    let check = |version, recipe, fault| {
        let cases = ["forward/uneven", "input_gradient/uneven", "weight_gradient/uneven/136x160/bf16"];
        let cases = cases.map(|case| format!("gemm/{recipe}/grouped/{case}")).join(" ");
        let command = on(&sandbox, "sm_100", &format!("check {cases}")).env("FP8_CACHE", sandbox.path(version));
        command.env("STAND_IN_CUBLASLT", version).env("FP8_CUDA_TCGEN05", "0").env("STAND_IN_FAULT", fault)
    };
    let no_gemms = "OPERAND(A) a;=>#error";
    for recipe in ["bf16", "tensorwise", "mxfp8"] {
        let said = check("130801", recipe, no_gemms).exits(0).stderr;
        assert!(!said.contains("self-check"), "{said}");
    }
    check("130700", "bf16", no_gemms).exits(1);
    let said = check("130300", "mxfp8", "to[i] = from[i];=>;").exits(0).stderr;
    assert!(said.contains("gemm by grouped cuBLASLt failed its self-check"), "{said}");
}

#[test]
#[ignore = "needs Clang"]
fn hopper_trains_as_the_cpu_does() {
    // The reference models are too narrow for our attention and for SwiGLU in the epilogue.
    let (sandbox, sizes) = (Sandbox::default(), [("head_dim", 64), ("hidden_size", 128), ("intermediate_size", 128)]);
    let mut config = sandbox.json("llama/config.json");
    sizes.into_iter().for_each(|(key, size)| config[key] = size.into());
    sandbox.write("wider.json", config.to_string());
    trains_as_the_cpu_does(&sandbox, ["sm_90", "ocp"], "wider.json", "tilewise --fp8-swiglu-input", [0.06, 0.05]);
}

#[test]
#[ignore = "needs Clang"]
fn hopper_trains_gpt_oss_as_the_cpu_does() {
    let sandbox = Sandbox::default();
    sandbox.add_model("gpt_oss");
    sandbox.add_tokens("gpt_oss");
    trains_as_the_cpu_does(&sandbox, ["sm_90", "ocp"], "gpt_oss", "tilewise --batch 2", [0.15, 0.15]);
}

#[test]
#[ignore = "needs Clang"]
fn hopper_trains_adapters_as_the_cpu_does() {
    trains_as_the_cpu_does(&Sandbox::default(), ["sm_90", "ocp"], "deepseek", "tilewise --lora-rank 8", [0.15, 0.15]);
}

/// They also show that these kernels are the ones that pass above.
#[test]
#[ignore = "needs Clang"]
fn planted_faults_are_caught() {
    let (long, backward) = ("gemm/bf16/forward/bf16/16x272x576", "attention_backward/bf16/2x330");
    let (changed, grouped) = ("changed while a GEMM read it", "gemm/bf16/grouped/weight_gradient/uneven/136x160/bf16");
    let (scaled, failed) = ("gemm/mxfp8/forward/bf16/16x272x576", "warning: gemm by tcgen05 failed");
    let (latent, pipelined) = ("attention_backward/bf16/1x270", "warning: attention_backward by pipelined");
    for (gpu, case, fault, words) in [
        ("sm_90", long, "wgmma_wait<1>()=>wgmma_wait<2>()", changed),
        ("sm_90", long, "bytes = sizeof s.a[0] + sizeof s.b[0]=>bytes = 2 * sizeof s.b[0]", "hangs"),
        ("sm_90", "gemm/bf16/forward/bf16/260x16", "cluster_sync();  // No block=>//", "the other block has ended"),
        ("sm_90", long, "tma_wait_read<0>();\n    __syncwarp();=>__syncwarp();", "changed while a copy read it"),
        ("sm_90", long, "return tma_wait_read<0>()=>return", "ended with work in flight"),
        ("sm_90", long, "(run ^ row % 8)=>run", "are off"),
        ("sm_90", backward, "barrier_wait(s.keys, 0);\n    u32 held=>u32 held", "are off"),
        ("sm_90", "attention/bf16/2x330", "wgmma_wait<0>();\n    pin(scores);=>", "are off"),
        ("sm_90", backward, "barrier_wait(s.read[turn % 2], turn / 2 % 2 ^ 1);=>", changed),
        ("sm_90", "attention/bf16/2x330", "barrier_wait(s.done[side.stage], side.parity ^ 1);=>", "too many arrivals"),
        ("sm_100", scaled, "block << 29=>0", failed),
        ("sm_90", long, "barrier.cluster.arrive;=>", "has not arrived"),
        ("sm_100", grouped, "tcgen05.wait::ld.sync.aligned;=>", "work in flight\nwarning"),
        (
            "sm_100",
            scaled,
            "read(0), read(TILE_N - EDGE);\n    if (TILED) release();=>release(), read(0), read(TILE_N - EDGE);",
            failed,
        ),
        (
            "sm_89",
            long,
            "await_copies<STAGES - 2>(), barrier_across_loops();\n          reading=>barrier_across_loops(), reading",
            "warning: gemm by pipelined",
        ),
        ("sm_89", latent, "if (BUFFERS == 1) barrier();  // All=>//", pipelined),
        ("sm_89", backward, "await_copies<0>(), barrier();  // This turn's=>barrier();  //", "work in flight\nwarning"),
        ("sm_89", backward, "own.rises ? QUERIES=>own.rises ? 0", "are off"),
        ("sm_120", scaled, ">> 8 * number, s.b_bytes=>, s.b_bytes", "warning: gemm by pipelined"),
    ] {
        let sandbox = Sandbox::default();
        let command = on(&sandbox, gpu, &format!("check {case}")).env("STAND_IN_FAULT", fault);
        // A self-check's outcome is kept, and a candidate that fails it gives way to the next, with a warning.
        let status = i32::from(!words.contains("warning"));
        let output = command.env("FP8_CACHE", sandbox.path("cache")).exits(status);
        assert!(
            (output.stdout.clone() + &output.stderr).contains(words),
            "{fault}: {}{}",
            output.stdout,
            output.stderr
        );
    }
}
