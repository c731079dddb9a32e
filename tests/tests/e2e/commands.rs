//! `devices`, `check` and `bench`.

use fp8_tests::{Sandbox, backends, json_lines, number};

#[test]
fn devices_lists_the_cpu_and_says_why_there_is_no_gpu() {
    let sandbox = Sandbox::default();
    let lines = json_lines(&sandbox.fp8("devices --json").exits(0).stdout);
    let of = |backend: &str| lines.iter().find(|line| line["backend"] == backend).unwrap();
    assert!(of("cuda")["error"].is_string() && of("cpu")["device"] == "cpu:0" && of("cpu")["native_fp8"] == false);
    let loaded = sandbox.fp8("devices").flag("--backend", backends()[1]).exits(0).stdout;
    assert!(loaded.starts_with("cpu:0") && loaded.lines().count() == 1, "{loaded}");
}

#[test]
fn bench_train_reports_the_median_step_and_its_time_by_op() {
    for backend in backends() {
        let sandbox = Sandbox::default();
        let line =
            "bench train --layers 1 --seq-len 32 --batch 2 --grad-accum 3 --state bf16 --steps 3 --profile --json";
        let mut lines = json_lines(&sandbox.fp8(line).flag("--backend", backend).exits(0).stdout);
        let result = lines.pop().unwrap();
        let mut seconds: Vec<f64> = serde_json::from_value(result["step_seconds"].clone()).unwrap();
        seconds.sort_by(f64::total_cmp);
        assert!(seconds.len() == 3 && (number(&result, "tokens_per_s") * seconds[1] - 192.0).abs() < 1e-6);
        assert!(number(&result, "peak_gib") > 0.0 && result["peak_gib"] == result["predicted_peak_gib"]);

        let sum = |key, op| {
            lines.iter().filter(|line| str::is_empty(op) || line["op"] == op).map(|line| number(line, key)).sum::<f64>()
        };
        // Three GEMMs for each of four linear layers and the head, in each of three micro-batches.
        assert_eq!([sum("launches", "gemm"), sum("launches", "attention"), sum("launches", "adamw")], [45.0, 3.0, 2.0]);
        assert!((sum("share", "") - 1.0).abs() < 1e-9);
    }
}

#[test]
fn check_passes_the_cpu_and_refuses_a_filter_that_matches_nothing() {
    let sandbox = Sandbox::default();
    for (backend, flags) in backends().into_iter().zip(["--plain", "--flavor fnuz"]) {
        let line = format!("check rope/ swiglu/plain --quick --json {flags}");
        let mut lines = json_lines(&sandbox.fp8(&line).flag("--backend", backend).exits(0).stdout);
        let summary = lines.pop().unwrap();
        assert!(summary["passed"] == lines.len() && summary["failed"] == 0, "{summary}");
        let mut ops: Vec<_> =
            lines.iter().map(|line| line["case"].as_str().unwrap().split('/').next().unwrap()).collect();
        ops.dedup();
        assert_eq!(ops, ["norm_rope", "rope", "swiglu"]);
    }
    assert_eq!(sandbox.fp8("check norm_rope/").exits(0).stdout.lines().count(), 2);
    sandbox.fp8("check rope/ rpoe").is_refused(&["`rpoe`"]);
}

#[test]
#[cfg(unix)]
fn check_fails_a_plugin_whose_launches_do_nothing() {
    use fp8_core::abi::Backend;

    let (words, launch) = (size_of::<Backend>() / 8, std::mem::offset_of!(Backend, launch) / 8);
    let source = format!(
        r#"unsafe extern "C" {{
            fn dlopen(path: *const u8, mode: i32) -> usize;
            fn dlsym(library: usize, name: *const u8) -> extern "C" fn() -> &'static [usize; {words}];
        }}
        extern "C" fn idle() -> u32 {{ 0 }}
        #[unsafe(no_mangle)]
        extern "C" fn fp8_backend() -> &'static [usize; {words}] {{
            let mut table = *unsafe {{ dlsym(dlopen(concat!({:?}, "\0").as_ptr(), 2), "fp8_backend\0".as_ptr()) }}();
            table[{launch}] = idle as *const () as usize;
            Box::leak(Box::new(table))
        }}"#,
        backends()[1],
    );
    let sandbox = Sandbox::default();
    let output = sandbox.fp8("check --quick swiglu/").flag("--backend", sandbox.library("idle", &source)).exits(1);
    assert!(output.stdout.contains("  swiglu/") && output.stdout.contains(" 0 passed"), "{}", output.stdout);
    assert!(output.stderr.contains("error: cpu:0 failed"), "{}", output.stderr);
}

#[test]
fn bench_inference_times_what_eval_does_and_saves_the_same_model() {
    let sandbox = Sandbox::default();
    sandbox.write("text.txt", "Some text to evaluate. ".repeat(4));
    let work = "--data text.txt --seq-len 32";
    let timed = sandbox.fp8(&format!("bench inference --model tiny {work} --tokens 3 --out saved")).result();
    let evaluated = sandbox.fp8(&format!("eval --model saved {work}")).result();
    assert_eq!([&timed["loss"], &timed["eval_tokens"]], [&evaluated["loss"], &evaluated["tokens"]]);
    let figures = ["load_seconds", "eval_tokens_per_s", "generate_tokens_per_s", "save_seconds"];
    assert!(timed["generate_tokens"] == 3 && figures.iter().all(|key| number(&timed, key) > 0.0));
    sandbox.fp8(&format!("bench inference --model tiny {work} --out saved")).is_refused(&["never overwritten"]);
}

#[test]
fn bench_kernels_times_the_cases_that_are_asked_for() {
    let result = Sandbox::default().fp8("bench kernels rope").result();
    assert!(number(&result, "seconds") > 0.0 && number(&result, "gb_per_s") > 0.0, "{result}");
}
