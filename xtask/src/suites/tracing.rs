use super::level_zero;
use crate::Suite;
use crate::components::{intel_gpu, tracing};

pub const SUITE: Suite = Suite {
    name: "tracing",
    about: "traces on full disks and unequal clocks, the report in Chromium, and ITT tasks in Intel's PTI",
    needs: &[&tracing::CHROMIUM, &tracing::PTI, &intel_gpu::LEVEL_ZERO, &intel_gpu::SYCL_9],
    minutes: 20,
    run: |shell| {
        // PTI aborts without a Level Zero driver.
        level_zero::test_driver(shell)?;
        shell.ignored_tests("tracing", "")
    },
};
