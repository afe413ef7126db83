//! Names the module, so that the PyTorch backend finds the C API in it wherever the package is installed.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libccl_rs_python.so");
}
