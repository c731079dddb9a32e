//! Rows of activations on their way to other ranks, in FP8 where their GEMM reads the same bytes either way.

use fp8_core::abi::ROW_ALIGNMENT;
use fp8_core::{DType, Quantization, ScaleGrid, ScaleLayout};
use fp8_host::{Result, Tensor};

use crate::exec::Executor;
use crate::quant::QuantizationSpec;

pub(super) struct Message {
    /// The one allocation that holds it.
    pub memory: Tensor,
    /// Packed matrices with a row for each of its rows: the values, or else the codes and the scales.
    pub parts: Vec<Tensor>,
    /// As ops read it.
    pub matrix: Tensor,
    quantization: Option<Quantization>,
}

impl Message {
    /// Of packed `values` that their receiver wants as `spec` asks.
    ///
    /// A row can travel in FP8 if it has its own scales. Quantizing it again gives the same bytes and scales. Only its
    /// transposed copy is rounded a second time, unless the scales are powers of two.
    pub fn of(exec: &Executor, values: &Tensor, spec: QuantizationSpec) -> Result<Self> {
        let Some(how) = spec.rows.filter(|how| how.scaling.unit.rows == 1 && !spec.plain) else {
            return Ok(Self::plain(values.clone()));
        };
        let message = Self::quantized(exec, how, values.dims()?)?;
        exec.quantize_into(values, &message.matrix, spec).map(|()| message)
    }

    /// Room for so many `rows` like these.
    pub fn with_rows(&self, exec: &Executor, rows: usize) -> Result<Self> {
        let [_, width] = self.matrix.dims()?;
        match self.quantization {
            Some(how) => Self::quantized(exec, how, [rows, width]),
            None => exec.activation(&[rows, width]).map(Self::plain),
        }
    }

    /// What its receiver asks for. An operand's health is measured where it is first quantized.
    pub fn spec_on_arrival(&self, spec: QuantizationSpec) -> QuantizationSpec {
        QuantizationSpec { identity: spec.identity.filter(|_| self.quantization.is_none()), ..spec }
    }

    fn plain(values: Tensor) -> Self {
        Self { memory: values.clone(), parts: vec![values.clone()], matrix: values, quantization: None }
    }

    /// Each row's scales lie side by side, whatever the device prefers.
    fn quantized(exec: &Executor, how: Quantization, [rows, width]: [usize; 2]) -> Result<Self> {
        let (format, scale_type) = (how.role.format(exec.device().info().flavor), how.scaling.rule.dtype());
        let scales = ScaleGrid::new(1, width as u64, how.scaling.unit, ScaleLayout::DENSE).len as usize;
        let codes = width.next_multiple_of(ROW_ALIGNMENT as usize);
        let memory = exec.tensor(DType::U8, &[rows * (codes + scales * scale_type.bytes() as usize)])?;
        let scales = memory.slice(0, rows * codes..memory.elements())?.reinterpret(scale_type, &[rows, scales])?;
        let codes = memory.slice(0, 0..rows * codes)?.reshape(&[rows, codes])?;
        let matrix = codes.with_dense_scales(&scales, format, &[rows, width], how.scaling)?;
        Ok(Self { memory, parts: vec![codes, scales], matrix, quantization: Some(how) })
    }
}
