//! `--nccl`: has the ranks load our libnccl.so.2 in the place of NVIDIA's.

use std::{env, ffi::OsString, path::PathBuf};

const LIBRARY: &str = "ccl-rs/libnccl.so.2";

/// Programs find NCCL by their RPATH or by a full path, so only a preload displaces it.
pub fn variables() -> Result<Vec<(&'static str, OsString)>, String> {
    let library = find()?.into_os_string();
    // The loader would only warn, and the job would run on NVIDIA's.
    if library.as_encoded_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Err(format!(
            "--nccl: LD_PRELOAD cannot take a path with a space or a colon: {}",
            library.display()
        ));
    }
    // It goes last, since a sanitizer's runtime has to stay first.
    let mut preload = env::var_os("LD_PRELOAD").unwrap_or_default();
    if !preload.is_empty() {
        preload.push(":");
    }
    preload.push(&library);
    Ok(vec![("LD_PRELOAD", preload), ("VLLM_NCCL_SO_PATH", library)])
}

/// This code is in `PREFIX/bin/ccl`, or in the Python package's module.
fn find() -> Result<PathBuf, String> {
    let folder = ccl_transport::own_folder().unwrap_or_default();
    let places = [folder.with_file_name("lib").join(LIBRARY), folder.join(LIBRARY)];
    places.iter().find(|path| path.is_file()).cloned().ok_or_else(|| {
        format!(
            "--nccl: there is no {}; it comes with the Python wheel and with `cargo xtask install`",
            places[0].display()
        )
    })
}
