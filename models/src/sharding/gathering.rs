//! Makes the matrices of one stage of a pass whole, and returns their gradients to the ranks that hold them.
//!
//! While a stage computes, the weights of the next arrive and the gradients of the last leave.

use std::collections::{HashMap, HashSet};

use fp8_core::abi::{Add, Amax, Cast, Dequantize, Fill, Outputs, Quantize, Reduction};
use fp8_core::{DType, Quantization, Unit};
use fp8_host::{Pending, Ranks, Tensor};

use super::Cut;
use crate::error::Result;
use crate::layout::Parameter;
use crate::model::Model;
use crate::operand::{Operand, OperandId, QuantizationSpec};
use crate::probe::Probe;

/// The f32 from one amax to the next, so that all have the same alignment and their ops share plans.
const AMAX_STRIDE: usize = 4;

pub(crate) struct Gathering<'a> {
    model: &'a Model<'a>,
    /// The flat buffer of this rank's gradients, in a step that has them.
    gradients: Option<&'a Tensor>,
    probe: Option<&'a Probe>,
    /// The weights that travel in FP8. The others travel as activations do.
    copies: HashMap<Parameter, Quantization>,
    /// Of each whole weight that has one scale.
    amaxes: Option<Tensor>,
    /// This rank's rows of each weight as they travel, made once for the step.
    shares: HashMap<Parameter, Option<Tensor>>,
    weights: HashMap<Parameter, Tensor>,
    arriving: Vec<(Parameter, Tensor, Vec<Pending>)>,
    /// This rank's terms of the stage's gradients.
    terms: Vec<(Parameter, Tensor)>,
    /// With a share of a gradient, and the sum to add to it, unless that goes straight there.
    leaving: Vec<(Pending, Option<(Tensor, Tensor)>)>,
    /// The weights whose shares of the gradient have a term of this step.
    started: HashSet<Parameter>,
}

impl<'a> Gathering<'a> {
    pub fn new(model: &'a Model<'a>, gradients: Option<&'a Tensor>, probe: Option<&'a Probe>) -> Self {
        // A quantized tensor serves both GEMMs only if its scale blocks are square, and a history belongs to a whole
        // operand.
        let quantized = |weight| {
            let recipe = model.recipe_of(weight);
            let how = recipe.products().forward?.b;
            let serves = how.scaling.unit == how.scaling.unit.transposed() && !recipe.is_delayed();
            (serves && model.placement.cut(weight) == Cut::Rows).then_some((weight, how))
        };
        Self {
            model,
            gradients,
            probe,
            copies: model.decoder.linears().filter_map(|linear| quantized(linear.weight)).collect(),
            amaxes: None,
            shares: HashMap::new(),
            weights: HashMap::new(),
            arriving: Vec::new(),
            terms: Vec::new(),
            leaving: Vec::new(),
            started: HashSet::new(),
        }
    }

    fn ranks(&self) -> &'a Ranks {
        self.model.placement.mesh.holders(Cut::Rows)
    }

    /// Ends a stage, and begins the one that has these `parameters`. Those of the `next` start to arrive.
    pub fn enter(&mut self, parameters: &[Parameter], next: &[Parameter]) -> Result<()> {
        self.weights.clear();
        self.settle()?;
        let arrived = match std::mem::take(&mut self.arriving) {
            early if early.is_empty() => self.gather(parameters)?,
            early => early,
        };
        self.arriving = self.gather(next)?;
        self.scatter()?;
        for (parameter, whole, pending) in arrived {
            pending.into_iter().try_for_each(Pending::wait)?;
            self.weights.insert(parameter, whole);
        }
        Ok(())
    }

    /// Ends the last stage. Later work finds each share of a gradient summed over its holders.
    pub fn finish(&mut self) -> Result<()> {
        self.enter(&[], &[]).and_then(|()| self.settle())
    }

    /// A matrix of this stage, in FP8 or of the activations' type.
    pub fn weight(&self, parameter: Parameter) -> Option<&Tensor> {
        self.weights.get(&parameter)
    }

    /// The quantized copy of the transpose of a weight that came in FP8. Its values are exactly those of the first,
    /// since it has the same scale blocks and amaxes.
    pub fn transposed(&self, parameter: Parameter) -> Result<Option<Tensor>> {
        let Some((quantized, how)) = self.weight(parameter).zip(self.copies.get(&parameter)) else { return Ok(None) };
        let ([rows, columns], stream) = (quantized.dims()?, &self.model.stream);
        let (transposed, values) =
            (self.quantized_tensor(*how, [columns, rows])?, stream.device().tensor(DType::BF16, &[rows, columns])?);
        let amax = self.amax(parameter)?;
        stream.run(Dequantize::new(quantized, &values))?;
        let outputs = Outputs { transposed: Some(&transposed), fixed_amax: amax.as_ref(), ..Outputs::default() };
        stream.run(Quantize::new(&values).outputs(outputs))?;
        Ok(Some(transposed))
    }

    /// Makes room for this stage's terms of a gradient, and says whether it had none.
    pub fn start_gradient(&mut self, parameter: Parameter) -> Result<bool> {
        let (first, Model { stream, weights, layout, .. }) = (self.gradient(parameter).is_none(), self.model);
        if first {
            self.terms.push((parameter, stream.device().tensor(weights.dtype(), layout.shape(parameter))?));
        }
        Ok(first)
    }

    pub fn gradient(&self, parameter: Parameter) -> Option<&Tensor> {
        self.terms.iter().find(|(owner, _)| *owner == parameter).map(|(_, terms)| terms)
    }

    fn gather(&mut self, parameters: &[Parameter]) -> Result<Vec<(Parameter, Tensor, Vec<Pending>)>> {
        let (model, mut stage) = (self.model, Vec::new());
        for &parameter in parameters.iter().filter(|&&parameter| model.placement.cut(parameter) == Cut::Rows) {
            if !self.shares.contains_key(&parameter) {
                let share = self.share(parameter)?;
                self.shares.insert(parameter, share);
            }
            let (share, shape) = (self.shares[&parameter].as_ref(), model.layout.shape(parameter));
            let whole = match self.copies.get(&parameter) {
                Some(&how) => self.quantized_tensor(how, [shape[0], shape[1]])?,
                None => model.stream.device().tensor(model.recipe.activations(), shape)?,
            };
            let (rows, row) = (model.placement.shares(parameter), whole.view().strides[0] * whole.dtype().bytes());
            let counts: Vec<_> = rows.iter().map(|&rows| rows as u64 * row).collect();
            let mut pending =
                vec![self.ranks().all_gather(share.map(Tensor::bytes).as_ref(), &whole.bytes(), &counts)?];
            if let Some(scales) = whole.scales() {
                let counts = self.scale_bytes(&whole, rows)?;
                let own = share.and_then(Tensor::scales).filter(|_| counts[self.ranks().rank()] > 0);
                pending.push(self.ranks().all_gather(own.map(|own| own.bytes()).as_ref(), &scales.bytes(), &counts)?);
            }
            stage.push((parameter, whole, pending));
        }
        Ok(stage)
    }

    /// What each holder of so many `rows` of a quantized tensor adds to its scales. A single scale comes from the
    /// first.
    fn scale_bytes(&self, quantized: &Tensor, rows: &[usize]) -> Result<Vec<u64>> {
        let ([_, columns], mut left) = (quantized.dims()?, quantized.view().scale_span());
        let mut bytes = |rows| {
            let Some((format, scaling)) = quantized.quantization().filter(|_| rows > 0) else { return Ok(0) };
            let [_, bytes] = self.model.stream.device().quantized_sizes(format, &[rows, columns], scaling)?;
            let bytes = left.min(bytes as u64);
            left -= bytes;
            Ok(bytes)
        };
        rows.iter().map(|&rows| bytes(rows)).collect()
    }

    fn share(&mut self, parameter: Parameter) -> Result<Option<Tensor>> {
        let Model { stream, placement, weights, recipe, .. } = self.model;
        let values = placement.view(weights, parameter)?;
        let Some(&how) = self.copies.get(&parameter) else {
            let Some(values) = values.as_ref().filter(|values| values.dtype() != recipe.activations()) else {
                return Ok(values);
            };
            let cast = stream.device().tensor(recipe.activations(), &values.shape())?;
            return Ok(stream.run(Cast::new(values, &cast)).map(|()| Some(cast))?);
        };
        if how.scaling.unit == Unit::TENSOR && self.amaxes.is_none() {
            self.measure()?;
        }
        let identity = OperandId::Weight(parameter);
        self.probe.inspect(|probe| _ = probe.slot(identity));
        let Some(values) = values else { return Ok(None) };
        let (quantized, amax) = (self.quantized_tensor(how, values.dims()?)?, self.amax(parameter)?);
        let outputs = Outputs { rows: Some(&quantized), fixed_amax: amax.as_ref(), ..Outputs::default() };
        stream.run(Quantize::new(&values).outputs(outputs))?;
        let spec = QuantizationSpec { rows: Some(how), identity: Some(identity), ..QuantizationSpec::default() };
        let copies = Operand { rows: Some(quantized), ..Operand::default() };
        self.probe.map_or(Ok(()), |probe| probe.measure(stream, &values, &copies, spec))?;
        Ok(copies.rows)
    }

    /// Finds the amax of every weight over all its holders.
    fn measure(&mut self) -> Result<()> {
        let Model { stream, placement, weights, layout, decoder, .. } = self.model;
        let all = stream.device().tensor(DType::F32, &[AMAX_STRIDE * layout.parameters().len()])?;
        stream.run(Fill::new(&all))?;
        self.amaxes = Some(all.clone());
        for weight in decoder.linears().map(|linear| linear.weight).filter(|weight| self.copies.contains_key(weight)) {
            if let Some((values, amax)) = placement.view(weights, weight)?.zip(self.amax(weight)?) {
                stream.run(Amax::new(&values, &amax))?;
            }
        }
        Ok(self.ranks().all_reduce(&all.reinterpret(DType::I32, &all.shape())?, Reduction::MAX)?)
    }

    fn amax(&self, parameter: Parameter) -> Result<Option<Tensor>> {
        let start = AMAX_STRIDE * parameter.index();
        Ok(self.amaxes.as_ref().map(|all| all.slice(0, start..start + 1)).transpose()?)
    }

    fn quantized_tensor(&self, how: Quantization, shape: [usize; 2]) -> Result<Tensor> {
        let device = self.model.stream.device();
        Ok(device.quantized(how.role.format(device.info().flavor), &shape, how.scaling)?)
    }

    fn scatter(&mut self) -> Result<()> {
        let (Model { stream, placement, .. }, Some(gradients)) = (self.model, self.gradients) else { return Ok(()) };
        for (parameter, terms) in std::mem::take(&mut self.terms) {
            let (share, [_, columns]) = (placement.view(gradients, parameter)?, terms.dims()?);
            let first = self.started.insert(parameter);
            let sum =
                share.as_ref().filter(|_| !first).map(|share| stream.device().tensor(share.dtype(), &share.shape()));
            let sum = sum.transpose()?;
            let counts: Vec<_> = placement.shares(parameter).iter().map(|rows| (rows * columns) as u64).collect();
            let pending = self.ranks().reduce_scatter(&terms, sum.as_ref().or(share.as_ref()), &counts)?;
            self.leaving.push((pending, share.zip(sum)));
        }
        Ok(())
    }

    fn settle(&mut self) -> Result<()> {
        for (pending, addition) in self.leaving.drain(..) {
            pending.wait()?;
            addition.map_or(Ok(()), |(share, sum)| self.model.stream.run(Add::new(&share, &sum, &share)))?;
        }
        Ok(())
    }
}
