use crate::{
    Suite, cargo,
    components::{fabrics, network_tools},
};

pub const SUITE: Suite = Suite {
    name: "hosts",
    about: "jobs across network namespaces, with delay, loss, firewalls and a cut link; grow and repair; a short soak; chaos over tcp and ofi",
    needs: &[&network_tools::COMPONENT, &fabrics::DEBIAN_LIBFABRIC],
    minutes: 20,
    run: |shell| {
        network_tools::need_taps()?;
        shell.ignored_tests("networks", "")?;
        shell.run(cargo("test --workspace --test failures every_run").env("CCL_ATL_SHM", "0"))?;
        let mut over_ofi = cargo("test --workspace --test failures chaos::newcomers");
        shell.run(test_support::Libfabric::DebianTcp.select(&mut over_ofi).env("CHAOS_RUNS", "4"))
    },
};
