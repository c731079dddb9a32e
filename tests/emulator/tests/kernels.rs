//! The portable kernels pass the conformance cases in the emulator, and compile for real GPUs.

use fp8_backend_cpu as _;
use fp8_backend_gpu::Platform;
use fp8_conformance::{Checker, Outcome, cases};
use fp8_core::abi::DeviceOptions;
use fp8_core::{Flavor, ScaleLayout};
use fp8_emulator::{Chip, Emulator, clang, loaded_kernels};
use fp8_host::Backend;

/// A chip, with a text of the kernels' source that is replaced to plant a fault.
macro_rules! chip {
    ($name:ident, $lanes:literal, $flavor:ident, $layout:ident $(, $from:literal => $to:literal)?) => {
        struct $name;
        impl Chip for $name {
            const LANES: u32 = $lanes;
            const FLAVOR: Flavor = Flavor::$flavor;
            const SCALE_LAYOUT: ScaleLayout = ScaleLayout::$layout;
            $(fn edit(source: String) -> String {
                source.replace($from, $to)
            })?
        }
    };
}

chip!(Hopper, 32, OCP, ALIGNED);
chip!(Mi300, 64, FNUZ, DENSE);

/// The name and outcome of each light case whose name contains one of the words of `filter`.
fn check<C: Chip>(filter: &str) -> impl Iterator<Item = (String, Outcome)> {
    // SAFETY: the SDK made the table.
    let backend = unsafe { Backend::from_table(&fp8_sdk::table::<Emulator<C>>()) }.unwrap();
    let checker = Checker::new(&backend.open(0, &DeviceOptions::default()).unwrap()).unwrap();
    let selected = cases().into_iter().filter(move |case| !case.is_heavy() && filter.split(' ').any(|word| case.name().contains(word)));
    selected.map(move |case| (case.name().to_owned(), checker.run(&case)))
}

/// `FP8_CASES` narrows the cases down, for work on one kernel.
fn assert_conforms<C: Chip>() {
    let (mut passed, mut faults) = (0, Vec::new());
    for (name, outcome) in check::<C>(&std::env::var("FP8_CASES").unwrap_or_default()) {
        match outcome {
            Outcome::Passed { lowered: false, emulated: false } => passed += 1,
            Outcome::Unsupported(reason) if reason.contains("activations in bf16") => {}
            other => faults.push(format!("{name}: {other}")),
        }
    }
    println!("{passed} cases passed at {} lanes", C::LANES);
    assert!(passed > 0 && faults.is_empty(), "{} cases did not pass:\n{}", faults.len(), faults.join("\n"));
}

#[test]
#[ignore = "needs Clang and NVRTC"]
fn pass_at_32_lanes_and_compile_for_sm_90a() {
    assert_conforms::<Hopper>();
    for kernel in loaded_kernels::<Hopper>() {
        fp8_backend_cuda::compile(&kernel.source(Platform::Nvidia), "sm_90a").unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
#[ignore = "needs Clang"]
fn pass_at_64_lanes_and_compile_for_gfx942() {
    const OPTIONS: &str = "-x hip --offload-arch=gfx942 --offload-device-only --no-gpu-bundle-output -nogpulib -nogpuinc \
        -std=c++17 -O3 -ffp-contract=off -mcode-object-version=5";
    assert_conforms::<Mi300>();
    for kernel in loaded_kernels::<Mi300>() {
        clang(&kernel.source(Platform::Amd), OPTIONS).unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
#[ignore = "needs Clang"]
fn planted_faults_are_caught() {
    chip!(NoBarrier, 32, OCP, ALIGNED, "barrier();\n      write_images" => "write_images");
    chip!(NarrowSum, 64, FNUZ, DENSE, "int mask = LANES / 2" => "int mask = 16");
    chip!(WrongLargest, 64, FNUZ, DENSE, "FNUZ ? 240 : 448" => "448");
    let caught = |outcomes: &mut dyn Iterator<Item = (String, Outcome)>| {
        outcomes.take(12).any(|(_, outcome)| outcome.is_failed())
    };
    assert!(caught(&mut check::<NoBarrier>("quantize/tilewise")), "a dropped barrier");
    assert!(caught(&mut check::<NarrowSum>("sum_squares")), "a reduction over 32 of 64 lanes");
    assert!(caught(&mut check::<WrongLargest>("quantize/tensorwise")), "448 as the largest FNUZ value");
}
