//! Builds a graph of tensor operations, and asks cuDNN for a fused kernel that computes it.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnDataType_t::{self as DataType, *};
use cudarc::cudnn::sys::cudnnPointwiseMode_t::{self as Mode, *};
use cudarc::cudnn::sys::{self, cudnnReduceTensorOp_t as Reduction};
use fp8_core::abi::View;
use fp8_sdk::{Error, Result};

use super::descriptor::{Descriptor, Link};

/// `[batch, heads, rows, columns]`.
pub(super) type Axes = [u64; 4];

#[derive(Clone, Copy)]
pub(super) struct Tensor {
    link: Link,
    pub dims: Axes,
    pub strides: Axes,
}

/// Where a tensor that is not virtual will be at launch.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// The op's view with this field name.
    Field(&'static str),
    /// These bytes into the workspace.
    Scratch(u64),
    /// A number on the host.
    Constant(f32),
}

#[derive(Default)]
pub(super) struct Graph {
    /// Everything that the operations link to.
    parts: Vec<Descriptor>,
    operations: Vec<Link>,
    sources: Vec<(u64, Source)>,
    scratch_bytes: u64,
}

/// A compiled graph.
pub(crate) struct Fused {
    pub(super) plan: Descriptor,
    /// By the tensor's id.
    pub(super) sources: Vec<(u64, Source)>,
    /// cuDNN's own workspace follows ours.
    pub(super) scratch_bytes: u64,
    _parts: Vec<Descriptor>,
}

pub(super) fn packed(dims: Axes) -> Axes {
    [dims[1] * dims[2] * dims[3], dims[2] * dims[3], dims[3], 1]
}

pub(super) fn swapped([batch, heads, rows, columns]: Axes) -> Axes {
    [batch, heads, columns, rows]
}

impl Graph {
    fn keep(&mut self, descriptor: Descriptor) -> Result<Link> {
        let link = descriptor.link();
        self.parts.push(descriptor.finish()?);
        Ok(link)
    }

    fn operation(&mut self, descriptor: Descriptor, result: Tensor) -> Result<Tensor> {
        let link = self.keep(descriptor)?;
        self.operations.push(link);
        Ok(result)
    }

    /// Without a source it is virtual: it never reaches memory.
    pub fn tensor(&mut self, dtype: DataType, dims: Axes, strides: Axes, source: Option<Source>) -> Result<Tensor> {
        let id = self.parts.len() as u64 + 1;
        self.sources.extend(source.map(|source| (id, source)));
        let descriptor = Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .set(CUDNN_ATTR_TENSOR_DATA_TYPE, dtype)?
            .set_all(CUDNN_ATTR_TENSOR_DIMENSIONS, &dims)?
            .set_all(CUDNN_ATTR_TENSOR_STRIDES, &strides)?
            .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)?
            .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, 16u64)?
            .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, source.is_none())?
            .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, matches!(source, Some(Source::Constant(_))))?;
        Ok(Tensor { link: self.keep(descriptor)?, dims, strides })
    }

    pub fn temporary(&mut self, dtype: DataType, dims: Axes) -> Result<Tensor> {
        self.tensor(dtype, dims, packed(dims), None)
    }

    pub fn constant(&mut self, value: f32) -> Result<Tensor> {
        self.tensor(CUDNN_DATA_FLOAT, [1; 4], [1; 4], Some(Source::Constant(value)))
    }

    /// Packed f32 in the workspace.
    pub fn scratch(&mut self, dims: Axes) -> Result<Tensor> {
        let offset = self.scratch_bytes;
        self.scratch_bytes += (dims.iter().product::<u64>() * 4).next_multiple_of(256);
        self.tensor(CUDNN_DATA_FLOAT, dims, packed(dims), Some(Source::Scratch(offset)))
    }

    /// A BF16 view of `[batch, tokens, heads, size]`. `arrange` may swap its tokens and size.
    pub fn heads(&mut self, field: &'static str, view: &View, arrange: fn(Axes) -> Axes) -> Result<Tensor> {
        let by_head = |[batch, tokens, heads, size]: Axes| arrange([batch, heads, tokens, size]);
        self.tensor(CUDNN_DATA_BFLOAT16, by_head(view.shape), by_head(view.strides), Some(Source::Field(field)))
    }

    pub fn pointwise_into(&mut self, result: Tensor, mode: Mode, inputs: &[Tensor]) -> Result<Tensor> {
        let precision = if mode == CUDNN_POINTWISE_CMP_GE { CUDNN_DATA_BOOLEAN } else { CUDNN_DATA_FLOAT };
        self.apply(result, function(mode, precision)?, inputs)
    }

    /// An f32 result of the first input's shape.
    pub fn pointwise(&mut self, mode: Mode, inputs: &[Tensor]) -> Result<Tensor> {
        let result = self.temporary(CUDNN_DATA_FLOAT, inputs[0].dims)?;
        self.pointwise_into(result, mode, inputs)
    }

    /// Each element's index along an axis.
    pub fn index(&mut self, like: Tensor, axis: u64) -> Result<Tensor> {
        let result = self.temporary(CUDNN_DATA_INT32, like.dims)?;
        let function = function(CUDNN_POINTWISE_GEN_INDEX, CUDNN_DATA_FLOAT)?.set(CUDNN_ATTR_POINTWISE_AXIS, axis)?;
        self.apply(result, function, &[like])
    }

    fn apply(&mut self, result: Tensor, function: Descriptor, inputs: &[Tensor]) -> Result<Tensor> {
        let mut operation = Descriptor::new(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, self.keep(function)?)?
            .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result.link)?;
        let slots = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        for (slot, input) in slots.into_iter().zip(inputs) {
            operation = operation.set(slot, input.link)?;
        }
        self.operation(operation, result)
    }

    pub fn matmul_into(&mut self, result: Tensor, a: Tensor, b: Tensor) -> Result<Tensor> {
        let sums =
            Descriptor::new(CUDNN_BACKEND_MATMUL_DESCRIPTOR)?.set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_DATA_FLOAT)?;
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.link)?
            .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.link)?
            .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, result.link)?
            .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, self.keep(sums)?)?;
        self.operation(operation, result)
    }

    pub fn matmul(&mut self, dtype: DataType, a: Tensor, b: Tensor) -> Result<Tensor> {
        let result = self.temporary(dtype, [a.dims[0], a.dims[1], a.dims[2], b.dims[3]])?;
        self.matmul_into(result, a, b)
    }

    /// Reduces along the axes in which `result` is shorter.
    pub fn reduce_into(&mut self, result: Tensor, how: Reduction, x: Tensor) -> Result<Tensor> {
        let reduction = Descriptor::new(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)?
            .set(CUDNN_ATTR_REDUCTION_OPERATOR, how)?
            .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_DATA_FLOAT)?;
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.link)?
            .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result.link)?
            .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, self.keep(reduction)?)?;
        self.operation(operation, result)
    }

    pub fn reduce_rows(&mut self, how: Reduction, x: Tensor) -> Result<Tensor> {
        let result = self.temporary(CUDNN_DATA_FLOAT, [x.dims[0], x.dims[1], x.dims[2], 1])?;
        self.reduce_into(result, how, x)
    }

    pub fn transpose(&mut self, dtype: DataType, x: Tensor) -> Result<Tensor> {
        let result = self.tensor(dtype, swapped(x.dims), swapped(x.strides), None)?;
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.link)?
            .set(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, result.link)?;
        self.operation(operation, result)
    }

    /// Takes the first engine of the heuristic that builds. Also returns the bytes of workspace that it needs.
    pub fn compile(mut self, handle: sys::cudnnHandle_t) -> Result<(Fused, u64)> {
        let graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle)?
            .set_all(CUDNN_ATTR_OPERATIONGRAPH_OPS, &self.operations)?;
        let heuristic = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
            .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, self.keep(graph)?)?
            .set(CUDNN_ATTR_ENGINEHEUR_MODE, sys::cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A)?
            .finish()?;
        let engines =
            (0..16).map(|_| Descriptor::new(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)).collect::<Result<Vec<_>>>()?;
        let mut links: Vec<_> = engines.iter().map(Descriptor::link).collect();
        let found = heuristic.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, &mut links)?;

        let mut plan = Err(Error::failed("cuDNN has no engine for this attention"));
        for &engine in &links[..found] {
            plan = plan.or_else(|_| {
                Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
                    .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle)?
                    .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine)?
                    .finish()
            });
        }
        let (plan, mut bytes) = (plan.map_err(|error| Error::unsupported(error.to_string()))?, [0u64]);
        plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, &mut bytes)?;
        let Self { mut parts, sources, scratch_bytes, .. } = self;
        parts.extend(engines.into_iter().chain([heuristic]));
        parts.reverse(); // Each is dropped before what it links to.
        Ok((Fused { plan, sources, scratch_bytes, _parts: parts }, scratch_bytes + bytes[0]))
    }
}

fn function(mode: Mode, precision: DataType) -> Result<Descriptor> {
    Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?
        .set(CUDNN_ATTR_POINTWISE_MODE, mode)?
        .set(CUDNN_ATTR_POINTWISE_MATH_PREC, precision)
}
