//! The operands of the tensor cores, wherever they lie, and their GEMMs. Sums have all the bits of f32.

use std::iter::zip;
use std::ops::Range;
use std::sync::LazyLock;

use fp8_core::{DType, Format, widen_bf16};
use half::f16;

use super::cluster::{Cluster, start_of, swizzled};
use super::{LANES, Operands, Outcome, require, unknown};

/// For each row of A or column of B, the 32 bytes of the summed axis that one instruction takes.
#[derive(PartialEq)]
pub(super) struct Matrix {
    dtype: DType,
    lines: Vec<[u8; 32]>,
}

/// A type, as opcodes name it.
pub(super) fn element(name: &str) -> Outcome<DType> {
    match name {
        "f16" => Ok(DType::F16),
        "bf16" => Ok(DType::BF16),
        "e4m3" => Ok(DType::E4M3FN),
        "e5m2" => Ok(DType::E5M2),
        _ => unknown(),
    }
}

/// The row and the column of a lane's sum with this index.
pub(super) fn place_of_sum(lane: usize, index: usize) -> (usize, usize) {
    (lane / 4 + 8 * (index / 2 % 2), 8 * (index / 4) + 2 * (lane % 4) + index % 2)
}

/// The variables of a warp's accumulators, lane by lane, which are written after their instruction has ended.
pub(super) struct SumPlaces(Vec<*mut f32>);

impl SumPlaces {
    /// The first `count` operands of each lane.
    pub fn of(warp: &[&Operands; LANES], count: usize) -> Self {
        Self(warp.iter().flat_map(|own| (0..count).map(|index| own.place(index))).collect())
    }

    /// Sets each to what `sum` makes of its row, its column and its value.
    pub fn update(&self, mut sum: impl FnMut(usize, usize, f32) -> Outcome<f32>) -> Outcome {
        for (lane, places) in self.0.chunks(self.0.len() / LANES).enumerate() {
            for (index, &place) in places.iter().enumerate() {
                let (row, column) = place_of_sum(lane, index);
                // SAFETY: a kernel keeps its accumulators until it has waited for them, and its lanes are stopped.
                unsafe { *place = sum(row, column, *place)? };
            }
        }
        Ok(())
    }
}

/// The factor that an E8M0 byte stands for.
pub(super) fn mx_scale(byte: u8) -> f64 {
    if byte == u8::MAX { f64::NAN } else { 2f64.powi(i32::from(byte) - 127) }
}

impl Matrix {
    /// From a warp's registers: four operands hold 16 lines, and two hold 8.
    pub fn of_registers(dtype: DType, warp: &[&Operands; LANES], operands: Range<usize>) -> Self {
        let eights = operands.len() / 2;
        let mut lines = vec![[0; 32]; 8 * eights];
        for (lane, own) in warp.iter().enumerate() {
            for (index, operand) in operands.clone().enumerate() {
                let line = &mut lines[index % eights * 8 + lane / 4];
                line[index / eights * 16 + lane % 4 * 4..][..4].copy_from_slice(&own.word(operand).to_le_bytes());
            }
        }
        Self { dtype, lines }
    }

    /// `self` times the transpose of `other`, row by row.
    pub fn times(&self, other: &Self) -> Vec<f32> {
        let (a, b, [rows, columns]) = (self.values(), other.values(), [self, other].map(|matrix| matrix.lines.len()));
        let mut acc = vec![0.0; rows * columns];
        for (row, acc) in acc.chunks_exact_mut(columns).enumerate() {
            for (eight, acc) in acc.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                for (a, b) in zip(a.chunks_exact(rows), b.as_chunks::<8>().0.chunks_exact(columns / 8)) {
                    *acc = std::array::from_fn(|index| acc[index] + a[row] * b[eight][index]);
                }
            }
        }
        acc
    }

    /// By their place on the summed axis, and then by line.
    fn values(&self) -> Vec<f32> {
        static DECODED: LazyLock<[[f32; 256]; 2]> = LazyLock::new(|| {
            [Format::E4M3FN, Format::E5M2].map(|format| std::array::from_fn(|byte| format.decode(byte as u8)))
        });
        let (decoded, mut values) = (&DECODED[usize::from(self.dtype == DType::E5M2)], Vec::new());
        for at in (0..32).step_by(self.dtype.bytes() as usize) {
            match self.dtype {
                DType::BF16 => values
                    .extend(self.lines.iter().map(|line| widen_bf16(u16::from_le_bytes([line[at], line[at + 1]])))),
                DType::F16 => {
                    values.extend(self.lines.iter().map(|line| f16::from_le_bytes([line[at], line[at + 1]]).to_f32()))
                }
                _ => values.extend(self.lines.iter().map(|line| decoded[usize::from(line[at])])),
            }
        }
        values
    }
}

/// The fields that the descriptors of `wgmma` and of `tcgen05` share, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Descriptor {
    pub start: u32,
    leading: u32,
    /// From one run of 8 rows to the next.
    pub stride: u32,
}

impl Descriptor {
    /// `mode` is what the bits from the 46th on must be, which name the version and the swizzle.
    pub fn new(bits: u64, mode: u64, rank: u32) -> Outcome<Self> {
        require(bits >> 46 << 46 == mode, "the descriptor's mode is not imitated")?;
        let field = |first: u32| ((bits >> first) as u32 & 0x3FFF) << 4;
        Ok(Self { start: start_of(rank) + field(0), leading: field(16), stride: field(32) })
    }
}

/// Some lines of an operand in shared memory, under the swizzle of 128 bytes.
#[derive(Clone)]
pub(super) struct Described {
    pub descriptor: Descriptor,
    pub dtype: DType,
    /// Whether the summed axis runs down the rows.
    pub transposed: bool,
    pub lines: Range<u32>,
}

impl Described {
    pub fn read(&self, cluster: &mut Cluster) -> Outcome<Matrix> {
        let (Descriptor { start, leading, stride }, bytes) = (self.descriptor, self.dtype.bytes() as usize);
        let mut run = |row: u32, at: u32| cluster.run(swizzled(start + row / 8 * stride + row % 8 * 128 + at)).copied();
        let mut lines = vec![[0; 32]; self.lines.len()];
        if self.transposed {
            for (first, lines) in zip(self.lines.clone().step_by(16 / bytes), lines.chunks_mut(16 / bytes)) {
                let across = first * bytes as u32;
                for depth in 0..32 / bytes {
                    let values = run(depth as u32, across / 128 * leading + across % 128)?;
                    for (line, value) in zip(&mut *lines, values.chunks(bytes)) {
                        line[depth * bytes..][..bytes].copy_from_slice(value);
                    }
                }
            }
        } else {
            for (row, line) in zip(self.lines.clone(), &mut lines) {
                line.copy_from_slice([run(row, 0)?, run(row, 16)?].as_flattened());
            }
        }
        Ok(Matrix { dtype: self.dtype, lines })
    }

    /// The tensor cores may read it at any time until they are done.
    pub fn check_is_still(&self, cluster: &mut Cluster, read: &Matrix) -> Outcome {
        require(self.read(cluster)? == *read, "shared memory has changed while a GEMM read it")
    }
}
