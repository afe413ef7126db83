//! From the arguments of a collective, send or receive to a call.

use super::{Face, operators::set_operator};
use crate::{
    dispatch::{self, Comm},
    handles::Ref,
};
use ccl::{
    Result,
    raw::{Call, Collective},
};
use std::ffi::c_int;

/// The operator of a call that takes none.
pub const SUM: c_int = 0;

/// What every call has: its input, output, count and type.
pub struct Data(pub *const u8, pub *mut u8, pub usize, pub c_int);

/// Gives the call, and the address of its factor if that is in device memory. `complete` adds what is particular to
/// the collective. A call that cannot be translated counts as refused.
pub fn translate<'a>(
    face: Face,
    comm: &Ref<Comm>,
    collective: Collective,
    Data(input, output, count, datatype): Data,
    op: c_int,
    complete: &dyn Fn(&Comm, &mut Call<'a>) -> Result<()>,
) -> Result<(Call<'a>, Option<usize>)> {
    let translated = face.data_type(datatype).and_then(|dtype| {
        let mut call = Call::new(collective, input, output, count, dtype);
        let factor_at = set_operator(&comm.state, op, &mut call)?;
        complete(comm, &mut call)?;
        Ok((call, factor_at))
    });
    translated.map_err(|error| dispatch::refuse(comm, collective, error))
}
