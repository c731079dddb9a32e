//! FSDP (ZeRO-3): all-gathers the matrices of one unit, such as a block, and reduce-scatters their gradients.
//!
//! While a unit computes, the weights of the next are prefetched and the gradients of the last leave.

use std::collections::HashMap;
use std::rc::Rc;

use fp8_core::abi::{Add, Amax, Dequantize, Fill, Reduction};
use fp8_core::{DType, Quantization, Unit};
use fp8_host::{Pending, Ranks, Result, Tensor};

use crate::exec::Executor;
use crate::mesh::Sharding;
use crate::params::{Gradients, ParamStore, Parameter};
use crate::quant::{AMAX_STRIDE, OperandId, Precision, QuantizationSpec};
use crate::recompute::Origin;

pub(crate) struct Fsdp<'a> {
    exec: Rc<Executor<'a>>,
    store: &'a ParamStore,
    /// The weights that travel in FP8. The others travel as activations do.
    quantizations: HashMap<Parameter, Quantization>,
    /// Of each whole weight that has one scale.
    amaxes: Option<Tensor>,
    /// This rank's rows of each weight as they travel, made once for the step.
    shares: HashMap<Parameter, Option<Tensor>>,
    /// The whole matrices of this unit.
    weights: HashMap<Parameter, Tensor>,
    prefetched: Vec<AllGather>,
    /// This rank's terms of the unit's gradients.
    terms: Vec<(Parameter, Tensor)>,
    leaving: Vec<ReduceScatter>,
}

/// A matrix that is arriving.
struct AllGather {
    parameter: Parameter,
    whole: Tensor,
    /// For its values, and for its scales.
    pending: Vec<Pending>,
}

/// A gradient that is leaving.
struct ReduceScatter {
    pending: Pending,
    /// This rank's share and the sum to add to it, unless that sum is its first term and goes straight there.
    addition: Option<(Tensor, Tensor)>,
}

impl<'a> Fsdp<'a> {
    pub fn new(exec: Rc<Executor<'a>>, store: &'a ParamStore, precision: &Precision) -> Self {
        // A quantized tensor serves both GEMMs only if its scale blocks are square, and a history belongs to a whole
        // operand.
        let quantized = |weight| {
            let recipe = precision.recipe_of(weight);
            let how = recipe.products().forward?.b;
            let serves = how.scaling.unit == how.scaling.unit.transposed() && !recipe.is_delayed();
            (serves && store.placement.sharding(weight) == Sharding::Rows).then_some((weight, how))
        };
        Self {
            exec,
            store,
            quantizations: store.layout.linears().filter_map(quantized).collect(),
            amaxes: None,
            shares: HashMap::new(),
            weights: HashMap::new(),
            prefetched: Vec::new(),
            terms: Vec::new(),
            leaving: Vec::new(),
        }
    }

    pub fn gathers(&self, parameter: Parameter) -> bool {
        self.store.placement.sharding(parameter) == Sharding::Rows
    }

    /// Ends a unit, and begins the one that has these `parameters`. Those of the `next` start to arrive.
    pub fn enter(
        &mut self,
        parameters: &[Parameter],
        next: &[Parameter],
        gradients: Option<&mut Gradients>,
    ) -> Result<()> {
        self.weights.clear();
        self.wait_for_gradients()?;
        // The prefetch was only a guess at what comes now.
        let mut arriving = std::mem::take(&mut self.prefetched);
        arriving.retain(|gather| parameters.contains(&gather.parameter));
        let mut missing = parameters.to_vec();
        missing.retain(|&parameter| arriving.iter().all(|gather| gather.parameter != parameter));
        arriving.extend(self.all_gather(&missing)?);

        self.prefetched = self.all_gather(next)?;
        gradients.map_or(Ok(()), |gradients| self.reduce_scatter(gradients))?;
        for AllGather { parameter, whole, pending } in arriving {
            pending.into_iter().try_for_each(Pending::wait)?;
            self.weights.insert(parameter, whole);
        }
        Ok(())
    }

    /// Later work finds each share of a gradient summed over its holders, for all units that have ended.
    pub fn wait_for_gradients(&mut self) -> Result<()> {
        for ReduceScatter { pending, addition } in self.leaving.drain(..) {
            pending.wait()?;
            addition.map_or(Ok(()), |(share, sum)| self.exec.run(Add::new(&share, &sum, &share)))?;
        }
        Ok(())
    }

    /// A matrix of this unit, in FP8 or of the activations' type.
    pub fn weight(&self, parameter: Parameter) -> Option<&Tensor> {
        self.weights.get(&parameter)
    }

    /// The quantized copy of the transpose of a weight that came in FP8. Its values are exactly those of the first,
    /// since it has the same scale blocks and amaxes.
    pub fn transposed(&self, parameter: Parameter) -> Result<Option<Tensor>> {
        let Some((quantized, &how)) = self.weight(parameter).zip(self.quantizations.get(&parameter)) else {
            return Ok(None);
        };
        let values = self.exec.tensor(DType::BF16, &quantized.shape())?;
        self.exec.run(Dequantize::new(quantized, &values))?;
        let spec = QuantizationSpec { transposed: Some(how), ..QuantizationSpec::default() };
        Ok(self.exec.weight_operand(&values, spec, self.amax(parameter)?.as_ref())?.transposed)
    }

    /// Makes room for this unit's terms of a gradient, and says whether it had none.
    pub fn start_gradient(&mut self, parameter: Parameter) -> Result<bool> {
        let is_first = self.gradient(parameter).is_none();
        if is_first {
            let terms = self.exec.tensor(self.store.trainable.dtype(), &self.store.layout[parameter].shape)?;
            self.terms.push((parameter, terms));
        }
        Ok(is_first)
    }

    pub fn gradient(&self, parameter: Parameter) -> Option<&Tensor> {
        self.terms.iter().find(|(owner, _)| *owner == parameter).map(|(_, terms)| terms)
    }

    fn ranks(&self) -> &'a Ranks {
        &self.store.mesh().dp_shard
    }

    fn all_gather(&mut self, parameters: &[Parameter]) -> Result<Vec<AllGather>> {
        let mut gathers = Vec::new();
        for &parameter in parameters {
            if !self.gathers(parameter) {
                continue;
            }
            if !self.shares.contains_key(&parameter) {
                let share = self.share(parameter)?;
                self.shares.insert(parameter, share);
            }
            let (share, shape) = (self.shares[&parameter].as_ref(), &self.store.layout[parameter].shape);
            let whole = match self.quantizations.get(&parameter) {
                Some(&how) => self.exec.quantized_tensor(how, shape, Origin::Unwritten)?,
                None => self.exec.activation(shape)?,
            };
            let (rows, row_bytes) =
                (self.store.placement.shares(parameter), whole.view().strides[0] * whole.dtype().bytes());
            let counts: Vec<_> = rows.iter().map(|&rows| rows as u64 * row_bytes).collect();
            let mut pending =
                vec![self.ranks().all_gather(share.map(Tensor::bytes).as_ref(), &whole.bytes(), &counts)?];
            if let Some(scales) = whole.scales() {
                let counts = self.scale_bytes(&whole, rows)?;
                let own = share.and_then(Tensor::scales).filter(|_| counts[self.ranks().rank()] > 0);
                pending.push(self.ranks().all_gather(own.map(|own| own.bytes()).as_ref(), &scales.bytes(), &counts)?);
            }
            gathers.push(AllGather { parameter, whole, pending });
        }
        Ok(gathers)
    }

    /// What each holder of so many `rows` of a quantized tensor adds to its scales. A single scale comes from the
    /// first.
    fn scale_bytes(&self, quantized: &Tensor, rows: &[usize]) -> Result<Vec<u64>> {
        let ([_, columns], mut left) = (quantized.dims()?, quantized.view().scale_span());
        let mut bytes = |rows| {
            let Some((format, scaling)) = quantized.quantization().filter(|_| rows > 0) else { return Ok(0) };
            let [_, bytes] = self.exec.device().quantized_sizes(format, &[rows, columns], scaling)?;
            let bytes = left.min(bytes as u64);
            left -= bytes;
            Ok(bytes)
        };
        rows.iter().map(|&rows| bytes(rows)).collect()
    }

    /// This rank's rows of a weight as they travel, unless it has none.
    fn share(&mut self, parameter: Parameter) -> Result<Option<Tensor>> {
        let mut spec = QuantizationSpec::PLAIN;
        if let Some(&how) = self.quantizations.get(&parameter) {
            if how.scaling.unit == Unit::TENSOR && self.amaxes.is_none() {
                self.reduce_amaxes()?;
            }
            let identity = OperandId::Weight(parameter);
            self.exec.announce_operand(identity);
            spec = QuantizationSpec { rows: Some(how), identity: Some(identity), ..QuantizationSpec::default() };
        }
        let Some(values) = self.store.share(parameter)? else { return Ok(None) };
        self.exec.weight_operand(&values, spec, self.amax(parameter)?.as_ref())?.by_rows().map(Some)
    }

    /// Finds the amax of every weight over all its holders.
    fn reduce_amaxes(&mut self) -> Result<()> {
        let all = self.exec.tensor(DType::F32, &[AMAX_STRIDE * self.store.layout.parameters().len()])?;
        self.exec.run(Fill::new(&all))?;
        self.amaxes = Some(all.clone());
        for weight in self.store.layout.linears().filter(|weight| self.quantizations.contains_key(weight)) {
            if let Some((values, amax)) = self.store.share(weight)?.zip(self.amax(weight)?) {
                self.exec.run(Amax::new(&values, &amax))?;
            }
        }
        self.ranks().all_reduce(&all.reinterpret(DType::I32, &all.shape())?, Reduction::MAX)
    }

    fn amax(&self, parameter: Parameter) -> Result<Option<Tensor>> {
        let start = AMAX_STRIDE * parameter.index();
        self.amaxes.as_ref().map(|all| all.slice(0, start..start + 1)).transpose()
    }

    fn reduce_scatter(&mut self, gradients: &mut Gradients) -> Result<()> {
        for (parameter, terms) in std::mem::take(&mut self.terms) {
            let (share, is_first) = (gradients.share(parameter)?, gradients.is_first_term(parameter));
            let sum = share.as_ref().filter(|_| !is_first).map(|share| self.exec.tensor(share.dtype(), &share.shape()));
            let (sum, [_, columns]) = (sum.transpose()?, terms.dims()?);
            let rows = self.store.placement.shares(parameter);
            let counts: Vec<_> = rows.iter().map(|rows| (rows * columns) as u64).collect();
            let pending = self.ranks().reduce_scatter(&terms, sum.as_ref().or(share.as_ref()), &counts)?;
            self.leaving.push(ReduceScatter { pending, addition: share.zip(sum) });
        }
        Ok(())
    }
}
