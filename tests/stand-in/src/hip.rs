//! What only HIP has: its description of a card, and its launch.

use std::ffi::c_char;
use std::sync::Once;
use std::{env, slice};

use fp8_emulator::Program;

use crate::{INVALID_VALUE, functions, gpu, multiprocessors, status};

functions! {
    fn hipGetErrorString(_: i32) -> *const c_char { c"the stand-in refused".as_ptr() }
    // No release has this minor version, so what is cached for the stand-in is never taken for a real GPU's.
    fn hipRuntimeGetVersion(version: &mut i32) {
        let [major, patch] = [2, 3].map(|part| gpu(part).parse::<i32>().unwrap());
        *version = major * 10_000_000 + 9_800_000 + patch
    }
    fn hipGetDeviceCount(count: &mut i32) {
        static START: Once = Once::new();
        if let Ok(name) = env::var("STAND_IN_SHOW") {
            START.call_once(|| eprintln!("HIP starts with {name}={}", env::var(&name).unwrap_or_default()));
        }
        *count = 1
    }
    fn hipGetDevicePropertiesR0600(properties: &mut [u8; 1472]) {
        properties.fill(0);
        let architecture = format!("{}:sramecc+:xnack-", gpu(0));
        let [clock, units] = [1000 * gpu(4).parse::<u32>().unwrap(), multiprocessors(2)].map(u32::to_le_bytes);
        for (offset, bytes) in [(0, gpu(1).as_bytes()), (348, &clock), (388, &units), (1160, architecture.as_bytes())] {
            properties[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }
    fn hipSetDevice() {}
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipModuleLaunchKernel(
    program: &Program,
    blocks: u32,
    grid_y: u32,
    grid_z: u32,
    threads: u32,
    block_y: u32,
    block_z: u32,
    _dynamic_shared: u32,
    _stream: u64,
    parameters: usize,
    extra: &[usize; 5],
) -> i32 {
    let &[1, arguments, 2, size, 3] = extra else { return INVALID_VALUE };
    let arguments = unsafe { slice::from_raw_parts(arguments as *const u8, *(size as *const usize)) };
    let fits = blocks > 0 && threads <= 1024 && blocks.checked_mul(threads).is_some();
    if !fits || parameters != 0 || [grid_y, grid_z, block_y, block_z] != [1; 4] {
        return INVALID_VALUE;
    }
    status(unsafe { program.run(blocks, threads, arguments) })
}
