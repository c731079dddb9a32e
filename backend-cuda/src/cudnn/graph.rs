//! Builds a graph of tensor operations, and asks cuDNN for a fused kernel that computes it.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnDataType_t::{self as DataType, *};
use cudarc::cudnn::sys::cudnnPointwiseMode_t::{self as Mode, *};
use cudarc::cudnn::sys::{self, cudnnReduceTensorOp_t as Reduction};
use fp8_sdk::{Error, Result};

use super::descriptor::{Descriptor, Link};
use super::ragged::{Ragged, TABLES, Table, Translator};

/// `[batch, heads, rows, columns]`.
type Axes = [u64; 4];

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub dims: Axes,
    pub strides: Axes,
    /// A table that says where each matrix of the batch starts, in place of the first stride.
    pub offsets: Option<Link>,
}

#[derive(Clone, Copy)]
pub(super) struct Tensor {
    link: Link,
    pub layout: Layout,
}

/// Which axes of a GEMM are tokens, and so end with their document.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MatmulKind {
    /// Queries by keys.
    Scores,
    /// The same, with zeros beyond.
    Padded,
    OverKeys,
    OverQueries,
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
    documents: Option<Documents>,
}

struct Documents {
    ragged: Ragged,
    /// In queries, and in keys.
    lengths: [Tensor; 2],
    tables: Vec<Link>,
}

/// A compiled graph.
pub(crate) struct Fused {
    pub(super) plan: Descriptor,
    /// By the tensor's id.
    pub(super) sources: Vec<(u64, Source)>,
    /// cuDNN's own workspace follows ours.
    pub(super) scratch_bytes: u64,
    pub(super) translator: Option<Translator>,
    _parts: Vec<Descriptor>,
}

impl Layout {
    pub fn packed(dims: Axes) -> Self {
        Self { dims, strides: [dims[1] * dims[2] * dims[3], dims[2] * dims[3], dims[3], 1], offsets: None }
    }

    pub fn swapped(mut self) -> Self {
        self.dims.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }
}

impl Graph {
    pub fn new(ragged: Option<Ragged>) -> Result<Self> {
        let Some(ragged) = ragged else { return Ok(Self::default()) };
        let mut graph = Self { scratch_bytes: ragged.bytes(), ..Self::default() };
        let mut list =
            |dtype, length, at| graph.tensor(dtype, Layout::packed([length, 1, 1, 1]), Some(Source::Scratch(at)));
        let lengths = [list(CUDNN_DATA_INT32, ragged.documents, 0)?, list(CUDNN_DATA_INT32, ragged.documents, 0)?];
        let table = |index| Ok(list(CUDNN_DATA_INT64, ragged.documents + 1, ragged.table(index))?.link);
        let tables = (0..TABLES).map(table).collect::<Result<_>>()?;
        Ok(Self { documents: Some(Documents { ragged, lengths, tables }), ..graph })
    }

    pub fn ragged(&self) -> Option<Ragged> {
        self.documents.as_ref().map(|documents| documents.ragged)
    }

    pub fn lengths(&self) -> Option<[Tensor; 2]> {
        self.documents.as_ref().map(|documents| documents.lengths)
    }

    /// A batch of sequences as one of their documents, if they have any.
    pub fn by_documents(&self, mut layout: Layout, table: Table) -> Layout {
        if let Some(Documents { ragged, tables, .. }) = &self.documents {
            (layout.dims[0], layout.strides[0]) = (ragged.documents, layout.dims[2] * layout.strides[2]);
            layout.offsets = Some(tables[table as usize]);
        }
        layout
    }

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
    pub fn tensor(&mut self, dtype: DataType, layout: Layout, source: Option<Source>) -> Result<Tensor> {
        let id = self.parts.len() as u64 + 1;
        self.sources.extend(source.map(|source| (id, source)));
        let descriptor = Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .set(CUDNN_ATTR_TENSOR_DATA_TYPE, dtype)?
            .set_all(CUDNN_ATTR_TENSOR_DIMENSIONS, &layout.dims)?
            .set_all(CUDNN_ATTR_TENSOR_STRIDES, &layout.strides)?
            .set_some(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC, layout.offsets)?
            .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)?
            .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, 16u64)?
            .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, source.is_none())?
            .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, matches!(source, Some(Source::Constant(_))))?;
        Ok(Tensor { link: self.keep(descriptor)?, layout })
    }

    pub fn temporary(&mut self, dtype: DataType, dims: Axes) -> Result<Tensor> {
        self.tensor(dtype, Layout::packed(dims), None)
    }

    pub fn constant(&mut self, value: f32) -> Result<Tensor> {
        self.tensor(CUDNN_DATA_FLOAT, Layout::packed([1; 4]), Some(Source::Constant(value)))
    }

    /// An f32 or BF16 array in the workspace. It is packed, unless it shares the offsets of `like`.
    pub fn scratch(&mut self, dtype: DataType, like: Layout) -> Result<Tensor> {
        let (layout, elements) = match self.ragged() {
            Some(ragged) => (like, ragged.tokens() * like.strides[2]),
            None => (Layout::packed(like.dims), like.dims.iter().product()),
        };
        let offset = self.scratch_bytes;
        self.scratch_bytes += (elements * if dtype == CUDNN_DATA_FLOAT { 4 } else { 2 }).next_multiple_of(256);
        self.tensor(dtype, layout, Some(Source::Scratch(offset)))
    }

    pub fn pointwise_into(&mut self, result: Tensor, mode: Mode, inputs: &[Tensor]) -> Result<Tensor> {
        self.apply(result, function(mode, CUDNN_DATA_FLOAT)?, inputs)
    }

    /// A truth value for each element of the first input.
    pub fn condition(&mut self, mode: Mode, inputs: [Tensor; 2]) -> Result<Tensor> {
        let result = self.temporary(CUDNN_DATA_BOOLEAN, inputs[0].layout.dims)?;
        self.apply(result, function(mode, CUDNN_DATA_BOOLEAN)?, &inputs)
    }

    /// An f32 result of the first input's shape.
    pub fn pointwise(&mut self, mode: Mode, inputs: &[Tensor]) -> Result<Tensor> {
        let result = self.temporary(CUDNN_DATA_FLOAT, inputs[0].layout.dims)?;
        self.pointwise_into(result, mode, inputs)
    }

    /// Each element's index along an axis.
    pub fn index(&mut self, like: Tensor, axis: u64, precision: DataType) -> Result<Tensor> {
        let result = self.temporary(CUDNN_DATA_INT32, like.layout.dims)?;
        let function = function(CUDNN_POINTWISE_GEN_INDEX, precision)?.set(CUDNN_ATTR_POINTWISE_AXIS, axis)?;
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

    pub fn matmul_into(&mut self, result: Tensor, a: Tensor, b: Tensor, kind: MatmulKind) -> Result<Tensor> {
        let [queries, keys] = [0, 1].map(|index| self.lengths().map(|both| both[index].link));
        let [m, n, k] = match kind {
            MatmulKind::Scores | MatmulKind::Padded => [queries, keys, None],
            MatmulKind::OverKeys => [queries, None, keys],
            MatmulKind::OverQueries => [keys, None, queries],
        };
        let sums = Descriptor::new(CUDNN_BACKEND_MATMUL_DESCRIPTOR)?
            .set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_DATA_FLOAT)?
            .set_some(CUDNN_ATTR_MATMUL_PADDING_VALUE, m.filter(|_| kind == MatmulKind::Padded).map(|_| 0.0))?;
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.link)?
            .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.link)?
            .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, result.link)?
            .set_some(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, m)?
            .set_some(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, n)?
            .set_some(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, k)?
            .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, self.keep(sums)?)?;
        self.operation(operation, result)
    }

    pub fn matmul(&mut self, dtype: DataType, a: Tensor, b: Tensor, kind: MatmulKind) -> Result<Tensor> {
        let ([batch, heads, rows, _], [.., columns]) = (a.layout.dims, b.layout.dims);
        let result = self.temporary(dtype, [batch, heads, rows, columns])?;
        self.matmul_into(result, a, b, kind)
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
        let [batch, heads, rows, _] = x.layout.dims;
        let result = self.temporary(CUDNN_DATA_FLOAT, [batch, heads, rows, 1])?;
        self.reduce_into(result, how, x)
    }

    pub fn transpose(&mut self, dtype: DataType, x: Tensor) -> Result<Tensor> {
        let result = self.tensor(dtype, x.layout.swapped(), None)?;
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.link)?
            .set(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, result.link)?;
        self.operation(operation, result)
    }

    /// Takes the first engine of the heuristic that builds: on Hopper the only other is half as fast. Also returns the
    /// bytes of workspace that it needs.
    pub fn compile(mut self, handle: sys::cudnnHandle_t, translator: Option<Translator>) -> Result<(Fused, u64)> {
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
        let (plan, mut bytes) = (plan?, [0u64]);
        plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, &mut bytes)?;
        let Self { mut parts, sources, scratch_bytes, .. } = self;
        parts.extend(engines.into_iter().chain([heuristic]));
        parts.reverse(); // Each is dropped before what it links to.
        Ok((Fused { plan, sources, scratch_bytes, translator, _parts: parts }, scratch_bytes + bytes[0]))
    }
}

fn function(mode: Mode, precision: DataType) -> Result<Descriptor> {
    Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?
        .set(CUDNN_ATTR_POINTWISE_MODE, mode)?
        .set(CUDNN_ATTR_POINTWISE_MATH_PREC, precision)
}
