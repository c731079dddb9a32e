//! The weights and the gradients as layers see them: this rank's own, those that FSDP has gathered, or those that are
//! fetched from the host.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::rc::Rc;

use fp8_core::abi::{Fill, Gemm};
use fp8_core::{DType, Products};
use fp8_host::{Error, Result, Tensor};

use crate::exec::{BaseTransposes, Executor};
use crate::mesh::Sharding;
use crate::parallel::Fsdp;
use crate::params::{Gradients, ParamStore, Parameter, Role};
use crate::quant::{Operand, Precision, QuantizationSpec};
use crate::recompute::Choices;

pub struct Parameters<'a> {
    exec: Rc<Executor<'a>>,
    store: &'a ParamStore,
    precision: &'a Precision,
    /// Present in training.
    gradients: Option<Gradients<'a>>,
    /// Weights as GEMMs read them, quantized at their first use. Absent if memory is too short for that.
    cache: Option<Rc<RefCell<HashMap<Parameter, Operand>>>>,
    /// The offloaded weights that stay on the device as long as the context: all but those of the linear layers.
    fetched: Rc<RefCell<HashMap<Parameter, Option<Tensor>>>>,
    /// Present if other ranks hold parts of the matrices.
    fsdp: Option<Fsdp<'a>>,
}

/// What a layer keeps of a weight for its backward pass.
pub(crate) struct KeptWeight {
    parameter: Parameter,
    spec: QuantizationSpec,
    /// Absent if it will be gathered again.
    own: Option<Operand>,
}

impl<'a> Parameters<'a> {
    pub(super) fn new(
        exec: Rc<Executor<'a>>,
        store: &'a ParamStore,
        precision: &'a Precision,
        gradients: Option<Gradients<'a>>,
        caches_weights: bool,
    ) -> Self {
        let fsdp = (store.mesh().dp_shard.count() > 1).then(|| Fsdp::new(exec.clone(), store, precision));
        Self {
            exec,
            store,
            precision,
            gradients,
            cache: caches_weights.then(Rc::default),
            fetched: Rc::default(),
            fsdp,
        }
    }

    /// The same weights and gradients for a micro-batch that takes turns with another.
    pub(super) fn lane<'b>(&self, exec: Rc<Executor<'b>>) -> Parameters<'b>
    where
        'a: 'b,
    {
        let (Self { store, precision, .. }, gradients, cache) = (self, self.gradients.clone(), self.cache.clone());
        let fsdp = self.fsdp.as_ref().map(|fsdp| fsdp.lane(exec.clone(), precision));
        Parameters { exec, store, precision, gradients, cache, fetched: self.fetched.clone(), fsdp }
    }

    /// Begins the FSDP unit that has these `parameters`, and prefetches the `next`.
    pub fn enter(&mut self, parameters: &[Parameter], next: &[Parameter]) -> Result<()> {
        self.fsdp.as_mut().map_or(Ok(()), |fsdp| fsdp.enter(parameters, next, self.gradients.as_ref()))
    }

    /// Fetches the offloaded weights that stay. At their first use they would lie between activations, and leave gaps.
    pub(super) fn fetch_lasting(&self) -> Result<()> {
        let mut lasting = self.store.layout.parameters().filter(|&parameter| {
            self.store.is_offloaded(parameter)
                && self.fsdp_of(parameter).is_none()
                && !self.is_fetched_by_block(parameter)
        });
        lasting.try_for_each(|parameter| self.own_share(parameter).map(drop))
    }

    /// Starts to fetch the master weights that the next run of a block's forward pass needs, which may come `again`.
    pub(crate) fn prefetch_masters(&self, block: usize, again: bool) -> Result<()> {
        let prefetch = |weight| self.exec.prefetch_master(weight, within_unit(self.take_master(weight)?)?);
        self.exec.passing_masters(block, again).into_iter().try_for_each(prefetch)
    }

    /// What an offloaded master weight is to be fetched from at once: the copy that the last update has left on the device,
    /// which serves only once, or else the host's.
    fn take_master(&self, weight: Parameter) -> Result<Option<Tensor>> {
        let on_device = self.gradients.as_ref().map_or(Ok(None), |gradients| gradients.take_weight(weight))?;
        if on_device.is_some() { Ok(on_device) } else { self.store.share(weight) }
    }

    /// Lets the blocks keep activations in the place of gradients, as the plan has it, in a step of so many `micro_batches`.
    pub(crate) fn lend_gradients(&self, micro_batches: usize) -> Result<()> {
        let gradients = self.gradients.as_ref().ok_or_else(outside_training)?;
        self.exec.lend(micro_batches, |block| gradients.elements(self.store.lendable(block)))
    }

    /// The most bytes that a block can keep there.
    pub(crate) fn lendable_bytes(&self, block: usize) -> u64 {
        self.store.lendable(block).len() as u64 * self.store.trainable.dtype().bytes()
    }

    /// Ends the last unit, which completes the gradients.
    pub fn finish(&mut self) -> Result<()> {
        self.enter(&[], &[])?;
        self.fsdp.as_mut().map_or(Ok(()), Fsdp::wait_for_gradients)
    }

    /// The GEMMs of the layer with this weight.
    pub(crate) fn gemms_of(&self, weight: Parameter) -> Products {
        let recipe = self.store.held_in_fp8(weight).map_or(self.precision.recipe_of(weight), |(recipe, _)| recipe);
        let gemms = if self.precision.free_scales { recipe.products_with_free_scales() } else { recipe.products() };
        if self.store.layout[weight].role == Role::Experts { gemms.grouped() } else { gemms }
    }

    /// Transposes the FP8 weights that this rank holds whole, in the blocks that keep everything. The other blocks do that
    /// within a step, as the plan has it.
    pub fn transpose_base(&self, choices: &Choices) -> Result<BaseTransposes> {
        let (layout, mut transposes) = (&self.store.layout, HashMap::new());
        let keeps_everything = |block| layout.has_backward(block) && choices.of(block).is_none();
        for weight in layout.linears().filter(|&weight| layout.block_of(weight).is_some_and(keeps_everything)) {
            let held = self.store.buffer_of(weight);
            if held.dtype().is_fp8() && self.fsdp_of(weight).is_none() {
                let transposed = self.gemms_of(weight).input_gradient.map(|gemm| gemm.b);
                let spec = QuantizationSpec { transposed, ..QuantizationSpec::default() };
                transposes.extend(self.exec.transposed_weight(held, spec)?.map(|transpose| (weight, transpose)));
            }
        }
        Ok(transposes)
    }

    pub(crate) fn trains(&self, parameter: Parameter) -> bool {
        self.store.layout[parameter].is_trainable()
    }

    /// The outputs of a linear layer that this rank computes, or else the inputs that it reads, in runs.
    pub(crate) fn own_slice(&self, weight: Parameter) -> Vec<Range<usize>> {
        let ranks = &self.store.mesh().tensor;
        self.store.layout[weight].slice_of(ranks.rank(), ranks.count())
    }

    /// A parameter, as it is stored or as it was gathered.
    pub(crate) fn weight(&self, parameter: Parameter) -> Result<Tensor> {
        within_unit(match self.fsdp_of(parameter) {
            Some(fsdp) => fsdp.weight(parameter).cloned(),
            None => self.own_share(parameter)?,
        })
    }

    fn own_share(&self, parameter: Parameter) -> Result<Option<Tensor>> {
        if !self.store.is_offloaded(parameter) {
            return self.store.share(parameter);
        }
        Ok(match self.fetched.borrow_mut().entry(parameter) {
            Entry::Occupied(share) => share.get().clone(),
            Entry::Vacant(place) => {
                let share = self.take_master(parameter)?.map(|source| self.exec.fetch_lasting(source));
                place.insert(share.transpose()?).clone()
            }
        })
    }

    fn is_fetched_by_block(&self, parameter: Parameter) -> bool {
        self.store.is_offloaded(parameter)
            && self.store.layout[parameter].is_linear()
            && self.fsdp_of(parameter).is_none()
    }

    /// A matrix of weights, ready for GEMMs. Unless memory is short it is quantized once, however many micro-batches
    /// use it.
    pub(crate) fn operand(&mut self, parameter: Parameter, spec: QuantizationSpec) -> Result<Operand> {
        let is_gathered = self.fsdp_of(parameter).is_some();
        let is_cached = !is_gathered && !self.exec.is_checkpointing();
        let cache = self.cache.as_ref().filter(|_| is_cached);
        if let Some(operand) = cache.and_then(|cache| cache.borrow().get(&parameter).cloned()) {
            return Ok(operand);
        }
        self.exec.announce_weight(parameter, !is_gathered);
        let weight = match self.is_fetched_by_block(parameter) {
            true => self.exec.fetch_master(parameter, within_unit(self.take_master(parameter)?)?)?,
            false => self.weight(parameter)?,
        };
        let spec = if is_gathered { spec.only_rows() } else { spec };
        let operand = match weight.dtype().is_fp8() {
            true => {
                let transposed = match self.exec.base_transposes().and_then(|base| base.get(&parameter)) {
                    Some(lasting) => Some(lasting.clone()),
                    None => self.exec.transposed_weight(&weight, spec)?,
                };
                Operand { rows: Some(weight), transposed, ..Operand::default() }
            }
            false => self.exec.weight_operand(&weight, spec, None)?,
        };
        if let Some(cache) = cache {
            cache.borrow_mut().insert(parameter, operand.clone());
        }
        Ok(operand)
    }

    /// Frees all of a weight, which was asked for in `spec`, but what the backward pass needs.
    pub(crate) fn keep(&self, parameter: Parameter, weight: Operand, spec: QuantizationSpec) -> KeptWeight {
        KeptWeight { parameter, spec, own: self.fsdp_of(parameter).is_none().then(|| weight.keep_columns()) }
    }

    /// The transpose of a weight, for the backward pass.
    pub(crate) fn by_columns(&self, KeptWeight { parameter, spec, own }: KeptWeight) -> Result<Tensor> {
        if let Some(weight) = own {
            return weight.by_columns();
        }
        match self.fsdp.as_ref().map_or(Ok(None), |fsdp| fsdp.transposed(parameter))? {
            Some(quantized) => Ok(quantized),
            None => self.exec.weight_operand(&self.weight(parameter)?, spec.only_columns(), None)?.by_columns(),
        }
    }

    /// Where a parameter's gradient is summed. That of a matrix must be [started](Self::start_gradient) first.
    pub(crate) fn gradient(&self, parameter: Parameter) -> Result<Tensor> {
        within_unit(match self.fsdp_of(parameter) {
            Some(fsdp) => fsdp.gradient(parameter).cloned(),
            None => self.gradients.as_ref().ok_or_else(outside_training)?.share(parameter)?,
        })
    }

    /// The same for a vector whose op must write one. If that is frozen, this is room that nothing reads.
    pub(crate) fn gradient_or_scratch(&self, parameter: Parameter) -> Result<Tensor> {
        match self.trains(parameter) {
            true => self.gradient(parameter),
            false => self.exec.tensor(DType::F32, &self.store.layout[parameter].shape),
        }
    }

    /// Zeroes a matrix's gradient, unless it has a term of this step.
    pub(crate) fn start_gradient(&mut self, parameter: Parameter) -> Result<()> {
        if self.is_first_term(parameter)? { self.exec.run(Fill::new(&self.gradient(parameter)?)) } else { Ok(()) }
    }

    /// Adds `a bᵀ` to a matrix's gradient.
    pub(crate) fn add_to_gradient(
        &mut self,
        parameter: Parameter,
        a: &Tensor,
        b: &Tensor,
        groups: Option<&Tensor>,
    ) -> Result<()> {
        let is_first = self.is_first_term(parameter)?;
        let (a, b, gradient, groups) = (a.clone(), b.clone(), self.gradient(parameter)?, groups.cloned());
        let gemm =
            move |exec: &Executor| exec.run(Gemm::new(&a, &b, &gradient).groups(groups.as_ref()).accumulate(!is_first));
        if self.store.placement.sharding(parameter) != Sharding::Experts {
            return gemm(&self.exec);
        }
        // It fills the time in which the gradients of these experts' tokens travel back.
        self.exec.defer(gemm);
        Ok(())
    }

    fn is_first_term(&mut self, parameter: Parameter) -> Result<bool> {
        match self.fsdp.as_mut().filter(|fsdp| fsdp.gathers(parameter)) {
            Some(fsdp) => fsdp.start_gradient(parameter),
            None => Ok(self.gradients.as_ref().ok_or_else(outside_training)?.is_first_term(parameter)),
        }
    }

    fn fsdp_of(&self, parameter: Parameter) -> Option<&Fsdp<'a>> {
        self.fsdp.as_ref().filter(|fsdp| fsdp.gathers(parameter))
    }
}

fn within_unit(found: Option<Tensor>) -> Result<Tensor> {
    found.ok_or_else(|| Error::invalid("a layer used a weight outside its FSDP unit"))
}

fn outside_training() -> Error {
    Error::invalid("a backward pass ran outside training")
}
