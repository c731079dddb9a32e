//! Which values share a scale, how that scale is chosen, and where it is stored.

use super::DType;

/// Each group of rows starts at a multiple of this, so that no block of scales, and no tile of a GEMM, spans two.
pub const GROUP_ALIGNMENT: u64 = 128;

/// The rows that hold `picks` rows in `groups` groups, however they fall.
pub const fn group_capacity(picks: u64, groups: u64) -> u64 {
    let used = if groups < picks { groups } else { picks };
    (picks + used * (GROUP_ALIGNMENT - 1)) / GROUP_ALIGNMENT * GROUP_ALIGNMENT
}

/// A scale block: the values of a matrix that share one scale. A size of 0 spans the whole axis, and [`Unit::GROUP`]
/// one group.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Unit {
    /// The scale block's height.
    pub rows: u32,
    /// The scale block's width.
    pub columns: u32,
}

impl Unit {
    /// The size of a scale block that spans one expert's group of tokens. Its scale is stored again for every
    /// [`GROUP_ALIGNMENT`] of them, so a reader need not know the groups.
    pub const GROUP: u32 = u32::MAX;

    /// One scale for the matrix.
    pub const TENSOR: Self = Self { rows: 0, columns: 0 };
    /// One scale per row.
    pub const ROW: Self = Self { rows: 1, columns: 0 };
    /// One scale per column.
    pub const COLUMN: Self = Self { rows: 0, columns: 1 };
    /// 128 neighbours in a row.
    pub const BLOCK_1X128: Self = Self { rows: 1, columns: 128 };
    /// 128 neighbours in a column.
    pub const BLOCK_128X1: Self = Self { rows: 128, columns: 1 };
    /// A square tile.
    pub const BLOCK_128X128: Self = Self { rows: 128, columns: 128 };
    /// 32 neighbours in a row, as in MX.
    pub const BLOCK_1X32: Self = Self { rows: 1, columns: 32 };
    /// 32 neighbours in a column.
    pub const BLOCK_32X1: Self = Self { rows: 32, columns: 1 };

    /// The same values, seen in the transposed matrix.
    pub const fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows }
    }

    /// The same scale block among grouped rows: one that spanned all rows spans one group.
    pub const fn within_group(self) -> Self {
        Self { rows: if self.rows == 0 { Self::GROUP } else { self.rows }, ..self }
    }

    /// The scale block that each stored scale stands for.
    pub const fn stored(self) -> Self {
        const fn along(size: u32) -> u32 {
            if size == Unit::GROUP { GROUP_ALIGNMENT as u32 } else { size }
        }
        Self { rows: along(self.rows), columns: along(self.columns) }
    }

    /// The row and column of the scale block that holds this element.
    pub const fn containing(self, row: u64, column: u64) -> (u64, u64) {
        const fn along(index: u64, size: u32) -> u64 {
            if size == 0 { 0 } else { index / size as u64 }
        }
        (along(row, self.stored().rows), along(column, self.stored().columns))
    }

    /// How many scale blocks there are down and across a matrix. Partial scale blocks at the edges count.
    pub const fn count(self, rows: u64, columns: u64) -> (u64, u64) {
        const fn along(length: u64, size: u32) -> u64 {
            if size == 0 { 1 } else { length.div_ceil(size as u64) }
        }
        (along(rows, self.stored().rows), along(columns, self.stored().columns))
    }
}

/// How a scale block's largest magnitude becomes its scale.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct ScaleRule(pub u32);

impl ScaleRule {
    /// The multiplier is `largest / max(amax, 1e-12)`. Its reciprocal is stored, as f32.
    pub const ANY: Self = Self(1);
    /// As `ANY`, with the multiplier's mantissa cleared.
    pub const POWER_OF_TWO: Self = Self(2);
    /// The E8M0 byte `127 + ceil(log2(amax / largest))`. Nothing saturates.
    pub const MX_CEIL: Self = Self(3);
    /// The E8M0 byte `127 + floor(log2(amax)) - floor(log2(largest))`, as the OCP specification has it.
    pub const MX_FLOOR: Self = Self(4);

    /// The type of the stored scales, unless they are [`ScaleLayout::TILED`].
    pub const fn dtype(self) -> DType {
        match self {
            Self::MX_CEIL | Self::MX_FLOOR => DType::E8M0,
            _ => DType::F32,
        }
    }
}

/// How a matrix is scaled.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Scaling {
    /// Which values share a scale.
    pub unit: Unit,
    /// How that scale is chosen.
    pub rule: ScaleRule,
}

/// The order of a matrix's scales in memory. A device says which it wants.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct ScaleLayout(pub u32);

impl ScaleLayout {
    /// The grid of scale blocks, row by row.
    pub const DENSE: Self = Self(1);
    /// What tensor cores load fastest: column by column where scale blocks are one row high, else row by row, with each
    /// such line padded with zeros to a multiple of 4 scales.
    pub const ALIGNED: Self = Self(2);
    /// What Blackwell's matrix units read. Whatever the block, each 32 values of a row have their scale as an E8M0
    /// byte. The bytes of 128 x 128 values are a tile of 512, in which the `i`-th of row `r` is at
    /// `r % 32 * 16 + r / 32 * 4 + i`. Tiles lie row by row, and are padded with zeros.
    pub const TILED: Self = Self(3);

    /// The layout of such scales on a device that wants this one. Those that E8M0 bytes cannot stand for exactly are
    /// not `TILED`, but `ALIGNED`.
    pub const fn of(self, Scaling { unit, rule }: Scaling) -> Self {
        let fits = rule.0 != ScaleRule::ANY.0 && unit.stored().columns.is_multiple_of(32);
        if self.0 == Self::TILED.0 && !fits { Self::ALIGNED } else { self }
    }
}

/// Where each scale of one matrix is. In a stack of matrices, one grid follows another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScaleGrid {
    /// What each stored scale stands for.
    pub unit: Unit,
    /// Scale blocks down the matrix.
    pub rows: u64,
    /// Scale blocks across the matrix.
    pub columns: u64,
    /// Scales from one scale block, or one tile of them, to the one below it.
    pub row_stride: u64,
    /// Scales from one scale block, or one tile of them, to the one on its right.
    pub column_stride: u64,
    /// Scales in all, padding included.
    pub len: u64,
    tiled: bool,
}

impl ScaleGrid {
    /// The grid of a matrix of `rows` by `columns` values.
    pub const fn new(rows: u64, columns: u64, unit: Unit, layout: ScaleLayout) -> Self {
        let tiled = matches!(layout, ScaleLayout::TILED);
        let unit = if tiled { Unit::BLOCK_1X32 } else { unit.stored() };
        let (rows, columns) = unit.count(rows, columns);
        let (row_stride, column_stride, len) = match layout {
            ScaleLayout::TILED => (columns.div_ceil(4) * 512, 512, rows.div_ceil(128) * columns.div_ceil(4) * 512),
            ScaleLayout::ALIGNED if unit.rows == 1 => (1, rows.next_multiple_of(4), rows.next_multiple_of(4) * columns),
            ScaleLayout::ALIGNED => (columns.next_multiple_of(4), 1, rows * columns.next_multiple_of(4)),
            _ => (columns, 1, rows * columns),
        };
        Self { unit, rows, columns, row_stride, column_stride, len, tiled }
    }

    /// The place of the scale of the block in this row and column of the grid.
    pub const fn index(&self, row: u64, column: u64) -> u64 {
        if !self.tiled {
            return row * self.row_stride + column * self.column_stride;
        }
        row / 128 * self.row_stride + column / 4 * self.column_stride + row % 32 * 16 + row / 32 % 4 * 4 + column % 4
    }

    /// The place of the scale of the value in this row and column of the matrix.
    pub const fn index_of_value(&self, row: u64, column: u64) -> u64 {
        let (row, column) = self.unit.containing(row, column);
        self.index(row, column)
    }
}
