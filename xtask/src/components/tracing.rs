//! What opens a trace's report, and what collects ITT tasks.

use crate::{Component, Source};

pub const CHROMIUM: Component = Component {
    name: "chromium",
    about: "Debian's Chromium, and a font for it",
    sources: &[Source::Apt(&["chromium", "fonts-dejavu-core"])],
};

pub const PTI: Component = Component {
    name: "intel-pti",
    about: "Intel's PTI library, a collector of ITT tasks",
    sources: &[Source::PipPrefix(&["intel-pti==1.2.0"])],
};
