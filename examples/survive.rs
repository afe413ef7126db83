//! Trains a linear model data-parallel, loses rank 0 half way, and goes on without it:
//!
//! ```text
//! cargo build --release --bins --example survive
//! target/release/ccl run -n 3 --keep-going target/release/examples/survive
//! ```

use ccl::{ErrorKind, Op};

const TRUE_WEIGHTS: [f32; 4] = [3.0, -2.0, 0.5, 1.0];
const STEPS: u64 = 400;
const BATCH: usize = 16;

fn dot(left: &[f32; 4], right: &[f32; 4]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

/// The gradient of the squared error on a batch that only this rank sees.
fn gradient(weights: &[f32; 4], step: u64, rank: usize) -> [f32; 4] {
    let mut gradient = [0.0; 4];
    for sample in 0..BATCH {
        let time = (step as usize * BATCH + sample) as f32 + 0.37 * rank as f32;
        let features = [1.0, 2.3, 3.7, 5.1].map(|frequency| (frequency * time).sin());
        let error = dot(weights, &features) - dot(&TRUE_WEIGHTS, &features);
        gradient.iter_mut().zip(features).for_each(|(sum, feature)| *sum += error * feature / BATCH as f32);
    }
    gradient
}

fn main() -> ccl::Result<()> {
    let mut comm = ccl::init()?;
    let doomed = comm.rank() == 0 && comm.size() > 1;
    // Some survivors may have finished the call that failed for others, so each keeps one step in reserve.
    let (mut weights, mut previous) = ([0.0; 4], [0.0; 4]);
    let (mut step, mut first_step) = (0, 0);
    while step < STEPS {
        if doomed && step == STEPS / 2 {
            std::process::abort();
        }
        let mut mean = gradient(&weights, step, comm.rank());
        match comm.allreduce(&mut mean, Op::Avg) {
            Ok(()) => {
                previous = weights;
                weights.iter_mut().zip(mean).for_each(|(weight, slope)| *weight -= 0.1 * slope);
                step += 1;
            }
            // The second kind is what a rank sees if another has begun to shrink before it noticed the loss.
            Err(error) if matches!(error.kind(), ErrorKind::RankLost | ErrorKind::Aborted) => {
                let shrunk = comm.shrink()?;
                // There is one call in a step, so this is the last step that all survivors have.
                first_step += shrunk.last_call;
                if step > first_step {
                    (weights, step) = (previous, first_step);
                }
                comm = shrunk.communicator;
                if comm.rank() == 0 {
                    println!("ranks {:?} go on from step {step}", shrunk.survivors);
                }
            }
            Err(error) => return Err(error),
        }
    }
    let converged = weights.iter().zip(TRUE_WEIGHTS).all(|(weight, wanted)| (weight - wanted).abs() < 1e-3);
    if comm.rank() == 0 {
        println!(
            "{} on {} ranks: {weights:.3?}",
            if converged { "converged" } else { "diverged" },
            comm.size()
        );
    }
    comm.close()
}
