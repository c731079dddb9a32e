//! The host makes up for backends that lack fusions, recipes or whole ops.

mod common;

use common::{FAITHFUL, Hooks, altered};
use fp8_conformance::{Checker, Outcome, cases};
use fp8_core::abi::{Add, Fill, Gemm, Name, Op, Outputs, SwiGlu, View};
use fp8_core::{DType, Format, ScaleRule, Scaling, Unit};
use fp8_host::{Call, Device, ErrorKind, Tensor};

fn outcomes(refuses: fn(&Op<View>) -> bool, prefix: &str) -> Vec<(String, Outcome)> {
    let checker = Checker::new(&altered(Hooks { refuses, ..FAITHFUL })).unwrap();
    let chosen = cases().into_iter().filter(|case| !case.is_heavy() && case.name().starts_with(prefix));
    chosen.map(|case| (case.name().to_owned(), checker.run(&case))).collect()
}

fn is_fused(op: &Op<View>) -> bool {
    match op {
        Op::Gemm(op) => op.addend.is_some() || op.swiglu.is_set(),
        Op::Quantize(op) => op.outputs.rows.is_some() && op.outputs.transposed.is_some(),
        _ => op.outputs().is_some_and(Outputs::has_images),
    }
}

fn is_mx_gemm(op: &Op<View>) -> bool {
    matches!(op, Op::Gemm(op) if op.a.scales.scaling.rule == ScaleRule::MX_CEIL)
}

#[test]
fn a_backend_of_primitives_passes_every_case() {
    for (name, outcome) in outcomes(|op| is_fused(op) || is_mx_gemm(op), "") {
        let Outcome::Passed { lowered, emulated } = outcome else { panic!("{name}: {outcome}") };
        assert!(lowered || !name.starts_with("swiglu/tilewise") && !name.ends_with("addend"), "{name}");
        assert!(lowered || !name.contains("with_swiglu"), "{name}");
        assert!(emulated == name.contains("mxfp8") || !name.starts_with("gemm/"), "{name}");
    }
}

#[test]
fn a_chip_without_free_scales_is_held_to_a_reference_without_them() {
    let device = altered(Hooks { info: |info| info.architecture = Name::new("gfx950"), ..FAITHFUL });
    assert!(device.info().applies_scales());
    let checker = Checker::new(&device).unwrap();
    for case in cases().iter().filter(|case| !case.is_heavy() && case.name().contains("tilewise")) {
        let outcome = checker.run(case);
        assert!(outcome.is_passed(), "{}: {outcome}", case.name());
    }
}

#[test]
fn a_missing_op_is_unsupported_and_not_passed() {
    let outcomes = outcomes(|op| matches!(op, Op::Rope(_)), "rope/");
    assert!(!outcomes.is_empty());
    assert!(
        outcomes.iter().all(|(_, outcome)| matches!(outcome, Outcome::Unsupported(why) if why.contains("not written")))
    );
}

#[test]
fn the_cpu_runs_what_a_plugin_in_host_memory_lacks() {
    let device = altered(Hooks { refuses: |op| !matches!(op, Op::Fill(_)), ..FAITHFUL });
    let (stream, x, y) =
        (device.stream(), device.tensor(DType::F32, &[3]).unwrap(), device.tensor(DType::F32, &[3]).unwrap());
    stream.run(Fill::new(&x).value(2.0)).unwrap();
    stream.run(Add::new(&x, &x, &y)).unwrap();
    assert_eq!((stream.download_f32(&y).unwrap(), stream.detours().on_cpu), (vec![4.0; 3], 1));

    let error = stream.with_cpu_fallback(false).run(Add::new(&x, &x, &y)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_eq!(error.to_string(), "altered cannot run add: not written yet; in add(a: f32[3], b: f32[3], out: f32[3])");
}

/// The launches of a fused SwiGLU, and of a GEMM of its quantized copy with an addend.
fn launches(device: &Device, fusion: bool) -> Vec<Call> {
    let dry = device.dry_run();
    let stream = dry.stream().with_fusion(fusion).with_cpu_fallback(false);
    let [x, addend, out]: [Tensor; 3] = [64, 4, 4].map(|width| dry.tensor(DType::BF16, &[4, width]).unwrap());
    let quantized =
        dry.quantized(Format::E4M3FN, &[4, 32], Scaling { unit: Unit::BLOCK_1X32, rule: ScaleRule::MX_CEIL }).unwrap();
    stream.run(SwiGlu::new(&x).outputs(Outputs { rows: Some(&quantized), ..Outputs::default() })).unwrap();
    stream.run(Gemm::new(&quantized, &quantized, &out).addend(&addend)).unwrap();
    dry.take_calls()
}

#[test]
fn only_what_is_refused_or_turned_off_is_lowered() {
    let unfused = ["swiglu", "quantize", "gemm", "add"].map(Call::Launch);
    assert_eq!(launches(&altered(FAITHFUL), true), ["swiglu", "gemm"].map(Call::Launch));
    assert_eq!(launches(&altered(FAITHFUL), false), unfused);
    assert_eq!(launches(&altered(Hooks { refuses: is_fused, ..FAITHFUL }), true), unfused);
    let without_mx = altered(Hooks { refuses: is_mx_gemm, ..FAITHFUL });
    assert_eq!(launches(&without_mx, true), ["swiglu", "dequantize", "dequantize", "gemm"].map(Call::Launch));
}
