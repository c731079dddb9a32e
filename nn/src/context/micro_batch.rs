//! All that belongs to one micro-batch, and not to its step.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use fp8_host::{Result, Tensor};

use crate::parallel::AllToAllPlan;

pub struct MicroBatch {
    /// i32, `[tokens]`.
    pub tokens: Tensor,
    pub sequences: Sequences,
    /// i32, `[routers, experts]`: receives the number of tokens of each expert.
    pub expert_loads: Option<Tensor>,
    /// The factor on each router's auxiliary loss.
    pub auxiliary_loss: f64,
    /// i32: 0, 1, 2 and so on, once for each head of each token. The backward pass of latent attention needs it.
    pub head_indices: Option<Tensor>,
    /// By the number of the router.
    all_to_all_plans: RefCell<HashMap<usize, Rc<OnceCell<AllToAllPlan>>>>,
}

/// How the tokens form sequences.
pub struct Sequences {
    /// The number of sequences, which are equally long.
    pub count: usize,
    /// `[positions, rotated size / 2, 2]`, with exactly a sequence's positions unless there is a cache.
    pub rope: Tensor,
    /// What came before, when one sequence is being continued.
    pub kv_cache: Option<KvCache>,
    /// Present if a sequence has parts that must not see each other.
    pub documents: Option<Documents>,
}

pub struct Documents {
    /// i32, `[tokens]`: each token's place in its document.
    pub positions: Tensor,
    /// i32: the token at which each starts, and then the end of the last (`cu_seqlens`).
    pub offsets: Tensor,
}

pub struct KvCache {
    /// The keys and the values of each block, both `[1, capacity, heads, size]`.
    pub blocks: Rc<[[Tensor; 2]]>,
    /// How many positions it holds.
    pub length: usize,
    /// i32, `[tokens]`: the positions of the new tokens, which count up from `length`.
    pub positions: Tensor,
}

impl MicroBatch {
    pub fn new(tokens: Tensor, sequences: Sequences) -> Self {
        let all_to_all_plans = RefCell::default();
        Self { tokens, sequences, expert_loads: None, auxiliary_loss: 0.0, head_indices: None, all_to_all_plans }
    }

    pub(super) fn all_to_all_plan(&self, router: usize) -> Rc<OnceCell<AllToAllPlan>> {
        self.all_to_all_plans.borrow_mut().entry(router).or_default().clone()
    }
}

impl Sequences {
    /// The tokens' positions, unless they count from 0 through each sequence.
    pub(crate) fn positions(&self) -> Option<&Tensor> {
        let in_documents = self.documents.as_ref().map(|documents| &documents.positions);
        self.kv_cache.as_ref().map(|cache| &cache.positions).or(in_documents)
    }

    /// `[tokens, heads, size]` as `[sequences, length, heads, size]`.
    pub(crate) fn split(&self, heads: &Tensor) -> Result<Tensor> {
        let [tokens, count, size] = heads.dims()?;
        heads.reshape(&[self.count, tokens / self.count, count, size])
    }
}
