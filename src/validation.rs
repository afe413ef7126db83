//! Keeps invalid values out of the types that forbid some bytes, such as `bool`.

use crate::lengths::Span;
use crate::{PlainData, Result};
use ccl_core::{ErrorExt, comm::Comm, error};
use std::{any::TypeId, sync::Arc};

/// Whether any bytes are a `T`.
#[inline(always)]
fn takes_any_bits<T: PlainData>() -> bool {
    TypeId::of::<T>() == TypeId::of::<T::Bits>()
}

/// Guards a buffer whose type forbids some bytes. A peer may send such bytes, and a failed call may leave half an
/// element, so dropping the guard overwrites every invalid element.
pub(crate) struct Validation {
    comm: Arc<Comm>,
    type_name: &'static str,
    /// Overwrites the invalid elements, and gives the index of the first.
    repair: Option<Box<dyn FnOnce() -> Option<usize> + Send>>,
}

// SAFETY: a shared reference gives access to nothing.
unsafe impl Sync for Validation {}

impl Validation {
    /// `None` if the buffer needs no guard.
    ///
    /// # Safety
    /// `buffer` holds valid elements of `T`. It outlives the guard, and nothing else uses it while the guard is
    /// checked or dropped.
    #[inline(always)]
    pub(crate) unsafe fn new<T: PlainData>(comm: &Arc<Comm>, buffer: Span) -> Option<Self> {
        if takes_any_bits::<T>() || !buffer.is_writable || buffer.len == 0 {
            return None;
        }
        // SAFETY: by the caller's promise.
        let valid = unsafe { buffer.start.cast::<T>().read() };
        let (address, len) = (buffer.start.expose_provenance(), buffer.len);
        let repair = move || {
            let mut first_invalid = None;
            for index in 0..len {
                let element = std::ptr::with_exposed_provenance_mut::<T>(address).wrapping_add(index);
                // SAFETY: by the caller's promise, and `Bits` has the layout of `T` and takes any bytes.
                unsafe {
                    if !T::is_valid_bit_pattern(&element.cast::<T::Bits>().read()) {
                        element.write(valid);
                        first_invalid.get_or_insert(index);
                    }
                }
            }
            first_invalid
        };
        Some(Self {
            comm: comm.clone(),
            type_name: std::any::type_name::<T>(),
            repair: Some(Box::new(repair)),
        })
    }

    /// After a call that has succeeded. An invalid element fails the communicator.
    pub(crate) fn check(mut self) -> Result<()> {
        let Some(index) = self.repair.take().and_then(|repair| repair()) else { return Ok(()) };
        let (rank, name) = (self.comm.rank, self.type_name);
        let error = error!(
            Mismatch,
            "element {index} that rank {rank} received is not a valid {name}; do all ranks pass that type?"
        );
        Err(self.comm.fail(error.blaming(rank)))
    }
}

impl Drop for Validation {
    fn drop(&mut self) {
        if let Some(repair) = self.repair.take() {
            repair();
        }
    }
}

/// Runs a blocking call that may write `buffer`.
///
/// # Safety
/// `buffer` holds valid elements of `T`, and nothing but `call` uses it until this returns.
#[inline(always)]
pub(crate) unsafe fn validated<T: PlainData, R>(
    comm: &Arc<Comm>,
    buffer: Span,
    call: impl FnOnce() -> Result<R>,
) -> Result<R> {
    // SAFETY: by the caller's promise.
    let validation = unsafe { Validation::new::<T>(comm, buffer) };
    let value = call()?;
    validation.map_or(Ok(()), Validation::check).map(|()| value)
}

/// Elements from a device, which may hold any bytes.
pub(crate) fn from_bits<T: PlainData>(bits: Vec<T::Bits>) -> Result<Vec<T>> {
    if !takes_any_bits::<T>()
        && let Some(index) = bits.iter().position(|element| !T::is_valid_bit_pattern(element))
    {
        let name = std::any::type_name::<T>();
        return Err(error!(InvalidArgument, "element {index} of the buffer is not a valid {name}"));
    }
    let mut bits = std::mem::ManuallyDrop::new(bits);
    // SAFETY: `Bits` has the layout of `T`, and every element is valid.
    Ok(unsafe { Vec::from_raw_parts(bits.as_mut_ptr().cast(), bits.len(), bits.capacity()) })
}
