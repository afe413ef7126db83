//! Intel's own compiler and driver, as far as they work without a GPU.

use crate::{native::Application, *};
use ccl_gpu::{kernel::Format, level_zero::BUILD_FLAGS};
use std::fs;
use test_support::{component, in_ranks, run};

fn compiles_for(device: &str, has_f64: bool) {
    let folder = tempfile::tempdir().unwrap();
    for &format in Format::ALL {
        let (source, binary) = (format!("{}.spv", format.name()), format.name());
        fs::write(folder.path().join(&source), format.spirv()).unwrap();
        let mut ocloc = std::process::Command::new("ocloc");
        ocloc.current_dir(&folder).args(["compile", "-spirv_input", "-file", &source, "-device", device]);
        ocloc.args(["-options", BUILD_FLAGS.to_str().unwrap(), "-output_no_suffix", "-output", binary]);
        ocloc.args(["--format", "zebin"]);
        let finished = run(&mut ocloc);
        let built = finished.status.success() && folder.path().join(binary).exists();
        assert_eq!(built, has_f64 || format != Format::F64, "{format:?}: {finished}");
        // The binary describes its kernel in text, which names any scratch or private memory that it needs.
        let text = fs::read(folder.path().join(binary)).unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        assert!(
            !built || text.contains("execution_env:") && !text.contains("per_thread_memory_buffers:"),
            "{format:?}"
        );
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

/// The driver can write what it would send to a GPU into a file. Nothing runs then, but every call is checked.
#[test]
#[ignore = "needs Intel's driver and loader"]
fn intels_driver_accepts_the_calls() {
    let (libraries, folder) = (component("level-zero").join("lib"), tempfile::tempdir().unwrap());
    let file = folder.path().join("commands.aub");
    for (product, shape) in [("pvc", "8x4x8"), ("dg2", "8x4x16")] {
        let variables = [
            ("LD_LIBRARY_PATH", libraries.to_str().unwrap()),
            ("ZE_ENABLE_VALIDATION_LAYER", "1"),
            ("ZE_ENABLE_PARAMETER_VALIDATION", "1"),
            ("NEOReadDebugKeys", "1"),
            ("SetCommandStreamReceiver", "1"),
            ("UseAubStream", "0"),
            ("AUBDumpCaptureFileName", file.to_str().unwrap()),
            ("ProductFamilyOverride", product),
            ("HardwareInfoOverride", shape),
        ];
        in_ranks(1, &variables, |_| make_every_kind_of_call());
    }
}

fn make_every_kind_of_call() {
    let application = Application::new();
    // SAFETY: the application never destroys its handles.
    let mut gpu = Gpu::on(unsafe { ccl_gpu::adopt(application.queue()) }.unwrap());
    assert!(gpu.device.info().name.starts_with("Intel"), "{:?}", gpu.device.info());
    assert_eq!(
        gpu.device.prepare(Format::F64).is_ok(),
        std::env::var("ProductFamilyOverride").unwrap() == "pvc"
    );
    let (memory, pinned) = (gpu.holding(&[1; 1 << 16]), gpu.device.allocate(MemoryKind::Pinned, 64).unwrap());
    let place = memory.place();
    let allocation = gpu.device.locate(place.at(3), 61).unwrap().unwrap();
    assert_eq!((allocation.base, allocation.bytes), (place.address(), 4 << 16));
    assert_eq!(gpu.device.locate(pinned.place(), 64), Ok(None));
    assert_refused(gpu.device.locate(place.at(1), 4 << 16), "reach past its allocation");
    gpu.copy(pinned.place(), place, 64);
    gpu.sum(&[place, place.at(129)], place, 16);
}
