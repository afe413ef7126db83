//! `ccl info`: what this build is, and how it is set.

use super::Outcome;
use crate::device::Backend;
use ccl_core::{kernel, settings::Settings};
use serde_json::{Map, Value, json};
use std::io::{self, Write};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Outcome {
    let settings = Settings::global()?;
    settings.warn();
    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{}", object(settings))?;
    } else {
        print(settings, &mut out)?;
    }
    Ok(0)
}

struct Setting<'a> {
    name: &'static str,
    value: Option<&'a str>,
    source: &'static str,
}

fn list(settings: &Settings) -> impl Iterator<Item = Setting<'_>> {
    Settings::variables().into_iter().map(|variable| {
        let (value, source) = match settings.environment.get(variable.name) {
            Some(_) if variable.name == "CCL_JOB_KEY" => ("(hidden)", "environment"),
            Some(value) => (value, "environment"),
            None => (variable.default, "default"),
        };
        Setting { name: variable.name, value: Some(value).filter(|value| !value.is_empty()), source }
    })
}

fn print(settings: &Settings, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "ccl-rs {VERSION}")?;
    writeln!(out, "CPU features: {}", kernel::cpu_features().join(" "))?;
    writeln!(out, "host kernels: {}", kernel::instruction_set())?;
    writeln!(out, "\ndevices:")?;
    for backend in Backend::ALL {
        match backend.devices() {
            Ok(devices) => (0..).zip(devices).try_for_each(|(index, device)| {
                writeln!(out, "  {backend} {index}: {}, {} MiB", device.name, device.memory >> 20)
            })?,
            Err(why) => writeln!(out, "  {backend}: none ({why})")?,
        }
    }
    writeln!(out, "\n{:<32} {:<24} source", "setting", "value")?;
    for Setting { name, value, source } in list(settings) {
        writeln!(out, "{name:<32} {:<24} {source}", value.unwrap_or("(none)"))?;
    }
    Ok(())
}

fn object(settings: &Settings) -> Value {
    let (mut devices, mut unavailable) = (Vec::new(), Map::new());
    for backend in Backend::ALL {
        match backend.devices() {
            Ok(found) => devices.extend(found.iter().enumerate().map(|(index, device)| {
                json!({"backend": backend.name(), "index": index, "name": device.name, "memory_bytes": device.memory})
            })),
            Err(why) => _ = unavailable.insert(backend.name().into(), why.to_string().into()),
        }
    }
    let entry =
        |Setting { name, value, source }| (name.to_owned(), json!({"value": value, "source": source}));
    json!({
        "version": VERSION,
        "cpu_features": kernel::cpu_features(),
        "host_kernels": kernel::instruction_set().to_string(),
        "devices": devices,
        "unavailable_backends": unavailable,
        "settings": list(settings).map(entry).collect::<Map<_, _>>(),
    })
}
