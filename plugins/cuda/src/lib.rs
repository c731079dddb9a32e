//! The CUDA backend as a loadable plugin.

fp8_sdk::export!(fp8_backend_cuda::Cuda, fp8_backend_cuda::Collectives);
