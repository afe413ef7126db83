//! Start-up through an MPI communicator, over which rank 0 broadcasts the root's id.

use super::{
    detect::{Launcher, launcher},
    variables::Variables,
};
use crate::bootstrap::{
    Rendezvous, UniqueId,
    connect::Waiter,
    kvs::{Kvs, from_kvs},
};
use crate::mpi::{self, Communicator};
use ccl_core::{Result, Settings, error, settings::Network};

impl Kvs for Communicator {
    fn broadcast(&mut self, root_id: Option<&str>, waiter: &mut Waiter) -> Result<Vec<u8>> {
        let mut text = root_id.unwrap_or_default().as_bytes().to_vec();
        text.resize(UniqueId::TEXT_BYTES, 0);
        // MPI does not say who is missing.
        waiter.missing.clear();
        let mut broadcast = self.bitwise_or(&text)?;
        let root_id = waiter.poll("the other ranks of the MPI communicator", |_| broadcast.test())?;
        if waiter.settings.network == Some(Network::Mpi) {
            self.create_comm()?;
        }
        Ok(root_id)
    }
}

/// This process's part among the ranks of an MPI communicator. The first exchange is a collective call on it.
pub fn from_mpi(communicator: Communicator, settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    let is_mpi_launcher =
        |it: &Launcher| !matches!(it, Launcher::CclRun | Launcher::Torchrun | Launcher::Variables);
    if let Some(launcher) = launcher(settings).filter(is_mpi_launcher) {
        check_singleton(&communicator, launcher, settings)?;
    }
    let (rank, size) = (communicator.rank(), communicator.size());
    from_kvs(communicator, rank, size, settings)
}

/// Through `MPI_COMM_WORLD`, if MPI is in use and knows of the launcher's other processes.
pub(super) fn client(launcher: Launcher, settings: &Settings) -> Result<Option<Box<dyn Rendezvous>>> {
    if !mpi::is_in_use(settings) {
        return Ok(None);
    }
    let world = Communicator::world(settings)?;
    if settings.network == Some(Network::Mpi) {
        check_singleton(&world, launcher, settings)?;
    }
    let [_, size] = launcher.stated(Variables(&settings.environment));
    (world.size() > 1 || size == Some(1)).then(|| from_mpi(world, settings)).transpose()
}

/// An MPI that does not speak its launcher's protocol starts every process as a job of one.
fn check_singleton(communicator: &Communicator, launcher: Launcher, settings: &Settings) -> Result<()> {
    let Some(library) = communicator.singleton() else { return Ok(()) };
    let started = match launcher.stated(Variables(&settings.environment)) {
        [_, Some(size @ 2..)] => format!("{size} ranks"),
        [Some(rank @ 1..), _] => format!("this process as rank {rank}"),
        _ => return Ok(()),
    };
    Err(error!(
        Startup,
        "the launcher started {started}, but {library} sees one: it is not that launcher's library"
    ))
}
