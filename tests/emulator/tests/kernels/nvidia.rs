//! NVIDIA's chips, of 32 lanes.

use fp8_backend_gpu::{Chooser, Kernel, Platform};
use fp8_core::abi::{Buffer, DeviceOptions, Gemm, Op, Status, View};
use fp8_core::{DType, ScaleLayout, ScaleRule, Scaling, Unit};
use fp8_emulator::{Chip, Emulator, loaded_kernels};
use fp8_sdk::{Backend, Error};
use rayon::prelude::*;

use crate::constant;

chip!(Sm120, Sm(120), TILED);
// Its scales are fetched from other lanes.
chip!(WithoutMxUnits, Sm(100), TILED);
chip!(WithF32Scales, Sm(90), ALIGNED);

const TARGETS: [&str; 4] = ["sm_120a", "sm_100a", "sm_90a", "sm_89"];
/// The most that Ada and sm_120 give a block.
const SHARED_BYTES: u32 = 99 << 10;

/// A few registers spill where the kernels fill them all: in attention for wide heads, in a GEMM whose FP8 the chip
/// first widens or scales itself, and in a producer without vector loads.
fn may_spill(kernel: &Kernel, source: &str, target: &str) -> u32 {
    match kernel.name() {
        "gemm" if target == "sm_120a" || constant(source, "A") <= 4 => 0,
        "gemm" | "flash_attention" => 320,
        _ if constant(source, "VECTORS") == 0 => 160,
        _ => 64,
    }
}

pub fn faults(kernel: &Kernel, target: &str) -> Vec<String> {
    let mut source = kernel.source(Platform::Nvidia) + &format!("static_assert(sizeof(Shared) <= {SHARED_BYTES});");
    if !TARGETS[..2].contains(&target) {
        source = source.replace("_TILED = 1;", "_TILED = 0;");
    }
    let built = fp8_backend_cuda::inspect(&source, target).unwrap_or_else(|error| panic!("{error}"));
    let is_tiled = ["A_TILED", "B_TILED"].iter().all(|name| constant(&source, name) == 1);
    let instruction = match kernel.name() {
        "gemm" if is_tiled && target == "sm_120a" => "m16n8k32.row.col.kind::mxf8f6f4.block_scale",
        "gemm" if constant(&source, "A") > 4 => "m16n8k32.row.col.f32.e",
        "gemm" | "flash_attention" => "m16n8k16.row.col.f32.bf16",
        _ => "",
    };
    let missing = (!built.ptx.contains(instruction)).then(|| format!("no {instruction}"));
    let spills = built.spilled_bytes > may_spill(kernel, &source, target);
    let faults = missing.into_iter().chain(spills.then(|| format!("{} bytes spilled", built.spilled_bytes)));
    faults.map(|fault| format!("{fault} for {target} in {}", crate::describe(kernel, &source))).collect()
}

#[test]
#[ignore = "needs Clang and NVRTC"]
fn pass_at_32_lanes_and_compile_for_each_generation() {
    crate::assert_conforms::<Sm120>();
    let mut kernels = loaded_kernels::<Sm120>();
    let kind = |kernel: &Kernel| {
        let source = kernel.source(Platform::Nvidia);
        (kernel.name(), ["A", "A_RULE", "GROUPING"].map(|name| constant(&source, name)))
    };
    kernels.sort_by_cached_key(kind);
    // The targets take turns at the variants. Each gets every kernel, and every kind of GEMM, at least once.
    let mut builds = Vec::new();
    for variants in kernels.chunk_by(|a, b| kind(a) == kind(b)) {
        for turn in 0..variants.len().max(TARGETS.len()) {
            let (kernel, target) = (&variants[turn % variants.len()], TARGETS[turn % TARGETS.len()]);
            let needs_blackwell = kind(kernel).1[1] >= ScaleRule::MX_CEIL.0 as i32;
            builds.push((kernel, if needs_blackwell { TARGETS[turn % 2] } else { target }));
        }
    }
    let name =
        |kernel: &Kernel, target| format!("{target} {}", crate::describe(kernel, &kernel.source(Platform::Nvidia)));
    builds.retain(|&(kernel, target)| crate::is_taken_by(Sm120::TARGET, &name(kernel, target)));
    let all: Vec<_> = builds.into_par_iter().flat_map(|(kernel, target)| faults(kernel, target)).collect();
    assert!(all.is_empty(), "{}", all.join("\n"));
}

#[test]
#[ignore = "needs Clang"]
fn tiled_scales_are_applied_without_mx_units() {
    let outcomes = crate::check::<WithoutMxUnits>("gemm/mxfp8 gemm/tilewise/whole_tiles", false);
    let outcomes: Vec<_> = outcomes.collect();
    assert!(outcomes.len() > 1);
    for (name, outcome) in outcomes {
        // The portable GEMM has no epilogue.
        let expected = if name.contains("with_swiglu") { "passed (lowered)" } else { "passed" };
        assert_eq!(outcome.to_string(), expected, "{name}");
    }
}

#[test]
#[ignore = "needs Clang and NVRTC"]
fn swiglu_quantizes_its_input_itself_where_scales_are_f32() {
    let mut outcomes = crate::check::<WithF32Scales>("swiglu/with_image", false);
    assert_eq!(outcomes.find(|(_, outcome)| outcome.to_string() != "passed").map(|(name, _)| name), None);
    let mut fused = loaded_kernels::<WithF32Scales>();
    fused.retain(|kernel| constant(&kernel.source(Platform::Nvidia), "INPUT_COPY") != 0);
    let all: Vec<_> = fused.iter().flat_map(|kernel| faults(kernel, "sm_90a")).collect();
    assert!(fused.len() > 1 && all.is_empty(), "{}", all.join("\n"));
}

#[test]
#[ignore = "needs Clang"]
fn a_candidate_that_is_wrong_or_fails_gives_way_to_the_next() {
    let device = Emulator::<Sm120>::open(0, &DeviceOptions::default()).unwrap();
    let mut operand = View::packed(Buffer(0), 0, DType::E4M3FN, &[256, 256]);
    operand.scales.scaling = Scaling { unit: Unit::BLOCK_1X32, rule: ScaleRule::MX_CEIL };
    operand.scales.layout = ScaleLayout::TILED;
    let op = Op::from(Gemm::new(operand, operand, View::packed(Buffer(0), 0, DType::BF16, &[256, 256])));
    // A plan is known by its workspace, which is as long as its candidate's name.
    let plans = |candidate: &str, op: &Op<View>| {
        let misread = |mut view: View| {
            view.dtype = if candidate == "misreading" && view.dtype.is_fp8() { DType::E5M2 } else { view.dtype };
            view
        };
        match candidate {
            "refusing" => Err(Error::unsupported("not this")),
            "failing" => Err(Error::failed("broken")),
            _ => Ok(vec![(device.prepare(&op.map(|_, _, view| misread(*view)))?.0, candidate.len() as u64)]),
        }
    };
    let choose = |proven: bool, tiers: &[Vec<&str>]| {
        // SAFETY: the plans are this device's, and the wrong one reads no more than the right one.
        let chosen = unsafe { Chooser::new("a test".into(), proven, false).choose(&device, &op, tiers, plans) };
        chosen.map(|(_, bytes)| bytes as usize).map_err(|error| error.status())
    };
    assert_eq!(choose(false, &[vec!["right", "second"]]), Ok("right".len()));
    assert_eq!(choose(false, &[vec!["refusing", "misreading", "failing"], vec!["right"]]), Ok("right".len()));
    assert_eq!(choose(false, &[vec!["misreading"], vec!["refusing"]]), Err(Status::UNSUPPORTED));
    assert_eq!(choose(false, &[vec!["failing"], vec!["refusing"]]), Err(Status::FAILED));
    assert_eq!(choose(true, &[vec!["failing", "right"]]), Err(Status::FAILED));
}
