//! `fp8 devices`

use clap::Args;
use fp8_core::abi::DeviceOptions;
use fp8_host::{Backend, Device};
use serde_json::json;

use crate::console::{Console, gib};
use crate::device;
use crate::failure::Result;

#[derive(Args)]
pub struct DevicesArgs {
    /// List only this backend's: a name, or a plugin's path [default: all that are built in]
    #[arg(long)]
    pub backend: Option<String>,
}

pub fn run(args: &DevicesArgs, console: &mut Console) -> Result<()> {
    let backends = match args.backend.as_deref().filter(|name| !name.eq_ignore_ascii_case("auto")) {
        Some(name) => vec![device::backend(name)?],
        None => Backend::built_in(),
    };
    for backend in backends {
        let name = backend.name();
        let unavailable = |what: &str, reason: &str| {
            console.result(&format!("{what:<9}unavailable: {reason}"), json!({"backend": name, "error": reason}));
        };
        match backend.device_count() {
            Err(error) => unavailable(name, &error.to_string()),
            Ok(0) => unavailable(name, "it has no device"),
            Ok(count) => (0..count).for_each(|ordinal| match backend.open(ordinal, &DeviceOptions::default()) {
                Ok(device) => describe(&device, console),
                Err(error) => unavailable(&format!("{name}:{ordinal}"), &error.to_string()),
            }),
        }
    }
    Ok(())
}

fn describe(device: &Device, console: &Console) {
    let info = device.info();
    let (free, total, native) = (gib(info.free_memory), gib(info.total_memory), info.native_fp8.is_set());
    let [bf16, fp8] = [info.peak_bf16, info.peak_fp8].map(|peak| (peak > 0.0).then_some(peak / 1e12));
    let mut text = format!("{device:<9}{} ({}), {free:.1} of {total:.1} GiB free", info.name, info.architecture);
    text += &format!(", {} FP8 {}", info.flavor, if native { "in hardware" } else { "emulated" });
    text.extend(bf16.map(|peak| format!(", dense peak {peak:.0} TFLOP/s in BF16")));
    text.extend(fp8.map(|peak| format!(" and {peak:.0} in FP8")));
    let json = json!({
        "backend": device.backend().name(),
        "device": device.to_string(),
        "name": info.name.as_str(),
        "architecture": info.architecture.as_str(),
        "flavor": info.flavor.to_string(),
        "native_fp8": native,
        "free_gib": free,
        "total_gib": total,
        "peak_bf16_tflops": bf16,
        "peak_fp8_tflops": fp8,
    });
    console.result(&text, json);
}
