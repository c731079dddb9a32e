//! Host memory that is quick to pin.
//!
//! A driver that allocates pinned memory itself clears it in small pages on one core, at about 2 GiB/s. These are huge
//! pages where the system has them, and all cores clear them.

use std::num::NonZero;
use std::{io, thread};

use memmap2::MmapMut;

const PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// At least so many `bytes` of zeros, all of which are in memory.
pub fn resident_pages(bytes: usize) -> io::Result<MmapMut> {
    let mut pages = MmapMut::map_anon(bytes.max(1).next_multiple_of(HUGE_PAGE))?;
    // A system without huge pages refuses, and small ones serve too.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let share = pages.len().div_ceil(cores).next_multiple_of(HUGE_PAGE);
    thread::scope(|scope| {
        for own in pages.chunks_mut(share) {
            scope.spawn(|| own.iter_mut().step_by(PAGE).for_each(|byte| *byte = 0));
        }
    });
    Ok(pages)
}
