//! Chooses who runs an op: a tuned kernel or library if one takes it, else the portable kernels.

use std::sync::Once;

use fp8_backend_gpu::{address, compile_cached};
use fp8_core::DType;
use fp8_core::abi::{DeviceOptions, Gemm, Op, Status, Stream, View};
use fp8_sdk::{Error, Result};

use crate::cublaslt::{CublasLt, Matmul};
use crate::cudnn::{Cudnn, Fused};
use crate::driver::Context;
use crate::hopper::HopperGemm;
use crate::modules::Modules;
use crate::tuning;

/// Above this many multiplications, missing the tensor cores costs enough to tell the user.
const NOTICEABLE_WORK: u64 = 1 << 32;

/// A prepared op.
pub struct Plan(Path);

enum Path {
    Portable(fp8_backend_gpu::Plan<Modules>),
    Hopper(HopperGemm),
    CublasLt(Matmul),
    Cudnn(Fused),
}

struct Tuned {
    cublaslt: CublasLt,
    cudnn: Cudnn,
}

pub(crate) struct Dispatcher {
    modules: Modules,
    /// Absent on a device that was opened `plain`.
    tuned: Option<Tuned>,
    card: String,
    multiprocessors: u32,
    deterministic: bool,
    warned: Once,
}

impl Dispatcher {
    pub fn new(context: &Context, options: &DeviceOptions) -> Result<Self> {
        let modules = Modules::new(context.capability, context.multiprocessors)?;
        let tuned = match options.plain.is_set() {
            true => None,
            false => Some(Tuned { cublaslt: CublasLt::new()?, cudnn: Cudnn::new()? }),
        };
        let (card, multiprocessors) = (context.name()?, context.multiprocessors);
        Ok(Self {
            modules,
            tuned,
            card,
            multiprocessors,
            deterministic: options.deterministic.is_set(),
            warned: Once::new(),
        })
    }

    pub fn prepare(&self, op: &Op<View>) -> Result<(Plan, u64)> {
        let tuned = match (op, &self.tuned) {
            // The host's way, through BF16, is exact and far faster than the portable kernel.
            (Op::Gemm(gemm), Some(_)) if gemm.a.scales.scaling.rule.dtype() == DType::E8M0 => {
                return Err(Error::unsupported("this GPU's tensor cores do not apply MX scales"));
            }
            (Op::Gemm(gemm), Some(tuned)) => self.prepare_gemm(tuned, gemm),
            (Op::Attention(_) | Op::AttentionBackward(_), Some(tuned)) => {
                tuned.cudnn.prepare(op, self.deterministic).map(|(fused, bytes)| (Plan(Path::Cudnn(fused)), bytes))
            }
            _ => return self.prepare_portable(op),
        };
        match tuned {
            Err(refusal) if refusal.status() == Status::UNSUPPORTED => {
                let portable = self.prepare_portable(op)?;
                if multiplications(op) > NOTICEABLE_WORK {
                    self.warned
                        .call_once(|| eprintln!("warning: {} runs slowly, off the tensor cores: {refusal}", op.name()));
                }
                Ok(portable)
            }
            other => other,
        }
    }

    /// Our own kernel and cuBLASLt's race for a large product, once per machine. Otherwise ours takes those with block
    /// scales, where it is usually the faster, and those that the library refuses.
    fn prepare_gemm(&self, tuned: &Tuned, op: &Gemm<View>) -> Result<(Plan, u64)> {
        let library = tuned.cublaslt.prepare(&self.modules, op);
        let library =
            library.map(|all| all.into_iter().map(|(matmul, bytes)| (Plan(Path::CublasLt(matmul)), bytes)).collect());
        let tunings: Vec<[u32; 2]> = std::env::var("FP8_TUNE")
            .unwrap_or("1:16".into())
            .split(',')
            .map(|t| {
                let (a, b) = t.split_once(':').unwrap();
                [a.parse().unwrap(), b.parse().unwrap()]
            })
            .collect();
        let own = tunings
            .iter()
            .map(|&t| {
                HopperGemm::new(&self.modules, self.multiprocessors, op, t).map(|own| (Plan(Path::Hopper(own)), 0))
            })
            .collect::<Result<Vec<_>>>();
        let force = std::env::var("FP8_GEMM").unwrap_or_default();
        let own_first = force == "own" || force != "lt" && op.a.scales.scaling.unit.columns != 0;
        let mut candidates: Vec<(Plan, u64)> = match (own, library) {
            (Err(error), _) | (_, Err(error)) if error.status() != Status::UNSUPPORTED => return Err(error),
            (Ok(own), Ok(library)) if own_first => own.into_iter().chain(library).collect(),
            (Ok(own), Ok(library)) => library.into_iter().chain(own).collect(),
            (Ok(only), Err(_)) | (Err(_), Ok(only)) => only,
            (Err(refusal), Err(_)) => return Err(refusal),
        };
        let op = Op::Gemm(*op);
        let races = force.is_empty()
            && candidates.len() > 1
            && !self.deterministic
            && multiplications(&op) > NOTICEABLE_WORK / 8;
        let winner = if races { self.fastest(&op, &candidates)? } else { 0 };
        Ok(candidates.swap_remove(winner))
    }

    fn fastest(&self, op: &Op<View>, candidates: &[(Plan, u64)]) -> Result<usize> {
        let (version, signature) = (env!("CARGO_PKG_VERSION"), op.map(|_, _, view| view.signature()));
        let key = format!("race {version} {} {} {} {signature:?}", self.card, CublasLt::version(), candidates.len());
        let winner = compile_cached(&key, || {
            let workspace_bytes = candidates.iter().map(|candidate| candidate.1).max().unwrap_or(0);
            // SAFETY: each plan is for this op, and `race` provides the memory.
            let launch = |index: usize, stream, op: &_, workspace: &_| unsafe {
                self.launch(stream, &candidates[index].0, op, Some(workspace))
            };
            let mut times = tuning::race(op, workspace_bytes, candidates.len(), launch)?;
            if let (Ok(_), Op::Gemm(g)) = (std::env::var("FP8_LOG"), op) {
                eprintln!(
                    "race {} {} {} {}: {}",
                    g.a,
                    g.b,
                    g.accumulate.0,
                    g.addend.is_some(),
                    times
                        .iter()
                        .zip(candidates)
                        .map(|(t, c)| format!(
                            "{}{:.0}",
                            if matches!(c.0.0, Path::Hopper(_)) { "*" } else { "" },
                            multiplications(op) as f32 * 2e-12 / t
                        ))
                        .collect::<Vec<_>>()
                        .join(" ")
                );
            }
            times[0] *= 0.99; // The first stays unless it loses by more than noise.
            Ok(vec![(0..times.len()).min_by(|&a, &b| times[a].total_cmp(&times[b])).unwrap_or(0) as u8])
        });
        match winner {
            Err(error) if error.status() == Status::OUT_OF_MEMORY => Ok(0),
            winner => Ok(winner?.first().map_or(0, |&index| usize::from(index)).min(candidates.len() - 1)),
        }
    }

    fn prepare_portable(&self, op: &Op<View>) -> Result<(Plan, u64)> {
        fp8_backend_gpu::Plan::new(&self.modules, op).map(|(plan, bytes)| (Plan(Path::Portable(plan)), bytes))
    }

    /// # Safety
    /// `plan` was prepared for this op, whose views and workspace are live device memory.
    pub unsafe fn launch(&self, stream: Stream, plan: &Plan, op: &Op<View>, workspace: Option<&View>) -> Result<()> {
        let scratch = workspace.map_or(0, address);
        // SAFETY: the caller makes the same promise.
        unsafe {
            match (&plan.0, op, &self.tuned) {
                (Path::Portable(plan), ..) => plan.launch(&self.modules, stream, op, workspace),
                (Path::Hopper(own), Op::Gemm(gemm), _) => own.launch(stream, gemm),
                (Path::CublasLt(matmul), Op::Gemm(gemm), Some(tuned)) => {
                    tuned.cublaslt.launch(&self.modules, stream, matmul, gemm, scratch)
                }
                (Path::Cudnn(fused), _, Some(tuned)) => tuned.cudnn.launch(stream, fused, op, scratch),
                _ => Err(Error::new(Status::INVALID, "the plan was prepared for another op")),
            }
        }
    }
}

fn multiplications(op: &Op<View>) -> u64 {
    match op {
        Op::Gemm(op) => op.a.elements().saturating_mul(op.b.as_stack()[1]),
        Op::Attention(op) => op.q.elements().saturating_mul(op.k.shape[1]),
        Op::AttentionBackward(op) => op.q.elements().saturating_mul(op.k.shape[1]),
        _ => 0,
    }
}
