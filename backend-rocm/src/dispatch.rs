//! Chooses who runs an op. Our GEMM and attention, and our way to call hipBLASLt, must first pass a self-check.

use std::fmt;

use fp8_backend_gpu::{BlasLt, Chooser, GemmConfig, Matmul, Plan as Portable};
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

/// A kernel or a library.
#[derive(Clone, Copy)]
enum Candidate {
    Portable,
    PortableGemm(GemmConfig),
    /// The portable attention that keeps off the matrix units.
    Rows,
    HipblasLt,
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Portable => f.write_str("MFMA"),
            Self::PortableGemm(config) => write!(f, "MFMA {config}"),
            Self::Rows => f.write_str("rows"),
            Self::HipblasLt => f.write_str("hipBLASLt"),
        }
    }
}

pub(crate) struct Dispatcher {
    modules: Modules,
    /// Absent if it is not installed, or if nothing may be chosen by timing.
    hipblaslt: Option<BlasLt>,
    chooser: Chooser,
    gemm_configs: Vec<GemmConfig>,
}

impl Dispatcher {
    pub fn new(hip: &'static Hip, card: &Card, options: &DeviceOptions) -> Result<Self> {
        let wants_library = !options.plain.is_set() && !options.deterministic.is_set();
        let Card { name, target, rocm: (major, minor, patch), .. } = card;
        let modules = Modules::new(hip, card)?;
        let (hipblaslt, version) = wants_library.then(hipblaslt::start).flatten().unzip();
        let library = version.map(|version| format!(" and hipBLASLt {version}")).unwrap_or_default();
        let machine = format!("{name} ({target}) with HIP {major}.{minor}.{patch}{library}");
        let chooser = Chooser::new(machine, false, !options.deterministic.is_set());
        Ok(Self { modules, hipblaslt, chooser, gemm_configs: GemmConfig::candidates(card.geometry)? })
    }

    pub fn prepare(&self, device: &Rocm, op: &Op<View>) -> Result<(Plan, u64)> {
        let tiers = match op {
            Op::Gemm(_) => {
                let own =
                    self.chooser.gemm_configs(op, &self.gemm_configs).iter().copied().map(Candidate::PortableGemm);
                vec![own.chain(self.hipblaslt.is_some().then_some(Candidate::HipblasLt)).collect()]
            }
            Op::Attention(_) | Op::AttentionBackward(_) => vec![vec![Candidate::Portable], vec![Candidate::Rows]],
            _ => vec![vec![Candidate::Portable]],
        };
        // SAFETY: the plans are this device's.
        unsafe { self.chooser.choose(device, op, &tiers, |candidate, op| self.plans(candidate, op)) }
    }

    fn plans(&self, candidate: Candidate, op: &Op<View>) -> Result<Vec<(Plan, u64)>> {
        let modules = &self.modules;
        let (plan, bytes) = match (candidate, op, &self.hipblaslt) {
            (Candidate::Portable, ..) => Portable::new(modules, op)?,
            (Candidate::PortableGemm(config), ..) => Portable::with_gemm_config(modules, op, config)?,
            (Candidate::Rows, ..) => Portable::without_flash(modules, op)?,
            (Candidate::HipblasLt, Op::Gemm(gemm), Some(library)) => {
                let all = library.prepare(modules, gemm)?.into_iter();
                return Ok(all.map(|(matmul, bytes)| (Plan(Path::HipblasLt(matmul)), bytes)).collect());
            }
            _ => return Err(Error::unsupported(format!("{candidate} does not run {}", op.name()))),
        };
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
