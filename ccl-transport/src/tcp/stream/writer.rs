//! The writing end of a stream.

use super::{PREFIX, part, send_parts};
use crate::net::{Completion, HEADER, Span, Token};
use crate::socket::Stream;
use ccl_core::Error;
use std::{collections::VecDeque, io, ptr::NonNull};

/// A message this short that waits for the next is copied, and so is complete at once.
const SHORT: usize = HEADER;
/// The messages in one write.
const MAX_AT_ONCE: usize = 16;

struct Outgoing {
    head: [u8; PREFIX + SHORT],
    head_len: usize,
    tail: NonNull<u8>,
    tail_len: usize,
    /// `None` if it has been reported complete already.
    token: Option<Token>,
    /// What `tail` points to, once the sender has taken its memory back.
    copy: Vec<u8>,
}

/// Messages that wait for a connection, or for room in it.
#[derive(Default)]
pub struct Writer {
    messages: VecDeque<Outgoing>,
    /// How much of the first is gone.
    sent: usize,
}

impl Writer {
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// Queues a message, and tells whether it is complete because it was copied.
    pub fn push(&mut self, tag: u32, span: Span, token: Token, copy_if_short: bool) -> bool {
        let copied = if copy_if_short && span.len <= SHORT { span.len } else { 0 };
        let mut head = [0; PREFIX + SHORT];
        head[..PREFIX].copy_from_slice([tag.to_le_bytes(), (span.len as u32).to_le_bytes()].as_flattened());
        // SAFETY: the span is lent, and `copied` is within it and the head.
        unsafe { head[PREFIX..].as_mut_ptr().copy_from_nonoverlapping(span.data.as_ptr(), copied) };
        let (head_len, tail_len, token) =
            (PREFIX + copied, span.len - copied, (copied == 0).then_some(token));
        self.messages.push_back(Outgoing {
            head,
            head_len,
            tail: span.data,
            tail_len,
            token,
            copy: Vec::new(),
        });
        token.is_none()
    }

    pub fn flush(&mut self, socket: &Stream, completions: &mut Vec<Completion>) -> io::Result<()> {
        while !self.is_empty() {
            let (mut parts, mut used) = ([part(std::ptr::null(), 0); 2 * MAX_AT_ONCE], 0);
            let (mut skip, mut offered) = (self.sent, 0);
            for message in self.messages.iter().take(MAX_AT_ONCE) {
                let tail = message.tail.as_ptr().cast_const();
                for (data, len) in [(message.head.as_ptr(), message.head_len), (tail, message.tail_len)] {
                    if skip < len {
                        parts[used] = part(data.wrapping_add(skip), len - skip);
                        (used, offered) = (used + 1, offered + len - skip);
                    }
                    skip = skip.saturating_sub(len);
                }
            }
            let taken = send_parts(socket, &mut parts[..used])?.unwrap_or(0);
            self.sent += taken;
            while let Some(first) = self.messages.front().filter(|it| it.head_len + it.tail_len <= self.sent)
            {
                self.sent -= first.head_len + first.tail_len;
                completions.extend(first.token.map(|token| Completion { token, outcome: Ok(0) }));
                self.messages.pop_front();
            }
            if taken < offered {
                break;
            }
        }
        Ok(())
    }

    pub fn fail(&mut self, cause: &Error, completions: &mut Vec<Completion>) {
        let tokens = std::mem::take(self).messages.into_iter().filter_map(|message| message.token);
        completions.extend(tokens.map(|token| Completion { token, outcome: Err(cause.clone()) }));
    }

    /// The message still goes, from a copy, as part of it may be gone already.
    pub fn cancel(&mut self, token: Token) {
        if let Some(message) = self.messages.iter_mut().find(|message| message.token == Some(token)) {
            // SAFETY: the tail is still lent.
            message.copy =
                unsafe { std::slice::from_raw_parts(message.tail.as_ptr(), message.tail_len) }.to_vec();
            message.tail = NonNull::from(&mut message.copy[..]).cast();
        }
    }
}
