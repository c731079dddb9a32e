//! The portable kernels pass the conformance cases in the emulator, and compile for real GPUs.

/// A chip, with texts of the kernels' source that are replaced.
macro_rules! chip {
    ($name:ident, $target:expr, $layout:ident $(with $own:expr)? $(, $from:expr => $to:expr)*) => {
        struct $name;
        impl fp8_emulator::Chip for $name {
            const TARGET: fp8_emulator::Target = {
                use fp8_emulator::Target::*;
                $target
            };
            const SCALE_LAYOUT: fp8_core::ScaleLayout = fp8_core::ScaleLayout::$layout;
            $(fn own_kernels() -> Option<fp8_backend_gpu::own::Launcher> {
                Some($own)
            })?
            fn edit(source: String) -> String {
                source$(.replace($from, $to))*
            }
        }
    };
}

mod amd;
mod amd_attention;
mod amd_code;
mod amd_gemm;
mod amd_report;
mod amd_speed;
mod faults;
mod gemm_configs;
mod mfma;
mod nvidia;
mod threads;
mod waiting;

use fp8_backend_gpu::Kernel;
use fp8_conformance::{Checker, Outcome, cases};
use fp8_core::abi::DeviceOptions;
use fp8_emulator::{Chip, Emulator, Target};
use fp8_host::{Backend, Device};

fn open<C: Chip>() -> Device {
    // HIP may bring a newer C++ library than the system's, which NVRTC would load for the whole process if it came first.
    let _ = <fp8_backend_rocm::Rocm as fp8_sdk::Backend>::device_count();
    // SAFETY: the SDK made the table.
    let backend = unsafe { Backend::from_table(&fp8_sdk::table::<Emulator<C>>()) }.unwrap();
    backend.open(0, &DeviceOptions::default()).unwrap()
}

/// The value of one of a variant's constants, or 0.
fn constant(source: &str, name: &str) -> i32 {
    let value = source.split_once(&format!("constexpr int {name} = ")).and_then(|(_, rest)| rest.split(';').next());
    value.and_then(|value| value.parse().ok()).unwrap_or(0)
}

fn describe(kernel: &Kernel, source: &str) -> String {
    let constants: String = source.lines().take_while(|line| !line.starts_with('#')).collect();
    format!("{} with{}", kernel.name(), constants.replace("constexpr int", ""))
}

/// The name and outcome of each case whose name contains one of the words of `filter`.
fn check<C: Chip>(filter: &str, heavy_too: bool) -> impl Iterator<Item = (String, Outcome)> {
    check_those::<C>(move |name| is_named(filter, name), heavy_too)
}

fn check_those<C: Chip>(wanted: impl Fn(&str) -> bool, heavy_too: bool) -> impl Iterator<Item = (String, Outcome)> {
    let checker = Checker::new(&open::<C>()).unwrap();
    let selected = cases().into_iter().filter(move |case| (heavy_too || !case.is_heavy()) && wanted(case.name()));
    selected.map(move |case| (case.name().to_owned(), checker.run(&case)))
}

fn is_named(filter: &str, name: &str) -> bool {
    filter.split(' ').any(|word| name.contains(word))
}

/// Whether a chip takes the case or variant of this name. With `FP8_TEST_SAMPLE` set, the three chips share them out.
fn is_taken_by(target: Target, name: &str) -> bool {
    let share = [Target::Gfx942, Target::Gfx950].iter().position(|&amd| amd == target).unwrap_or(2);
    std::env::var_os("FP8_TEST_SAMPLE").is_none() || name.bytes().map(usize::from).sum::<usize>() % 3 == share
}

/// The light cases, or else any that `FP8_CASES` names.
fn assert_conforms<C: Chip>() {
    assert_outcomes::<C>(|name| is_taken_by(C::TARGET, name));
}

/// The same, but only those of the light cases that `filter` names.
fn assert_passes<C: Chip>(filter: &str) {
    assert_outcomes::<C>(|name| is_named(filter, name));
}

fn assert_outcomes<C: Chip>(by_default: impl Fn(&str) -> bool) {
    let (mut passed, mut faults) = (0, Vec::new());
    let named = std::env::var("FP8_CASES").ok().filter(|named| !named.is_empty());
    let wanted = |name: &str| named.as_ref().map_or_else(|| by_default(name), |filter| is_named(filter, name));
    for (name, outcome) in check_those::<C>(wanted, named.is_some()) {
        let lacks_mx = C::TARGET == Target::Gfx942 && name.contains("mxfp8");
        let lacks_fusion = name.contains("with_swiglu")
            || name.contains("/thin/")
            || name.contains("/quadratic/")
            || name.contains("tail_")
            || (name.contains("rope") || name.contains("thin_backward")) && name.ends_with("x24");
        match outcome {
            Outcome::Passed { lowered, emulated } if lowered == lacks_fusion && (!emulated || lacks_mx) => passed += 1,
            Outcome::Unsupported(reason) if reason.contains("activations in bf16") => {}
            Outcome::Unsupported(_) if name.starts_with("gemm/f16") => {}
            other => faults.push(format!("{name}: {other}")),
        }
    }
    println!("{passed} cases passed as {:?}", C::TARGET);
    assert!(passed > 0 && faults.is_empty(), "{} cases did not pass:\n{}", faults.len(), faults.join("\n"));
}
