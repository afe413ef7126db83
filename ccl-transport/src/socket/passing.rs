//! A file that travels with the bytes of a Unix stream socket.

use super::closed;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
};

/// As [`send_some`](super::send_some). The file has gone unless this gives 0.
pub fn send(socket: impl AsFd, bytes: &[u8], file: &OwnedFd) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extras = SendAncillaryBuffer::new(&mut space);
    let files = [file.as_fd()];
    extras.push(SendAncillaryMessage::ScmRights(&files));
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    match retry_on_intr(|| sendmsg(&socket, &[IoSlice::new(bytes)], &mut extras, flags)) {
        Err(Errno::AGAIN) => Ok(0),
        sent => Ok(sent?),
    }
}

/// As [`receive_some`](super::receive_some). If bytes came, `file` is the one that came with them.
pub fn receive(socket: impl AsFd, room: &mut [u8], file: &mut Option<OwnedFd>) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let length = match retry_on_intr(|| recvmsg(&socket, &mut [IoSliceMut::new(room)], &mut extras, flags)) {
        Err(Errno::AGAIN) => return Ok(0),
        received => received?.bytes,
    };
    *file = extras.drain().find_map(|extra| match extra {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    if length == 0 { Err(closed()) } else { Ok(length) }
}
