//! A network namespace with only `lo`: libraries that pick an interface by themselves can reach nothing else.

use rustix::{
    fs::{Mode, OFlags},
    net::{AddressFamily, SocketType},
    process::{getegid, geteuid},
};
use std::{
    io,
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::Command,
};

pub(crate) const INSIDE_VARIABLE: &str = "TEST_IN_NAMESPACE";

/// Makes a command start in a new network namespace. The namespace has no name, and ends with its last process.
///
/// For a user other than root this takes a user namespace too, in which the command is root.
pub fn loopback_only(command: &mut Command) -> &mut Command {
    let maps = (!geteuid().is_root()).then(|| {
        [
            (c"/proc/self/setgroups", "deny".to_owned()),
            (c"/proc/self/uid_map", format!("0 {} 1", geteuid().as_raw())),
            (c"/proc/self/gid_map", format!("0 {} 1", getegid().as_raw())),
        ]
    });
    let enter = move || {
        let user = if maps.is_some() { libc::CLONE_NEWUSER } else { 0 };
        // SAFETY: neither flag touches memory or descriptors.
        check(unsafe { libc::unshare(libc::CLONE_NEWNET | user) })?;
        for (path, line) in maps.iter().flatten() {
            rustix::io::write(rustix::fs::open(*path, OFlags::WRONLY, Mode::empty())?, line.as_bytes())?;
        }
        raise_loopback()
    };
    // SAFETY: the closure only makes system calls, on data prepared before the fork.
    unsafe { command.pre_exec(enter) }
}

/// Runs `body` in a copy of the calling test that lives in such a namespace. Ranks started there share it.
#[track_caller]
pub fn in_loopback_namespace(body: impl FnOnce()) {
    if is_inside() {
        return body();
    }
    let copy = crate::Process::spawn(loopback_only(crate::this_test().env(INSIDE_VARIABLE, "1")));
    // A deadline inside passes first, since only the copy can show what its ranks have printed.
    let end = copy.finish_within(crate::DEADLINE + std::time::Duration::from_secs(60)).success();
    assert!(end.stdout.contains("running 1 test"), "the test did not run in the namespace: {end}");
}

/// The same for a test that takes up to `timeout`, and whose output should show while it runs.
#[track_caller]
pub fn in_loopback_namespace_aloud(timeout: std::time::Duration, body: impl FnOnce()) {
    if is_inside() {
        return body();
    }
    let copy = crate::Process::start(loopback_only(crate::this_test().env(INSIDE_VARIABLE, "1")));
    copy.expect("cannot enter a network namespace").finish_within(timeout).success();
}

/// The same for a program that is not a test. The copy gets the same arguments.
#[track_caller]
pub fn main_in_loopback_namespace(timeout: std::time::Duration, body: impl FnOnce()) {
    if is_inside() {
        return body();
    }
    let mut command = Command::new(std::env::current_exe().expect("cannot find this program"));
    command.args(std::env::args_os().skip(1)).env(INSIDE_VARIABLE, "1");
    let copy = crate::Process::start(loopback_only(&mut command));
    copy.expect("cannot enter a network namespace").finish_within(timeout).success();
}

pub(crate) fn is_inside() -> bool {
    std::env::var_os(INSIDE_VARIABLE).is_some()
}

fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: `ifreq` is plain data, and all zeros is a valid value of it.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    // SAFETY: this request reads one `ifreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) })
}

pub(crate) fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
