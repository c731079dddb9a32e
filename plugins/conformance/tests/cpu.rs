//! Every path of the CPU backend passes every case in both flavors, and as it is written but for RoPE's fusions,
//! a thin term's backward pass and requantizing.

use std::collections::HashSet;

use fp8_backend_cpu::Cpu;
use fp8_conformance::{Checker, Outcome, Rate, benchmarks, cases};
use fp8_core::abi::{DeviceOptions, Fill, OPS, Outputs, SwiGlu};
use fp8_core::{DType, Flavor};
use fp8_host::{Backend, Device};

fn open<B: fp8_sdk::Backend>(flavor: Flavor) -> Device {
    let mut options = DeviceOptions::default();
    options.flavor = flavor;
    // SAFETY: the SDK made the table.
    unsafe { Backend::from_table(&fp8_sdk::table::<B>()) }.unwrap().open(0, &options).unwrap()
}

fn is_lowered(name: &str) -> bool {
    ["norm_rope", "rope_backward", "thin_backward"].iter().any(|op| name.starts_with(op))
        || ["/requantize/", "/quadratic/", "tail_"].iter().any(|form| name.contains(form))
}

fn check(device: &Device, heavy: bool) {
    let checker = Checker::new(device).unwrap();
    let outcomes = cases().into_iter().filter(|case| case.is_heavy() == heavy).map(|case| (checker.run(&case), case));
    let others = outcomes
        .filter(|(outcome, case)| *outcome != Outcome::Passed { lowered: is_lowered(case.name()), emulated: false });
    let report: Vec<String> = others.map(|(outcome, case)| format!("{}: {outcome}", case.name())).collect();
    assert!(report.is_empty(), "{}", report.join("\n"));
}

#[test]
fn the_best_instruction_set_passes_in_ocp() {
    check(&open::<Cpu>(Flavor::OCP), false);
}

#[test]
fn the_best_instruction_set_passes_in_fnuz() {
    check(&open::<Cpu>(Flavor::FNUZ), false);
}

#[test]
fn the_portable_fallback_passes() {
    let device = open::<Cpu<true>>(Flavor::OCP);
    assert_eq!(device.info().architecture.as_str(), "portable");
    check(&device, false);
}

#[test]
#[ignore = "needs 7 GiB of memory"]
fn the_heavy_cases_pass() {
    check(&open::<Cpu>(Flavor::OCP), true);
}

#[test]
fn every_op_has_cases_and_every_case_its_own_name() {
    let cases = cases();
    let names: HashSet<&str> = cases.iter().map(|case| case.name()).collect();
    assert_eq!(names.len(), cases.len());
    for op in OPS {
        assert!(names.iter().any(|name| name.split('/').next() == Some(op.name)), "{} has no case", op.name);
    }
}

#[test]
fn benchmarks_of_every_kind_run() {
    let device = open::<Cpu>(Flavor::OCP);
    let skipped = |name: &str| {
        name.starts_with("gemm/") && !name.ends_with("/out") && !name.ends_with("small_down") || name.contains("wise")
    };
    for benchmark in benchmarks(&device).iter().filter(|benchmark| !skipped(benchmark.name())) {
        let timing = benchmark.run(&device).unwrap();
        let (Rate::Bandwidth(rate) | Rate::Compute(rate)) = timing.rate;
        assert!(
            rate.is_finite() && rate > 0.0 && timing.lowered == is_lowered(benchmark.name()),
            "{benchmark:?}: {timing:?}"
        );
        println!("{:50} {:8.0} us {:>16}", benchmark.name(), timing.seconds * 1e6, timing.rate);
    }
}

#[test]
fn a_broken_table_of_groups_stays_inside_the_views() {
    let device = open::<Cpu>(Flavor::OCP);
    let (stream, [x, all]) = (device.stream(), [16, 8].map(|width| device.tensor(DType::F32, &[384, width]).unwrap()));
    let (x, out) = (x.slice(0, 128..256).unwrap(), all.slice(0, 128..256).unwrap());
    stream.run(Fill::new(&all).value(7.0)).unwrap();
    let groups = device.tensor(DType::I32, &[5, 2]).unwrap();
    stream.upload(&groups, &[-128, 128, 0, i32::MAX, 100, 100, 128, 1, i32::MAX, -1]).unwrap();
    stream.run(SwiGlu::new(&x).groups(&groups).outputs(Outputs::plain(&out))).unwrap();
    let values = stream.download_f32(&all).unwrap();
    assert!(values[..128 * 8].iter().chain(&values[256 * 8..]).all(|&value| value == 7.0));
}
