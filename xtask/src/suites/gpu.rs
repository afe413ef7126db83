use crate::{Suite, components::kernel_compilers, kernels, target_dir};
use anyhow::ensure;
use std::fs;

pub const KERNELS: Suite = Suite {
    name: "device-kernels",
    about: "the committed SPIR-V and PTX match their source",
    needs: &[&kernel_compilers::COMPONENT],
    minutes: 10,
    run: |shell| {
        let fresh = target_dir().join("device-kernels");
        for name in kernels::compile(shell, &fresh)? {
            let same = fs::read(fresh.join(&name))? == fs::read(kernels::committed().join(&name))?;
            ensure!(same, "{name} does not match its source: run `cargo xtask kernels`");
        }
        Ok(())
    },
};
