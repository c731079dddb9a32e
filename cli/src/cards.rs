//! GPUs that a run can be planned for without having one.

use fp8_core::abi::{DeviceInfo, DeviceOptions, Name};
use fp8_core::{Architecture, Flavor, Peaks, ScaleLayout};
use fp8_host::{Backend, Device};

use crate::failure::Result;

#[derive(Clone, Copy)]
pub struct Card {
    pub name: &'static str,
    target: &'static str,
    /// GiB, once the driver and its libraries have taken theirs.
    free: f64,
    /// Bytes per second to the other GPUs of its machine, one way.
    pub link: f64,
}

impl Card {
    pub const ALL: &[Self] = &[
        Self { name: "a100", target: "sm_80", free: 78.5, link: 300e9 },
        Self { name: "l40s", target: "sm_89", free: 43.5, link: 32e9 },
        Self { name: "h100", target: "sm_90", free: 78.5, link: 450e9 },
        Self { name: "h200", target: "sm_90", free: 139.0, link: 450e9 },
        Self { name: "b200", target: "sm_100", free: 177.5, link: 900e9 },
        Self { name: "mi300x", target: "gfx942", free: 191.0, link: 448e9 },
        Self { name: "mi325x", target: "gfx942", free: 255.0, link: 448e9 },
        Self { name: "mi355x", target: "gfx950", free: 287.0, link: 538e9 },
    ];

    /// A device that only records, and says of itself what this card would.
    pub fn stand_in(self) -> Result<Device> {
        let (mut info, architecture) = (DeviceInfo::default(), Architecture::find(self.target));
        let flavor = architecture.and_then(|known| known.flavor);
        (info.name, info.architecture) = (Name::new(self.name), Name::new(self.target));
        (info.flavor, info.native_fp8) = (flavor.unwrap_or(Flavor::OCP), flavor.is_some().into());
        info.scale_layout = architecture.map_or(ScaleLayout::ALIGNED, |known| known.scale_layout());
        info.free_memory = (self.free * f64::from(1 << 30)) as u64;
        info.total_memory = info.free_memory;
        if let Some(peaks) = Peaks::of_card(self.name) {
            (info.peak_bf16, info.peak_fp8) = (peaks.bf16 * 1e12, peaks.fp8.unwrap_or(0.0) * 1e12);
        }
        Ok(Backend::named("cpu")?.open(0, &DeviceOptions::default())?.dry_run_as(info))
    }
}
