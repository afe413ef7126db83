//! Only so that there is an `OUT_DIR`, where the driver keeps the kernels that it compiles.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
