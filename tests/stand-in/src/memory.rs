//! Memory, streams and events, which are alike under both vendors' names.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crate::{INVALID_VALUE, OUT_OF_MEMORY, SUCCESS, functions};

const MEMORY: usize = 4 << 30;

static ALLOCATIONS: Mutex<BTreeMap<usize, Layout>> = Mutex::new(BTreeMap::new());
static PINNED: Mutex<BTreeMap<usize, Layout>> = Mutex::new(BTreeMap::new());
static STREAMS: AtomicU64 = AtomicU64::new(1);
pub(crate) static DESTROYED_STREAMS: Mutex<Vec<u64>> = Mutex::new(Vec::new());

fn free_memory() -> usize {
    MEMORY - ALLOCATIONS.lock().unwrap().values().map(Layout::size).sum::<usize>()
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

functions! {
    fn hipMemGetInfo | cuMemGetInfo_v2(free: &mut usize, total: &mut usize) { (*free, *total) = (free_memory(), MEMORY) }
    fn hipMalloc | cuMemAlloc_v2(memory: &mut *mut u8, bytes: usize) -> i32 {
        if bytes > free_memory() {
            return OUT_OF_MEMORY;
        }
        let layout = Layout::from_size_align(bytes, 256).unwrap();
        *memory = alloc::alloc(layout);
        ALLOCATIONS.lock().unwrap().insert(*memory as usize, layout);
        SUCCESS
    }
    fn hipFree | cuMemFree_v2(memory: *mut u8) {
        alloc::dealloc(memory, ALLOCATIONS.lock().unwrap().remove(&(memory as usize)).unwrap())
    }
    fn hipHostMalloc | cuMemHostAlloc(memory: &mut *mut u8, bytes: usize) {
        let layout = Layout::from_size_align(bytes, 4096).unwrap();
        *memory = alloc::alloc(layout);
        PINNED.lock().unwrap().insert(*memory as usize, layout);
    }
    fn hipHostFree | cuMemFreeHost(memory: *mut u8) {
        alloc::dealloc(memory, PINNED.lock().unwrap().remove(&(memory as usize)).unwrap())
    }
    fn cuMemHostRegister_v2 | cuMemHostUnregister() {}
    fn hipMemcpyHtoDAsync | cuMemcpyHtoDAsync_v2(to: *mut u8, from: *const u8, bytes: usize) -> i32 {
        copy(to, from, bytes, to as usize)
    }
    fn hipMemcpyDtoHAsync | cuMemcpyDtoHAsync_v2(to: *mut u8, from: *const u8, bytes: usize) -> i32 {
        copy(to, from, bytes, from as usize)
    }
    fn cuMemsetD32Async(to: *mut u8, value: u32, count: usize) -> i32 {
        copy(to, vec![value; count].as_ptr().cast(), 4 * count, to as usize)
    }

    fn hipStreamCreateWithFlags | cuStreamCreate(stream: &mut u64) { *stream = STREAMS.fetch_add(1, Ordering::Relaxed) }
    fn cuStreamCreateWithPriority(stream: &mut u64) { *stream = STREAMS.fetch_add(1, Ordering::Relaxed) }
    fn cuStreamGetId(stream: u64, number: &mut u64) { *number = stream }
    fn cuStreamGetCaptureInfo_v3(_stream: u64, status: &mut u32) { *status = 0 }
    fn cuThreadExchangeStreamCaptureMode() {}
    fn hipStreamDestroy | cuStreamDestroy_v2(stream: u64) { DESTROYED_STREAMS.lock().unwrap().push(stream) }
    fn hipStreamSynchronize | cuStreamSynchronize() {}
    fn hipStreamWaitEvent | cuStreamWaitEvent() {}

    fn hipEventCreate | cuEventCreate(event: &mut *mut Instant) { *event = Box::into_raw(Box::new(Instant::now())) }
    fn hipEventRecord | cuEventRecord(event: &mut Instant) { *event = Instant::now() }
    fn hipEventDestroy | cuEventDestroy_v2(event: *mut Instant) { drop(Box::from_raw(event)) }
    fn hipEventSynchronize | cuEventSynchronize() {}
    fn hipEventElapsedTime | cuEventElapsedTime_v2(time: &mut f32, start: &Instant, end: &Instant) {
        *time = (*end - *start).as_secs_f32() * 1e3
    }
}
