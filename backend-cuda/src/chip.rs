//! What differs between NVIDIA's generations: the compiler's target, the layout of scales, and who may run an op.

use std::{env, fmt};

use fp8_backend_gpu::{GemmConfig, ScaleMode};
use fp8_core::abi::{Attention, AttentionBackward, Gemm, Op, View};
use fp8_core::{Architecture, DType, ScaleLayout};
use fp8_sdk::{Error, Result};

use crate::mma::MmaConfig;

/// A kernel or a library.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Candidate {
    Wgmma,
    Tcgen05,
    /// The same on one pair of blocks, whose waits are bounded, for its self-check.
    Tcgen05OnTrial,
    Pipelined(MmaConfig),
    /// Only the backward pass.
    PipelinedAttention,
    CublasLt,
    CublasLtGrouped,
    Cudnn,
    Portable,
    PortableGemm(GemmConfig),
    /// The portable attention that keeps off the matrix units.
    Rows,
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Wgmma => "wgmma",
            Self::Tcgen05 | Self::Tcgen05OnTrial => "tcgen05",
            Self::Pipelined(config) => return write!(f, "pipelined mma.sync {config}"),
            Self::PipelinedAttention => "pipelined mma.sync",
            Self::CublasLt => "cuBLASLt",
            Self::CublasLtGrouped => "grouped cuBLASLt",
            Self::Cudnn => "cuDNN",
            Self::Portable => "mma.sync",
            Self::PortableGemm(config) => return write!(f, "mma.sync {config}"),
            Self::Rows => "rows",
        })
    }
}

/// What `FP8_GEMM_CONFIG` leaves of the configs.
pub(crate) struct GemmConfigs {
    portable: Vec<GemmConfig>,
    /// That of the pipelined kernel, which then comes before all others on any chip.
    forced: Option<MmaConfig>,
}

impl GemmConfigs {
    pub fn from_environment() -> Result<Self> {
        if let Some(config) = GemmConfig::forced().and_then(|name| MmaConfig::named(&name)) {
            return Ok(Self { portable: vec![GemmConfig::DEFAULT], forced: Some(config) });
        }
        let portable = GemmConfig::candidates().map_err(|refusal| {
            let pipelined = MmaConfig::ALL.map(|config| config.to_string());
            Error::unsupported(format!("{refusal}, {}", pipelined.join(", ")))
        })?;
        Ok(Self { portable, forced: None })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Chip {
    own: Architecture,
    /// Whose choices it makes, as far as it can run them.
    acts_as: Architecture,
    allows_tcgen05: bool,
}

impl Chip {
    /// The card with this name and compute capability, as `FP8_CUDA_AS` and `FP8_CUDA_TCGEN05` would have it.
    pub fn of(name: &str, capability: u32) -> Result<Self> {
        let own = known(&format!("sm_{capability}")).map_err(|why| Error::unsupported(format!("{name} is {why}")))?;
        let setting = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let acts_as = setting("FP8_CUDA_AS").map_or(Ok(own), |target| known(&target));
        let acts_as = acts_as.map_err(|why| Error::unsupported(format!("FP8_CUDA_AS is {why}")))?;
        Ok(Self { own, acts_as, allows_tcgen05: setting("FP8_CUDA_TCGEN05").is_none_or(|value| value != "0") })
    }

    /// The `a` adds the chip's own instructions.
    pub fn target(&self) -> String {
        format!("{}{}", self.own.target, if self.own.family == "Ada" { "" } else { "a" })
    }

    /// Whether a kernel can be launched while the one before it ends: NVIDIA's programmatic dependent launch.
    pub fn starts_kernels_early(&self) -> bool {
        self.own.family != "Ada"
    }

    /// Only Hopper's kernels have run on their hardware.
    pub fn is_proven(&self) -> bool {
        [self.own, self.acts_as].iter().all(|architecture| architecture.family == "Hopper")
    }

    /// Whether it has Hopper's own kernels, which alone take F16, thin terms and tails of keys. A `plain` device does not.
    pub fn has_wgmma(&self, plain: bool) -> bool {
        self.is_proven() && !plain
    }

    /// Its own and that of the chip that it acts as: 9 for sm_90, and 12 for sm_121.
    pub fn major_capabilities(&self) -> [u32; 2] {
        [self.own, self.acts_as].map(|chip| chip.target.trim_start_matches("sm_").parse().unwrap_or(0) / 10)
    }

    pub fn applies_mx_scales(&self) -> bool {
        self.acts_as.mx
    }

    /// Whether `mma.sync` can apply them.
    pub fn has_scaling_units(&self) -> bool {
        self.major_capabilities()[0] == 12
    }

    pub fn has_tcgen05(&self) -> bool {
        self.major_capabilities().iter().all(|major| matches!(major, 10 | 11))
    }

    /// What stands for a candidate in its self-check, unless it has run on such hardware.
    pub fn on_trial(&self, candidate: Candidate) -> Option<Candidate> {
        match candidate {
            Candidate::Tcgen05 => Some(Candidate::Tcgen05OnTrial),
            _ => (candidate == Candidate::CublasLtGrouped || !self.is_proven()).then_some(candidate),
        }
    }

    pub fn scale_layout(&self) -> ScaleLayout {
        self.acts_as.scale_layout()
    }

    /// Those that cuBLASLt has.
    pub fn scale_modes(&self) -> &'static [ScaleMode] {
        match self.acts_as.family {
            "Hopper" => &[ScaleMode::Scalar, ScaleMode::Rows, ScaleMode::Blocks, ScaleMode::Tiles],
            _ if self.acts_as.mx => &[ScaleMode::Scalar, ScaleMode::Mx],
            _ => &[ScaleMode::Scalar],
        }
    }

    /// The candidates of a tier are autotuned, and the first is taken where nothing is timed. A later tier is
    /// for what all before it refuse, and until then nothing of it is compiled. A GEMM that is not `timed` has only one
    /// config of each kernel.
    pub fn tiers(&self, op: &Op<View>, plain: bool, configs: &GemmConfigs, timed: bool) -> Vec<Vec<Candidate>> {
        use Candidate::*;
        match op {
            // What Hopper's kernels refuse comes back with its keys joined, and then has all the candidates.
            _ if op.has_key_tail() => Vec::from_iter(self.has_wgmma(plain).then(|| vec![Wgmma])),
            // Only to refuse it, cuDNN would first be loaded.
            Op::Attention(Attention { positions: Some(_), .. }) => vec![vec![Portable]],
            Op::Attention(Attention { q, documents, .. })
            | Op::AttentionBackward(AttentionBackward { q, documents, .. }) => {
                let own = plain || documents.is_some_and(|table| are_many_and_short(table.shape[0] - 1, q));
                let mut tiers: Vec<_> =
                    [Cudnn, Portable, Rows][usize::from(own)..].iter().map(|&candidate| vec![candidate]).collect();
                if plain {
                    return tiers;
                }
                if self.is_proven() {
                    tiers[0].insert(usize::from(!own && leaves_hopper_idle(op)), Wgmma);
                    return tiers;
                }
                if matches!(op, Op::AttentionBackward(_)) {
                    tiers[0].insert(usize::from(!own), PipelinedAttention);
                }
                if own {
                    // What counts as many and short was measured on Hopper, so autotuning may overrule it.
                    tiers[0].push(Cudnn);
                }
                tiers
            }
            Op::Gemm(gemm) if gemm.a.dtype == DType::F16 || gemm.has_further_term() => {
                Vec::from_iter(self.has_wgmma(plain).then(|| vec![Wgmma]))
            }
            Op::Gemm(gemm) => self.gemm_tiers(gemm, plain, configs, if timed { usize::MAX } else { 1 }),
            _ => vec![vec![Portable]],
        }
    }

    fn gemm_tiers(&self, op: &Gemm<View>, plain: bool, configs: &GemmConfigs, most: usize) -> Vec<Vec<Candidate>> {
        use Candidate::*;
        let portable: Vec<_> = configs.portable.iter().copied().take(most).map(PortableGemm).collect();
        let suitable = MmaConfig::ALL.into_iter().filter(|config| config.suits(op, self.has_scaling_units()));
        let pipelined: Vec<_> = suitable.take(most).map(Pipelined).collect();
        let own = match configs.forced {
            _ if plain => return vec![portable],
            Some(config) => return vec![vec![Pipelined(config)], portable],
            None if self.is_proven() => Wgmma,
            None if self.has_tcgen05() && self.allows_tcgen05 => Tcgen05,
            None if op.groups.is_some() => return vec![[pipelined, vec![CublasLtGrouped]].concat(), portable],
            None => return vec![[vec![CublasLt], pipelined].concat(), portable],
        };
        let first = match op.a.scales.scaling.unit.columns {
            _ if op.groups.is_some() => vec![own, CublasLtGrouped],
            // A GEMM that is kept may be recomputed without SwiGLU. Untimed, both must take the same kernel.
            0 if op.swiglu.is_set() && !op.scratch.is_set() => return vec![],
            0 => vec![CublasLt, own],
            // With block scales, our kernel is usually the faster.
            _ => vec![own, CublasLt],
        };
        if own == Wgmma { vec![first, portable] } else { vec![first, pipelined, portable] }
    }
}

/// cuDNN pays for each document, however short, and the portable kernel only for the tiles that it meets.
fn are_many_and_short(documents: u64, q: &View) -> bool {
    let [batch, tokens, ..] = q.shape;
    documents > batch * (tokens / 100).max(16)
}

/// Our backward pass has a block for 128 keys, and cuDNN's one for each head of queries too. Long blocks are uneven, and
/// an H100 needs nearly two waves of them.
fn leaves_hopper_idle(op: &Op<View>) -> bool {
    let Op::AttentionBackward(AttentionBackward { q, k, .. }) = op else { return false };
    let [batch, tokens, kv_heads, _] = k.shape;
    q.shape[2] > kv_heads && tokens > 512 && batch * kv_heads * tokens.div_ceil(128) < 224
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.own.target)?;
        if self.acts_as != self.own {
            write!(f, " as {}", self.acts_as.target)?;
        }
        f.write_str(if self.has_tcgen05() && !self.allows_tcgen05 { " without tcgen05" } else { "" })
    }
}

fn known(target: &str) -> std::result::Result<Architecture, String> {
    let served = |architecture: &Architecture| architecture.target.starts_with("sm_") && architecture.flavor.is_some();
    Architecture::find(target).filter(served).ok_or_else(|| {
        let all: Vec<_> = Architecture::ALL.iter().filter(|known| served(known)).map(|known| known.target).collect();
        format!("{target}, and this backend needs the FP8 matrix units of {}", all.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use fp8_core::abi::{Buffer, Fill};
    use fp8_core::{DType, Recipe};

    use super::Candidate::*;
    use super::*;
    use crate::testing::{gemms, gemms_with_swiglu};

    fn chip(own: &str, acts_as: &str, allows_tcgen05: bool) -> Chip {
        Chip { own: known(own).unwrap(), acts_as: known(acts_as).unwrap(), allows_tcgen05 }
    }

    fn all_configs() -> GemmConfigs {
        GemmConfigs { portable: GemmConfig::ALL.to_vec(), forced: None }
    }

    #[test]
    fn each_architecture_has_its_own_candidates() {
        let portable = GemmConfig::ALL.map(PortableGemm).to_vec();
        for (chip, target, layout, own) in [
            (chip("sm_89", "sm_89", true), "sm_89", ScaleLayout::ALIGNED, None),
            (chip("sm_90", "sm_90", true), "sm_90a", ScaleLayout::ALIGNED, Some(Wgmma)),
            (chip("sm_100", "sm_100", false), "sm_100a", ScaleLayout::TILED, None),
            (chip("sm_100", "sm_100", true), "sm_100a", ScaleLayout::TILED, Some(Tcgen05)),
            (chip("sm_103", "sm_103", true), "sm_103a", ScaleLayout::TILED, Some(Tcgen05)),
            (chip("sm_120", "sm_120", true), "sm_120a", ScaleLayout::TILED, None),
            (chip("sm_90", "sm_100", true), "sm_90a", ScaleLayout::TILED, None),
            (chip("sm_120", "sm_90", true), "sm_120a", ScaleLayout::ALIGNED, None),
        ] {
            assert_eq!((chip.target().as_str(), chip.scale_layout()), (target, layout));
            assert_eq!(chip.is_proven(), own == Some(Wgmma), "{chip}");
            assert_eq!(chip.scale_modes().contains(&ScaleMode::Mx), layout == ScaleLayout::TILED);
            for gemm in gemms(Recipe::Tilewise, layout) {
                let tiers = |plain, timed| chip.tiers(&gemm.into(), plain, &all_configs(), timed);
                let (timed, untimed) = (tiers(false, true), tiers(false, false));
                let library = if gemm.groups.is_some() { CublasLtGrouped } else { CublasLt };
                let pipelined = |tier: &[Candidate]| tier.iter().filter(|it| matches!(it, Pipelined(_))).count();
                match own {
                    Some(own) => assert_eq!(timed[0], [own, library], "{chip}"),
                    None => assert!(timed[0].contains(&library) && pipelined(&timed[0]) > 1, "{chip}"),
                }
                assert_eq!(pipelined(&untimed.concat()), usize::from(own != Some(Wgmma)), "{chip}");
                assert_eq!(chip.on_trial(library).is_none(), own == Some(Wgmma) && library == CublasLt);
                assert_eq!([timed.last(), tiers(true, true).first()], [Some(&portable); 2]);
                assert_eq!(chip.tiers(&Fill::new(gemm.out).into(), false, &all_configs(), true), [[Portable]]);
            }
        }
    }

    #[test]
    fn hopper_prefers_our_attention_where_that_has_blocks_enough() {
        let first_tier = |chip: Chip, batch, documents: u64, plain| {
            let [q, k] = [16, 2].map(|heads| View::packed(Buffer(0), 0, DType::BF16, &[batch, 4096, heads, 128]));
            let table = View::packed(Buffer(0), 0, DType::I32, &[documents + 1]);
            let op = AttentionBackward::new(q, k, k, q, q, q, q, k, k).documents(Some(table));
            chip.tiers(&op.into(), plain, &all_configs(), false).swap_remove(0)
        };
        let hopper = chip("sm_90", "sm_90", false);
        assert_eq!(first_tier(hopper, 4, 8, false), [Wgmma, Cudnn]);
        assert_eq!(first_tier(hopper, 1, 8, false), [Cudnn, Wgmma]);
        assert_eq!(first_tier(hopper, 1, 100, false), [Wgmma, Portable]);
        assert_eq!(first_tier(hopper, 4, 8, true), [Portable]);
        assert_eq!(first_tier(chip("sm_100", "sm_100", false), 4, 8, false), [Cudnn, PipelinedAttention]);
        assert_eq!(first_tier(chip("sm_100", "sm_100", false), 1, 100, false), [PipelinedAttention, Portable, Cudnn]);
        assert_eq!(first_tier(chip("sm_89", "sm_89", false), 4, 8, true), [Portable]);
    }

    #[test]
    fn untimed_a_kept_gemm_takes_one_kernel_with_and_without_swiglu() {
        for (target, own) in [("sm_90", Wgmma), ("sm_100", Tcgen05)] {
            let chip = chip(target, target, true);
            let first =
                |gemm: Gemm<View>| chip.tiers(&gemm.into(), false, &all_configs(), false).concat().first().copied();
            let all = Recipe::ALL.iter().flat_map(|&recipe| gemms_with_swiglu(recipe, chip.scale_layout()));
            let fused: Vec<_> = all.filter(|&gemm| !gemm.scratch.is_set() && first(gemm).is_some()).collect();
            assert!(fused.iter().any(|gemm| gemm.groups.is_none()));
            for gemm in fused {
                assert_eq!([first(gemm), first(gemm.split().unwrap().0)], [Some(own); 2]);
            }
        }
    }

    #[test]
    fn chips_without_fp8_and_unknown_ones_are_refused() {
        for target in ["sm_80", "sm_130", "gfx942"] {
            assert!(known(target).unwrap_err().contains("sm_89, sm_90, sm_100"));
        }
    }
}
