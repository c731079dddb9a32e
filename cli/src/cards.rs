//! GPUs that a run can be planned for without having one.

use fp8_core::abi::{DeviceInfo, DeviceOptions, Name};
use fp8_core::{Architecture, Capacity, Card, Flavor, ScaleLayout};
use fp8_host::{Backend, Device};

use crate::failure::Result;

/// A card whose capacity is known.
#[derive(Clone, Copy)]
pub struct PlannedCard {
    pub card: Card,
    pub capacity: Capacity,
}

impl PlannedCard {
    pub fn all() -> Vec<Self> {
        Card::ALL.iter().filter_map(|&card| Some(Self { card, capacity: card.capacity? })).collect()
    }

    pub fn help() -> String {
        let names: Vec<_> = Self::all().iter().map(|planned| planned.card.name).collect();
        format!("Plan for a GPU that need not be there: {} [default: --backend]", names.join(", "))
    }

    /// A device that only records, and says of itself what this card would.
    pub fn stand_in(self) -> Result<Device> {
        let Card { name, target, peaks, .. } = self.card;
        let (mut info, architecture) = (DeviceInfo::default(), Architecture::find(target));
        let flavor = architecture.and_then(|known| known.flavor);
        (info.name, info.architecture) = (Name::new(name), Name::new(target));
        (info.flavor, info.native_fp8) = (flavor.unwrap_or(Flavor::OCP), flavor.is_some().into());
        info.scale_layout = architecture.map_or(ScaleLayout::ALIGNED, |known| known.scale_layout());
        info.f16_gemm = architecture.is_some_and(|known| known.family == "Hopper").into();
        info.free_memory = (self.capacity.free_gib * f64::from(1 << 30)) as u64;
        info.total_memory = info.free_memory;
        (info.peak_bf16, info.peak_fp8) = (peaks.bf16 * 1e12, peaks.fp8.unwrap_or(0.0) * 1e12);
        Ok(Backend::named("cpu")?.open(0, &DeviceOptions::default())?.dry_run_as(info))
    }
}
