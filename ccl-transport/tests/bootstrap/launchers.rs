//! What the launchers' variables are taken to mean.

use crate::{meet, settings};
use ccl_core::Settings;
use ccl_transport::bootstrap::{Launcher, from_launcher, launcher};

fn from_text(variables: &str) -> Settings {
    settings(&variables.split_whitespace().filter_map(|pair| pair.split_once('=')).collect::<Vec<_>>())
}

#[test]
fn signs_of_a_launcher_never_make_a_job_of_one() {
    for (variables, missing) in [
        ("SLURM_NTASKS=2", "SLURM_NTASKS=2, but SLURM_PROCID is not set"),
        ("SLURM_NTASKS=2 SLURM_PROCID=0", "SLURM_STEP_NODELIST"),
        ("WORLD_SIZE=2", "RANK is not set"),
        ("RANK=1", "WORLD_SIZE is not set"),
        ("RANK=1 WORLD_SIZE=2", "MASTER_ADDR and MASTER_PORT are not set"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 is not allowed"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost:1 MASTER_PORT=1", "without a port"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=65536", "MASTER_PORT=65536"),
        ("PMI_RANK=0 PMI_SIZE=2", "PMI_FD is not set"),
        ("PMI_RANK=0 PMI_SIZE=2 PMI_FD=100000", "PMI_FD=100000 is not"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "PMIX_RANK is not set"),
        ("RANK=0 WORLD_SIZE=2 CCLRUN_ID=x", "CCLRUN_ID"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=2 PALS_APID=a", "PBS_NODEFILE"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=1 WORLD_SIZE=2", "MASTER_ADDR"),
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=2", "PMI_FD is not set"),
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", "MASTER_ADDR and MASTER_PORT are not set"),
        ("JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=2", "jsrun"),
        ("PMI_PORT=localhost:1 PMI_ID=0", "PMI_SIZE is not set"),
        ("ALPS_APP_PE=0", "WORLD_SIZE is not set"),
        ("NOVEL_RANK=0 NOVEL_SIZE=2", "NOVEL_RANK=0 and NOVEL_SIZE=2"),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", "LOCAL_WORLD_SIZE=2"),
        ("CCL_WORLD_SIZE=2", "CCL_WORLD_SIZE=2"),
        ("CCL_LOCAL_SIZE=2", "CCL_LOCAL_SIZE=2"),
        (
            "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=1",
            "but WORLD_SIZE is 1",
        ),
    ] {
        let error = meet(from_launcher(&from_text(variables))).unwrap_err().to_string();
        assert!(error.contains(missing), "{variables}: {error}");
    }
    for variables in [
        "",
        "SLURM_NTASKS=1",
        "WORLD_SIZE=1",
        "MASTER_ADDR=localhost",
        "LORA_RANK=8 BATCH_SIZE=32",
        "CCL_LOCAL_SIZE=1",
        "NOVEL_RANK=1 NOVEL_SIZE=2 RANK=0 WORLD_SIZE=1",
        "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1",
    ] {
        let client = from_launcher(&from_text(variables)).unwrap();
        assert_eq!((client.rank(), client.size()), (0, 1));
        meet(Ok(client)).unwrap();
    }
}

#[test]
fn the_innermost_launcher_counts() {
    let step = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2";
    for (variables, expected) in [
        ("", Launcher::Slurm),
        ("WORLD_SIZE=2", Launcher::Slurm),
        ("RANK=0 WORLD_SIZE=2", Launcher::Variables),
        ("PMIX_RANK=0", Launcher::Pmix),
        ("PMIX_RANK=0 RANK=0 WORLD_SIZE=1", Launcher::Pmix),
        ("PMIX_RANK=0 RANK=0 WORLD_SIZE=16", Launcher::Variables),
        ("PMIX_RANK=0 PMI_FD=5", Launcher::Pmi),
        ("PMI_FD=5 OMPI_COMM_WORLD_SIZE=4", Launcher::OpenMpi),
        ("PMI_FD=5 TORCHELASTIC_USE_AGENT_STORE=True", Launcher::Torchrun),
        ("PALS_RANKID=0", Launcher::Slurm),
        ("FLUX_TASK_RANK=0", Launcher::Flux),
        ("FLUX_TASK_RANK=0 PMI_FD=5 PALS_RANKID=0", Launcher::Flux),
        ("FLUX_TASK_RANK=0 PMI_FD=5 MPI_LOCALNRANKS=2", Launcher::Pmi),
        ("CCLRUN_ID=x RANK=0 WORLD_SIZE=4 FLUX_TASK_RANK=0", Launcher::CclRun),
        ("CCLRUN_ID=x RANK=0 WORLD_SIZE=2", Launcher::CclRun),
        ("CCLRUN_ID=x RANK=0 WORLD_SIZE=2 MASTER_ADDR=192.0.2.1", Launcher::Variables),
    ] {
        assert_eq!(launcher(&from_text(&format!("{step} {variables}"))), Some(expected), "{variables}");
    }
}
