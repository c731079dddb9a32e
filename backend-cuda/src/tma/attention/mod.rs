//! Our own attention for Hopper: the launch code of `kernels/attention`.

mod backward;
mod forward;

pub(crate) use backward::Backward;
use cudarc::driver::sys::CUtensorMap;
pub(crate) use forward::Forward;
use fp8_backend_gpu::NVIDIA_ARITHMETIC;
use fp8_core::DType;
use fp8_core::abi::View;
use fp8_sdk::{Error, Result};

use super::tensor_map::{is_copyable, tensor_map};

const HEADERS: &str = concat!(
    include_str!("../../../kernels/tma.h"),
    include_str!("../../../kernels/wgmma.h"),
    include_str!("../../../kernels/attention/gemms.h"),
    include_str!("../../../kernels/attention/boxes.h"),
);

/// Of a head of the queries and keys, and of the values.
const SIZES: [[u64; 2]; 3] = [[64, 64], [128, 128], [192, 128]];

pub(super) fn sources() -> Vec<&'static str> {
    [[HEADERS, forward::SOURCE, backward::HEADER], backward::KERNELS.map(|(_, source)| source)].concat()
}

/// What the kernels are compiled for.
#[derive(Clone, Copy, Debug)]
struct Variant {
    /// One of [`SIZES`].
    sizes: [u64; 2],
    documents: bool,
    /// 0 for none.
    window: u64,
}

impl Variant {
    /// For an op with these views of heads, the queries first and the values last, if the kernels take it.
    fn of(views: &[View], scale: f32, documents: Option<View>) -> Result<Self> {
        let [batch, tokens, heads, size] = views[0].shape;
        let sizes = [size, views[views.len() - 1].shape[3]];
        if !SIZES.contains(&sizes) || views[0].dtype != DType::BF16 {
            return Err(Error::unsupported(format!("Hopper's attention takes keys and values of {SIZES:?} in bf16")));
        }
        // Tiles of so few tokens would be mostly padding, and the backward pass divides by the scale.
        if tokens < 32 || !(1e-12..1e12).contains(&scale) {
            return Err(Error::unsupported(
                "Hopper's attention takes 32 tokens or more, and scales from 1e-12 to 1e12",
            ));
        }
        if !views.iter().all(lies_by_token) {
            return Err(Error::unsupported(
                "Hopper's attention needs each token's heads together, aligned to 16 bytes",
            ));
        }
        if (batch * heads * tokens).max(documents.map_or(0, |table| table.shape[0])) >= 1 << 30 {
            return Err(Error::unsupported("Hopper's attention takes fewer than 2^30 queries, and as many documents"));
        }
        Ok(Self { sizes, documents: documents.is_some(), window: 0 })
    }

    fn with_window(self, window: u64) -> Self {
        Self { window, ..self }
    }

    fn source(self, kernel: &[&str]) -> String {
        let ([size, value_size], documents) = (self.sizes, u32::from(self.documents));
        let constants = format!("constexpr int SIZE = {size}, VALUE_SIZE = {value_size}, DOCUMENTS = {documents};\n");
        let (window, bounded) = (self.window, u32::from(self.documents || self.window > 0));
        constants
            + &format!("constexpr int WINDOW = {window}, BOUNDED = {bounded};\n")
            + NVIDIA_ARITHMETIC
            + HEADERS
            + &kernel.concat()
    }
}

/// `[batch, tokens, heads, size]` with a row for each token, from its first head to its last.
fn by_token(mut view: View) -> View {
    let [_, _, heads, size] = view.shape;
    (view.rank, view.shape[2], view.strides[2]) = (3, (heads - 1) * view.strides[2] + size, 1);
    view
}

fn lies_by_token(view: &View) -> bool {
    let (rows, [_, tokens, heads, _]) = (by_token(*view), view.shape);
    view.strides[3] == 1
        && (heads == 1 || view.strides[2].is_multiple_of(8))
        && (tokens == 1 || rows.shape[2] <= view.strides[1])
        && is_copyable(&rows)
}

/// The last 64 columns of each key, or of its gradient. With heads of 192, the kernels have a map for them alone.
fn tail_of(mut k: View, tail: Option<View>) -> Result<View> {
    match tail {
        Some(tail) if [k.shape[3], tail.shape[3]] == [128, 64] && lies_by_token(&tail) => Ok(tail),
        Some(_) => Err(Error::unsupported("Hopper's attention takes aligned tails of 64 values, after 128")),
        None => {
            k.offset += (k.shape[3] - 64) * k.dtype.bytes();
            k.shape[3] = 64;
            Ok(k)
        }
    }
}

/// A load takes a whole box, of so many `tokens`.
fn to_load(view: View, tokens: u32) -> Result<CUtensorMap> {
    tensor_map(&by_token(view), tokens)
}

/// A store takes a warp's rows.
fn to_store(view: View) -> Result<CUtensorMap> {
    tensor_map(&by_token(view), 16)
}

/// The kernels' `head_columns`.
fn head_columns(view: View) -> u32 {
    view.strides[2] as u32
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use fp8_core::abi::Buffer;

    use super::*;
    use crate::nvrtc::inspect;

    #[test]
    fn only_aligned_heads_of_known_sizes_that_lie_by_token_are_taken() {
        let is_taken = |size, strides| {
            let mut view = View::packed(Buffer(0), 0, DType::BF16, &[2, 100, 4, size]);
            view.strides = strides;
            Variant::of(&[view], 0.1, None).is_ok()
        };
        assert!(is_taken(64, [51200, 512, 64, 1]) && is_taken(128, [102_400, 1024, 256, 1]));
        assert!(!is_taken(96, [51200, 512, 96, 1]), "another size");
        assert!(!is_taken(64, [25600, 64, 6400, 1]), "by head");
        assert!(!is_taken(64, [51200, 512, 68, 1]) && !is_taken(64, [51200, 516, 64, 1]), "not aligned");
        assert!(!is_taken(64, [102_400, 1024, 128, 2]), "with gaps");
    }

    #[test]
    fn short_sequences_and_extreme_scales_are_refused() {
        let is_taken = |tokens, scale| {
            Variant::of(&[View::packed(Buffer(0), 0, DType::BF16, &[2, tokens, 4, 64])], scale, None).is_ok()
        };
        assert!(is_taken(32, 0.1) && !is_taken(31, 0.1));
        assert!(![-0.1, 0.0, 1e-39, f32::INFINITY, f32::NAN].into_iter().any(|scale| is_taken(32, scale)));
    }

    /// The assembler runs GEMMs one by one, and spills their accumulators, as soon as a warpgroup lacks a few
    /// registers.
    #[test]
    #[ignore = "needs NVRTC"]
    fn no_variant_spills_its_accumulators_or_serializes_its_gemms() {
        let forward = (vec![forward::SOURCE], offset_of!(forward::Problem, scale));
        let backward =
            backward::KERNELS.map(|(_, text)| (vec![backward::HEADER, text], offset_of!(backward::Problem, scale)));
        let plain =
            SIZES.iter().flat_map(|&sizes| [false, true].map(|documents| Variant { sizes, documents, window: 0 }));
        for variant in plain.chain([Variant { sizes: [128, 128], documents: false, window: 4096 }]) {
            for (kernel, last_field) in backward.iter().chain([&forward]) {
                let check = format!("static_assert(OFFSET_OF(Problem, scale) == {last_field}, \"\");");
                let source = variant.source(kernel) + &check;
                let built = inspect(&source, "sm_90a").unwrap_or_else(|error| panic!("{error}"));
                assert!(built.spilled_bytes <= 48 && !built.log.contains("Performance Loss"), "{}", built.log);
            }
        }
    }
}
