//! Quantized tensors in a device's own layout: made on the host, and checked there bit for bit.

use std::iter::zip;

use fp8_core::abi::View;
use fp8_core::{DType, E8M0, Format, Quantization, Scale, Unit, larger_magnitude};
use fp8_host::Tensor;

use crate::groups::Groups;
use crate::rig::{Checked, POISON, Rig, Stop, as_bf16};

/// What a quantized tensor holds, padding included.
pub struct QuantizedData {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
}

/// Each element's place among the codes, and its scale block's among the scales.
pub fn places(view: &View) -> impl Iterator<Item = (usize, usize)> {
    let ([_, rows, columns], grid) = (view.as_stack(), view.scale_grid());
    (0..view.elements()).map(move |i| {
        let (line, column) = (i / columns, i % columns);
        let code = line * view.strides[view.rank as usize - 2] + column;
        (code as usize, (line / rows * grid.len + grid.index_of_value(line % rows, column)) as usize)
    })
}

fn format_of(view: &View) -> Format {
    Format::from_dtype(view.dtype).expect("it is quantized")
}

/// The groups of a matrix, and the axis that they lie along.
pub type Grouping = Option<(Groups, usize)>;

/// For each element, the place of the first scale that is stored for its scale block, or `None` if it is spare.
fn first_blocks(view: &View, grouping: Grouping) -> Vec<Option<usize>> {
    let ([_, rows, columns], grid, unit) = (view.as_stack(), view.scale_grid(), view.scales.scaling.unit);
    let (starts, stored) = (grouping.map(|(groups, axis)| (groups.starts(), axis)), unit.stored());
    let first_block = |i: u64| {
        let place = [i / columns % rows, i % columns];
        let (down, across) = unit.containing(place[0], place[1]);
        let mut corner = [down * u64::from(stored.rows), across * u64::from(stored.columns)];
        if let Some((starts, axis)) = &starts {
            let start = *starts.get(place[*axis] as usize)?;
            if [unit.rows, unit.columns][*axis] == Unit::GROUP {
                corner[*axis] = start as u64;
            }
        }
        Some((i / columns / rows * grid.len + grid.index_of_value(corner[0], corner[1])) as usize)
    };
    (0..view.elements()).map(first_block).collect()
}

impl QuantizedData {
    /// The one right quantized copy of `values`. What is spare holds poison.
    fn of(view: &View, values: &[f32], fixed_amax: Option<f32>, grouping: Grouping) -> Self {
        let (format, scaling, firsts) = (format_of(view), view.scales.scaling, first_blocks(view, grouping));
        let mut amaxes = vec![None; (view.as_stack()[0] * view.scale_grid().len) as usize];
        for (first, &value) in zip(&firsts, values).filter_map(|(first, value)| Some(((*first)?, value))) {
            amaxes[first] = Some(larger_magnitude(amaxes[first].unwrap_or(0.0), as_bf16(value)));
        }
        for ((_, scale_index), first) in zip(places(view), &firsts) {
            amaxes[scale_index] = first.map_or(Some(f32::NAN), |first| amaxes[first]);
        }
        let scale = |amax: f32| {
            let fixed = fixed_amax.filter(|_| scaling.unit == Unit::TENSOR && amax.is_finite());
            Scale::new(fixed.unwrap_or(amax), format, scaling.rule)
        };
        let padding = Scale { multiplier: 0.0, stored: 0.0 };
        let scales: Vec<Scale> = amaxes.into_iter().map(|amax| amax.map_or(padding, scale)).collect();
        let mut codes = vec![0; view.span() as usize];
        for (((code, scale_index), &value), first) in zip(zip(places(view), values), firsts) {
            codes[code] = first.map_or(POISON, |_| format.encode(as_bf16(value) * scales[scale_index].multiplier));
        }
        if let Some((groups, 0)) = grouping {
            codes[groups.starts().len() * view.strides[0] as usize..].fill(POISON);
        }
        let stored = |scale: &Scale| match view.scales.dtype() {
            DType::E8M0 => E8M0::encode(scale.stored).decode(),
            _ => scale.stored,
        };
        Self { codes, scales: scales.iter().map(stored).collect() }
    }
}

impl Rig {
    /// A poisoned quantized tensor.
    pub fn quantized_tensor(
        &mut self,
        shape: &[usize],
        Quantization { role, scaling }: Quantization,
    ) -> Checked<Tensor> {
        let format = role.format(self.device().info().flavor);
        let [codes, scales] = self.device().quantized_sizes(format, shape, scaling)?;
        let (codes, scales) = (self.bytes(codes)?, self.bytes(scales)?);
        Ok(self.device().quantized_in(&codes, &scales, format, shape, scaling)?)
    }

    /// A quantized input that owes nothing to the device's quantizer.
    pub fn quantized(&mut self, shape: &[usize], quantization: Quantization, values: &[f32]) -> Checked<Tensor> {
        self.quantized_in_groups(shape, quantization, values, None)
    }

    pub fn quantized_in_groups(
        &mut self,
        shape: &[usize],
        quantization: Quantization,
        values: &[f32],
        grouping: Grouping,
    ) -> Checked<Tensor> {
        let tensor = self.quantized_tensor(shape, quantization)?;
        self.write_quantized(&tensor, &QuantizedData::of(tensor.view(), values, None, grouping))?;
        Ok(tensor)
    }

    pub fn write_quantized(&self, tensor: &Tensor, quantized: &QuantizedData) -> Checked {
        let scales = tensor.scales().expect("it is quantized");
        self.stream.upload(&tensor.bytes(), &quantized.codes)?;
        if scales.dtype() == DType::E8M0 {
            let bytes: Vec<u8> = quantized.scales.iter().map(|&scale| E8M0::encode(scale).0).collect();
            return Ok(self.stream.upload(&scales.bytes(), &bytes)?);
        }
        Ok(self.stream.upload(&scales, &quantized.scales)?)
    }

    pub fn read_quantized(&self, tensor: &Tensor) -> Checked<QuantizedData> {
        let scales = tensor.scales().expect("it is quantized");
        let scales = match scales.dtype() {
            DType::E8M0 => self.stream.download(&scales.bytes())?.into_iter().map(|byte| E8M0(byte).decode()).collect(),
            _ => self.stream.download(&scales)?,
        };
        Ok(QuantizedData { codes: self.stream.download(&tensor.bytes())?, scales })
    }

    /// Each element's code and stored scale, in row-major order.
    pub fn read_elements(&self, tensor: &Tensor) -> Checked<Vec<(u8, f32)>> {
        let quantized = self.read_quantized(tensor)?;
        Ok(places(tensor.view())
            .map(|(code, scale_index)| (quantized.codes[code], quantized.scales[scale_index]))
            .collect())
    }

    /// Checks that `tensor` is the quantized copy of `values`, with zeros for padding. A scale block with a NaN scale
    /// may hold any codes.
    pub fn expect_quantized(
        &self,
        name: &str,
        tensor: &Tensor,
        values: &[f32],
        fixed_amax: Option<f32>,
        grouping: Grouping,
    ) -> Checked {
        if self.is_dry() {
            return Ok(());
        }
        let (view, wrong) = (tensor.view(), |why: String| Err(Stop::Wrong(format!("{name}, {tensor:?}: {why}"))));
        let (mut found, mut expected) =
            (self.read_quantized(tensor)?, QuantizedData::of(view, values, fixed_amax, grouping));
        let columns = view.as_stack()[2] as usize;
        for (i, ((code, scale_index), first)) in zip(places(view), first_blocks(view, grouping)).enumerate() {
            let (place, scales) =
                ([i / columns, i % columns], [found.scales[scale_index], expected.scales[scale_index]]);
            if first.is_none() && (found.codes[code] != POISON || !scales[0].is_nan()) {
                return wrong(format!("{place:?} is spare, and it or its scale was written"));
            } else if scales.iter().all(|scale| scale.is_nan()) {
                (found.codes[code], expected.codes[code]) = (0, 0);
            } else if scales[0].to_bits() != scales[1].to_bits() {
                return wrong(format!("the scale of {place:?} is {:e}, not {:e}", scales[0], scales[1]));
            } else if found.codes[code] != expected.codes[code] {
                let (found, expected, value) = (found.codes[code], expected.codes[code], values[i]);
                return wrong(format!("the code of {place:?}, {value:e}, is {found:02X}, not {expected:02X}"));
            }
        }
        if let Some(byte) = zip(&found.codes, &expected.codes).position(|(found, expected)| found != expected) {
            return wrong(format!(
                "byte {byte}, which pads a row, is {:02X}, not {:02X}",
                found.codes[byte], expected.codes[byte]
            ));
        }
        if grouping.is_some() {
            return Ok(());
        }
        match zip(&found.scales, &expected.scales).position(|(found, expected)| found != expected && !expected.is_nan())
        {
            Some(scale) => wrong(format!("scale {scale}, which is padding, is {:e}, not zero", found.scales[scale])),
            None => Ok(()),
        }
    }
}
