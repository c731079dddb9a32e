//! NVIDIA's chips, of 32 lanes.

use fp8_backend_gpu::Platform;
use fp8_emulator::loaded_kernels;

chip!(Hopper, Nvidia, ALIGNED);

#[test]
#[ignore = "needs Clang and NVRTC"]
fn pass_at_32_lanes_and_compile_for_sm_90a() {
    crate::assert_conforms::<Hopper>();
    for kernel in loaded_kernels::<Hopper>() {
        let source = kernel.source(Platform::Nvidia);
        fp8_backend_cuda::compile(&source, "sm_90a").unwrap_or_else(|error| panic!("{error}"));
    }
}
