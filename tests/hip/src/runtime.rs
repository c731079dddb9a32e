//! The HIP runtime.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::slice;
use std::sync::Mutex;
use std::time::Instant;

use fp8_emulator::Program;

use crate::{INVALID_VALUE, SUCCESS, gpu, succeeding, target};

const MEMORY: usize = 4 << 30;
const OUT_OF_MEMORY: i32 = 2;

static ALLOCATIONS: Mutex<BTreeMap<usize, Layout>> = Mutex::new(BTreeMap::new());

fn free_memory() -> usize {
    MEMORY - ALLOCATIONS.lock().unwrap().values().map(Layout::size).sum::<usize>()
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetErrorString(_: i32) -> *const c_char {
    c"the stand-in refused".as_ptr()
}

succeeding! {
    // No release has this minor version, so what is cached for the stand-in is never taken for a real GPU's.
    fn hipRuntimeGetVersion(version: &mut i32) { *version = gpu(2).parse::<i32>().unwrap() * 10_000_000 + 9_900_000 }
    fn hipGetDeviceCount(count: &mut i32) { *count = 1 }
    fn hipGetDevicePropertiesR0600(properties: &mut [u8; 1472]) {
        properties.fill(0);
        let architecture = format!("{}:sramecc+:xnack-", gpu(0));
        for (offset, bytes) in [(0, gpu(1).as_bytes()), (388, &[2]), (1160, architecture.as_bytes())] {
            properties[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }
    fn hipSetDevice() {}
    fn hipMemGetInfo(free: &mut usize, total: &mut usize) { (*free, *total) = (free_memory(), MEMORY) }
    fn hipFree(memory: *mut u8) { alloc::dealloc(memory, ALLOCATIONS.lock().unwrap().remove(&(memory as usize)).unwrap()) }

    fn hipStreamCreateWithFlags(stream: &mut u64) { *stream = 1 }
    fn hipStreamDestroy() {}
    fn hipStreamSynchronize() {}
    fn hipStreamWaitEvent() {}
    fn hipEventCreate(event: &mut *mut Instant) { *event = Box::into_raw(Box::new(Instant::now())) }
    fn hipEventRecord(event: &mut Instant) { *event = Instant::now() }
    fn hipEventDestroy(event: *mut Instant) { drop(Box::from_raw(event)) }
    fn hipEventSynchronize() {}
    fn hipEventElapsedTime(time: &mut f32, start: &Instant, end: &Instant) { *time = (*end - *start).as_secs_f32() * 1e3 }

    fn hipModuleLoadData(module: &mut *mut Program, code: *const u8) {
        let library = slice::from_raw_parts(code.add(8), code.cast::<usize>().read_unaligned());
        *module = Box::into_raw(Box::new(Program::load(library, target()).unwrap()));
    }
    fn hipModuleGetFunction(function: &mut *mut Program, module: *mut Program) { *function = module }
    fn hipModuleUnload(module: *mut Program) { drop(Box::from_raw(module)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMalloc(memory: &mut *mut u8, bytes: usize) -> i32 {
    if bytes > free_memory() {
        return OUT_OF_MEMORY;
    }
    let layout = Layout::from_size_align(bytes, 256).unwrap();
    *memory = unsafe { alloc::alloc(layout) };
    ALLOCATIONS.lock().unwrap().insert(*memory as usize, layout);
    SUCCESS
}

/// Copies, if the bytes at `on_device` lie in one allocation.
unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize, on_device: usize) -> i32 {
    let allocations = ALLOCATIONS.lock().unwrap();
    match allocations.range(..=on_device).next_back() {
        Some((start, layout)) if on_device + bytes <= start + layout.size() => unsafe { to.copy_from(from, bytes) },
        _ => return INVALID_VALUE,
    }
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpyHtoDAsync(to: *mut u8, from: *const u8, bytes: usize) -> i32 {
    unsafe { copy(to, from, bytes, to as usize) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpyDtoHAsync(to: *mut u8, from: *const u8, bytes: usize) -> i32 {
    unsafe { copy(to, from, bytes, from as usize) }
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
    unsafe { program.run(blocks, threads, arguments) }
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(INVALID_VALUE, |()| SUCCESS)
}
