//! Copies that run beside the threads. A load poisons its place at once, and fills it only when a thread waits for it.

use std::iter::zip;
use std::slice;

use fp8_core::{DType, round_to_bf16, widen_bf16};
use half::f16;

use super::cluster::{Cluster, Deferred, Queue, finish, in_block, in_blocks, rank_of, swizzled};
use super::{Operands, Outcome, require, unknown};
use crate::lane::Lane;

/// What the emulator keeps in a `CUtensorMap`: a stack of matrices, whose boxes have swizzled lines of 128 bytes.
#[derive(Clone, Copy)]
pub struct TensorMap {
    /// Of its first element.
    pub address: u64,
    /// Of its elements. Bytes of any kind are `U8`.
    pub dtype: DType,
    /// The elements in a line, the lines, and the matrices.
    pub sizes: [u64; 3],
    /// The bytes from one line to the next, and from one matrix to the next.
    pub strides: [u64; 2],
    /// The lines in a box.
    pub lines: u32,
}

/// Up to 16 bytes of a copy. In shared memory it has them all, and in global memory those that are `inside` the tensor.
#[derive(Clone, Copy)]
struct Piece {
    shared: u32,
    bytes: usize,
    global: u64,
    inside: usize,
}

impl Piece {
    fn shared(self, cluster: &mut Cluster) -> Outcome<&mut [u8]> {
        cluster.shared(self.shared, self.bytes, self.bytes as u32)
    }

    fn with_global<T>(self, access: impl FnOnce(&mut [u8]) -> T) -> T {
        if self.inside == 0 {
            return access(&mut []);
        }
        // SAFETY: the addresses of a statement are live until its kernel ends, and no kernel runs meanwhile.
        access(unsafe { slice::from_raw_parts_mut(self.global as *mut u8, self.inside) })
    }
}

pub(super) fn execute(lane: &Lane, opcode: &str, o: &Operands) -> Outcome {
    const LOAD_BOX: &str = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes";
    let (own, cluster) = (Queue::Stores(lane.in_cluster), || lane.cluster());
    match opcode {
        "cp.async.ca.shared.global" => {
            let bytes = o.get(2) as usize;
            let piece = Piece { shared: o.word(0), bytes, global: o.get(1), inside: bytes };
            require(piece.global.is_multiple_of(bytes as u64), "the address in global memory is not aligned")?;
            let work = load(&mut cluster(), vec![piece])?;
            cluster().small_load = Some(work);
            Ok(())
        }
        // Its last operand says that there is nothing to read.
        "cp.async.cg.shared.global.L2::256B" => {
            let piece =
                Piece { shared: o.word(0), bytes: 16, global: o.get(1), inside: if o.get(3) == 0 { 16 } else { 0 } };
            require(o.get(2) == 16 && piece.global.is_multiple_of(16), "it takes an aligned run of 16 bytes")?;
            let work = load(&mut cluster(), vec![piece])?;
            cluster().defer(Queue::Loads(lane.in_cluster), work);
            Ok(())
        }
        "cp.async.commit_group" => {
            cluster().commit(Queue::Loads(lane.in_cluster));
            Ok(())
        }
        "cp.async.wait_group" => finish(lane, Queue::Loads(lane.in_cluster), o.get(0) as usize),
        "cp.async.mbarrier.arrive.shared.b64" => {
            let work = cluster().small_load.take().ok_or("it is imitated only right after one copy")?;
            cluster().barrier(o.word(0))?.signal(-1, 0)?;
            cluster().signal_after(o.word(0), [1, 0], work)
        }
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" => {
            load_in_bulk(&mut cluster(), in_a_row(o.word(0), o.get(1), o.word(2))?, o.word(3))
        }
        LOAD_BOX => load_in_bulk(&mut cluster(), in_a_box(o.word(0), o, 1)?.0, o.word(5)),
        _ if opcode.strip_suffix(".multicast::cluster") == Some(LOAD_BOX) => in_blocks(o.word(0), o.word(6))
            .try_for_each(|to| load_in_bulk(&mut cluster(), in_a_box(to, o, 1)?.0, in_block(o.word(5), rank_of(to)))),
        "cp.async.bulk.prefetch.tensor.3d.L2.global" => in_a_box(0, o, 0).map(drop),
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint" => {
            store(&mut cluster(), own, in_a_box(o.word(4), o, 0)?.0, None)
        }
        "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group.L2::cache_hint" => {
            let (pieces, dtype) = in_a_box(o.word(4), o, 0)?;
            store(&mut cluster(), own, pieces, Some(dtype))
        }
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32" => {
            store(&mut cluster(), own, in_a_row(o.word(1), o.get(0), o.word(2))?, Some(DType::F32))
        }
        "cp.async.bulk.commit_group" => {
            cluster().commit(own);
            Ok(())
        }
        "cp.async.bulk.wait_group.read" => finish(lane, own, o.get(0) as usize),
        _ => unknown(),
    }
}

fn in_a_row(shared: u32, global: u64, bytes: u32) -> Outcome<Vec<Piece>> {
    require(global.is_multiple_of(16) && bytes.is_multiple_of(16), "a bulk copy takes aligned runs of 16 bytes")?;
    let piece = |at| Piece { shared: shared + at, bytes: 16, global: global + u64::from(at), inside: 16 };
    Ok((0..bytes).step_by(16).map(piece).collect())
}

/// From the `first` on, the operands are a map, a column, a row and a matrix.
fn in_a_box(shared: u32, o: &Operands, first: usize) -> Outcome<(Vec<Piece>, DType)> {
    // SAFETY: the addresses of a statement are live, and the launch code has had this map made.
    let TensorMap { address, dtype, sizes, strides, lines } = unsafe { *(o.get(first) as *const TensorMap) };
    // A coordinate below zero is outside, as one above the size is.
    let [column, row, matrix] = [1, 2, 3].map(|index| u64::from(o.word(first + index)));
    let (left, length) = (column * dtype.bytes(), sizes[0] * dtype.bytes());
    require(lines > 0, "the map is empty")?;
    require(shared.is_multiple_of(128) && left.is_multiple_of(16), "the box is not aligned")?;
    let piece = |index: u32| {
        let (row, at) = (row + u64::from(index / 8), left + u64::from(index % 8 * 16));
        let inside = if row < sizes[1] && matrix < sizes[2] { length.saturating_sub(at).min(16) as usize } else { 0 };
        let global = if inside > 0 { address + matrix * strides[1] + row * strides[0] + at } else { 0 };
        Piece { shared: swizzled(shared + 16 * index), bytes: 16, global, inside }
    };
    Ok(((0..8 * lines).map(piece).collect(), dtype))
}

fn load(cluster: &mut Cluster, pieces: Vec<Piece>) -> Outcome<Deferred> {
    pieces.iter().try_for_each(|piece| piece.shared(cluster).map(|place| place.fill(0xFF)))?;
    Ok(Box::new(move |cluster| {
        for piece in pieces {
            let (inside, outside) = piece.shared(cluster)?.split_at_mut(piece.inside);
            piece.with_global(|from| inside.copy_from_slice(from));
            outside.fill(0);
        }
        Ok(())
    }))
}

fn load_in_bulk(cluster: &mut Cluster, pieces: Vec<Piece>, barrier: u32) -> Outcome {
    let bytes = 16 * pieces.len() as i32;
    let work = load(cluster, pieces)?;
    cluster.signal_after(barrier, [0, bytes], work)
}

/// With a type, it adds to what is there.
fn store(cluster: &mut Cluster, queue: Queue, pieces: Vec<Piece>, adding: Option<DType>) -> Outcome {
    require(adding != Some(DType::U8), "bytes cannot be added")?;
    let read = pieces.iter().map(|piece| cluster.run(piece.shared).copied()).collect::<Outcome<Vec<_>>>()?;
    let work = move |cluster: &mut Cluster| {
        for (piece, bytes) in zip(pieces, read) {
            require(*cluster.run(piece.shared)? == bytes, "shared memory has changed while a copy read it")?;
            piece.with_global(|to| match adding {
                None => to.copy_from_slice(&bytes[..to.len()]),
                Some(DType::F32) => add(to, &bytes, f32::from_le_bytes, f32::to_le_bytes),
                Some(DType::F16) => {
                    add(to, &bytes, |two| f16::from_le_bytes(two).to_f32(), |x| f16::from_f32(x).to_le_bytes())
                }
                Some(_) => {
                    add(to, &bytes, |two| widen_bf16(u16::from_le_bytes(two)), |x| round_to_bf16(x).to_le_bytes());
                }
            });
        }
        Ok(())
    };
    cluster.defer(queue, Box::new(work));
    Ok(())
}

fn add<const N: usize>(to: &mut [u8], from: &[u8], decode: fn([u8; N]) -> f32, encode: fn(f32) -> [u8; N]) {
    zip(to.as_chunks_mut().0, from.as_chunks().0).for_each(|(to, &from)| *to = encode(decode(*to) + decode(from)));
}
