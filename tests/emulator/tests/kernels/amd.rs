//! AMD's chips, of 64 lanes.

use fp8_backend_gpu::{Kernel, Platform};
use fp8_emulator::{Chip, Target, clang, loaded_kernels};

chip!(Mi300, Gfx942, DENSE);
chip!(Mi350, Gfx950, ALIGNED);

/// The assembly ends with the same notes that a code object has.
const OPTIONS: &str = "-x hip --offload-device-only -S -nogpulib -nogpuinc -std=c++17 -O3 -ffp-contract=off \
    -mcode-object-version=5";

/// The number after `key` in the notes.
fn note(assembly: &str, key: &str) -> usize {
    let (_, rest) = assembly.split_once(".amdgpu_metadata").and_then(|(_, notes)| notes.split_once(key)).expect(key);
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// What is wrong with a kernel as it is compiled for `target`. `instructions` are for BF16 and for FP8 GEMMs.
fn faults(kernel: &Kernel, target: &str, lds_bytes: usize, instructions: [&str; 2]) -> Vec<String> {
    let source = kernel.source(Platform::Amd);
    let assembly =
        clang(&source, &format!("{OPTIONS} --offload-arch={target}")).unwrap_or_else(|error| panic!("{error}"));
    let assembly = String::from_utf8(assembly).unwrap();
    let constant = |name: &str| crate::constant(&source, name);
    let mut wanted = match kernel.name() {
        "gemm" => vec![instructions[usize::from(constant("A") > 4)]],
        "flash_attention" => vec![instructions[0]],
        _ => Vec::new(),
    };
    for format in ["ROWS", "TRANSPOSED"].map(constant).into_iter().filter(|&format| format > 4 && constant("PASS") != 1)
    {
        wanted.push(if format % 2 == 1 { "v_cvt_pk_fp8_f32" } else { "v_cvt_pk_bf8_f32" });
    }
    let notes = [
        (".private_segment_fixed_size:", 0..=0),
        (".vgpr_spill_count:", 0..=0),
        (".group_segment_fixed_size:", 0..=lds_bytes),
        (".wavefront_size:", 64..=64),
        (".max_flat_workgroup_size:", kernel.threads() as usize..=kernel.threads() as usize),
        // The one argument. The source itself asserts the place of each of its fields.
        (".offset:", 0..=0),
        (".size:", kernel.argument_bytes()..=kernel.argument_bytes()),
        (".kernarg_segment_size:", kernel.argument_bytes()..=kernel.argument_bytes()),
    ];
    let notes = notes.into_iter().filter(|(key, allowed)| !allowed.contains(&note(&assembly, key)));
    let missing = wanted.into_iter().filter(|opcode| !assembly.contains(opcode)).map(|opcode| format!("no {opcode}"));
    let faults = notes.map(|(key, _)| format!("{key} {}", note(&assembly, key))).chain(missing);
    faults.map(|fault| format!("{fault} in {}", crate::describe(kernel, &source))).collect()
}

/// The kernels that its emulators have loaded.
pub fn assert_compiles<C: Chip>() {
    let (target, instructions) = match C::TARGET {
        Target::Gfx942 => ("gfx942", ["v_mfma_f32_16x16x16_bf16", "v_mfma_f32_16x16x32_"]),
        _ => ("gfx950", ["v_mfma_f32_16x16x32_bf16", "_f32_16x16x128_f8f6f4"]),
    };
    let (kernels, lds_bytes) = (loaded_kernels::<C>(), C::TARGET.shared_bytes() as usize);
    let faults: Vec<_> = kernels.iter().flat_map(|kernel| faults(kernel, target, lds_bytes, instructions)).collect();
    println!("{} kernels compiled for {target}", kernels.len());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs Clang, and hipRTC on the loader's path or in ROCM_PATH"]
fn pass_at_64_lanes_and_compile_for_gfx942() {
    crate::assert_conforms::<Mi300>();
    assert_compiles::<Mi300>();
    // AMD's own compiler is slower, and gets every fourth variant of each kernel.
    let mut kernels = loaded_kernels::<Mi300>();
    kernels.sort_by_key(Kernel::name);
    for kernel in kernels.chunk_by(|a, b| a.name() == b.name()).flat_map(|variants| variants.iter().step_by(4)) {
        let code = fp8_backend_rocm::compile(&kernel.source(Platform::Amd), "gfx942:sramecc+:xnack-");
        assert!(code.unwrap_or_else(|error| panic!("{error}")).starts_with(b"\x7FELF"));
    }
}

#[test]
#[ignore = "needs Clang"]
fn pass_at_64_lanes_and_compile_for_gfx950() {
    crate::assert_conforms::<Mi350>();
    assert_compiles::<Mi350>();
}
