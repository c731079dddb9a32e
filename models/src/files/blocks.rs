//! The layout of published FP8 checkpoints: E4M3 bytes, and beside them a scale for each block of 128 by 128.

use fp8_core::{Format, Scale, ScaleRule, amax};
use half::bf16;
use rayon::prelude::*;

/// The side of a block.
pub(crate) const BLOCK: usize = 128;
/// Also for an MI300, where the server converts the bytes.
const FORMAT: Format = Format::E4M3FN;

/// The name of the tensor with a matrix's scales. Whatever it suggests, they multiply.
pub(crate) fn scales_name(matrix: &str) -> String {
    format!("{matrix}_scale_inv")
}

pub(crate) fn scales_shape(matrix: &[usize]) -> Vec<usize> {
    matrix.iter().map(|side| side.div_ceil(BLOCK)).collect()
}

/// The bytes and the scales of one row of blocks, as the `blockwise` and `tilewise` recipes make them.
pub(crate) fn quantize_band(values: &[f32], columns: usize) -> (Vec<u8>, Vec<f32>) {
    let rounded = |value: f32| bf16::from_f32(value).to_f32();
    let scale = |block: usize| {
        let runs = values.chunks(columns).filter_map(|row| row.chunks(BLOCK).nth(block));
        Scale::new(rounded(amax(&runs.map(amax).collect::<Vec<_>>())), FORMAT, ScaleRule::POWER_OF_TWO)
    };
    let scales: Vec<_> = (0..columns.div_ceil(BLOCK)).into_par_iter().map(scale).collect();
    let code = |(index, &value)| FORMAT.encode(rounded(value) * scales[column_of_block(index, columns)].multiplier);
    (values.par_iter().enumerate().map(code).collect(), scales.iter().map(|scale| scale.stored).collect())
}

/// The values of a matrix's `codes` from element `start` on. `scales` are those of the whole matrix.
pub(crate) fn dequantize(codes: &[u8], start: usize, columns: usize, scales: &[f32], values: &mut [f32]) {
    values.par_iter_mut().zip(codes).enumerate().for_each(|(offset, (value, &code))| {
        let band = (start + offset) / columns / BLOCK;
        *value =
            FORMAT.decode(code) * scales[band * columns.div_ceil(BLOCK) + column_of_block(start + offset, columns)];
    });
}

fn column_of_block(element: usize, columns: usize) -> usize {
    element % columns / BLOCK
}

#[cfg(test)]
mod tests {
    use std::fs;

    use safetensors::SafeTensors;

    use super::*;
    use crate::files::reader::floats;

    /// The matrix is 136 by 160, so three of its four blocks are partial.
    #[test]
    fn bytes_and_scales_are_those_of_the_reference_and_read_back_from_anywhere() {
        let file = fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/numerics/quantize.safetensors"));
        let file = file.unwrap();
        let file = SafeTensors::deserialize(&file).unwrap();
        let [input, scales] = ["input", "e4m3fn.128x128.scales"].map(|name| {
            let tensor = file.tensor(name).unwrap();
            let mut values = vec![0.0; tensor.shape().iter().product()];
            floats(tensor.dtype(), tensor.data(), &mut values);
            values
        });
        let codes = file.tensor("e4m3fn.128x128.data").unwrap().data();
        let bands: (Vec<_>, Vec<_>) = input.chunks(BLOCK * 160).map(|band| quantize_band(band, 160)).unzip();
        assert!(bands.0.concat() == codes && bands.1.concat() == scales);

        for (row, column, block) in [(0, 127, 0), (127, 128, 1), (128, 0, 2), (135, 159, 3)] {
            let (index, mut value) = (row * 160 + column, [0.0]);
            dequantize(&codes[index..=index], index, 160, &scales, &mut value);
            assert_eq!(value[0], FORMAT.decode(codes[index]) * scales[block]);
        }
    }
}
