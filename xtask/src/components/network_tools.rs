use crate::{Component, Source};

pub const COMPONENT: Component = Component {
    name: "network-tools",
    about: "what joins network namespaces as hosts, and delays, drops and cuts their packets",
    sources: &[Source::Apt(&["iproute2", "nftables", "vde-switch", "vde-wirefilter"])],
};
