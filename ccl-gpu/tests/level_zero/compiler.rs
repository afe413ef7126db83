//! Intel's own compiler takes the committed SPIR-V, with the back end's flags.

use ccl_gpu::{kernel::Format, level_zero::BUILD_FLAGS};
use std::{fs, process::Command};
use test_support::run;

fn compiles_for(device: &str, has_f64: bool) {
    let folder = tempfile::tempdir().unwrap();
    for &format in Format::ALL {
        let (source, binary) = (format!("{}.spv", format.name()), format.name());
        fs::write(folder.path().join(&source), format.spirv()).unwrap();
        let mut ocloc = Command::new("ocloc");
        ocloc.current_dir(&folder).args(["compile", "-spirv_input", "-file", &source, "-device", device]);
        ocloc.args(["-options", BUILD_FLAGS.to_str().unwrap(), "-output_no_suffix", "-output", binary]);
        let finished = run(&mut ocloc);
        let built = finished.status.success() && folder.path().join(binary).exists();
        assert_eq!(built, has_f64 || format != Format::F64, "{format:?}: {finished}");
    }
}

#[test]
#[ignore = "needs ocloc"]
fn kernels_compile_for_pvc() {
    compiles_for("pvc", true);
}

#[test]
#[ignore = "needs ocloc"]
fn kernels_but_f64_compile_for_dg2() {
    compiles_for("dg2", false);
}
