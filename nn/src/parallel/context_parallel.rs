//! Context parallelism by all-to-all, as in DeepSpeed-Ulysses: for attention, ranks trade their tokens of all heads for all
//! tokens of their heads. So the kernels see whole sequences, with their documents, and all ranks have equal work.

use std::ops::Range;

use fp8_core::abi::{Add, Cast, Piece, Reduction};
use fp8_host::{Ranks, Result, Side, Tensor};

use crate::exec::Executor;
use crate::mesh::deal;

const LABEL: &str = "context parallelism";

#[derive(Clone, Copy)]
pub(crate) enum HeadKind {
    /// Those of the queries and of the results.
    Query,
    /// Those of the keys and the values. Ranks that outnumber them share one.
    KeyValue,
}

/// Tensors are `[tokens, heads, size]`.
pub(crate) struct ContextParallel {
    ranks: Ranks,
    /// For each rank, its heads of either kind.
    heads: Vec<[Range<usize>; 2]>,
}

impl ContextParallel {
    /// There are no more `ranks` than heads of queries.
    pub fn new(ranks: &Ranks, queries: usize, keys: usize) -> Self {
        let group = queries / keys;
        let heads = if ranks.count() <= keys {
            deal(keys, ranks.count()).map(|own| [own.start * group..own.end * group, own]).collect()
        } else {
            let sharing = |(key, ranks): (usize, Range<usize>)| {
                deal(group, ranks.len()).map(move |own| [key * group + own.start..key * group + own.end, key..key + 1])
            };
            deal(ranks.count(), keys).enumerate().flat_map(sharing).collect()
        };
        Self { ranks: ranks.clone(), heads }
    }

    /// This rank's heads of queries.
    pub fn own_queries(&self) -> Range<usize> {
        self.heads[self.ranks.rank()][HeadKind::Query as usize].clone()
    }

    /// From this rank's tokens to its heads, which are there once the executor has waited.
    pub fn start_to_heads(&self, exec: &Executor, tensor: Tensor, kind: HeadKind) -> Result<Tensor> {
        if self.ranks.count() == 1 {
            return Ok(tensor);
        }
        let (packed, parts) = self.by_rank(exec, &tensor, kind)?;
        for (heads, part) in self.heads_of(kind).zip(&parts) {
            exec.run(Cast::new(&tensor.slice(1, heads)?, part))?;
        }
        let room = self.room_for(exec, &tensor, kind)?;
        self.start(exec, (packed, parts.iter().map(Tensor::elements).collect()), self.in_equal_parts(&room))?;
        Ok(room)
    }

    /// Where to write this rank's heads of what [`to_tokens`](Self::to_tokens) will then put in `result`.
    pub fn room_for(&self, exec: &Executor, result: &Tensor, kind: HeadKind) -> Result<Tensor> {
        let ([tokens, _, size], heads) = (result.dims()?, self.heads[self.ranks.rank()][kind as usize].len());
        if self.ranks.count() == 1 {
            Ok(result.clone())
        } else {
            exec.activation(&[tokens * self.ranks.count(), heads, size])
        }
    }

    /// From this rank's heads in each room to its tokens in each result. A head that ranks share gets their sum.
    pub fn to_tokens<'a>(
        &self,
        exec: &Executor,
        pairs: impl IntoIterator<Item = (&'a Tensor, &'a Tensor, HeadKind)>,
    ) -> Result<()> {
        let mut arriving = Vec::new();
        for (room, result, kind) in pairs.into_iter().filter(|_| self.ranks.count() > 1) {
            let (packed, parts) = self.by_rank(exec, result, kind)?;
            self.start(exec, self.in_equal_parts(room), (packed, parts.iter().map(Tensor::elements).collect()))?;
            arriving.push((parts, result, kind));
        }
        exec.wait()?;
        for (parts, result, kind) in arriving {
            let mut written = 0;
            for (heads, part) in self.heads_of(kind).zip(&parts) {
                let (is_shared, place) = (heads.end == written, result.slice(1, heads.clone())?);
                if is_shared { exec.run(Add::new(&place, part, &place)) } else { exec.run(Cast::new(part, &place)) }?;
                written = heads.end;
            }
        }
        Ok(())
    }

    fn heads_of(&self, kind: HeadKind) -> impl Iterator<Item = Range<usize>> {
        self.heads.iter().map(move |both| both[kind as usize].clone())
    }

    /// A vector with room for each rank's heads of `tensor` in turn, and those parts of it.
    fn by_rank(&self, exec: &Executor, tensor: &Tensor, kind: HeadKind) -> Result<(Tensor, Vec<Tensor>)> {
        let [tokens, _, size] = tensor.dims()?;
        let packed = exec.activation(&[tokens * size * self.heads_of(kind).map(|heads| heads.len()).sum::<usize>()])?;
        let mut end = 0;
        let part = |heads: Range<usize>| {
            end += tokens * heads.len() * size;
            packed.slice(0, end - tokens * heads.len() * size..end)?.reshape(&[tokens, heads.len(), size])
        };
        let parts = self.heads_of(kind).map(part).collect::<Result<_>>()?;
        Ok((packed, parts))
    }

    fn in_equal_parts(&self, tensor: &Tensor) -> (Tensor, Vec<usize>) {
        (tensor.clone(), vec![tensor.elements() / self.ranks.count(); self.ranks.count()])
    }

    /// An all-to-all between two tensors, each with the length of every rank's part.
    fn start(&self, exec: &Executor, from: (Tensor, Vec<usize>), to: (Tensor, Vec<usize>)) -> Result<()> {
        let (ranks, source, target) = (self.ranks.clone(), from.0.clone(), to.0.clone());
        let job =
            move |side: &mut Side| side.all_to_all(&ranks, (&source, &pieces(&from.1)), (&target, &pieces(&to.1)));
        exec.start(LABEL, [&[&from.0], &[&to.0]], |_| Ok(job))
    }
}

/// One for each rank, one after another.
fn pieces(lengths: &[usize]) -> Vec<Piece> {
    let mut end = 0;
    let piece = |(rank, &length): (u64, &usize)| {
        end += length as u64;
        Piece { rank, start: end - length as u64, length: length as u64 }
    };
    (0..).zip(lengths).map(piece).collect()
}

/// The sum of some i32 over the `ranks` that share the tokens of a micro-batch.
pub(crate) fn sum_counts(exec: &Executor, ranks: &Ranks, counts: &Tensor) -> Result<Tensor> {
    if ranks.count() == 1 {
        return Ok(counts.clone());
    }
    let sums = exec.tensor(counts.dtype(), &counts.shape())?;
    exec.run(Cast::new(counts, &sums))?;
    let (ranks, values) = (ranks.clone(), sums.clone());
    exec.start(LABEL, [&[], &[&sums]], |_| {
        Ok(move |side: &mut Side| side.all_reduce(&ranks, &values, Reduction::SUM))
    })?;
    exec.wait().map(|()| sums)
}
