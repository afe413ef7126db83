//! Compiles the device kernel to the SPIR-V and PTX that are committed, so that users need no toolkit.

use crate::{Shell, root};
use anyhow::Result;
use std::{fs, path::Path, path::PathBuf, process::Command};

const SOURCE: &str = "ccl-gpu/kernels/program.cl";
const FORMATS: [&str; 11] =
    ["bytes", "int8", "int16", "int32", "int64", "e4m3", "e5m2", "f16", "bf16", "f32", "f64"];
const COMMON: &str =
    "-x cl -cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt -ffp-contract=off -O2 -Werror -fno-ident";
/// Drivers optimise SPIR-V themselves, and clang's optimiser makes integers of widths that SPIR-V lacks.
const SPIRV: &str = "-c -emit-llvm -target spir64-unknown-unknown -Xclang -disable-llvm-passes";
/// Only so much that arrays become registers. Intel's compiler would leave the longer ones in memory.
const UNROLL: &str = "-passes=always-inline,\
    function(sroa,instsimplify,loop-simplify,lcssa,loop(loop-rotate,loop-unroll-full),instsimplify,sroa,dce)";
const PTX: &str = "-S -target nvptx64-nvidia-cuda -march=sm_70 -Xclang -target-feature -Xclang +ptx63";

pub fn committed() -> PathBuf {
    root().join("ccl-gpu/kernels/compiled")
}

/// Writes a `.spv` and a `.ptx` for each format into `folder`, and gives their names.
pub fn compile(shell: &Shell, folder: &Path) -> Result<Vec<String>> {
    fs::create_dir_all(folder)?;
    let mut names = Vec::new();
    for format in FORMATS {
        let [bitcode, spirv, ptx] = ["bc", "spv", "ptx"].map(|extension| format!("{format}.{extension}"));
        for (flags, name) in [(SPIRV, &bitcode), (PTX, &ptx)] {
            let mut clang = Command::new("clang-15");
            clang
                .args(COMMON.split(' '))
                .args(flags.split(' '))
                .arg(format!("-DFORMAT_{}", format.to_uppercase()));
            shell.run(clang.args([SOURCE, "-o"]).arg(folder.join(name)))?;
        }
        shell.run(Command::new("opt-15").args([UNROLL, &bitcode, "-o", &bitcode]).current_dir(folder))?;
        let translate = ["--spirv-max-version=1.2", &bitcode, "-o", &spirv];
        shell.run(Command::new("llvm-spirv-15").args(translate).current_dir(folder))?;
        fs::remove_file(folder.join(bitcode))?;
        names.extend([spirv, ptx]);
    }
    Ok(names)
}
