//! AMD's chips, of 64 lanes.

use fp8_backend_gpu::{Kernel, Platform};
use fp8_emulator::{Chip, loaded_kernels};

use crate::amd_code::{Compiler, SPILLS, faults};

chip!(Mi300, Gfx942, DENSE);
chip!(Mi350, Gfx950, ALIGNED);

/// The kernels that its emulators have loaded. Clang 22 gets all, and each other compiler every fourth variant of each.
pub fn assert_compiles<C: Chip>() {
    let (mut kernels, mut all) = (loaded_kernels::<C>(), Vec::new());
    kernels.sort_by_key(Kernel::name);
    for &compiler in Compiler::all(C::TARGET) {
        let step = if compiler == Compiler::Clang22 { 1 } else { 4 };
        for kernel in kernels.chunk_by(|a, b| a.name() == b.name()).flat_map(|variants| variants.iter().step_by(step)) {
            let source = kernel.source(Platform::Amd);
            let mut found = faults(kernel, &compiler.assembly(&source, C::TARGET), C::TARGET);
            // Only the hot kernels of training must be free of spills under the older compilers too.
            found.retain(|fault| compiler == Compiler::Clang22 || !SPILLS.iter().any(|key| fault.starts_with(key)));
            all.extend(
                found.iter().map(|fault| format!("{fault} by {compiler:?} in {}", crate::describe(kernel, &source))),
            );
        }
    }
    println!("{} kernels compiled for {:?}", kernels.len(), C::TARGET);
    assert!(all.is_empty(), "{}", all.join("\n"));
}

#[test]
#[ignore = "needs Clang 22 and 20, and hipRTC on the loader's path or in ROCM_PATH"]
fn pass_at_64_lanes_and_compile_for_gfx942() {
    crate::assert_conforms::<Mi300>();
    assert_compiles::<Mi300>();
}

#[test]
#[ignore = "needs Clang 22 and 20"]
fn pass_at_64_lanes_and_compile_for_gfx950() {
    crate::assert_conforms::<Mi350>();
    assert_compiles::<Mi350>();
}
