//! Trains a linear model data-parallel while its ranks are killed at random moments. Each replacement gets the
//! weights by broadcast, and the job ends with exactly the loss that it has without `--kill`:
//!
//! ```text
//! cargo build --release --bins --example repair
//! target/release/ccl run -n 3 --replace 100 target/release/examples/repair --kill
//! ```

use ccl::{Communicator, ErrorKind, Op};
use std::hash::{BuildHasher, RandomState};
use std::thread::{self, JoinHandle};
use std::time::Duration;

const TRUE_WEIGHTS: [f32; 4] = [3.0, -2.0, 0.5, 1.0];
const STEPS: u64 = 400;
const BATCH: usize = 16;

#[derive(Default)]
struct Model {
    weights: [f32; 4],
    step: u64,
}

impl Model {
    /// The gradient and the squared error on a batch, which depends only on the step and the rank.
    fn evaluate(&self, rank: usize) -> ([f32; 4], f32) {
        let (mut gradient, mut loss) = ([0.0; 4], 0.0);
        for sample in 0..BATCH {
            let time = (self.step as usize * BATCH + sample) as f32 + 0.37 * rank as f32;
            let features = [1.0, 2.3, 3.7, 5.1].map(|frequency: f32| (frequency * time).sin());
            let error: f32 = (0..4).map(|at| (self.weights[at] - TRUE_WEIGHTS[at]) * features[at]).sum();
            (0..4).for_each(|at| gradient[at] += error * features[at] / BATCH as f32);
            loss += error * error / BATCH as f32;
        }
        (gradient, loss)
    }

    /// Takes the state of the rank that has come furthest. A newcomer has not begun, and a call that failed on
    /// some survivors may have completed on others.
    fn catch_up(&mut self, comm: &Communicator) -> ccl::Result<()> {
        let mut steps = vec![0; comm.size()];
        comm.allgather_into(&[self.step], &mut steps)?;
        let root = (0..comm.size()).max_by_key(|&rank| steps[rank]).unwrap_or(0);
        // A copy, since a call that fails leaves its buffer undefined.
        let mut weights = self.weights;
        comm.broadcast(&mut weights, root)?;
        *self = Self { weights, step: steps[root] };
        Ok(())
    }
}

/// Trains to the end, and gives the loss.
fn train(comm: &Communicator, model: &mut Model, killer: &mut Option<Killer>) -> ccl::Result<f32> {
    model.catch_up(comm)?;
    if comm.is_newcomer() {
        println!("rank {} is back at step {}", comm.rank(), model.step);
    }
    while model.step < STEPS {
        killer.iter_mut().for_each(|killer| killer.before_step(model.step));
        let (mut gradient, _) = model.evaluate(comm.rank());
        comm.allreduce(&mut gradient, Op::Avg)?;
        model.weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= 0.01 * slope);
        model.step += 1;
    }
    let mut loss = [model.evaluate(comm.rank()).1];
    comm.allreduce(&mut loss, Op::Avg)?;
    Ok(loss[0])
}

fn main() -> ccl::Result<()> {
    let mut killer = std::env::args().any(|argument| argument == "--kill").then(Killer::default);
    let mut comm = ccl::init()?;
    let mut model = Model::default();
    let loss = loop {
        match train(&comm, &mut model, &mut killer) {
            // The second kind is what a rank sees if another has begun to repair before it noticed the loss.
            Err(error) if matches!(error.kind(), ErrorKind::RankLost | ErrorKind::Aborted) => {
                comm = comm.repair()?.communicator;
            }
            outcome => break outcome?,
        }
    };
    if comm.rank() == 0 {
        println!("loss {loss:e} after {STEPS} steps");
    }
    comm.close()
}

/// Ends this process from another thread, in the course of some random step.
#[derive(Default)]
struct Killer {
    step: Option<u64>,
    thread: Option<JoinHandle<()>>,
}

impl Killer {
    fn before_step(&mut self, step: u64) {
        let random = |limit: u64| RandomState::new().hash_one(0) % limit;
        // The first processes all die, and so do some of their replacements.
        let fatal = *self.step.get_or_insert_with(|| step + random(STEPS - 20));
        if fatal >= STEPS - 20 || step < fatal {
            return;
        }
        let delay = Duration::from_micros(random(100));
        let kill = move || {
            thread::sleep(delay);
            std::process::exit(9);
        };
        self.thread.get_or_insert_with(|| thread::spawn(kill));
        if step >= fatal + 10 {
            self.thread.take().map(JoinHandle::join);
        }
    }
}
