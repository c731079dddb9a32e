//! Cuts work into tasks for the thread pool, and lends them scratch memory.

use std::cell::Cell;
use std::ops::Range;

use rayon::prelude::*;

/// About the elements in a task that does little to each: enough to be worth waking a thread for.
pub const GRAIN: usize = 1 << 14;

/// `0..len` in pieces of `size`. The last may be shorter.
pub fn pieces(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.div_ceil(size)).map(move |index| index * size..len.min((index + 1) * size))
}

/// [`pieces`], in parallel.
pub fn par_pieces(len: usize, size: usize) -> impl IndexedParallelIterator<Item = Range<usize>> {
    (0..len.div_ceil(size)).into_par_iter().map(move |index| index * size..len.min((index + 1) * size))
}

/// Runs `task` on bands of the rows of a matrix.
pub fn for_bands([rows, columns]: [usize; 2], task: impl Fn(Range<usize>) + Sync + Send) {
    par_pieces(rows, GRAIN.div_ceil(columns)).for_each(task);
}

/// Lends slices of these lengths, which hold anything and start on cache lines. Each thread keeps its memory for reuse.
pub fn with_scratch<const N: usize, R>(lengths: [usize; N], task: impl FnOnce([&mut [f32]; N]) -> R) -> R {
    const LINE: usize = 16;
    thread_local!(static MEMORY: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });

    let mut memory = MEMORY.take();
    let needed = LINE + lengths.iter().map(|length| length.next_multiple_of(LINE)).sum::<usize>();
    memory.resize(needed.max(memory.len()), 0.0);
    let skipped = (LINE - memory.as_ptr() as usize / size_of::<f32>() % LINE) % LINE;
    let mut rest = &mut memory[skipped..];
    let result = task(lengths.map(|length| {
        let (slice, after) = std::mem::take(&mut rest).split_at_mut(length.next_multiple_of(LINE));
        rest = after;
        &mut slice[..length]
    }));
    MEMORY.set(memory);
    result
}
