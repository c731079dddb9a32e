//! This machine's processor and memory.

use std::alloc::{self, Layout};
use std::path::Path;

use fp8_core::abi::{Buffer, Status};
use fp8_sdk::{Error, Result};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::cgroup::{self, Memory};

const ALIGNMENT: u64 = 256;

pub fn processor_name() -> String {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let brand = system.iter().flat_map(System::cpus).map(|cpu| cpu.brand().trim()).find(|brand| !brand.is_empty());
    brand.unwrap_or("CPU").to_owned()
}

/// In bytes, and within the limit of a container or a job. Zero where the system does not tell.
pub fn total_and_free_memory() -> (u64, u64) {
    let wanted = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let Ok(system) = System::new_with_specifics(wanted) else { return (0, 0) };
    let machine = Memory { total: system.total_memory(), free: system.available_memory() };
    let Memory { total, free } = cgroup::within_limits(machine, Path::new("/proc/self"));
    (total, free)
}

/// Zeroed memory whose pages cost nothing until they are touched.
///
/// The allocator would write every byte of an aligned request, so this asks for an unaligned one with room to spare,
/// and notes in the byte before the buffer how far it stepped.
pub fn allocate(bytes: u64) -> Result<Buffer> {
    // SAFETY: the layout is not empty.
    let start = unsafe { alloc::alloc_zeroed(layout(bytes)?) };
    if start.is_null() {
        return Err(out_of_memory());
    }
    #[cfg(target_os = "linux")]
    ask_for_huge_pages(start as usize, bytes as usize);
    let skipped = ALIGNMENT - 1 - start as u64 % ALIGNMENT;
    // SAFETY: this lies in the spare room.
    unsafe { start.add(skipped as usize).write(skipped as u8) };
    Ok(Buffer(start as u64 + skipped + 1))
}

/// They spare page faults, and a lookup for nearly every row when a kernel walks down the columns of a matrix.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages(start: usize, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let (first, end) = (start.next_multiple_of(HUGE_PAGE), (start + bytes) / HUGE_PAGE * HUGE_PAGE);
    if first < end {
        // SAFETY: this advice changes no byte, and a system that refuses it is only slower.
        unsafe { libc::madvise(first as *mut _, end - first, libc::MADV_HUGEPAGE) };
    }
}

/// # Safety
/// `buffer` came from `allocate(bytes)`, and is not used again.
pub unsafe fn free(buffer: Buffer, bytes: u64) -> Result<()> {
    let note = (buffer.0 - 1) as *mut u8;
    // SAFETY: the caller's promise.
    unsafe { alloc::dealloc(note.sub(note.read().into()), layout(bytes)?) };
    Ok(())
}

fn layout(bytes: u64) -> Result<Layout> {
    let size = usize::try_from(bytes.saturating_add(ALIGNMENT)).map_err(|_| out_of_memory())?;
    Layout::array::<u8>(size).map_err(|_| out_of_memory())
}

fn out_of_memory() -> Error {
    Error::new(Status::OUT_OF_MEMORY, "the system has no more memory to give")
}
