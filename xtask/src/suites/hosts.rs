use crate::{Suite, components::network_tools};

pub const SUITE: Suite = Suite {
    name: "hosts",
    about: "jobs across network namespaces, with delay, loss, firewalls and a cut link",
    needs: &[&network_tools::COMPONENT],
    minutes: 20,
    run: |shell| shell.ignored_tests("networks", ""),
};
