//! The CPU backend with collectives over MPI, as a loadable plugin. Like the CPU's ops, each is done when it returns.

#![cfg(all(target_os = "linux", target_endian = "little", target_pointer_width = "64"))]

mod library;

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{ptr, slice};

use fp8_backend_cpu::Cpu;
use fp8_core::abi::{Piece, Reduction, Stream, View};
use fp8_core::{DType, round_to_bf16, widen_bf16};
use fp8_sdk::{Collectives, Error, Result};

use crate::library::{Handle, Mpi};

fp8_sdk::export!(Cpu, Communicator);

/// `MPI_THREAD_SERIALIZED`: any thread may call, one at a time.
const SERIALIZED: c_int = 2;

struct Communicator {
    mpi: &'static Mpi,
    handle: Handle,
    rank: c_int,
    ranks: c_int,
}

impl Communicator {
    /// # Safety
    /// `handle` is a live communicator, which this now owns.
    unsafe fn new(mpi: &'static Mpi, handle: Handle) -> Result<Self> {
        let mut new = Self { mpi, handle, rank: 0, ranks: 0 };
        // SAFETY: the caller's promise.
        unsafe {
            mpi.check("report errors", (mpi.MPI_Comm_set_errhandler)(handle, mpi.ERRORS_RETURN))?;
            mpi.check("tell the rank", (mpi.MPI_Comm_rank)(handle, &mut new.rank))?;
            mpi.check("count the ranks", (mpi.MPI_Comm_size)(handle, &mut new.ranks))?;
        }
        Ok(new)
    }

    /// Runs a reduction on words of the given type. MPI has no BF16, so that is summed in f32 and rounded once.
    ///
    /// # Safety
    /// The views are live, and `reduce` writes no more words than `to` has elements.
    unsafe fn reducing(
        &self,
        [from, to]: [&View; 2],
        reduce: impl FnOnce(*const c_void, *mut c_void, Handle) -> c_int,
    ) -> Result<()> {
        let (dtype, mut results) = (from.dtype, vec![0u32; to.elements() as usize]);
        let widened: Vec<_> = match dtype {
            // SAFETY: the caller's promise.
            DType::BF16 => unsafe { elements(from) }.iter().map(|&bits| widen_bf16(bits)).collect(),
            _ => Vec::new(),
        };
        let terms = if dtype == DType::BF16 { widened.as_ptr().cast() } else { at(from, 0).cast_const() };
        let words = if dtype == DType::I32 { self.mpi.INT } else { self.mpi.FLOAT };
        self.mpi.check("reduce", reduce(terms, results.as_mut_ptr().cast(), words))?;
        for (index, &word) in (0..).zip(&results) {
            // SAFETY: the caller's promise, and `from` is read no more.
            unsafe {
                match dtype {
                    DType::BF16 => at(to, index).cast::<u16>().write(round_to_bf16(f32::from_bits(word))),
                    _ => at(to, index).cast::<u32>().write(word),
                }
            }
        }
        Ok(())
    }
}

impl Collectives for Communicator {
    type Backend = Cpu;

    fn join(_: &Cpu, rank: u32, ranks: u32, _: &str) -> Result<Self> {
        static STARTED: AtomicBool = AtomicBool::new(false);
        let mpi = Mpi::open()?;
        if STARTED.swap(true, Ordering::Relaxed) {
            return Err(Error::failed("MPI starts only once in a process"));
        }
        // SAFETY: it has not started, and needs no arguments.
        let all = unsafe {
            mpi.check("start", (mpi.MPI_Init_thread)(ptr::null_mut(), ptr::null_mut(), SERIALIZED, &mut 0))?;
            Self::new(mpi, mpi.WORLD)?
        };
        if [all.rank, all.ranks] != [rank, ranks].map(|number| number as c_int) {
            return Err(Error::unavailable(format!(
                "this is rank {rank} of {ranks}, and to MPI rank {} of {}; start ranks on the CPU with that MPI's mpirun",
                all.rank, all.ranks
            )));
        }
        Ok(all)
    }

    fn split(&self, color: u32) -> Result<Self> {
        let (mpi, mut part) = (self.mpi, 0);
        // SAFETY: the communicator is live, and the call makes another.
        unsafe {
            mpi.check("split", (mpi.MPI_Comm_split)(self.handle, int(color.into())?, self.rank, &mut part))?;
            Self::new(mpi, part)
        }
    }

    fn ranks(&self) -> usize {
        self.ranks as usize
    }

    unsafe fn all_reduce(&self, _: Stream, values: &View, how: Reduction) -> Result<()> {
        let (mpi, count) = (self.mpi, int(values.elements())?);
        let op = if how == Reduction::MAX { mpi.MAX } else { mpi.SUM };
        // SAFETY: the caller's promise.
        unsafe {
            self.reducing([values; 2], |from, to, words| (mpi.MPI_Allreduce)(from, to, count, words, op, self.handle))
        }
    }

    unsafe fn reduce_scatter(&self, _: Stream, from: &View, to: &View, counts: &[u64]) -> Result<()> {
        let (mpi, [counts, _]) = (self.mpi, lengths_and_starts(counts, 1)?);
        // SAFETY: the caller's promise.
        unsafe {
            self.reducing([from, to], |from, to, words| {
                (mpi.MPI_Reduce_scatter)(from, to, counts.as_ptr(), words, mpi.SUM, self.handle)
            })
        }
    }

    unsafe fn all_gather(&self, _: Stream, from: &View, to: &View, counts: &[u64]) -> Result<()> {
        let (&Mpi { MPI_Allgatherv: gather, BYTE: byte, .. }, own) = (self.mpi, int(from.span())?);
        let [lengths, starts] = lengths_and_starts(counts, to.dtype.bytes())?;
        // SAFETY: the caller's promise.
        let code =
            unsafe { gather(at(from, 0), own, byte, at(to, 0), lengths.as_ptr(), starts.as_ptr(), byte, self.handle) };
        self.mpi.check("gather", code)
    }

    /// `MPI_Alltoallv` takes one piece for each rank, so these are messages.
    unsafe fn all_to_all(&self, _: Stream, from: (&View, &[Piece]), to: (&View, &[Piece])) -> Result<()> {
        let (mpi, mut requests) = (self.mpi, Vec::new());
        // Nothing fails for its size once messages are under way.
        int(from.0.span().max(to.0.span()))?;
        for (sending, (view, pieces)) in [(false, to), (true, from)] {
            for &Piece { rank, start, length } in pieces {
                let (data, bytes, mut request) = (at(view, start), (length * view.dtype.bytes()) as c_int, 0);
                // SAFETY: the caller's promise, and every message ends before this returns.
                let code = unsafe {
                    match sending {
                        true => (mpi.MPI_Isend)(data, bytes, mpi.BYTE, rank as c_int, 0, self.handle, &mut request),
                        false => (mpi.MPI_Irecv)(data, bytes, mpi.BYTE, rank as c_int, 0, self.handle, &mut request),
                    }
                };
                requests.push(mpi.check("start a message", code).map(|()| request));
            }
        }
        let mut status = [0u64; 8];
        // SAFETY: the request is live, and neither library's status is larger.
        let mut wait = |mut request| unsafe { (mpi.MPI_Wait)(&mut request, status.as_mut_ptr().cast()) };
        let ended: Vec<_> = requests.into_iter().map(|request| mpi.check("pass a message", wait(request?))).collect();
        ended.into_iter().collect()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let mpi = self.mpi;
        // SAFETY: this is the handle's only owner, and the world goes last.
        unsafe { if self.handle == mpi.WORLD { (mpi.MPI_Finalize)() } else { (mpi.MPI_Comm_free)(&mut self.handle) } };
    }
}

/// The address of an element of a vector.
fn at(view: &View, index: u64) -> *mut c_void {
    (view.buffer.0 + view.offset + index * view.dtype.bytes()) as *mut c_void
}

/// # Safety
/// The view is a live vector of 16-bit values, and not empty.
unsafe fn elements<'a>(view: &View) -> &'a [u16] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(at(view, 0).cast(), view.elements() as usize) }
}

fn int(count: u64) -> Result<c_int> {
    count.try_into().map_err(|_| Error::unsupported(format!("MPI counts up to 2^31, and a tensor has {count}")))
}

/// Of shares that lie one after another, with `width` units to an element.
fn lengths_and_starts(counts: &[u64], width: u64) -> Result<[Vec<c_int>; 2]> {
    int(counts.iter().sum::<u64>() * width)?;
    let lengths: Vec<_> = counts.iter().map(|count| (count * width) as c_int).collect();
    let starts = lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))).collect();
    Ok([lengths, starts])
}
