//! What a program can ask about the library and a communicator.

use super::{
    boundary::{VERSION, attempt, ncclResult_t},
    comm::{NcclComm, ncclComm_t},
};
use crate::arguments::{non_null, required};
use ccl::{Result, internal};
use ccl_core::error;
use std::{ffi::c_int, mem::offset_of};

/// Its first fields. All further ones are 0 for a communicator without the device API.
#[repr(C)]
#[derive(Default)]
struct ncclCommProperties_t {
    size: usize,
    magic_and_version: [u32; 2],
    rank: c_int,
    rank_count: c_int,
    cuda_device: c_int,
    nvml_device: c_int,
    device_api_support: [u32; 2],
    lsa_team_count: c_int,
    host_rma_support: [u32; 3],
    hash: u64,
}

/// More than any version's properties, so a `size` that was never set.
const MAX_PROPERTIES_BYTES: usize = 4096;

/// Ranks at equal distances. A rank reaches no other's memory here, so its team for loads and stores is itself alone.
#[repr(C)]
struct ncclTeam_t {
    rank_count: c_int,
    rank: c_int,
    stride: c_int,
}

fn rank_and_size(comm: ncclComm_t) -> Result<(c_int, c_int)> {
    let comm = NcclComm::get(comm)?.joined()?;
    Ok((comm.communicator.rank() as c_int, comm.communicator.size() as c_int))
}

fn answer(function: &str, place: Option<&mut c_int>, value: impl FnOnce() -> Result<c_int>) -> ncclResult_t {
    attempt(function, || {
        *required(place, "the place for the result")? = value()?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Option<&mut c_int>) -> ncclResult_t {
    answer("ncclGetVersion", version, || Ok(VERSION))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(comm: ncclComm_t, size: Option<&mut c_int>) -> ncclResult_t {
    answer("ncclCommCount", size, || Ok(rank_and_size(comm)?.1))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(comm: ncclComm_t, rank: Option<&mut c_int>) -> ncclResult_t {
    answer("ncclCommUserRank", rank, || Ok(rank_and_size(comm)?.0))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCuDevice(comm: ncclComm_t, device: Option<&mut c_int>) -> ncclResult_t {
    answer("ncclCommCuDevice", device, || Ok(NcclComm::get(comm)?.gpu.ordinal as c_int))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommQueryProperties(
    comm: ncclComm_t,
    place: *mut ncclCommProperties_t,
) -> ncclResult_t {
    const START: usize = offset_of!(ncclCommProperties_t, rank);
    attempt("ncclCommQueryProperties", || {
        let (nccl, place, (rank, rank_count)) =
            (NcclComm::get(comm)?, non_null(place, "props")?, rank_and_size(comm)?);
        // SAFETY: every version starts with its size.
        let size = unsafe { (*place).size };
        if !(START..=MAX_PROPERTIES_BYTES).contains(&size) {
            return Err(error!(
                InvalidArgument,
                "props does not start from NCCL_COMM_PROPERTIES_INITIALIZER"
            ));
        }
        let known = ncclCommProperties_t {
            rank,
            rank_count,
            cuda_device: nccl.gpu.ordinal as c_int,
            nvml_device: -1,
            lsa_team_count: rank_count,
            hash: internal::core(&nccl.joined()?.communicator).id,
            ..Default::default()
        };
        // SAFETY: the caller's version has `size` bytes, and `known` has no padding.
        unsafe {
            let (from, to) = ((&raw const known).cast::<u8>().add(START), place.cast::<u8>().add(START));
            to.write_bytes(0, size - START);
            to.copy_from(from, size.min(size_of_val(&known)) - START);
        }
        Ok(())
    })
}

/// It has no result code, so a bad handle gives an empty team.
#[unsafe(no_mangle)]
extern "C" fn ncclTeamWorld(comm: ncclComm_t) -> ncclTeam_t {
    let (rank, rank_count) = rank_and_size(comm).unwrap_or_default();
    ncclTeam_t { rank_count, rank, stride: 1 }
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRail(comm: ncclComm_t) -> ncclTeam_t {
    ncclTeamWorld(comm)
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamLsa(_comm: ncclComm_t) -> ncclTeam_t {
    ncclTeam_t { rank_count: 1, rank: 0, stride: 1 }
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRankToLsa(_comm: ncclComm_t, team: ncclTeam_t, rank: c_int) -> c_int {
    rank.wrapping_sub(team.rank).wrapping_mul(team.stride)
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRankToWorld(comm: ncclComm_t, team: ncclTeam_t, rank: c_int) -> c_int {
    ncclTeamWorld(comm).rank.wrapping_add(ncclTeamRankToLsa(comm, team, rank))
}
