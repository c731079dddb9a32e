//! Chooses who runs an op: a tuned kernel or library if one takes it, else the portable kernels.

use std::sync::Once;

use fp8_backend_gpu::{BlasLt, Matmul, address, fastest, multiplications};
use fp8_core::abi::{DeviceOptions, Gemm, Op, Status, Stream, View};
use fp8_sdk::{Error, Result};

use crate::cudnn::{Cudnn, Fused};
use crate::driver::Context;
use crate::hopper::HopperGemm;
use crate::modules::Modules;
use crate::{Cuda, cublaslt};

/// Above this many multiplications, missing the tuned kernels costs enough to tell the user.
const NOTICEABLE_WORK: u64 = 1 << 32;

/// A prepared op.
pub struct Plan(Path);

enum Path {
    Portable(fp8_backend_gpu::Plan<Modules>),
    Hopper(HopperGemm),
    CublasLt(Matmul<Modules>),
    Cudnn(Fused),
}

struct Tuned {
    cublaslt: BlasLt,
    /// Or why it is missing.
    cudnn: Result<Cudnn>,
    /// The card and the library's version.
    machine: String,
}

pub(crate) struct Dispatcher {
    modules: Modules,
    /// Absent on a device that was opened `plain`.
    tuned: Option<Tuned>,
    deterministic: bool,
    warned: Once,
}

impl Dispatcher {
    pub fn new(context: &Context, options: &DeviceOptions) -> Result<Self> {
        let modules = Modules::new(context)?;
        let start = || -> Result<_> {
            let (cublaslt, version) = cublaslt::start()?;
            Ok(Tuned { cublaslt, cudnn: Cudnn::new(), machine: format!("{} with cuBLASLt {version}", context.name()?) })
        };
        let tuned = (!options.plain.is_set()).then(start).transpose()?;
        Ok(Self { modules, tuned, deterministic: options.deterministic.is_set(), warned: Once::new() })
    }

    pub fn prepare(&self, device: &Cuda, op: &Op<View>) -> Result<(Plan, u64)> {
        let tuned = match (op, &self.tuned) {
            (Op::Gemm(gemm), Some(tuned)) => self.prepare_gemm(device, tuned, gemm),
            (Op::Attention(_) | Op::AttentionBackward(_), Some(Tuned { cudnn, .. })) => match cudnn {
                Ok(cudnn) => cudnn
                    .prepare(&self.modules, op, self.deterministic)
                    .map(|(fused, bytes)| (Plan(Path::Cudnn(fused)), bytes)),
                Err(missing) => Err(Error::unsupported(missing.to_string())),
            },
            _ => return self.prepare_portable(op),
        };
        match tuned {
            Err(refusal) if refusal.status() == Status::UNSUPPORTED => {
                let portable = self.prepare_portable(op)?;
                if multiplications(op) > NOTICEABLE_WORK {
                    self.warned.call_once(|| eprintln!("warning: {} runs on a slower kernel: {refusal}", op.name()));
                }
                Ok(portable)
            }
            other => other,
        }
    }

    /// Our own kernel and cuBLASLt's race for a large product, once per machine. Otherwise ours takes those with block
    /// scales, where it is usually the faster, and those that the library refuses.
    fn prepare_gemm(&self, device: &Cuda, tuned: &Tuned, op: &Gemm<View>) -> Result<(Plan, u64)> {
        let library = tuned.cublaslt.prepare(&self.modules, op);
        let library =
            library.map(|all| all.into_iter().map(|(matmul, bytes)| (Plan(Path::CublasLt(matmul)), bytes)).collect());
        let own = HopperGemm::new(&self.modules, op).map(|own| vec![(Plan(Path::Hopper(own)), 0)]);
        let own_first = op.a.scales.scaling.unit.columns != 0;
        let mut plans: Vec<(Plan, u64)> = match (own, library) {
            (Err(error), _) | (_, Err(error)) if error.status() != Status::UNSUPPORTED => return Err(error),
            (Ok(own), Ok(library)) if own_first => own.into_iter().chain(library).collect(),
            (Ok(own), Ok(library)) => library.into_iter().chain(own).collect(),
            (Ok(only), Err(_)) | (Err(_), Ok(only)) => only,
            (Err(refusal), Err(_)) => return Err(refusal),
        };
        let winner = match self.deterministic {
            true => 0,
            // SAFETY: the plans are for this op. A grouped one, which reads indices, has only one plan.
            false => unsafe { fastest(device, &tuned.machine, &Op::Gemm(*op), &plans) }?,
        };
        Ok(plans.swap_remove(winner))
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
                    tuned.cublaslt.launch(&self.modules, stream, matmul, gemm, workspace)
                }
                (Path::Cudnn(fused), _, Some(Tuned { cudnn: Ok(cudnn), .. })) => {
                    cudnn.launch(stream, fused, op, scratch)
                }
                _ => Err(Error::new(Status::INVALID, "the plan was prepared for another op")),
            }
        }
    }
}
