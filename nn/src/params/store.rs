//! This rank's part of the parameters, on its device or offloaded from it.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use fp8_core::abi::Fill;
use fp8_core::{DType, Quantization, Recipe, ScaleRule, Scaling, Unit};
use fp8_host::{Device, Result, Stream, Tensor};

use super::{Layout, Parameter, Placement};
use crate::mesh::Mesh;

/// A block borrows the gradients' memory of the one so far below. They return during the backward pass of the one between.
pub(crate) const LENDER_DISTANCE: usize = 2;

pub struct ParamStore {
    pub layout: Layout,
    pub placement: Placement,
    pub on_host: StateOnHost,
    /// The flat buffer of all parameters that have none of their own.
    pub weights: Tensor,
    /// Its first part, which has the trainable ones.
    pub trainable: Tensor,
    /// This rank's share of each other parameter: flat, or else quantized.
    own_buffers: HashMap<Parameter, Tensor>,
    /// The weights of a base model that are held only in FP8, and the recipe that they were quantized for.
    in_fp8: HashMap<Parameter, (Recipe, Quantization)>,
}

/// The flat buffers that lie in pinned host memory. That of the gradients never does, since every micro-batch adds to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StateOnHost {
    #[default]
    Nothing,
    Moments,
    /// The device then has only the copies of the master weights that a step makes.
    MomentsAndWeights,
}

impl StateOnHost {
    /// From the least to the most.
    pub const ALL: [Self; 3] = [Self::Nothing, Self::Moments, Self::MomentsAndWeights];

    pub fn has_moments(self) -> bool {
        self != Self::Nothing
    }

    pub fn has_weights(self) -> bool {
        self == Self::MomentsAndWeights
    }
}

/// How the base model under adapters is held.
#[derive(Clone, Copy)]
pub struct BaseFormat<'a> {
    pub recipe: Recipe,
    /// The linear layers that stay out of FP8.
    pub in_bf16: &'a HashSet<Parameter>,
    /// Whether it comes in FP8, with scales for blocks of 128 by 128 that are not powers of two.
    pub has_free_scales: bool,
}

impl BaseFormat<'_> {
    /// That of a linear layer's forward pass, unless the ranks that hold the weight cannot each quantize their share.
    fn quantization(self, device: &Device, weight: Parameter, placement: &Placement) -> Option<Quantization> {
        let how = self.recipe.products().forward.filter(|_| !self.in_bf16.contains(&weight))?.b;
        if how.scaling.unit != Unit::BLOCK_128X128 {
            return (placement.mesh.gatherers(placement.sharding(weight)).count() == 1).then_some(how);
        }
        // Blackwell's layout of scales has only powers of two.
        let (layout, free) = (device.info().scale_layout, Scaling { rule: ScaleRule::ANY, ..how.scaling });
        Some(if self.has_free_scales && layout.of(free) == layout {
            Quantization { scaling: free, ..how }
        } else {
            how
        })
    }
}

impl ParamStore {
    /// Room for the parameters, which are not yet written. The trainable ones have this `dtype`.
    pub fn new(
        stream: &Stream,
        layout: Layout,
        mesh: Mesh,
        dtype: DType,
        on_host: StateOnHost,
        base: BaseFormat,
    ) -> Result<Self> {
        let (device, placement) = (stream.device(), Placement::new(&layout, mesh));
        let weights = flat(device, dtype, placement.weight_elements, on_host.has_weights())?;
        let (mut own_buffers, mut in_fp8) = (HashMap::new(), HashMap::new());
        for parameter in layout.parameters().filter(|&parameter| layout[parameter].has_own_buffer()) {
            let (spec, elements) = (&layout[parameter], placement.held(parameter).len());
            let how = base.quantization(device, parameter, &placement).filter(|_| spec.is_linear());
            in_fp8.extend(how.map(|how| (parameter, (base.recipe, how))));
            let buffer = match how {
                _ if elements == 0 => continue,
                Some(Quantization { role, scaling }) => {
                    device.quantized(role.format(device.info().flavor), &placement.share_shape(parameter), scaling)?
                }
                None => device.tensor(spec.dtype.unwrap_or(base.recipe.activations()), &[elements])?,
            };
            own_buffers.insert(parameter, buffer);
        }
        let trainable = weights.slice(0, 0..placement.elements())?;
        Ok(Self { layout, placement, on_host, weights, trainable, own_buffers, in_fp8 })
    }

    pub fn mesh(&self) -> &Mesh {
        &self.placement.mesh
    }

    /// The buffer that holds a parameter.
    pub fn buffer_of(&self, parameter: Parameter) -> &Tensor {
        self.own_buffers.get(&parameter).unwrap_or(&self.weights)
    }

    /// This rank's share of a parameter, unless it has none.
    pub fn share(&self, parameter: Parameter) -> Result<Option<Tensor>> {
        match self.buffer_of(parameter) {
            quantized if quantized.dtype().is_fp8() => Ok(Some(quantized.clone())),
            flat => self.placement.view(flat, parameter),
        }
    }

    /// Whether that share lies on the host.
    pub(crate) fn is_offloaded(&self, parameter: Parameter) -> bool {
        self.on_host.has_weights() && !self.layout[parameter].has_own_buffer()
    }

    /// That share on the device: itself, or else a new copy for which later work waits.
    pub(crate) fn share_on_device(&self, stream: &Stream, parameter: Parameter) -> Result<Option<Tensor>> {
        let share = self.share(parameter)?;
        let Some(pinned) = share.clone().filter(|_| self.is_offloaded(parameter)) else { return Ok(share) };
        let copy = stream.device().tensor(pinned.dtype(), &pinned.shape())?;
        stream.copy("offloaded weights", &[[pinned, copy.clone()]])?.wait().map(|()| Some(copy))
    }

    /// The recipe and the quantization of a weight that is held only in FP8.
    pub fn held_in_fp8(&self, weight: Parameter) -> Option<(Recipe, Quantization)> {
        self.in_fp8.get(&weight).copied()
    }

    /// The elements of the gradients' buffer in which a block may keep activations: the longest run of its lender's linear
    /// layers that has no gap, since gaps must stay zero. Only a rank that is alone lends any.
    pub(crate) fn lendable(&self, block: usize) -> Range<usize> {
        let Some(lender) = block.checked_sub(LENDER_DISTANCE).filter(|_| self.mesh().world.count() == 1) else {
            return 0..0;
        };
        let is_lent =
            |&weight: &Parameter| self.layout[weight].is_trainable() && self.layout.block_of(weight) == Some(lender);
        let places = Vec::from_iter(self.layout.linears().filter(is_lent).map(|weight| self.placement.held(weight)));
        let runs = places.chunk_by(|a, b| a.end == b.start).map(|run| run[0].start..run[run.len() - 1].end);
        runs.max_by_key(Range::len).unwrap_or_default()
    }

    /// Those of the flat buffer and of a base model.
    pub fn bytes(&self) -> u64 {
        let base = self.own_buffers.iter().filter(|(parameter, _)| self.layout[**parameter].is_base);
        self.weights.view().span() + base.map(|(_, own)| own.view().span() + own.view().scale_span()).sum::<u64>()
    }

    /// A flat buffer of zeros for the trainable parameters or a subset: for their gradients, or for the optimizer's state.
    pub fn zeros(&self, stream: &Stream, placement: &Placement, on_host: bool) -> Result<Tensor> {
        let zeros = flat(stream.device(), self.trainable.dtype(), placement.elements(), on_host)?;
        stream.zero(&zeros).map(|()| zeros)
    }
}

fn flat(device: &Device, dtype: DType, elements: usize, on_host: bool) -> Result<Tensor> {
    if on_host { device.pinned_tensor(dtype, &[elements]) } else { device.tensor(dtype, &[elements]) }
}

/// This rank's share of the gradients, while one step sums them.
///
/// A matrix holds what the last step has left until its first term overwrites that, which saves a pass to zero it.
#[derive(Clone)]
pub(crate) struct Gradients<'a> {
    placement: &'a Placement,
    flat: &'a Tensor,
    started: Rc<RefCell<HashSet<Parameter>>>,
    /// The matrices whose place has a copy of their master weight, until that is taken.
    with_weights: Rc<RefCell<HashSet<Parameter>>>,
}

impl<'a> Gradients<'a> {
    /// Zeroes those of the vectors and the adapters, whose ops only add. The `flat` buffer may hold a copy of the weights.
    pub fn new(
        stream: &Stream,
        ParamStore { layout, placement, .. }: &'a ParamStore,
        flat: &'a Tensor,
        holds_weights: bool,
    ) -> Result<Self> {
        let summed = if layout.tuning().lora().is_some() { 0..placement.elements() } else { placement.vectors() };
        if !summed.is_empty() {
            stream.run(Fill::new(&flat.slice(0, summed.clone())?))?;
        }
        let with_weights = layout.parameters().filter(|&weight| {
            holds_weights && layout[weight].is_trainable() && placement.held(weight).end <= summed.start
        });
        Ok(Self {
            placement,
            flat,
            started: Rc::default(),
            with_weights: Rc::new(RefCell::new(with_weights.collect())),
        })
    }

    /// The copy of a master weight that lies in the place of its gradient. It must be read at once, and is given only once.
    pub fn take_weight(&self, weight: Parameter) -> Result<Option<Tensor>> {
        if self.with_weights.borrow_mut().remove(&weight) { self.share(weight) } else { Ok(None) }
    }

    pub fn share(&self, parameter: Parameter) -> Result<Option<Tensor>> {
        self.placement.view(self.flat, parameter)
    }

    pub fn elements(&self, range: Range<usize>) -> Result<Tensor> {
        self.flat.slice(0, range)
    }

    /// Counts a term of a matrix's gradient, and says whether it is the first.
    pub fn is_first_term(&self, parameter: Parameter) -> bool {
        self.started.borrow_mut().insert(parameter)
    }
}
