//! Chooses who runs an op: a tuned kernel or library if one takes it, else the portable kernels.

use std::sync::Once;

use fp8_backend_gpu::address;
use fp8_core::DType;
use fp8_core::abi::{DeviceOptions, Op, Status, Stream, View};
use fp8_sdk::{Error, Result};

use crate::cublaslt::{CublasLt, Matmul};
use crate::cudnn::{Cudnn, Fused};
use crate::driver::Context;
use crate::modules::Modules;

/// Above this many multiplications, missing the tensor cores costs enough to tell the user.
const NOTICEABLE_WORK: u64 = 1 << 32;

/// A prepared op.
pub struct Plan(Path);

enum Path {
    Portable(fp8_backend_gpu::Plan<Modules>),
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
    deterministic: bool,
    warned: Once,
}

impl Dispatcher {
    pub fn new(context: &Context, options: &DeviceOptions) -> Result<Self> {
        let modules = Modules::new(context.capability)?;
        let tuned = match options.plain.is_set() {
            true => None,
            false => Some(Tuned { cublaslt: CublasLt::new()?, cudnn: Cudnn::new()? }),
        };
        Ok(Self { modules, tuned, deterministic: options.deterministic.is_set(), warned: Once::new() })
    }

    pub fn prepare(&self, op: &Op<View>) -> Result<(Plan, u64)> {
        let tuned = match (op, &self.tuned) {
            // The host's way, through BF16, is exact and far faster than the portable kernel.
            (Op::Gemm(gemm), Some(_)) if gemm.a.scales.scaling.rule.dtype() == DType::E8M0 => {
                return Err(Error::unsupported("this GPU's tensor cores do not apply MX scales"));
            }
            (Op::Gemm(gemm), Some(tuned)) => {
                tuned.cublaslt.prepare(&self.modules, gemm).map(|(matmul, bytes)| (Path::CublasLt(matmul), bytes))
            }
            (Op::Attention(_) | Op::AttentionBackward(_), Some(tuned)) => {
                tuned.cudnn.prepare(op, self.deterministic).map(|(fused, bytes)| (Path::Cudnn(fused), bytes))
            }
            _ => return self.prepare_portable(op),
        };
        match tuned {
            Err(refusal) if refusal.status() == Status::UNSUPPORTED => {
                let portable = self.prepare_portable(op)?;
                if multiplications(op) > NOTICEABLE_WORK {
                    self.warned.call_once(|| eprintln!("warning: {} runs slowly, off the tensor cores: {refusal}", op.name()));
                }
                Ok(portable)
            }
            other => other.map(|(path, bytes)| (Plan(path), bytes)),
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
        Op::Gemm(op) => op.out.elements().saturating_mul(op.a.shape[1]),
        Op::Attention(op) => op.q.elements().saturating_mul(op.k.shape[1]),
        Op::AttentionBackward(op) => op.q.elements().saturating_mul(op.k.shape[1]),
        _ => 0,
    }
}
