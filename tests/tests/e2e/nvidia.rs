//! What a user is told when NVIDIA's software is missing or unfit. The driver here is a stand-in with one card.

use std::fs;

use fp8_tests::{Fp8, Sandbox};

const DRIVER: &str = r#"
macro_rules! succeed {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        $(#[unsafe(no_mangle)] extern "C" fn $name($($argument: $type),*) -> i32 { $body; 0 })*
    };
}
succeed! {
    cuInit() {}
    cuDriverGetVersion(version: &mut i32) { *version = VERSION }
    cuDeviceGetCount(count: &mut i32) { *count = 1 }
    cuDeviceGet(device: &mut i32) { *device = 0 }
    cuDeviceGetAttribute(value: &mut i32, which: i32) { *value = if which == 75 { MAJOR } else { 0 } }
    cuDeviceGetName(name: &mut [u8; 5]) { *name = *b"Card\0" }
    cuDevicePrimaryCtxRetain(context: &mut usize) { *context = 1 }
    cuDevicePrimaryCtxRelease_v2() {}
    cuCtxSetCurrent() {}
    nvrtcVersion(major: &mut i32, minor: &mut i32) { (*major, *minor) = (12, 4) }
}"#;

/// Installs the stand-in under each of these names.
fn install(sandbox: &Sandbox, version: u32, major: u32, files: &[&str]) {
    let built =
        sandbox.library("driver", &format!("const VERSION: i32 = {version}; const MAJOR: i32 = {major}; {DRIVER}"));
    for file in files {
        fs::copy(sandbox.path(&built), sandbox.path(file)).unwrap();
    }
}

/// The command, where it finds no Python environment.
fn fp8(sandbox: &Sandbox, line: &str) -> Fp8 {
    let folders = ["LD_LIBRARY_PATH", "PATH", "HOME", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"];
    folders.iter().fold(sandbox.fp8(line), |command, name| command.env(name, sandbox.path("")))
}

#[test]
fn an_old_driver_card_or_library_is_named_with_its_remedy() {
    for (version, major, words) in [
        (12_020, 9, &["driver", "CUDA 12.2", "570"][..]),
        (13_000, 7, &["Card", "sm_70"]),
        (13_000, 9, &["NVRTC is version 12.4", "pip install -U nvidia-cuda-nvrtc"]),
    ] {
        let sandbox = Sandbox::default();
        install(&sandbox, version, major, &["libcuda.so.1", "libnvrtc.so.13"]);
        fp8(&sandbox, "train --backend cuda").is_refused(words);

        let automatic = fp8(&sandbox, "eval --model llama --data tokens.npy").exits(0).stderr;
        assert!(automatic.contains("cpu:0") && automatic.contains(words[0]), "{automatic}");
    }
}

#[test]
fn a_driver_before_580_gets_the_libraries_of_cuda_12() {
    let sandbox = Sandbox::default();
    install(&sandbox, 12_080, 9, &["libcuda.so.1", "libnvrtc.so.12"]);
    let newer = format!("const VERSION: i32 = 0; const MAJOR: i32 = 0; {}", DRIVER.replace("(12, 4)", "(13, 0)"));
    fs::copy(sandbox.path(&sandbox.library("newer", &newer)), sandbox.path("libnvrtc.so.13")).unwrap();
    fp8(&sandbox, "train --backend cuda").is_refused(&["version 12.4", "`pip install -U nvidia-cuda-nvrtc-cu12`"]);
}

#[test]
fn an_older_toolkit_does_not_shadow_the_library_that_was_found() {
    let sandbox = Sandbox::default();
    install(&sandbox, 13_000, 9, &["libcuda.so.1", "libnvrtc.so.13"]);
    let toolkit = format!("const VERSION: i32 = 0; const MAJOR: i32 = 0; {}", DRIVER.replace("(12, 4)", "(11, 8)"));
    fs::copy(sandbox.path(&sandbox.library("toolkit", &toolkit)), sandbox.path("libnvrtc.so")).unwrap();
    fp8(&sandbox, "train --backend cuda").is_refused(&["NVRTC is version 12.4"]);
}

#[test]
#[ignore = "needs a machine without the CUDA toolkit"]
fn a_missing_library_is_named_with_its_package() {
    let sandbox = Sandbox::default();
    install(&sandbox, 13_000, 9, &["libcuda.so.1"]);
    fp8(&sandbox, "train --backend cuda").is_refused(&["NVRTC", "not found", "pip install nvidia-cuda-nvrtc"]);
}
