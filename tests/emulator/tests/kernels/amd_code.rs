//! What AMD's compilers make of a kernel, which the emulator cannot see.

use std::cell::RefCell;
use std::process::Command;

use fp8_backend_gpu::{Geometry, Kernel, Plan, Platform, Runtime};
use fp8_core::abi::{Attention, Buffer, Gemm, Op, Outputs, Quantize, Stream, View};
use fp8_core::{DType, Flavor, Quantization, Recipe, ScaleLayout};
use fp8_emulator::{Target, run_clang};
use fp8_sdk::Result;

/// The assembly ends with the same notes that a code object has.
const OPTIONS: &str = "-x hip --offload-device-only -S -nogpulib -nogpuinc -std=c++17 -O3 -ffp-contract=off \
    -mcode-object-version=5";

/// The notes that tell of spills.
pub const SPILLS: [&str; 2] = [".private_segment_fixed_size:", ".vgpr_spill_count:"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compiler {
    Clang22,
    /// ROCm 7 is built on it.
    Clang20,
    /// That of ROCm 6.3, which has no gfx950.
    Hiprtc,
}

impl Compiler {
    pub fn all(target: Target) -> &'static [Self] {
        &[Self::Clang22, Self::Clang20, Self::Hiprtc][..if target == Target::Gfx942 { 3 } else { 2 }]
    }

    /// The instructions, and then the notes.
    pub fn assembly(self, source: &str, target: Target) -> String {
        let target = format!("{target:?}").to_lowercase();
        let options = format!("{OPTIONS} --offload-arch={target}");
        let text = match self {
            Self::Clang22 => fp8_emulator::clang(source, &options),
            Self::Clang20 => run_clang("clang-20", source, &options),
            Self::Hiprtc => fp8_backend_rocm::compile(source, &format!("{target}:sramecc+:xnack-")).map(disassemble),
        };
        String::from_utf8(text.unwrap_or_else(|error| panic!("{self:?}: {error}"))).unwrap()
    }
}

fn disassemble(code: Vec<u8>) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, code).unwrap();
    let run = |tool: &str, options: &[&str]| {
        let output = Command::new(tool).args(options).arg(file.path()).output().expect(tool);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    };
    [run("llvm-objdump-20", &["-d", "--symbolize-operands"]), run("llvm-readelf-20", &["--notes"])].concat()
}

/// The number after `key` in the notes.
fn note(assembly: &str, key: &str) -> usize {
    let (_, rest) = assembly.split_once("amdhsa.kernels:").and_then(|(_, notes)| notes.split_once(key)).expect(key);
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// Whether either scale of a scaled MFMA, which are its last two operands, is not in a vector register.
fn has_scalar_scale(line: &str) -> bool {
    line.contains("v_mfma_scale") && line.split(", ").skip(4).any(|scale| !scale.starts_with('v'))
}

/// Whether a wave may reach the barrier before its block's arrival is counted without a wait for its atomic maximum.
fn meets_with_atomics_in_flight(assembly: &str) -> bool {
    let before_arrival = assembly.split("global_atomic_add").next().unwrap();
    let (before_barrier, _) = before_arrival.rsplit_once("s_barrier").unwrap();
    !before_barrier.rsplit("global_atomic_").next().unwrap().contains("vmcnt(0)")
}

/// What is wrong with a kernel's `assembly`.
pub fn faults(kernel: &Kernel, assembly: &str, target: Target) -> Vec<String> {
    let source = kernel.source(Platform::Amd);
    let constant = |name: &str| crate::constant(&source, name);
    let [bf16, fp8] = match target {
        Target::Gfx942 => ["v_mfma_f32_16x16x16_bf16", "v_mfma_f32_16x16x32_"],
        _ => ["v_mfma_f32_16x16x32_bf16", "_f32_16x16x128_f8f6f4"],
    };
    let mut wanted = match kernel.name() {
        "gemm" | "mfma_gemm" => vec![if constant("A") > 4 { fp8 } else { bf16 }],
        "flash_attention" => vec![bf16],
        "attention_forward" | "attention_backward" => vec!["v_mfma_f32_32x32x"],
        _ => Vec::new(),
    };
    for format in ["ROWS", "TRANSPOSED"].map(constant).into_iter().filter(|&format| format > 4 && constant("PASS") != 1)
    {
        wanted.push(if format % 2 == 1 { "v_cvt_pk_fp8_f32" } else { "v_cvt_pk_bf8_f32" });
    }
    let notes = [
        (SPILLS[0], 0..=0),
        (SPILLS[1], 0..=0),
        (".group_segment_fixed_size:", 0..=target.shared_bytes() as usize),
        (".wavefront_size:", 64..=64),
        (".max_flat_workgroup_size:", kernel.threads() as usize..=kernel.threads() as usize),
        // The one argument. The source itself asserts the place of each of its fields.
        (".offset:", 0..=0),
        (".size:", kernel.argument_bytes()..=kernel.argument_bytes()),
        (".kernarg_segment_size:", kernel.argument_bytes()..=kernel.argument_bytes()),
    ];
    let notes = notes.into_iter().filter(|(key, allowed)| !allowed.contains(&note(assembly, key)));
    let missing = wanted.into_iter().filter(|opcode| !assembly.contains(opcode)).map(|opcode| format!("no {opcode}"));
    let meets = kernel.name() == "quantize" && constant("PASS") == 2;
    let hazards = [
        (assembly.lines().any(has_scalar_scale), "a scalar scale"),
        (assembly.contains("atomic_cmpswap"), "a loop of compare-and-swap"),
        (assembly.contains("buffer_wbl2") || assembly.contains("buffer_inv"), "a flush of L2"),
        (meets && meets_with_atomics_in_flight(assembly), "atomics in flight"),
    ];
    let hazards = hazards.into_iter().filter(|hazard| hazard.0).map(|hazard| hazard.1.to_owned());
    notes.map(|(key, _)| format!("{key} {}", note(assembly, key))).chain(missing).chain(hazards).collect()
}

/// A runtime that only lists what it is to load, with HIP's limit on a grid.
pub struct Listing(Target, RefCell<Vec<Kernel>>);

impl Listing {
    pub fn of<T>(target: Target, prepare: impl FnOnce(&Self) -> Result<T>) -> Result<Vec<Kernel>> {
        let listing = Self(target, RefCell::default());
        prepare(&listing).map(|_| listing.1.take())
    }
}

impl Runtime for Listing {
    type Loaded = ();

    const MAX_THREADS: u64 = fp8_backend_rocm::MAX_THREADS;

    fn geometry(&self) -> Geometry {
        Geometry { multiprocessors: 256, ..self.0.geometry() }
    }

    fn load(&self, kernel: &Kernel) -> Result<()> {
        self.1.borrow_mut().push(kernel.clone());
        Ok(())
    }

    unsafe fn launch(&self, _: Stream, (): &(), _: u32, _: &[u8]) -> Result<()> {
        unreachable!("nothing is launched")
    }
}

pub fn plain(dtype: DType, shape: &[u64]) -> View {
    View::packed(Buffer(0), 0, dtype, shape)
}

pub fn quantized(target: Target, how: Quantization, shape: &[u64]) -> View {
    let mut view =
        plain(how.role.format(if target == Target::Gfx942 { Flavor::FNUZ } else { Flavor::OCP }).dtype(), shape);
    (view.scales.scaling, view.scales.layout) = (how.scaling, ScaleLayout::ALIGNED);
    view
}

#[test]
#[ignore = "needs Clang 20"]
fn faults_that_only_the_compiled_code_has_are_caught() {
    const TARGET: Target = Target::Gfx950;
    let [rowwise, tensorwise] = [Recipe::Rowwise, Recipe::Tensorwise]
        .map(|recipe| quantized(TARGET, recipe.products().forward.unwrap().a, &[512, 512]));
    let values = plain(DType::BF16, &[512, 512]);
    let quantize = Op::from(Quantize::new(values).outputs(Outputs { rows: Some(rowwise), ..Outputs::default() }));
    let gemm = Op::from(Gemm::new(tensorwise, tensorwise, values));
    for (op, from, to, fault) in [
        (gemm, "E5M2, 0, 0, 0, 0)", "E5M2, 0, 127, 0, 127)", "a scalar scale"),
        (
            quantize,
            "__hip_atomic_fetch_max(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)",
            "__atomic_fetch_max(at, value, 0)",
            "a loop of compare-and-swap",
        ),
        (
            quantize,
            "void fence() {}",
            "void fence() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, \"agent\"); }",
            "a flush of L2",
        ),
        (quantize, "    await_atomics();", "", "atomics in flight"),
    ] {
        let kernel = Listing::of(TARGET, |runtime| Plan::new(runtime, &op)).unwrap().pop().unwrap();
        let found = |source: &str| faults(&kernel, &Compiler::Clang20.assembly(source, TARGET), TARGET);
        let source = kernel.source(Platform::Amd);
        assert_eq!([found(&source), found(&source.replace(from, to))], [vec![], vec![fault]]);
    }

    let kernel = Listing::of(TARGET, |runtime| Plan::new(runtime, &gemm)).unwrap().remove(0);
    let cramped = kernel.source(Platform::Amd).replace("((global, ", "((global, amdgpu_num_vgpr(24), ");
    let found = faults(&kernel, &Compiler::Clang20.assembly(&cramped, TARGET), TARGET);
    assert!(SPILLS.iter().all(|key| found.iter().any(|fault| fault.starts_with(key))), "{found:?}");
}

#[test]
fn a_grid_that_hip_would_not_launch_is_refused_as_it_is_prepared() {
    let prepared = |tokens: u64| {
        let heads = plain(DType::BF16, &[1, tokens, 32, 256]);
        let op = Attention::new(heads, heads, heads, heads, plain(DType::F32, &[1, 32, tokens])).into();
        Listing::of(Target::Gfx942, |runtime| Plan::new(runtime, &op)).map_err(|refusal| refusal.to_string())
    };
    assert!(prepared((1 << 20) - 1).is_ok() && prepared(1 << 20).unwrap_err().contains("4294967296 threads"));
}
