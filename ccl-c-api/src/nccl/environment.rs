//! NCCL's variables. They are read with the first id or communicator, since programs set them after loading the library.

use super::boundary::VERSION;
use ccl::{Error, ErrorKind, Result};
use ccl_core::{
    ErrorExt, Settings, log,
    log::Level,
    membership::Identity,
    settings::{Environment, parse},
};
use std::{
    fs::File,
    io::{self, Write},
    sync::OnceLock,
};

const INTERFACES: &str = "NCCL_SOCKET_IFNAME";
const OUR_INTERFACES: &str = "CCL_TCP_IFACE";

pub struct Variables {
    /// It overrides every config.
    pub is_blocking: Option<bool>,
}

pub fn read() -> Result<&'static Variables> {
    static VARIABLES: OnceLock<Result<Variables>> = OnceLock::new();
    let read = || {
        let environment = &Settings::global_with(add_defaults)?.environment;
        start_logging(environment);
        if environment.get("NCCL_COMM_ID").is_some() {
            log!(Warn, "NCCL_COMM_ID is ignored, so all ranks need the id of one call of ncclGetUniqueId");
        }
        let is_blocking =
            environment.read("NCCL_COMM_BLOCKING", "auto", |text| parse::or_auto(text, parse::switch))?;
        Ok(Variables { is_blocking })
    };
    VARIABLES.get_or_init(read).as_ref().map_err(Clone::clone)
}

fn add_defaults(environment: &mut Environment) {
    let interfaces = environment.get(INTERFACES).map(interface_patterns).unwrap_or_default();
    // A narrow format between hosts rules reproducible bits out.
    let reproducible = if environment.get("CCL_WIRE").is_none() { "1" } else { "" };
    for (name, value) in [(OUR_INTERFACES, interfaces.as_str()), ("CCL_REPRODUCIBLE", reproducible)] {
        if environment.get(name).is_none() {
            environment.set(name, value);
        }
    }
}

/// NCCL's list is of prefixes. A `^` in front excludes them all, and then an `=` makes them all whole names.
fn interface_patterns(list: &str) -> String {
    let (exclusion, list) = list.strip_prefix('^').map_or(("", list), |rest| ("^", rest));
    let (are_whole, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
    let pattern =
        |name| if are_whole { format!("{exclusion}={name}") } else { format!("{exclusion}{name}*") };
    names.map(pattern).collect::<Vec<_>>().join(",")
}

/// Names the user's own variable in an error about the setting that it became.
pub fn explain(error: Error) -> Error {
    let given = Settings::global().ok().and_then(|settings| settings.environment.get(INTERFACES));
    let is_about =
        |list: &&str| error.to_string().contains(&format!("{OUR_INTERFACES}={} ", interface_patterns(list)));
    match given.filter(|_| error.kind() == ErrorKind::Setting).filter(is_about) {
        Some(list) => error.within(format_args!("{INTERFACES}={list}")),
        None => error,
    }
}

/// Sends the lines that `NCCL_DEBUG` asks for where NCCL would, in its form. Errors and warnings that go to a file, and
/// all lines that it does not ask for, also go the usual way.
fn start_logging(environment: &Environment) {
    let max_level = match environment.get("NCCL_DEBUG").map(str::to_uppercase).as_deref() {
        None | Some("NONE") => return,
        Some("VERSION") => None,
        Some("WARN") => Some(Level::Warn),
        Some("INFO" | "ABORT") => Some(Level::Info),
        Some("TRACE") => Some(Level::Trace),
        Some(other) => {
            return log!(Warn, "NCCL_DEBUG={other} is ignored: it takes VERSION, WARN, INFO or TRACE");
        }
    };
    let (host, pid) = (Identity::own().host, std::process::id());
    let file = environment.get("NCCL_DEBUG_FILE").and_then(|path| {
        let path = path.replace("%h", &host).replace("%p", &pid.to_string());
        File::create(&path)
            .inspect_err(|cause| log!(Warn, "cannot write NCCL_DEBUG_FILE, {path}: {cause}"))
            .ok()
    });
    let is_to_file = file.is_some();
    let write = move |label: &str, text: &str| {
        // One write keeps ranks' lines apart, and a full disk must not fail the job.
        let line = format!("{host}:{} NCCL {label} {text}\n", std::process::id());
        let _ = file.as_ref().map_or_else(
            || io::stdout().write_all(line.as_bytes()),
            |mut file| file.write_all(line.as_bytes()),
        );
    };
    let (major, minor, patch) = (VERSION / 10000, VERSION / 100 % 100, VERSION % 100);
    write("version", &format!("{major}.{minor}.{patch}, provided by ccl-rs {}", env!("CARGO_PKG_VERSION")));
    let Some(max_level) = max_level else { return };
    log::set_sink(Some(Box::new(move |level, text| {
        let label = match level {
            _ if level > max_level => return false,
            Level::Error | Level::Warn => "WARN",
            Level::Info => "INFO",
            Level::Debug | Level::Trace => "TRACE",
        };
        write(label, text);
        !is_to_file
    })));
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_marks_in_front_of_a_list_hold_for_all_its_names() {
        for (list, patterns) in [
            ("eth1, ib", "eth1*,ib*"),
            ("^docker,lo", "^docker*,^lo*"),
            ("=eth1,ib0,", "=eth1,=ib0"),
            ("^=a,b", "^=a,^=b"),
        ] {
            assert_eq!(super::interface_patterns(list), patterns);
        }
    }
}
