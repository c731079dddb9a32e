//! Runs a case on the device under test and on the CPU's reference path.

use std::fmt;
use std::iter::zip;

use fp8_core::abi::DeviceOptions;
use fp8_host::{Backend, Device, ErrorKind};

use crate::Case;
use crate::compare::Observed;
use crate::rig::{Rig, Stop};

/// How a case went.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Everything matched, and nothing else was written.
    Passed {
        /// The device refused a fusion, and passed with its primitives.
        lowered: bool,
        /// The device refused an FP8 GEMM, and passed with it in BF16.
        emulated: bool,
    },
    /// What was wrong, where, and by how much.
    Failed(String),
    /// Why the device does not serve the case. That is no fault.
    Unsupported(String),
}

impl Outcome {
    /// Whether the case passed, in whatever way.
    pub fn is_passed(&self) -> bool {
        matches!(self, Self::Passed { .. })
    }

    /// Whether the device was wrong.
    pub fn is_failed(&self) -> bool {
        matches!(self, Self::Failed(_))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed { emulated: true, .. } => f.write_str("passed (emulated)"),
            Self::Passed { lowered: true, .. } => f.write_str("passed (lowered)"),
            Self::Passed { .. } => f.write_str("passed"),
            Self::Failed(why) => write!(f, "FAILED: {why}"),
            Self::Unsupported(why) => write!(f, "unsupported: {why}"),
        }
    }
}

/// Checks one device.
#[derive(Debug)]
pub struct Checker {
    device: Device,
    reference: Device,
}

impl Checker {
    /// Opens the reference in the flavor of `device`.
    pub fn new(device: &Device) -> fp8_host::Result<Self> {
        let mut options = DeviceOptions::default();
        (options.plain, options.flavor) = (true.into(), device.info().flavor);
        Ok(Self { device: device.clone(), reference: Backend::named("cpu")?.open(0, &options)? })
    }

    /// Prepares the ops of these cases on all cores, which only saves time.
    #[doc(hidden)]
    pub fn prepare(&self, cases: &[Case]) {
        // The data of a heavy case takes longer to make than its kernels do.
        let light = cases.iter().filter(|case| !case.is_heavy());
        self.device.stream().prepare_ahead(|stream| light.for_each(|case| drop(self.observe(stream.device(), case))));
    }

    /// Runs a case. The CPU does not stand in for ops that a plugin lacks: they are unsupported.
    pub fn run(&self, case: &Case) -> Outcome {
        let before = self.device.stream().detours();
        match self.compare(case) {
            Ok(()) => {
                let after = self.device.stream().detours();
                Outcome::Passed { lowered: after.lowered > before.lowered, emulated: after.emulated > before.emulated }
            }
            Err(Stop::Host(error)) => match error.kind() {
                ErrorKind::Unsupported => Outcome::Unsupported(error.to_string()),
                ErrorKind::OutOfMemory if case.is_heavy() => Outcome::Unsupported(error.to_string()),
                _ => Outcome::Failed(error.to_string()),
            },
            Err(Stop::Wrong(why)) => Outcome::Failed(why),
        }
    }

    fn compare(&self, case: &Case) -> Result<(), Stop> {
        let found = self.observe(&self.device, case)?;
        if found.is_empty() {
            return Ok(());
        }
        let expected =
            self.observe(&self.reference, case).map_err(|stop| Stop::Wrong(format!("on the reference: {stop}")))?;
        zip(&found, &expected).try_for_each(|(found, expected)| found.compare(&expected.values))
    }

    fn observe(&self, device: &Device, case: &Case) -> Result<Vec<Observed>, Stop> {
        let mut rig = Rig::new(device, &self.device, case.name());
        case.play(&mut rig)?;
        Ok(rig.into_observed())
    }
}
