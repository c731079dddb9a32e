//! Tells the linker where ROCm is, for the `hip-sys` feature.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_HIP_SYS").is_some() {
        println!("cargo::rerun-if-env-changed=ROCM_PATH");
        println!("cargo::rustc-link-search=native={}/lib", env::var("ROCM_PATH").unwrap_or("/opt/rocm".into()));
    }
}
