//! The time from starting `ccl run` to the first allreduce's result.

use crate::{job, median};
use ccl::{Communicator, Op, Result};
use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    time::Instant,
};

const STARTS: usize = 15;

pub fn measure() -> Result<(), Box<dyn std::error::Error>> {
    println!("start: from starting `ccl run` to the first result on every rank; the goal for 2 is 50 ms");
    for ranks in [2, 8, 64] {
        let mut times = Vec::new();
        for _ in 0..STARTS {
            let start = Instant::now();
            let mut launcher = job("start", ranks)?.stdout(Stdio::piped()).spawn()?;
            let results =
                BufReader::new(launcher.stdout.take().ok_or("no pipe")?).lines().take(ranks).count();
            times.push(start.elapsed().as_secs_f64() * 1e3);
            if !launcher.wait()?.success() || results < ranks {
                return Err("a job did not start".into());
            }
        }
        let longest = times.iter().copied().fold(0.0, f64::max);
        println!("  {ranks:>2} ranks  median {:.1} ms, longest of {STARTS} {longest:.1} ms", median(times));
    }
    Ok(())
}

pub fn rank(comm: &Communicator) -> Result<()> {
    let mut sum = [1.0f32];
    comm.allreduce(&mut sum, Op::Sum)?;
    assert_eq!(sum, [comm.size() as f32]);
    println!("summed");
    Ok(())
}
