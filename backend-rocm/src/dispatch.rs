//! Chooses who runs an op. Our GEMM and attention, and our way to call hipBLASLt, must first pass a self-check.

use fp8_backend_gpu::{BlasLt, Chooser, Matmul, Plan as Portable};
use fp8_core::abi::{DeviceOptions, Op, Status, Stream, View};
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

const MFMA: &str = "MFMA";
const HIPBLASLT: &str = "hipBLASLt";
const ROWS: &str = "rows";

pub(crate) struct Dispatcher {
    modules: Modules,
    /// Absent if it is not installed, or if nothing may be chosen by timing.
    hipblaslt: Option<BlasLt>,
    chooser: Chooser,
}

impl Dispatcher {
    pub fn new(hip: &'static Hip, card: &Card, options: &DeviceOptions) -> Result<Self> {
        let wants_library = !options.plain.is_set() && !options.deterministic.is_set();
        let Card { name, target, rocm: (major, minor, patch), .. } = card;
        let modules = Modules::new(hip, card)?;
        let (hipblaslt, version) = wants_library.then(hipblaslt::start).flatten().unzip();
        let library = version.map(|version| format!(" and hipBLASLt {version}")).unwrap_or_default();
        let machine = format!("{name} ({target}) with HIP {major}.{minor}.{patch}{library}");
        Ok(Self { modules, hipblaslt, chooser: Chooser::new(machine, false, true) })
    }

    pub fn prepare(&self, device: &Rocm, op: &Op<View>) -> Result<(Plan, u64)> {
        let tiers = match op {
            Op::Gemm(_) if self.hipblaslt.is_some() => vec![vec![MFMA, HIPBLASLT]],
            Op::Attention(_) | Op::AttentionBackward(_) => vec![vec![MFMA], vec![ROWS]],
            _ => vec![vec![MFMA]],
        };
        // SAFETY: the plans are this device's.
        unsafe { self.chooser.choose(device, op, &tiers, |candidate, op| self.plans(candidate, op)) }
    }

    fn plans(&self, candidate: &str, op: &Op<View>) -> Result<Vec<(Plan, u64)>> {
        if let (HIPBLASLT, Op::Gemm(gemm), Some(library)) = (candidate, op, &self.hipblaslt) {
            let all = library.prepare(&self.modules, gemm)?.into_iter();
            return Ok(all.map(|(matmul, bytes)| (Plan(Path::HipblasLt(matmul)), bytes)).collect());
        }
        let (plan, bytes) = if candidate == ROWS { Portable::without_flash } else { Portable::new }(&self.modules, op)?;
        Ok(vec![(Plan(Path::Portable(plan)), bytes)])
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
