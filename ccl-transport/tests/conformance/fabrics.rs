//! libfabric and MPI. Each case runs again in a process of its own for each build of the library.

use crate::World;
use ccl_core::Settings;
use ccl_transport::{mpi, net::Endpoint, ofi};
use test_support::{Libfabric, Mpi};

pub fn on_each_libfabric(case: fn()) {
    Libfabric::run(&Libfabric::ALL, &[], case);
}

/// Each rank has endpoints of its own, as a process would.
pub fn libfabric(size: usize) -> World {
    let open = |local_rank| {
        let placement = ofi::Placement { number: local_rank as u64, local_rank, ..Default::default() };
        let network = ofi::open(Settings::global().unwrap(), &placement).unwrap();
        (placement.number, Endpoint::new(placement.number, Box::new(network)).unwrap())
    };
    World::over((0..size).map(open).collect())
}

pub fn on_each_mpi(case: fn()) {
    Mpi::run(1, case);
}

/// A process is one rank to MPI, so these ranks share it, as threads would.
pub fn mpi(size: usize) -> World {
    let settings = Settings::global().unwrap();
    let endpoint = Endpoint::new(1, Box::new(mpi::open(settings).unwrap())).unwrap();
    mpi::create_comm(settings, [&endpoint.address()[..]]).unwrap();
    // As in a job, it is still there when MPI is finalised.
    std::mem::forget(endpoint.clone());
    World::over(vec![(1, endpoint); size])
}
