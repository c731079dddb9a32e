//! Prepares and launches an op with each kernel or library that the chip has.

#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::OnceLock;

use fp8_backend_gpu::{Chooser, GroupedMatmul, Matmul, Plan as Portable, Runtime, address};
use fp8_core::DType;
use fp8_core::abi::{DeviceOptions, Gemm, Op, Status, Stream, View};
use fp8_sdk::{Error, Result};

use crate::chip::{Candidate, Chip, GemmConfigs};
use crate::counters::Counters;
use crate::cublaslt::CublasLt;
use crate::cudnn::{self, Cudnn, Fused};
use crate::driver::Context;
use crate::mma::{self, MmaGemm};
use crate::modules::Modules;
use crate::simulation::SimulatedTransfer;
use crate::tma::split_k::{self, SplitK};
use crate::tma::{self, Engine, TmaGemm, attention};
use crate::{Cuda, nvrtc};

/// A prepared op.
pub struct Plan(Path);

enum Path {
    Portable(Portable<Modules>),
    /// With the quantizer that finishes its epilogue, if it needs one.
    Tma(TmaGemm, Option<Portable<Modules>>),
    SplitK(SplitK),
    Mma(MmaGemm),
    Attention(attention::Forward),
    AttentionBackward(attention::Backward),
    CublasLt(Matmul<Modules>),
    CublasLtGrouped(GroupedMatmul<Modules>),
    Cudnn(Fused),
}

struct Libraries {
    cublaslt: CublasLt,
    /// Or why it is missing. Only attention loads it, which spares a framework in this process its time and memory.
    cudnn: OnceLock<Result<Cudnn>>,
}

pub(crate) struct Dispatcher {
    pub chip: Chip,
    modules: Modules,
    pub counters: Counters,
    simulated_transfer: OnceLock<Result<SimulatedTransfer>>,
    /// Absent on a device that was opened `plain`.
    libraries: Option<Libraries>,
    chooser: Chooser,
    gemm_configs: GemmConfigs,
    deterministic: bool,
}

/// A candidate whose name tells apart what was checked or timed, on a device that may be deterministic.
#[derive(Clone, Copy)]
struct Named(Candidate, bool);

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(candidate @ Candidate::Cudnn, deterministic) if let Ok(version) = Cudnn::version() => {
                write!(f, "{}{candidate} {version}", if deterministic { "deterministic " } else { "" })
            }
            Self(candidate, _) => candidate.fmt(f),
        }
    }
}

impl Dispatcher {
    pub fn new(context: &Context, chip: Chip, options: &DeviceOptions) -> Result<Self> {
        let ((major, minor), deterministic) = (nvrtc::open()?, options.deterministic.is_set());
        let (mut machine, mut libraries) = (format!("{} ({chip}) with NVRTC {major}.{minor}", context.name()?), None);
        if !options.plain.is_set() {
            let cublaslt = CublasLt::start(&chip)?;
            machine += &format!(" and cuBLASLt {}", cublaslt.version);
            libraries = Some(Libraries { cublaslt, cudnn: OnceLock::new() });
        }
        let chooser = Chooser::new(machine, chip.is_proven(), !deterministic);
        let chooser = chooser.with_sources(&tma::sources()).with_sources(&[cudnn::SOURCE]);
        let chooser = chooser.with_sources(&mma::sources());
        let chooser = if chip.has_tcgen05() { chooser.checking_wide_gemms() } else { chooser };
        let (modules, counters) = (Modules::new(context, &chip), Counters::default());
        let gemm_configs = GemmConfigs::from_environment()?;
        Ok(Self {
            chip,
            modules,
            counters,
            simulated_transfer: OnceLock::new(),
            libraries,
            chooser,
            gemm_configs,
            deterministic,
        })
    }

    pub fn prepare(&self, device: &Cuda, op: &Op<View>) -> Result<(Plan, u64)> {
        let named =
            |tier: Vec<Candidate>| tier.into_iter().map(|candidate| Named(candidate, self.deterministic)).collect();
        let tiers = self.chip.tiers(op, self.libraries.is_none(), &self.gemm_configs, self.chooser.autotunes(op));
        let tiers: Vec<_> = tiers.into_iter().map(named).collect();
        let on_trial =
            |Named(candidate, deterministic)| self.chip.on_trial(candidate).map(|trial| Named(trial, deterministic));
        let plans = |Named(candidate, _), op: &Op<View>| self.plans(candidate, op);
        // SAFETY: the plans are this device's.
        unsafe { self.chooser.choose_after_trials(device, op, &tiers, plans, on_trial) }
    }

    pub fn has_f16_gemm(&self) -> bool {
        self.chip.has_wgmma(self.libraries.is_none())
    }

    pub fn simulated_transfer(&self) -> Result<&SimulatedTransfer> {
        let kernel = self.simulated_transfer.get_or_init(|| SimulatedTransfer::new(&self.modules));
        kernel.as_ref().map_err(|cause| Error::failed(cause.to_string()))
    }

    fn plans(&self, candidate: Candidate, op: &Op<View>) -> Result<Vec<(Plan, u64)>> {
        fn as_plans<T>(all: impl IntoIterator<Item = (T, u64)>, path: fn(T) -> Path) -> Vec<(Plan, u64)> {
            all.into_iter().map(|(plan, bytes)| (Plan(path(plan)), bytes)).collect()
        }
        let modules = &self.modules;
        Ok(match (candidate, op, &self.libraries) {
            (Candidate::Portable, ..) => as_plans([Portable::new(modules, op)?], Path::Portable),
            (Candidate::PortableGemm(config), ..) => {
                as_plans([Portable::with_gemm_config(modules, op, config)?], Path::Portable)
            }
            (Candidate::Rows, ..) => as_plans([Portable::without_flash(modules, op)?], Path::Portable),
            (Candidate::Wgmma, Op::Gemm(op), _) => self.wgmma_plans(op)?,
            (Candidate::Wgmma, Op::Attention(op), _) => {
                as_plans([(attention::Forward::new(modules, op)?, 0)], Path::Attention)
            }
            (Candidate::Wgmma | Candidate::PipelinedAttention, Op::AttentionBackward(_), _) if self.deterministic => {
                return Err(Error::unsupported("our own attention adds up the queries' gradient in no fixed order"));
            }
            (Candidate::Wgmma, Op::AttentionBackward(op), _) => {
                as_plans([attention::Backward::new(modules, op)?], Path::AttentionBackward)
            }
            (Candidate::PipelinedAttention, ..) => {
                as_plans([Portable::with_own(modules, op, mma::attention::launch)?], Path::Portable)
            }
            (Candidate::Tcgen05, Op::Gemm(op), _) => vec![self.tma_plan(op, Engine::Tcgen05)?],
            (Candidate::Tcgen05OnTrial, Op::Gemm(op), _) => vec![self.tma_plan(op, Engine::Tcgen05OnTrial)?],
            (Candidate::Pipelined(config), Op::Gemm(op), _) => {
                as_plans([(MmaGemm::new(modules, op, config, self.chip.has_scaling_units())?, 0)], Path::Mma)
            }
            (Candidate::CublasLt, Op::Gemm(op), Some(all)) => {
                as_plans(all.cublaslt.prepare(modules, op)?, Path::CublasLt)
            }
            (Candidate::CublasLtGrouped, Op::Gemm(op), Some(all)) => {
                as_plans(all.cublaslt.prepare_grouped(modules, op)?, Path::CublasLtGrouped)
            }
            (Candidate::Cudnn, _, Some(Libraries { cudnn, .. })) => {
                let cudnn = cudnn.get_or_init(Cudnn::new).as_ref();
                let cudnn = cudnn.map_err(|missing| Error::unsupported(missing.to_string()))?;
                as_plans([cudnn.prepare(modules, &self.chip, op, self.deterministic)?], Path::Cudnn)
            }
            _ => return Err(Error::unsupported(format!("{candidate} does not run {}", op.name()))),
        })
    }

    /// The GEMM with split-K, where that should pay, and without.
    fn wgmma_plans(&self, op: &Gemm<View>) -> Result<Vec<(Plan, u64)>> {
        let modules = &self.modules;
        let mut counts = split_k::counts(op, modules.geometry().multiprocessors);
        if op.symmetric.is_set() || op.out.dtype == DType::F16 {
            counts.clear();
        }
        if op.swiglu.is_set() {
            // A GEMM that is kept may be recomputed without SwiGLU, and both must sum in the same order.
            if !op.scratch.is_set() && !counts.is_empty() {
                return Err(Error::unsupported("a GEMM with split-K leaves SwiGLU to a pass of its own"));
            }
            counts.clear();
        }
        if op.thin_a.is_some() && !counts.is_empty() {
            return Err(Error::unsupported("a GEMM with split-K leaves a thin term to a pass of its own"));
        }
        let split_k = |count| SplitK::new(modules, op, count).map(|(plan, bytes)| (Plan(Path::SplitK(plan)), bytes));
        let whole = self.tma_plan(op, Engine::Wgmma)?;
        counts.into_iter().map(split_k).chain([Ok(whole)]).collect()
    }

    fn tma_plan(&self, op: &Gemm<View>, engine: Engine) -> Result<(Plan, u64)> {
        let (matmul, rest) = engine.divide(op);
        let gemm = TmaGemm::new(&self.modules, &matmul, engine)?;
        let (rest, bytes) = rest.map(|rest| Portable::new(&self.modules, &rest)).transpose()?.unzip();
        Ok((Plan(Path::Tma(gemm, rest)), bytes.unwrap_or(0).max(engine.workspace_bytes())))
    }

    /// # Safety
    /// `plan` was prepared for this op, whose views and workspace are live device memory.
    pub unsafe fn launch(&self, stream: Stream, plan: &Plan, op: &Op<View>, workspace: Option<&View>) -> Result<()> {
        let scratch = workspace.map_or(0, address);
        // SAFETY: the caller makes the same promise.
        unsafe {
            match (&plan.0, op, &self.libraries) {
                (Path::Portable(plan), ..) => plan.launch(&self.modules, stream, op, workspace),
                (Path::Tma(own, quantizer), Op::Gemm(gemm), _) => {
                    let (matmul, rest) = own.engine.divide(gemm);
                    own.launch(stream, &self.counters, &matmul, scratch)?;
                    let rest = quantizer.as_ref().zip(rest);
                    rest.map_or(Ok(()), |(plan, op)| plan.launch(&self.modules, stream, &op, workspace))
                }
                (Path::SplitK(own), Op::Gemm(gemm), _) => own.launch(stream, &self.counters, gemm, scratch),
                (Path::Mma(own), Op::Gemm(gemm), _) => own.launch(stream, &self.counters, gemm),
                (Path::Attention(own), Op::Attention(op), _) => own.launch(stream, &self.counters, op),
                (Path::AttentionBackward(own), Op::AttentionBackward(op), _) => own.launch(stream, op, scratch),
                (Path::CublasLt(matmul), Op::Gemm(gemm), Some(libraries)) => {
                    libraries.cublaslt.dense.launch(&self.modules, stream, matmul, gemm, workspace)
                }
                (Path::CublasLtGrouped(matmul), Op::Gemm(gemm), Some(Libraries { cublaslt, .. })) => {
                    cublaslt.grouped()?.launch(&cublaslt.dense, &self.modules, stream, matmul, gemm, workspace)
                }
                (Path::Cudnn(fused), _, Some(libraries)) if let Some(Ok(cudnn)) = libraries.cudnn.get() => {
                    cudnn.launch(stream, fused, op, scratch)
                }
                _ => Err(Error::new(Status::INVALID, "the plan was prepared for another op")),
            }
        }
    }
}
