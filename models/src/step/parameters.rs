//! The weights and the gradients that a [`Step`] hands out: this rank's own, or those that it has gathered.

use fp8_core::abi::{Cast, Fill, Gemm};
use fp8_host::Tensor;

use super::{Mode, Step, outside_training};
use crate::error::{Error, Result};
use crate::layout::Parameter;
use crate::operand::{Operand, OperandId, QuantizationSpec};
use crate::sharding::{Cut, Gathering};

/// What a layer keeps of a weight for its backward pass.
pub(crate) struct KeptWeight {
    parameter: Parameter,
    spec: QuantizationSpec,
    /// Absent if it will be gathered again.
    own: Option<Operand>,
}

impl<'a> Step<'a> {
    /// Begins the stage of a pass that uses these `parameters`, and says which the `next` will.
    pub fn enter(&mut self, parameters: &[Parameter], next: &[Parameter]) -> Result<()> {
        self.gathering.as_mut().map_or(Ok(()), |gathering| gathering.enter(parameters, next))
    }

    /// Ends the last stage, which completes the gradients.
    pub fn finish(mut self) -> Result<()> {
        self.gathering.as_mut().map_or(Ok(()), Gathering::finish)
    }

    pub(super) fn is_gathered(&self, parameter: Parameter) -> bool {
        self.model.placement.cut(parameter) == Cut::Rows
    }

    /// A parameter, in the precision of the state or as it was gathered.
    pub fn weight(&self, parameter: Parameter) -> Result<Tensor> {
        self.find(parameter, &self.model.weights, Gathering::weight)
    }

    /// A parameter's part of a `flat` buffer, or what stands for it while it is `gathered`.
    fn find<'s>(
        &'s self,
        parameter: Parameter,
        flat: &Tensor,
        gathered: impl Fn(&'s Gathering<'a>, Parameter) -> Option<&'s Tensor>,
    ) -> Result<Tensor> {
        let found = match self.gathering.as_ref().filter(|_| self.is_gathered(parameter)) {
            Some(gathering) => gathered(gathering, parameter).cloned(),
            None => self.model.placement.view(flat, parameter)?,
        };
        found.ok_or_else(|| Error::Run("a layer used a weight outside its stage".into()))
    }

    /// Where a parameter's gradient is summed. That of a matrix must be [started](Self::start_gradient) first.
    pub fn gradient(&self, parameter: Parameter) -> Result<Tensor> {
        self.find(parameter, self.training.as_ref().ok_or_else(outside_training)?.gradients, Gathering::gradient)
    }

    /// Whether a matrix's gradient is about to get its first term.
    fn is_first_term(&mut self, parameter: Parameter) -> Result<bool> {
        match (self.is_gathered(parameter), &mut self.gathering) {
            (true, Some(gathering)) => gathering.start_gradient(parameter),
            _ => Ok(self.started.insert(parameter)),
        }
    }

    /// Zeroes a matrix's gradient, unless it has a term of this step.
    pub fn start_gradient(&mut self, parameter: Parameter) -> Result<()> {
        if self.is_first_term(parameter)? { self.run(Fill::new(&self.gradient(parameter)?)) } else { Ok(()) }
    }

    /// Adds `a bᵀ` to a matrix's gradient. The first term overwrites it, which saves a pass to zero it.
    pub fn add_to_gradient(
        &mut self,
        parameter: Parameter,
        a: &Tensor,
        b: &Tensor,
        groups: Option<&Tensor>,
    ) -> Result<()> {
        let first = self.is_first_term(parameter)?;
        self.run(Gemm::new(a, b, &self.gradient(parameter)?).groups(groups).accumulate(!first))
    }

    /// A matrix of weights, ready for GEMMs. Unless memory is short it is prepared once, however many
    /// micro-batches use it.
    pub fn weight_operand(&mut self, parameter: Parameter, spec: QuantizationSpec) -> Result<Operand> {
        let caches = match self.mode.get_mut() {
            Mode::Direct => self.training.is_some() || self.model.caches_weights,
            Mode::Tracing(tracer) => {
                tracer.weight = Some(parameter);
                false
            }
            Mode::Following(_) => false,
        };
        if let Some(operand) = self.prepared.get(&parameter).filter(|_| caches) {
            return Ok(operand.clone());
        }
        let mut weight = self.weight(parameter)?;
        if weight.dtype().is_fp8() {
            return Ok(Operand { rows: Some(weight), ..Operand::default() });
        } else if self.is_gathered(parameter) {
            return self.operand(&weight, spec.only_rows());
        }
        if spec.plain && weight.dtype() != self.recipe().activations() {
            let (dtype, shape) = (self.recipe().activations(), weight.shape());
            let cast = self.allocate(Some(OperandId::Weight(parameter)), |device| device.tensor(dtype, &shape))?;
            self.run(Cast::new(&weight, &cast))?;
            weight = cast;
        }
        let operand = self.operand(&weight, spec)?;
        self.prepared.extend(caches.then(|| (parameter, operand.clone())));
        Ok(operand)
    }

    /// Frees all of a weight, which was asked for in `spec`, but what the backward pass needs.
    pub fn keep_weight(&self, parameter: Parameter, weight: Operand, spec: QuantizationSpec) -> KeptWeight {
        KeptWeight { parameter, spec, own: (!self.is_gathered(parameter)).then(|| weight.keep_columns()) }
    }

    /// The transpose of a weight, for the backward pass.
    pub fn weight_by_columns(&self, KeptWeight { parameter, spec, own }: KeptWeight) -> Result<Tensor> {
        if let Some(weight) = own {
            return weight.by_columns();
        }
        let quantized = self.gathering.as_ref().map_or(Ok(None), |gathering| gathering.transposed(parameter))?;
        quantized.map_or_else(|| self.operand(&self.weight(parameter)?, spec.only_columns())?.by_columns(), Ok)
    }
}
