//! The tensor memory of sm_100, and the GEMMs that one thread issues into it.

use std::collections::VecDeque;

use fp8_core::DType;

use super::cluster::{Cluster, Deferred, Queue, finish, in_blocks, rank_of, together, warp_of};
use super::matrices::{Described, Descriptor, SumPlaces, mx_scale};
use super::{LANES, Operands, Outcome, require, unknown};
use crate::lane::Lane;

const ROWS: usize = 128;
const COLUMNS: usize = 512;
/// Of a descriptor.
const VERSION_1: u64 = 1 << 46;
const SWIZZLE_OF_128: u64 = 2 << 61;

#[derive(Default)]
pub(super) struct TensorMemory {
    /// Empty unless the block has taken it.
    rows: Vec<[u32; COLUMNS]>,
    /// In the order of their issue, after so many that are `done`.
    in_flight: VecDeque<Deferred>,
    done: usize,
}

impl TensorMemory {
    pub fn is_free(&self) -> bool {
        self.rows.is_empty()
    }

    /// The word so far from an address, which has its row in the high half.
    fn word(&mut self, address: u32, row: usize, column: usize) -> Outcome<&mut u32> {
        let row = self.rows.get_mut((address >> 16) as usize + row);
        Ok(row.and_then(|row| row.get_mut(address as u16 as usize + column)).ok_or("it is outside tensor memory")?)
    }
}

pub(super) fn execute(lane: &Lane, opcode: &str, o: &Operands) -> Outcome {
    const COMMIT: &str = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster";
    let rank = rank_of(lane.shared_address);
    match opcode {
        "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32" => together(lane, o, |_| {
            require(o.get(1) == COLUMNS as u64, "only taking all of it is imitated")?;
            lane.cluster().tensor_memory(rank).rows = vec![[u32::MAX; COLUMNS]; ROWS];
            lane.cluster().shared(o.word(0), 4, 4).map(|address| address.fill(0))
        }),
        "tcgen05.dealloc.cta_group::1.sync.aligned.b32" => together(lane, o, |_| {
            let memory = std::mem::take(lane.cluster().tensor_memory(rank));
            require(memory.in_flight.is_empty(), "a GEMM is in flight")
        }),
        "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned"
        | "tcgen05.fence::before_thread_sync"
        | "tcgen05.fence::after_thread_sync" => Ok(()),
        "tcgen05.ld.sync.aligned.16x256b.x16.b32" => together(lane, o, |warp| load(lane, warp)),
        "tcgen05.wait::ld.sync.aligned" => together(lane, o, |_| {
            lane.cluster().commit(Queue::Sums(warp_of(lane)));
            finish(lane, Queue::Sums(warp_of(lane)), 0)
        }),
        "tcgen05.cp.cta_group::1.32x128b.warpx4" => copy(&mut lane.cluster(), rank, o),
        "tcgen05.mma.cta_group::1.kind::f16" => multiply(&mut lane.cluster(), rank, o, Kind::Halves),
        "tcgen05.mma.cta_group::1.kind::f8f6f4" => multiply(&mut lane.cluster(), rank, o, Kind::Bytes),
        "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale" => multiply(&mut lane.cluster(), rank, o, Kind::Scaled),
        _ => match opcode.strip_prefix(COMMIT) {
            Some(".b64") => commit(&mut lane.cluster(), rank, o.word(0)),
            Some(".multicast::cluster.b64") => {
                in_blocks(o.word(0), o.word(1)).try_for_each(|barrier| commit(&mut lane.cluster(), rank, barrier))
            }
            _ => unknown(),
        },
    }
}

/// 16 rows of 128 accumulators, which reach the registers when the warp waits for them.
fn load(lane: &Lane, warp: &[&Operands; LANES]) -> Outcome {
    let (from, rank, places) = (warp[0].word(64), rank_of(lane.shared_address), SumPlaces::of(warp, 64));
    let quarters = [from >> 16, (from >> 16) + 15].map(|row| row / 32);
    require(quarters == [lane.thread / 32 % 4; 2], "a warp reaches only its own quarter of the rows")?;
    let work = move |cluster: &mut Cluster| {
        places.update(|row, column, _| {
            cluster.tensor_memory(rank).word(from, row, column).map(|word| f32::from_bits(*word))
        })
    };
    lane.cluster().defer(Queue::Sums(warp_of(lane)), Box::new(work));
    Ok(())
}

fn commit(cluster: &mut Cluster, rank: u32, barrier: u32) -> Outcome {
    let issued = cluster.tensor_memory(rank).done + cluster.tensor_memory(rank).in_flight.len();
    let work = move |cluster: &mut Cluster| {
        while cluster.tensor_memory(rank).done < issued {
            let memory = cluster.tensor_memory(rank);
            memory.done += 1;
            memory.in_flight.pop_front().ok_or("tensor memory was freed before its barrier was awaited")?(cluster)?;
        }
        Ok(())
    };
    cluster.signal_after(barrier, [1, 0], Box::new(work))
}

/// 32 rows of 16 bytes, which each quarter of the rows gets.
fn copy(cluster: &mut Cluster, rank: u32, o: &Operands) -> Outcome {
    let (to, Descriptor { start, stride, .. }) = (o.word(0), Descriptor::new(o.get(1), VERSION_1, rank)?);
    let read = move |cluster: &mut Cluster| {
        (0..32).map(|row| cluster.run(start + row / 8 * stride + row % 8 * 16).copied()).collect::<Outcome<Vec<_>>>()
    };
    let rows = read(cluster)?;
    let work = move |cluster: &mut Cluster| {
        require(read(cluster)? == rows, "shared memory has changed while a copy read it")?;
        for (row, column) in (0..ROWS).flat_map(|row| (0..4).map(move |column| (row, column))) {
            let word = u32::from_le_bytes(rows[row % 32].as_chunks().0[column]);
            *cluster.tensor_memory(rank).word(to, row, column)? = word;
        }
        Ok(())
    };
    cluster.tensor_memory(rank).in_flight.push_back(Box::new(work));
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Halves,
    Bytes,
    Scaled,
}

/// The operands are D, A, B, a word that describes the GEMM, the places of any scales, and whether to add.
fn multiply(cluster: &mut Cluster, rank: u32, o: &Operands, kind: Kind) -> Outcome {
    let (to, about, adds) = (o.word(0), o.word(3), o.get(o.count() - 1) != 0);
    let field = move |first: u32, bits: u32| about >> first & ((1 << bits) - 1);
    let (rows, columns) = (field(24, 5) * 16, field(17, 6) * 8);
    // The bits of the formats, the orientations and the sizes, and then those that differ by kind.
    let (known, fixed) = (0x1F7F_9F80, if kind == Kind::Scaled { 1 << 23 } else { 1 << 4 });
    let scale_bytes = if kind == Kind::Scaled { 3 << 29 | 3 << 4 } else { 0 };
    require(rows as usize == ROWS && about & !(known | scale_bytes) == fixed, "such a GEMM is not imitated")?;
    let described = |index: u32, lines| {
        let dtype = match (kind, field(7 + 3 * index, 3)) {
            (Kind::Halves, 1) => DType::BF16,
            (Kind::Bytes | Kind::Scaled, 0) => DType::E4M3FN,
            (Kind::Bytes | Kind::Scaled, 1) => DType::E5M2,
            _ => return unknown(),
        };
        let descriptor = Descriptor::new(o.get(1 + index as usize), VERSION_1 | SWIZZLE_OF_128, rank)?;
        Ok(Described { descriptor, dtype, transposed: field(15 + index, 1) == 1, lines: 0..lines })
    };
    let (a_place, b_place) = (described(0, rows)?, described(1, columns)?);
    let (a, b) = (a_place.read(cluster)?, b_place.read(cluster)?);
    let scales = (kind == Kind::Scaled).then(|| [(o.word(4), field(29, 2)), (o.word(5), field(4, 2))]);

    let work = move |cluster: &mut Cluster| {
        a_place.check_is_still(cluster, &a)?;
        b_place.check_is_still(cluster, &b)?;
        let (memory, columns) = (cluster.tensor_memory(rank), columns as usize);
        // Each 32 lines have their scales in a column of their own.
        let mut factors = |side: usize, lines: usize| -> Outcome<Vec<_>> {
            let Some((from, byte)) = scales.map(|scales| scales[side]) else { return Ok(vec![1.0; lines]) };
            (0..lines)
                .map(|line| Ok(mx_scale((*memory.word(from, line % 32, line / 32)? >> (8 * byte)) as u8)))
                .collect()
        };
        let (by_row, by_column) = (factors(0, ROWS)?, factors(1, columns)?);
        for (row, acc) in a.times(&b).chunks(columns).enumerate() {
            for (column, &sum) in acc.iter().enumerate() {
                let (place, sum) = (memory.word(to, row, column)?, f64::from(sum) * by_row[row] * by_column[column]);
                *place = (sum as f32 + if adds { f32::from_bits(*place) } else { 0.0 }).to_bits();
            }
        }
        Ok(())
    };
    cluster.tensor_memory(rank).in_flight.push_back(Box::new(work));
    Ok(())
}
