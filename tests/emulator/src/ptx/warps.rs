//! What a warp does as one: it elects a lane, moves 8x8 matrices, and multiplies.

use fp8_core::DType;

use super::cluster::{Queue, finish, rank_of, together, warp_of};
use super::matrices::{Described, Descriptor, Matrix, SumPlaces, element, mx_scale, place_of_sum};
use super::{LANES, Operands, Outcome, require, unknown};
use crate::lane::Lane;

/// Of a descriptor of `wgmma`.
const SWIZZLE_OF_128: u64 = 1 << 62;

type Warp<'a> = [&'a Operands<'a>; LANES];

pub(super) fn execute(lane: &Lane, opcode: &str, o: &Operands) -> Outcome {
    let own = Queue::Sums(warp_of(lane));
    together(lane, o, |warp| match opcode {
        "elect.sync" => {
            warp.iter().enumerate().for_each(|(index, o)| o.set(1, index == 0));
            Ok(())
        }
        "ldmatrix.sync.aligned.m8n8.x4.shared.b16" => load_matrices(lane, warp, false),
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16" => load_matrices(lane, warp, true),
        "stmatrix.sync.aligned.m8n8.x4.shared.b16" => store_matrices(lane, warp, false),
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16" => store_matrices(lane, warp, true),
        "wgmma.fence.sync.aligned" => Ok(()),
        "wgmma.commit_group.sync.aligned" => {
            lane.cluster().commit(own);
            Ok(())
        }
        "wgmma.wait_group.sync.aligned" => finish(lane, own, o.get(0) as usize),
        _ => match opcode.split('.').collect::<Vec<_>>()[..] {
            ["wgmma", "mma_async", "sync", "aligned", shape, "f32", a, b] => {
                wgmma(lane, warp, shape, [element(a)?, element(b)?])
            }
            ["mma", "sync", "aligned", shape, "row", "col", ref kind @ ..] => match *kind {
                ["f32", a, b, "f32"] => mma(warp, shape, [element(a)?, element(b)?], false),
                ["kind::mxf8f6f4", "block_scale", "scale_vec::1X", "f32", a, b, "f32", "ue8m0"] => {
                    mma(warp, shape, [element(a)?, element(b)?], true)
                }
                _ => unknown(),
            },
            _ => unknown(),
        },
    })
}

/// Each eight lanes name the rows of one matrix. Of that, lane l gets the two values from 2 * (l % 4) on in row l / 4.
fn load_matrices(lane: &Lane, warp: &Warp, transposed: bool) -> Outcome {
    let rows = warp.iter().map(|o| lane.cluster().run(o.word(4)).copied()).collect::<Outcome<Vec<_>>>()?;
    for (matrix, rows) in rows.chunks(8).enumerate() {
        let value = |row: usize, column: usize| {
            let (row, column) = if transposed { (column, row) } else { (row, column) };
            u32::from(u16::from_le_bytes(rows[row].as_chunks().0[column]))
        };
        for (index, o) in warp.iter().enumerate() {
            o.set(matrix, value(index / 4, index % 4 * 2) | value(index / 4, index % 4 * 2 + 1) << 16);
        }
    }
    Ok(())
}

fn store_matrices(lane: &Lane, warp: &Warp, transposed: bool) -> Outcome {
    for (index, o) in warp.iter().enumerate() {
        let values: [_; 8] = std::array::from_fn(|column| {
            let (row, column) = if transposed { (column, index % 8) } else { (index % 8, column) };
            ((warp[row * 4 + column / 2].word(1 + index / 8) >> (column % 2 * 16)) as u16).to_le_bytes()
        });
        lane.cluster().run(o.word(0))?.copy_from_slice(values.as_flattened());
    }
    Ok(())
}

/// The `n` of a shape such as `m16n8k32`, which must have this `m` and 32 bytes for `k`.
fn width(shape: &str, m: &str, dtype: DType) -> Outcome<usize> {
    let n = shape.strip_prefix(m).and_then(|rest| rest.strip_prefix('n')?.split_once('k'));
    n.filter(|(_, k)| k.parse() == Ok(32 / dtype.bytes())).and_then(|(n, _)| n.parse().ok()).map_or_else(unknown, Ok)
}

/// The operands are D, A, B and C. If it is `scaled`, A's scales follow with their byte and their lanes, and then B's.
fn mma(warp: &Warp, shape: &str, [a, b]: [DType; 2], scaled: bool) -> Outcome {
    require(width(shape, "m16", a)? == 8, "the shape is not imitated")?;
    let acc = Matrix::of_registers(a, warp, 4..8).times(&Matrix::of_registers(b, warp, 8..10));
    let scale = |from: usize, operand| mx_scale((warp[from].word(operand) >> (8 * warp[0].word(operand + 1))) as u8);
    for (lane, o) in warp.iter().enumerate() {
        for index in 0..4 {
            let (row, column) = place_of_sum(lane, index);
            let mut sum = f64::from(acc[8 * row + column]);
            if scaled {
                // Of the four lanes that share two rows, a pair has their scales. Of those that share a column, one has.
                sum *= scale(row % 8 * 4 + 2 * o.get(16) as usize + row / 8, 14);
                sum *= scale(column * 4 + o.get(19) as usize, 17);
            }
            o.set(index, (o.float(10 + index) + sum as f32).to_bits());
        }
    }
    Ok(())
}

/// A warp takes 16 of its group's 64 rows. The operands are D, A, B, whether to add, two signs, and in 16 bits whether each
/// operand in shared memory is transposed.
fn wgmma(lane: &Lane, warp: &Warp, shape: &str, [a_type, b_type]: [DType; 2]) -> Outcome {
    let (o, columns, has_16_bits) = (warp[0], width(shape, "m64", a_type)?, a_type.bytes() == 2);
    let a_at = columns / 2;
    let in_registers = o.count() - a_at == 8 + usize::from(has_16_bits);
    let b_at = a_at + if in_registers { 4 } else { 1 };
    let uniform = if in_registers { b_at } else { a_at }..o.count();
    let agrees = |other: &&Operands| uniform.clone().all(|index| other.get(index) == o.get(index));
    require(warp.iter().all(agrees), "the lanes have different descriptors")?;
    require([o.get(b_at + 2), o.get(b_at + 3)] == [1; 2], "negation is not imitated")?;

    let described = |at, dtype, flag_from_end: usize, lines| {
        let descriptor = Descriptor::new(o.get(at), SWIZZLE_OF_128, rank_of(lane.shared_address))?;
        Outcome::Ok(Described {
            descriptor,
            dtype,
            transposed: has_16_bits && o.get(o.count() - flag_from_end) != 0,
            lines,
        })
    };
    let first_row = lane.thread / 32 % 4 * 16;
    let a_place = (!in_registers).then(|| described(a_at, a_type, 2, first_row..first_row + 16)).transpose()?;
    let (b_place, mut cluster) = (described(b_at, b_type, 1, 0..columns as u32)?, lane.cluster());
    let a = match &a_place {
        Some(place) => place.read(&mut cluster)?,
        None => Matrix::of_registers(a_type, warp, a_at..b_at),
    };
    let (b, adds) = (b_place.read(&mut cluster)?, o.get(b_at + 1) != 0);
    let places = SumPlaces::of(warp, a_at);

    let work = move |cluster: &mut _| {
        a_place.iter().try_for_each(|place| place.check_is_still(cluster, &a))?;
        b_place.check_is_still(cluster, &b)?;
        let acc = a.times(&b);
        places.update(|row, column, old| Ok(acc[row * columns + column] + if adds { old } else { 0.0 }))
    };
    cluster.defer(Queue::Sums(warp_of(lane)), Box::new(work));
    Ok(())
}
