//! The trait through which a backend's devices communicate, and its C table.

use std::ffi::{CStr, c_char};
use std::slice;

use fp8_core::DType;
use fp8_core::abi::{self, Device, Group, Piece, Reduction, Status, Stream, View, read_sized};

use crate::table::{Opened, guard, table};
use crate::{Backend, Error, Result};

/// One rank's place in a group, on some engine of communication. Dropping it leaves the group.
///
/// The functions mirror [`fp8_core::abi::Collectives`], which has their contracts.
///
/// # Safety of the `unsafe` functions
/// The stream and the views belong to the device that joined, and pieces and counts lie inside their views.
#[allow(clippy::missing_safety_doc)]
pub trait Collectives: Sized + Send + Sync + 'static {
    /// The backend whose memory it moves.
    type Backend: Backend;

    /// Waits for all `ranks`. `rank` is below that number.
    fn join(device: &Self::Backend, rank: u32, ranks: u32, address: &str) -> Result<Self>;
    /// The group of the ranks that give the same `color`.
    fn split(&self, color: u32) -> Result<Self>;
    /// The number of its ranks.
    fn ranks(&self) -> usize;

    /// Reduces `values` in place.
    unsafe fn all_reduce(&self, stream: Stream, values: &View, how: Reduction) -> Result<()>;
    /// Sums `from`, and gives each rank its share.
    unsafe fn reduce_scatter(&self, stream: Stream, from: &View, to: &View, counts: &[u64]) -> Result<()>;
    /// Gives each rank all shares.
    unsafe fn all_gather(&self, stream: Stream, from: &View, to: &View, counts: &[u64]) -> Result<()>;
    /// Sends and receives pieces.
    unsafe fn all_to_all(&self, stream: Stream, from: (&View, &[Piece]), to: (&View, &[Piece])) -> Result<()>;
}

/// The table of a backend that has collectives.
pub const fn table_with<B: Backend, C: Collectives<Backend = B>>() -> abi::Backend {
    let mut backend = table::<B>();
    backend.collectives = &const {
        let mut table = abi::Collectives::empty();
        table.join = Some(join::<C>);
        table.split = Some(split::<C>);
        table.leave = Some(leave::<C>);
        table.all_reduce = Some(all_reduce::<C>);
        table.reduce_scatter = Some(reduce_scatter::<C>);
        table.all_gather = Some(all_gather::<C>);
        table.all_to_all = Some(all_to_all::<C>);
        table
    };
    backend
}

fn handle<C>(group: C) -> Group {
    Group(Box::into_raw(Box::new(group)) as u64)
}

unsafe extern "C" fn join<C: Collectives>(
    device: Device,
    rank: u32,
    ranks: u32,
    address: *const c_char,
    all: *mut Group,
) -> Status {
    // SAFETY: by the ABI's contract `device` came from `open`, and the pointers are valid.
    guard(|| unsafe {
        if rank >= ranks {
            return Err(Error::new(Status::INVALID, format!("there is no rank {rank} among {ranks}")));
        }
        let (opened, address) = (&*(device.0 as *const Opened<C::Backend>), CStr::from_ptr(address).to_string_lossy());
        C::join(&opened.backend, rank, ranks, &address).map(|made| all.write(handle(made)))
    })
}

unsafe extern "C" fn leave<C: Collectives>(group: Group) -> Status {
    guard(|| {
        // SAFETY: `group` came from `handle`, and the host does not use it again.
        drop(unsafe { Box::from_raw(group.0 as *mut C) });
        Ok(())
    })
}

/// Defines table functions that work on a group, which their bodies know by the name before the arguments.
macro_rules! on_group {
    ($(fn $name:ident($group:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        unsafe extern "C" fn $name<C: Collectives>($group: Group $(, $argument: $type)*) -> Status {
            // SAFETY: by the ABI's contract the group came from `handle`, and the pointers are valid.
            guard(|| unsafe {
                let $group = &*($group.0 as *const C);
                $body
            })
        }
    )*};
}

on_group! {
    fn split(group, color: u32, part: *mut Group) {
        group.split(color).map(|made| part.write(handle(made)))
    }

    fn all_reduce(group, stream: Stream, values: *const View, how: Reduction) {
        let values = read_sized(values)?;
        check_reduction(values.dtype, how).and_then(|()| group.all_reduce(stream, &values, how))
    }

    fn reduce_scatter(group, stream: Stream, from: *const View, to: *const View, counts: *const u64) {
        let (from, to) = (read_sized(from)?, read_sized(to)?);
        check_reduction(from.dtype, Reduction::SUM)?;
        group.reduce_scatter(stream, &from, &to, slice::from_raw_parts(counts, group.ranks()))
    }

    fn all_gather(group, stream: Stream, from: *const View, to: *const View, counts: *const u64) {
        group.all_gather(stream, &read_sized(from)?, &read_sized(to)?, slice::from_raw_parts(counts, group.ranks()))
    }

    fn all_to_all(
        group,
        stream: Stream,
        from: *const View,
        sends: *const Piece,
        send_count: u64,
        to: *const View,
        receives: *const Piece,
        receive_count: u64
    ) {
        let pieces = |first, count| if count == 0 { &[] } else { slice::from_raw_parts(first, count as usize) };
        let (from, to) = (read_sized(from)?, read_sized(to)?);
        group.all_to_all(stream, (&from, pieces(sends, send_count)), (&to, pieces(receives, receive_count)))
    }
}

fn check_reduction(dtype: DType, how: Reduction) -> Result<()> {
    match (how, dtype) {
        (Reduction::SUM, DType::F32 | DType::BF16) | (Reduction::SUM | Reduction::MAX, DType::I32) => Ok(()),
        _ => Err(Error::unsupported(format!("there is no reduction {} of {dtype}", how.0))),
    }
}
