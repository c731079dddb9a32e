//! From `--backend` to an open device.

use clap::Args;
use fp8_core::abi::DeviceOptions;
use fp8_core::{Flavor, Recipe};
use fp8_host::{Backend, Device, Stream};
use serde::Serialize;

use crate::args::keys;
use crate::args::values::flavor;
use crate::console::Console;
use crate::failure::Result;

#[derive(Args, Clone, Serialize)]
pub struct DeviceArgs {
    /// auto, cpu, cuda, rocm, vulkan, or a plugin's name or path; cuda:1 is the second GPU
    #[arg(long, default_value = "auto", help_heading = "Device")]
    #[serde(serialize_with = "keys::backend")]
    pub backend: String,
    /// The FP8 formats: ocp, or fnuz as on an MI300 [default: the device's own]
    #[arg(long, value_parser = flavor, help_heading = "Device")]
    #[serde(serialize_with = "keys::as_text")]
    pub flavor: Option<Flavor>,
    /// Give the same bits in every run
    #[arg(long, help_heading = "Device")]
    pub deterministic: bool,
    /// Use the CPU's reference path, or a GPU's portable kernels without vendor libraries
    #[arg(long, help_heading = "Device")]
    pub plain: bool,
}

#[derive(Args, Clone, Serialize)]
pub struct StreamArgs {
    #[command(flatten)]
    #[serde(flatten)]
    pub device: DeviceArgs,
    /// Run fused ops as their primitives
    #[arg(long, help_heading = "Device")]
    pub no_fuse: bool,
}

/// A backend by its name, or a plugin by its path.
pub fn backend(name: &str) -> Result<Backend> {
    // SAFETY: the user named this plugin in order to run its code.
    Ok(unsafe { Backend::find(name) }?)
}

pub fn is_plugin(name: &str) -> bool {
    name.contains(['/', '\\', '.'])
}

impl DeviceArgs {
    pub fn options(&self) -> DeviceOptions {
        let mut options = DeviceOptions::default();
        options.flavor = self.flavor.unwrap_or_default();
        (options.deterministic, options.plain) = (self.deterministic.into(), self.plain.into());
        options
    }

    /// The backend and the number of its device, without opening any. `auto` takes the best that can be a rank.
    pub fn choose(&self, recipe: Option<Recipe>) -> Result<(Backend, u32)> {
        if self.backend.eq_ignore_ascii_case("auto") {
            let has_devices = |backend: &Backend| backend.device_count().is_ok_and(|count| count > 0);
            let serves =
                |backend: &Backend| recipe != Some(Recipe::Fp32) && backend.has_collectives() && has_devices(backend);
            return Ok((Backend::built_in().into_iter().find(serves).map_or_else(|| Backend::named("cpu"), Ok)?, 0));
        }
        let numbered = self.backend.rsplit_once(':').and_then(|(name, ordinal)| Some((name, ordinal.parse().ok()?)));
        let (name, ordinal) = numbered.unwrap_or((&self.backend, 0));
        Ok((backend(name)?, ordinal))
    }

    /// Opens the device, and says which it is. Under `auto` it also says why it passed over each better one.
    pub fn open(&self, recipe: Option<Recipe>, console: &Console) -> Result<Device> {
        let device = if self.backend.eq_ignore_ascii_case("auto") {
            auto(&self.options(), recipe, console)?
        } else {
            let (backend, ordinal) = self.choose(recipe)?;
            backend.open(ordinal, &self.options())?
        };
        console.say(&format!("using {device}: {}", device.info().name));
        Ok(device)
    }
}

impl StreamArgs {
    pub fn open(&self, recipe: Option<Recipe>, console: &Console) -> Result<Stream> {
        let alone = || self.device.open(recipe, console).map(|device| device.stream());
        Ok(console.joined.clone().map_or_else(alone, Ok)?.with_fusion(!self.no_fuse))
    }
}

fn auto(options: &DeviceOptions, recipe: Option<Recipe>, console: &Console) -> Result<Device> {
    let choice = Backend::auto(options)?;
    for (name, reason) in &choice.passed_over {
        console.say(&format!("passed over {name}: {reason}"));
    }
    if recipe == Some(Recipe::Fp32) && !choice.device.info().host_memory.is_set() {
        console.say(&format!("passed over {}: only the CPU computes the fp32 recipe", choice.device));
        return Ok(Backend::named("cpu")?.open(0, options)?);
    }
    Ok(choice.device)
}
