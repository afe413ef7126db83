use crate::{Suite, components::network_tools};

pub const SUITE: Suite = Suite {
    name: "scale",
    about: "algorithms of two levels on uneven hosts: values, bits, bytes between hosts, tuning and the model; start-up and shrink of 4,096 ranks",
    needs: &[&network_tools::COMPONENT],
    minutes: 25,
    run: |shell| {
        network_tools::need_taps()?;
        shell.ignored_tests("scale", "hosts::")?;
        shell.ignored_tests("scale", "wire::")?;
        // Apart from the others, which thousands of threads would starve.
        shell.ignored_tests("scale", "start::")
    },
};
