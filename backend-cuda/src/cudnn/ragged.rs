//! Documents as cuDNN's ragged batch, which has a sequence for each.
//!
//! cuDNN wants their lengths, their offsets in the elements of each tensor, and the softmax's statistics by token. A
//! kernel puts all that at the start of the workspace, so the host never sees a document.

use std::ptr;

use fp8_backend_gpu::{NVIDIA_ARITHMETIC, address};
use fp8_core::abi::{Op, Stream, View};
use fp8_sdk::{Error, Result};

use crate::modules::{Function, Modules};

pub(crate) const SOURCE: &str = include_str!("../../kernels/ragged.cu");
const THREADS: u64 = 256;
/// cuDNN reads whole tiles, so its arrays go on for so many tokens after the last.
const SLACK: u64 = 128;

/// The tensors that have a table of offsets. A gradient shares that of its value.
#[derive(Clone, Copy)]
pub(super) enum Table {
    Queries,
    Keys,
    Values,
    Results,
    Statistics,
}

pub(super) const TABLES: usize = Table::Statistics as usize + 1;

#[derive(Clone, Copy)]
pub(super) struct Ragged {
    pub documents: u64,
    /// The batch, the tokens of a sequence, and the heads.
    shape: [u64; 3],
    /// From one token to the next, for each table.
    strides: [u64; TABLES],
}

#[repr(C)]
struct Arguments {
    addresses: [u64; 5],
    strides: [u64; TABLES],
    table_stride: u64,
    sizes: [u32; 4],
    directions: [u32; 2],
}

impl Ragged {
    /// `views` are the queries, keys, values and results, each with its gradient or with itself.
    pub fn new(documents: &View, views: [[&View; 2]; 4]) -> Result<Self> {
        let [batch, length, heads, _] = views[0][0].shape;
        // Heads of other sizes have a known fault.
        let fits = |[view, gradient]: &[&View; 2]| {
            let ([.., heads, size], [sequence, token, head, _]) = (view.shape, view.strides);
            let is_flat = (batch == 1 || sequence == length * token) && (heads - 1) * head + size <= token;
            let axes = usize::from(batch == 1)..;
            is_flat && size.is_multiple_of(16) && gradient.strides[axes.clone()] == view.strides[axes]
        };
        if !views.iter().all(fits) || batch * length * heads > i32::MAX as u64 {
            return Err(Error::unsupported("for documents, cuDNN needs evenly spaced tokens, and heads in runs of 16"));
        }
        let [q, k, v, out] = views.map(|[view, _]| view.strides[1]);
        Ok(Self { documents: documents.shape[0] - 1, shape: [batch, length, heads], strides: [q, k, v, out, heads] })
    }

    /// The tokens that an array in the workspace has room for.
    pub fn tokens(&self) -> u64 {
        self.shape[0] * self.shape[1] + SLACK
    }

    /// The bytes into the workspace of a table. The lengths are at 0.
    pub fn table(&self, index: usize) -> u64 {
        (1 + index as u64) * (8 * (self.documents + 1)).next_multiple_of(256)
    }

    pub fn statistics(&self) -> u64 {
        self.table(TABLES)
    }

    pub fn bytes(&self) -> u64 {
        self.statistics() + (4 * self.tokens() * self.shape[2]).next_multiple_of(256)
    }
}

/// The kernel, for one shape.
pub(super) struct Translator(Ragged, Function);

impl Translator {
    pub fn new(modules: &Modules, ragged: Ragged) -> Result<Self> {
        Ok(Self(ragged, modules.function("ragged", [NVIDIA_ARITHMETIC, SOURCE].concat(), THREADS as u32)?))
    }

    /// Queues what comes before cuDNN's kernels, or `after` them.
    ///
    /// # Safety
    /// It was made for this op, whose views and workspace are live device memory.
    pub unsafe fn launch(&self, stream: Stream, op: &Op<View>, workspace: u64, after: bool) -> Result<()> {
        let (documents, log_sum_exp, directions) = match op {
            Op::Attention(op) => (&op.documents, &op.log_sum_exp, [false, after]),
            Op::AttentionBackward(op) if !after => (&op.documents, &op.log_sum_exp, [true, false]),
            _ => return Ok(()),
        };
        let Self(ragged @ Ragged { shape: [batch, length, heads], strides, .. }, kernel) = *self;
        let (entries, documents) = (ragged.documents + 1, documents.as_ref().map_or(0, address));
        let [tables, statistics] = [ragged.table(0), ragged.statistics()].map(|offset| workspace + offset);
        let arguments = Arguments {
            addresses: [documents, workspace, tables, address(log_sum_exp), statistics],
            strides,
            table_stride: ragged.table(0) / 8,
            sizes: [entries, batch, heads, length].map(|size| size as u32),
            directions: directions.map(u32::from),
        };
        let threads = if directions.contains(&true) { entries.max(batch * length * heads) } else { entries };
        // SAFETY: the caller's promise, and `Arguments` is laid out as the kernel's.
        unsafe { kernel.launch(stream, threads.div_ceil(THREADS) as u32, ptr::from_ref(&arguments).cast()) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    #[ignore = "needs NVRTC"]
    fn the_kernel_compiles_with_arguments_of_our_size() {
        let check = format!("static_assert(sizeof(Arguments) == {}, \"\");", size_of::<super::Arguments>());
        crate::nvrtc::inspect(&[super::NVIDIA_ARITHMETIC, super::SOURCE, &check].concat(), "sm_90a")
            .unwrap_or_else(|error| panic!("{error}"));
    }
}
