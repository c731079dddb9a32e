//! The GPU backends, on a stand-in for their drivers that runs their kernels in the emulator.

mod amd;
mod nvidia;

use std::os::unix::fs::symlink;

use fp8_tests::{Fp8, Sandbox, library, number};

/// `line` on the card that `gpu` describes, as `tests/stand-in` takes it.
fn on(sandbox: &Sandbox, gpu: &str, line: &str) -> Fp8 {
    let (backend, names): (_, &[_]) = match gpu.starts_with("sm_") {
        true => {
            ("cuda".as_ref(), &["libcuda.so", "libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13", "libcudnn.so.9"])
        }
        false => (library("fp8_plugin_rocm"), &["libamdhip64.so.7", "libhiprtc.so.7"]),
    };
    for name in names {
        let _ = symlink(library("fp8_stand_in"), sandbox.path(name));
    }
    sandbox.fp8(line).flag("--backend", backend).env("STAND_IN_GPU", gpu).env("LD_LIBRARY_PATH", sandbox.path(""))
}

/// With `--json`. No candidate kernel may fail its self-check either, which another would hide.
fn passes_the_check(command: Fp8) {
    let checked = command.exits(0);
    assert!(!checked.stderr.contains("warning"), "{}", checked.stderr);
    let unsupported = checked.stdout.lines().filter(|line| line.contains(r#""outcome":"unsupported""#));
    unsupported.for_each(|line| assert!(line.contains("activations in bf16") || line.contains("gemm/f16"), "{line}"));
}

/// `how` is a recipe, and any flags after it.
fn trains_as_the_cpu_does(sandbox: &Sandbox, [gpu, flavor]: [&str; 2], model: &str, how: &str, [loss, norm]: [f64; 2]) {
    let train = format!("train --model {model} --data tokens.npy --seq-len 48 --steps 3 --lr 3e-3 --recipe {how}");
    let [on_cpu, on_gpu] = ["cpu", "gpu"].map(|device| format!("{device}-{model}-{}", how.replace(' ', "")));
    let scales = if gpu == "gfx950" { "--power-of-two-scales" } else { "" };
    sandbox.fp8(&format!("{train} --backend cpu --flavor {flavor} {scales} --out {on_cpu}")).exits(0);
    on(sandbox, gpu, &format!("{train} --out {on_gpu}")).exits(0);
    let (expected, found) = (sandbox.metrics(&on_cpu), sandbox.metrics(&on_gpu));
    assert_eq!(found.len(), 3);
    for (expected, found) in expected.iter().zip(&found) {
        let gap = number(found, "loss") - number(expected, "loss");
        let ratio = number(found, "grad_norm") / number(expected, "grad_norm");
        assert!(gap.abs() < loss && (ratio - 1.0).abs() < norm, "{on_gpu}: {found} against {expected}");
    }
}
