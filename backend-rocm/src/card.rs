//! What a device's architecture decides, and which ones are refused.

use std::ffi::CStr;

use fp8_backend_gpu::Geometry;
use fp8_core::{Architecture, Flavor};
use fp8_sdk::{Error, Result};

use crate::hip::Hip;

pub(crate) struct Card {
    pub name: String,
    /// With its features, as in `gfx942:sramecc+:xnack-`.
    pub target: String,
    pub architecture: Architecture,
    pub flavor: Flavor,
    pub geometry: Geometry,
    pub rocm: (i32, i32, i32),
}

impl Card {
    pub fn new(hip: &Hip, ordinal: u32) -> Result<Self> {
        let (properties, rocm) = (hip.properties(ordinal)?, hip.version()?);
        let text = |bytes| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned();
        let (name, target) = (text(&properties.name), text(&properties.architecture));
        let refuse = |why: &str| Err(Error::unsupported(format!("{name} is {target}, {why}")));

        const NEEDED: &str = "this backend needs an MI300 (gfx942) or an MI350 (gfx950)";
        let Some(architecture) = Architecture::find(&target) else {
            return refuse(&format!("whose FP8 formats are not known; {NEEDED}"));
        };
        let (flavor, shared_bytes, oldest) = match (architecture.target, architecture.flavor) {
            ("gfx942", Some(flavor)) => (flavor, 64 << 10, (6, 3)),
            // An older hipRTC crashes the process when it is asked for this target.
            ("gfx950", Some(flavor)) => (flavor, 160 << 10, (7, 0)),
            (_, None) => return refuse(&format!("which has no FP8 matrix units; {NEEDED}")),
            _ => return refuse(&format!("for which the kernels are not built; {NEEDED}")),
        };
        if (rocm.0, rocm.1) < oldest {
            return refuse(&format!("which needs ROCm {}.{} or later, not {}.{}", oldest.0, oldest.1, rocm.0, rocm.1));
        }
        let geometry =
            Geometry { lanes: 64, multiprocessors: properties.compute_units, shared_bytes, mx: architecture.mx };
        Ok(Self { name, target, architecture, flavor, geometry, rocm })
    }
}
