//! The `./train` of the manual's commands: any program that a launcher starts.

fn main() -> ccl::Result<()> {
    let comm = ccl::init()?;
    assert!(comm.size() > 1, "the launcher's ranks did not find each other");
    println!("rank {} of {}", comm.rank(), comm.size());
    comm.close()
}
