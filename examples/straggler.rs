//! A training loop whose last rank is slow, to try `CCL_TRACE` and `ccl trace` on.

use std::{thread::sleep, time::Duration};

fn main() -> ccl::Result<()> {
    let comm = ccl::init()?;
    let computing = Duration::from_millis(if comm.rank() + 1 == comm.size() { 25 } else { 10 });
    let mut gradients = vec![1.0f32; 1 << 20];
    comm.broadcast(&mut gradients, 0)?;
    for _ in 0..12 {
        let _step = ccl::range("step");
        for layer in [1 << 10, 1 << 15, 1 << 20] {
            sleep(computing / 3);
            comm.allreduce(&mut gradients[..layer], ccl::Op::Avg)?;
        }
    }
    comm.close()
}
