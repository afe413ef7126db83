//! The threads that run a rank's further channels on its spare cores.

use crate::{log, thread};
use std::sync::{Arc, OnceLock};

/// One for all of a rank's communicators. Its threads start at the first large call.
pub struct WorkerPool {
    threads: usize,
    cpus: Vec<usize>,
    pool: OnceLock<Option<rayon::ThreadPool>>,
}

impl WorkerPool {
    /// `workers` includes the caller. The others are pinned to `cpus` in turn, if there are any.
    pub fn new(workers: usize, cpus: Vec<usize>) -> Option<Arc<Self>> {
        (workers > 1).then(|| Arc::new(Self { threads: workers - 1, cpus, pool: OnceLock::new() }))
    }

    /// Gives `false` if there are no threads to run `job`.
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) -> bool {
        self.pool.get_or_init(|| self.start()).as_ref().map(|pool| pool.spawn(job)).is_some()
    }

    fn start(&self) -> Option<rayon::ThreadPool> {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(self.threads).spawn_handler(|worker| {
            let cpu = self.cpus.iter().cycle().nth(worker.index()).copied();
            thread::spawn("ccl-worker", move || {
                if let Some(Err(cause)) = cpu.map(thread::pin) {
                    log!(Warn, "CCL_WORKER_AFFINITY: {cause}");
                }
                worker.run();
            })
            .map_err(std::io::Error::other)
        });
        builder.build().inspect_err(|cause| log!(Warn, "large calls run without workers: {cause}")).ok()
    }
}
