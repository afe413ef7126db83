//! Tagged messages on a byte stream: each has its tag and length in front, as two little-endian `u32`.
//!
//! The system calls are raw, since libc's wrappers are cancellation points, which costs two atomic operations a call.

mod reader;
mod writer;

pub use reader::{Reader, Receive, Receives};
pub use writer::Writer;

use crate::{net::HEADER, socket::Stream};
use libc::{iovec, msghdr, syscall};
use std::{
    ffi::c_long,
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd},
    slice,
};

pub const EAGER_BYTES: usize = HEADER + (16 << 10);
const PREFIX: usize = 2 * size_of::<u32>();
/// Up to this length, joining the parts of a write here costs less than having the kernel gather them.
const JOINED: usize = 2 << 10;
const FLAGS: c_long = (libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT) as c_long;

fn part(data: *const u8, len: usize) -> iovec {
    iovec { iov_base: data.cast_mut().cast(), iov_len: len }
}

fn message(parts: &mut [iovec]) -> msghdr {
    // SAFETY: all zeros is an empty message.
    let mut message: msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len() as _);
    message
}

/// Writes with one system call. `None` means that the socket is full.
fn send_parts(socket: &Stream, parts: &mut [iovec]) -> io::Result<Option<usize>> {
    if let Some(mut cipher) = socket.cipher() {
        // SAFETY: the parts are the writer's own memory, or are lent until their sends complete.
        let bytes = |part: &iovec| unsafe { slice::from_raw_parts(part.iov_base.cast::<u8>(), part.iov_len) };
        return cipher.send(socket.as_fd(), &parts.iter().map(bytes).collect::<Vec<_>>()).map(Some);
    }
    let socket = c_long::from(socket.as_raw_fd());
    if parts.iter().map(|part| part.iov_len).sum::<usize>() > JOINED {
        // SAFETY: the parts are the writer's own memory, or are lent until their sends complete.
        return moved(unsafe { syscall(libc::SYS_sendmsg, socket, &message(parts), FLAGS) });
    }
    let (mut room, mut len) = (MaybeUninit::<[u8; JOINED]>::uninit(), 0);
    let joined = room.as_mut_ptr().cast::<u8>();
    // SAFETY: as above, and together they fit into the room.
    moved(unsafe {
        for part in parts {
            joined.add(len).copy_from_nonoverlapping(part.iov_base.cast(), part.iov_len);
            len += part.iov_len;
        }
        syscall(libc::SYS_sendto, socket, joined, len, FLAGS, 0usize, 0usize)
    })
}

/// Reads with one system call. `None` means that the socket is empty.
fn receive_parts(socket: &Stream, parts: &mut [iovec]) -> io::Result<Option<usize>> {
    if let Some(mut cipher) = socket.cipher() {
        // SAFETY: the parts are the reader's own memory, or are lent until their receives complete.
        let room =
            |part: &iovec| unsafe { slice::from_raw_parts_mut(part.iov_base.cast::<u8>(), part.iov_len) };
        let received = cipher.receive(socket.as_fd(), &mut parts.iter().map(room).collect::<Vec<_>>())?;
        return Ok(Some(received).filter(|&len| len > 0));
    }
    let socket = c_long::from(socket.as_raw_fd());
    // SAFETY: the parts are the reader's own memory, or are lent until their receives complete.
    moved(unsafe {
        match parts {
            [only] => syscall(libc::SYS_recvfrom, socket, only.iov_base, only.iov_len, FLAGS, 0usize, 0usize),
            _ => syscall(libc::SYS_recvmsg, socket, &mut message(parts), FLAGS),
        }
    })
}

fn moved(returned: c_long) -> io::Result<Option<usize>> {
    match usize::try_from(returned).map_err(|_| io::Error::last_os_error()) {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
            Ok(None)
        }
        moved => moved.map(Some),
    }
}
