//! Compiles a schedule's steps to a [`FastPath`], if they only send and then receive.

use super::bound_step::{Area, BoundStep, Operand};
use crate::kernel::{Form, Reduction};
use crate::transport::fast_path::{FastPath, LocalCopy, MAX_SOURCES, Reduce, Transfer};

/// With longer messages, the executor's own cost no longer shows.
const MAX_BYTES: usize = 16 << 10;

/// `None` if the steps have another shape.
pub(super) fn compile(steps: &[BoundStep], reduction: Option<&Reduction>) -> Option<FastPath> {
    let max_bytes = steps.iter().flat_map(|step| &step.sources).map(|from| from.bytes).max()?;
    if max_bytes > MAX_BYTES || steps.iter().any(|step| !step.further.is_empty() || step.narrowed.is_some()) {
        return None;
    }
    let is_sending = |step: &&BoundStep| step.is_copy && step.sources[0].area == Area::Input;
    let (sending, receiving) = steps.split_at(steps.iter().take_while(is_sending).count());
    let mut path = FastPath { sending_steps: sending.len(), max_bytes, ..FastPath::default() };
    sending.iter().try_for_each(|step| add_sends(&mut path, step))?;
    let all_sent = || sending.iter().flat_map(|step| &step.destinations).filter(|to| to.is_message());
    path.is_published = all_sent().any(|to| to.area == Area::Published);
    let is_one_publication = all_sent().all(|to| to.area == Area::Published)
        && sending.iter().filter(|step| step.sends).count() == 1;
    if path.is_published && !is_one_publication {
        return None;
    }

    for step in receiving {
        let [to @ Operand { area: Area::Output, .. }] = &step.destinations[..] else { return None };
        let messages = step.sources.iter().filter(|from| from.is_message());
        path.receives.extend(messages.map(|from| transfer(step, from, to)));
        if !(step.is_copy && step.receives) {
            path.reduce = Some(reduce(step, reduction.filter(|_| receiving.len() == 1)?)?);
        }
    }
    let mut peers = path.sends.iter().chain(&path.receives).map(|transfer| transfer.peer);
    path.only_peer = peers.next().filter(|&first| peers.all(|peer| peer == first) && path.receives.len() < 2);
    Some(path)
}

/// Takes over the offsets and lengths of the steps that `path` was compiled from, each of which copies one stretch
/// to one place. Gives whether they are still small.
#[inline]
pub(super) fn rebind(path: &mut FastPath, steps: &[BoundStep]) -> bool {
    path.max_bytes = 0;
    let mut sends = path.sends.iter_mut();
    let mut receives = path.receives.iter_mut();
    for step in steps {
        let (from, to) = (&step.sources[0], &step.destinations[0]);
        path.max_bytes = path.max_bytes.max(from.bytes);
        if step.sends
            && let Some(send) = sends.next()
        {
            *send = transfer(step, to, from);
        } else if step.receives
            && let Some(receive) = receives.next()
        {
            *receive = transfer(step, from, to);
        } else {
            path.local_copy = Some(LocalCopy { from: from.offset, to: to.offset, bytes: to.bytes });
        }
    }
    path.max_bytes <= MAX_BYTES
}

#[inline]
fn transfer(step: &BoundStep, message: &Operand, buffer: &Operand) -> Transfer {
    Transfer { peer: message.peer, offset: buffer.offset, bytes: message.bytes, salt: step.salt }
}

fn add_sends(path: &mut FastPath, step: &BoundStep) -> Option<()> {
    let from = &step.sources[0];
    for to in &step.destinations {
        if to.is_message() && path.sends.iter().all(|send| send.peer != to.peer) {
            path.sends.push(transfer(step, to, from));
        } else if to.area == Area::Output && path.local_copy.is_none() {
            path.local_copy = Some(LocalCopy { from: from.offset, to: to.offset, bytes: to.bytes });
        } else {
            return None;
        }
    }
    Some(())
}

/// `None` unless the step reduces this rank's input with raw messages, to a final value.
fn reduce(step: &BoundStep, reduction: &Reduction) -> Option<Reduce> {
    let own_place = step.sources.iter().position(|from| from.area == Area::Input)?;
    let is_plain = step.result == Form::Final && step.sources.iter().all(|from| from.form == Form::Raw);
    let messages = step.sources.iter().filter(|from| from.is_message()).count();
    let fits = messages + 1 == step.sources.len() && (2..=MAX_SOURCES).contains(&step.sources.len());
    (is_plain && fits).then(|| Reduce {
        reduction: reduction.clone(),
        own_place,
        from: step.sources[own_place].offset,
        to: step.destinations[0].offset,
        count: step.count,
    })
}
