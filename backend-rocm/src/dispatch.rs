//! Chooses who runs an op. Our product and attention, and our way to call hipBLASLt, must first pass a self-check.

use fp8_backend_gpu::{BlasLt, Matmul, Plan as Portable, fastest, self_check};
use fp8_core::abi::{DeviceOptions, Gemm, Op, Status, Stream, View};
use fp8_sdk::{Error, Result};

use crate::card::Card;
use crate::hip::Hip;
use crate::modules::Modules;
use crate::{Rocm, hipblaslt};

/// A prepared op.
pub struct Plan(Path);

enum Path {
    Portable(Portable<Modules>),
    HipblasLt(Matmul<Modules>),
}

pub(crate) struct Dispatcher {
    modules: Modules,
    /// Absent if it is not installed, or if nothing may be chosen by timing.
    hipblaslt: Option<BlasLt>,
    machine: String,
}

impl Dispatcher {
    pub fn new(hip: &'static Hip, card: &Card, options: &DeviceOptions) -> Result<Self> {
        let wants_library = !options.plain.is_set() && !options.deterministic.is_set();
        let Card { name, target, rocm: (major, minor), .. } = card;
        Ok(Self {
            modules: Modules::new(hip, card)?,
            hipblaslt: wants_library.then(hipblaslt::start).flatten(),
            machine: format!("{name} ({target}) with ROCm {major}.{minor}"),
        })
    }

    pub fn prepare(&self, device: &Rocm, op: &Op<View>) -> Result<(Plan, u64)> {
        let portable =
            |op: &_| Portable::new(&self.modules, op).map(|(plan, bytes)| (Plan(Path::Portable(plan)), bytes));
        // SAFETY: the plans are this device's.
        let own = portable(op)
            .and_then(|plan| unsafe { self_check(device, &self.machine, "MFMA", op, portable) }.map(|()| plan));
        match (op, own) {
            (_, Err(error)) if error.status() != Status::UNSUPPORTED => Err(error),
            (Op::Gemm(gemm), own) => self.against_library(device, gemm, own),
            (Op::Attention(_) | Op::AttentionBackward(_), Err(_)) => {
                Portable::without_flash(&self.modules, op).map(|(plan, bytes)| (Plan(Path::Portable(plan)), bytes))
            }
            (_, own) => own,
        }
    }

    /// The fastest of our kernel and the library's algorithms. If the library fails in any way, it is left out.
    fn against_library(&self, device: &Rocm, gemm: &Gemm<View>, own: Result<(Plan, u64)>) -> Result<(Plan, u64)> {
        let Some(library) = &self.hipblaslt else { return own };
        let theirs = |op: &Op<View>| -> Result<Vec<(Plan, u64)>> {
            let Op::Gemm(gemm) = op else { return Err(Error::unsupported("hipBLASLt runs only products")) };
            let all = library.prepare(&self.modules, gemm)?.into_iter();
            Ok(all.map(|(matmul, bytes)| (Plan(Path::HipblasLt(matmul)), bytes)).collect())
        };
        let (op, favourite) = (Op::Gemm(*gemm), |op: &_| theirs(op).map(|mut all| all.swap_remove(0)));
        // SAFETY: the plans are this device's.
        let checked = |all| unsafe { self_check(device, &self.machine, "hipBLASLt", &op, favourite) }.map(|()| all);
        let Ok(theirs) = theirs(&op).and_then(checked) else { return own };
        let (has_own, mut plans) = (own.is_ok(), own.into_iter().chain(theirs).collect::<Vec<_>>());
        // SAFETY: the plans are for this op, which has no groups, as the library takes it.
        let winner = unsafe { fastest(device, &self.machine, &op, &plans) };
        let winner = if has_own { winner.unwrap_or(0) } else { winner? };
        Ok(plans.swap_remove(winner))
    }

    /// # Safety
    /// `plan` was prepared for this op, whose views and workspace are live device memory.
    pub unsafe fn launch(&self, stream: Stream, plan: &Plan, op: &Op<View>, workspace: Option<&View>) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe {
            match (&plan.0, op, &self.hipblaslt) {
                (Path::Portable(plan), ..) => plan.launch(&self.modules, stream, op, workspace),
                (Path::HipblasLt(matmul), Op::Gemm(gemm), Some(library)) => {
                    library.launch(&self.modules, stream, matmul, gemm, workspace)
                }
                _ => Err(Error::new(Status::INVALID, "the plan was prepared for another op")),
            }
        }
    }
}
