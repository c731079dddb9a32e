//! Chooses who runs an op. Our GEMM and attention, our way to call hipBLASLt, and the producers whose blocks exchange
//! data must first pass a self-check.

use std::fmt;

use fp8_backend_gpu::own::is_worth_timing;
use fp8_backend_gpu::{Chooser, GemmConfig, Plan as Portable};
use fp8_core::DType;
use fp8_core::abi::{DeviceOptions, Op, Status, Stream, View};
use fp8_sdk::{Error, Result};

use crate::card::Card;
use crate::gemm::{self, MfmaGemm};
use crate::hip::Hip;
use crate::hipblaslt::{Choice, Hipblaslt};
use crate::modules::Modules;
use crate::{Rocm, attention, dense_scales};

/// A prepared op.
pub struct Plan(Path);

enum Path {
    Portable(Portable<Modules>),
    HipblasLt(Choice),
}

/// A kernel or a library.
#[derive(Clone, Copy)]
enum Candidate {
    Portable,
    OwnAttention,
    /// The portable attention on the matrix units.
    Flash,
    PortableGemm(GemmConfig),
    OwnGemm(MfmaGemm),
    /// The portable attention that keeps off the matrix units.
    Rows,
    /// The quantizer whose blocks never wait for each other.
    TwoPasses,
    HipblasLt,
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Portable => f.write_str("our kernel"),
            Self::OwnAttention => f.write_str("MFMA 32x32"),
            Self::Flash => f.write_str("MFMA"),
            Self::PortableGemm(config) => write!(f, "MFMA {config}"),
            Self::OwnGemm(tile) => write!(f, "MFMA {tile}"),
            Self::Rows => f.write_str("rows"),
            Self::TwoPasses => f.write_str("two passes"),
            Self::HipblasLt => f.write_str("hipBLASLt"),
        }
    }
}

pub(crate) struct Dispatcher {
    modules: Modules,
    /// Absent if it is not installed, or if nothing may be chosen by timing.
    hipblaslt: Option<Hipblaslt>,
    chooser: Chooser,
    gemm_configs: Vec<GemmConfig>,
    /// The tile of our own GEMM that `FP8_GEMM_CONFIG` names, for GEMMs of any size.
    forced_tile: Option<MfmaGemm>,
    deterministic: bool,
}

impl Dispatcher {
    pub fn new(hip: &'static Hip, card: &Card, options: &DeviceOptions) -> Result<Self> {
        let wants_library = !options.plain.is_set() && !options.deterministic.is_set();
        let Card { name, target, rocm: (major, minor, patch), .. } = card;
        let modules = Modules::new(hip, card)?;
        let started = if wants_library { Hipblaslt::start() } else { Ok(None) };
        let hipblaslt = started.inspect_err(|error| eprintln!("warning: {error}, so it is not used")).ok().flatten();
        let library = hipblaslt.as_ref().map(|it| format!(" and hipBLASLt {}", it.version)).unwrap_or_default();
        let units = card.geometry.multiprocessors;
        let machine = format!("{name} ({target}, {units} CUs) with HIP {major}.{minor}.{patch}{library}");
        let chooser = Chooser::new(machine, false, !options.deterministic.is_set()).checking_exchanges();
        let sources: Vec<_> = gemm::FILES
            .iter()
            .chain(&dense_scales::FILES)
            .chain(attention::FILES.into_iter().flatten())
            .map(|file| file.text)
            .collect();
        let chooser = chooser.with_sources(&sources);
        let forced_tile = MfmaGemm::ALL.into_iter().find(|tile| Some(tile.to_string()) == GemmConfig::forced());
        let gemm_configs = match forced_tile {
            Some(_) => vec![GemmConfig::DEFAULT],
            None => GemmConfig::candidates().map_err(|refusal| {
                let [tall, short] = MfmaGemm::ALL;
                Error::unsupported(format!("{refusal}, {tall}, {short}"))
            })?,
        };
        Ok(Self {
            modules,
            hipblaslt,
            chooser,
            gemm_configs,
            forced_tile,
            deterministic: options.deterministic.is_set(),
        })
    }

    /// Small GEMMs keep the portable kernel, whose smaller tiles fill more compute units.
    fn gemm_tiers(&self, op: &Op<View>) -> Vec<Vec<Candidate>> {
        let portable = self.chooser.gemm_configs(op, &self.gemm_configs).iter().copied().map(Candidate::PortableGemm);
        let others: Vec<_> = portable.chain(self.hipblaslt.is_some().then_some(Candidate::HipblasLt)).collect();
        let own = MfmaGemm::ALL.map(Candidate::OwnGemm);
        match self.forced_tile {
            Some(tile) => vec![vec![Candidate::OwnGemm(tile)], others],
            None if !is_worth_timing(op) || GemmConfig::forced().is_some() => vec![others],
            None if self.chooser.autotunes(op) => vec![[&own[..], &others].concat()],
            None => vec![vec![own[0]], others],
        }
    }

    fn attention_tiers(&self, op: &Op<View>) -> Vec<Vec<Candidate>> {
        use Candidate::{Flash, OwnAttention, Rows};
        match op {
            Op::Attention(op) if op.positions.is_some() => vec![vec![Rows]],
            Op::AttentionBackward(_) if self.deterministic => vec![vec![Flash], vec![Rows]],
            _ if self.chooser.autotunes(op) => vec![vec![OwnAttention, Flash], vec![Rows]],
            _ => vec![vec![OwnAttention], vec![Flash], vec![Rows]],
        }
    }

    pub fn prepare(&self, device: &Rocm, op: &Op<View>) -> Result<(Plan, u64)> {
        let tiers = match op {
            Op::Gemm(gemm) if gemm.a.dtype == DType::F16 || gemm.has_further_term() => {
                return Err(Error::unsupported("no GEMM here takes f16 or a further term"));
            }
            Op::Gemm(_) => self.gemm_tiers(op),
            Op::Attention(_) | Op::AttentionBackward(_) => self.attention_tiers(op),
            Op::Quantize(_) | Op::SwiGlu(_) => vec![vec![Candidate::Portable], vec![Candidate::TwoPasses]],
            _ => vec![vec![Candidate::Portable]],
        };
        // SAFETY: the plans are this device's.
        unsafe { self.chooser.choose(device, op, &tiers, |candidate, op| self.plans(candidate, op)) }
    }

    fn plans(&self, candidate: Candidate, op: &Op<View>) -> Result<Vec<(Plan, u64)>> {
        let modules = &self.modules;
        let (plan, bytes) = match (candidate, op, &self.hipblaslt) {
            (Candidate::Portable | Candidate::Flash, ..) => Portable::new(modules, op)?,
            (Candidate::TwoPasses, ..) => Portable::in_two_passes(modules, op)?,
            (Candidate::PortableGemm(config), ..) => Portable::with_gemm_config(modules, op, config)?,
            (Candidate::OwnGemm(tile), ..) => Portable::with_own(modules, op, tile.launcher())?,
            (Candidate::OwnAttention, ..) => Portable::with_own(modules, op, attention::launch_attention)?,
            (Candidate::Rows, ..) => Portable::without_flash(modules, op)?,
            (Candidate::HipblasLt, Op::Gemm(gemm), Some(library)) => {
                let all = library.prepare(modules, gemm)?.into_iter();
                return Ok(all.map(|(choice, bytes)| (Plan(Path::HipblasLt(choice)), bytes)).collect());
            }
            _ => return Err(Error::unsupported(format!("{candidate} does not run {}", op.name()))),
        };
        Ok(vec![(Plan(Path::Portable(plan)), bytes)])
    }

    /// For a stream that is about to be destroyed. `finish` waits for its work.
    pub fn release(&self, stream: Stream, finish: impl FnOnce() -> Result<()>) {
        if let Some(library) = &self.hipblaslt {
            library.release(stream, finish);
        }
    }

    /// # Safety
    /// `plan` was prepared for this op, whose views and workspace are live device memory.
    pub unsafe fn launch(&self, stream: Stream, plan: &Plan, op: &Op<View>, workspace: Option<&View>) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe {
            match (&plan.0, op, &self.hipblaslt) {
                (Path::Portable(plan), ..) => plan.launch(&self.modules, stream, op, workspace),
                (Path::HipblasLt(choice), Op::Gemm(gemm), Some(library)) => {
                    library.launch(&self.modules, stream, choice, gemm, workspace)
                }
                _ => Err(Error::new(Status::INVALID, "the plan was prepared for another op")),
            }
        }
    }
}
