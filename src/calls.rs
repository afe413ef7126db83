//! The typed calls. Each is written once, and becomes a blocking method, one of [`Scope`], one on a device, one of
//! [`Window`], and for the in-place forms one that owns its buffer.

use crate::lengths::{Span, apart, bare, in_place, input_only, reduction, transfer};
use crate::raw::{Call, Collective::*};
use crate::validation::{Validation, validated};
use crate::{Communicator, Element, Op, PlainData, Request, Result, Scope, Window, device};
use std::ops::RangeBounds;

macro_rules! calls {
    ($(
        $(#[doc = $doc:literal])+
        $name:ident $(/ $start:ident)?: $bound:ident $buffers:tt $arguments:tt = $bind:ident($call:expr);
    )*) => {
        impl Communicator {
            $(calls!(@blocking $(#[doc = $doc])+ $name $bound $buffers $arguments $bind $call);)*
            $($(calls!(@owning $name $start $bound $arguments $call);)?)*
        }

        impl<'env> Scope<'_, 'env> {
            $(calls!(@scoped $name $bound $buffers $arguments $bind $call);)*
        }

        /// Blocking calls of the window's communicator, on ranges of this rank's own part.
        impl<T: PlainData> Window<T> {
            $(calls!(@window $name $bound $buffers $arguments $bind $call);)*
        }

        impl device::Calls<'_> {
            $(calls!(@device $name $bound $buffers $arguments $bind $call);)*
        }
    };
    (@window $name:ident $bound:ident [$($buffer:ident $($mut:ident)?),+]
        ($($argument:ident: $type:ty),*) $bind:ident $call:expr) => {
        #[doc = concat!("[`Communicator::", stringify!($name), "`] on this window.")]
        pub fn $name(&mut self, $($buffer: impl RangeBounds<usize>,)+ $($argument: $type),*) -> Result<()>
        where
            T: $bound,
        {
            self.run($call, |window, call| $bind(&window.inner.comm, call, $(window.span($buffer)?),+))
        }
    };
    (@device $name:ident $bound:ident [$($buffer:ident $($mut:ident)?),+]
        ($($argument:ident: $type:ty),*) $bind:ident $call:expr) => {
        #[doc = concat!("Queues [`Communicator::", stringify!($name), "`].")]
        pub fn $name<T: $bound>(&mut self, $($buffer: &$($mut)? device::Buffer<T>,)+ $($argument: $type),*) -> Result<()> {
            let mut call = $call;
            let bound = $bind(self.comm.core(), &mut call, $($buffer.span()),+);
            self.add(call, bound, &[$(&*$buffer),+])
        }
    };
    (@blocking $(#[doc = $doc:literal])+ $name:ident $bound:ident [$($buffer:ident $($mut:ident)?),+]
        ($($argument:ident: $type:ty),*) $bind:ident $call:expr) => {
        $(#[doc = $doc])+
        #[inline]
        pub fn $name<T: $bound>(&self, $($buffer: &$($mut)? [T],)+ $($argument: $type),*) -> Result<()> {
            let mut call = $call;
            $(let $buffer = Span::from($buffer);)+
            $bind(self.core(), &mut call, $($buffer),+).map_err(|error| self.refuse(call.collective, error))?;
            let [.., output] = [$($buffer),+];
            // SAFETY: the lengths are checked, and the buffers are borrowed until the call has ended.
            unsafe { validated::<T, _>(self.core(), output, || self.run(&call)) }.map(drop)
        }
    };
    (@scoped $name:ident $bound:ident [$($buffer:ident $($mut:ident)?),+]
        ($($argument:ident: $type:ty),*) $bind:ident $call:expr) => {
        #[doc = concat!("[`Communicator::", stringify!($name), "`], which has ended when the scope has.")]
        pub fn $name<T: $bound>(&self, $($buffer: &'env $($mut)? [T],)+ $($argument: $type),*) -> Result<()> {
            let mut call = $call;
            $(let $buffer = Span::from($buffer);)+
            let bound = $bind(self.comm.core(), &mut call, $($buffer),+);
            let [.., output] = [$($buffer),+];
            // SAFETY: the lengths are checked, and the buffers are borrowed for longer than the scope.
            unsafe {
                self.validate(Validation::new::<T>(self.comm.core(), output));
                self.add(&call, bound)
            }
        }
    };
    (@owning $name:ident $start:ident $bound:ident ($($argument:ident: $type:ty),*) $call:expr) => {
        #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), "). The request gives the buffer back.")]
        pub fn $start<T: $bound>(&self, mut buffer: Vec<T>, $($argument: $type),*) -> Request<Vec<T>> {
            let mut call = $call;
            let span = Span::from(&mut buffer[..]);
            let bound = in_place(self.core(), &mut call, span);
            // SAFETY: the length is checked, and the elements stay where they are when the vector moves.
            unsafe { Request::start(self, &call, bound, Validation::new::<T>(self.core(), span), buffer) }
        }
    };
}

calls! {
    /// Replaces `buffer` on every rank with the reduction of all ranks' buffers.
    allreduce / start_allreduce: Element [buffer mut] (op: Op) = in_place(reduction::<T>(Allreduce, op));
    /// Writes the reduction of all ranks' `input` to every rank's `output`.
    allreduce_into: Element [input, output mut] (op: Op) = apart(reduction::<T>(Allreduce, op));
    /// Replaces `buffer` on `root` with the reduction of all ranks' buffers.
    reduce / start_reduce: Element [buffer mut] (op: Op, root: usize) = in_place(reduction::<T>(Reduce, op).with_root(root));
    /// Writes the reduction of all ranks' `input` to `output` on `root`. Elsewhere `output` is not used.
    reduce_into: Element [input, output mut] (op: Op, root: usize) = apart(reduction::<T>(Reduce, op).with_root(root));
    /// Replaces `buffer` on every rank with that of `root`.
    broadcast / start_broadcast: PlainData [buffer mut] (root: usize) = in_place(bare::<T>(Broadcast).with_root(root));
    /// Writes `input` of `root` to every rank's `output`. Elsewhere `input` is not used.
    broadcast_into: PlainData [input, output mut] (root: usize) = apart(bare::<T>(Broadcast).with_root(root));
    /// `buffer` has an equal part for each rank. Fills each from that rank's own part.
    allgather / start_allgather: PlainData [buffer mut] () = in_place(bare::<T>(Allgather));
    /// Writes all ranks' `input`, in rank order, to every rank's `output`.
    allgather_into: PlainData [input, output mut] () = apart(bare::<T>(Allgather));
    /// [`allgather`](Self::allgather) with parts of `counts` elements.
    allgatherv / start_allgatherv: PlainData [buffer mut] (counts: &[usize]) = in_place(bare::<T>(Allgatherv).with_counts(&[], counts));
    /// [`allgather_into`](Self::allgather_into) with parts of `counts` elements.
    allgatherv_into: PlainData [input, output mut] (counts: &[usize]) = apart(bare::<T>(Allgatherv).with_counts(&[], counts));
    /// `buffer` has an equal part for each rank. Replaces this rank's own with the reduction of that part.
    reduce_scatter / start_reduce_scatter: Element [buffer mut] (op: Op) = in_place(reduction::<T>(ReduceScatter, op));
    /// `input` has an equal part for each rank. Writes the reduction of this rank's part to `output`.
    reduce_scatter_into: Element [input, output mut] (op: Op) = apart(reduction::<T>(ReduceScatter, op));
    /// `buffer` has an equal part for each rank, which is sent there and replaced by what comes from there.
    alltoall / start_alltoall: PlainData [buffer mut] () = in_place(bare::<T>(Alltoall));
    /// Sends each rank its equal part of `input`, and writes what comes, in rank order, to `output`.
    alltoall_into: PlainData [input, output mut] () = apart(bare::<T>(Alltoall));
    /// [`alltoall_into`](Self::alltoall_into) with parts of any lengths, packed in rank order.
    alltoallv_into: PlainData [input, output mut] (input_counts: &[usize], output_counts: &[usize]) =
        apart(bare::<T>(Alltoallv).with_counts(input_counts, output_counts));
    /// On `root`, `buffer` has an equal part for each rank, and the others' are filled. Elsewhere it is one part.
    gather / start_gather: PlainData [buffer mut] (root: usize) = in_place(bare::<T>(Gather).with_root(root));
    /// Writes all ranks' `input`, in rank order, to `output` on `root`. Elsewhere `output` is not used.
    gather_into: PlainData [input, output mut] (root: usize) = apart(bare::<T>(Gather).with_root(root));
    /// On `root`, `buffer` has an equal part for each rank. Elsewhere it is one part, and is filled.
    scatter / start_scatter: PlainData [buffer mut] (root: usize) = in_place(bare::<T>(Scatter).with_root(root));
    /// Writes this rank's part of `input` of `root` to `output`. Elsewhere `input` is not used.
    scatter_into: PlainData [input, output mut] (root: usize) = apart(bare::<T>(Scatter).with_root(root));
    /// Sends to `peer`, which may be this rank. A large send to another rank waits for its receive.
    send / start_send: PlainData [buffer] (peer: usize, tag: u64) = input_only(transfer::<T>(Send, peer, tag));
    /// Receives the oldest message with this `tag` from `peer`. Its count and type must be `buffer`'s.
    recv / start_recv: PlainData [buffer mut] (peer: usize, tag: u64) = in_place(transfer::<T>(Recv, peer, tag));
}

impl Communicator {
    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        // SAFETY: a barrier has no buffers.
        unsafe { self.run(&Call::barrier()) }.map(drop)
    }

    /// Starts [`barrier`](Self::barrier).
    pub fn start_barrier(&self) -> Request<()> {
        // SAFETY: a barrier has no buffers.
        unsafe { Request::start(self, &Call::barrier(), Ok(()), None, ()) }
    }

    /// Starts [`alltoallv_into`](Self::alltoallv_into). The request gives both buffers back.
    pub fn start_alltoallv<T: PlainData>(
        &self,
        input: Vec<T>,
        mut output: Vec<T>,
        input_counts: &[usize],
        output_counts: &[usize],
    ) -> Request<(Vec<T>, Vec<T>)> {
        let mut call = bare::<T>(Alltoallv).with_counts(input_counts, output_counts);
        let span = Span::from(&mut output[..]);
        let bound = apart(self.core(), &mut call, &input[..], span);
        // SAFETY: the lengths are checked, and the elements stay where they are when the vectors move.
        unsafe {
            Request::start(self, &call, bound, Validation::new::<T>(self.core(), span), (input, output))
        }
    }

    /// [`recv`](Self::recv) from whichever rank sends this `tag` first. Gives that rank.
    pub fn recv_any<T: PlainData>(&self, buffer: &mut [T], tag: u64) -> Result<usize> {
        let mut call = transfer::<T>(Recv, Call::ANY_SOURCE, tag);
        let buffer = Span::from(buffer);
        in_place(self.core(), &mut call, buffer)?;
        // SAFETY: the buffer is borrowed until the call has ended.
        unsafe { validated::<T, _>(self.core(), buffer, || self.run(&call)) }.map(Option::unwrap_or_default)
    }
}
