//! What only NVIDIA's driver has: its description of a card, its tensor maps, and its launch.

use std::ffi::c_char;
use std::slice;

use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::CUtensorMapDataType::{self, *};
use cudarc::driver::sys::{CUlaunchConfig, CUtensorMapInterleave, CUtensorMapSwizzle};
use fp8_core::DType;
use fp8_emulator::{Program, Target, TensorMap};

use crate::{INVALID_VALUE, SUCCESS, functions, gpu, status, target};

functions! {
    fn cuGetErrorString(_: i32, text: &mut *const c_char) { *text = c"the stand-in refused".as_ptr() }
    fn cuInit | cuCtxSetCurrent | cuDevicePrimaryCtxRelease_v2() {}
    fn cuDriverGetVersion(version: &mut i32) { *version = 13_000 }
    fn cuDeviceGetCount(count: &mut i32) { *count = 1 }
    fn cuDeviceGet(device: &mut i32, ordinal: i32) { *device = ordinal }
    fn cuDevicePrimaryCtxRetain(context: &mut u64) { *context = 1 }
    fn cuDeviceGetName(to: *mut u8, room: i32) { to.copy_from(gpu(1).as_ptr(), gpu(1).len().min(room as usize)) }
    fn cuDeviceGetAttribute(value: &mut u32, which: CUdevice_attribute) -> i32 {
        let Target::Sm(number) = target() else { return INVALID_VALUE };
        *value = match which {
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => number / 10,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => number % 10,
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => target().shared_bytes(),
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => crate::multiprocessors(4),
            CU_DEVICE_ATTRIBUTE_INTEGRATED => 0,
            _ => return INVALID_VALUE,
        };
        SUCCESS
    }

    // The one global that the backend reads, and the one attribute that it sets, are the shared memory of a block.
    fn cuModuleGetGlobal_v2(at: &mut *const u32, _: usize, module: &Program) { *at = &module.shared_bytes }
    fn cuMemcpyDtoH_v2(to: *mut u8, from: *const u8, bytes: usize) { to.copy_from(from, bytes) }
    fn cuFuncSetAttribute(_: &Program, _: i32, bytes: u32) -> i32 {
        if bytes <= target().shared_bytes() { SUCCESS } else { INVALID_VALUE }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernelEx(launch: &CUlaunchConfig, program: &Program, parameter: &*const u8) -> i32 {
    let (blocks, threads) = (launch.gridDimX, launch.blockDimX);
    let is_flat = [launch.gridDimY, launch.gridDimZ, launch.blockDimY, launch.blockDimZ] == [1; 4];
    if !is_flat || !(1..1 << 31).contains(&blocks) || threads > 1024 || launch.sharedMemBytes < program.shared_bytes {
        return INVALID_VALUE;
    }
    status(unsafe { program.run(blocks, threads, slice::from_raw_parts(*parameter, program.argument_bytes)) })
}

/// It refuses what the driver's manual rules out, and what the emulator does not imitate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuTensorMapEncodeTiled(
    map: *mut [u8; 128],
    dtype: CUtensorMapDataType,
    rank: u32,
    address: u64,
    &sizes: &[u64; 3],
    &strides: &[u64; 2],
    &[columns, lines, matrices]: &[u32; 3],
    steps: &[u32; 3],
    interleave: CUtensorMapInterleave,
    swizzle: CUtensorMapSwizzle,
) -> i32 {
    let dtype = match dtype {
        CU_TENSOR_MAP_DATA_TYPE_FLOAT32 => DType::F32,
        CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 => DType::BF16,
        CU_TENSOR_MAP_DATA_TYPE_FLOAT16 => DType::F16,
        CU_TENSOR_MAP_DATA_TYPE_UINT8 => DType::U8,
        _ => return INVALID_VALUE,
    };
    let is_valid = address.is_multiple_of(16)
        && sizes.iter().all(|size| (1..=1 << 32).contains(size))
        && strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40)
        && (1..=256).contains(&lines);
    let is_imitated = (rank, u64::from(columns) * dtype.bytes(), matrices, *steps) == (3, 128, 1, [1; 3])
        && interleave == CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE
        && swizzle == CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B;
    if !is_valid || !is_imitated {
        return INVALID_VALUE;
    }
    unsafe {
        map.write([0; 128]);
        map.cast::<TensorMap>().write(TensorMap { address, dtype, sizes, strides, lines });
    }
    SUCCESS
}
