//! The ROCm backend as a loadable plugin.

fp8_sdk::export!(fp8_backend_rocm::Rocm, fp8_backend_rocm::Collectives);
