//! `ccl info`: what this build is, and how it is set.

use super::Outcome;
use ccl_core::{kernel, settings::Settings};
use std::io::Write;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Outcome {
    let settings = Settings::global()?;
    settings.warn();
    let mut out = std::io::stdout().lock();
    writeln!(out, "ccl-rs {}", env!("CARGO_PKG_VERSION"))?;
    writeln!(out, "CPU features: {}", kernel::cpu_features().join(" "))?;
    writeln!(out, "host kernels: {}", kernel::instruction_set())?;
    writeln!(out, "\ndevices:")?;
    for backend in crate::device::Backend::ALL {
        match backend.devices() {
            Ok(devices) => (0..).zip(devices).try_for_each(|(index, device)| {
                writeln!(out, "  {backend} {index}: {}, {} MiB", device.name, device.memory >> 20)
            })?,
            Err(why) => writeln!(out, "  {backend}: none ({why})")?,
        }
    }
    writeln!(out, "\n{:<32} {:<24} source", "setting", "value")?;
    for variable in Settings::variables() {
        let (value, source) = match settings.environment.get(variable.name) {
            Some(_) if variable.name == "CCL_JOB_KEY" => ("(hidden)", "environment"),
            Some(value) => (value, "environment"),
            None => (variable.default, "default"),
        };
        let value = if value.is_empty() { "(none)" } else { value };
        writeln!(out, "{:<32} {value:<24} {source}", variable.name)?;
    }
    Ok(0)
}
