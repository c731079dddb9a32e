//! The collectives, on NCCL or on RCCL, which has the same functions.

mod job_key;
mod rendezvous;
mod watchdog;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use fp8_core::DType;
use fp8_core::abi::{Piece, Reduction, Stream, View};
use fp8_sdk::{Backend, Collectives, Error, Result};
use libloading::Library;

use self::job_key::JobKey;
use self::watchdog::Watchdog;
pub use self::watchdog::check_links;
use crate::launch::address;

/// `ncclRedOp_t`.
const SUM: c_int = 0;
const MAX: c_int = 2;
/// `ncclInProgress`, which is no error.
const IN_PROGRESS: c_int = 7;

/// `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Id([u8; 128]);

/// A backend that has such a library.
pub trait Vendor: Backend {
    /// `NCCL` or `RCCL`.
    const ENGINE: &'static str;

    /// Makes the device the calling thread's, and loads the library for good.
    fn engine(&self) -> Result<&'static Library>;
}

macro_rules! bind {
    ($(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        #[derive(Clone, Copy)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        /// # Safety
        /// It is NCCL or RCCL.
        unsafe fn bind(library: &'static Library) -> std::result::Result<Functions, libloading::Error> {
            // SAFETY: these are the types that nccl.h gives them.
            Ok(unsafe { Functions { $($name: *library.get(stringify!($name))?,)* } })
        }
    };
}

// Device addresses, communicators and streams are all `u64` here.
bind! {
    fn ncclGetErrorString(c_int) -> *const c_char;
    fn ncclGetLastError(u64) -> *const c_char;
    fn ncclGetUniqueId(*mut Id) -> c_int;
    fn ncclCommInitRank(*mut u64, c_int, Id, c_int) -> c_int;
    fn ncclCommSplit(u64, c_int, c_int, *mut u64, *mut c_void) -> c_int;
    fn ncclCommCount(u64, *mut c_int) -> c_int;
    fn ncclCommUserRank(u64, *mut c_int) -> c_int;
    fn ncclCommDestroy(u64) -> c_int;
    fn ncclCommAbort(u64) -> c_int;
    fn ncclCommGetAsyncError(u64, *mut c_int) -> c_int;
    fn ncclGroupStart() -> c_int;
    fn ncclGroupEnd() -> c_int;
    fn ncclAllReduce(u64, u64, u64, c_int, c_int, u64, u64) -> c_int;
    fn ncclReduceScatter(u64, u64, u64, c_int, c_int, u64, u64) -> c_int;
    fn ncclAllGather(u64, u64, u64, c_int, u64, u64) -> c_int;
    fn ncclReduce(u64, u64, u64, c_int, c_int, c_int, u64, u64) -> c_int;
    fn ncclBroadcast(u64, u64, u64, c_int, c_int, u64, u64) -> c_int;
    fn ncclSend(u64, u64, c_int, c_int, u64, u64) -> c_int;
    fn ncclRecv(u64, u64, c_int, c_int, u64, u64) -> c_int;
}

/// A communicator of one of `V`'s devices.
pub struct Nccl<V> {
    nccl: Functions,
    handle: u64,
    rank: c_int,
    ranks: c_int,
    /// Owns the handles of all the job's communicators.
    watchdog: Arc<Watchdog>,
    vendor: PhantomData<V>,
}

impl<V: Vendor> Nccl<V> {
    /// The communicator that `make` writes.
    fn new(nccl: Functions, watchdog: Arc<Watchdog>, make: impl FnOnce(*mut u64) -> c_int) -> Result<Self> {
        let mut handle = 0;
        watchdog.unless_aborted(|| check::<V>(&nccl, "connect the ranks", make(&mut handle)))?;
        watchdog.watch(handle);
        let mut new = Self { nccl, handle, rank: 0, ranks: 0, watchdog, vendor: PhantomData };
        let (mut rank, mut ranks) = (0, 0);
        // SAFETY: the communicator is live.
        unsafe {
            new.call("tell the rank", || (nccl.ncclCommUserRank)(handle, &mut rank))?;
            new.call("count the ranks", || (nccl.ncclCommCount)(handle, &mut ranks))?;
        }
        (new.rank, new.ranks) = (rank, ranks);
        Ok(new)
    }

    /// Makes a call on the communicator, which stays live meanwhile.
    fn call(&self, what: &str, call: impl FnOnce() -> c_int) -> Result<()> {
        self.watchdog.unless_aborted(|| check::<V>(&self.nccl, what, call()))
    }

    /// Makes the `calls`, which the iterator does as it goes, as one operation.
    fn together(&self, what: &str, mut calls: impl Iterator<Item = c_int>) -> Result<()> {
        let check = |code| check::<V>(&self.nccl, what, code);
        // SAFETY: the group that starts here ends here.
        self.watchdog.unless_aborted(|| unsafe {
            check((self.nccl.ncclGroupStart)())?;
            calls.try_for_each(check).and(check((self.nccl.ncclGroupEnd)()))
        })
    }
}

fn start_watchdog<V: Vendor>(nccl: Functions) -> Arc<Watchdog> {
    // SAFETY: the watchdog gives both only live communicators, and the first call writes its result.
    let poll = move |handle| unsafe {
        let mut state = 0;
        check::<V>(&nccl, "tell its state", (nccl.ncclCommGetAsyncError)(handle, &mut state))?;
        check::<V>(&nccl, "reach another rank", if state == IN_PROGRESS { 0 } else { state })
    };
    // SAFETY: as above.
    Watchdog::start(poll, move |handle| _ = unsafe { (nccl.ncclCommAbort)(handle) })
}

impl<V: Vendor> Collectives for Nccl<V> {
    type Backend = V;

    fn join(device: &V, rank: u32, ranks: u32, address: &str) -> Result<Self> {
        // SAFETY: the vendor has opened it by name.
        let nccl = unsafe { bind(device.engine()?) };
        let nccl = nccl.map_err(|error| Error::unavailable(format!("{} is older than 2.18: {error}", V::ENGINE)))?;
        let (key, mut id) = (JobKey::find()?, Id([0; 128]));
        if rank == 0 {
            // SAFETY: the call writes its result.
            check::<V>(&nccl, "start", unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
        }
        rendezvous::share(&mut id.0, rank, ranks, address, &key).map_err(|cause| {
            Error::failed(format!("the ranks cannot meet at {address}: {cause}; check MASTER_ADDR and MASTER_PORT"))
        })?;
        // SAFETY: the device is this thread's, and the call writes its result.
        let connect = |made| unsafe { (nccl.ncclCommInitRank)(made, ranks as c_int, id, rank as c_int) };
        Self::new(nccl, start_watchdog::<V>(nccl), connect)
    }

    fn split(&self, color: u32) -> Result<Self> {
        // SAFETY: the communicator is live, and the call writes its result.
        let split =
            |made| unsafe { (self.nccl.ncclCommSplit)(self.handle, color as c_int, self.rank, made, ptr::null_mut()) };
        Self::new(self.nccl, self.watchdog.clone(), split)
    }

    fn ranks(&self) -> usize {
        self.ranks as usize
    }

    unsafe fn all_reduce(&self, stream: Stream, values: &View, how: Reduction) -> Result<()> {
        let (at, dtype, op) = (address(values), dtype(values)?, if how == Reduction::MAX { MAX } else { SUM });
        // SAFETY: the caller's promise.
        self.call("reduce", || unsafe {
            (self.nccl.ncclAllReduce)(at, at, values.elements(), dtype, op, self.handle, stream.0)
        })
    }

    unsafe fn reduce_scatter(&self, stream: Stream, from: &View, to: &View, counts: &[u64]) -> Result<()> {
        let (Self { nccl, handle, .. }, dtype) = (self, dtype(from)?);
        if are_equal(counts) {
            // SAFETY: the caller's promise.
            return self.call("reduce", || unsafe {
                (nccl.ncclReduceScatter)(address(from), address(to), counts[0], dtype, SUM, *handle, stream.0)
            });
        }
        // SAFETY: the caller's promise. Only the root's result is written.
        let reduce = |(root, terms, count)| unsafe {
            let sum = if root == self.rank { address(to) } else { terms };
            (nccl.ncclReduce)(terms, sum, count, dtype, SUM, root, *handle, stream.0)
        };
        self.together("reduce", shares(from, counts).map(reduce))
    }

    unsafe fn all_gather(&self, stream: Stream, from: &View, to: &View, counts: &[u64]) -> Result<()> {
        let (Self { nccl, handle, .. }, dtype) = (self, dtype(to)?);
        if are_equal(counts) {
            // SAFETY: the caller's promise.
            return self.call("gather", || unsafe {
                (nccl.ncclAllGather)(address(from), address(to), counts[0], dtype, *handle, stream.0)
            });
        }
        // SAFETY: the caller's promise. Only the root's source is read.
        let broadcast = |(root, place, count)| unsafe {
            let source = if root == self.rank { address(from) } else { place };
            (nccl.ncclBroadcast)(source, place, count, dtype, root, *handle, stream.0)
        };
        self.together("gather", shares(to, counts).map(broadcast))
    }

    unsafe fn all_to_all(&self, stream: Stream, from: (&View, &[Piece]), to: (&View, &[Piece])) -> Result<()> {
        let dtype = dtype(from.0)?;
        let calls =
            [(self.nccl.ncclSend, from), (self.nccl.ncclRecv, to)].into_iter().flat_map(|(call, (view, pieces))| {
                // SAFETY: the caller's promise.
                pieces.iter().map(move |&Piece { rank, start, length }| unsafe {
                    call(
                        address(view) + start * view.dtype.bytes(),
                        length,
                        dtype,
                        rank as c_int,
                        self.handle,
                        stream.0,
                    )
                })
            });
        self.together("exchange", calls)
    }
}

impl<V> Drop for Nccl<V> {
    fn drop(&mut self) {
        if self.watchdog.release(self.handle) {
            // SAFETY: this is the handle's only owner, and its work is done.
            unsafe { (self.nccl.ncclCommDestroy)(self.handle) };
        }
    }
}

/// `what` completes "cannot ...".
fn check<V: Vendor>(nccl: &Functions, what: &str, code: c_int) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    // SAFETY: both give text for any argument.
    let [kind, detail] = unsafe {
        [(nccl.ncclGetErrorString)(code), (nccl.ncclGetLastError)(0)].map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    Err(Error::failed(format!("{} cannot {what}: {kind}. {}", V::ENGINE, detail.trim()).trim_end()))
}

/// `ncclDataType_t`.
fn dtype(view: &View) -> Result<c_int> {
    match view.dtype {
        DType::U8 => Ok(1),
        DType::I32 => Ok(2),
        DType::F32 => Ok(7),
        DType::BF16 => Ok(9),
        other => Err(Error::unsupported(format!("collectives do not move {other}"))),
    }
}

/// The library's own gather and scatter take no other shares.
fn are_equal(counts: &[u64]) -> bool {
    counts.iter().all(|&count| count == counts[0])
}

/// The rank, the address and the length of each share that is not empty.
fn shares(whole: &View, counts: &[u64]) -> impl Iterator<Item = (c_int, u64, u64)> {
    let (mut end, width) = (address(whole), whole.dtype.bytes());
    let share = move |(rank, &count)| {
        end += count * width;
        (rank, end - count * width, count)
    };
    (0..).zip(counts).map(share).filter(|&(.., count)| count > 0)
}
